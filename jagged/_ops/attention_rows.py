"""Attention for one row at a time: the algorithm in its plain form, which GPUs and float64 use.

No matrix of scores is ever stored. There are three passes, and in each a row only writes its own result,
so there are no atomic additions, and every sum has a fixed order:

1. `forward` holds a query, and walks over the keys that it sees.
2. `query_gradient` does the same walk, computing the weights again from the query's normalizers.
3. `key_gradient` holds a key and its value, and walks over the queries that see them.

The passes are `@inline` functions, which `attention_launch` makes into `@njit` and `@cuda.jit` kernels.
On a GPU, a small group of lanes owns one head of one row, and each lane keeps 16 of its columns in
registers. The groups of a warp, and the warps of a block, own consecutive rows. They walk in step, so one
load of a key serves them all. On the CPU one thread owns the row.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jagged.backend import rows
from jagged.backend.compiler.emitter import Buffer, Emitter, Vector
from jagged.backend.compiler.primitives import primitive
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import inline
from jagged.backend.rows import Row, RowShape

Place = tuple[int, int, int, int]  # the row, its head, and the start and end of its bag
Options = tuple[int, int, float]  # the number of heads, whether attention is causal, and the scale
StoredRow = tuple[Array, int]  # a flat array, and where the row starts in it
Source = Any  # an `(N, heads, dim)` array, in the form that its `RowOperations` take


class Passes(NamedTuple):
    """Each takes `(place, lane, options, sources, normalizers, means)`.

    A query's two `normalizers` are its highest score, and 1 / sum(exp(score - highest)). They are its
    log-sum-exp in two parts, since one number would lose the sum beside a large score.
    Its entry of `means` is the weighted mean of its weights' gradients. Only softmax uses either.
    """

    forward: Callable[..., None]
    query_gradient: Callable[..., None]
    key_gradient: Callable[..., None]


class RowOperations(NamedTuple):
    """What the passes do with rows of one dim. `index` is `row * heads + head`."""

    load: Callable[..., Any]  # (source, index) -> row
    zeros: Callable[..., Any]  # (target, index) -> a row of zeros, which is later stored there
    dot: Callable[..., Any]  # (row, source, index) -> their dot product
    add: Callable[..., Any]  # (row, source, index, weight): row += weight * source[index]
    multiply: Callable[..., Any]  # (row, factor): row *= factor
    store: Callable[..., Any]  # (row, target, index)


@functools.cache
def rows_in_memory(dim: int) -> RowOperations:
    """For any dtype and dim. A source is a flat array, and a row stays where it is."""

    @inline
    def load(source: Array, index: int) -> StoredRow:
        return source, index * dim

    @inline
    def zeros(target: Array, index: int) -> StoredRow:
        for column in range(dim):
            target[index * dim + column] = 0
        return target, index * dim

    @inline
    def dot(row: StoredRow, source: Array, index: int) -> float:
        array, first = row
        total = array[first] * source[index * dim]
        for column in range(1, dim):
            total += array[np.uint64(first + column)] * source[np.uint64(index * dim + column)]
        return total

    @inline
    def add(row: StoredRow, source: Array, index: int, weight: float) -> None:
        array, first = row
        for column in range(dim):  # unsigned indices spare Numba's check for negative ones
            array[np.uint64(first + column)] += weight * source[np.uint64(index * dim + column)]

    @inline
    def multiply(row: StoredRow, factor: float) -> None:
        array, first = row
        for column in range(dim):
            array[first + column] *= factor

    @inline
    def store(row: StoredRow, target: Array, index: int) -> None:
        """The row is already there."""

    return RowOperations(load, zeros, dot, add, multiply, store)


@primitive()
def _multiply_row(m: Emitter, shape: RowShape, /, row: Buffer, factor: Vector) -> None:
    for piece in shape.pieces(m):
        m.write(row, piece.slot, m.read(row, piece.slot, piece.width) * factor)


@functools.cache
def rows_in_registers(shape: RowShape, layout: Dense) -> RowOperations:
    """For float32. A source is an address, and a row is shared among `shape.lanes` threads."""
    row_bytes = layout.row_bytes(shape.dim)
    one = np.float32(1)
    new_row = rows.new_row(shape)
    add_row = rows.add_row(shape, layout)
    dot_row = rows.dot_row(shape, layout)
    store_row = rows.store_row(shape, layout)

    @inline
    def load(source: int, index: int) -> Row:
        row = new_row()
        add_row(row, source + index * row_bytes, one)
        return row

    @inline
    def zeros(target: int, index: int) -> Row:
        return new_row()

    @inline
    def dot(row: Row, source: int, index: int) -> float:
        return dot_row(row, source + index * row_bytes)

    @inline
    def add(row: Row, source: int, index: int, weight: float) -> None:
        add_row(row, source + index * row_bytes, weight)

    @inline
    def store(row: Row, target: int, index: int) -> None:
        store_row(row, target + index * row_bytes)

    return RowOperations(load, zeros, dot, add, _multiply_row(shape), store)


@functools.cache
def row_passes(keys: RowOperations, values: RowOperations, dtype: np.dtype, softmax: bool) -> Passes:
    """`keys` handles the rows of q and k, and `values` those of v and the result."""
    load_key, zero_key, dot_key, add_key, multiply_key, store_key = keys
    load_value, zero_value, dot_value, add_value, multiply_value, store_value = values
    zero = dtype.type(0)
    one = dtype.type(1)
    lowest = np.finfo(dtype).min

    @inline
    def sigmoid(score: float) -> float:
        small = math.exp(-abs(score))  # so that it cannot overflow
        return (small if score < zero else one) / (one + small)

    @inline
    def normalizers_of(query: int, normalizers: Array) -> tuple[float, float]:
        if softmax:
            return normalizers[2 * query], normalizers[2 * query + 1]
        return zero, zero

    @inline
    def weigh(
        score: float, weight_grad: float, highest: float, inverse: float, mean: float
    ) -> tuple[float, float]:
        """The weight that a query gives to a key, and the gradient of their score."""
        if softmax:
            weight = math.exp(score - highest) * inverse
            return weight, weight * (weight_grad - mean)
        gate = sigmoid(score)
        return score * gate, weight_grad * gate * (one + score * (one - gate))

    @inline
    def forward(
        place: Place, lane: int, options: Options, sources: Source, normalizers: Array, means: Array
    ) -> None:
        row, head, start, end = place
        heads, causal, scale = options
        q, k, v, out = sources
        own = row * heads + head
        query = load_key(q, own)
        result = zero_value(out, own)
        highest = lowest
        total = zero
        for other in range(start, row + 1 if causal else end):
            key = other * heads + head
            score = dot_key(query, k, key) * scale
            if softmax:
                if score > highest:  # the sums so far were relative to the old highest score
                    shrink = math.exp(highest - score)
                    multiply_value(result, shrink)
                    total *= shrink
                    highest = score
                weight = math.exp(score - highest)
                total += weight
            else:
                weight = score * sigmoid(score)
            add_value(result, v, key, weight)
        if softmax:
            multiply_value(result, one / total)
            if lane == 0:
                normalizers[2 * own] = highest
                normalizers[2 * own + 1] = one / total
        store_value(result, out, own)

    @inline
    def query_gradient(
        place: Place, lane: int, options: Options, sources: Source, normalizers: Array, means: Array
    ) -> None:
        row, head, start, end = place
        heads, causal, scale = options
        q, k, v, grad, out, dq = sources
        own = row * heads + head
        query = load_key(q, own)
        upstream = load_value(grad, own)
        result = zero_key(dq, own)
        highest, inverse = normalizers_of(own, normalizers)
        mean = dot_value(upstream, out, own) if softmax else zero
        if softmax and lane == 0:
            means[own] = mean
        for other in range(start, row + 1 if causal else end):
            key = other * heads + head
            score = dot_key(query, k, key) * scale
            _, score_grad = weigh(score, dot_value(upstream, v, key), highest, inverse, mean)
            add_key(result, k, key, score_grad)
        multiply_key(result, scale)
        store_key(result, dq, own)

    @inline
    def key_gradient(
        place: Place, lane: int, options: Options, sources: Source, normalizers: Array, means: Array
    ) -> None:
        row, head, start, end = place
        heads, causal, scale = options
        q, k, v, grad, dk, dv = sources
        own = row * heads + head
        key = load_key(k, own)
        value = load_value(v, own)
        key_grad = zero_key(dk, own)
        value_grad = zero_value(dv, own)
        # The walk goes backwards, so that the keys of a warp all start at the same query.
        for other in range(end - 1, (row if causal else start) - 1, -1):
            query = other * heads + head
            highest, inverse = normalizers_of(query, normalizers)
            mean = means[query] if softmax else zero
            score = dot_key(key, q, query) * scale
            weight, score_grad = weigh(score, dot_value(value, grad, query), highest, inverse, mean)
            add_key(key_grad, q, query, score_grad)
            add_value(value_grad, grad, query, weight)
        multiply_key(key_grad, scale)
        store_key(key_grad, dk, own)
        store_value(value_grad, dv, own)

    return Passes(forward, query_gradient, key_gradient)
