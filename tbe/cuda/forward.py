"""The lookup: a warp, or a part of one, sums each bag's rows in registers."""

import functools

import numpy as np

from jagged.backend import rows
from jagged.backend.compiler.primitives import atomic_add
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense, Format
from jagged.backend.kernels import ItemKernel, item_kernel
from jagged.backend.rows import RowShape
from tbe._batch import Batch
from tbe._tables.fields import (
    ADDRESS,
    BAD_IDS,
    BAGS,
    FIRST_BAG,
    MEAN,
    PADDING,
    POOLING,
    ROWS,
    START,
    STRIDE,
    bag_bounds,
)
from tbe._tables.plan import Plan

_ONE = np.float32(1)


def rows_in_flight(shape: RowShape) -> int:
    """How many rows to load before waiting for any. One wide row is several loads already."""
    return 4 if shape.share <= 8 else 1


@functools.cache
def _kernel(
    shape: RowShape, table_rows: Format, output: Dense, maximum: bool, weighted: bool, in_flight: int
) -> ItemKernel:
    row_bytes, itemsize = table_rows.row_bytes(shape.dim), output.itemsize
    new_row, add_row, max_row = (
        rows.new_row(shape),
        rows.add_row(shape, table_rows),
        rows.max_row(shape, table_rows),
    )
    divide_row, store_row = rows.divide_row(shape), rows.store_row(shape, output)

    @item_kernel
    def pool_bags(
        item: int, lane: int, lanes: int, first: int, samples: int, features: Array, ids: Array,
        offsets: Array, weights: Array, out: int, zeros: int, status: Array,
    ) -> None:  # fmt: skip
        f, sample = first + item // samples, item % samples
        if sample >= features[f, BAGS]:
            return
        table, limit, padding = features[f, ADDRESS], features[f, ROWS], features[f, PADDING]
        start, stop = bag_bounds(offsets, features[f, FIRST_BAG] + sample, ids, status)
        total, pooled, bad = new_row(), 0, 0
        while start < stop:
            # A skipped id reads a row of zeros. With no branch between them, the loads overlap.
            for k in range(in_flight):
                i, present = min(start + k, stop - 1), start + k < stop
                row = int(ids[np.uint64(i)])
                outside = (row < 0) | (row >= limit)
                used = present & (not outside) & (row != padding)
                address = table + row * row_bytes if used else zeros
                if maximum:
                    if used:
                        max_row(total, address, pooled)
                else:
                    weight = weights[np.uint64(i)] if weighted else _ONE
                    add_row(total, address, weight if used else _ONE)
                pooled += used
                bad += present & outside
            start += in_flight
        if features[f, POOLING] == MEAN and pooled > 1:
            divide_row(total, np.float32(pooled))
        store_row(total, out + (features[f, START] + sample * features[f, STRIDE]) * itemsize)
        if bad and lane == 0:
            atomic_add(status, BAD_IDS, bad)

    return pool_bags


def lookup(plan: Plan, batch: Batch, out: Array, status: Array) -> None:
    """Fill `out`, with one launch for each dim."""
    device, layout = plan.device, batch.layout
    if "zeros" not in plan.memo:
        size = max(group.rows.row_bytes(group.shape.dim) for group in plan.lookups)
        plan.memo.setdefault("zeros", device.rows((size,), np.uint8, zeroed=True))
    arrays = (layout.device_features, batch.ids, batch.offsets, batch.weights)
    arguments = (layout.samples, *arrays, device.address(out), device.address(plan.memo["zeros"]), status)
    short_bags = len(batch.ids) < len(batch.offsets)
    for group in plan.lookups:
        output, in_flight = (
            layout.output_format(device, out, group),
            1 if short_bags else rows_in_flight(group.shape),
        )
        kernel = _kernel(group.shape, group.rows, output, group.maximum, len(batch.weights) > 0, in_flight)
        items = len(group.features) * layout.samples
        device.launch(kernel, items, group.features.start, *arguments, lanes=group.shape.lanes)
