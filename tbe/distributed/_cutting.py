"""Cutting a rank's bags among the shards: one pass counts the ids, and a second puts them in order.

The kernels are `@njit` functions for the CPU. A thread owns a `Cut`, and no two cuts share a slot.
"""

import itertools
from typing import NamedTuple

import numpy as np

from jagged._ops.bucketize import block_of
from jagged.backend.devices import CPU
from jagged.backend.dtypes import INT32, INT64, Array
from jagged.backend.kernels import inline, item_kernel
from tbe.distributed._routes import Routes

_FEW_SHARDS = 3  # Up to here, a pass for each row shard is quicker than finding each id's shard.
_SPACING = 8  # between cursors, so that those of different threads lie on different cache lines


class Bags(NamedTuple):
    """A batch as the kernels read it. They trust the first two arrays."""

    stored: np.ndarray  # by output and sample: which bag it has
    offsets: np.ndarray
    ids: np.ndarray


class Cut(NamedTuple):
    """One pass over an output's ids. It takes `height` rows from `top`, and each `block` is a shard."""

    output: int
    table_rows: int
    padding: int
    top: int
    height: int
    block: int
    first_shard: int  # among the shards of all outputs


@inline
def _bounds(bags: Bags, output: int, sample: int) -> tuple[np.uint64, np.uint64]:
    """Where a bag's ids are. Numba indexes faster with unsigned numbers, which cannot wrap around."""
    bag = bags.stored[output, sample]
    return np.uint64(bags.offsets[np.uint64(bag)]), np.uint64(bags.offsets[np.uint64(bag + 1)])


@inline
def _is_within(row: int, rows: int) -> bool:
    """The comparison is unsigned, so that it finds negative rows too."""
    return bool(np.uint64(row) < np.uint64(rows))


@item_kernel
def _count(
    cut: int, lane: int, lanes: int, cuts: Array, slots: Array, bags: Bags, lengths: Array, bad: Array
) -> None:
    output, table_rows, padding, top, height, block, first_shard = cuts[cut]
    ids = bags.ids
    inverse = 1 / block
    skipped = 0
    for sample in range(bags.stored.shape[1]):
        start, stop = _bounds(bags, output, sample)
        kept = 0
        for i in range(start, stop):
            kept += _is_within(ids[i] - top, height) & (ids[i] != padding)
            skipped += not _is_within(ids[i], table_rows)
        if block == height:  # The cut is one shard.
            lengths[slots[first_shard], sample] = kept
            continue
        for i in range(start, stop):
            if _is_within(ids[i], table_rows) & (ids[i] != padding):
                slot = slots[np.uint64(first_shard + block_of(ids[i], inverse))]
                lengths[np.uint64(slot), np.uint64(sample)] += 1
    bad[cut] = skipped


@item_kernel
def _scatter(
    cut: int, lane: int, lanes: int, cuts: Array, bags: Bags, cursors: Array, out: Array, origins: Array
) -> None:
    output, _, padding, top, height, block, first_shard = cuts[cut]
    ids = bags.ids
    inverse = 1 / block
    cursor = cursors[first_shard * _SPACING]
    spare = len(out) - 1 - cut * _SPACING
    for sample in range(bags.stored.shape[1]):
        start, stop = _bounds(bags, output, sample)
        for i in range(start, stop):
            row = int(ids[i]) - top
            wanted = _is_within(row, height) & (ids[i] != padding)
            if block != height and wanted:
                shard = block_of(row, inverse)
                row -= shard * block
                own_cursor = np.uint64((first_shard + shard) * _SPACING)
                cursor = cursors[own_cursor]
                cursors[own_cursor] = cursor + 1
            # An id that is not wanted goes to a spare place. A branch here would often be mispredicted.
            place = np.uint64(cursor * wanted + spare * (1 - wanted))
            out[place] = row
            if len(origins):
                origins[place] = i
            cursor += wanted


class Cutter:
    """Slots are numbered in the order in which they are sent: by rank, and then as in the routes."""

    def __init__(self, routes: Routes) -> None:
        self.routes = routes
        self.slots_of: list[list[int]] = [[] for _ in routes.shards]  # by output, then by shard
        for number, slot in enumerate(itertools.chain(*routes.slots)):
            self.slots_of[slot.output].append(number)
        self._slots = np.array(list(itertools.chain(*self.slots_of)), INT64)
        self.needs_int64 = any(len(shards[0].rows) > 2**31 for shards in routes.shards)

        cuts: list[Cut] = []
        self._first_cuts = []  # of each output
        first_shard = 0
        for output, shards in enumerate(routes.shards):
            table = routes.schema.outputs[output].table
            rows = table.num_embeddings
            padding = -1 if table.padding_idx is None else table.padding_idx
            self._first_cuts.append(len(cuts))
            if routes.by_row[output] and len(shards) > _FEW_SHARDS:
                cuts.append(Cut(output, rows, padding, 0, rows, len(shards[0].rows), first_shard))
            else:
                for number, shard in enumerate(shards, first_shard):
                    height = len(shard.rows)
                    cuts.append(Cut(output, rows, padding, shard.rows.start, height, height, number))
            first_shard += len(shards)
        self._cuts = np.array(cuts, INT64)

    def count(self, bags: Bags) -> tuple[np.ndarray, int]:
        """The length of each slot's bag for each sample, and how many ids are outside their tables."""
        lengths = np.zeros((len(self._slots), bags.stored.shape[1]), INT32)
        bad = np.zeros(len(self._cuts), INT64)
        work = 8 * len(bags.ids)
        CPU.launch(_count, len(self._cuts), self._cuts, self._slots, bags, lengths, bad, work=work)
        return lengths, int(bad[self._first_cuts].sum())

    def scatter(
        self, bags: Bags, counts: np.ndarray, dtype: np.dtype, with_origins: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The ids as their shards number them, slot by slot; and where each was in `bags`."""
        total = int(counts.sum())
        out = np.empty(total + len(self._cuts) * _SPACING, dtype)
        origins = np.empty(len(out) if with_origins else 0, INT32)
        starts = np.cumsum(counts) - counts
        cursors = np.repeat(starts[self._slots], _SPACING)
        CPU.launch(_scatter, len(self._cuts), self._cuts, bags, cursors, out, origins, work=8 * total)
        return out[:total], origins[:total]
