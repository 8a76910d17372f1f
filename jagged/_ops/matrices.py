"""Small float32 matrices inside a CPU `@primitive`, and their product.

This code runs once, while a kernel is compiled, and writes vector instructions. So a `for` over a `range`
or a list is unrolled, and a `for` over `loop` is a loop in the kernel. BLAS is no use here: a call costs more
than a product this small, and its sums depend on how many threads it has.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from llvmlite import ir

from jagged.backend.compiler.emitter import Emitter, Vector
from jagged.backend.compiler.numba_internals import for_range
from jagged.backend.compiler.primitives import CPU_VECTOR_WIDTH

Integer: TypeAlias = "Vector | int"  # known when the kernel runs, or already when it is compiled

# A product keeps a patch of its result in registers: enough independent sums to keep the multipliers busy.
_PATCH_ROWS = 8 if CPU_VECTOR_WIDTH == 16 else 4
_PATCH_COLUMNS = 2 * CPU_VECTOR_WIDTH


def loop(m: Emitter, count: Integer, step: int = 1) -> Iterator[Vector]:
    """`range(0, count, step)`, as a loop in the kernel."""
    rounded_up = m.cast(count, np.int64) + (step - 1)
    with for_range(m.builder, m.builder.sdiv(rounded_up.value, ir.IntType(64)(step))) as state:
        yield Vector(m, state.index, np.int64) * step


def smaller(m: Emitter, a: Vector, b: Integer) -> Vector:
    """The smaller of two integers."""
    return m.where(a < b, a, b)


def filled(m: Emitter, width: int, number: float = 0.0) -> Vector:
    return m.constant([number] * width, np.float32)


class Variable:
    """A vector of floats that a loop or a branch changes. LLVM keeps it in registers."""

    def __init__(self, initial: Vector) -> None:
        self._m = initial.machine
        with self._m.builder.goto_entry_block():
            self._memory = self._m.builder.alloca(initial.value.type)
        self.value = initial

    @property
    def value(self) -> Vector:
        return Vector(self._m, self._m.builder.load(self._memory), np.float32)

    @value.setter
    def value(self, vector: Vector) -> None:
        self._m.builder.store(vector.value, self._memory)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A view of memory, as a NumPy array is. Strides are in bytes, and nothing checks bounds."""

    m: Emitter
    address: Vector
    rows: Integer
    columns: Integer
    row_stride: Integer
    column_stride: Integer = 4

    @staticmethod
    def on_stack(m: Emitter, rows: int, columns: int) -> Matrix:
        address = m.builder.ptrtoint(m.buffer(rows * columns), ir.IntType(64))
        return Matrix(m, Vector(m, address, np.int64), rows, columns, 4 * columns)

    @property
    def T(self) -> Matrix:
        return Matrix(self.m, self.address, self.columns, self.rows, self.column_stride, self.row_stride)

    def part(self, first: Integer, count: Integer) -> Matrix:
        """`count` rows, from `first` on."""
        return dataclasses.replace(self, address=self.address + first * self.row_stride, rows=count)

    def read(self, row: Integer, column: Integer, width: int = 1) -> Vector:
        """`width` numbers of a row. More than one need a column stride of 4."""
        address = self.address + row * self.row_stride + column * self.column_stride
        return self.m.load(address, np.float32, width, 4)

    def write(self, row: Integer, column: Integer, value: Vector) -> None:
        self.m.store(self.address + row * self.row_stride + column * self.column_stride, value, 4)

    def __getitem__(self, row: Integer) -> Vector:
        """A whole row, as one vector."""
        assert isinstance(self.columns, int)
        return self.read(row, 0, self.columns)

    def __setitem__(self, row: Integer, value: Vector) -> None:
        self.write(row, 0, value)

    def pieces(self) -> Iterator[tuple[Integer, int]]:
        """The first column and the width of each vector that a row is cut into."""
        assert isinstance(self.columns, int)
        width = min(_PATCH_COLUMNS, 1 << (self.columns.bit_length() - 1))
        whole, rest = divmod(self.columns, width)
        for column in loop(self.m, whole * width, width):
            yield column, width
        if rest:
            yield whole * width, rest

    def clear(self) -> None:
        for row in loop(self.m, self.rows):
            for column, width in self.pieces():
                self.write(row, column, filled(self.m, width))

    def scale_row(self, row: Integer, factor: Vector) -> None:
        for column, width in self.pieces():
            self.write(row, column, self.read(row, column, width) * factor)

    def copy_to(self, target: Matrix) -> None:
        """Copy one number at a time, so that `target` may be a transposed view."""
        for row in loop(self.m, self.rows):
            for column in loop(self.m, self.columns):
                target.write(row, column, self.read(row, column))


def multiply(a: Matrix, b: Matrix, out: Matrix, *, add: bool) -> None:
    """out = a @ b, or out += a @ b, with the sizes of `out` and `b`. Only `a` may be a transposed view."""
    m = out.m
    for column, width in out.pieces():
        # A vector of an odd width is slow, so the last piece's sums also cover some columns before it.
        wide = 1 << (width - 1).bit_length()
        for first in loop(m, out.rows, _PATCH_ROWS):
            # A patch that passes the last row repeats that row, which takes no branch.
            rows = [smaller(m, first + i, out.rows - 1) for i in range(_PATCH_ROWS)]
            sums = [Variable(filled(m, wide)) for _ in rows]
            for inner in loop(m, b.rows):
                vector = b.read(inner, column + width - wide, wide)
                for row, total in zip(rows, sums):
                    total.value = m.multiply_add(a.read(row, inner), vector, total.value)
            results = [m.take(total.value, range(wide - width, wide)) for total in sums]
            if add:
                results = [out.read(row, column, width) + result for row, result in zip(rows, results)]
            for row, result in zip(rows, results):
                out.write(row, column, result)
