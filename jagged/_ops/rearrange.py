"""Joining, reordering and trimming bags."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from jagged._ops import faults
from jagged._ops.copying import copy_runs_on_cpu, gather
from jagged._ops.layout import Arrays, lengths_of, offsets_of
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import INT64, Array
from jagged.backend.runtime.threads import threads_for

Span = tuple[int, int]
# An `n` for every bag, in order. Each pair is a number of bags, and the `n` that they share.
Limits = Sequence[tuple[int, int]]


def concatenate(device: Device, arrays: Sequence[Array], name: str) -> Array:
    """Arrays end to end, in a dtype that changes no integer. Empty arrays have no say in it."""
    filled = [array for array in arrays if len(array)] or arrays[:1]
    shapes = {array.shape[1:] for array in filled}
    if len(shapes) > 1:
        raise ValueError(f"cannot join {name} whose rows have the shapes {sorted(shapes)}")
    dtypes = {array.dtype for array in filled}
    if len(dtypes) > 1:
        # NumPy knows no common dtype for float16 and bfloat16.
        common = np.result_type(*(np.float32 if dtype.kind == "V" else dtype for dtype in dtypes))
        if name != "weights" and common.kind not in "iu" and any(dtype.kind in "iu" for dtype in dtypes):
            raise TypeError(
                f"joining {name} of dtypes {sorted(map(str, dtypes))} would turn integers into floats; "
                "convert them to one dtype first"
            )
        filled = [array.astype(common) for array in filled]
    return device.xp.concatenate(filled)


def join(parts: Sequence[Arrays]) -> Arrays:
    """The bags of all parts, in order."""
    device = parts[0].device
    if any(part.device is not device for part in parts):
        raise ValueError("cannot join tensors on cpu and cuda; move them to one device with .to()")
    weights = [part.weights for part in parts if part.weights is not None]
    if weights and any(part.weights is None and len(part.values) for part in parts):
        raise ValueError("cannot join tensors with weights and without; give the others weights of 1")
    return Arrays(
        device,
        concatenate(device, [part.values for part in parts], "values"),
        concatenate(device, weights, "weights") if weights else None,
        concatenate(device, [lengths_of(part) for part in parts], "lengths"),
        None,
        faults.merge_faults(device, [part.fault for part in parts]),
    )


def _pieces(device: Device, array: Array, spans: Sequence[Span]) -> Array:
    return device.xp.concatenate([array[start:end] for start, end in spans or [(0, 0)]])


def _host_pieces(array: np.ndarray, spans: Sequence[Span], size: int) -> np.ndarray:
    if threads_for(size * array.itemsize) == 1 or not (array.flags.c_contiguous and array.dtype.isnative):
        return _pieces(CPU, array, spans)  # as fast as a copy, and compiles nothing
    starts = np.array([start for start, _ in spans], INT64)
    offsets = np.array([0, *accumulate([end - start for start, end in spans])], INT64)
    return copy_runs_on_cpu(array, starts, offsets, size)


def reorder(
    arrays: Arrays, bag_spans: Sequence[Span], value_spans: Sequence[Span] | None, size: int | None
) -> Arrays:
    """Whole ranges of bags in a new order. `value_spans`, where their values lie, is needed on the host."""
    device = arrays.device
    lengths = _pieces(device, lengths_of(arrays), bag_spans)
    if value_spans is not None:
        actual = sum(end - start for start, end in value_spans)
        if size not in (None, actual):
            raise ValueError(f"permuted_lengths_sum is {size}, but the result has {actual} values")
        size = actual
        if device is CPU:
            weights = None if arrays.weights is None else _host_pieces(arrays.weights, value_spans, size)
            return Arrays(device, _host_pieces(arrays.values, value_spans, size), weights, lengths, None)
    starts = device.contiguous(_pieces(device, offsets_of(arrays), bag_spans), INT64)
    return gather(
        arrays, starts, lengths, faults.new_fault(device, arrays.fault), size, "permuted_lengths_sum"
    )


def _limited_lengths(arrays: Arrays, limits: Limits) -> Array:
    """The length of each bag, or its `n` if that is less."""
    xp = arrays.device.xp
    lengths = lengths_of(arrays)
    largest = int(np.iinfo(lengths.dtype).max)
    parts = []
    first = 0
    for num_bags, n in limits:
        parts.append(xp.minimum(lengths[first : first + num_bags], min(n, largest)))
        first += num_bags
    return xp.concatenate(parts)


def _trimmed(arrays: Arrays, starts: Array, lengths: Array, size: int | None) -> Arrays:
    starts = arrays.device.contiguous(starts, INT64)
    fault = faults.new_fault(arrays.device, arrays.fault)
    return gather(arrays, starts, lengths, fault, size, "kept_lengths_sum")


def keep_last(arrays: Arrays, limits: Limits, size: int | None) -> Arrays:
    """The last `n` values of each bag. With `size`, the number of values left, no device is read."""
    kept = _limited_lengths(arrays, limits)
    return _trimmed(arrays, offsets_of(arrays)[1:] - kept, kept, size)


def drop_first(arrays: Arrays, limits: Limits, size: int | None) -> Arrays:
    """Each bag without its first `n` values."""
    dropped = _limited_lengths(arrays, limits)
    return _trimmed(arrays, offsets_of(arrays)[:-1] + dropped, lengths_of(arrays) - dropped, size)


def drop_last(arrays: Arrays, limits: Limits, size: int | None) -> Arrays:
    """Each bag without its last `n` values."""
    dropped = _limited_lengths(arrays, limits)
    return _trimmed(arrays, offsets_of(arrays)[:-1], lengths_of(arrays) - dropped, size)
