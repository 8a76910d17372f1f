"""From what a user passes to the bare arrays that kernels take."""

import itertools
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from jagged._arguments import ArrayLike, as_array
from jagged._containers.view import BatchLike, BatchView, as_batch, key_offsets, trusted_batch, view_of
from jagged.backend.devices import CPU, Device, device_of, to_host
from jagged.backend.dtypes import FLOAT32, INT32, INT64, MAX_BATCH, Array, is_real, is_row_dtype
from tbe._engine.sharing import Sharing, share
from tbe._tables.fields import BAD_BATCH, Bags
from tbe._tables.plan import Layout, Plan
from tbe._tables.schema import Schema

# Shaped like a lookup's output, or a dict of some of its parts.
GradientLike = ArrayLike | KeyedTensor | Mapping[str, ArrayLike | JaggedTensor]
AnyPlan = Plan[Any]  # the engine hands each device its own record of runs back, and never looks inside


class Call(NamedTuple):
    """A batch, checked and on the device of the plan that will serve it."""

    plan: AnyPlan
    source: KeyedJaggedTensor  # what errors are described from
    layout: Layout  # of the stored bags
    bags: Bags
    sharing: Sharing | None  # which of those each sample uses, if the batch has inverse indices


def kernel_arrays(schema: Schema, view: BatchView, weighted: bool = True) -> tuple[Array, Array | None]:
    """The ids and weights of a batch, in dtypes that kernels read."""
    device, ids, weights = view.device, view.values, view.weights if weighted else None
    if len(ids) > MAX_BATCH or len(view.offsets) - 1 > MAX_BATCH:
        raise ValueError(
            f"the batch has {len(ids)} ids in {sum(view.strides)} bags; the limit is {MAX_BATCH}"
        )
    if ids.ndim != 1 or view.offsets.shape != (sum(view.strides) + 1,):
        raise ValueError(
            f"ids must be 1-D, and not reshaped after their batch is built; got shape {ids.shape}"
        )
    dtype = ids.dtype
    if weights is None and device is CPU and (dtype is INT64 or dtype is INT32) and ids.flags.carray:
        return ids, None
    if dtype != INT32 and dtype != INT64:
        if dtype.kind not in "iu" and ids.size:
            raise TypeError(
                f"ids must be integers, got {dtype}; convert them with astype, or with jagged.hash_ids"
            )
        dtype = INT32 if dtype.itemsize < 4 else INT64  # a uint64 past int64 turns negative, and is still bad
    if weights is not None:
        if schema.by_max is not None:
            raise ValueError(
                f"table {schema.by_max.name!r} pools by max, which cannot use the batch's per-sample weights"
            )
        if weights.shape != ids.shape:
            raise ValueError(f"the batch has {len(ids)} ids but weights of shape {weights.shape}")
        weights = device.contiguous(weights, FLOAT32)
    return device.contiguous(ids, dtype), weights


def _only_needed_keys(schema: Schema, batch: KeyedJaggedTensor) -> KeyedJaggedTensor:
    view = view_of(batch)
    needed = sorted(schema.positions(view.keys).values())
    if len(needed) == len(view.keys):
        return batch
    if view.inverse is None:  # a twin, because permuting would fill the caches of the caller's batch
        batch = trusted_batch(view.keys, view.strides, view.values, view.weights, view.offsets, view.device)
    return batch.permute(needed)


def _upload(device: Device, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray) -> list[Array]:
    """One transfer, in int32 wherever nothing is lost by that."""
    fits = ids.dtype == INT32 or not ids.size or (ids.min() >= -(2**31) and ids.max() < 2**31)
    return device.put_together((ids, offsets, weights), (INT32 if fits else INT64, INT32, FLOAT32))


def prepare(plan: AnyPlan, data: BatchLike, *, every_key: bool = False, weighted: bool = True) -> Call:
    """Check a batch, and bring it to the plan's device: only the keys in use, unless `every_key`."""
    schema, device = plan.schema, plan.device
    batch = as_batch(data, None if every_key else schema.features)
    view = view_of(batch)
    home = view.device
    if home is not device and home is not CPU:
        raise ValueError(
            f"the batch is on {home.name} and the tables on the {device.label}; "
            "use batch.to('cpu') or bags.to('cuda')"
        )
    if not every_key and (home is not device or (view.inverse is not None and not schema.pooled)):
        view = view_of(batch := _only_needed_keys(schema, batch))
    if view.inverse is not None and not schema.pooled:
        view = view_of(batch := batch.expand())

    ids, weights = kernel_arrays(schema, view, weighted)
    offsets, strides = view.offsets, view.strides
    if not schema.pooled:  # every id is a bag of its own
        offsets = home.xp.arange(len(ids) + 1, dtype=INT32)
        strides = tuple([stop - start for start, stop in itertools.pairwise(key_offsets(batch))])
    layout = plan.layout(view.keys, strides, not schema.pooled or view.inverse is not None)
    if home is not device:
        ids, offsets, weights = _upload(device, ids, offsets, np.zeros(0) if weights is None else weights)
    status = device.xp.zeros(3, INT64)
    if view.fault is not None:
        status[BAD_BATCH:] = view.fault  # so that one read serves both
    sharing = None if view.inverse is None else share(plan, view)
    weights = plan.no_weights if weights is None else weights
    uses = plan.no_uses if sharing is None else sharing.uses
    return Call(plan, batch, layout, Bags(layout.features, ids, offsets, weights, uses, status), sharing)


def checked_limit(max_gradient: object) -> float | None:
    if max_gradient is None:
        return None
    if isinstance(max_gradient, bool) or not isinstance(max_gradient, numbers.Real):
        raise TypeError(f"max_gradient must be a number or None, got {max_gradient!r}")
    if not float(max_gradient) >= 0:
        raise ValueError(f"max_gradient must be at least 0, got {max_gradient}")
    return float(max_gradient) if float(max_gradient) < 2.0**127 else None


def outputs_named(schema: Schema, grad: GradientLike, name: str = "grad") -> tuple[int, ...] | None:
    """The outputs that take part in a call with this gradient; None for all."""
    if type(grad) is not np.ndarray and isinstance(grad, Mapping | KeyedTensor):
        return schema.places_of_keys(grad.keys(), name)
    if not schema.pooled:
        raise TypeError(f"{name} must be a dict with a gradient for any of {list(schema.keys[:20])}")
    return None


def _block(device: Device, block: ArrayLike | JaggedTensor, shape: tuple[int, int], name: str) -> Array:
    """16-bit floats stay as they are."""
    array = as_array(block.values() if isinstance(block, JaggedTensor) else block, name)
    if (home := device_of(array)) is not device:
        fix = "grad.get()" if device is CPU else "cupy.asarray(grad), or KeyedTensor(...).to('cuda')"
        raise ValueError(f"{name} is on {home.name} and the tables on {device.name}; move it with {fix}")
    if not is_real(array.dtype):
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} must have the output's shape {shape}, got {array.shape}")
    return array if is_row_dtype(array.dtype) else array.astype(FLOAT32)


def flat_gradient(
    schema: Schema, device: Device, bags: list[int], grad: GradientLike, name: str = "grad"
) -> Array:
    """`grad` laid out as the kernels' output is, given the rows of each output."""
    if type(grad) is np.ndarray and grad.dtype is FLOAT32 and grad.shape == (bags[0], schema.width):
        if device is CPU and grad.flags.carray:
            return grad
    elif isinstance(grad, KeyedTensor):
        if grad.key_dim() != 1 or not schema.pooled:
            raise ValueError(f"{name} must be laid out as the output is, and this KeyedTensor is not")
        in_order = (tuple(grad.keys()), tuple(grad.length_per_key())) == (schema.keys, schema.dims)
        grad = grad.values() if in_order else grad.to_dict()
    if type(grad) is np.ndarray or not isinstance(grad, Mapping):
        return device.contiguous(_block(device, grad, (bags[0], schema.width), name))
    shapes = zip(schema.keys, bags, schema.dims)
    blocks = [_block(device, grad[key], (count, dim), f"{name}[{key!r}]") for key, count, dim in shapes]
    if len({block.dtype for block in blocks}) > 1:
        blocks = [block.astype(FLOAT32) for block in blocks]
    if not schema.pooled:
        blocks = [block.reshape(-1) for block in blocks]
    return device.contiguous(blocks[0] if len(blocks) == 1 else device.xp.concatenate(blocks, axis=-1))


def require_finite(device: Device, arrays: Mapping[str, Array]) -> None:
    """For `check_finite`. A device is read once."""
    xp = device.xp
    flags = [xp.any(~xp.isfinite(device.contiguous(array, FLOAT32))) for array in arrays.values()]
    for (name, array), bad in zip(arrays.items(), to_host(xp.stack(flags)) if flags else ()):
        if bad:
            values = to_host(array).astype(FLOAT32)
            place = tuple(np.argwhere(~np.isfinite(values))[0].tolist())
            raise ValueError(
                f"{name} holds {values[place]} at {list(place)}, and check_finite is on; nothing was changed"
            )
