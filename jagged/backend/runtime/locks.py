"""A lock that survives a fork."""

import os
import threading
import weakref

import jagged.backend.compiler.numba_internals  # noqa: F401  (it must register for forks first: see below)


class ProcessLock:
    """`with lock():` excludes other threads. A forked child gets its own, never one left held."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        process = os.getpid()
        return self._by_process.get(process) or self._by_process.setdefault(process, threading.RLock())


_write_locks: "weakref.WeakValueDictionary[int, ProcessLock]" = weakref.WeakValueDictionary()
_forking = threading.local()


class WriteLock(ProcessLock):
    """A fork waits for this lock, so that the child never inherits half a step."""

    def __init__(self) -> None:
        super().__init__()
        _write_locks[id(self)] = self


def _hold_writers() -> None:
    _forking.held = []
    for reference in _write_locks.valuerefs():
        if (lock := reference()) is not None:
            lock().acquire()
            _forking.held.append(lock())


def _release_writers() -> None:
    while _forking.held:
        _forking.held.pop().release()


# Handlers registered later run earlier, so a writer that is compiling can still take Numba's lock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_writers, after_in_parent=_release_writers)
