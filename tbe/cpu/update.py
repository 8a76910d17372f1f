"""The fused step: find each row's run among the sorted pairs, sum it in registers, apply the rule once."""

import functools
from typing import NamedTuple

import numpy as np
from numba import uint64

from jagged.backend import rows
from jagged.backend.devices import CPU
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import DirectKernel, claim, inline
from jagged.backend.rows import Row
from jagged.backend.runtime import threads
from jagged.backend.runtime.commit import Commit
from optim._compiler import fusion as rules
from tbe._tables.plan import Plan, Step
from tbe.cpu.forward import ids_ahead
from tbe.cpu.group import Runs
from tbe.cpu.shares import BEGIN, CHUNK_CLAIMS, END, TABLE

# By a group's first table: what its last kernel was made for, and that kernel. A rule is slow to hash.
Kernels = dict[int, tuple[tuple[rules.RowStep, np.dtype, bool], DirectKernel]]

_ONE = np.float32(1)
_BYTES_PER_CLAIM = 1 << 18


class Sources(NamedTuple):
    """What the runs of a group of tables are summed from."""

    gradient: int  # an address
    limit: float


class Targets(NamedTuple):
    """The group's tables, and what their rule is told."""

    first: int
    end: int
    tables: Array
    t: int
    numbers: tuple[np.float32, ...]


@inline
def _row(runs: Runs, i: int) -> int:
    return runs.keys[uint64(i)] >> (runs.shift & 63)


@functools.cache
def _kernel(how: rules.RowStep, gradient_dtype: np.dtype, clamped: bool) -> DirectKernel:
    gradients = Dense.on("cpu", gradient_dtype.name)
    shape, itemsize = how.shape, gradients.itemsize
    new_row, add_gradient = rows.new_row(shape), rows.add_gradient(shape, gradients, clamped)
    load_step, step_row, prefetch_step = rules.load_step(how), rules.step_row(how), rules.prefetch_step(how)
    prefetch_gradient = rows.prefetch_row(gradients.row_bytes(shape.dim))
    ahead = max(4, ids_ahead(4 * shape.dim) // 3)  # each id brings a row and a gradient
    chunk = _BYTES_PER_CLAIM // max(4 * shape.dim, 64)

    @inline
    def sum_run(total: Row, runs: Runs, i: int, end: int, sources: Sources, table: Array) -> int:
        """Add up the run that starts at pair `i`, asking for what later pairs need. Returns its end."""
        row, mask = _row(runs, i), (1 << (runs.shift & 63)) - 1
        while i < end and _row(runs, i) == row:
            later = min(i + ahead, end - 1)
            prefetch_step(table, _row(runs, later))
            element, later, scale = runs.keys[uint64(i)] & mask, runs.keys[uint64(later)] & mask, _ONE
            if len(runs.scales):
                scale, element = runs.scales[uint64(element)], runs.elements[uint64(element)]
                later = runs.elements[uint64(later)]
            prefetch_gradient(sources.gradient + later * itemsize)
            add_gradient(total, sources.gradient + element * itemsize, scale, sources.limit)
            i += 1
        return i

    def step_runs(thread: int, threads: int, runs: Runs, sources: Sources, targets: Targets) -> None:
        first = runs.first_shares[targets.first]
        parts = runs.first_shares[targets.end] - first if threads else 0
        for turn in range(parts):
            # Backwards, since what the lookup and the sort touched last is likeliest to be in cache.
            part = runs.shares[first + ((thread + 1) * parts // threads - 1 - turn) % parts]
            table, begin, end = targets.tables[part[TABLE]], part[BEGIN], part[END]
            i = begin + claim(part, CHUNK_CLAIMS) * chunk
            while i < end:
                stop = min(i + chunk, end)
                while begin < i < stop and _row(runs, i) == _row(runs, i - 1):
                    i += 1  # a run belongs to the chunk in which it starts
                while i < stop:
                    row, total = _row(runs, i), new_row()
                    i = sum_run(total, runs, i, end, sources, table)
                    step_row(total, load_step(table, row), table, row, targets.t, targets.numbers)
                i = begin + claim(part, CHUNK_CLAIMS) * chunk

    return DirectKernel(step_runs)


def add_step(commit: Commit, plan: Plan[Runs], known: Kernels, runs: Runs, step: Step) -> None:
    calls, clamped, limit = [], step.limit is not None, step.limit or 0.0
    for group, how, t, numbers, gradient in step.groups:
        first, variant = group.tables.start, (how, gradient.dtype, clamped)
        last = known.get(first)
        if last is None or last[0] != variant:
            last = known[first] = variant, _kernel(*variant)
        targets = Targets(first, group.tables.stop, step.tables, t, numbers)
        calls.append(last[1].call(len(numbers), runs, Sources(CPU.address(gradient), limit), targets))
    commit.kept.append(step)
    threads.run(calls, threads.threads_for(2 * len(runs.keys) * plan.row_bytes), commit)
