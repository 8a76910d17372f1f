"""Grouping by row: number the rows of all tables in one range, pack each with its source, and sort once."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagged.backend.devices import Device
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
    Bags,
    bag_bounds,
    count_ids,
    report_bad_ids,
)
from tbe._tables.plan import Layout, Plan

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
    item: int, lane: int, lanes: int, samples: int, bags: Bags, first_keys: Array, pairs: Pairs
) -> None:
    features, ids = bags.features, bags.ids
    # Offsets that fall back anywhere, even in a key that no table reads, would make bags overlap.
    for bag in range(item * lanes + lane, len(bags.offsets) - 1, len(features) * samples * lanes):
        bag_bounds(bags, bag)

    f, sample = item // samples, item % samples
    if sample >= features[f, BAGS]:
        return
    limit, padding, pooling = features[f, ROWS], features[f, PADDING], features[f, POOLING]
    bag, element = features[f, FIRST_BAG] + sample, features[f, START] + sample * features[f, STRIDE]
    first_key, first_place = first_keys[features[f, TABLE]], features[f, COPY] * len(ids)
    start, stop = bag_bounds(bags, bag)
    count = count_ids(ids, start, stop, limit, padding) if pooling == MEAN else 1
    for i in range(start + lane, stop, lanes):
        row, place = int(ids[i]), first_place + i
        if not 0 <= row < limit:
            report_bad_ids(bags, bag, 1)
        elif row != padding and features[f, TRAINED]:
            pairs.keys[place] = (first_key + row) << pairs.shift | (place if len(pairs.scales) else element)
            if len(pairs.scales):
                pairs.elements[2 * place] = place * features[f, DIM] if pooling == MAX else element
                weight = bags.weights[i] if len(bags.weights) else _ONE
                pairs.scales[4 * place + 2] = weight / np.float32(count)


def linearize(plan: Plan[Runs], numbering: Numbering, layout: Layout, bags: Bags) -> Pairs:
    device, places, skipped = plan.device, plan.copies * len(bags.ids), numbering.first_keys[-1]
    scaled = plan.scaled or len(bags.weights) > 0 or skipped.bit_length() + layout.size.bit_length() > 63
    shift = (places if scaled else layout.size).bit_length()
    if skipped.bit_length() + shift > 63:
        raise ValueError(f"{places} ids are too many for one update of tables of {skipped} rows in all")
    details = device.rows((2 * places * scaled,), INT64)
    pairs = Pairs(device.rows((places + 1,), INT64), shift, details, details.view(FLOAT32))
    pairs.keys.fill(skipped << shift)
    items, lanes = len(bags.features) * layout.samples, lanes_for(len(bags.ids) / len(bags.offsets))
    device.launch(_linearize, items, layout.samples, bags, numbering.on_device, pairs, lanes=lanes)
    return pairs


def sort_pairs(pairs: Pairs) -> None:
    pairs.keys.sort()  # equal pairs are interchangeable, so the order of every sum is fixed


def group_by_row(plan: Plan[Runs], numbering: Numbering, layout: Layout, bags: Bags) -> Runs:
    """Nothing is read back."""
    pairs = linearize(plan, numbering, layout, bags)
    sort_pairs(pairs)
    return Runs(pairs, numbering)


def renumber(device: Device, runs: Runs, read: Callable[[Array], list[int]]) -> tuple[Runs, list[Array]]:
    """The one read is of how many rows each table has in the batch."""
    xp, (pairs, numbering) = device.xp, runs
    keys = pairs.keys >> pairs.shift
    ranks = xp.concatenate([xp.zeros(1, INT64), xp.cumsum(keys[1:] != keys[:-1], dtype=INT64)])
    first_ranks = ranks[xp.searchsorted(keys, numbering.on_device)]
    on_host = read(first_ranks)
    distinct = keys[xp.searchsorted(ranks, xp.arange(on_host[-1], dtype=INT64))]
    spans = zip(itertools.pairwise(on_host), numbering.first_keys)
    rows = [distinct[begin:end] - first_key for (begin, end), first_key in spans]
    renumbered = pairs._replace(keys=pairs.keys + ((ranks - keys) << pairs.shift))
    return Runs(renumbered, Numbering(on_host, first_ranks)), rows
