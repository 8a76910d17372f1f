"""All that is asked of MPI: agreeing that all is well, and exchanging buffers.

Every exchange, and every step, follows an agreement within one `Commit`. So wherever Python code can
raise, even in a signal handler, the next thing that the other ranks do is to agree. The rank that failed
meets them there with its error, and all raise it.
"""

import collections
import contextlib
import itertools
import operator
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from jagged.backend.runtime.commit import Commit

if TYPE_CHECKING:
    from mpi4py import MPI

Result = TypeVar("Result")

_FACTS = 5
# Freeing a communicator is collective, so the garbage collector only lists it here, by its token.
_dropped: dict[str, "MPI.Comm"] = {}


class Message(NamedTuple):
    """An all-to-all of consecutive blocks, with their sizes in elements."""

    send: np.ndarray
    sent: Sequence[int]
    into: np.ndarray
    got: Sequence[int]


def _mpi() -> ModuleType:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second when it finds no MPI library
        raise ImportError(
            "tbe.distributed needs mpi4py and an MPI library: pip install mpi4py (the extra 'mpi'), "
            "and pip install mpich if the machine has no MPI"
        ) from error
    return MPI


def _portable(error: BaseException, rank: int) -> BaseException:
    """The same error as the nearest built-in type that takes a plain message."""
    kind = next(
        kind
        for kind in type(error).__mro__
        if kind.__module__ == "builtins" and "Unicode" not in kind.__name__ and "Group" not in kind.__name__
    )
    if isinstance(error, OSError) and isinstance(error.errno, int):
        path = os.fspath(error.filename) if isinstance(error.filename, str | os.PathLike) else None
        return kind(error.errno, f"rank {rank}: {error.strerror}", path)
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return kind(error.code)
    return kind(f"rank {rank}: {error.args[0] if kind is KeyError and error.args else error}")


class Ranks:
    """A private copy of a communicator, so that the program's own messages never meet these."""

    def __init__(self, comm: "MPI.Intracomm") -> None:
        self._mpi = mpi = _mpi()
        if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
            raise TypeError(f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, got {comm!r}")
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.bytes_sent = 0  # of ids, rows and gradients, to other ranks
        self._comm = comm.Dup()
        self._types = {2: mpi.UINT16_T, 4: mpi.UINT32_T, 8: mpi.UINT64_T}  # bits are moved, never added
        self._requests: list[MPI.Request] = []  # of exchanges in the background; none outlives its call
        self._expected = False  # whether the other ranks will wait for another agreement in this call
        self.turn, self._in_call = threading.RLock(), threading.Lock()

        dropped = {token for token, old in _dropped.copy().items() if old.Get_size() == self.size}
        tokens, everyones = zip(*self._comm.allgather((secrets.token_hex(8), dropped)))
        for token in sorted(set.intersection(*everyones)):  # all their ranks are here
            _dropped.pop(token).Free()
        self._when_dropped = weakref.finalize(self, _dropped.__setitem__, tokens[0], self._comm)

    def close(self) -> None:
        with self.turn:
            if self._when_dropped.alive:
                self._when_dropped.detach()
                self._comm.Free()

    @property
    def closed(self) -> bool:
        return not self._when_dropped.alive

    def together(self, call: Callable[[], Result]) -> Result:
        """Make a call on every rank. What it raises on one, it raises on all."""
        with self.turn:
            if self.closed:
                raise ValueError("this sharded collection has been closed")
            if self._in_call.locked():
                raise RuntimeError(
                    "a signal handler cannot use a sharded collection that is in mid-call; "
                    "set a flag, and act on it between steps"
                )
            with self._in_call:
                if self._expected:  # a second interrupt cut the report of the first
                    with contextlib.suppress(InterruptedError):
                        self._agree((), Commit(), InterruptedError("the call was interrupted"))
                try:
                    self._expected = True
                    result, last = call(), Commit()
                    last.calls += self._ending()
                    self.agree(then=last)
                    return result
                except BaseException as error:
                    if self._expected:
                        self._agree((), Commit(), error)
                    raise

    def _ending(self) -> list[Callable[[], object]]:
        wait = partial(self._mpi.Request.Waitall, self._requests)
        return [wait, self._requests.clear, partial(setattr, self, "_expected", False)]

    def _agree(self, facts: Sequence[int], then: Commit, error: BaseException | None) -> np.ndarray:
        mine, everyone = np.zeros(1 + _FACTS, np.int64), np.empty((self.size, 1 + _FACTS), np.int64)
        mine[: 1 + len(facts)] = error is not None, *facts
        errors: list[list[BaseException | None]] = []
        report = None if error is None else _portable(error, self.rank)
        share = partial(errors.extend, map(self._comm.allgather, [report]))
        # Iterators make an `if` that runs no Python: these calls are made only if some rank has failed.
        failed = iter(partial(any, everyone[:, 0].data), None)
        instead: list[Callable[[], object]] = [then.calls.clear, share, *self._ending()]
        commit = Commit()
        commit.add(self._comm.Allgather, mine, everyone)
        commit.add(collections.deque, map(operator.call, itertools.compress(instead, failed)), 0)
        commit.add(then.results.extend, map(operator.call, then.calls))
        commit.run()
        if errors and error is None:
            raise next(found for found in errors[0] if found is not None)
        if error is not None and report is not None:  # a program's own type stays, so that it can be caught
            if isinstance(error, Exception) and type(error).__module__ == "builtins":
                raise report from error
            raise error
        then.calls.clear()
        then.run()  # what is left is to raise what its calls reported
        return everyone

    def agree(self, *facts: int, then: Commit | None = None) -> list[list[int]]:
        """Run `then` unless a rank has failed, and give each fact as every rank has it."""
        return self._agree(facts, then or Commit(), None)[:, 1 : 1 + len(facts)].T.tolist()

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value. It pickles, so it serves construction, checkpoints and warnings only."""
        values: list[list[Result]] = []
        commit = Commit()
        commit.add(values.extend, map(self._comm.allgather, [value]))
        self.agree(then=commit)
        return values[0]

    def on_this_machine(self) -> int:
        """How many ranks share this rank's memory."""
        names = self.gather(self._mpi.Get_processor_name())
        return names.count(names[self.rank])

    def _buffer(self, array: np.ndarray, sizes: Sequence[int], own: bool) -> list[object]:
        if array.size >= 2**31 and self._mpi.Get_version() < (4, 0):
            raise ValueError(f"an exchange of {array.size} numbers is past the limit of MPI before version 4")
        counts, starts = list(sizes), [0, *itertools.accumulate(sizes[:-1])]
        counts[self.rank] *= own
        return [array.reshape(-1).view(np.uint8), (counts, starts), self._types[array.itemsize]]

    def exchange(
        self, messages: Sequence[Message], *, own: bool = True, wait: bool = True, counted: bool = True,
        then: Callable[[], object] = tuple,
    ) -> None:  # fmt: skip
        """Without `own`, a rank's block for itself is not copied. Without `wait`, it ends with the call."""
        commit = Commit()
        for send, sent, into, got in messages:
            buffers = self._buffer(send, sent, own), self._buffer(into, got, own)
            if wait:
                commit.add(self._comm.Alltoallv, *buffers)
            else:
                commit.add(self._requests.extend, itertools.starmap(self._comm.Ialltoallv, [buffers]))
            self.bytes_sent += counted * send.itemsize * (sum(sent) - sent[self.rank])
        commit.add(then)
        self.agree(then=commit)
