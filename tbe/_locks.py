"""A lock that survives a fork."""

import os
import threading


class ProcessLock:
    """`with lock():` excludes other threads. A forked child gets its own, never one left held."""

    def __init__(self) -> None:
        self._by_process: dict[int, threading.RLock] = {}

    def __call__(self) -> threading.RLock:
        process = os.getpid()
        return self._by_process.get(process) or self._by_process.setdefault(process, threading.RLock())
