"""Combining one float32 from each of the CUDA threads that share an item. Every lane gets the result."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba import types

from jagged.backend.compiler.emitter import Emitter, Vector
from jagged.backend.compiler.primitives import primitive
from jagged.backend.kernels import inline
from jagged.backend.rows import maximum


@primitive(types.float32)
def _combine(m: Emitter, lanes: int, add: bool, /, value: Vector) -> Vector:
    """A butterfly: in each step, every lane combines its value with that of one partner."""
    for bit in range(lanes.bit_length() - 1):
        other = m.exchange(value, 1 << bit, lanes)
        value = value + other if add else maximum(m, value, other)
    return value


@inline
def _alone(value: float) -> float:
    return value


def sum_over(lanes: int) -> Callable[[Any], Any]:
    """A function for kernels. With one lane it does nothing, and so takes float64 too."""
    return _alone if lanes == 1 else _combine(lanes, True)


def max_over(lanes: int) -> Callable[[Any], Any]:
    """As `sum_over`. The maximum is NaN if any value is."""
    return _alone if lanes == 1 else _combine(lanes, False)
