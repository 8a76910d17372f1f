"""Grouping by row: a stable radix sort of each table's (row, source) pairs, packed in an int64.

A thread takes a share of the bags, and runs `linearize` and `sort_pairs` on it. If the share is a whole
table, that is all. If not, it sorts by the rows' lowest digit only. In a second round, each thread takes
one range of that digit from all of the table's shares, and sorts it by the other digits into a part.
So no thread reads all the ids, yet a row's pairs always end up together, in the batch's order.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from jagged.backend.compiler.primitives import atomic_add
from jagged.backend.copies import copy_bytes, prefetch_byte
from jagged.backend.dtypes import Array
from jagged.backend.kernels import claim, inline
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
from tbe.cpu.shares import (
    BEGIN,
    COUNTS,
    DIGIT_BITS,
    DIGITS,
    END,
    FEATURE,
    PART_CLAIMS,
    PLACE,
    SAMPLE,
    SHARE_CLAIMS,
    TABLE,
    cut,
)

_BYTES_PER_ID = 64  # sorting an id takes about as long as moving this much
_ONE = np.float32(1)


class Runs(NamedTuple):
    """Each id as `row << shift | source`. The source is the element where the id's gradient begins.

    Where gradients are scaled, it is the id's place instead, and indexes `elements` and `scales`.
    """

    shares: Array  # the pairs of each part lie sorted in keys[BEGIN:END]
    first_shares: Array  # of each table
    keys: Array
    shift: int
    elements: Array
    scales: Array  # empty when every scale is 1


class Scratch(NamedTuple):
    by_low_digit: Array  # the pairs of tables that have several shares
    spares: Array  # room for every task to have a new spare
    counts: Array


@inline
def _scale_bag(
    batch: KernelBatch, f: int, start: int, stop: int, element: int, runs: Runs, place: int
) -> None:
    """Note from `place` on where the gradient of each of a bag's ids begins, and what multiplies it."""
    feature, ids, weights = batch.features[f], batch.ids, batch.weights
    count = count_ids(ids, start, stop, feature[ROWS], feature[PADDING]) if feature[POOLING] == MEAN else 1
    for i in range(start, stop):
        if feature[POOLING] == MAX:
            element = (feature[COPY] * len(ids) + i) * feature[DIM]
        runs.elements[uint64(place)] = element
        runs.scales[uint64(place)] = (weights[uint64(i)] if len(weights) else _ONE) / np.float32(count)
        place += 1


@inline
def linearize(batch: KernelBatch, runs: Runs, s: int, pairs: Array) -> int:
    """Check the ids of share `s`, and write their pairs. Returns how many there are."""
    share, after, ids = runs.shares[s], runs.shares[s + 1], batch.ids
    size, place, room, scaled, shift = 0, share[PLACE], after[PLACE], len(runs.scales) > 0, runs.shift & 63
    for f in range(share[FEATURE], after[FEATURE] + (after[SAMPLE] > 0)):
        feature = batch.features[f]
        limit, padding, first_bag = feature[ROWS], feature[PADDING], feature[FIRST_BAG]
        first_element, stride = feature[START], feature[STRIDE]
        end = after[SAMPLE] if f == after[FEATURE] else feature[BAGS]
        for sample in range(share[SAMPLE] if f == share[FEATURE] else 0, end):
            start, stop = bag_bounds(batch, first_bag + sample)
            if place + stop - start > room:
                batch.status[BAD_OFFSETS] = 1
                break
            source, bad = first_element + sample * stride, 0
            if scaled:
                _scale_bag(batch, f, start, stop, source, runs, place)
                source = place
            for i in range(start, stop):
                row = ids[uint64(i)]
                if uint64(row) >= uint64(limit):
                    bad += 1
                elif row != padding:
                    pairs[uint64(size)] = row << shift | source
                    size += 1
                source += scaled
            place += stop - start
            if bad:
                report_bad_ids(batch, first_bag + sample, bad)
    return size * batch.features[share[FEATURE], TRAINED]


@inline
def _next_place(counts: Array, value: int) -> int:
    place = counts[uint64(value)]
    counts[uint64(value)] = place + 1
    return place


@inline
def sort_pairs(
    keys: Array, other: Array, size: int, shift: int, bits: int, passes: int, counts: Array
) -> None:
    """Sort by digits of `bits`, from bit `shift` up. Each pass moves the keys to the other array.

    It leaves in `counts` where each value of the last digit ends.
    """
    mask = (1 << bits) - 1
    for done in range(passes):
        low = (shift + done * bits) & 63
        for value in range(mask + 1):
            counts[uint64(value)] = 0
        for i in range(size):
            prefetch_byte(other, i)  # the hardware cannot foresee scattered stores
            counts[uint64(keys[i] >> low & mask)] += 1
        before = 0
        for value in range(mask + 1):
            counts[uint64(value)], before = before, before + counts[uint64(value)]
        # Many machines hold each load until the address of every earlier store is known. There, finding
        # four places before storing at any halves the time.
        for i in range(0, size - 3, 4):
            a, b, c, d = keys[uint64(i)], keys[uint64(i + 1)], keys[uint64(i + 2)], keys[uint64(i + 3)]
            w, x = _next_place(counts, a >> low & mask), _next_place(counts, b >> low & mask)
            y, z = _next_place(counts, c >> low & mask), _next_place(counts, d >> low & mask)
            other[w], other[x], other[y], other[z] = a, b, c, d
        for i in range(size & -4, size):
            other[_next_place(counts, keys[i] >> low & mask)] = keys[i]
        keys, other = other, keys


@inline
def _spare(runs: Runs, claims: int, spare: tuple[int, int], size: int) -> tuple[int, int]:
    """The start and length of room for `size` keys: if it can be, the thread's last, which is in cache."""
    if size <= spare[1]:
        return spare
    return atomic_add(runs.shares[-1], claims, size + size // 4), size + size // 4


@DirectKernel
def _sort_shares(thread: int, threads: int, batch: KernelBatch, runs: Runs, scratch: Scratch) -> None:
    count, spare = runs.first_shares[-1], (0, 0)
    for turn in range(count):
        s = (turn + thread * count // threads) % count
        if claim(runs.shares[s], SHARE_CLAIMS):
            continue
        share, begin = runs.shares[s], runs.shares[s, PLACE]
        whole = runs.first_shares[share[TABLE] + 1] - runs.first_shares[share[TABLE]] == 1
        passes, keys = (share[DIGITS], runs.keys[begin:]) if whole else (1, scratch.by_low_digit[begin:])
        spare = _spare(runs, SHARE_CLAIMS, spare, runs.shares[s + 1, PLACE] - begin)
        other = scratch.spares[spare[0] :]
        if passes % 2:  # so that the last pass leaves the spare
            keys, other = other, keys
        size = linearize(batch, runs, s, keys)
        sort_pairs(keys, other, size, runs.shift, share[DIGIT_BITS], passes, scratch.counts[share[COUNTS] :])
        share[BEGIN], share[END] = begin, begin + size


@inline
def _below(value: int, s: int, runs: Runs, scratch: Scratch) -> int:
    """How many pairs of share `s` have a lowest digit below `value`."""
    return scratch.counts[uint64(runs.shares[uint64(s), uint64(COUNTS)] + value - 1)] if value else 0


@inline
def _start_of_part(s: int, first: int, end: int, runs: Runs, scratch: Scratch) -> tuple[int, int]:
    """Cut the table of shares `first` to `end` evenly. Returns part `s`'s first value and first pair."""
    low, high, before = 0, 1 << runs.shares[first, DIGIT_BITS], 0
    for other in range(first, end):
        before += _below(high, other, runs, scratch)
    wanted = before * (s - first) // (end - first)
    while low < high:
        middle, count = (low + high) >> 1, 0
        for other in range(first, end):
            count += _below(middle, other, runs, scratch)
        if count < wanted:
            low = middle + 1
        else:
            high, before = middle, count
    return high, before


@DirectKernel
def _sort_parts(thread: int, threads: int, runs: Runs, scratch: Scratch) -> None:
    shares, count, spare = runs.shares, runs.first_shares[-1], (0, 0)
    for turn in range(count):
        s = (turn + thread * count // threads) % count
        first, end = runs.first_shares[shares[s, TABLE]], runs.first_shares[shares[s, TABLE] + 1]
        if end - first == 1 or claim(shares[s], PART_CLAIMS):
            continue
        low, before = _start_of_part(s, first, end, runs, scratch)
        high, until = _start_of_part(s + 1, first, end, runs, scratch)
        begin, bits, passes = shares[first, PLACE] + before, shares[s, DIGIT_BITS], shares[s, DIGITS] - 1
        keys, size = runs.keys[begin:], 0
        spare = _spare(runs, PART_CLAIMS, spare, until - before)
        other = scratch.spares[spare[0] :]
        if passes % 2:
            keys, other = other, keys
        for value in range(low, high):
            for share in range(first, end):  # in turn, which keeps the batch's order
                start = _below(value, share, runs, scratch)
                length = _below(value + 1, share, runs, scratch) - start
                copy_bytes(keys, size, scratch.by_low_digit, shares[share, PLACE] + start, 8 * length)
                size += length
        counts = scratch.counts[shares[s, COUNTS] + (1 << bits) :]
        sort_pairs(keys, other, size, runs.shift + bits, bits, passes, counts)
        shares[s, BEGIN], shares[s, END] = begin, begin + size


def group_by_row(plan: Plan, batch: KernelBatch) -> Runs:
    """Check every id, and sort. Nothing is written to the tables."""
    count = threads.threads_for(plan.copies * len(batch.ids) * _BYTES_PER_ID)
    shares, first_shares = cut(batch, plan.first_features, count)
    row_bits = plan.row_bits
    end = first_shares.item(-1)
    pairs, split = shares.item(end, PLACE), end >= len(first_shares)
    scaled = plan.scaled or len(batch.weights) > 0 or row_bits + batch.size.bit_length() > 63
    shift = (pairs if scaled else batch.size).bit_length()
    if row_bits + shift > 63:
        raise ValueError(f"{pairs} ids are too many for one update of a table of about 2**{row_bits} rows")

    # The allocator keeps one large block for the next step. Several, it would hand back to the system.
    spares = pairs * (1 + split + 2 * scaled)
    block = np.empty(spares + pairs + pairs // 4, np.int64)
    elements, scales = plan.no_integers, plan.no_floats
    if scaled:
        elements, scales = block[spares - pairs : spares], block[spares - 2 * pairs : spares].view(np.float32)
    runs = Runs(shares, first_shares, block[:pairs], shift, elements, scales)
    scratch = Scratch(block[pairs:], block[spares:], np.empty(shares.item(end, COUNTS), np.uint32))
    count = count if count == 1 else threads.threads_for(pairs * _BYTES_PER_ID)
    threads.run([_sort_shares.call((batch.ids.dtype, batch.offsets.dtype), batch, runs, scratch)], count)
    if split:
        threads.run([_sort_parts.call(None, runs, scratch)], count)
    return runs
