"""What every device offers."""

import abc
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import ModuleType, SimpleNamespace
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from jagged.backend.dtypes import Array
from jagged.backend.kernels import ItemKernel

Result = TypeVar("Result")
Launch = Callable[[], None]  # a kernel, compiled and given its arguments; calling it runs the kernel once

# What `device.xp` offers on CUDA: CuPy functions that only queue work. `nonzero`, `unique`,
# `bincount`, boolean masks and `repeat` by an array all wait for the device, so they are left out.
NON_BLOCKING = (
    *("empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like", "ones_like"),
    *("concatenate", "stack", "tile", "take", "where", "clip", "minimum", "maximum", "isfinite"),
    *("cumsum", "sum", "max", "any", "argsort", "searchsorted"),
)


@dataclass(eq=False)
class DeviceCounts:
    """What `count_device_calls` has seen."""

    launches: int = 0  # of this library's kernels
    uploads: int = 0  # by this library; they do not make the host wait
    reads: int = 0  # by this library; each one makes the host wait


class Reporter(Protocol):
    def report(self) -> None: ...


counters: list[DeviceCounts] = []  # those that are counting now
# These have counts waiting on a GPU. They report after the next read, when the host has waited anyway.
after_next_read: weakref.WeakValueDictionary[int, Reporter] = weakref.WeakValueDictionary()


def count(what: str) -> None:
    for counts in counters:
        vars(counts)[what] += 1


class Device(abc.ABC):
    """Memory, an array library and a way to launch kernels. There is one for the CPU and one for each GPU."""

    name: str  # "cpu" or "cuda"
    label: str  # for messages: the name, with the number of a GPU
    xp: ModuleType | SimpleNamespace  # NumPy, or the functions in NON_BLOCKING

    @abc.abstractmethod
    def contiguous(self, array: Array, dtype: DTypeLike | None = None) -> Array:
        """An array of this device in C order, native and aligned; a copy only if need be."""

    @abc.abstractmethod
    def put(self, array: np.ndarray) -> Array:
        """A host array on this device. The CPU returns it as it is; a GPU is done with it on return."""

    @abc.abstractmethod
    def put_together(self, arrays: Sequence[np.ndarray], dtypes: Sequence[DTypeLike]) -> list[Array]:
        """Several 1-D host arrays, cast to `dtypes`, in one transfer."""

    @abc.abstractmethod
    def fetch(self, array: Array) -> np.ndarray:
        """The transfer behind `read`. Call that instead."""

    def read(self, array: Array) -> np.ndarray:
        """`array` as NumPy. Every wait for a device goes through here."""
        result = self.fetch(array)
        count("reads")
        for reference in after_next_read.valuerefs():
            if reporter := reference():
                reporter.report()
        return result

    @abc.abstractmethod
    def rows(
        self, shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool = False, sparse: bool = False
    ) -> Array:
        """A new array, on a cache line if large or zeroed. `sparse` is for zeros that stay mostly so."""

    @abc.abstractmethod
    def address(self, array: Array) -> int:
        """Where the array's first element lies."""

    @abc.abstractmethod
    def prepare(
        self, kernel: ItemKernel, items: int, *arguments: object, lanes: int = 1, work: int = 0
    ) -> Launch:
        """Compile `kernel` for these arguments, and run nothing yet.

        `lanes`, a power of two up to 32, is the CUDA threads per item. `work` is the bytes that
        the launch moves, from which the CPU picks its thread count. Arguments are contiguous
        arrays of this device, integers, `np.float32` scalars, and tuples and named tuples of those.
        The caller must keep alive any array of which it passes only the address.
        """

    def launch(
        self, kernel: ItemKernel, items: int, *arguments: object, lanes: int = 1, work: int = 0
    ) -> None:
        """Run `kernel` on each item. The arguments are those of `prepare`."""
        self.prepare(kernel, items, *arguments, lanes=lanes, work=work)()

    def sort(self, array: Array) -> None:
        """Sort in place, along the last axis."""
        array.sort()

    def call(self, function: Callable[..., Result], /, *arguments: object, **options: object) -> Result:
        """Call `function` with this device current, which operators on its arrays need."""
        return function(*arguments, **options)

    def ordering(self) -> AbstractContextManager[None]:
        """A reusable context. Work queued in it waits for all that was queued in it before, on any stream."""
        return nullcontext()

    def hold(self, *things: object) -> None:
        """Keep `things` alive until the work queued so far has run."""
        return


def no_launch() -> None:
    """The launch of a kernel that has no items."""


def packed(
    arrays: Sequence[np.ndarray], dtypes: Sequence[DTypeLike], allocate: Callable[[int], np.ndarray]
) -> tuple[np.ndarray, list[slice]]:
    """The arrays in one block of bytes, and where each lies."""
    spans = []
    end = 0
    for array, dtype in zip(arrays, dtypes):
        start = -(-end // 16) * 16
        end = start + array.size * np.dtype(dtype).itemsize
        spans.append(slice(start, end))
    block = allocate(max(end, 1))
    for array, dtype, span in zip(arrays, dtypes, spans):
        block[span].view(dtype)[:] = array
    return block, spans
