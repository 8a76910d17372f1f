"""The one hash index behind vocabularies and id maps. Id i of its ids has row i + 1."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np

from jagged._arguments import ArrayLike
from jagged._columns.strings import Strings
from jagged._ids import slots as kernels
from jagged._ids.raw import Ids, integer_dtype, on_host, read_only
from jagged.backend.compiler.numba_internals import entry_point
from jagged.backend.devices import CPU

MAX_IDS = 2**31 - 2
_AT_ONCE = 1 << 13

_NO_DATA = read_only(np.zeros(0, np.uint8))


def _keys(ids: Ids) -> kernels.Keys:
    if isinstance(ids, Strings):
        starts, ends = (read_only(np.ascontiguousarray(part, np.int64)) for part in (ids.starts, ids.ends))
        return True, read_only(ids.data), starts, ends
    bits = read_only(ids.view(np.int64) if ids.itemsize == 8 else ids.astype(np.int64))
    return False, _NO_DATA, bits, bits


def _free_slots(count: int) -> np.ndarray:
    """At most half of them are ever taken."""
    if count > MAX_IDS:
        raise ValueError(f"{count:,} ids pass the limit of {MAX_IDS:,}; give them in several calls")
    return np.zeros(2 * count + 1, np.int64)


class Distinct(NamedTuple):
    """The distinct ids of a sequence, in order of first appearance."""

    firsts: np.ndarray  # where each first appears
    counts: np.ndarray  # how often it does
    places: np.ndarray  # for each id of the sequence, its place among them


def distinct(ids: Ids) -> Distinct:
    slots, places = _free_slots(len(ids)), np.arange(1, len(ids) + 1, dtype=np.int32)
    kernels.link(slots, _keys(ids), places)
    count = np.count_nonzero(slots)
    del slots
    found = Distinct(np.empty(count, np.int32), np.zeros(count, np.int32), places)
    kernels.tally(places, found.firsts, found.counts)
    return found


class Index:
    """Finds the rows of ids. `ids` are Strings, or contiguous int64 or uint64."""

    def __init__(self, ids: Ids, slots: np.ndarray) -> None:
        self.ids, self.slots = ids, slots
        self._keys, self._read_slots = _keys(ids), read_only(slots)
        self._is_unsigned = not isinstance(ids, Strings) and ids.dtype == np.uint64
        self._short_kernel: Callable[..., object] | None = None

    @classmethod
    def of(cls, ids: Ids, rows: np.ndarray | None = None) -> Self:
        """The index of all `ids`, which must differ, or of those with these rows."""
        index = cls(ids, _free_slots(len(ids)))
        count = len(ids if rows is None else rows)
        for first in range(0, count, _AT_ONCE):
            stop = min(first + _AT_ONCE, count)
            part = np.arange(first + 1, stop + 1) if rows is None else rows[first:stop]
            kernels.link(index.slots, index._keys, part.astype(np.int32))
        if np.count_nonzero(index.slots) != count:
            raise ValueError("it repeats an id")
        return index

    def takes_integers(self) -> bool:
        """An index with no ids yet takes any kind."""
        return not isinstance(self.ids, Strings) or not len(self.ids)

    def find(self, ids: Ids) -> np.ndarray:
        """The int64 row of each id, or 0. They must be of the index's kind, unless either is empty."""
        if not len(ids) or not len(self.ids):
            return np.zeros(len(ids), np.int64)
        rows, keys = np.empty(len(ids), np.int64), _keys(ids)
        groups, arguments = -(-len(ids) // kernels.GROUP), (self._read_slots, self._keys, keys, rows)
        CPU.launch(kernels.find_group, groups, *arguments, work=128 * len(ids))
        if not isinstance(ids, Strings) and (ids.dtype == np.uint64) != self._is_unsigned:
            rows[keys[2] < 0] = 0  # -1 has the bits of 2^64 - 1, but is another id
        return rows

    def find_short(self, packed: np.ndarray, count: int) -> np.ndarray | None:
        """`find` for what `pack_short` gives, or None if that needs a closer look."""
        is_text = packed.itemsize == 1
        if is_text != self._keys[0] or self._is_unsigned:
            return None
        rows = np.empty(count, np.int64)
        if self._short_kernel is None:  # Numba would take longer to type the arguments than the kernel runs
            kernel = kernels.find_short_text if is_text else kernels.find_short_integers
            self._short_kernel = entry_point(kernel, (self._read_slots, self._keys, packed, rows))
        self._short_kernel(self._read_slots, self._keys, packed, rows)
        return rows

    def decode(self, rows: ArrayLike, num_rows: int, used: int, holder: str) -> np.ndarray:
        """The id of each row as a Python object; None for row 0, and for those past `used`."""
        rows = np.asarray(on_host(rows))
        if rows.size and rows.dtype.kind not in "iu":
            raise TypeError(f"rows must be integers, got {rows.dtype}")
        if (outside := (rows < 0) | (rows >= num_rows)).any():
            raise IndexError(f"row {rows[outside][0]} is outside {holder}'s {num_rows} rows")
        ids, owned = np.full(rows.shape, None, object), (rows > 0) & (rows <= used)
        ids[owned] = np.asarray(self.ids[rows[owned].astype(np.int64) - 1], object)
        return ids

    def link(self, rows: np.ndarray) -> None:
        """Let `find` give these rows, whose ids are in place."""
        kernels.link(self.slots, self._keys, rows.astype(np.int32))

    def unlink(self, rows: np.ndarray) -> None:
        """Forget the ids of these rows."""
        kernels.unlink(self.slots, self._keys, rows.astype(np.int32))

    def compile(self) -> None:
        """Compile `link` and `unlink`, which will be called while signals are held."""
        self.link(np.zeros(0))
        self.unlink(np.zeros(0))


class GrowingIndex(Index):
    """An index with room for a fixed number of ids, whose rows can change owner.

    New text goes after the `filled` bytes of a buffer, which is packed afresh when it runs out.
    """

    filled = 0

    @classmethod
    def holding(cls, ids: Ids, capacity: int) -> "GrowingIndex":
        """A copy of `ids`, followed by free rows."""
        if isinstance(ids, Strings):
            data, offsets = ids.packed()
            starts, ends = (np.pad(part, (0, capacity - len(ids))) for part in (offsets[:-1], offsets[1:]))
            padded: Ids = Strings(data, starts, ends, ids.is_text)
        else:
            padded = np.pad(ids, (0, capacity - len(ids)))
        index = cls.of(padded, np.arange(1, len(ids) + 1))
        index.filled = len(padded.data) if isinstance(padded, Strings) else 0
        return index

    def with_room_for(self, ids: Ids) -> "GrowingIndex":
        """This index, or an equal one whose arrays can take `ids`."""
        held = self.ids
        if not isinstance(held, Strings):
            assert not isinstance(ids, Strings)
            if ids.dtype == held.dtype or (ids.view(np.int64) >= 0).all():
                return self
            return GrowingIndex(held.view(integer_dtype([held, ids])), self.slots)
        assert isinstance(ids, Strings)
        if self.filled + len(ids.data) <= len(held.data):
            return self
        data, offsets = held.packed()
        # Spare bytes in proportion to this work, so that it adds a constant to the cost of each new byte.
        spare = max(len(data) + len(ids.data), len(held))
        buffer = np.pad(data, (0, len(ids.data) + spare))
        index = GrowingIndex(Strings(buffer, offsets[:-1].copy(), offsets[1:], held.is_text), self.slots)
        index.filled = len(data)
        return index

    def assign(self, ids: Ids, rows: np.ndarray) -> None:
        """Give `rows`, which are not linked, to `ids`, which `take` has packed and which have room."""
        if isinstance(self.ids, Strings):
            assert isinstance(ids, Strings)
            self.ids.data[self.filled : self.filled + len(ids.data)] = ids.data
            self.ids.starts[rows - 1] = self.filled + ids.starts
            self.ids.ends[rows - 1] = self.filled + ids.ends
            self.filled += len(ids.data)
        else:
            self.ids[rows - 1] = ids
        self.link(rows)
