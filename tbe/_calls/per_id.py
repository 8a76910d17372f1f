"""Gradients that differ between the ids of a bag. These kernels serve both devices."""

import functools

import numpy as np

from jagged import KeyedJaggedTensor
from jagged.backend import rows
from jagged.backend.compiler.emitter import Buffer, Emitter, Vector
from jagged.backend.compiler.primitives import primitive
from jagged.backend.devices import CPU
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.formats import Dense, Format
from jagged.backend.kernels import ItemKernel, item_kernel
from jagged.backend.rows import RowShape
from tbe._tables.fields import (
    ADDRESS,
    BAGS,
    COPY,
    FIRST_BAG,
    MEAN,
    PADDING,
    POOLING,
    ROWS,
    START,
    STRIDE,
    KernelBatch,
    bag_bounds,
    count_ids,
    report_bad_ids,
)
from tbe._tables.plan import Group, Plan

_IDS_AHEAD = 16  # how far the CPU prefetches
_ONE = np.float32(1)


@primitive()
def _hand_over(
    m: Emitter,
    shape: RowShape,
    source: Format,
    target: Dense,
    /,
    best: Buffer,
    unclaimed: Buffer,
    row: Vector,
    out: Vector,
) -> None:
    """Store at `out` the gradient of the columns that `row` wins, and take it from `unclaimed`."""
    read = source.reader(m, row)
    for piece in shape.pieces(m):
        value = read(piece)
        gradient = m.read(unclaimed, piece.slot, piece.width)
        wins = (value == m.read(best, piece.slot, piece.width)) | (value != value)
        target.store(m, out, piece, m.where(wins, gradient, 0.0))
        m.write(unclaimed, piece.slot, m.where(wins, 0.0, gradient))


@functools.cache
def _route_kernel(shape: RowShape, table_rows: Format, gradients: Dense, routed: Dense) -> ItemKernel:
    new_row = rows.new_row(shape)
    max_row = rows.max_row(shape, table_rows)
    add_row = rows.add_row(shape, gradients)
    hand_over = _hand_over(shape, table_rows, routed)
    row_bytes = table_rows.row_bytes(shape.dim)
    routed_bytes = 4 * shape.dim
    itemsize = gradients.itemsize

    @item_kernel
    def route_bag(
        item: int, lane: int, lanes: int, first: int, batch: KernelBatch, gradient: int, out: int
    ) -> None:
        feature = batch.features[first + item // batch.samples]
        sample = item % batch.samples
        ids = batch.ids
        if sample >= feature[BAGS]:
            return
        start, stop = bag_bounds(batch, feature[FIRST_BAG] + sample)
        best = new_row()
        count = 0
        for i in range(start, stop):
            row = int(ids[i])
            if 0 <= row < feature[ROWS] and row != feature[PADDING]:
                max_row(best, feature[ADDRESS] + row * row_bytes, count)
                count += 1
        unclaimed = new_row()
        add_row(unclaimed, gradient + (feature[START] + sample * feature[STRIDE]) * itemsize, _ONE)
        for i in range(start, stop):
            row = int(ids[i])
            if 0 <= row < feature[ROWS] and row != feature[PADDING]:
                slot = feature[COPY] * len(ids) + i
                hand_over(best, unclaimed, feature[ADDRESS] + row * row_bytes, out + slot * routed_bytes)

    return route_bag


@functools.cache
def _dot_kernel(shape: RowShape, table_rows: Format, gradients: Dense) -> ItemKernel:
    row_bytes = table_rows.row_bytes(shape.dim)
    itemsize = gradients.itemsize
    new_row = rows.new_row(shape)
    add_row = rows.add_row(shape, gradients)
    dot_row = rows.dot_row(shape, table_rows)
    prefetch_row = rows.prefetch_row(row_bytes)

    @item_kernel
    def dot_bag(
        item: int, lane: int, lanes: int, first: int, batch: KernelBatch, gradient: int, out: Array
    ) -> None:
        feature = batch.features[first + item // batch.samples]
        sample = item % batch.samples
        ids = batch.ids
        if sample >= feature[BAGS]:
            return
        start, stop = bag_bounds(batch, feature[FIRST_BAG] + sample)
        table = feature[ADDRESS]
        num_rows = feature[ROWS]
        padding = feature[PADDING]
        products = out[feature[COPY]]
        count = max(1, count_ids(ids, start, stop, num_rows, padding)) if feature[POOLING] == MEAN else 1
        upstream = new_row()
        add_row(upstream, gradient + (feature[START] + sample * feature[STRIDE]) * itemsize, _ONE)
        for i in range(start, stop):
            later = int(ids[np.uint64(min(i + _IDS_AHEAD, len(ids) - 1))])
            prefetch_row(table + max(0, min(later, num_rows)) * row_bytes)
            row = int(ids[np.uint64(i)])
            if not 0 <= row < num_rows:
                if lane == 0:
                    report_bad_ids(batch, feature[FIRST_BAG] + sample, 1)
            elif row != padding:
                product = dot_row(upstream, table + row * row_bytes)
                if lane == 0:
                    products[np.uint64(i)] = product / np.float32(count) if count > 1 else product

    return dot_bag


def _launch(
    kernel: ItemKernel, plan: Plan, batch: KernelBatch, group: Group, gradient: Array, out: Array | int
) -> None:
    items = len(group.features) * batch.samples
    arguments = group.features.start, batch, plan.device.address(gradient), out
    work = len(batch.ids) * plan.row_bytes * len(group.features) // len(batch.features)
    plan.device.launch(kernel, items, *arguments, lanes=group.shape.lanes, work=work)


def route_to_maxima(plan: Plan, batch: KernelBatch, gradient: Array) -> list[Array]:
    """For each group to update, the array that holds its ids' gradients.

    Under max pooling that has a row for each id, with zeros in the columns that the id did not win.
    """
    routed: dict[int, Array] = {}  # by dim
    for group in plan.updates:
        if group.maximum:
            if (dim := group.shape.dim) not in routed:
                routed[dim] = plan.device.rows((plan.copies * len(batch.ids), dim), FLOAT32)
            formats = plan.format_of(gradient), plan.gradient_format(group, routed[dim])
            kernel = _route_kernel(group.shape, group.rows, *formats)
            _launch(kernel, plan, batch, group, gradient, plan.device.address(routed[dim]))
    return [routed[group.shape.dim] if group.maximum else gradient for group in plan.updates]


def dot_rows(plan: Plan, batch: KernelBatch, gradient: Array) -> Array:
    """Each id's row, dotted with its bag's row of `gradient`: a line for each table that a feature feeds."""
    out = plan.device.xp.zeros((plan.copies, len(batch.ids)), FLOAT32)
    for group in plan.lookups:
        kernel = _dot_kernel(group.shape, group.rows, plan.format_of(gradient))
        _launch(kernel, plan, batch, group, gradient, out)
    return out


def sum_over_tables(plan: Plan, batch: KeyedJaggedTensor, products: Array) -> Array:
    """Add up the lines of `dot_rows`."""
    if len(products) == 1:
        return products[0]
    if plan.device is not CPU:
        return plan.device.xp.sum(products, axis=0)
    # The later lines are mostly pages of zeros, which cost nothing until they are read.
    total = products[0].copy()
    offsets = batch.offset_per_key()
    positions = plan.schema.positions(batch._keys)
    with np.errstate(all="ignore"):
        for (_, feature, _, _), copy in zip(plan.schema.outputs, plan.schema.copies):
            if copy:
                own = slice(offsets[positions[feature]], offsets[positions[feature] + 1])
                total[own] += products[copy, own]
    return total
