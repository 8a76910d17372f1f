"""Turning plain functions into compiled kernels.

Most kernels are written once for both devices, as the work on one item:

    @item_kernel
    def double(item, lane, lanes, source, out):
        out[item] = 2 * source[item]

    device.launch(double, len(out), source, out)

On CUDA, `lanes` threads share an item and split its inner loop with `range(lane, n, lanes)`.
On the CPU `lane` is 0 and `lanes` is 1. The simulator runs the function as Python, where int32
arithmetic does not widen, so kernels wrap what they load in `int()` before computing with it.
"""

import functools
import math
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic, register_jitable

from jagged.backend.compiler.cache import DiskCache, fingerprint

Function = TypeVar("Function", bound=Callable[..., Any])

WARP = 32

# Kernels never allocate, so they do without reference counts.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would inherit a lock that nobody releases.
    os.register_at_fork(
        before=global_compiler_lock._lock.acquire,
        after_in_parent=global_compiler_lock._lock.release,
        after_in_child=global_compiler_lock._lock.release,
    )


def inline(function: Function) -> Function:
    """Let kernels of either device call `function`. It stays callable from Python."""
    vars(function)["is_kernel_code"] = True
    if "<locals>" in function.__qualname__:
        # Numba names symbols after functions; cached variants of one closure must not collide.
        function.__qualname__ = f"{function.__name__}_{fingerprint(function)}"
    return register_jitable(forceinline=True, _nrt=False, error_model="numpy")(function)


def cpu_kernel(function: Callable[..., Any], name: str | None = None) -> Any:
    """Compile `function` on first call, without the GIL, through the disk cache."""
    assert isinstance(function, FunctionType)
    function.__qualname__ = f"{name or function.__name__}_{fingerprint(function)}"
    kernel = numba.njit(nogil=True, **_OPTIONS)(function)
    kernel._cache = DiskCache(function.__qualname__)
    return kernel


@intrinsic
def claim(typing_context: Any, counters: Any, index: Any) -> Any:
    """Atomically add 1 to `counters[index]`, an int64, and return what it held. CPU only."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(counters)(context, builder, arguments[0]).data
        return builder.atomic_rmw("add", builder.gep(data, [arguments[1]]), ir.IntType(64)(1), "monotonic")

    return types.int64(counters, types.int64), generate


def lanes_for(elements: float) -> int:
    """The threads per item that suit items of this many elements."""
    return min(WARP, 1 << max(0, math.ceil(elements) - 1).bit_length())


class ItemKernel:
    """A function of (item, lane, lanes, *arguments) that any device can launch."""

    def __init__(self, body: Callable[..., None]) -> None:
        self.body = inline(body)
        self.cuda_kernels: dict[int, Any] = {}  # by lanes per item

    @functools.cached_property
    def cpu_kernel(self) -> Any:
        body = self.body

        def each_item(thread: int, threads: int, claims: Any, items: int, chunk: int, arguments: Any) -> None:
            first = claim(claims, 0) * chunk
            while first < items:
                # Once LLVM knows that no item is negative, it drops the code for wraparound.
                for item in range(max(first, 0), min(first + chunk, items)):
                    body(item, 0, 1, *arguments)
                first = claim(claims, 0) * chunk

        return cpu_kernel(each_item, body.__name__)


def item_kernel(body: Callable[..., None]) -> ItemKernel:
    """Make `body(item, lane, lanes, *arguments)` a kernel for `Device.launch`."""
    return ItemKernel(body)
