"""The fused step: find each row's run among the sorted keys, sum it, apply the rule once.

A hot row must not fall to one warp. So every aligned tile of keys that lies within one run is
summed first, by a warp of its own; the run's warp then adds those sums, in order.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jagged.backend import rows
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, inline, item_kernel
from optim._compiler import fusion as _fusion
from optim._compiler.fusion import RowStep
from tbe._batch import Batch
from tbe._step import Step
from tbe._tables.fields import BAD_BATCH, BAD_IDS, BAD_OFFSETS
from tbe._tables.plan import Plan
from tbe.cuda.forward import rows_in_flight
from tbe.cuda.group import FIRST_KEY, Runs

STOPS_ITSELF = True  # these kernels look at the status, and write nothing after a fault

TILE = 128
_KEYS_PER_ITEM = 4  # most keys start no run, so a warp looks at a few
_ONE = np.float32(1)


@inline
def _stopped(status: Array, strict: int) -> bool:
    return (status[BAD_OFFSETS] | status[BAD_BATCH] | status[BAD_IDS] * strict) != 0


@inline
def _end_of_run(keys: Array, start: int) -> int:
    """Gallop, then bisect: one load for the usual run of one."""
    key, step = keys[start], 1
    while start + step < len(keys) and keys[start + step] == key:
        start += step
        step *= 2
    while step > 1:
        step >>= 1
        if start + step < len(keys) and keys[start + step] == key:
            start += step
    return start + 1


@inline
def _table_of(key: int, key_tables: Array, first: int, end: int) -> int:
    while end - first > 1:
        middle = (first + end) >> 1
        if key_tables[middle, FIRST_KEY] <= key:
            first = middle
        else:
            end = middle
    return first


@functools.cache
def _kernels(how: RowStep, gradients: Dense, clamped: bool) -> tuple[ItemKernel, ItemKernel]:
    shape, itemsize, sum_bytes = how.shape, gradients.itemsize, 4 * how.shape.dim
    sums = Dense.on("cuda", "float32", sum_bytes)
    new_row, add_gradient = rows.new_row(shape), rows.add_gradient(shape, gradients, clamped)
    add_row, store_row, step_row = (
        rows.add_row(shape, sums),
        rows.store_row(shape, sums),
        _fusion.step_row(how),
    )
    in_flight = rows_in_flight(shape)

    @inline
    def add_gradients(total: Any, start: int, stop: int, sources: Any) -> None:
        gradient, limit, elements, scales = sources
        while start < stop:
            if start + in_flight <= stop:
                for k in range(in_flight):
                    add_gradient(total, gradient + elements[start + k] * itemsize, scales[start + k], limit)
                start += in_flight
            else:
                add_gradient(total, gradient + elements[start] * itemsize, scales[start], limit)
                start += 1

    @item_kernel
    def sum_tiles(
        item: int, lane: int, lanes: int, keys: Array, low: int, high: int, sources: Any, tile_sums: int,
        status: Array, strict: int,
    ) -> None:  # fmt: skip
        key = int(keys[item * TILE])
        if low <= key < high and key == keys[item * TILE + TILE - 1] and not _stopped(status, strict):
            total = new_row()
            add_gradients(total, item * TILE, item * TILE + TILE, sources)
            store_row(total, tile_sums + item * sum_bytes)

    @item_kernel
    def step_runs(
        item: int, lane: int, lanes: int, keys: Array, low: int, high: int, sources: Any, tile_sums: int,
        status: Array, strict: int, key_tables: Array, first: int, end: int, tables: Array, step: int,
        numbers: Any,
    ) -> None:  # fmt: skip
        if _stopped(status, strict):
            return
        for start in range(item * _KEYS_PER_ITEM, min((item + 1) * _KEYS_PER_ITEM, len(keys))):
            key = int(keys[start])
            if low <= key < high and (start == 0 or keys[start - 1] != key):
                stop, total = _end_of_run(keys, start), new_row()
                first_tile, end_tile, rest = (start + TILE - 1) // TILE, stop // TILE, start
                if first_tile < end_tile:
                    add_gradients(total, start, first_tile * TILE, sources)
                    for tile in range(first_tile, end_tile):
                        add_row(total, tile_sums + tile * sum_bytes, _ONE)
                    rest = end_tile * TILE
                add_gradients(total, rest, stop, sources)
                table = _table_of(key, key_tables, first, end)
                step_row(total, tables[table], key - key_tables[table, FIRST_KEY], step, numbers)

    return sum_tiles, step_runs


def prepare_update(plan: Plan, batch: Batch, runs: Runs, step: Step) -> Callable[[], None]:
    """Allocate and compile what is missing, and return the function that writes."""
    device, tiles, launches = plan.device, len(runs.keys) // TILE, []
    tile_sums = device.rows((tiles, max(plan.dims)), FLOAT32)  # groups run one after another, and share it
    for group, how, numbers, gradient in step.groups:
        if group.maximum:
            gradients = Dense.on("cuda", "float32", 4 * how.shape.dim)
        else:
            gradients = batch.layout.output_format(device, gradient, group)
        sum_tiles, step_runs = _kernels(how, gradients, step.limit is not None)
        first, end = group.tables.start, group.tables.stop
        sources = (
            np.int64(device.address(gradient)),
            np.float32(step.limit or 0),
            runs.elements,
            runs.scales,
        )
        shared: tuple[Any, ...] = (
            runs.keys,
            runs.first_keys[first],
            runs.first_keys[end],
            sources,
            device.address(tile_sums),
        )
        shared += (step.status, int(step.strict))
        rest = (runs.tables, first, end, step.tables, step.number, numbers)
        launches.append((sum_tiles, tiles, shared, how.shape.lanes))
        launches.append((step_runs, -(-len(runs.keys) // _KEYS_PER_ITEM), shared + rest, how.shape.lanes))
    if len(step.groups) > 1:  # no table may be written before a later group's kernel is known to build
        for kernel, _, arguments, lanes in launches:
            device.compile(kernel, *arguments, lanes=lanes)

    def write(keep_alive: Any = (step, tile_sums)) -> None:
        for kernel, items, arguments, lanes in launches:
            device.launch(kernel, items, *arguments, lanes=lanes)

    return write
