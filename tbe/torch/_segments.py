"""`jagged`'s segment operations under autograd. Sum, repeat and dot are each other's gradients."""

import copy
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

import jagged
from jagged._arguments import ArrayLike
from jagged.backend.dtypes import Array
from tbe.torch._tensors import home_of, on_torch_stream, to_array, to_tensor

Offsets: TypeAlias = Tensor | ArrayLike
Grads: TypeAlias = tuple[Tensor | None, ...]


@torch.compiler.disable
def _run(operation: Callable[..., Array], first: Tensor, *others: object) -> Tensor:
    with on_torch_stream(home_of(first)):
        return to_tensor(operation(*[to_array(x) if isinstance(x, Tensor) else x for x in (first, *others)]))


def _kept(offsets: Offsets, **tensors: Tensor | None) -> Offsets:
    """Offsets that cannot change before the backward pass. It also checks that the others are tensors."""
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name != "weights"):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}; for arrays, use jagged's")
    on_host = isinstance(offsets, np.ndarray) or (isinstance(offsets, Tensor) and offsets.is_cpu)
    if on_host and any(tensor is not None and tensor.is_cuda for tensor in tensors.values()):
        return np.asarray(offsets).tolist()  # a list is checked, and follows the values to their GPU
    if isinstance(offsets, np.ndarray) and not offsets.flags.writeable:  # a batch's own
        return offsets
    return offsets.clone() if isinstance(offsets, Tensor) else copy.copy(offsets)


def _weight_gradient(values: Tensor, offsets: Offsets, dense: Tensor) -> Tensor:
    if values.ndim == 1:
        values, dense = values[:, None], dense[:, None]
    return _Dot.apply(values, offsets, dense)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, values: Tensor, offsets: Offsets, weights: Tensor | None) -> Tensor:
        out = _run(jagged.segment_sum, values, offsets, weights)
        ctx.offsets, ctx.count = offsets, len(values)
        ctx.save_for_backward(values if ctx.needs_input_grad[2] else None, weights)
        return out

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> Grads:
        (values, weights), wanted = ctx.saved_tensors, ctx.needs_input_grad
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
        (dense, weights), wanted = ctx.saved_tensors, ctx.needs_input_grad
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
        (values, dense), wanted = ctx.saved_tensors, ctx.needs_input_grad
        return (
            _Repeat.apply(dense, ctx.offsets, grad, len(values)) if wanted[0] else None,
            None,
            _Sum.apply(values, ctx.offsets, grad) if wanted[2] else None,
        )


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, values: Tensor, offsets: Offsets) -> Tensor:
        ctx.offsets, out = offsets, _run(jagged.segment_softmax, values, offsets)
        ctx.save_for_backward(out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: FunctionCtx, grad: Tensor) -> Grads:
        return _run(jagged.segment_softmax_backward, grad, *ctx.saved_tensors, ctx.offsets), None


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
