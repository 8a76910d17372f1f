"""Every use of Numba and numba-cuda that their manuals do not promise. A new Numba breaks only this file."""

import functools
import os
import pickle
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, NoReturn, Protocol

import numba
import numpy as np
import numpy.ma  # Numba imports it at a first call, and a fork in mid-import would hang the child
from llvmlite import binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler
from numba.core.base import BaseContext
from numba.core.caching import NullCache
from numba.core.codegen import JITCodeLibrary, get_host_cpu_features
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager, register_pass
from numba.core.dispatcher import Dispatcher
from numba.core.imputils import lower_builtin
from numba.core.ir import Var
from numba.core.lowering import Lower
from numba.core.registry import cpu_target
from numba.core.typed_passes import NativeLowering, NopythonRewrites
from numba.core.typing.templates import AbstractTemplate, Signature, infer_global
from numba.core.untyped_passes import InlineClosureLikes
from numba.extending import register_jitable
from numba.misc.appdirs import user_cache_dir

from jagged.backend.compiler.waiting import compiling

for_range = cgutils.for_range
declare_function = cgutils.get_or_insert_function
memcpy = cgutils.raw_memcpy

# Whoever holds it makes a fork wait: a child would inherit a lock that nobody releases.
COMPILER_LOCK: AbstractContextManager[bool] = global_compiler_lock._lock
if hasattr(os, "register_at_fork"):
    _lock = global_compiler_lock._lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)

# Kernels never allocate, so they do without reference counts.
KERNEL_OPTIONS = {"_nrt": False, "error_model": "numpy"}


def cpu_features() -> list[str]:
    chosen = numba.config.CPU_FEATURES
    return (get_host_cpu_features() if chosen is None else chosen).split(",")


def cache_root() -> Path:
    return Path(numba.config.CACHE_DIR or user_cache_dir("numba", False))


class Operand(NamedTuple):
    """An argument as LLVM has it: a number, or the address of an array's elements."""

    value: ir.Value
    dtype: str | None  # None for a pointer
    is_array: bool = False


def _operand(context: BaseContext, builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> object:
    if isinstance(kind, types.BaseTuple):
        return [_operand(context, builder, t, builder.extract_value(value, i)) for i, t in enumerate(kind)]
    if isinstance(kind, types.Array):
        return Operand(context.make_array(kind)(context, builder, value).data, str(kind.dtype), True)
    if isinstance(kind, types.Integer | types.Float):
        wanted = types.int64 if isinstance(kind, types.Integer) else types.float32
        return Operand(context.cast(builder, value, kind, wanted), str(wanted))
    return Operand(value, None)


def emit_calls_of(function: Callable[..., object], returns: types.Type, emit: Callable[..., object]) -> None:
    """Where compiled code of either device calls `function`, `emit(builder, *operands)` writes the IR."""

    class Typing(AbstractTemplate):
        key = function

        def generic(self, arguments: Sequence[types.Type], keywords: object) -> Signature:
            return returns(*map(types.unliteral, arguments))

    def lower(context: BaseContext, builder: ir.IRBuilder, call: Signature, values: ir.Value) -> ir.Value:
        result = emit(builder, *(_operand(context, builder, *pair) for pair in zip(call.args, values)))
        return context.get_dummy_value() if returns == types.none else result

    infer_global(function, types.Function(Typing))
    lower_builtin(function, types.VarArg(types.Any))(lower)


def _defined_in(module: ir.Module) -> list[ir.Function]:
    """The functions that the module was made for, without those that it only calls."""
    return [function for function in module.functions if function.blocks and not function.linkage]


class _KernelLibrary(JITCodeLibrary):
    """A kernel's IR, which LLVM optimizes once.

    Numba would first optimize each function alone, and then run more passes to remove reference counts.
    """

    def add_ir_module(self, module: ir.Module) -> None:
        # The wrapper only unpacks Python's arguments, but it has more IR than many a kernel.
        if module.name == "wrapper":
            for function in _defined_in(module):
                function.attributes.add("noinline")
                function.attributes.add("optnone")
        super().add_ir_module(module)

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        manager = self._codegen._module_pass_manager()
        if isinstance(manager, tuple):  # since Numba 0.62
            passes, builder = manager
            passes.run(self._final_module, builder)
        else:
            manager.run(self._final_module)


class _HelperLibrary(_KernelLibrary):
    """IR that is only linked into kernels. Numba would optimize it, and make machine code of it too."""

    def add_ir_module(self, module: ir.Module) -> None:
        for function in _defined_in(module):
            if "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Lower(Lower):
    """Numba's translation to LLVM IR, with shorter forms of the two things that make up most of that IR."""

    def delvar(self, name: str) -> None:
        """Numba clears a dead variable, which only reference counts need."""

    def _element(self, array: Var, index: Var) -> ir.Value | None:
        """The address of a number in a contiguous array, or None for any other kind of indexing."""
        kind = self.typeof(array.name)
        index_kind = self.typeof(index.name)
        is_tuple = isinstance(index_kind, types.BaseTuple)
        index_kinds = list(index_kind) if is_tuple else [index_kind]
        if not (
            type(kind) is types.Array
            and kind.layout == "C"
            and kind.aligned
            and isinstance(kind.dtype, types.Integer | types.Float)
            and len(index_kinds) == kind.ndim > 0
            and all(isinstance(each, types.Integer) for each in index_kinds)
            and not self.context.enable_boundscheck
        ):
            return None
        builder = self.builder
        fields = self.context.data_model_manager[kind]
        value = self.loadvar(array.name)
        shape = fields.get(builder, value, "shape")
        indices = self.loadvar(index.name)
        offset = None
        for axis, each in enumerate(index_kinds):
            length = builder.extract_value(shape, axis)
            position = builder.extract_value(indices, axis) if is_tuple else indices
            position = self.context.cast(builder, position, each, types.intp if each.signed else types.uintp)
            if each.signed:  # A negative index counts from the end.
                negative = builder.icmp_signed("<", position, position.type(0))
                position = builder.select(negative, builder.add(position, length), position)
            offset = position if offset is None else builder.add(builder.mul(offset, length), position)
        return builder.gep(fields.get(builder, value, "data"), [offset])

    def lower_getitem(
        self, kind: types.Type, expr: object, array: Var, index: Var, call: Signature
    ) -> ir.Value:
        address = self._element(array, index)
        if address is None:
            return super().lower_getitem(kind, expr, array, index, call)
        return self.context.cast(self.builder, self.builder.load(address), call.return_type, kind)

    def lower_setitem(self, array: Var, index: Var, value: Var, call: Signature) -> None:
        address = self._element(array, index)
        if address is None:
            super().lower_setitem(array, index, value, call)
        else:
            dtype = self.typeof(array.name).dtype
            stored = self.context.cast(self.builder, self.loadvar(value.name), self.typeof(value.name), dtype)
            self.builder.store(stored, address)


@register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(NativeLowering):
    _name = "jagged_lowering"
    lowering_class = _Lower


class _HelperCompiler(compiler.Compiler):
    """Numba's compiler, less its passes for closures and array expressions, which kernels never have."""

    library_class: type[_KernelLibrary] = _HelperLibrary

    def define_pipelines(self) -> list[PassManager]:
        state = self.state
        state.library = self.library_class(state.targetctx.codegen(), state.func_id.func_qualname)
        state.library.enable_object_caching()
        pipeline = compiler.DefaultPassBuilder.define_nopython_pipeline(state)
        needless = (InlineClosureLikes, NopythonRewrites)
        pipeline.passes[:] = [
            (_Lowering if step is NativeLowering else step, description)
            for step, description in pipeline.passes
            if step not in needless
        ]
        pipeline.finalize()
        return [pipeline]


class _KernelCompiler(_HelperCompiler):
    """The same, but it goes on to make machine code."""

    library_class = _KernelLibrary

    def compile_extra(self, function: Callable[..., object]) -> CompileResult:
        with compiling():
            return super().compile_extra(function)


@functools.cache
def _compile_helper(
    function: Callable[..., object], inlined: bool, kinds: tuple[types.Type, ...]
) -> CompileResult:
    flags = compiler.Flags()
    flags.nrt = KERNEL_OPTIONS["_nrt"]
    flags.error_model = KERNEL_OPTIONS["error_model"]
    flags.forceinline = inlined
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    contexts = (cpu_target.typing_context, cpu_target.target_context)
    return compiler.compile_extra(*contexts, function, kinds, None, flags, {}, pipeline_class=_HelperCompiler)


def register_helper(function: Callable[..., object], inlined: bool) -> None:
    """Let compiled code call `function`. For the CPU it is turned into IR once for each set of types."""
    register_jitable(forceinline=inlined, **KERNEL_OPTIONS)(function)  # for CUDA

    class Typing(AbstractTemplate):
        key = function
        metadata = {"target": "cpu"}

        def generic(self, arguments: Sequence[types.Type], keywords: object) -> Signature | None:
            # Numba's general way, above, takes calls with keywords.
            return None if keywords else _compile_helper(function, inlined, tuple(arguments)).signature

    def lower(context: BaseContext, builder: ir.IRBuilder, call: Signature, values: ir.Value) -> ir.Value:
        helper = _compile_helper(function, inlined, call.args)
        context.add_linking_libs([helper.library])
        return context.call_internal(builder, helper.fndesc, call, values)

    infer_global(function, types.Function(Typing))
    lower_builtin(function, types.VarArg(types.Any))(lower)


# A stored call's code takes (the address of its arguments, thread, threads), and returns whether it raised.
STORED_CODE = ir.FunctionType(ir.IntType(64), [ir.IntType(64)] * 3)


def call_storer(function: Callable[..., None]) -> Callable[..., int]:
    """Make `store_call(room, arguments)`, by which a kernel leaves a call of `function` for other threads.

    It writes the address of a `STORED_CODE` into the int64 array `room`, and then the tuple of arguments.
    It returns how many elements that takes, and writes nothing if `room` is shorter.
    """

    def store_call(room: np.ndarray, arguments: tuple[object, ...]) -> int:
        raise NotImplementedError("only compiled code can store a call")

    class Typing(AbstractTemplate):
        key = store_call

        def generic(self, arguments: Sequence[types.Type], keywords: object) -> Signature:
            return types.int64(*arguments)

    def lower(context: BaseContext, builder: ir.IRBuilder, call: Signature, values: ir.Value) -> ir.Value:
        arguments = values[1]
        kinds = (types.int64, types.int64, *call.args[1])
        helper = _compile_helper(function, False, kinds)
        context.add_linking_libs([helper.library])

        code = ir.Function(builder.module, STORED_CODE, f"stored_{helper.fndesc.mangled_name}")
        code.linkage = "internal"
        inside = ir.IRBuilder(code.append_basic_block())
        address, thread, threads = code.args
        loaded = inside.load(inside.inttoptr(address, arguments.type.as_pointer()))
        unpacked = [thread, threads, *cgutils.unpack_tuple(inside, loaded)]
        status, _ = context.call_internal_no_propagate(inside, helper.fndesc, helper.signature, unpacked)
        inside.ret(inside.zext(status.is_error, STORED_CODE.return_type))

        room = context.make_array(call.args[0])(context, builder, values[0])
        stored = cgutils.make_anonymous_struct(builder, [builder.ptrtoint(code, ir.IntType(64)), arguments])
        size = context.get_constant(types.int64, context.get_abi_sizeof(stored.type) // 8)
        with builder.if_then(builder.icmp_signed("<=", size, room.nitems)):
            builder.store(stored, builder.bitcast(room.data, stored.type.as_pointer()))
        return size

    infer_global(store_call, types.Function(Typing))
    lower_builtin(store_call, types.Array, types.Any)(lower)
    vars(store_call)["emitted_by"] = lower  # the cache's fingerprint follows it
    return store_call


def describe_type(kind: types.Type) -> str:
    """Text that differs whenever compiled code would. Numba's own leaves out the names of fields."""
    if isinstance(kind, types.BaseTuple):
        return f"{kind}{getattr(kind, 'fields', '')}({', '.join(map(describe_type, kind))})"
    return str(kind)


class Shelf(Protocol):
    """Where the compiled forms of one function are kept, by what they were compiled for."""

    def load(self, target: str) -> bytes | None: ...

    def save(self, target: str, content: bytes) -> None: ...


class _ShelfCache(NullCache):
    def __init__(self, shelf: Shelf) -> None:
        self.shelf = shelf

    def _target(self, kinds: Sequence[types.Type], context: BaseContext) -> str:
        return repr(([*map(describe_type, kinds)], context.codegen().magic_tuple(), numba.config.BOUNDSCHECK))

    def load_overload(self, kinds: Sequence[types.Type], context: BaseContext) -> CompileResult | None:
        content = self.shelf.load(self._target(kinds, context))
        # Numba would load its whole compiler first, which takes longer than all our kernels do.
        return None if content is None else CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, kinds: Sequence[types.Type], result: CompileResult) -> None:
        content = numba.core.serialize.dumps(result._reduce())
        self.shelf.save(self._target(kinds, result.target_context), content)


def _refuse_without_jit(*arguments: object) -> NoReturn:
    raise RuntimeError(
        "jagged-tbe's CPU kernels cannot run under NUMBA_DISABLE_JIT=1, because they work on raw addresses. "
        "Unset it; to step through kernels in a debugger, set NUMBA_ENABLE_CUDASIM=1 and use device='cuda'"
    )


def cached_njit(function: Callable[..., object], shelf: Shelf, nogil: bool) -> Dispatcher:
    if numba.config.DISABLE_JIT:
        return _refuse_without_jit
    njit = numba.njit(nogil=nogil, no_cfunc_wrapper=True, pipeline_class=_KernelCompiler, **KERNEL_OPTIONS)
    kernel = njit(function)
    kernel._cache = _ShelfCache(shelf)
    return kernel


def entry_point(kernel: Dispatcher, arguments: Sequence[object]) -> Callable[..., int]:
    """`kernel` compiled for the types of `arguments`, as a C function that takes those types on trust."""
    if numba.config.DISABLE_JIT:
        _refuse_without_jit()
    return kernel.compile(tuple(map(numba.typeof, arguments)))


def import_cuda_compiler() -> ModuleType:
    """numba-cuda, made ready for this NumPy."""
    # numba-cuda 0.30 still refers to np.row_stack, which NumPy 2.5 removed.
    if not hasattr(np, "row_stack"):
        np.row_stack = np.vstack  # type: ignore[attr-defined,misc,unused-ignore]
    import numba_cuda
    from numba import cuda  # noqa: F401

    return numba_cuda


class Cubin(NamedTuple):
    code: bytes
    name: str
    parameters: list[str]  # each one's type as the PTX declares it, such as "u64" or "f32"


def compile_cubin(function: Callable[..., None], kinds: tuple[types.Type, ...], ordinal: int) -> Cubin:
    """`function`, as a `@cuda.jit` kernel for that GPU."""
    from numba import cuda

    with COMPILER_LOCK, compiling(), cuda.gpus[ordinal]:
        kernel = cuda.jit(function).compile(kinds)
        library, name = kernel.library, kernel.entry_name
        (declared,) = re.findall(rf"\.entry {re.escape(name)}\((.*?)\)", library.get_asm_str(), re.DOTALL)
        return Cubin(bytes(library.get_cubin().code), name, re.findall(r"\.param \.(\w+)", declared))


def array_parameters(ndim: int) -> list[str]:
    """What a compiled kernel takes for an array, as `struct` codes.

    Two null pointers, which take no value, then size, itemsize, address, shape and strides.
    """
    return ["8x", "8x", "q", "q", "Q", *"q" * (2 * ndim)]
