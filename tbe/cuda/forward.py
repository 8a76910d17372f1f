"""The lookup: a warp, or a part of one, sums each bag's rows in registers.

`@item_kernel` stands for `@cuda.jit` here. A group of up to 32 lanes owns a bag, and each lane some of the
row's columns. Blocks own nothing: their threads never meet.
"""

import functools

import numpy as np

from jagged.backend import rows
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense, Format
from jagged.backend.kernels import ItemKernel, item_kernel
from jagged.backend.rows import RowShape
from tbe._tables.fields import (
    ADDRESS,
    BAGS,
    FIRST_BAG,
    MEAN,
    PADDING,
    POOLING,
    ROWS,
    START,
    STRIDE,
    KernelBatch,
    bag_bounds,
    report_bad_ids,
)
from tbe._tables.plan import Plan

_ONE = np.float32(1)
_WARPS_TO_FILL = 2048
_SHORT_BAGS_PER_ITEM = 8  # or what is read about the feature would cost half as much as the row itself


def rows_in_flight(shape: RowShape) -> int:
    """How many rows to load before waiting for any. One wide row is several loads already."""
    return 4 if shape.floats_per_lane <= 8 else 1


@functools.cache
def _kernel(
    shape: RowShape, table_rows: Format, output: Dense, maximum: bool, weighted: bool, in_flight: int
) -> ItemKernel:
    row_bytes = table_rows.row_bytes(shape.dim)
    itemsize = output.itemsize
    new_row = rows.new_row(shape)
    add_row = rows.add_row(shape, table_rows)
    max_row = rows.max_row(shape, table_rows)
    divide_row = rows.divide_row(shape)
    store_row = rows.store_row(shape, output)

    @item_kernel
    def pool_bags(
        item: int,
        lane: int,
        lanes: int,
        first: int,
        items_per_feature: int,
        batch: KernelBatch,
        out: int,
        zeros: int,
    ) -> None:
        features = batch.features
        ids = batch.ids
        f = first + item // items_per_feature
        table = features[f, ADDRESS]
        num_rows = features[f, ROWS]
        padding = features[f, PADDING]
        first_bag = features[f, FIRST_BAG]
        samples = features[f, BAGS]
        mean = features[f, POOLING] == MEAN
        block = out + features[f, START] * itemsize
        stride = features[f, STRIDE] * itemsize

        sample = item % items_per_feature
        while sample < samples:
            start, stop = bag_bounds(batch, first_bag + sample)
            total = new_row()
            pooled = 0
            bad = 0
            while start < stop:
                # A skipped id reads a row of zeros. With no branch between them, the loads overlap.
                for k in range(in_flight):
                    i = min(start + k, stop - 1)
                    present = start + k < stop
                    row = int(ids[np.uint64(i)])
                    outside = (row < 0) | (row >= num_rows)
                    used = present & (not outside) & (row != padding)
                    address = table + row * row_bytes if used else zeros
                    if maximum:
                        if used:
                            max_row(total, address, pooled)
                    else:
                        weight = batch.weights[np.uint64(i)] if weighted else _ONE
                        add_row(total, address, weight if used else _ONE)
                    pooled += used
                    bad += present & outside
                start += in_flight
            if mean and pooled > 1:
                divide_row(total, np.float32(pooled))
            store_row(total, block + sample * stride)
            if bad and lane == 0:
                report_bad_ids(batch, first_bag + sample, bad)
            sample += items_per_feature

    return pool_bags


def pool_bags(plan: Plan, batch: KernelBatch, out: Array) -> None:
    """Fill `out`, with one launch for each kind of table."""
    device = plan.device
    output = plan.format_of(out)
    weighted = len(batch.weights) > 0
    if "zeros" not in plan.cache:
        widest = max(group.rows.row_bytes(group.shape.dim) for group in plan.lookups)
        plan.cache["zeros"] = device.rows((widest,), np.uint8, zeroed=True)
    addresses = device.address(out), device.address(plan.cache["zeros"])
    short = len(batch.ids) < len(batch.offsets)  # Bags have one id, or fewer, on average.
    for _, features, shape, table_rows, maximum in plan.lookups:
        kernel = _kernel(shape, table_rows, output, maximum, weighted, 1 if short else rows_in_flight(shape))
        # An item takes several bags only as far as that leaves enough warps to fill a GPU.
        warps = len(features) * batch.samples * shape.lanes // 32
        bags_per_item = min(max(warps // _WARPS_TO_FILL, 1), _SHORT_BAGS_PER_ITEM) if short else 1
        each = -(-batch.samples // bags_per_item)
        device.launch(
            kernel, len(features) * each, features.start, each, batch, *addresses, lanes=shape.lanes
        )
