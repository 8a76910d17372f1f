"""A hash of integers and strings that is the same in every process and on every platform.

Trained tables depend on it, so it must never change. With `mix` one step of SplitMix64, and
`key = mix(seed)`, an integer hashes to `mix(key ^ id)`. A string starts from `mix(key ^ length)`,
and takes in its bytes as little-endian words of 8, the last padded with zeros: `h = mix(h ^ word)`.
"""

import operator
from typing import Any

import numpy as np

from jagged._columns.column import Column
from jagged._columns.sources import read_column
from jagged._columns.strings import Strings
from jagged.backend.devices import CPU, Device, device_of
from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline, item_kernel

_MASK = 2**64 - 1  # free in a kernel; it makes the same code wrap around when run as Python


@inline
def _mix(x: Any) -> Any:
    x = (int(x) + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return np.uint64(x ^ (x >> 31))


@item_kernel
def _hash_integers(item: int, lane: int, lanes: int, ids: Array, key: int, rows: int, out: Array) -> None:
    out[item] = _mix(np.uint64(np.int64(key)) ^ np.uint64(ids[item])) % np.uint64(rows)


@item_kernel
def _hash_strings(
    item: int, lane: int, lanes: int, data: Array, starts: Array, ends: Array, key: int, rows: int, out: Array
) -> None:
    start, end = max(int(starts[item]), 0), min(int(ends[item]), len(data))
    state = _mix(np.uint64(np.int64(key)) ^ np.uint64(end - start))
    for first in range(start, end, 8):
        word = np.uint64(0)
        for place in range(min(8, end - first)):
            word |= np.uint64(data[first + place]) << np.uint64(8 * place)
        state = _mix(state ^ word)
    out[item] = state % np.uint64(rows)


def hash_ids(ids: Any, num_rows: int, *, seed: int = 0) -> Array:
    """Map raw ids to int64 rows in `[0, num_rows)`, keeping the shape of `ids`.

    `ids` holds integers, strings or bytes: a list, an array of either device, or a column of
    pandas, Polars, Arrow or Awkward. The row depends on the id's value, never on its dtype or
    container; a string hashes as its UTF-8 bytes, and a negative integer as its 64 bits.
    Different ids may share a row. Each seed gives another, unrelated mapping.

    >>> hash_ids(["apple", "pear", "apple"], 1000)
    array([468, 173, 468])
    """
    num_rows, seed = checked_integer("num_rows", num_rows, 1, 63), checked_integer("seed", seed, 0, 64)
    device = device_of(ids)
    if device is not CPU:
        if ids.dtype.kind not in "iu":
            raise TypeError(f"ids on the GPU must be integers, got {ids.dtype}")
        return hashed(device.contiguous(ids).reshape(-1), num_rows, seed, device).reshape(ids.shape)
    column, shape = read_flat(ids)
    if column.present is not None:
        raise ValueError(
            f"ids has a missing value at position {column.present.argmin()}; fill it in, or pass hash_ids "
            "in the `encoders` of KeyedJaggedTensor.from_frame, which leaves missing values out"
        )
    return hashed(column.values, num_rows, seed).reshape(shape)


def hashed(ids: Any, num_rows: int, seed: int, device: Device = CPU) -> Array:
    """`hash_ids` for Strings or a flat array of integers, already checked."""
    key = int(_mix(seed).astype(np.int64))
    out = device.xp.empty(len(ids), np.int64)
    if isinstance(ids, Strings):
        arrays = ids.data, ids.starts, ids.ends
        device.launch(_hash_strings, len(ids), *arrays, key, num_rows, out, work=64 * len(ids))
    else:
        device.launch(_hash_integers, len(ids), ids, key, num_rows, out, work=16 * len(ids))
    return out


def read_flat(ids: Any) -> tuple[Column, tuple[int, ...]]:
    """Raw ids, from a scalar or a rectangular array, as a column of scalars and their shape."""
    shape = None
    if ids is None or isinstance(ids, str | bytes | int | float | np.generic):
        ids, shape = [ids], ()
    elif isinstance(ids, np.ndarray):
        ids, shape = np.ravel(ids), ids.shape
    column = read_column("ids", ids).as_ids()
    if column.lengths is None:
        return column, (column.entries,) if shape is None else shape
    if shape is None and len(np.unique(column.lengths)) == 1:
        return column, (column.samples, int(column.lengths[0]))
    raise TypeError(
        "ids holds lists of ids; to map them, pass this function or vocabulary in the `encoders` "
        "of KeyedJaggedTensor.from_frame"
    )


def checked_integer(name: str, value: Any, least: int, bits: int) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if not least <= value < 2**bits:
        raise ValueError(f"{name} must be from {least} to 2^{bits} - 1, got {value}")
    return value
