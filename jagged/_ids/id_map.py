"""A collision-free mapping that learns new ids and forgets stale ones."""

import collections
import operator
import os
import threading
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from jagged._arguments import ArrayLike, checked_integer
from jagged._ids.encoder import Description, Encoder
from jagged._ids.eviction import Policy, Scores
from jagged._ids.index import MAX_IDS, GrowingIndex, Index, Step, distinct
from jagged._ids.raw import Ids, RawIds, join, on_host, read_flat, require_kind, spread, take
from jagged._ids.stored import Read, Tensors, index_tensors, require_sound, restore_index, vector
from jagged._ids.waiting import Waiting, fingerprints, ring_size
from jagged.backend.devices import device_of, follows_data
from jagged.backend.dtypes import Array
from jagged.backend.runtime.memory import require_memory

Result = TypeVar("Result")

# Held from preparing an admission to committing it. One lock for all maps cannot deadlock a call that
# changes several, and a fork need only wait for it to find every map whole.
ADMITTING = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A child keeps its parent's thread id, so it may release what was acquired here.
    os.register_at_fork(
        before=ADMITTING.acquire, after_in_parent=ADMITTING.release, after_in_child=ADMITTING.release
    )

_TICKET = "the IdMap changed in the middle of this call, as from a signal handler"
_BYTES_PER_ROW, _BYTES_PER_WAITING_ID = 44, 28
_NO_ROWS = np.zeros(0, np.int64)


class Admission(NamedTuple):
    """What an `admit` will do. Nothing has changed until the steps of `commit` have run, in order."""

    rows: dict[str, np.ndarray]
    new_rows: np.ndarray
    commit: list[Step]


class IdMap(Encoder):
    """Gives ids rows of their own as they arrive, and takes rows back when it is full. Row 0 is unknown.

    An id gets a row in the `admit` call in which it has been seen `min_count` times. Free rows go first.
    Then `evict` picks whose row to take: "lru" the id seen longest ago, "lfu" the one seen least, with
    old sightings fading, and None nobody's. A call never evicts an id that it contains. An eviction makes
    earlier rows stale, so encode a stream batch by batch.

    >>> users = IdMap(3)
    >>> users.admit(["ann", "bob", "ann"])
    (array([1, 2, 1]), array([1, 2]))
    >>> users.admit(["cy", "bob"])
    (array([1, 2]), array([1]))
    >>> users(["ann", "cy"]), users.decode([1, 2]).tolist()
    (array([0, 1]), ['cy', 'bob'])
    """

    __slots__ = (
        *("_num_rows", "_evict", "_min_count", "_index", "_scores", "_waiting"),
        *("_used", "_clock", "_evicted", "_turned_away", "_ticket"),
    )
    _FORMAT, _NOUN = "jagged.IdMap", "an IdMap"

    def __init__(self, num_rows: int, *, evict: Policy | None = "lru", min_count: int = 1) -> None:
        self._num_rows = checked_integer(num_rows, "num_rows", 1, MAX_IDS + 1)
        self._min_count = checked_integer(min_count, "min_count", 1, 2**31 - 1)
        if not (evict is None or (isinstance(evict, str) and evict in ("lru", "lfu"))):
            raise ValueError(f"evict must be 'lru', 'lfu' or None, got {evict!r}")
        self._evict = evict
        self._index = Index(_NO_ROWS, np.zeros(1, np.int64))
        self._scores = evict and Scores(evict, self._num_rows - 1, np.zeros(0), 1.0)
        self._waiting: Waiting | None = None
        if self._min_count > 1:
            self._waiting = Waiting(ring_size(self._num_rows), _NO_ROWS, np.zeros(0, np.int32), 0)
        self._used = self._clock = self._evicted = self._turned_away = 0
        self._ticket = {_TICKET}  # a commit empties it first, and leaves a new one last

    def __len__(self) -> int:
        return self._num_rows

    def __contains__(self, id_: object) -> bool:
        return self._knows(id_)

    def __repr__(self) -> str:
        return (
            f"IdMap({self._num_rows:,} rows, evict={self._evict!r}, min_count={self._min_count}: "
            f"{self._used:,} ids, {self._evicted:,} evicted, {self._turned_away:,} turned away)"
        )

    @property
    def num_ids(self) -> int:
        """How many ids have a row now."""
        return self._used

    @property
    def evicted(self) -> int:
        """How many times an id has lost its row."""
        return self._evicted

    @property
    def turned_away(self) -> int:
        """How many times an id was due a row and none could be had. An id counts once in a call."""
        return self._turned_away

    @follows_data
    def admit(self, ids: RawIds) -> tuple[Array, Array]:
        """Count these ids, and return the row of each and the rows that this call gave to a new owner.

        A table must reset those rows; a collection's `encode(..., admit=True)` does both. A call that
        raises has changed nothing.
        """
        device, ids = device_of(ids), on_host(ids)
        with ADMITTING:
            admission = prepare_admission(self, {"ids": ids}, ["ids"])
            result = device.put(admission.rows["ids"]), device.put(admission.new_rows)
            collections.deque(map(operator.call, admission.commit), 0)  # one C loop, which no signal cuts
        return result

    @follows_data
    def decode(self, rows: ArrayLike) -> np.ndarray:
        """The id that has each row now, as an array of Python objects, with None for row 0 and free rows."""
        with ADMITTING:
            return self._index.decode(rows, len(self), self._used, "the IdMap")

    def _between_commits(self, look: Callable[[Index], Result]) -> Result:
        """Lookups take no lock, unless a commit turns out to have overlapped them."""
        ticket = self._ticket
        result = look(self._index)
        if ticket:
            return result
        with ADMITTING:
            return look(self._index)

    def _find(self, ids: Ids) -> np.ndarray:
        def look(index: Index) -> np.ndarray:
            require_kind(index.ids, ids, "the IdMap")
            return index.find(ids)

        return self._between_commits(look)

    def _find_short(self, packed: np.ndarray, count: int) -> np.ndarray | None:
        return self._between_commits(lambda index: index.find_short(packed, count))

    def _free_and_evicted(self, count: int, spared: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        free = np.arange(self._used + 1, min(self._used + 1 + count, self._num_rows), dtype=np.int64)
        if self._scores is None or len(free) == count:
            return free, _NO_ROWS
        return free, self._scores.victims(count - len(free), np.concatenate([free, *spared]))

    def _growing(self, like: Ids) -> GrowingIndex:
        """The index, with room for every row. One that came from a file is checked and copied."""
        if isinstance(self._index, GrowingIndex):
            return self._index
        require_sound(self._index.ids)
        return GrowingIndex.holding(self._index.ids if self._used else like[:0], self._num_rows - 1)

    def _admitting(
        self, ids: Ids, others: list[np.ndarray]
    ) -> tuple[np.ndarray, Ids, np.ndarray, list[Step]]:
        """The rows of `ids`, the ids that get a new one, those rows, and the steps. `others` are spared."""
        steps: list[Step] = [partial(self._ticket.remove, _TICKET)]
        rows = self._index.find(ids)
        (missed,) = np.nonzero(rows == 0)
        firsts, counts, places = distinct(ids[missed])
        unknown = ids[missed[firsts]]
        if self._waiting is not None:
            keys = fingerprints(unknown)
            waited_at, earlier = self._waiting.find(keys)
            counts = np.minimum(np.add(counts, earlier, dtype=np.int64), self._min_count)

        (due,) = np.nonzero(counts >= self._min_count)
        free, evicted = self._free_and_evicted(len(due), [rows, *others])
        new_rows, given = np.append(free, evicted), np.zeros(len(unknown), np.int64)
        given[due[: len(new_rows)]] = new_rows
        rows[missed], newcomers = given[places], unknown[given > 0]

        index = self._index
        if len(new_rows):
            index, assignment = self._growing(newcomers).assigning(newcomers, new_rows, evicted)
            steps += assignment
        if self._waiting is not None:
            steps += self._waiting.moving(waited_at, keys[given == 0], counts[given == 0])
        if self._scores is not None:
            steps += self._scores.counting(rows.copy(), new_rows.copy(), len(evicted), self._clock + 1)
        after = {
            "_index": index,
            "_used": self._used + len(free),
            "_clock": self._clock + 1,
            "_evicted": self._evicted + len(evicted),
            "_turned_away": self._turned_away + len(due) - len(new_rows),
            "_ticket": {_TICKET},
        }
        return rows, newcomers, new_rows, steps + [partial(setattr, self, *item) for item in after.items()]

    def _describe(self) -> tuple[Description, Tensors]:
        with ADMITTING:
            description: Description = {
                **{"num_rows": self._num_rows, "evict": self._evict, "min_count": self._min_count},
                **{"clock": self._clock, "evicted": self._evicted, "turned_away": self._turned_away},
            }
            ids, tensors = take(self._index.ids, np.arange(self._used)), {}
            if self._scores is not None:
                description["weight"], tensors["scores"] = self._scores.weight, self._scores.first(len(ids))
            if self._waiting is not None:
                description["head"] = self._waiting.head
                tensors |= self._waiting.tensors()
        kind, stored = index_tensors(Index.of(ids))
        return {**description, "kind": kind, "has_slots": True}, stored | tensors

    def _restore(self, description: Description, read: Read) -> None:
        IdMap.__init__(
            self, description["num_rows"], evict=description["evict"], min_count=description["min_count"]
        )
        self._clock, self._evicted, self._turned_away = (
            checked_integer(description[name], name) for name in ("clock", "evicted", "turned_away")
        )
        self._index = restore_index(description["kind"], read, description["has_slots"])
        self._used = checked_integer(len(self._index.ids), "the number of ids", 0, self._num_rows - 1)
        if self._evict is not None:
            if not 1 <= (weight := float(description["weight"])) <= 2.0**500:
                raise ValueError(f"its weight {weight} is out of range")
            scores = vector(read, "scores", np.float64, length=self._used)
            self._scores = Scores(self._evict, self._num_rows - 1, scores, weight)
        if self._waiting is not None:
            size, keys = ring_size(self._num_rows), vector(read, "waiting_ids", np.int64)
            checked_integer(len(keys), "the number of waiting ids", 0, size)
            counts = vector(read, "waiting_counts", np.int32, length=len(keys))
            self._waiting = Waiting(
                size, keys, counts, checked_integer(description["head"], "head", 0, size - 1)
            )


def prepare_admission(id_map: IdMap, columns: Mapping[str, RawIds], counted: Collection[str]) -> Admission:
    """One `admit` of the `counted` columns. The others are only looked up, and their ids are not evicted.

    Columns are on the host, and named by their labels in messages. Hold ADMITTING until the commit has run.
    """
    read = {label: read_flat(ids, label) for label, ids in columns.items()}
    values = {label: column.values for label, (column, _) in read.items()}
    held, holder = id_map._index.ids, "the IdMap"
    for label in sorted(values, key=lambda label: label not in counted):
        require_kind(held, values[label], holder, label, storing=label in counted)
        if not len(held) and label in counted:
            held, holder = values[label], f"{label}, which shares the IdMap,"
    if not isinstance(id_map._index, GrowingIndex):
        waiting = 0 if id_map._waiting is None else _BYTES_PER_WAITING_ID * ring_size(len(id_map))
        require_memory(_BYTES_PER_ROW * len(id_map) + waiting, f"an IdMap of {len(id_map):,} rows")

    ours = {label: ids for label, ids in values.items() if label in counted}
    found = {label: id_map._index.find(ids) for label, ids in values.items() if label not in counted}
    try:
        rows, newcomers, new_rows, commit = id_map._admitting(join([*ours.values()]), [*found.values()])
    except OverflowError as error:
        raise OverflowError(f"cannot admit {', '.join([*ours][:10])}: {error}") from None
    if found and len(new_rows):
        index, given = Index.of(newcomers), np.append(0, new_rows)
        found = {label: old + given[index.find(values[label])] for label, old in found.items()}
    for label, ids in ours.items():
        found[label], rows = rows[: len(ids)], rows[len(ids) :]
    return Admission({label: spread(found[label], *read[label]) for label in read}, new_rows, commit)
