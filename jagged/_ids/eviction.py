"""Which rows of a full IdMap to give up: exactly those of lowest score, at a cost that follows the batch.

Scores are the leaves of a tree in which each node holds the least of its 16 children. The tree is one
array, leaves first, and `levels` says where each level starts.
"""

import functools
import itertools
import math
from typing import Literal, TypeAlias

import numpy as np

from jagged.backend.copies import prefetch_byte as prefetch
from jagged.backend.kernels import cpu_kernel, inline

Policy: TypeAlias = Literal["lru", "lfu"]

_FAN = 16
_AHEAD = 16
# Under "lfu", a sighting loses half its weight while the map evicts this many times its rows.
HALF_LIFE = 16
_PER_CALL = 2.0**-20  # and a trifle with each call, which breaks ties against the older one
_RESCALE = 2.0**500


@inline
def _least(tree: np.ndarray, first: int) -> float:
    least = tree[first]
    for child in range(1, _FAN):
        score = tree[np.uint64(first + child)]
        least = score if score < least else least
    return least


@inline
def _set(tree: np.ndarray, levels: np.ndarray, node: int, new: float) -> None:
    """Change a leaf, and its ancestors as far as they change."""
    old, tree[node] = tree[node], new
    for level in range(1, len(levels) - 1):
        node //= _FAN
        least = tree[levels[level] + node]
        if old == new or (old > least and new >= least) or new == least:
            break
        if new > least:
            new = _least(tree, levels[level - 1] + node * _FAN)
        old, tree[levels[level] + node] = least, new


@cpu_kernel
def _rescore(tree: np.ndarray, levels: np.ndarray, kept: float, added: float, rows: np.ndarray) -> None:
    """Make the score of each row, but for row 0, `kept * score + added`."""
    for index in range(len(rows)):
        prefetch(tree, rows[min(index + _AHEAD, len(rows) - 1)] - 1)
        if rows[index]:
            _set(tree, levels, rows[index] - 1, kept * tree[rows[index] - 1] + added)


@inline
def _first_lowest(tree: np.ndarray, levels: np.ndarray, leaf: int, score: float) -> int:
    """The first leaf of least score, or -1. The last one, `leaf` with `score`, often has an equal nearby."""
    level, group, top = 0, leaf // _FAN, len(levels) - 2
    while level < top and tree[levels[level + 1] + group] != score:
        level, group = level + 1, group // _FAN
    if level == top:
        score = _least(tree, levels[top])
    if score == math.inf:
        return -1
    for below in range(level, -1, -1):
        group *= _FAN
        while tree[np.uint64(levels[below] + group)] != score:
            group += 1
    return group


@cpu_kernel
def _pick(
    tree: np.ndarray, levels: np.ndarray, marks: np.ndarray, spared: np.ndarray, out: np.ndarray, undo: tuple
) -> int:
    """Fill `out` with the lowest rows that are not `spared`, and say how many there were.

    It takes leaves out of the tree one by one, and then puts them all back.
    """
    leaves, scores = undo
    for row in spared:
        marks[row] = True
    found, taken, leaf, score = 0, 0, 0, -1.0
    while found < len(out):
        leaf = _first_lowest(tree, levels, leaf, score)
        if leaf < 0:
            break
        score = tree[leaf]
        leaves[taken], scores[taken] = leaf, score
        _set(tree, levels, leaf, math.inf)
        taken += 1
        if not marks[leaf + 1]:
            out[found] = leaf + 1
            found += 1
    for index in range(taken):
        _set(tree, levels, leaves[index], scores[index])
    for row in spared:
        marks[row] = False
    return found


class Scores:
    """A score for each row. Under "lru" it is the last call that counted the row's id.

    Under "lfu" it is the sum of its sightings' weights. Old ones fade because the weight of new ones grows.
    """

    def __init__(self, policy: Policy, capacity: int, scores: np.ndarray, weight: float) -> None:
        self._policy, self._capacity, self._leaves, self.weight = policy, capacity, scores, weight
        sizes = [-(-max(capacity, 1) // _FAN) * _FAN]
        while sizes[-1] > _FAN:
            sizes.append(-(-sizes[-1] // _FAN**2) * _FAN)
        self._levels = np.cumsum([0, *sizes], dtype=np.int64)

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

    @functools.cached_property
    def _marks(self) -> np.ndarray:
        return np.zeros(self._capacity + 1, bool)

    def victims(self, count: int, spared: np.ndarray) -> np.ndarray:
        """Up to `count` rows that are not `spared`, lowest score first, and of equals the lowest row."""
        out, most = np.empty(count, np.int64), count + len(spared)
        undo = np.empty(most, np.int64), np.empty(most)
        return out[: _pick(self._tree, self._levels, self._marks, spared, out, undo)]

    def compile(self) -> None:
        """Build the tree and compile `count`, which will be called while signals are held."""
        _rescore(self._tree, self._levels, 0.0, 0.0, np.zeros(0, np.int64))

    def count(self, seen: np.ndarray, new_rows: np.ndarray, evictions: int, call: int) -> None:
        """Count a sighting of each row in `seen`. `new_rows` start from nothing."""
        if self._policy == "lru":
            _rescore(self._tree, self._levels, 0.0, float(call), seen)
            return
        self.weight *= 1 + _PER_CALL + 0.693 * evictions / (HALF_LIFE * max(self._capacity, 1))
        if self.weight > _RESCALE:
            self.weight /= _RESCALE
            self._tree /= _RESCALE
        _rescore(self._tree, self._levels, 0.0, 0.0, new_rows)
        _rescore(self._tree, self._levels, 1.0, self.weight, seen)


class Evictions:
    """When each row last lost an owner. The clock is the number of evictions so far.

    Nothing is known of the time before `start`, so every row counts as lost at that moment.
    """

    def __init__(self, num_rows: int, start: int) -> None:
        self.num_rows = num_rows
        self.start = self.clock = start
        self.lost_at: np.ndarray | None = None  # by row; a map that never evicts never allocates it
        self._latest = np.zeros(0, np.int32)  # a ring: the row lost at each of the latest ticks
        self._latest_from = start

    def allocate(self) -> None:
        """Make room for `record`."""
        if self.lost_at is None:
            self.lost_at = np.full(self.num_rows, self.start)
        if not len(self._latest):
            self._latest = np.zeros(self.num_rows, np.int32)
            self._latest_from = self.clock

    def record(self, rows: np.ndarray) -> None:
        """Note that these rows have lost their owners."""
        assert self.lost_at is not None
        self._latest.put(np.arange(len(rows)) + self.clock % self.num_rows, rows, mode="wrap")
        self.lost_at[rows] = self.clock + len(rows)
        self.clock += len(rows)

    def lost_since(self, rows: np.ndarray, clock: int) -> np.ndarray:
        """For each of `rows`, whether it has lost an owner after `clock`."""
        can_be_lost = (rows > 0) & (rows < self.num_rows)
        if self.lost_at is None:
            return can_be_lost & (self.start > clock)
        return can_be_lost & (self.lost_at.take(rows, mode="clip") > clock)

    def rows_lost_since(self, clock: int) -> np.ndarray:
        """The rows that have lost an owner after `clock`, ascending."""
        if clock >= self.clock:
            return np.zeros(0, np.int64)
        if clock >= max(self._latest_from, self.clock - len(self._latest)):
            ticks = np.arange(clock, self.clock) % self.num_rows
            return np.unique(self._latest[ticks]).astype(np.int64)
        return np.flatnonzero(self.lost_since(np.arange(self.num_rows), clock))
