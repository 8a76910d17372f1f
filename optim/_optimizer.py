"""The contract that every optimizer meets."""

from __future__ import annotations

import abc
import copy
import dataclasses
import inspect
import numbers
from collections.abc import Callable, Mapping
from types import MemberDescriptorType
from typing import Any

import optim._standalone as _standalone
from jagged.backend.devices import CPU, follows_data
from jagged.pickling import PickledByName
from optim._compiler.state import State, StateKind
from optim._standalone import Gradient, Params

# Attributes of a class that count as settings. The last is an entry of `__slots__`.
_SETTING_TYPES = numbers.Real | str | tuple | None | MemberDescriptorType


def _check_defaults(optimizer: object) -> None:
    """A dataclass ignores a subclass's new default unless that is a field too."""
    cls = type(optimizer)
    for field in dataclasses.fields(optimizer) if dataclasses.is_dataclass(optimizer) else ():
        default = getattr(cls, field.name, field.default)
        is_overridden = default is not field.default and not inspect.isdatadescriptor(default)
        has_old_default = getattr(optimizer, field.name, default) is field.default
        if is_overridden and has_old_default and default != field.default:
            raise TypeError(
                f"{cls.__name__}.{field.name} = {default!r} would be ignored; "
                "give it a type annotation, and its class @dataclass"
            )


class _OptimizerType(abc.ABCMeta):
    """Checks an optimizer once its constructor, usually a dataclass's, has set every field."""

    @property
    def __signature__(cls) -> inspect.Signature:
        """The constructor's parameters. Without this, `help` would show those of `__call__` below."""
        constructor = inspect.getattr_static(cls, "__init__")
        if constructor is object.__init__:
            return inspect.Signature()
        return inspect.Signature(list(inspect.signature(constructor).parameters.values())[1:])

    def __call__(cls, *arguments: Any, **settings: Any) -> Any:
        optimizer = super().__call__(*arguments, **settings)
        if not callable(getattr(optimizer, "rule", None)):
            raise TypeError(f"{cls.__name__} must define rule(self, t, w, g, *state)")
        _check_defaults(optimizer)
        optimizer.check()
        layout = optimizer.state
        if not isinstance(layout, Mapping) or not all(
            isinstance(name, str) and isinstance(kind, StateKind) for name, kind in layout.items()
        ):
            raise TypeError(f"{cls.__name__}.state must map names to PER_ROW or PER_ELEMENT, got {layout!r}")
        object.__setattr__(optimizer, "_sealed", True)
        return optimizer


class Optimizer(PickledByName, metaclass=_OptimizerType):
    """Settings, and a rule that steps one row.

    Subclass it as a dataclass whose fields are the settings. `state` names what is kept for each
    row, as float32 starting at 0; it may be a property that depends on the settings.
    `rule(self, t, w, g, *state)` gets the step count (from 1), the row, its summed gradient and its
    state, and returns the new row followed by the new state.

    >>> from dataclasses import dataclass
    >>> import numpy as np
    >>> from optim import SparseGradient
    >>> from optim.rowmath import sign
    >>> @dataclass
    ... class SignSGD(Optimizer):
    ...     lr: float = 0.5
    ...     def rule(self, t, w, g):
    ...         return w - self.lr * sign(g)
    >>> weight, optimizer = np.zeros((2, 2), "float32"), SignSGD()
    >>> optimizer.apply(weight, optimizer.init(weight), SparseGradient([1], [[3.0, -0.1]]))
    >>> weight
    array([[ 0. ,  0. ],
           [-0.5,  0.5]], dtype=float32)
    """

    __slots__ = ("_sealed",)  # kept out of vars(), which holds the settings alone
    _device = CPU  # it holds no arrays

    state: Any = {}
    rule: Callable[..., Any]

    def check(self) -> None:
        """Raise if the settings are invalid. Runs at construction and before every assignment."""

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(self, "_sealed"):
            self._check_assignment(name, value)
        object.__setattr__(self, name, value)

    def __getstate__(self) -> object:
        return object.__getstate__(self)  # old pickle protocols refuse slots unless this is spelled out

    def __setstate__(self, state: Any) -> None:
        """Copies go around `__setattr__`, which a frozen dataclass refuses."""
        for attributes in state if isinstance(state, tuple) else [state]:
            for name, value in (attributes or {}).items():
                object.__setattr__(self, name, value)

    def _check_assignment(self, name: str, value: object) -> None:
        settings = settings_of(self)
        if name not in settings:
            raise AttributeError(f"{type(self).__name__} has no setting {name!r}; it has {list(settings)}")
        trial = copy.copy(self)
        object.__delattr__(trial, "_sealed")
        Optimizer.__setattr__(trial, name, value)  # even if its dataclass is frozen
        trial.check()
        if list(trial.state.items()) != list(self.state.items()):
            raise ValueError(
                f"setting {name}={value!r} would change the state of {type(self).__name__} from "
                f"{list(self.state)} to {list(trial.state)}; make a new optimizer instead"
            )

    @follows_data
    def init(self, params: Params) -> State:
        """Fresh state for a NumPy or CuPy array that the caller owns, or for a dict of them."""
        return _standalone.init(self, params)

    @follows_data
    def apply(
        self,
        params: Params,
        state: State,
        grads: Gradient | Mapping[str, Gradient],
        *,
        check_finite: bool | None = None,
    ) -> None:
        """One step of `params` and their `state`, in place. A row is an array's last axis.

        A gradient is shaped like its array, or is a `SparseGradient` of some rows of a 2-D one. For a
        dict of arrays, `grads` is a dict too; an array that it leaves out is not stepped.
        With `check_finite`, a NaN or infinite gradient is a `ValueError` before any write. It is on by
        default, except on a GPU, where it makes the host wait.

        >>> import numpy as np, optim
        >>> params, optimizer = {"w": np.ones((2, 2), "f4"), "b": np.zeros(2, "f4")}, optim.SGD(lr=0.5)
        >>> optimizer.apply(params, optimizer.init(params), {"w": np.eye(2), "b": [1, 2]})
        >>> params["b"]
        array([-0.5, -1. ], dtype=float32)
        """
        _standalone.apply(self, params, state, grads, check_finite)


def settings_of(optimizer: Optimizer) -> dict[str, Any]:
    """The settings by name: a dataclass's fields, and any other plain attributes."""
    names = list(getattr(optimizer, "__dataclass_fields__", ()))
    for owner in (optimizer, *type(optimizer).__mro__):
        for name, value in getattr(owner, "__dict__", {}).items():
            if not name.startswith("_") and (owner is optimizer or isinstance(value, _SETTING_TYPES)):
                names.append(name)
    return {name: getattr(optimizer, name) for name in names if name != "state" and hasattr(optimizer, name)}
