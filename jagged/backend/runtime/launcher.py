"""Launching a `@cuda.jit` kernel from prepared parameters.

numba-cuda types and marshals every argument at every launch, which takes longer than most of our
kernels run. Here Numba only compiles. The cubin is kept on disk, and the driver gets its
parameters from one `struct.pack_into`.
"""

import ctypes
import os
import pickle
import struct
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numba
import numpy as np

from jagged.backend.compiler.cache import DiskCache, fingerprint
from jagged.backend.compiler.numba_internals import Cubin, array_parameters, compile_cubin, describe_type
from jagged.backend.kernels import ItemKernel
from jagged.backend.runtime.cuda_stack import explain_link_errors
from jagged.backend.runtime.device import Launch

_BLOCK = 128
_MAX_BLOCKS = 1 << 16
_SLOT = 8  # bytes of the parameter block for each parameter


def _flatten(arguments: tuple[Any, ...], values: list[object], kinds: list[object]) -> None:
    """Add the arguments' parameters to `values`, and all that their compiled types depend on to `kinds`."""
    for argument in arguments:
        kind = type(argument)
        kinds.append(kind)
        if kind is int or isinstance(argument, np.generic | int | float):
            values.append(argument)
        elif isinstance(argument, tuple):
            kinds.append(len(argument))
            _flatten(argument, values, kinds)
        else:
            if not argument.flags.c_contiguous:
                raise ValueError("a kernel takes only contiguous arrays")
            shape = argument.shape
            dtype = argument.dtype
            values += (argument.size, dtype.itemsize, argument.data.ptr, *shape, *argument.strides)
            kinds += (dtype, len(shape))


def _on_host(argument: Any) -> object:
    """Something that Numba types as it would `argument`."""
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(_on_host, argument))
    return argument if np.isscalar(argument) else np.empty((1,) * argument.ndim, argument.dtype)


def _codes(argument: Any) -> Iterator[str]:
    """The `struct` code of each parameter."""
    if isinstance(argument, tuple):
        for item in argument:
            yield from _codes(item)
    elif np.isscalar(argument):
        yield np.dtype(type(argument)).char
    else:
        yield from array_parameters(argument.ndim)


def _check(code: object) -> None:
    if code:
        from cuda.bindings import driver

        raise RuntimeError(f"the CUDA driver reported {driver.CUresult(code).name}")


def _checked(result: tuple[Any, ...]) -> Any:
    """The value that a call of the driver returned."""
    _check(result[0])
    return result[1]


@cache
def _launch_kernel() -> Callable[..., int]:
    """The driver's own function. Its wrapper in cuda.bindings takes longer than the launch does."""
    launch = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1").cuLaunchKernel
    launch.argtypes = [ctypes.c_void_p, *[ctypes.c_uint] * 7, *[ctypes.c_void_p] * 3]
    return launch


class _LoadedKernel:
    """A kernel, loaded on one GPU, for one kind of arguments."""

    def __init__(self, cubin: Cubin, codes: list[str]) -> None:
        from cuda.bindings import driver

        packed = [(code in ("f", "d"), 8 * struct.calcsize(code)) for code in codes]
        if packed != [(kind[0] == "f", int(kind[1:])) for kind in cubin.parameters]:
            raise RuntimeError(
                f"this numba-cuda compiled {cubin.name} to take {cubin.parameters}, but it would be given "
                f'{codes}; pip install "numba-cuda>=0.30.4,<0.31"'
            )
        self.module = _checked(driver.cuModuleLoadData(cubin.code))
        function = _checked(driver.cuModuleGetFunction(self.module, cubin.name.encode()))
        self._function = int(function)
        self._format = struct.Struct("".join(f"{code}{_SLOT - struct.calcsize(code)}x" for code in codes))
        self._idle: list[tuple[bytearray, int]] = []  # the driver is done with a block when a launch returns

    def _new_block(self) -> tuple[bytearray, int]:
        """Return room for the parameters, and the address of the list of pointers to them that follows."""
        size = self._format.size
        block = bytearray(2 * size)
        address = ctypes.addressof(ctypes.c_char.from_buffer(block))
        struct.pack_into(f"{size // _SLOT}Q", block, size, *range(address, address + size, _SLOT))
        return block, address + size

    def launch(self, blocks: int, stream: int, parameters: list[object], keep_alive: object) -> None:
        try:
            block, pointers = self._idle.pop()
        except IndexError:
            block, pointers = self._new_block()
        self._format.pack_into(block, 0, *parameters)
        _check(_launch_kernel()(self._function, blocks, 1, 1, _BLOCK, 1, 1, 0, stream, pointers, 0))
        self._idle.append((block, pointers))


class Launcher:
    """Launches on one GPU, which must be current. `target` names all else that a cubin depends on."""

    def __init__(self, ordinal: int, target: str) -> None:
        self._ordinal = ordinal
        self._target = target
        self._loaded: dict[tuple[object, ...], _LoadedKernel] = {}

    def _cubin(self, function: Callable[..., None], name: str, arguments: tuple[object, ...]) -> Cubin:
        kinds = tuple(numba.typeof(_on_host(argument)) for argument in arguments)
        cache = DiskCache(f"{name}_{fingerprint(function)}")
        target = repr((self._target, *map(describe_type, kinds)))
        if (content := cache.load(target)) is not None:
            return Cubin(*pickle.loads(content))
        with explain_link_errors():
            cubin = compile_cubin(function, kinds, self._ordinal)
        cache.save(target, pickle.dumps(tuple(cubin)))
        return cubin

    def prepare(
        self, kernel: ItemKernel, items: int, arguments: tuple[object, ...], lanes: int, stream: int
    ) -> Launch:
        parameters: list[object] = [items]
        kinds: list[object] = [kernel, lanes]
        _flatten(arguments, parameters, kinds)
        key = tuple(kinds)
        loaded = self._loaded.get(key)
        if loaded is None:
            cubin = self._cubin(kernel.on_cuda(lanes), kernel.body.__name__, (int(items), arguments))
            loaded = self._loaded[key] = _LoadedKernel(cubin, [*_codes((int(items), arguments))])
        blocks = min(-(-int(items) * lanes // _BLOCK), _MAX_BLOCKS)
        return partial(loaded.launch, blocks, stream, parameters, keep_alive=arguments)
