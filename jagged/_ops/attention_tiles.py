"""Attention in float32 on the CPU, as small matrix products. `attention_rows` has the plain form.

A bag is cut into spans of at most 256 rows, so most bags are one span. One thread owns one head of a span of
queries against a span of keys: an item. The thread takes the queries a tile of 16 at a time,
and keeps the tile's scores on its stack: a row for each key, and a column for each query. A vector thus
holds one number of every query, and softmax needs no sum across a vector.

A bag of several spans takes as many rounds, each a launch. In round r, the queries of span i meet the keys
of span i - r, wrapping around unless attention is causal. For three spans, the rounds are:

              keys               keys, if causal
    queries   0 2 1    queries   0 . .
              1 0 2              1 0 .
              2 1 0              2 1 0

No two items of a round write the same rows. So threads share a long bag with no atomic additions, and every
sum has the same order at any thread count.

`@item_kernel` stands for `@njit` here. A `@primitive` writes vector instructions into it: see `matrices`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jagged._ops.attention_rows import Problem
from jagged._ops.matrices import Matrix, Variable, filled, loop, multiply, smaller
from jagged.backend.compiler.emitter import Emitter, Vector
from jagged.backend.compiler.primitives import primitive
from jagged.backend.devices import CPU
from jagged.backend.dtypes import FLOAT32, INT64, Array
from jagged.backend.kernels import ItemKernel, item_kernel

_TILE = 16
_SPAN = 256
_ROW_COST = 32  # loading and storing a row takes about as long as attending to this many others
_CHUNKS = 1024  # at most, in a round
_LOWEST = float(np.finfo(np.float32).min)
_NEGLIGIBLE = -64.0  # exp gives 0 below this, because products near underflow are very slow on some CPUs


class _Variant(NamedTuple):
    """What a kernel is compiled for."""

    key_dim: int
    value_dim: int
    softmax: bool


class _Item:
    """A span of queries and a span of keys, as the primitives see them."""

    def __init__(self, m: Emitter, numbers: Sequence[Vector]) -> None:
        self.m = m
        self.head, self.query, self.key, start, end, self.causal, self.scale = numbers
        self.num_queries = smaller(m, end - self.query, _SPAN)
        self.num_keys = smaller(m, end - self.key, _SPAN)
        self.is_first_round = self.query == self.key
        self.has_other_rounds = end - start > _SPAN

    def _rows(self, array: Sequence[Vector], dim: int, first: Vector, count: Vector) -> Matrix:
        address, row_stride, head_stride = array
        return Matrix(self.m, address + first * row_stride + self.head * head_stride, count, dim, row_stride)

    def of_queries(self, array: Sequence[Vector], dim: int) -> Matrix:
        return self._rows(array, dim, self.query, self.num_queries)

    def of_keys(self, array: Sequence[Vector], dim: int) -> Matrix:
        return self._rows(array, dim, self.key, self.num_keys)

    def tiles(self) -> Iterator[_Tile]:
        for first in loop(self.m, self.num_queries, _TILE):
            yield _Tile(self, first)


class _Tile:
    """Up to 16 of an item's queries, and the keys that they see."""

    def __init__(self, item: _Item, first: Vector) -> None:
        m = self.m = item.m
        self.first = first
        self.num_queries = smaller(m, item.num_queries - first, _TILE)
        is_masked = item.is_first_round & (item.causal != 0)
        self.num_keys = m.where(is_masked, first + self.num_queries, item.num_keys)
        positions = m.cast(first, np.int32) + m.constant(range(_TILE), np.int32)
        self._last_key = m.where(is_masked, positions, _SPAN)

    def queries(self, matrix: Matrix) -> Matrix:
        return matrix.part(self.first, self.num_queries)

    def keys(self, matrix: Matrix) -> Matrix:
        return matrix.part(0, self.num_keys)

    def sees(self, key: Vector) -> Vector:
        return self.m.cast(key, np.int32) <= self._last_key

    def transposed(self, matrix: Matrix) -> Matrix:
        """The queries' rows of `matrix` as columns on the stack. The columns past the last query are 0."""
        assert isinstance(matrix.columns, int)
        result = Matrix.on_stack(self.m, matrix.columns, _TILE)
        for _ in self.m.when(self.num_queries < _TILE):
            result.clear()
        self.queries(matrix).copy_to(result.T)
        return result

    def dots(self, of_keys: Matrix, columns: Matrix) -> Matrix:
        """The dot product of every key's row with every query's column, on the stack."""
        result = self.keys(Matrix.on_stack(self.m, _SPAN, _TILE))
        multiply(of_keys, columns, result, add=False)
        return result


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
    small = _exp(m, m.abs(score) * -1.0)  # so that it cannot overflow
    return m.where(score < 0.0, small, 1.0) / (small + 1.0)


def _exponentiate(tile: _Tile, dots: Matrix, scale: Vector, at_least: Vector) -> tuple[Vector, Vector]:
    """Replace the dot products by exp(score - highest). Return each query's highest score, and its sum."""
    m = tile.m
    highest = Variable(at_least)
    for key in loop(m, tile.num_keys):
        dots[key] = score = m.where(tile.sees(key), dots[key] * scale, -math.inf)
        highest.value = m.where(score > highest.value, score, highest.value)
    total = Variable(filled(m, _TILE))
    for key in loop(m, tile.num_keys):
        dots[key] = weight = _exp(m, dots[key] - highest.value)
        total.value += weight
    return highest.value, total.value


def _normalizers_if(tile: _Tile, condition: Vector, normalizers: Matrix) -> tuple[Vector, Vector]:
    """Each query's stored highest score and sum; or else those of no keys at all."""
    highest = Variable(filled(tile.m, _TILE, _LOWEST))
    total = Variable(filled(tile.m, _TILE))
    for _ in tile.m.when(condition):
        stored = tile.transposed(normalizers)
        highest.value = stored[0]
        total.value = stored[1]
    return highest.value, total.value


def _softmax(item: _Item, tile: _Tile, dots: Matrix, out: Matrix, normalizers: Matrix) -> None:
    """Replace the dot products by weights, and shrink what earlier rounds put in `out` to make room."""
    m = tile.m
    is_later_round = item.query != item.key
    old_highest, old_total = _normalizers_if(tile, is_later_round, normalizers)
    highest, total = _exponentiate(tile, dots, item.scale, old_highest)
    old_total *= _exp(m, old_highest - highest)
    total += old_total
    inverse = filled(m, 1, 1.0) / total
    for key in loop(m, tile.num_keys):
        dots[key] *= inverse

    by_query = Matrix.on_stack(m, 3, _TILE)
    by_query[0] = highest
    by_query[1] = total
    by_query[2] = old_total * inverse
    for query in loop(m, tile.num_queries):
        tile.queries(normalizers).write(query, 0, by_query.read(0, query))
        tile.queries(normalizers).write(query, 1, by_query.read(1, query))
        for _ in m.when(is_later_round):
            tile.queries(out).scale_row(query, by_query.read(2, query))


@primitive()
def _forward(m: Emitter, variant: _Variant, /, numbers: Sequence[Vector], arrays: Sequence[Any]) -> None:
    item = _Item(m, numbers)
    q = item.of_queries(arrays[0], variant.key_dim)
    k = item.of_keys(arrays[1], variant.key_dim)
    v = item.of_keys(arrays[2], variant.value_dim)
    out = item.of_queries(arrays[3], variant.value_dim)
    normalizers = item.of_queries(arrays[4], 2)
    for _ in m.when(item.is_first_round):
        out.clear()

    for tile in item.tiles():
        weights = tile.dots(k, tile.transposed(q))
        if variant.softmax:
            _softmax(item, tile, weights, out, normalizers)
        else:
            for key in loop(m, tile.num_keys):
                score = weights[key] * item.scale
                weights[key] = m.where(tile.sees(key), score * _sigmoid(m, score), 0.0)
        multiply(weights.T, tile.keys(v), tile.queries(out), add=True)


@primitive()
def _backward(m: Emitter, variant: _Variant, /, numbers: Sequence[Vector], arrays: Sequence[Any]) -> None:
    item = _Item(m, numbers)
    q = item.of_queries(arrays[0], variant.key_dim)
    k = item.of_keys(arrays[1], variant.key_dim)
    v = item.of_keys(arrays[2], variant.value_dim)
    out = item.of_queries(arrays[3], variant.value_dim)
    normalizers = item.of_queries(arrays[4], 2)
    grad = item.of_queries(arrays[5], variant.value_dim)
    dq = item.of_queries(arrays[6], variant.key_dim)
    dk = item.of_keys(arrays[7], variant.key_dim)
    dv = item.of_keys(arrays[8], variant.value_dim)
    for _ in m.when(item.is_first_round):
        for gradient in (dq, dk, dv):
            gradient.clear()

    for tile in item.tiles():
        upstream = tile.transposed(grad)
        weights = tile.dots(k, tile.transposed(q))
        grads = tile.dots(v, upstream)  # of the weights at first, and then of the dot products
        if variant.softmax:
            # A bag of one span has all its scores here, so only longer bags need the forward pass's results.
            highest, stored_total = _normalizers_if(tile, item.has_other_rounds, normalizers)
            _, total = _exponentiate(tile, weights, item.scale, highest)
            inverse = filled(m, 1, 1.0) / m.where(item.has_other_rounds, stored_total, total)
            mean = Variable(filled(m, _TILE))
            for key in loop(m, tile.num_keys):
                weights[key] *= inverse
                mean.value += weights[key] * grads[key]
            for _ in m.when(item.has_other_rounds):
                # Over all keys, that weighted mean is the dot product of the result and its gradient.
                results = tile.transposed(out)
                mean.value = filled(m, _TILE)
                for column in loop(m, variant.value_dim):
                    mean.value += results[column] * upstream[column]
            for key in loop(m, tile.num_keys):
                grads[key] = weights[key] * (grads[key] - mean.value) * item.scale
        else:
            for key in loop(m, tile.num_keys):
                score = weights[key] * item.scale
                gate = _sigmoid(m, score)
                slope = gate * (score * (1.0 - gate) + 1.0)
                weights[key] = m.where(tile.sees(key), score * gate, 0.0)
                grads[key] = m.where(tile.sees(key), grads[key] * slope * item.scale, 0.0)
        multiply(grads.T, tile.keys(k), tile.queries(dq), add=True)
        multiply(grads, tile.queries(q), tile.keys(dk), add=True)
        multiply(weights, tile.queries(grad), tile.keys(dv), add=True)


@functools.cache
def _kernel(attend: Callable[..., None]) -> ItemKernel:
    @item_kernel
    def attention(
        item: int, lane: int, lanes: int, pairs: Array, cuts: Array, options: Any, arrays: Any
    ) -> None:
        """`pairs` has a row for each pair of spans. A thread takes one head of a chunk of them."""
        heads, causal, scale = options
        chunk = item // heads
        head = item % heads
        for i in range(cuts[chunk], cuts[chunk + 1]):
            attend((head, pairs[i, 0], pairs[i, 1], pairs[i, 2], pairs[i, 3], causal, scale), arrays)

    return attention


def rounds(offsets: np.ndarray, causal: bool, shortest: int = 1) -> Iterator[np.ndarray]:
    """Each round's pairs of spans, as rows of: first query, first key, and the start and end of the bag."""
    offsets = offsets.astype(INT64, copy=False)
    lengths = offsets[1:] - offsets[:-1]
    counts = np.where(lengths >= shortest, (lengths + _SPAN - 1) // _SPAN, 0)
    bags = np.repeat(np.arange(len(counts)), counts)
    spans = np.arange(len(bags)) - (np.cumsum(counts) - counts)[bags]
    distance = 0
    while len(bags):
        starts = offsets[bags]
        keys = starts + (spans - distance) % counts[bags] * _SPAN
        yield np.stack([starts + spans * _SPAN, keys, starts, offsets[bags + 1]], axis=1)
        distance += 1
        goes_on = spans >= distance if causal else counts[bags] > distance
        bags = bags[goes_on]
        spans = spans[goes_on]


def _run(step: Callable[..., Any], problem: Problem, others: Sequence[Array], shortest: int = 1) -> None:
    """Run `step` on the bags of at least `shortest` rows. Its arrays are q, k, v and the `others`."""
    _, heads, key_dim = problem.q.shape
    value_dim = problem.v.shape[2]
    kernel = _kernel(step(_Variant(key_dim, value_dim, problem.softmax)))
    options = (heads, int(problem.causal), np.float32(problem.scale))
    arrays = tuple((CPU.address(x), *x.strides[:2]) for x in (problem.q, problem.k, problem.v, *others))
    for pairs in rounds(problem.offsets, problem.causal, shortest):
        # Chunks have equal costs, since a few long bags can be most of the work.
        sizes = np.minimum(pairs[:, 3:] - pairs[:, :2], _SPAN)
        costs = np.cumsum(sizes[:, 0] * (sizes[:, 1] + _ROW_COST))
        chunks = min(len(pairs), _CHUNKS)
        cuts = np.searchsorted(costs, np.arange(chunks + 1) * costs[-1] // chunks, "right")
        # A core multiplies about two pairs of numbers in the time that it takes to move a byte.
        work = int(costs[-1]) * heads * (key_dim + value_dim) // 2
        CPU.launch(kernel, chunks * heads, pairs, cuts, options, arrays, work=work)


def forward(problem: Problem, out: Array, normalizers: Array) -> None:
    """Fill `out`, and for softmax `normalizers`."""
    _run(_forward, problem, (out, normalizers))


def backward(
    problem: Problem, grad: Array, saved: Sequence[Array] | None, gradients: Sequence[Array]
) -> None:
    """Fill dq, dk and dv. `saved` is what `forward` filled, if the caller still has it."""
    if saved is None and problem.softmax and np.diff(problem.offsets).max() > _SPAN:
        saved = (np.empty(grad.shape, FLOAT32), np.empty(problem.normalizers_shape, FLOAT32))
        _run(_forward, problem, saved, shortest=_SPAN + 1)
    elif saved is None:
        saved = (grad, grad)  # the kernel reads neither
    _run(_backward, problem, (*saved, grad, *gradients))
