"""Ids and offsets in one dtype, as other libraries' kernels want them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from jagged._ops import faults
from jagged._ops.layout import Arrays, offsets_of
from jagged.backend.devices import to_host
from jagged.backend.dtypes import Array


def unwrap(
    arrays: Arrays, index_dtype: DTypeLike | None, describe: Callable[[int], str]
) -> tuple[Array, Array]:
    """The values and offsets in `index_dtype`. `describe` names a bag in errors."""
    device = arrays.device
    values = arrays.values
    if values.dtype.kind not in "iu":
        raise TypeError(f"unwrap needs integer values, got dtype {values.dtype}")
    dtype = np.dtype(values.dtype if index_dtype is None else index_dtype).newbyteorder("=")
    if dtype.kind not in "iu":
        raise TypeError(f"index_dtype must be an integer dtype, got {dtype}")
    dtype = np.dtype(dtype.name)
    limits = np.iinfo(dtype.name)
    if len(values) > limits.max:
        raise OverflowError(
            f"the last offset, {len(values)}, is over {dtype}'s limit of {limits.max}; widen index_dtype"
        )
    if len(values) and not np.can_cast(values.dtype, dtype):
        extremes = faults.read(device.xp.stack([values.min(), values.max()]), arrays.fault)
        for value in extremes:
            value = value % 2**64 if values.dtype.kind == "u" else value  # the read is signed
            if not limits.min <= value <= limits.max:
                position = (to_host(values) == value).argmax()
                bag = int(np.searchsorted(to_host(offsets_of(arrays)), position, "right")) - 1
                raise OverflowError(
                    f"{describe(bag)} holds {value}, outside {dtype}'s range of {limits.min} to {limits.max}"
                )
    return device.contiguous(values, dtype), device.contiguous(offsets_of(arrays), dtype)
