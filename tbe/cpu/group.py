"""Grouping by row, on one thread: a stable radix sort of each table's (row, source) pairs.

The thread owns the whole batch, and takes its tables in turn. `linearize` checks a table's ids, and pairs
each with the position of its gradient. `sort_pairs` then brings the pairs of each row together in a run,
still in the batch's order. `split.py` divides the same work among several threads.

`@DirectKernel` stands for `@njit(nogil=True)`, and `@inline` and `@subroutine` for functions that it calls.
Indices are cast to `uint64` in inner loops, which spares them Numba's test for a negative index.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from jagged.backend.copies import copy_bytes, prefetch_byte
from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline, subroutine
from jagged.backend.runtime import threads
from jagged.backend.runtime.threads import DirectKernel
from tbe._tables.fields import (
    BAD_OFFSETS,
    BAGS,
    COPY,
    DIM,
    FIRST_BAG,
    MAX,
    MEAN,
    PADDING,
    POOLING,
    ROWS,
    START,
    STRIDE,
    TRAINED,
    KernelBatch,
    bag_bounds,
    count_ids,
    report_bad_ids,
)
from tbe._tables.plan import Plan

WIDEST_DIGIT = 12  # bits; the counts of a wider one would not stay in the first cache
_NARROWEST_DIGIT = 4
_MOST_PASSES = 6  # enough for 64 bits
STARTS_SHAPE = (_MOST_PASSES, 1 << WIDEST_DIGIT)
_ONE = np.float32(1)

# A part is a stretch of sorted pairs, all of one table. No row has pairs in two parts.
PART = np.dtype([("table", np.int64), ("begin", np.int64), ("end", np.int64)], align=True)


class Runs(NamedTuple):
    """Each id as the int64 `row << shift | source`. The source is the element where its gradient begins.

    Weights, means and maxima need more than that. There the source indexes `elements` and `scales`.
    """

    pairs: Array
    shift: int
    elements: Array  # where each id's gradient begins
    scales: Array  # what multiplies it; both are empty if the source is the element itself
    parts: Array  # of dtype PART; on one thread each table is one part
    first_parts: Array  # of each table, and then the number of parts


@subroutine
def linearize(
    batch: KernelBatch, runs: Runs, f: int, first_sample: int, end_sample: int, place: int, end: int
) -> int:
    """Check some bags of feature `f`, and write their pairs from `place` on. Returns the next free place."""
    feature = batch.features[f]
    num_rows = feature[ROWS]
    padding = feature[PADDING]
    stride = feature[STRIDE]
    element = feature[START] + first_sample * stride
    begin = place
    for bag in range(feature[FIRST_BAG] + first_sample, feature[FIRST_BAG] + end_sample):
        start, stop = bag_bounds(batch, bag)
        if place + stop - start > end:  # Only bags that overlap can outgrow their room.
            batch.status[BAD_OFFSETS] = 1
            break
        bad_ids = 0
        for i in range(start, stop):
            row = batch.ids[uint64(i)]
            if uint64(row) >= uint64(num_rows):
                bad_ids += 1
            elif row != padding:
                runs.pairs[uint64(place)] = row << runs.shift | element
                place += 1
        if bad_ids:
            report_bad_ids(batch, bag, bad_ids)
        element += stride
    if len(runs.scales):
        return _note_scales(batch, runs, f, first_sample, end_sample, begin, place)
    return place


@subroutine
def _note_scales(
    batch: KernelBatch, runs: Runs, f: int, first_sample: int, end_sample: int, place: int, end: int
) -> int:
    """Write the pairs again, each with its own place as its source. There, note its element and its scale."""
    feature = batch.features[f]
    num_rows = feature[ROWS]
    padding = feature[PADDING]
    pooling = feature[POOLING]
    for sample in range(first_sample, end_sample):
        start, stop = bag_bounds(batch, feature[FIRST_BAG] + sample)
        element = feature[START] + sample * feature[STRIDE]
        count = count_ids(batch.ids, start, stop, num_rows, padding) if pooling == MEAN else 1
        for i in range(start, stop):
            row = batch.ids[uint64(i)]
            if uint64(row) < uint64(num_rows) and row != padding and place < end:
                if pooling == MAX:  # Each id has a gradient of its own, from `route_to_maxima`.
                    element = (feature[COPY] * len(batch.ids) + i) * feature[DIM]
                weight = batch.weights[uint64(i)] if len(batch.weights) else _ONE
                runs.pairs[uint64(place)] = row << runs.shift | place
                runs.elements[uint64(place)] = element
                runs.scales[uint64(place)] = weight / np.float32(count)
                place += 1
        if place == end:  # Bags that overlap could otherwise take far longer than the batch's ids.
            break
    return place


@subroutine
def find_starts(
    pairs: Array, out: Array, size: int, low_bit: int, width: int, passes: int, starts: Array
) -> None:
    """Cut the bits from `low_bit` up into digits of `width` bits, one for each pass of the sort.

    `starts[p, digit]` becomes the place where pass `p` must put the first pair that has that digit.
    """
    mask = (1 << width) - 1
    for p in range(passes):
        # Counting every digit before any pair moves is quicker, since equal digits are not yet neighbours.
        counts = starts[p]
        shift = low_bit + p * width
        for digit in range(mask + 1):
            counts[uint64(digit)] = 0
        for i in range(0, size - 3, 4):  # Take four at a time, as in `move_by_digit`.
            prefetch_byte(out, i)  # The hardware cannot foresee the scattered stores to come.
            a = pairs[uint64(i)]
            b = pairs[uint64(i + 1)]
            c = pairs[uint64(i + 2)]
            d = pairs[uint64(i + 3)]
            counts[uint64(a >> shift & mask)] += 1
            counts[uint64(b >> shift & mask)] += 1
            counts[uint64(c >> shift & mask)] += 1
            counts[uint64(d >> shift & mask)] += 1
        for i in range(size - size % 4, size):
            counts[uint64(pairs[uint64(i)] >> shift & mask)] += 1
        total = 0
        for digit in range(mask + 1):
            count = counts[uint64(digit)]
            counts[uint64(digit)] = total
            total += count


@inline
def _take_place(places: Array, digit: int) -> int:
    place = places[uint64(digit)]
    places[uint64(digit)] = place + 1
    return place


@subroutine
def move_by_digit(pairs: Array, out: Array, size: int, low_bit: int, width: int, places: Array) -> None:
    """One pass of the sort. `places` says where each digit starts in `out`, and afterwards where it ends."""
    mask = (1 << width) - 1
    # Many machines hold each load back until the address of every earlier store is known. There, finding
    # four places before storing at any of them halves the time.
    for i in range(0, size - 3, 4):
        a = pairs[uint64(i)]
        b = pairs[uint64(i + 1)]
        c = pairs[uint64(i + 2)]
        d = pairs[uint64(i + 3)]
        place_a = _take_place(places, a >> low_bit & mask)
        place_b = _take_place(places, b >> low_bit & mask)
        place_c = _take_place(places, c >> low_bit & mask)
        place_d = _take_place(places, d >> low_bit & mask)
        out[place_a] = a
        out[place_b] = b
        out[place_c] = c
        out[place_d] = d
    for i in range(size - size % 4, size):
        out[_take_place(places, pairs[uint64(i)] >> low_bit & mask)] = pairs[uint64(i)]


@inline
def bit_length(value: int) -> int:
    bits = 0
    while value >> bits:
        bits += 1
    return bits


@inline
def digit_width(size: int, bits: int) -> int:
    """How many bits at a time to sort `size` pairs by, if they are to be sorted by `bits` in all."""
    # Few pairs get narrow digits, or else clearing the counts would cost more than the sort.
    widest = max(_NARROWEST_DIGIT, min(bit_length(size), WIDEST_DIGIT))
    passes = max(1, min((bits + widest - 1) // widest, _MOST_PASSES))
    return max(1, (bits + passes - 1) // passes)


@inline
def sort_pairs(pairs: Array, spare: Array, size: int, low_bit: int, bits: int, starts: Array) -> None:
    """Sort in place by `bits` bits, from `low_bit` up, one digit at a time and the lowest first."""
    width = digit_width(size, bits)
    passes = (bits + width - 1) // width
    find_starts(pairs, spare, size, low_bit, width, passes, starts)
    for p in range(passes):
        move_by_digit(pairs, spare, size, low_bit + p * width, width, starts[p])
        pairs, spare = spare, pairs
    if passes % 2:  # The sorted pairs are in the caller's spare array, so bring them back.
        copy_bytes(spare, 0, pairs, 0, 8 * size)


@DirectKernel
def _sort_tables(
    thread: int,
    threads: int,
    batch: KernelBatch,
    first_features: Array,
    runs: Runs,
    spare: Array,
    starts: Array,
) -> None:
    begin = 0
    for table in range(len(runs.parts)):
        end = begin
        for f in range(first_features[table], first_features[table + 1]):
            end = linearize(batch, runs, f, 0, batch.features[f, BAGS], end, len(runs.pairs))
        feature = batch.features[first_features[table]]
        if not feature[TRAINED]:  # The ids of a frozen table are only checked.
            end = begin
        sort_pairs(runs.pairs[begin:], spare, end - begin, runs.shift, bit_length(feature[ROWS] - 1), starts)
        part = runs.parts[table]
        part.table = table
        part.begin = begin
        part.end = end
        runs.first_parts[table + 1] = table + 1
        begin = end


def new_runs(plan: Plan, batch: KernelBatch, room: int, num_parts: int, spares: int) -> tuple[Runs, Array]:
    """Allocate runs for `room` pairs, and a block that starts with `spares` free rows of that length."""
    scaled = plan.scaled or len(batch.weights) > 0 or plan.row_bits + batch.size.bit_length() > 63
    shift = (room if scaled else batch.size).bit_length()
    if plan.row_bits + shift > 63:
        raise ValueError(
            f"{room} ids are too many for one update of a table of about 2**{plan.row_bits} rows"
        )

    # The allocator keeps one large block for the next step, but would hand several back to the system.
    block = np.empty((spares + (3 if scaled else 1), room), np.int64)
    elements = block[spares + 1] if scaled else plan.no_integers
    scales = block[spares + 2].view(np.float32) if scaled else plan.no_floats
    first_parts = np.zeros(len(plan.first_features), np.int64)
    return Runs(block[spares], shift, elements, scales, np.empty(num_parts, PART), first_parts), block


def sort_tables(plan: Plan, batch: KernelBatch, room: int) -> Runs:
    """Check every id, and sort. The batch gives at most `room` pairs."""
    runs, block = new_runs(plan, batch, room, len(plan.stores), spares=1)
    starts = np.empty(STARTS_SHAPE, np.uint32)
    variant = (batch.ids.dtype, batch.offsets.dtype)
    threads.run([_sort_tables.call(variant, batch, plan.first_features, runs, block[0], starts)], 1)
    return runs
