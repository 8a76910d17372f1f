"""The fused step: find each row's run among the sorted pairs, sum it, apply the rule once.

A hot row must not fall to one warp. So every aligned tile of pairs that lies within one run is
summed first, by a warp of its own; the run's warp then adds those sums, in order.
"""

import functools
from typing import NamedTuple

import numpy as np

from jagged.backend import rows
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, inline, item_kernel
from jagged.backend.rows import Row
from jagged.backend.runtime.device import Launch
from optim._compiler import fusion as rules
from tbe._tables.fields import BAD_BATCH, BAD_OFFSETS, NOT_FINITE, KernelBatch, Step
from tbe._tables.plan import Plan, StepKind
from tbe.cuda.forward import rows_in_flight
from tbe.cuda.group import Pairs, Runs

TILE = 128
_PAIRS_PER_ITEM = 4  # most pairs start no run, so a warp looks at a few
_ONE = np.float32(1)


class Sources(NamedTuple):
    """What the runs of a group of tables are summed from."""

    low: int  # the group's keys
    high: int
    gradient: int  # an address
    limit: np.float32
    tile_sums: int  # an address


class Targets(NamedTuple):
    """The group's tables, and what their rule is told."""

    first: int
    end: int
    first_keys: Array
    tables: Array
    t: int
    numbers: tuple[np.float32, ...]


@inline
def _key(pairs: Pairs, i: int) -> int:
    return int(pairs.keys[np.uint64(i)]) >> pairs.shift


@inline
def _end_of_run(pairs: Pairs, start: int, key: int) -> int:
    """Gallop, then bisect: one load for the usual run of one."""
    step = 1
    while start + step < len(pairs.keys) and _key(pairs, start + step) == key:
        start += step
        step *= 2
    while step > 1:
        step >>= 1
        if start + step < len(pairs.keys) and _key(pairs, start + step) == key:
            start += step
    return start + 1


@inline
def _table_of(key: int, targets: Targets) -> int:
    first, end = targets.first, targets.end
    while end - first > 1:
        middle = (first + end) >> 1
        if targets.first_keys[middle] <= key:
            first = middle
        else:
            end = middle
    return first


@functools.cache
def _kernels(
    spec: rules.RuleSpec, gradients: Dense, clamped: bool, scaled: bool
) -> tuple[ItemKernel, ItemKernel]:
    shape, itemsize, sum_bytes = spec.shape, gradients.itemsize, 4 * spec.shape.dim
    sums, in_flight = Dense.on("cuda", "float32", sum_bytes), rows_in_flight(shape)
    new_row, add_gradient = rows.new_row(shape), rows.add_gradient(shape, gradients, clamped)
    add_row, store_row = rows.add_row(shape, sums), rows.store_row(shape, sums)
    load_row_and_state, apply_rule = rules.load_row_and_state(spec), rules.apply_rule(spec)

    @inline
    def add_pair(total: Row, pairs: Pairs, i: int, sources: Sources) -> None:
        element, scale = int(pairs.keys[np.uint64(i)]) & ((1 << pairs.shift) - 1), _ONE
        if scaled:
            element, scale = pairs.elements[np.uint64(2 * element)], pairs.scales[np.uint64(4 * element + 2)]
        add_gradient(total, sources.gradient + element * itemsize, scale, sources.limit)

    @inline
    def sum_run(total: Row, pairs: Pairs, start: int, stop: int, sources: Sources) -> None:
        while start < stop:
            if start + in_flight <= stop:
                for k in range(in_flight):
                    add_pair(total, pairs, start + k, sources)
                start += in_flight
            else:
                add_pair(total, pairs, start, sources)
                start += 1

    @item_kernel
    def sum_tiles(item: int, lane: int, lanes: int, pairs: Pairs, sources: Sources, status: Array) -> None:
        key = _key(pairs, item * TILE)
        whole = sources.low <= key < sources.high and key == _key(pairs, item * TILE + TILE - 1)
        if whole and not status[BAD_OFFSETS] | status[BAD_BATCH] | status[NOT_FINITE]:
            total = new_row()
            sum_run(total, pairs, item * TILE, item * TILE + TILE, sources)
            store_row(total, sources.tile_sums + item * sum_bytes)

    @item_kernel
    def step_runs(
        item: int, lane: int, lanes: int, pairs: Pairs, sources: Sources, status: Array, targets: Targets
    ) -> None:
        if (
            status[BAD_OFFSETS] | status[BAD_BATCH] | status[NOT_FINITE]
        ):  # where the host does not wait to look
            return
        for start in range(item * _PAIRS_PER_ITEM, min((item + 1) * _PAIRS_PER_ITEM, len(pairs.keys))):
            key = _key(pairs, start)
            if sources.low <= key < sources.high and (start == 0 or _key(pairs, start - 1) != key):
                stop, t = _end_of_run(pairs, start, key), _table_of(key, targets)
                table, row = targets.tables[t], key - targets.first_keys[t]
                loaded, total = load_row_and_state(table, row), new_row()
                first_tile, end_tile, rest = (start + TILE - 1) // TILE, stop // TILE, start
                if first_tile < end_tile:
                    sum_run(total, pairs, start, first_tile * TILE, sources)
                    for tile in range(first_tile, end_tile):
                        add_row(total, sources.tile_sums + tile * sum_bytes, _ONE)
                    rest = end_tile * TILE
                sum_run(total, pairs, rest, stop, sources)
                apply_rule(total, loaded, table, row, targets.t, targets.numbers)

    return sum_tiles, step_runs


def compile_step_runs(
    plan: Plan, batch: KernelBatch, runs: Runs, steps: list[tuple[StepKind, Step]]
) -> Launch:
    device, (pairs, (first_keys, on_device)) = plan.device, runs
    tiles, items = len(pairs.keys) // TILE, -(-len(pairs.keys) // _PAIRS_PER_ITEM)
    tile_sums = device.rows((tiles, max(plan.schema.dims)), FLOAT32)  # groups run in turn, and share it
    launches = []
    for kind, step in steps:
        lanes = kind.spec.shape.lanes
        sum_tiles, step_runs = _kernels(*kind, len(pairs.scales) > 0)
        sources = Sources(
            first_keys[step.first],
            first_keys[step.end],
            step.gradient,
            step.max_gradient,
            device.address(tile_sums),
        )
        targets = Targets(step.first, step.end, on_device, step.tables, step.t, step.numbers)
        launches.append(device.prepare(sum_tiles, tiles, pairs, sources, batch.status, lanes=lanes))
        launches.append(device.prepare(step_runs, items, pairs, sources, batch.status, targets, lanes=lanes))

    def run(keep_alive: Array = tile_sums) -> None:
        for launch in launches:
            launch()

    return run
