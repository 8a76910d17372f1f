"""Grouping by row on several threads, however few the tables are. Read `group.py` first.

The batch is cut into chunks of about equal size, each a stretch of one table's bags. A thread owns one chunk
at a time. If the chunk is a whole table, the thread sorts it as in `group.py`. A larger table takes two
rounds. Here are eight ids, in samples a to h, for two threads and with decimal digits:

                                        chunk 0             chunk 1
    The pairs, in the batch's order     31a 12b 50c 12d     47e 31f 28g 90h
    Round 1 sorts by the last digit     50c 31a 12b 12d     90h 31f 47e 28g

In round 2 a thread owns a range of that digit, and collects it from all the chunks into a part. The ranges
are chosen so that the parts are about equal: here they are 0 to 1, and 2 to 9.

                                        part 0              part 1
    Collected, digit by digit           50c 90h 31a 31f     12b 12d 47e 28g
    Sorted by the other digits          31a 31f 50c 90h     12b 12d 28g 47e

No thread reads all the ids, yet each row's pairs end up together, in the batch's order. So a row's gradients
are added in the same order as on one thread, and give the same bits.
"""

from typing import NamedTuple

import numpy as np
from numba import uint64

from jagged.backend.copies import copy_bytes
from jagged.backend.dtypes import Array
from jagged.backend.kernels import claim, inline
from jagged.backend.runtime import threads
from jagged.backend.runtime.threads import DirectKernel
from tbe._tables.fields import BAGS, FIRST_BAG, ROWS, TRAINED, KernelBatch
from tbe._tables.plan import Plan
from tbe.cpu.group import (
    STARTS_SHAPE,
    WIDEST_DIGIT,
    Runs,
    bit_length,
    digit_width,
    find_starts,
    linearize,
    move_by_digit,
    new_runs,
    sort_pairs,
)

_CHUNKS_PER_THREAD = 2  # so that a thread that falls behind can be helped

# A table has as many parts as chunks, so `runs.first_parts` numbers both.
CHUNK = np.dtype(
    [
        ("first_bag", np.int64),  # Here the bag of feature f for a sample is f * batch.samples + sample.
        ("end_bag", np.int64),
        ("begin", np.int64),  # the room for its pairs
        ("end", np.int64),
        ("row_bits", np.int64),
        ("digit_bits", np.int64),  # how many of those round 1 sorts by
        ("digit_ends", np.int64),  # its row of `Scratch.digit_ends`, or _WHOLE_TABLE
    ],
    align=True,
)
_WHOLE_TABLE = -1


class Scratch(NamedTuple):
    chunks: Array  # of dtype CHUNK
    by_digit: Array  # the pairs after round 1
    digit_ends: Array  # a row for each chunk of a split table: where each digit's pairs end in it
    spare: Array
    starts: Array  # for each thread's `sort_pairs`
    claims: Array  # for each of the two rounds, a counter for each chunk


@inline
def _ids_before(batch: KernelBatch, first_ids: Array, bag: int) -> int:
    """How many ids come before a bag. The offsets are not checked yet, so this is held in range."""
    f = bag // batch.samples
    first_bag = batch.features[f, FIRST_BAG]
    sample = min(bag % batch.samples, batch.features[f, BAGS])
    within = batch.offsets[first_bag + sample] - batch.offsets[first_bag]
    return first_ids[f] + max(0, min(within, first_ids[f + 1] - first_ids[f]))


@DirectKernel
def _cut(
    thread: int,
    threads: int,
    batch: KernelBatch,
    first_features: Array,
    first_ids: Array,
    runs: Runs,
    chunks: Array,
    wanted: int,
) -> None:
    """Describe about `wanted` chunks. `first_ids` counts the ids before each feature."""
    total = len(runs.pairs)
    c = 0
    split_chunks = 0
    for table in range(len(first_features) - 1):
        first_feature = first_features[table]
        end_feature = first_features[table + 1]
        size = first_ids[end_feature] - first_ids[first_feature]
        # Round to the nearest number, since a table that stays whole is spared the second round.
        pieces = max(1, (2 * size * wanted + total) // max(2 * total, 1))
        bag = first_feature * batch.samples
        place = first_ids[first_feature]
        for piece in range(pieces):
            runs.parts[c].table = table
            chunk = chunks[c]
            chunk.first_bag = bag
            chunk.begin = place
            chunk.end_bag = end_feature * batch.samples
            chunk.end = first_ids[end_feature]
            if piece + 1 < pieces:  # Bisect for the last bag that starts within this piece's fraction.
                goal = first_ids[first_feature] + size * (piece + 1) // pieces
                beyond = chunk.end_bag
                while beyond - bag > 1:
                    middle = (bag + beyond) >> 1
                    before = _ids_before(batch, first_ids, middle)
                    if before <= goal:
                        bag = middle
                        place = max(place, before)
                    else:
                        beyond = middle
                chunk.end_bag = bag
                chunk.end = place
            chunk.row_bits = bit_length(batch.features[first_feature, ROWS] - 1)
            chunk.digit_bits = digit_width(size // pieces, chunk.row_bits)
            chunk.digit_ends = _WHOLE_TABLE
            if pieces > 1:
                chunk.digit_ends = split_chunks
                split_chunks += 1
            c += 1
        runs.first_parts[table + 1] = c


@DirectKernel
def _first_round(thread: int, threads: int, batch: KernelBatch, runs: Runs, scratch: Scratch) -> None:
    num_chunks = runs.first_parts[-1]
    samples = max(batch.samples, 1)
    # A whole table has less than one thread's fraction of the pairs. The same spare stays in cache for all.
    spare = scratch.spare[thread * (len(scratch.spare) // threads) :]
    for turn in range(num_chunks):
        # Each thread starts on the tables that it has looked up, whose ids are in its cache.
        c = (turn + thread * num_chunks // threads) % num_chunks
        if claim(scratch.claims[0], c) > 0:
            continue
        chunk = scratch.chunks[c]
        end = chunk.begin
        for f in range(chunk.first_bag // samples, (chunk.end_bag + samples - 1) // samples):
            first_sample = max(chunk.first_bag - f * samples, 0)
            end_sample = min(chunk.end_bag - f * samples, batch.features[f, BAGS])
            end = linearize(batch, runs, f, first_sample, end_sample, end, chunk.end)
            if not batch.features[f, TRAINED]:
                end = chunk.begin
        runs.parts[c].begin = chunk.begin
        runs.parts[c].end = end

        pairs = runs.pairs[chunk.begin :]
        size = end - chunk.begin
        if chunk.digit_ends == _WHOLE_TABLE:
            sort_pairs(pairs, spare, size, runs.shift, chunk.row_bits, scratch.starts[thread])
        else:
            out = scratch.by_digit[chunk.begin :]
            places = scratch.digit_ends[chunk.digit_ends :]
            find_starts(pairs, out, size, runs.shift, chunk.digit_bits, 1, places)
            move_by_digit(pairs, out, size, runs.shift, chunk.digit_bits, places[0])


@inline
def _pairs_below(scratch: Scratch, first: int, end: int, digit: int) -> int:
    """How many pairs of the chunks from `first` up to `end` have a last digit below `digit`."""
    count = 0
    if digit > 0:
        for c in range(first, end):
            count += scratch.digit_ends[uint64(scratch.chunks[uint64(c)].digit_ends), uint64(digit - 1)]
    return count


@inline
def _first_digit(scratch: Scratch, first: int, end: int, part: int) -> int:
    """Bisect for the digit at which a part begins, in the table of the chunks from `first` up to `end`."""
    low = 0
    high = 1 << scratch.chunks[first].digit_bits
    goal = _pairs_below(scratch, first, end, high) * (part - first) // (end - first)
    while low < high:
        middle = (low + high) >> 1
        if _pairs_below(scratch, first, end, middle) < goal:
            low = middle + 1
        else:
            high = middle
    return high


@DirectKernel
def _second_round(thread: int, threads: int, runs: Runs, scratch: Scratch) -> None:
    num_parts = runs.first_parts[-1]
    for turn in range(num_parts):
        p = (turn + thread * num_parts // threads) % num_parts
        if scratch.chunks[p].digit_ends == _WHOLE_TABLE or claim(scratch.claims[1], p) > 0:
            continue
        part = runs.parts[p]
        first = runs.first_parts[part.table]
        end = runs.first_parts[part.table + 1]
        first_digit = _first_digit(scratch, first, end, p)
        end_digit = _first_digit(scratch, first, end, p + 1)
        part.begin = scratch.chunks[first].begin + _pairs_below(scratch, first, end, first_digit)

        pairs = runs.pairs[part.begin :]
        size = 0
        for digit in range(first_digit, end_digit):
            for c in range(first, end):  # Taking the chunks in turn keeps the batch's order.
                start = _pairs_below(scratch, c, c + 1, digit)
                length = _pairs_below(scratch, c, c + 1, digit + 1) - start
                copy_bytes(pairs, size, scratch.by_digit, scratch.chunks[uint64(c)].begin + start, 8 * length)
                size += length
        part.end = part.begin + size

        sorted_bits = scratch.chunks[p].digit_bits
        other_bits = max(scratch.chunks[p].row_bits - sorted_bits, 0)
        spare = scratch.spare[part.begin :]
        sort_pairs(pairs, spare, size, runs.shift + sorted_bits, other_bits, scratch.starts[thread])


def sort_chunks(plan: Plan, batch: KernelBatch, first_ids: Array, num_threads: int) -> Runs:
    """Check every id, and sort. `first_ids` counts the ids before each feature, and ends with their total."""
    wanted = _CHUNKS_PER_THREAD * num_threads
    most_chunks = len(plan.stores) + wanted
    runs, block = new_runs(plan, batch, first_ids.item(-1), most_chunks, spares=2)
    scratch = Scratch(
        chunks=np.empty(most_chunks, CHUNK),
        by_digit=block[0],
        digit_ends=np.empty((2 * wanted, 1 << WIDEST_DIGIT), np.uint32),
        spare=block[1],
        starts=np.empty((num_threads, *STARTS_SHAPE), np.uint32),
        claims=np.zeros((2, most_chunks), np.int64),
    )
    variant = (batch.ids.dtype, batch.offsets.dtype)
    threads.run([_cut.call(variant, batch, plan.first_features, first_ids, runs, scratch.chunks, wanted)], 1)
    threads.run([_first_round.call(variant, batch, runs, scratch)], num_threads)
    if runs.first_parts.item(-1) > len(plan.stores):
        threads.run([_second_round.call(None, runs, scratch)], num_threads)
    return runs
