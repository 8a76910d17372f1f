"""Grouping by row: a stable radix sort of each table's (row, source) pairs, packed in an int64."""

from typing import NamedTuple

import numpy as np
from numba import uint64

from jagged.backend import threads
from jagged.backend.dtypes import Array
from jagged.backend.kernels import claim, cpu_kernel, inline
from jagged.backend.primitives import atomic_add
from tbe._batch import Batch
from tbe._fields import (
    BAD_IDS,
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
    bag_bounds,
    count_ids,
)
from tbe._plan import Plan

# A segment is what one thread sorts: a table's pairs, or for a table with much of the work, those
# whose row ends in the bits PART. Either way a row's pairs stay together and in the batch's order.
TABLE, FIRST_FEATURE, END_FEATURE, ROW_BITS, DIM, PART, PART_BITS, BEGIN, END = range(9)

_DIGIT_BITS = 11  # the counts of a wider digit would not stay in L1
_MAX_PART_BITS = 3  # every part scans all of its table's ids
_BYTES_PER_ID = 128  # sorting an id takes about as long as moving this much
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
def _sort_by_digit(
    source: Array, target: Array, begin: int, end: int, shift: int, bits: int, counts: Array
) -> None:
    mask = (1 << bits) - 1
    for digit in range(mask + 1):
        counts[uint64(digit)] = 0
    for i in range(begin, end):
        counts[uint64(source[uint64(i)] >> shift & mask)] += 1
    before = 0
    for digit in range(mask + 1):
        count = counts[uint64(digit)]
        counts[uint64(digit)] = before
        before += count
    for i in range(begin, end):
        key = source[uint64(i)]
        place = uint64(key >> shift & mask)
        target[uint64(begin + counts[place])] = key
        counts[place] += 1


@cpu_kernel
def _sort_segments(
    thread: int, threads: int, claims: Array, segments: Array, features: Array, ids: Array, offsets: Array,
    weights: Array, keys: Array, spare: Array, shift: int, elements: Array, scales: Array, counts: Array,
    status: Array,
) -> None:  # fmt: skip
    for turn in range(len(segments)):
        s = (turn + thread * len(segments) // threads) % len(segments)
        if claim(claims, s):
            continue
        part, part_bits, begin = segments[s, PART], segments[s, PART_BITS], segments[s, BEGIN]
        room, part_mask = segments[s, END], (1 << part_bits) - 1

        # Few pairs get narrow digits, or clearing the counts would cost more than the sort.
        widest = 4
        while widest < _DIGIT_BITS and 1 << widest < room - begin:
            widest += 1
        bits = max(segments[s, ROW_BITS] - part_bits, 0)
        passes = (bits + widest - 1) // widest
        source, target = (spare, keys) if passes % 2 else (keys, spare)  # so that the last pass fills `keys`

        end, bad = begin, 0
        for f in range(segments[s, FIRST_FEATURE], segments[s, END_FEATURE]):
            limit, padding, pooling = features[f, ROWS], features[f, PADDING], features[f, POOLING]
            first_bag, first_element, stride = features[f, FIRST_BAG], features[f, START], features[f, STRIDE]
            for sample in range(features[f, BAGS]):
                start, stop = bag_bounds(offsets, first_bag + sample, ids, status)
                if end + stop - start > room:
                    status[BAD_OFFSETS] = 1
                    break
                element = first_element + sample * stride
                count = count_ids(ids, start, stop, limit, padding) if pooling == MEAN else 1
                for i in range(start, stop):
                    row = ids[uint64(i)]
                    if uint64(row) >= uint64(limit):
                        bad += 1
                        continue
                    source[uint64(end)] = row << shift | (end if len(scales) else element)
                    if len(scales):
                        routed = (features[f, COPY] * len(ids) + i) * segments[s, DIM]
                        elements[uint64(end)] = routed if pooling == MAX else element
                        scales[uint64(end)] = (weights[uint64(i)] if len(weights) else _ONE) / np.float32(
                            count
                        )
                    end += (row & part_mask == part) & (
                        row != padding
                    )  # or the next pair overwrites this one
        if bad and part == 0:
            atomic_add(status, BAD_IDS, bad)

        segments[s, END] = end = end if features[segments[s, FIRST_FEATURE], TRAINED] else begin
        for done in range(passes):
            low, high = bits * done // passes, bits * (done + 1) // passes
            _sort_by_digit(source, target, begin, end, shift + part_bits + low, high - low, counts[thread])
            source, target = target, source


def _whole_tables(plan: Plan) -> tuple[np.ndarray, int, bool]:
    """One segment per table, the bits of the largest row, and whether any table scales its gradients."""
    if "segments" not in plan.memo:
        segments = np.zeros((len(plan.stores), END + 1), np.int64)
        for t, store in enumerate(plan.stores):
            bits = (store.table.num_embeddings - 1).bit_length()
            segments[t, :PART] = t, *plan.first_features[t : t + 2], bits, store.table.embedding_dim
        scaled = plan.pooled and any(store.table.pooling != "sum" for store in plan.stores)
        plan.memo["segments"] = segments, int(segments[:, ROW_BITS].max()), scaled
    return plan.memo["segments"]


def group_by_row(plan: Plan, batch: Batch, status: Array, split: bool = True) -> Runs:
    """Check every id, and sort. Nothing is written to the tables."""
    features, ids, offsets = batch.layout.features, batch.ids, batch.offsets
    segments, row_bits, scaled = _whole_tables(plan)
    first_bags = features[:, FIRST_BAG]
    sizes = offsets[first_bags + features[:, BAGS]].astype(np.int64) - offsets[first_bags]
    sizes = np.add.reduceat(np.minimum(np.maximum(sizes, 0), len(ids)), segments[:, FIRST_FEATURE])
    total = int(sizes.sum())

    count = threads.threads_for(total * _BYTES_PER_ID)
    if split and count > 1 and sizes.max() * count > 1.25 * total:
        part_bits = np.searchsorted(1.25 * 2.0 ** np.arange(_MAX_PART_BITS), sizes * count / total)
        parts = 1 << part_bits
        segments, sizes, first_segments = (
            segments.repeat(parts, 0),
            sizes.repeat(parts),
            [0, *parts.cumsum().tolist()],
        )
        segments[:, PART_BITS] = part_bits.repeat(parts)
        segments[:, PART] = np.arange(len(segments)) - np.repeat(first_segments[:-1], parts)
    else:
        segments, first_segments = segments.copy(), list(range(len(segments) + 1))
    segments[:, END] = ends = sizes.cumsum()
    segments[:, BEGIN] = ends - sizes
    room = int(ends[-1])

    scaled = scaled or len(batch.weights) > 0 or row_bits + batch.layout.size.bit_length() > 63
    shift = (room if scaled else batch.layout.size).bit_length()
    if row_bits + shift > 63:
        raise ValueError(f"{total} ids are too many for one update of a table of about 2**{row_bits} rows")
    keys, spare = np.empty((2, room), np.int64)
    elements, scales = np.empty(room * scaled, np.int64), np.empty(room * scaled, np.float32)
    claims, counts = np.zeros(len(segments), np.int64), np.empty((count, 1 << _DIGIT_BITS), np.int64)
    arguments = (
        claims,
        segments,
        features,
        ids,
        offsets,
        batch.weights,
        keys,
        spare,
        shift,
        elements,
        scales,
    )
    threads.run([(_sort_segments, (*arguments, counts, status))], min(count, len(segments)))
    return Runs(segments, first_segments, keys, shift, elements, scales)


def renumber(plan: Plan, runs: Runs) -> tuple[Runs, list[np.ndarray]]:
    """Replace each row by its rank among its table's rows in the batch, and list those rows."""
    distinct = []
    for begin, end in runs.segments[:, BEGIN:].tolist():
        keys = runs.keys[begin:end]
        rows = keys >> runs.shift
        is_first = np.diff(rows, prepend=-1) != 0
        distinct.append(rows[is_first])
        keys += (is_first.cumsum() - 1 - rows) << runs.shift
    return runs, distinct
