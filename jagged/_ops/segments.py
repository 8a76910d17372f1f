"""Sums and positions within bags, and unique ids."""

import math
from typing import Any

import numpy as np

from jagged._arguments import as_array, as_numbers, as_size_or_none, place, shared_device
from jagged._ops.copying import words
from jagged._ops.layout import checked_offsets, count_values, running_sum, span
from jagged.backend.devices import CPU, device_of, to_host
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


@item_kernel
def _sum(
    bag: int, lane: int, lanes: int, values: Array, rows: int, width: int, offsets: Array, out: Array
) -> None:
    start, end = span(offsets, bag, rows)
    if width == 1:
        total = out[bag]
        for i in range(start, end):
            total += values[i]
        out[bag] = total
    else:
        sums = out[bag * width : (bag + 1) * width]
        for i in range(start, end):
            row = values[i * width : (i + 1) * width]
            for column in range(lane, width, lanes):
                sums[column] += row[column]


def segment_sum(values: Any, offsets: Any) -> Array:
    """The sum of each bag of 1-D or `(N, D)` values. Integers are summed, and returned, in 64 bits.

    >>> segment_sum([1, 2, 3, 4, 5, 6], [0, 2, 2, 6])
    array([ 3,  0, 18])
    """
    device = shared_device(values=values, offsets=offsets)
    values = place(as_numbers(values, "values", (1, 2)), device, "values")
    offsets = checked_offsets(offsets, len(values), device)
    wide = device.contiguous(values, sum_dtype(values.dtype, "values"))
    out = device.xp.zeros((len(offsets) - 1, *values.shape[1:]), wide.dtype)
    width = math.prod(values.shape[1:])
    arguments = (wide.ravel(), len(wide), width, offsets, out.ravel())
    device.launch(_sum, len(out), *arguments, lanes=lanes_for(width), work=wide.nbytes)
    return sum_result(out, values.dtype)


@item_kernel
def _positions(bag: int, lane: int, lanes: int, offsets: Array, out: Array) -> None:
    start, end = span(offsets, bag, len(out))
    for i in range(lane, end - start, lanes):
        out[start + i] = i


def positions_in_bag(offsets: Any, num_values: int | None = None) -> Array:
    """Each value's position within its bag. Reads the device unless `num_values` is given.

    >>> positions_in_bag([0, 2, 2, 5])
    array([0, 1, 0, 1, 2])
    """
    device, total = device_of(offsets), as_size_or_none(num_values, "num_values")
    offsets = checked_offsets(offsets, total, device)
    out, bags = device.xp.zeros(count_values(offsets, total), offsets.dtype), len(offsets) - 1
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


def unique_ids(ids: Any, num_unique: int | None = None) -> tuple[Array, Array]:
    """The distinct ids in ascending order, and `inverse` such that `unique[inverse] == ids`.

    Reads the device unless `num_unique` is given.

    >>> unique_ids([5, 3, 5, 1])
    (array([1, 3, 5]), array([2, 1, 2, 0]))
    """
    ids, size = as_array(ids, "ids"), as_size_or_none(num_unique, "num_unique")
    if ids.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers, got dtype {ids.dtype}")
    device = device_of(ids)
    ids = device.contiguous(as_numbers(ids, "ids"))
    order = device.xp.argsort(ids)
    ascending = ids[order]
    ranks = running_sum(device, ascending[1:] != ascending[:-1], INT64)
    if size is None or device is CPU or not len(ids):
        true = int(to_host(ranks[-1:])[0]) + 1 if len(ids) else 0
        if size not in (None, true):
            raise ValueError(f"num_unique is {size}, but there are {true} distinct ids")
        size = true
    unique, inverse = device.xp.zeros(size, ids.dtype), device.xp.empty(len(ids), INT64)
    device.launch(_rank, len(ids), words(ascending), order, ranks, words(unique), inverse, work=64 * len(ids))
    return unique, inverse
