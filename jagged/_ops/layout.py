"""Lengths and offsets: converting between them, and checking them.

The one kernel checks offsets on a GPU, where `@item_kernel` stands for `@cuda.jit`. A thread owns one offset,
and the threads of a block share nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jagged._arguments import INT32_MAX, ArrayLike, as_integers, place
from jagged._ops.faults import MALFORMED, new_fault, read
from jagged.backend.devices import CPU, Device, device_of, follows_data
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import inline, item_kernel

# Up to this many bags, Python's own min and sum beat the fixed cost of a NumPy call.
_FEW = 64


class Arrays(NamedTuple):
    """The arrays of a container, as operations take and return them."""

    device: Device
    values: Array
    weights: Array | None
    lengths: Array | None  # at least one of lengths and offsets is present
    offsets: Array | None
    fault: Array | None = None

    @property
    def num_bags(self) -> int:
        return len(offsets_of(self)) - 1 if self.lengths is None else len(self.lengths)

    def without_lengths(self) -> Arrays:
        """The same bags by their offsets alone, so that no kernel checks the two against each other."""
        return Arrays(self.device, self.values, self.weights, None, offsets_of(self), self.fault)


def lengths_of(arrays: Arrays) -> Array:
    """The lengths that `arrays` holds, or else those of its offsets."""
    if arrays.lengths is not None:
        return arrays.lengths
    assert arrays.offsets is not None
    return _differences(arrays.offsets)


@follows_data
def _differences(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]


def offsets_of(arrays: Arrays) -> Array:
    """The offsets that `arrays` holds, or else those of its lengths."""
    if arrays.offsets is not None:
        return arrays.offsets
    assert arrays.lengths is not None
    return running_sum(arrays.device, arrays.lengths, offsets_dtype(arrays.lengths.dtype, len(arrays.values)))


def offsets_dtype(dtype: np.dtype, total: int) -> np.dtype:
    """`dtype` if it can count to `total`, else int64."""
    return dtype if total <= INT32_MAX else INT64


def running_sum(device: Device, lengths: Array, dtype: np.dtype) -> Array:
    """The offsets of `lengths`, unchecked."""
    if device is not CPU:
        return _running_sum_on_gpu(lengths, dtype)
    offsets = np.zeros(len(lengths) + 1, dtype)
    np.add.accumulate(lengths, 0, dtype, offsets[1:])  # cumsum, less its slow wrapper
    return offsets


@follows_data
def _running_sum_on_gpu(lengths: Array, dtype: np.dtype) -> Array:
    xp = device_of(lengths).xp
    offsets = xp.zeros(len(lengths) + 1, dtype)
    if len(lengths):
        xp.cumsum(lengths, dtype=dtype, out=offsets[1:])
    return offsets


@follows_data
def offsets_from_lengths(lengths: ArrayLike) -> Array:
    """Where each bag starts, and where the last ends. Always int64, so int32 sums cannot wrap.

    >>> offsets_from_lengths([2, 0, 3])
    array([0, 2, 2, 5])
    """
    lengths = as_integers(lengths, "lengths")
    device = device_of(lengths)
    offsets = running_sum(device, lengths, INT64)
    if device is CPU and len(lengths):
        if lengths.min() < 0:
            check_lengths(lengths, 0)
        if offsets.min() < 0:
            raise OverflowError(f"lengths sum to {sum(lengths.tolist())}, which does not fit in int64")
    return offsets


def bag_number(bag: int) -> str:
    return f"bag {bag}"


def check_lengths(lengths: np.ndarray, total: int, describe: Callable[[int], str] = bag_number) -> None:
    """Refuse host lengths that do not cut `total` values into bags."""
    # Seen as unsigned, a negative length is huge; and lengths within the limit cannot wrap the sum.
    if len(lengths) > _FEW:
        longest = lengths.view(f"u{lengths.itemsize}").max()
        if longest <= INT32_MAX and lengths.sum() == total:
            return
    items = lengths.tolist()
    if items and min(items) < 0:
        bag = items.index(min(items))
        raise ValueError(f"lengths must not be negative, got {items[bag]} for {describe(bag)}")
    if sum(items) != total:
        raise ValueError(f"lengths sum to {sum(items)}, but there are {total} values")


def check_ends(offsets: np.ndarray, total: int) -> None:
    if offsets[0] != 0:
        raise ValueError(f"offsets must start at 0, got {offsets[0]}")
    if offsets[-1] != total:
        raise ValueError(
            f"the last offset is {offsets[-1]}, but there are {total} values; "
            "offsets has one entry more than there are bags"
        )


def check_offsets(offsets: np.ndarray, total: int, describe: Callable[[int], str] = bag_number) -> None:
    """Refuse host offsets that do not cut `total` values into bags."""
    if len(offsets) <= _FEW:
        items = offsets.tolist()
        if items[0] == 0 and items[-1] == total and items == sorted(items):
            return
    falls = offsets[1:] < offsets[:-1]
    if np.count_nonzero(falls):
        bag = int(falls.argmax())
        raise ValueError(
            f"offsets must not decrease, but {describe(bag)} runs from {offsets[bag]} to {offsets[bag + 1]}"
        )
    check_ends(offsets, total)


def check_agreement(
    lengths: np.ndarray, offsets: np.ndarray, describe: Callable[[int], str] = bag_number
) -> None:
    differs = offsets[1:] - offsets[:-1] != lengths
    if np.count_nonzero(differs):
        bag = int(differs.argmax())
        raise ValueError(
            f"lengths and offsets disagree: {describe(bag)} has length {lengths[bag]}, "
            f"but runs from {offsets[bag]} to {offsets[bag + 1]}"
        )


def as_offsets(offsets: ArrayLike, *, copy: bool = False) -> Array:
    offsets = as_integers(offsets, "offsets", copy=copy)
    if not len(offsets):
        raise ValueError("offsets needs one entry more than there are bags, so [0] for no bags; got none")
    return offsets


@inline
def span(offsets: Array, bag: int, total: int) -> tuple[int, int]:
    """The start and end of a bag, forced into `total` values whatever the offsets hold."""
    start = min(max(int(offsets[bag]), 0), total)
    return start, min(max(int(offsets[bag + 1]), start), total)


@inline
def last_at_most(ascending: Array, value: int | np.integer) -> int:
    """The last i with `ascending[i] <= value`, or 0 if there is none, by binary search."""
    low = 0
    high = len(ascending)
    while high - low > 1:
        middle = (low + high) >> 1
        if ascending[middle] <= value:
            low = middle
        else:
            high = middle
    return low


@item_kernel
def _flag_malformed(
    i: int, lane: int, lanes: int, offsets: Array, lengths: Array, total: int, fault: Array
) -> None:
    here = int(offsets[i])
    is_wrong = here < 0 or (i == 0 and here != 0)
    if i == len(offsets) - 1:
        is_wrong = is_wrong or (total >= 0 and here != total)
    else:
        following = int(offsets[i + 1])
        is_wrong = is_wrong or following < here or (i < len(lengths) and lengths[i] != following - here)
    if is_wrong:
        fault[0] = MALFORMED


def flag_malformed(device: Device, offsets: Array, lengths: Array | None, total: int) -> Array:
    """The checks above for device arrays: a flag, set if they fail.

    A sum that wrapped shows as a fall. A negative `total` accepts any last offset.
    """
    fault = new_fault(device)
    lengths = offsets[:0] if lengths is None else lengths
    device.launch(_flag_malformed, len(offsets), offsets, lengths, total, fault)
    return fault


def checked_offsets(offsets: ArrayLike, total: int | None, device: Device) -> Array:
    """An operation's offsets on `device`, checked if they come from the host."""
    offsets = as_offsets(offsets)
    if device_of(offsets) is CPU:
        check_offsets(offsets, int(offsets[-1]) if total is None else total)
    elif total and len(offsets) == 1:
        raise ValueError(f"offsets describe no bags, but there are {total} values")
    return place(offsets, device, "offsets")


def count_values(offsets: Array, given: int | None) -> int:
    """`given`, or else the last offset. Since that waits for a device anyway, it checks the offsets too."""
    if given is not None:
        return given
    device = device_of(offsets)
    return read(offsets[-1:], None if device is CPU else flag_malformed(device, offsets, None, -1))[0]
