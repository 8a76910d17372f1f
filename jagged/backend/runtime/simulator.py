"""The CUDA device under NUMBA_ENABLE_CUDASIM=1: the real kernels, run as Python on host memory."""

import threading
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace

import numpy as np
from numpy.typing import DTypeLike

from jagged.backend.compiler import interpreter
from jagged.backend.dtypes import Array
from jagged.backend.kernels import ItemKernel
from jagged.backend.runtime.cpu import CPU
from jagged.backend.runtime.cuda_stack import explain_import_errors
from jagged.backend.runtime.device import NON_BLOCKING, Device, Launch, count, no_launch, packed
from jagged.backend.runtime.simulated_array import SimulatedArray, on_device, unwrap

# Each CUDA thread is a Python thread, so launches are kept tiny and stride over their items.
_GROUPS = 2


def _garbage(shape: int | tuple[int, ...], dtype: DTypeLike = float) -> np.ndarray:
    """Uninitialised memory that no kernel can mistake for zeros."""
    array = CPU.rows(tuple(np.atleast_1d(shape).tolist()), dtype)
    array.reshape(-1).view(np.uint8).fill(0x7B)
    return array


class SimulatedCuda(Device):
    name = label = "cuda"

    def __init__(self) -> None:
        functions = {name: getattr(np, name) for name in NON_BLOCKING}
        functions["empty"] = _garbage
        functions["argsort"] = lambda keys: np.argsort(keys, kind="stable")  # as CuPy's is
        self.xp = SimpleNamespace(**{name: on_device(function) for name, function in functions.items()})
        self._one_launch = threading.Lock()  # Numba's simulator keeps its state in globals

    def contiguous(self, array: Array, dtype: DTypeLike | None = None) -> Array:
        if array.flags.c_contiguous and (dtype is None or array.dtype == dtype):
            return array
        return SimulatedArray(CPU.contiguous(unwrap(array), dtype)).as_array()

    def put(self, array: np.ndarray) -> Array:
        array = CPU.contiguous(array)
        out = self.rows(array.shape, array.dtype)
        unwrap(out)[...] = array
        count("uploads")
        return out

    def put_together(self, arrays: Sequence[np.ndarray], dtypes: Sequence[DTypeLike]) -> list[Array]:
        staging, spans = packed(arrays, dtypes, partial(np.empty, dtype=np.uint8))
        block = self.put(staging)
        return [block[span].view(dtype) for dtype, span in zip(dtypes, spans)]

    def fetch(self, array: Array) -> np.ndarray:
        return unwrap(array).copy()

    def rows(
        self, shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool = False, sparse: bool = False
    ) -> Array:
        return SimulatedArray(
            CPU.rows(shape, dtype, zeroed=True) if zeroed else _garbage(shape, dtype)
        ).as_array()

    def address(self, array: Array) -> int:
        interpreter.MEMORY.expose(unwrap(array))
        return CPU.address(unwrap(array))

    def prepare(
        self, kernel: ItemKernel, items: int, *arguments: object, lanes: int = 1, work: int = 0
    ) -> Launch:
        if not items:
            return no_launch
        with explain_import_errors():
            from numba import cuda  # noqa: F401  # A broken numba-cuda must fail before a step writes.
        count("launches")
        return partial(self.simulate, kernel, items, lanes, unwrap(arguments))

    def simulate(self, kernel: ItemKernel, items: int, lanes: int, arguments: tuple[object, ...]) -> None:
        from numba import cuda

        with self._one_launch:
            interpreter.MAILBOXES.clear()
            cuda.jit(kernel.on_cuda(lanes))[1, min(items, _GROUPS) * lanes](items, arguments)


SIMULATOR = SimulatedArray.home = SimulatedCuda()
