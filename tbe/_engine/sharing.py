"""Bags that samples share through inverse indices. These kernels serve both devices.

A lookup pools each stored bag once, and copies the row to its samples. A step first sums the
gradients of a bag's samples. In between, the ordinary kernels see only the stored bags.
"""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

from jagged._containers.view import BatchView
from jagged.backend import rows
from jagged.backend.compiler.primitives import atomic_add
from jagged.backend.devices import CPU, move
from jagged.backend.dtypes import FLOAT32, INT64, MAX_BATCH, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, item_kernel
from jagged.backend.rows import RowShape
from tbe._tables.fields import BAGS, FIRST_BAG, START, STRIDE
from tbe._tables.plan import Layout, Plan

_ONE = np.float32(1)


class Sharing(NamedTuple):
    layout: Layout  # of the output, in which every sample has a bag
    stored_bags: Array  # for each of those bags, key by key, the stored one that it is
    uses: Array  # for each stored bag, the samples that use it


@item_kernel
def _count_uses(item: int, lane: int, lanes: int, stored_bags: Array, uses: Array) -> None:
    if 0 <= stored_bags[item] < len(uses):
        atomic_add(uses, stored_bags[item], 1)


def share(plan: Plan[Any], view: BatchView) -> Sharing:
    device, inverse = plan.device, view.inverse
    assert inverse is not None
    if inverse.size > MAX_BATCH:
        raise ValueError(f"the batch has {inverse.size} bags once expanded; the limit is {MAX_BATCH}")
    first_bags = view.device.put(np.array([0, *itertools.accumulate(view.strides[:-1])], INT64))
    stored_bags = move((inverse + first_bags[:, None]).reshape(-1), device)
    uses = device.xp.zeros(len(view.offsets) - 1, INT64)
    device.launch(_count_uses, len(stored_bags), stored_bags, uses)
    return Sharing(plan.layout(view.keys, (view.samples,) * len(view.keys)), stored_bags, uses)


def repeats_bags(view: BatchView, key: int) -> bool:
    """Whether samples share a bag of that key. A device is not read, so there only the counts can tell."""
    if view.inverse is None:
        return False
    return (len(np.unique(view.inverse[key])) if view.device is CPU else view.strides[key]) < view.samples


@functools.cache
def _spread_kernel(shape: RowShape, pooled: Dense, output: Dense) -> ItemKernel:
    new_row, add_row = rows.new_row(shape), rows.add_row(shape, pooled)
    store_row, itemsize = rows.store_row(shape, output), output.itemsize

    @item_kernel
    def spread_rows(
        item: int, lane: int, lanes: int, stored: Array, features: Array, stored_bags: Array, source: int,
        out: int,
    ) -> None:  # fmt: skip
        sample, f = item // len(features), item % len(features)
        bag, row = stored_bags[features[f, FIRST_BAG] + sample] - stored[f, FIRST_BAG], new_row()
        if 0 <= bag < stored[f, BAGS]:
            add_row(row, source + (stored[f, START] + bag * stored[f, STRIDE]) * 4, _ONE)
        store_row(row, out + (features[f, START] + sample * features[f, STRIDE]) * itemsize)

    return spread_rows


def spread(plan: Plan[Any], stored: Layout, sharing: Sharing, pooled: Array, out: Array) -> None:
    """From the float32 row of each stored bag to the output."""
    device, layout = plan.device, sharing.layout
    for group in plan.lookups:
        part = slice(group.features.start, group.features.stop)
        kernel = _spread_kernel(group.shape, plan.format_of(pooled), plan.format_of(out))
        arrays = stored.features[part], layout.features[part], sharing.stored_bags
        addresses, items = (device.address(pooled), device.address(out)), len(group.features) * layout.samples
        device.launch(
            kernel, items, *arrays, *addresses, lanes=group.shape.lanes, work=4 * items * group.shape.dim
        )


@functools.cache
def _gather_kernel(shape: RowShape, gradients: Dense, sums: Dense, clamped: bool) -> ItemKernel:
    new_row, add_gradient = rows.new_row(shape), rows.add_gradient(shape, gradients, clamped)
    store_row, itemsize = rows.store_row(shape, sums), gradients.itemsize

    @item_kernel
    def sum_samples(
        item: int, lane: int, lanes: int, stored: Array, features: Array, order: Array, ends: Array,
        uses: Array, gradient: int, limit: float, out: int,
    ) -> None:  # fmt: skip
        bag, f = item // len(features), item % len(features)
        if bag < stored[f, BAGS]:
            total, number = new_row(), stored[f, FIRST_BAG] + bag
            for place in range(ends[number] - uses[number], ends[number]):
                sample = (order[place] & 0xFFFF_FFFF) - features[f, FIRST_BAG]
                if 0 <= sample < features[f, BAGS]:
                    element = features[f, START] + sample * features[f, STRIDE]
                    add_gradient(total, gradient + element * itemsize, _ONE, limit)
            store_row(total, out + (stored[f, START] + bag * stored[f, STRIDE]) * 4)

    return sum_samples


def gather(plan: Plan[Any], stored: Layout, sharing: Sharing, gradient: Array, limit: float | None) -> Array:
    """From the output's gradient, clamped, to the float32 gradient of each stored bag."""
    device, xp, out = plan.device, plan.device.xp, plan.device.rows((stored.size,), FLOAT32)
    order = (sharing.stored_bags << 32) + xp.arange(len(sharing.stored_bags), dtype=INT64)
    order.sort()  # by stored bag, then by sample; several times as fast as a stable argsort
    runs = order, xp.cumsum(sharing.uses), sharing.uses
    for group in plan.lookups:
        part = slice(group.features.start, group.features.stop)
        kernel = _gather_kernel(group.shape, plan.format_of(gradient), plan.format_of(out), limit is not None)
        arguments = (*runs, device.address(gradient), np.float32(limit or 0), device.address(out))
        items, work = len(group.features) * stored.samples, gradient.nbytes // len(plan.lookups)
        features = stored.features[part], sharing.layout.features[part]
        device.launch(kernel, items, *features, *arguments, lanes=group.shape.lanes, work=work)
    return out
