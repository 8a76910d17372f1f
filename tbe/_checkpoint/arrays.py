"""The user's own `arrays` as tensors of a file, and back.

A plain array is one tensor. A JaggedTensor or an optimizer's State is several, and one more tensor holds the
JSON that says how they fit together. A loaded collection so keeps them all as they lie, by tensor name.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from jagged import JaggedTensor
from jagged._arguments import ArrayLike, as_array
from jagged._storage.tensor_file import TensorFile, namespaced
from jagged.backend.devices import to_host
from jagged.backend.dtypes import Array
from optim import State
from tbe._tables.store import Contents

UserArrays: TypeAlias = Mapping[str, ArrayLike | JaggedTensor | State]

_ARRAY = "array"
_PART = "part"
_LAYOUT = "layout"


def _take_apart(value: Any, label: str, parts: list[Array]) -> object:
    """Append the arrays of `value` to `parts`, and return JSON in which each is its place there."""
    if isinstance(value, State):
        for name in value:
            if type(name) not in (str, int):
                raise TypeError(f"the keys of {label} must be strings or integers, got {name!r}")
        items = [[name, _take_apart(item, f"{label}[{name!r}]", parts)] for name, item in value.items()]
        return {"state": items, "step": int(value.step)}
    if isinstance(value, JaggedTensor):
        value = value.to("cpu")  # this reports any fault that a GPU has found in it
        fields = {"values": value.values(), "weights": value.weights_or_none(), "offsets": value.offsets()}
        places = {
            name: _take_apart(array, label, parts) for name, array in fields.items() if array is not None
        }
        return {"jagged": places, "mark": value._mark}
    array = as_array(value, label)
    if array.dtype.hasobject:
        raise TypeError(f"cannot save {label}: it must be an array of numbers, got {type(value).__name__}")
    parts.append(array)
    return len(parts) - 1


def _put_together(layout: object, file: TensorFile) -> Any:
    match layout:
        case int():
            return file.read(f"{layout}.{_PART}")
        case {"state": items, "step": int(step)}:
            state = State({name: _put_together(item, file) for name, item in items})
            state.step = step
            return state
        case {"jagged": places, "mark": mark}:
            tensor = JaggedTensor(**{name: _put_together(place, file) for name, place in places.items()})
            tensor._mark = None if mark is None else tuple(mark)
            return tensor
    raise ValueError(f"an entry of its arrays is of the unknown kind {layout!r:.200}")


def array_tensors(arrays: UserArrays) -> dict[str, Array]:
    """The `arrays` argument of a save, as `Contents.arrays` holds it."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays must be a dict of arrays by name, got {type(arrays).__name__}")
    plain = {}
    layouts: dict[str, object] = {}
    parts: list[Array] = []
    for name, value in arrays.items():
        if not isinstance(name, str):
            raise TypeError(f"the names of arrays must be strings, got {name!r}")
        if isinstance(value, JaggedTensor | State):
            layouts[name] = _take_apart(value, f"arrays[{name!r}]", parts)
        else:
            plain[name] = as_array(value, f"arrays[{name!r}]")
            layouts[name] = None
    tensors = namespaced(_ARRAY, plain)
    if len(plain) < len(arrays):
        tensors |= namespaced(_PART, {str(place): part for place, part in enumerate(parts)})
        tensors[f"{_LAYOUT}.{_PART}"] = np.frombuffer(json.dumps(layouts).encode(), np.uint8)
    return tensors


def replace_kept(contents: Contents, saved: Mapping[str, Array]) -> None:
    """After a save with new arrays, a later save must not bring back those of the file that was loaded."""
    if contents.arrays:
        contents.arrays = {name: np.array(to_host(array)) for name, array in saved.items()}


def array_names(file: TensorFile) -> list[str]:
    """The names of the file's tensors that `array_tensors` gave."""
    return [*file.namespace(_ARRAY).values(), *file.namespace(_PART).values()]


def kept_arrays(file: TensorFile, mapped: bool = False) -> dict[str, np.ndarray]:
    """`Contents.arrays` for a collection that is loaded from `file`."""
    return {name: file.map(name, "r") if mapped else file.read(name) for name in array_names(file)}


def read_arrays(file: TensorFile) -> dict[str, Any]:
    """The `arrays` that were given to a save, on the host."""
    plain = {name: file.read(stored) for name, stored in file.namespace(_ARRAY).items()}
    if not file.namespace(_PART):
        return plain
    layouts = json.loads(file.read(f"{_LAYOUT}.{_PART}").tobytes())
    return {
        name: plain[name] if layout is None else _put_together(layout, file)
        for name, layout in layouts.items()
    }
