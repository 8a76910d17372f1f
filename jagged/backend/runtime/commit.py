"""Writes that happen together or not at all.

Python runs signal handlers, and so raises KeyboardInterrupt, only between two of its own
instructions. A commit is a list of calls into C, such as compiled kernels and `setattr`, and one
instruction makes them all. So no handler can cut it in two, or see it half done.
"""

import operator
from collections.abc import Callable
from functools import partial


class Commit:
    """Do all that can fail while building it. Until `run`, nothing has changed."""

    __slots__ = ("afterwards", "calls", "kept", "results")

    def __init__(self) -> None:
        self.calls: list[Callable[[], object]] = []  # none may run Python code
        self.results: list[object] = []  # of the calls
        self.afterwards: list[Callable[[], None]] = []  # these raise what a worker or a driver reported
        self.kept: list[object] = []  # arrays of which kernels have only the address

    def add(self, function: Callable[..., object], *arguments: object) -> None:
        self.calls.append(partial(function, *arguments))

    def run(self) -> None:
        self.results += map(operator.call, self.calls)
        for check in self.afterwards:
            check()
        self.afterwards.clear()  # they may refer to this commit, and would keep its arrays alive
