"""A lock that a fork waits for, so that the child never inherits half a step."""

from __future__ import annotations

import os
import threading
import weakref

import jagged.backend.compiler.numba_internals  # noqa: F401  (it must register for forks first: see below)

_locks: weakref.WeakValueDictionary[int, threading.RLock] = weakref.WeakValueDictionary()
_forking = threading.local()


def fork_safe_lock() -> threading.RLock:
    """A reentrant lock that no other thread holds while the process forks."""
    lock = threading.RLock()
    _locks[id(lock)] = lock
    return lock


def _acquire_all() -> None:
    _forking.held = []
    for reference in _locks.valuerefs():
        if (lock := reference()) is not None:
            lock.acquire()
            _forking.held.append(lock)


def _release_all() -> None:
    """A child keeps the id of the thread that forked, so it may release these too."""
    while _forking.held:
        _forking.held.pop().release()


# Handlers registered later run earlier, so a writer that is compiling can still take Numba's lock.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire_all, after_in_parent=_release_all, after_in_child=_release_all)
