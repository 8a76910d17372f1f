"""Keeping each query's best k candidates: a buffer that kernels append to, and that is cut back when full.

A cut also raises the query's bar, which is the score that later candidates must beat. Few of them do, and
each costs one write, where a heap would take log k steps that a processor cannot predict.

A candidate is one int64 key: its score above its number. Smaller keys are better, so that comparing keys
puts higher scores first, and gives ties to the lower number. In a cut, a group of lanes owns a query.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numba import types

from jagged._ops.layout import span
from jagged.backend.compiler.emitter import Emitter, Vector
from jagged.backend.compiler.primitives import atomic_add, primitive
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, INT32, INT64, Array
from jagged.backend.kernels import ItemKernel, inline, item_kernel, lanes_for

MAX_CANDIDATES = 2**32 - 1  # numbers take the low half of a key
NO_KEY = (0x7F80_0000 << 32) | MAX_CANDIDATES  # the score -inf, so the worst of all
_LOWEST_KEY = -(2**63) + 1
_KEYS_PER_LANE = 16


class Buffers(NamedTuple):
    """Query q has `counts[q]` keys from `offsets[q]` on. A count may pass the room, but the keys do not."""

    keys: Array
    offsets: Array
    counts: Array
    bars: Array

    @staticmethod
    def empty(device: Device, offsets: Array, size: int) -> "Buffers":
        count = len(offsets) - 1
        bars = device.xp.full(count, -math.inf, FLOAT32)
        return Buffers(device.xp.empty(size, INT64), offsets, device.xp.zeros(count, INT64), bars)


def _ordered(bits: Array) -> Array:
    """Flip the magnitude of negative floats, so that their bits compare as they do. It is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFF_FFFF)


def _ordered_in_kernel(m: Emitter, bits: Vector) -> Vector:
    return m.where(bits < 0, bits ^ 0x7FFF_FFFF, bits)


@primitive(types.int64)
def _key_of(m: Emitter, /, score: Vector, number: Vector) -> Vector:
    bits = (0.0 - score).view(np.int32)  # unlike a change of sign, this gives both zeros the same bits
    return (m.cast(_ordered_in_kernel(m, bits), np.int64) << 32) | number


@primitive(types.float32)
def _score_of(m: Emitter, /, key: Vector) -> Vector:
    return 0.0 - _ordered_in_kernel(m, m.cast(key >> 32, np.int32)).view(np.float32)


@primitive(types.int64)
def _sum_over_lanes(m: Emitter, lanes: int, earlier_only: bool, /, count: Vector) -> Vector:
    """The sum of `count` over all lanes, or over those before this one."""
    total = m.cast(count, np.uint32)
    earlier = m.constant(0, np.uint32)
    for bit in range(lanes.bit_length() - 1):
        other = m.exchange(total.view(np.float32), 1 << bit, lanes).view(np.uint32)
        earlier = m.where((m.lane(lanes) & (1 << bit)) != 0, earlier + other, earlier)
        total = total + other
    return m.cast(earlier if earlier_only else total, np.int64)


@primitive()
def _synchronize(m: Emitter, lanes: int, /) -> None:
    m.synchronize(lanes)


key_of = _key_of()
score_of = _score_of()


@inline
def append(buffers: Buffers, query: int, score: float, number: int) -> None:
    """Any number of threads may append at once. The order that they leave changes no result."""
    place = buffers.offsets[query] + atomic_add(buffers.counts, query, 1)
    if 0 <= place < min(buffers.offsets[query + 1], len(buffers.keys)):
        buffers.keys[place] = key_of(score, number)


@functools.cache
def _cut_kernel(lanes: int) -> ItemKernel:
    total_of = _sum_over_lanes(lanes, False)
    earlier_of = _sum_over_lanes(lanes, True)
    synchronize = _synchronize(lanes)

    @item_kernel
    def cut_back(query: int, lane: int, lanes: int, buffers: Buffers, tolerated: int, best: Array) -> None:
        keys = buffers.keys
        start, end = span(buffers.offsets, query, len(keys))
        count = min(int(buffers.counts[query]), end - start)
        if count <= tolerated:
            return
        k = min(best.shape[1], count)
        # Bisect for a limit that exactly k keys are within. There is one, since no two keys are equal.
        low = _LOWEST_KEY
        limit = high = NO_KEY
        while True:
            own = 0
            for i in range(lane, count, lanes):
                own += keys[np.uint64(start + i)] <= limit
            within = total_of(own)
            if within == k or low >= high:
                break
            if within < k:
                low = limit + 1
            else:
                high = limit
            limit = (low & high) + ((low ^ high) >> 1)  # the middle, without overflow
        first = place = int(earlier_of(own))
        for i in range(lane, count, lanes):
            if place < min(first + own, k):
                best[query, place] = keys[start + i]
                place += keys[start + i] <= limit
        synchronize()  # all lanes must have read before any writes
        for i in range(first, place):
            keys[start + i] = best[query, i]
        if lane == 0 and count > k:
            buffers.counts[query] = k
            buffers.bars[query] = score_of(limit)

    return cut_back


def cut(device: Device, buffers: Buffers, best: Array, tolerated: int, expected: int) -> None:
    """Cut each buffer that holds more than `tolerated` keys back to its best, and copy those to `best`.

    `expected` is about how many keys a buffer holds.
    """
    lanes = 1 if device is CPU else lanes_for(expected / _KEYS_PER_LANE)
    work = 256 * expected * len(best)
    device.launch(_cut_kernel(lanes), len(best), buffers, tolerated, best, lanes=lanes, work=work)


def scores_and_numbers(device: Device, best: Array) -> tuple[Array, Array]:
    """Sort each row of keys, and take them apart. `NO_KEY` gives -inf and -1."""
    device.sort(best)
    scores = np.float32(0) - _ordered((best >> 32).astype(INT32)).view(FLOAT32)
    return scores, device.xp.where(best == NO_KEY, -1, best & MAX_CANDIDATES)
