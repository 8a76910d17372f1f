"""A collision-free mapping that learns new ids and forgets stale ones."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from jagged._arguments import ArrayLike, checked_integer
from jagged._ids.encoder import Description, Encoder, Mark
from jagged._ids.eviction import Evictions, Policy, Scores
from jagged._ids.index import MAX_IDS, NO_ROWS, GrowingIndex, Index, count_copies
from jagged._ids.raw import Ids, RawIds, join, on_host, read_flat, require_kind, spread, take
from jagged._ids.stored import SAMPLE, ZEROS, Read, Tensors, id_tensors, require_sound, restore_index, vector
from jagged._ids.suspect import warn_if_suspect
from jagged._ids.waiting import Waiting, fingerprints, ring_size
from jagged._storage.mapping import verify_source
from jagged.backend.devices import device_of, follows_data
from jagged.backend.dtypes import Array
from jagged.backend.runtime.memory import require_memory
from jagged.backend.runtime.signals import signals_held

Result = TypeVar("Result")

# Held from preparing an admission to applying it. One lock for all maps cannot deadlock a call that
# changes several, and a fork need only wait for it to find every map whole.
ADMITTING = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child keeps its parent's thread id, so it may release what was acquired here.
    os.register_at_fork(
        before=ADMITTING.acquire, after_in_parent=ADMITTING.release, after_in_child=ADMITTING.release
    )

_BYTES_PER_ROW = 68
_BYTES_PER_WAITING_ID = 44


class IdMap(Encoder):
    """Gives ids rows of their own as they arrive, and takes rows back when it is full. Row 0 is unknown.

    An id gets a row in the `admit` call in which it has been seen `min_count` times. Free rows go first.
    Then `evict` picks whose row to take: "lru" the id seen longest ago, "lfu" the one seen least, with
    old sightings fading, and None nobody's. A call never evicts an id that it contains. A collection refuses
    a batch whose rows have been evicted since, so encode a stream batch by batch.

    >>> users = IdMap(3)
    >>> users.admit(["ann", "bob", "ann"])
    (array([1, 2, 1]), array([1, 2]))
    >>> users.admit(["cy", "bob"])
    (array([1, 2]), array([1]))
    >>> users(["ann", "cy"]), users.decode([1, 2]).tolist()
    (array([0, 1]), ['cy', 'bob'])
    """

    __slots__ = (
        "_calls",
        "_evict",
        "_evictions",
        "_index",
        "_min_count",
        "_num_rows",
        "_scores",
        "_turned_away",
        "_used",
        "_waiting",
        "_writing",
    )
    _FORMAT = "jagged.IdMap"
    _NOUN = "an IdMap"
    # This rises whenever any map evicts, so that a collection need not ask each of its maps at every call.
    _evicting_calls = 0

    def __init__(self, num_rows: int, *, evict: Policy | None = "lru", min_count: int = 1) -> None:
        super().__init__()
        self._num_rows = checked_integer(num_rows, "num_rows", 1, MAX_IDS + 1)
        self._min_count = checked_integer(min_count, "min_count", 1, 2**31 - 1)
        if not (evict is None or (isinstance(evict, str) and evict in ("lru", "lfu"))):
            raise ValueError(f"evict must be 'lru', 'lfu' or None, got {evict!r}")
        self._evict = evict
        self._index = Index(NO_ROWS, np.zeros(1, np.int64))
        self._scores = evict and Scores(evict, self._num_rows, np.zeros(0), 1.0)
        self._waiting: Waiting | None = None
        if self._min_count > 1:
            self._waiting = Waiting(ring_size(self._num_rows), NO_ROWS, np.zeros(0, np.int32), 0)
        self._evictions = Evictions(self._num_rows, 0)
        self._used = self._calls = self._turned_away = 0
        self._writing = False

    def __len__(self) -> int:
        return self._num_rows

    def __contains__(self, id_: object) -> bool:
        return self._knows(id_)

    def __repr__(self) -> str:
        return (
            f"IdMap({self._num_rows:,} rows, evict={self._evict!r}, min_count={self._min_count}: "
            f"{self._used:,} ids, {self.evicted:,} evicted, {self._turned_away:,} turned away)"
        )

    @property
    def num_ids(self) -> int:
        """How many ids have a row now."""
        return self._used

    @property
    def evicted(self) -> int:
        """How many times an id has lost its row."""
        return self._evictions.clock

    @property
    def turned_away(self) -> int:
        """How many times an id was due a row and none could be had. An id counts once in a call."""
        return self._turned_away

    @follows_data
    def admit(self, ids: RawIds) -> tuple[Array, Array]:
        """Count these ids, and return the row of each and the rows that this call gave to a new owner.

        A table must reset those rows, as a collection that holds the map does. A call that raises has
        changed nothing.
        """
        device = device_of(ids)
        ids = on_host(ids)
        with ADMITTING:
            admission = prepare_admission(self, {"ids": ids}, ["ids"])
            result = device.put(admission.rows["ids"]), device.put(admission.new_rows)
            with signals_held():
                admission.apply()
        return result

    @follows_data
    def decode(self, rows: ArrayLike) -> np.ndarray:
        """The id that has each row now, as an array of Python objects; None for row 0, free rows and -1."""
        with ADMITTING:
            return self._index.decode(rows, len(self), self._used, "the IdMap")

    def _mark(self) -> Mark:
        return self._token, self.evicted, self._used + self.evicted, self._signature(0)

    def _signature(self, admitted: int) -> str:
        return f"IdMap({self._num_rows})"  # It does not remember which ids it had earlier.

    def _takes_integers(self) -> bool:
        return self._index.takes_integers()

    def _rows_changed_since(self, clock: int) -> np.ndarray:
        """The rows, ascending, that have lost an owner after the clock of a mark."""
        with ADMITTING:
            return self._evictions.rows_lost_since(clock)

    def _changed_since(self, rows: np.ndarray, clock: int) -> np.ndarray:
        """For each of `rows`, whether it has lost an owner after the clock of a mark."""
        return self._evictions.lost_since(rows, clock)

    def _between_admissions(self, look: Callable[[Index], Result]) -> Result:
        """A lookup takes no lock, unless an admission turns out to have written meanwhile."""
        calls = self._calls
        result = look(self._index)
        if not self._writing and self._calls == calls:
            return result
        with ADMITTING:
            return look(self._index)

    def _find(self, ids: Ids) -> np.ndarray:
        def look(index: Index) -> np.ndarray:
            require_kind(index.ids, ids, "the IdMap")
            return index.find(ids)

        return self._between_admissions(look)

    def _find_short(self, packed: np.ndarray, count: int) -> np.ndarray | None:
        return self._between_admissions(lambda index: index.find_short(packed, count))

    def _free_and_evicted(self, count: int, spared: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Up to `count` rows for new ids: the free ones, and those to take from other ids."""
        free = np.arange(self._used + 1, min(self._used + 1 + count, self._num_rows), dtype=np.int64)
        if self._scores is None or len(free) == count:
            return free, NO_ROWS
        return free, self._scores.victims(count - len(free), np.asarray(join([free, *spared])))

    def _growing(self, like: Ids) -> GrowingIndex:
        """The index, with room for every row. One that came from a file is checked and copied."""
        if isinstance(self._index, GrowingIndex):
            return self._index
        verify_source(self._index.slots)
        require_sound(self._index.ids)
        ids = self._index.ids if self._used else like[:0]
        return GrowingIndex.holding(ids, self._num_rows - 1, np.arange(1, self._used + 1))

    def _describe(self) -> tuple[Description, Tensors]:
        verify_source(self._index.slots)
        with ADMITTING:
            description: Description = {
                "num_rows": self._num_rows,
                "evict": self._evict,
                "min_count": self._min_count,
                "clock": self._calls,
                "evicted": self.evicted,
                "turned_away": self._turned_away,
            }
            ids = take(self._index.ids, np.arange(self._used))
            kind, tensors = id_tensors(ids)
            if self._scores is not None:
                description["weight"] = self._scores.weight
                tensors["scores"] = self._scores.first(len(ids))
            if self._waiting is not None:
                description["head"] = self._waiting.head
                tensors |= self._waiting.tensors()
        tensors["slots"] = Index.of(ids).slots
        return {**description, "kind": kind, "has_slots": True}, tensors

    def _restore(self, description: Description, read: Read) -> None:
        IdMap.__init__(
            self, description["num_rows"], evict=description["evict"], min_count=description["min_count"]
        )
        self._calls = checked_integer(description["clock"], "clock")
        self._turned_away = checked_integer(description["turned_away"], "turned_away")
        self._evictions = Evictions(self._num_rows, checked_integer(description["evicted"], "evicted"))
        self._index = restore_index(description["kind"], read, description["has_slots"])
        self._used = checked_integer(len(self._index.ids), "the number of ids", 0, self._num_rows - 1)
        if self._evict is not None:
            if not 1 <= (weight := float(description["weight"])) <= 2.0**500:
                raise ValueError(f"its weight {weight} is out of range")
            scores = vector(read, "scores", np.float64, length=self._used)
            if self._used and not scores[-SAMPLE:].any():
                raise ValueError(ZEROS)
            self._scores = Scores(self._evict, self._num_rows, scores, weight)
        if self._waiting is not None:
            size = ring_size(self._num_rows)
            keys = vector(read, "waiting_ids", np.int64)
            checked_integer(len(keys), "the number of waiting ids", 0, size)
            counts = vector(read, "waiting_counts", np.int32, length=len(keys))
            head = checked_integer(description["head"], "head", 0, size - 1)
            self._waiting = Waiting(size, keys, counts, head)

    def __getstate__(self) -> dict[str, object]:
        with ADMITTING:
            state = super().__getstate__()
            if self._evictions.lost_at.flags.writeable:
                state["_lost_at"] = self._evictions.lost_at.copy()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        lost_at = state.pop("_lost_at", None)
        super().__setstate__(state)
        if lost_at is not None:
            self._evictions.lost_at = np.array(lost_at)


class Admission:
    """One call of `admit`, worked out in full. The map changes only in `apply`."""

    rows: dict[str, np.ndarray]  # by label; `prepare_admission` fills it in

    def __init__(self, id_map: IdMap, ids: Ids, spared: list[np.ndarray]) -> None:
        self._map = id_map
        self._calls = id_map._calls
        self.seen = id_map._index.find(ids)  # the row of each id

        # The distinct ids that have no row, and how often each has been seen.
        missed = np.flatnonzero(self.seen == 0)
        copies = count_copies(ids[missed])
        firsts = np.flatnonzero(copies.counts > 0)
        unknown = ids[missed[firsts]]
        counts = copies.counts[firsts]
        waiting = id_map._waiting
        if not (id_map._used or id_map._turned_away or (waiting and waiting.head)):  # its first ids
            warn_if_suspect(unknown, "the IdMap")
        if waiting is not None:
            keys = fingerprints(unknown)
            waited_at, earlier = waiting.find(keys)
            counts = np.minimum(np.add(counts, earlier, dtype=np.int64), id_map._min_count)

        # Those seen often enough get rows in order of appearance, as long as rows can be had.
        due = np.flatnonzero(counts >= id_map._min_count)
        free, self._evicted = id_map._free_and_evicted(len(due), [self.seen, *spared])
        self.new_rows = np.append(free, self._evicted)
        self._turned_away = len(due) - len(self.new_rows)
        admitted = due[: len(self.new_rows)]
        given = np.zeros(len(missed), np.int64)  # the new row, at each id's first copy
        given[firsts[admitted]] = self.new_rows
        self.seen[missed] = given.take(copies.first_copy)
        self.newcomers = take(unknown, admitted)
        if waiting is not None:
            stays = given[firsts] == 0
            self._still_waiting = waited_at, keys[stays], counts[stays]

        # Whatever is slow or can fail comes before `apply`: allocating, and compiling.
        if len(self.new_rows):
            self._index = id_map._growing(self.newcomers).with_room_for(self.newcomers)
        if len(self._evicted):
            id_map._evictions.allocate()
        if id_map._scores is not None:
            id_map._scores.allocate()

    def apply(self) -> None:
        """Change the map. Call it once, with ADMITTING and signals held."""
        id_map = self._map
        if id_map._calls != self._calls:
            raise RuntimeError("the IdMap changed in the middle of this call, as from a signal handler")
        id_map._writing = True
        if len(self._evicted):
            self._index.unlink(self._evicted)
            id_map._evictions.record(self._evicted)
            IdMap._evicting_calls += 1
        if len(self.new_rows):
            self._index.assign(self.newcomers, self.new_rows)
            id_map._index = self._index
        if id_map._waiting is not None:
            id_map._waiting.move(*self._still_waiting)
        id_map._calls += 1
        if id_map._scores is not None:
            id_map._scores.count(self.seen, self.new_rows, len(self._evicted), id_map._calls)
        id_map._used += len(self.new_rows) - len(self._evicted)
        id_map._turned_away += self._turned_away
        id_map._writing = False


def prepare_admission(id_map: IdMap, columns: Mapping[str, RawIds], counted: Collection[str]) -> Admission:
    """One `admit` of the `counted` columns. The others are only looked up, and their ids are not evicted.

    Columns are on the host, and named by their labels in messages. Hold ADMITTING until `apply` has run.
    """
    torch_data = sys.modules.get("torch.utils.data")  # a worker has imported it
    if torch_data is not None and torch_data.get_worker_info() is not None:
        raise RuntimeError(
            "cannot admit ids in a DataLoader worker: it has only a copy of the IdMap, so the trainer would "
            "never learn of them; yield raw ids and encode them in the training loop, or use num_workers=0"
        )
    read = {label: read_flat(ids, label) for label, ids in columns.items()}
    values = {label: column.values for label, (column, _) in read.items()}
    held = id_map._index.ids
    holder = "the IdMap"
    for label in sorted(values, key=lambda label: label not in counted):
        require_kind(held, values[label], holder, label, storing=label in counted)
        if not len(held) and label in counted:
            held = values[label]
            holder = f"{label}, which shares the IdMap,"
    if not isinstance(id_map._index, GrowingIndex):
        waiting = 0 if id_map._waiting is None else _BYTES_PER_WAITING_ID * ring_size(len(id_map))
        require_memory(_BYTES_PER_ROW * len(id_map) + waiting, f"an IdMap of {len(id_map):,} rows")

    to_count = {label: ids for label, ids in values.items() if label in counted}
    rows = {label: id_map._index.find(ids) for label, ids in values.items() if label not in counted}
    try:
        admission = Admission(id_map, join([*to_count.values()]), [*rows.values()])
    except OverflowError as error:
        raise OverflowError(f"cannot admit {', '.join([*to_count][:10])}: {error}") from None
    if rows and len(admission.new_rows):  # a column that is only looked up may hold a newcomer too
        newcomers = Index.of(admission.newcomers)
        given = np.append(0, admission.new_rows)
        rows = {label: old + given[newcomers.find(values[label])] for label, old in rows.items()}
    first = 0
    for label, ids in to_count.items():
        rows[label] = admission.seen[first : first + len(ids)]
        first += len(ids)
    admission.rows = {label: spread(rows[label], *read[label]) for label in read}
    return admission
