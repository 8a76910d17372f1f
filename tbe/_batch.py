"""From a user's batch to the bare arrays that kernels take."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from jagged import KeyedJaggedTensor
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, INT32, INT64, MAX_BATCH, Array
from tbe._tables.plan import Layout, Plan

_NO_WEIGHTS = np.zeros(0, FLOAT32)


class Batch(NamedTuple):
    source: KeyedJaggedTensor  # what errors are described from
    layout: Layout
    ids: Array
    offsets: Array
    weights: Array  # empty when there are none


def _index_array(values: Array, device: Device) -> Array:
    dtype = values.dtype
    if dtype in (INT32, INT64):
        return device.contiguous(values)
    if dtype.kind not in "iu" and values.size:
        raise TypeError(
            f"ids must be integers, got {dtype}; convert them with astype, or with jagged.hash_ids"
        )
    # A uint64 past int64 turns negative, so it is still outside every table.
    return device.contiguous(values, INT32 if dtype.itemsize < 4 else INT64)


def _only_needed_keys(plan: Plan, batch: KeyedJaggedTensor) -> KeyedJaggedTensor:
    needed = sorted(plan.positions(batch._keys).values())
    if len(needed) == len(batch._keys):
        return batch
    # A twin, because permuting would fill the caches of the caller's batch.
    parts = (batch._keys, batch._values, batch._weights, batch.offsets(), batch._strides, batch._device)
    return KeyedJaggedTensor._trusted(*parts).permute(needed)


def _upload(device: Device, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray) -> list[Array]:
    """One transfer, in int32 wherever nothing is lost by that."""
    fits = ids.dtype == INT32 or not ids.size or (ids.min() >= -(2**31) and ids.max() < 2**31)
    return device.put_together((ids, offsets, weights), (INT32 if fits else INT64, INT32, FLOAT32))


def prepare(plan: Plan, batch: Any, every_key: bool = False) -> Batch:
    """Check `batch`, and bring it to the plan's device: only the keys in use, unless `every_key`."""
    if not isinstance(batch, KeyedJaggedTensor):
        raise TypeError(f"the batch must be a jagged.KeyedJaggedTensor, got {type(batch).__name__}")
    device, home = plan.device, batch._device
    if home is not device:
        if home is not CPU:
            raise ValueError(
                "the batch is on cuda and the tables on the cpu; use batch.to('cpu') or bags.to('cuda')"
            )
        if not every_key:
            batch = _only_needed_keys(plan, batch.expand())
    batch = batch.expand()

    if max(len(batch._values), sum(batch._strides)) > MAX_BATCH:
        raise ValueError(
            f"the batch has {len(batch._values)} ids in {sum(batch._strides)} bags; the limit is {MAX_BATCH}"
        )
    ids = _index_array(batch._values, home)
    if batch._weights is None:
        weights = _NO_WEIGHTS if home is CPU else home.xp.empty(0, FLOAT32)
    elif plan.pools_by_max:
        table = next(output.table for output in plan.outputs if output.table.pooling == "max")
        raise ValueError(
            f"table {table.name!r} pools by max, which cannot use the batch's per-sample weights"
        )
    else:
        weights = home.contiguous(batch._weights, FLOAT32)
        if weights.shape != ids.shape:
            raise ValueError(f"the batch has {len(ids)} ids but weights of shape {weights.shape}")

    if plan.pooled:
        offsets, strides = batch.offsets(), batch._strides
    else:  # every id is a bag of its own
        offsets = home.xp.arange(len(ids) + 1, dtype=INT32)
        strides = tuple(stop - start for start, stop in itertools.pairwise(batch._key_offsets()))
    layout = plan.layout(batch._keys, strides)
    if offsets.shape != (sum(strides) + 1,) or ids.ndim != 1:
        raise ValueError("the batch's arrays were reshaped after it was built")
    if home is not device:
        ids, offsets, weights = _upload(device, ids, offsets, weights)
    return Batch(batch, layout, ids, offsets, weights)
