"""`Optimizer.init` and `Optimizer.apply`: steps of arrays that the caller owns."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jagged._arguments import ArrayLike, as_array
from jagged.backend.devices import CPU, common_device, device_of
from jagged.backend.dtypes import FLOAT32, MAX_DIM, ROW_ITEMSIZES, Array, is_real, is_row_dtype
from jagged.backend.runtime.device import Launch
from jagged.backend.runtime.signals import signals_held
from optim._compiler.state import State, StateKind, zero_state
from optim._compiler.tracing import HasRule, is_built_in, trace
from optim._pack import MAX_ELEMENTS, Pack
from optim._sparse_gradient import SparseGradient, check_fits
from optim._step import Target, Written, spans_of

Params = Array | Mapping[str, Array]
Gradient = SparseGradient | ArrayLike
Layout = Mapping[str, StateKind]
Part = tuple[str, Array, State, Gradient]  # an array's name in messages, the array, its state and gradient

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


def init(optimizer: HasRule, params: Params) -> State:
    def fresh(array: Array, name: str) -> State:
        _check_in_place(array, name)
        return State(zero_state(optimizer.state, array.shape, device_of(array)))

    if isinstance(params, Mapping):
        return State({key: fresh(array, f"params[{key!r}]") for key, array in params.items()})
    return fresh(params, "weight")


class _Checked:
    """An array and its state, found fit to be stepped. It is kept with the state, since checks take time."""

    def __init__(self, layout: Layout, arrays: list[Array], name: str) -> None:
        weight = arrays[0]
        _check_in_place(weight, name)
        for (key, kind), array in zip(layout.items(), arrays[1:]):
            _check_in_place(array, f"state {key!r} of {name}", is_state=True)
            common_device(weight=weight, state=array)
            if array.shape != (shape := kind.shape(*weight.shape)):
                raise ValueError(f"state {key!r} of {name} must have shape {shape}, got {array.shape}")
        self.layout, self.arrays, self.facts = dict(layout), arrays, _facts(arrays)
        self.device, self.dim = device_of(weight), weight.shape[-1] if weight.ndim else 1
        self.spans = spans_of(self.device, arrays)
        # So that arrays of many shapes share a few kernels.
        flat = math.gcd(weight.size, _FLAT_DIM)
        self.flat_dim = flat if flat >= min(self.dim, 8) or self.dim > MAX_DIM else self.dim
        self._targets: dict[int, Target] = {}

    def target(self, dim: int, name: str) -> Target:
        """The array and its state, as rows of `dim` elements."""
        if dim not in self._targets:
            if dim > MAX_DIM:
                raise ValueError(f"{name} has rows of {dim} elements, and this step takes at most {MAX_DIM}")
            weight, *state = self.arrays
            shapes = [kind.shape(-1, dim) for kind in self.layout.values()]
            self._targets[dim] = Target(
                weight.reshape(-1, dim), [a.reshape(s) for a, s in zip(state, shapes)]
            )
        return self._targets[dim]


def _facts(arrays: list[Array]) -> list[object]:
    """What can change about NumPy's arrays."""
    return [(id(a), a.shape, a.dtype, a.flags.num) if isinstance(a, np.ndarray) else id(a) for a in arrays]


def _check_state(state: object) -> None:
    if not isinstance(state, State):
        raise TypeError(f"state must come from optimizer.init, got {type(state).__name__}")


def _checked(optimizer: HasRule, layout: Layout, weight: Array, state: State, name: str) -> _Checked:
    _check_state(state)
    if state.keys() != layout.keys():
        raise ValueError(f"{type(optimizer).__name__} keeps the state {list(layout)}, got {list(state)}")
    arrays, known = [weight, *map(state.__getitem__, layout)], state._prepared
    if not (isinstance(known, _Checked) and known.facts == _facts(arrays) and known.layout == layout):
        known = state._prepared = _Checked(layout, arrays, name)
    return known


def _dense(gradient: ArrayLike, checked: _Checked, name: str) -> Array:
    weight, array = checked.arrays[0], as_array(gradient, f"the gradient of {name}")
    if array.dtype != FLOAT32 and not is_real(array.dtype):
        raise TypeError(
            f"the gradient of {name} must be a SparseGradient or real numbers, got {type(gradient).__name__}"
        )
    if array.shape != weight.shape:
        raise ValueError(f"the gradient of {name} must have its shape {weight.shape}, got {array.shape}")
    if device_of(array) is not checked.device:
        common_device(**{name: weight, "its gradient": array})
    return checked.device.contiguous(array, FLOAT32)


def _check_all(optimizer: HasRule, state: State, parts: list[Part]) -> tuple[dict[str, _Checked], Written]:
    layout = optimizer.state
    arrays = {name: _checked(optimizer, layout, weight, own, name) for name, weight, own, _ in parts}
    state._device = CPU if {checked.device for checked in arrays.values()} == {CPU} else None
    written = Written([span for checked in arrays.values() for span in checked.spans])
    if len(arrays) > 1 and written.overlap():
        for (first, one), (second, other) in itertools.combinations(arrays.items(), 2):
            if Written(one.spans + other.spans).overlap():
                raise ValueError(
                    f"{first} and {second} share memory, which would be stepped twice; "
                    "list it once, with the sum of its gradients"
                )
    return arrays, written


class _Packed(NamedTuple):
    """A step of a dict that has passed every check. Another with the same facts needs none."""

    facts: list[object]
    arrays: dict[str, _Checked]  # kept alive, since the facts hold their ids
    pack: Pack


def _step_facts(params: Mapping[str, Array], state: State, grads: Mapping[str, Array]) -> list[object]:
    """All that the checks of a dense step depend on; nothing unless every array is at the same step."""
    facts: list[object] = []
    arrays: list[Array] = []
    for key, gradient in grads.items():
        own, weight = state[key], params[key]
        if not (type(own) is State and own.step == state.step and hasattr(weight, "flags")):
            return []
        if type(gradient) is not type(weight) or gradient.dtype != FLOAT32 or gradient.shape != weight.shape:
            return []
        facts += key, *own
        arrays += weight, *own.values()
    return facts + _facts(arrays)


def _named(params: Mapping[str, Array], state: State, grads: Mapping[str, Gradient]) -> list[Part]:
    return [(f"params[{key!r}]", params[key], state[key], gradient) for key, gradient in grads.items()]


def _packed_step(
    optimizer: HasRule, params: Mapping[str, Array], state: State, grads: Mapping[str, Array]
) -> list[Launch]:
    """Compile one step of many small float32 arrays, or nothing if they or their rule do not allow it."""
    if not is_built_in(optimizer) or not (facts := _step_facts(params, state, grads)):
        return []
    t, layout, known = state.step + 1, optimizer.state, state._prepared
    if not (rule := trace(optimizer, t, _FLAT_DIM)).program.is_element_wise:
        return []
    facts += layout
    if not (isinstance(known, _Packed) and known.facts == facts and known.pack.program == rule.program):
        weights = [params[key] for key in grads]
        devices, dtypes = set(map(device_of, weights)), {weight.dtype for weight in weights}
        if len(devices) > 1 or dtypes != {FLOAT32} or sum(weight.size for weight in weights) > MAX_ELEMENTS:
            return []
        arrays, _ = _check_all(optimizer, state, _named(params, state, grads))
        pack = Pack(devices.pop(), [checked.arrays for checked in arrays.values()], rule.program)
        known = state._prepared = _Packed(facts, arrays, pack)
    values = known.pack.device.xp.concatenate(list(grads.values()), axis=None, dtype=FLOAT32)
    return [*known.pack.prepare(rule, t, values), lambda keep_alive=values: None]  # type: ignore[misc]


def _separate_steps(optimizer: HasRule, state: State, parts: list[Part]) -> list[Launch]:
    launches = []
    arrays, written = _check_all(optimizer, state, parts)
    for name, weight, own, gradient in parts:
        checked, t = arrays[name], own.step + 1
        if isinstance(gradient, SparseGradient):
            if weight.ndim != 2:
                raise ValueError(f"{name} must be (rows, dim) to take a SparseGradient, got {weight.shape}")
            check_fits(gradient, weight, name)
            ids, values = gradient.rows, gradient.values
        else:
            ids, values = None, _dense(gradient, checked, name)
        if weight.size:
            rule = trace(optimizer, t, checked.dim)
            dim = checked.flat_dim if ids is None and rule.program.is_element_wise else checked.dim
            values = written.apart(checked.device, values)
            launches.append(checked.target(dim, name).prepare(rule, t, ids, values))
    return launches


def _check_keys(params: Mapping[str, Array], state: object, grads: object) -> None:
    if not isinstance(grads, Mapping):
        raise TypeError(f"grads must be a dict like params, got {type(grads).__name__}")
    if not isinstance(state, State) or state.keys() != params.keys():
        raise ValueError(f"state must come from optimizer.init of a dict with the keys {list(params)}")
    if unknown := grads.keys() - params.keys():
        raise KeyError(f"grads has {list(unknown)}, which params does not; it has {list(params)}")


def apply(optimizer: HasRule, params: Params, state: State, grads: Gradient | Mapping[str, Gradient]) -> None:
    if isinstance(params, Mapping):
        _check_keys(params, state, grads)
    _check_state(state)
    with state._lock:
        if isinstance(params, Mapping):
            stepped = [state, *(state[key] for key in grads)]  # type: ignore[union-attr]
            launches = _packed_step(optimizer, params, state, grads)  # type: ignore[arg-type]
            launches = launches or _separate_steps(optimizer, state, _named(params, state, grads))  # type: ignore[arg-type]
        else:
            stepped = [state]
            launches = _separate_steps(optimizer, state, [("weight", params, state, grads)])  # type: ignore[list-item]
        with signals_held():
            for launch in launches:
                launch()
            for own in stepped:
                own.step += 1
