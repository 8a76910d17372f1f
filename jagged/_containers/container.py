"""What JaggedTensor and KeyedJaggedTensor share: values that lengths or offsets cut into bags."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from jagged._arguments import (
    ArrayLike,
    DeviceLike,
    as_integers,
    as_numbers,
    as_weights,
    place,
    read_only,
    shared_device,
)
from jagged._containers.state import State, Stateful
from jagged._ops import faults, layout
from jagged._ops.layout import Arrays, lengths_of, offsets_of
from jagged.backend.devices import CPU, Device, follows_data, get_device, move, to_host
from jagged.backend.dtypes import Array, dtype_named

# `keep_last`, `drop_first` or `drop_last`, of `jagged._ops.rearrange`.
Trim = Callable[[Arrays, list[tuple[int, int]], int | None], Arrays]

_HOST_TYPES = {np.ndarray, list, type(None)}
_PACKED_BYTES = 4 << 20  # past this, a copy takes far longer than starting it does


class Container(Stateful):
    """Bag i is `values[offsets[i]:offsets[i + 1]]`. Offsets rise from 0 to `len(values)`.

    The host checks this at construction. On a device a kernel checks it, and sets a flag.
    """

    _values: Array
    _weights: Array | None
    _lengths: Array | None  # one of lengths and offsets may be None, until it is first needed
    _offsets: Array | None
    _fault: Array | None  # the flag, if a kernel did the checking
    # The largest id of each key, noted when a batch left the host, so that a lookup need not ask the GPU.
    # It is cleared whenever the values are handed out, since the caller may then change them.
    _largest_ids: dict[str, int] = {}

    def _hold(self, arrays: Arrays) -> None:
        self._device, self._values, self._weights, self._lengths, self._offsets, self._fault = arrays
        self._largest_ids.clear()
        read_only(self._lengths)
        read_only(self._offsets)

    def _holding(self, arrays: Arrays) -> Self:
        """A container like this one, over other arrays."""
        twin = self.__copy__()
        twin._hold(arrays)
        return twin

    def _arrays(self) -> Arrays:
        """The arrays as operations take them."""
        return Arrays(self._device, self._values, self._weights, self._lengths, self._offsets, self._fault)

    def _complete(self) -> Arrays:
        """The same, with both lengths and offsets."""
        return Arrays(self._device, self._values, self._weights, self.lengths(), self.offsets(), self._fault)

    def _by_offsets(self) -> Arrays:
        """The same with offsets alone, so that no kernel checks the lengths against them again."""
        return Arrays(self._device, self._values, self._weights, None, self.offsets(), self._fault)

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self._hold(self._arrays())

    @classmethod
    def empty(
        cls,
        is_weighted: bool = False,
        device: DeviceLike | None = None,
        values_dtype: DTypeLike | None = None,
        weights_dtype: DTypeLike | None = None,
        lengths_dtype: DTypeLike = np.int32,
    ) -> Self:
        """No bags and no keys. Values and weights are float32 by default, as TorchRec's are."""
        values = np.zeros(0, dtype_named("float32" if values_dtype is None else values_dtype))
        weights = np.zeros(0, dtype_named("float32" if weights_dtype is None else weights_dtype))
        self = cls.__new__(cls)
        self._hold(as_arrays(values, weights if is_weighted else None, np.zeros(0, lengths_dtype), None))
        return self.to(device or CPU)

    def _zeroed(self, keep_bags: bool) -> Arrays:
        """The arrays of `empty_like`: the same bags with zeros in them, or no bags."""
        xp = self._device.xp
        rows = slice(None if keep_bags else 0)
        values = xp.zeros_like(self._values[rows])
        weights = None if self._weights is None else xp.zeros_like(self._weights[rows])
        if keep_bags:
            return self._arrays()._replace(values=values, weights=weights)
        return Arrays(self._device, values, weights, xp.zeros(0, self.lengths().dtype), None)

    @follows_data
    def to(self, device: DeviceLike) -> Self:
        """These bags on "cpu", "cuda" or a numbered GPU such as "cuda:1"."""
        target = get_device(device)
        if target is self._device:
            return self
        arrays, _ = self._moved(target)
        return self._holding(arrays)

    def _moved(self, device: Device, inverse: Array | None = None) -> tuple[Arrays, Array | None]:
        """The arrays, and any inverse indices, on another device. A flag that is set raises here."""
        faults.check(self._fault)
        slots = [self._values, self._weights, self._lengths, self._offsets, inverse]
        arrays = [array for array in slots if array is not None]
        if self._device is CPU and sum(array.nbytes for array in arrays) <= _PACKED_BYTES:
            dtypes = [array.dtype if array.dtype.isnative else array.dtype.newbyteorder() for array in arrays]
            flat = device.put_together([array.ravel() for array in arrays], dtypes)
            copies = (new if old.ndim == 1 else new.reshape(old.shape) for new, old in zip(flat, arrays))
        else:
            copies = (move(array, device) for array in arrays)
        moved: list[Any] = [None if array is None else next(copies) for array in slots]
        return Arrays(device, *moved[:4]), read_only(moved[4])

    def values(self) -> Array:
        """The values of all bags, end to end."""
        self._largest_ids.clear()
        return self._values

    def weights(self) -> Array:
        """A weight for each value. Raises ValueError if there are none."""
        if self._weights is None:
            raise ValueError(
                f"this {type(self).__name__} has no weights; weights_or_none() gives None instead"
            )
        return self._weights

    def weights_or_none(self) -> Array | None:
        """The weights, if there are any."""
        return self._weights

    def lengths(self) -> Array:
        """The number of values in each bag."""
        if self._lengths is None:
            self._lengths = read_only(lengths_of(self._arrays()))
        return self._lengths

    def lengths_or_none(self) -> Array | None:
        """The lengths, if they were given or have been derived."""
        return self._lengths

    def offsets(self) -> Array:
        """Where each bag starts, and where the last one ends."""
        if self._offsets is None:
            self._offsets = read_only(offsets_of(self._arrays()))
        return self._offsets

    def offsets_or_none(self) -> Array | None:
        """The offsets, if they were given or have been derived."""
        return self._offsets

    def size_in_bytes(self) -> int:
        """The bytes of the values and weights, and of the lengths and offsets that are held now."""
        arrays = (self._values, self._weights, self._lengths, self._offsets)
        return sum(array.nbytes for array in arrays if array is not None)

    def _lists(self) -> list[list[Any]]:
        """The values as a list per bag."""
        offsets = faults.read(self.offsets(), self._fault)
        items = to_host(self._values).tolist()
        return [items[start:end] for start, end in pairwise(offsets)]


def as_arrays(
    values: ArrayLike,
    weights: ArrayLike | None,
    lengths: ArrayLike | None,
    offsets: ArrayLike | None,
    device: Device | None = None,
) -> Arrays:
    """A constructor's arguments as arrays, which `checked` has yet to see."""
    if device is None and not {type(values), type(weights), type(lengths), type(offsets)} <= _HOST_TYPES:
        return _as_arrays_on_any_device(values=values, weights=weights, lengths=lengths, offsets=offsets)
    values = as_numbers(values, "values", (1, 2))
    weights = None if weights is None else as_weights(weights, len(values), (1, 2))
    lengths = None if lengths is None else as_integers(lengths, "lengths", copy=True)
    offsets = None if offsets is None else layout.as_offsets(offsets, copy=True)
    if lengths is None and offsets is None:
        if len(values):
            raise ValueError(f"give lengths or offsets, to cut the {len(values)} values into bags")
        lengths = np.zeros(0, np.int64)
    elif lengths is not None and offsets is not None and len(lengths) != len(offsets) - 1:
        raise ValueError(f"offsets must be one longer than lengths, got {len(offsets)} and {len(lengths)}")
    return Arrays(device or CPU, values, weights, lengths, offsets)


@follows_data
def _as_arrays_on_any_device(**arguments: Any) -> Arrays:
    return as_arrays(**arguments, device=shared_device(**arguments))


def checked(arrays: Arrays, describe: Callable[[int], str] = layout.bag_number) -> Arrays:
    """Check what is on the host now, and have a kernel check the rest. `describe` names a bag."""
    device, values, weights, lengths, offsets, _ = arrays
    if type(lengths) is np.ndarray:
        layout.check_lengths(lengths, len(values), describe)
    if type(offsets) is np.ndarray:
        layout.check_offsets(offsets, len(values), describe)
        if type(lengths) is np.ndarray:
            layout.check_agreement(lengths, offsets, describe)
    if device is CPU:
        return arrays
    return _checked_by_kernel(device, values=values, weights=weights, lengths=lengths, offsets=offsets)


@follows_data
def _checked_by_kernel(device: Device, **named: Array | None) -> Arrays:
    placed: list[Any] = [None if x is None else place(x, device, name) for name, x in named.items()]
    arrays = Arrays(device, *placed)
    offsets = offsets_of(arrays)
    fault = layout.flag_malformed(device, offsets, arrays.lengths, len(arrays.values))
    return arrays._replace(offsets=offsets, fault=fault)
