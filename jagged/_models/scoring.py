"""The kernels that score rows, and append those that beat a query's bar to its buffer.

With few queries, reading the rows is the work, so a thread scores each row as it is stored. With many,
multiplying is the work. A block of rows is then decoded once, and a thread bounds a whole tile of scores in
its registers; only the pairs that may beat a bar are scored. For a few dozen queries a CPU thread
decodes its own rows as it goes. All ways give the same bits.

A row's number is its place in the table, or among all queries' candidates. Kernels get the rows of a block,
whose first has the number `first`.
"""

import functools
from typing import NamedTuple

import numpy as np

from jagged._models.bags_of_ids import IdBags, first_above
from jagged._models.score_rows import (
    Scoring,
    Tile,
    address_of,
    bound_tile,
    decode_row,
    element,
    scratch,
    similarities,
    similarity,
)
from jagged._models.selection import Buffers, append
from jagged._ops.layout import span
from jagged.backend.dtypes import Array
from jagged.backend.kernels import ItemKernel, inline, item_kernel
from jagged.backend.rows import prefetch_row

ROWS_PER_ITEM = {"cpu": 96, "cuda": 1}  # a CPU keeps them in its cache; a GPU wants many threads
_ROWS_TOGETHER = 2
_ROWS_AHEAD = 16  # how far the CPU prefetches
_BANNED = np.float32(-np.inf)
_NO_BIAS = np.float32(0)


class Block(NamedTuple):
    """Rows in memory. An array that is empty stands for no bias, or for no mask."""

    address: int
    first: int
    size: int
    bias: Array
    allow: Array


class Queries(NamedTuple):
    """Float32 queries in memory, and what they must not get."""

    address: int
    first: int  # among all queries of the call
    size: int
    excluded: IdBags  # as `sorted_pairs` gives them
    pair_stride: int
    padding: int  # a row that no query gets, or -1


class Transposed(NamedTuple):
    """The addresses that `bound_tile` reads, other than those of the rows."""

    columns: int
    group_bytes: int  # from the queries of one tile to those of the next
    column_bytes: int
    slacks: int
    bars: int


@inline
def _bias_of(block: Block, i: int) -> np.float32:
    """The bias of the block's row i. For a row that is not allowed it is -inf, which beats no bar."""
    bias = block.bias[np.uint64(i)] if len(block.bias) else _NO_BIAS
    return _BANNED if len(block.allow) and not block.allow[np.uint64(i)] else bias


@inline
def _offer(queries: Queries, buffers: Buffers, query: int, row: int, score: float, number: int) -> None:
    pairs = queries.excluded.ids
    if len(pairs):
        pair = (queries.first + query) * queries.pair_stride + row
        start, end = span(queries.excluded.offsets, queries.first + query, len(pairs))
        place = first_above(pairs, start, end, pair, 0)
        if place > start and pairs[place - 1] == pair:
            return
    if row != queries.padding:
        append(buffers, query, score, number)


@functools.cache
def stored_rows_kernel(scoring: Scoring) -> ItemKernel:
    row_bytes = scoring.stored.row_bytes(scoring.dim)
    query_bytes = 4 * scoring.padded_dim
    run = ROWS_PER_ITEM[scoring.device]
    together = min(run, _ROWS_TOGETHER)
    new_found = scratch(run)
    find = similarities(scoring, together)
    element_of = element()

    @item_kernel
    def score_stored_rows(
        item: int, lane: int, lanes: int, block: Block, queries: Queries, buffers: Buffers
    ) -> None:
        """An item is a run of rows for one query."""
        query = item % queries.size
        first = item // queries.size * run
        stop = min(first + run, block.size)
        query_at = queries.address + query * query_bytes
        last_at = block.address + (stop - 1) * row_bytes
        found = new_found()
        for i in range(first, stop, together):
            find(found, i - first, query_at, block.address + i * row_bytes, last_at)
        bar = buffers.bars[query]
        for i in range(first, stop):
            score = element_of(found, i - first) + _bias_of(block, i)
            if score > bar:  # which NaN never is
                _offer(queries, buffers, query, block.first + i, score, block.first + i)

    return score_stored_rows


@functools.cache
def decode_kernel(scoring: Scoring) -> ItemKernel:
    decode = decode_row(scoring)
    row_bytes = scoring.stored.row_bytes(scoring.dim)
    float_bytes = 4 * scoring.padded_dim
    prefetch = prefetch_row(row_bytes)

    @item_kernel
    def decode_rows(i: int, lane: int, lanes: int, block: Block, decoded: int, facts: int) -> None:
        prefetch(block.address + (i + _ROWS_AHEAD) * row_bytes)
        decode(block.address + i * row_bytes, decoded + i * float_bytes, facts + 12 * i, _bias_of(block, i))

    return decode_rows


@functools.cache
def tiles_kernel(scoring: Scoring, tile: Tile, decodes: bool) -> ItemKernel:
    """If it `decodes`, its block holds stored rows, and each thread decodes its run onto its own stack."""
    tile_rows = tile.rows
    tile_queries = tile.queries
    run = max(ROWS_PER_ITEM[scoring.device], tile_rows)
    row_bytes = 4 * scoring.padded_dim
    stored_bytes = scoring.stored.row_bytes(scoring.dim)
    new_floats = scratch(run * (scoring.padded_dim + 3))
    address_of_floats = address_of()
    decode = decode_row(scoring)
    prefetch = prefetch_row(stored_bytes)
    new_hopes = scratch(tile_queries)
    bound = bound_tile(scoring, tile)
    similarity_of = similarity(scoring, scoring.floats)
    element_of = element()

    @item_kernel
    def score_tiles(
        item: int,
        lane: int,
        lanes: int,
        block: Block,
        facts: int,
        queries: Queries,
        transposed: Transposed,
        buffers: Buffers,
    ) -> None:
        """An item is a run of decoded rows for the queries of one tile."""
        groups = (queries.size + tile_queries - 1) // tile_queries
        group = item % groups
        first_query = group * tile_queries
        first_row = item // groups * run
        stop = min(first_row + run, block.size)
        rows = block.address
        if decodes:
            own = address_of_floats(new_floats())
            rows = own - first_row * row_bytes
            facts = own + run * row_bytes - 12 * first_row
            for row in range(first_row, stop):
                stored = block.address + row * stored_bytes
                prefetch(stored + _ROWS_AHEAD * stored_bytes)
                decode(stored, rows + row * row_bytes, facts + 12 * row, _bias_of(block, row))

        hopes = new_hopes()
        for first in range(first_row, stop, tile_rows):
            if not bound(
                hopes,
                rows + first * row_bytes,
                facts + 12 * first,
                transposed.columns + group * transposed.group_bytes,
                transposed.column_bytes,
                transposed.slacks + 4 * first_query,
                transposed.bars + 4 * first_query,
            ):
                continue
            for query in range(first_query, min(first_query + tile_queries, queries.size)):
                bits = int(element_of(hopes, query - first_query))
                i = first
                while bits and i < block.size:
                    if bits & 1:
                        query_at = queries.address + query * row_bytes
                        score = similarity_of(query_at, rows + i * row_bytes) + _bias_of(block, i)
                        if score > buffers.bars[query]:
                            _offer(queries, buffers, query, block.first + i, score, block.first + i)
                    bits >>= 1
                    i += 1

    return score_tiles


@functools.cache
def candidates_kernel(scoring: Scoring) -> ItemKernel:
    similarity_of = similarity(scoring, scoring.stored)
    row_bytes = scoring.stored.row_bytes(scoring.dim)
    query_bytes = 4 * scoring.padded_dim
    prefetch = prefetch_row(row_bytes)

    @item_kernel
    def score_candidates(
        i: int,
        lane: int,
        lanes: int,
        block: Block,
        places: Array,
        pairs: Array,
        queries: Queries,
        buffers: Buffers,
    ) -> None:
        """An item is a candidate: one of the sorted `pairs`. Its row lies at `places[i]` in the block."""
        prefetch(block.address + int(places[min(i + _ROWS_AHEAD, block.size - 1)]) * row_bytes)
        number = block.first + i
        pair = int(pairs[number])
        query = pair // queries.pair_stride
        if (number == 0 or pairs[number - 1] != pair) and 0 <= query < queries.size:
            row_at = block.address + int(places[i]) * row_bytes
            score = similarity_of(queries.address + query * query_bytes, row_at) + _bias_of(block, i)
            if score > _BANNED:
                _offer(queries, buffers, query, pair - query * queries.pair_stride, score, number)

    return score_candidates
