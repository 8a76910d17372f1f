"""Grouping by row: a stable radix sort of each table's (row, source) pairs, packed in an int64."""

import itertools
from typing import NamedTuple

import numpy as np
from numba import uint64

from jagged.backend.dtypes import Array
from jagged.backend.kernels import claim, cpu_kernel, inline
from jagged.backend.runtime import threads
from tbe._tables.fields import (
    BAD_OFFSETS,
    BAGS,
    COPY,
    FIRST_BAG,
    MAX,
    MEAN,
    PADDING,
    POOLING,
    ROWS,
    START,
    STRIDE,
    TRAINED,
    Bags,
    bag_bounds,
    count_ids,
    report_bad_ids,
)
from tbe._tables.plan import Layout, Plan

# A segment is what one thread sorts: a table's pairs, or for a table with much of the work, those
# whose row ends in the bits PART. Either way a row's pairs stay together and in the batch's order.
TABLE, FIRST_FEATURE, END_FEATURE, ROW_BITS, DIM, PART, PART_BITS, BEGIN, END = range(9)

_DIGIT_BITS = 12  # the counts of a wider digit would not stay in L1
_MAX_PART_BITS = 3  # every part scans all of its table's ids
_UNSPLIT_SHARE = 1.25  # of a thread's work
_BYTES_PER_ID = 64  # sorting an id takes about as long as moving this much
_ONE = np.float32(1)


class Runs(NamedTuple):
    """Each segment's pairs lie sorted in keys[BEGIN:END], as row << shift | source."""

    segments: np.ndarray
    first_segments: list[int]  # of each table
    keys: np.ndarray
    shift: int
    # Empty when every scale is 1, and the source is the gradient's element. Else the source indexes these.
    elements: np.ndarray
    scales: np.ndarray


@inline
def _sort_by_digit(source: Array, target: Array, size: int, shift: int, bits: int, counts: Array) -> None:
    shift, mask = shift & 63, (1 << bits) - 1
    for digit in range(mask + 1):
        counts[uint64(digit)] = 0
    for i in range(size):
        counts[uint64(source[i] >> shift & mask)] += 1
    before = 0
    for digit in range(mask + 1):
        count = counts[uint64(digit)]
        counts[uint64(digit)] = before
        before += count
    for i in range(size):
        key = source[i]
        digit = uint64(key >> shift & mask)
        place = counts[digit]
        counts[digit] = place + 1
        target[place] = key


@cpu_kernel
def _sort_segments(
    thread: int, threads: int, claims: Array, segments: Array, bags: Bags,
    keys: Array, spare: Array, shift: int, elements: Array, scales: Array, counts: Array,
) -> None:  # fmt: skip
    features, ids, weights, status = bags.features, bags.ids, bags.weights, bags.status
    for turn in range(len(segments)):
        s = (turn + thread * len(segments) // threads) % len(segments)
        if claim(claims, s):
            continue
        part, part_bits, begin = segments[s, PART], segments[s, PART_BITS], segments[s, BEGIN]
        room, part_mask = segments[s, END] - begin, (1 << part_bits) - 1

        # Few pairs get narrow digits, or clearing the counts would cost more than the sort.
        widest = 4
        while widest < _DIGIT_BITS and 1 << widest < room:
            widest += 1
        bits = max(segments[s, ROW_BITS] - part_bits, 0)
        passes = (bits + widest - 1) // widest
        source, target = keys[begin:], spare[thread]  # a thread's spare stays in its cache
        if passes % 2:  # so that the last pass fills `keys`
            source, target = target, source

        end = 0
        for f in range(segments[s, FIRST_FEATURE], segments[s, END_FEATURE]):
            limit, padding, pooling = features[f, ROWS], features[f, PADDING], features[f, POOLING]
            first_bag, first_element, stride = features[f, FIRST_BAG], features[f, START], features[f, STRIDE]
            for sample in range(features[f, BAGS]):
                start, stop = bag_bounds(bags, first_bag + sample)
                if end + stop - start > room:
                    status[BAD_OFFSETS] = 1
                    break
                element = first_element + sample * stride
                count = count_ids(ids, start, stop, limit, padding) if pooling == MEAN else 1
                for i in range(start, stop):
                    row = ids[uint64(i)]
                    if uint64(row) >= uint64(limit):
                        report_bad_ids(bags, first_bag + sample, int(part == 0))
                        continue
                    source[uint64(end)] = row << shift | (begin + end if len(scales) else element)
                    if len(scales):
                        routed = (features[f, COPY] * len(ids) + i) * segments[s, DIM]
                        elements[begin + end] = routed if pooling == MAX else element
                        weight = weights[uint64(i)] if len(weights) else _ONE
                        scales[begin + end] = weight / np.float32(count)
                    # A pair that is not kept is overwritten by the next.
                    end += (row & part_mask == part) & (row != padding)

        end *= features[segments[s, FIRST_FEATURE], TRAINED]
        segments[s, END] = begin + end
        for done in range(passes):
            low, high = bits * done // passes, bits * (done + 1) // passes
            _sort_by_digit(source, target, end, shift + part_bits + low, high - low, counts[thread])
            source, target = target, source


def whole_tables(plan: Plan[Runs]) -> np.ndarray:
    """One segment per table."""
    segments = np.zeros((len(plan.stores), END + 1), np.int64)
    for t, store in enumerate(plan.stores):
        bits = (store.table.num_embeddings - 1).bit_length()
        segments[t, :PART] = t, *plan.first_features[t : t + 2], bits, store.table.embedding_dim
    return segments


def _ids_per_table(plan: Plan[Runs], batch: Bags) -> list[int]:
    starts, stops = batch.offsets[batch.features[:, FIRST_BAG : BAGS + 1].T.cumsum(0)].tolist()
    # Offsets are not trusted here, and the kernel stays within the room that it is given.
    sizes = [
        stop - start if 0 <= start <= stop <= len(batch.ids) else 0 for start, stop in zip(starts, stops)
    ]
    return [sum(sizes[first:end]) for first, end in itertools.pairwise(plan.first_features)]


def _split(tables: np.ndarray, sizes: list[int], count: int) -> tuple[np.ndarray, list[int], list[int]]:
    """Cut each table that exceeds a thread's share. Returns segments, their room, and each table's first."""
    shares = np.array(sizes) * count / sum(sizes)
    part_bits = np.searchsorted(_UNSPLIT_SHARE * 2.0 ** np.arange(_MAX_PART_BITS), shares)
    parts = 1 << part_bits
    segments, first_segments = tables.repeat(parts, 0), [0, *parts.cumsum().tolist()]
    segments[:, PART_BITS] = part_bits.repeat(parts)
    segments[:, PART] = np.arange(len(segments)) - np.repeat(first_segments[:-1], parts)
    return segments, np.repeat(sizes, parts).tolist(), first_segments


def group_by_row(plan: Plan[Runs], tables: np.ndarray, layout: Layout, batch: Bags) -> Runs:
    """Check every id, and sort. Nothing is written to the tables."""
    row_bits, scaled = max(tables[:, ROW_BITS].tolist()), plan.scaled
    sizes = _ids_per_table(plan, batch)
    total, largest = sum(sizes), max(sizes)
    count = threads.threads_for(total * _BYTES_PER_ID)
    if largest * count > _UNSPLIT_SHARE * total:
        segments, sizes, first_segments = _split(tables, sizes, count)
    else:
        segments, first_segments = tables.copy(), list(range(len(tables) + 1))
    bounds = [0, *itertools.accumulate(sizes)]
    segments[:, BEGIN], segments[:, END] = bounds[:-1], bounds[1:]
    room, count = bounds[-1], min(count, len(segments))

    scaled = scaled or len(batch.weights) > 0 or row_bits + layout.size.bit_length() > 63
    shift = (room if scaled else layout.size).bit_length()
    if row_bits + shift > 63:
        raise ValueError(f"{total} ids are too many for one update of a table of about 2**{row_bits} rows")
    keys, spare = np.empty(room, np.int64), np.empty((count, largest), np.int64)
    elements, scales = np.empty(room * scaled, np.int64), np.empty(room * scaled, np.float32)
    claims, counts = np.zeros(len(segments), np.int64), np.empty((count, 1 << _DIGIT_BITS), np.uint32)
    inputs = (claims, segments, batch)
    threads.run([(_sort_segments, (*inputs, keys, spare, shift, elements, scales, counts))], count)
    return Runs(segments, first_segments, keys, shift, elements, scales)


def renumber(runs: Runs) -> tuple[Runs, list[np.ndarray]]:
    """Replace each row by its rank among its table's rows in the batch, and list those rows."""
    distinct = []
    for first, end in itertools.pairwise(runs.first_segments):
        parts = [runs.keys[begin:stop] for begin, stop in runs.segments[first:end, BEGIN:].tolist()]
        distinct.append(np.unique(np.concatenate(parts) >> runs.shift))
        for keys in parts:
            rows = keys >> runs.shift
            keys += (np.searchsorted(distinct[-1], rows) - rows) << runs.shift
    return runs, distinct
