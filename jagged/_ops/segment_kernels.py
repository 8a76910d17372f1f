"""The kernels that sum, repeat and dot the rows of bags.

Values are seen as `(rows, heads, dim)`, with a weight for each row and head, and the dense side as
`(bags, heads, dim)`. An item is one head of one bag. Each operation has a plain kernel for any dtype
and dim, and one for float32 that is compiled for its dim and holds the dense row in registers.
"""

import functools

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

_WIDEST = 1024  # longer rows would not stay in registers, and plain loops vectorize well over them
_RUN = 256  # rows summed apart before they join the total, so that long bags lose few digits
_ONE = np.float32(1)


@inline
def _places(item: int, heads: int, offsets: Array, count: int) -> tuple[int, int]:
    """The item's rows of `dim` are `range(first, end, heads)`."""
    bag = item // heads if heads > 1 else item
    start, end = span(offsets, bag, count)
    return start * heads + item - bag * heads, end * heads


@item_kernel
def _sum(
    item: int, lane: int, lanes: int, heads: int, offsets: Array, count: int,
    values: Array, dense: Array, weights: Array, dim: int,
) -> None:  # fmt: skip
    first, end = _places(item, heads, offsets, count)
    sums = dense[item * dim : (item + 1) * dim]
    for column in range(lane, dim, lanes):
        sums[column] = 0
    if dim == 1 and not len(weights):
        total = sums[0]
        for i in range(first, end):
            total += values[i]
        sums[0] = total
        return
    for i in range(first, end, heads):
        row = values[i * dim : (i + 1) * dim]
        for column in range(lane, dim, lanes):
            sums[column] += weights[i] * row[column] if len(weights) else row[column]


@item_kernel
def _repeat(
    item: int, lane: int, lanes: int, heads: int, offsets: Array, count: int,
    values: Array, dense: Array, weights: Array, dim: int,
) -> None:  # fmt: skip
    first, end = _places(item, heads, offsets, count)
    source = dense[item * dim : (item + 1) * dim]
    for i in range(first, end, heads):
        row = values[i * dim : (i + 1) * dim]
        for column in range(lane, dim, lanes):
            row[column] = weights[i] * source[column] if len(weights) else source[column]


@item_kernel
def _dot(
    item: int, lane: int, lanes: int, heads: int, offsets: Array, count: int,
    values: Array, dense: Array, dots: Array, dim: int,
) -> None:  # fmt: skip
    first, end = _places(item, heads, offsets, count)
    for i in range(first + lane * heads, end, lanes * heads):
        total = values[i * dim] * dense[item * dim]
        for column in range(1, dim):
            total += values[i * dim + column] * dense[item * dim + column]
        dots[i] = total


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
def _row_kernels(shape: RowShape, layout: Dense) -> dict[ItemKernel, ItemKernel]:
    """The float32 form of each plain kernel. `values` and `dense` are addresses."""
    size = layout.row_bytes(shape.dim)
    new_row, add_row, dot_row = rows.new_row(shape), rows.add_row(shape, layout), rows.dot_row(shape, layout)
    add_held, store_scaled = _add_held(shape), _store_scaled(shape, layout)

    @item_kernel
    def sum_rows(
        item: int, lane: int, lanes: int, heads: int, offsets: Array, count: int,
        values: int, dense: int, weights: Array,
    ) -> None:  # fmt: skip
        i, end = _places(item, heads, offsets, count)
        total = new_row()
        while i < end:
            part, stop = new_row(), min(i + _RUN * heads, end)
            while i < stop:
                add_row(part, values + i * size, weights[np.uint64(i)] if len(weights) else _ONE)
                i += heads
            add_held(total, part)
        store_scaled(total, dense + item * size, _ONE)

    @item_kernel
    def repeat_rows(
        item: int, lane: int, lanes: int, heads: int, offsets: Array, count: int,
        values: int, dense: int, weights: Array,
    ) -> None:  # fmt: skip
        i, end = _places(item, heads, offsets, count)
        row = new_row()
        add_row(row, dense + item * size, _ONE)
        while i < end:
            store_scaled(row, values + i * size, weights[np.uint64(i)] if len(weights) else _ONE)
            i += heads

    @item_kernel
    def dot_rows(
        item: int, lane: int, lanes: int, heads: int, offsets: Array, count: int,
        values: int, dense: int, dots: Array,
    ) -> None:  # fmt: skip
        i, end = _places(item, heads, offsets, count)
        row = new_row()
        add_row(row, dense + item * size, _ONE)
        while i < end:
            dot = dot_row(row, values + i * size)
            if lane == 0:
                dots[np.uint64(i)] = dot
            i += heads

    return {_sum: sum_rows, _repeat: repeat_rows, _dot: dot_rows}


def _launch(
    plain: ItemKernel, device: Device, offsets: Array, values: Array, dense: Array, scalars: Array | None
) -> None:
    """All arrays are contiguous and of one dtype. `scalars` has one for each row and head."""
    if not values.size:
        return
    heads = 1 if scalars is None else scalars.size // len(values)
    dim = values.size // (len(values) * heads)
    scalars = values.ravel()[:0] if scalars is None else scalars.ravel()
    if values.dtype == FLOAT32 and dim <= _WIDEST:
        shape, addresses = RowShape.on(device.name, dim), (device.address(values), device.address(dense))
        kernel = _row_kernels(shape, Dense.on(device.name, "float32", *addresses, 4 * dim))[plain]
        arguments, lanes = (*addresses, scalars), shape.lanes
    else:
        kernel, lanes = plain, lanes_for(dim)
        arguments = (values.ravel(), dense.ravel(), scalars, dim)  # type: ignore[assignment]
    work = values.nbytes + dense.nbytes
    device.launch(kernel, len(dense) * heads, heads, offsets, len(values), *arguments, lanes=lanes, work=work)


# Each takes (device, offsets, values, dense, scalars), and fills one of the last three.
sum_into_dense = functools.partial(_launch, _sum)
repeat_into_values = functools.partial(_launch, _repeat)
dot_into_scalars = functools.partial(_launch, _dot)
