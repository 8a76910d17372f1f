"""The lookup: sum each bag's rows in vector registers, and prefetch later rows meanwhile.

A thread owns a chunk of one feature's bags at a time, and so the rows of the output that they fill.
`DirectKernel` stands for `@njit(nogil=True)`.
"""

import functools

import numpy as np
from numba import uint64

from jagged.backend import rows
from jagged.backend.compiler.primitives import PREFETCH_LEVEL
from jagged.backend.devices import CPU
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense, Format
from jagged.backend.kernels import claim
from jagged.backend.rows import RowShape
from jagged.backend.runtime import threads
from jagged.backend.runtime.memory import CACHE_LINE
from jagged.backend.runtime.threads import DirectKernel
from tbe._tables.fields import (
    ADDRESS,
    BAGS,
    FIRST_BAG,
    MEAN,
    PADDING,
    POOLING,
    ROWS,
    START,
    STRIDE,
    KernelBatch,
    bag_bounds,
    report_bad_ids,
)
from tbe._tables.plan import Plan

BYTES_PER_CLAIM = 1 << 18  # about how much work a thread takes at a time
_ONE = np.float32(1)
_STREAMED_FROM = 8 << 20  # bytes of output
# Zen 5, which prefetches into its first cache, gains from looking further. Zen 3 loses by it.
_MOST_AHEAD = 128 if PREFETCH_LEVEL == 1 else 64


def ids_ahead(row_bytes: int) -> int:
    """How far to prefetch: enough bytes to hide memory's latency, even when most rows are in cache."""
    return max(8, min(_MOST_AHEAD, _MOST_AHEAD * 2 * CACHE_LINE // row_bytes))


@functools.cache
def _kernel(
    shape: RowShape, table_rows: Format, output: Dense, maximum: bool, weighted: bool, shared: bool
) -> DirectKernel:
    row_bytes = table_rows.row_bytes(shape.dim)
    itemsize = output.itemsize
    new_row = rows.new_row(shape)
    prefetch_row = rows.prefetch_row(row_bytes)
    add_row = rows.add_row(shape, table_rows)
    max_row = rows.max_row(shape, table_rows)
    divide_row = rows.divide_row(shape)
    store_row = rows.store_row(shape, output)
    ahead = ids_ahead(row_bytes)
    ids_per_claim = BYTES_PER_CLAIM // max(row_bytes, 64)

    def pool_bags(
        thread: int, threads: int, first: int, count: int, claims: Array, batch: KernelBatch, out: int
    ) -> None:
        features = batch.features
        ids = batch.ids
        offsets = batch.offsets
        weights = batch.weights
        if not shared:  # Show the compiler that `uses` is empty, so that it drops a test from every bag.
            batch = KernelBatch(
                features, 0, 0, ids, offsets, weights, batch.stored_bags, batch.uses[:0], batch.status
            )
        for turn in range(count):
            # Threads start on different features, so that a table's hot rows stay in one core's cache.
            f = first + (turn + thread * count // threads) % count
            table = features[f, ADDRESS]
            num_rows = features[f, ROWS]
            padding = features[f, PADDING]
            mean = features[f, POOLING] == MEAN
            first_bag = features[f, FIRST_BAG]
            samples = features[f, BAGS]
            first_output = out + features[f, START] * itemsize
            stride = features[f, STRIDE] * itemsize
            work = offsets[first_bag + samples] - offsets[first_bag] + samples
            chunk_size = max(1, min(samples, samples * ids_per_claim // max(work, 1)))

            begin = claim(claims, f) * chunk_size
            while begin < samples:
                for sample in range(begin, min(begin + chunk_size, samples)):
                    start, stop = bag_bounds(batch, first_bag + sample)
                    total = new_row()
                    pooled = 0
                    bad_ids = 0
                    for i in range(start, stop):
                        prefetch_row(table + ids[uint64(min(i + ahead, len(ids) - 1))] * row_bytes)
                        row = ids[uint64(i)]
                        if uint64(row) >= uint64(num_rows):
                            bad_ids += 1
                        elif row != padding:
                            if maximum:
                                max_row(total, table + row * row_bytes, pooled)
                            else:
                                weight = weights[uint64(i)] if weighted else _ONE
                                add_row(total, table + row * row_bytes, weight)
                            pooled += 1
                    if mean and pooled > 1:
                        divide_row(total, np.float32(pooled))
                    store_row(total, first_output + sample * stride)
                    if bad_ids:
                        report_bad_ids(batch, first_bag + sample, bad_ids)
                begin = claim(claims, f) * chunk_size

    return DirectKernel(pool_bags)


def _output_format(plan: Plan, dtype: np.dtype, large: bool) -> Dense:
    """An output that no cache would hold is streamed in whole lines, which saves reading them first.

    The atomic claim after a thread's last store makes such stores visible.
    """
    if large and plan.granule * dtype.itemsize % CACHE_LINE == 0:
        return Dense(dtype.name, CACHE_LINE, streamed=True)
    return Dense.on("cpu", dtype.name)


def pool_bags(plan: Plan, batch: KernelBatch, out: Array) -> None:
    """Fill `out`, with one kernel call per thread for each kind of table."""
    address = CPU.address(out)
    large = out.nbytes >= _STREAMED_FROM and address % CACHE_LINE == 0
    weighted = len(batch.weights) > 0
    shared = len(batch.uses) > 0
    key = (out.dtype, large, weighted, shared)
    kernels = plan.cache.get(key)
    if kernels is None:
        output = _output_format(plan, out.dtype, large)
        kernels = plan.cache[key] = [
            (_kernel(group.shape, group.rows, output, group.maximum, weighted, shared), group.features)
            for group in plan.lookups
        ]
    variant = (batch.ids.dtype, batch.offsets.dtype)
    claims = np.zeros(len(plan.order), np.int64)
    calls = []
    for kernel, features in kernels:
        calls.append(kernel.call(variant, features.start, len(features), claims, batch, address))
    threads.run(calls, threads.threads_for(len(batch.ids) * plan.row_bytes + out.nbytes))
