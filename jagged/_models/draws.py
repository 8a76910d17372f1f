"""The kernels that draw items outside a user's bag. They run on the CPU, where a thread owns whole rows.

A bag is ascending, so it cuts the items into gaps: the runs of unseen items between two seen ones.
"""

from typing import NamedTuple

import numpy as np

from jagged._models.bags_of_ids import first_above
from jagged._models.id_sets import FREE, slot_of
from jagged._models.sum_tree import pick, range_sum, sum_tree
from jagged.backend.devices import CPU
from jagged.backend.dtypes import Array
from jagged.backend.kernels import cpu_kernel, inline, item_kernel

_TRIES = 4  # quick draws from all items, before the slower one from the unseen alone
_NUMBERS_PER_DRAW = 2 * (_TRIES + 1)
_FRACTION = 2.0**-53
_UNDRAWN = -1


class Chances(NamedTuple):
    """The items' weights in two forms: an alias table for draws from all, and a tree for draws from a gap."""

    share: np.ndarray  # the chance that a uniform draw of an item stands
    alias: np.ndarray  # the item that replaces it otherwise
    tree: np.ndarray


class Seen(NamedTuple):
    """A bag for each row of draws: `ids[starts[row]:ends[row]]`, ascending and without repeats."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    weight_below: np.ndarray  # beside each id: the weight of the gaps below it; empty if draws are uniform


@inline
def _random_bits(key: int, counter: int) -> np.uint64:
    """SplitMix64's output number `counter`. Threads share no state, so their number changes no draw."""
    x = np.uint64(key) + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


@item_kernel
def _draw_uniform(
    row: int, lane: int, lanes: int, key: int, seen: Seen, first: int, stop: int, out: Array
) -> None:
    start = seen.starts[row]
    end = seen.ends[row]
    n = out.shape[1]
    unseen = np.uint64(stop - first - (end - start))
    for j in range(n):
        # The seen id in place i of its bag has `id - i` unseen ones below it.
        rank = first + int(np.int64(_random_bits(key, row * n + j) % unseen))
        out[row, j] = rank + first_above(seen.ids, start, end, rank, 1) - start


@item_kernel
def _try_weighted(
    row: int, lane: int, lanes: int, key: int, seen: Seen, chances: Chances, stop: int, out: Array
) -> None:
    """Draw from all items until one is unseen. If none is after a few tries, leave the place undrawn."""
    start = seen.starts[row]
    n = out.shape[1]
    for j in range(n):
        out[row, j] = _UNDRAWN
        counter = (row * n + j) * _NUMBERS_PER_DRAW
        for attempt in range(_TRIES):
            own = _random_bits(key, counter + 2 * attempt) % np.uint64(len(chances.share))
            fraction = np.int64(_random_bits(key, counter + 2 * attempt + 1) >> np.uint64(11)) * _FRACTION
            other = chances.alias[own]
            item = int(np.int64(own)) if fraction < chances.share[own] else other
            place = first_above(seen.ids, start, seen.ends[row], item, 0)
            if item < stop and (place == start or seen.ids[place - 1] != item):
                out[row, j] = item
                break


@item_kernel
def _draw_from_gaps(
    i: int, lane: int, lanes: int, key: int, seen: Seen, tree: Array, stop: int, undrawn: Array, out: Array
) -> None:
    """Draw a gap in proportion to its weight, and then an item of the gap."""
    row, j = divmod(undrawn[i], out.shape[1])
    counter = undrawn[i] * _NUMBERS_PER_DRAW + 2 * _TRIES
    which_gap = np.int64(_random_bits(key, counter) >> np.uint64(11)) * _FRACTION
    which_item = np.int64(_random_bits(key, counter + 1) >> np.uint64(11)) * _FRACTION
    start = seen.starts[row]
    end = seen.ends[row]
    total = range_sum(tree, seen.ids[end - 1] + 1 if end > start else 0, stop)
    total += seen.weight_below[end - 1] if end > start else 0.0
    target = min(which_gap * total, np.nextafter(total, 0.0))
    place = first_above(seen.weight_below, start, end, target, 0)
    low = seen.ids[place - 1] + 1 if place > start else 0
    high = seen.ids[place] if place < end else stop
    out[row, j] = pick(tree, low, high, which_item * range_sum(tree, low, high))


def draw(key: int, seen: Seen, items: range, chances: Chances | None, n: int) -> np.ndarray:
    """`n` independent draws from `items` for each bag, which must leave something to draw."""
    out = np.empty((len(seen.starts), n), np.int64)
    if chances is None:
        CPU.launch(_draw_uniform, len(out), key, seen, items.start, items.stop, out, work=16 * out.nbytes)
        return out
    CPU.launch(_try_weighted, len(out), key, seen, chances, items.stop, out, work=16 * out.nbytes)
    undrawn = np.flatnonzero(out == _UNDRAWN)
    work = 128 * undrawn.nbytes
    CPU.launch(_draw_from_gaps, len(undrawn), key, seen, chances.tree, items.stop, undrawn, out, work=work)
    return out


@item_kernel
def _weigh_gaps(bag: int, lane: int, lanes: int, ids: Array, offsets: Array, tree: Array, out: Array) -> None:
    total = 0.0
    for place in range(offsets[bag], offsets[bag + 1]):
        total += range_sum(tree, ids[place - 1] + 1 if place > offsets[bag] else 0, ids[place])
        out[place] = total


def weights_below(ids: np.ndarray, offsets: np.ndarray, chances: Chances | None) -> np.ndarray:
    """`Seen.weight_below` for these bags."""
    if chances is None or not len(ids):
        return np.zeros(0)
    out = np.empty(len(ids))
    CPU.launch(_weigh_gaps, len(offsets) - 1, ids, offsets, chances.tree, out, work=64 * out.nbytes)
    return out


@cpu_kernel
def _pair_up(order: Array, light: int, share: Array, alias: Array) -> None:
    """Walker's alias table: top each share below 1 up from a heavy one. `order` lists the `light` first."""
    heavy = light
    for place in range(len(order)):
        if place < heavy < len(order):
            short = order[place]
            donor = order[heavy]
            alias[short] = donor
            share[donor] -= 1 - share[short]
            if share[donor] < 1:  # now light itself, it is topped up in its turn
                heavy += 1


def chances_of(weights: np.ndarray) -> Chances:
    share = weights * (len(weights) / weights.sum())
    alias = np.full(len(weights), weights.argmax())
    _pair_up(np.argsort(share >= 1, kind="stable"), int((share < 1).sum()), share, alias)
    return Chances(share, alias, sum_tree(weights))


@item_kernel
def _end_below(row: int, lane: int, lanes: int, seen: Seen, stop: int) -> None:
    seen.ends[row] = first_above(seen.ids, seen.starts[row], seen.ends[row], stop - 1, 0)


def end_bags_below(seen: Seen, stop: int) -> None:
    """Shorten each bag to its ids below `stop`."""
    CPU.launch(_end_below, len(seen.ends), seen, stop, work=256 * len(seen.ends))


@item_kernel
def _drop_repeats(row: int, lane: int, lanes: int, draws: Array, sets: Array, counts: Array) -> None:
    size = 2 * draws.shape[1]
    kept = 0
    for j in range(draws.shape[1]):
        slot = slot_of(sets, row * size, size, draws[row, j])
        if sets[slot] == FREE:
            sets[slot] = draws[row, kept] = draws[row, j]
            kept += 1
    counts[row] = kept


def drop_repeats(draws: np.ndarray) -> np.ndarray:
    """Move the first copy of each id to the front of its row, in order. Returns how many each row has."""
    counts = np.empty(len(draws), np.int64)
    CPU.launch(_drop_repeats, len(draws), draws, np.full(2 * draws.size, FREE), counts, work=8 * draws.nbytes)
    return counts
