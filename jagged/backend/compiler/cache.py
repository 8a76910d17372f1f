"""The on-disk cache of compiled kernels.

Numba's own cache misses edits to functions in other files, and lets two processes mix up the
variants of one closure. Here a file's name is a digest of everything its code depends on.
"""

import dataclasses
import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

import llvmlite
import numba
import numpy as np

from jagged.backend.caller import is_ours
from jagged.backend.compiler.numba_internals import cache_root

_DIGEST_BYTES = 32


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _describe_function(function: FunctionType, seen: dict[object, int]) -> Iterator[str]:
    yield function.__module__  # a cached kernel imports it
    for code in _code_objects(function.__code__):
        yield code.co_code.hex()
        yield from _describe((code.co_consts, code.co_names), seen)
        for name in code.co_names:
            value = function.__globals__.get(name)
            if isinstance(value, ModuleType) and is_ours(value.__name__):
                value = [vars(value).get(attribute) for attribute in code.co_names]
            yield from _describe(value, seen)
    yield from _describe([cell.cell_contents for cell in function.__closure__ or ()], seen)
    yield from _describe((function.__defaults__, vars(function)), seen)


def _describe(value: object, seen: dict[object, int]) -> Iterator[str]:
    """Text that changes whenever `value`, or any of our code that it reaches, does."""
    if isinstance(value, int | float | str | bytes | np.dtype | np.generic | None):
        yield repr(value)
    elif isinstance(value, np.ndarray):  # Numba compiles a global array in as a constant
        yield repr((value.dtype, value.shape, value.tobytes()))
    elif isinstance(value, tuple | list | frozenset | dict):
        items = value.items() if isinstance(value, dict) else value
        yield f"({len(items)}"
        for item in sorted(items, key=repr) if isinstance(value, frozenset) else items:
            yield from _describe(item, seen)
    elif isinstance(value, FunctionType | type):
        yield f"{value.__name__}#{seen.get(value)}"
        if value not in seen and (is_ours(value.__module__) or hasattr(value, "is_kernel_code")):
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


def fingerprint(function: Callable[..., object]) -> str:
    """A digest of a function's bytecode, its closure, and the functions and constants it uses."""
    assert isinstance(function, FunctionType)
    versions = (sys.version, numba.__version__, llvmlite.__version__)
    return hashlib.sha256("\0".join((*versions, *_describe_function(function, {}))).encode()).hexdigest()[:24]


@dataclasses.dataclass(frozen=True)
class DiskCache:
    """One self-checking file for each thing that a kernel is compiled for. Any I/O fault is a miss."""

    name: str

    def _path(self, target: str) -> Path:
        """Deleting the folder is always safe."""
        digest = hashlib.sha256(target.encode()).hexdigest()[:16]
        return cache_root() / "jagged-tbe" / f"{self.name}-{digest}.bin"

    def load(self, target: str) -> bytes | None:
        stored = b""
        with suppress(OSError):
            stored = self._path(target).read_bytes()
        digest = stored[:_DIGEST_BYTES]
        content = stored[_DIGEST_BYTES:]
        return content if hashlib.sha256(content).digest() == digest else None

    def save(self, target: str, content: bytes) -> None:
        path = self._path(target)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                draft = Path(folder, path.name)
                draft.write_bytes(hashlib.sha256(content).digest() + content)
                os.replace(draft, path)
