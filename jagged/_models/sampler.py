"""Negative samples: items that a user has not seen."""

from __future__ import annotations

from typing import Any

import numpy as np

from jagged._arguments import ArrayLike, checked_integer
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._ids.encoder import Encoder
from jagged._ids.id_map import IdMap
from jagged._ids.raw import RawIds
from jagged._ids.vocabulary import Vocabulary
from jagged._models.bags_of_ids import read_bags, require_items
from jagged._models.columns import integer_column, number_column, require_item_order
from jagged._models.draws import Chances, Seen, chances_of, draw, drop_repeats, end_bags_below, weights_below
from jagged._models.history import History
from jagged._models.owners import NOBODY, read_owners
from jagged._models.streams import Stream
from jagged._ops.copying import copy_runs_on_cpu, scan
from jagged.backend.devices import CPU
from jagged.backend.dtypes import is_real
from jagged.backend.runtime.memory import require_memory
from jagged.pickling import sampler_arguments

_MAX_ITEMS = 2**48
_QUICK_ROUNDS = 3  # of drawing again in place of repeats, before a row's own draws are left out too


def _as_weights(p: ArrayLike, num_items: int, first: int) -> np.ndarray:
    """`p` in float64, with 0 below `first`, and a largest entry of 1 so that no sum overflows."""
    require_item_order(p, "p")
    given = number_column(p, "p")
    if not is_real(given.dtype):
        raise TypeError(f"p must be real numbers, got dtype {given.dtype}")
    weights = given.astype(np.float64)
    if len(weights) != num_items:
        unknown = " rows, the unknown one included" if first else " items"
        raise ValueError(f"p has {len(weights)} entries, but there are {num_items}{unknown}")
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        raise ValueError(
            f"p must be finite and not negative, but p[{bad.argmax()}] is {weights[bad.argmax()]}"
        )
    weights[:first] = 0
    if not weights.any():
        raise ValueError("p must have a positive entry for some item, but all are 0")
    return weights / weights.max()


def _bags(seen: JaggedTensor | History | None) -> JaggedTensor:
    if seen is None:
        return JaggedTensor([], lengths=[])
    if isinstance(seen, History):
        first = seen._offsets[0]
        return JaggedTensor(seen._values[first:], offsets=seen._offsets - first)
    if not isinstance(seen, JaggedTensor):
        raise TypeError(
            f"seen must be a JaggedTensor or a History, got {type(seen).__name__}; "
            "see JaggedTensor.from_dense"
        )
    return seen.to("cpu")


def _as_sets(ids: np.ndarray, offsets: np.ndarray, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ids of each bag that `keep` marks, ascending and without repeats, and their offsets."""
    from scipy.sparse import csr_array

    matrix = csr_array((keep, ids, offsets), (len(offsets) - 1, _MAX_ITEMS), copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)


class NegativeSampler(Stream):
    """Draws items uniformly, or in proportion to `p`, and never one that the user has `seen`.

    `items` is their number; or a `Vocabulary` or `IdMap`, of which only the rows that have an id at the
    time of a call are drawn. `p` has an entry for each item or row, and need not sum to 1. `seen` has a bag
    for each user, numbered from 0; or it is a `History`, and users are its owners. With a `seed`, each
    child process has a stream of draws of its own, which a rerun repeats.

    >>> sampler = NegativeSampler(3, seen=History(["ann", "bob", "ann", "bob"], [0, 2, 2, 1]))
    >>> sampler(["ann", "bob"], 4).tolist()
    [[1, 1, 1, 1], [0, 0, 0, 0]]
    """

    def __init__(
        self,
        items: int | Vocabulary | IdMap,
        *,
        seen: JaggedTensor | History | None = None,
        p: ArrayLike | None = None,
        seed: int | None = None,
    ) -> None:
        if isinstance(items, Vocabulary | IdMap):
            self._rows = range(1, len(items))  # row 0 is the unknown id's
        elif isinstance(items, Encoder):
            raise TypeError(
                f"a {type(items).__name__} does not know which of its rows have an id; give len(items) to "
                "draw from all of them, with p=np.bincount(rows, minlength=len(items)) for those in use"
            )
        else:
            self._rows = range(checked_integer(items, "items", 1, _MAX_ITEMS))
        self._id_map = items if isinstance(items, IdMap) else None
        self._history = seen if isinstance(seen, History) else None
        self._by_user = seen is not None
        bags = read_bags(_bags(seen), "seen")
        require_items(bags, "seen", self._rows.stop)

        # Bags keep only what could be drawn, so that a subtraction counts what is left for a user.
        self._tables: tuple[np.ndarray, ...] = ()
        self._positive = np.zeros(0, np.int64)  # the items with a chance, if there is a `p`
        drawable = bags.ids >= self._rows.start
        if p is not None:
            weights = _as_weights(p, self._rows.stop, self._rows.start)
            self._tables = tuple(chances_of(weights))
            self._positive = np.flatnonzero(weights)
            drawable = weights[bags.ids] > 0
        self._seen, self._offsets = _as_sets(bags.ids, bags.offsets, drawable)
        self._highest_seen = int(self._seen.max(initial=-1))
        self._weight_below = weights_below(self._seen, self._offsets, self._chances)
        super().__init__(seed)

    @property
    def _chances(self) -> Chances | None:
        return Chances(*self._tables) if self._tables else None

    def __call__(self, users: RawIds, n: int, *, distinct: bool = False) -> np.ndarray:
        """`n` fresh draws for each of `users`, as int64 of shape `(len(users), n)`.

        Draws are independent, so a row may repeat an id. With `distinct` it does not: each draw is
        then from the items that the row does not hold yet.
        """
        n = checked_integer(n, "n")
        # A map fills its rows in order, and never frees one.
        items = self._rows if self._id_map is None else range(1, self._id_map.num_ids + 1)
        seen = self._seen_by(users, items)
        self._require_unseen(users, seen, items, max(n, 1) if distinct else 1)
        bytes_per_draw = 48 if distinct else 8
        require_memory(bytes_per_draw * len(seen.ends) * n, f"{n} samples for each of {len(seen.ends)} users")
        key = self._next_key()
        draws = draw(key, seen, items, self._chances, n)
        if distinct and n > 1:
            self._replace_repeats(draws, seen, items, np.random.default_rng(key))
        return draws

    def _bag_numbers(self, users: RawIds) -> np.ndarray:
        if self._history is not None:
            return self._history._numbers(users, "users")
        if not self._by_user:
            return np.full(read_owners(users, "users").entries, NOBODY)
        numbers = integer_column(users, "users")
        count = len(self._offsets) - 1
        if (outside := (numbers < 0) | (numbers >= count)).any():
            row = outside.argmax()
            raise IndexError(f"users[{row}] is {numbers[row]}, but seen has bags for {count} users")
        return numbers.astype(np.int64, copy=False)

    def _seen_by(self, users: RawIds, items: range) -> Seen:
        numbers = self._bag_numbers(users)
        # Clipping gives NOBODY, which is -1, the first offset as both its start and its end.
        starts = self._offsets.take(numbers, mode="clip")
        seen = Seen(self._seen, starts, self._offsets.take(numbers + 1), self._weight_below)
        if self._highest_seen >= items.stop:
            end_bags_below(seen, items.stop)
        return seen

    def _require_unseen(self, users: RawIds, seen: Seen, items: range, needed: int) -> None:
        drawable = int(self._positive.searchsorted(items.stop)) if self._tables else len(items)
        which = " with a positive p" if self._tables else ""
        lengths = seen.ends - seen.starts
        if not len(lengths) or drawable - int(lengths.max()) >= needed:
            return
        if not drawable:
            raise ValueError(f"there is nothing to draw, since no row{which} has an id; admit items first")
        row = int(np.argmax(drawable - lengths < needed))
        user = f"users[{row}] is user {np.asarray(users, object)[row]}"
        if drawable == lengths[row]:
            raise ValueError(f"{user}, who has seen every item{which}; leave that user out")
        raise ValueError(
            f"{user}, who has only {drawable - lengths[row]} unseen items{which}, too few for {needed} "
            "distinct draws; lower n, or leave that user out"
        )

    def _replace_repeats(self, draws: np.ndarray, seen: Seen, items: range, rng: np.random.Generator) -> None:
        """Skipping the repeats among independent draws is the same as drawing without replacement."""
        n = draws.shape[1]
        rows = np.arange(len(draws))
        part = draws
        rounds = 0
        while True:
            counts = drop_repeats(part)
            draws[rows] = part
            short = counts < n
            if not short.any():
                return
            rows = rows[short]
            part = part[short]
            counts = counts[short]
            left_out = seen._replace(starts=seen.starts[rows], ends=seen.ends[rows])
            rounds += 1
            if rounds > _QUICK_ROUNDS:  # what these rows hold has most of the chance
                left_out = self._together(left_out, part)
            missing = n - counts
            each = left_out._replace(
                starts=left_out.starts.repeat(missing), ends=left_out.ends.repeat(missing)
            )
            fresh = draw(int(rng.integers(2**63)), each, items, self._chances, 1)
            part[np.arange(n) >= counts[:, None]] = fresh[:, 0]

    def _together(self, seen: Seen, draws: np.ndarray) -> Seen:
        """Each bag joined with its row of `draws`."""
        offsets = scan(CPU, seen.ends - seen.starts)
        ids = copy_runs_on_cpu(seen.ids, seen.starts, offsets, int(offsets[-1]))
        ids = np.insert(ids, offsets[1:].repeat(draws.shape[1]), draws.ravel())
        offsets += draws.shape[1] * np.arange(len(offsets))
        ids, offsets = _as_sets(ids, offsets, np.ones(len(ids), bool))
        return Seen(ids, offsets[:-1], offsets[1:], weights_below(ids, offsets, self._chances))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if arguments := sampler_arguments(state):
            NegativeSampler.__init__(self, **arguments)
            state = {**state, **vars(self), "_rng": state["_rng"], "_process": ""}
        super().__setstate__(state)

    def __repr__(self) -> str:
        users = f", seen by {len(self._offsets) - 1} users" if self._by_user else ""
        items = len(self._rows) if self._id_map is None else self._id_map.num_ids
        return f"NegativeSampler({items} items{users}, {'weighted' if self._tables else 'uniform'})"
