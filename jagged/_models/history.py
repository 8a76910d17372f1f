"""Each owner's events before a time, cut batch by batch from a log that is stored once.

The log is sorted by owner, then by time, then by position. Every history is therefore one run of it, which
a search finds and a copy cuts out. The search runs on the CPU, where a thread owns a group of samples.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from jagged._arguments import ArrayLike, as_array, as_numbers, as_weights, checked_integer
from jagged._columns.frames import check_same_index
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._ids.raw import RawIds
from jagged._models.columns import integer_column, missing_value, number_column
from jagged._models.owners import count_of, numbering_of, numbers_of, read_owners
from jagged._models.times import NUMBERS, Times, read_times, rounded_up
from jagged._ops.copying import copy_runs_on_cpu, scan
from jagged.backend.devices import CPU, device_of
from jagged.backend.dtypes import Array
from jagged.backend.kernels import cpu_kernel, item_kernel
from jagged.backend.runtime.memory import require_memory
from jagged.pickling import PickledByName, upgraded_history

_GROUP = 128  # samples whose searches advance together
_LINE_BITS = 3  # a cache line holds 2^3 times
_NO_MARKS = np.zeros(0, np.int64)


@item_kernel
def _bisect_runs(
    group: int, lane: int, lanes: int, ascending: Array, marks: Array, keys: Array, state: Array
) -> None:
    """Narrow each run `state[0, i]:state[1, i]` until it ends at its first entry that is not below the key.

    `marks` are empty, or the first entry of each cache line. They mostly stay in the cache, so they are
    searched first, and leave one line to fetch. Taking one step of every search in turn, with no branch on
    the data, lets their cache misses overlap.
    """
    starts, ends, lows, sizes, below = state[0], state[1], state[2], state[3], state[4]
    # Unsigned indices spare Numba's code for wraparound.
    first = np.uint64(group * _GROUP)
    stop = np.uint64(min((group + 1) * _GROUP, len(keys)))
    for shift in range(_LINE_BITS if len(marks) else 0, -1, -_LINE_BITS):
        searched = marks if shift else ascending
        spacing = 1 << shift
        longest = 0
        for i in range(first, stop):
            lows[i] = (starts[i] + spacing - 1) >> shift
            sizes[i] = ((ends[i] + spacing - 1) >> shift) - lows[i]
            longest |= sizes[i]
        while longest:
            # In one loop, LLVM would turn the comparison into a branch.
            for i in range(first, stop):
                below[i] = searched[np.uint64(max(lows[i] + ((sizes[i] - 1) >> 1), 0))] < keys[i]
            for i in range(first, stop):
                half = (sizes[i] + 1) >> 1
                lows[i] += half & -below[i]
                sizes[i] -= half
            longest >>= 1
        for i in range(first, stop):
            starts[i] = max(starts[i], (lows[i] - 1) * spacing + 1)
            ends[i] = min(ends[i], lows[i] * spacing)


def _search(
    ascending: Array, marks: Array, keys: Array, starts: Array | int, ends: Array | int
) -> np.ndarray:
    """`np.searchsorted` for each key, within its own run of `ascending`."""
    state = np.empty((5, len(keys)), np.int64)
    state[0] = starts
    state[1] = ends
    CPU.launch(_bisect_runs, -(-len(keys) // _GROUP), ascending, marks, keys, state, work=512 * len(keys))
    return state[1]


@cpu_kernel
def _group_by_owner(events: Array, owners: Array, ends: Array, places: Array) -> None:
    """A counting sort, which keeps `events` in order within each owner. It gives each event's place."""
    for i in range(len(events)):
        owner = owners[events[i]]
        places[events[i]] = ends[owner]
        ends[owner] += 1


def _per_event(data: ArrayLike, name: str, count: int) -> np.ndarray:
    """A number, or a row of numbers, for each of `count` events."""
    is_table = len(getattr(data, "shape", ())) == 2 and device_of(data) is CPU
    if not (is_table or isinstance(data, list | tuple | np.ndarray)):
        data = number_column(data, name)
    elif (listed := as_array(data, name)).dtype == object and listed.ndim == 1:
        data = number_column(listed, name)  # which tells a missing value from text
    array = as_weights(data, None, (1, 2)) if name == "weights" else as_numbers(data, name, (1, 2))
    if len(array) != count:
        raise ValueError(f"{name} has {len(array)} entries, but owners has {count}")
    # pandas writes an empty cell as NaN, and turns the column's other ids into floats, which rounds them.
    if array.dtype.kind not in "biu" and (missing := array != array).any():
        raise missing_value(name, np.argwhere(missing)[0, 0])
    return array


def _moved_to(places: np.ndarray, array: np.ndarray) -> np.ndarray:
    moved = CPU.rows(array.shape, array.dtype.newbyteorder("="))
    moved[places] = array
    return moved


class History(PickledByName):
    """A log of events in any order, indexed by owner and time.

    `owners` are raw ids: integers, text or bytes. An event with a missing owner belongs to nobody.
    `values` and `weights` are 1-D or `(N, D)`, and keep their dtype. `times` are numbers, datetimes or
    durations, by default the positions in the log. Each may be a list, an array or a column of pandas,
    Polars or Arrow, and is copied.

    >>> log = History(owners=["ann", "ann", None, "ann"], values=[10, 11, 12, 13], times=[5, 1, 2, 5])
    >>> log(["ann", "ann", None, "bob"], before=[9, 5, 9, 9]).to_lists()
    [[11, 10, 13], [11], [], []]
    >>> log.preceding([0, 1, 2, 3]).to_lists()
    [[11], [], [], [11, 10]]
    """

    def __init__(
        self,
        owners: RawIds,
        values: ArrayLike,
        times: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> None:
        column = read_owners(owners, "owners")
        count = column.entries
        logged = _per_event(values, "values", count)
        scales = None if weights is None else _per_event(weights, "weights", count)
        clock = Times(np.arange(count), NUMBERS, 1) if times is None else read_times(times, "times")
        if clock.ticks.shape != (count,):
            raise ValueError(f"times has shape {clock.ticks.shape}, but owners has {count} entries")
        check_same_index([("owners", owners), ("values", values), ("times", times), ("weights", weights)])
        self._has_times = times is not None
        self._kind = clock.kind
        self._unit = clock.unit

        # The events of owner n lie from offsets[n] to offsets[n + 1]. Those of nobody come before all others.
        self._owners = numbering_of(column)
        groups = numbers_of(column, self._owners) + 1
        bounds = scan(CPU, np.bincount(groups, minlength=count_of(self._owners) + 1))
        self._offsets = bounds[1:]
        places = np.empty(count, np.int64)
        _group_by_owner(np.argsort(clock.ticks, kind="stable"), groups, bounds.copy(), places)

        self._places: np.ndarray | None = places.astype(np.min_scalar_type(count))
        self._ticks = _moved_to(places, clock.ticks)
        self._marks = self._ticks[:: 1 << _LINE_BITS].copy()
        self._values = _moved_to(places, logged)
        self._weights = None if scales is None else _moved_to(places, scales)

    def __call__(
        self,
        owners: RawIds,
        *,
        since: ArrayLike | None = None,
        before: ArrayLike | None = None,
        max_length: int | None = None,
    ) -> JaggedTensor:
        """Each owner's last `max_length` values from the time `since` on, and strictly before `before`.

        They come oldest first, ties in the order of the log. `since` and `before` are each one time, or
        one for each owner. An unknown or missing owner has an empty bag.
        """
        numbers = self._numbers(owners, "owners")
        check_same_index([("owners", owners), ("since", since), ("before", before)])
        # Clipping gives NOBODY, which is -1, the first offset as both its start and its end.
        starts = self._offsets.take(numbers, mode="clip")
        ends = self._offsets.take(numbers + 1)
        if before is not None:
            limits = self._limits(before, "before", len(numbers))
            ends = _search(self._ticks, self._marks, limits, starts, ends)
        if since is not None:
            limits = self._limits(since, "since", len(numbers))
            starts = _search(self._ticks, self._marks, limits, starts, ends)
        return self._cut(starts, ends, max_length)

    def preceding(self, events: ArrayLike, *, max_length: int | None = None) -> JaggedTensor:
        """For positions in the log: the last `max_length` values that their owners had until then.

        Unlike `before`, this includes the events of the same time that come earlier in the log.
        """
        if self._places is None:
            raise ValueError("this history was pickled without its events' positions; build it again")
        if getattr(events, "dtype", None) == np.bool_:
            raise TypeError("events must be positions in the log, got a mask; use np.flatnonzero(mask)")
        positions = integer_column(events, "events")
        if (outside := (positions < 0) | (positions >= len(self._places))).any():
            first = outside.argmax()
            raise IndexError(f"events[{first}] is {positions[first]}, but the log has {len(self._places)}")
        ends = self._places[positions].astype(np.int64)
        # The owner's events start at the last offset that is not above the event's place.
        next_owners = _search(self._offsets, _NO_MARKS, ends + 1, 0, len(self._offsets))
        starts = np.where(next_owners > 0, self._offsets[next_owners - 1], ends)
        return self._cut(starts, ends, max_length)

    def _numbers(self, owners: RawIds, name: str) -> np.ndarray:
        return numbers_of(read_owners(owners, name), self._owners)

    def _limits(self, given: ArrayLike, name: str, count: int) -> np.ndarray:
        """`since` or `before` for each of `count` owners, in the ticks of the log."""
        times = read_times(given, name)
        limits = rounded_up(times, Times(self._ticks, self._kind, self._unit), name)
        if not self._has_times:
            late = times.ticks[(limits > len(self._ticks)) & np.isfinite(times.ticks)]
            if len(late) and len(self._ticks):
                raise ValueError(
                    f"{name} holds {late[0]}, but this history has no times, only the positions of its "
                    f"{len(self._ticks)} events; build it with History(owners, values, times)"
                )
        if not limits.ndim:
            return np.full(count, limits)
        if limits.shape != (count,):
            raise ValueError(f"{name} has shape {limits.shape}, but owners has {count} entries")
        return limits

    def _cut(self, starts: np.ndarray, ends: np.ndarray, max_length: int | None) -> JaggedTensor:
        if max_length is not None:
            starts = np.maximum(starts, ends - checked_integer(max_length, "max_length"))
        offsets = scan(CPU, ends - starts)
        total = int(offsets[-1])
        require_memory(total * self._values[:1].nbytes, f"histories of {total} values")
        values = copy_runs_on_cpu(self._values, starts, offsets, total)
        weights = None if self._weights is None else copy_runs_on_cpu(self._weights, starts, offsets, total)
        return JaggedTensor(values, weights, offsets=offsets)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgraded_history(state))

    def __repr__(self) -> str:
        owners = np.count_nonzero(np.diff(self._offsets))
        return f"History({len(self._values)} events of {owners} owners, timed by {self._kind})"
