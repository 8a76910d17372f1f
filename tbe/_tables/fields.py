"""What the kernels of both devices are told about features, and how they read a bag."""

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
BAD_IDS, BAD_OFFSETS, BAD_BATCH = range(3)


class Bags(NamedTuple):
    """A batch as kernels read it."""

    features: Array  # rows of the fields above
    ids: Array
    offsets: Array
    weights: Array  # empty when there are none
    uses: Array  # how many samples share each bag; empty when each has its own
    status: Array


@inline
def bag_bounds(bags: Bags, bag: int) -> tuple[int, int]:
    """Where a bag lies in the ids. It is empty if unused, or if it lies outside, which is reported."""
    # Unsigned indices need no code for wraparound.
    start, stop = int(bags.offsets[np.uint64(bag)]), int(bags.offsets[np.uint64(bag + 1)])
    if (start < 0) | (stop < start) | (stop > len(bags.ids)):
        bags.status[BAD_OFFSETS] = 1
        start = stop = 0
    if len(bags.uses) and not bags.uses[np.uint64(bag)]:
        stop = start
    return start, stop


@inline
def report_bad_ids(bags: Bags, bag: int, count: int) -> None:
    """Count ids outside their table, once for each sample that has the bag."""
    atomic_add(bags.status, BAD_IDS, count * bags.uses[bag] if len(bags.uses) else count)


@inline
def count_ids(ids: Array, start: int, stop: int, rows: int, padding: int) -> int:
    """The ids of a bag that take part in its pool."""
    count = 0
    for i in range(start, stop):
        row = int(ids[i])
        count += (row >= 0) & (row < rows) & (row != padding)
    return count
