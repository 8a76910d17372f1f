"""Checking a gradient that was written by hand, against finite differences.

Moving one element at a time would take a call of the loss for each. Instead a whole output moves along
a few directions. The loss's slope along a direction must equal the gradient's dot product with it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jagged import JaggedTensor, KeyedTensor
from jagged._arguments import ArrayLike, as_array
from jagged.backend.devices import to_host
from jagged.backend.dtypes import is_real

Outputs = KeyedTensor | Mapping[str, ArrayLike | JaggedTensor]
Arrays = dict[str, np.ndarray]

_RANDOM_DIRECTIONS = 3
_TOLERANCE = 1e-4  # relative to the gradient's norm
_TOLERANCE_BY_DTYPE = {"float16": 4e-3, "bfloat16": 3e-2}
_ROUNDING = 8 * np.finfo(np.float64).eps  # of a loss, relative to the size of its terms


class _Slope(NamedTuple):
    """Along one direction: the slope that the gradient claims, and the range that the loss allows."""

    claimed: float
    low: float
    high: float

    def fits(self, factor: float, allowance: float, tolerance: float) -> bool:
        """Whether a gradient that is `factor` times too large would claim this."""
        slack = (allowance + tolerance * abs(self.claimed)) / abs(factor)
        return self.low - slack <= self.claimed / factor <= self.high + slack


def check_gradient(loss: Callable[[Arrays], float], outputs: Outputs, gradient: ArrayLike | Outputs) -> None:
    """Raise a `ValueError` unless `gradient` is the gradient of `loss` at `outputs`.

    `outputs` is a lookup's result, or a dict of arrays. `loss` takes a dict of float64 NumPy arrays, and
    returns a number. `gradient` is what `update` would get; the outputs that it leaves out are not checked.
    The error names each wrong key, and says if only its sign or a constant factor is wrong.
    `loss` is called at most 14 times for each key and three times more, whatever the size of the batch.

    >>> outputs = {"user": np.float32([[1, 2], [3, 4]])}
    >>> def loss(rows):
    ...     return (rows["user"] ** 2).sum()
    >>> check_gradient(loss, outputs, {"user": 2 * outputs["user"]})
    >>> check_gradient(loss, outputs, {"user": -2 * outputs["user"]})
    Traceback (most recent call last):
    ValueError: the gradient of 'user' has the wrong sign
    """
    if not isinstance(outputs, KeyedTensor | Mapping):
        raise TypeError(
            f"outputs must be a lookup's result or a dict of arrays, got {type(outputs).__name__}"
        )
    given_outputs = _host_arrays(outputs, "outputs")
    given_gradients = _by_key(gradient, given_outputs)
    point = {key: array.astype(np.float64) for key, array in given_outputs.items()}
    gradients = {key: array.astype(np.float64) for key, array in given_gradients.items()}
    for key, array in gradients.items():
        if not np.isfinite(array).all():
            raise ValueError(f"the gradient of {key!r} is not finite")

    value = _evaluate(loss, point)
    # The terms of a loss may cancel, so their size is estimated from the gradient too.
    rounding = _ROUNDING * (abs(value) + sum(np.abs(g * point[key]).sum() for key, g in gradients.items()))
    if abs(_evaluate(loss, point) - value) > rounding:
        raise ValueError("the loss gave two results for the same rows; draw any random numbers outside it")

    faults = []
    for key, g in gradients.items():
        dtypes = (given_outputs[key].dtype, given_gradients[key].dtype)
        tolerance = max(_TOLERANCE_BY_DTYPE.get(dtype.name, _TOLERANCE) for dtype in dtypes)
        slopes = _slopes(loss, point, key, g, value, rounding)
        if fault := _diagnose(slopes, g, tolerance):
            faults.append(f"the gradient of {key!r} {fault}")
    if faults and _seems_rounded_to_float32(loss, point):
        raise TypeError("the loss must compute in float64 for finite differences, but rounds to float32")
    if faults:
        raise ValueError("; ".join(faults))


def _host_array(data: ArrayLike | JaggedTensor, name: str) -> np.ndarray:
    array = to_host(as_array(data.values() if isinstance(data, JaggedTensor) else data, name))
    if not is_real(array.dtype):
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    return array


def _host_arrays(arrays: Outputs, name: str) -> Arrays:
    by_key = arrays.to_dict() if isinstance(arrays, KeyedTensor) else arrays
    return {key: _host_array(array, f"{name}[{key!r}]") for key, array in by_key.items()}


def _by_key(gradient: ArrayLike | Outputs, outputs: Arrays) -> Arrays:
    """Cut any of the gradients that `update` takes into arrays that are shaped like `outputs`."""
    if isinstance(gradient, KeyedTensor | Mapping):
        parts = _host_arrays(gradient, "gradient")
    else:
        whole = _host_array(gradient, "gradient")
        shapes = [array.shape for array in outputs.values()]
        if whole.ndim == 3 and whole.shape[1] == len(shapes):
            parts = dict(zip(outputs, whole.swapaxes(0, 1)))
        elif (
            whole.ndim == 2
            and {len(s) for s in shapes} == {2}
            and whole.shape[1] == sum(s[1] for s in shapes)
        ):
            parts = dict(zip(outputs, np.hsplit(whole, np.cumsum([shape[1] for shape in shapes[:-1]]))))
        else:
            raise ValueError(
                f"gradient has the shape {whole.shape}, but the outputs have the shapes {shapes}"
            )
    if not parts:
        raise ValueError("gradient is empty, so there is nothing to check")
    for key, part in parts.items():
        if key not in outputs:
            raise ValueError(f"gradient has the key {key!r}, but the outputs are {list(outputs)}")
        if part.shape != outputs[key].shape:
            raise ValueError(
                f"the gradient of {key!r} must have the shape {outputs[key].shape}, got {part.shape}"
            )
    return parts


def _evaluate(loss: Callable[[Arrays], float], point: Arrays) -> float:
    copies = {key: array.copy() for key, array in point.items()}  # The loss may change them.
    result = _host_array(loss(copies), "the result of the loss")
    if result.size != 1:
        raise ValueError(
            f"the loss must return one number, such as a sum, but returned the shape {result.shape}"
        )
    if result.dtype.kind not in "iu" and result.itemsize < 8:
        raise TypeError(
            f"the loss must compute in float64 for finite differences, but returned {result.dtype}"
        )
    if not np.isfinite(result).all():
        raise ValueError(f"the loss is {result.item()} at the outputs, or just beside them")
    return float(result.item())


def _seems_rounded_to_float32(loss: Callable[[Arrays], float], point: Arrays) -> bool:
    """At rows that need float64, a result that fits float32 exactly has been rounded to it."""
    value = _evaluate(loss, {key: x + 1e-3 / np.e for key, x in point.items()})
    return value != round(value, 4) and value == float(np.float32(value))


def _directions(x: np.ndarray, g: np.ndarray) -> Iterator[np.ndarray]:
    """The gradient itself shows its sign and size best. Random directions show what it lacks."""
    if g.any():
        yield g / np.sqrt(np.mean(g * g))
    rng = np.random.default_rng(0)
    # Zeros, as from empty bags, often sit on kinks. They move separately, so as not to blur the rest.
    for moved in (x != 0, x == 0):
        for _ in range(_RANDOM_DIRECTIONS if moved.any() else 0):
            yield rng.standard_normal(x.shape) * moved


def _slopes(
    loss: Callable[[Arrays], float], point: Arrays, key: str, g: np.ndarray, value: float, rounding: float
) -> list[_Slope]:
    x = point[key]
    # A short step crosses few kinks. It is made longer only if rounding would drown the slope.
    scale = max(1.0, float(np.abs(x).max(initial=0)))
    step = 1e-8 * scale
    if g.any():
        step = float(np.clip(rounding / (_TOLERANCE * np.linalg.norm(g)), step, 1e-4 * scale))
    slopes = []
    for direction in _directions(x, g):
        ahead = (_evaluate(loss, {**point, key: x + step * direction}) - value) / step
        behind = (value - _evaluate(loss, {**point, key: x - step * direction})) / step
        # At a kink the two differ, and any slope between them is right.
        error = rounding / step
        slopes.append(
            _Slope(float((g * direction).sum()), min(ahead, behind) - error, max(ahead, behind) + error)
        )
    return slopes


def _diagnose(slopes: list[_Slope], g: np.ndarray, tolerance: float) -> str | None:
    """What is wrong with the gradient `g`, if anything."""
    allowance = tolerance * float(np.linalg.norm(g))

    def is_off_by(factor: float) -> bool:
        return all(slope.fits(factor, allowance, tolerance) for slope in slopes)

    if is_off_by(1):
        return None
    if not g.any():
        return "is zero, but the loss depends on that output"
    if all(slope.low <= 0 <= slope.high for slope in slopes):
        return "must be zero, since the loss does not change with that output"
    if is_off_by(-1):
        return "has the wrong sign"
    along_gradient = slopes[0]
    if along_gradient.low * along_gradient.high > 0:
        factor = along_gradient.claimed / ((along_gradient.low + along_gradient.high) / 2)
        if is_off_by(factor):
            sign = "has the wrong sign, and " if factor < 0 else ""
            is_batch_size = len(g) > 2 and np.isclose([abs(factor), 1 / abs(factor)], len(g), rtol=1e-3).any()
            hint = ", as if a sum over the batch were mixed up with a mean" if is_batch_size else ""
            return f"{sign}is off by a constant factor: it is {factor:.4g} times the true one{hint}"
    return "does not match the loss; look for a term that is missing, or on the wrong rows"
