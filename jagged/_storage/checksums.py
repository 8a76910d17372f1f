"""The checksum of a tensor: as quick as a copy, and free for pages of zeros. It finds damage, not forgery.

docs/file-format.md defines it. Files depend on it, so it must never change.
"""

import hashlib

import numpy as np

from jagged._storage.blocks import PAGE, block_height
from jagged.backend.devices import CPU
from jagged.backend.kernels import item_kernel

DIGEST_BYTES = 8
_MOST_PARTS = 64
_FEWEST_BLOCKS = 16
# Odd, so that any change within one word changes its page's sum.
_KEYS = np.frombuffer(hashlib.shake_128(b"jagged").digest(PAGE), "<u8") | np.uint64(1)
_MASK = 2**64 - 1  # free in a kernel; it makes the same code wrap around when run as Python


def parts_of(shape: tuple[int, ...], itemsize: int) -> range:
    """The first row of each part. Parts are checked apart, so a reader of some rows need not read all."""
    rows, height = shape[0] if shape else 1, block_height(shape, itemsize)
    blocks = max(_FEWEST_BLOCKS, -(-rows // (height * _MOST_PARTS)))
    return range(0, rows if itemsize and all(shape) else 0, blocks * height)


@item_kernel
def _sum_page(
    page: int, lane: int, lanes: int, pages: np.ndarray, keys: np.ndarray, sums: np.ndarray
) -> None:
    total = np.uint64(0)
    for place in range(PAGE // 8):
        word = pages[page, place]
        folded = word ^ (word >> np.uint64(29))  # a product alone would let two flipped sign bits cancel
        total = np.uint64((int(total) + int(folded) * int(keys[place])) & _MASK)
    sums[page] = total


def _page_sums(data: np.ndarray) -> np.ndarray:
    """A uint64 for each page of `data`, which is bytes. A page of zeros gets 0."""
    whole, sums = len(data) // PAGE, np.zeros(-(-len(data) // PAGE), np.uint64)
    last = np.zeros(PAGE * (len(sums) - whole), np.uint8)
    last[: len(data) % PAGE] = data[whole * PAGE :]
    for part, out in ((data[: whole * PAGE], sums), (last, sums[whole:])):
        pages = part.view(np.uint64).reshape(-1, len(_KEYS))
        CPU.launch(_sum_page, len(pages), pages, _KEYS, out)
    return sums


class Checksum:
    """That of one part. Blocks of zeros may be added or left out."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, position: int, data: np.ndarray) -> None:
        """Take in a block's bytes, which lie at `position` of the tensor."""
        sums = _page_sums(data)
        (pages,) = sums.nonzero()
        pairs = np.empty((len(pages), 2), "<u8")
        pairs[:, 0], pairs[:, 1] = position + PAGE * pages, sums[pages]
        self._hash.update(pairs.tobytes())

    def digest(self) -> bytes:
        return self._hash.digest()[:DIGEST_BYTES]
