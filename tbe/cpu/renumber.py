"""For `gradients`: numbering the rows of a batch from 0, so that their sums can lie side by side."""

import itertools

import numpy as np
from numba import uint64

from jagged.backend.devices import CPU
from jagged.backend.dtypes import Array
from jagged.backend.kernels import item_kernel
from tbe._tables.fields import KernelBatch
from tbe._tables.plan import Plan
from tbe.cpu.group import Runs
from tbe.cpu.shares import BEGIN, END, TABLE

_BYTES_PER_PAIR = 16


@item_kernel
def _number_runs(part: int, lane: int, lanes: int, runs: Runs, rows: Array, counts: Array) -> None:
    """Replace each row by its rank in its part, and list the part's rows from `rows[BEGIN]`."""
    keys, shift, begin = runs.keys, runs.shift & 63, runs.shares[part, BEGIN]
    rank = previous = -1
    for i in range(begin, runs.shares[part, END]):
        key = keys[uint64(i)]
        rank, previous = rank + (key >> shift != previous), key >> shift
        rows[uint64(begin + rank)], keys[uint64(i)] = previous, key + (rank - previous << shift)
    counts[part] = rank + 1


@item_kernel
def _translate(part: int, lane: int, lanes: int, runs: Runs, ranks: Array) -> None:
    """In a table of several parts, replace each rank in the part by `ranks[BEGIN + rank]`."""
    keys, shift, begin, table = runs.keys, runs.shift & 63, runs.shares[part, BEGIN], runs.shares[part, TABLE]
    if runs.first_shares[table + 1] - runs.first_shares[table] > 1:
        for i in range(begin, runs.shares[part, END]):
            rank = keys[uint64(i)] >> shift
            keys[uint64(i)] += ranks[uint64(begin + rank)] - rank << shift


def renumber(plan: Plan, batch: KernelBatch, runs: Runs) -> tuple[Runs, list[np.ndarray], list[int]]:
    """Replace each row by its rank in its table's part of the batch, and give those rows and the status."""
    first_parts, work = runs.first_shares.tolist(), len(runs.keys) * _BYTES_PER_PAIR
    rows, counts = np.empty_like(runs.keys), np.empty(first_parts[-1], np.int64)
    CPU.launch(_number_runs, len(counts), runs, rows, counts, work=work)
    by_part = [rows[begin : begin + n] for begin, n in zip(runs.shares[:, BEGIN].tolist(), counts.tolist())]
    distinct = []
    for first, end in itertools.pairwise(first_parts):
        found = np.concatenate(by_part[first:end])
        if end - first > 1:  # the parts interleave
            order, ranks = found.argsort(kind="stable"), np.empty_like(found)
            found, ranks[order] = found[order], np.arange(len(order))
            for part, own in zip(by_part[first:end], np.split(ranks, counts[first : end - 1].cumsum())):
                part[:] = own
        distinct.append(found)
    if len(counts) > len(distinct):
        CPU.launch(_translate, len(counts), runs, rows, work=work)
    return runs, distinct, batch.status.tolist()
