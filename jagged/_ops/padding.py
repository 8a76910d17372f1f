"""To and from padded dense arrays. Each direction is the other's gradient."""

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
from jagged.backend.kernels import item_kernel, lanes_for
from jagged.backend.runtime.memory import CACHE_LINE

_MOST_LINES = 8  # in longer rows, memcpy's branches cost little beside the copy
_FILLER = 1024  # padding values that the CPU copies at a time


@item_kernel
def _pad(
    bag: int, lane: int, lanes: int, values: Array, rows: int, width: int, offsets: Array, length: int,
    even: int, odd: int, out: Array,
) -> None:  # fmt: skip
    start, end = span(offsets, bag, rows)
    source = values[start * width : (start + min(end - start, length)) * width]
    row = out[bag * length * width : (bag + 1) * length * width]
    for i in range(lane, len(source), lanes):
        row[i] = source[i]
    tail = row[len(source) :]
    for i in range(lane, len(tail), lanes):
        tail[i] = odd if i & 1 else even  # they differ only for dtypes of two words


@item_kernel
def _pad_by_lines(
    item: int, lane: int, lanes: int, values: Array, rows: int, width: int, offsets: Array, length: int,
    padding: Array, out: Array, bags: int,
) -> None:  # fmt: skip
    """The same for the CPU, in bytes, `bags` to an item. Short rows take no branch on the bag's length."""
    row = length * width
    fixed = (row + CACHE_LINE - 1) // CACHE_LINE * CACHE_LINE  # the next row overwrites the excess
    end_bag = min((item + 1) * bags, len(offsets) - 1)
    for bag in range(max(item * bags, 0), end_bag):
        start, end = span(offsets, bag, rows)
        first, origin, size = bag * row, start * width, min(end - start, length) * width
        if fixed <= min(_MOST_LINES * CACHE_LINE, end_bag * row - first, len(values) - origin):
            for line in range(0, fixed, CACHE_LINE):
                pad_line(
                    out, first + line, values, origin + line, min(max(size - line, 0), CACHE_LINE), padding
                )
        else:
            copy_bytes(out, first, values, origin, size)
            for done in range(size, row, len(padding)):
                copy_bytes(out, first + done, padding, 0, min(row - done, len(padding)))


@item_kernel
def _unpad(
    bag: int, lane: int, lanes: int, dense: Array, length: int, width: int, offsets: Array, rows: int,
    out: Array,
) -> None:  # fmt: skip
    start, end = span(offsets, bag, rows)
    target = out[start * width : (start + min(end - start, length)) * width]
    row = dense[bag * length * width : (bag + 1) * length * width]
    for i in range(lane, len(target), lanes):
        target[i] = row[i]


def _as_padding(value: Number, dtype: np.dtype) -> np.ndarray:
    value = value.item() if isinstance(value, np.generic | np.ndarray) else value
    if not isinstance(value, int | float | complex):
        raise TypeError(f"padding_value must be a number, got {value!r}")
    try:
        padding = np.array([value], dtype)
        fits = dtype.kind not in "biu" or padding.item() == value
    except (OverflowError, TypeError, ValueError):
        fits = False
    if not fits:
        raise ValueError(f"padding_value {value!r} does not fit the values' dtype, {dtype}")
    return padding


def longest_bag(offsets: Array, fault: Array | None) -> int:
    if len(offsets) == 1:
        return 0
    return faults.read((offsets[1:] - offsets[:-1]).max().reshape(1), fault)[0]


def pad(device: Device, values: Array, offsets: Array, length: int, padding_value: Number) -> Array:
    values = device.contiguous(values)
    padding = _as_padding(padding_value, values.dtype)
    out = device.xp.empty((len(offsets) - 1, length, *values.shape[1:]), values.dtype)
    if device is not CPU:
        width, pattern = words_per_row(values), words(padding).tolist()
        arguments = (words(values), len(values), width, offsets, length, pattern[0], pattern[-1], words(out))
        device.launch(_pad, len(out), *arguments, lanes=lanes_for(length * width))
    elif out.size:
        row = out.nbytes // len(out)
        bags, filler = max(1, ITEM_BYTES // row), raw_bytes(padding.repeat(_FILLER))
        inputs = (raw_bytes(values), len(values), row // length, offsets, length, filler)
        CPU.launch(_pad_by_lines, -(-len(out) // bags), *inputs, raw_bytes(out), bags, work=out.nbytes)
    return out


def unpad(device: Device, dense: Array, offsets: Array, total: int) -> Array:
    dense = device.contiguous(dense)
    length, width = dense.shape[1], words_per_row(dense, 2)
    out = device.xp.zeros((total, *dense.shape[2:]), dense.dtype)
    arguments = (words(dense), length, width, offsets, total, words(out))
    device.launch(_unpad, len(dense), *arguments, lanes=lanes_for(length * width), work=2 * out.nbytes)
    return out


@follows_data
def jagged_to_padded_dense(
    values: ArrayLike, offsets: ArrayLike, max_length: int | None = None, padding_value: Number = 0
) -> Array:
    """Bags as a `(B, max_length)` or `(B, max_length, D)` array: cut, or padded, on the right.

    `max_length` defaults to the longest bag, which reads the device. A padding value that integer values
    cannot hold is refused.

    >>> jagged_to_padded_dense([1, 2, 3, 4], [0, 3, 3, 4], 2, padding_value=-1).tolist()
    [[1, 2], [-1, -1], [4, -1]]
    """
    device, length = shared_device(values=values, offsets=offsets), as_size_or_none(max_length, "max_length")
    values = place(as_numbers(values, "values", (1, 2)), device, "values")
    offsets = checked_offsets(offsets, len(values), device)
    if length is None:
        fault = None if device is CPU else flag_malformed(device, offsets, None, len(values))
        length = longest_bag(offsets, fault)
    return pad(device, values, offsets, length, padding_value)


@follows_data
def dense_to_jagged(dense: ArrayLike, offsets: ArrayLike, num_values: int | None = None) -> Array:
    """The head of each row of a `(B, M)` or `(B, M, D)` array, end to end. Places past M are 0.

    Reads the device unless `num_values` is given.

    >>> dense_to_jagged([[1, 2], [3, 4], [5, 6]], [0, 1, 1, 3])
    array([1, 5, 6])
    """
    device, total = shared_device(dense=dense, offsets=offsets), as_size_or_none(num_values, "num_values")
    dense = place(as_numbers(dense, "the dense array", (2, 3)), device, "dense")
    offsets = checked_offsets(offsets, total, device)
    if len(dense) != len(offsets) - 1:
        raise ValueError(
            f"the dense array has {len(dense)} rows, but offsets describe {len(offsets) - 1} bags"
        )
    return unpad(device, dense, offsets, count_values(offsets, total))


@follows_data
def jagged_to_padded_dense_backward(
    grad: ArrayLike, offsets: ArrayLike, num_values: int | None = None
) -> Array:
    """The gradient of `jagged_to_padded_dense` with respect to the values. Those cut off get 0."""
    return dense_to_jagged(grad, offsets, num_values)


@follows_data
def dense_to_jagged_backward(grad: ArrayLike, offsets: ArrayLike, max_length: int) -> Array:
    """The gradient of `dense_to_jagged` with respect to a dense array of `max_length` columns."""
    return jagged_to_padded_dense(grad, offsets, checked_integer(max_length, "max_length"))
