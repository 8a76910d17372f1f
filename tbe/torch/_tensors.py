"""Between tensors and our arrays: the same memory, and on a GPU the same stream."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jagged.backend.devices import CPU, Device, get_device, move
from jagged.backend.dtypes import Array, dtype_named, is_bfloat16
from jagged.backend.runtime.gpu import Gpu, import_cupy

_NO_STREAM = contextlib.nullcontext()


def to_tensor(array: Array) -> Tensor:
    """A tensor over the same memory."""
    if is_bfloat16(array.dtype):  # NumPy's DLPack refuses this dtype.
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    # No tensor is read-only, and a write to such a mapping would crash.
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def to_array(tensor: Tensor) -> Array:
    """A NumPy or CuPy array over the same memory."""
    tensor = tensor.detach().to_dense().resolve_neg()  # Some operations send back a sparse gradient.
    if tensor.dtype == torch.bfloat16:
        return to_array(tensor.view(torch.int16)).view(dtype_named("bfloat16"))
    return import_cupy().from_dlpack(tensor) if tensor.is_cuda else tensor.numpy()


def array_on(device: Device, tensor: Tensor) -> Array:
    return move(to_array(tensor), device)


def our_device(place: torch.device) -> Device:
    return get_device(str(place)) if place.type == "cuda" else CPU


def torch_device(device: Device) -> torch.device:
    """Where PyTorch sees the arrays of `device`. The simulator's are on the host."""
    return torch.device(device.label if isinstance(device, Gpu) else "cpu")


def current_stream(device: Device) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(device.label) if isinstance(device, Gpu) else None


def on_torch_stream(device: Device) -> contextlib.AbstractContextManager[None]:
    """Make `device` current for CuPy, with the stream that PyTorch is using on it."""
    return _sharing_stream(device) if isinstance(device, Gpu) else _NO_STREAM


@contextlib.contextmanager
def _sharing_stream(device: Gpu) -> Iterator[None]:
    cuda = import_cupy().cuda
    handle = torch.cuda.current_stream(device.label).cuda_stream
    with cuda.Device(torch_device(device).index):
        # CuPy has deprecated `ExternalStream` for this protocol, which PyTorch's streams lack before 2.10.
        stream = cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
        before = cuda.get_current_stream()
        if stream.ptr != before.ptr:
            stream.wait_event(before.record())  # The batch may have been made on that stream.
        with stream:
            yield


def refuse_tracing() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot see into this library's kernels, so the traced model would ignore new "
            "inputs; for export, replace the module with the plain tables of module.to_torch()"
        )


def computed(device: Device, compute: Callable[[], Iterable[Array]]) -> tuple[Tensor, ...]:
    """Call `compute` on PyTorch's stream, and return its new arrays as tensors.

    `Tensor.record_stream` protects only memory that PyTorch has allocated. So during the call, CuPy takes
    its memory from PyTorch.
    """
    if not isinstance(device, Gpu):
        return tuple(map(to_tensor, compute()))
    cuda = import_cupy().cuda
    place = torch_device(device)
    blocks: dict[int, Tensor] = {}  # by address

    def allocate(size: int) -> object:
        block = torch.empty(size, dtype=torch.uint8, device=place)
        blocks[block.data_ptr()] = block
        return cuda.MemoryPointer(cuda.UnownedMemory(block.data_ptr(), size, block, place.index), 0)

    def in_its_block(array: Any) -> Tensor:
        block = blocks.get(array.data.mem.ptr)
        if block is None or not array.size or not array.flags.c_contiguous:
            return to_tensor(array).clone()
        start = (array.data.ptr - block.data_ptr()) // array.itemsize
        tensor = block.new_empty(0, dtype=getattr(torch, array.dtype.name))
        return tensor.set_(block.untyped_storage(), start, array.shape)

    with _sharing_stream(device), cuda.using_allocator(allocate):
        return tuple(map(in_its_block, compute()))
