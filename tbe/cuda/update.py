"""The fused step: sum each row's run of gradients in registers, and apply the rule once.

`@item_kernel` stands for `@cuda.jit` here. A group of lanes owns a run, or a tile, and each lane some of the
row's columns. Blocks own nothing: their threads never meet.

A hot row must not fall to one group of lanes. So the sorted pairs are cut into tiles, and every tile that
lies within one run is summed first, by lanes of its own. Those sums are cut into tiles in turn, level
upon level. A run then adds the pairs at its two ends, then the sums at its ends, and so on upwards.
The order depends only on where the run lies, so it is the same every time.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagged.backend import rows
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, inline, item_kernel
from jagged.backend.rows import Row
from jagged.backend.runtime.device import Launch
from optim._compiler import fusion
from tbe._tables.fields import BAD_BATCH, BAD_OFFSETS, NOT_FINITE, KernelBatch, Step
from tbe._tables.plan import Plan, StepKind
from tbe.cuda.forward import rows_in_flight
from tbe.cuda.group import RUN_SIZE, RUN_START, RUN_STOP, RUN_TABLE, Pairs, Runs, key_at

TILE_BITS = 6
TILE = 1 << TILE_BITS
_MOST_AT_THE_TOP = 256  # sums in the highest level, which one group of lanes may have to add
_RUNS_PER_ITEM = 8  # at most; starting a group of lanes costs half as much as stepping a row
_ONE = np.float32(1)


class TileSums(NamedTuple):
    """Level 1 has a float32 row for every TILE pairs. Level 2 follows, with one for every TILE of those."""

    address: int
    levels: int


class _Kernels(NamedTuple):
    sum_pairs: ItemKernel
    sum_sums: ItemKernel
    step_runs: ItemKernel


@inline
def _is_refused(status: Array) -> bool:
    """The host may not have waited to look at the status, so the kernels must."""
    return (status[BAD_OFFSETS] | status[BAD_BATCH] | status[NOT_FINITE]) != 0


@inline
def _is_in_one_run(runs: Runs, step: Step, start: int, size: int) -> bool:
    """Whether those pairs all belong to one row of the step's tables."""
    key = key_at(runs.pairs, start)
    ours = runs.first_keys[step.first] <= key < runs.first_keys[step.end]
    return ours and key == key_at(runs.pairs, start + size - 1)


def _in_flight(add: Callable[..., None], count: int) -> Callable[..., None]:
    """Make a loop of `add` that asks for `count` rows before it waits for any."""

    @inline
    def add_all(total: Row, source: object, step: Step, start: int, stop: int) -> None:
        while start + count <= stop:
            for k in range(count):
                add(total, source, step, start + k)
            start += count
        while start < stop:
            add(total, source, step, start)
            start += 1

    return add_all


@functools.cache
def _kernels(kind: StepKind, scaled: bool) -> _Kernels:
    shape = kind.spec.shape
    itemsize = kind.gradients.itemsize
    sum_bytes = 4 * shape.dim
    sums = Dense.on("cuda", "float32", sum_bytes)
    new_row = rows.new_row(shape)
    add_gradient = rows.add_gradient(shape, kind.gradients, kind.clamped)
    add_row = rows.add_row(shape, sums)
    store_row = rows.store_row(shape, sums)
    load_row_and_state = fusion.load_row_and_state(kind.spec)
    apply_rule = fusion.apply_rule(kind.spec)

    @inline
    def add_pair(total: Row, pairs: Pairs, step: Step, i: int) -> None:
        element = int(pairs.keys[np.uint64(i)]) & ((1 << pairs.shift) - 1)
        scale = _ONE
        if scaled:
            scale = pairs.scales[np.uint64(4 * element + 2)]
            element = pairs.elements[np.uint64(2 * element)]
        add_gradient(total, step.gradient + element * itemsize, scale, step.max_gradient)

    @inline
    def add_sum(total: Row, level: int, step: Step, i: int) -> None:
        add_row(total, level + i * sum_bytes, _ONE)

    add_pairs = _in_flight(add_pair, rows_in_flight(shape))
    add_sums = _in_flight(add_sum, rows_in_flight(shape))

    @inline
    def sum_long_run(total: Row, pairs: Pairs, step: Step, tiles: TileSums, start: int, stop: int) -> None:
        first_tile = (start + TILE - 1) >> TILE_BITS
        end_tile = stop >> TILE_BITS
        add_pairs(total, pairs, step, start, first_tile * TILE)
        add_pairs(total, pairs, step, end_tile * TILE, stop)
        level = tiles.address
        count = len(pairs.keys) >> TILE_BITS
        for _ in range(1, tiles.levels):
            first_above = (first_tile + TILE - 1) >> TILE_BITS
            end_above = end_tile >> TILE_BITS
            if first_above >= end_above:
                break
            add_sums(total, level, step, first_tile, first_above * TILE)
            add_sums(total, level, step, end_above * TILE, end_tile)
            first_tile = first_above
            end_tile = end_above
            level += count * sum_bytes
            count >>= TILE_BITS
        add_sums(total, level, step, first_tile, end_tile)

    @item_kernel
    def sum_pairs(tile: int, lane: int, lanes: int, runs: Runs, step: Step, status: Array, out: int) -> None:
        if not _is_refused(status) and _is_in_one_run(runs, step, tile * TILE, TILE):
            total = new_row()
            add_pairs(total, runs.pairs, step, tile * TILE, (tile + 1) * TILE)
            store_row(total, out + tile * sum_bytes)

    @item_kernel
    def sum_sums(
        tile: int,
        lane: int,
        lanes: int,
        runs: Runs,
        step: Step,
        status: Array,
        size: int,
        below: int,
        out: int,
    ) -> None:
        if not _is_refused(status) and _is_in_one_run(runs, step, tile * size, size):
            total = new_row()
            add_sums(total, below, step, tile * TILE, (tile + 1) * TILE)
            store_row(total, out + tile * sum_bytes)

    @item_kernel
    def step_runs(
        item: int, lane: int, lanes: int, items: int, runs: Runs, step: Step, tiles: TileSums, status: Array
    ) -> None:
        place = RUN_SIZE * item
        end = 0 if _is_refused(status) else RUN_SIZE * runs.num_listed[0]
        while place < end:
            start = runs.listed[np.uint64(place + RUN_START)]
            stop = runs.listed[np.uint64(place + RUN_STOP)]
            t = runs.listed[np.uint64(place + RUN_TABLE)]
            if step.first <= t < step.end:
                table = step.tables[np.uint64(t)]
                row = key_at(runs.pairs, start) - runs.first_keys[np.uint64(t)]
                loaded = load_row_and_state(table, row)
                total = new_row()
                if stop - start == 1:
                    add_pair(total, runs.pairs, step, start)
                elif stop - start < TILE:
                    add_pairs(total, runs.pairs, step, start, stop)
                else:
                    sum_long_run(total, runs.pairs, step, tiles, start, stop)
                apply_rule(total, loaded, table, row, step.t, step.numbers)
            place += RUN_SIZE * items

    return _Kernels(sum_pairs, sum_sums, step_runs)


def compile_step_runs(
    plan: Plan, batch: KernelBatch, runs: Runs, steps: list[tuple[StepKind, Step]]
) -> Launch:
    """Compile the kernels that sum each row's run and step the row. Calling the result runs them."""
    device = plan.device
    counts = [len(runs.pairs.keys) // TILE]  # of the sums in each level
    while counts[-1] > _MOST_AT_THE_TOP:
        counts.append(counts[-1] // TILE)
    scratch = device.rows((sum(counts), max(plan.schema.dims)), FLOAT32)  # Steps run in turn, and share it.
    tiles = TileSums(device.address(scratch), len(counts))

    launches = []
    for kind, step in steps:
        kernels = _kernels(kind, len(runs.pairs.scales) > 0)
        lanes = kind.spec.shape.lanes
        below = tiles.address
        launches.append(
            device.prepare(kernels.sum_pairs, counts[0], runs, step, batch.status, below, lanes=lanes)
        )
        for level in range(1, len(counts)):
            out = below + counts[level - 1] * 4 * kind.spec.shape.dim
            arguments = runs, step, batch.status, TILE ** (level + 1), below, out
            launches.append(device.prepare(kernels.sum_sums, counts[level], *arguments, lanes=lanes))
            below = out
        items = -(-len(runs.listed) // (RUN_SIZE * _RUNS_PER_ITEM))
        launches.append(
            device.prepare(kernels.step_runs, items, items, runs, step, tiles, batch.status, lanes=lanes)
        )

    def run(keep_alive: Array = scratch) -> None:  # The kernels have only its address.
        for launch in launches:
            launch()

    return run
