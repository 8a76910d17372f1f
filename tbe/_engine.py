"""Lookups and updates, for any collection: check once, then run the kernels of the plan's device."""

import bisect
import numbers
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from jagged.backend.devices import CPU, device_of
from jagged.backend.dtypes import FLOAT32, Array, is_real, is_row_dtype
from optim import SparseGradient
from optim._compiler.fusion import RowStep, describe_table, row_step
from optim._compiler.tracing import KEEP_GRADIENT, TracedRule, trace
from tbe import _per_id, cpu, cuda
from tbe._batch import Batch
from tbe._bounds import Bounds
from tbe._step import GroupStep, Step
from tbe._tables.plan import Group, Plan

_KERNELS: dict[str, ModuleType] = {"cpu": cpu, "cuda": cuda}


def lookup(plan: Plan, batch: Batch, bounds: Bounds, dtype: np.dtype, out: Array = None) -> Array:
    """A (samples, width) matrix if the plan pools, else all outputs end to end."""
    layout = batch.layout
    if out is None:
        out = plan.device.rows((layout.samples, plan.width) if plan.pooled else (layout.size,), dtype)
    status = bounds.new_status(plan, batch)
    _KERNELS[plan.device.name].lookup(plan, batch, out, status)
    bounds.settle(plan, batch, status)
    return out


def checked_gradient(plan: Plan, gradient: Any, shape: tuple[int, ...], name: str = "grad") -> Array:
    """`gradient` as kernels read it. 16-bit floats stay as they are."""
    home = device_of(gradient)
    if home is not plan.device:
        fix = "grad.get()" if plan.device is CPU else "cupy.asarray(grad), or KeyedTensor(...).to('cuda')"
        raise ValueError(f"{name} is on {home.name} and the tables on {plan.device.name}; move it with {fix}")
    gradient = np.asarray(gradient) if home is CPU else gradient
    if not is_real(gradient.dtype):
        raise TypeError(f"{name} must hold real numbers, got {gradient.dtype}")
    if gradient.shape != shape:
        raise ValueError(f"{name} must have the output's shape {shape}, got {gradient.shape}")
    return home.contiguous(gradient, None if is_row_dtype(gradient.dtype) else FLOAT32)


def checked_limit(max_gradient: Any) -> float | None:
    if max_gradient is None:
        return None
    if isinstance(max_gradient, bool) or not isinstance(max_gradient, numbers.Real):
        raise TypeError(f"max_gradient must be a number or None, got {max_gradient!r}")
    if not float(max_gradient) >= 0:
        raise ValueError(f"max_gradient must be at least 0, got {max_gradient}")
    return float(max_gradient) if float(max_gradient) < 2.0**127 else None


def require_writable(plan: Plan) -> None:
    for store in plan.stores:
        if store.table.trainable and store.read_only:
            raise ValueError(
                f"table {store.table.name!r} is read-only; load it with mmap_mode='c' or None to train"
            )


def _how(plan: Plan, group: Group, rule: TracedRule, stochastic: bool) -> RowStep:
    how = plan.memo.get(("step", group.tables))
    if how is None or how.program != rule.program:
        require_writable(plan)
        stores = [plan.stores[table] for table in group.tables]
        state = [array for store in stores for array in store.state.values()]
        how = row_step(plan.device, [store.weights for store in stores], state, stochastic, rule.program)
        plan.memo["step", group.tables] = how
    return how


def _sources(plan: Plan, batch: Batch, gradient: Array, status: Array) -> list[Array]:
    """For each group to update, the array that holds its ids' gradients."""
    if not plan.pools_by_max:
        return [gradient] * len(plan.updates)
    routed = _per_id.route_to_winners(plan, batch, gradient, status)
    return [routed[group.shape.dim] if group.maximum else gradient for group in plan.updates]


def _lies_in_a_table(plan: Plan, array: Array) -> bool:
    address = plan.device.address
    if "spans" not in plan.memo:
        written = [a for store in plan.stores for a in (store.weights, *store.state.values())]
        plan.memo["spans"] = sorted((address(a), address(a) + a.nbytes) for a in written)
    spans, start = plan.memo["spans"], address(array)
    before_its_end = bisect.bisect(spans, (start + array.nbytes,))
    return before_its_end > 0 and spans[before_its_end - 1][1] > start


def update(
    plan: Plan,
    batch: Batch,
    bounds: Bounds,
    gradient: Array,
    limit: float | None,
    count: int,
    stochastic: bool,
    commit: Callable[[], None],
) -> None:
    """One fused step. `commit` is called if, and only if, rows are written."""
    kernels, status = _KERNELS[plan.device.name], bounds.new_status(plan, batch)
    groups, strict = [], bounds.mode == "raise"
    if _lies_in_a_table(plan, gradient):
        gradient = gradient.copy()  # or later rows would read what earlier ones wrote
    for group, source in zip(plan.updates, _sources(plan, batch, gradient, status)):
        rule = trace(plan.stores[group.tables[0]].optimizer, count, group.shape.dim)
        groups.append(GroupStep(group, _how(plan, group, rule, stochastic), rule.numbers, source))
    runs = kernels.group_by_row(plan, batch, status)
    write = kernels.prepare_update(plan, batch, runs, Step(groups, plan.tables, count, limit, status, strict))
    if kernels.STOPS_ITSELF:  # the device looks at the status, so the host waits only at the end
        write()
        bounds.settle(plan, batch, status)
        commit()
    else:
        bounds.settle(plan, batch, status)
        commit()
        write()


def gradients(
    plan: Plan, batch: Batch, bounds: Bounds, gradient: Array, limit: float | None
) -> dict[str, SparseGradient]:
    """An update whose tables hold only the batch's rows, and whose rule keeps the gradient."""
    device, kernels, status = plan.device, _KERNELS[plan.device.name], bounds.new_status(plan, batch)
    sources = _sources(plan, batch, gradient, status)
    runs = kernels.group_by_row(plan, batch, status, split=False)
    bounds.settle(plan, batch, status)
    runs, rows = kernels.renumber(plan, runs)
    sums = [
        device.rows((len(r), s.table.embedding_dim), FLOAT32, zeroed=True) for r, s in zip(rows, plan.stores)
    ]

    groups = []
    for group, source in zip(plan.updates, sources):
        how = row_step(device, [sums[table] for table in group.tables], [], False, KEEP_GRADIENT.program)
        groups.append(GroupStep(group, how, KEEP_GRADIENT.numbers, source))
    tables = plan.describe([describe_table(device, array, ()) for array in sums])
    kernels.prepare_update(plan, batch, runs, Step(groups, tables, 0, limit, status, False))()
    trained = [(s.table.name, r, array) for s, r, array in zip(plan.stores, rows, sums) if s.table.trainable]
    return {name: SparseGradient(ids, array) for name, ids, array in trained}
