"""The CUDA device. Every call into CuPy and numba-cuda is made here."""

import abc
import functools
import math
import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import Array
from jagged.backend.kernels import ItemKernel
from jagged.backend.runtime.memory import format_bytes

# What `device.xp` offers: CuPy functions that only queue work. `nonzero`, `unique`, `bincount`,
# boolean masks and `repeat` by an array all wait for the device, so they are left out.
NON_BLOCKING = (
    *("empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like", "ones_like"),
    *("concatenate", "stack", "tile", "take", "where", "clip", "minimum", "maximum"),
    *("cumsum", "sum", "max", "any", "argsort", "searchsorted"),
)

_BLOCK = 128
_LEGACY_DEFAULT_STREAM = 1
_MAX_BLOCKS = 1 << 16
_STAGING_BYTES = 64 << 20

_INSTALL = (
    "device='cuda' needs an NVIDIA GPU, CuPy and numba-cuda: install jagged-tbe with the extra "
    "'cuda12' or 'cuda13' (pip install '.[cuda13]'), or set NUMBA_ENABLE_CUDASIM=1 to simulate one"
)


def _grid_kernel(kernel: ItemKernel, lanes: int) -> Any:
    """The `@cuda.jit` kernel in which each group of `lanes` threads strides over the items."""
    # The simulator swaps this global for its own module during a launch.
    global cuda
    from numba import cuda

    body, shift = kernel.body, lanes.bit_length() - 1

    def each_item(items: int, arguments: Any) -> None:
        thread = cuda.grid(1)  # type: ignore[name-defined]
        item = thread >> shift
        while item < items:
            body(item, thread & (lanes - 1), lanes, *arguments)
            item += cuda.gridsize(1) >> shift  # type: ignore[name-defined]

    each_item.__qualname__ = body.__qualname__  # the name that profilers show
    return cuda.jit(each_item)  # type: ignore[name-defined]


def grid_kernel(kernel: ItemKernel, lanes: int) -> Any:
    if lanes not in kernel.cuda_kernels:
        kernel.cuda_kernels[lanes] = _grid_kernel(kernel, lanes)
    return kernel.cuda_kernels[lanes]


def import_compiler() -> Any:
    """numba-cuda, made ready for this NumPy."""
    # numba-cuda 0.30 still refers to np.row_stack, which NumPy 2.5 removed.
    if not hasattr(np, "row_stack"):
        np.row_stack = np.vstack  # type: ignore[attr-defined,misc,unused-ignore]
    import numba_cuda  # noqa: F401
    from numba import cuda

    return cuda


class Cuda(Device):
    """What the real device and the simulated one share."""

    name = "cuda"

    @abc.abstractmethod
    def pinned(self, size: int) -> np.ndarray:
        """Host bytes that the device can copy without the host waiting."""

    def put_together(self, arrays: Sequence[np.ndarray], dtypes: Sequence[Any]) -> list[Array]:
        spans, end = [], 0
        for array, dtype in zip(arrays, dtypes):
            start = -(-end // 16) * 16
            end = start + array.size * np.dtype(dtype).itemsize
            spans.append(slice(start, end))
        staging = self.pinned(max(end, 1))
        for array, dtype, span in zip(arrays, dtypes, spans):
            staging[span].view(dtype)[:] = array
        packed = self.put(staging)
        return [packed[span].view(dtype) for dtype, span in zip(dtypes, spans)]


class CupyCuda(Cuda):
    """The current GPU, through CuPy arrays."""

    def __init__(self) -> None:
        try:
            import cupy
            import cupyx

            compiler = import_compiler()
        except ImportError as error:
            raise RuntimeError(f"{_INSTALL} ({error})") from error
        if not cupy.cuda.is_available():
            raise RuntimeError(f"{_INSTALL} (CuPy found no GPU)")
        self._cupy, self._cupyx = cupy, cupyx
        # Launch configurations are cached by stream object, so each stream is wrapped once.
        self._stream = functools.lru_cache(64)(compiler.external_stream)
        self.xp = SimpleNamespace(**{name: getattr(cupy, name) for name in NON_BLOCKING})
        warnings.filterwarnings("ignore", r".*Grid size \d+ will likely result in GPU under-utilization")

    def contiguous(self, array: Array, dtype: Any = None) -> Array:
        return self._cupy.asarray(array, dtype, order="C")

    def pinned(self, size: int) -> np.ndarray:
        return self._cupyx.empty_pinned(size, np.uint8)

    def put(self, array: np.ndarray) -> Array:
        array = CPU.contiguous(array)
        if array.nbytes <= _STAGING_BYTES:
            return self._cupy.asarray(array)  # staged through pinned memory; does not block
        out = self.rows(array.shape, array.dtype)
        out.set(array)  # pinning a whole table would double its memory
        return out

    def fetch(self, array: Array) -> np.ndarray:
        return array.get()

    def rows(self, shape: tuple[int, ...], dtype: Any, *, zeroed: bool = False) -> Array:
        try:
            return (self._cupy.zeros if zeroed else self._cupy.empty)(shape, dtype)
        except MemoryError as error:
            size = format_bytes(math.prod(shape) * np.dtype(dtype).itemsize)
            raise MemoryError(f"the GPU has no room for an array of {size}") from error

    def address(self, array: Array) -> int:
        return array.data.ptr

    def _current_stream(self) -> Any:
        # Arrays reach the kernel by DLPack, which forbids 0 as the default stream's name.
        return self._stream(self._cupy.cuda.get_current_stream().ptr or _LEGACY_DEFAULT_STREAM)

    def launch(self, kernel: ItemKernel, items: int, *arguments: Any, lanes: int = 1, work: int = 0) -> None:
        if items:  # a grid of no blocks is an invalid launch
            blocks = min(-(-items * lanes // _BLOCK), _MAX_BLOCKS)
            grid_kernel(kernel, lanes)[blocks, _BLOCK, self._current_stream()](items, arguments)

    def compile(self, kernel: ItemKernel, *arguments: Any, lanes: int = 1) -> None:
        compiled = grid_kernel(kernel, lanes)
        if not compiled.overloads:
            compiled[1, _BLOCK, self._current_stream()](0, arguments)  # no items: it touches no memory
