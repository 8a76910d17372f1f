"""How good a ranking is. In the kernel, a thread owns a query and a hash set of its truth."""

from __future__ import annotations

import math

import numpy as np

from jagged._arguments import ArrayLike, as_integers, place
from jagged._models.bags_of_ids import BagsLike, IdBags, read_bags, require_count
from jagged._models.id_sets import FREE, slot_of
from jagged._ops.layout import span
from jagged.backend.devices import CPU, device_of, follows_data, to_host
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import item_kernel

_NAMES = ("recall", "precision", "ndcg", "mrr", "hit_rate")
_NO_ITEM = -1
_FOUND = -(2**63)  # replaces an id of the truth once it is hit, so that a repeat is no second hit


@item_kernel
def _measure(
    query: int, lane: int, lanes: int, ranked: Array, truth: IdBags, gains: Array, sets: Array, out: Array
) -> None:
    start, end = span(truth.offsets, query, len(truth.ids))
    slots = 2 * (end - start)
    for slot in range(2 * start, 2 * end):
        sets[slot] = FREE
    size = 0
    for i in range(start, end):
        item = int(truth.ids[i])
        slot = slot_of(sets, 2 * start, slots, item)
        if item != _NO_ITEM and sets[slot] == FREE:
            sets[slot] = item
            size += 1
    if not size:
        return

    k = ranked.shape[1]
    hits = 0
    gained = ideal = reciprocal = 0.0
    for rank in range(k):
        ideal += gains[rank] if rank < size else 0.0
        slot = slot_of(sets, 2 * start, slots, int(ranked[query, rank]))
        if sets[slot] != FREE:
            sets[slot] = _FOUND
            gained += gains[rank]
            reciprocal = reciprocal if hits else 1 / (rank + 1)
            hits += 1
    out[0, query] = hits / size
    out[1, query] = hits / k
    out[2, query] = gained / ideal
    out[3, query] = reciprocal
    out[4, query] = min(hits, 1)


@follows_data
def ranking_metrics(
    ranked: ArrayLike, truth: BagsLike, *, per_query: bool = False
) -> dict[str, float] | dict[str, Array]:
    """The `recall`, `precision`, `ndcg`, `mrr` and `hit_rate` of `ranked`, which is `(B, k)` ids, best first.

    `truth` has a bag of ids for each query, in any form that `top_k` takes; or it has one id for each.
    A repeat counts once, and -1 is no item. Recall divides the hits by the size of the truth, and precision
    by k. NDCG has binary gains, and its ideal ranking has min(k, size) hits.

    Each is the mean over the queries that have some truth. With `per_query`, each is a float64 array instead,
    with NaN for the queries that have none.

    >>> ranking_metrics([[7, 3], [4, -1], [1, 2]], [[3], [4], []])
    {'recall': 1.0, 'precision': 0.5, 'ndcg': 0.8154648767857288, 'mrr': 0.75, 'hit_rate': 1.0}
    """
    ids = as_integers(ranked, "ranked", 2)
    count, k = ids.shape
    if not k:
        raise ValueError(f"ranked has shape {ids.shape}, but needs at least one place for each query")
    bags = read_bags(truth, "truth", flat="one each")
    require_count(bags, "truth", count)
    device = device_of(bags.ids) if isinstance(ranked, list | tuple) else device_of(ids)
    bags = IdBags(place(bags.ids, device, "truth"), place(bags.offsets, device, "truth"))

    gains = device.put(1 / np.log2(np.arange(k) + 2))
    sets = device.xp.empty(2 * len(bags.ids), INT64)
    out = device.xp.full((len(_NAMES), count), math.nan)
    work = 32 * (ids.size + len(bags.ids))
    device.launch(_measure, count, place(ids, device, "ranked"), bags, gains, sets, out, work=work)
    if per_query:
        return {name: out[i] for i, name in enumerate(_NAMES)}
    values = out if device is CPU else to_host(out)
    has_truth = ~np.isnan(values[0])
    if not has_truth.any():
        return dict.fromkeys(_NAMES, math.nan)
    if not has_truth.all():
        values = values.compress(has_truth, axis=1)
    return dict(zip(_NAMES, values.mean(axis=1).tolist()))
