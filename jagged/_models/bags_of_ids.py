"""The bags of item ids that samplers and retrieval leave out."""

import numpy as np

from jagged._containers.jagged_tensor import JaggedTensor
from jagged.backend.devices import CPU, device_of
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import inline


def ids_and_offsets(bags: JaggedTensor, name: str, num_items: int) -> tuple[Array, Array]:
    """Both as int64, where they are. Ids on the host are checked."""
    if not isinstance(bags, JaggedTensor):
        raise TypeError(
            f"{name} must be a JaggedTensor, got {type(bags).__name__}; see JaggedTensor.from_dense"
        )
    ids, offsets = bags.values(), bags.offsets()
    if ids.ndim != 1 or (ids.dtype.kind not in "iu" and len(ids)):
        raise TypeError(f"{name} must hold integer ids, got dtype {ids.dtype} and shape {ids.shape}")
    device = device_of(ids)
    if device is CPU and len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < num_items:
        position = ((ids < 0) | (ids >= num_items)).argmax()
        bag = np.searchsorted(offsets, position, "right") - 1
        raise IndexError(f"{name} holds id {ids[position]} in bag {bag}, outside the {num_items} items")
    return device.contiguous(ids, INT64), device.contiguous(offsets, INT64)


@inline
def first_above(ascending: Array, start: int, end: int, value: float, slope: int) -> int:
    """The first place `start + j` that holds more than `value + slope * j`, or `end`.

    This bisection has no branch on the data, which a processor would guess wrongly half the time.
    """
    low = 0
    size = end - start
    while size > 0:
        half = (size + 1) >> 1
        probe = low + half - 1
        low += half * int(ascending[np.uint64(start + probe)] <= value + slope * probe)
        size -= half
    return start + low


@inline
def holds(ascending: Array, start: int, end: int, value: int) -> bool:
    place = first_above(ascending, start, end, value, 0)
    return place > start and ascending[np.uint64(place - 1)] == value
