"""The lookup: sum each bag's rows in vector registers, asking for later rows ahead of time."""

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

_ONE = np.float32(1)
_BYTES_PER_CLAIM = 1 << 18
_STREAMED_FROM = 8 << 20
# Zen 5, which prefetches into its first cache, gains from looking further. Zen 3 loses by it.
_MOST_AHEAD = 128 if PREFETCH_LEVEL == 1 else 64


def ids_ahead(row_bytes: int) -> int:
    """How far to prefetch: enough bytes to hide memory's latency, even when most rows are in cache."""
    return max(8, min(_MOST_AHEAD, _MOST_AHEAD * 2 * CACHE_LINE // row_bytes))


@functools.cache
def _kernel(
    shape: RowShape, table_rows: Format, output: Dense, maximum: bool, weighted: bool, shared: bool
) -> DirectKernel:
    row_bytes, itemsize = table_rows.row_bytes(shape.dim), output.itemsize
    new_row, prefetch_row = rows.new_row(shape), rows.prefetch_row(row_bytes)
    add_row, max_row = rows.add_row(shape, table_rows), rows.max_row(shape, table_rows)
    divide_row, store_row = rows.divide_row(shape), rows.store_row(shape, output)
    ahead, ids_per_claim = ids_ahead(row_bytes), _BYTES_PER_CLAIM // max(row_bytes, 64)

    def pool_bags(
        thread: int, threads: int, first: int, count: int, claims: Array, batch: KernelBatch, out: int
    ) -> None:
        features, ids, offsets, weights = batch.features, batch.ids, batch.offsets, batch.weights
        if not shared:  # tell the compiler, so that it drops the test from every bag
            batch = KernelBatch(
                features, 0, 0, ids, offsets, weights, batch.stored_bags, batch.uses[:0], batch.status
            )
        for turn in range(count):
            # Threads start on different features, so that a table's hot rows stay in one core's cache.
            f = first + (turn + thread * count // threads) % count
            table, limit, padding = features[f, ADDRESS], features[f, ROWS], features[f, PADDING]
            first_bag, samples, mean = features[f, FIRST_BAG], features[f, BAGS], features[f, POOLING] == MEAN
            block, stride = out + features[f, START] * itemsize, features[f, STRIDE] * itemsize
            size = offsets[first_bag + samples] - offsets[first_bag] + samples
            chunk = max(1, min(samples, samples * ids_per_claim // max(size, 1)))

            begin = claim(claims, f) * chunk
            while begin < samples:
                for sample in range(begin, min(begin + chunk, samples)):
                    start, stop = bag_bounds(batch, first_bag + sample)
                    total, pooled, bad = new_row(), 0, 0
                    for i in range(start, stop):
                        prefetch_row(table + ids[uint64(min(i + ahead, len(ids) - 1))] * row_bytes)
                        row = ids[uint64(i)]
                        if uint64(row) >= uint64(limit):
                            bad += 1
                        elif row != padding:
                            if maximum:
                                max_row(total, table + row * row_bytes, pooled)
                            else:
                                weight = weights[uint64(i)] if weighted else _ONE
                                add_row(total, table + row * row_bytes, weight)
                            pooled += 1
                    if mean and pooled > 1:
                        divide_row(total, np.float32(pooled))
                    store_row(total, block + sample * stride)
                    if bad:
                        report_bad_ids(batch, first_bag + sample, bad)
                begin = claim(claims, f) * chunk

    return DirectKernel(pool_bags)


def pool_bags(plan: Plan, batch: KernelBatch, out: Array) -> None:
    """Fill `out`, with one kernel call per thread for each kind of table."""
    address, dtype, weighted, shared = (
        CPU.address(out),
        out.dtype,
        len(batch.weights) > 0,
        len(batch.uses) > 0,
    )
    large = out.nbytes >= _STREAMED_FROM and address % CACHE_LINE == 0
    kernels = plan.cache.get((dtype, large, weighted, shared))
    if kernels is None:
        # An output that no cache would hold is written in whole lines, which saves reading them first.
        # The atomic claim after a thread's last store makes such stores visible.
        streamed = large and plan.granule * dtype.itemsize % CACHE_LINE == 0
        output = Dense(dtype.name, CACHE_LINE, streamed=True) if streamed else Dense.on("cpu", dtype.name)
        kernels = plan.cache[dtype, large, weighted, shared] = [
            (_kernel(g.shape, g.rows, output, g.maximum, weighted, shared), g.features.start, len(g.features))
            for g in plan.lookups
        ]
    variant, claims, calls = (batch.ids.dtype, batch.offsets.dtype), np.zeros(len(plan.order), np.int64), []
    for kernel, first, count in kernels:
        calls.append(kernel.call(variant, first, count, claims, batch, address))
    threads.run(calls, threads.threads_for(len(batch.ids) * plan.row_bytes + out.nbytes))
