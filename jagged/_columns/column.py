"""What every library's column is reduced to, and what counts as an id or a weight."""

from __future__ import annotations

import functools
import sys
from dataclasses import dataclass, replace
from datetime import date
from decimal import Decimal
from typing import Any, Protocol, TypeGuard

import numpy as np

from jagged._columns.messages import brief, not_ids
from jagged._columns.strings import Strings, offsets_of
from jagged.backend.dtypes import Array, is_bfloat16

Values = np.ndarray | Strings
FLOATS = (float, np.floating)


def is_a(value: object, module: str, *classes: str) -> bool:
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


class Categories(np.ndarray):
    """The objects of a categorical column. Whatever their type, each is an id: its text.

    The array's type says so, which lets a user's function hand it on to one of our encoders.
    """


@dataclass(slots=True)
class Column:
    """A run of entries for each sample. Missing entries keep their place, but have no value.

    Readers judge nothing: what has no single numeric or string type stays an array of objects,
    until `as_ids` or `as_weights` says what it is for.
    """

    label: str  # its name in messages, such as "column 'clicked'"
    values: Values  # flat: the entries that are present
    present: np.ndarray | None = None  # a boolean for each entry; None if none is missing
    lengths: np.ndarray | None = None  # entries per sample; None for a column of scalars
    declared: bool = False  # whether a list type gives the values' dtype, which is then no accident
    ordered: bool = True  # False if some of it came from a set

    @property
    def array(self) -> np.ndarray:
        """The values, where they are known to be no Strings."""
        assert not isinstance(self.values, Strings)
        return self.values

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

    def quote(self, index: int) -> str:
        """A value and its place, for a message."""
        value = self.values[index]
        shown = value if isinstance(value, np.generic) and not isinstance(value, str) else brief(value)
        return f"{shown} at sample {self.sample_of_value(index)}"

    def holding(self, values: Values) -> Column:
        """The column with as many other values. Quicker than `replace`, which small requests notice."""
        return Column(self.label, values, self.present, self.lengths, self.declared, self.ordered)

    def keeping(self, keep: np.ndarray) -> Column:
        """The column with the values outside `keep` marked as missing."""
        if keep.all():
            return self
        return replace(self, values=self.values[keep], present=keep).within(self.present)

    def within(self, outer: np.ndarray | None) -> Column:
        """The column as part of a longer one, in which `outer` marks its entries and the rest are missing."""
        if outer is None or outer.all():
            return self
        present = outer.copy()
        if self.present is not None:
            present[outer] = self.present
        return replace(self, present=present)

    def holds_floats(self) -> bool:
        return not isinstance(self.values, Strings) and self.values.dtype.kind not in "biuO"

    def holds_objects(self) -> bool:
        return not isinstance(self.values, Strings) and self.values.dtype.kind == "O"

    def without_nan(self) -> Column:
        """The column with NaN read as a missing value, as pandas writes one."""
        return self.keeping(~np.isnan(self.array)) if self.holds_floats() else self

    def without_empty_text(self) -> Column:
        """The column with "" read as a missing value. CSV readers disagree on which an empty cell is."""
        if isinstance(self.values, Strings):
            return self.keeping(self.values.ends > self.values.starts)
        if self.holds_objects():
            is_empty = [isinstance(item, str | bytes) and not item for item in self.values.tolist()]
            return self.keeping(~np.array(is_empty, bool))
        return self

    def as_ids(self, spell: bool = False) -> Column:
        """The column with integers or strings for values. Other numbers must be exact and whole.

        With `spell`, integers that are among text, or past 64 bits, become text.
        """
        if isinstance(self.values, Strings) or self.values.dtype.kind in "iu":
            return self
        if self.holds_objects():
            return self.holding(self._objects_as_ids(spell))
        column = self.without_nan()
        if column.holds_floats():
            column._check_whole()
        return column.holding(column.array.astype(np.int64))

    def as_weights(self) -> Column:
        """The column with float32 values."""
        if isinstance(self.values, Strings) or self.holds_objects():
            kinds = set(map(type, self.values)) if self.holds_objects() else {str}
            if len(self.values) and not all(map(_is_number, kinds)):
                raise self._not_weights()
            values = np.fromiter(self.values, np.float64, len(self.values))
            return self.holding(values).as_weights()
        column = self.without_nan()
        with np.errstate(over="ignore"):
            return column.holding(column.array.astype(np.float32, copy=False))

    def first_non_number(self, among: int | None = None) -> int | None:
        """The first value that is no number, and does not spell one."""
        for index, value in enumerate(self.values[:among]):
            try:
                float(value)
            except (TypeError, ValueError):
                return index
        return None

    def _not_weights(self) -> TypeError:
        index = self.first_non_number()
        if index is None:
            index = next(i for i, value in enumerate(self.values) if not _is_number(type(value)))
        value = self.values[index]
        kind = "strings" if isinstance(value, str | bytes) else f"{type(value).__name__} objects"
        return TypeError(
            f"{self.label} holds {kind}, such as {self.quote(index)}; weights must be numbers, so mend "
            "any such cell and convert the column (in pandas: to_numeric)"
        )

    def _check_whole(self) -> None:
        values = self.array
        bits = 8 if is_bfloat16(values.dtype) else min(np.finfo(values.dtype).nmant + 1, 63)
        fraction = values != np.trunc(values)
        # 2^bits itself is out: it is also what 2^bits + 1 rounds to.
        bad = fraction | (np.abs(values) >= 2.0**bits)
        if bad.any():
            index = int(bad.argmax())
            if fraction[index] or np.isinf(values[index]):
                raise self._not_whole(index)
            raise ValueError(
                f"{self.label} holds {self.quote(index)}; {values.dtype} is exact only below 2^{bits}, so "
                "the id may have been rounded. Read the column as integers (in pandas: dtype='Int64' or "
                "'UInt64'; in pyarrow.csv: column_types)"
            )

    def _not_whole(self, index: int) -> ValueError:
        return ValueError(
            f"{self.label} holds {self.quote(index)}; ids must be whole numbers. In a frame, name such a "
            "column in `weights`, give it a function in `encoders`, or leave it out"
        )

    def _objects_as_ids(self, spell: bool) -> Values:
        items = self.array.tolist()
        examples = dict(zip(map(type, items), items))
        as_text = set()
        for kind, example in examples.items():
            if issubclass(kind, FLOATS):  # each width has a limit of its own
                floats = self.keeping(of_kinds(items, {kind}))
                floats.holding(floats.array.astype(np.array(example).dtype))._check_whole()
            elif issubclass(kind, Decimal):
                for index, item in enumerate(items):
                    if type(item) is kind and not (item.is_finite() and item == item.to_integral_value()):
                        raise self._not_whole(index)
            elif not (is_integer(kind) or issubclass(kind, str | bytes)):
                if not _is_its_text(example, isinstance(self.values, Categories)):
                    raise not_ids(self.label, example)
                as_text.add(kind)
        numbers = set(filter(_is_number, examples))
        text_of = functools.cache(_text_of)  # such a column has few distinct values
        items = [int(x) if type(x) in numbers else text_of(x) if type(x) in as_text else x for x in items]
        values = typed(items, set(map(type, items)))
        if isinstance(values, Strings) or values.dtype != object:
            return values
        if spell and not any(issubclass(kind, bytes | bool | np.bool_) for kind in examples):
            return Strings.from_objects([str(x) if type(x) is int else x for x in items], True)
        advice = "read it as text (in pandas.read_csv: dtype=str)"
        if len(numbers) == len(examples):
            raise OverflowError(
                f"{self.label} holds integers from {brief(min(items))} to {brief(max(items))}, "
                f"which fit neither int64 nor uint64; {advice}"
            )
        other = next(i for i, item in enumerate(items) if type(item) is not type(items[0]))
        raise TypeError(
            f"{self.label} mixes types, such as {self.quote(0)} and {self.quote(other)}; "
            f"{advice}, or encode it with a Hasher"
        )


def _is_its_text(item: object, is_category: bool) -> bool:
    """Whether an object that is no number or string has its text for an id.

    A date or an interval does, since that is what a CSV file has for it. So does any category,
    unless its text is Python's default, which is an address.
    """
    if type(item) is date or is_a(item, "pandas", "Interval"):
        return True
    return is_category and str(item) != object.__repr__(item)


def _text_of(item: Any) -> str:
    # Beside a missing value, pandas turns the bin (0, 5] into (0.0, 5.0]. That must stay the same id.
    ends = [item.left, item.right] if is_a(item, "pandas", "Interval") else [None]
    if all(isinstance(end, FLOATS) and end.is_integer() for end in ends):
        item = type(item)(int(item.left), int(item.right), item.closed)
    return str(item)


def is_integer(kind: type) -> bool:
    return issubclass(kind, (int, np.integer, np.bool_)) and kind is not np.timedelta64


def _is_number(kind: type) -> bool:
    return is_integer(kind) or issubclass(kind, (*FLOATS, Decimal))


def of_kinds(items: list[Any], kinds: set[type]) -> np.ndarray:
    """Whether the type of each item is among `kinds`."""
    if not kinds:
        return np.zeros(len(items), bool)
    return np.fromiter(map(kinds.__contains__, map(type, items)), bool, len(items))


def typed(items: list[Any], kinds: set[type]) -> Values:
    """Scalars of the types `kinds` as numbers or Strings, if that loses nothing; else as objects."""
    if kinds and kinds <= {bool, np.bool_}:
        return np.array(items, bool)
    if all(map(is_integer, kinds)):
        integers = items if kinds == {int} else list(map(int, items))
        for dtype in (np.int64, np.uint64):
            try:
                return np.array(integers, dtype)
            except OverflowError:
                continue
    for base in (str, bytes):
        if all(issubclass(kind, base) for kind in kinds):
            return Strings.from_objects(items, base is str)
    if len(kinds) == 1 and isinstance(items[0], FLOATS):
        return np.array(items)
    return np.fromiter(items, object, len(items))
