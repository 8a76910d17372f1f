"""`Optimizer.init` and `Optimizer.apply`: steps of arrays that the caller owns."""

import math
import operator
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jagged.backend.devices import CPU, common_device, device_of
from jagged.backend.dtypes import FLOAT32, MAX_DIM, ROW_ITEMSIZES, Array, is_real, is_row_dtype
from jagged.backend.runtime.commit import Commit
from jagged.internal import ArrayLike, as_array
from optim._compiler.state import State, zero_state
from optim._compiler.tracing import HasRule, trace
from optim._sparse_gradient import SparseGradient, check_fits
from optim._step import Target, Written, spans_of

Gradient = SparseGradient | ArrayLike

_FLAT_DIM = 64  # a rule that treats all elements alike runs on rows of this many, whatever the array's shape


def _check_in_place(array: Array, name: str, is_state: bool = False) -> None:
    on_host = device_of(array) is CPU
    if on_host and not isinstance(array, np.ndarray):
        raise TypeError(
            f"{name} must be a NumPy or CuPy array to be updated in place, got {type(array).__name__}"
        )
    if not (array.dtype == FLOAT32 or (not is_state and is_row_dtype(array.dtype) and array.dtype.isnative)):
        dtypes = "float32" if is_state else " or ".join(ROW_ITEMSIZES)
        raise TypeError(f"{name} must be {dtypes} to be updated in place, got {array.dtype}")
    if not array.flags.c_contiguous or (on_host and not array.flags.aligned):
        raise ValueError(f"{name} must be C-contiguous and aligned to be updated in place")
    if on_host and not array.flags.writeable:
        raise ValueError(f"{name} is read-only, so it cannot be updated in place")


def init(optimizer: HasRule, params: Array, name: str = "weight") -> State:
    if isinstance(params, Mapping):
        return State({key: init(optimizer, array, f"params[{key!r}]") for key, array in params.items()})
    _check_in_place(params, name)
    return State(zero_state(optimizer.state, params.shape, device_of(params)))


class _Checked(NamedTuple):
    """An array and its state, found fit to be stepped. It is kept with the state, since checks take time."""

    arrays: tuple[Array, ...]
    facts: list[object]  # what can change about them
    targets: dict[int, Target]  # by the length of a row
    spans: list[tuple[int, int]]


def _facts(optimizer: HasRule, arrays: tuple[Array, ...]) -> list[object]:
    return [
        optimizer.state,
        *[(array.shape, array.dtype, getattr(array.flags, "num", 0)) for array in arrays],
    ]


def _checked(optimizer: HasRule, weight: Array, state: object, name: str) -> _Checked:
    if not isinstance(state, State):
        raise TypeError(f"state must come from optimizer.init, got {type(state).__name__}")
    layout, known = optimizer.state, state._prepared
    if state.keys() != layout.keys():
        raise ValueError(f"{type(optimizer).__name__} keeps the state {list(layout)}, got {list(state)}")
    arrays = (weight, *[state[key] for key in layout])
    same = isinstance(known, _Checked) and all(map(operator.is_, known.arrays, arrays))
    if isinstance(known, _Checked) and same and known.facts == _facts(optimizer, arrays):
        return known
    _check_in_place(weight, name)
    for key, kind in layout.items():
        _check_in_place(state[key], f"state {key!r}", is_state=True)
        common_device(weight=weight, state=state[key])
        if state[key].shape != (shape := kind.shape(*weight.shape)):
            raise ValueError(f"state {key!r} must have shape {shape}, got {state[key].shape}")
    state._prepared = known = _Checked(
        arrays, _facts(optimizer, arrays), {}, spans_of(device_of(weight), arrays)
    )
    return known


def _dense(gradient: object, weight: Array, name: str) -> Array:
    array = as_array(gradient, f"the gradient of {name}")  # type: ignore[arg-type]
    if not is_real(array.dtype):
        raise TypeError(
            f"the gradient of {name} must be a SparseGradient or real numbers, got {type(gradient).__name__}"
        )
    if array.shape != weight.shape:
        raise ValueError(f"the gradient of {name} must have its shape {weight.shape}, got {array.shape}")
    if (device := device_of(weight)) is not device_of(array):
        common_device(weight=weight, gradient=array)
    return device.contiguous(array, FLOAT32)


def _add_step(
    commit: Commit, optimizer: HasRule, checked: _Checked, t: int, gradient: object, name: str,
    written: Written,
) -> None:  # fmt: skip
    weight, *state = checked.arrays
    if isinstance(gradient, SparseGradient):
        if weight.ndim != 2:
            raise ValueError(f"{name} must be (rows, dim) to take a SparseGradient, got shape {weight.shape}")
        check_fits(gradient, weight, name)
        ids, values = gradient.rows, gradient.values
    else:
        ids, values = None, _dense(gradient, weight, name)
    if not weight.size:
        return
    dim = weight.shape[-1] if weight.ndim else 1
    rule = trace(optimizer, t, dim)
    if ids is None and rule.program.is_element_wise:  # so arrays of many shapes share a few kernels
        flat = math.gcd(weight.size, _FLAT_DIM)
        dim = flat if flat >= min(dim, 8) or dim > MAX_DIM else dim
    if dim > MAX_DIM:
        raise ValueError(f"{name} has rows of {dim} elements, and this step takes at most {MAX_DIM}")
    if dim not in checked.targets:
        shaped = [
            array.reshape((-1, dim) if wide else -1) for array, wide in zip(state, rule.program.per_element)
        ]
        checked.targets[dim] = Target(weight.reshape(-1, dim), shaped)
    target = checked.targets[dim]
    target.step(commit, rule, t, ids, written.apart(target.device, values))


def apply(optimizer: HasRule, params: Array, state: State | None, grads: object) -> None:
    commit = Commit()
    if isinstance(params, Mapping):
        if not isinstance(grads, Mapping):
            raise TypeError(f"grads must be a dict like params, got {type(grads).__name__}")
        if not isinstance(state, State) or state.keys() != params.keys():
            raise ValueError(f"state must come from optimizer.init of a dict with the keys {list(params)}")
        if unknown := grads.keys() - params.keys():
            raise KeyError(f"grads has {sorted(unknown)}, which params does not; it has {list(params)}")
        commit.add(setattr, state, "step", state.step + 1)
        parts = [(params[key], state[key], gradient, f"params[{key!r}]") for key, gradient in grads.items()]
    else:
        parts = [(params, state, grads, "weight")]
    checked = [_checked(optimizer, weight, own, name) for weight, own, _, name in parts]
    written = Written([span for found in checked for span in found.spans])
    for found, (_, own, gradient, name) in zip(checked, parts):
        commit.add(setattr, own, "step", own.step + 1)
        _add_step(commit, optimizer, found, own.step + 1, gradient, name, written)
    commit.run()
