"""A hash of integers and strings that is the same in every process and on every platform.

Trained tables depend on it, so it must never change. Every id is first reduced to a 64-bit *key*, and
its hash is `mix(key)`, where `mix` is one step of SplitMix64. An integer's key is `salt ^ id`. A string's
starts as `salt ^ length`, and takes in the bytes as little-endian words of 8, the last padded with zeros:
`key = mix(key) ^ word`. The salt is `mix(seed)` for a Hasher, and 0 for the hash index.
"""

from collections.abc import Callable

import numpy as np

from jagged._columns.strings import Strings
from jagged._ids.raw import Ids, Text, as_text, read_only
from jagged.backend.compiler.primitives import atomic_add
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline, item_kernel, threaded_kernel
from jagged.backend.runtime import threads as pool

GROUP = 256  # ids that a thread claims at a time
_MASK = 2**64 - 1  # free in a kernel; it makes the same code wrap around when run as Python


@inline
def mix(value: int | np.uint64) -> np.uint64:
    x = (int(value) + 0x9E3779B97F4A7C15) & _MASK
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
    return np.uint64(x ^ (x >> 31))


@inline
def word_at(data: np.ndarray, first: int, end: int) -> np.uint64:
    """Up to 8 bytes from `first`, as a little-endian word with zeros in place of those from `end` on."""
    start = min(first, len(data) - 8)  # the load stays inside `data`, which has 8 bytes or more
    word = np.uint64(0)
    for place in range(8):  # compiles to one load
        word |= np.uint64(data[np.uint64(start + place)]) << np.uint64(8 * place)
    excess = 8 - min(end - first, 8)
    return (word >> np.uint64(8 * (first - start))) & (np.uint64(_MASK) >> np.uint64(8 * excess))


@inline
def text_key(data: np.ndarray, start: int, end: int, salt: int) -> np.uint64:
    key = np.uint64(salt ^ (end - start))
    if start >= 0 and end <= len(data):  # a mapped file's offsets are unchecked
        while start < end:
            key = mix(key) ^ word_at(data, start, end)
            start += 8
    return key


@inline
def claim_group(claims: np.ndarray, count: int) -> range:
    """The next group of ids that no thread has taken. Unsigned indexes spare a check for negatives."""
    first = atomic_add(claims, 0, 1) * GROUP
    return range(np.uint64(first), np.uint64(min(first + GROUP, count)))


@threaded_kernel
def _text_keys(
    thread: int, threads: int, claims: np.ndarray, text: Text, salt: int, keys: np.ndarray
) -> None:
    data, starts, ends = text
    while claims[0] * GROUP < len(keys):
        for index in claim_group(claims, len(keys)):
            keys[index] = text_key(data, starts[index], ends[index], salt)


@item_kernel
def _hash_integers(item: int, lane: int, lanes: int, ids: Array, salt: int, rows: int, out: Array) -> None:
    out[item] = mix(np.uint64(np.int64(salt)) ^ np.uint64(ids[item])) % np.uint64(rows)


def in_groups(kernel: Callable[..., int], count: int, *arguments: object) -> None:
    """Run a kernel whose threads claim groups of `count` ids. It compiles sooner than an `item_kernel`."""
    claims = np.zeros(1, np.int64)
    pool.run([(kernel, (claims, *arguments))], pool.threads_for(128 * count))


def keys_of(ids: Ids, salt: int = 0) -> np.ndarray:
    """A read-only int64 key for each id. Integers are their own keys; two strings seldom share one."""
    if not isinstance(ids, Strings):
        return read_only(ids.view(np.int64) if ids.itemsize == 8 else ids.astype(np.int64))
    keys = np.empty(len(ids), np.int64)
    in_groups(_text_keys, len(ids), as_text(ids), salt, keys)
    return read_only(keys)


def hashed(ids: Array, num_rows: int, salt: int, device: Device = CPU) -> Array:
    """The row of each of a flat array of integers."""
    out = device.xp.empty(len(ids), np.int64)
    device.launch(_hash_integers, len(ids), ids, salt, num_rows, out, work=16 * len(ids))
    return out
