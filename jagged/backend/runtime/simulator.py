"""The CUDA device under NUMBA_ENABLE_CUDASIM=1: the real kernels, run as Python on host memory."""

import threading
from types import SimpleNamespace
from typing import Any

import numpy as np

from jagged.backend.compiler import interpreter
from jagged.backend.devices import CPU
from jagged.backend.dtypes import Array
from jagged.backend.kernels import ItemKernel
from jagged.backend.runtime.cuda import NON_BLOCKING, Cuda, grid_kernel
from jagged.backend.runtime.simulated_array import SimulatedArray, on_device, unwrap

# Each CUDA thread is a Python thread, so launches are kept tiny and stride over their items.
_GROUPS = 2


def _garbage(shape: Any, dtype: Any = float) -> np.ndarray:
    """Uninitialised memory that no kernel can mistake for zeros."""
    array = CPU.rows(tuple(np.atleast_1d(shape).tolist()), dtype)
    array.reshape(-1).view(np.uint8).fill(0x7B)
    return array


class SimulatedCuda(Cuda):
    def __init__(self) -> None:
        functions = {name: getattr(np, name) for name in NON_BLOCKING}
        functions["empty"] = _garbage
        functions["argsort"] = lambda keys: np.argsort(keys, kind="stable")  # as CuPy's is
        self.xp = SimpleNamespace(**{name: on_device(function) for name, function in functions.items()})
        self._one_launch = threading.Lock()  # Numba's simulator keeps its state in globals

    def contiguous(self, array: Array, dtype: Any = None) -> Array:
        if array.flags.c_contiguous and (dtype is None or array.dtype == dtype):
            return array
        return SimulatedArray(CPU.contiguous(unwrap(array), dtype))

    def pinned(self, size: int) -> np.ndarray:
        return np.empty(size, np.uint8)

    def put(self, array: np.ndarray) -> Array:
        array = CPU.contiguous(array)
        out = self.rows(array.shape, array.dtype)
        out.set(array)
        return out

    def fetch(self, array: Array) -> np.ndarray:
        return unwrap(array).copy()

    def rows(self, shape: tuple[int, ...], dtype: Any, *, zeroed: bool = False) -> Array:
        return SimulatedArray(CPU.rows(shape, dtype, zeroed=True) if zeroed else _garbage(shape, dtype))

    def address(self, array: Array) -> int:
        interpreter.MEMORY.expose(unwrap(array))
        return CPU.address(unwrap(array))

    def launch(self, kernel: ItemKernel, items: int, *arguments: Any, lanes: int = 1, work: int = 0) -> None:
        if items:
            with self._one_launch:
                interpreter.MAILBOXES.clear()
                grid_kernel(kernel, lanes)[1, min(items, _GROUPS) * lanes](items, unwrap(arguments))

    def compile(self, kernel: ItemKernel, *arguments: Any, lanes: int = 1) -> None:
        unwrap(arguments)  # there is nothing to build, but host arrays are refused all the same
