"""A pool of plain Python threads for kernels that release the GIL.

Every thread makes the same kernel calls, and the kernels claim their work from shared counters.
The caller works too, so a job is done even if no worker ever wakes. Numba's `prange` is avoided:
its threading layers fight BLAS for the cores, and abort after a fork or under two Python threads.
"""

import _thread
import collections
import contextlib
import ctypes
import itertools
import operator
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import BuiltinFunctionType

from jagged.backend.caller import best_effort
from jagged.backend.runtime.commit import Commit

# A kernel and its arguments; it is called as kernel(thread, threads, *arguments).
Call = tuple[Callable[..., object], tuple[object, ...]]

# Waking a worker costs tens of microseconds, so each must have about this many bytes to move.
BYTES_PER_THREAD = 1 << 20
_PATIENCE = 200  # microseconds; a chunk takes less, unless its thread has lost its core

# The locks of Python's C API. Unlike with `threading.Lock`, waiting for them runs no signal handler.
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))
_free = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)(("PyThread_free_lock", ctypes.pythonapi))
_acquire = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_longlong, ctypes.c_int)(
    ("PyThread_acquire_lock_timed", ctypes.pythonapi)
)
_ACQUIRED, _FOREVER = 1, -1
_linux = ctypes.PyDLL(None) if sys.platform == "linux" else None  # PyDLL keeps the GIL during a call


def _default_threads() -> int:
    setting = os.environ.get("NUMBA_NUM_THREADS", "")
    if setting.isdigit() and int(setting) > 0:
        return int(setting)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


_limit = _default_threads()


def get_num_threads() -> int:
    """The most threads that one CPU call uses."""
    return _limit


def set_num_threads(n: int) -> None:
    """Let one CPU call use at most `n` threads. Results are the same bits at any `n`."""
    global _limit
    if operator.index(n) < 1:
        raise ValueError(f"the number of threads must be at least 1, got {n}")
    _limit = operator.index(n)


def threads_for(work: int) -> int:
    """How many threads are worth waking for a job that moves `work` bytes."""
    shares = work // BYTES_PER_THREAD
    if shares < 2:
        return 1
    # Wake-ups are serial, so past a few threads the best count grows with the work's square root.
    return min(_limit, shares, int(4 * shares**0.5))


class _Job:
    """Calls that the caller and some workers make. What the caller does is C calls alone: see `Commit`."""

    def __init__(self, calls: Sequence[Call], threads: int) -> None:
        self.calls, self.threads = list(calls), threads
        self.error: BaseException | None = None
        self.departures: list[Iterator[object]] = []  # running one to its end waits for a worker
        workers = enumerate(_pool.ready(threads - 1), 1)
        self.start: list[Callable[[], object]] = [partial(w.invitations.put, (self, i)) for i, w in workers]
        self.start += [partial(kernel, 0, threads, *arguments) for kernel, arguments in calls]
        # Once the calls are cleared, a worker that wakes late finds nothing to do, and keeps no array alive.
        closing = map(operator.call, [self.start.clear, self.calls.clear])
        waiting = itertools.chain.from_iterable(self.departures)
        self.finish: Callable[[], object] = partial(collections.deque, itertools.chain(closing, waiting), 0)

    def raise_error(self) -> None:
        if self.error is not None:
            raise self.error


class _Worker:
    def __init__(self) -> None:
        self.invitations: queue.SimpleQueue[tuple[_Job, int]] = queue.SimpleQueue()
        self._busy, self._creator = _new_lock(), threading.get_native_id()
        thread = threading.Thread(target=self._serve, name="jagged-worker", daemon=True)
        thread.start()
        self.id = thread.native_id or 0
        if self.id == self._creator:
            raise RuntimeError("threads are greenlets here, as under gevent")

    def _serve(self) -> None:
        while threading.get_native_id() != self._creator:
            self._help(*self.invitations.get())

    def _help(self, job: _Job, thread: int) -> None:
        _acquire(self._busy, _FOREVER, 0)
        job.departures.append(self._departure())
        calls = job.calls[:]
        # Threads start on different calls, so they seldom want the GIL at the same moment.
        first = thread * len(calls) // job.threads
        try:
            for kernel, arguments in (*calls[first:], *calls[:first]):
                kernel(thread, job.threads, *arguments)
        except BaseException as error:
            job.error = error
        finally:
            _release(self._busy)

    def _departure(self) -> Iterator[object]:
        """Wait until this worker is free. When patience runs out, lend it the sleeping caller's core."""
        timeouts: Iterator[object] = iter(partial(_acquire, self._busy, _PATIENCE, 0), _ACQUIRED)
        if _linux is not None:
            lend = partial(_linux.sched_setaffinity, self.id, ctypes.c_size_t(len(_pool.core)), _pool.core)
            forget = partial(setattr, _pool, "avoided", None)
            timeouts = zip(timeouts, iter(lend, ...), iter(forget, ...))
        return itertools.chain(timeouts, map(_release, [self._busy]))


class _Pool:
    def __init__(self) -> None:
        self.workers: list[_Worker] = []
        self.avoided: int | None = None
        self.core = b""  # the caller's, as a mask

    def ready(self, count: int) -> list[_Worker]:
        if len(self.workers) < count:
            self.avoided = None
            # Out of threads, or shutting down: the caller works alone.
            with contextlib.suppress(RuntimeError):
                while len(self.workers) < count:
                    self.workers.append(_Worker())
        # Linux wakes a thread on its waker's core if the others look busy, as when BLAS threads spin.
        if _linux is not None and (core := max(_linux.sched_getcpu(), 0)) != self.avoided:
            self.avoided, self.core = core, (1 << core).to_bytes(core // 64 * 8 + 8, "little")
            with best_effort():
                others = os.sched_getaffinity(0) - {core}
                for worker in self.workers if others else ():
                    os.sched_setaffinity(worker.id, others)
        return self.workers[:count]


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.workers.clear)


def run(calls: Sequence[Call], threads: int, commit: Commit | None = None) -> None:
    """Make each call on `threads` threads: now, or as part of `commit`.

    A kernel that joins a commit must return at once when told of 0 threads, which is how it gets compiled.
    """
    if threads == 1 and commit is None:
        for kernel, arguments in calls:
            kernel(0, 1, *arguments)
        return
    if commit is not None:
        for kernel, arguments in calls:
            if type(kernel) is not BuiltinFunctionType:  # which is compiled already
                kernel(0, 0, *arguments)
            if threads == 1:
                commit.calls.append(partial(kernel, 0, 1, *arguments))
    if threads == 1:
        return
    job = _Job(calls, threads)
    if commit is not None:
        commit.calls += [*job.start, job.finish]
        commit.afterwards.append(job.raise_error)
        return
    try:
        for call in job.start:
            call()
    finally:
        job.finish()  # whatever a signal handler raises, no worker is left on memory about to be freed
    job.raise_error()


def run_python(function: Callable[[], None], commit: Commit) -> None:
    """Make Python code part of `commit`. It runs on a thread of its own, where no signal handler does."""
    errors: list[BaseException] = []

    def run_and_release() -> None:
        try:
            function()
        except BaseException as error:
            errors.append(error)
        finally:
            _release(done)

    def raise_error() -> None:
        _free(done)
        if errors:
            raise errors[0]

    done = _new_lock()
    _acquire(done, _FOREVER, 0)
    commit.add(_thread.start_new_thread, run_and_release, ())
    commit.add(_acquire, done, _FOREVER, 0)
    commit.afterwards.append(raise_error)
