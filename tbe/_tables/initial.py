"""A table's first rows. They are drawn block by block, so a shard can draw just its own."""

import dataclasses
import hashlib
import math
import zlib

import numpy as np

from jagged._storage.mapping import verify_source
from jagged.backend.devices import CPU, Device, device_of, move
from jagged.backend.dtypes import Array, dtype_named, is_real
from tbe._tables.table import Table

_BLOCK_ELEMENTS = 1 << 18


def table_seed(seed: int, name: str) -> int:
    """64 bits that depend on nothing but the collection's seed and the table's name."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode(errors="replace")).digest()[:8], "little")


def starts_at_zero(table: Table) -> bool:
    return isinstance(table.init, str) and table.init == "zeros"


def without_spent_init(table: Table) -> Table:
    """An array or a function may be huge or impossible to pickle, and later rows are drawn as "uniform"."""
    return table if isinstance(table.init, str) else dataclasses.replace(table, init="uniform")


def _drawn(table: Table, rng: np.random.Generator, count: int) -> np.ndarray:
    shape = (count, table.embedding_dim)
    scale = math.sqrt(1 / table.num_embeddings) if table.init_scale is None else table.init_scale
    if starts_at_zero(table):
        return np.zeros(shape, np.float32)
    if isinstance(table.init, str) and table.init == "normal":
        return rng.standard_normal(shape, np.float32) * scale
    block = rng.random(shape, np.float32)
    block -= 0.5
    block *= 2 * scale
    return block


def fresh_rows(table: Table, seed: int, step: int, rows: np.ndarray) -> np.ndarray:
    """New float32 values for those rows. A run that resumes draws the same ones."""
    rng = np.random.default_rng([table_seed(seed, table.name), step, zlib.crc32(rows.data), len(rows)])
    return _drawn(table, rng, len(rows))


def _block(table: Table, seed: int, index: int, rows: range) -> Array:
    if not isinstance(table.init, str) and not callable(table.init):
        verify_source(table.init)  # type: ignore[arg-type]
        return table.init[rows.start : rows.stop]  # type: ignore[index,return-value]
    rng = np.random.default_rng([table_seed(seed, table.name), index])
    if isinstance(table.init, str):
        return _drawn(table, rng, len(rows))
    block = np.asarray(table.init(rng, shape := (len(rows), table.embedding_dim)))
    if block.shape != shape or not is_real(block.dtype):
        raise ValueError(
            f"table {table.name!r}: init(rng, shape) must return real numbers of shape {shape}, "
            f"got {block.dtype} of shape {block.shape}"
        )
    return block


def fill(out: Array, table: Table, seed: int, rows: range, columns: range) -> None:
    """Write that part of the table into `out`, which is zeros, with never more than one block of scratch."""
    device = device_of(out)
    source = device_of(table.init)
    height = _BLOCK_ELEMENTS // table.embedding_dim
    if source is not device and CPU not in (source, device):
        raise ValueError(
            f"table {table.name!r}: init is on {source.label} and the collection on {device.label}; "
            "move it first"
        )
    for index in () if starts_at_zero(table) else range(rows.start // height, -(-rows.stop // height)):
        drawn = range(index * height, min((index + 1) * height, table.num_embeddings))
        start = max(drawn.start, rows.start)
        stop = min(drawn.stop, rows.stop)
        block = _block(table, seed, index, drawn)[start - drawn.start : stop - drawn.start]
        part = source.call(block[:, columns.start : columns.stop].astype, out.dtype, copy=False)
        device.call(out.__setitem__, slice(start - rows.start, stop - rows.start), move(part, device))


def initial_rows(
    table: Table, seed: int, device: Device, rows: range, columns: range, unknown_row: bool = False
) -> Array:
    """That part of the table. An `unknown_row` is not drawn: a stranger must add nothing to a sum."""
    out = device.rows(
        (len(rows), len(columns)), dtype_named(table.dtype), zeroed=True, sparse=starts_at_zero(table)
    )
    fill(out, table, seed, rows, columns)
    if unknown_row and 0 in rows and isinstance(table.init, str):
        device.call(out[:1].fill, 0)
    return out
