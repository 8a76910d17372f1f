"""What the kernels of both devices are told about a batch and a step, and how they read a bag."""

from typing import NamedTuple

import numpy as np

from jagged.backend.compiler.primitives import atomic_add
from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline

# One int64 row describes each (feature, table) pair of a call.
(
    TABLE,  # the table's place in the plan
    ADDRESS,  # of its first row
    ROWS,
    DIM,
    PADDING,  # the id to leave out, or -1
    POOLING,
    TRAINED,
    COPY,  # how many other pairs before it read the same feature
    FIRST_BAG,
    BAGS,
    START,  # the element of the output, or of its gradient, where the first bag's row begins
    STRIDE,  # elements from one bag's row to the next
) = range(12)
SUM, MEAN, MAX = range(3)

# Kernels report faults in an int64 status array.
BAD_IDS, BAD_OFFSETS, BAD_BATCH, NOT_FINITE = range(4)
STATUS_SIZE = 4


class KernelBatch(NamedTuple):
    """A batch as kernels read it."""

    features: Array  # a row of the fields above for each output
    samples: int  # the most bags in any feature
    size: int  # elements in the output
    ids: Array
    offsets: Array
    weights: Array  # empty when there are none
    # Where samples share bags, these say which bag each one has, and how many have each. Else they are empty.
    stored_bags: Array
    uses: Array
    status: Array


class Step(NamedTuple):
    """What one call of a step's kernel is told."""

    first: int  # It steps the plan's tables from `first` up to `end`.
    end: int
    tables: Array  # where each table's rows and state lie, as `describe_table` gives it
    t: int
    numbers: tuple[np.float32, ...]  # the rule's settings, and what it works out from `t`
    gradient: int  # an address
    max_gradient: np.float32


@inline
def bag_bounds(batch: KernelBatch, bag: int) -> tuple[int, int]:
    """Where a bag lies in the ids. It is empty if unused, or if it lies outside, which is reported."""
    # Unsigned indices need no code for wraparound.
    start = int(batch.offsets[np.uint64(bag)])
    stop = int(batch.offsets[np.uint64(bag + 1)])
    if (start < 0) | (stop < start) | (stop > len(batch.ids)):
        batch.status[BAD_OFFSETS] = 1
        start = stop = 0
    if len(batch.uses) and not batch.uses[np.uint64(bag)]:
        stop = start
    return start, stop


@inline
def report_bad_ids(batch: KernelBatch, bag: int, count: int) -> None:
    """Count ids outside their table, once for each sample that has the bag."""
    atomic_add(batch.status, BAD_IDS, count * batch.uses[bag] if len(batch.uses) else count)


@inline
def count_ids(ids: Array, start: int, stop: int, num_rows: int, padding: int) -> int:
    """The ids of a bag that take part in its pool."""
    count = 0
    for i in range(start, stop):
        row = int(ids[i])
        count += (row >= 0) & (row < num_rows) & (row != padding)
    return count
