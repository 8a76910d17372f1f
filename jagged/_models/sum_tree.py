"""Sums of weights over ranges, and draws from ranges.

Weight i is `tree[n + i]`, and each node above holds the sum of its two children. Unlike a difference of
running sums, a sum of nodes keeps its digits however much heavier the weights outside its range are.
"""

import numpy as np

from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline


def sum_tree(weights: np.ndarray) -> np.ndarray:
    tree = np.concatenate([np.zeros(len(weights)), weights])
    stop = len(weights)
    while stop > 1:
        first = (stop + 1) // 2  # the nodes from here to `stop` have their children ready
        tree[first:stop] = tree[2 * first : 2 * stop : 2] + tree[2 * first + 1 : 2 * stop : 2]
        stop = first
    return tree


@inline
def range_sum(tree: Array, start: int, stop: int) -> float:
    total = 0.0
    low = start + (len(tree) >> 1)
    high = stop + (len(tree) >> 1)
    while low < high:
        # A node at either end counts if its parent would reach outside the range.
        total += (low & 1) * tree[np.uint64(low)] + (high & 1) * tree[np.uint64(high - 1)]
        low = (low + 1) >> 1
        high >>= 1
    return total


@inline
def pick(tree: Array, start: int, stop: int, rest: float) -> int:
    """The place that has `rest` of the range's weight before it. It is never one of weight 0."""
    leaves = len(tree) >> 1
    node = low = leaves + start
    high = leaves + stop
    # Climb as `range_sum` does, until a node holds what is left.
    while low < high and rest >= 0:
        if (low & 1) * tree[low] > 0:
            node = low
            rest -= tree[low]
        if rest >= 0 and (high & 1) * tree[high - 1] > 0:
            node = high - 1
            rest -= tree[high - 1]
        low = (low + 1) >> 1
        high >>= 1
    rest += tree[node]
    while node < leaves:
        node *= 2
        if tree[node + 1] > 0 and (rest >= tree[node] or tree[node] == 0):
            rest -= tree[node]
            node += 1
    return node - leaves
