"""How containers are pickled and copied, and how they keep what they work out."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar

from jagged.backend.devices import CPU, Device, device_of, follows_data, get_device, to_host
from jagged.pickling import PickledByName

Value = TypeVar("Value")
State = dict[str, Any]


class derived(Generic[Value]):
    """`functools.cached_property` without the lock, which a fork could leave held."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value


class Stateful(PickledByName):
    """An object whose state is builtins and arrays. Only pickling takes the arrays to the host."""

    _device: Device

    def _state(self) -> State:
        """The attributes, less those that can be derived again."""
        is_derived = {name: isinstance(getattr(type(self), name, None), derived) for name in vars(self)}
        state = {name: item for name, item in vars(self).items() if not is_derived[name]}
        return state | {"_device": self._device.name}

    def _restore(self, state: State) -> None:
        vars(self).update(state, _device=device_of(state["_values"]))

    def __getstate__(self) -> State:
        state = self._state()
        moved = [name for name, item in state.items() if device_of(item) is not CPU]
        return state | {name: to_host(state[name]) for name in moved} | {"_moved": moved}

    def __setstate__(self, state: State) -> None:
        for name in state.pop("_moved", ()):
            state[name] = get_device(state["_device"]).put(state[name])
        self._restore(state)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    @follows_data
    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        twin._restore(copy.deepcopy(self._state(), memo))
        return twin

    def device(self) -> str:
        """Where the arrays are: "cpu" or "cuda"."""
        return self._device.name
