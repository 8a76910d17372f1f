"""What JaggedTensor and KeyedJaggedTensor share: values that lengths or offsets cut into bags."""

import itertools
from typing import Any, NoReturn

import numpy as np

from jagged._arguments import as_integers, as_numbers, as_weights, place, read_only, shared_device
from jagged._ops import faults, layout
from jagged._ops.layout import Bags
from jagged.backend.devices import CPU, Device, move, to_host
from jagged.backend.dtypes import Array


class Container:
    """Bag i is `values[offsets[i]:offsets[i + 1]]`. Offsets rise from 0 to `len(values)`.

    The host checks this at construction. On a device a kernel checks it, and sets `_fault`.
    """

    _device: Device
    _values: Array
    _weights: Array | None
    _lengths: Array | None
    _offsets: Array | None
    _fault: Array | None

    def _take(self, values: Any, weights: Any, lengths: Any, offsets: Any, ndims: tuple[int, ...]) -> int:
        """Convert and keep a constructor's arrays, and return the number of bags."""
        self._device = shared_device(values=values, weights=weights, lengths=lengths, offsets=offsets)
        self._values = values = as_numbers(values, "values", ndims)
        self._weights = weights = None if weights is None else as_weights(weights, len(values), ndims)
        self._lengths = None if lengths is None else read_only(as_integers(lengths, "lengths", copy=True))
        self._offsets = None if offsets is None else read_only(layout.as_offsets(offsets, copy=True))
        self._fault = None
        if self._offsets is None:
            if self._lengths is None:
                if len(values):
                    raise ValueError(f"give lengths or offsets, to cut the {len(values)} values into bags")
                self._lengths = read_only(np.zeros(0, np.int64))
            return len(self._lengths)
        if self._lengths is not None and len(self._lengths) != len(self._offsets) - 1:
            raise ValueError(
                f"offsets must be one longer than lengths, got {len(self._offsets)} and {len(self._lengths)}"
            )
        return len(self._offsets) - 1

    def _validate(self) -> None:
        """Check what is on the host now, and have a kernel check the rest."""
        device, lengths, offsets, total = self._device, self._lengths, self._offsets, len(self._values)
        if type(lengths) is np.ndarray:
            layout.check_lengths(lengths, total, self._describe_bag)
        if type(offsets) is np.ndarray:
            layout.check_offsets(offsets, total, self._describe_bag)
            if type(lengths) is np.ndarray:
                layout.check_agreement(lengths, offsets, self._describe_bag)
        if device is not CPU:
            for name in ("_values", "_weights", "_lengths", "_offsets"):
                if getattr(self, name) is not None:
                    setattr(self, name, place(getattr(self, name), device, name[1:]))
            self._fault = layout.flag_malformed(device, self.offsets(), self._lengths, total)

    def _adopt(self, bags: Bags) -> None:
        """Keep the result of an operation, unchecked."""
        self._device, self._values, self._weights, lengths, offsets, self._fault = bags
        self._lengths, self._offsets = read_only(lengths), read_only(offsets)

    def _bags(self) -> Bags:
        """The arrays, with offsets, for an operation."""
        return Bags(self._device, self._values, self._weights, None, self.offsets(), self._fault)

    def _bags_with_lengths(self, offsets: bool = True) -> Bags:
        """The arrays, with lengths, and with offsets unless they are not needed."""
        found = self.offsets() if offsets else self._offsets
        return Bags(self._device, self._values, self._weights, self.lengths(), found, self._fault)

    def _moved(self, device: Device) -> Bags:
        """The arrays on another device. Leaving a device raises what its flag holds."""
        faults.check(self._fault)
        arrays = (self._values, self._weights, self._lengths, self._offsets)
        values, weights, lengths, offsets = (None if x is None else move(x, device) for x in arrays)
        return Bags(device, values, weights, lengths, offsets)

    def _describe_bag(self, bag: int) -> str:
        return f"bag {bag}"

    def _raise_fault(self, code: int) -> NoReturn:
        faults.raise_fault(code)

    def _lists(self, array: Array) -> list[list[Any]]:
        """Values or weights as a list per bag."""
        offsets = faults.read(self.offsets(), self._fault)
        items = to_host(array).tolist()
        return [items[start:end] for start, end in itertools.pairwise(offsets)]

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickling and deep copies lose the read-only flag.
        vars(self).update(state)
        for name in ("_lengths", "_offsets", "_inverse_indices"):
            read_only(state.get(name))

    def device(self) -> str:
        """Where the arrays are: "cpu" or "cuda"."""
        return self._device.name

    def values(self) -> Array:
        """The values of all bags, end to end."""
        return self._values

    def weights(self) -> Array:
        """A weight for each value. Raises ValueError if there are none."""
        if self._weights is None:
            raise ValueError(
                f"this {type(self).__name__} has no weights; weights_or_none() gives None instead"
            )
        return self._weights

    def weights_or_none(self) -> Array | None:
        return self._weights

    def lengths(self) -> Array:
        """The number of values in each bag."""
        if self._lengths is None:
            offsets = self.offsets()
            self._lengths = read_only(offsets[1:] - offsets[:-1])
        return self._lengths

    def lengths_or_none(self) -> Array | None:
        """The lengths, if they were given or have been derived."""
        return self._lengths

    def offsets(self) -> Array:
        """Where each bag starts, and where the last one ends."""
        if self._offsets is None:
            lengths = self.lengths()
            dtype = layout.offsets_dtype(lengths.dtype, len(self._values))
            self._offsets = read_only(layout.running_sum(self._device, lengths, dtype))
        return self._offsets

    def offsets_or_none(self) -> Array | None:
        """The offsets, if they were given or have been derived."""
        return self._offsets
