"""What the jagged operations compute, in slow and obvious NumPy.

This is the specification and the test oracle; it shares no code with the kernels. Everything
works on a *list of bags*, each bag an array. `to_bags` and `from_bags` convert from and to the
flat layout, in which K keys of B samples are K * B bags, all those of the first key first.

>>> bags = to_bags(np.array([10, 11, 12, 13]), [2, 0, 1, 1])
>>> from_bags(index_select(bags, [1, 0], batch_size=2))
(array([10, 11, 13, 12]), array([0, 2, 1, 1]))
"""

from collections.abc import Sequence

import numpy as np

Bags = list[np.ndarray]


def offsets_from_lengths(lengths: Sequence[int]) -> np.ndarray:
    """Where each bag starts, and where the last one ends."""
    offsets = [0]
    for length in lengths:
        offsets.append(offsets[-1] + int(length))
    return np.array(offsets)


def to_bags(values: np.ndarray, lengths: Sequence[int]) -> Bags:
    """Cut `values` into bags of those lengths."""
    offsets = offsets_from_lengths(lengths)
    return [values[offsets[i] : offsets[i + 1]] for i in range(len(lengths))]


def from_bags(bags: Bags) -> tuple[np.ndarray, np.ndarray]:
    """Flat values and lengths."""
    values = np.concatenate(bags) if bags else np.zeros(0, np.int64)
    return values, np.array([len(bag) for bag in bags], np.int64)


def by_key(bags: Bags, stride_per_key: Sequence[int]) -> list[Bags]:
    """The bags of each key."""
    firsts = offsets_from_lengths(stride_per_key)
    return [bags[firsts[k] : firsts[k + 1]] for k in range(len(stride_per_key))]


def permute(bags: Bags, indices: Sequence[int], stride_per_key: Sequence[int]) -> Bags:
    """Whole keys, in the order `indices`."""
    keys = by_key(bags, stride_per_key)
    return [bag for k in indices for bag in keys[k]]


def index_select(bags: Bags, indices: Sequence[int], batch_size: int) -> Bags:
    """The same samples from every key. A slice is the case of consecutive indices."""
    return [bags[first + sample] for first in range(0, len(bags), max(batch_size, 1)) for sample in indices]


def index_select_backward(grads: Bags, bags: Bags, indices: Sequence[int], batch_size: int) -> Bags:
    """Each bag gets the sum of the gradients of its copies, in float64."""
    sums = [np.zeros(bag.shape) for bag in bags]
    for total, grad in zip(index_select(sums, indices, batch_size), grads, strict=True):
        total += grad
    return sums


def concat_batches(batches: Sequence[Bags], num_keys: int) -> Bags:
    """For each key, its bags from every batch."""
    keyed = [by_key(bags, [len(bags) // num_keys] * num_keys) for bags in batches]
    return [bag for k in range(num_keys) for keys in keyed for bag in keys[k]]


def expand(bags: Bags, stride_per_key: Sequence[int], inverse_indices: np.ndarray) -> Bags:
    """Sample b of key k is that key's stored bag `inverse_indices[k, b]`."""
    return [stored[i] for stored, row in zip(by_key(bags, stride_per_key), inverse_indices) for i in row]


def keep_last(bags: Bags, n: int) -> Bags:
    """The last `n` values of each bag."""
    return [bag[max(len(bag) - n, 0) :] for bag in bags]


def drop_first(bags: Bags, n: int) -> Bags:
    """Each bag without its first `n` values."""
    return [bag[n:] for bag in bags]


def drop_last(bags: Bags, n: int) -> Bags:
    """Each bag without its last `n` values."""
    return [bag[: max(len(bag) - n, 0)] for bag in bags]


def to_padded_dense(
    values: np.ndarray, lengths: Sequence[int], max_length: int, padding_value: float = 0
) -> np.ndarray:
    """A row per bag, cut or padded on the right. It is also the gradient of `dense_to_jagged`."""
    dense = np.full((len(lengths), max_length, *values.shape[1:]), padding_value, values.dtype)
    for b, bag in enumerate(to_bags(values, lengths)):
        for position, value in enumerate(bag[:max_length]):
            dense[b, position] = value
    return dense


def dense_to_jagged(dense: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """The head of each row, with 0 past its end. It is also the gradient of `to_padded_dense`."""
    values = np.zeros((sum(lengths), *dense.shape[2:]), dense.dtype)
    for row, bag in zip(dense, to_bags(values, lengths)):
        for position in range(min(len(bag), len(row))):
            bag[position] = row[position]
    return values


def _weighted(values: np.ndarray, weights: np.ndarray | None) -> np.ndarray:
    """In float64 or int64. A weight covers the last axis, unless that is the only one."""
    values = values.astype(np.int64 if values.dtype.kind in "biu" else np.float64)
    if weights is None:
        return values
    return values * (weights if values.ndim == 1 else weights[..., None])


def segment_sum(values: np.ndarray, lengths: Sequence[int], weights: np.ndarray | None = None) -> np.ndarray:
    """The sum of each bag."""
    terms = _weighted(values, weights)
    sums = np.zeros((len(lengths), *values.shape[1:]), terms.dtype)
    for b, bag in enumerate(to_bags(terms, lengths)):
        sums[b] = bag.sum(axis=0)
    return sums


def segment_repeat(
    dense: np.ndarray, lengths: Sequence[int], weights: np.ndarray | None = None
) -> np.ndarray:
    """Each bag's row, once for each of its values."""
    return _weighted(np.repeat(dense, np.array(lengths, np.int64), axis=0), weights)


def segment_dot(values: np.ndarray, lengths: Sequence[int], dense: np.ndarray) -> np.ndarray:
    """Each value, dotted with its bag's row."""
    return (values * segment_repeat(dense, lengths)).sum(axis=-1)


def segment_softmax(values: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """Softmax down each column of each bag, in float64."""
    out = values.astype(np.float64)
    for bag in to_bags(out, lengths):
        bag[:] = np.exp(bag - bag.max(axis=0, initial=-np.inf))
        bag /= bag.sum(axis=0)
    return out


def segment_softmax_backward(grad: np.ndarray, output: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """The gradient of the values of `segment_softmax`, which gave `output`."""
    mean = segment_sum(grad.astype(np.float64) * output, lengths)
    return output * (grad - segment_repeat(mean, lengths))


def _attention_weights(
    q: np.ndarray, k: np.ndarray, causal: bool, scale: float, activation: str
) -> tuple[np.ndarray, np.ndarray]:
    """For one head of one bag: the matrix of weights, and each weight's slope in its own score.

    Softmax's slope leaves out the normalizing sum, which the backward pass accounts for.
    """
    scores = scale * q @ k.T
    visible = np.tri(len(q), dtype=bool) if causal else np.ones(scores.shape, bool)
    if activation == "silu":
        sigmoid = (1 + np.tanh(scores / 2)) / 2
        slopes = sigmoid * (1 + scores * (1 - sigmoid))
        return np.where(visible, scores * sigmoid, 0), np.where(visible, slopes, 0)
    scores = np.where(visible, scores, -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True, initial=-np.inf))
    weights /= weights.sum(axis=1, keepdims=True)
    return weights, weights


def _heads_of_bags(lengths: Sequence[int], heads: int) -> list[tuple[slice, int]]:
    """An index into `(N, heads, dim)` for each head of each bag."""
    offsets = offsets_from_lengths(lengths)
    return [(slice(offsets[b], offsets[b + 1]), head) for b in range(len(lengths)) for head in range(heads)]


def segment_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    lengths: Sequence[int],
    *,
    causal: bool = False,
    scale: float | None = None,
    activation: str = "softmax",
) -> np.ndarray:
    """Self-attention within each bag, head by head, in float64."""
    q, k, v = (array.astype(np.float64) for array in (q, k, v))
    scale = q.shape[2] ** -0.5 if scale is None else scale
    out = np.zeros(v.shape)
    for rows in _heads_of_bags(lengths, q.shape[1]):
        weights, _ = _attention_weights(q[rows], k[rows], causal, scale, activation)
        out[rows] = weights @ v[rows]
    return out


def segment_attention_backward(
    grad: np.ndarray,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    lengths: Sequence[int],
    *,
    causal: bool = False,
    scale: float | None = None,
    activation: str = "softmax",
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The gradients of the q, k and v of `segment_attention`."""
    grad, q, k, v = (array.astype(np.float64) for array in (grad, q, k, v))
    scale = q.shape[2] ** -0.5 if scale is None else scale
    dq, dk, dv = (np.zeros(array.shape) for array in (q, k, v))
    for rows in _heads_of_bags(lengths, q.shape[1]):
        weights, slopes = _attention_weights(q[rows], k[rows], causal, scale, activation)
        weight_grads = grad[rows] @ v[rows].T
        if activation == "softmax":  # raising one weight lowers the others
            weight_grads -= (weights * weight_grads).sum(axis=1, keepdims=True)
        score_grads = slopes * weight_grads
        dq[rows] = scale * score_grads @ k[rows]
        dk[rows] = scale * score_grads.T @ q[rows]
        dv[rows] = weights.T @ grad[rows]
    return dq, dk, dv


def positions_in_bag(lengths: Sequence[int]) -> np.ndarray:
    """Each value's position within its bag."""
    return np.array([position for length in lengths for position in range(length)], np.int64)


def unique_ids(ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct ids in ascending order, and the place of each id among them."""
    unique = sorted(set(ids.tolist()))
    return np.array(unique, ids.dtype), np.array([unique.index(x) for x in ids.tolist()], np.int64)


def block_bucketize(
    bags: Bags, boundaries: Sequence[Sequence[int]], stride_per_key: Sequence[int]
) -> list[list[tuple[int, int]]]:
    """For each (bucket, key, sample), its ids as (new id, place of the old one in the flat input).

    Bucket p of key k owns the ids from `boundaries[k][p]` up to `boundaries[k][p + 1]`.
    Ids that no bucket owns are dealt round robin.
    """
    buckets = len(boundaries[0]) - 1
    out: list[list[tuple[int, int]]] = [[] for _ in range(buckets * len(bags))]
    key_of_bag = [k for k, stride in enumerate(stride_per_key) for _ in range(stride)]
    place = 0
    for b, bag in enumerate(bags):
        edges = [int(edge) for edge in boundaries[key_of_bag[b]]]
        for x in bag.tolist():
            x %= 2 ** (8 * bag.itemsize)  # read as unsigned
            local, bucket = divmod(x, buckets)
            for p in range(buckets):
                if edges[p] <= x < edges[p + 1]:
                    bucket = p
                    local = x - edges[p]
            out[bucket * len(bags) + b].append((local, place))
            place += 1
    return out


def history(
    log_owners: Sequence[object],
    values: np.ndarray,
    times: np.ndarray,
    owners: Sequence[object],
    before: Sequence[float] | np.ndarray | None = None,
    max_length: int | None = None,
    since: Sequence[float] | np.ndarray | None = None,
) -> Bags:
    """Each owner's last values with `since <= time < before`, oldest first, ties in log order.

    The owner None is nobody.
    """
    logged = np.asarray(log_owners, object)  # Python's integers compare exactly
    bags = []
    for sample, owner in enumerate(np.asarray(owners, object)):
        events = [event for event in range(len(logged)) if owner is not None and logged[event] == owner]
        events = [event for event in events if before is None or times[event] < before[sample]]
        events = [event for event in events if since is None or times[event] >= since[sample]]
        bags.append(values[sorted(events, key=lambda event: times[event])])
    return bags if max_length is None else keep_last(bags, max_length)


def preceding(
    log_owners: Sequence[object],
    values: np.ndarray,
    times: np.ndarray,
    events: Sequence[int],
    max_length: int | None = None,
) -> Bags:
    """For each event, the last values that come before it in its owner's whole history."""
    owners = [log_owners[event] for event in events]
    histories = history(log_owners, np.arange(len(values)), times, owners)
    earlier = [own[: own.tolist().index(event)] if len(own) else own for event, own in zip(events, histories)]
    bags = [values[own] for own in earlier]
    return bags if max_length is None else keep_last(bags, max_length)


def negative_probabilities(num_items: int, seen: Sequence[int], p: np.ndarray | None = None) -> np.ndarray:
    """The chance of each item in one of `NegativeSampler`'s draws, for a user who has `seen` those."""
    weights = np.ones(num_items) if p is None else np.array(p, np.float64)
    weights[list(seen)] = 0
    return weights / weights.sum()


def distinct_negatives_probability(
    num_items: int, seen: Sequence[int], row: Sequence[int], p: np.ndarray | None = None
) -> float:
    """The chance of a whole row of `distinct` draws: each one counts the earlier ones as seen."""
    chance = 1.0
    for place, item in enumerate(row):
        chance *= negative_probabilities(num_items, [*seen, *row[:place]], p)[item]
    return chance


def _unit(vectors: np.ndarray) -> np.ndarray:
    """Each row divided by its length. A row of zeros stays."""
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.where(lengths == 0, 1, lengths)


def top_k(
    queries: np.ndarray,
    items: np.ndarray,
    k: int,
    bias: np.ndarray | None = None,
    exclude: Bags | None = None,
    allow: np.ndarray | None = None,
    among: Bags | None = None,
    metric: str = "dot",
) -> tuple[np.ndarray, np.ndarray]:
    """Scores in float64 and ids, best first. Ties go to the lower id, and NaN and -inf are left out."""
    queries = queries.astype(np.float64)
    items = items.astype(np.float64)
    if metric == "cosine":
        queries = _unit(queries)
        items = _unit(items)
    scores = np.full((len(queries), k), -np.inf)
    ids = np.full((len(queries), k), -1)
    for b, query in enumerate(queries):
        row = (items * query).sum(axis=1) + (0 if bias is None else bias)
        candidates = set(range(len(items)) if among is None else among[b])
        candidates -= set([] if exclude is None else exclude[b])
        candidates = {item for item in candidates if row[item] > -np.inf and (allow is None or allow[item])}
        for rank, item in enumerate(sorted(candidates, key=lambda item: (-row[item], item))[:k]):
            scores[b, rank] = row[item]
            ids[b, rank] = item
    return scores, ids


def ranking_metrics(ranked: Sequence[int], truth: Sequence[int]) -> dict[str, float]:
    """The metrics of one query, which must have some truth. A repeat counts once, and -1 is no item."""
    wanted = set(truth) - {-1}
    hits = sorted(list(ranked).index(item) + 1 for item in wanted if item in ranked)  # ranks, from 1
    ideal = range(1, min(len(ranked), len(wanted)) + 1)
    return {
        "recall": len(hits) / len(wanted),
        "precision": len(hits) / len(ranked),
        "ndcg": sum(1 / np.log2(rank + 1) for rank in hits) / sum(1 / np.log2(rank + 1) for rank in ideal),
        "mrr": 1 / hits[0] if hits else 0.0,
        "hit_rate": 1.0 if hits else 0.0,
    }
