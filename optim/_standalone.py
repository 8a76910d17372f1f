"""Stepping the rows of one array, given a gradient that is already summed by row."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from jagged.backend import rows
from jagged.backend.devices import CPU, common_device, device_of
from jagged.backend.dtypes import FLOAT32, MAX_DIM, ROW_ITEMSIZES, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, item_kernel
from optim._compiler import fusion as _fusion
from optim._compiler.fusion import ROWS, RowStep
from optim._compiler.state import State, zero_state
from optim._compiler.tracing import trace
from optim._sparse_gradient import SparseGradient

_ONE = np.float32(1)


@functools.cache
def _step_kernel(how: RowStep, gradients: Dense) -> ItemKernel:
    new_row, add_row = rows.new_row(how.shape), rows.add_row(how.shape, gradients)
    step_row, row_bytes = _fusion.step_row(how), gradients.row_bytes(how.shape.dim)

    @item_kernel
    def step_rows(
        item: int, lane: int, lanes: int, ids: Array, values: int, table: Any, step: int, numbers: Any
    ) -> None:
        row = int(ids[item])
        if 0 <= row < table[ROWS]:
            gradient = new_row()
            add_row(gradient, values + item * row_bytes, _ONE)
            step_row(gradient, table, row, step, numbers)

    return step_rows


def prepare_step(
    optimizer: Any,
    weights: Array,
    state: list[Array],
    gradient: SparseGradient,
    step: int,
    *,
    seed: int = 0,
    origin: tuple[int, int] = (0, 0),
    stochastic: bool = True,
    name: str = "the array",
) -> Callable[[], None]:
    """Do all that can fail, and return the function that writes."""
    if not isinstance(gradient, SparseGradient):
        raise TypeError(f"the gradient of {name} must be a SparseGradient, got {type(gradient).__name__}")
    device = common_device(weight=weights, gradient=gradient.values)
    (count, dim), ids, values = (
        weights.shape,
        gradient._host_rows,
        device.contiguous(gradient.values, FLOAT32),
    )
    if values.shape != (len(ids), dim):
        raise ValueError(f"{name} has dim {dim}, but its gradient has shape {values.shape}")
    if len(ids) and not (ids[0] >= 0 and ids[-1] < count):
        raise IndexError(f"row {ids[0] if ids[0] < 0 else ids[-1]} is outside {name}, which has {count} rows")
    if any(
        abs(device.address(values) - device.address(a)) < max(a.nbytes, values.nbytes)
        for a in (weights, *state)
    ):
        values = values.copy()  # it may be a view of what is about to change

    rule = trace(optimizer, step, dim)
    how = _fusion.row_step(device, [weights], state, stochastic, rule.program)
    kernel = _step_kernel(how, Dense.on(device.name, "float32", 4 * dim, device.address(values)))
    table = tuple(map(np.int64, _fusion.describe_table(device, weights, state, seed, origin)))

    arguments = (gradient.rows, device.address(values), table, step, rule.numbers)
    device.compile(kernel, *arguments, lanes=how.shape.lanes)
    return lambda: device.launch(kernel, len(ids), *arguments, lanes=how.shape.lanes, work=3 * values.nbytes)


def _check_in_place(array: Any, name: str, dtypes: list[str]) -> None:
    on_host = device_of(array) is CPU
    if on_host and not isinstance(array, np.ndarray):
        raise TypeError(
            f"{name} must be a NumPy or CuPy array to be updated in place, got {type(array).__name__}"
        )
    if array.dtype.name not in dtypes or not array.dtype.isnative:
        raise TypeError(f"{name} must be {' or '.join(dtypes)} to be updated in place, got {array.dtype}")
    if not array.flags.c_contiguous or (on_host and not array.flags.aligned):
        raise ValueError(f"{name} must be C-contiguous and aligned to be updated in place")
    if on_host and not array.flags.writeable:
        raise ValueError(f"{name} is read-only, so it cannot be updated in place")


def _check_weight(weight: Any) -> None:
    _check_in_place(weight, "weight", list(ROW_ITEMSIZES))
    if weight.ndim != 2 or not 1 <= weight.shape[1] <= MAX_DIM:
        raise ValueError(f"weight must be (rows, dim) with dim from 1 to {MAX_DIM}, got shape {weight.shape}")


def init(optimizer: Any, weight: Array) -> State:
    _check_weight(weight)
    rows, dim = weight.shape
    return State(zero_state(optimizer.state, rows, dim, device_of(weight)))


def apply(optimizer: Any, weight: Array, state: State, gradient: SparseGradient) -> None:
    _check_weight(weight)
    if not isinstance(state, State):
        raise TypeError(f"state must come from optimizer.init(weight), got {type(state).__name__}")
    if set(state) != set(optimizer.state):
        raise ValueError(
            f"{type(optimizer).__name__} keeps the state {list(optimizer.state)}, got {list(state)}"
        )
    for name, kind in optimizer.state.items():
        _check_in_place(state[name], f"state {name!r}", ["float32"])
        common_device(weight=weight, state=state[name])
        if state[name].shape != kind.shape(*weight.shape):
            raise ValueError(
                f"state {name!r} must have shape {kind.shape(*weight.shape)}, got {state[name].shape}"
            )
    write = prepare_step(
        optimizer, weight, [state[name] for name in optimizer.state], gradient, state.step + 1
    )
    state.step += 1
    write()
