"""Checks that the built-in optimizers share."""

import numbers

import numpy as np

_SMALLEST = float(np.finfo(np.float32).tiny)
_LARGEST = float(np.finfo(np.float32).max)


def _require(optimizer: object, name: str, value: object, low: float, high: float, wording: str) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{type(optimizer).__name__}: {name} must be a number, got {value!r}")
    if not low <= float(value) < high:
        raise ValueError(f"{type(optimizer).__name__}: {name} must be {wording}, got {value!r}")


def non_negative(optimizer: object, *names: str) -> None:
    for name in names:
        _require(optimizer, name, getattr(optimizer, name), 0, _LARGEST, "finite and at least 0")


def positive(optimizer: object, *names: str) -> None:
    """Above 0 in float32 too, so that 0 / (0 + eps) is never NaN."""
    for name in names:
        _require(optimizer, name, getattr(optimizer, name), _SMALLEST, _LARGEST, "finite and above 0")


def decay_rate(optimizer: object, name: str, value: object) -> None:
    _require(optimizer, name, value, 0, 1, "at least 0 and below 1")


def betas(optimizer: object, pair: object) -> None:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError(f"{type(optimizer).__name__}: betas must be a pair, got {pair!r}")
    for beta in pair:
        decay_rate(optimizer, "each of betas", beta)
