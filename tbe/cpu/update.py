"""A step's two halves: group the ids by row, then sum each row's run in registers and apply the rule.

In the second half a thread owns a chunk of the sorted pairs at a time, and with it every run that starts
there. So each row is summed and written by one thread, and nothing needs a lock. `DirectKernel` stands for
`@njit(nogil=True)`.
"""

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
from optim._compiler import fusion
from tbe._tables.fields import BAGS, FIRST_BAG, KernelBatch, Step
from tbe._tables.plan import Plan, StepKind
from tbe.cpu.forward import BYTES_PER_CLAIM, ids_ahead
from tbe.cpu.group import Runs, sort_tables
from tbe.cpu.split import sort_chunks

_ONE = np.float32(1)
_BYTES_PER_ID = 64  # Sorting an id takes about as long as moving this much.


@DirectKernel
def _count_ids(thread: int, threads: int, batch: KernelBatch, first_ids: Array) -> None:
    """Count the ids before each feature. The offsets are not checked yet, so each count is held in range."""
    for f in range(len(batch.features)):
        first_bag = batch.features[f, FIRST_BAG]
        size = batch.offsets[first_bag + batch.features[f, BAGS]] - batch.offsets[first_bag]
        first_ids[f + 1] = first_ids[f] + max(0, min(size, len(batch.ids)))


def group_by_row(plan: Plan, batch: KernelBatch) -> Runs:
    """Check every id, and sort. Nothing is written to the tables."""
    most_pairs = plan.copies * len(batch.ids)
    if most_pairs * _BYTES_PER_ID < 2 * threads.BYTES_PER_THREAD:  # Counting them would not repay its time.
        return sort_tables(plan, batch, most_pairs)

    first_ids = np.zeros(len(batch.features) + 1, np.int64)
    variant = (batch.ids.dtype, batch.offsets.dtype)
    threads.run([_count_ids.call(variant, batch, first_ids)], 1)
    num_threads = threads.threads_for(first_ids.item(-1) * _BYTES_PER_ID)
    if num_threads == 1:
        return sort_tables(plan, batch, first_ids.item(-1))
    return sort_chunks(plan, batch, first_ids, num_threads)


@inline
def _row(runs: Runs, i: int) -> int:
    return runs.pairs[uint64(i)] >> runs.shift


@functools.cache
def _kernel(kind: StepKind, scaled: bool) -> DirectKernel:
    spec, gradients, clamped = kind
    dim = spec.shape.dim
    itemsize = gradients.itemsize
    new_row = rows.new_row(spec.shape)
    add_gradient = rows.add_gradient(spec.shape, gradients, clamped)
    prefetch_gradient = rows.prefetch_row(gradients.row_bytes(dim))
    prefetch_row_and_state = fusion.prefetch_row_and_state(spec)
    load_row_and_state = fusion.load_row_and_state(spec)
    apply_rule = fusion.apply_rule(spec)
    ahead = max(8, ids_ahead(4 * dim) * 2 // 3)  # Each id brings a row and a gradient.
    chunk_size = BYTES_PER_CLAIM // max(4 * dim, 64)

    @inline
    def sum_run(total: Row, runs: Runs, i: int, end: int, step: Step, table: Array) -> int:
        """Add up the run that starts at pair `i`, and prefetch what later pairs need. Returns its end."""
        row = _row(runs, i)
        source_mask = (1 << runs.shift) - 1
        while i < end and _row(runs, i) == row:
            later = min(i + ahead, end - 1)
            element = runs.pairs[uint64(i)] & source_mask
            later_element = runs.pairs[uint64(later)] & source_mask
            scale = _ONE
            if scaled:
                scale = runs.scales[uint64(element)]
                element = runs.elements[uint64(element)]
                later_element = runs.elements[uint64(later_element)]
            prefetch_row_and_state(table, _row(runs, later))
            prefetch_gradient(step.gradient + later_element * itemsize)
            add_gradient(total, step.gradient + element * itemsize, scale, step.max_gradient)
            i += 1
        return i

    def step_runs(thread: int, threads: int, claims: Array, runs: Runs, step: Step) -> None:
        first_part = runs.first_parts[step.first]
        num_parts = runs.first_parts[step.end] - first_part
        for turn in range(num_parts):
            # Go backwards, since what the lookup and the sort touched last is likeliest to be in cache.
            p = first_part + ((thread + 1) * num_parts // threads - 1 - turn) % num_parts
            begin = runs.parts[p].begin
            end = runs.parts[p].end
            table = step.tables[runs.parts[p].table]
            i = begin + claim(claims, p) * chunk_size
            while i < end:
                stop = min(i + chunk_size, end)
                while begin < i < stop and _row(runs, i) == _row(runs, i - 1):
                    i += 1  # This run started in an earlier chunk.
                while i < stop:
                    row = _row(runs, i)
                    total = new_row()
                    i = sum_run(total, runs, i, end, step, table)
                    apply_rule(total, load_row_and_state(table, row), table, row, step.t, step.numbers)
                i = begin + claim(claims, p) * chunk_size

    return DirectKernel(step_runs)


def compile_step_runs(
    plan: Plan, batch: KernelBatch, runs: Runs, steps: list[tuple[StepKind, Step]]
) -> Launch:
    """Compile the kernels that sum each row's run and step the row. Calling the result runs them."""
    claims = np.zeros(len(runs.parts), np.int64)
    scaled = len(runs.scales) > 0
    calls = []
    for kind, step in steps:
        # Hashing a rule is slow, so each group of tables remembers the kernel that it last used.
        last_kind, kernel = plan.cache.get((step.first, scaled), (None, None))
        if last_kind != kind:
            kernel = _kernel(kind, scaled)
            plan.cache[step.first, scaled] = (kind, kernel)
        calls.append(kernel.call(len(step.numbers), claims, runs, step))
    return functools.partial(threads.run, calls, threads.threads_for(2 * len(runs.pairs) * plan.row_bytes))
