"""Copying runs of rows, which is all that selecting, slicing, permuting and trimming come down to."""

import math

import numpy as np

from jagged._ops import faults
from jagged._ops.faults import WRONG_SIZE, report
from jagged._ops.layout import Arrays, offsets_dtype, running_sum
from jagged.backend.copies import copy_bytes, prefetch_byte
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import inline, item_kernel, lanes_for
from jagged.backend.runtime.memory import CACHE_LINE

_WORDS = {size: np.dtype(f"i{min(size, 8)}") for size in (1, 2, 4, 8, 16)}
_RUNS_AHEAD = 16  # how far the CPU prefetches
_MOST_PREFETCHED = 6  # lines of a run; the hardware follows longer ones by itself
_CACHED_BYTES = 512 << 10  # what a core's own cache can be trusted to hold
ITEM_BYTES = 64 << 10


def words(array: Array) -> Array:
    """A contiguous array as flat integers, so that one kernel moves every dtype of a size."""
    return array.ravel().view(_WORDS[array.itemsize])


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def words_per_row(array: Array, axis: int = 1) -> int:
    return math.prod(array.shape[axis:]) * max(1, array.itemsize // 8)


@item_kernel
def _copy_runs(
    run: int, lane: int, lanes: int, source: Array, width: int, starts: Array, offsets: Array,
    out: Array, fault: Array,
) -> None:  # fmt: skip
    start = max(int(starts[run]) * width, 0)
    first, end = max(int(offsets[run]) * width, 0), max(int(offsets[run + 1]) * width, 0)
    for i in range(lane, min(min(end, len(out)) - first, len(source) - start), lanes):
        out[first + i] = source[start + i]
    if run == len(starts) - 1 and end != len(out):
        report(fault, WRONG_SIZE)
        if end < len(out):
            for i in range(end + lane, len(out), lanes):
                out[i] = 0


@inline
def _warm(source: Array, width: int, starts: Array, target: Array) -> None:
    """If runs cover most of a stretch of `source`, stream it into the cache: far faster than hopping."""
    low, high = len(source), 0
    for i in range(len(starts)):
        low, high = min(low, starts[i]), max(high, starts[i])
    stretch = source[low * width : high * width]
    if 0 < len(stretch) <= min(2 * len(target), _CACHED_BYTES):
        seen = 0
        for i in range(len(stretch)):
            seen |= stretch[i]
        target[0] = seen  # keeps LLVM from dropping the loop; the copy overwrites it


@item_kernel
def _copy_runs_in_bytes(
    item: int, lane: int, lanes: int, source: Array, width: int, starts: Array, offsets: Array,
    out: Array, runs: int, lines: int,
) -> None:  # fmt: skip
    """The same copy for the CPU, `runs` to an item. It asks early for `lines` cache lines of each run."""
    last, first_run, end_run = len(starts) - 1, item * runs, min((item + 1) * runs, len(starts))
    _warm(
        source, width, starts[first_run:end_run], out[offsets[first_run] * width : offsets[end_run] * width]
    )
    for run in range(first_run, end_run):
        # Unsigned indices spare Numba's code for wraparound.
        ahead = starts[np.uint64(min(run + _RUNS_AHEAD, last))] * width
        for line in range(_MOST_PREFETCHED):
            if line < lines:
                prefetch_byte(source, ahead + line * CACHE_LINE)
        start, first = starts[np.uint64(run)] * width, offsets[np.uint64(run)] * width
        size = offsets[np.uint64(run + 1)] * width - first
        if (start | first | size) >= 0 and size <= min(len(out) - first, len(source) - start):
            copy_bytes(out, first, source, start, size)


def copy_runs_on_cpu(
    source: np.ndarray, starts: np.ndarray, offsets: np.ndarray, size: int, shuffled: int = 1
) -> np.ndarray:
    """`copy_runs` on the host. Each group of `shuffled` runs comes from one part of the source."""
    if not (source.flags.c_contiguous and source.dtype.isnative):
        # Making it contiguous would cost the whole dataset for each mini-batch.
        rows = np.repeat(starts - offsets[:-1], np.diff(offsets)) + np.arange(size)
        return CPU.contiguous(source[rows])
    out = np.empty((size, *source.shape[1:]), source.dtype)
    if out.size:
        width, lines = out.nbytes // size, out.nbytes // (len(starts) * CACHE_LINE) + 2
        runs = max(1, len(starts) * ITEM_BYTES // out.nbytes)
        if shuffled * out.nbytes <= _CACHED_BYTES * len(starts):
            runs += -runs % shuffled
        CPU.launch(
            _copy_runs_in_bytes,
            -(-len(starts) // runs),
            *(raw_bytes(source), width, starts, offsets, raw_bytes(out)),
            *(runs, lines),
            work=2 * out.nbytes,
        )
    return out


def copy_runs(
    device: Device, source: Array, starts: Array, offsets: Array, size: int, fault: Array, shuffled: int
) -> Array:
    """`size` rows, of which those from `offsets[i]` to `offsets[i + 1]` come from `starts[i]` on."""
    if device is CPU:
        return copy_runs_on_cpu(source, starts, offsets, size, shuffled)
    source = device.contiguous(source)
    out = device.xp.empty((size, *source.shape[1:]), source.dtype)
    width = words_per_row(source)
    lanes = lanes_for(size * width / max(1, len(starts)))
    device.launch(
        _copy_runs, len(starts), words(source), width, starts, offsets, words(out), fault, lanes=lanes
    )
    return out


@item_kernel
def _scan(item: int, lane: int, lanes: int, lengths: Array, offsets: Array) -> None:
    total = 0
    offsets[0] = 0
    for i in range(len(lengths)):
        total += lengths[i]
        offsets[i + 1] = total


def scan(device: Device, lengths: Array) -> Array:
    """`running_sum` in int64. On the CPU it is compiled, which is several times NumPy's speed."""
    if device is not CPU:
        return running_sum(device, lengths, INT64)
    offsets = np.empty(len(lengths) + 1, INT64)
    CPU.launch(_scan, 1, lengths, offsets)
    return offsets


def result_size(device: Device, offsets: Array, fault: Array | None, size: int | None, hint: str) -> int:
    """The last offset: read, unless the caller gave it. The host always checks what was given."""
    if size is None or device is CPU or len(offsets) == 1:
        (true,) = faults.read(offsets[-1:], fault) if len(offsets) > 1 else (0,)
        if size not in (None, true):
            raise ValueError(f"{hint} is {size}, but the result has {true} values")
        return true
    return size


def gather(
    bags: Arrays, starts: Array, lengths: Array, fault: Array, size: int | None, hint: str, shuffled: int = 1
) -> Arrays:
    """New bags, each `lengths[i]` of the values and weights from `starts[i]` (int64) on."""
    device = bags.device
    offsets = scan(device, lengths)
    size = result_size(device, offsets, fault, size, hint)
    runs = (starts, offsets, size, fault, shuffled)
    values = copy_runs(device, bags.values, *runs)
    weights = None if bags.weights is None else copy_runs(device, bags.weights, *runs)
    offsets = device.contiguous(offsets, offsets_dtype(lengths.dtype, size))
    return Arrays(device, values, weights, lengths, offsets, faults.settle(device, fault))
