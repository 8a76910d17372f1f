"""Raw ids in the two forms that kernels read: an array of integers, or Strings."""

import struct
from collections.abc import Iterable, Sequence
from datetime import date
from decimal import Decimal
from typing import TypeAlias, cast

import numpy as np

from jagged._arguments import ArrayLike
from jagged._columns.column import Column, is_a
from jagged._columns.sources import read_column
from jagged._columns.strings import Strings, offsets_of
from jagged.backend.copies import copy_bytes
from jagged.backend.devices import CPU, device_of, to_host
from jagged.backend.dtypes import Array
from jagged.backend.kernels import cpu_kernel, inline

# What a caller may pass: a scalar, a list, an array, or a column of pandas, Polars, Arrow or Awkward.
RawIds: TypeAlias = ArrayLike | Iterable[object] | None
Ids: TypeAlias = np.ndarray | Strings
Text: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray]  # the data, starts and ends of Strings

_SHORT = 200  # ids; a longer list repays the general path, which prefetches
_PADDING = bytes(8)  # kernels read text 8 bytes at a time
_SCALARS = (type(None), str, bytes, int, float, np.generic, Decimal, date)
_KIND_WORDS = {"int": "integers", "str": "strings", "bytes": "bytes"}


def on_host(ids: RawIds) -> RawIds:
    return ids if device_of(ids) is CPU else to_host(cast(Array, ids))


def read_ids(ids: RawIds, label: str = "ids", spell: bool = False) -> Column:
    """Raw ids as a column of integers or Strings. With `spell`, integers among text become text."""
    return read_column(label, ids).as_ids(spell)


def read_flat(ids: RawIds, label: str = "ids", spell: bool = False) -> tuple[Column, tuple[int, ...]]:
    """Raw ids, from a scalar or a rectangular array, as a column of scalars and their shape."""
    if type(ids) is np.ndarray and ids.dtype == np.int64:
        return Column(label, CPU.contiguous(ids).reshape(-1)), ids.shape
    shape: tuple[int, ...] | None = None
    if isinstance(ids, _SCALARS) or is_a(ids, "uuid", "UUID") or is_a(ids, "pandas", "Interval"):
        shape = ()
        ids = [ids]
    elif isinstance(ids, np.ndarray):
        shape = ids.shape
        ids = np.ravel(ids)
    column = read_ids(ids, label, spell)
    if column.lengths is None:
        return column, (column.entries,) if shape is None else shape
    if shape is None and len(np.unique(column.lengths)) == 1:
        return column, (column.samples, int(column.lengths[0]))
    raise TypeError(
        f"{label} holds lists of ids; to map them, pass the encoder in the `encoders` "
        "of KeyedJaggedTensor.from_frame, or of a collection"
    )


def spread(rows: np.ndarray, column: Column, shape: tuple[int, ...]) -> np.ndarray:
    """The rows of a column's values, in the caller's shape, with 0 for those that are missing."""
    if column.present is None:
        return rows.reshape(shape)
    out = np.zeros(column.entries, np.int64)
    out[column.present] = rows
    return out.reshape(shape)


def pack_short(ids: object) -> np.ndarray | None:
    """A short list of int as int64, one of str as bytes with a zero after each id, anything else as None.

    Reading a column in general takes longer than a whole request should.
    """
    if type(ids) is not list or not 0 < len(ids) <= _SHORT:
        return None
    try:
        if type(ids[0]) is int:
            return np.frombuffer(struct.pack(f"{len(ids)}q", *ids), np.int64)
        data = "\0".join(ids).encode() + _PADDING
    except (TypeError, UnicodeError, struct.error):
        return None
    return np.frombuffer(data, np.uint8) if data.count(0) == len(ids) + 7 else None


@inline
def end_of_id(data: np.ndarray, start: int) -> int:
    """Where an id of `pack_short` ends."""
    end = start
    while data[end] != 0:
        end += 1
    return end


def read_only(array: np.ndarray) -> np.ndarray:
    """A view that cannot be written. Numba compiles once for each kind of array."""
    view = array.view()
    view.setflags(write=False)
    return view


def kind_of(ids: Ids) -> str:
    return ("str" if ids.is_text else "bytes") if isinstance(ids, Strings) else "int"


def as_text(ids: Strings) -> Text:
    """Strings as kernels take them. The arrays are always of one type, so that each kernel compiles once."""
    data = ids.data if len(ids.data) >= 8 else np.append(ids.data, np.zeros(8, np.uint8))
    starts = np.ascontiguousarray(ids.starts, np.int64)
    ends = np.ascontiguousarray(ids.ends, np.int64)
    return read_only(data), read_only(starts), read_only(ends)


@cpu_kernel
def _copy_text(text: Text, picks: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    data, starts, _ = text
    for index in range(len(picks)):
        start = starts[picks[index]]
        size = offsets[index + 1] - offsets[index]
        copy_bytes(out, offsets[index], data, start, size)


def pack_text(ids: Strings, picks: np.ndarray | None = None) -> Strings:
    """The picked strings, or all, end to end in memory of their own."""
    picks = np.arange(len(ids)) if picks is None else picks
    starts = ids.starts[picks]
    ends = ids.ends[picks]
    if ((starts < 0) | (ends < starts) | (ends > len(ids.data))).any():
        raise ValueError("the file of an encoder is damaged: its offsets do not match its strings")
    offsets = offsets_of(ends - starts)
    del starts, ends  # to lower the peak of building a vocabulary
    data = np.empty(offsets[-1], np.uint8)
    _copy_text(as_text(ids), picks, offsets, data)
    return Strings(data, offsets[:-1], offsets[1:], ids.is_text)


def take(ids: Ids, picks: np.ndarray) -> Ids:
    """`ids[picks]`, in memory of their own."""
    return pack_text(ids, picks) if isinstance(ids, Strings) else ids[picks]


def integer_dtype(parts: Sequence[np.ndarray]) -> type[np.integer]:
    """int64 if it holds them all, or else uint64."""
    highest = max((int(part.max(initial=0)) for part in parts if part.dtype.kind == "u"), default=0)
    if highest < 2**63:
        return np.int64
    if (lowest := min(int(part.min(initial=0)) for part in parts)) < 0:
        raise OverflowError(
            f"no integer type holds both the ids {lowest} and {highest}; give all as int64, or all as uint64"
        )
    return np.uint64


def join(parts: Sequence[Ids]) -> Ids:
    """Ids of one kind, end to end. Integers become int64 or uint64."""
    parts = [part for part in parts if len(part)] or [np.zeros(0, np.int64)]
    if numbers := [part for part in parts if not isinstance(part, Strings)]:
        dtype = integer_dtype(numbers)
        if len(parts) == 1:
            return numbers[0].astype(dtype, copy=False)
        return np.concatenate(numbers, dtype=dtype, casting="unsafe")
    texts = [part for part in parts if isinstance(part, Strings)]
    if len(texts) == 1:
        return texts[0]
    offsets = offsets_of(np.concatenate([text.ends - text.starts for text in texts]))
    data = np.concatenate([pack_text(text).data for text in texts])
    return Strings(data, offsets[:-1], offsets[1:], texts[0].is_text)


def require_kind(held: Ids, given: Ids, holder: str, label: str = "ids", storing: bool = False) -> None:
    """Refuse ids of another kind than those held. Bytes may look text up, but are not stored beside it."""
    if not len(held) or not len(given):
        return
    ours = _KIND_WORDS[kind_of(held)]
    theirs = _KIND_WORDS[kind_of(given)]
    if ours != theirs and (storing or "integers" in (ours, theirs)):
        example = given[0][:40] if isinstance(given, Strings) else int(given[0])
        raise TypeError(
            f"{holder} holds {ours}, but got {theirs}, such as {example!r}; convert {label} to {ours}"
        )
