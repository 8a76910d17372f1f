"""Moving bytes between 1-D arrays in CPU kernels. Positions count elements, and sizes count bytes.

Nothing here checks bounds.
"""

import numpy as np
from llvmlite import ir

from jagged.backend.compiler.emitter import Emitter, Pointer, Vector
from jagged.backend.compiler.primitives import primitive
from jagged.backend.runtime.memory import CACHE_LINE

_VECTOR = 32  # bytes; unaligned, a wider move would straddle two cache lines every time


def _address(m: Emitter, array: Pointer, index: Vector) -> Vector:
    return Vector(m, m.builder.ptrtoint(array.at(index), ir.IntType(64)), np.int64)


@primitive()
def _copy_bytes(
    m: Emitter, /, out: Pointer, first: Vector, source: Pointer, start: Vector, size: Vector
) -> None:
    m.copy(out.at(first), source.at(start), size)


@primitive()
def _pad_line(
    m: Emitter, /, out: Pointer, first: Vector, source: Pointer, start: Vector, size: Vector, padding: Pointer
) -> None:
    to = _address(m, out, first)
    origin = _address(m, source, start)
    filler = m.load(_address(m, padding, m.constant(0, np.int64)), np.uint8, _VECTOR, 1)
    for part in range(0, CACHE_LINE, _VECTOR):
        wanted = m.constant(range(part, part + _VECTOR), np.int8) < m.cast(size, np.int8)
        m.store(to + part, m.where(wanted, m.load(origin + part, np.uint8, _VECTOR, 1), filler), 1)


@primitive()
def _prefetch_byte(m: Emitter, /, source: Pointer, start: Vector) -> None:
    m.prefetch(_address(m, source, start))


copy_bytes = _copy_bytes()  # (out, first, source, start, size): memcpy
# (out, first, source, start, size, padding): `size` bytes, then padding up to CACHE_LINE, with no branch
pad_line = _pad_line()
prefetch_byte = _prefetch_byte()  # (source, start): never faults, wherever `start` points
