"""The arithmetic of a traced graph, as code of the vector machine. Rules and losses both use it.

A row may be wider than the registers, so it is computed one piece, which is one vector, at a time.
Only a sum needs the whole row. Each level of sums takes one pass over the rows, and the caller makes
a last pass to store the results. A pass recomputes the elements that it needs, so no row needs scratch
memory, and LLVM merges the repeats.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jagged.backend import rows
from jagged.backend.compiler.emitter import Emitter, Piece, Vector
from jagged.backend.rows import RowShape, RowSum
from optim._compiler.symbols import LEAVES, Node

PER_ROW_PIECE = Piece(0, 0, 1)  # the only piece of a per-row value

# The next functions are made of sums and products. The C library's `exp` and `log` would take one element
# at a time, and each call would push the rows out of the registers.

_EXP_SERIES = [1 / math.factorial(k) for k in range(8)]
_ATANH_SERIES = [1 / (2 * k + 1) for k in range(7)]
_TANH_SERIES = [1, -1 / 3, 2 / 15, -17 / 315]
_LN2_HIGH = 0.693359375  # It has so few bits that its products with small integers are exact.
_ROUNDER = 1.5 * 2**23  # Adding it to a float32 rounds that to an integer, which lands in the lowest bits.


def _polynomial(m: Emitter, coefficients: Sequence[float], x: Vector) -> Vector:
    """Horner's rule. The constant term comes first."""
    total = m.constant(coefficients[-1], np.float32)
    for coefficient in reversed(coefficients[:-1]):
        total = m.multiply_add(total, x, m.constant(coefficient, np.float32))
    return total


def _exp_of_negative(m: Emitter, x: Vector) -> Vector:
    """exp(x) for x <= 0, as 2**n * exp(r), where x = n * ln(2) + r and r is small."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LN2_HIGH - n * (math.log(2) - _LN2_HIGH)
    two_to_the_n = ((rounded.view(np.uint32) + 127) << 23).view(np.float32)
    return m.where(x < -87, 0.0, two_to_the_n * _polynomial(m, _EXP_SERIES, r))


def _sigmoid(m: Emitter, x: Vector) -> Vector:
    small = _exp_of_negative(m, m.abs(x) * -1.0)  # at most 1, so it cannot overflow
    return m.where(x >= 0, 1.0, small) / (1.0 + small)


def _softplus(m: Emitter, x: Vector) -> Vector:
    """max(x, 0) + log(1 + small), where that logarithm is 2 * atanh(z)."""
    small = _exp_of_negative(m, m.abs(x) * -1.0)
    z = small / (2.0 + small)
    return m.where(x > 0, x, 0.0) + 2.0 * z * _polynomial(m, _ATANH_SERIES, z * z)


def _tanh(m: Emitter, x: Vector) -> Vector:
    small = _exp_of_negative(m, m.abs(x) * -2.0)
    magnitude = (1.0 - small) / (1.0 + small)
    near_zero = x * _polynomial(m, _TANH_SERIES, x * x)  # There that difference would cancel.
    return m.where(m.abs(x) < 0.15, near_zero, m.where(x < 0, magnitude * -1.0, magnitude))


def _one_if(compare: Callable[..., Any]) -> Callable[..., Any]:
    return lambda m, a, b: m.where(compare(a, b), m.constant(1, np.float32), 0.0)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda m, a, b: a + b,
    "subtract": lambda m, a, b: a - b,
    "multiply": lambda m, a, b: a * b,
    "divide": lambda m, a, b: a / b,
    "negative": lambda m, a: a * -1.0,
    "power": lambda m, a, b: m.power(a, b),
    "sqrt": lambda m, a: m.sqrt(a),
    "safe_sqrt": lambda m, a: m.sqrt(a),
    "exp": lambda m, a: m.exp(a),
    "log": lambda m, a: m.log(a),
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "tanh": _tanh,
    "absolute": lambda m, a: m.abs(a),
    "sign": lambda m, a: m.where(a > 0, 1.0, m.where(a < 0, -1.0, m.abs(a))),
    "minimum": rows.minimum,
    "maximum": rows.maximum,
    "where": lambda m, condition, a, b: m.where(condition != 0, a, b),
    "less": _one_if(operator.lt),
    "less_equal": _one_if(operator.le),
    "greater": _one_if(operator.gt),
    "greater_equal": _one_if(operator.ge),
    "equal": _one_if(operator.eq),
    "not_equal": _one_if(operator.ne),
}


class Evaluator:
    """Computes a graph's per-row values when it is made, and pieces of its rows on request.

    `input_shapes` has None for an input that is a per-row value. `read(i, piece)` loads from input i.
    """

    def __init__(
        self,
        m: Emitter,
        nodes: Sequence[Node],
        input_shapes: Sequence[RowShape | None],
        read: Callable[[int, Piece], Vector],
        numbers: Sequence[Vector],
    ) -> None:
        self._m = m
        self._nodes = nodes
        self._read = read
        self._numbers = numbers
        self.per_row: dict[int, Vector] = {}  # by node

        shapes, levels = _shapes_and_levels(nodes, input_shapes)
        for level in range(max(levels) + 1):
            values = [n for n in range(len(nodes)) if levels[n] == level and shapes[n] is None]
            sums_by_shape: dict[Any, list[int]] = {}
            for n in values:
                if nodes[n][0] == "sum":
                    sums_by_shape.setdefault(shapes[nodes[n][1]], []).append(n)
            for shape, sums in sums_by_shape.items():
                self._add_up(sums, shape)
            for n in values:
                self._evaluate(n, PER_ROW_PIECE, self.per_row)

    def pieces_of(self, wanted: Sequence[int], piece: Piece) -> list[Vector]:
        """The same piece of each of the `wanted` nodes."""
        known = dict(self.per_row)
        return [self._evaluate(n, piece, known) for n in wanted]

    def _add_up(self, sums: list[int], shape: RowShape) -> None:
        """Compute the nodes `sums` in one pass over their rows."""
        totals = [RowSum(self._m, shape) for _ in sums]
        summed_rows = [self._nodes[n][1] for n in sums]
        for piece in shape.pieces(self._m):
            for total, value in zip(totals, self.pieces_of(summed_rows, piece)):
                total.add(piece, value)
        for n, total in zip(sums, totals):
            self.per_row[n] = total.result()

    def _evaluate(self, wanted: int, piece: Piece, known: dict[int, Vector]) -> Vector:
        """A piece of one node. It is added to `known`, and so is all that it depends on."""
        pending = [wanted]  # a function with many branches is too deep to recurse through
        while pending:
            n = pending.pop()
            if n in known:
                continue
            operation, *operands = self._nodes[n]
            if operation == "input":
                known[n] = self._read(operands[0], piece)
            elif operation == "number":
                known[n] = self._numbers[operands[0]]
            elif operation == "constant":
                known[n] = self._m.constant(operands[0], np.float32)
            elif missing := [operand for operand in operands if operand not in known]:
                pending += [n, *reversed(missing)]
            else:
                known[n] = _OPERATIONS[operation](self._m, *(known[operand] for operand in operands))
        return known[wanted]


def _shapes_and_levels(
    nodes: Sequence[Node], input_shapes: Sequence[RowShape | None]
) -> tuple[list[RowShape | None], list[int]]:
    """For each node: its shape if it is a row, and how many sums must finish, one after another, first."""
    shapes: list[RowShape | None] = []
    levels: list[int] = []
    for operation, *operands in nodes:
        if operation in LEAVES:
            shapes.append(input_shapes[operands[0]] if operation == "input" else None)
            levels.append(0)
        elif operation == "sum":
            shapes.append(None)
            levels.append(levels[operands[0]] + 1)
        else:
            shapes.append(next((shapes[n] for n in operands if shapes[n]), None))
            levels.append(max(levels[n] for n in operands))
    return shapes, levels
