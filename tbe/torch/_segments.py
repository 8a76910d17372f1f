"""`jagged`'s operations on bags of rows, under autograd.

Sum, repeat and dot are each other's gradients, and so are padding and its inverse.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

import jagged
from jagged._arguments import ArrayLike
from jagged._ops.attention import Activation, attention_backward, attention_forward
from jagged._ops.padding import Side
from jagged.backend.dtypes import Array
from tbe.torch._tensors import computed, our_device, refuse_tracing, to_array

Offsets: TypeAlias = Tensor | ArrayLike
Grads: TypeAlias = tuple[Tensor | None, ...]


@torch.compiler.disable
def _run(operation: Callable[..., Any], *arguments: Any, **options: object) -> Any:
    """Call an operation on arrays with tensors, on the device of the first. It gives one, or a tuple."""

    def compute() -> tuple[Array, ...]:
        result = operation(*[to_array(x) if isinstance(x, Tensor) else x for x in arguments], **options)
        return result if isinstance(result, tuple) else (result,)

    tensors = computed(our_device(arguments[0].device), compute)
    return tensors if len(tensors) > 1 else tensors[0]


def _kept(offsets: Offsets, **tensors: Tensor | None) -> Offsets:
    """Offsets that cannot change before the backward pass. It also checks that the others are tensors."""
    refuse_tracing()
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name != "weights"):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}; for arrays, use jagged's")
    on_host = isinstance(offsets, np.ndarray) or (isinstance(offsets, Tensor) and offsets.is_cpu)
    if on_host and any(tensor is not None and tensor.is_cuda for tensor in tensors.values()):
        return np.asarray(offsets).tolist()  # A list is checked, and follows the values to their GPU.
    return offsets.clone() if isinstance(offsets, Tensor) else copy.copy(offsets)


def _weight_gradient(values: Tensor, offsets: Offsets, dense: Tensor) -> Tensor:
    if values.ndim == 1:
        return _Dot.apply(values[:, None], offsets, dense[:, None])
    return _Dot.apply(values, offsets, dense)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, values: Tensor, offsets: Offsets, weights: Tensor | None) -> Tensor:
        out = _run(jagged.segment_sum, values, offsets, weights)
        ctx.offsets = offsets
        ctx.count = len(values)
        ctx.save_for_backward(values if ctx.needs_input_grad[2] else None, weights)
        return out

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> Grads:
        values, weights = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        return (
            _Repeat.apply(grad, ctx.offsets, weights, ctx.count) if wanted[0] else None,
            None,
            _weight_gradient(values, ctx.offsets, grad) if wanted[2] else None,
        )


class _Repeat(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, dense: Tensor, offsets: Offsets, weights: Tensor | None, count: int | None
    ) -> Tensor:
        ctx.offsets = offsets
        ctx.save_for_backward(dense if ctx.needs_input_grad[2] else None, weights)
        return _run(jagged.segment_repeat, dense, offsets, weights, count)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> Grads:
        dense, weights = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        return (
            _Sum.apply(grad, ctx.offsets, weights) if wanted[0] else None,
            None,
            _weight_gradient(grad, ctx.offsets, dense) if wanted[2] else None,
            None,
        )


class _Dot(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, values: Tensor, offsets: Offsets, dense: Tensor) -> Tensor:
        ctx.offsets = offsets
        ctx.save_for_backward(values, dense)
        return _run(jagged.segment_dot, values, offsets, dense)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> Grads:
        values, dense = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        return (
            _Repeat.apply(dense, ctx.offsets, grad, len(values)) if wanted[0] else None,
            None,
            _Sum.apply(values, ctx.offsets, grad) if wanted[2] else None,
        )


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, values: Tensor, offsets: Offsets) -> Tensor:
        out = _run(jagged.segment_softmax, values, offsets)
        ctx.offsets = offsets
        ctx.save_for_backward(out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> Grads:
        return _run(jagged.segment_softmax_backward, grad, *ctx.saved_tensors, ctx.offsets), None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, q: Tensor, k: Tensor, v: Tensor, offsets: Offsets, options: dict[str, object]
    ) -> Tensor:
        out, normalizers = _run(attention_forward, q, k, v, offsets, **options)
        ctx.offsets = offsets
        ctx.options = options
        ctx.save_for_backward(q, k, v, out, normalizers)  # A rounded `out` would spoil the gradient.
        return out.to(v.dtype) if v.is_floating_point() else out

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> Grads:
        q, k, v, out, normalizers = ctx.saved_tensors
        dq, dk, dv = _run(attention_backward, grad, q, k, v, ctx.offsets, out, normalizers, **ctx.options)
        return dq, dk, dv, None, None


class _Pad(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: FunctionCtx, values: Tensor, offsets: Offsets, length: int | None, padding: float, side: Side
    ) -> Tensor:
        ctx.inverse = offsets, len(values), side
        return _run(jagged.jagged_to_padded_dense, values, offsets, length, padding, side=side)

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> Grads:
        return _Unpad.apply(grad, *ctx.inverse), None, None, None, None


class _Unpad(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, dense: Tensor, offsets: Offsets, count: int | None, side: Side) -> Tensor:
        values = _run(jagged.dense_to_jagged, dense, offsets, count, side=side)
        ctx.inverse = offsets, dense.shape[1], 0, side
        return values

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> Grads:
        return _Pad.apply(grad, *ctx.inverse), None, None, None


@torch.compiler.disable
def segment_sum(values: Tensor, offsets: Offsets, weights: Tensor | None = None) -> Tensor:
    """Each bag's sum, `(N, ...)` to `(B, ...)`. `weights` is shaped like `values` less its last axis."""
    return _Sum.apply(values, _kept(offsets, values=values, weights=weights), weights)


@torch.compiler.disable
def segment_repeat(
    dense: Tensor, offsets: Offsets, weights: Tensor | None = None, num_values: int | None = None
) -> Tensor:
    """Each bag's row of `dense` for each of its values, times its weight: `(B, ...)` to `(N, ...)`."""
    return _Repeat.apply(dense, _kept(offsets, dense=dense, weights=weights), weights, num_values)


@torch.compiler.disable
def segment_dot(values: Tensor, offsets: Offsets, dense: Tensor) -> Tensor:
    """Each value, dotted with its bag's row of `dense`: `(N, ..., D)` and `(B, ..., D)` to `(N, ...)`."""
    return _Dot.apply(values, _kept(offsets, values=values, dense=dense), dense)


@torch.compiler.disable
def segment_softmax(values: Tensor, offsets: Offsets) -> Tensor:
    """Softmax within each bag, along the first axis."""
    return _Softmax.apply(values, _kept(offsets, values=values))


@torch.compiler.disable
def segment_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Offsets,
    *,
    causal: bool = False,
    scale: float | None = None,
    activation: Activation = "softmax",
) -> Tensor:
    """Self-attention within each bag. `q` and `k` are `(N, heads, A)`; `v` and the result `(N, heads, V)`.

    The options are those of `jagged.segment_attention`. Slices of one fused projection serve as they are.
    """
    options = {"causal": causal, "scale": scale, "activation": activation}
    return _Attention.apply(q, k, v, _kept(offsets, q=q, k=k, v=v), options)


@torch.compiler.disable
def jagged_to_padded_dense(
    values: Tensor,
    offsets: Offsets,
    max_length: int | None = None,
    padding_value: float = 0,
    *,
    side: Side = "right",
) -> Tensor:
    """Bags as a `(B, max_length)` or `(B, max_length, D)` tensor, each cut or padded on the given `side`."""
    return _Pad.apply(values, _kept(offsets, values=values), max_length, padding_value, side)


@torch.compiler.disable
def dense_to_jagged(
    dense: Tensor, offsets: Offsets, num_values: int | None = None, *, side: Side = "right"
) -> Tensor:
    """The bags in a `(B, M)` or `(B, M, D)` tensor that is padded on the given `side`, end to end."""
    return _Unpad.apply(dense, _kept(offsets, dense=dense), num_values, side)
