"""Grouping by row: number the rows of all tables in one range, pack each with its source, and sort once."""

import itertools
from typing import NamedTuple

import numpy as np

from jagged.backend.dtypes import FLOAT32, INT64, Array
from jagged.backend.kernels import item_kernel, lanes_for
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


class Numbering(NamedTuple):
    """A row's key is its table's first key plus the row. The last of these is the key of skipped ids."""

    first_keys: list[int]
    on_device: Array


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
    pairs: Pairs  # sorted, and ending with at least one skipped id
    numbering: Numbering


@item_kernel
def _linearize(
    item: int, lane: int, lanes: int, samples: int, batch: KernelBatch, first_keys: Array, pairs: Pairs
) -> None:
    features, ids = batch.features, batch.ids
    # Offsets that fall back anywhere, even in a key that no table reads, would make bags overlap.
    for bag in range(item * lanes + lane, len(batch.offsets) - 1, len(features) * samples * lanes):
        bag_bounds(batch, bag)

    f, sample = item // samples, item % samples
    if sample >= features[f, BAGS]:
        return
    limit, padding, pooling = features[f, ROWS], features[f, PADDING], features[f, POOLING]
    bag, element = features[f, FIRST_BAG] + sample, features[f, START] + sample * features[f, STRIDE]
    first_key, first_place = first_keys[features[f, TABLE]], features[f, COPY] * len(ids)
    start, stop = bag_bounds(batch, bag)
    count = count_ids(ids, start, stop, limit, padding) if pooling == MEAN else 1
    for i in range(start + lane, stop, lanes):
        row, place = int(ids[i]), first_place + i
        if not 0 <= row < limit:
            report_bad_ids(batch, bag, 1)
        elif row != padding and features[f, TRAINED]:
            pairs.keys[place] = (first_key + row) << pairs.shift | (place if len(pairs.scales) else element)
            if len(pairs.scales):
                pairs.elements[2 * place] = place * features[f, DIM] if pooling == MAX else element
                weight = batch.weights[i] if len(batch.weights) else _ONE
                pairs.scales[4 * place + 2] = weight / np.float32(count)


def linearize(plan: Plan, numbering: Numbering, batch: KernelBatch) -> Pairs:
    device, places, skipped = plan.device, plan.copies * len(batch.ids), numbering.first_keys[-1]
    scaled = plan.scaled or len(batch.weights) > 0 or skipped.bit_length() + batch.size.bit_length() > 63
    shift = (places if scaled else batch.size).bit_length()
    if skipped.bit_length() + shift > 63:
        raise ValueError(f"{places} ids are too many for one update of tables of {skipped} rows in all")
    details = device.rows((2 * places * scaled,), INT64)
    pairs = Pairs(device.rows((places + 1,), INT64), shift, details, details.view(FLOAT32))
    pairs.keys.fill(skipped << shift)
    items, lanes = len(batch.features) * batch.samples, lanes_for(len(batch.ids) / len(batch.offsets))
    device.launch(_linearize, items, batch.samples, batch, numbering.on_device, pairs, lanes=lanes)
    return pairs


def sort_pairs(pairs: Pairs) -> None:
    pairs.keys.sort()  # equal pairs are interchangeable, so the order of every sum is fixed


def group_by_row(plan: Plan, batch: KernelBatch) -> Runs:
    """Nothing is read back."""
    if "numbering" not in plan.cache:
        first_keys = [0, *itertools.accumulate(store.table.num_embeddings for store in plan.stores)]
        plan.cache["numbering"] = Numbering(first_keys, plan.device.put(np.array(first_keys, INT64)))
    numbering = plan.cache["numbering"]
    pairs = linearize(plan, numbering, batch)
    sort_pairs(pairs)
    return Runs(pairs, numbering)


def renumber(plan: Plan, batch: KernelBatch, runs: Runs) -> tuple[Runs, list[Array], list[int]]:
    """The one read is of how many rows each table has in the batch."""
    xp, (pairs, numbering) = plan.device.xp, runs
    keys = pairs.keys >> pairs.shift
    ranks = xp.concatenate([xp.zeros(1, INT64), xp.cumsum(keys[1:] != keys[:-1], dtype=INT64)])
    first_ranks = ranks[xp.searchsorted(keys, numbering.on_device)]
    both = plan.device.read(xp.concatenate([batch.status, first_ranks])).tolist()
    on_host = both[len(batch.status) :]
    distinct = keys[xp.searchsorted(ranks, xp.arange(on_host[-1], dtype=INT64))]
    spans = zip(itertools.pairwise(on_host), numbering.first_keys)
    rows = [distinct[begin:end] - first_key for (begin, end), first_key in spans]
    renumbered = pairs._replace(keys=pairs.keys + ((ranks - keys) << pairs.shift))
    return Runs(renumbered, Numbering(on_host, first_ranks)), rows, both[: len(batch.status)]
