"""The maths that a rule or a loss may use, beside `+ - * / **`, comparisons and `& | ~`.

Each function takes rows, per-row values and plain numbers, in a kernel and in NumPy alike. Two things differ
in a kernel. A comparison is the number 0 or 1, so adding two counts them, where NumPy would take their `|`.
And common exponents, such as 2 and 0.5, become products and roots, so each of those compiles once more.

>>> import numpy as np
>>> g = np.array([3.0, -4.0], "float32")
>>> clip(g / norm(g), -0.7, 0.7)
array([ 0.6, -0.7], dtype=float32)
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from optim._compiler.symbols import Symbol

__all__ = [
    "abs",
    "clip",
    "dot",
    "exp",
    "log",
    "maximum",
    "mean",
    "minimum",
    "norm",
    "sigmoid",
    "sign",
    "softplus",
    "sqrt",
    "sum",
    "tanh",
    "where",
]

# A row, a per-row value or a number. Arrays and numbers stand in for it, and have the same operators.
Row = Symbol | np.ndarray | float


def _elementwise(function: Callable[..., Any], *operands: Row) -> Row:
    result = function(*operands)
    # A NumPy float64 would turn the float32 rows that it meets into float64; a Python float does not.
    return float(result) if isinstance(result, np.float64) else result


def sqrt(x: Row) -> Row:
    """The square root of each element."""
    return _elementwise(np.sqrt, x)


def abs(x: Row) -> Row:
    """The magnitude of each element."""
    return _elementwise(np.absolute, x)


def sign(x: Row) -> Row:
    """-1, 0 or 1 for each element; NaN stays NaN."""
    return _elementwise(np.sign, x)


def exp(x: Row) -> Row:
    """e to the power of each element."""
    return _elementwise(np.exp, x)


def log(x: Row) -> Row:
    """The natural logarithm of each element."""
    return _elementwise(np.log, x)


def sigmoid(x: Row) -> Row:
    """1 / (1 + exp(-x)) for each element, without overflow."""
    if type(x) is Symbol:
        return x.graph.apply("sigmoid", x)
    return exp(minimum(x, 0)) / (1 + exp(-abs(x)))


def softplus(x: Row) -> Row:
    """log(1 + exp(x)) for each element, without overflow. It equals -log(sigmoid(-x))."""
    if type(x) is Symbol:
        return x.graph.apply("softplus", x)
    return maximum(x, 0) + _elementwise(np.log1p, exp(-abs(x)))


def tanh(x: Row) -> Row:
    """The hyperbolic tangent of each element."""
    return _elementwise(np.tanh, x)


def minimum(a: Row, b: Row) -> Row:
    """The smaller of each pair of elements, or NaN if either is."""
    return _elementwise(np.minimum, a, b)


def maximum(a: Row, b: Row) -> Row:
    """The larger of each pair of elements, or NaN if either is."""
    return _elementwise(np.maximum, a, b)


def clip(x: Row, low: Row, high: Row) -> Row:
    """Each element held within [low, high]."""
    # This `where` changes no value. It gives `x` the whole gradient at a bound, as PyTorch does.
    return where((x >= low) & (x <= high), x, minimum(maximum(x, low), high))


def where(condition: Row, chosen: Row, other: Row) -> Row:
    """`chosen` where the condition holds, else `other`. NaN on the side not taken is dropped."""
    for operand in (condition, chosen, other):
        if type(operand) is Symbol:
            return operand.graph.apply("where", condition, chosen, other)
    result: Any = np.where(condition, chosen, other)
    if not any(isinstance(side, np.ndarray | np.generic) for side in (chosen, other)):
        return result.astype(np.float32) if result.ndim else float(result)
    return result[()]


def sum(x: Row) -> Row:
    """The sum of a row's elements."""
    return x.sum() if type(x) is Symbol else _elementwise(np.sum, x)


def mean(x: Row) -> Row:
    """The mean of a row's elements."""
    return x.mean() if type(x) is Symbol else _elementwise(np.mean, x)


def dot(a: Row, b: Row) -> Row:
    """The sum of the products of two rows' elements."""
    return sum(a * b)


def norm(x: Row) -> Row:
    """A row's Euclidean length. In a loss, its gradient at a row of zeros is 0."""
    return x._norm() if type(x) is Symbol else sqrt(sum(x * x))
