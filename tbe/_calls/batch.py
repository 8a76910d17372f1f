"""From the batch that a user passes to the bare arrays that kernels take."""

import itertools
from collections.abc import Callable

import numpy as np

from jagged import IdMap, KeyedJaggedTensor
from jagged._containers.keyed_jagged_tensor import BatchLike, as_batch, trusted_batch
from jagged._ids.encoder import Mark
from jagged.backend.devices import CPU, Device, to_host
from jagged.backend.dtypes import FLOAT32, INT32, INT64, MAX_BATCH, Array
from tbe._calls import sharing
from tbe._tables.fields import BAD_BATCH, STATUS_SIZE, KernelBatch
from tbe._tables.plan import Layout, Plan
from tbe._tables.schema import Schema
from tbe._tables.store import Store


def checked_batch(plan: Plan, data: BatchLike, *, every_key: bool = False) -> KeyedJaggedTensor:
    """Check a batch against the plan. Unless `every_key` is set, keys that no table reads may be dropped."""
    schema = plan.schema
    batch = as_batch(data, None if every_key else schema.features)
    if batch._device is not plan.device and batch._device is not CPU:
        raise ValueError(
            f"the batch is on {batch._device.name} and the tables on the {plan.device.label}; "
            "use batch.to('cpu') or bags.to('cuda')"
        )
    for feature, store in plan.encoded:
        require_current_rows(batch, feature, store)
    must_expand = batch._inverse is not None and not schema.pooled
    if not every_key and (must_expand or batch._device is not plan.device):
        batch = _only_needed_keys(schema, batch)  # The others need not be copied.
    return as_batch(batch.expand()) if must_expand else batch


def require_current_rows(batch: KeyedJaggedTensor, feature: str, store: Store) -> None:
    """Refuse raw ids that would be taken for rows, and rows that now belong to other ids."""
    encoder = store.encoder
    assert encoder is not None
    store.require_own_encoder()
    for mark in batch._marks.get(feature, ()):
        require_same_owners(store, mark, f"feature {feature!r}", lambda: batch[feature].values())
    if feature not in batch._marks and encoder._takes_integers() and feature in batch._keys:
        raise ValueError(
            f"feature {feature!r} has not been encoded, and table {store.table.name!r} cannot tell the "
            f"raw ids of its {type(encoder).__name__} from rows; pass bags.encode(data), or "
            f"bags.encode(data, rows=[{feature!r}]) if these are rows already"
        )


def require_same_owners(store: Store, mark: Mark, name: str, get_rows: Callable[[], Array]) -> None:
    """Refuse rows that stand for other ids in the table than they did at `mark`."""
    encoder = store.encoder
    if encoder is None:
        return
    token, evicted, admitted, signature = mark
    table = store.table.name
    if token in store.retired_encoders:
        raise ValueError(
            f"{name} was encoded before table {table!r} got an encoder that may give "
            "its ids other rows; encode the raw ids again"
        )
    is_own = token == store.encoder_token or token in store.outgrown_encoders
    if not is_own and signature != encoder._signature(admitted):
        raise ValueError(
            f"{name} was encoded by another encoder than the {type(encoder).__name__} of table {table!r}, "
            "so its rows may stand for other ids; pass bags.encode(data)"
        )
    if not isinstance(encoder, IdMap):
        return
    # The rows are read only where the map has changed since, or lags behind the batch.
    if evicted < encoder.evicted:
        rows = to_host(get_rows())
        if (stale := encoder._changed_since(rows, evicted)).any():
            raise ValueError(
                f"the batch is stale: row {rows[stale][0]} of table {table!r} has been given to "
                f"another id since {name} was encoded; encode the raw ids again"
            )
    lags = admitted > encoder.num_ids + encoder.evicted
    if lags and (evicted > encoder.evicted or _has_free_rows(store, encoder, to_host(get_rows()))):
        raise ValueError(
            f"{name} was encoded by an IdMap that has admitted more ids than that of table {table!r}, "
            "such as a copy in another process; pass bags.encode(data)"
        )


def _has_free_rows(store: Store, id_map: IdMap, rows: np.ndarray) -> bool:
    return bool(((rows > id_map.num_ids) & (rows != store.table.padding_idx)).any())


def _only_needed_keys(schema: Schema, batch: KeyedJaggedTensor) -> KeyedJaggedTensor:
    needed = sorted(schema.positions(batch._keys).values())
    if len(needed) == len(batch._keys):
        return batch
    if batch._inverse is None:  # Permute a twin, so as not to fill the caches of the caller's batch.
        batch = trusted_batch(
            batch._keys, batch._strides, batch._values, batch._weights, batch.offsets(), batch._device
        )
    return as_batch(batch.permute(needed))


def ids_and_weights(
    schema: Schema, batch: KeyedJaggedTensor, weighted: bool = True
) -> tuple[Array, Array | None]:
    """The ids and weights of a batch, in dtypes that kernels read."""
    device = batch._device
    ids = batch._values
    weights = batch._weights if weighted else None
    num_bags = sum(batch._strides)
    assert batch._offsets is not None  # `as_batch` has derived them.
    if len(ids) > MAX_BATCH or num_bags > MAX_BATCH:
        raise ValueError(f"the batch has {len(ids)} ids in {num_bags} bags; the limit is {MAX_BATCH}")
    if ids.ndim != 1 or batch._offsets.shape != (num_bags + 1,):
        raise ValueError(
            f"ids must be 1-D, and not reshaped after their batch is built; got shape {ids.shape}"
        )
    dtype = ids.dtype
    if weights is None and device is CPU and (dtype is INT64 or dtype is INT32) and ids.flags.carray:
        return ids, None
    if dtype != INT32 and dtype != INT64:
        if dtype.kind not in "iu" and ids.size:
            raise TypeError(
                f"ids must be integers, got {dtype}; convert them with astype, or with an encoder"
            )
        dtype = (
            INT32 if dtype.itemsize < 4 else INT64
        )  # A uint64 past int64 turns negative, and is still bad.
    if weights is not None:
        if schema.by_max is not None:
            raise ValueError(
                f"table {schema.by_max.name!r} pools by max, which cannot use the batch's per-sample weights"
            )
        if weights.shape != ids.shape:
            raise ValueError(f"the batch has {len(ids)} ids but weights of shape {weights.shape}")
        weights = device.contiguous(weights, FLOAT32)
    return device.contiguous(ids, dtype), weights


def _upload(device: Device, ids: np.ndarray, offsets: np.ndarray, weights: np.ndarray | None) -> list[Array]:
    """Make one transfer, in int32 wherever nothing is lost by that."""
    fits = ids.dtype == INT32 or not ids.size or (ids.min() >= -(2**31) and ids.max() < 2**31)
    arrays = ids, offsets, np.zeros(0) if weights is None else weights
    return device.put_together(arrays, (INT32 if fits else INT64, INT32, FLOAT32))


def output_layout(plan: Plan, batch: KeyedJaggedTensor) -> Layout:
    """How a lookup's result, and so its gradient, is laid out."""
    if not plan.schema.pooled:  # Every id is a bag of its own.
        counts = [stop - start for start, stop in itertools.pairwise(batch.offset_per_key())]
        return plan.layout(batch._keys, tuple(counts), stacked=True)
    if batch._inverse is not None:
        return plan.layout(batch._keys, (batch._samples,) * len(batch._keys))
    return plan.layout(batch._keys, batch._strides)


def kernel_batch(plan: Plan, batch: KeyedJaggedTensor, *, weighted: bool = True) -> KernelBatch:
    """Bring a checked batch to the plan's device, as the kernels read it."""
    device = plan.device
    ids, weights = ids_and_weights(plan.schema, batch, weighted)
    offsets = batch._offsets if plan.schema.pooled else batch._device.xp.arange(len(ids) + 1, dtype=INT32)
    assert offsets is not None
    if batch._device is not device:
        ids, offsets, weights = _upload(device, ids, offsets, weights)
    if weights is None:
        weights = plan.no_floats

    status = device.xp.zeros(STATUS_SIZE, INT64)
    if batch._fault is not None:  # The batch was checked on the device. One read then serves both checks.
        status[BAD_BATCH : BAD_BATCH + 1] = batch._fault

    if batch._inverse is None:
        layout = output_layout(plan, batch)
        stored_bags = uses = plan.no_integers
    else:  # Kernels see only the stored bags.
        layout = plan.layout(batch._keys, batch._strides, stacked=True)
        stored_bags, uses = sharing.count_uses(device, batch)
    return KernelBatch(
        layout.features, layout.samples, layout.size, ids, offsets, weights, stored_bags, uses, status
    )
