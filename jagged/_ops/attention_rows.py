"""Attention for one row at a time: the algorithm in its plain form, which GPUs and float64 use.

No matrix of scores is ever stored. There are three passes, and in each a row only writes its own result,
so there are no atomic additions, and every sum has a fixed order:

1. `attend` holds a query, and walks over the keys that it sees.
2. `query_gradient` does the same walk, computing the weights again from the query's normalizers.
3. `key_gradient` holds a key and its value, and walks over the queries that see them.

`@item_kernel` stands for `@njit` on the CPU and `@cuda.jit` on a GPU. An item is one head of one row, and not
a bag, since one long bag can be most of the work. On a GPU a small group of lanes owns an item, and each
lane keeps up to 32 of its columns in registers. The groups of a warp, and the warps of a block, own
consecutive rows. They walk in step, so one load of a key serves them all. On the CPU a thread owns an item.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jagged._ops.layout import last_at_most, span
from jagged.backend import rows
from jagged.backend.compiler.emitter import Buffer, Emitter, Vector
from jagged.backend.compiler.primitives import ROW, primitive
from jagged.backend.devices import Device
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, inline, item_kernel, lanes_for
from jagged.backend.rows import Row, RowShape

WIDEST = 1024  # longer rows fit neither a warp's registers nor, as a tile, a thread's stack
_FLOATS_PER_LANE = 32  # the last pass holds six rows, which then just fit a thread's 255 registers

Batch = tuple[Array, int, int, int, float]  # the offsets, the rows, the heads, 1 if causal, and the scale
StoredRow = tuple[Array, int]  # a flat array, and where the row starts in it
Sources = Any  # a tuple of `(N, heads, dim)` arrays, in the form that their `RowOperations` take


class Problem(NamedTuple):
    """A call's checked arguments. q, k and v have one dtype, and their last axes are contiguous."""

    device: Device
    q: Array
    k: Array
    v: Array
    offsets: Array
    causal: bool
    scale: float
    softmax: bool

    @property
    def normalizers_shape(self) -> tuple[int, int, int]:
        """Softmax keeps two numbers for each query: its highest score, and sum(exp(score - highest)).

        They are its log-sum-exp in two parts, since one number would lose the sum beside a large score.
        """
        rows, heads, _ = self.q.shape
        return rows, heads, 2 if self.softmax else 0


class RowOperations(NamedTuple):
    """What the passes do with rows of one dim. `index` is `row * heads + head`."""

    load: Callable[..., Any]  # (source, index) -> row
    zeros: Callable[..., Any]  # (target, index) -> a row of zeros, which is later stored there
    dot: Callable[..., Any]  # (row, source, index) -> their dot product
    add: Callable[..., Any]  # (row, source, index, weight): row += weight * source[index]
    multiply: Callable[..., Any]  # (row, factor): row *= factor
    store: Callable[..., Any]  # (row, target, index)


@functools.cache
def _rows_in_memory(dim: int) -> RowOperations:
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


# These two are primitives, because a row that an `@inline` function made would not outlive that function.


@primitive(ROW)
def _load_row(m: Emitter, shape: RowShape, layout: Dense, /, source: Vector, index: Vector) -> Buffer:
    row = m.buffer(shape.floats_per_lane)
    read = layout.reader(m, source + index * layout.row_bytes(shape.dim))
    for piece in shape.pieces(m):
        m.write(row, piece.slot, read(piece))
    return row


@primitive(ROW)
def _zero_row(m: Emitter, shape: RowShape, /, target: Vector, index: Vector) -> Buffer:
    row = m.buffer(shape.floats_per_lane)
    for piece in shape.pieces(m):
        m.write(row, piece.slot, m.constant([0] * piece.width, np.float32))
    return row


@primitive()
def _multiply_row(m: Emitter, shape: RowShape, /, row: Buffer, factor: Vector) -> None:
    for piece in shape.pieces(m):
        m.write(row, piece.slot, m.read(row, piece.slot, piece.width) * factor)


@functools.cache
def _rows_in_registers(dim: int, lanes: int, alignment: int) -> RowOperations:
    """For float32 on a GPU. A source is an address, and a row is shared among `lanes` threads."""
    shape = RowShape(dim, width=math.gcd(dim, 4), lanes=lanes, unrolled=dim)
    layout = Dense("float32", alignment)
    row_bytes = layout.row_bytes(dim)
    add_row = rows.add_row(shape, layout)
    dot_row = rows.dot_row(shape, layout)
    store_row = rows.store_row(shape, layout)

    @inline
    def dot(row: Row, source: int, index: int) -> float:
        return dot_row(row, source + index * row_bytes)

    @inline
    def add(row: Row, source: int, index: int, weight: float) -> None:
        add_row(row, source + index * row_bytes, weight)

    @inline
    def store(row: Row, target: int, index: int) -> None:
        store_row(row, target + index * row_bytes)

    return RowOperations(_load_row(shape, layout), _zero_row(shape), dot, add, _multiply_row(shape), store)


@inline
def _find(item: int, batch: Batch) -> tuple[int, int, int]:
    """The index of the item's own row, and of the first and last rows of its bag and head."""
    offsets, num_rows, heads, _, _ = batch
    head = item // num_rows
    row = item - head * num_rows
    start, end = span(offsets, last_at_most(offsets[:-1], row), num_rows)
    # Offsets on a GPU are unchecked, so the row is put inside its bag whatever they hold.
    return row * heads + head, min(start, row) * heads + head, max(end - 1, row) * heads + head


@functools.cache
def _kernels(
    keys: RowOperations, values: RowOperations, dtype: np.dtype, softmax: bool
) -> dict[str, ItemKernel]:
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
    def weigh(score: float, weight_grad: float, of_query: tuple[float, float, float]) -> tuple[float, float]:
        """The weight that a query gives to a key, and the gradient of their score."""
        if softmax:
            highest, inverse, mean = of_query
            weight = math.exp(score - highest) * inverse
            return weight, weight * (weight_grad - mean)
        gate = sigmoid(score)
        return score * gate, weight_grad * gate * (one + score * (one - gate))

    @item_kernel
    def attend(item: int, lane: int, lanes: int, batch: Batch, sources: Sources, normalizers: Array) -> None:
        _, _, heads, causal, scale = batch
        q, k, v, out = sources
        own, first, last = _find(item, batch)
        query = load_key(q, own)
        result = zero_value(out, own)
        highest = lowest
        total = zero
        for key in range(first, (own if causal else last) + 1, heads):
            score = dot_key(query, k, key) * scale
            if softmax:
                if score > highest:  # the sums so far are relative to the old highest score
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
                normalizers[2 * own + 1] = total
        store_value(result, out, own)

    @item_kernel
    def query_gradient(
        item: int, lane: int, lanes: int, batch: Batch, sources: Sources, normalizers: Array, notes: Array
    ) -> None:
        """It also fills `notes` with the three numbers that `weigh` needs for each query."""
        _, _, heads, causal, scale = batch
        q, k, v, grad, out, dq = sources
        own, first, last = _find(item, batch)
        query = load_key(q, own)
        upstream = load_value(grad, own)
        of_query = (zero, zero, zero)
        if softmax:
            # The weighted mean of the weights' gradients is the dot product of the result and its gradient.
            of_query = (normalizers[2 * own], one / normalizers[2 * own + 1], dot_value(upstream, out, own))
            if lane == 0:
                notes[3 * own], notes[3 * own + 1], notes[3 * own + 2] = of_query
        query_grad = zero_key(dq, own)
        for key in range(first, (own if causal else last) + 1, heads):
            score = dot_key(query, k, key) * scale
            _, score_grad = weigh(score, dot_value(upstream, v, key), of_query)
            add_key(query_grad, k, key, score_grad)
        multiply_key(query_grad, scale)
        store_key(query_grad, dq, own)

    @item_kernel
    def key_gradient(item: int, lane: int, lanes: int, batch: Batch, sources: Sources, notes: Array) -> None:
        _, _, heads, causal, scale = batch
        q, k, v, grad, dk, dv = sources
        own, first, last = _find(item, batch)
        key = load_key(k, own)
        value = load_value(v, own)
        key_grad = zero_key(dk, own)
        value_grad = zero_value(dv, own)
        of_query = (zero, zero, zero)
        # The walk goes backwards, so that the keys of a warp all start at the same query.
        for query in range(last, (own if causal else first) - 1, -heads):
            if softmax:
                at = np.uint64(3 * query)
                of_query = (notes[at], notes[at + np.uint64(1)], notes[at + np.uint64(2)])
            score = dot_key(key, q, query) * scale
            weight, score_grad = weigh(score, dot_value(value, grad, query), of_query)
            add_key(key_grad, q, query, score_grad)
            add_value(value_grad, grad, query, weight)
        multiply_key(key_grad, scale)
        store_key(key_grad, dk, own)
        store_value(value_grad, dv, own)

    return {"attend": attend, "query_gradient": query_gradient, "key_gradient": key_gradient}


def _run(name: str, problem: Problem, others: Sequence[Array], *by_query: Array) -> None:
    """Launch the kernel of that name. Its sources are q, k, v and the `others`."""
    device = problem.device
    arrays = [device.contiguous(array) for array in (problem.q, problem.k, problem.v, *others)]
    num_rows, heads, key_dim = problem.q.shape
    dims = (key_dim, problem.v.shape[2])
    dtype = problem.q.dtype
    sources: Sources
    if dtype == FLOAT32 and max(dims) <= WIDEST:
        sources = tuple(device.address(array) for array in arrays)
        lanes = lanes_for(max(dims) / _FLOATS_PER_LANE)
        keys, values = (_rows_in_registers(dim, lanes, math.gcd(16, 4 * dim, *sources)) for dim in dims)
    else:
        sources = tuple(array.ravel() for array in arrays)
        lanes = 1
        keys, values = (_rows_in_memory(dim) for dim in dims)
    kernel = _kernels(keys, values, dtype, problem.softmax)[name]
    batch = (problem.offsets, num_rows, heads, int(problem.causal), dtype.type(problem.scale))
    flat = [array.ravel() for array in by_query]
    work = problem.v.nbytes * num_rows // (len(problem.offsets) - 1)
    device.launch(kernel, num_rows * heads, batch, sources, *flat, lanes=lanes, work=work)


def forward(problem: Problem, out: Array, normalizers: Array) -> None:
    """Fill `out`, and for softmax `normalizers`."""
    _run("attend", problem, [out], normalizers)


def backward(
    problem: Problem, grad: Array, saved: Sequence[Array] | None, gradients: Sequence[Array]
) -> None:
    """Fill dq, dk and dv. `saved` is what `forward` filled, if the caller still has it."""
    device = problem.device
    if saved is None:
        saved = (device.rows(grad.shape, grad.dtype), device.rows(problem.normalizers_shape, grad.dtype))
        if problem.softmax:
            forward(problem, *saved)
    out, normalizers = saved
    dq, dk, dv = gradients
    notes = device.rows((*grad.shape[:2], 3), grad.dtype)
    _run("query_gradient", problem, [grad, out, dq], normalizers, notes)
    _run("key_gradient", problem, [grad, dk, dv], notes)
