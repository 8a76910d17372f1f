"""To and from padded dense arrays. Each direction is the other's gradient.

`@item_kernel` stands for `@njit` on the CPU and `@cuda.jit` on a GPU. An item is one bag. On a GPU a
group of up to 32 lanes owns a bag, and each lane copies every `lanes`-th word of its row. A block holds
several groups, which share nothing. On the CPU one thread owns a few bags that follow one another.
"""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from jagged._arguments import (
    ArrayLike,
    Number,
    as_numbers,
    as_size_or_none,
    checked_integer,
    place,
    shared_device,
)
from jagged._ops import faults
from jagged._ops.copying import ITEM_BYTES, raw_bytes, words, words_per_row
from jagged._ops.layout import checked_offsets, count_values, flag_malformed, span
from jagged.backend.copies import copy_bytes, pad_line
from jagged.backend.devices import CPU, Device, follows_data
from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline, item_kernel, lanes_for
from jagged.backend.runtime.memory import CACHE_LINE

Side = Literal["left", "right"]

# The offsets, the number of values, the columns of the dense array, and 1 if the padding is on the left.
Alignment = tuple[Array, int, int, int]

_MOST_LINES = 8  # in longer rows, memcpy's branches cost little beside the copy
_FILLER = 1024  # padding values that the CPU copies at a time


@inline
def _overlap(bag: int, alignment: Alignment) -> tuple[int, int, int]:
    """The part of a bag that lies in its dense row: its first value, its first column, and its length."""
    offsets, num_values, columns, pads_left = alignment
    start, end = span(offsets, bag, num_values)
    kept = min(end - start, columns)
    if pads_left:
        return end - kept, columns - kept, kept
    return start, 0, kept


@item_kernel
def _pad(
    bag: int,
    lane: int,
    lanes: int,
    values: Array,
    width: int,
    alignment: Alignment,
    padding: tuple[int, int],
    out: Array,
) -> None:
    """A value is `width` words. The two words of `padding` differ only for dtypes of 16 bytes."""
    start, column, kept = _overlap(bag, alignment)
    row_size = alignment[2] * width
    for i in range(lane, row_size, lanes):
        word = i - column * width
        if 0 <= word < kept * width:
            out[bag * row_size + i] = values[start * width + word]
        else:
            out[bag * row_size + i] = padding[1] if i & 1 else padding[0]


@item_kernel
def _pad_on_cpu(
    item: int,
    lane: int,
    lanes: int,
    values: Array,
    width: int,
    alignment: Alignment,
    padding: Array,
    out: Array,
    bags_per_item: int,
) -> None:
    """The same in bytes. A short row is written in whole cache lines, with no branch on its bag's length."""
    offsets, _, columns, pads_left = alignment
    row_size = columns * width
    in_lines = (row_size + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE  # the next row overwrites the excess
    is_short = not pads_left and in_lines <= _MOST_LINES * CACHE_LINE
    end_bag = min((item + 1) * bags_per_item, len(offsets) - 1)
    for bag in range(max(item * bags_per_item, 0), end_bag):
        start, column, kept = _overlap(bag, alignment)
        row = bag * row_size
        source = start * width
        size = kept * width
        if is_short and row + in_lines <= end_bag * row_size and source + in_lines <= len(values):
            for line in range(0, in_lines, CACHE_LINE):
                wanted = min(max(size - line, 0), CACHE_LINE)
                pad_line(out, row + line, values, source + line, wanted, padding)
        else:
            copy_bytes(out, row + column * width, values, source, size)
            gap = row if pads_left else row + size
            for done in range(0, row_size - size, len(padding)):
                copy_bytes(out, gap + done, padding, 0, min(row_size - size - done, len(padding)))


@item_kernel
def _unpad(
    bag: int, lane: int, lanes: int, dense: Array, width: int, alignment: Alignment, out: Array
) -> None:
    start, column, kept = _overlap(bag, alignment)
    source = dense[(bag * alignment[2] + column) * width :]
    target = out[start * width : (start + kept) * width]
    for i in range(lane, len(target), lanes):
        target[i] = source[i]


def _pads_left(side: Side) -> int:
    if not isinstance(side, str) or side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right', got {side!r}")
    return int(side == "left")


def _as_padding(value: Number, dtype: np.dtype) -> np.ndarray:
    """`value` as an array of one element. It is refused if `dtype` would make another number of it."""
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    if not isinstance(value, int | float | complex):
        raise TypeError(f"padding_value must be a number, got {value!r}")
    try:
        with np.errstate(over="ignore"):
            padding = np.array([value], dtype)
        if dtype.kind in "biu":
            fits = padding.item() == value
        else:  # a float may round, but not to infinity
            fits = bool(np.isinf(padding[0])) == math.isinf(abs(value))
    except (OverflowError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"padding_value {value!r} does not fit the values' dtype, {dtype}")
    return padding


def longest_bag(offsets: Array, fault: Array | None) -> int:
    """The length of the longest bag. This reads the device, and raises what `fault` holds."""
    if len(offsets) == 1:
        return 0
    return faults.read((offsets[1:] - offsets[:-1]).max().reshape(1), fault)[0]


def pad(
    device: Device, values: Array, offsets: Array, length: int, padding_value: Number, side: Side = "right"
) -> Array:
    """`jagged_to_padded_dense` for arrays that are already checked, and on `device`."""
    alignment = (offsets, len(values), length, _pads_left(side))
    values = device.contiguous(values)
    padding = _as_padding(padding_value, values.dtype)
    out = device.xp.empty((len(offsets) - 1, length, *values.shape[1:]), values.dtype)
    if device is not CPU:
        width = words_per_row(values)
        pattern = words(padding).tolist()
        arguments = (words(values), width, alignment, (pattern[0], pattern[-1]), words(out))
        device.launch(_pad, len(out), *arguments, lanes=lanes_for(length * width))
    elif out.size:
        row_bytes = out.nbytes // len(out)
        bags_per_item = max(1, ITEM_BYTES // row_bytes)
        filler = raw_bytes(padding.repeat(_FILLER))
        inputs = (raw_bytes(values), row_bytes // length, alignment, filler)
        items = math.ceil(len(out) / bags_per_item)
        CPU.launch(_pad_on_cpu, items, *inputs, raw_bytes(out), bags_per_item, work=out.nbytes)
    return out


@follows_data
def jagged_to_padded_dense(
    values: ArrayLike,
    offsets: ArrayLike,
    max_length: int | None = None,
    padding_value: Number = 0,
    *,
    side: Side = "right",
) -> Array:
    """Bags as a `(B, max_length)` or `(B, max_length, D)` array, each cut or padded on the given `side`.

    With `side="left"` every bag ends in the last column, and a long one keeps its last values.
    `max_length` defaults to the longest bag, which reads the device. A padding value that the values'
    dtype cannot hold is refused.

    >>> jagged_to_padded_dense([1, 2, 3, 4], [0, 3, 3, 4], 2, padding_value=-1).tolist()
    [[1, 2], [-1, -1], [4, -1]]
    >>> jagged_to_padded_dense([1, 2, 3, 4], [0, 3, 3, 4], 2, side="left").tolist()
    [[2, 3], [0, 0], [0, 4]]
    """
    device = shared_device(values=values, offsets=offsets)
    length = as_size_or_none(max_length, "max_length")
    values = place(as_numbers(values, "values", (1, 2)), device, "values")
    offsets = checked_offsets(offsets, len(values), device)
    if length is None:
        fault = None if device is CPU else flag_malformed(device, offsets, None, len(values))
        length = longest_bag(offsets, fault)
    return pad(device, values, offsets, length, padding_value, side)


@follows_data
def dense_to_jagged(
    dense: ArrayLike, offsets: ArrayLike, num_values: int | None = None, *, side: Side = "right"
) -> Array:
    """The bags in a `(B, M)` or `(B, M, D)` array that is padded on the given `side`, end to end.

    A bag that is longer than M gets zeros on that side. This reads the device unless `num_values` is given.

    >>> dense_to_jagged([[1, 2], [3, 4], [5, 6]], [0, 1, 1, 3])
    array([1, 5, 6])
    >>> dense_to_jagged([[1, 2], [3, 4], [5, 6]], [0, 1, 1, 4], side="left")
    array([2, 0, 5, 6])
    """
    device = shared_device(dense=dense, offsets=offsets)
    pads_left = _pads_left(side)
    total = as_size_or_none(num_values, "num_values")
    dense = place(as_numbers(dense, "the dense array", (2, 3)), device, "dense")
    offsets = checked_offsets(offsets, total, device)
    if len(dense) != len(offsets) - 1:
        raise ValueError(
            f"the dense array has {len(dense)} rows, but offsets describe {len(offsets) - 1} bags"
        )
    total = count_values(offsets, total)

    dense = device.contiguous(dense)
    length = dense.shape[1]
    width = words_per_row(dense, 2)
    out = device.xp.zeros((total, *dense.shape[2:]), dense.dtype)
    arguments = (words(dense), width, (offsets, total, length, pads_left), words(out))
    device.launch(_unpad, len(dense), *arguments, lanes=lanes_for(length * width), work=2 * out.nbytes)
    return out


@follows_data
def jagged_to_padded_dense_backward(
    grad: ArrayLike, offsets: ArrayLike, num_values: int | None = None, *, side: Side = "right"
) -> Array:
    """The gradient of `jagged_to_padded_dense` with respect to the values. Those that were cut off get 0."""
    return dense_to_jagged(grad, offsets, num_values, side=side)


@follows_data
def dense_to_jagged_backward(
    grad: ArrayLike, offsets: ArrayLike, max_length: int, *, side: Side = "right"
) -> Array:
    """The gradient of `dense_to_jagged` with respect to a dense array of `max_length` columns."""
    return jagged_to_padded_dense(grad, offsets, checked_integer(max_length, "max_length"), side=side)
