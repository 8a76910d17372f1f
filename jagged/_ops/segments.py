"""Sums, repeats, dot products and positions within bags, and unique ids.

`segment_kernels` has the first three kernels. For the two here, `@item_kernel` stands for `@njit` on the CPU,
where a thread owns a range of items, and `@cuda.jit` on a GPU. There a group of lanes owns a bag's positions,
a thread owns an id's rank, and the threads of a block share nothing.
"""

from __future__ import annotations

import numpy as np

from jagged._arguments import ArrayLike, as_array, as_numbers, as_size_or_none, place, shared_device
from jagged._ops.copying import words
from jagged._ops.layout import as_offsets, checked_offsets, count_values, running_sum, span
from jagged._ops.segment_kernels import launch_on_bags
from jagged.backend.devices import CPU, Device, device_of, follows_data, to_host
from jagged.backend.dtypes import FLOAT32, INT64, Array
from jagged.backend.kernels import item_kernel, lanes_for


def sum_dtype(dtype: np.dtype, name: str) -> np.dtype:
    """What to add in: integers in 64 bits, floats in at least 32."""
    if dtype.kind == "c" or dtype.itemsize > 8:
        raise TypeError(f"{name} must be integers or floats of at most 64 bits, got dtype {dtype}")
    if dtype.kind in "biu":
        return np.dtype(np.uint64) if (dtype.kind, dtype.itemsize) == ("u", 8) else INT64
    return np.dtype(np.float64) if dtype.itemsize == 8 else FLOAT32


def sum_result(sums: Array, dtype: np.dtype) -> Array:
    """16-bit floats, added in float32, are rounded back once."""
    return sums.astype(dtype.newbyteorder("=")) if sums.dtype == FLOAT32 and dtype.itemsize == 2 else sums


def as_rows(data: ArrayLike, name: str, device: Device) -> Array:
    """Real numbers with at least one axis, on `device`."""
    array = as_array(data, name)
    if not array.ndim:
        raise ValueError(f"{name} must have at least one axis, got a scalar")
    array = as_numbers(array, name, (array.ndim,))
    sum_dtype(array.dtype, name)
    return place(array, device, name)


def new_values(device: Device, shape: tuple[int, ...], dtype: np.dtype) -> Array:
    """A result with a row for each value. On a GPU it is zeroed, since unchecked offsets may skip some."""
    return device.rows(shape, dtype, zeroed=device is not CPU)


def _product_dtype(first: Array, second: Array | None) -> np.dtype:
    """That of `first`, unless it holds integers and `second` does not."""
    if second is None or first.dtype.kind not in "biu":
        return first.dtype
    return INT64 if second.dtype.kind in "biu" and first.dtype != second.dtype else second.dtype


def _check_weights(weights: Array, shape: tuple[int, ...]) -> None:
    expected = shape[:-1] or shape
    if weights.shape != expected:
        raise ValueError(f"weights must have shape {expected} for values of {shape}, got {weights.shape}")


def _check_bags(dense: Array, offsets: Array) -> None:
    if len(dense) != len(offsets) - 1:
        raise ValueError(f"dense has {len(dense)} rows, but offsets describe {len(offsets) - 1} bags")


@follows_data
def segment_sum(values: ArrayLike, offsets: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """The sum of each bag: `(N, ...)` to `(B, ...)`. Integers are summed, and returned, in 64 bits.

    `weights` has the shape of `values` less its last axis, or is `(N,)` if that is the only one.

    >>> segment_sum([1, 2, 3, 4, 5, 6], [0, 2, 2, 6])
    array([ 3,  0, 18])
    >>> segment_sum([[1.0, 2.0], [3.0, 4.0]], [0, 2], weights=[1, 10])
    array([[31., 42.]])
    """
    device = shared_device(values=values, offsets=offsets, weights=weights)
    rows = as_rows(values, "values", device)
    offsets = checked_offsets(offsets, len(rows), device)
    scales = None if weights is None else as_rows(weights, "weights", device)
    if scales is not None:
        _check_weights(scales, rows.shape)
    dtype = _product_dtype(rows, scales)
    rows = device.contiguous(rows, sum_dtype(dtype, "values"))
    scales = None if scales is None else device.contiguous(scales, rows.dtype)
    out = device.rows((len(offsets) - 1, *rows.shape[1:]), rows.dtype, zeroed=not rows.size)
    launch_on_bags("sum", device, offsets, rows, out, scales)
    return sum_result(out, dtype)


@follows_data
def segment_repeat(
    dense: ArrayLike, offsets: ArrayLike, weights: ArrayLike | None = None, num_values: int | None = None
) -> Array:
    """Each bag's row of `dense` for each of its values, times its weight: `(B, ...)` to `(N, ...)`.

    It is the gradient of `segment_sum`. Reads the device unless `weights` or `num_values` is given.

    >>> segment_repeat([7, 8, 9], [0, 2, 2, 3])
    array([7, 7, 9])
    """
    device = shared_device(dense=dense, offsets=offsets, weights=weights)
    rows = as_rows(dense, "dense", device)
    total = as_size_or_none(num_values, "num_values")
    scales = None if weights is None else as_rows(weights, "weights", device)
    offsets = as_offsets(offsets)
    _check_bags(rows, offsets)
    if device_of(offsets) is CPU:
        last = int(offsets[-1])
        if total not in (None, last):
            raise ValueError(f"num_values is {total}, but the last of the offsets is {last}")
        total = last
    elif total is None and scales is not None:
        total = len(scales)
    offsets = checked_offsets(offsets, total, device)
    shape = (count_values(offsets, total), *rows.shape[1:])
    if scales is not None:
        _check_weights(scales, shape)
    elif rows.dtype != FLOAT32:  # a plain copy, in any dtype
        rows = device.contiguous(rows)
        out = new_values(device, shape, rows.dtype)
        word = f"i{rows.itemsize}"
        launch_on_bags("repeat", device, offsets, out.view(word), rows.view(word), None)
        return out
    dtype = _product_dtype(rows, scales)
    rows = device.contiguous(rows, sum_dtype(dtype, "dense"))
    scales = None if scales is None else device.contiguous(scales, rows.dtype)
    out = new_values(device, shape, rows.dtype)
    launch_on_bags("repeat", device, offsets, out, rows, scales)
    return sum_result(out, dtype)


@follows_data
def segment_dot(values: ArrayLike, offsets: ArrayLike, dense: ArrayLike) -> Array:
    """Each value, dotted with its bag's row of `dense`: `(N, ..., D)` and `(B, ..., D)` to `(N, ...)`.

    >>> segment_dot([[1, 2], [3, 4], [5, 6]], [0, 2, 3], [[1, 1], [0, 10]])
    array([ 3,  7, 60])
    """
    device = shared_device(values=values, offsets=offsets, dense=dense)
    rows = as_rows(values, "values", device)
    queries = as_rows(dense, "dense", device)
    if rows.ndim < 2:
        raise ValueError(f"values must have shape (N, ..., D), got {rows.shape}")
    if queries.shape[1:] != rows.shape[1:]:
        raise ValueError(f"dense has shape {queries.shape} and values {rows.shape}; only axis 0 may differ")
    offsets = checked_offsets(offsets, len(rows), device)
    _check_bags(queries, offsets)
    dtype = _product_dtype(rows, queries)
    rows = device.contiguous(rows, sum_dtype(dtype, "values"))
    queries = device.contiguous(queries, rows.dtype)
    out = device.xp.zeros(rows.shape[:-1], rows.dtype)
    launch_on_bags("dot", device, offsets, rows, queries, out)
    return sum_result(out, dtype)


@item_kernel
def _positions(bag: int, lane: int, lanes: int, offsets: Array, out: Array) -> None:
    start, end = span(offsets, bag, len(out))
    for i in range(lane, end - start, lanes):
        out[start + i] = i


@follows_data
def positions_in_bag(offsets: ArrayLike, num_values: int | None = None) -> Array:
    """Each value's position within its bag. Reads the device unless `num_values` is given.

    >>> positions_in_bag([0, 2, 2, 5])
    array([0, 1, 0, 1, 2])
    """
    device = device_of(offsets)
    total = as_size_or_none(num_values, "num_values")
    offsets = checked_offsets(offsets, total, device)
    out = device.xp.zeros(count_values(offsets, total), offsets.dtype)
    bags = len(offsets) - 1
    device.launch(_positions, bags, offsets, out, lanes=lanes_for(len(out) / max(1, bags)), work=out.nbytes)
    return out


@item_kernel
def _rank(
    i: int, lane: int, lanes: int, ascending: Array, order: Array, ranks: Array, unique: Array, inverse: Array
) -> None:
    rank = int(ranks[i])
    inverse[order[i]] = rank
    if rank < len(unique) and (i == 0 or ranks[i - 1] != rank):
        unique[rank] = ascending[i]


@follows_data
def unique_ids(ids: ArrayLike, num_unique: int | None = None) -> tuple[Array, Array]:
    """The distinct ids in ascending order, and `inverse` such that `unique[inverse] == ids`.

    Reads the device unless `num_unique` is given.

    >>> unique_ids([5, 3, 5, 1])
    (array([1, 3, 5]), array([2, 1, 2, 0]))
    """
    ids = as_array(ids, "ids")
    size = as_size_or_none(num_unique, "num_unique")
    if ids.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers, got dtype {ids.dtype}")
    device = device_of(ids)
    ids = device.contiguous(as_numbers(ids, "ids"))
    order = device.xp.argsort(ids)
    ascending = ids[order]
    ranks = running_sum(device, ascending[1:] != ascending[:-1], INT64)
    if size is None or device is CPU or not len(ids):
        actual = int(to_host(ranks[-1:])[0]) + 1 if len(ids) else 0
        if size not in (None, actual):
            raise ValueError(f"num_unique is {size}, but there are {actual} distinct ids")
        size = actual
    unique = device.xp.zeros(size, ids.dtype)
    inverse = device.xp.empty(len(ids), INT64)
    device.launch(_rank, len(ids), words(ascending), order, ranks, words(unique), inverse, work=64 * len(ids))
    return unique, inverse
