"""`Optimizer.init` and `Optimizer.apply`: steps of arrays that the caller owns."""

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jagged._arguments import ArrayLike, as_array
from jagged.backend.devices import CPU, Device, common_device, device_of, to_host
from jagged.backend.dtypes import FLOAT32, MAX_DIM, ROW_ITEMSIZES, Array, is_real, is_row_dtype
from jagged.backend.runtime.device import Launch
from jagged.backend.runtime.signals import signals_held
from optim._compiler.state import State, StateKind, zero_state
from optim._compiler.tracing import HasRule, is_built_in, trace
from optim._pack import MAX_ELEMENTS, PACKED_DIM, Pack
from optim._sparse_gradient import SparseGradient, check_fits
from optim._step import Target

Params = Array | Mapping[str, Array]
Gradient = SparseGradient | ArrayLike
Layout = Mapping[str, StateKind]

_FLAT_DIM = 64  # a rule that treats all elements alike runs on rows of this many, whatever the array's shape


class _Part(NamedTuple):
    """One array of a step."""

    name: str  # for messages
    weights: Array
    state: State
    gradient: Gradient


def init(optimizer: HasRule, params: Params) -> State:
    def fresh(array: Array, name: str) -> State:
        _check_in_place(array, name)
        return State(zero_state(optimizer.state, array.shape, device_of(array)))

    if isinstance(params, Mapping):
        return State({key: fresh(array, f"params[{key!r}]") for key, array in params.items()})
    return fresh(params, "weight")


def apply(optimizer: HasRule, params: Params, state: State, grads: Any, check_finite: bool | None) -> None:
    """Check and compile everything, and then write."""
    if isinstance(params, Mapping):
        _check_keys(params, state, grads)
    _check_state(state)
    with state._lock:
        if isinstance(params, Mapping):
            stepped = [state, *(state[key] for key in grads)]
            launches = _packed_step(optimizer, params, state, grads, check_finite)
            if not launches:
                launches = _separate_steps(optimizer, state, _parts(params, state, grads), check_finite)
        else:
            stepped = [state]
            launches = _separate_steps(
                optimizer, state, [_Part("weight", params, state, grads)], check_finite
            )
        with signals_held():
            for launch in launches:
                launch()
            for counted in stepped:
                counted.step += 1


def _parts(params: Mapping[str, Array], state: State, grads: Mapping[str, Gradient]) -> list[_Part]:
    return [_Part(f"params[{key!r}]", params[key], state[key], gradient) for key, gradient in grads.items()]


def _separate_steps(
    optimizer: HasRule, state: State, parts: list[_Part], check_finite: bool | None
) -> list[Launch]:
    """One launch for each array."""
    parameters, written = _checked_parameters(optimizer, state, parts)
    launches = []
    gradients = {}
    for part, parameter in zip(parts, parameters):
        ids, values = _checked_gradient(part, parameter.device)
        gradients[part.name] = values
        if not part.weights.size:
            continue
        t = part.state.step + 1
        rule = trace(optimizer, t, parameter.dim)
        dim = parameter.flat_dim if ids is None and rule.program.is_element_wise else parameter.dim
        values = _copy_if_aliased(parameter.device, values, written)
        launches.append(parameter.target(dim, part.name).prepare(rule, t, ids, values))
    if not _all_finite(gradients.values(), check_finite):
        raise _not_finite_error(gradients)
    return launches


# Checks


def _check_keys(params: Mapping[str, Array], state: object, grads: object) -> None:
    if not isinstance(grads, Mapping):
        raise TypeError(f"grads must be a dict like params, got {type(grads).__name__}")
    if not isinstance(state, State) or state.keys() != params.keys():
        raise ValueError(f"state must come from optimizer.init of a dict with the keys {list(params)}")
    if unknown := grads.keys() - params.keys():
        raise KeyError(f"grads has {list(unknown)}, which params does not; it has {list(params)}")


def _check_state(state: object) -> None:
    if not isinstance(state, State):
        raise TypeError(f"state must come from optimizer.init, got {type(state).__name__}")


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


def _facts(arrays: list[Array]) -> list[object]:
    """All that the checks of these arrays depend on. Only NumPy's can change their shape or flags."""
    return [(id(a), a.shape, a.dtype, a.flags.num) if isinstance(a, np.ndarray) else id(a) for a in arrays]


class _Parameter:
    """An array and its state, found fit to be stepped. It is kept with the state, since checks take time."""

    def __init__(self, layout: Layout, arrays: list[Array], name: str) -> None:
        weights, *state = arrays
        _check_in_place(weights, name)
        for (key, kind), array in zip(layout.items(), state):
            _check_in_place(array, f"state {key!r} of {name}", is_state=True)
            common_device(weight=weights, state=array)
            shape = kind.shape(*weights.shape)
            if array.shape != shape:
                raise ValueError(f"state {key!r} of {name} must have shape {shape}, got {array.shape}")
        self.layout = dict(layout)
        self.arrays = arrays
        self.facts = _facts(arrays)
        self.device = device_of(weights)
        self.spans = [(self.device.address(a), self.device.address(a) + a.nbytes) for a in arrays if a.size]
        self.dim = weights.shape[-1] if weights.ndim else 1
        # With few lengths of row, arrays of many shapes share a few kernels.
        flat_dim = math.gcd(weights.size, _FLAT_DIM)
        self.flat_dim = flat_dim if flat_dim >= min(self.dim, 8) or self.dim > MAX_DIM else self.dim
        self._targets: dict[int, Target] = {}

    def target(self, dim: int, name: str) -> Target:
        """The array and its state, as rows of `dim` elements."""
        if dim not in self._targets:
            if dim > MAX_DIM:
                raise ValueError(f"{name} has rows of {dim} elements, and this step takes at most {MAX_DIM}")
            weights, *state = self.arrays
            state = [array.reshape(kind.shape(-1, dim)) for array, kind in zip(state, self.layout.values())]
            self._targets[dim] = Target(weights.reshape(-1, dim), state)
        return self._targets[dim]


Spans = list[tuple[int, int]]  # memory, as sorted (start, stop) addresses


def _checked_parameters(
    optimizer: HasRule, state: State, parts: list[_Part]
) -> tuple[list[_Parameter], Spans]:
    """Each part's arrays, and all the memory that the step will write."""
    layout = optimizer.state
    parameters = []
    for name, weights, own, _ in parts:
        _check_state(own)
        if own.keys() != layout.keys():
            raise ValueError(f"{type(optimizer).__name__} keeps the state {list(layout)}, got {list(own)}")
        arrays = [weights, *(own[key] for key in layout)]
        known = own._prepared
        if not (isinstance(known, _Parameter) and known.facts == _facts(arrays) and known.layout == layout):
            known = own._prepared = _Parameter(layout, arrays, name)
        parameters.append(known)
    state._device = CPU if {parameter.device for parameter in parameters} == {CPU} else None

    named = sorted((span, part.name) for part, known in zip(parts, parameters) for span in known.spans)
    for ((_, stop), first), ((start, _), second) in itertools.pairwise(named):
        if stop > start and first == second:
            raise ValueError(f"{first} and the arrays of its state share memory; give each its own")
        if stop > start:
            raise ValueError(
                f"{first} and {second} share memory, which would be stepped twice; "
                "list it once, with the sum of its gradients"
            )
    return parameters, [span for span, _ in named]


def _checked_gradient(part: _Part, device: Device) -> tuple[Array | None, Array]:
    """The rows to step, or None for all, and their float32 gradients."""
    name, weights, _, gradient = part
    if isinstance(gradient, SparseGradient):
        if weights.ndim != 2:
            raise ValueError(f"{name} must be (rows, dim) to take a SparseGradient, got {weights.shape}")
        check_fits(gradient, weights, name)
        return gradient.rows, gradient.values
    array = as_array(gradient, f"the gradient of {name}")
    if array.dtype != FLOAT32 and not is_real(array.dtype):
        raise TypeError(
            f"the gradient of {name} must be a SparseGradient or real numbers, got {type(gradient).__name__}"
        )
    if array.shape != weights.shape:
        raise ValueError(f"the gradient of {name} must have its shape {weights.shape}, got {array.shape}")
    if device_of(array) is not device:
        common_device(**{name: weights, "its gradient": array})
    return None, device.contiguous(array, FLOAT32)


def _copy_if_aliased(device: Device, gradient: Array, written: Spans) -> Array:
    """Copy a gradient that lies in `written`, since later rows would read what earlier ones wrote."""
    start = device.address(gradient)
    spans_before_its_end = bisect.bisect(written, (start + gradient.nbytes,))
    is_aliased = spans_before_its_end and written[spans_before_its_end - 1][1] > start
    return gradient.copy() if is_aliased else gradient


def _all_finite(arrays: Iterable[Array], check_finite: bool | None) -> bool:
    """A GPU is read only if `check_finite` asks for it, and then once."""
    verdicts: dict[Device, Any] = {}
    for array in arrays:
        device = device_of(array)
        if not (device is CPU if check_finite is None else check_finite):
            continue
        is_finite = device.xp.isfinite(array).all()
        verdicts[device] = verdicts[device] & is_finite if device in verdicts else is_finite
    return all(device.read(verdict) for device, verdict in verdicts.items())


def _not_finite_error(gradients: Mapping[str, Array]) -> ValueError:
    names = [name for name, gradient in gradients.items() if not np.isfinite(to_host(gradient)).all()]
    return ValueError(
        f"the gradient of {' and '.join(names[:3])} is not finite, which would spoil it for good, so nothing "
        "was changed; skip this batch or lower the learning rate (check_finite=False lets it through)"
    )


# A faster way for a dict of small float32 arrays


class _Packed(NamedTuple):
    """A step of a dict that has passed every check. Another with the same facts needs none."""

    facts: list[object]
    parameters: list[_Parameter]  # kept alive, since the facts hold their ids
    pack: Pack


def _step_facts(params: Mapping[str, Array], state: State, grads: Mapping[str, Array]) -> list[object]:
    """All that the checks of a dense step depend on; nothing unless every array is at the same step."""
    names: list[object] = []
    arrays: list[Array] = []
    for key, gradient in grads.items():
        own = state[key]
        weights = params[key]
        if not (type(own) is State and own.step == state.step and hasattr(weights, "flags")):
            return []
        if (
            type(gradient) is not type(weights)
            or gradient.dtype != FLOAT32
            or gradient.shape != weights.shape
        ):
            return []
        names += [key, *own]
        arrays += [weights, *own.values()]
    return names + _facts(arrays)


def _packed_step(
    optimizer: HasRule,
    params: Mapping[str, Array],
    state: State,
    grads: Mapping[str, Array],
    check_finite: bool | None,
) -> list[Launch]:
    """Two launches for all the arrays, or none if they or their rule do not allow that."""
    facts = _step_facts(params, state, grads) if is_built_in(optimizer) else []
    if not facts:
        return []
    t = state.step + 1
    rule = trace(optimizer, t, PACKED_DIM)
    if not rule.program.is_element_wise:
        return []
    facts += optimizer.state
    known = state._prepared
    if not (isinstance(known, _Packed) and known.facts == facts and known.pack.program == rule.program):
        weights = [params[key] for key in grads]
        devices = set(map(device_of, weights))
        is_small = sum(array.size for array in weights) <= MAX_ELEMENTS
        if len(devices) > 1 or not is_small or any(array.dtype != FLOAT32 for array in weights):
            return []
        parameters, _ = _checked_parameters(optimizer, state, _parts(params, state, grads))
        pack = Pack(devices.pop(), [parameter.arrays for parameter in parameters], rule.program)
        known = state._prepared = _Packed(facts, parameters, pack)
    # This copies the gradients, so they may view the arrays.
    gradients = known.pack.device.xp.concatenate(list(grads.values()), axis=None, dtype=FLOAT32)
    if not _all_finite([gradients], check_finite):
        raise _not_finite_error({f"params[{key!r}]": gradient for key, gradient in grads.items()})
    return known.pack.prepare(t, rule.numbers, gradients)
