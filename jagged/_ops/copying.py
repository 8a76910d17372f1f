"""Copying runs of rows, which is all that selecting, slicing, joining and trimming come down to."""

import math

import numpy as np

from jagged._ops import faults
from jagged._ops.faults import WRONG_SIZE
from jagged._ops.layout import Bags, offsets_dtype, running_sum
from jagged.backend.cuda import lanes_for
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import item_kernel

_WORDS = {size: np.dtype(f"u{min(size, 8)}") for size in (1, 2, 4, 8, 12, 16, 24, 32)}


def words(array: Array) -> Array:
    """A contiguous array as flat unsigned integers, so that one kernel moves every dtype of a size."""
    return array.ravel().view(_WORDS[array.itemsize])


def words_per_row(array: Array) -> int:
    return math.prod(array.shape[1:]) * max(1, array.itemsize // 8)


@item_kernel
def _copy_runs(
    bag: int,
    lane: int,
    lanes: int,
    source: Array,
    width: int,
    starts: Array,
    offsets: Array,
    out: Array,
    fault: Array,
) -> None:
    start, first, end = int(starts[bag]) * width, int(offsets[bag]) * width, int(offsets[bag + 1]) * width
    if start >= 0 and first >= 0:
        for i in range(lane, min(min(end, len(out)) - first, len(source) - start), lanes):
            out[first + i] = source[start + i]
    if bag == len(starts) - 1 and end != len(out):
        if fault[0] == 0:
            fault[0] = WRONG_SIZE
        for i in range(max(end, 0) + lane, len(out), lanes):
            out[i] = 0


def copy_runs(device: Device, source: Array, starts: Array, offsets: Array, size: int, fault: Array) -> Array:
    """`size` rows, of which those from `offsets[i]` to `offsets[i + 1]` come from `starts[i]` on."""
    source = device.contiguous(source)
    out = device.xp.empty((size, *source.shape[1:]), source.dtype)
    width = words_per_row(source)
    lanes = lanes_for(size * width / max(1, len(starts)))
    arguments = (words(source), width, starts, offsets, words(out), fault)
    device.launch(_copy_runs, len(starts), *arguments, lanes=lanes, work=2 * out.nbytes)
    return out


def result_size(device: Device, offsets: Array, fault: Array, size: int | None, hint: str) -> int:
    """The last offset: read, unless the caller gave it. The host always checks what was given."""
    if size is None or device is CPU or len(offsets) == 1:
        (true,) = faults.read(offsets[-1:], fault) if len(offsets) > 1 else (0,)
        if size not in (None, true):
            raise ValueError(f"{hint} is {size}, but the result has {true} values")
        return true
    return size


def gather(bags: Bags, starts: Array, lengths: Array, fault: Array, size: int | None, hint: str) -> Bags:
    """New bags, each `lengths[i]` of the values and weights from `starts[i]` (int64) on."""
    device = bags.device
    offsets = running_sum(device, lengths, INT64)
    size = result_size(device, offsets, fault, size, hint)
    values = copy_runs(device, bags.values, starts, offsets, size, fault)
    weights = None if bags.weights is None else copy_runs(device, bags.weights, starts, offsets, size, fault)
    offsets = device.contiguous(offsets, offsets_dtype(lengths.dtype, size))
    return Bags(device, values, weights, lengths, offsets, faults.settle(device, fault))
