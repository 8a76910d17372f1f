"""TorchRec's KeyedJaggedTensor, which has the same layout."""

import sys
from typing import Any

import numpy as np

from jagged._columns.column import is_a
from jagged._containers.convert.batch import Arguments
from jagged.backend.dtypes import dtype_named, is_bfloat16


def from_torchrec(kjt: Any) -> Arguments:
    if not is_a(kjt, "torchrec.sparse.jagged_tensor", "KeyedJaggedTensor"):
        kind = type(kjt)
        raise TypeError(f"expected TorchRec's KeyedJaggedTensor, got {kind.__module__}.{kind.__name__}")
    torch = sys.modules["torch"]

    def array(tensor: Any) -> Any:
        if tensor is None:
            return None
        tensor = tensor.detach().cpu()
        return (
            tensor.view(torch.int16).numpy().view(dtype_named("bfloat16"))
            if tensor.dtype == torch.bfloat16
            else tensor.numpy()
        )

    inverse = kjt.inverse_indices_or_none()
    return {
        "keys": kjt.keys(),
        "values": array(kjt.values()),
        "weights": array(kjt.weights_or_none()),
        "lengths": array(kjt.lengths()).reshape(-1),
        "stride_per_key": kjt.stride_per_key() if kjt.variable_stride_per_key() else None,
        "inverse_indices": None if inverse is None else (inverse[0], array(inverse[1])),
    }


def to_torchrec(batch: Any) -> Any:
    """`batch` is on the host."""
    try:
        import torch
        from torchrec.sparse.jagged_tensor import KeyedJaggedTensor
    except ImportError as error:
        raise ImportError(f"to_torchrec needs PyTorch and TorchRec: {error}") from error

    def tensor(array: Any) -> Any:
        if array is None:
            return None
        array = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"])  # no tensor is read-only
        if is_bfloat16(array.dtype):
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    inverse = batch.inverse_indices_or_none()
    strides = [[stride] for stride in batch.stride_per_key()]
    return KeyedJaggedTensor(
        batch.keys(),
        tensor(batch.values()),
        tensor(batch.weights_or_none()),
        tensor(batch.lengths()),
        stride_per_key_per_rank=strides if batch.variable_stride_per_key() else None,
        inverse_indices=None if inverse is None else (inverse[0], tensor(inverse[1])),
    )
