"""All that is asked of MPI: agreeing that all is well, and exchanging buffers.

Every exchange, and the writes of every step, come straight after an agreement. So wherever one rank may
raise, the next thing that the others do is to agree. The rank that failed meets them there with its
error, and all raise it.
"""

from __future__ import annotations

import _signal  # as `signal`, but without its slow conversions to enums
import contextlib
import itertools
import os
import secrets
import threading
import weakref
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np

from jagged.backend.runtime.signals import signals_held

if TYPE_CHECKING:
    from mpi4py import MPI

Value = TypeVar("Value")

# All agreements have one size, so that a rank that has failed can join any of them.
_MOST_FACTS = 4
# Freeing a communicator is collective, so the garbage collector only lists it here, by its token.
_dropped: dict[str, MPI.Comm] = {}


class Message(NamedTuple):
    """An all-to-all. Each array has a block for each rank, and the sizes are in elements."""

    outgoing: np.ndarray
    outgoing_sizes: Sequence[int]
    incoming: np.ndarray
    incoming_sizes: Sequence[int]


def _import_mpi() -> ModuleType:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second when it finds no MPI library
        raise ImportError(
            "tbe.distributed needs mpi4py and an MPI library: pip install mpi4py (the extra 'mpi'), "
            "and pip install mpich if the machine has no MPI"
        ) from error
    return MPI


def _portable(error: BaseException, rank: int) -> BaseException:
    """The same error as the nearest built-in type that takes a plain message, so that it can be pickled."""
    kind: Any = next(
        kind
        for kind in type(error).__mro__
        if kind.__module__ == "builtins" and not issubclass(kind, UnicodeError | BaseExceptionGroup)
    )
    if isinstance(error, OSError) and isinstance(error.errno, int):
        path = os.fspath(error.filename) if isinstance(error.filename, str | os.PathLike) else None
        return kind(error.errno, f"rank {rank}: {error.strerror}", path)
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return kind(error.code)
    return kind(f"rank {rank}: {error.args[0] if kind is KeyError and error.args else error}")


class Ranks:
    """A private copy of a communicator, so that the program's own messages never meet these."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._mpi = _import_mpi()
        if not isinstance(comm, self._mpi.Intracomm) or comm == self._mpi.COMM_NULL:
            raise TypeError(f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, got {comm!r}")
        self.rank = comm.Get_rank()
        self.size = comm.Get_size()
        self.bytes_sent = 0  # of ids, rows and gradients, to other ranks
        self.turn = threading.RLock()  # One thread at a time makes a call.
        self._requests: list[MPI.Request] = []  # exchanges in the background; none outlives its call
        self._failure: Literal["here", "elsewhere"] | None = None  # in this call, once all have heard of it

        dropped = {token for token, old in _dropped.copy().items() if old.Get_size() == self.size}
        with self._no_signal_handlers():
            self._comm = comm.Dup()
            for token in sorted(set.intersection(*self._comm.allgather(dropped))):
                _dropped.pop(token).Free()
            token = self._comm.bcast(secrets.token_hex(8))
        self._when_dropped = weakref.finalize(self, _dropped.__setitem__, token, self._comm)

    @property
    def closed(self) -> bool:
        return not self._when_dropped.alive

    def close(self) -> None:
        if self._when_dropped.detach():
            self._comm.Free()

    @contextlib.contextmanager
    def _no_signal_handlers(self) -> Iterator[None]:
        """Handlers run after the block, since one that raised in it would leave the other ranks waiting.

        Ctrl-C cannot be put off so: this rank may be waiting for one that Ctrl-C has stopped already.
        It kills the process instead, and mpiexec then ends the job.
        """
        ctrl_c_raises = _signal.getsignal(_signal.SIGINT) is _signal.default_int_handler
        with signals_held():  # It puts the handlers back at its end.
            if ctrl_c_raises and self.size > 1:
                with contextlib.suppress(ValueError):  # Only the main thread may set a handler.
                    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
            yield

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block that every rank runs. What it raises on one rank, it raises on all."""
        with self._no_signal_handlers(), self.turn:
            if self.closed:
                raise ValueError("this sharded collection has been closed")
            self._failure = None
            try:
                yield
                self.agree()
            except BaseException as error:
                self.share(error)
                if self._failure == "here" and type(error).__module__ == "builtins":
                    raise _portable(error, self.rank) from error
                raise  # A program's own type stays, so that the program can catch it.
            finally:
                self._mpi.Request.Waitall(self._requests)
                self._requests.clear()

    def share(self, error: BaseException) -> None:
        """Meet the other ranks at their next agreement with this error, unless they have heard of one."""
        if self._failure is None:
            self._failure = "here"
            self._gather_facts([], failed=True)
            self._comm.allgather(_portable(error, self.rank))

    def _gather_facts(self, facts: Sequence[int], failed: bool) -> list[list[int]]:
        own = np.zeros(1 + _MOST_FACTS, np.int64)
        own[0] = failed
        own[1 : 1 + len(facts)] = facts
        everyones = np.empty((self.size, len(own)), np.int64)
        self._comm.Allgather(own, everyones)
        return everyones.T[: 1 + len(facts)].tolist()

    def agree(self, *facts: int) -> list[list[int]]:
        """Raise the error of a rank that has failed. Otherwise return each fact, as every rank has it."""
        failed, *gathered = self._gather_facts(facts, failed=False)
        if any(failed):
            self._failure = "elsewhere"
            raise self._comm.allgather(None)[failed.index(True)]
        return gathered

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. It pickles, so it serves construction, checkpoints and warnings only."""
        self.agree()
        return self._comm.allgather(value)

    def on_any_rank(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether some rank has set it."""
        merged = np.array(flags, np.uint8)
        self.agree()
        self._comm.Allreduce(self._mpi.IN_PLACE, merged, self._mpi.BOR)
        return merged.astype(bool).tolist()

    def on_this_machine(self) -> int:
        """How many ranks share this rank's memory."""
        names = self.gather(self._mpi.Get_processor_name())
        return names.count(names[self.rank])

    def _buffer(self, array: np.ndarray, sizes: Sequence[int], copy_own: bool) -> list[object]:
        if array.size >= 2**31 and self._mpi.Get_version() < (4, 0):
            raise ValueError(f"an exchange of {array.size} numbers is past the limit of MPI before version 4")
        starts = [0, *itertools.accumulate(sizes[:-1])]
        counts = list(sizes)
        if not copy_own:
            counts[self.rank] = 0
        bits = {2: self._mpi.UINT16_T, 4: self._mpi.UINT32_T, 8: self._mpi.UINT64_T}  # MPI only moves them.
        return [array.reshape(-1).view(np.uint8), (counts, starts), bits[array.itemsize]]

    def exchange(
        self, *messages: Message, copy_own: bool = True, wait: bool = True, counted: bool = True
    ) -> None:
        """`copy_own` includes a rank's block for itself. Without `wait`, the exchange ends with the call."""
        sources = [self._buffer(m.outgoing, m.outgoing_sizes, copy_own) for m in messages]
        targets = [self._buffer(m.incoming, m.incoming_sizes, copy_own) for m in messages]
        self.agree()
        for source, target, (outgoing, sizes, _, _) in zip(sources, targets, messages):
            if wait:
                self._comm.Alltoallv(source, target)
            else:
                self._requests.append(self._comm.Ialltoallv(source, target))
            if counted:
                self.bytes_sent += outgoing.itemsize * (sum(sizes) - sizes[self.rank])
