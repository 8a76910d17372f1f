"""Row primitives for ranking: the score of one stored row, and bounds on the scores of a tile of rows.

One thread owns a whole row or tile on either device, so nothing here crosses lanes.
"""

from dataclasses import dataclass

import numpy as np
from llvmlite import ir
from numba import types

from jagged.backend.compiler.emitter import Buffer, Emitter, Piece, Vector
from jagged.backend.compiler.primitives import CPU_VECTOR_WIDTH, ROW, primitive
from jagged.backend.formats import Dense, Format
from jagged.backend.rows import RowShape, RowSum

_RESCALE = 2.0**100
_LEAST_LENGTH = 1e-38  # of which float32 still has the reciprocal


@dataclass(frozen=True)
class Tile:
    """The scores that a thread computes at once: as many as its registers hold."""

    rows: int
    vectors: int  # of queries
    width: int  # queries in a vector
    columns: int  # of a row, in one load

    @property
    def queries(self) -> int:
        return self.vectors * self.width

    @staticmethod
    def on(device: str, queries: int) -> "Tile":
        if device == "cuda":
            return Tile(8, 1, 4, 4)
        if queries <= CPU_VECTOR_WIDTH:
            return Tile(12, 1, CPU_VECTOR_WIDTH, 1)
        return Tile(8 if CPU_VECTOR_WIDTH == 16 else 6, 2, CPU_VECTOR_WIDTH, 1)


@dataclass(frozen=True)
class Scoring:
    """All that the kernels are compiled for."""

    device: str
    dim: int
    stored: Format
    cosine: bool

    @property
    def shape(self) -> RowShape:
        """It is the same for every format, so that a score's bits depend on the numbers alone."""
        return (
            RowShape(self.dim, CPU_VECTOR_WIDTH, 1, 8)
            if self.device == "cpu"
            else RowShape(self.dim, 4, 1, 16)
        )

    @property
    def floats(self) -> Dense:
        """The format of queries and of decoded rows."""
        return Dense("float32", 4 if self.device == "cpu" else 16)

    @property
    def padded_dim(self) -> int:
        """The floats from one query, or one decoded row, to the next."""
        return -(-self.dim // 4) * 4


def _length(m: Emitter, shape: RowShape, source: Format, address: Vector, scale: Vector | None) -> Vector:
    read = source.reader(m, address)
    squares = RowSum(m, shape)
    for piece in shape.pieces(m):
        value = read(piece) if scale is None else read(piece) * scale
        squares.add(piece, value * value)
    return m.sqrt(squares.result())


def _factor(m: Emitter, scoring: Scoring, source: Format, address: Vector) -> Vector:
    """What a row's inner products are multiplied by: 1, or for a cosine the reciprocal of its length."""
    if not scoring.cosine:
        return m.constant(1, np.float32)
    result = m.buffer(1)
    length = _length(m, scoring.shape, source, address, None)
    m.write(result, 0, length)
    for _ in m.when((length < 1e-15) | (length > 1e18)):  # the squares may have left float32's range
        scale = m.where(length < 1, m.constant(_RESCALE, np.float32), m.constant(1 / _RESCALE, np.float32))
        m.write(result, 0, _length(m, scoring.shape, source, address, scale) / scale)
    length = m.read(result, 0, 1)
    # The products of a zero row are 0, and any finite factor leaves them so.
    return m.constant(1, np.float32) / m.where(length < _LEAST_LENGTH, _LEAST_LENGTH, length)


def _similarities(
    m: Emitter, scoring: Scoring, source: Format, query: Vector, rows: list[Vector]
) -> list[Vector]:
    """The inner product, or cosine, of a query with each row. Every score is one of these plus a bias.

    The rows advance together, since each one's sum must wait for its own previous step.
    """
    shape = scoring.shape
    zero = m.constant(0, np.float32)
    read_query = scoring.floats.reader(m, query)
    readers = [source.reader(m, row) for row in rows]
    totals = [RowSum(m, shape) for _ in rows]
    for piece in shape.pieces(m):
        numbers = read_query(piece)
        for read, total in zip(readers, totals):
            if piece.width == shape.width:
                so_far = m.read(total.vector, 0, shape.width)
                m.write(total.vector, 0, m.multiply_add(numbers, read(piece), so_far))
            else:
                total.add(piece, m.multiply_add(numbers, read(piece), zero))
    products = [total.result() for total in totals]
    if not scoring.cosine:
        return products
    # A plain product might be fused with the sum that follows it, in one kernel and not in another.
    return [m.multiply_add(x, _factor(m, scoring, source, row), zero) for x, row in zip(products, rows)]


@primitive(types.float32)
def similarity(m: Emitter, scoring: Scoring, source: Format, /, query: Vector, row: Vector) -> Vector:
    """That of the query at one address and the row at another."""
    return _similarities(m, scoring, source, query, [row])[0]


@primitive()
def similarities(
    m: Emitter,
    scoring: Scoring,
    count: int,
    /,
    out: Buffer,
    slot: Vector,
    query: Vector,
    first: Vector,
    last: Vector,
) -> None:
    """Write those of `count` stored rows, from the address `first` on, to `out`. None past `last` is read."""
    row_bytes = scoring.stored.row_bytes(scoring.dim)
    rows = [first + i * row_bytes for i in range(count)]
    rows = [m.where(row < last, row, last) for row in rows]
    for i, value in enumerate(_similarities(m, scoring, scoring.stored, query, rows)):
        m.write(out, slot + i, value)


@primitive()
def decode_row(
    m: Emitter, scoring: Scoring, /, row: Vector, target: Vector, facts: Vector, bias: Vector
) -> None:
    """Write a stored row as float32, and three facts about it: its sum of magnitudes, factor and bias."""
    read = scoring.stored.reader(m, row)
    magnitudes = RowSum(m, scoring.shape)
    for piece in scoring.shape.pieces(m):
        value = read(piece)
        scoring.floats.store(m, target, piece, value)
        magnitudes.add(piece, m.abs(value))
    for i, fact in enumerate((magnitudes.result(), _factor(m, scoring, scoring.stored, row), bias)):
        m.store(facts + 4 * i, fact, 4)


@primitive(types.float32)
def bound_tile(
    m: Emitter,
    scoring: Scoring,
    tile: Tile,
    /,
    hopes: Buffer,
    rows: Vector,
    facts: Vector,
    columns: Vector,
    stride: Vector,
    slacks: Vector,
    bars: Vector,
) -> Vector:
    """Find the pairs of a decoded row and a query whose score may beat the query's bar. Positive if any.

    Each query gets a number in `hopes`, with a bit for each such row. The queries come transposed: their
    `columns` lie `stride` bytes apart. A vector thus holds one column of several queries, and one number of
    a row serves them all, as in any fast matrix product.

    That adds in another order than `similarity` does, and so rounds otherwise. Each sum therefore starts from
    the most that the two can differ by: the query's slack times the row's sum of magnitudes.
    """
    alignment = scoring.floats.alignment
    pairs = [(row, vector) for row in range(tile.rows) for vector in range(tile.vectors)]
    sums = {pair: m.buffer(tile.width) for pair in pairs}

    def of_queries(address: Vector) -> list[Vector]:
        size = 4 * tile.width
        return [m.load(address + v * size, np.float32, tile.width, alignment) for v in range(tile.vectors)]

    def fact(row: int, which: int) -> Vector:
        return m.load(facts + 4 * (3 * row + which), np.float32, 1, 4)

    slack = of_queries(slacks)
    for row, vector in pairs:
        m.write(sums[row, vector], 0, slack[vector] * fact(row, 0))

    for step in m.loop(-(-scoring.dim // tile.columns)):
        first = step * tile.columns
        queries = [of_queries(columns + (first + j) * stride) for j in range(tile.columns)]
        for row in range(tile.rows):
            numbers = m.load(
                rows + (first + row * scoring.padded_dim) * 4, np.float32, tile.columns, alignment
            )
            for j in range(tile.columns):
                for vector, column in enumerate(queries[j]):
                    so_far = m.read(sums[row, vector], 0, tile.width)
                    m.write(sums[row, vector], 0, m.multiply_add(m.take(numbers, [j]), column, so_far))

    found = RowSum(m, RowShape(tile.width, tile.width, 1, 1))
    for vector, bar in enumerate(of_queries(bars)):
        bits = m.constant([0] * tile.width, np.uint32)
        for row in range(tile.rows):
            bound = m.multiply_add(m.read(sums[row, vector], 0, tile.width), fact(row, 1), fact(row, 2))
            bits = bits | m.where(bound <= bar, m.constant(0, np.uint32), m.constant(1 << row, np.uint32))
        m.write(hopes, vector * tile.width, m.cast(bits, np.float32))
        found.add(Piece(0, 0, tile.width), m.cast(bits, np.float32))
    return found.result()


@primitive(ROW)
def scratch(m: Emitter, size: int, /) -> Buffer:
    """Floats of the thread's own, not initialized."""
    return m.buffer(size)


@primitive(types.int64)
def address_of(m: Emitter, /, floats: Buffer) -> Vector:
    """Where a thread's `scratch` lies. It serves only the CPU."""
    return Vector(m, m.builder.ptrtoint(floats, ir.IntType(64)), np.int64)


@primitive(types.float32)
def element(m: Emitter, /, row: Buffer, slot: Vector) -> Vector:
    return m.read(row, slot, 1)
