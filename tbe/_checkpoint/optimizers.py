"""Optimizers as JSON. A file only names a class; the caller or `optim` supplies it."""

import contextlib
import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

import optim
from optim import Optimizer
from optim._optimizer import settings_of

_BUILT_IN = {
    name: member
    for name, member in vars(optim).items()
    if isinstance(member, type) and issubclass(member, Optimizer) and member is not Optimizer
}


def _encode(value: Any) -> Any:
    """JSON that keeps the type too: a rule rounds differently with a float32 setting than with a float."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {kind: _encode(value.tolist()), "dtype": value.dtype.name}
    if type(value) is float and not math.isfinite(value):
        return {"float": repr(value)}
    if value is None or type(value) in (bool, int, float, str, np.str_):
        return value
    if type(value) is list:
        return [_encode(item) for item in value]
    if type(value) is tuple:
        return {"tuple": _encode(list(value))}
    if type(value) is dict:
        return {"dict": _encode([list(item) for item in value.items()])}
    raise TypeError(type(value).__name__)


def _decode(value: Any) -> Any:
    match value:
        case list():
            return [_decode(item) for item in value]
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(_decode(items))
        case {"dict": items}:
            return dict(_decode(items))
        case {"scalar": number, "dtype": dtype} if np.dtype(dtype).kind in "biuf":
            return np.dtype(dtype).type(_decode(number))
        case {"array": items, "dtype": dtype} if np.dtype(dtype).kind in "biuf":
            return np.array(_decode(items), dtype)
        case dict():
            raise ValueError(f"an optimizer has the malformed setting {value!r}")
    return value


def _describe(optimizer: Optimizer) -> dict[str, Any]:
    cls = type(optimizer)
    settings = {}
    private = {}
    for name, value in settings_of(optimizer).items():
        try:
            settings[name] = _encode(value)
        except TypeError:
            if value is not getattr(cls, name, None):  # the class brings its own default along
                raise TypeError(
                    f"cannot save {cls.__name__}.{name} = {value!r}: a saved setting must be a number, "
                    "a string, a bool, None, or a tuple, list or dict of those"
                ) from None
    for name, value in getattr(optimizer, "__dict__", {}).items():
        if name.startswith("_") and not name.startswith("__"):
            with contextlib.suppress(TypeError):  # the constructor makes it again
                private[name] = _encode(value)
    return {
        "class": cls.__name__,
        "origin": "optim" if _BUILT_IN.get(cls.__name__) is cls else _origin(cls),
        "settings": settings,
        "private": private,
        "state": [[name, kind.value] for name, kind in optimizer.state.items()],
    }


def _origin(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def describe_optimizers(
    optimizers: Iterable[Optimizer | None],
) -> tuple[list[dict[str, Any]], dict[int, int]]:
    """A record for each distinct object, and the number of each object's record by its `id`."""
    distinct = {id(optimizer): optimizer for optimizer in optimizers if optimizer is not None}
    classes: dict[str, type] = {}
    for cls in map(type, distinct.values()):
        if classes.setdefault(_origin(cls), cls) is not cls:
            raise ValueError(f"cannot save two different optimizer classes that are both {_origin(cls)}")
    return [_describe(optimizer) for optimizer in distinct.values()], {k: i for i, k in enumerate(distinct)}


def checked_classes(optimizers: Any) -> list[type[Optimizer]]:
    """The `optimizers` argument of a load."""
    classes: list[Any] = list(optimizers) if isinstance(optimizers, Iterable) else [None]
    if not all(isinstance(cls, type) and issubclass(cls, Optimizer) for cls in classes):
        raise TypeError(f"optimizers must be a list of subclasses of optim.Optimizer, got {optimizers!r}")
    return list(dict.fromkeys(classes))


def _find_class(name: str, origin: str, classes: Sequence[type[Optimizer]], shared_name: bool) -> Any:
    if origin == "optim":
        if name not in _BUILT_IN:
            raise ValueError(f"it uses the optimizer {name!r}, which `optim` does not have")
        return _BUILT_IN[name]
    # A class may have moved since, say from a notebook to a module. Its origin only breaks ties.
    found = [cls for cls in classes if cls.__name__ == name]
    if len(found) > 1 or shared_name:
        found = [cls for cls in found if _origin(cls) == origin]
    if len(found) != 1:
        raise ValueError(f"it uses the optimizer {origin}; pass that one class, as in optimizers=[{name}]")
    return found[0]


def _restore(cls: Any, record: dict[str, Any]) -> Optimizer:
    settings = {name: _decode(value) for name, value in record["settings"].items()}
    private = {name: _decode(value) for name, value in record["private"].items()}
    signature = inspect.signature(cls.__init__)
    arguments = {name: value for name, value in settings.items() if name in signature.parameters}
    try:
        signature.bind(None, **arguments)
    except TypeError:  # its constructor takes something other than its settings
        optimizer = cls.__new__(cls)
        known = {name for name in settings if not name.startswith("_")}
    else:
        optimizer = cls(**arguments)
        known = set(settings_of(optimizer))
    unknown = [name for name in settings if name not in known]
    unknown += [name for name in private if not name.startswith("_") or name.startswith("__")]
    if unknown:
        raise ValueError(f"it has the settings {unknown}, which {cls.__name__} does not")
    # A constructor may derive or rescale settings, and they may have been assigned to since.
    for name, value in {**settings, **private, "_sealed": True}.items():
        if getattr(optimizer, name, ...) is not value:
            object.__setattr__(optimizer, name, value)
    optimizer.check()
    state = [[name, kind.value] for name, kind in optimizer.state.items()]
    if state != record["state"]:
        raise ValueError(f"it holds the state {record['state']} for {cls.__name__}, which now keeps {state}")
    return optimizer


def restore_optimizers(records: list[dict[str, Any]], classes: Sequence[type[Optimizer]]) -> list[Optimizer]:
    """The inverse of `describe_optimizers`. `classes` are the user-written ones."""
    written = {(record["class"], record["origin"]) for record in records if record["origin"] != "optim"}
    names = [name for name, _ in written]
    optimizers = []
    for record in records:
        shared_name = names.count(record["class"]) > 1
        cls = _find_class(record["class"], record["origin"], classes, shared_name)
        optimizers.append(_restore(cls, record))
    return optimizers
