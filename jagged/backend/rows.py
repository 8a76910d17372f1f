"""The row type: float32 values that a kernel holds in vector registers.

On the CPU one thread holds the whole row. On CUDA a few lanes of a warp share it, and sums end in
shuffles. A kernel binds the operations below to a `RowShape` and calls them like functions.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NewType

import numpy as np
from numba import types

from jagged.backend.compiler.emitter import Buffer, Emitter, Piece, Vector
from jagged.backend.compiler.primitives import CPU_VECTOR_WIDTH, PREFETCH_LEVEL, ROW, primitive
from jagged.backend.formats import Dense, Format
from jagged.backend.kernels import lanes_for
from jagged.backend.runtime.memory import CACHE_LINE

Row = NewType("Row", object)  # what `new_row` returns

_PREFETCHED_LINES = 64  # the hardware follows a longer row by itself


@dataclass(frozen=True)
class RowShape:
    """How a row of `dim` floats is cut into vectors of `width`, over `lanes` threads."""

    dim: int
    width: int
    lanes: int
    unrolled: int  # If a lane holds more vectors than this, it loops over them on the stack.

    @staticmethod
    def on(device: str, dim: int, itemsize: int = 4) -> "RowShape":
        if device == "cpu":
            return RowShape(dim, CPU_VECTOR_WIDTH, 1, 32 if CPU_VECTOR_WIDTH < 16 else 16)
        width = math.gcd(dim, 16 // max(itemsize, 2))
        return RowShape(dim, width, lanes_for(dim // width), 16 // width)

    @property
    def floats_per_lane(self) -> int:
        """The floats that one thread holds."""
        return -(-self.dim // (self.width * self.lanes)) * self.width

    def pieces(self, m: Emitter) -> Iterator[Piece]:
        step = self.width * self.lanes
        first = m.lane(self.lanes) * self.width if self.lanes > 1 else 0
        whole, rest = divmod(self.dim, step)
        for i in range(whole) if whole <= self.unrolled else m.loop(whole):
            yield Piece(i * self.width, first + i * step, self.width)
        column = whole * step
        if self.lanes == 1:
            # Ever narrower vectors cover the tail exactly, so no instruction set needs masks.
            for width in (8, 4, 2, 1):
                if rest & width:
                    yield Piece(column, column, width)
                    column += width
        elif rest:
            live = m.cast(first, np.int64) < rest
            yield Piece(
                whole * self.width, m.where(live, first + column, first if whole else 0), self.width, live
            )


class RowSum:
    """The sum of a row's elements, added in a fixed order."""

    def __init__(self, m: Emitter, shape: RowShape) -> None:
        self.m = m
        self.shape = shape
        self.vector = m.buffer(shape.width)
        self.tail = m.buffer(1)
        m.write(self.vector, 0, m.constant([0] * shape.width, np.float32))
        m.write(self.tail, 0, m.constant(0, np.float32))

    def _fold(self, value: Vector) -> Vector:
        while (half := value.size // 2) > 0:
            value = self.m.take(value, range(half)) + self.m.take(value, range(half, 2 * half))
        return value

    def add(self, piece: Piece, value: Vector) -> None:
        m = self.m
        value = m.spread(value, piece.width)
        if piece.live is not None:
            value = m.where(piece.live, value, 0.0)
        if piece.width == self.shape.width:
            m.write(self.vector, 0, m.read(self.vector, 0, piece.width) + value)
        else:
            m.write(self.tail, 0, m.read(self.tail, 0, 1) + self._fold(value))

    def result(self) -> Vector:
        m = self.m
        shape = self.shape
        total = m.read(self.tail, 0, 1)
        if shape.dim >= shape.width:
            whole = self._fold(m.read(self.vector, 0, shape.width))
            total = whole + total if shape.dim % shape.width else whole
        for bit in range(shape.lanes.bit_length() - 1):
            total = total + m.exchange(total, 1 << bit, shape.lanes)
        return total


def maximum(m: Emitter, a: Vector, b: Vector) -> Vector:
    """The larger value, or NaN if either is."""
    return m.where((a > b) | (a != a), a, b)


def minimum(m: Emitter, a: Vector, b: Vector) -> Vector:
    return m.where((a < b) | (a != a), a, b)


def clamp(m: Emitter, value: Vector, limit: Vector) -> Vector:
    return minimum(m, maximum(m, value, limit * -1.0), limit)


@primitive(ROW)
def new_row(m: Emitter, shape: RowShape, /) -> Buffer:
    """A row of zeros."""
    row = m.buffer(shape.floats_per_lane)
    for piece in shape.pieces(m):
        m.write(row, piece.slot, m.constant([0] * piece.width, np.float32))
    return row


@primitive()
def add_row(
    m: Emitter, shape: RowShape, source: Format, /, row: Buffer, address: Vector, scale: Vector
) -> None:
    """row += scale * (the row at `address`)"""
    read = source.reader(m, address)
    for piece in shape.pieces(m):
        m.write(row, piece.slot, m.multiply_add(scale, read(piece), m.read(row, piece.slot, piece.width)))


@primitive()
def add_gradient(
    m: Emitter,
    shape: RowShape,
    source: Dense,
    clamped: bool,
    /,
    row: Buffer,
    address: Vector,
    scale: Vector,
    limit: Vector,
) -> None:
    """As `add_row`; if `clamped`, elements are first held within +-limit."""
    read = source.reader(m, address)
    for piece in shape.pieces(m):
        value = clamp(m, read(piece), limit) if clamped else read(piece)
        m.write(row, piece.slot, m.multiply_add(scale, value, m.read(row, piece.slot, piece.width)))


@primitive()
def max_row(
    m: Emitter, shape: RowShape, source: Format, /, row: Buffer, address: Vector, earlier: Vector
) -> None:
    """row = maximum(row, the row at `address`), or just the latter if no rows came `earlier`."""
    read = source.reader(m, address)
    for piece in shape.pieces(m):
        value = read(piece)
        m.write(
            row,
            piece.slot,
            m.where(earlier > 0, maximum(m, m.read(row, piece.slot, piece.width), value), value),
        )


@primitive()
def divide_row(m: Emitter, shape: RowShape, /, row: Buffer, divisor: Vector) -> None:
    """row /= divisor"""
    for piece in shape.pieces(m):
        m.write(row, piece.slot, m.read(row, piece.slot, piece.width) / divisor)


@primitive(types.float32)
def dot_row(m: Emitter, shape: RowShape, source: Format, /, row: Buffer, address: Vector) -> Vector:
    """The dot product of `row` and the row at `address`. Every lane gets it."""
    read = source.reader(m, address)
    total = RowSum(m, shape)
    for piece in shape.pieces(m):
        total.add(piece, read(piece) * m.read(row, piece.slot, piece.width))
    return total.result()


@primitive()
def store_row(m: Emitter, shape: RowShape, target: Dense, /, row: Buffer, address: Vector) -> None:
    """Write `row` to `address`, rounding once."""
    for piece in shape.pieces(m):
        target.store(m, address, piece, m.read(row, piece.slot, piece.width))


def prefetch_span(m: Emitter, size: int, address: Vector) -> None:
    """Ask for the cache lines of a row of `size` bytes. No address can make this fault."""
    for offset in range(0, min(size, _PREFETCHED_LINES * CACHE_LINE), CACHE_LINE):
        m.prefetch(address + offset, PREFETCH_LEVEL)
    if size % CACHE_LINE and CACHE_LINE % size:  # such rows may straddle one line more
        m.prefetch(address + (size - 1), PREFETCH_LEVEL)


@primitive()
def prefetch_row(m: Emitter, size: int, /, address: Vector) -> None:
    """Start loading the `size` bytes at `address`. On CUDA it does nothing."""
    prefetch_span(m, size, address)
