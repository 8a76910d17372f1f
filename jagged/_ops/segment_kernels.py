"""The kernels that sum, repeat and dot the rows of bags.

Values are seen as `(rows, heads, dim)`, with a weight for each row and head, and the dense side as
`(bags, heads, dim)`. Each operation has a plain kernel for any dtype and dim, and one for float32 that is
compiled for its dim and holds the dense row in registers.

`@item_kernel` stands for `@njit` on the CPU and `@cuda.jit` on a GPU. An item is one head of one bag. On a
GPU a group of lanes owns it, each lane has some of its columns, and a block holds several groups, which
share nothing. On the CPU a thread owns a range of items.
"""

from __future__ import annotations

import functools
from typing import Literal

import numpy as np

from jagged._ops.layout import span
from jagged.backend import rows
from jagged.backend.compiler.emitter import Buffer, Emitter, Vector
from jagged.backend.compiler.primitives import primitive
from jagged.backend.devices import Device
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, inline, item_kernel, lanes_for
from jagged.backend.rows import RowShape

Cuts = tuple[Array, int, int]  # the offsets, the number of rows, and the number of heads

_WIDEST = 1024  # longer rows would not stay in registers, and plain loops vectorize well over them
_RUN = 256  # rows summed apart before they join the total, so that long bags lose few digits
_ONE = np.float32(1)


@inline
def _rows_of(item: int, cuts: Cuts) -> tuple[int, int, int]:
    """The item's rows of `dim` numbers are `range(first, end, step)`."""
    offsets, num_rows, heads = cuts
    bag = item // heads if heads > 1 else item
    head = item - bag * heads
    start, end = span(offsets, bag, num_rows)
    return start * heads + head, end * heads, heads


@item_kernel
def _sum(
    item: int, lane: int, lanes: int, cuts: Cuts, values: Array, dense: Array, weights: Array, dim: int
) -> None:
    first, end, step = _rows_of(item, cuts)
    sums = dense[item * dim : (item + 1) * dim]
    for column in range(lane, dim, lanes):
        sums[column] = 0
    if dim == 1 and not len(weights):  # a plain sum of numbers, which then stays in a register
        total = sums[0]
        for i in range(first, end):
            total += values[i]
        sums[0] = total
        return
    for i in range(first, end, step):
        row = values[i * dim : (i + 1) * dim]
        for column in range(lane, dim, lanes):
            sums[column] += weights[i] * row[column] if len(weights) else row[column]


@item_kernel
def _repeat(
    item: int, lane: int, lanes: int, cuts: Cuts, values: Array, dense: Array, weights: Array, dim: int
) -> None:
    first, end, step = _rows_of(item, cuts)
    source = dense[item * dim : (item + 1) * dim]
    for i in range(first, end, step):
        row = values[i * dim : (i + 1) * dim]
        for column in range(lane, dim, lanes):
            row[column] = weights[i] * source[column] if len(weights) else source[column]


@item_kernel
def _dot(
    item: int, lane: int, lanes: int, cuts: Cuts, values: Array, dense: Array, dots: Array, dim: int
) -> None:
    """Here the lanes take whole rows in turn, so that they need not combine their sums."""
    first, end, step = _rows_of(item, cuts)
    for i in range(first + lane * step, end, lanes * step):
        total = values[i * dim] * dense[item * dim]
        for column in range(1, dim):
            total += values[i * dim + column] * dense[item * dim + column]
        dots[i] = total


_PLAIN_KERNELS = {"sum": _sum, "repeat": _repeat, "dot": _dot}


@primitive()
def _add_held(m: Emitter, shape: RowShape, /, total: object, row: object) -> None:
    """total += row"""
    for piece in shape.pieces(m):
        held = m.read(total, piece.slot, piece.width) + m.read(row, piece.slot, piece.width)
        m.write(total, piece.slot, held)


@primitive()
def _store_scaled(
    m: Emitter, shape: RowShape, target: Dense, /, row: Buffer, address: Vector, scale: Vector
) -> None:
    """Write scale * row to `address`."""
    for piece in shape.pieces(m):
        target.store(m, address, piece, m.read(row, piece.slot, piece.width) * scale)


@functools.cache
def _row_kernels(shape: RowShape, layout: Dense) -> dict[str, ItemKernel]:
    """The float32 form of each plain kernel. `values` and `dense` are addresses."""
    row_bytes = layout.row_bytes(shape.dim)
    new_row = rows.new_row(shape)
    add_row = rows.add_row(shape, layout)
    dot_row = rows.dot_row(shape, layout)
    add_held = _add_held(shape)
    store_scaled = _store_scaled(shape, layout)

    @item_kernel
    def sum_rows(
        item: int, lane: int, lanes: int, cuts: Cuts, values: int, dense: int, weights: Array
    ) -> None:
        i, end, step = _rows_of(item, cuts)
        total = new_row()
        while i < end:
            part = new_row()
            end_of_part = min(i + _RUN * step, end)
            while i < end_of_part:
                add_row(part, values + i * row_bytes, weights[np.uint64(i)] if len(weights) else _ONE)
                i += step
            add_held(total, part)
        store_scaled(total, dense + item * row_bytes, _ONE)

    @item_kernel
    def repeat_rows(
        item: int, lane: int, lanes: int, cuts: Cuts, values: int, dense: int, weights: Array
    ) -> None:
        i, end, step = _rows_of(item, cuts)
        row = new_row()
        add_row(row, dense + item * row_bytes, _ONE)
        while i < end:
            store_scaled(row, values + i * row_bytes, weights[np.uint64(i)] if len(weights) else _ONE)
            i += step

    @item_kernel
    def dot_rows(item: int, lane: int, lanes: int, cuts: Cuts, values: int, dense: int, dots: Array) -> None:
        i, end, step = _rows_of(item, cuts)
        row = new_row()
        add_row(row, dense + item * row_bytes, _ONE)
        while i < end:
            dot = dot_row(row, values + i * row_bytes)
            if lane == 0:
                dots[np.uint64(i)] = dot
            i += step

    return {"sum": sum_rows, "repeat": repeat_rows, "dot": dot_rows}


def launch_on_bags(
    operation: Literal["sum", "repeat", "dot"],
    device: Device,
    offsets: Array,
    values: Array,
    dense: Array,
    scalars: Array | None,
) -> None:
    """A sum fills `dense`, a repeat fills `values`, and a dot product fills `scalars`.

    All arrays are contiguous and of one dtype. `scalars` has a number for each row and head.
    """
    if not values.size:
        return
    heads = 1 if scalars is None else scalars.size // len(values)
    dim = values.size // (len(values) * heads)
    scalars = values.ravel()[:0] if scalars is None else scalars.ravel()
    arguments: tuple[object, ...]
    if values.dtype == FLOAT32 and dim <= _WIDEST:
        shape = RowShape.on(device.name, dim)
        addresses = (device.address(values), device.address(dense))
        kernel = _row_kernels(shape, Dense.on(device.name, "float32", *addresses, 4 * dim))[operation]
        lanes = shape.lanes
        arguments = (*addresses, scalars)
    else:
        kernel = _PLAIN_KERNELS[operation]
        lanes = lanes_for(dim)
        arguments = (values.ravel(), dense.ravel(), scalars, dim)
    cuts = (offsets, len(values), heads)
    device.launch(
        kernel, len(dense) * heads, cuts, *arguments, lanes=lanes, work=values.nbytes + dense.nbytes
    )
