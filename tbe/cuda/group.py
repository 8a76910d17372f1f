"""Grouping by row: number the rows of all tables in one range, then one stable sort."""

import itertools
from typing import NamedTuple

import numpy as np

from jagged.backend.compiler.primitives import atomic_add
from jagged.backend.devices import to_host
from jagged.backend.dtypes import FLOAT32, INT64, Array
from jagged.backend.kernels import item_kernel, lanes_for
from tbe._batch import Batch
from tbe._tables.fields import (
    BAD_IDS,
    BAGS,
    COPY,
    FIRST_BAG,
    MAX,
    MEAN,
    PADDING,
    POOLING,
    ROWS,
    START,
    STRIDE,
    TABLE,
    TRAINED,
    bag_bounds,
    count_ids,
)
from tbe._tables.plan import Plan

FIRST_KEY, DIM = range(2)  # what is kept about each table
_ONE = np.float32(1)


class Runs(NamedTuple):
    """Sorted by key, which is the table's first key plus the row. Skipped ids sort last."""

    first_keys: list[int]  # of each table, then the key of skipped ids
    tables: Array
    keys: Array
    elements: Array  # where each id's gradient begins
    scales: Array


@item_kernel
def _linearize(
    item: int, lane: int, lanes: int, samples: int, features: Array, tables: Array, ids: Array,
    offsets: Array, weights: Array, keys: Array, elements: Array, scales: Array, status: Array,
) -> None:  # fmt: skip
    # Offsets that fall back anywhere, even in a key that no table reads, would make bags overlap.
    for bag in range(item * lanes + lane, len(offsets) - 1, len(features) * samples * lanes):
        bag_bounds(offsets, bag, ids, status)

    f, sample = item // samples, item % samples
    if sample >= features[f, BAGS]:
        return
    limit, padding, pooling, table = (
        features[f, ROWS],
        features[f, PADDING],
        features[f, POOLING],
        features[f, TABLE],
    )
    start, stop = bag_bounds(offsets, features[f, FIRST_BAG] + sample, ids, status)
    element = features[f, START] + sample * features[f, STRIDE]
    count = count_ids(ids, start, stop, limit, padding) if pooling == MEAN else 1
    for i in range(start + lane, stop, lanes):
        row, slot = int(ids[i]), features[f, COPY] * len(ids) + i
        if not 0 <= row < limit:
            atomic_add(status, BAD_IDS, 1)
        elif row != padding and features[f, TRAINED]:
            keys[slot] = tables[table, FIRST_KEY] + row
            elements[slot] = slot * tables[table, DIM] if pooling == MAX else element
            scales[slot] = (weights[i] if len(weights) else _ONE) / np.float32(count)


@item_kernel
def _arrange(
    item: int, lane: int, lanes: int, order: Array, before: tuple[Array, ...], after: tuple[Array, ...]
) -> None:
    slot = order[item]
    after[0][item], after[1][item], after[2][item] = before[0][slot], before[1][slot], before[2][slot]


def _describe(plan: Plan, first_keys: list[int]) -> Array:
    dims = [store.table.embedding_dim for store in plan.stores]
    return plan.device.put(np.array(list(zip(first_keys, dims)), INT64))


def group_by_row(plan: Plan, batch: Batch, status: Array, split: bool = True) -> Runs:
    """Check every id, and sort. Nothing is written to the tables, or read back."""
    device, xp, layout = plan.device, plan.device.xp, batch.layout
    if "keys" not in plan.memo:
        first_keys = [0, *itertools.accumulate(store.table.num_embeddings for store in plan.stores)]
        plan.memo["keys"] = first_keys, _describe(plan, first_keys)
    first_keys, tables = plan.memo["keys"]
    slots, skipped = plan.copies * len(batch.ids), first_keys[-1]
    dtypes = (np.uint32 if skipped < 2**32 else INT64, INT64, FLOAT32)  # narrow keys halve the radix passes

    before = (xp.full(slots, skipped, dtypes[0]), xp.empty(slots, INT64), xp.empty(slots, FLOAT32))
    arguments = (layout.samples, layout.device_features, tables, batch.ids, batch.offsets, batch.weights)
    lanes = lanes_for(len(batch.ids) / len(batch.offsets))
    device.launch(_linearize, len(layout.features) * layout.samples, *arguments, *before, status, lanes=lanes)
    after = tuple(xp.empty(slots, dtype) for dtype in dtypes)
    if slots:
        device.launch(_arrange, slots, xp.argsort(before[0]), before, after)
    return Runs(first_keys, tables, *after)


def renumber(plan: Plan, runs: Runs) -> tuple[Runs, list[np.ndarray]]:
    """Replace each row by its rank among its table's rows in the batch, and list those rows."""
    keys = to_host(runs.keys).astype(INT64)
    is_first = np.diff(keys, prepend=-1) != 0
    distinct = keys[is_first]
    first_ranks = np.searchsorted(distinct, runs.first_keys).tolist()
    spans = itertools.pairwise(first_ranks)
    rows = [distinct[begin:end] - first_key for (begin, end), first_key in zip(spans, runs.first_keys)]
    ranks = plan.device.put((is_first.cumsum() - 1).astype(runs.keys.dtype))
    return Runs(first_ranks, _describe(plan, first_ranks), ranks, runs.elements, runs.scales), rows
