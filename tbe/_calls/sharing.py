"""Bags that samples share through inverse indices. These kernels serve both devices.

A lookup pools each stored bag once, and copies the row to its samples. A step first sums the
gradients of a bag's samples. In between, the ordinary kernels see only the stored bags.
"""

import functools
import itertools

import numpy as np

from jagged import KeyedJaggedTensor
from jagged.backend import rows
from jagged.backend.compiler.primitives import atomic_add
from jagged.backend.devices import CPU, Device, move, to_host
from jagged.backend.dtypes import FLOAT32, INT64, MAX_BATCH, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, item_kernel
from jagged.backend.rows import RowShape
from jagged.backend.runtime import threads
from jagged.backend.runtime.threads import DirectKernel
from tbe._tables.fields import BAGS, FIRST_BAG, START, STRIDE, KernelBatch
from tbe._tables.plan import Layout, Plan

_ONE = np.float32(1)


@item_kernel
def _count_uses(item: int, lane: int, lanes: int, stored_bags: Array, uses: Array) -> None:
    if 0 <= stored_bags[item] < len(uses):
        atomic_add(uses, stored_bags[item], 1)


@DirectKernel
def _count_uses_on_cpu(
    thread: int, threads: int, inverse: Array, first_bags: Array, stored_bags: Array, uses: Array
) -> None:
    """One thread does all that `count_uses` does elsewhere, since each call of NumPy would take as long."""
    keys, samples = inverse.shape
    for key in range(keys):
        for sample in range(samples):
            bag = first_bags[key] + inverse[key, sample]
            stored_bags[key * samples + sample] = bag
            if 0 <= bag < len(uses):
                uses[bag] += 1


def count_uses(device: Device, batch: KeyedJaggedTensor) -> tuple[Array, Array]:
    """The stored bag of each sample, key by key; and the number of samples that use each stored bag."""
    inverse = batch._inverse
    assert inverse is not None
    if inverse.size > MAX_BATCH:
        raise ValueError(f"the batch has {inverse.size} bags once expanded; the limit is {MAX_BATCH}")
    first_bags = np.array([0, *itertools.accumulate(batch._strides[:-1])], INT64)
    uses = device.xp.zeros(sum(batch._strides), INT64)
    if device is CPU:
        inverse = CPU.contiguous(inverse)
        stored_bags = np.empty(inverse.size, INT64)
        variant = (inverse.dtype, inverse.flags.writeable)
        threads.run([_count_uses_on_cpu.call(variant, inverse, first_bags, stored_bags, uses)], 1)
    else:
        stored_bags = move((inverse + batch._device.put(first_bags)[:, None]).reshape(-1), device)
        device.launch(_count_uses, len(stored_bags), stored_bags, uses)
    return stored_bags, uses


@DirectKernel
def _order_on_cpu(
    thread: int, threads: int, stored_bags: Array, uses: Array, order: Array, ends: Array
) -> None:
    """A counting sort, on one thread."""
    total = 0
    for bag in range(len(uses)):
        ends[bag] = total
        total += uses[bag]
    for user, bag in enumerate(stored_bags):
        if 0 <= bag < len(uses):
            order[ends[bag]] = user
            ends[bag] += 1


def _users_by_bag(device: Device, batch: KernelBatch) -> tuple[Array, Array]:
    """List the users of each stored bag in turn, in the batch's order. Also returns where each bag's end.

    A user is a position in `stored_bags`, and is held in the low 32 bits.
    """
    if device is CPU:
        order = np.empty_like(batch.stored_bags)
        ends = np.empty_like(batch.uses)
        threads.run([_order_on_cpu.call(None, batch.stored_bags, batch.uses, order, ends)], 1)
        return order, ends
    order = (batch.stored_bags << 32) + device.xp.arange(len(batch.stored_bags), dtype=INT64)
    device.sort(order)  # This sorts by stored bag, then by sample, several times as fast as a stable argsort.
    return order, device.xp.cumsum(batch.uses)


def repeats_bags(batch: KeyedJaggedTensor, key: int) -> bool:
    """Whether samples share a bag of that key."""
    if batch._inverse is None:
        return False
    return (
        batch._strides[key] < batch._samples or len(np.unique(to_host(batch._inverse[key]))) < batch._samples
    )


@functools.cache
def _spread_kernel(shape: RowShape, pooled: Dense, output: Dense) -> ItemKernel:
    new_row = rows.new_row(shape)
    add_row = rows.add_row(shape, pooled)
    store_row = rows.store_row(shape, output)
    itemsize = output.itemsize

    @item_kernel
    def spread_rows(
        item: int,
        lane: int,
        lanes: int,
        stored: Array,
        features: Array,
        stored_bags: Array,
        source: int,
        out: int,
    ) -> None:
        sample = item // len(features)
        f = item % len(features)
        bag = stored_bags[features[f, FIRST_BAG] + sample] - stored[f, FIRST_BAG]
        row = new_row()
        if 0 <= bag < stored[f, BAGS]:
            add_row(row, source + (stored[f, START] + bag * stored[f, STRIDE]) * 4, _ONE)
        store_row(row, out + (features[f, START] + sample * features[f, STRIDE]) * itemsize)

    return spread_rows


def copy_to_samples(plan: Plan, batch: KernelBatch, layout: Layout, pooled: Array, out: Array) -> None:
    """Copy the float32 row of each stored bag to its samples in `out`, which has that layout."""
    device = plan.device
    for group in plan.lookups:
        part = slice(group.features.start, group.features.stop)
        kernel = _spread_kernel(group.shape, plan.format_of(pooled), plan.format_of(out))
        items = len(group.features) * layout.samples
        arrays = batch.features[part], layout.features[part], batch.stored_bags
        addresses = device.address(pooled), device.address(out)
        device.launch(
            kernel, items, *arrays, *addresses, lanes=group.shape.lanes, work=4 * items * group.shape.dim
        )


@functools.cache
def _sum_kernel(shape: RowShape, gradients: Dense, sums: Dense, clamped: bool) -> ItemKernel:
    new_row = rows.new_row(shape)
    add_gradient = rows.add_gradient(shape, gradients, clamped)
    store_row = rows.store_row(shape, sums)
    itemsize = gradients.itemsize

    @item_kernel
    def sum_samples(
        item: int,
        lane: int,
        lanes: int,
        stored: Array,
        features: Array,
        order: Array,
        ends: Array,
        uses: Array,
        gradient: int,
        max_gradient: float,
        out: int,
    ) -> None:
        bag = item // len(features)
        f = item % len(features)
        if bag < stored[f, BAGS]:
            number = stored[f, FIRST_BAG] + bag
            total = new_row()
            for place in range(ends[number] - uses[number], ends[number]):
                sample = (order[place] & 0xFFFF_FFFF) - features[f, FIRST_BAG]
                if 0 <= sample < features[f, BAGS]:
                    element = features[f, START] + sample * features[f, STRIDE]
                    add_gradient(total, gradient + element * itemsize, _ONE, max_gradient)
            store_row(total, out + (stored[f, START] + bag * stored[f, STRIDE]) * 4)

    return sum_samples


def sum_over_samples(
    plan: Plan, batch: KernelBatch, layout: Layout, gradient: Array, max_gradient: float | None
) -> Array:
    """Clamp the samples' gradients, which have that layout, and sum them in float32 for each stored bag."""
    device = plan.device
    out = device.rows((batch.size,), FLOAT32)
    order, ends = _users_by_bag(device, batch)
    for group in plan.lookups:
        part = slice(group.features.start, group.features.stop)
        kernel = _sum_kernel(
            group.shape, plan.format_of(gradient), plan.format_of(out), max_gradient is not None
        )
        features = batch.features[part], layout.features[part]
        arguments = (
            *features,
            order,
            ends,
            batch.uses,
            device.address(gradient),
            np.float32(max_gradient or 0),
            device.address(out),
        )
        items = len(group.features) * batch.samples
        device.launch(
            kernel, items, *arguments, lanes=group.shape.lanes, work=gradient.nbytes // len(plan.lookups)
        )
    return out
