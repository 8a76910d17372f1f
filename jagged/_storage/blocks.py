"""Passes over a whole table that hold only a few of its rows on the host at a time."""

import contextlib
import math
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

from jagged.backend.devices import to_host
from jagged.backend.dtypes import Array

BLOCK_BYTES = 1 << 20


def block_height(shape: tuple[int, ...], itemsize: int) -> int:
    """How many rows make a block."""
    return max(1, BLOCK_BYTES // max(1, math.prod(shape[1:]) * itemsize))


def _read_ahead(block: np.ndarray) -> None:
    """A mapped file is set up for random access, so a pass has to ask for its pages."""
    owner: Any = block
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    mapping = getattr(owner.base, "obj", None)
    if isinstance(mapping, mmap.mmap):
        start = block.ctypes.data - owner.ctypes.data
        with contextlib.suppress(AttributeError, OSError, ValueError):
            mapping.madvise(mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, 2 * block.nbytes)


def host_blocks(array: Array) -> Iterator[tuple[int, np.ndarray]]:
    """(first row, rows on the host) for each block of an array of any device."""
    height = block_height(array.shape, array.itemsize)
    for start in range(0, len(array), height):
        block = to_host(array[start : start + height])
        _read_ahead(block)
        yield start, block
