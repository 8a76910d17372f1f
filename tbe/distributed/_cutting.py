"""Cutting a rank's bags among the shards: one pass counts the ids, and a second puts them in order."""

import itertools

import numpy as np

from jagged._containers.view import BatchView
from jagged._ops.bucketize import block_of
from jagged.backend.devices import CPU
from jagged.backend.dtypes import INT32, INT64
from jagged.backend.kernels import inline, item_kernel
from tbe.distributed._routes import Routes

_FEW = 3  # row shards; up to here a pass for each is quicker than finding each id's shard
_APART = 8  # cursors; those of different threads lie on different cache lines


@inline
def _bag(offsets: np.ndarray, bag: int) -> tuple[np.uint64, np.uint64]:
    return np.uint64(offsets[np.uint64(bag)]), np.uint64(offsets[np.uint64(bag + 1)])


@inline
def _below(row: int, rows: int) -> bool:
    """Unsigned, so that one comparison finds negative rows too."""
    return bool(np.uint64(row) < np.uint64(rows))


@item_kernel
def _count(
    cut: int, lane: int, lanes: int, cuts: np.ndarray, slots: np.ndarray, bags: np.ndarray,
    offsets: np.ndarray, ids: np.ndarray, lengths: np.ndarray, bad: np.ndarray,
) -> None:  # fmt: skip
    output, rows, padding, top, height, block, first = cuts[cut]
    inverse, skipped = 1 / block, 0
    for sample in range(bags.shape[1]):
        start, stop = _bag(offsets, bags[output, sample])
        kept = 0
        for i in range(start, stop):
            kept += _below(ids[i] - top, height) & (ids[i] != padding)
            skipped += not _below(ids[i], rows)
        if block == height:
            lengths[slots[first], sample] = kept
            continue
        for i in range(start, stop):
            if _below(ids[i], rows) & (ids[i] != padding):
                slot = slots[np.uint64(first + block_of(ids[i], inverse))]
                lengths[np.uint64(slot), np.uint64(sample)] += 1
    bad[cut] = skipped


@item_kernel
def _scatter(
    cut: int, lane: int, lanes: int, cuts: np.ndarray, slots: np.ndarray, bags: np.ndarray,
    offsets: np.ndarray, ids: np.ndarray, cursors: np.ndarray, out: np.ndarray, origins: np.ndarray,
) -> None:  # fmt: skip
    output, _, padding, top, height, block, first = cuts[cut]
    inverse, to = 1 / block, cursors[first * _APART]
    for sample in range(bags.shape[1]):
        start, stop = _bag(offsets, bags[output, sample])
        for i in range(start, stop):
            row = int(ids[i]) - top
            wanted = _below(row, height) & (ids[i] != padding)
            if block != height and wanted:
                part = block_of(row, inverse)
                row, to = row - part * block, cursors[np.uint64((first + part) * _APART)]
                cursors[np.uint64((first + part) * _APART)] = to + 1
            # With no branch to mispredict: an id that is not wanted is written to a spare place.
            place = np.uint64(to * wanted + (len(out) - 1 - cut * _APART) * (1 - wanted))
            out[place] = row
            if len(origins):
                origins[place] = i
            to += wanted


class Cutter:
    """A cut takes `height` rows of an output's table from `top`, and gives each `block` of them a slot.

    Slots are numbered in the order in which they are sent: by rank, and then as in the routes.
    """

    def __init__(self, routes: Routes) -> None:
        self.routes = routes
        numbers = {(s.output, s.part): n for n, s in enumerate(itertools.chain(*routes.slots))}
        self.slots_of = [[numbers[o, part] for part in range(len(s))] for o, s in enumerate(routes.shards)]
        self._slots = np.array(list(itertools.chain(*self.slots_of)), INT64)
        cuts, first, self._first_cuts = list[tuple[int, ...]](), 0, list[int]()
        for index, (output, shards) in enumerate(zip(routes.outputs, routes.shards)):
            table = output.table
            about = index, table.num_embeddings, -1 if table.padding_idx is None else table.padding_idx
            self._first_cuts.append(len(cuts))
            if routes.by_row[index] and len(shards) > _FEW:
                cuts.append((*about, 0, table.num_embeddings, len(shards[0].rows), first))
            else:
                cuts += [(*about, s.rows.start, *[len(s.rows)] * 2, first + i) for i, s in enumerate(shards)]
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
        size = (total := int(counts.sum())) + len(self._cuts) * _APART
        out, origins = np.empty(size, dtype), np.empty(size * traced, INT32)
        cursors = np.repeat((np.cumsum(counts) - counts)[self._slots], _APART)
        arguments = self._cuts, self._slots, bags, offsets, ids, cursors, out, origins
        CPU.launch(_scatter, len(self._cuts), *arguments, work=8 * total)
        return out[:total], origins[:total]
