"""The one place where a device is chosen, and what every device offers."""

import abc
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import numba
import numpy as np

from jagged.backend.dtypes import Array
from jagged.backend.kernels import ItemKernel
from jagged.backend.runtime import threads
from jagged.backend.runtime.memory import address_of, aligned_array

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Device(abc.ABC):
    """Memory, an array library and a way to launch kernels."""

    name: str
    xp: Any  # NumPy, or the functions of CuPy that never block the host

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.name,)

    @abc.abstractmethod
    def contiguous(self, array: Array, dtype: Any = None) -> Array:
        """An array of this device in C order, native and aligned; a copy only if need be."""

    @abc.abstractmethod
    def put(self, array: np.ndarray) -> Array:
        """A host array on this device. The CPU returns the array itself."""

    @abc.abstractmethod
    def put_together(self, arrays: Sequence[np.ndarray], dtypes: Sequence[Any]) -> list[Array]:
        """Several 1-D host arrays, cast to `dtypes`, in one transfer."""

    @abc.abstractmethod
    def fetch(self, array: Array) -> np.ndarray:
        """The transfer behind `to_host`. Call that instead."""

    @abc.abstractmethod
    def rows(self, shape: tuple[int, ...], dtype: Any, *, zeroed: bool = False) -> Array:
        """A new array that starts on a cache line."""

    @abc.abstractmethod
    def address(self, array: Array) -> int:
        """Where the array's first element lies."""

    @abc.abstractmethod
    def launch(self, kernel: ItemKernel, items: int, *arguments: Any, lanes: int = 1, work: int = 0) -> None:
        """Run `kernel` on each item.

        `lanes`, a power of two up to 32, is the CUDA threads per item. `work` is the bytes that
        the launch moves, from which the CPU picks its thread count. Arguments are contiguous
        arrays of this device, integers, `np.float32` scalars and tuples of those.
        """

    @abc.abstractmethod
    def compile(self, kernel: ItemKernel, *arguments: Any, lanes: int = 1) -> None:
        """Build `kernel` for such arguments now, so that a later launch cannot fail half-way."""


class Cpu(Device):
    name = "cpu"
    xp = np

    def contiguous(self, array: Array, dtype: Any = None) -> Array:
        array = np.asarray(array, dtype, order="C")
        if array.flags.aligned and array.dtype.isnative:
            return array
        return array.astype(array.dtype.newbyteorder("="))

    def put(self, array: np.ndarray) -> Array:
        return array

    def put_together(self, arrays: Sequence[np.ndarray], dtypes: Sequence[Any]) -> list[Array]:
        return [self.contiguous(array, dtype) for array, dtype in zip(arrays, dtypes)]

    def fetch(self, array: Array) -> np.ndarray:
        return array

    def rows(self, shape: tuple[int, ...], dtype: Any, *, zeroed: bool = False) -> Array:
        return aligned_array(shape, np.dtype(dtype), zeroed)

    def address(self, array: Array) -> int:
        return address_of(array)

    def launch(self, kernel: ItemKernel, items: int, *arguments: Any, lanes: int = 1, work: int = 0) -> None:
        if items:
            count = threads.threads_for(work)
            chunk = items if count == 1 else max(1, items // (16 * count))
            threads.run([(kernel.cpu_kernel, (np.zeros(1, np.int64), items, chunk, arguments))], count)

    def compile(self, kernel: ItemKernel, *arguments: Any, lanes: int = 1) -> None:
        kernel.cpu_kernel(0, 1, np.zeros(1, np.int64), 0, 1, arguments)


CPU = Cpu()


@functools.cache
def _cuda() -> Device:
    if numba.config.ENABLE_CUDASIM:
        from jagged.backend.runtime.simulator import SimulatedCuda

        return SimulatedCuda()
    from jagged.backend.runtime.cuda import CupyCuda

    return CupyCuda()


def get_device(name: Any) -> Device:
    """The device called "cpu" or "cuda"."""
    if isinstance(name, Device):
        return name
    if str(name) == "cpu":
        return CPU
    if str(name) == "cuda":
        return _cuda()
    raise ValueError(f"device must be 'cpu' or 'cuda', got {name!r}")


def device_of(array: Any) -> Device:
    """The device that holds `array`. Lists and everything else count as host data."""
    if type(array) is not np.ndarray:
        for module, name in (
            ("cupy", "ndarray"),
            ("jagged.backend.runtime.simulated_array", "SimulatedArray"),
        ):
            if isinstance(array, getattr(sys.modules.get(module), name, ())):
                return _cuda()
    return CPU


def common_device(**arrays: Any) -> Device:
    """The device that holds all the named arrays that are not None."""
    devices = {name: device_of(array) for name, array in arrays.items() if array is not None}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} on {device.name}" for name, device in devices.items())
        raise ValueError(f"arrays must share a device, got {places}; move them with cupy.asarray or .get()")
    return next(iter(devices.values()), CPU)


def follows_data(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a public call on the GPU that holds its arguments."""
    return function


# Objects with a report() method, which have something to say once the host waits for the device.
after_next_read: "weakref.WeakSet[Any]" = weakref.WeakSet()


def to_host(array: Array) -> np.ndarray:
    """`array` as NumPy. Every read from a device, and so every wait for one, goes through here."""
    device = device_of(array)
    result = device.fetch(array)
    while device is not CPU and after_next_read:
        after_next_read.pop().report()
    return result


def move(array: Array, device: Device) -> Array:
    """`array` on `device`: itself if it is there already."""
    return array if device_of(array) is device else device.put(to_host(array))
