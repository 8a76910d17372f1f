"""A seeded stream of random keys that branches, so that each child process gets a stream of its own.

A child process works on a copy of its parent's objects. With one seed, every worker of a data loader would
therefore draw the same numbers, and again in every epoch. So an object counts the copies that it gives to
children, and each copy mixes its number into its stream. A rerun counts alike, and so repeats every draw.
"""

import copy
import multiprocessing
import os
import secrets
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

from jagged._arguments import checked_integer
from jagged.pickling import PickledByName

_seeded: "weakref.WeakSet[Stream]" = weakref.WeakSet()


def _process_name() -> str:
    """The name of this process if it is a child, such as "Process-3", or else the empty string."""
    return multiprocessing.current_process().name if multiprocessing.parent_process() else ""


class Stream(PickledByName):
    """The base of a class that draws at random. Without a seed it has no state that a copy could repeat."""

    _rng: np.random.Generator | None
    _children = 0  # the copies that went to child processes
    _process: str | None = ""  # the process that the stream belongs to; None until a new branch first draws

    def __init__(self, seed: int | None) -> None:
        self._rng = None if seed is None else np.random.default_rng(checked_integer(seed, "seed", 0, 2**128))
        self._process = _process_name()
        self._follow_into_children()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._follow_into_children()

    def _follow_into_children(self) -> None:
        if self._rng is not None:
            _seeded.add(self)
            ForkingPickler.register(type(self), _reduce_for_child)

    def _branch(self, *label: int) -> None:
        """Go on with a new stream, which depends on the label and on where the old one stood."""
        assert self._rng is not None
        self._rng = np.random.default_rng([self._rng.bit_generator.state["state"]["state"], *label])
        self._children = 0
        self._process = None

    def _next_key(self) -> int:
        """63 random bits."""
        if self._rng is None:
            return secrets.randbits(63)
        here = _process_name()
        if here and self._process not in (here, None):
            # Nobody numbered this copy: the child read it from a file, or built it while importing a module.
            self._branch(0, *here.encode())
        self._process = here
        return int(self._rng.integers(2**63))


def _reduce_for_child(stream: Stream) -> Any:
    """How `multiprocessing` pickles a stream, for a process that it spawns or for a task of a pool."""
    stream._children += 1
    child = copy.copy(stream)
    child._branch(stream._children)
    return child.__reduce_ex__(2)


def _count_fork() -> None:
    for stream in list(_seeded):
        stream._children += 1


def _branch_after_fork() -> None:
    for stream in list(_seeded):
        stream._branch(stream._children)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork, after_in_child=_branch_after_fork)
