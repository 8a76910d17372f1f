"""The three passes of `attention_rows` for float32 on the CPU, a tile of rows at a time.

A thread owns a tile: one head of as many consecutive rows as a vector has elements. It holds the tile
transposed, so that a vector is one column, and element i of every vector belongs to row i. The rows then
walk over the bag together, as the lanes of a warp do on a GPU. Each number of a key is loaded once for all
the tile's queries, and softmax needs no sum across a vector. The walk takes a block of 8 rows a step,
because 8 independent sums keep the multipliers busy.

The passes are `@primitive`s: Python that runs once, inside `@njit`, and writes vector instructions. So a
`for` over a list or a `range` is unrolled, and one over `m.loop` or `_blocks` is a loop in the kernel.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jagged._ops.attention_rows import Passes
from jagged.backend.compiler.emitter import Buffer, Emitter, Vector
from jagged.backend.compiler.numba_internals import for_range
from jagged.backend.compiler.primitives import CPU_VECTOR_WIDTH, primitive

TILE = CPU_VECTOR_WIDTH
_BLOCK = 8
_LOWEST = float(np.finfo(np.float32).min)
_NEGLIGIBLE = -64.0  # exp gives 0 below this, because products near underflow are very slow on some CPUs

Vectors = Sequence[Vector]


class _Variant(NamedTuple):
    """What a pass is compiled for."""

    key_dim: int
    value_dim: int
    softmax: bool


def _exp(m: Emitter, x: Vector) -> Vector:
    """exp(x) for x <= 0, as 2**n * exp(r) with a small r. The C library's takes one number at a time."""
    # A float32 of this size has no fraction, so the sum is rounded, and its low bits hold n + 127.
    rounder = 1.5 * 2**23 + 127
    rounded = m.multiply_add(x, m.constant(1 / math.log(2), np.float32), m.constant(rounder, np.float32))
    power_of_two = (rounded.view(np.int32) << 23).view(np.float32)
    r = m.multiply_add(rounded - rounder, m.constant(-math.log(2), np.float32), x)
    series = m.constant(1 / math.factorial(6), np.float32)
    for degree in reversed(range(6)):
        series = m.multiply_add(series, r, m.constant(1 / math.factorial(degree), np.float32))
    return m.where(x < _NEGLIGIBLE, 0.0, series * power_of_two)


def _sigmoid(m: Emitter, score: Vector) -> Vector:
    small = _exp(m, m.abs(score) * -1.0)
    return m.where(score < 0.0, small, 1.0) / (small + 1.0)


def _weigh(m: Emitter, score: Vector, weight_grad: Vector, of_query: Vectors) -> tuple[Vector, Vector]:
    """The weights, and their scores' gradients. `of_query` is the normalizers and mean; empty for SiLU."""
    if of_query:
        highest, inverse, mean = of_query
        weight = _exp(m, score - highest) * inverse
        return weight, weight * (weight_grad - mean)
    gate = _sigmoid(m, score)
    return score * gate, weight_grad * gate * (score * (1.0 - gate) + 1.0)


def _transposed(m: Emitter, square: Vectors) -> Vectors:
    """A square of `TILE` vectors, transposed by interleaving its two halves log2(TILE) times."""
    half = TILE // 2
    is_even = m.constant([i % 2 == 0 for i in range(TILE)], bool)
    low = [i // 2 for i in range(TILE)]
    high = [half + i // 2 for i in range(TILE)]
    for _ in range(TILE.bit_length() - 1):
        square = [
            m.where(is_even, m.take(upper, part), m.take(lower, part))
            for upper, lower in zip(square[:half], square[half:])
            for part in (low, high)
        ]
    return square


def _blocks(m: Emitter, begin: Vector, end: Vector) -> Iterator[Vectors]:
    """A loop in the kernel from `begin` to `end`. It gives the positions of each block's rows."""
    count = (end - begin + (_BLOCK - 1)) >> (_BLOCK.bit_length() - 1)
    with for_range(m.builder, count.value) as loop:
        first = begin + Vector(m, loop.index, np.int64) * _BLOCK
        yield [first + i for i in range(_BLOCK)]


class _Columns:
    """Vectors on the stack: the columns of a tile, or other values that a loop changes."""

    def __init__(self, m: Emitter, count: int, initial: float | None = None) -> None:
        self.m = m
        self.buffer: Buffer = m.buffer(count * TILE)
        if initial is not None:
            for column in m.loop(count) if count > _BLOCK else range(count):
                self[column] = m.constant([initial] * TILE, np.float32)

    def __getitem__(self, column: Vector | int) -> Vector:
        return self.m.read(self.buffer, column * TILE, TILE)

    def __setitem__(self, column: Vector | int, value: Vector) -> None:
        self.m.write(self.buffer, column * TILE, value)


class _Tile:
    """Where a tile lies. Positions count from the start of its bag.

    A position past the bag's end stands for the bag's last row. A short tile thus repeats that row's work,
    and stores the same result again, which takes no branch and touches no other bag.
    """

    def __init__(self, m: Emitter, place: Vectors, causal: Vector) -> None:
        self.m = m
        row, self.head, self.start, end = place
        self.length = end - self.start
        self.first = row - self.start
        self.positions = [self.first + i for i in range(TILE)]
        self.is_causal = causal != 0

        last = m.cast(self.length - 1, np.int32)
        own = m.cast(self.first, np.int32) + m.constant(range(TILE), np.int32)
        own = m.where(own < last, own, last)
        self._last_key = m.where(self.is_causal, own, last)
        self._first_query = m.where(self.is_causal, own, 0)

    def inside(self, position: Vector) -> Vector:
        return self.m.where(position < self.length, position, self.length - 1)

    def key_blocks(self) -> Iterator[Vectors]:
        """The keys that any of the tile's queries sees."""
        end = self.m.where(self.is_causal, self.inside(self.positions[-1]) + 1, self.length)
        return _blocks(self.m, self.m.constant(0, np.int64), end)

    def query_blocks(self) -> Iterator[Vectors]:
        """The queries that see any of the tile's keys."""
        return _blocks(self.m, self.m.where(self.is_causal, self.first, 0), self.length)

    def sees(self, key: Vector) -> Vector:
        return self.m.cast(key, np.int32) <= self._last_key

    def is_seen_by(self, query: Vector) -> Vector:
        return (self.m.cast(query, np.int32) >= self._first_query) & (query < self.length)


class _Matrix:
    """The rows of one head of one bag. `source` is an address, and the bytes between rows and heads."""

    def __init__(self, tile: _Tile, source: Vectors, dim: int) -> None:
        self.m = tile.m
        self.tile = tile
        self.dim = dim
        address, self.row_stride, head_stride = source
        self.origin = address + tile.start * self.row_stride + tile.head * head_stride

    def _addresses(self, positions: Vectors) -> Vectors:
        return [self.origin + self.tile.inside(position) * self.row_stride for position in positions]

    def _number(self, address: Vector, column: Vector | int) -> Vector:
        return self.m.load(address + column * 4, np.float32, 1, 4)

    def _squares(self) -> Iterator[tuple[Vector | int, int]]:
        """The first column and the width of each piece that is transposed at once."""
        whole, rest = divmod(self.dim, TILE)
        if whole:
            for square in self.m.loop(whole):
                yield square * TILE, TILE
        if rest:
            yield whole * TILE, rest

    def numbers(self, position: Vector) -> Vectors:
        """The few numbers in one row."""
        (address,) = self._addresses([position])
        return [self._number(address, column) for column in range(self.dim)]

    def load(self) -> _Columns:
        """The tile's own rows, transposed."""
        m = self.m
        columns = _Columns(m, self.dim)
        addresses = self._addresses(self.tile.positions)
        for first, width in self._squares():
            pieces = [m.load(address + first * 4, np.float32, width, 4) for address in addresses]
            square = _transposed(m, [m.take(piece, [i % width for i in range(TILE)]) for piece in pieces])
            for i in range(width):
                columns[first + i] = square[i]
        return columns

    def store(self, columns: _Columns, factor: Vector | float = 1.0) -> None:
        """Write `columns * factor` to the tile's own rows."""
        m = self.m
        addresses = self._addresses(self.tile.positions)
        for first, width in self._squares():
            square = _transposed(m, [columns[first + i % width] * factor for i in range(TILE)])
            for address, piece in zip(addresses, square):
                m.store(address + first * 4, m.take(piece, range(width)), 4)

    def dots(self, block: Vectors, columns: _Columns) -> Vectors:
        """For each row of the block, its dot products with the rows that `columns` holds."""
        sums = _Columns(self.m, _BLOCK, 0.0)
        addresses = self._addresses(block)
        for column in self.m.loop(self.dim):
            held = columns[column]
            for i, address in enumerate(addresses):
                sums[i] = self.m.multiply_add(self._number(address, column), held, sums[i])
        return [sums[i] for i in range(_BLOCK)]

    def add(self, block: Vectors, weights: Vectors, columns: _Columns, shrink: Any = 1.0) -> None:
        """Multiply the rows that `columns` holds by `shrink`, and add the block's rows, weighted."""
        addresses = self._addresses(block)
        for column in self.m.loop(self.dim):
            # The block is summed apart, so that a long bag loses fewer digits.
            part = self._number(addresses[0], column) * weights[0]
            for address, weight in zip(addresses[1:], weights[1:]):
                part = self.m.multiply_add(self._number(address, column), weight, part)
            columns[column] = self.m.multiply_add(columns[column], shrink, part)


@primitive()
def _forward(
    m: Emitter,
    variant: _Variant,
    /,
    place: Vectors,
    lane: Vector,
    options: Vectors,
    sources: Sequence[Vectors],
    normalizers: Vectors,
    means: Vectors,
) -> None:
    key_dim, value_dim, softmax = variant
    _, causal, scale = options
    tile = _Tile(m, place, causal)
    dims = (key_dim, key_dim, value_dim, value_dim)
    q, k, v, out = (_Matrix(tile, source, dim) for source, dim in zip(sources, dims))
    queries = q.load()
    results = _Columns(m, value_dim, 0.0)

    if not softmax:
        for block in tile.key_blocks():
            scores = [dot * scale for dot in k.dots(block, queries)]
            weights = [m.where(tile.sees(key), x * _sigmoid(m, x), 0.0) for key, x in zip(block, scores)]
            v.add(block, weights, results)
        out.store(results)
        return

    running = _Columns(m, 2, _LOWEST)  # the highest score so far, and the sum of the weights
    running[1] = m.constant([0] * TILE, np.float32)
    for block in tile.key_blocks():
        dots = k.dots(block, queries)
        scores = [m.where(tile.sees(key), dot * scale, -math.inf) for key, dot in zip(block, dots)]
        highest = running[0]
        for score in scores:
            highest = m.where(score > highest, score, highest)
        shrink = _exp(m, running[0] - highest)
        weights = [_exp(m, score - highest) for score in scores]
        running[0] = highest
        running[1] = running[1] * shrink + sum(weights[1:], weights[0])
        v.add(block, weights, results, shrink)
    running[1] = m.constant(1, np.float32) / running[1]
    out.store(results, running[1])
    _Matrix(tile, normalizers, 2).store(running)


@primitive()
def _query_gradient(
    m: Emitter,
    variant: _Variant,
    /,
    place: Vectors,
    lane: Vector,
    options: Vectors,
    sources: Sequence[Vectors],
    normalizers: Vectors,
    means: Vectors,
) -> None:
    key_dim, value_dim, softmax = variant
    _, causal, scale = options
    tile = _Tile(m, place, causal)
    dims = (key_dim, key_dim, value_dim, value_dim, value_dim, key_dim)
    q, k, v, grad, out, dq = (_Matrix(tile, source, dim) for source, dim in zip(sources, dims))
    queries = q.load()
    upstream = grad.load()

    of_query = []
    if softmax:
        outputs = out.load()
        mean = _Columns(m, 1, 0.0)
        for column in m.loop(value_dim):
            mean[0] = m.multiply_add(outputs[column], upstream[column], mean[0])
        _Matrix(tile, means, 1).store(mean)
        saved = _Matrix(tile, normalizers, 2).load()
        of_query = [saved[0], saved[1], mean[0]]

    results = _Columns(m, key_dim, 0.0)
    for block in tile.key_blocks():
        score_grads = []
        for key, dot, weight_grad in zip(block, k.dots(block, queries), v.dots(block, upstream)):
            _, score_grad = _weigh(m, dot * scale, weight_grad, of_query)
            score_grads.append(m.where(tile.sees(key), score_grad, 0.0))
        k.add(block, score_grads, results)
    dq.store(results, scale)


@primitive()
def _key_gradient(
    m: Emitter,
    variant: _Variant,
    /,
    place: Vectors,
    lane: Vector,
    options: Vectors,
    sources: Sequence[Vectors],
    normalizers: Vectors,
    means: Vectors,
) -> None:
    key_dim, value_dim, softmax = variant
    _, causal, scale = options
    tile = _Tile(m, place, causal)
    dims = (key_dim, key_dim, value_dim, value_dim, key_dim, value_dim)
    q, k, v, grad, dk, dv = (_Matrix(tile, source, dim) for source, dim in zip(sources, dims))
    saved = [_Matrix(tile, normalizers, 2), _Matrix(tile, means, 1)] if softmax else []
    keys = k.load()
    values = v.load()

    key_grads = _Columns(m, key_dim, 0.0)
    value_grads = _Columns(m, value_dim, 0.0)
    for block in tile.query_blocks():
        weights = []
        score_grads = []
        for query, dot, weight_grad in zip(block, q.dots(block, keys), grad.dots(block, values)):
            of_query = [number for matrix in saved for number in matrix.numbers(query)]
            weight, score_grad = _weigh(m, dot * scale, weight_grad, of_query)
            weights.append(m.where(tile.is_seen_by(query), weight, 0.0))
            score_grads.append(m.where(tile.is_seen_by(query), score_grad, 0.0))
        q.add(block, score_grads, key_grads)
        grad.add(block, weights, value_grads)
    dk.store(key_grads, scale)
    dv.store(value_grads)


@functools.cache
def tile_passes(key_dim: int, value_dim: int, softmax: bool) -> Passes:
    """The passes for these dims. Each of their arrays is an address and two strides."""
    variant = _Variant(key_dim, value_dim, softmax)
    return Passes(_forward(variant), _query_gradient(variant), _key_gradient(variant))
