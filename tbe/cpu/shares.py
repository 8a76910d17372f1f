"""Cutting a batch into shares, so that threads can sort it side by side however few its tables are."""

import numpy as np

from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline
from jagged.backend.runtime.threads import DirectKernel
from tbe._tables.fields import BAGS, FIRST_BAG, ROWS, KernelBatch

# A share is a stretch of one table's bags. One int64 row describes each, and it ends where the next begins.
(
    FEATURE,  # its first bag is this feature's,
    SAMPLE,  # for this sample
    PLACE,  # of its first pair
    COUNTS,  # the place of its counters: two sets, each with one for every digit
    TABLE,
    DIGITS,  # that its table's rows are cut into
    DIGIT_BITS,
    BEGIN,  # once sorted, a table's pairs form as many parts as it has shares: where this one lies
    END,
    SHARE_CLAIMS,  # counters that threads take their work from
    PART_CLAIMS,
    CHUNK_CLAIMS,
) = range(12)

_SHARES_PER_THREAD = 2  # so that a thread that falls behind can be helped
_WIDEST_DIGIT = 12  # the counts of a wider one would not stay in L1
_NARROWEST_DIGIT = 4


@inline
def _bit_length(value: int) -> int:
    bits = 0
    while value >> bits:
        bits += 1
    return bits


@inline
def _ids_before(batch: KernelBatch, f: int, sample: int) -> int:
    """The ids in a feature's bags before `sample`. Offsets are not trusted here, so it is held in range."""
    first = batch.features[f, FIRST_BAG]
    return max(0, min(batch.offsets[first + sample] - batch.offsets[first], len(batch.ids)))


@inline
def _ids_of(batch: KernelBatch, first: int, end: int) -> int:
    """The ids of a range of features."""
    count = 0
    for f in range(first, end):
        count += _ids_before(batch, f, batch.features[f, BAGS])
    return count


@inline
def _bag_at(batch: KernelBatch, f: int, end: int, place: int) -> tuple[int, int, int]:
    """The bag of features `f` to `end` that holds their id at `place`: its feature, sample and start."""
    before = 0
    while f + 1 < end and before + _ids_of(batch, f, f + 1) < place:
        f, before = f + 1, before + _ids_of(batch, f, f + 1)
    sample, beyond = 0, batch.features[f, BAGS]
    while beyond - sample > 1:
        middle = (sample + beyond) >> 1
        if before + _ids_before(batch, f, middle) < place:
            sample = middle
        else:
            beyond = middle
    return f, sample, before + _ids_before(batch, f, sample)


@DirectKernel
def _cut(
    thread: int, threads: int, batch: KernelBatch, first_features: Array, shares: Array, first_shares: Array
) -> None:
    total, tables = _ids_of(batch, 0, len(batch.features)), len(first_features) - 1
    wanted, s, place, counts = len(shares) - tables - 1, 0, 0, 0
    for t in range(tables):
        first, end = first_features[t], first_features[t + 1]
        size = _ids_of(batch, first, end)
        # To the nearest number, since a table that stays whole is spared the second round.
        pieces = 1 + min(max(size * wanted - total // 2, 0) // max(total, 1), wanted + t - s)
        # Few ids get narrow digits, or clearing the counts would cost more than the sort.
        widest = max(_NARROWEST_DIGIT, min(_bit_length(size // pieces), _WIDEST_DIGIT))
        row_bits = _bit_length(batch.features[first, ROWS] - 1)
        digits = max(1, (row_bits + widest - 1) // widest)
        bits = (row_bits + digits - 1) // digits
        first_shares[t], before = s, 0
        for piece in range(pieces):
            f, sample, start = _bag_at(batch, first, end, size * piece // pieces)
            share, before = shares[s], max(before, min(start, size))
            share[FEATURE], share[SAMPLE], share[PLACE], share[COUNTS] = f, sample, place + before, counts
            share[TABLE], share[DIGITS], share[DIGIT_BITS] = t, digits, bits
            s, counts = s + 1, counts + (2 << bits)
        place += size
    first_shares[tables] = s
    shares[s, FEATURE], shares[s, PLACE], shares[s, COUNTS] = len(batch.features), place, counts


def cut(batch: KernelBatch, first_features: Array, threads: int) -> tuple[Array, Array]:
    """The shares, followed by a row that says where they end; and each table's first."""
    wanted = 1 if threads == 1 else _SHARES_PER_THREAD * threads
    shares = np.zeros((len(first_features) + wanted, CHUNK_CLAIMS + 1), np.int64)
    first_shares, variant = np.empty(len(first_features), np.int64), (batch.ids.dtype, batch.offsets.dtype)
    kernel, arguments = _cut.call(variant, batch, first_features, shares, first_shares)
    kernel(0, 1, *arguments)
    return shares, first_shares
