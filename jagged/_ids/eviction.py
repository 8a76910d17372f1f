"""Which rows of a full IdMap to give up: exactly those of lowest score, at a cost that follows the batch.

Scores are the leaves of a tree in which each node holds the least of its 16 children. The k lowest leaves
lie under the k lowest nodes of each level, so a search from the top reads little, and writes nothing.
"""

import functools
import itertools
import math
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from jagged._ids.index import Index, Step, kernel_step
from jagged.backend.copies import prefetch_byte as prefetch
from jagged.backend.kernels import cpu_kernel

Policy: TypeAlias = Literal["lru", "lfu"]

_FAN = 16
_AHEAD = 16
# Under "lfu", a sighting loses half its weight while the map evicts this many times its rows.
HALF_LIFE = 16
_PER_CALL = 2.0**-20  # and a trifle with each call, which breaks ties against the older one
_RESCALE = 2.0**500


@cpu_kernel
def _rescore(tree: np.ndarray, levels: np.ndarray, kept: float, added: float, rows: np.ndarray) -> None:
    """Make the score of each row, but for row 0, `kept * score + added`."""
    for index in range(len(rows)):
        prefetch(tree, rows[min(index + _AHEAD, len(rows) - 1)] - 1)
        if rows[index] == 0:
            continue
        node = rows[index] - 1
        old, new = tree[node], kept * tree[node] + added
        tree[node] = new
        for level in range(1, len(levels) - 1):
            node //= _FAN
            least = tree[levels[level] + node]
            if old == new or (old > least and new >= least):
                break
            old, new = least, math.inf
            for child in range(_FAN):
                new = min(new, tree[levels[level - 1] + node * _FAN + child])
            tree[levels[level] + node] = new


def _least(values: np.ndarray, count: int) -> np.ndarray:
    """Where the `count` least finite values are, in order of place. Ties go to the first."""
    bound = np.partition(values, count - 1)[count - 1] if count < len(values) else math.inf
    chosen = values < bound
    if bound < math.inf:
        chosen[np.flatnonzero(values == bound)[: count - np.count_nonzero(chosen)]] = True
    return np.flatnonzero(chosen)


class Scores:
    """A score for each row. Under "lru" it is the last call that counted the row's id.

    Under "lfu" it is the sum of its sightings' weights. Old ones fade because the weight of new ones grows.
    """

    def __init__(self, policy: Policy, capacity: int, scores: np.ndarray, weight: float) -> None:
        self._policy, self._capacity, self._leaves, self.weight = policy, capacity, scores, weight
        sizes = [-(-max(capacity, 1) // _FAN) * _FAN]
        while sizes[-1] > _FAN:
            sizes.append(-(-sizes[-1] // _FAN**2) * _FAN)
        self._levels = np.cumsum([0, *sizes], dtype=np.int64)  # where each starts in the tree, leaves first

    @functools.cached_property
    def _tree(self) -> np.ndarray:
        """Built on first use, which a map that only serves never comes to."""
        if not ((self._leaves >= 0) & (self._leaves < _RESCALE**2)).all():
            raise ValueError("the IdMap's file is damaged: it holds scores that no calls could give")
        tree, levels = np.full(self._levels[-1], math.inf), self._levels
        tree[: self._capacity] = 0
        tree[: len(self._leaves)] = self._leaves
        for below, start in itertools.pairwise(levels[:-1]):
            tree[start:][: (start - below) // _FAN] = tree[below:start].reshape(-1, _FAN).min(axis=1)
        self._leaves = tree[: self._capacity]
        return tree

    def first(self, count: int) -> np.ndarray:
        """A copy of the scores of the first rows."""
        return self._leaves[:count].copy()

    def _lowest(self, count: int) -> np.ndarray:
        """The `count` rows of lowest score, lowest first."""
        sizes = np.diff(self._levels)
        top = int(np.argmax(sizes <= _FAN * count))
        nodes = np.arange(sizes[top])
        for level in range(top, -1, -1):
            nodes = nodes[_least(self._tree[self._levels[level] + nodes], count)]
            if level:
                nodes = (_FAN * nodes[:, None] + np.arange(_FAN)).reshape(-1)
        return nodes[np.argsort(self._tree[nodes], kind="stable")] + 1

    def victims(self, count: int, used: int, spared: list[np.ndarray]) -> np.ndarray:
        """Up to `count` of the rows from 1 to `used`, lowest first, and none that is in `spared`."""
        wanted = count + count // 4 + self._capacity - used
        while True:
            rows = self._lowest(wanted)
            index, allowed = Index.of(rows), np.append(False, rows <= used)
            for some in spared:
                allowed[index.find(some)] = False
            if np.count_nonzero(allowed) >= count or wanted >= self._capacity:
                return rows[allowed[1:]][:count]
            wanted *= 4

    def counting(self, seen: np.ndarray, new_rows: np.ndarray, evictions: int, clock: int) -> list[Step]:
        """Steps that count a sighting of each row in `seen`. `new_rows` start from nothing."""
        tree, levels = self._tree, self._levels
        if self._policy == "lru":
            return [kernel_step(_rescore, tree, levels, 0.0, float(clock), rows=seen)]
        steps: list[Step] = []
        weight = self.weight * (1 + _PER_CALL + 0.693 * evictions / (HALF_LIFE * max(self._capacity, 1)))
        if weight > _RESCALE:
            weight /= _RESCALE
            steps.append(partial(setattr, self, "_tree", tree := tree / _RESCALE))
            steps.append(partial(setattr, self, "_leaves", tree[: self._capacity]))
        return [
            *steps,
            kernel_step(_rescore, tree, levels, 0.0, 0.0, rows=new_rows),
            kernel_step(_rescore, tree, levels, 1.0, weight, rows=seen),
            partial(setattr, self, "weight", weight),
        ]
