"""Cutting a rank's bags among the shards: one pass counts the ids, and a second puts them in order."""

import itertools

import numpy as np

from jagged.backend.devices import CPU
from jagged.backend.dtypes import INT32, INT64
from jagged.backend.kernels import inline, item_kernel
from jagged.internal import BatchView, block_of
from tbe.distributed._routes import Routes

# One int64 row describes each cut: of an output among its row shards, or of all of it for one other shard.
OUTPUT, ROWS, PADDING, BLOCK, FIRST_SLOT = range(5)
_APART = 8  # cursors; those of different threads lie on different cache lines


@inline
def _bag(offsets: np.ndarray, bag: int) -> range:
    return range(np.uint64(offsets[np.uint64(bag)]), np.uint64(offsets[np.uint64(bag + 1)]))


@item_kernel
def _count(
    cut: int, lane: int, lanes: int, cuts: np.ndarray, slots: np.ndarray, bags: np.ndarray,
    offsets: np.ndarray, ids: np.ndarray, lengths: np.ndarray, bad: np.ndarray,
) -> None:  # fmt: skip
    output, rows, padding, block, first = cuts[cut]
    inverse, skipped = 1 / block, 0
    for sample in range(bags.shape[1]):
        kept = 0
        for i in _bag(offsets, bags[output, sample]):
            row = np.int64(ids[i])
            skipped += np.uint64(row) >= np.uint64(rows)
            wanted = (np.uint64(row) < np.uint64(rows)) & (row != padding)
            if block == rows:
                kept += wanted
            elif wanted:
                slot = slots[np.uint64(first + block_of(row, block, inverse))]
                lengths[np.uint64(slot), np.uint64(sample)] += 1
        lengths[slots[first], sample] += kept
    bad[cut] = skipped


@item_kernel
def _scatter(
    cut: int, lane: int, lanes: int, cuts: np.ndarray, slots: np.ndarray, bags: np.ndarray,
    offsets: np.ndarray, ids: np.ndarray, cursors: np.ndarray, out: np.ndarray, origins: np.ndarray,
) -> None:  # fmt: skip
    output, rows, padding, block, first = cuts[cut]
    inverse = 1 / block
    for sample in range(bags.shape[1]):
        for i in _bag(offsets, bags[output, sample]):
            row = np.int64(ids[i])
            if (np.uint64(row) < np.uint64(rows)) & (row != padding):
                part = 0 if block == rows else block_of(row, block, inverse)
                cursor = np.uint64((first + part) * _APART)
                to = np.uint64(cursors[cursor])
                cursors[cursor] += 1
                out[to] = row - part * block
                if len(origins):
                    origins[to] = i


class Cutter:
    """Slots are numbered in the order in which they are sent: by rank, and then as in the routes."""

    def __init__(self, routes: Routes) -> None:
        self.routes = routes
        numbers = {(s.output, s.part): n for n, s in enumerate(itertools.chain(*routes.slots))}
        self.slots_of = [[numbers[o, part] for part in range(len(s))] for o, s in enumerate(routes.shards)]
        self._slots = np.array(list(itertools.chain(*self.slots_of)), INT64)
        cuts, first, self._first_cuts = [], 0, []
        for index, (output, shards) in enumerate(zip(routes.outputs, routes.shards)):
            table = output.table
            about = index, table.num_embeddings, -1 if table.padding_idx is None else table.padding_idx
            self._first_cuts.append(len(cuts))
            for part in range(1 if routes.by_row[index] else len(shards)):
                cuts.append((*about, len(shards[0].rows), first + part))
            first += len(shards)
        self._cuts = np.array(cuts, INT64)
        self.wide = any(len(shards[0].rows) > 2**31 for shards in routes.shards)

    def bags_of(self, view: BatchView) -> np.ndarray:
        """The stored bag of each output and sample. The kernels trust these and the offsets."""
        schema, offsets = self.routes.schema, view.offsets
        positions, firsts = schema.positions(view.keys), np.array([0, *itertools.accumulate(view.strides)])
        keys = [positions[output.feature] for output in schema.outputs]
        own = (
            np.arange(schema.samples(view.keys, view.strides)) if view.inverse is None else view.inverse[keys]
        )
        bags = firsts[keys, None] + own.astype(INT64, copy=False)
        if offsets[0] < 0 or offsets[-1] > len(view.values) or (offsets[1:] < offsets[:-1]).any():
            raise ValueError("the batch's offsets are malformed: they must rise from 0 to the number of ids")
        if view.inverse is not None and ((own < 0) | (bags >= firsts[1:][keys, None])).any():
            raise ValueError("the batch's inverse indices are outside its bags")
        return bags

    def count(self, bags: np.ndarray, offsets: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, int]:
        """The length of each slot's bag for each sample, and how many ids are outside their tables."""
        lengths, bad = np.zeros((len(self._slots), bags.shape[1]), INT32), np.zeros(len(self._cuts), INT64)
        arguments = self._cuts, self._slots, bags, offsets, ids, lengths, bad
        CPU.launch(_count, len(self._cuts), *arguments, work=8 * len(ids))
        return lengths, int(bad[self._first_cuts].sum())

    def scatter(
        self, bags: np.ndarray, offsets: np.ndarray, ids: np.ndarray, counts: np.ndarray, dtype: np.dtype,
        traced: bool,
    ) -> tuple[np.ndarray, np.ndarray]:  # fmt: skip
        """The ids as their shards number them, by slot; and if `traced`, where each was in `ids`."""
        out, origins = np.empty(total := int(counts.sum()), dtype), np.empty(total * traced, INT32)
        cursors = np.repeat((np.cumsum(counts) - counts)[self._slots], _APART)
        arguments = self._cuts, self._slots, bags, offsets, ids, cursors, out, origins
        CPU.launch(_scatter, len(self._cuts), *arguments, work=8 * total)
        return out, origins
