"""The fused step: walk the sorted pairs, sum each row's run in registers, apply the rule once."""

import functools
from collections.abc import Callable

import numpy as np
from numba import uint64

from jagged.backend import rows
from jagged.backend.devices import CPU
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import claim, cpu_kernel
from jagged.backend.runtime import threads
from jagged.backend.runtime.commit import Commit
from optim import internal as rules
from tbe._tables.fields import Bags
from tbe._tables.plan import Plan, Step
from tbe.cpu.forward import ids_ahead
from tbe.cpu.group import BEGIN, END, PART, PART_BITS, TABLE, Runs

_ONE = np.float32(1)
_BYTES_PER_CLAIM = 1 << 18


@functools.cache
def _kernel(how: rules.RowStep, gradient_dtype: np.dtype, clamped: bool) -> Callable[..., None]:
    gradients = Dense.on("cpu", gradient_dtype.name)
    shape, itemsize = how.shape, gradients.itemsize
    new_row, add_gradient = rows.new_row(shape), rows.add_gradient(shape, gradients, clamped)
    load_step = rules.load_step(how)
    step_row, prefetch_step = rules.step_row(how), rules.prefetch_step(how)
    prefetch_gradient = rows.prefetch_row(gradients.row_bytes(shape.dim))
    ahead = ids_ahead(4 * shape.dim) // 2  # each id brings a row and a gradient
    chunk = _BYTES_PER_CLAIM // max(4 * shape.dim, 64)

    def step_runs(
        thread: int, threads: int, first: int, count: int, claims: Array, segments: Array, keys: Array,
        shift: int, elements: Array, scales: Array, tables: Array, step: int, limit: float, gradient: int,
        numbers: tuple[np.float32, ...],
    ) -> None:  # fmt: skip
        shift &= 63
        mask = (1 << shift) - 1
        for turn in range(count if threads else 0):
            s = first + (turn + thread * count // threads) % count
            table, begin, end = tables[segments[s, TABLE]], segments[s, BEGIN], segments[s, END]
            # The parts of a split table hold neighbouring rows. In step, they would fight over cache lines.
            chunks = (end - begin + chunk - 1) // chunk
            stagger, claimed = chunks * segments[s, PART] >> segments[s, PART_BITS], claim(claims, s)
            while claimed < chunks:
                i = begin + (claimed + stagger) % chunks * chunk
                stop = min(i + chunk, end)
                # A run belongs to the chunk in which it starts.
                while begin < i < stop and keys[uint64(i)] >> shift == keys[uint64(i - 1)] >> shift:
                    i += 1
                while i < stop:
                    row, total = keys[uint64(i)] >> shift, new_row()
                    while i < end and keys[uint64(i)] >> shift == row:
                        later = keys[uint64(min(i + ahead, end - 1))]
                        prefetch_step(table, later >> shift)
                        source, later_source, scale = keys[uint64(i)] & mask, later & mask, _ONE
                        if len(scales):
                            scale, source = scales[uint64(source)], elements[uint64(source)]
                            later_source = elements[uint64(later_source)]
                        prefetch_gradient(gradient + later_source * itemsize)
                        add_gradient(total, gradient + source * itemsize, scale, limit)
                        i += 1
                    step_row(total, load_step(table, row), table, row, step, numbers)
                claimed = claim(claims, s)

    return cpu_kernel(step_runs)


def add_step(commit: Commit, plan: Plan[Runs], bags: Bags, runs: Runs, step: Step) -> None:
    claims = np.zeros(len(runs.segments), np.int64)
    pairs = (claims, runs.segments, runs.keys, runs.shift, runs.elements, runs.scales)
    calls = []
    for group, how, t, numbers, gradient in step.groups:
        kernel = _kernel(how, gradient.dtype, step.limit is not None)
        first, end = runs.first_segments[group.tables.start], runs.first_segments[group.tables.stop]
        calls.append(
            (
                kernel,
                (
                    first,
                    end - first,
                    *pairs,
                    step.tables,
                    t,
                    step.limit or 0.0,
                    CPU.address(gradient),
                    numbers,
                ),
            )
        )
    commit.kept.append(step)
    threads.run(calls, threads.threads_for(2 * len(bags.ids) * plan.row_bytes), commit)
