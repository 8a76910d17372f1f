"""Sums of weights over ranges, and draws from ranges.

Weight i is `tree[n + i]`, and each node above holds the sum of its two children. Unlike a difference of
running sums, a sum of nodes keeps its digits however much heavier the weights outside its range are.
"""

import numpy as np

from jagged.backend.devices import CPU
from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline, item_kernel


@item_kernel
def _add_up(item: int, lane: int, lanes: int, tree: Array) -> None:
    for node in range(len(tree) // 2 - 1, 0, -1):
        tree[node] = tree[2 * node] + tree[2 * node + 1]


def sum_tree(weights: np.ndarray) -> np.ndarray:
    tree = np.concatenate([np.zeros(len(weights)), weights])
    CPU.launch(_add_up, 1, tree)
    return tree


@inline
def range_sum(tree: Array, start: int, end: int) -> float:
    total, low, high = 0.0, start + len(tree) // 2, end + len(tree) // 2
    while low < high:
        total += (low & 1) * tree[np.uint64(low)] + (high & 1) * tree[np.uint64(high - 1)]
        low, high = (low + 1) >> 1, high >> 1
    return total


@inline
def pick(tree: Array, start: int, end: int, fraction: float) -> int:
    """The place that lies `fraction` of the way through the range's weight. Never one of weight 0."""
    leaves, rest = len(tree) // 2, fraction * range_sum(tree, start, end)
    node, low, high = leaves + start, leaves + start, leaves + end
    while low < high and rest >= 0:
        for edge, covers in ((low, low & 1), (high - 1, high & 1)):
            if covers and rest >= 0 and tree[edge] > 0:
                node, rest = edge, rest - tree[edge]
        low, high = (low + 1) >> 1, high >> 1
    rest = max(rest + tree[node], 0.0)
    while node < leaves:
        node *= 2
        if rest >= tree[node] and tree[node + 1] > 0:
            node, rest = node + 1, rest - tree[node]
    return node - leaves
