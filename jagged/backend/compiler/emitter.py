"""Turns row primitives into LLVM IR, for the CPU and for CUDA.

A primitive is written against a small vector machine, in the style of NumPy. This machine emits
one instruction per operation; `interpreter.Interpreter` carries the operation out instead.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from jagged.backend.compiler.numba_internals import declare_function, for_range, memcpy

Buffer: TypeAlias = "ir.Value"  # the address of floats on the stack

_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_GLOBAL_MEMORY = 1  # NVVM's address space


def _llvm_type(dtype: DTypeLike, width: int = 1) -> ir.Value:
    dtype = np.dtype(dtype)
    element = (
        ir.FloatType() if dtype.kind == "f" else ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize)
    )
    return element if width == 1 else ir.VectorType(element, width)


def _arithmetic(on_floats: str, on_integers: str, swap: bool = False) -> Callable[..., "Vector"]:
    def method(self: "Vector", other: "Vector | float") -> "Vector":
        left, right = self.machine.alike(*((other, self) if swap else (self, other)))
        instruction = getattr(self.machine.builder, on_floats if left.dtype.kind == "f" else on_integers)
        return Vector(self.machine, instruction(left.value, right.value), left.dtype)

    return method


def _comparison(symbol: str) -> Callable[..., Any]:
    def method(self: "Vector", other: "Vector | float") -> "Vector":
        left, right = self.machine.alike(self, other)
        builder = self.machine.builder
        on_floats = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
        compare = {"f": on_floats, "i": builder.icmp_signed}.get(left.dtype.kind, builder.icmp_unsigned)
        return Vector(self.machine, compare(symbol, left.value, right.value), bool)

    return method


class Vector:
    """An LLVM value with NumPy's operators. Width 1 is a scalar, and broadcasts."""

    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, machine: "Emitter", value: ir.Value, dtype: DTypeLike) -> None:
        self.machine = machine
        self.value = value
        self.dtype = np.dtype(dtype)
        self.size: int = getattr(value.type, "count", 1)

    __add__ = __radd__ = _arithmetic("fadd", "add")
    __mul__ = __rmul__ = _arithmetic("fmul", "mul")
    __sub__ = _arithmetic("fsub", "sub")
    __rsub__ = _arithmetic("fsub", "sub", swap=True)
    __truediv__ = _arithmetic("fdiv", "")
    __and__ = _arithmetic("", "and_")
    __or__ = _arithmetic("", "or_")
    __xor__ = _arithmetic("", "xor")
    __lshift__ = _arithmetic("", "shl")
    __rshift__ = _arithmetic("", "lshr")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def view(self, dtype: DTypeLike) -> "Vector":
        return Vector(
            self.machine, self.machine.builder.bitcast(self.value, _llvm_type(dtype, self.size)), dtype
        )


class Pointer:
    """A 1-D array argument of a primitive."""

    def __init__(self, machine: "Emitter", data: ir.Value, dtype: DTypeLike) -> None:
        self.machine = machine
        self.data = data
        self.dtype = dtype

    def at(self, index: Vector) -> ir.Value:
        return self.machine.builder.gep(self.data, [index.value])

    def __getitem__(self, index: int) -> Vector:
        builder = self.machine.builder
        return Vector(self.machine, builder.load(builder.gep(self.data, [_I64(index)])), self.dtype)


class Piece(NamedTuple):
    """One vector of a row."""

    slot: Vector | int  # where it sits among this thread's floats
    column: Vector | int
    width: int
    live: Vector | None = None  # false in lanes past the row's end, which store nothing

    def if_live(self, m: "Emitter") -> Iterator[None]:
        return iter([None]) if self.live is None else m.when(self.live)


class Emitter:
    """The vector machine for any CPU that LLVM knows."""

    address_space = 0

    def __init__(self, builder: ir.IRBuilder, converts_half: bool) -> None:
        self.builder = builder
        self.converts_half = converts_half

    # Values

    def constant(self, values: float | Sequence[float], dtype: DTypeLike) -> Vector:
        array = np.array(values, dtype).reshape(-1)
        items = array.tolist()
        return Vector(
            self, ir.Constant(_llvm_type(dtype, array.size), items if items[1:] else items[0]), dtype
        )

    def alike(self, *values: "Vector | float") -> list[Vector]:
        """`values` at one width, with Python numbers in the dtype of the others."""
        (dtype,) = {value.dtype for value in values if isinstance(value, Vector)}
        vectors = [value if isinstance(value, Vector) else self.constant(value, dtype) for value in values]
        width = max(vector.size for vector in vectors)
        return [self.spread(vector, width) for vector in vectors]

    def spread(self, value: Vector, width: int) -> Vector:
        return value if value.size == width else self.take(value, [0] * width)

    def take(self, vector: Vector, positions: Sequence[int]) -> Vector:
        value = vector.value
        if vector.size == 1:
            value = self.builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, _I32(0))
        if len(positions) == 1:
            return Vector(self, self.builder.extract_element(value, _I32(positions[0])), vector.dtype)
        mask = ir.VectorType(_I32, len(positions))(list(positions))
        return Vector(self, self.builder.shuffle_vector(value, value, mask), vector.dtype)

    def cast(self, value: "Vector | float", dtype: DTypeLike) -> Vector:
        """Integers to other integers, and small non-negative integers to float32."""
        dtype = np.dtype(dtype)
        if not isinstance(value, Vector):
            return self.constant(value, dtype)
        if dtype.kind == "f":
            value = self.cast(value, np.int32)
            convert = self.builder.sitofp
        elif dtype.itemsize < value.dtype.itemsize:
            convert = self.builder.trunc
        else:
            convert = self.builder.sext if value.dtype.kind == "i" else self.builder.zext
        return Vector(self, convert(value.value, _llvm_type(dtype, value.size)), dtype)

    def where(self, condition: Vector, chosen: "Vector | float", other: "Vector | float") -> Vector:
        chosen, other = self.alike(chosen, other)
        width = max(condition.size, chosen.size)
        values = (self.spread(vector, width).value for vector in (condition, chosen, other))
        return Vector(self, self.builder.select(*values), chosen.dtype)

    # Float maths

    def call(self, name: str, result_type: ir.Type, *values: ir.Value) -> ir.Value:
        function_type = ir.FunctionType(result_type, [value.type for value in values])
        return self.builder.call(declare_function(self.builder.module, function_type, name), values)

    def _maths(self, name: str, *operands: "Vector | float") -> Vector:
        values = [operand.value for operand in self.alike(*operands)]
        width = getattr(values[0].type, "count", None)
        suffix = f"v{width}f32" if width else "f32"
        return Vector(self, self.call(f"llvm.{name}.{suffix}", values[0].type, *values), np.float32)

    def sqrt(self, x: Vector) -> Vector:
        return self._maths("sqrt", x)

    def exp(self, x: Vector) -> Vector:
        return self._maths("exp", x)

    def log(self, x: Vector) -> Vector:
        return self._maths("log", x)

    def abs(self, x: Vector) -> Vector:
        return self._maths("fabs", x)

    def power(self, x: Vector, y: Vector) -> Vector:
        return self._maths("pow", x, y)

    def multiply_add(self, a: Vector, b: Vector, c: Vector) -> Vector:
        return self._maths("fmuladd", a, b, c)

    def from_half(self, bits: Vector) -> Vector:
        if self.converts_half:
            half = ir.HalfType() if bits.size == 1 else ir.VectorType(ir.HalfType(), bits.size)
            value = self.builder.fpext(
                self.builder.bitcast(bits.value, half), _llvm_type(np.float32, bits.size)
            )
            return Vector(self, value, np.float32)
        # Without the instruction LLVM would call a helper that Numba does not link.
        wide = self.cast(bits, np.uint32)
        shifted = (wide & 0x7FFF) << 13
        finite = (shifted.view(np.float32) * 2.0**112).view(np.uint32)
        magnitude = self.where((wide & 0x7C00) == 0x7C00, shifted | 0x7F80_0000, finite)
        return (magnitude | ((wide & 0x8000) << 16)).view(np.float32)

    def to_half(self, value: Vector) -> Vector:
        if self.converts_half:
            half = ir.HalfType() if value.size == 1 else ir.VectorType(ir.HalfType(), value.size)
            return Vector(self, self.builder.fptrunc(value.value, half), np.float16).view(np.uint16)
        bits = value.view(np.uint32) & 0x7FFF_FFFF
        normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
        # Adding 0.5 rounds to a multiple of 2**-24, which is the spacing of float16's subnormals.
        subnormal = (bits.view(np.float32) + 0.5).view(np.uint32) - 0x3F00_0000
        result = self.where(bits < (113 << 23), subnormal, normal)
        result = self.where(bits > 0x7F80_0000, 0x7E00, self.where(bits >= (143 << 23), 0x7C00, result))
        return self.cast(result | ((value.view(np.uint32) >> 16) & 0x8000), np.uint16)

    # Memory

    def _pointer(self, address: Vector, pointee: ir.Type) -> ir.Value:
        return self.builder.inttoptr(address.value, pointee.as_pointer(self.address_space))

    def load(self, address: Vector, dtype: DTypeLike, width: int, alignment: int) -> Vector:
        return Vector(
            self, self.builder.load(self._pointer(address, _llvm_type(dtype, width)), align=alignment), dtype
        )

    def store(self, address: Vector, value: Vector, alignment: int, stream: bool = False) -> None:
        store = self.builder.store(value.value, self._pointer(address, value.value.type), align=alignment)
        if stream:
            store.set_metadata("nontemporal", self.builder.module.add_metadata([_I32(1)]))

    def prefetch(self, address: Vector, level: int = 1) -> None:
        """Start loading a line into the cache of that level."""
        pointer = self._pointer(address, ir.IntType(8))
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(4 - level), _I32(1))

    def atomic_add(self, array: Pointer, index: Vector, amount: Vector) -> Vector:
        """Returns what the element held."""
        before = self.builder.atomic_rmw("add", array.at(index), amount.value, "monotonic")
        return Vector(self, before, np.int64)

    def copy(self, target: ir.Value, source: ir.Value, size: Vector) -> None:
        memcpy(self.builder, target, source, size.value, 1)

    def buffer(self, size: int) -> Buffer:
        """Floats on the stack. LLVM keeps them in registers if every slot is known at compile time."""
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(ir.FloatType(), size))
        memory.align = 64
        return self.builder.bitcast(memory, ir.FloatType().as_pointer())

    def _slot(self, buffer: Buffer, slot: "Vector | int", width: int) -> ir.Value:
        pointer = self.builder.gep(buffer, [self.cast(slot, np.int64).value], inbounds=True)
        return self.builder.bitcast(pointer, _llvm_type(np.float32, width).as_pointer())

    def read(self, buffer: Buffer, slot: "Vector | int", width: int) -> Vector:
        return Vector(self, self.builder.load(self._slot(buffer, slot, width), align=4 * width), np.float32)

    def write(self, buffer: Buffer, slot: "Vector | int", value: Vector) -> None:
        self.builder.store(value.value, self._slot(buffer, slot, value.size), align=4 * value.size)

    # The lanes that share a row. On the CPU there is one.

    def lane(self, lanes: int) -> Vector:
        return self.constant(0, np.int64)

    def synchronize(self, lanes: int) -> None:
        pass

    def exchange(self, value: Vector, distance: int, lanes: int) -> Vector:
        return value

    # Control flow: `for i in machine.loop(n)` and `for _ in machine.when(c)` emit their body once.

    def loop(self, count: int) -> Iterator[Vector]:
        with for_range(self.builder, _I64(count)) as loop:
            yield Vector(self, loop.index, np.int64)

    def when(self, condition: Vector) -> Iterator[None]:
        with self.builder.if_then(condition.value):
            yield


class CudaEmitter(Emitter):
    """The same machine for NVVM, with lanes and the few operations that it spells differently."""

    address_space = _GLOBAL_MEMORY

    def _each(self, operation: Callable[..., Any], dtype: DTypeLike, *operands: "Vector | float") -> Vector:
        vectors = self.alike(*operands)
        width = vectors[0].size
        results = [operation(*(self.take(vector, [i]).value for vector in vectors)) for i in range(width)]
        if width == 1:
            return Vector(self, results[0], dtype)
        value = _llvm_type(dtype, width)(ir.Undefined)
        for i, result in enumerate(results):
            value = self.builder.insert_element(value, result, _I32(i))
        return Vector(self, value, dtype)

    def _maths(self, name: str, *operands: "Vector | float") -> Vector:
        function = "__nv_fmaf" if name == "fmuladd" else f"__nv_{name}f"
        return self._each(lambda *x: self.call(function, ir.FloatType(), *x), np.float32, *operands)

    def _ptx(
        self, code: str, constraints: str, result_type: ir.Type, *values: ir.Value, effects: bool = False
    ) -> ir.Value:
        function_type = ir.FunctionType(result_type, [value.type for value in values])
        return self.builder.asm(function_type, code, constraints, values, effects)

    def from_half(self, bits: Vector) -> Vector:
        return self._each(
            lambda x: self._ptx("cvt.f32.f16 $0, $1;", "=f,h", ir.FloatType(), x), np.float32, bits
        )

    def to_half(self, value: Vector) -> Vector:
        half = ir.IntType(16)
        return self._each(lambda x: self._ptx("cvt.rn.f16.f32 $0, $1;", "=h,f", half, x), np.uint16, value)

    def _opaque(self, words: Vector) -> Vector:
        """NVVM moves at most four elements at once, so it must not learn that these are eight halves."""
        return self._each(lambda x: self._ptx("mov.b32 $0, $1;", "=r,r", _I32, x), np.uint32, words)

    def load(self, address: Vector, dtype: DTypeLike, width: int, alignment: int) -> Vector:
        if (np.dtype(dtype).itemsize, width, alignment) != (2, 8, 16):
            return super().load(address, dtype, width, alignment)
        words = self._opaque(super().load(address, np.uint32, 4, alignment))
        return Vector(self, self.builder.bitcast(words.value, _llvm_type(dtype, width)), dtype)

    def store(self, address: Vector, value: Vector, alignment: int, stream: bool = False) -> None:
        if (value.dtype.itemsize, value.size, alignment) == (2, 8, 16):
            words = self.builder.bitcast(value.value, _llvm_type(np.uint32, 4))
            value = self._opaque(Vector(self, words, np.uint32))
        super().store(address, value, alignment, stream)

    def loop(self, count: int) -> Iterator[Vector]:
        # NVVM would unroll any loop whose length it can see, which for long ones takes it many seconds.
        length = _I64(count) if count <= 16 else self._ptx("mov.b64 $0, $1;", "=l,l", _I64, _I64(count))
        with for_range(self.builder, length) as loop:
            yield Vector(self, loop.index, np.int64)

    def prefetch(self, address: Vector, level: int = 1) -> None:
        """A GPU hides latency by running other warps."""

    def _warp_lane(self) -> Vector:
        return Vector(self, self.call("llvm.nvvm.read.ptx.sreg.laneid", _I32), np.uint32)

    def lane(self, lanes: int) -> Vector:
        """This thread's place among the `lanes` that share a row."""
        return self.cast(self._warp_lane() & (lanes - 1), np.int64)

    def _lanes_mask(self, lanes: int) -> Vector:
        # Other rows in the warp may be elsewhere in the kernel, so the mask names only this row's lanes.
        return self.constant((1 << lanes) - 1, np.uint32) << (self._warp_lane() & (32 - lanes))

    def synchronize(self, lanes: int) -> None:
        """Wait for the row's other lanes."""
        self.call("llvm.nvvm.bar.warp.sync", ir.VoidType(), self._lanes_mask(lanes).value)

    def exchange(self, value: Vector, distance: int, lanes: int) -> Vector:
        """The `value` of the lane whose number differs in the bit `distance`."""
        mask = self._lanes_mask(lanes)
        shuffled = self.call(
            "llvm.nvvm.shfl.sync.i32",
            ir.LiteralStructType([_I32, ir.IntType(1)]),
            *(mask.value, _I32(3), value.view(np.uint32).value, _I32(distance), _I32(31)),  # 3: butterfly
        )
        return Vector(self, self.builder.extract_value(shuffled, 0), np.uint32).view(np.float32)
