"""Softmax within each bag, and its gradient.

`@item_kernel` stands for `@njit` on the CPU and `@cuda.jit` on a GPU. An item is one column of one bag. On
a GPU a group of 8 lanes owns it, each lane takes every 8th row, and they combine their sums by shuffles. A
block holds several groups. On the CPU, and for float64, one thread owns the whole item.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from jagged._arguments import ArrayLike, shared_device
from jagged._ops.lanes import max_over, sum_over
from jagged._ops.layout import checked_offsets, span
from jagged._ops.segments import as_rows, new_values, sum_dtype, sum_result
from jagged.backend.devices import CPU, Device, follows_data
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.kernels import ItemKernel, inline, item_kernel

_CUDA_LANES = 8  # fixed, so that a bag's result does not depend on the rest of its batch
_BYTES_PER_VALUE = 64  # what could be moved in the time of one exponential


@inline
def _column(item: int, lane: int, width: int, offsets: Array, count: int) -> tuple[int, int]:
    """This lane's first value in the flat array, and where the bag ends."""
    bag = item // width if width > 1 else item
    start, end = span(offsets, bag, count)
    column = item - bag * width
    return (start + lane) * width + column, end * width


@inline
def _add_compensated(total: float, lost: float, term: float) -> tuple[float, float]:
    """Kahan's sum, which carries what rounding lost: a bag may hold 100,000 values."""
    term -= lost
    rounded = total + term
    return rounded, (rounded - total) - term


@inline
def _add_widely(total: float, lost: float, term: float) -> tuple[float, float]:
    """The CPU gets as many digits, sooner, from float64."""
    return np.float64(total) + term, lost


@functools.cache
def _kernels(dtype: np.dtype, lanes: int) -> tuple[ItemKernel, ItemKernel]:
    """The forward and the backward kernel."""
    real = dtype.type
    add = _add_widely if lanes == 1 else _add_compensated
    sum_lanes = sum_over(lanes)
    max_lanes = max_over(lanes)
    zero = real(0)
    lowest = real(-math.inf)

    @item_kernel
    def softmax(
        item: int, lane: int, lanes: int, width: int, offsets: Array, count: int, out: Array, values: Array
    ) -> None:
        first, end = _column(item, lane, width, offsets, count)
        highest = lowest
        for i in range(first, end, lanes * width):
            highest = max(highest, values[np.uint64(i)])
        highest = max_lanes(highest)
        total = lost = zero
        for i in range(first, end, lanes * width):
            out[np.uint64(i)] = math.exp(values[np.uint64(i)] - highest)
            total, lost = add(total, lost, out[np.uint64(i)])
        divisor = real(sum_lanes(total))
        for i in range(first, end, lanes * width):
            out[np.uint64(i)] /= divisor

    @item_kernel
    def softmax_backward(
        item: int,
        lane: int,
        lanes: int,
        width: int,
        offsets: Array,
        count: int,
        out: Array,
        grad: Array,
        output: Array,
    ) -> None:
        first, end = _column(item, lane, width, offsets, count)
        mean = lost = zero
        for i in range(first, end, lanes * width):
            mean, lost = add(mean, lost, grad[np.uint64(i)] * output[np.uint64(i)])
        center = real(sum_lanes(mean))
        for i in range(first, end, lanes * width):
            out[np.uint64(i)] = output[np.uint64(i)] * (grad[np.uint64(i)] - center)

    return softmax, softmax_backward


def _run(device: Device, offsets: ArrayLike, like: Array, name: str, *inputs: Array, backward: bool) -> Array:
    """The result has the shape of `like`, and its dtype if that is a float."""
    dtype = sum_dtype(like.dtype, name)
    dtype = dtype if dtype.kind == "f" else FLOAT32
    offsets = checked_offsets(offsets, len(like), device)
    out = new_values(device, like.shape, dtype)
    width = math.prod(like.shape[1:])
    lanes = _CUDA_LANES if device is not CPU and dtype == FLOAT32 else 1
    forward_kernel, backward_kernel = _kernels(dtype, lanes)
    kernel = backward_kernel if backward else forward_kernel
    flat_inputs = [device.contiguous(array, dtype).ravel() for array in inputs]
    arguments = (width, offsets, len(like), out.ravel(), *flat_inputs)
    device.launch(
        kernel, (len(offsets) - 1) * width, *arguments, lanes=lanes, work=_BYTES_PER_VALUE * out.size
    )
    return out if like.dtype.kind in "biu" else sum_result(out, like.dtype)


@follows_data
def segment_softmax(values: ArrayLike, offsets: ArrayLike) -> Array:
    """Softmax within each bag, along the first axis. A value of `-inf` gets weight 0.

    >>> segment_softmax([200.0, 200.0, -7.0], [0, 2, 2, 3])
    array([0.5, 0.5, 1. ])
    """
    device = shared_device(values=values, offsets=offsets)
    scores = as_rows(values, "values", device)
    return _run(device, offsets, scores, "values", scores, backward=False)


@follows_data
def segment_softmax_backward(grad: ArrayLike, output: ArrayLike, offsets: ArrayLike) -> Array:
    """The gradient of `segment_softmax`'s values, from its `output` and the gradient of that.

    >>> segment_softmax_backward([1.0, 0.0, 5.0], [0.5, 0.5, 1.0], [0, 2, 2, 3])
    array([ 0.25, -0.25,  0.  ])
    """
    device = shared_device(grad=grad, output=output, offsets=offsets)
    upstream = as_rows(grad, "grad", device)
    weights = as_rows(output, "output", device)
    if upstream.shape != weights.shape:
        raise ValueError(f"grad has shape {upstream.shape}, but output has {weights.shape}")
    return _run(device, offsets, weights, "output", upstream, weights, backward=True)
