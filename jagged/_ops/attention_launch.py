"""Choosing the form of an attention pass, and dealing its rows out to threads.

`@item_kernel` stands for `@njit` on the CPU and `@cuda.jit` on a GPU. On a GPU an item is one head of one
row: a group of lanes owns it, and a block owns consecutive rows. On the CPU an item is a chunk of rows,
which one thread owns. Neither is a whole bag, because one long bag can be most of a batch's work.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jagged._ops.attention_rows import Options, RowOperations, row_passes, rows_in_memory, rows_in_registers
from jagged._ops.attention_tiles import TILE, tile_passes
from jagged._ops.layout import last_at_most, span
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, INT64, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, item_kernel, lanes_for
from jagged.backend.rows import RowShape

_WIDEST = 1024  # longer rows fit neither a warp's registers nor, as a tile, a thread's stack
_FLOATS_PER_LANE = 16  # the last pass holds six rows, which then take about 100 registers
_ROW_COST = 32  # loading and storing a row takes about as long as attending to this many others
_CHUNK_FACTOR = 16  # chunks are the root of the cost over this: a few for a small call, and many for a large


class Problem(NamedTuple):
    """A call's checked arguments. q, k and v have one dtype, and their last axes are contiguous."""

    device: Device
    q: Array
    k: Array
    v: Array
    offsets: Array
    causal: bool
    scale: float
    softmax: bool


@functools.cache
def _for_each_row(attend: Callable[..., None]) -> ItemKernel:
    @item_kernel
    def attention(
        item: int, lane: int, lanes: int, offsets: Array, rows: int, options: Options, arrays: Any
    ) -> None:
        head = item // rows
        row = item - head * rows
        start, end = span(offsets, last_at_most(offsets[:-1], row), rows)
        # Offsets on a GPU are unchecked, so the row is put inside its bag whatever they hold.
        attend((row, head, min(start, row), max(end, row + 1)), lane, options, *arrays)

    return attention


@functools.cache
def _for_each_chunk(attend: Callable[..., None], tile: int) -> ItemKernel:
    """A chunk takes the tiles that start in it. Tiles count from their bag's start, whatever the chunks."""

    @item_kernel
    def attention(
        chunk: int, lane: int, lanes: int, offsets: Array, cuts: Array, options: Options, arrays: Any
    ) -> None:
        low = cuts[chunk]
        high = cuts[chunk + 1]
        bag = last_at_most(offsets, low)
        while bag < len(offsets) - 1 and offsets[bag] < high:
            start, end = span(offsets, bag, cuts[-1])
            first = start + (max(low - start, 0) + tile - 1) // tile * tile
            for head in range(options[0]):
                for row in range(first, min(end, high), tile):
                    attend((row, head, start, end), lane, options, *arrays)
            bag += 1

    return attention


def chunks_of_equal_cost(offsets: np.ndarray) -> tuple[np.ndarray, float]:
    """The rows at which to cut the batch, and its whole cost in pairs of rows."""
    lengths = np.diff(offsets).astype(np.float64)
    cost_before = np.zeros(len(offsets))
    np.cumsum(lengths * (lengths + _ROW_COST), out=cost_before[1:])
    count = math.ceil(math.sqrt(cost_before[-1]) / _CHUNK_FACTOR)
    cuts = np.interp(np.arange(count + 1) * (cost_before[-1] / count), cost_before, offsets).astype(INT64)
    cuts[-1] = offsets[-1]
    return cuts, cost_before[-1]


def run_pass(name: str, problem: Problem, others: Sequence[Array], normalizers: Array, means: Array) -> None:
    """Run the pass of that name in `Passes`. Its sources are q, k, v and the `others`."""
    device, q, k, v, offsets, causal, scale, softmax = problem
    rows, heads, key_dim = q.shape
    value_dim = v.shape[2]
    sources = (q, k, v, *others)
    statistics: Any = (normalizers.ravel(), means.ravel())
    described: Sequence[object]
    lanes = tile = 1

    if q.dtype != FLOAT32 or max(key_dim, value_dim) > _WIDEST:
        passes = row_passes(rows_in_memory(key_dim), rows_in_memory(value_dim), q.dtype, softmax)
        described = [device.contiguous(array).ravel() for array in sources]
    elif device is CPU:
        tile = TILE
        passes = tile_passes(key_dim, value_dim, softmax)
        described = [_address_and_strides(array) for array in sources]
        statistics = (_address_and_strides(normalizers), _address_and_strides(means))
    else:
        lanes = lanes_for(max(key_dim, value_dim) / _FLOATS_PER_LANE)
        addresses = [device.address(array) for array in sources]
        keys = _in_registers(key_dim, lanes, addresses)
        values = _in_registers(value_dim, lanes, addresses)
        passes = row_passes(keys, values, q.dtype, softmax)
        described = addresses

    attend = getattr(passes, name)
    options = (heads, int(causal), q.dtype.type(scale))
    arrays = (tuple(described), *statistics)
    if device is CPU:
        cuts, pairs = chunks_of_equal_cost(offsets)
        # A core multiplies about two pairs of numbers in the time that it takes to move a byte.
        work = int(pairs * heads * (key_dim + value_dim) / 2)
        CPU.launch(_for_each_chunk(attend, tile), len(cuts) - 1, offsets, cuts, options, arrays, work=work)
    else:
        device.launch(_for_each_row(attend), rows * heads, offsets, rows, options, arrays, lanes=lanes)


def _address_and_strides(array: np.ndarray) -> tuple[int, int, int]:
    return array.ctypes.data, array.strides[0], array.strides[1]


def _in_registers(dim: int, lanes: int, addresses: Sequence[int]) -> RowOperations:
    width = math.gcd(dim, 4)  # a GPU loads at most 4 floats at once
    shape = RowShape(dim, width, lanes, unrolled=dim)
    return rows_in_registers(shape, Dense.on("cuda", "float32", *addresses, 4 * dim))
