"""The CPU as a device."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from jagged.backend.kernels import ItemKernel
from jagged.backend.runtime import threads
from jagged.backend.runtime.commit import Commit
from jagged.backend.runtime.device import Device
from jagged.backend.runtime.memory import address_of, aligned_array

_ALIGNED_FROM = 1 << 15  # elements; fewer would not repay the time that aligning takes


class Cpu(Device):
    name = label = "cpu"
    xp = np
    address = staticmethod(address_of)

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

    def launch(
        self, kernel: ItemKernel, items: int, *arguments: object, lanes: int = 1, work: int = 0,
        commit: Commit | None = None,
    ) -> None:  # fmt: skip
        if items:
            count = threads.threads_for(work)
            chunk = items if count == 1 else max(1, items // (16 * count))
            threads.run([(kernel.on_cpu(), (np.zeros(1, np.int64), items, chunk, arguments))], count, commit)


CPU: Device = Cpu()
