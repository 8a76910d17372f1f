"""The CPU as a device."""

import ctypes
import functools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jagged.backend.kernels import ItemKernel
from jagged.backend.runtime import threads
from jagged.backend.runtime.device import Device, Launch, no_launch
from jagged.backend.runtime.memory import aligned_array

_ALIGNED_FROM = 1 << 15  # elements; fewer would not repay the time that aligning takes


class Cpu(Device):
    name = label = "cpu"
    xp = np

    def contiguous(self, array: ArrayLike, dtype: DTypeLike | None = None) -> np.ndarray:
        array = np.asarray(array, dtype, order="C")
        if array.flags.aligned and array.dtype.isnative:
            return array
        return array.astype(array.dtype.newbyteorder("="))

    def put(self, array: np.ndarray) -> np.ndarray:
        return array

    fetch = read = put

    def put_together(self, arrays: Sequence[np.ndarray], dtypes: Sequence[DTypeLike]) -> list[np.ndarray]:
        return [self.contiguous(array, dtype) for array, dtype in zip(arrays, dtypes)]

    def rows(
        self, shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool = False, sparse: bool = False
    ) -> np.ndarray:
        if not zeroed and math.prod(shape) < _ALIGNED_FROM:
            return np.empty(shape, dtype)
        return aligned_array(shape, np.dtype(dtype), zeroed, sparse)

    def address(self, array: np.ndarray) -> int:
        try:  # This is four times as fast as the general way, which a small lookup notices.
            return ctypes.addressof(ctypes.c_char.from_buffer(array))  # type: ignore[arg-type,unused-ignore]
        except (TypeError, ValueError):  # The array is read-only, strided, empty or bfloat16.
            return array.ctypes.data

    def prepare(
        self, kernel: ItemKernel, items: int, *arguments: object, lanes: int = 1, work: int = 0
    ) -> Launch:
        if not items:
            return no_launch
        # Running no items compiles the kernel.
        threads.run([(kernel.on_cpu(), (np.zeros(1, np.int64), 0, arguments))], 1)
        return functools.partial(self.launch, kernel, items, *arguments, work=work)

    def launch(
        self, kernel: ItemKernel, items: int, *arguments: object, lanes: int = 1, work: int = 0
    ) -> None:
        if items:
            call = (kernel.on_cpu(), (np.zeros(1, np.int64), items, arguments))
            threads.run([call], threads.threads_for(work))


CPU: Device = Cpu()
