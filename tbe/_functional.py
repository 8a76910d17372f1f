"""A pooled lookup in one table that the caller owns."""

from typing import Any

import numpy as np

from jagged import KeyedJaggedTensor
from jagged.backend.devices import CPU, device_of
from jagged.backend.dtypes import FLOAT32, INT64, Array, is_real, is_row_dtype
from optim import SparseGradient
from tbe._bags import EmbeddingBagCollection
from tbe._collection import Settings
from tbe._tables.store import Store
from tbe._tables.table import Table


def _as_array(data: Any) -> Array:
    return np.asarray(data) if device_of(data) is CPU else data


def _around(weight: Any, pooling: str) -> EmbeddingBagCollection:
    device, weight = device_of(weight), _as_array(weight)
    if not is_real(weight.dtype):
        raise TypeError(f"weight must hold real numbers, got {weight.dtype}")
    if weight.ndim != 2:
        raise ValueError(f"weight must be (rows, dim), got shape {weight.shape}")
    weight = device.contiguous(weight, None if is_row_dtype(weight.dtype) else FLOAT32)
    table = Table("weight", *weight.shape, features=["indices"], pooling=pooling, dtype=weight.dtype)
    return EmbeddingBagCollection._from_stores([Store(table, weight)], device, Settings())


def _batch(indices: Any, offsets: Any, weights: Any) -> KeyedJaggedTensor:
    indices, weights = _as_array(indices), None if weights is None else _as_array(weights)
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


def embedding_bag(
    weight: Any, indices: Any, offsets: Any = None, *, pooling: str = "sum", per_sample_weights: Any = None
) -> Array:
    """Pool bags of rows of `weight` into a float32 (B, dim) array.

    Bag b is `indices[offsets[b]:offsets[b + 1]]`, or `indices[b]` when `indices` is 2-D. A weight
    that is C-contiguous float32, float16 or bfloat16 is read in place; any other is converted.

    >>> embedding_bag(np.arange(8.0).reshape(4, 2), [[0, 1], [2, 3]])
    array([[ 2.,  4.],
           [10., 12.]], dtype=float32)
    """
    return _around(weight, pooling)(_batch(indices, offsets, per_sample_weights)).values()


def embedding_bag_backward(
    grad: Any,
    weight: Any,
    indices: Any,
    offsets: Any = None,
    *,
    pooling: str = "sum",
    per_sample_weights: Any = None,
) -> SparseGradient:
    """The gradient of `embedding_bag` with respect to `weight`, given that of its output."""
    return _around(weight, pooling).gradients(_batch(indices, offsets, per_sample_weights), grad)["weight"]
