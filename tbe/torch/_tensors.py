"""Between tensors and our arrays: the same memory, and on a GPU the same stream."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from jagged.backend.devices import CPU, Device, get_device, move
from jagged.backend.dtypes import Array, dtype_named, is_bfloat16
from jagged.backend.runtime.gpu import Gpu, import_cupy

_NO_STREAM = contextlib.nullcontext()


def to_tensor(array: Array) -> Tensor:
    """A tensor over the same memory."""
    if is_bfloat16(array.dtype):  # which NumPy's DLPack refuses
        return to_tensor(array.view(np.int16)).view(torch.bfloat16)
    if not isinstance(array, np.ndarray):
        return torch.from_dlpack(array)
    # No tensor is read-only, and a write to such a mapping would crash.
    return torch.from_numpy(array if array.flags.writeable else array.copy())


def to_array(tensor: Tensor) -> Array:
    """A NumPy or CuPy array over the same memory."""
    tensor = tensor.detach().to_dense().resolve_neg()  # some operations send back a sparse gradient
    if tensor.dtype == torch.bfloat16:
        return to_array(tensor.view(torch.int16)).view(dtype_named("bfloat16"))
    return import_cupy().from_dlpack(tensor) if tensor.is_cuda else tensor.numpy()


def array_on(device: Device, tensor: Tensor) -> Array:
    return move(to_array(tensor), device)


def home_of(tensor: Tensor) -> Device:
    return get_device(str(tensor.device)) if tensor.is_cuda else CPU


def place_of(device: Device) -> torch.device:
    """Where PyTorch sees the arrays of `device`. The simulator's are on the host."""
    return torch.device(device.label if isinstance(device, Gpu) else "cpu")


def current_stream(device: Device) -> "torch.cuda.Stream | None":
    return torch.cuda.current_stream(device.label) if isinstance(device, Gpu) else None


def on_torch_stream(device: Device) -> contextlib.AbstractContextManager[None]:
    """Make `device` current for CuPy, with the stream that PyTorch is using on it."""
    return _sharing_stream(device) if isinstance(device, Gpu) else _NO_STREAM


@contextlib.contextmanager
def _sharing_stream(device: Gpu) -> Iterator[None]:
    cuda = import_cupy().cuda
    with cuda.Device(place_of(device).index):
        before, stream = cuda.get_current_stream(), cuda.Stream.from_external(current_stream(device))
        if stream.ptr != before.ptr:
            stream.wait_event(before.record())  # the batch may have been made there
        with stream:
            yield
