"""Passes over a whole table that hold only a few of its rows on the host at a time."""

import math
from collections.abc import Iterator

import numpy as np

from jagged._storage.mapping import mapped_file_of, verify_source
from jagged.backend.devices import CPU, device_of, to_host
from jagged.backend.dtypes import Array

# Checksums are taken over blocks and pages, so these two sizes are part of the file format.
BLOCK_BYTES = 1 << 20
PAGE = 4096


def block_height(shape: tuple[int, ...], itemsize: int) -> int:
    """How many rows make a block."""
    return max(1, BLOCK_BYTES // max(1, math.prod(shape[1:]) * itemsize))


def host_blocks(array: Array) -> Iterator[tuple[int, np.ndarray]]:
    """(first row, rows on the host) for each block of an array of any device.

    Whatever saves, copies or converts a table reads it here, so this is where a mapped file is verified.
    """
    verify_source(array)
    file = mapped_file_of(array)
    height = block_height(array.shape, array.itemsize)
    for start in range(0, len(array), height):
        block = array[start : start + height]
        if file is not None:
            file.read_ahead(block)
        yield start, to_host(block)


def bytes_of(block: np.ndarray) -> np.ndarray:
    """The bytes of a host array in C order: a view, unless it is strided."""
    return np.ascontiguousarray(block).reshape(-1).view(np.uint8)


def occupied_spans(data: np.ndarray) -> list[tuple[int, int]]:
    """Spans of `data`, which is bytes, that leave out only pages of zeros."""
    pages = data[: len(data) - len(data) % PAGE].view(np.uint64).reshape(-1, PAGE // 8)
    tail = data[pages.nbytes :]
    if pages[:, 0].all() and (not len(tail) or tail.any()):
        return [(0, len(data))]
    flags = np.concatenate([[False], pages.max(axis=1) != 0, [tail.any(), False]])
    edges = np.minimum(np.flatnonzero(flags[1:] != flags[:-1]) * PAGE, len(data)).tolist()
    return list(zip(edges[::2], edges[1::2]))


def copy_rows(source: Array, target: Array) -> None:
    """Fill `target`, which holds zeros and may be a view of columns, from `source`, on any devices.

    Host pages that would stay zero are not touched, so a sparse table's copy is as small as the table.
    """
    if source.shape != target.shape or source.dtype != target.dtype:
        raise ValueError(f"cannot copy {source.dtype} {source.shape} into {target.dtype} {target.shape}")
    device = device_of(target)
    if not target.nbytes:
        return
    if device is not CPU and device is device_of(source):
        target[...] = source
        return
    if not target.ndim:
        source = source.reshape(1)
        target = target.reshape(1)
    for first, block in host_blocks(source):
        data = bytes_of(block)
        part = target[first : first + len(block)]
        if device is not CPU:
            part[...] = device.put(block)
        elif part.flags.c_contiguous:
            for start, stop in occupied_spans(data):
                bytes_of(part)[start:stop] = data[start:stop]
        else:
            filled = data.reshape(len(block), -1).any(axis=1)
            rows = slice(None) if filled.all() else filled
            part[rows] = block[rows]
