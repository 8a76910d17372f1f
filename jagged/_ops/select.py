"""Index select: the same samples from every key.

`@item_kernel` stands for `@njit` on the CPU and `@cuda.jit` on a GPU. An item is up to 512 samples of one
key. On a GPU a group of lanes owns it, each lane takes every `lanes`-th sample, and a block holds several
groups. On the CPU one thread owns it. In a large data set every bag is a cache miss, so that thread
prefetches.
"""

from __future__ import annotations

import math
import reprlib
from typing import cast

import numpy as np

from jagged._arguments import INT32_MAX, ArrayLike, as_array, as_integers, place
from jagged._ops.copying import AHEAD, MISS_BYTES, gather, prefetch
from jagged._ops.faults import BAD_SAMPLE, MALFORMED, new_fault, report
from jagged._ops.layout import Arrays, check_agreement, check_offsets
from jagged.backend.devices import CPU, Device, to_host
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import item_kernel, lanes_for

_SAMPLES_PER_ITEM = 512


@item_kernel
def _locate(
    item: int,
    lane: int,
    lanes: int,
    offsets: Array,
    given_lengths: Array,
    total: int,
    stride: int,
    indices: Array,
    starts: Array,
    lengths: Array,
    fault: Array,
) -> None:
    """`given_lengths` must agree with the offsets, unless it is empty."""
    count = len(indices)
    items_per_key = (count + _SAMPLES_PER_ITEM - 1) // _SAMPLES_PER_ITEM
    key = item // items_per_key
    first = (item - key * items_per_key) * _SAMPLES_PER_ITEM
    for j in range(first + lane, min(first + _SAMPLES_PER_ITEM, count), lanes):
        # Unsigned indices spare Numba's check for negative ones.
        ahead = key * stride + int(indices[np.uint64(min(j + AHEAD, count - 1))])
        prefetch(offsets, ahead)
        prefetch(offsets, ahead + 1)
        if len(given_lengths) > 0:
            prefetch(given_lengths, ahead)

        sample = int(indices[np.uint64(j)])
        start = end = 0
        if 0 <= sample < stride:
            bag = key * stride + sample
            start = int(offsets[np.uint64(bag)])
            end = int(offsets[np.uint64(bag + 1)])
            disagrees = len(given_lengths) > 0 and given_lengths[bag] != end - start
            if disagrees or not 0 <= start <= end <= total:
                start = end = 0
                report(fault, MALFORMED)
        else:
            report(fault, BAD_SAMPLE)
        starts[np.uint64(key * count + j)] = start
        lengths[np.uint64(key * count + j)] = end - start


def subscript(index: object, count: int, other: str) -> Array:
    """The positions or mask that `tensor[index]` selects. `other` is what else the tensor takes."""
    if isinstance(index, slice):
        return np.arange(*index.indices(count))
    if isinstance(index, list | range) or getattr(index, "ndim", 0) == 1:
        return cast(Array, index)
    if not hasattr(index, "ndim") and hasattr(index, "__array__"):  # a column of Polars or Arrow
        return np.asarray(index)
    raise TypeError(
        f"index with {other}, a slice, a list of positions or a boolean mask, not {reprlib.repr(index)}"
    )


def as_positions(indices: ArrayLike, count: int) -> Array:
    """Integers as they are, and a boolean mask as the positions where it is true. A device's mask is read."""
    indices = as_array(indices, "indices")
    if indices.dtype != bool:
        return as_integers(indices, "indices")
    if indices.shape != (count,):
        raise IndexError(
            f"a boolean mask needs an entry for each of {count} samples, got shape {indices.shape}"
        )
    return np.flatnonzero(to_host(indices))


def as_samples(indices: ArrayLike, stride: int, device: Device) -> Array:
    """Sample indices on `device`. Those from the host are checked here, others by the kernel."""
    indices = as_integers(indices, "indices")
    if type(indices) is np.ndarray and len(indices):
        # Seen as unsigned, a negative index is over INT32_MAX, so one pass clears almost every call.
        is_doubtful = indices.view(f"u{indices.itemsize}").max() >= min(stride, INT32_MAX)
        if is_doubtful and (outside := (indices < 0) | (indices >= stride)).any():
            first = int(outside.argmax())
            raise IndexError(f"indices[{first}] is {indices[first]}, outside the batch of {stride} samples")
    return place(indices, device, "indices")


def locate(arrays: Arrays, total: int, keys: int, stride: int, indices: Array) -> tuple[Array, Array, Array]:
    """The start and length of each selected bag, and a flag. Lengths, if present, are checked too."""
    device = arrays.device
    offsets = arrays.offsets
    assert offsets is not None and len(offsets) == keys * stride + 1
    given_lengths = offsets[:0] if arrays.lengths is None else arrays.lengths
    count = keys * len(indices)
    starts = device.xp.empty(count, INT64)
    lengths = device.xp.empty(count, given_lengths.dtype)
    fault = new_fault(device, arrays.fault)
    arguments = (offsets, given_lengths, total, stride, indices, starts, lengths, fault)
    items = keys * math.ceil(len(indices) / _SAMPLES_PER_ITEM)
    work = 32 * count + min(MISS_BYTES * count, offsets.nbytes)
    device.launch(_locate, items, *arguments, lanes=lanes_for(len(indices)), work=work)
    if device is CPU and fault[0]:  # look again, to name the bag
        check_offsets(offsets, total)
        if arrays.lengths is not None:
            check_agreement(arrays.lengths, offsets)
    return starts, lengths, fault


def select(arrays: Arrays, keys: int, stride: int, indices: Array, size: int | None) -> Arrays:
    """Bag (k, j) of the result is bag (k, indices[j]) of `arrays`."""
    starts, lengths, fault = locate(arrays, len(arrays.values), keys, stride, indices)
    return gather(arrays, starts, lengths, fault, size, "selected_lengths_sum", shuffled=len(indices))
