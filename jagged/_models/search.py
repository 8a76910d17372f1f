"""Exact search: walking a table block by block, or each query's candidates, in bounded memory."""

import math
from dataclasses import dataclass

import numpy as np

from jagged._models.bags_of_ids import IdBags
from jagged._models.score_rows import Scoring, Tile
from jagged._models.scoring import (
    ROWS_PER_ITEM,
    Block,
    Queries,
    Transposed,
    candidates_kernel,
    decode_kernel,
    stored_rows_kernel,
    tiles_kernel,
)
from jagged._models.selection import Buffers, cut
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, INT64, Array
from jagged.backend.formats import Dense, Format

_FLOATS = {"cpu": 1 << 19, "cuda": 1 << 24}  # in a block of decoded rows; the CPU's stay in its cache
_KEYS = {"cpu": 1 << 19, "cuda": 1 << 25}  # in the buffers of a block of queries
_QUERIES = 1024  # in a block
_ROWS = 1 << 22  # in a block that is read as it is stored
_FEW_QUERIES = 4  # for no more queries than these, or no more scores than these, decoding does not pay
_FEW_SCORES = 1 << 14
# For up to this many queries a CPU thread decodes rows as it goes, onto its stack, if they are narrow.
_SOME_QUERIES = 32
_NARROW_DIM = 256
_CHEAP_KEYS = {"cpu": 1 << 11, "cuda": 1 << 19}  # appending these takes about as long as a launch
_MOST_CHEAP_KEYS = 1 << 11  # for one query, since one thread or warp must cut them


class _Tiles:
    """The scratch memory for scoring some queries a tile at a time, in blocks of up to `size` rows."""

    def __init__(self, device: Device, scoring: Scoring, floats: Array, size: int, decodes: bool) -> None:
        self.device = device
        self.decodes = decodes  # whether the kernel does, so that no block needs scratch memory
        self.scoring = scoring
        count = len(floats)
        self.tile = tile = Tile.on(device.name, count)
        self.groups = -(-count // tile.queries)
        width = self.groups * tile.queries
        padded = device.xp.zeros((width, scoring.padded_dim), FLOAT32)
        padded[:count] = floats
        if device is CPU:  # a thread reads one group's columns, so they follow each other
            self.columns = device.rows((self.groups, scoring.padded_dim, tile.queries), FLOAT32)
            self.columns[...] = padded.reshape(self.groups, tile.queries, -1).swapaxes(1, 2)
            group_bytes, column_bytes, _ = self.columns.strides
        else:  # a warp reads one column of many groups
            self.columns = device.contiguous(padded.T)
            group_bytes = 4 * tile.queries
            column_bytes = 4 * width
        # A float32 sum of n products is off by at most n * 2^-24 of their magnitudes, in any order.
        self.slacks = device.xp.zeros(width, FLOAT32)
        self.slacks[:count] = abs(floats).max(axis=1) * np.float32((2 * scoring.dim + 16) * 2.0**-24)
        self.bars = device.xp.full(width, math.inf, FLOAT32)  # nothing beats those past the last query
        self.bars[:count] = -math.inf
        size = 0 if decodes else size
        self.decoded = device.rows((size + tile.rows, scoring.padded_dim), FLOAT32, zeroed=True)
        self.facts = device.xp.zeros((size + tile.rows, 3), FLOAT32)
        self.transposed = Transposed(
            device.address(self.columns),
            group_bytes,
            column_bytes,
            device.address(self.slacks),
            device.address(self.bars),
        )

    def score(self, block: Block, queries: Queries, buffers: Buffers) -> None:
        device = self.device
        decoded = device.address(self.decoded)
        facts = device.address(self.facts)
        size = 4 * self.scoring.dim * block.size
        if not self.decodes:
            device.launch(decode_kernel(self.scoring), block.size, block, decoded, facts, work=2 * size)
            block = block._replace(address=decoded)
        run = max(ROWS_PER_ITEM[device.name], self.tile.rows)
        device.launch(
            tiles_kernel(self.scoring, self.tile, self.decodes),
            -(-block.size // run) * self.groups,
            block,
            facts,
            queries,
            self.transposed,
            buffers,
            work=4 * size * self.groups,
        )


@dataclass
class Search:
    """A table, and the checked options of one call. All arrays are on `device`."""

    device: Device
    rows: Array
    stored: Format | None  # None if kernels cannot read `rows`, which are then converted a block at a time
    dim: int
    eligible: range  # the rows that may be returned
    padding: int  # one that may not, or -1
    bias: Array | None
    allow: Array | None
    excluded: IdBags  # as `sorted_pairs` gives them
    cosine: bool

    def __post_init__(self) -> None:
        name = self.device.name
        stored = self.stored or Dense.on(name, "float32", 4 * self.dim)
        self.scoring = Scoring(name, self.dim, stored, self.cosine)
        self.float_rows = max(1, _FLOATS[name] // self.dim)  # in a block
        self.no_bias = self.device.xp.empty(0, FLOAT32)
        self.no_mask = self.device.xp.empty(0, np.bool_)

    def best_of_table(self, queries: Array, best: Array) -> None:
        """Fill `best` with the keys of each query's best rows."""
        height = max(1, min(_QUERIES, self.float_rows, _KEYS[self.device.name] // (4 * best.shape[1])))
        for first in range(0, len(queries), height):
            self._walk(self._as_floats(queries[first : first + height]), first, best[first : first + height])

    def _walk(self, floats: Array, first_query: int, best: Array) -> None:
        """Score the rows in order, and cut the buffers after each block.

        The more rows a bar has come from, the fewer of the next ones beat it, so the blocks can grow.
        """
        device = self.device
        count, k = best.shape
        total = len(self.eligible)
        wanted = max(k, min(_MOST_CHEAP_KEYS, _CHEAP_KEYS[device.name] // count))  # new keys from a block
        tolerated = k + k // 2  # a buffer that holds no more is not worth cutting
        room = min(total, max(2 * wanted, _KEYS[device.name] // count))
        capacity = tolerated + room
        buffers = Buffers.empty(device, device.xp.arange(count + 1, dtype=INT64) * capacity, count * capacity)
        queries = self._describe(floats, first_query)

        tiled = count > _FEW_QUERIES and count * total > _FEW_SCORES
        decodes = device is CPU and count <= _SOME_QUERIES and self.dim <= _NARROW_DIM
        largest = self.float_rows if (tiled and not decodes) or self.stored is None else _ROWS
        # A block of `room` rows cannot overflow a buffer. The CPU risks more, since it can look and go back.
        largest = min(largest, total if device is CPU else room)
        score = self._score_stored
        if tiled:
            tiles = _Tiles(device, self.scoring, floats, largest, decodes)
            buffers = buffers._replace(bars=tiles.bars)
            score = tiles.score

        done = 0
        while done < total:
            size = min(max(2 * k, wanted, done * wanted // k), largest, total - done)
            first = self.eligible.start + done
            part = slice(first, first + size)
            rows = self.rows[part] if self.stored else device.contiguous(self.rows[part], FLOAT32)
            counts = buffers.counts.copy() if size > room else None
            score(self._block(rows, first, size, part), queries, buffers)
            if counts is not None and buffers.counts.max() > capacity:
                buffers.counts[:] = counts
                largest = max(room, size // 4)
                continue
            done += size
            cut(device, buffers, best, tolerated if done < total else 0, min(k + wanted, done))

    def _score_stored(self, block: Block, queries: Queries, buffers: Buffers) -> None:
        items = -(-block.size // ROWS_PER_ITEM[self.device.name]) * queries.size
        work = 4 * self.dim * block.size * queries.size
        self.device.launch(stored_rows_kernel(self.scoring), items, block, queries, buffers, work=work)

    def best_of_candidates(self, asked: Array, among: IdBags, best: Array) -> None:
        """Fill `best` with the keys of each query's best candidates, which `sorted_pairs` gave."""
        device = self.device
        total = len(among.ids)
        floats = self._as_floats(asked)
        queries = self._describe(floats, 0)
        buffers = Buffers.empty(device, among.offsets, total)
        step = total if self.stored else self.float_rows
        for first in range(0, total, step):
            ids = among.ids[first : first + step] % queries.pair_stride
            rows = self.rows if self.stored else device.contiguous(self.rows[ids], FLOAT32)
            places = ids if self.stored else device.xp.arange(len(ids), dtype=INT64)
            block = self._block(rows, first, len(ids), ids)
            if len(self.eligible) < len(self.rows):
                eligible = (ids >= self.eligible.start) & (ids < self.eligible.stop)
                block = block._replace(allow=eligible if self.allow is None else eligible & block.allow)
            kernel = candidates_kernel(self.scoring)
            work = 16 * self.dim * len(ids)
            device.launch(kernel, len(ids), block, places, among.ids, queries, buffers, work=work)
        cut(device, buffers, best, 0, total // len(best))

    def _as_floats(self, queries: Array) -> Array:
        """Queries as float32, padded with zeros; for a cosine, of length 1 unless they are all zeros."""
        floats = self.device.xp.zeros((len(queries), self.scoring.padded_dim), FLOAT32)
        floats[:, : self.dim] = self.device.contiguous(queries, FLOAT32)
        if self.cosine:
            largest = abs(floats).max(axis=1, keepdims=True)  # dividing by it keeps the squares in range
            floats /= self.device.xp.where(largest > 0, largest, np.float32(1))
            squares = (floats * floats).sum(axis=1, keepdims=True)
            floats /= self.device.xp.maximum(squares, np.float32(1)) ** np.float32(0.5)
        return floats

    def _describe(self, floats: Array, first: int) -> Queries:
        address = self.device.address(floats)
        return Queries(address, first, len(floats), self.excluded, len(self.rows) + 1, self.padding)

    def _block(self, rows: Array, first: int, size: int, which: slice | Array) -> Block:
        """`rows`, with the bias and mask of the table's rows `which`."""
        bias = self.no_bias if self.bias is None else self.device.contiguous(self.bias[which], FLOAT32)
        allow = self.no_mask if self.allow is None else self.device.contiguous(self.allow[which])
        return Block(self.device.address(rows), first, size, bias, allow)
