"""A pool of plain Python threads for kernels that release the GIL.

Every thread makes the same kernel calls, and the kernels claim their work from shared counters.
The caller works too, so a job is done even if no worker ever wakes. Numba's `prange` is avoided:
its threading layers fight BLAS for the cores, and abort after a fork or under two Python threads.
"""

import contextlib
import ctypes
import operator
import os
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

# A kernel and its arguments; it is called as kernel(thread, threads, *arguments).
Call = tuple[Callable[..., Any], tuple[Any, ...]]

# Waking a worker costs tens of microseconds, so each must have about this many bytes to move.
BYTES_PER_THREAD = 1 << 20
_PATIENCE = 2e-4  # seconds; a chunk takes less, unless its thread has lost its core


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
    """One `run`. A worker holds its seat's lock while it works; the caller ends by taking all."""

    def __init__(self, calls: Sequence[Call], threads: int) -> None:
        self.calls = calls
        self.seats = [threading.RLock() for _ in range(threads)]
        self.helpers = [0] * threads  # the system's id of the thread in each seat
        self.error: BaseException | None = None

    def work(self, thread: int) -> None:
        calls, threads = self.calls, len(self.seats)
        # Threads start on different calls, so they seldom want the GIL at the same moment.
        first = thread * len(calls) // threads
        for kernel, arguments in (*calls[first:], *calls[:first]):
            kernel(thread, threads, *arguments)

    def help(self, thread: int) -> None:
        self.helpers[thread] = threading.current_thread().native_id or 0
        if self.seats[thread].acquire(blocking=False):
            try:
                self.work(thread)
            except BaseException as error:
                self.error = error
            finally:
                self.seats[thread].release()

    def finish(self) -> None:
        self.work(0)
        for thread, seat in enumerate(self.seats):
            if not seat.acquire(timeout=_PATIENCE):
                _pool.lend_core(self.helpers[thread])
                seat.acquire()
        self.calls = ()  # a worker that wakes late must not keep the arrays alive


# PyDLL keeps the GIL during the call.
_current_core = getattr(ctypes.PyDLL(None), "sched_getcpu", None) if sys.platform == "linux" else None


class _Pool:
    def __init__(self) -> None:
        self.invitations: queue.SimpleQueue[tuple[_Job, int]] = queue.SimpleQueue()
        self.workers: list[threading.Thread] = []
        self.avoided: int | None = None

    def invite(self, job: _Job) -> None:
        while len(self.workers) < len(job.seats) - 1:
            worker = threading.Thread(target=self._serve, name="jagged-worker", daemon=True)
            try:
                worker.start()
            except RuntimeError:  # out of threads, or shutting down: the caller does the work
                break
            self.workers.append(worker)
            self.avoided = None
        self._avoid_callers_core()
        for thread in range(1, min(len(job.seats), len(self.workers) + 1)):
            self.invitations.put((job, thread))

    def _avoid_callers_core(self) -> None:
        """Linux wakes a thread on its waker's core if the others look busy, as when BLAS threads spin."""
        if _current_core is not None and (core := _current_core()) != self.avoided:
            self.avoided = core
            with contextlib.suppress(OSError):
                others = os.sched_getaffinity(0) - {core}
                for worker in self.workers if others else ():
                    os.sched_setaffinity(worker.native_id or 0, others)

    def lend_core(self, worker: int) -> None:
        """Let a straggler finish on the core of the caller, which is about to sleep."""
        if _current_core is not None:
            self.avoided = None
            with contextlib.suppress(OSError):
                os.sched_setaffinity(worker, {_current_core()})

    def _serve(self) -> None:
        while True:
            _Job.help(*self.invitations.get())


_pool = _Pool()


def _forget_workers() -> None:
    global _pool
    _pool = _Pool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


def run(calls: Sequence[Call], threads: int) -> None:
    """Make each call on `threads` threads, and return when all the work is done."""
    if threads == 1 and len(calls) == 1:
        kernel, arguments = calls[0]
        kernel(0, 1, *arguments)
        return
    job = _Job(calls, threads)
    try:
        _pool.invite(job)
        job.finish()
    except KeyboardInterrupt:
        job.finish()  # never leave an update half applied, or workers on freed memory
        raise
    if job.error is not None:
        raise job.error
