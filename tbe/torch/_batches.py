"""From what a module is called with to one of our batches."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, TypeAlias

import torch
from torch import Tensor

from jagged import JaggedTensor, KeyedJaggedTensor
from jagged._arguments import ArrayLike
from jagged._containers.convert.torchrec import from_torchrec
from jagged._containers.keyed_jagged_tensor import as_batch
from jagged._containers.marks import marks_of_encoder
from tbe._tables.schema import Schema
from tbe._tables.store import Contents
from tbe.torch._tensors import array_on, our_device, to_array

if TYPE_CHECKING:
    import torchrec

Batch: TypeAlias = (
    "KeyedJaggedTensor | torchrec.KeyedJaggedTensor | Mapping[str, Tensor | JaggedTensor | ArrayLike]"
)


def read_batch(
    data: Batch, weights: Tensor | None, needed: Collection[str]
) -> tuple[KeyedJaggedTensor, Tensor | None, list[Tensor]]:
    """The batch, its weights if they are a tensor, and the tensors whose memory it may share."""
    if isinstance(data, KeyedJaggedTensor):
        batch = data
        shared = []
    elif isinstance(data, Mapping):
        # Weights go with the ids of every key, in the dict's order.
        parts = {key: ids for key, ids in data.items() if weights is not None or key in needed}
        batch = as_batch({key: _as_ids(key, ids) for key, ids in parts.items()})
        shared = [ids for ids in parts.values() if isinstance(ids, Tensor)]
    elif hasattr(data, "weights_or_none") and not isinstance(data, JaggedTensor):
        batch = KeyedJaggedTensor(**from_torchrec(data, to_array))
        shared = [data.values()]
        weights = data.weights_or_none() if weights is None else weights
    else:
        raise TypeError(
            "the batch must be a dict of ids by feature, our KeyedJaggedTensor or TorchRec's, "
            f"got {type(data).__name__}"
        )
    if torch.is_grad_enabled() and not shared:
        batch = _with_own_arrays(batch)
    if weights is None:
        return batch, None, shared
    return _with_weights(batch, weights), weights, [*shared, weights]


def _as_ids(key: str, ids: Tensor | JaggedTensor | ArrayLike) -> JaggedTensor | ArrayLike:
    if not isinstance(ids, Tensor):
        return ids
    if ids.is_nested or ids.layout != torch.strided:
        raise TypeError(
            f"the ids of {key!r} are a nested or sparse tensor; give uneven bags as a JaggedTensor"
        )
    return to_array(ids)


def _with_own_arrays(batch: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """Autograd notices a tensor that changes before the backward pass, but not an array. So copy those."""
    twin = copy.copy(as_batch(batch))
    twin._values = batch._device.call(batch._values.copy)
    if batch._weights is not None:
        twin._weights = batch._device.call(batch._weights.copy)
    return twin


def _with_weights(batch: KeyedJaggedTensor, weights: Tensor) -> KeyedJaggedTensor:
    if not isinstance(weights, Tensor):
        raise TypeError(f"per_sample_weights must be a tensor, got {type(weights).__name__}")
    if weights.is_complex():
        raise TypeError(f"per_sample_weights must hold real numbers, got {weights.dtype}")
    if weights.shape != batch.values().shape:
        raise ValueError(
            f"per_sample_weights must have one weight for each of the {len(batch.values())} ids, "
            f"got shape {tuple(weights.shape)}"
        )
    if weights.is_cuda and batch.device() == "cpu":
        batch = batch.to(our_device(weights.device).label)
    return batch.with_weights(array_on(batch._device, weights))


def marked_as_current(batch: KeyedJaggedTensor, schema: Schema, contents: Contents) -> KeyedJaggedTensor:
    """Mark the rows that a lookup has accepted without a mark, so that they too can turn out stale."""
    marks = {}
    for output in schema.outputs:
        encoder = contents.stores[output.table.name].encoder
        if encoder is not None and not batch._marks.get(output.feature):
            marks[output.feature] = marks_of_encoder(encoder)
    if not marks:
        return batch
    twin = copy.copy(batch)
    twin._marks = batch._marks | marks
    return twin
