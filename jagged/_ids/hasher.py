"""Hashing as an encoder."""

from __future__ import annotations

from typing import cast

import numpy as np

from jagged._arguments import checked_integer
from jagged._columns.strings import Strings
from jagged._ids.encoder import Description, Encoder
from jagged._ids.hashing import GROUP, claim_group, hashed, in_groups, mix, text_key
from jagged._ids.raw import Ids, RawIds, Text, as_text, end_of_id, read_flat, read_only, spread
from jagged._ids.stored import Read, Tensors
from jagged.backend.devices import CPU, device_of, follows_data
from jagged.backend.dtypes import Array
from jagged.backend.kernels import cpu_kernel, inline, threaded_kernel

_MINUS, _ZERO = b"-0"


@inline
def _row(data: np.ndarray, start: int, end: int, salt: int, num_rows: int) -> np.uint64:
    """The row of a string, which is that of an integer if `str` of an int64 or a uint64 gives it."""
    negative = data[start] == _MINUS
    first = start + negative
    is_integer = first < end and (data[first] != _ZERO or end - start == 1)
    limit = np.uint64(2**63) if negative else np.uint64(2**64 - 1)
    value = np.uint64(0)
    while is_integer and first < end:
        digit = np.uint64(np.int64(data[first]) - _ZERO)
        is_integer = digit <= np.uint64(9) and value <= (limit - digit) // np.uint64(10)
        value = value * np.uint64(10) + digit
        first += 1
    bits = np.uint64(0) - value if negative else value
    key = np.uint64(salt) ^ bits if is_integer else text_key(data, start, end, salt)
    return mix(key) % np.uint64(num_rows)


@threaded_kernel
def _hash_text(
    thread: int, threads: int, claims: np.ndarray, text: Text, salt: int, num_rows: int, out: np.ndarray
) -> None:
    data, starts, ends = text
    while claims[0] * GROUP < len(out):
        for index in claim_group(claims, len(out)):
            is_inside = 0 <= starts[index] < ends[index] <= len(data)
            out[index] = _row(data, starts[index], ends[index], salt, num_rows) if is_inside else np.uint64(0)


@cpu_kernel
def _hash_short_text(data: np.ndarray, salt: int, num_rows: int, out: np.ndarray) -> None:
    end = -1
    for index in range(len(out)):
        start = end + 1
        end = end_of_id(data, start)
        out[index] = _row(data, start, end, salt, num_rows) if start < end else np.uint64(0)  # "" is missing


class Hasher(Encoder):
    """Spreads ids over `num_rows` rows. It needs no data and no memory, but ids may share a row.

    The row depends on an id's value, never on its dtype or container. Text that spells an integer as `str`
    would gets that integer's row, so a column may be read as numbers one day and as text the next.

    >>> Hasher(1000)([19119]), Hasher(1000)(["19119", "019119", "apple"])
    (array([213]), array([213,  51, 468]))
    """

    __slots__ = ("_num_rows", "_salt", "_seed")
    _FORMAT = "jagged.Hasher"
    _NOUN = "a Hasher"

    def __init__(self, num_rows: int, *, seed: int = 0) -> None:
        super().__init__()
        self._num_rows = checked_integer(num_rows, "num_rows", 1)
        self._seed = checked_integer(seed, "seed", 0, 2**64 - 1)
        self._salt = int(mix(self._seed).astype(np.int64))

    @property
    def seed(self) -> int:
        """Each seed gives another, unrelated mapping."""
        return self._seed

    def __len__(self) -> int:
        return self._num_rows

    def __repr__(self) -> str:
        return f"Hasher({self._num_rows}, seed={self._seed})"

    def _signature(self, admitted: int) -> str:
        return f"Hasher({self._num_rows}, {self._seed})"

    @follows_data
    def _encode(self, ids: RawIds) -> Array:
        device = device_of(ids)
        if device is CPU:
            column, shape = read_flat(ids, spell=True)
            return spread(self._find(column.values), column, shape)
        array = cast(Array, ids)
        if array.dtype.kind not in "iu":
            raise TypeError(f"ids on the GPU must be integers, got {array.dtype}")
        flat = device.contiguous(array).reshape(-1)
        return hashed(flat, self._num_rows, self._salt, device).reshape(array.shape)

    def _find(self, ids: Ids) -> np.ndarray:
        if not isinstance(ids, Strings):
            return hashed(read_only(ids), self._num_rows, self._salt)
        out = np.empty(len(ids), np.int64)
        in_groups(_hash_text, len(ids), as_text(ids), self._salt, self._num_rows, out)
        return out

    def _find_short(self, packed: np.ndarray, count: int) -> np.ndarray:
        if packed.itemsize > 1:
            return hashed(packed, self._num_rows, self._salt)
        out = np.empty(count, np.int64)
        _hash_short_text(packed, self._salt, self._num_rows, out)
        return out

    def _describe(self) -> tuple[Description, Tensors]:
        return {"num_rows": self._num_rows, "seed": self._seed}, {}

    def _restore(self, description: Description, read: Read) -> None:
        Hasher.__init__(self, description["num_rows"], seed=description["seed"])
