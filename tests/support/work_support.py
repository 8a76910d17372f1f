"""Measures of work that do not depend on a clock."""

import sys
import tracemalloc

import numpy as np


class Key(str):
    """Counts comparisons, which a scan of a tuple makes unseen by a profiler."""

    compared = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        Key.compared += 1
        return str.__eq__(self, other)


def work_of(call):
    """Calls, comparisons of `Key`s, and bytes allocated between calls."""
    calls = allocated = Key.compared = 0

    def observe(*_):
        nonlocal calls, allocated
        now, peak = tracemalloc.get_traced_memory()
        calls, allocated = calls + 1, allocated + peak - observe.last
        observe.last = now
        tracemalloc.reset_peak()

    observe.last = 0
    tracemalloc.start()
    sys.setprofile(observe)
    try:
        call()
    finally:
        sys.setprofile(None)
        tracemalloc.stop()
    return np.array([calls, Key.compared, allocated])
