"""A GPU as a device, through CuPy's arrays, streams and memory pools."""

import collections
import contextlib
import functools
import math
import threading
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import DTypeLike

from jagged.backend.dtypes import Array
from jagged.backend.kernels import ItemKernel
from jagged.backend.runtime.cpu import CPU
from jagged.backend.runtime.cuda_stack import compiler_versions
from jagged.backend.runtime.cuda_stack import import_cupy as import_cupy
from jagged.backend.runtime.device import NON_BLOCKING, Device, Launch, Result, count, no_launch, packed
from jagged.backend.runtime.launcher import Launcher
from jagged.backend.runtime.memory import format_bytes

if TYPE_CHECKING:
    from cupy import ndarray as CupyArray
    from cupy.cuda import Event

STAGING_BYTES = 64 << 20  # a larger array goes in pieces: pinning a whole table would double its memory
_PIECES_IN_FLIGHT = 4
_MOST_HELD = 64  # calls and uploads; a host that ran further ahead would only fill the memory


class _ThreadState(threading.local):
    gpu: "Gpu | None" = None  # the one that `Gpu.call` has made current
    used: list[object] = []  # what that call has given to kernels


_thread = _ThreadState()


class _Ordering:
    """Work queued in this context waits for all that was queued in it before, on any stream."""

    def __init__(self, cuda: ModuleType) -> None:
        self._cuda = cuda
        self._done = cuda.Event(disable_timing=True)
        self._last: tuple[int, int] | None = None

    def __enter__(self) -> None:
        stream = self._cuda.get_current_stream()
        here = stream.ptr, threading.get_ident()  # per-thread default streams all have one number
        if self._last not in (None, here):
            stream.wait_event(self._done)
        self._last = here

    def __exit__(self, *error: object) -> None:
        self._done.record()


class Gpu(Device):
    """Work goes to CuPy's current stream on this GPU, whichever GPU is current in the calling thread."""

    name = "cuda"

    def __init__(self, ordinal: int) -> None:
        self._cupy = cupy = import_cupy()
        self._ordinal = ordinal
        self._runtime = cupy.cuda.runtime
        self.label = f"cuda:{ordinal}"
        if ordinal >= (present := self._runtime.getDeviceCount()):
            raise ValueError(f"there is no {self.label}: this process sees {present} GPU(s)")
        functions = {name: functools.partial(self.call, getattr(cupy, name)) for name in NON_BLOCKING}
        functions["argsort"] = functools.partial(self.call, self._checked_sort, cupy.argsort)
        self.xp = SimpleNamespace(**functions)
        self._sort_hides_errors = cupy.__version__.startswith(("13.", "14.0."))
        target = (
            cupy.cuda.Device(ordinal).compute_capability,
            self._runtime.driverGetVersion(),
            self._runtime.runtimeGetVersion(),
            compiler_versions(),
        )
        self._launcher = Launcher(ordinal, repr(target))
        self._several_streams = False  # whether any but the default one has been used
        self._held: collections.deque[tuple[Event, object]] = collections.deque()

    def call(self, function: Callable[..., Result], /, *arguments: object, **options: object) -> Result:
        if _thread.gpu is self:
            return function(*arguments, **options)
        outer_gpu = _thread.gpu
        outer_used = _thread.used
        previous = self._runtime.getDevice()
        try:
            self._runtime.setDevice(self._ordinal)  # even if it is the same: a new thread has no context yet
            used: list[object] = [arguments, options]
            _thread.gpu = self
            _thread.used = used
            stream = self._cupy.cuda.get_current_stream()
            if stream.ptr:  # The default stream cannot be captured.
                if stream.is_capturing():
                    raise RuntimeError(
                        "jagged-tbe cannot be captured in a CUDA graph, since a replay would freeze the step "
                        "count, the learning rate and the checks; make this call outside the capture"
                    )
                self._several_streams = True
            if self._held:
                self._let_go()
            try:
                return function(*arguments, **options)
            finally:
                # CuPy hands freed memory straight back to the stream that allocated it, which may be another.
                if self._several_streams:
                    self.hold(used)
        finally:
            _thread.gpu = outer_gpu
            _thread.used = outer_used
            if previous != self._ordinal:
                self._runtime.setDevice(previous)

    def hold(self, *things: object) -> None:
        self._held.append((self.call(self._event_now), things))

    def _event_now(self) -> "Event":
        event = self._cupy.cuda.Event(disable_timing=True)
        event.record()
        return event

    def _let_go(self) -> None:
        """Drop what finished work was holding, and wait for the oldest work if too much is held."""
        with contextlib.suppress(IndexError):  # Nothing is left.
            while True:
                # Taking the entry out first keeps two threads from judging one and dropping another.
                event, things = self._held.popleft()
                if len(self._held) >= _MOST_HELD:
                    event.synchronize()
                elif not event.done:
                    self._held.appendleft((event, things))
                    return

    def ordering(self) -> _Ordering:
        return self.call(_Ordering, self._cupy.cuda)

    def adopt(self, array: object) -> Array:
        """Another library's array on this GPU, as CuPy's. DLPack makes the current stream wait for it."""
        self._several_streams = True  # that library frees the memory to a stream of its own
        return self.call(self._cupy.from_dlpack, array)

    def contiguous(self, array: Array, dtype: DTypeLike | None = None) -> Array:
        if array.flags.c_contiguous and (dtype is None or array.dtype == dtype):
            return array
        return self.call(self._cupy.asarray, array, dtype, order="C")

    def sort(self, array: "CupyArray") -> None:
        self.call(self._checked_sort, type(array).sort, array)

    def _checked_sort(self, sort: Callable[["CupyArray"], Result], array: "CupyArray") -> Result:
        """Before 14.1, CuPy ignores a failure to allocate a sort's scratch space, and sorts wrongly."""
        if not self._sort_hides_errors:
            return sort(array)
        allocate = self._cupy.cuda.get_allocator()
        failures = []

        def allocate_or_note(size: int) -> object:
            try:
                return allocate(size)
            except MemoryError as error:
                failures.append(error)
                raise

        with self._cupy.cuda.using_allocator(allocate_or_note):
            result = sort(array)
        if failures:
            toolkit = self._runtime.runtimeGetVersion() // 1000
            raise MemoryError(
                f"the GPU has no room to sort {array.size:,} keys; use a smaller batch. CuPy 14.1 stops such "
                f'a sort before it starts: pip install "cupy-cuda{toolkit}x>=14.1,<14.3"'
            ) from failures[0]
        return result

    def _pinned(self, size: int) -> np.ndarray:
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(size), np.uint8, size)

    def _upload(self, staging: np.ndarray, target: "CupyArray") -> "Event":
        """Start the copy. Nobody else has `staging`, and it is not let go before the copy ends."""
        target.data.copy_from_host_async(CPU.address(staging), staging.nbytes)
        count("uploads")
        event = self._event_now()
        self._held.append((event, staging))
        return event

    def put(self, array: np.ndarray) -> Array:
        if _thread.gpu is not self:
            return self.call(self.put, array)
        array = CPU.contiguous(array)
        out = self.rows(array.shape, array.dtype)
        source = array.reshape(-1).view(np.uint8)
        target = out.reshape(-1).view(np.uint8)
        pieces: list[Event] = []
        for start in range(0, len(source), STAGING_BYTES):
            if len(pieces) >= _PIECES_IN_FLIGHT:
                count("reads")
                pieces[-_PIECES_IN_FLIGHT].synchronize()
                self._let_go()
            # Even from the caller's own pinned memory, which the caller may fill again at once.
            piece = source[start : start + STAGING_BYTES]
            staging = self._pinned(len(piece))
            staging[:] = piece
            pieces.append(self._upload(staging, target[start:]))
        return out

    def put_together(self, arrays: Sequence[np.ndarray], dtypes: Sequence[DTypeLike]) -> list[Array]:
        if _thread.gpu is not self:
            return self.call(self.put_together, arrays, dtypes)
        staging, spans = packed(arrays, dtypes, self._pinned)
        block = self.rows(staging.shape, np.uint8)
        self._upload(staging, block)
        return [block[span].view(dtype) for dtype, span in zip(dtypes, spans)]

    def fetch(self, array: "CupyArray") -> np.ndarray:
        return self.call(array.get)

    def rows(
        self, shape: tuple[int, ...], dtype: DTypeLike, *, zeroed: bool = False, sparse: bool = False
    ) -> Array:
        try:
            return self.call(self._cupy.zeros if zeroed else self._cupy.ndarray, shape, dtype)
        except MemoryError as error:
            size = format_bytes(math.prod(shape) * np.dtype(dtype).itemsize)
            raise MemoryError(f"the GPU has no room for an array of {size}") from error

    def address(self, array: "CupyArray") -> int:
        return array.data.ptr

    def prepare(
        self, kernel: ItemKernel, items: int, *arguments: object, lanes: int = 1, work: int = 0
    ) -> Launch:
        if _thread.gpu is not self:
            launch = self.call(self.prepare, kernel, items, *arguments, lanes=lanes)
            return functools.partial(self.call, launch)
        if not items:  # A grid of no blocks is an invalid launch.
            return no_launch
        if self._several_streams:
            _thread.used.append(arguments)
        count("launches")
        stream = self._cupy.cuda.get_current_stream()
        return self._launcher.prepare(kernel, items, arguments, lanes, stream.ptr)
