"""Moving bytes between uint8 arrays in CPU kernels. Nothing here checks bounds."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from jagged.backend.compiler.emitter import Vector
from jagged.backend.compiler.primitives import primitive
from jagged.backend.runtime.memory import CACHE_LINE

_VECTOR = 32  # bytes; unaligned, a wider move would straddle two cache lines every time


def _element(m: Any, array: Any, index: Any) -> Any:
    return m.builder.gep(array.data, [index.value])


def _address(m: Any, array: Any, index: Any) -> Vector:
    return Vector(m, m.builder.ptrtoint(_element(m, array, index), ir.IntType(64)), np.int64)


@primitive()
def _copy_bytes(m: Any, /, out: Any, first: Any, source: Any, start: Any, size: Any) -> None:
    cgutils.raw_memcpy(m.builder, _element(m, out, first), _element(m, source, start), size.value, 1)


@primitive()
def _pad_line(m: Any, /, out: Any, first: Any, source: Any, start: Any, size: Any, padding: Any) -> None:
    to, origin = _address(m, out, first), _address(m, source, start)
    filler = m.load(_address(m, padding, m.constant(0, np.int64)), np.uint8, _VECTOR, 1)
    for part in range(0, CACHE_LINE, _VECTOR):
        wanted = m.constant(range(part, part + _VECTOR), np.int8) < m.cast(size, np.int8)
        m.store(to + part, m.where(wanted, m.load(origin + part, np.uint8, _VECTOR, 1), filler), 1)


@primitive()
def _prefetch_byte(m: Any, /, source: Any, start: Any) -> None:
    m.prefetch(_address(m, source, start))


copy_bytes = _copy_bytes()  # (out, first, source, start, size): memcpy
# (out, first, source, start, size, padding): `size` bytes, then padding up to CACHE_LINE, with no branch
pad_line = _pad_line()
prefetch_byte = _prefetch_byte()  # (source, start): never faults, wherever `start` points
