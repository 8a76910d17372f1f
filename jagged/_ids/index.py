"""The one hash index behind vocabularies and id maps. Id i of its ids has row i + 1."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jagged._arguments import ArrayLike
from jagged._columns.strings import Strings
from jagged._ids import slots as kernels
from jagged._ids.hashing import in_groups, keys_of
from jagged._ids.raw import Ids, as_text, integer_dtype, on_host, pack_text, read_only
from jagged.backend.compiler.numba_internals import entry_point

MAX_IDS = 2**31 - 2
NO_ROWS = np.zeros(0, np.int64)


class Copies(NamedTuple):
    """Which ids of a sequence are equal."""

    first_copy: np.ndarray  # for each id, where it first appears
    counts: np.ndarray  # at that place, how often it appears; 0 elsewhere


def _count_keys(keys: np.ndarray) -> tuple[np.ndarray, Copies]:
    """Slots that hold the distinct keys, at most half full, and the keys' copies."""
    if len(keys) > MAX_IDS:
        raise ValueError(f"{len(keys):,} ids pass the limit of {MAX_IDS:,}; give them in several calls")
    slots = np.zeros(2 * len(keys) + 1, np.int64)
    copies = Copies(np.empty(len(keys), np.int32), np.zeros(len(keys), np.int32))
    kernels.count_copies(slots, keys, *copies)
    return slots, copies


def count_copies(ids: Ids) -> Copies:
    """Compare keys. If two different strings turn out to share one, start again with another salt."""
    for salt in range(16):
        copies = _count_keys(keys_of(ids, salt))[1]
        if not isinstance(ids, Strings) or kernels.are_copies(as_text(ids), copies.first_copy):
            return copies
    raise ValueError("the column is damaged: its offsets do not match its strings")


class Index:
    """Finds the rows of ids. `ids` are Strings, or contiguous int64 or uint64."""

    def __init__(self, ids: Ids, slots: np.ndarray) -> None:
        self.ids = ids
        self.slots = slots
        self._arguments = read_only(slots), as_text(ids) if isinstance(ids, Strings) else keys_of(ids)
        self._is_unsigned = not isinstance(ids, Strings) and ids.dtype == np.uint64
        self._short_kernel: Callable[..., object] | None = None

    @staticmethod
    def of(ids: Ids) -> Index:
        """The index of `ids`, which must all differ."""
        slots, copies = _count_keys(keys_of(ids))
        index = Index(ids, slots)
        if not copies.counts.all():
            if not count_copies(ids).counts.all():
                raise ValueError("it repeats an id")
            index.link(np.flatnonzero(copies.counts == 0) + 1)  # strings that only share a key
        return index

    def takes_integers(self) -> bool:
        """An index with no ids yet takes any kind."""
        return not isinstance(self.ids, Strings) or not len(self.ids)

    def find(self, ids: Ids) -> np.ndarray:
        """The int64 row of each id, or 0. They must be of the index's kind, unless either is empty."""
        if not len(ids) or not len(self.ids):
            return np.zeros(len(ids), np.int64)
        rows = np.empty(len(ids), np.int64)
        if isinstance(ids, Strings):
            in_groups(kernels.find_text, len(ids), *self._arguments, as_text(ids), np.empty_like(rows), rows)
            return rows
        keys = keys_of(ids)
        in_groups(kernels.find_integers, len(ids), *self._arguments, keys, rows)
        if (ids.dtype == np.uint64) != self._is_unsigned:
            rows[keys < 0] = 0  # -1 has the bits of 2^64 - 1, but is another id
        return rows

    def find_short(self, packed: np.ndarray, count: int) -> np.ndarray | None:
        """`find` for what `pack_short` gives, or None if that needs a closer look."""
        is_text = packed.itemsize == 1
        if is_text != isinstance(self.ids, Strings) or self._is_unsigned:
            return None
        rows = np.empty(count, np.int64)
        if self._short_kernel is None:  # Numba would take longer to type the arguments than the kernel runs
            if not len(self.ids):
                return None
            kernel = kernels.find_short_text if is_text else kernels.find_short_integers
            self._short_kernel = entry_point(kernel, (*self._arguments, packed, rows))
        self._short_kernel(*self._arguments, packed, rows)
        return rows

    def decode(self, rows: ArrayLike, num_rows: int, used: int, holder: str) -> np.ndarray:
        """The id of each row as a Python object; None for -1, for row 0, and for rows past `used`."""
        rows = np.asarray(on_host(rows))
        if rows.size and rows.dtype.kind not in "iu":
            raise TypeError(f"rows must be integers, got {rows.dtype}")
        outside = (rows < -1) | (rows >= num_rows)
        if outside.any():
            raise IndexError(f"row {rows[outside][0]} is outside {holder}'s {num_rows} rows")
        ids = np.full(rows.shape, None, object)
        owned = (rows > 0) & (rows <= used)
        ids[owned] = np.asarray(self.ids[rows[owned].astype(np.int64) - 1], object)
        return ids

    def link(self, rows: np.ndarray) -> None:
        """Let `find` give these rows, whose ids are in place."""
        kernels.link(self.slots, keys_of(self.ids[rows - 1]), rows)

    def unlink(self, rows: np.ndarray) -> None:
        """Forget the ids of these rows."""
        kernels.unlink(self.slots, keys_of(self.ids[rows - 1]), rows)


class GrowingIndex(Index):
    """An index with room for a fixed number of ids, whose rows can change owner.

    New text goes after the `filled` bytes of a buffer, which is packed afresh when it runs out.
    """

    filled = 0

    @staticmethod
    def holding(ids: Ids, capacity: int, rows: np.ndarray) -> GrowingIndex:
        """A copy of `ids`, followed by free rows, in which only `rows` are linked."""
        padding = (0, capacity - len(ids))
        # At most a quarter are taken, which keeps short the probes that every eviction has to mend.
        slots = np.zeros(min(4 * capacity + 1, 2**32), np.int64)
        if isinstance(ids, Strings):
            text = pack_text(ids)
            padded = replace(text, starts=np.pad(text.starts, padding), ends=np.pad(text.ends, padding))
            index = GrowingIndex(padded, slots)
            index.filled = len(text.data)
        else:
            index = GrowingIndex(np.pad(ids, padding), slots)
        index.link(rows)
        index.unlink(NO_ROWS)  # compile it now, since it will run while signals are held
        return index

    def with_room_for(self, ids: Ids) -> GrowingIndex:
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
        text = pack_text(held)
        # Spare bytes in proportion to this work, so that it adds a constant to the cost of each new byte.
        spare = max(len(text.data) + len(ids.data), len(held), 8)
        data = np.pad(text.data, (0, len(ids.data) + spare))
        # The starts are copied because packed strings share one array of starts and ends.
        index = GrowingIndex(replace(text, data=data, starts=text.starts.copy()), self.slots)
        index.filled = len(text.data)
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
        kernels.link(self.slots, keys_of(ids), rows)
