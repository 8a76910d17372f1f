"""What every library's column is reduced to, and what counts as an id."""

import sys
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeGuard

import numpy as np

from jagged._columns.strings import Strings, offsets_of
from jagged.backend.devices import CPU
from jagged.backend.dtypes import Array, is_bfloat16, is_real


def is_a(value: Any, module: str, *classes: str) -> bool:
    """`isinstance`, for the classes of a library that need not be imported."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, name, ()) for name in classes))


class Bagged(Protocol):
    """What a column needs of a JaggedTensor."""

    def values(self) -> Array: ...
    def lengths(self) -> Array: ...
    def weights_or_none(self) -> Array | None: ...


def is_bagged(value: object) -> TypeGuard[Bagged]:
    """A KeyedJaggedTensor has the same methods, but is no single column."""
    return hasattr(type(value), "weights_or_none") and not hasattr(type(value), "keys")


def too_deep(label: str) -> TypeError:
    return TypeError(f"{label} holds lists of lists; a sample takes one id or a flat list of ids")


def not_ids(label: str, kind: Any) -> TypeError:
    return TypeError(f"{label} holds {kind}, not numbers or strings; convert it or leave it out")


@dataclass(frozen=True)
class Column:
    """A run of entries for each sample. Missing entries keep their place, but have no value."""

    label: str  # its name in messages, such as "column 'clicked'"
    values: Any  # a 1-D array or Strings: the entries that are present
    present: np.ndarray | None = None  # a boolean for each entry; None if none is missing
    lengths: np.ndarray | None = None  # entries per sample; None for a column of scalars
    declared: bool = False  # whether a list type gives the values' dtype, which is then no accident

    @property
    def entries(self) -> int:
        return len(self.values if self.present is None else self.present)

    @property
    def samples(self) -> int:
        return self.entries if self.lengths is None else len(self.lengths)

    def entries_per_sample(self) -> np.ndarray:
        return np.ones(self.entries, np.int64) if self.lengths is None else self.lengths

    def values_per_sample(self) -> np.ndarray:
        if self.present is None:
            return self.entries_per_sample()
        if self.lengths is None:
            return self.present.astype(np.int64)
        return np.diff(offsets_of(self.present)[offsets_of(self.lengths)])

    def sample_of_entry(self, entry: int) -> int:
        if self.lengths is None:
            return entry
        return int(np.searchsorted(np.cumsum(self.lengths), entry, "right"))

    def sample_of_value(self, index: int) -> int:
        entry = index if self.present is None else int(np.flatnonzero(self.present)[index])
        return self.sample_of_entry(entry)

    def keeping(self, keep: np.ndarray) -> "Column":
        """The column with the values outside `keep` marked as missing."""
        if keep.all():
            return self
        present = keep
        if self.present is not None:
            present = self.present.copy()
            present[self.present] = keep
        return replace(self, values=self.values[keep], present=present)

    def without_nan(self) -> "Column":
        """The column with NaN read as a missing value, as pandas writes one."""
        return self.keeping(~np.isnan(self.values)) if self.holds_floats() else self

    def holds_floats(self) -> bool:
        return not isinstance(self.values, Strings) and self.values.dtype.kind not in "biu"

    def as_ids(self) -> "Column":
        """The column with integers or strings for values. Floats must be exact whole numbers."""
        if isinstance(self.values, Strings) or self.values.dtype.kind in "iu":
            return self
        if not self.holds_floats():
            return replace(self, values=self.values.astype(np.int64))
        column = self.without_nan()
        values = column.values
        bits = 8 if is_bfloat16(values.dtype) else min(np.finfo(values.dtype).nmant + 1, 63)
        fraction = values != np.trunc(values)
        # 2^bits itself is out: it is also what 2^bits + 1 rounds to.
        bad = fraction | (np.abs(values) >= 2.0**bits)
        if bad.any():
            index = int(bad.argmax())
            found = f"{self.label} holds {values[index]} at sample {column.sample_of_value(index)}"
            if fraction[index]:
                raise ValueError(f"{found}; ids must be whole numbers")
            raise ValueError(
                f"{found}; {values.dtype} is exact only below 2^{bits}, so the id may have been rounded. "
                "Read the column as integers (in pandas: dtype='Int64' or 'UInt64')"
            )
        return replace(column, values=values.astype(np.int64))


def numbers(label: str, values: np.ndarray) -> np.ndarray:
    """`values`, flat and contiguous, if they are real numbers."""
    if not is_real(values.dtype):
        raise not_ids(label, values.dtype)
    return CPU.contiguous(values).reshape(-1)


def mask_or_none(present: np.ndarray) -> np.ndarray | None:
    return None if present.all() else present
