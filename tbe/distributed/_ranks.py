"""All that is asked of MPI: exchanging buffers, and agreeing on whether a step went well."""

import builtins
import contextlib
import itertools
import os
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

_FACTS = 3
_PATIENCE = 5.0  # seconds that an exchange which nobody wants any more is given to finish
_abandoned: list[Any] = []  # requests that never finished; MPI may still write to their buffers


def _mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:  # mpi4py raises the second when it finds no MPI library
        raise ImportError(
            "tbe.distributed needs mpi4py and an MPI library: pip install mpi4py (the extra 'mpi'), "
            "and pip install mpich if the machine has no MPI"
        ) from error
    return MPI


def _portable(error: Exception) -> tuple[str, str]:
    """The nearest built-in type that takes a plain message, and the message."""
    kind = next(
        kind
        for kind in type(error).__mro__
        if kind.__module__ == "builtins"
        and not kind.__name__.startswith(("Unicode", "Base", "ExceptionGroup"))
    )
    return kind.__name__, str(error.args[0] if kind is KeyError and error.args else error)


def _release(mpi: Any, process: int, comms: Sequence[Any], requests: list[Any]) -> None:
    if os.getpid() != process or mpi.Is_finalized():
        return
    deadline = time.monotonic() + _PATIENCE
    while not mpi.Request.Testall(requests):
        if time.monotonic() > deadline:
            _abandoned.append(requests)
            return
    for comm in comms:
        comm.Free()


class Ranks:
    """Private copies of a communicator, so that the program's own messages never meet these."""

    def __init__(self, comm: Any) -> None:
        self._mpi = mpi = _mpi()
        if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
            raise TypeError(f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, got {comm!r}")
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._comm, self._background = comm.Dup(), comm.Dup()
        self._types = {2: mpi.UINT16_T, 4: mpi.UINT32_T, 8: mpi.UINT64_T}  # bits are moved, never added
        self._requests: list[Any] = []  # they keep their buffers alive
        weakref.finalize(self, _release, mpi, os.getpid(), (self._comm, self._background), self._requests)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. It pickles, so it serves construction, checkpoints and errors only."""
        return self._comm.allgather(value)

    def on_this_machine(self) -> int:
        """How many ranks share this rank's memory."""
        names = self.gather(self._mpi.Get_processor_name())
        return names.count(names[self.rank])

    def agree(self, error: Exception | None, facts: Sequence[int] = ()) -> list[tuple[int, ...]]:
        """Raise on every rank if any has an error. Otherwise give each fact, as every rank has it."""
        mine, everyone = np.zeros(1 + _FACTS, np.int64), np.empty((self.size, 1 + _FACTS), np.int64)
        mine[: 1 + len(facts)] = error is not None, *facts
        self._comm.Allgather(mine, everyone)
        failed, *columns = zip(*everyone.tolist())
        if any(failed):
            rank = self.rank if error is not None else failed.index(1)
            kind, message = self.gather(None if error is None else _portable(error))[rank]
            raise getattr(builtins, kind)(f"rank {rank}: {message}") from error
        return columns[: len(facts)]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all. It must not communicate."""
        try:
            yield
        except Exception as error:
            self.agree(error)
        self.agree(None)

    def _message(self, array: np.ndarray, counts: Sequence[int], skip_own: bool) -> list[Any]:
        counts, starts = list(counts), [0, *itertools.accumulate(counts[:-1])]
        if skip_own:
            counts[self.rank] = 0
        return [array.reshape(-1).view(np.uint8), (counts, starts), self._types[array.itemsize]]

    def exchange(self, send: np.ndarray, sent: Sequence[int], into: np.ndarray, got: Sequence[int]) -> None:
        """All-to-all of consecutive blocks of those sizes. A rank's block for itself is not copied."""
        self._comm.Alltoallv(self._message(send, sent, True), self._message(into, got, True))

    def start(self, send: np.ndarray, sent: Sequence[int], into: np.ndarray, got: Sequence[int]) -> Any:
        """Begin an all-to-all, own block included, and return the request to `Wait` on."""
        request = self._background.Ialltoallv(
            self._message(send, sent, False), self._message(into, got, False)
        )
        self._requests[:] = [*filter(None, self._requests), request]
        return request
