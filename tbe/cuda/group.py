"""Grouping by row: number the rows of all tables in one range, pack each with its source, and sort once.

`@item_kernel` stands for `@cuda.jit` here. In `linearize` a group of lanes owns a bag, and each lane some
of its ids. In `list_runs` a thread owns one sorted pair. Blocks own nothing: their threads never meet.
"""

import itertools
from typing import NamedTuple

import numpy as np

from jagged.backend.compiler.primitives import atomic_add
from jagged.backend.dtypes import FLOAT32, INT64, Array
from jagged.backend.kernels import inline, item_kernel, lanes_for
from tbe._tables.fields import (
    BAGS,
    COPY,
    DIM,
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
    KernelBatch,
    bag_bounds,
    count_ids,
    report_bad_ids,
)
from tbe._tables.plan import Plan

_ONE = np.float32(1)

# The list of runs has three numbers for each.
RUN_START, RUN_STOP, RUN_TABLE = range(3)
RUN_SIZE = 3


class Pairs(NamedTuple):
    """Each id as `key << shift | source`. The source is the element where the id's gradient begins.

    Where gradients are scaled, it is the id's place instead, and leads to that element and the scale. Those
    are `elements[2 * place]` and `scales[4 * place + 2]`: views of one array, so that one read brings both.
    """

    keys: Array
    shift: int
    elements: Array
    scales: Array


class Runs(NamedTuple):
    """A run is the sorted pairs of one row."""

    pairs: Pairs
    # A row's key is its table's first key plus the row. The last of these is the key of skipped ids.
    first_keys: Array
    listed: Array  # The runs come in no fixed order, which changes no result, since each has its own row.
    num_listed: Array  # one element


@inline
def key_at(pairs: Pairs, i: int) -> int:
    return int(pairs.keys[np.uint64(i)]) >> pairs.shift


@item_kernel
def _linearize(item: int, lane: int, lanes: int, batch: KernelBatch, first_keys: Array, pairs: Pairs) -> None:
    features = batch.features
    ids = batch.ids
    # Offsets that fall back anywhere, even in a key that no table reads, would make bags overlap.
    for bag in range(item * lanes + lane, len(batch.offsets) - 1, len(features) * batch.samples * lanes):
        bag_bounds(batch, bag)

    f = item // batch.samples
    sample = item - f * batch.samples
    if sample >= features[f, BAGS]:
        return
    num_rows = features[f, ROWS]
    padding = features[f, PADDING]
    pooling = features[f, POOLING]
    bag = features[f, FIRST_BAG] + sample
    element = features[f, START] + sample * features[f, STRIDE]
    first_key = first_keys[features[f, TABLE]]
    first_place = features[f, COPY] * len(ids)
    scaled = len(pairs.scales) > 0

    start, stop = bag_bounds(batch, bag)
    count = count_ids(ids, start, stop, num_rows, padding) if pooling == MEAN else 1
    for i in range(start + lane, stop, lanes):
        row = int(ids[i])
        place = first_place + i
        if not 0 <= row < num_rows:
            report_bad_ids(batch, bag, 1)
        elif row != padding and features[f, TRAINED]:
            pairs.keys[place] = (first_key + row) << pairs.shift | (place if scaled else element)
            if scaled:
                weight = batch.weights[i] if len(batch.weights) else _ONE
                pairs.elements[2 * place] = place * features[f, DIM] if pooling == MAX else element
                pairs.scales[4 * place + 2] = weight / np.float32(count)


def linearize(plan: Plan, batch: KernelBatch, first_keys: Array, skipped_key: int) -> Pairs:
    """Check every id, and pair it with the source of its gradient."""
    device = plan.device
    places = plan.copies * len(batch.ids)
    key_bits = skipped_key.bit_length()
    scaled = plan.scaled or len(batch.weights) > 0 or key_bits + batch.size.bit_length() > 63
    shift = (places if scaled else batch.size).bit_length()
    if key_bits + shift > 63:
        raise ValueError(f"{places} ids are too many for one update of tables of {skipped_key} rows in all")
    keys = device.rows((places + 1,), INT64)  # The extra pair is a skipped one, so every run ends before it.
    keys.fill(skipped_key << shift)
    if scaled:
        details = device.rows((2 * places,), INT64)
        pairs = Pairs(keys, shift, details, details.view(FLOAT32))
    else:
        pairs = Pairs(keys, shift, plan.no_integers, plan.no_floats)
    lanes = lanes_for(len(batch.ids) / len(batch.offsets))
    device.launch(_linearize, len(batch.features) * batch.samples, batch, first_keys, pairs, lanes=lanes)
    return pairs


@inline
def _end_of_run(pairs: Pairs, start: int, key: int) -> int:
    """Gallop, then bisect. The usual run of one takes one load."""
    step = 1
    while start + step < len(pairs.keys) and key_at(pairs, start + step) == key:
        start += step
        step *= 2
    while step > 1:
        step >>= 1
        if start + step < len(pairs.keys) and key_at(pairs, start + step) == key:
            start += step
    return start + 1


@inline
def _table_of(key: int, first_keys: Array) -> int:
    first = 0
    end = len(first_keys) - 1
    while end - first > 1:
        middle = (first + end) >> 1
        if first_keys[middle] <= key:
            first = middle
        else:
            end = middle
    return first


@item_kernel
def _list_runs(i: int, lane: int, lanes: int, runs: Runs) -> None:
    key = key_at(runs.pairs, i)
    skipped = key == runs.first_keys[len(runs.first_keys) - 1]
    if not skipped and (i == 0 or key_at(runs.pairs, i - 1) != key):
        place = RUN_SIZE * atomic_add(runs.num_listed, 0, 1)
        runs.listed[place + RUN_START] = i
        runs.listed[place + RUN_STOP] = _end_of_run(runs.pairs, i, key)
        runs.listed[place + RUN_TABLE] = _table_of(key, runs.first_keys)


def group_by_row(plan: Plan, batch: KernelBatch) -> Runs:
    """Bring each row's pairs together. Nothing is written to the tables, and nothing is read back."""
    device = plan.device
    if "first keys" not in plan.cache:
        on_host = [0, *itertools.accumulate(store.table.num_embeddings for store in plan.stores)]
        plan.cache["first keys"] = device.put(np.array(on_host, INT64)), on_host
    first_keys, on_host = plan.cache["first keys"]

    pairs = linearize(plan, batch, first_keys, skipped_key=on_host[-1])
    device.sort(pairs.keys)  # Equal pairs are interchangeable, so the order of every sum is fixed.
    places = len(pairs.keys) - 1
    most_runs = min(places, on_host[-1])
    runs = Runs(pairs, first_keys, device.rows((RUN_SIZE * most_runs,), INT64), device.xp.zeros(1, INT64))
    device.launch(_list_runs, places, runs)
    return runs


def renumber(plan: Plan, batch: KernelBatch, runs: Runs) -> tuple[Runs, list[Array], list[int]]:
    """Replace each row by its rank among the batch's rows, and give each table's rows and the status.

    One read brings the status, and how many rows each table has in the batch.
    """
    xp = plan.device.xp
    pairs = runs.pairs
    keys = pairs.keys >> pairs.shift
    ranks = xp.concatenate([xp.zeros(1, INT64), xp.cumsum(keys[1:] != keys[:-1], dtype=INT64)])
    first_ranks = ranks[xp.searchsorted(keys, runs.first_keys)]
    read = plan.device.read(xp.concatenate([batch.status, first_ranks])).tolist()
    status = read[: len(batch.status)]
    bounds = read[len(batch.status) :]

    distinct = keys[xp.searchsorted(ranks, xp.arange(bounds[-1], dtype=INT64))]
    _, first_keys = plan.cache["first keys"]
    rows = [
        distinct[begin:end] - first for (begin, end), first in zip(itertools.pairwise(bounds), first_keys)
    ]
    renumbered = pairs._replace(keys=pairs.keys + ((ranks - keys) << pairs.shift))
    return runs._replace(pairs=renumbered, first_keys=first_ranks), rows, status
