"""Containers as `tbe` reads them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jagged._containers.convert import torchrec
from jagged._containers.jagged_tensor import trusted_jagged_tensor as trusted_jagged_tensor
from jagged._containers.keyed_jagged_tensor import BatchLike as BatchLike
from jagged._containers.keyed_jagged_tensor import KeyedJaggedTensor
from jagged._containers.keyed_jagged_tensor import as_batch as as_batch
from jagged._containers.keyed_jagged_tensor import trusted_batch as trusted_batch
from jagged.backend.devices import Device
from jagged.backend.dtypes import Array

key_offsets = KeyedJaggedTensor.offset_per_key


class BatchView(NamedTuple):
    device: Device
    keys: tuple[str, ...]
    strides: tuple[int, ...]
    samples: int
    values: Array
    weights: Array | None
    offsets: Array
    inverse: Array | None
    fault: Array | None


def view_of(b: KeyedJaggedTensor) -> BatchView:
    return BatchView(
        b._device, b._keys, b._strides, b._samples, b._values, b._weights, b.offsets(), b._inverse, b._fault
    )


def from_torchrec(kjt: Any, to_array: Callable[[Any], Array]) -> KeyedJaggedTensor:
    return KeyedJaggedTensor(**torchrec.from_torchrec(kjt, to_array))
