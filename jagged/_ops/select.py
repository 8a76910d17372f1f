"""Index select: the same samples from every key."""

import reprlib
from typing import cast

import numpy as np

from jagged._arguments import ArrayLike, as_array, as_integers, place
from jagged._ops.copying import gather
from jagged._ops.faults import BAD_SAMPLE, MALFORMED, new_fault, report
from jagged._ops.layout import Arrays, check_agreement, check_offsets
from jagged.backend.devices import CPU, Device, to_host
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import item_kernel, lanes_for

# Samples per item, so that the division that finds an item's key is seldom made.
_BLOCK = 256


@item_kernel
def _locate(
    item: int, lane: int, lanes: int, offsets: Array, claimed: Array, total: int, stride: int,
    indices: Array, starts: Array, lengths: Array, fault: Array,
) -> None:  # fmt: skip
    count = len(indices)
    blocks = (count + _BLOCK - 1) // _BLOCK
    key = item // blocks
    first = (item - key * blocks) * _BLOCK
    for j in range(first + lane, min(first + _BLOCK, count), lanes):
        # Unsigned indices spare Numba's code for wraparound.
        sample, start, end = int(indices[np.uint64(j)]), 0, 0
        if 0 <= sample < stride:
            bag = key * stride + sample
            start, end = int(offsets[np.uint64(bag)]), int(offsets[np.uint64(bag + 1)])
            if not 0 <= start <= end <= total or (len(claimed) > 0 and claimed[bag] != end - start):
                start, end = 0, 0
                report(fault, MALFORMED)
        else:
            report(fault, BAD_SAMPLE)
        to = np.uint64(key * count + j)
        starts[to], lengths[to] = start, end - start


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
    if type(indices) is np.ndarray and len(indices) and not 0 <= indices.min() <= indices.max() < stride:
        position = int(((indices < 0) | (indices >= stride)).argmax())
        raise IndexError(f"indices[{position}] is {indices[position]}, outside the batch of {stride} samples")
    return place(indices, device, "indices")


def locate(bags: Arrays, total: int, keys: int, stride: int, indices: Array) -> tuple[Array, Array, Array]:
    """The start and length of each selected bag, and a flag. Lengths, if present, are checked too."""
    device, offsets = bags.device, bags.offsets
    assert offsets is not None and len(offsets) == keys * stride + 1
    claimed = offsets[:0] if bags.lengths is None else bags.lengths
    count = keys * len(indices)
    starts, lengths = device.xp.empty(count, INT64), device.xp.empty(count, claimed.dtype)
    fault = new_fault(device, bags.fault)
    arguments = (offsets, claimed, total, stride, indices, starts, lengths, fault)
    items = keys * -(-len(indices) // _BLOCK)
    device.launch(_locate, items, *arguments, lanes=lanes_for(len(indices)), work=32 * count)
    if device is CPU and fault[0]:  # look again, to name the bag
        check_offsets(offsets, total)
        if bags.lengths is not None:
            check_agreement(bags.lengths, offsets)
    return starts, lengths, fault


def select(bags: Arrays, keys: int, stride: int, indices: Array, size: int | None) -> Arrays:
    """Bag (k, j) of the result is bag (k, indices[j]) of `bags`."""
    return gather(
        bags,
        *locate(bags, len(bags.values), keys, stride, indices),
        size,
        "selected_lengths_sum",
        len(indices),
    )
