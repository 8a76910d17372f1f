"""The array type of the simulated GPU. Like CuPy's, it never turns into NumPy by accident."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar, cast

import numpy as np

from jagged.backend.runtime.device import Device

_NOT_IMPLICIT = "Implicit conversion between a device array and NumPy is not allowed; use .get() or .to()"


def unwrap(value: Any) -> Any:
    """The NumPy arrays behind any simulated arrays in `value`. Host arrays are refused."""
    if isinstance(value, SimulatedArray):
        return value._memory
    if isinstance(value, np.ndarray):
        raise TypeError(_NOT_IMPLICIT)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(map(unwrap, value))
    return value


def on_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """A NumPy function that takes and returns simulated arrays."""

    def call(*arguments: object, **options: object) -> Any:
        options = {name: unwrap(value) for name, value in options.items()}
        return SimulatedArray(np.asarray(function(*unwrap(arguments), **options)))

    return call


class SimulatedArray:
    """Stands in for `cupy.ndarray` under NUMBA_ENABLE_CUDASIM=1."""

    home: ClassVar[Device]
    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, memory: np.ndarray) -> None:
        self._memory = memory

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "dtype", "ndim", "size", "itemsize", "nbytes", "strides", "flags"):
            return getattr(self._memory, name)
        if name in ("reshape", "ravel", "view", "astype", "copy", "sum", "mean", "min", "max", "any", "all"):
            return on_device(getattr(self._memory, name))
        raise AttributeError(f"a simulated device array has no attribute {name!r}")

    @property
    def T(self) -> "SimulatedArray":
        return SimulatedArray(self._memory.T)

    def as_array(self) -> np.ndarray:
        """Itself, typed as every device's arrays are."""
        return cast(np.ndarray, self)

    def get(self) -> np.ndarray:
        """A copy on the host."""
        return self.home.read(self.as_array())

    def set(self, array: np.ndarray) -> None:
        """Copy a host array in."""
        self._memory[...] = array

    def sort(self) -> None:
        self._memory.sort()

    def fill(self, value: float) -> None:
        self._memory.fill(value)

    def item(self) -> Any:
        return self.get().item()

    def tolist(self) -> Any:
        return self.get().tolist()

    def __array__(self, *arguments: object, **options: object) -> np.ndarray:
        raise TypeError(_NOT_IMPLICIT)

    def __dlpack__(self, **options: Any) -> Any:
        return self._memory.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._memory.__dlpack_device__()

    def __len__(self) -> int:
        return len(self._memory)

    def __bool__(self) -> bool:
        return bool(self.get())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def _index(self, index: object) -> Any:
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            if isinstance(part, SimulatedArray) and part.dtype == bool:
                part.get()  # CuPy must wait for the device to learn the result's size
        return tuple(part._memory if isinstance(part, SimulatedArray) else part for part in parts)

    def __getitem__(self, index: object) -> "SimulatedArray":
        return SimulatedArray(np.asarray(self._memory[self._index(index)]))

    def __setitem__(self, index: object, value: object) -> None:
        self._memory[self._index(index)] = unwrap(value)

    def __repr__(self) -> str:
        return f"SimulatedArray({self.get()!r})"


def _add_operators() -> None:
    def swapped(function: Callable[[object, object], object]) -> Callable[[object, object], object]:
        return lambda left, right: function(right, left)

    for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert"):
        setattr(SimulatedArray, f"__{name}__", on_device(getattr(operator, f"__{name}__")))
    for name in (
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "matmul",
        "lshift",
        "rshift",
    ):
        function = getattr(operator, f"__{name}__")
        setattr(SimulatedArray, f"__{name}__", on_device(function))
        setattr(SimulatedArray, f"__r{name}__", on_device(swapped(function)))
        setattr(SimulatedArray, f"__i{name}__", on_device(getattr(operator, f"__i{name}__")))


_add_operators()
