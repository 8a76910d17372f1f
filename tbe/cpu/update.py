"""The fused step: find each row's run among the sorted pairs, sum it in registers, apply the rule once."""

import functools

import numpy as np
from numba import uint64

from jagged.backend import rows
from jagged.backend.dtypes import Array
from jagged.backend.kernels import claim, inline
from jagged.backend.rows import Row
from jagged.backend.runtime import threads
from jagged.backend.runtime.device import Launch
from jagged.backend.runtime.threads import DirectKernel
from optim._compiler import fusion as rules
from tbe._tables.fields import KernelBatch, Step
from tbe._tables.plan import Plan, StepKind
from tbe.cpu.forward import ids_ahead
from tbe.cpu.group import Runs
from tbe.cpu.shares import BEGIN, CHUNK_CLAIMS, END, TABLE

_ONE = np.float32(1)
_BYTES_PER_CLAIM = 1 << 18


@inline
def _row(runs: Runs, i: int) -> int:
    return runs.keys[uint64(i)] >> (runs.shift & 63)


@functools.cache
def _kernel(kind: StepKind) -> DirectKernel:
    spec, gradients, clamped = kind
    shape, itemsize = spec.shape, gradients.itemsize
    new_row, add_gradient = rows.new_row(shape), rows.add_gradient(shape, gradients, clamped)
    load_row_and_state, apply_rule, prefetch_row_and_state = (
        rules.load_row_and_state(spec),
        rules.apply_rule(spec),
        rules.prefetch_row_and_state(spec),
    )
    prefetch_gradient = rows.prefetch_row(gradients.row_bytes(shape.dim))
    ahead = max(4, ids_ahead(4 * shape.dim) // 3)  # each id brings a row and a gradient
    chunk = _BYTES_PER_CLAIM // max(4 * shape.dim, 64)

    @inline
    def sum_run(total: Row, runs: Runs, i: int, end: int, step: Step, table: Array) -> int:
        """Add up the run that starts at pair `i`, asking for what later pairs need. Returns its end."""
        row, mask = _row(runs, i), (1 << (runs.shift & 63)) - 1
        while i < end and _row(runs, i) == row:
            later = min(i + ahead, end - 1)
            prefetch_row_and_state(table, _row(runs, later))
            element, later, scale = runs.keys[uint64(i)] & mask, runs.keys[uint64(later)] & mask, _ONE
            if len(runs.scales):
                scale, element = runs.scales[uint64(element)], runs.elements[uint64(element)]
                later = runs.elements[uint64(later)]
            prefetch_gradient(step.gradient + later * itemsize)
            add_gradient(total, step.gradient + element * itemsize, scale, step.max_gradient)
            i += 1
        return i

    def step_runs(thread: int, threads: int, runs: Runs, step: Step) -> None:
        first = runs.first_shares[step.first]
        parts = runs.first_shares[step.end] - first if threads else 0
        for turn in range(parts):
            # Backwards, since what the lookup and the sort touched last is likeliest to be in cache.
            part = runs.shares[first + ((thread + 1) * parts // threads - 1 - turn) % parts]
            table, begin, end = step.tables[part[TABLE]], part[BEGIN], part[END]
            i = begin + claim(part, CHUNK_CLAIMS) * chunk
            while i < end:
                stop = min(i + chunk, end)
                while begin < i < stop and _row(runs, i) == _row(runs, i - 1):
                    i += 1  # a run belongs to the chunk in which it starts
                while i < stop:
                    row, total = _row(runs, i), new_row()
                    i = sum_run(total, runs, i, end, step, table)
                    apply_rule(total, load_row_and_state(table, row), table, row, step.t, step.numbers)
                i = begin + claim(part, CHUNK_CLAIMS) * chunk

    return DirectKernel(step_runs)


def compile_step_runs(
    plan: Plan, batch: KernelBatch, runs: Runs, steps: list[tuple[StepKind, Step]]
) -> Launch:
    """Compile the kernels that sum each row's run and step the row. Calling the result runs them."""
    calls = []
    for kind, step in steps:
        # Hashing a rule is slow, so each group of tables remembers the kernel that it last used.
        last = plan.cache.get(step.first)
        if last is None or last[0] != kind:
            last = plan.cache[step.first] = kind, _kernel(kind)
        calls.append(last[1].call(len(step.numbers), runs, step))
    return functools.partial(threads.run, calls, threads.threads_for(2 * len(runs.keys) * plan.row_bytes))
