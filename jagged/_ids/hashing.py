"""A hash of integers and strings that is the same in every process and on every platform.

Trained tables depend on it, so it must never change. With `mix` one step of SplitMix64, and
`key = mix(seed)`, an integer hashes to `mix(key ^ id)`. A string starts from `mix(key ^ length)`,
and takes in its bytes as little-endian words of 8, the last padded with zeros: `h = mix(h ^ word)`.
"""

from typing import cast

import numpy as np

from jagged._arguments import checked_integer
from jagged._columns.strings import Strings
from jagged._ids.raw import RawIds, read_flat
from jagged.backend.devices import CPU, Device, device_of, follows_data
from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline, item_kernel

_MASK = 2**64 - 1  # free in a kernel; it makes the same code wrap around when run as Python


@inline
def mix(value: int | np.uint64) -> np.uint64:
    x = (int(value) + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return np.uint64(x ^ (x >> 31))


@inline
def word_at(data: Array, first: int, end: int) -> np.uint64:
    """Up to 8 bytes from `first`, as a little-endian word with zeros in place of those from `end` on."""
    word = np.uint64(0)
    if first + 8 <= len(data):
        for place in range(8):  # compiles to one load
            word |= np.uint64(data[np.uint64(first + place)]) << np.uint64(8 * place)
        return word & (np.uint64(_MASK) >> np.uint64(8 * max(first + 8 - end, 0)))
    for place in range(end - first):
        word |= np.uint64(data[first + place]) << np.uint64(8 * place)
    return word


@inline
def hash_bytes(data: Array, start: int, end: int, key: np.uint64) -> np.uint64:
    start, end = max(int(start), 0), min(int(end), len(data))
    state = mix(key ^ np.uint64(max(end - start, 0)))
    for first in range(start, end, 8):
        state = mix(state ^ word_at(data, first, end))
    return state


@item_kernel
def _hash_integers(item: int, lane: int, lanes: int, ids: Array, key: int, rows: int, out: Array) -> None:
    out[item] = mix(np.uint64(np.int64(key)) ^ np.uint64(ids[item])) % np.uint64(rows)


@item_kernel
def _hash_strings(
    item: int, lane: int, lanes: int, data: Array, starts: Array, ends: Array, key: int, rows: int, out: Array
) -> None:
    out[item] = hash_bytes(data, starts[item], ends[item], np.uint64(np.int64(key))) % np.uint64(rows)


def key_of(seed: int) -> int:
    """What a seed gives the kernels, as a signed integer."""
    return int(mix(seed).astype(np.int64))


@follows_data
def hash_ids(ids: RawIds, num_rows: int, *, seed: int = 0) -> Array:
    """Map raw ids to int64 rows in `[0, num_rows)`, keeping the shape of `ids`.

    `ids` holds integers, strings or bytes: a list, an array of either device, or a column of
    pandas, Polars, Arrow or Awkward. The row depends on the id's value, never on its dtype or
    container; a string hashes as its UTF-8 bytes, and a negative integer as its 64 bits.
    Different ids may share a row. Each seed gives another, unrelated mapping. 7 and "7" are
    different ids; a `Hasher` gives them one row.

    >>> hash_ids(["apple", "pear", "apple"], 1000)
    array([468, 173, 468])
    """
    num_rows, key = checked_integer(num_rows, "num_rows", 1), key_of(checked_integer(seed, "seed", 0, _MASK))
    if device_of(ids) is not CPU:
        return hashed_on_gpu(cast(Array, ids), num_rows, key)
    column, shape = read_flat(ids)
    if column.present is not None:
        raise ValueError(
            f"ids has a missing value at position {column.present.argmin()}; fill it in, or pass hash_ids "
            "in the `encoders` of KeyedJaggedTensor.from_frame, which leaves missing values out"
        )
    return hashed(column.values, num_rows, key).reshape(shape)


def hashed_on_gpu(ids: Array, num_rows: int, key: int) -> Array:
    if ids.dtype.kind not in "iu":
        raise TypeError(f"ids on the GPU must be integers, got {ids.dtype}")
    device = device_of(ids)
    return hashed(device.contiguous(ids).reshape(-1), num_rows, key, device).reshape(ids.shape)


def hashed(ids: Array | Strings, num_rows: int, key: int, device: Device = CPU) -> Array:
    """`hash_ids` for Strings or a flat array of integers, already checked."""
    out = device.xp.empty(len(ids), np.int64)
    if isinstance(ids, Strings):
        arrays = ids.data, ids.starts, ids.ends
        device.launch(_hash_strings, len(ids), *arrays, key, num_rows, out, work=64 * len(ids))
    else:
        device.launch(_hash_integers, len(ids), ids, key, num_rows, out, work=16 * len(ids))
    return out
