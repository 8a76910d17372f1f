"""Each owner's events before a time, cut batch by batch from a log that is stored once."""

import numpy as np

from jagged._arguments import INT64_MAX, ArrayLike, as_numbers, as_weights, checked_integer
from jagged._columns.messages import tell
from jagged._containers.convert.weights import order_doubts
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._models.columns import integer_column, number_column
from jagged._models.times import NUMBERS, Times, read_times, rounded_up
from jagged._ops.copying import copy_runs_on_cpu, scan
from jagged.backend.devices import CPU, device_of
from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline, item_kernel
from jagged.backend.runtime.memory import require_memory
from jagged.pickling import PickledByName

_GROUP = 128  # samples whose searches advance together
_LINE = 8  # times in a cache line
_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that no two owners have the same product with it


@inline
def _bisect_together(ascending: Array, keys: Array, lows: Array, sizes: Array, below: Array) -> None:
    """Move each of `lows` past those of the next `sizes` entries that are below its key.

    Taking one step of every search in turn, with no branch on the data, lets their cache misses overlap.
    """
    longest = 0
    for i in range(len(sizes)):
        longest = max(longest, sizes[i])
    while longest > 0:
        # In one loop, LLVM would turn the comparison into a branch.
        for i in range(len(sizes)):
            below[i] = ascending[np.uint64(max(lows[i] + ((sizes[i] - 1) >> 1), 0))] < keys[i]
        for i in range(len(sizes)):
            half = (sizes[i] + 1) >> 1
            lows[i] += half & -below[i]
            sizes[i] -= half
        longest >>= 1


@item_kernel
def _find_events(
    group: int, lane: int, lanes: int, known: Array, directory: Array, shift: int, offsets: Array,
    times: Array, marks: Array, keys: Array, refused: Array, before: Array, max_length: int, scratch: Array,
) -> None:  # fmt: skip
    """Leaves each sample's first event in `scratch[0]`, and how many it has in `scratch[1]`."""
    part = slice(group * _GROUP, (group + 1) * _GROUP)
    keys, starts, sizes, ends = keys[part], scratch[0][part], scratch[1][part], scratch[2][part]
    below, lows = scratch[3][part], scratch[4][part]
    if len(known):
        for i in range(len(keys)):
            prefix = keys[i] >> np.uint64(shift)
            starts[i], sizes[i] = directory[prefix], directory[prefix + np.uint64(1)] - directory[prefix]
        _bisect_together(known, keys, starts, sizes, below)
    for i in range(len(keys)):
        slot = np.uint64(starts[i]) if len(known) else keys[i]
        found = slot < np.uint64(len(offsets) - 1) and (not len(known) or known[slot] == keys[i])
        start = end = 0
        if found and not (len(refused) and refused[part][i]):
            start, end = offsets[slot], offsets[slot + np.uint64(1)]
        starts[i], ends[i] = start, end
    if len(before):
        # The marks, each line's first time, mostly stay in the cache. They leave one line to fetch.
        for i in range(len(keys)):
            lows[i] = -(-starts[i] // _LINE)
            sizes[i] = -(-ends[i] // _LINE) - lows[i]
        _bisect_together(marks, before[part], lows, sizes, below)
        for i in range(len(keys)):
            start = max(starts[i], (lows[i] - 1) * _LINE)
            ends[i], sizes[i] = start, min(ends[i], lows[i] * _LINE) - start
        _bisect_together(times, before[part], ends, sizes, below)
    for i in range(len(keys)):
        sizes[i] = min(ends[i] - starts[i], max_length)
        starts[i] = ends[i] - sizes[i]


@item_kernel
def _group_by_slot(
    item: int, lane: int, lanes: int, events: Array, slots: Array, ends: Array, out: Array
) -> None:
    """A counting sort, which keeps `events` in order within each slot."""
    for event in events:
        out[ends[slots[event]]] = event
        ends[slots[event]] += 1


def _per_event(data: ArrayLike, name: str, count: int) -> np.ndarray:
    is_table = len(getattr(data, "shape", ())) == 2 and device_of(data) is CPU
    if not (is_table or isinstance(data, list | tuple | np.ndarray)):
        data = number_column(data, name)
    array = as_weights(data, None, (1, 2)) if name == "weights" else as_numbers(data, name, (1, 2))
    if len(array) != count:
        raise ValueError(f"{name} has {len(array)} entries, but owners has {count}")
    return array


class History(PickledByName):
    """A log of events in any order, indexed by owner and time.

    `owners` are any integers, uint64 included. `values` and `weights` are 1-D or `(N, D)`, and keep their
    dtype. `times` are numbers, datetimes or durations, by default the positions in the log. Each may be a
    list, an array or a column of pandas, Polars or Arrow, and is copied.

    >>> log = History(owners=[7, 7, 3, 7], values=[10, 11, 12, 13], times=[5, 1, 2, 9])
    >>> log([7, 7, 3, 99], before=[9, 5, 2, 9]).to_lists()
    [[11, 10], [11], [], []]
    """

    def __init__(
        self,
        owners: ArrayLike,
        values: ArrayLike,
        times: ArrayLike | None = None,
        *,
        weights: ArrayLike | None = None,
    ) -> None:
        ids = integer_column(owners, "owners")
        self._unsigned, ids = ids.dtype.kind == "u", ids.view(np.int64)
        count, logged = len(ids), _per_event(values, "values", len(ids))
        scales = None if weights is None else _per_event(weights, "weights", count)
        ticks, self._kind, self._unit = (
            (np.arange(count), NUMBERS, 1) if times is None else read_times(times, "times")
        )
        if ticks.shape != (count,):
            raise ValueError(f"times has shape {ticks.shape}, but owners has {count} entries")
        tell(order_doubts({"owners": owners, "values": values, "times": times, "weights": weights}.items()))

        # Owners that lie close together index the offsets directly. Others are scattered and sorted, and
        # a directory of their leading bits leaves one or two of them to search.
        self._lowest = int(ids.min()) if count else 0
        self._known, self._directory, self._shift = np.zeros(0, np.uint64), np.zeros(0, np.int64), 0
        if not count or int(ids.max()) - self._lowest < count + 1024:
            slots = ids - self._lowest
        else:
            self._known, slots = np.unique(ids.view(np.uint64) * _SCATTER, return_inverse=True)
            bits = len(self._known).bit_length() - 1
            self._shift = 64 - bits
            prefixes = (self._known >> np.uint64(self._shift)).view(np.int64)
            self._directory = scan(CPU, np.bincount(prefixes, minlength=1 << bits))
        self._offsets, order = scan(CPU, np.bincount(slots)), np.empty(count, np.int64)
        CPU.launch(_group_by_slot, 1, np.argsort(ticks, kind="stable"), slots, self._offsets.copy(), order)
        self._ticks = np.take(ticks, order, out=CPU.rows((count,), ticks.dtype), mode="clip")
        self._marks, self._values = self._ticks[::_LINE].copy(), CPU.contiguous(logged[order])
        self._weights = None if scales is None else CPU.contiguous(scales[order])

    def __call__(
        self, owners: ArrayLike, *, before: ArrayLike | None = None, max_length: int | None = None
    ) -> JaggedTensor:
        """Each owner's last `max_length` values with a time strictly before its `before`.

        They come oldest first, ties in the order of the log. `before` is one time, or one for each
        owner. An unknown owner has an empty bag.
        """
        ids = integer_column(owners, "owners")
        longest = INT64_MAX if max_length is None else checked_integer(max_length, "max_length")
        limits = self._ticks[:0]
        if before is not None:
            limits = rounded_up(read_times(before, "before"), Times(self._ticks, self._kind, self._unit))
            if not limits.ndim:
                limits = np.full(len(ids), limits)
            elif limits.shape != ids.shape:
                raise ValueError(f"before has shape {limits.shape}, but owners has {len(ids)} entries")
            elif not isinstance(before, np.ndarray):
                tell(order_doubts([("owners", owners), ("before", before)]))
        signed, scratch = ids.view(np.int64), np.empty((5, len(ids)), np.int64)
        keys = ids.view(np.uint64) * _SCATTER if len(self._known) else (signed - self._lowest).view(np.uint64)
        # -1 and 2**64 - 1 have the same bits, but are not the same owner.
        refused = signed < 0 if self._unsigned != (ids.dtype.kind == "u") else np.zeros(0, bool)
        CPU.launch(
            _find_events,
            -(-len(ids) // _GROUP),
            *(self._known, self._directory, self._shift, self._offsets, self._ticks, self._marks),
            *(keys, refused, limits, longest, scratch),
            work=512 * len(ids),
        )
        starts, offsets = scratch[0], scan(CPU, scratch[1])
        total = int(offsets[-1])
        require_memory(total * self._values[:1].nbytes, f"histories of {total} values")
        values = copy_runs_on_cpu(self._values, starts, offsets, total)
        weights = None if self._weights is None else copy_runs_on_cpu(self._weights, starts, offsets, total)
        return JaggedTensor(values, weights, offsets=offsets)

    def __repr__(self) -> str:
        owners = np.count_nonzero(np.diff(self._offsets))
        return f"History({len(self._values)} events of {owners} owners, timed by {self._kind})"
