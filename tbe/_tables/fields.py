"""What the kernels of both devices are told about features, and how they read a bag."""

import numpy as np

from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline

# One int64 row describes each (feature, table) pair of a call.
(
    TABLE,  # the table's place in the plan
    ADDRESS,  # of its first row
    ROWS,
    PADDING,  # the id to leave out, or -1
    POOLING,
    TRAINED,
    COPY,  # how many earlier pairs read the same feature
    FIRST_BAG,
    BAGS,
    START,  # the element of the output, or of its gradient, where the first bag's row begins
    STRIDE,  # elements from one bag's row to the next
) = range(11)
SUM, MEAN, MAX = range(3)

# Kernels report faults in an int64 status array.
BAD_IDS, BAD_OFFSETS, BAD_BATCH = range(3)


@inline
def bag_bounds(offsets: Array, bag: int, ids: Array, status: Array) -> tuple[int, int]:
    """Where a bag lies in `ids`. A bag that does not lie there is reported, and empty."""
    # Unsigned indices need no code for wraparound.
    start, stop = int(offsets[np.uint64(bag)]), int(offsets[np.uint64(bag + 1)])
    if (start < 0) | (stop < start) | (stop > len(ids)):
        status[BAD_OFFSETS] = 1
        start = stop = 0
    return start, stop


@inline
def count_ids(ids: Array, start: int, stop: int, rows: int, padding: int) -> int:
    """The ids of a bag that take part in its pool."""
    count = 0
    for i in range(start, stop):
        row = int(ids[i])
        count += (row >= 0) & (row < rows) & (row != padding)
    return count
