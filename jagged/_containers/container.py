"""What JaggedTensor and KeyedJaggedTensor share: values that lengths or offsets cut into bags."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, Self, TypeVar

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
from jagged._ops.layout import Bags, lengths_of, offsets_of
from jagged.backend.devices import CPU, Device, follows_data, get_device, move, to_host
from jagged.backend.dtypes import Array, dtype_named

Batch = TypeVar("Batch", bound="Container")

_ARRAYS = ("_values", "_weights", "_lengths", "_offsets", "_fault")
_HOST_TYPES = {np.ndarray, list, type(None)}
_PACKED_BYTES = 4 << 20  # past this, a copy takes far longer than starting it does


class Container(Stateful):
    """Bag i is `values[offsets[i]:offsets[i + 1]]`. Offsets rise from 0 to `len(values)`.

    The host checks this at construction. On a device a kernel checks it, and sets a flag.
    """

    _bags: Bags

    def _hold(self, bags: Bags) -> None:
        self._bags, self._device = bags, bags.device
        read_only(bags.lengths)
        read_only(bags.offsets)

    def _with_offsets(self) -> Bags:
        return self._bags if self._bags.offsets is not None else self._complete()

    def _with_lengths(self) -> Bags:
        return self._bags if self._bags.lengths is not None else self._complete()

    def _complete(self) -> Bags:
        """The bags with both lengths and offsets, which are kept."""
        device, values, weights, lengths, offsets, fault = bags = self._bags
        if lengths is None:
            self._bags = Bags(device, values, weights, read_only(lengths_of(bags)), offsets, fault)
        elif offsets is None:
            self._bags = Bags(device, values, weights, lengths, read_only(offsets_of(bags)), fault)
        return self._bags

    def _state(self) -> State:
        state = super()._state()
        return dict(zip(_ARRAYS, state.pop("_bags")[1:]), **state)

    def _restore(self, state: State) -> None:
        super()._restore(state)
        self._hold(Bags(self._device, *map(vars(self).pop, _ARRAYS)))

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
        values, weights = (
            np.zeros(0, dtype_named("float32" if x is None else x)) for x in (values_dtype, weights_dtype)
        )
        self = cls.__new__(cls)
        self._hold(as_bags(values, weights if is_weighted else None, np.zeros(0, lengths_dtype), None))
        return self.to(device or CPU)

    @follows_data
    def to(self, device: DeviceLike) -> Self:
        """These bags on "cpu", "cuda" or a numbered GPU such as "cuda:1"."""
        if (target := get_device(device)) is self._device:
            return self
        twin = self.__copy__()
        twin._hold(moved(self._bags, target)[0])
        return twin

    def values(self) -> Array:
        """The values of all bags, end to end."""
        return self._bags.values

    def weights(self) -> Array:
        """A weight for each value. Raises ValueError if there are none."""
        if self._bags.weights is None:
            raise ValueError(
                f"this {type(self).__name__} has no weights; weights_or_none() gives None instead"
            )
        return self._bags.weights

    def weights_or_none(self) -> Array | None:
        """The weights, if there are any."""
        return self._bags.weights

    def lengths(self) -> Array:
        """The number of values in each bag."""
        lengths = self._bags.lengths
        return lengths_of(self._complete()) if lengths is None else lengths

    def lengths_or_none(self) -> Array | None:
        """The lengths, if they were given or have been derived."""
        return self._bags.lengths

    def offsets(self) -> Array:
        """Where each bag starts, and where the last one ends."""
        offsets = self._bags.offsets
        return offsets_of(self._complete()) if offsets is None else offsets

    def offsets_or_none(self) -> Array | None:
        """The offsets, if they were given or have been derived."""
        return self._bags.offsets

    def size_in_bytes(self) -> int:
        """The bytes of the values and weights, and of the lengths and offsets that are held now."""
        return sum(array.nbytes for array in self._bags[1:5] if array is not None)


def bags_of(container: Container) -> Bags:
    """A container's arrays, with lengths."""
    return container._with_lengths()


def flat(batch: Batch, purpose: str) -> Batch:
    """`batch`, if each of its values and weights is one number."""
    for array in batch._bags[1:3]:
        if array is not None and array.ndim != 1:
            raise ValueError(
                f"{purpose} needs 1-D values and weights, but the batch holds shape {array.shape}"
            )
    return batch


def as_bags(
    values: ArrayLike,
    weights: ArrayLike | None,
    lengths: ArrayLike | None,
    offsets: ArrayLike | None,
    device: Device | None = None,
) -> Bags:
    """A constructor's arguments as arrays, which `checked` has yet to see."""
    if device is None and not {type(values), type(weights), type(lengths), type(offsets)} <= _HOST_TYPES:
        return _as_bags_anywhere(values=values, weights=weights, lengths=lengths, offsets=offsets)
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
    return Bags(device or CPU, values, weights, lengths, offsets)


@follows_data
def _as_bags_anywhere(**arrays: Any) -> Bags:
    return as_bags(**arrays, device=shared_device(**arrays))


def checked(bags: Bags, describe: Callable[[int], str] = layout.bag_number) -> Bags:
    """Check what is on the host now, and have a kernel check the rest."""
    device, values, _, lengths, offsets, _ = bags
    if type(lengths) is np.ndarray:
        layout.check_lengths(lengths, len(values), describe)
    if type(offsets) is np.ndarray:
        layout.check_offsets(offsets, len(values), describe)
        if type(lengths) is np.ndarray:
            layout.check_agreement(lengths, offsets, describe)
    return bags if device is CPU else _flagged(device, *bags[1:5])


@follows_data
def _flagged(device: Device, *arrays: Array | None) -> Bags:
    named = zip(Bags._fields[1:], arrays)
    placed: list[Any] = [None if array is None else place(array, device, name) for name, array in named]
    offsets = offsets_of(bags := Bags(device, *placed))
    fault = layout.flag_malformed(device, offsets, bags.lengths, len(bags.values))
    return bags._replace(offsets=offsets, fault=fault)


def moved(bags: Bags, device: Device, inverse: Array | None = None) -> tuple[Bags, Array | None]:
    """The arrays, and any inverse indices, on another device. Leaving a device raises what its flag holds."""
    faults.check(bags.fault)
    slots = [*bags[1:5], inverse]
    arrays = [array for array in slots if array is not None]
    if bags.device is CPU and sum(array.nbytes for array in arrays) <= _PACKED_BYTES:
        dtypes = [array.dtype if array.dtype.isnative else array.dtype.newbyteorder() for array in arrays]
        flat = device.put_together([array.ravel() for array in arrays], dtypes)
        there = (new if old.ndim == 1 else new.reshape(old.shape) for new, old in zip(flat, arrays))
    else:
        there = (move(array, device) for array in arrays)
    found: list[Any] = [None if array is None else next(there) for array in slots]
    return Bags(device, *found[:4]), read_only(found[4])


def blanked(bags: Bags, keep_bags: bool) -> Bags:
    """The arrays of `empty_like`: the same bags with zeros in them, or no bags."""
    xp, rows = bags.device.xp, slice(None if keep_bags else 0)
    values, weights = xp.zeros_like(bags.values[rows]), bags.weights
    weights = None if weights is None else xp.zeros_like(weights[rows])
    if keep_bags:
        return bags._replace(values=values, weights=weights)
    return Bags(bags.device, values, weights, xp.zeros(0, lengths_of(bags).dtype), None)


def as_lists(bags: Bags) -> list[list[Any]]:
    """The values as a list per bag."""
    offsets = faults.read(offsets_of(bags), bags.fault)
    items = to_host(bags.values).tolist()
    return [items[start:end] for start, end in pairwise(offsets)]
