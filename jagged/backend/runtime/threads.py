"""A pool of plain Python threads for kernels that release the GIL.

Every thread makes the same kernel calls, and the kernels claim their work from shared counters.
The caller works too, so a job is done even if no worker ever wakes. Numba's `prange` is avoided:
its threading layers fight BLAS for the cores, and abort after a fork or under two Python threads.
"""

from __future__ import annotations

import contextlib
import ctypes
import operator
import os
import queue
import sys
import threading
from collections.abc import Callable, Hashable, Sequence

from jagged.backend.compiler.numba_internals import entry_point
from jagged.backend.kernels import cpu_kernel
from jagged.backend.runtime.cores import default_threads
from jagged.backend.runtime.signals import signals_held

# A kernel and its arguments. It is called as kernel(thread, threads, *arguments).
Call = tuple[Callable[..., object], tuple[object, ...]]

# Waking a worker costs tens of microseconds, so each must have about this many bytes to move.
BYTES_PER_THREAD = 1 << 20
_PATIENCE = 200e-6  # seconds; a chunk takes less, unless its thread has lost its core
_current_core = ctypes.PyDLL(None).sched_getcpu if sys.platform == "linux" else None
_limit: int | None = None  # until it is set or first needed


def get_num_threads() -> int:
    """The most threads that one CPU call uses."""
    global _limit
    if _limit is None:
        _limit = default_threads()
    return _limit


def set_num_threads(n: int) -> None:
    """Let one CPU call use at most `n` threads. Results are the same bits at any `n`."""
    global _limit
    if operator.index(n) < 1:
        raise ValueError(f"the number of threads must be at least 1, got {n}")
    _limit = operator.index(n)


def threads_for(work: int) -> int:
    """How many threads are worth waking for a job that moves `work` bytes."""
    worthwhile = work // BYTES_PER_THREAD
    if worthwhile < 2:
        return 1
    # Wake-ups are serial, so past a few threads the best count grows with the work's square root.
    return min(get_num_threads(), worthwhile, int(4 * worthwhile**0.5))


class DirectKernel:
    """A CPU kernel for small jobs, where Numba takes longer to type the arguments than the kernel runs.

    The caller names a `variant` instead, which must differ whenever the arguments' types do.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        self._kernel = cpu_kernel(function)
        self._variants: dict[Hashable, Callable[..., object]] = {}

    def call(self, variant: Hashable, *arguments: object) -> Call:
        """A call for `run`, already compiled."""
        compiled = self._variants.get(variant)
        if compiled is None:
            compiled = self._variants[variant] = entry_point(self._kernel, (0, 1, *arguments))
        return compiled, arguments


class _Job:
    """Calls that the caller and some workers all make."""

    def __init__(self, calls: Sequence[Call], threads: int) -> None:
        self.calls = calls
        self.threads = threads
        self.joined: list[tuple[_Worker, threading.Lock]] = []  # each lock is held until its worker is done
        self.error: BaseException | None = None

    def work(self, thread: int) -> None:
        calls = self.calls
        # Threads start on different calls, so they seldom want the GIL at the same moment.
        first = thread * len(calls) // self.threads
        try:
            for kernel, arguments in (*calls[first:], *calls[:first]):
                kernel(thread, self.threads, *arguments)
        except BaseException as error:
            self.error = error


class _Worker:
    def __init__(self) -> None:
        self.invitations: queue.SimpleQueue[tuple[_Job, int]] = queue.SimpleQueue()
        self._creator = threading.get_native_id()
        thread = threading.Thread(target=self._serve, name="jagged-worker", daemon=True)
        thread.start()
        self._id = thread.native_id or 0
        if self._id == self._creator:
            raise RuntimeError("threads are greenlets here, as under gevent")

    def _serve(self) -> None:
        while threading.get_native_id() != self._creator:
            job, thread = self.invitations.get()
            with (working := threading.Lock()):
                job.joined.append((self, working))
                job.work(thread)

    def move_to(self, cores: set[int]) -> None:
        with contextlib.suppress(OSError):  # A sandbox may forbid it, which only costs time.
            os.sched_setaffinity(self._id, cores)


class _Pool:
    def __init__(self) -> None:
        self.workers: list[_Worker] = []
        self.avoided_core: int | None = None

    def ready(self, count: int) -> list[_Worker]:
        """Up to `count` workers, kept off the caller's core."""
        if len(self.workers) < count:
            self.avoided_core = None
            # If the process is out of threads, or shutting down, the caller works alone.
            with contextlib.suppress(RuntimeError):
                while len(self.workers) < count:
                    self.workers.append(_Worker())
        # Linux wakes a thread on its waker's core if the others look busy, as when BLAS threads spin.
        if _current_core and (core := _current_core()) != self.avoided_core:
            self.avoided_core = core
            if other_cores := os.sched_getaffinity(0) - {core}:
                for worker in self.workers:
                    worker.move_to(other_cores)
        return self.workers[:count]

    def wait_for(self, worker: _Worker, working: threading.Lock) -> None:
        if working.acquire(timeout=_PATIENCE):
            return
        # The worker has lost its core. Lend it this one, which is about to fall idle.
        if _current_core:
            worker.move_to({max(_current_core(), 0)})
            self.avoided_core = None
        working.acquire()


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.workers.clear)


def run(calls: Sequence[Call], threads: int) -> None:
    """Make each call on `threads` threads, and return when all are done."""
    if threads == 1:
        for kernel, arguments in calls:
            kernel(0, 1, *arguments)
        return
    # If Ctrl-C ended the wait, workers would go on writing to memory that the caller had freed.
    with signals_held():
        job = _Job(calls, threads)
        for thread, worker in enumerate(_pool.ready(threads - 1), 1):
            worker.invitations.put((job, thread))
        job.work(0)
        job.calls = []  # A worker that wakes late now finds nothing to do, and keeps no array alive.
        for worker, working in job.joined:
            _pool.wait_for(worker, working)
    if job.error is not None:
        raise job.error
