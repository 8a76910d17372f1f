"""Sparse gradients, as PyTorch holds them and as we do."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from jagged._containers.view import BatchLike
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, INT64, Array
from optim import SparseGradient
from optim._sparse_gradient import trusted_gradient
from tbe._calls.gradient import GradientLike
from tbe._collections.trainable import Trainable
from tbe.torch._internals import mark_coalesced, rows_and_values
from tbe.torch._tensors import array_on, to_tensor


def sparse_tensor(rows: Tensor, values: Tensor, shape: tuple[int, ...], coalesced: bool) -> Tensor:
    return torch.sparse_coo_tensor(rows[None], values, shape, is_coalesced=coalesced, check_invariants=False)


def _borrowed(device: Device, tensor: Tensor) -> Array:
    """PyTorch resizes the parts of a sparse `.grad`, which `Tensor.numpy` would forbid for good."""
    if device is CPU and tensor.dtype != torch.bfloat16:
        return np.from_dlpack(tensor.detach())
    return array_on(device, tensor.clone() if tensor.is_cpu else tensor)


def table_gradients(engine: Trainable, batch: BatchLike, grad: GradientLike) -> dict[str, Tensor]:
    """Sparse tensors in PyTorch's own memory. On the CPU the kernel writes there."""
    owners: dict[int, Tensor] = {}

    def new_rows(shape: tuple[int, int], dtype: np.dtype) -> Array:
        array = np.from_dlpack(tensor := torch.empty(shape, dtype=torch.float32, device="cpu"))
        owners[id(array)] = tensor
        return array

    found = engine._device.call(
        engine._gradients, batch, grad, None, False, new_rows if engine._device is CPU else None
    )
    return {
        name: sparse_tensor(
            to_tensor(gradient.rows).clone(),
            owners[id(gradient.values)] if owners else to_tensor(gradient.values).clone(),
            engine._contents.stores[name].weights.shape,
            coalesced=True,
        )
        for name, gradient in found.items()
    }


def to_gradient(grad: Tensor, device: Device) -> SparseGradient:
    """A dense `.grad`, as a tied output layer or a penalty leaves, steps every row."""
    if grad.is_sparse and grad.sparse_dim() == 1:
        return SparseGradient(*(_borrowed(device, part) for part in rows_and_values(grad)))
    every_row = device.xp.arange(len(grad), dtype=INT64)
    return trusted_gradient(every_row, device.contiguous(array_on(device, grad), FLOAT32), len(grad))


def _coalesced(grad: Tensor) -> Tensor:
    """Autograd forgets that ours are, and checking takes far less than sorting."""
    rows = rows_and_values(grad)[0]
    if grad.is_cpu and grad.sparse_dim() == 1 and (rows[1:] > rows[:-1]).all():
        return mark_coalesced(grad)
    return grad.coalesce()


@torch.compiler.disable
@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0,
    error_if_nonfinite: bool = False, foreach: bool | None = None,
) -> Tensor:  # fmt: skip
    """As `torch.nn.utils.clip_grad_norm_`, sparse gradients included. Returns their norm before clipping."""
    grads = []
    for parameter in [parameters] if isinstance(parameters, Tensor) else parameters:
        grad = parameter.grad
        if grad is not None and grad.is_sparse:
            parameter.grad = _coalesced(grad)  # a row's repeats add up before they are squared
            grad = rows_and_values(parameter.grad)[1]
        if grad is not None and grad.numel():
            grads.append(grad)
    total = torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite, foreach)
    factor = torch.clamp(float(max_norm) / (total + 1e-6), max=1.0)
    for grad in grads:
        grad.mul_(factor.to(grad.device))
    return total
