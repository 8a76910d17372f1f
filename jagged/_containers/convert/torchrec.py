"""TorchRec's KeyedJaggedTensor, which has the same layout."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jagged._columns.column import is_a
from jagged._ops.layout import Arrays, lengths_of
from jagged.backend.dtypes import Array, dtype_named, is_bfloat16

if TYPE_CHECKING:
    from torch import Tensor
    from torchrec import KeyedJaggedTensor


def _on_host(tensor: Tensor) -> Array:
    torch = sys.modules["torch"]
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(dtype_named("bfloat16"))
    return tensor.numpy()


def from_torchrec(kjt: KeyedJaggedTensor, to_array: Callable[[Tensor], Array] = _on_host) -> dict[str, Any]:
    """The arguments of our constructor."""
    if not is_a(kjt, "torchrec.sparse.jagged_tensor", "KeyedJaggedTensor"):
        kind = type(kjt)
        raise TypeError(f"expected TorchRec's KeyedJaggedTensor, got {kind.__module__}.{kind.__name__}")
    weights = kjt.weights_or_none()
    inverse = kjt.inverse_indices_or_none()
    return {
        "keys": kjt.keys(),
        "values": to_array(kjt.values()),
        "weights": None if weights is None else to_array(weights),
        "lengths": to_array(kjt.lengths()).reshape(-1),
        "stride_per_key": kjt.stride_per_key() if kjt.variable_stride_per_key() else None,
        "inverse_indices": None if inverse is None else (inverse[0], to_array(inverse[1])),
    }


def to_torchrec(
    keys: list[str], stride_per_key: tuple[int, ...] | None, inverse: Array | None, arrays: Arrays
) -> KeyedJaggedTensor:
    """The arrays are on the host."""
    try:
        import torch
        from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
    except ImportError as error:
        raise ImportError(f"to_torchrec needs PyTorch and TorchRec: {error}") from error

    def tensor(array: Array | None) -> Tensor | None:
        if array is None:
            return None
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"])  # no tensor is read-only
        if is_bfloat16(array.dtype):
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    return KeyedJaggedTensor(
        keys,
        tensor(arrays.values),
        tensor(arrays.weights),
        tensor(lengths_of(arrays)),
        stride_per_key_per_rank=None if stride_per_key is None else [[n] for n in stride_per_key],
        inverse_indices=None if inverse is None else (list(keys), tensor(inverse)),
    )
