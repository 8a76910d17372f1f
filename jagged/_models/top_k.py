"""Exact retrieval by inner product.

BLAS or CuPy scores a block of items at a time. A kernel then compares each query's scores, a vector
at a time, with the k-th best so far. The few that beat it are scored again, in a fixed order, and
enter a heap: a matrix product may round equal items differently, which would spoil their tie.
"""

import dataclasses
import functools
import math

import numpy as np
from numba import types

from jagged._arguments import ArrayLike, as_numbers, checked_integer, place, shared_device
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._models.bags_of_ids import holds, ids_and_offsets
from jagged._models.columns import require_item_order
from jagged._ops.lanes import max_over
from jagged._ops.layout import span
from jagged._ops.segments import segment_repeat
from jagged.backend import rows
from jagged.backend.compiler.emitter import Emitter, Vector
from jagged.backend.compiler.primitives import primitive
from jagged.backend.devices import CPU, Device, device_of, follows_data
from jagged.backend.dtypes import FLOAT32, INT64, MAX_DIM, Array, is_real
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, inline, item_kernel
from jagged.backend.rows import RowShape, RowSum
from jagged.backend.runtime.memory import require_memory

# The most floats in a block of scores or of items. The CPU's stay in its cache.
_BLOCK = {"cpu": 1 << 21, "cuda": 1 << 24}
_QUERIES = {"cpu": 512, "cuda": 4096}  # in a block
_CUDA_HEAPS = 4096  # a GPU needs about this many to be busy, so few queries get several each
_ITEMS_PER_HEAP = 1024  # at least, for each of the k
_FLOATS = Dense("float32", 4)
_ONE, _LOWEST = np.float32(1), np.float32(-math.inf)


@inline
def _beats(score: float, item: int, other_score: float, other_item: int) -> bool:
    """Higher scores win, NaN being the highest, and then lower ids."""
    nan, other_nan = score != score, other_score != other_score
    ties = (score == other_score) | (nan & other_nan)  # `or` would branch, unpredictably
    return (score > other_score) | (nan > other_nan) | (ties & (item < other_item))


@inline
def _replace_worst(scores: Array, ids: Array, root: int, size: int, score: float, item: int) -> None:
    """Put an item in the place of the root of a heap, which is the worst that it holds."""
    hole, child, last = np.uint64(root), root + 1, root + size - 1
    while child <= last:
        left, right = np.uint64(child), np.uint64(min(child + 1, last))
        child += int(_beats(scores[left], ids[left], scores[right], ids[right]))
        worse = np.uint64(child)
        if not _beats(score, item, scores[worse], ids[worse]):
            break
        scores[hole], ids[hole] = scores[worse], ids[worse]
        hole, child = worse, 2 * child - root + 1
    scores[hole], ids[hole] = score, item


@primitive(types.float32)
def _any_above(m: Emitter, chunk: RowShape, /, products: Vector, bias: Vector, bar: Vector) -> Vector:
    """Positive if a product plus its bias is over `bar`, or NaN."""
    product_at, bias_at = _FLOATS.reader(m, products), _FLOATS.reader(m, bias)
    pieces, count = list(chunk.pieces(m)), RowSum(m, chunk)
    below = functools.reduce(lambda a, b: a & b, (product_at(p) + bias_at(p) <= bar for p in pieces))
    count.add(pieces[0], m.where(below, m.constant(0, np.float32), m.constant(1, np.float32)))
    return count.result()


@functools.cache
def _scan_kernel(shape: RowShape, chunk: RowShape) -> ItemKernel:
    size, step, narrow = 4 * shape.dim, chunk.dim, chunk.width * chunk.lanes
    new_row, add_row, dot_row = (
        rows.new_row(shape),
        rows.add_row(shape, _FLOATS),
        rows.dot_row(shape, _FLOATS),
    )
    in_chunk, in_vector = _any_above(chunk), _any_above(dataclasses.replace(chunk, dim=narrow))
    max_lanes = max_over(shape.lanes)

    @item_kernel
    def scan_scores(
        item: int, lane: int, lanes: int, parts: int, first_query: int, first_item: int,
        products: Array, bias: Array, addresses: tuple[int, int, int, int],
        excluded: Array, offsets: Array, stride: int, k: int, scores: Array, ids: Array,
    ) -> None:  # fmt: skip
        """An item is one of a query's `parts` heaps, which take turns at its chunks of scores."""
        queries_at, items_at, products_at, bias_at = addresses
        local, part, width = item // parts, item % parts, len(bias)
        query = first_query + local
        root, row = (query * parts + part) * k, local * width
        banned, banned_end = span(offsets, query, len(excluded))
        vector = new_row()
        add_row(vector, queries_at + local * size, _ONE)
        bar = max_lanes(scores[root] if lane == 0 else _LOWEST)  # only lane 0 touches the heap
        products_at += 4 * row
        for start in range(part * step, width, parts * step):
            j, end = start, min(start + step, width)
            if end - j == step and not in_chunk(products_at + 4 * j, bias_at + 4 * j, bar):
                continue
            while j < end and bar == bar:  # no later item beats a NaN
                if (
                    j % narrow == 0
                    and end - j >= narrow
                    and not in_vector(products_at + 4 * j, bias_at + 4 * j, bar)
                ):
                    j += narrow
                    continue
                lift = bias[np.uint64(j)]
                promising = not products[np.uint64(row + j)] + lift <= bar and lift != _LOWEST
                if promising and not holds(excluded, banned, banned_end, query * stride + first_item + j):
                    score = dot_row(vector, items_at + j * size) + lift
                    if not score <= bar:
                        if lane == 0:
                            _replace_worst(scores, ids, root, k, score, first_item + j)
                            bar = scores[root]
                        bar = max_lanes(bar)
                j += 1

    return scan_scores


@item_kernel
def _sort_heaps(query: int, lane: int, lanes: int, parts: int, k: int, scores: Array, ids: Array) -> None:
    """Merge a query's heaps into its first, and sort that by moving the worst to the end."""
    root = query * parts * k
    for i in range(root + k, root + parts * k):
        if _beats(scores[i], ids[i], scores[root], ids[root]):
            _replace_worst(scores, ids, root, k, scores[i], ids[i])
    for size in range(k - 1, 0, -1):
        worst_score, worst = scores[root], ids[root]
        _replace_worst(scores, ids, root, size, scores[root + size], ids[root + size])
        scores[root + size], ids[root + size] = worst_score, worst


def _real_array(data: ArrayLike, name: str, ndim: int, device: Device) -> Array:
    array = as_numbers(data, name, (ndim,))
    if not is_real(array.dtype):
        raise TypeError(f"{name} must be real numbers, got dtype {array.dtype}")
    return place(array, device, name)


def _excluded_keys(exclude: JaggedTensor | None, count: int, num_items: int, device: Device) -> list[Array]:
    """`query * (num_items + 1) + id` for each excluded id, ascending, and where each query's start."""
    if exclude is None:
        return [device.xp.zeros(0, INT64), device.xp.zeros(count + 1, INT64)]
    ids, offsets = ids_and_offsets(exclude, "exclude", num_items)
    if len(offsets) != count + 1:
        raise ValueError(f"exclude has {len(offsets) - 1} bags, but there are {count} queries")
    source = device_of(ids)
    keys = segment_repeat(source.xp.arange(count, dtype=INT64) * (num_items + 1), offsets, None, len(ids))
    if source is CPU:
        keys = np.sort(keys + ids)
    else:  # unchecked ids must not stray into another query's keys
        keys = keys + source.xp.where((ids < 0) | (ids > num_items), num_items, ids)
        keys = keys[source.xp.argsort(keys)]
    return [place(array, device, "exclude") for array in (keys, offsets)]


@follows_data
def top_k(
    queries: ArrayLike,
    items: ArrayLike,
    k: int,
    *,
    bias: ArrayLike | None = None,
    exclude: JaggedTensor | None = None,
) -> tuple[Array, Array]:
    """The best `k` items for each query, by inner product plus `bias`: float32 scores and int64 ids.

    Both are `(B, k)`, best first, with ties to the lower id and NaN above everything. An item is
    left out if its bias is `-inf`, or if it is in the query's bag of `exclude`. A row that runs out
    of items ends in `-inf` and `-1`.

    >>> top_k([[1.0, 0.0]], [[2, 5], [3, 0], [2, 1]], 4)
    (array([[  3.,   2.,   2., -inf]], dtype=float32), array([[ 1,  0,  2, -1]]))
    """
    device = shared_device(queries=queries, items=items, bias=bias)
    asked, table = _real_array(queries, "queries", 2, device), _real_array(items, "items", 2, device)
    (count, dim), num_items, k = asked.shape, len(table), checked_integer(k, "k")
    if table.shape[1] != dim:
        raise ValueError(f"queries have {dim} columns, but items have {table.shape[1]}")
    checked_integer(dim, "the columns of queries and items", 1, MAX_DIM)
    lifts = None if bias is None else _real_array(bias, "bias", 1, device)
    if lifts is not None and len(lifts) != num_items:
        raise ValueError(f"bias has {len(lifts)} entries, but there are {num_items} items")
    require_item_order(bias, "bias")
    excluded = _excluded_keys(exclude, count, num_items, device)

    height = max(1, min(count, _QUERIES[device.name], _BLOCK[device.name] // dim))
    # Float32 items are multiplied where they lie; others are converted a block at a time.
    in_place = table.dtype == FLOAT32 and table.flags.c_contiguous
    width = max(1, min(num_items, _BLOCK[device.name] // (height if in_place else max(height, dim))))
    shape = RowShape.on(device.name, dim)
    if device is CPU:
        require_memory(12 * count * k, f"the best {k} items for {count} queries")
        parts, chunk = 1, RowShape(64, shape.width, 1, 64)
    else:
        parts = max(1, min(_CUDA_HEAPS // height, width // (_ITEMS_PER_HEAP * max(k, 1))))
        chunk = RowShape(8 * shape.lanes, 1, shape.lanes, 8)
    scores = device.xp.full((count, parts, k), -math.inf, FLOAT32)
    ids = device.xp.full((count, parts, k), -1, INT64)
    kernel, heaps = _scan_kernel(shape, chunk), (k, scores.ravel(), ids.ravel())
    no_bias = device.xp.zeros(width, FLOAT32)

    with np.errstate(all="ignore"):
        for first_query in range(0, count if k else 0, height):
            some = device.contiguous(asked[first_query : first_query + height], FLOAT32)
            for first_item in range(0, num_items, width):
                block = device.contiguous(table[first_item : first_item + width], FLOAT32)
                lift = no_bias[: len(block)] if lifts is None else lifts[first_item : first_item + width]
                lift, products = device.contiguous(lift, FLOAT32), (some @ block.T).ravel()
                addresses = tuple(map(device.address, (some, block, products, lift)))
                device.launch(
                    kernel,
                    len(some) * parts,
                    *(parts, first_query, first_item, products, lift, addresses),
                    *(*excluded, num_items + 1, *heaps),
                    lanes=shape.lanes,
                    work=products.nbytes,
                )
                del products  # so that the next block reuses its memory
    device.launch(_sort_heaps, count, parts, *heaps, work=512 * count * k)
    return device.contiguous(scores[:, 0]), device.contiguous(ids[:, 0])
