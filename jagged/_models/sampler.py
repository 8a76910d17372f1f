"""Negative samples: items that a user has not seen."""

import secrets

import numpy as np

from jagged._arguments import ArrayLike, checked_integer
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._models.bags_of_ids import first_above, holds, ids_and_offsets
from jagged._models.columns import integer_column, number_column, warn_if_reordered
from jagged._models.sum_tree import pick, range_sum, sum_tree
from jagged.backend.devices import CPU
from jagged.backend.dtypes import Array, is_real
from jagged.backend.kernels import inline, item_kernel
from jagged.backend.runtime.memory import require_memory
from jagged.pickling import PickledByName

_TRIES = 4  # quick draws from all items, before the slower one from the unseen alone
_MAX_ITEMS = 2**48


@inline
def _random_bits(key: int, counter: int) -> np.uint64:
    """SplitMix64's output number `counter`. Threads share no state, so their number changes no draw."""
    x = np.uint64(key) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@inline
def _random_below(key: int, counter: int, count: int) -> int:
    return int(np.int64(_random_bits(key, counter) % np.uint64(count)))


@inline
def _random_fraction(key: int, counter: int) -> float:
    return np.int64(_random_bits(key, counter) >> np.uint64(11)) * 2.0**-53


@item_kernel
def _draw_uniform(
    row: int, lane: int, lanes: int, key: int, users: Array, seen: Array, offsets: Array,
    num_items: int, out: Array,
) -> None:  # fmt: skip
    start, end, n = offsets[users[row]], offsets[users[row] + 1], out.shape[1]
    for j in range(n):
        # The seen id in place i of its bag has `id - i` unseen ones below it.
        rank = _random_below(key, row * n + j, num_items - (end - start))
        out[row, j] = rank + first_above(seen, start, end, rank, 1) - start


@inline
def _gap(seen: Array, start: int, end: int, place: int, num_items: int) -> tuple[int, int]:
    """The unseen ids just below `seen[place]`, or above the whole bag if `place` is its `end`."""
    return seen[place - 1] + 1 if place > start else 0, seen[place] if place < end else num_items


@item_kernel
def _weigh_gaps(
    user: int, lane: int, lanes: int, seen: Array, offsets: Array, tree: Array, unseen: Array
) -> None:
    """A running sum of the weights of the user's gaps, of which there is one more than seen ids."""
    start, end, total = offsets[user], offsets[user + 1], 0.0
    for place in range(start, end + 1):
        low, high = _gap(seen, start, end, place, len(tree) // 2)
        total += range_sum(tree, low, high)
        unseen[user + place] = total


@item_kernel
def _pair_up(item: int, lane: int, lanes: int, order: Array, light: int, share: Array, alias: Array) -> None:
    """Walker's alias table: top each share below 1 up from a heavy one. `order` lists the `light` first."""
    heavy = light
    for place in range(len(order)):
        if place < heavy < len(order):
            short, donor = order[place], order[heavy]
            alias[short] = donor
            share[donor] -= 1 - share[short]
            if share[donor] < 1:  # now light itself, it is topped up in its turn
                heavy += 1


@item_kernel
def _draw_weighted(
    row: int, lane: int, lanes: int, key: int, users: Array, seen: Array, offsets: Array,
    share: Array, alias: Array, tree: Array, unseen: Array, out: Array,
) -> None:  # fmt: skip
    user, n = users[row], out.shape[1]
    start, end = offsets[user], offsets[user + 1]
    for j in range(n):
        counter = (row * n + j) * 2 * (_TRIES + 1)
        for _ in range(_TRIES):
            own = _random_below(key, counter, len(share))
            other = alias[np.uint64(own)]
            item = own if _random_fraction(key, counter + 1) < share[np.uint64(own)] else other
            counter += 2
            if not holds(seen, start, end, item):
                break
        else:
            total = unseen[user + end]
            target = min(_random_fraction(key, counter) * total, np.nextafter(total, 0.0))
            place = first_above(unseen, user + start, user + end, target, 0) - user
            low, high = _gap(seen, start, end, place, len(share))
            item = pick(tree, low, high, _random_fraction(key, counter + 1))
        out[row, j] = item


def _distinct(seen: JaggedTensor, num_items: int) -> tuple[np.ndarray, np.ndarray]:
    """Each bag in ascending order without repeats, and the offsets."""
    from scipy.sparse import csr_array

    ids, offsets = ids_and_offsets(
        seen.to("cpu") if isinstance(seen, JaggedTensor) else seen, "seen", num_items
    )
    matrix = csr_array((np.ones(len(ids), bool), ids, offsets), (len(offsets) - 1, num_items), copy=True)
    matrix.sum_duplicates()
    return matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64)


def _as_weights(p: ArrayLike, num_items: int) -> np.ndarray:
    """`p` in float64, with a largest entry of 1 so that no sum overflows."""
    warn_if_reordered(p, "p")
    given = number_column(p, "p")
    if not is_real(given.dtype):
        raise TypeError(f"p must be real numbers, got dtype {given.dtype}")
    weights = given.astype(np.float64)
    if len(weights) != num_items:
        raise ValueError(f"p has {len(weights)} entries, but num_items is {num_items}")
    if (bad := ~np.isfinite(weights) | (weights < 0)).any():
        raise ValueError(
            f"p must be finite and not negative, but p[{bad.argmax()}] is {weights[bad.argmax()]}"
        )
    if not weights.any():
        raise ValueError("p must have a positive entry, but all are 0")
    return weights / weights.max()


class NegativeSampler(PickledByName):
    """Draws ids below `num_items`, uniformly or in proportion to `p`, never from the bag `seen[user]`.

    Draws are independent, so a row may repeat an id. `p` need not sum to 1.

    >>> sampler = NegativeSampler(3, seen=JaggedTensor.from_dense([[0, 2], [2, 1, 2]]))
    >>> sampler([0, 1], 4).tolist()
    [[1, 1, 1, 1], [0, 0, 0, 0]]
    """

    def __init__(
        self,
        num_items: int,
        *,
        seen: JaggedTensor | None = None,
        p: ArrayLike | None = None,
        seed: int | None = None,
    ) -> None:
        self._num_items = count = checked_integer(num_items, "num_items", 1, _MAX_ITEMS)
        # Without a seed there is no state, so that forked workers cannot repeat each other's draws.
        self._rng = None if seed is None else np.random.default_rng(checked_integer(seed, "seed", 0, 2**128))
        self._by_user = seen is not None  # if not, everybody shares one empty bag
        nothing = np.zeros(0, np.int64), np.zeros(2, np.int64)
        bags: tuple[np.ndarray, np.ndarray] = nothing if seen is None else _distinct(seen, count)
        self._seen, self._offsets = bags
        users = len(self._offsets) - 1
        self._tables: tuple[np.ndarray, ...] = ()
        self._exhausted = np.diff(self._offsets) == count
        if p is not None:
            weights = _as_weights(p, count)
            share, alias = weights * (count / weights.sum()), np.full(count, weights.argmax())
            CPU.launch(
                _pair_up, 1, np.argsort(share >= 1, kind="stable"), int((share < 1).sum()), share, alias
            )
            tree, unseen = sum_tree(weights), np.empty(len(self._seen) + users)
            CPU.launch(_weigh_gaps, users, *bags, tree, unseen, work=64 * unseen.nbytes)
            self._tables = share, alias, tree, unseen
            self._exhausted = unseen[self._offsets[1:] + np.arange(users)] == 0

    def _bags_of(self, users: np.ndarray) -> np.ndarray:
        if not self._by_user:
            return np.zeros(len(users), np.int64)
        bags, count = users.view(np.int64), len(self._exhausted)
        if (outside := users.view(np.uint64) >= count).any():
            row = outside.argmax()
            raise IndexError(f"users[{row}] is {users[row]}, but seen has bags for {count} users")
        if (stuck := self._exhausted[bags]).any():
            row, which = stuck.argmax(), " with a positive p" if self._tables else ""
            raise ValueError(f"users[{row}] is user {users[row]}, who has seen every item{which}")
        return bags

    def __call__(self, users: ArrayLike, n: int) -> np.ndarray:
        """`n` fresh draws for each of `users`, as int64 of shape `(len(users), n)`."""
        bags, n = self._bags_of(integer_column(users, "users")), checked_integer(n, "n")
        require_memory(8 * len(bags) * n, f"{n} samples for each of {len(bags)} users")
        out = np.empty((len(bags), n), np.int64)
        key = secrets.randbits(63) if self._rng is None else int(self._rng.integers(2**63))
        kernel, tables = (
            (_draw_weighted, self._tables) if self._tables else (_draw_uniform, (self._num_items,))
        )
        CPU.launch(
            kernel, len(bags), key, bags, self._seen, self._offsets, *tables, out, work=16 * out.nbytes
        )
        return out

    def __repr__(self) -> str:
        users = f", seen by {len(self._exhausted)} users" if self._by_user else ""
        return f"NegativeSampler({self._num_items} items{users}, {'weighted' if self._tables else 'uniform'})"
