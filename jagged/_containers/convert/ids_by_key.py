"""A dict of ids by feature, which a lookup takes in place of a batch."""

import functools
import math
from itertools import accumulate
from typing import Any

import numpy as np

from jagged._arguments import as_array, as_integers, place, shared_device
from jagged._columns.frames import check_same_index
from jagged._columns.messages import check_limit
from jagged._columns.sources import read_column
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._ops.layout import Arrays
from jagged.backend.devices import CPU, Device, device_of, follows_data
from jagged.backend.dtypes import FLOAT32, INDEX_DTYPES, INT64, Array

Shapes = tuple[tuple[int, ...], ...]

_REMEMBERED_IDS = 1 << 16  # in a larger batch, making the offsets is a small part of a lookup


def are_dense(data: dict[str, Any]) -> bool:
    """Whether each key has a NumPy array of int32 or int64, with an id or a row of ids for each sample."""
    for ids in data.values():
        if type(ids) is not np.ndarray or ids.dtype not in INDEX_DTYPES or not 1 <= ids.ndim <= 2:
            return False
    return len(data) > 0


def join_dense(ids: list[np.ndarray]) -> tuple[tuple[int, ...], tuple[int, ...], Arrays]:
    """The bags of each key, where its values start, and the batch's arrays."""
    shapes = tuple([array.shape for array in ids])
    # A training loop passes the same shapes at every step, and the shapes alone decide the offsets.
    is_small = sum([array.size or len(array) for array in ids]) <= _REMEMBERED_IDS
    strides, starts, offsets = _remembered_layout(shapes) if is_small else _dense_layout(shapes)
    return strides, starts, Arrays(CPU, np.concatenate(ids, axis=None), None, None, offsets)


def _dense_layout(shapes: Shapes) -> tuple[tuple[int, ...], tuple[int, ...], np.ndarray]:
    strides = tuple(shape[0] for shape in shapes)
    starts = (0, *accumulate(map(math.prod, shapes)))
    check_limit("the dict", starts[-1])
    check_limit("the dict", sum(strides), "bags")
    offsets = [start + np.arange(shape[0]) * math.prod(shape[1:]) for start, shape in zip(starts, shapes)]
    return strides, starts, np.concatenate([*offsets, starts[-1:]], dtype=INT64)


_remembered_layout = functools.lru_cache(maxsize=16)(_dense_layout)


@follows_data
def read(data: dict[str, Any]) -> dict[str, Any]:
    """Each key's ids as int32 or int64: dense NumPy arrays if they all can be, else JaggedTensors."""
    arrays = {f"key {key!r}": x.values() if isinstance(x, JaggedTensor) else x for key, x in data.items()}
    device = shared_device(**arrays)
    check_same_index(arrays.items())
    check_limit("the dict", sum([math.prod(getattr(array, "shape", (0,))) for array in arrays.values()]))
    parts = {key: _read_key(f"the ids of key {key!r}", ids, device) for key, ids in data.items()}
    if device is CPU and are_dense(parts):
        return parts
    tensors = {key: _as_jagged(ids, device) for key, ids in parts.items()}
    if any(tensor._weights is not None for tensor in tensors.values()):
        for tensor in tensors.values():
            if tensor._weights is None:
                tensor._weights = device.xp.ones(len(tensor._values), FLOAT32)
    return tensors


def _read_key(name: str, ids: Any, device: Device) -> Array | JaggedTensor:
    """A 1-D or 2-D array, or a new JaggedTensor."""
    if isinstance(ids, JaggedTensor):
        return ids._holding(ids._arrays()._replace(values=as_integers(ids.values(), name)))
    dtype = getattr(ids, "dtype", None)
    holds_integers = isinstance(dtype, np.dtype) and dtype.kind in "iu"
    is_column = isinstance(ids, list | tuple) or (hasattr(ids, "__array__") and device_of(ids) is CPU)
    if holds_integers or not is_column:
        array = as_array(ids, name)
        if array.ndim not in (1, 2):
            raise ValueError(f"{name} must be 1-D, 2-D or a JaggedTensor, got shape {array.shape}")
        return as_integers(array, name, array.ndim)
    column = read_column(name, ids)
    values = as_integers(column.array.tolist() if column.holds_objects() else column.values, name)
    if column.lengths is None and column.present is None:
        return values
    lengths = column.values_per_sample().astype(INT64)
    return JaggedTensor._trusted(Arrays(device, device.put(values), None, device.put(lengths), None))


def _as_jagged(ids: Array | JaggedTensor, device: Device) -> JaggedTensor:
    if isinstance(ids, JaggedTensor):
        return ids
    lengths = device.xp.full(len(ids), math.prod(ids.shape[1:]), INT64)
    return JaggedTensor._trusted(Arrays(device, place(ids.reshape(-1), device, "ids"), None, lengths, None))
