"""A pool of threads for kernels that release the GIL. `jobs.py` has its compiled half.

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
import time
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from jagged.backend.compiler.numba_internals import entry_point
from jagged.backend.kernels import threaded_kernel
from jagged.backend.runtime import jobs
from jagged.backend.runtime.cores import default_threads
from jagged.backend.runtime.signals import signals_held

# A `threaded_kernel`, and the arguments that follow its `thread` and `threads`.
Call = tuple[Callable[..., int], tuple[object, ...]]

# Handing a job over costs some microseconds, and waking a worker tens. So each must move this many bytes.
BYTES_PER_THREAD = 1 << 19
_MOST_WORKERS = 255
_USUAL_CALL_SIZE = 256  # int64s, of which an array takes seven or more
_RUN_NOW = np.empty(0, np.int64)  # Given this in place of room to store its call, a kernel simply runs.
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

    def __init__(self, function: Callable[..., None]) -> None:
        self._kernel = threaded_kernel(function)
        self._variants: dict[Hashable, Callable[..., int]] = {}

    def call(self, variant: Hashable, *arguments: object) -> Call:
        """A call for `run`, already compiled."""
        compiled = self._variants.get(variant)
        if compiled is None:
            compiled = self._variants[variant] = entry_point(self._kernel, (_RUN_NOW, arguments))
        return compiled, arguments


class _Worker:
    def __init__(self, mailbox: np.ndarray, thread: int) -> None:
        self.mailbox = mailbox
        self.alarms: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._creator = threading.get_native_id()
        running = threading.Thread(target=self._serve, args=[thread], name="jagged-worker", daemon=True)
        running.start()
        self._id = running.native_id or 0
        if self._id == self._creator:
            raise RuntimeError("threads are greenlets here, as under gevent")

    def _serve(self, thread: int) -> None:
        if threading.get_native_id() == self._creator:  # A greenlet would only block its creator.
            return
        while True:
            self.alarms.get()
            jobs.serve(self.mailbox, thread)

    def move_to(self, cores: set[int]) -> None:
        with contextlib.suppress(OSError):  # A sandbox may forbid it, which only costs time.
            os.sched_setaffinity(self._id, cores)


class _Pool:
    def __init__(self) -> None:
        self.workers: dict[int, _Worker] = {}  # by their rows of `mailboxes`, in order
        self.mailboxes = np.zeros((_MOST_WORKERS, 16), np.int64)  # far enough apart to share no cache line
        self.avoided_core: int | None = None

    def grow(self, count: int) -> None:
        """Start workers until there are `count`."""
        jobs.compile_kernels()
        # If the process is out of threads, or shutting down, the caller works alone.
        with contextlib.suppress(RuntimeError):
            for row in range(len(self.workers), min(count, _MOST_WORKERS)):
                # If two callers race to add a worker, the loser's is never woken.
                self.workers.setdefault(row, _Worker(self.mailboxes[row], thread=row + 1))
                self.avoided_core = None

    def run(self, job: np.ndarray, count: int) -> None:
        """Do a job together with up to `count` workers."""
        self._keep_workers_off_this_core()
        workers = list(self.workers.values())[:count]
        mailboxes = self.mailboxes[: len(workers)]
        # Only the first `lead` finds any work. Later ones just wait.
        try:
            for worker in workers:
                if jobs.invite(worker.mailbox, job):
                    worker.alarms.put(None)
            while (late := jobs.lead(mailboxes, job)) >= 0:
                self._wait_for(workers[late], job)
        except BaseException:  # Some libraries time a thread out by raising in it, with no signal.
            for worker in workers:
                worker.alarms.put(None)
            while jobs.lead(mailboxes, job) >= 0:
                pass
            raise

    def _keep_workers_off_this_core(self) -> None:
        """Linux wakes a thread on its waker's core if the others look busy, as when BLAS threads spin."""
        if _current_core and (core := _current_core()) != self.avoided_core:
            self.avoided_core = core
            if other_cores := os.sched_getaffinity(0) - {core}:
                for worker in list(self.workers.values()):
                    worker.move_to(other_cores)

    def _wait_for(self, worker: _Worker, job: np.ndarray) -> None:
        """A late worker may have lost its core. Lend it this one, and sleep until it is done."""
        if _current_core:
            worker.move_to({max(_current_core(), 0)})
            self.avoided_core = None
        while worker.mailbox[0] == -job.ctypes.data:
            time.sleep(50e-6)
        self._keep_workers_off_this_core()


_pool = _Pool()
if hasattr(os, "register_at_fork"):  # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def _new_job(calls: Sequence[Call], threads: int, call_size: int = _USUAL_CALL_SIZE) -> np.ndarray:
    job = np.empty(jobs.FIRST_CALL + len(calls) * call_size, np.int64)
    job[: jobs.FIRST_CALL] = threads, len(calls), call_size, False
    place = jobs.FIRST_CALL
    for kernel, arguments in calls:
        needed = kernel(job[place : place + call_size], arguments)
        if needed > call_size:
            return _new_job(calls, threads, needed)
        place += call_size
    return job


def run(calls: Sequence[Call], threads: int) -> None:
    """Make each call on `threads` threads, and return when all are done."""
    if threads == 1:
        for kernel, arguments in calls:
            kernel(_RUN_NOW, arguments)
        return
    job = _new_job(calls, threads)  # It holds only the addresses of arrays, which `calls` keeps alive.
    if len(_pool.workers) < threads - 1:
        _pool.grow(threads - 1)
    # If Ctrl-C ended the wait, workers would go on writing to memory that the caller had freed.
    with signals_held():
        _pool.run(job, threads - 1)
    if job[jobs.FAILED]:
        raise RuntimeError("a kernel raised an exception; after jagged.set_num_threads(1) it will be shown")
