"""Which rows of a full IdMap to give up, and when each row last was.

The victims are exactly the rows of lowest score, found at a cost that follows the batch. Scores are the
leaves of a tree in which each node holds the least of its 16 children. The tree is one array, leaves first
and root last, and `levels` says where each level starts.
"""

import collections
import math
from typing import Literal, TypeAlias

import numpy as np
from numpy import ndarray

from jagged._ids.index import NO_ROWS
from jagged.backend.copies import prefetch_byte as prefetch
from jagged.backend.kernels import cpu_kernel, inline

Policy: TypeAlias = Literal["lru", "lfu"]

_AHEAD = 32  # rows between a prefetch and its use
_FAN_BITS = 4
_FAN = 1 << _FAN_BITS
# Under "lfu", a sighting loses half its weight while the map evicts this many times its rows.
_HALF_LIFE = 16
_PER_CALL = 2.0**-20  # and a trifle with each call, which breaks ties against the older one
_RESCALE = 2.0**500


@inline
def _mend(tree: ndarray, levels: ndarray, rows: ndarray, count: int) -> None:
    """Recompute the ancestors of the first `count` of `rows`, or a whole level where that is less work."""
    for level in range(1, len(levels)):
        below = levels[level - 1]
        num_nodes = (levels[level] - below) // _FAN
        for index in range(min(count, num_nodes)):
            node = index if num_nodes <= count else rows[index] >> (_FAN_BITS * level)
            least = math.inf
            for child in range(_FAN):
                score = tree[np.uint64(below + node * _FAN + child)]
                least = score if score < least else least
            tree[levels[level] + node] = least


@cpu_kernel
def _rescore(tree: ndarray, levels: ndarray, rows: ndarray, score: float, adding: bool) -> None:
    """Give `score` to each row, or add it to the row's own."""
    for index in range(len(rows)):
        prefetch(tree, rows[min(index + _AHEAD, len(rows) - 1)])
        row = np.uint64(rows[index])
        tree[row] = tree[row] + score if adding else score
    tree[0] = math.inf  # row 0 is never given up
    _mend(tree, levels, rows, len(rows))


@cpu_kernel
def _pick(tree: ndarray, levels: ndarray, spared: ndarray, scratch: tuple[ndarray, ...], out: ndarray) -> int:
    """Fill `out` with the lowest rows that are not `spared`, and say how many there were.

    Each round takes out of the tree the first leaves that have the root's score. At the end all go back.
    """
    is_spared, nodes, children, taken, taken_scores = scratch
    for index in range(len(spared)):
        is_spared[np.uint64(spared[index])] = True
    found = num_taken = 0
    while found < len(out) and tree[-1] < math.inf:
        lowest = tree[-1]
        wanted = len(out) - found
        nodes[0] = 0
        num_nodes = 1
        for level in range(len(levels) - 2, -1, -1):
            start = levels[level]
            index = num_children = 0
            while index < num_nodes and num_children < wanted:
                first = nodes[index] * _FAN
                for child in range(_FAN):  # write down every child, and move on only past those that match
                    children[np.uint64(num_children)] = first + child
                    num_children += tree[np.uint64(start + first + child)] == lowest
                index += 1
            nodes, children = children, nodes
            num_nodes = min(num_children, wanted)
        for index in range(num_nodes):
            row = taken[num_taken] = out[found] = nodes[index]
            taken_scores[num_taken] = lowest
            tree[row] = math.inf
            num_taken += 1
            found += not is_spared[row]
        _mend(tree, levels, nodes, num_nodes)
    for index in range(num_taken):
        tree[taken[index]] = taken_scores[index]
    _mend(tree, levels, taken, num_taken)
    for index in range(len(spared)):
        is_spared[np.uint64(spared[index])] = False
    return found


class Scores:
    """A score for each row. Under "lru" it is the last call that counted the row's id.

    Under "lfu" it is the sum of its sightings' weights. Old ones fade because the weight of new ones grows.
    """

    def __init__(self, policy: Policy, num_rows: int, scores: ndarray, weight: float) -> None:
        self._policy = policy
        self._num_rows = num_rows
        self._scores = scores  # of rows 1 and up
        self.weight = weight
        sizes = [math.ceil(num_rows / _FAN) * _FAN]
        while sizes[-1] > _FAN:
            sizes.append(math.ceil(sizes[-1] / _FAN**2) * _FAN)
        self._levels = np.cumsum([0, *sizes], dtype=np.int64)
        self._tree = np.zeros(0)

    def allocate(self) -> None:
        """Build the tree, unless that is done. A map that only serves never needs it."""
        if len(self._tree):
            return
        if not ((self._scores >= 0) & (self._scores < _RESCALE**2)).all():
            raise ValueError("the IdMap's file is damaged: it holds scores that no calls could give")
        tree = np.full(self._levels[-1] + 1, math.inf)
        leaves = tree[1 : self._num_rows]
        leaves[:] = 0
        leaves[: len(self._scores)] = self._scores
        _rescore(tree, self._levels, np.arange(0, self._num_rows, _FAN), 0.0, True)
        self._is_spared = np.zeros(self._num_rows, bool)
        self._scores = leaves
        self._tree = tree

    def first(self, count: int) -> ndarray:
        """A copy of the scores of rows 1 to `count`."""
        return self._scores[:count].copy()

    def victims(self, count: int, spared: ndarray) -> ndarray:
        """Up to `count` rows that are not `spared`, lowest score first, and of equals the lowest row."""
        self.allocate()
        out = np.empty(count, np.int64)
        nodes, children = np.empty((2, count + _FAN), np.int64)
        most_taken = count + len(spared)
        scratch = self._is_spared, nodes, children, np.empty(most_taken, np.int64), np.empty(most_taken)
        return out[: _pick(self._tree, self._levels, spared, scratch, out)]

    def count(self, seen: ndarray, new_rows: ndarray, evictions: int, call: int) -> None:
        """Count a sighting of each row in `seen`. `new_rows`, which are among them, start from nothing."""
        if self._policy == "lru":
            _rescore(self._tree, self._levels, seen, float(call), False)
            return
        self.weight *= 1 + _PER_CALL + 0.693 * evictions / (_HALF_LIFE * max(self._num_rows - 1, 1))
        if self.weight > _RESCALE:
            self.weight /= _RESCALE
            self._tree /= _RESCALE
        self._tree[new_rows] = 0
        _rescore(self._tree, self._levels, seen, self.weight, True)


class Evictions:
    """When each row last lost an owner, by a clock that counts evictions.

    Nothing is known of the time before the first clock, so every row counts as lost at that moment.
    """

    def __init__(self, num_rows: int, clock: int) -> None:
        self.clock = clock
        self.lost_at = np.broadcast_to(np.int64(clock), num_rows)  # it takes no memory until `allocate`
        # The clock before each of the last evicting calls, and its victims. They spare a scan of all rows.
        self._recent: collections.deque[tuple[int, ndarray]] = collections.deque(maxlen=16)

    def allocate(self) -> None:
        """Make room for `record`."""
        if not self.lost_at.flags.writeable:
            self.lost_at = self.lost_at.copy()

    def record(self, rows: ndarray) -> None:
        """Note that these rows have lost their owners."""
        self._recent.append((self.clock, rows))
        self.lost_at[rows] = self.clock + len(rows)
        self.clock += len(rows)

    def lost_since(self, rows: ndarray, clock: int) -> ndarray:
        """For each of `rows`, whether it has lost an owner after `clock`."""
        can_be_lost = (rows > 0) & (rows < len(self.lost_at))
        return can_be_lost & (self.lost_at[np.where(can_be_lost, rows, 0)] > clock)

    def rows_lost_since(self, clock: int) -> ndarray:
        """The rows that have lost an owner after `clock`, ascending."""
        if clock >= self.clock:
            return NO_ROWS
        if self._recent and self._recent[0][0] <= clock:
            lost = [rows for before, rows in self._recent if before + len(rows) > clock]
            return np.unique(np.concatenate(lost))
        return np.flatnonzero(self.lost_at[1:] > clock) + 1
