"""The on-disk cache of compiled CPU kernels.

Numba's own cache misses edits to functions in other files, and lets two processes mix up the
variants of one closure. Here a file's name is a digest of everything its code depends on.
"""

import contextlib
import dataclasses
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.caching import NullCache
from numba.core.compiler import CompileResult
from numba.misc.appdirs import user_cache_dir

_PACKAGES = ("jagged", "optim", "tbe")
_DIGEST_BYTES = 32


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _PACKAGES


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _describe_function(function: FunctionType, seen: dict[Any, int]) -> Iterator[str]:
    yield function.__module__  # a cached kernel imports it
    for code in _code_objects(function.__code__):
        yield code.co_code.hex()
        yield from _describe((code.co_consts, code.co_names), seen)
        for name in code.co_names:
            value = function.__globals__.get(name)
            if isinstance(value, ModuleType) and _is_ours(value.__name__):
                value = [vars(value).get(attribute) for attribute in code.co_names]
            yield from _describe(value, seen)
    yield from _describe([cell.cell_contents for cell in function.__closure__ or ()], seen)
    yield from _describe((function.__defaults__, vars(function)), seen)


def _describe(value: Any, seen: dict[Any, int]) -> Iterator[str]:
    """Text that changes whenever `value`, or any of our code that it reaches, does."""
    if isinstance(value, int | float | str | np.dtype | np.generic | None):
        yield repr(value)
    elif isinstance(value, tuple | list | frozenset | dict):
        items = value.items() if isinstance(value, dict) else value
        yield f"({len(items)}"
        for item in sorted(items, key=repr) if isinstance(value, frozenset) else items:
            yield from _describe(item, seen)
    elif isinstance(value, FunctionType | type):
        yield f"{value.__name__}#{seen.get(value)}"
        if value not in seen and (_is_ours(value.__module__) or hasattr(value, "is_kernel_code")):
            seen[value] = len(seen)
            if isinstance(value, FunctionType):
                yield from _describe_function(value, seen)
            else:
                methods = [getattr(member, "fget", member) for member in vars(value).values()]
                yield from _describe([m for m in methods if isinstance(m, FunctionType)], seen)
                yield from _describe(value.__bases__, seen)
    elif dataclasses.is_dataclass(value):
        fields = [getattr(value, field.name) for field in dataclasses.fields(value)]
        yield from _describe((type(value), fields), seen)
    else:
        yield getattr(value, "__name__", "")


def fingerprint(function: Any) -> str:
    """A digest of a function's bytecode, its closure, and the functions and constants it uses."""
    versions = (sys.version, numba.__version__, llvmlite.__version__)
    return hashlib.sha256("\0".join((*versions, *_describe_function(function, {}))).encode()).hexdigest()[:24]


def cache_folder() -> Path:
    """Where compiled kernels are kept. Deleting it is always safe."""
    return Path(numba.config.CACHE_DIR or user_cache_dir("numba", False), "jagged-tbe")


class DiskCache(NullCache):
    """One self-checking file per kernel variant, signature and CPU. Any I/O fault is a miss."""

    def __init__(self, name: str) -> None:
        self.name = name

    def _path(self, argument_types: Any, context: Any) -> Path:
        target = repr((tuple(argument_types), context.codegen().magic_tuple(), numba.config.BOUNDSCHECK))
        return cache_folder() / f"{self.name}-{hashlib.sha256(target.encode()).hexdigest()[:16]}.bin"

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            content = self._path(signature, context).read_bytes()
        except OSError:
            return None
        digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if hashlib.sha256(payload).digest() != digest:
            return None
        # Numba would load its whole compiler first, which takes longer than all our kernels do.
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: Any, result: Any) -> None:
        payload = numba.core.serialize.dumps(result._reduce())
        path = self._path(signature, result.target_context)
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder, path.name)
                draft.write_bytes(hashlib.sha256(payload).digest() + payload)
                os.replace(draft, path)
