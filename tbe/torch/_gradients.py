"""Sparse gradients, as PyTorch holds them and as we do."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from jagged._containers.keyed_jagged_tensor import BatchLike
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import Array
from optim import SparseGradient
from tbe._calls.gradient import GradientLike
from tbe._collections.trainable import Trainable
from tbe.torch._internals import mark_coalesced, rows_and_values
from tbe.torch._tensors import array_on, to_tensor


def is_sparse_by_row(grad: Tensor) -> bool:
    return grad.is_sparse and grad.sparse_dim() == 1


def sparse_tensor(rows: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=coalesced, check_invariants=False)


def _borrowed(device: Device, tensor: Tensor) -> Array:
    """PyTorch resizes the parts of a sparse `.grad`, which `Tensor.numpy` would forbid for good."""
    if device is CPU and tensor.dtype != torch.bfloat16:
        return np.from_dlpack(tensor.detach())
    return array_on(device, tensor.clone() if tensor.is_cpu else tensor)


def table_gradients(bags: Trainable, batch: BatchLike, grad: GradientLike) -> dict[str, Tensor]:
    """Sparse tensors in PyTorch's own memory. On the CPU the kernel writes there.

    They may hold infinities: `GradScaler` expects some, and the step refuses those that remain.
    """
    owners: dict[int, Tensor] = {}

    def new_rows(shape: tuple[int, int], dtype: np.dtype) -> Array:
        tensor = torch.empty(shape, dtype=torch.float32, device="cpu")
        array = np.from_dlpack(tensor)
        owners[id(array)] = tensor
        return array

    allocate = new_rows if bags._device is CPU else None
    found = bags._device.call(
        bags._gradients, batch, grad, max_gradient=None, check_finite=False, allocate=allocate
    )
    return {
        name: sparse_tensor(
            to_tensor(gradient.rows).clone(),
            owners[id(gradient.values)] if owners else to_tensor(gradient.values).clone(),
            bags._contents.stores[name].weights.shape,
            coalesced=True,
        )
        for name, gradient in found.items()
    }


def to_gradient(grad: Tensor, device: Device) -> SparseGradient | Array:
    """What `apply` takes. A dense `.grad`, as a tied output layer or a penalty leaves, steps every row."""
    if not is_sparse_by_row(grad):
        return array_on(device, grad)
    rows, values = rows_and_values(grad)
    return SparseGradient(_borrowed(device, rows), _borrowed(device, values))


def _coalesced(grad: Tensor) -> Tensor:
    """Autograd forgets that our gradients are coalesced, and checking takes far less than sorting."""
    rows, _ = rows_and_values(grad)
    if grad.is_cpu and is_sparse_by_row(grad) and (rows[1:] > rows[:-1]).all():
        return mark_coalesced(grad)
    return grad.coalesce()


@torch.compiler.disable
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """As `torch.nn.utils.clip_grad_norm_`, sparse gradients included. Returns their norm before clipping."""
    stand_ins = []  # PyTorch's function scales their dense gradients, which are views of the real ones.
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        grad = parameter.grad
        if grad is not None and grad.is_sparse:
            parameter.grad = _coalesced(grad)  # A row's repeats must add up before they are squared.
            _, grad = rows_and_values(parameter.grad)
        if grad is not None and grad.numel():
            stand_ins.append(grad.detach())
            stand_ins[-1].grad = grad
    return torch.nn.utils.clip_grad_norm_(stand_ins, max_norm, norm_type, error_if_nonfinite, foreach)
