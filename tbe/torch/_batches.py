"""From what a module is called with to one of our batches."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, TypeAlias

from torch import Tensor, strided

from jagged import JaggedTensor, KeyedJaggedTensor
from jagged._arguments import ArrayLike
from jagged._containers.view import as_batch, from_torchrec
from jagged.backend.dtypes import Array
from tbe.torch._tensors import array_on, home_of, to_array

if TYPE_CHECKING:
    import torchrec

Batch: TypeAlias = (
    "KeyedJaggedTensor | torchrec.KeyedJaggedTensor | Mapping[str, Tensor | JaggedTensor | ArrayLike]"
)


def read_batch(
    data: Batch, weights: Tensor | None, needed: Collection[str]
) -> tuple[KeyedJaggedTensor, Tensor | None, list[Tensor]]:
    """The batch, its weights if they are a tensor, and the tensors whose memory it may share."""
    batch, shared = data, []
    if isinstance(data, Mapping):
        # Weights go with the ids of every key, in the dict's order.
        parts = {key: ids for key, ids in data.items() if weights is not None or key in needed}
        shared = [ids for ids in parts.values() if isinstance(ids, Tensor)]
        batch = as_batch({key: _ids(key, x) if isinstance(x, Tensor) else x for key, x in parts.items()})
    elif not isinstance(data, KeyedJaggedTensor):
        if not hasattr(data, "weights_or_none") or isinstance(data, JaggedTensor):
            raise TypeError(
                "the batch must be a dict of ids by feature, our KeyedJaggedTensor or TorchRec's, "
                f"got {type(data).__name__}"
            )
        batch, shared = from_torchrec(data, to_array), [data.values()]
        weights = data.weights_or_none() if weights is None else weights
    assert isinstance(batch, KeyedJaggedTensor)
    if weights is None:
        return batch, None, shared
    return _with_weights(batch, weights), weights, [*shared, weights]


def _ids(key: str, ids: Tensor) -> Array:
    if ids.is_nested or ids.layout != strided:
        raise TypeError(
            f"the ids of {key!r} are a nested or sparse tensor; give uneven bags as a JaggedTensor"
        )
    return to_array(ids)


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
        batch = batch.to(home_of(weights).label)
    return batch.with_weights(array_on(batch._device, weights))
