"""The bridge from kernels to the vector machine.

    @primitive()
    def clear(m, shape, /, row): ...

`clear(shape)` fixes the compile-time arguments, those before the slash, and gives a function of
the others. A compiled kernel that calls it gets its IR inline; the simulator runs it in NumPy.
"""

import functools
import platform
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from jagged.backend.compiler.emitter import CudaEmitter, Emitter, Pointer, Vector
from jagged.backend.compiler.interpreter import Interpreter
from jagged.backend.compiler.numba_internals import Operand, cpu_features, emit_calls_of

ROW = types.CPointer(types.float32)
Primitive = Callable[..., Any]  # Numba types its arguments and its result

_FEATURES = frozenset(cpu_features()) & {"+avx", "+avx512f", "+f16c"}
_CONVERTS_HALF = "+f16c" in _FEATURES or platform.machine().lower() in ("arm64", "aarch64")
CPU_VECTOR_WIDTH = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
# The cache that rows are prefetched into. The first level can wait for few lines at once, except in AMD's
# cores from Zen 5 on, which alone have both of these features.
PREFETCH_LEVEL = 1 if {"+sse4a", "+avx512vp2intersect"} <= set(cpu_features()) else 2


def _to_machine(m: Emitter, operand: Operand | list[Operand]) -> object:
    if isinstance(operand, list):
        return [_to_machine(m, item) for item in operand]
    if operand.dtype is None:
        return operand.value
    return (Pointer if operand.is_array else Vector)(m, operand.value, operand.dtype)


def _bind(definition: Primitive, fixed: tuple[object, ...], returns: types.Type) -> Primitive:
    def emit(builder: ir.IRBuilder, *operands: Operand) -> ir.Value:
        m = (CudaEmitter if "nvptx" in builder.module.triple else Emitter)(builder, _CONVERTS_HALF)
        result = definition(m, *fixed, *(_to_machine(m, operand) for operand in operands))
        return getattr(result, "value", result)

    def call(*arguments: object) -> object:
        with np.errstate(all="ignore"):
            result = definition(Interpreter(), *fixed, *arguments)
        return np.float32(result.item()) if returns == types.float32 else result

    emit_calls_of(call, returns, emit)
    vars(call)["emitted_by"] = emit, emit_calls_of  # the cache's fingerprint follows them
    return call


def primitive(returns: types.Type = types.none) -> Callable[[Primitive], Callable[..., Primitive]]:
    """Declare a primitive that returns nothing, a `ROW`, a `types.float32` or a `types.int64`."""

    def decorate(definition: Primitive) -> Callable[..., Primitive]:
        return functools.wraps(definition)(functools.cache(lambda *fixed: _bind(definition, fixed, returns)))

    return decorate


@primitive(types.int64)
def _atomic_add(m: Emitter, /, array: Pointer, index: Vector, amount: Vector) -> Vector:
    return m.atomic_add(array, index, amount)


# atomic_add(array, index, amount) returns what the int64 element held, on either device.
atomic_add = _atomic_add()
