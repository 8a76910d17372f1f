"""Moving bytes between uint8 arrays in CPU kernels. Nothing here checks bounds."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from jagged.backend.emitter import Vector
from jagged.backend.memory import CACHE_LINE
from jagged.backend.primitives import primitive


def _element(m: Any, array: Any, index: Any) -> Any:
    return m.builder.gep(array.data, [index.value])


def _address(m: Any, array: Any, index: Any) -> Vector:
    return Vector(m, m.builder.ptrtoint(_element(m, array, index), ir.IntType(64)), np.int64)


@primitive()
def _copy_bytes(m: Any, /, out: Any, first: Any, source: Any, start: Any, size: Any) -> None:
    cgutils.raw_memcpy(m.builder, _element(m, out, first), _element(m, source, start), size.value, 1)


@primitive()
def _copy_line(m: Any, /, out: Any, first: Any, source: Any, start: Any) -> None:
    m.store(_address(m, out, first), m.load(_address(m, source, start), np.uint64, CACHE_LINE // 8, 1), 1)


@primitive()
def _prefetch_byte(m: Any, /, source: Any, start: Any) -> None:
    m.prefetch(_address(m, source, start), False)


copy_bytes = _copy_bytes()  # (out, first, source, start, size): memcpy
copy_line = _copy_line()  # (out, first, source, start): CACHE_LINE bytes, with no call and no branch
prefetch_byte = _prefetch_byte()  # (source, start): never faults, wherever `start` points
