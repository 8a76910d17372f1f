"""The checksum of a tensor: as quick as a copy, and free for pages of zeros. It finds damage, not forgery.

docs/file-format.md defines it. Files depend on it, so it must never change.
"""

import hashlib
from collections.abc import Iterator

import numpy as np

from jagged._storage.blocks import PAGE, block_height, bytes_of, host_blocks
from jagged.backend.dtypes import Array
from jagged.backend.kernels import cpu_kernel

DIGEST_BYTES = 8
_MOST_PARTS = 64
_FEWEST_BLOCKS = 16
# Odd, so that any change within one word changes its page's sum.
_KEYS = np.frombuffer(hashlib.shake_128(b"jagged").digest(PAGE), "<u8") | np.uint64(1)
_MASK = 2**64 - 1  # free in a kernel; it makes the same code wrap around when run as Python


def parts_of(shape: tuple[int, ...], itemsize: int) -> range:
    """The first row of each part. Each has its own checksum, so a reader of some rows need not read all."""
    rows = shape[0] if shape else 1
    height = block_height(shape, itemsize)
    blocks = max(_FEWEST_BLOCKS, -(-rows // (height * _MOST_PARTS)))
    return range(0, rows if itemsize and all(shape) else 0, blocks * height)


@cpu_kernel
def _sum_pages(words: np.ndarray, keys: np.ndarray, position: int, pairs: np.ndarray) -> int:
    """Put (position, sum) in `pairs` for each page whose sum is not 0, and say how many there are."""
    count = 0
    for first in range(0, len(words), len(keys)):
        page = words[first : first + len(keys)]
        total = np.uint64(0)
        for place in range(len(page)):
            # A product alone would let two flipped sign bits cancel.
            folded = page[place] ^ (page[place] >> np.uint64(29))
            total = np.uint64((int(total) + int(folded) * int(keys[place])) & _MASK)
        if total:
            pairs[count, 0] = position + 8 * first
            pairs[count, 1] = total
            count += 1
    return count


class Checksum:
    """The checksum of one part. Blocks of zeros may be added or left out."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, position: int, data: np.ndarray) -> None:
        """Take in a block's bytes, which lie at `position` of the tensor."""
        if len(data) % 8:
            data = np.concatenate([data, np.zeros(-len(data) % 8, np.uint8)])
        pairs = np.empty((len(data) // PAGE + 1, 2), np.uint64)
        self._hash.update(pairs[: _sum_pages(data.view(np.uint64), _KEYS, position, pairs)].tobytes())

    def digest(self) -> bytes:
        return self._hash.digest()[:DIGEST_BYTES]


def blocks_by_part(array: Array) -> Iterator[tuple[int, int, np.ndarray]]:
    """For each block of a tensor: the number of its part, its position in bytes, and its bytes."""
    parts = parts_of(array.shape, array.itemsize)
    if not parts:
        return
    position = 0
    for first, block in host_blocks(array if array.ndim else array.reshape(1)):
        yield first // parts.step, position, bytes_of(block)
        position += block.nbytes


def blank_checksums(array: Array) -> list[Checksum]:
    return [Checksum() for _ in parts_of(array.shape, array.itemsize)]
