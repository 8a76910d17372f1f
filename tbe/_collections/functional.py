"""A pooled lookup in one table that the caller owns."""

from __future__ import annotations

import numpy as np

from jagged import KeyedJaggedTensor
from jagged._arguments import ArrayLike, as_array
from jagged.backend.devices import device_of, follows_data
from jagged.backend.dtypes import FLOAT32, INT64, Array, is_real, is_row_dtype
from optim import SparseGradient
from tbe._collections.trainable import EmbeddingBagCollection
from tbe._tables.store import Contents, Settings, Store
from tbe._tables.table import Pooling, Table


def _around(given: ArrayLike, pooling: Pooling) -> EmbeddingBagCollection:
    weight = as_array(given, "weight")
    if not is_real(weight.dtype):
        raise TypeError(f"weight must hold real numbers, got {weight.dtype}")
    if weight.dtype == np.uint8:
        raise TypeError("weight is uint8, as packed rows are; look them up in their quantized collection")
    if weight.ndim != 2:
        raise ValueError(f"weight must be (rows, dim), got shape {weight.shape}")
    device = device_of(weight)
    weight = device.contiguous(weight, None if is_row_dtype(weight.dtype) else FLOAT32)
    table = Table("weight", *weight.shape, features=["indices"], pooling=pooling, dtype=weight.dtype)
    return EmbeddingBagCollection._around(
        Contents({"weight": Store(table, weight)}, True, Settings()), device
    )


def _batch(ids: ArrayLike, offsets: ArrayLike | None, given: ArrayLike | None) -> KeyedJaggedTensor:
    indices = as_array(ids, "indices")
    weights = None if given is None else as_array(given, "per_sample_weights")
    if indices.ndim != (2 if offsets is None else 1):
        raise ValueError(f"indices must be 1-D with offsets, or 2-D without; got shape {indices.shape}")
    if weights is not None and weights.shape != indices.shape:
        raise ValueError(
            f"per_sample_weights must have the shape of indices {indices.shape}, got {weights.shape}"
        )
    if offsets is None:
        offsets = device_of(indices).xp.arange(len(indices) + 1, dtype=INT64) * indices.shape[1]
    weights = None if weights is None else weights.reshape(-1)
    return KeyedJaggedTensor(["indices"], indices.reshape(-1), weights, offsets=offsets)


@follows_data
def embedding_bag(
    weight: ArrayLike,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    pooling: Pooling = "sum",
    per_sample_weights: ArrayLike | None = None,
) -> Array:
    """Pool bags of rows of `weight` into a float32 (B, dim) array.

    Bag b is `indices[offsets[b]:offsets[b + 1]]`, or `indices[b]` when `indices` is 2-D. A weight
    that is C-contiguous float32, float16 or bfloat16 is read in place; any other is converted.

    >>> embedding_bag(np.arange(8.0).reshape(4, 2), [[0, 1], [2, 3]])
    array([[ 2.,  4.],
           [10., 12.]], dtype=float32)
    """
    return _around(weight, pooling)(_batch(indices, offsets, per_sample_weights)).values()


@follows_data
def embedding_bag_backward(
    grad: ArrayLike,
    weight: ArrayLike,
    indices: ArrayLike,
    offsets: ArrayLike | None = None,
    *,
    pooling: Pooling = "sum",
    per_sample_weights: ArrayLike | None = None,
) -> SparseGradient:
    """The gradient of `embedding_bag` with respect to `weight`, given that of its output."""
    bags = _around(weight, pooling)
    return bags.gradients(_batch(indices, offsets, per_sample_weights), grad)["weight"]
