"""Exact retrieval: the arguments of `top_k`, for an array of items or for a table as it is stored."""

from __future__ import annotations

from typing import Literal, TypeAlias

import numpy as np

from jagged._arguments import ArrayLike, as_array, as_numbers, checked_integer, place, shared_device
from jagged._models.bags_of_ids import BagsLike, IdBags, read_bags, require_count, require_items, sorted_pairs
from jagged._models.columns import require_item_order
from jagged._models.search import Search
from jagged._models.selection import MAX_CANDIDATES, NO_KEY, scores_and_numbers
from jagged.backend.devices import CPU, Device, device_of, follows_data
from jagged.backend.dtypes import INT64, MAX_DIM, Array, is_real, is_row_dtype
from jagged.backend.formats import Dense, Format
from jagged.backend.runtime.memory import require_memory

Metric: TypeAlias = Literal["dot", "cosine"]


def _vectors(data: ArrayLike, name: str, ndims: tuple[int, ...], device: Device) -> Array:
    array = as_numbers(data, name, ndims)
    if not is_real(array.dtype):
        raise TypeError(f"{name} must be real numbers, got dtype {array.dtype}")
    if array.dtype == np.uint8:
        raise TypeError(
            f"{name} has dtype uint8, as the packed rows of a quantized table have; rank such a table with "
            "bags.top_k(table, queries, k), take queries from a lookup, and convert plain bytes with astype"
        )
    return place(array, device, name)


def _per_item(data: ArrayLike, name: str, num_items: int) -> Array:
    require_item_order(data, name)
    array = as_array(data, name)
    if array.shape != (num_items,):
        size = f"{len(array)} entries" if array.ndim == 1 else f"shape {array.shape}"
        raise ValueError(f"{name} has {size}, but there are {num_items} items, and it needs one for each")
    return array


def _bias(data: ArrayLike, num_items: int, device: Device) -> Array:
    bias = _per_item(data, "bias", num_items)
    if bias.dtype == np.bool_:
        raise TypeError("bias is boolean, and would only add 1 to some scores; give a mask as allow")
    if not is_real(bias.dtype):
        raise TypeError(f"bias must be real numbers, got dtype {bias.dtype}")
    return place(bias, device, "bias")


def _mask(data: ArrayLike, num_items: int, device: Device) -> Array:
    mask = _per_item(data, "allow", num_items)
    if mask.dtype != np.bool_ and num_items:
        raise TypeError(
            f"allow must be a boolean mask with no missing value, got dtype {mask.dtype}; "
            "give ids of candidates as among"
        )
    return place(mask, device, "allow")


def _pairs(bags: BagsLike, name: str, queries: Array, num_items: int, device: Device) -> IdBags:
    is_one = queries.ndim == 1
    read = read_bags(bags, name, num_items=num_items, flat="one bag" if is_one else None)
    require_count(read, name, 1 if is_one else len(queries))
    # Excluding what is no item changes no result, so that is not worth a wait for the GPU.
    if name != "exclude" or device_of(read.ids) is CPU:
        require_items(read, name, num_items)
    return sorted_pairs(read, name, num_items, device)


def float_format(items: Array) -> Dense | None:
    """How kernels read these rows of floats, or None if they cannot."""
    device = device_of(items)
    if not (is_row_dtype(items.dtype) and items.dtype.isnative and items.flags.c_contiguous):
        return None
    if (address := device.address(items)) % items.itemsize:
        return None
    return Dense.on(device.name, items.dtype.type.__name__, address, items.shape[1] * items.itemsize)


def rank(
    queries: ArrayLike,
    rows: Array,
    stored: Format | None,
    dim: int,
    k: int,
    *,
    eligible: range,
    padding: int | None = None,
    bias: ArrayLike | None = None,
    exclude: BagsLike | None = None,
    allow: ArrayLike | None = None,
    among: BagsLike | None = None,
    metric: Metric = "dot",
) -> tuple[Array, Array]:
    """`top_k` over `rows` in the format `stored`. It returns only `eligible` rows, and never `padding`."""
    device = device_of(rows)
    asked = _vectors(queries, "queries", (1, 2), device)
    if asked.shape[-1] != dim:
        raise ValueError(f"queries have {asked.shape[-1]} columns, but items have {dim}")
    checked_integer(dim, "the columns of queries and items", 1, MAX_DIM)
    k = checked_integer(k, "k")
    if not (isinstance(metric, str) and metric in ("dot", "cosine")):
        raise ValueError(f"metric must be 'dot' or 'cosine', got {metric!r}")
    if among is None and eligible.stop > MAX_CANDIDATES:
        raise ValueError(f"{eligible.stop:,} items pass the limit of {MAX_CANDIDATES:,}; rank them in parts")
    num_items = len(rows)
    count = 1 if asked.ndim == 1 else len(asked)
    if device is CPU:
        require_memory(32 * count * k, f"the best {k} items for {count} queries")

    nothing = device.xp.empty(0, INT64)
    excluded = IdBags(nothing, nothing)
    if exclude is not None:
        excluded = _pairs(exclude, "exclude", asked, num_items, device)
    candidates = None if among is None else _pairs(among, "among", asked, num_items, device)
    search = Search(
        device,
        rows,
        stored,
        dim,
        eligible,
        padding=-1 if padding is None else padding,
        bias=None if bias is None else _bias(bias, num_items, device),
        allow=None if allow is None else _mask(allow, num_items, device),
        excluded=excluded,
        cosine=metric == "cosine",
    )

    best = device.xp.full((count, k), NO_KEY, INT64)
    with np.errstate(all="ignore"):  # what is not finite only loses, or wins
        if best.size and candidates is None:
            search.best_of_table(asked.reshape(count, dim), best)
        elif best.size and candidates is not None and len(candidates.ids):
            search.best_of_candidates(asked.reshape(count, dim), candidates, best)
    scores, ids = scores_and_numbers(device, best)
    if candidates is not None and len(candidates.ids):
        ids = device.xp.where(ids < 0, -1, candidates.ids[ids] % (num_items + 1))
    return (scores[0], ids[0]) if asked.ndim == 1 else (scores, ids)


@follows_data
def top_k(
    queries: ArrayLike,
    items: ArrayLike,
    k: int,
    *,
    bias: ArrayLike | None = None,
    exclude: BagsLike | None = None,
    allow: ArrayLike | None = None,
    among: BagsLike | None = None,
    metric: Metric = "dot",
) -> tuple[Array, Array]:
    """The best `k` items for each query, by inner product or cosine, plus `bias`: scores and ids.

    They are float32 and int64, both `(B, k)`, best first, with ties to the lower id. One 1-D query gives
    1-D results. A row that runs out of items ends in `-inf` and `-1`; a score of NaN or `-inf` is no item's.

    `allow` is a boolean mask of items for all queries. `exclude` has a bag of ids for each query, and so has
    `among`, which are the only candidates. Both take a JaggedTensor, lists, or a SciPy sparse matrix.

    >>> top_k([[1.0, 0.0]], [[2, 5], [3, 0], [2, 1]], 4)
    (array([[  3.,   2.,   2., -inf]], dtype=float32), array([[ 1,  0,  2, -1]]))
    >>> top_k([1.0, 0.0], [[2, 5], [3, 0], [2, 1]], 2, exclude=[1], metric="cosine")[1]
    array([2, 0])
    """
    device = shared_device(queries=queries, items=items, bias=bias)
    table = _vectors(items, "items", (2,), device)
    return rank(
        queries,
        table,
        float_format(table),
        table.shape[1],
        k,
        eligible=range(len(table)),
        bias=bias,
        exclude=exclude,
        allow=allow,
        among=among,
        metric=metric,
    )
