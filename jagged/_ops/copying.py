"""Copying runs of rows, which is all that selecting, slicing, permuting and trimming come down to.

`@item_kernel` stands for `@njit` on the CPU and `@cuda.jit` on a GPU. On a GPU a group of up to 32 lanes owns
a run, and each lane copies every `lanes`-th word of it. A block holds several groups, which share nothing.
On the CPU a thread owns many consecutive runs, so that it can prefetch some while it copies others.
"""

from __future__ import annotations

import math

import numpy as np
from llvmlite import ir

from jagged._ops import faults
from jagged._ops.faults import WRONG_SIZE, report
from jagged._ops.layout import Arrays, offsets_dtype, running_sum
from jagged.backend.compiler.emitter import Emitter, Pointer, Vector
from jagged.backend.compiler.primitives import primitive
from jagged.backend.copies import copy_bytes
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import inline, item_kernel, lanes_for
from jagged.backend.runtime.memory import CACHE_LINE

ITEM_BYTES = 64 << 10  # about what a CPU thread copies between two claims of work
AHEAD = 24  # the CPU prefetches this many bags ahead, which gives memory the time to answer
MISS_BYTES = 128  # a core could stream about this much in the time of one prefetched cache miss

_WORDS = {size: np.dtype(f"i{min(size, 8)}") for size in (1, 2, 4, 8, 16)}
_CACHED_BYTES = 512 << 10  # what a core's own cache can be trusted to hold


def words(array: Array) -> Array:
    """A contiguous array as flat integers, so that one kernel moves every dtype of a size."""
    return array.ravel().view(_WORDS[array.itemsize])


def raw_bytes(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def words_per_row(array: Array, axis: int = 1) -> int:
    return math.prod(array.shape[axis:]) * max(1, array.itemsize // 8)


@primitive()
def _prefetch(m: Emitter, /, array: Pointer, index: Vector) -> None:
    if isinstance(array, Pointer):  # and not the simulator's
        m.prefetch(Vector(m, m.builder.ptrtoint(array.at(index), ir.IntType(64)), np.int64))


# prefetch(array, index) starts to load an element. No index can make it fault, and on a GPU it does nothing.
prefetch = _prefetch()


@item_kernel
def _copy_runs(
    run: int,
    lane: int,
    lanes: int,
    source: Array,
    width: int,
    starts: Array,
    offsets: Array,
    out: Array,
    fault: Array,
) -> None:
    """A row is `width` words. `out` may have the wrong size, since the caller's hint went unchecked."""
    start = max(int(starts[run]) * width, 0)
    first = max(int(offsets[run]) * width, 0)
    end = max(int(offsets[run + 1]) * width, 0)
    for i in range(lane, min(min(end, len(out)) - first, len(source) - start), lanes):
        out[first + i] = source[start + i]
    if run == len(starts) - 1 and end != len(out):
        report(fault, WRONG_SIZE)
        if end < len(out):
            for i in range(end + lane, len(out), lanes):
                out[i] = 0


@inline
def _stream_into_cache(source: Array, width: int, starts: Array, target: Array) -> None:
    """If runs cover most of a stretch of `source`, read it in order first: far faster than hopping."""
    low = len(source)
    high = 0
    for i in range(len(starts)):
        low = min(low, starts[i])
        high = max(high, starts[i])
    stretch = source[low * width : high * width]
    if 0 < len(stretch) <= min(2 * len(target), _CACHED_BYTES):
        seen = 0
        for i in range(len(stretch)):
            seen |= stretch[i]
        target[0] = seen  # keeps LLVM from dropping the loop; the copy overwrites it


@item_kernel
def _copy_runs_on_cpu(
    item: int,
    lane: int,
    lanes: int,
    source: Array,
    width: int,
    starts: Array,
    offsets: Array,
    out: Array,
    runs_per_item: int,
    reach: int,
) -> None:
    """The same copy in bytes. It prefetches each run's first byte, and the one `reach` bytes on.

    The hardware follows a longer run by itself, and a short loop lets it wait for more runs at once.
    """
    first_run = item * runs_per_item
    end_run = min(first_run + runs_per_item, len(starts))
    target = out[offsets[first_run] * width : offsets[end_run] * width]
    _stream_into_cache(source, width, starts[first_run:end_run], target)
    for run in range(first_run, end_run):
        # Unsigned indices spare Numba's check for negative ones.
        ahead = starts[np.uint64(min(run + AHEAD, len(starts) - 1))] * width
        prefetch(source, ahead)
        prefetch(source, ahead + reach)
        start = starts[np.uint64(run)] * width
        first = offsets[np.uint64(run)] * width
        size = offsets[np.uint64(run + 1)] * width - first
        none_is_negative = (start | first | size) >= 0
        if none_is_negative and size <= min(len(out) - first, len(source) - start):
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
    if not out.size:
        return out
    mean_bytes = out.nbytes / len(starts)
    reach = min(int(mean_bytes) - 1, CACHE_LINE)
    runs_per_item = math.ceil(ITEM_BYTES / mean_bytes)
    work = 2 * out.nbytes
    if source.nbytes > 4 * out.nbytes:  # the runs are scattered, so each one misses the cache
        work += MISS_BYTES * len(starts)
    elif shuffled * mean_bytes <= _CACHED_BYTES:  # one thread takes a whole group, which it can cache
        runs_per_item = shuffled * math.ceil(runs_per_item / shuffled)
    items = math.ceil(len(starts) / runs_per_item)
    arguments = (raw_bytes(source), out.nbytes // size, starts, offsets, raw_bytes(out), runs_per_item, reach)
    CPU.launch(_copy_runs_on_cpu, items, *arguments, work=work)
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


def _result_size(device: Device, offsets: Array, fault: Array, size: int | None, hint: str) -> int:
    """The last offset. A GPU is read only if the caller gave no `size`; the CPU checks a given one."""
    if size is not None and device is not CPU and len(offsets) > 1:
        return size
    actual = faults.read(offsets[-1:], fault)[0] if len(offsets) > 1 else 0
    if size not in (None, actual):
        raise ValueError(f"{hint} is {size}, but the result has {actual} values")
    return actual


def gather(
    arrays: Arrays,
    starts: Array,
    lengths: Array,
    fault: Array,
    size: int | None,
    hint: str,
    shuffled: int = 1,
) -> Arrays:
    """New bags, each `lengths[i]` of the values and weights from `starts[i]` (int64) on.

    `size` is the number of values in the result, if the caller knows it, and `hint` is its name in errors.
    """
    device = arrays.device
    offsets = scan(device, lengths)
    size = _result_size(device, offsets, fault, size, hint)
    runs = (starts, offsets, size, fault, shuffled)
    values = copy_runs(device, arrays.values, *runs)
    weights = None if arrays.weights is None else copy_runs(device, arrays.weights, *runs)
    offsets = device.contiguous(offsets, offsets_dtype(lengths.dtype, size))
    return Arrays(device, values, weights, lengths, offsets, faults.raise_or_carry(device, fault))
