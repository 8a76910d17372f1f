"""Gradients that differ between the ids of a bag. These kernels serve both devices."""

import functools
from typing import Any

import numpy as np

from jagged.backend import rows
from jagged.backend.compiler.primitives import atomic_add, primitive
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.formats import Dense, Format
from jagged.backend.kernels import ItemKernel, item_kernel
from jagged.backend.rows import RowShape
from tbe._batch import Batch
from tbe._tables.fields import (
    ADDRESS,
    BAD_IDS,
    COPY,
    FIRST_BAG,
    MEAN,
    PADDING,
    POOLING,
    ROWS,
    START,
    STRIDE,
    bag_bounds,
    count_ids,
)
from tbe._tables.plan import Group, Plan

_ONE = np.float32(1)


@primitive()
def _hand_over(
    m: Any, shape: RowShape, source: Format, target: Dense, /, best: Any, unclaimed: Any, row: Any, out: Any
) -> None:
    """Store at `out` the gradient of the columns that `row` wins, and take it from `unclaimed`."""
    read = source.reader(m, row)
    for piece in shape.pieces(m):
        value, gradient = read(piece), m.read(unclaimed, piece.slot, piece.width)
        wins = (value == m.read(best, piece.slot, piece.width)) | (value != value)
        target.store(m, out, piece, m.where(wins, gradient, 0.0))
        m.write(unclaimed, piece.slot, m.where(wins, 0.0, gradient))


@functools.cache
def _route_kernel(shape: RowShape, table_rows: Format, gradients: Dense, routed: Dense) -> ItemKernel:
    new_row, max_row = rows.new_row(shape), rows.max_row(shape, table_rows)
    add_row, hand_over = rows.add_row(shape, gradients), _hand_over(shape, table_rows, routed)
    row_bytes, routed_bytes, itemsize = table_rows.row_bytes(shape.dim), 4 * shape.dim, gradients.itemsize

    @item_kernel
    def route_bag(
        item: int, lane: int, lanes: int, features: Array, samples: int, ids: Array, offsets: Array,
        gradient: int, status: Array, out: int,
    ) -> None:  # fmt: skip
        feature, sample = features[item // samples], item % samples
        start, stop = bag_bounds(offsets, feature[FIRST_BAG] + sample, ids, status)
        best, count = new_row(), 0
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
    new_row, add_row, dot_row = (
        rows.new_row(shape),
        rows.add_row(shape, gradients),
        rows.dot_row(shape, table_rows),
    )
    row_bytes, itemsize = table_rows.row_bytes(shape.dim), gradients.itemsize

    @item_kernel
    def dot_bag(
        item: int, lane: int, lanes: int, features: Array, samples: int, ids: Array, offsets: Array,
        gradient: int, status: Array, out: Array,
    ) -> None:  # fmt: skip
        feature, sample = features[item // samples], item % samples
        start, stop = bag_bounds(offsets, feature[FIRST_BAG] + sample, ids, status)
        count = 1
        if feature[POOLING] == MEAN:
            count = max(1, count_ids(ids, start, stop, feature[ROWS], feature[PADDING]))
        upstream = new_row()
        add_row(upstream, gradient + (feature[START] + sample * feature[STRIDE]) * itemsize, _ONE)
        for i in range(start, stop):
            row = int(ids[i])
            if not 0 <= row < feature[ROWS]:
                if lane == 0:
                    atomic_add(status, BAD_IDS, 1)
            elif row != feature[PADDING]:
                product = dot_row(upstream, feature[ADDRESS] + row * row_bytes)
                if lane == 0:
                    out[feature[COPY], i] = product / np.float32(count)

    return dot_bag


def _launch(kernel: ItemKernel, plan: Plan, group: Group, batch: Batch, gradient: Array, *rest: Any) -> None:
    device, samples = plan.device, batch.layout.samples
    features = batch.layout.device_features[group.features.start : group.features.stop]
    arguments = (features, samples, batch.ids, batch.offsets, device.address(gradient), *rest)
    work = len(batch.ids) * plan.row_bytes * len(features) // len(plan.outputs)
    device.launch(kernel, len(features) * samples, *arguments, lanes=group.shape.lanes, work=work)


def route_to_winners(plan: Plan, batch: Batch, gradient: Array, status: Array) -> dict[int, Array]:
    """Max pooling's gradient, by dim: a row per id, zero in the columns that the id did not win."""
    device, routed = plan.device, {}
    for group in plan.updates:
        if group.maximum:
            dim = group.shape.dim
            if dim not in routed:
                routed[dim] = device.rows((plan.copies * len(batch.ids), dim), FLOAT32)
            formats = (
                batch.layout.output_format(device, gradient, group),
                Dense.on(device.name, "float32", 4 * dim),
            )
            kernel = _route_kernel(group.shape, group.rows, *formats)
            _launch(kernel, plan, group, batch, gradient, status, device.address(routed[dim]))
    return routed


def weight_gradients(plan: Plan, batch: Batch, gradient: Array, status: Array) -> Array:
    """The gradient of each id's per-sample weight, summed over the tables that its feature feeds."""
    xp = plan.device.xp
    out = xp.zeros((plan.copies, len(batch.ids)), FLOAT32)
    for group in plan.lookups:
        kernel = _dot_kernel(
            group.shape, group.rows, batch.layout.output_format(plan.device, gradient, group)
        )
        _launch(kernel, plan, group, batch, gradient, status, out)
    return out[0] if plan.copies == 1 else xp.sum(out, axis=0)
