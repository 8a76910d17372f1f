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

import numba
import numpy as np
from numba import types
from numba.core.codegen import get_host_cpu_features
from numba.core.imputils import lower_builtin
from numba.core.typing.templates import AbstractTemplate, infer_global

from jagged.backend.compiler.emitter import CudaEmitter, Emitter, Pointer, Vector
from jagged.backend.compiler.interpreter import Interpreter

ROW = types.CPointer(types.float32)

_features = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
_FEATURES = frozenset(feature for feature in _features.split(",") if feature in ("+avx", "+avx512f", "+f16c"))
_CONVERTS_HALF = "+f16c" in _FEATURES or platform.machine().lower() in ("arm64", "aarch64")
CPU_VECTOR_WIDTH = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4


def _to_machine(m: Emitter, context: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return [
            _to_machine(m, context, item, m.builder.extract_value(value, i)) for i, item in enumerate(kind)
        ]
    if isinstance(kind, types.Array):
        return Pointer(m, context.make_array(kind)(context, m.builder, value).data, str(kind.dtype))
    if isinstance(kind, types.Integer):
        return Vector(m, context.cast(m.builder, value, kind, types.int64), np.int64)
    if isinstance(kind, types.Float):
        return Vector(m, context.cast(m.builder, value, kind, types.float32), np.float32)
    return value


def _bind(definition: Callable[..., Any], fixed: tuple[Any, ...], returns: Any) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        m = (CudaEmitter if "nvptx" in builder.module.triple else Emitter)(builder, _CONVERTS_HALF)
        result = definition(
            m, *fixed, *map(functools.partial(_to_machine, m, context), signature.args, values)
        )
        return context.get_dummy_value() if returns == types.none else getattr(result, "value", result)

    def call(*arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            result = definition(Interpreter(), *fixed, *arguments)
        return np.float32(result.item()) if returns == types.float32 else result

    class Typing(AbstractTemplate):
        key = call

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return returns(*map(types.unliteral, arguments))

    infer_global(call, types.Function(Typing))
    lower_builtin(call, types.VarArg(types.Any))(generate)
    call.generate = generate  # type: ignore[attr-defined]  # the cache's fingerprint follows it
    return call


def primitive(returns: Any = types.none) -> Callable[[Callable[..., Any]], Callable[..., Callable[..., Any]]]:
    """Declare a primitive that returns nothing, a `ROW` or a `types.float32`."""

    def decorate(definition: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
        return functools.wraps(definition)(functools.cache(lambda *fixed: _bind(definition, fixed, returns)))

    return decorate


@primitive()
def _atomic_add(m: Any, /, array: Any, index: Any, amount: Any) -> None:
    m.atomic_add(array, index, amount)


# atomic_add(array, index, amount), on an int64 array of either device.
atomic_add = _atomic_add()
