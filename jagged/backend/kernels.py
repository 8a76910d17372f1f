"""Turning plain functions into compiled kernels.

Most kernels are written once for both devices, as the work on one item:

    @item_kernel
    def double(item, lane, lanes, source, out):
        out[item] = 2 * source[item]

    device.launch(double, len(out), source, out)

`@item_kernel` stands for `@njit` on the CPU and for `@cuda.jit` on a GPU, each around a loop over the
items. On CUDA, `lanes` threads share an item and split its inner loop with `range(lane, n, lanes)`.
On the CPU `lane` is 0 and `lanes` is 1. The simulator runs the function as Python, where int32
arithmetic does not widen, so kernels wrap what they load in `int()` before computing with it.
"""

import math
from collections.abc import Callable
from typing import TypeVar

from numba import int64

from jagged.backend.compiler.cache import DiskCache, fingerprint
from jagged.backend.compiler.numba_internals import cached_njit, call_storer, register_helper
from jagged.backend.compiler.primitives import atomic_add
from jagged.backend.dtypes import Array

Function = TypeVar("Function", bound=Callable[..., object])

WARP = 32
_CHUNKS_PER_THREAD = 16  # so that a thread that falls behind can be helped


def _helper(function: Function, inlined: bool) -> Function:
    vars(function)["is_kernel_code"] = True
    if "<locals>" in function.__qualname__:
        # Numba names symbols after functions; cached variants of one closure must not collide.
        function.__qualname__ = f"{function.__name__}_{fingerprint(function)}"
    register_helper(function, inlined)
    return function


def inline(function: Function) -> Function:
    """Let kernels of either device call `function`, which is copied into them. Python can still call it."""
    return _helper(function, inlined=True)


def subroutine(function: Function) -> Function:
    """As `inline`, but kernels really call it. That leaves all the registers to a long loop inside it."""
    return _helper(function, inlined=False)


def cpu_kernel(function: Function, name: str | None = None, nogil: bool = True) -> Function:
    """Compile `function` on first call, without the GIL, through the disk cache."""
    function.__qualname__ = f"{name or function.__name__}_{fingerprint(function)}"
    return cached_njit(function, DiskCache(function.__qualname__), nogil)


def brief_kernel(function: Function) -> Function:
    """As `cpu_kernel`, but it keeps the GIL, since getting that back can take longer than it runs."""
    return cpu_kernel(function, nogil=False)


def threaded_kernel(function: Callable[..., None], name: str | None = None) -> Callable[..., int]:
    """Compile `function(thread, threads, *arguments)` for `threads.run`, as `cpu_kernel` does.

    The result takes `(room, arguments)`. If the array `room` is empty, it runs as the only thread. Otherwise
    it stores the call there for several threads to make, and returns the room that this needs.
    """
    body = subroutine(function)
    store_call = call_storer(body)

    def run_or_store(room: Array, arguments: tuple[object, ...]) -> int:
        if len(room):
            return store_call(room, arguments)
        body(int64(0), int64(1), *arguments)  # For a plain 0 and 1, Numba would compile a second copy.
        return 0

    return cpu_kernel(run_or_store, name or function.__name__)


@inline
def claim(counters: Array, index: int) -> int:
    """The next number from a counter that threads share."""
    return atomic_add(counters, index, 1)


def lanes_for(elements: float) -> int:
    """The threads per item that suit items of this many elements."""
    return min(WARP, 1 << max(0, math.ceil(elements) - 1).bit_length())


class ItemKernel:
    """Makes `body(item, lane, lanes, *arguments)` a kernel for `Device.launch`."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = inline(body)
        self._on_cpu: Callable[..., int] | None = None

    def on_cpu(self) -> Callable[..., int]:
        """The kernel in which each thread claims chunks of items."""
        if self._on_cpu is not None:
            return self._on_cpu
        body = self.body

        def each_item(
            thread: int, threads: int, claims: Array, items: int, arguments: tuple[object, ...]
        ) -> None:
            chunk = items if threads == 1 else max(1, items // (_CHUNKS_PER_THREAD * threads))
            first = atomic_add(claims, 0, 1) * chunk
            while first < items:
                # Once LLVM knows that no item is negative, it drops the code for wraparound.
                for item in range(max(first, 0), min(first + chunk, items)):
                    body(item, 0, 1, *arguments)
                first = atomic_add(claims, 0, 1) * chunk

        self._on_cpu = threaded_kernel(each_item, body.__name__)
        return self._on_cpu

    def on_cuda(self, lanes: int) -> Callable[..., None]:
        """The function for `cuda.jit` in which each group of `lanes` threads strides over the items."""
        # The simulator swaps this global for its own module during a launch.
        global cuda
        from numba import cuda

        body = self.body
        shift = lanes.bit_length() - 1

        def each_item(items: int, arguments: tuple[object, ...]) -> None:
            thread = cuda.grid(1)  # type: ignore[name-defined]
            item = thread >> shift
            while item < items:
                body(item, thread & (lanes - 1), lanes, *arguments)
                item += cuda.gridsize(1) >> shift  # type: ignore[name-defined]

        each_item.__qualname__ = body.__qualname__  # the name that profilers show
        return each_item


item_kernel = ItemKernel
