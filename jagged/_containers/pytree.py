"""A `KeyedTensor` as a JAX pytree, whose one leaf is its array. Nothing here imports JAX."""

import contextlib
import functools
import sys
from typing import Any, NamedTuple

import numpy as np

from jagged.backend.devices import CPU, Device, device_of, native, to_host
from jagged.backend.runtime.gpu import Gpu


class _Layout(NamedTuple):
    """All of a tensor but its array. `jax.jit` compiles a function once for each layout."""

    keys: tuple[str, ...]
    length_per_key: tuple[int, ...]
    key_dim: int
    device: Device


@functools.cache
def register_pytree(cls: type) -> None:
    """Tell JAX, which must be imported already, how to take a tensor apart and put it together."""
    register = sys.modules["jax"].tree_util.register_pytree_node
    with contextlib.suppress(ValueError):  # Another thread, or the program, has registered it already.
        register(cls, _flatten, functools.partial(_unflatten, cls))


def to_jax(values: Any) -> Any:
    """JAX takes NumPy's arrays and its own as they are, but not CuPy's."""
    jax = sys.modules["jax"]
    if isinstance(values, jax.Array) or device_of(values) is CPU:
        return values
    if isinstance(device_of(values), Gpu) and jax.default_backend() == "gpu":
        return jax.numpy.from_dlpack(values)
    return to_host(values)


def _from_jax(values: Any, device: Device) -> Any:
    """Bring a result back to `device`, since JAX computes on its own default one."""
    jax = sys.modules["jax"]
    # JAX also builds trees of tracers, shapes and placeholders, which hold no data.
    if not isinstance(values, jax.Array) or isinstance(values, jax.core.Tracer):
        return values
    on_host = all(place.platform == "cpu" for place in values.devices())
    if device is CPU:
        return values if on_host else np.asarray(values)
    if device_of(values) is device:
        return native(values)
    return device.put(np.asarray(values))


def _flatten(tensor: Any) -> tuple[list[Any], _Layout]:
    layout = _Layout(tensor._keys, tensor._length_per_key, tensor._key_dim, tensor._device)
    return [to_jax(tensor._values)], layout


def _unflatten(cls: type, layout: _Layout, leaves: list[Any]) -> Any:
    tensor: Any = object.__new__(cls)
    tensor._keys = layout.keys
    tensor._length_per_key = layout.length_per_key
    tensor._key_dim = layout.key_dim
    tensor._device = layout.device
    tensor._values = _from_jax(leaves[0], layout.device)
    return tensor
