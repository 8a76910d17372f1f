"""For `gradients`: numbering the rows of a batch from 0, so that their sums can lie side by side.

A thread owns one part of the sorted pairs at a time. `@item_kernel` stands for `@njit` around a loop.
"""

import itertools

import numpy as np
from numba import uint64

from jagged.backend.devices import CPU
from jagged.backend.dtypes import Array
from jagged.backend.kernels import item_kernel
from tbe._tables.fields import KernelBatch
from tbe._tables.plan import Plan
from tbe.cpu.group import Runs

_BYTES_PER_PAIR = 16


@item_kernel
def _number_runs(p: int, lane: int, lanes: int, runs: Runs, rows: Array, counts: Array) -> None:
    """Replace each row by its rank in its part, and list the part's rows from `rows[part.begin]` on."""
    begin = runs.parts[p].begin
    source_mask = (1 << runs.shift) - 1
    rank = -1
    previous = -1
    for i in range(begin, runs.parts[p].end):
        pair = runs.pairs[uint64(i)]
        row = pair >> runs.shift
        if row != previous:
            rank += 1
        rows[uint64(begin + rank)] = row
        runs.pairs[uint64(i)] = (rank << runs.shift) | (pair & source_mask)
        previous = row
    counts[p] = rank + 1


@item_kernel
def _rank_across_parts(p: int, lane: int, lanes: int, runs: Runs, ranks: Array) -> None:
    """In a table of several parts, replace each rank in the part by `ranks[part.begin + rank]`."""
    begin = runs.parts[p].begin
    table = runs.parts[p].table
    source_mask = (1 << runs.shift) - 1
    if runs.first_parts[table + 1] - runs.first_parts[table] > 1:
        for i in range(begin, runs.parts[p].end):
            pair = runs.pairs[uint64(i)]
            rank = ranks[uint64(begin + (pair >> runs.shift))]
            runs.pairs[uint64(i)] = (rank << runs.shift) | (pair & source_mask)


def _merge(parts: list[np.ndarray]) -> np.ndarray:
    """Return the rows of a table's parts in order, and overwrite each row with its rank among them."""
    rows = np.concatenate(parts)
    order = rows.argsort(kind="stable")
    ranks = np.empty_like(rows)
    ranks[order] = np.arange(len(order))
    start = 0
    for part in parts:
        part[:] = ranks[start : start + len(part)]
        start += len(part)
    return rows[order]


def renumber(plan: Plan, batch: KernelBatch, runs: Runs) -> tuple[Runs, list[np.ndarray], list[int]]:
    """Replace each row by its rank among its table's rows in the batch. Return those, and the status."""
    first_parts = runs.first_parts.tolist()
    num_parts = first_parts[-1]
    work = len(runs.pairs) * _BYTES_PER_PAIR
    rows = np.empty_like(runs.pairs)
    counts = np.empty(num_parts, np.int64)
    CPU.launch(_number_runs, num_parts, runs, rows, counts, work=work)

    begins = runs.parts["begin"].tolist()
    by_part = [rows[begin : begin + count] for begin, count in zip(begins, counts.tolist())]
    by_table = [
        _merge(by_part[first:end]) if end - first > 1 else by_part[first].copy()
        for first, end in itertools.pairwise(first_parts)
    ]
    if num_parts > len(by_table):
        CPU.launch(_rank_across_parts, num_parts, runs, rows, work=work)
    return runs, by_table, batch.status.tolist()
