"""Self-attention within each bag, and its gradient. `attention_rows` has the algorithm."""

from __future__ import annotations

import math
import numbers
from types import ModuleType
from typing import Any, Literal

import numpy as np

from jagged._arguments import ArrayLike, shared_device
from jagged._ops import attention_rows, attention_tiles
from jagged._ops.attention_rows import WIDEST, Problem
from jagged._ops.layout import checked_offsets
from jagged._ops.segments import as_rows
from jagged.backend.devices import CPU, Device, follows_data
from jagged.backend.dtypes import FLOAT32, Array

Activation = Literal["softmax", "silu"]

_FLOAT64 = np.dtype(np.float64)


def _as_heads(data: ArrayLike, name: str, device: Device) -> Array:
    array = as_rows(data, name, device)
    if array.ndim != 3:
        advice = f"; for one head, pass {name}[:, None]" if array.ndim == 2 else ""
        raise ValueError(f"{name} must have shape (N, heads, dim), got {array.shape}{advice}")
    return array


def _as_scale(scale: float | None, key_dim: int, dtype: np.dtype) -> float:
    if scale is None:
        return 1 / math.sqrt(key_dim)
    if isinstance(scale, bool) or not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a number or None, got {scale!r}")
    if not abs(float(scale)) <= float(np.finfo(dtype).max):
        raise ValueError(f"scale must be finite in {dtype}, got {scale}")
    return float(scale)


def _readable(array: Array, dtype: np.dtype, device: Device) -> Array:
    """`array` as the passes take it. The CPU reads slices of one fused projection where they are."""
    if device is CPU and array.dtype == dtype and array.flags.aligned and array.strides[2] == array.itemsize:
        return array
    return device.contiguous(array, dtype)


def _check(
    device: Device,
    inputs: tuple[ArrayLike, ArrayLike, ArrayLike],
    offsets: ArrayLike,
    causal: bool = False,
    scale: float | None = None,
    activation: Activation = "softmax",
) -> tuple[Problem, list[np.dtype]]:
    """The checked arguments, and the dtypes for results that are shaped like q, k and v."""
    q, k, v = (_as_heads(data, name, device) for data, name in zip(inputs, "qkv"))
    if q.shape[2] == 0:
        raise ValueError(f"q must have at least one column, got shape {q.shape}")
    if k.shape != q.shape:
        raise ValueError(f"k must have the shape of q, {q.shape}, got {k.shape}")
    if v.shape[:2] != q.shape[:2]:
        raise ValueError(f"v must have the rows and heads of q, {q.shape[:2]}, got shape {v.shape}")
    if not isinstance(causal, int | np.bool_):
        raise TypeError(f"causal must be True or False, got {causal!r}")
    if not isinstance(activation, str) or activation not in ("softmax", "silu"):
        raise ValueError(f"activation must be 'softmax' or 'silu', got {activation!r}")
    offsets = checked_offsets(offsets, len(q), device)

    given = [array.dtype if array.dtype.isnative else array.dtype.newbyteorder() for array in (q, k, v)]
    dtype = _FLOAT64 if _FLOAT64 in given else FLOAT32
    scale = _as_scale(scale, q.shape[2], dtype)
    q, k, v = (_readable(array, dtype, device) for array in (q, k, v))
    problem = Problem(device, q, k, v, offsets, bool(causal), scale, activation == "softmax")
    return problem, [dtype if each.kind in "biu" else each for each in given]


def _shaped_like_v(problem: Problem, data: ArrayLike, name: str) -> Array:
    array = as_rows(data, name, problem.device)
    if array.shape != problem.v.shape:
        raise ValueError(f"{name} must have the shape of v, {problem.v.shape}, got {array.shape}")
    return _readable(array, problem.v.dtype, problem.device)


def _kernels(problem: Problem) -> ModuleType:
    is_narrow = max(problem.q.shape[2], problem.v.shape[2]) <= WIDEST
    if problem.device is CPU and problem.q.dtype == FLOAT32 and is_narrow:
        return attention_tiles
    return attention_rows


def _forward(problem: Problem) -> tuple[Array, Array]:
    out = problem.device.rows(problem.v.shape, problem.v.dtype)
    normalizers = problem.device.rows(problem.normalizers_shape, out.dtype)
    if out.size:
        _kernels(problem).forward(problem, out, normalizers)
    return out, normalizers


def _backward(
    problem: Problem, grad: Array, saved: tuple[Array, Array] | None, dtypes: list[np.dtype]
) -> tuple[Array, Array, Array]:
    device = problem.device
    inputs = (problem.q, problem.k, problem.v)
    gradients = [device.rows(array.shape, array.dtype, zeroed=not grad.size) for array in inputs]
    if grad.size:
        _kernels(problem).backward(problem, grad, saved, gradients)
    dq, dk, dv = (device.contiguous(array, dtype) for array, dtype in zip(gradients, dtypes))
    return dq, dk, dv


@follows_data
def segment_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    offsets: ArrayLike,
    *,
    causal: bool = False,
    scale: float | None = None,
    activation: Activation = "softmax",
) -> Array:
    """Self-attention within each bag. `q` and `k` are `(N, heads, A)`; `v` and the result `(N, heads, V)`.

    Row i's result is the sum of `weight[i, j] * v[j]` over the rows j of its bag, or only those with
    j <= i if `causal`. The weights come from `score[i, j] = scale * dot(q[i], k[j])`, where `scale` is
    1/√A by default: they are the softmax of row i's scores, or with `activation="silu"`, as in HSTU,
    `score * sigmoid(score)` with nothing normalized.

    The result has the dtype of `v`. Sums are in float32, unless an input is float64. No scores are
    stored, so memory is linear in N however long a bag is.

    >>> q = k = np.zeros((3, 1, 4))
    >>> v = np.array([[[1.0]], [[3.0]], [[7.0]]])
    >>> segment_attention(q, k, v, [0, 2, 3], causal=True).ravel()
    array([1., 2., 7.])
    """
    device = shared_device(q=q, k=k, v=v, offsets=offsets)
    problem, dtypes = _check(device, (q, k, v), offsets, causal, scale, activation)
    out, _ = _forward(problem)
    return device.contiguous(out, dtypes[2])


@follows_data
def segment_attention_backward(
    grad: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    offsets: ArrayLike,
    *,
    causal: bool = False,
    scale: float | None = None,
    activation: Activation = "softmax",
) -> tuple[Array, Array, Array]:
    """The gradients `(dq, dk, dv)` of `segment_attention`, from the gradient of its result.

    Pass the options of the forward call. Each gradient has the shape and dtype of its input.

    >>> q = k = np.zeros((2, 1, 4))
    >>> v = grad = np.ones((2, 1, 1))
    >>> segment_attention_backward(grad, q, k, v, [0, 2], causal=True)[2].ravel()
    array([1.5, 0.5])
    """
    device = shared_device(grad=grad, q=q, k=k, v=v, offsets=offsets)
    problem, dtypes = _check(device, (q, k, v), offsets, causal, scale, activation)
    return _backward(problem, _shaped_like_v(problem, grad, "grad"), None, dtypes)


@follows_data
def attention_forward(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, offsets: ArrayLike, **options: Any
) -> tuple[Array, Array]:
    """For autograd: the result before it is rounded to the dtype of `v`, and each query's normalizers."""
    device = shared_device(q=q, k=k, v=v, offsets=offsets)
    problem, _ = _check(device, (q, k, v), offsets, **options)
    return _forward(problem)


@follows_data
def attention_backward(
    grad: ArrayLike,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    offsets: ArrayLike,
    out: ArrayLike,
    normalizers: ArrayLike,
    **options: Any,
) -> tuple[Array, Array, Array]:
    """For autograd: the gradients, from what `attention_forward` returned, which can save a pass."""
    device = shared_device(grad=grad, q=q, k=k, v=v, offsets=offsets, out=out, normalizers=normalizers)
    problem, dtypes = _check(device, (q, k, v), offsets, **options)
    grad = _shaped_like_v(problem, grad, "grad")
    out = _shaped_like_v(problem, out, "out")
    normalizers = device.contiguous(as_rows(normalizers, "normalizers", device), grad.dtype)
    if normalizers.shape != problem.normalizers_shape:
        raise ValueError(f"normalizers must have shape {problem.normalizers_shape}, got {normalizers.shape}")
    return _backward(problem, grad, (out, normalizers), dtypes)
