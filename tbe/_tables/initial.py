"""A table's first rows. They are drawn block by block, so a shard can draw just its own."""

import hashlib
import math

import numpy as np

from jagged.backend.devices import Device, to_host
from jagged.backend.dtypes import Array, dtype_named, is_real
from tbe._tables.table import Table

_BLOCK_ELEMENTS = 1 << 18


def table_seed(seed: int, name: str) -> int:
    """64 bits that depend on nothing but the collection's seed and the table's name."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode(errors="replace")).digest()[:8], "little")


def _block(table: Table, seed: int, index: int, rows: range) -> np.ndarray:
    if not isinstance(table.init, str) and not callable(table.init):
        return to_host(table.init[rows.start : rows.stop])
    rng = np.random.default_rng([table_seed(seed, table.name), index])
    shape = (len(rows), table.embedding_dim)
    if callable(table.init):
        block = np.asarray(table.init(rng, shape))
        if block.shape != shape or not is_real(block.dtype):
            raise ValueError(
                f"table {table.name!r}: init(rng, shape) must return real numbers of shape {shape}, "
                f"got {block.dtype} of shape {block.shape}"
            )
        return block
    block = rng.random(shape, np.float32)
    block -= 0.5
    block *= 2 * math.sqrt(1 / table.num_embeddings)
    return block


def starts_at_zero(table: Table) -> bool:
    return isinstance(table.init, str) and table.init == "zeros"


def initial_rows(table: Table, seed: int, device: Device, rows: range, columns: range) -> Array:
    """That part of the table, with never more than one block of scratch."""
    dtype = dtype_named(table.dtype)
    out = device.rows((len(rows), len(columns)), dtype, zeroed=True)
    if starts_at_zero(table):
        return out
    height = _BLOCK_ELEMENTS // table.embedding_dim
    for index in range(rows.start // height, -(-rows.stop // height)):
        drawn = range(index * height, min((index + 1) * height, table.num_embeddings))
        start, stop = max(drawn.start, rows.start), min(drawn.stop, rows.stop)
        block = _block(table, seed, index, drawn)[start - drawn.start : stop - drawn.start]
        part = block[:, columns.start : columns.stop].astype(dtype, copy=False)
        out[start - rows.start : stop - rows.start] = device.put(part)
    return out
