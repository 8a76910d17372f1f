"""Hashing as an encoder."""

from typing import cast

import numpy as np

from jagged._arguments import checked_integer
from jagged._columns.strings import Strings
from jagged._ids.encoder import Description, Encoder
from jagged._ids.hashing import hash_bytes, hashed, hashed_on_gpu, key_of, mix
from jagged._ids.raw import Ids, RawIds, end_of_id, read_flat, spread
from jagged._ids.stored import Read, Tensors
from jagged.backend.devices import CPU, device_of, follows_data
from jagged.backend.dtypes import Array
from jagged.backend.kernels import cpu_kernel, inline, item_kernel

_MINUS, _ZERO = b"-0"


@inline
def _spelled(data: Array, start: int, end: int) -> tuple[bool, np.uint64]:
    """Whether these bytes are what `str` makes of an int64 or a uint64, and if so its 64 bits."""
    value = np.uint64(0)
    if not 0 <= start < end <= len(data):
        return False, value
    negative = data[start] == _MINUS
    first, limit = (start + 1, np.uint64(2**63)) if negative else (start, ~value)
    if first == end or (data[first] == _ZERO and end - start > 1):
        return False, value
    for place in range(first, end):
        digit = np.int64(data[place]) - _ZERO
        if not 0 <= digit <= 9 or value > (limit - np.uint64(digit)) // np.uint64(10):
            return False, value
        value = value * np.uint64(10) + np.uint64(digit)
    return True, ~value + np.uint64(1) if negative else value


@inline
def _row(data: Array, start: int, end: int, key: int, rows: int) -> np.uint64:
    (is_integer, bits), unsigned_key = _spelled(data, start, end), np.uint64(np.int64(key))
    code = mix(unsigned_key ^ bits) if is_integer else hash_bytes(data, start, end, unsigned_key)
    return code % np.uint64(rows)


@item_kernel
def _hash_text(
    item: int, lane: int, lanes: int, data: Array, starts: Array, ends: Array, key: int, rows: int, out: Array
) -> None:
    out[item] = _row(data, starts[item], ends[item], key, rows)


@cpu_kernel
def _hash_short_text(data: Array, key: int, rows: int, out: Array) -> None:
    start = 0
    for index in range(len(out)):
        end = end_of_id(data, start)
        out[index] = _row(data, start, end, key, rows)
        start = end + 1


class Hasher(Encoder):
    """Spreads ids over `num_rows` rows. It needs no data and no memory, but ids may share a row.

    The rows are those of `hash_ids`, except that text which spells an integer as `str` would gets that
    integer's row. So a column may be read as numbers one day and as text the next.

    >>> Hasher(1000)([19119]), Hasher(1000)(["19119", "019119", "apple"])
    (array([213]), array([213,  51, 468]))
    """

    __slots__ = ("_key", "_num_rows", "_seed")
    _FORMAT, _NOUN = "jagged.Hasher", "a Hasher"

    def __init__(self, num_rows: int, *, seed: int = 0) -> None:
        self._num_rows = checked_integer(num_rows, "num_rows", 1)
        self._seed = checked_integer(seed, "seed", 0, 2**64 - 1)
        self._key = key_of(self._seed)

    @property
    def seed(self) -> int:
        """Each seed gives another, unrelated mapping."""
        return self._seed

    def __len__(self) -> int:
        return self._num_rows

    def __repr__(self) -> str:
        return f"Hasher({self._num_rows}, seed={self._seed})"

    @follows_data
    def _encode(self, ids: RawIds) -> Array:
        if device_of(ids) is not CPU:
            return hashed_on_gpu(cast(Array, ids), self._num_rows, self._key)
        column, shape = read_flat(ids, spell=True)
        return spread(self._find(column.values), column, shape)

    def _find(self, ids: Ids) -> np.ndarray:
        if not isinstance(ids, Strings):
            return hashed(ids, self._num_rows, self._key)
        out, arrays = np.empty(len(ids), np.int64), (ids.data, ids.starts, ids.ends)
        CPU.launch(_hash_text, len(ids), *arrays, self._key, self._num_rows, out, work=64 * len(ids))
        return out

    def _find_short(self, packed: np.ndarray, count: int) -> np.ndarray:
        if packed.itemsize > 1:
            return hashed(packed, self._num_rows, self._key)
        out = np.empty(count, np.int64)
        _hash_short_text(packed, self._key, self._num_rows, out)
        return out

    def _describe(self) -> tuple[Description, Tensors]:
        return {"num_rows": self._num_rows, "seed": self._seed}, {}

    def _restore(self, description: Description, read: Read) -> None:
        Hasher.__init__(self, description["num_rows"], seed=description["seed"])
