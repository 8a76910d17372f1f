"""One feature's bags."""

from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from jagged._arguments import (
    as_integers,
    as_numbers,
    as_size,
    as_size_or_none,
    as_weights,
    place,
    shared_device,
)
from jagged._containers import html as _html
from jagged._containers.container import Container
from jagged._containers.printing import bags_text, fault_text
from jagged._ops import faults, padding, rearrange, select
from jagged._ops.layout import Bags, offsets_from_lengths
from jagged.backend.devices import CPU, common_device, device_of, get_device
from jagged.backend.dtypes import INT64, Array


class JaggedTensor(Container):
    """Bags of different lengths, stored end to end. Values are 1-D or `(N, D)`.

    >>> JaggedTensor([3, 7, 5], lengths=[2, 0, 1])
    JaggedTensor([[3, 7], [], [5]], dtype=int64, device='cpu')
    """

    def __init__(self, values: Any, weights: Any = None, lengths: Any = None, offsets: Any = None) -> None:
        self._take(values, weights, lengths, offsets, (1, 2))
        self._validate()

    @classmethod
    def _from_bags(cls, bags: Bags) -> "JaggedTensor":
        self = cls.__new__(cls)
        self._adopt(bags)
        return self

    @classmethod
    def from_dense(cls, values: Sequence[Any], weights: Sequence[Any] | None = None) -> "JaggedTensor":
        """From an array, or a list, per bag."""
        lengths = [len(bag) for bag in values]
        if weights is not None and [len(bag) for bag in weights] != lengths:
            raise ValueError("weights needs as many bags as values, and of the same lengths")
        if weights is not None:
            are_lists = all(isinstance(bag, list | tuple) for bag in weights)
            weights = list(chain.from_iterable(weights)) if are_lists else _end_to_end(weights, "weights")
        return cls(_end_to_end(values, "values"), weights, lengths)

    @classmethod
    def from_dense_lengths(
        cls, values: Any, lengths: Any, weights: Any = None, *, num_values: int | None = None
    ) -> "JaggedTensor":
        """The first `lengths[b]` entries of each row. Reads a device unless `num_values` is given."""
        device = shared_device(values=values, weights=weights)
        values = place(as_numbers(values, "values", (2, 3)), device, "values")
        lengths = as_integers(lengths, "lengths")
        weights = None if weights is None else place(as_weights(weights, None, (2, 3)), device, "weights")
        if weights is not None and weights.shape[:2] != values.shape[:2]:
            raise ValueError(f"weights has shape {weights.shape}, but values has {values.shape}")
        if device_of(lengths) is CPU and len(lengths) and lengths.max() > values.shape[1]:
            raise ValueError(
                f"bag {lengths.argmax()} has length {lengths.max()}, but rows hold {values.shape[1]}"
            )
        offsets = place(offsets_from_lengths(lengths), device, "lengths")
        lengths = place(lengths, device, "lengths")
        flat = padding.dense_to_jagged(values, offsets, num_values)
        weights = None if weights is None else padding.dense_to_jagged(weights, offsets, len(flat))
        self = cls(flat, weights, lengths)
        if self._fault is not None:
            too_long = device.xp.any(lengths > values.shape[1]).astype(INT64) * faults.MALFORMED
            self._fault = device.xp.maximum(self._fault, too_long)
        return self

    def _views(self, array: Array) -> list[Array]:
        return [array[start:end] for start, end in pairwise(faults.read(self.offsets(), self._fault))]

    def to_dense(self) -> list[Array]:
        """A view of each bag's values."""
        return self._views(self._values)

    def to_dense_weights(self) -> list[Array] | None:
        """A view of each bag's weights, or None."""
        return None if self._weights is None else self._views(self._weights)

    def _padded(self, array: Array, length: int | None, padding_value: Any) -> Array:
        if length is None:
            length = padding.longest_bag(self.offsets(), self._fault)
        return padding.pad(
            self._device, array, self.offsets(), as_size(length, "desired_length"), padding_value
        )

    def to_padded_dense(self, desired_length: int | None = None, padding_value: Any = 0) -> Array:
        """A row per bag, cut or padded on the right to `desired_length`: by default, the longest bag's.

        >>> JaggedTensor([3, 7, 5], lengths=[2, 0, 1]).to_padded_dense(padding_value=-1).tolist()
        [[3, 7], [-1, -1], [5, -1]]
        """
        return self._padded(self._values, desired_length, padding_value)

    def to_padded_dense_weights(
        self, desired_length: int | None = None, padding_value: Any = 0
    ) -> Array | None:
        """The same for the weights, or None."""
        return None if self._weights is None else self._padded(self._weights, desired_length, padding_value)

    def index_select(self, indices: Any, selected_lengths_sum: int | None = None) -> "JaggedTensor":
        """The bags `indices`, repeats allowed. With the result's number of values, no device is read."""
        count, size = len(self.offsets()) - 1, as_size_or_none(selected_lengths_sum, "selected_lengths_sum")
        indices = select.as_samples(indices, count, self._device)
        return self._from_bags(select.select(self._bags(), 1, count, indices, size))

    def to(self, device: Any) -> "JaggedTensor":
        """These bags on "cpu" or "cuda"."""
        device = get_device(device)
        return self if device is self._device else self._from_bags(self._moved(device))

    def to_lists(self) -> list[list[Any]]:
        """The values as a Python list per bag."""
        return self._lists(self._values)

    def _repr_html_(self) -> str:
        return _html.jagged_tensor(self)

    def __repr__(self) -> str:
        if text := fault_text("JaggedTensor", self._fault, self._raise_fault):
            return text
        weights = "" if self._weights is None else f", weights={bags_text(self._weights, self.offsets())}"
        return (
            f"JaggedTensor({bags_text(self._values, self.offsets())}{weights}, "
            f"dtype={self._values.dtype}, device={self.device()!r})"
        )


def _end_to_end(bags: Sequence[Any], name: str) -> Array:
    arrays = [as_numbers(bag, f"each bag of {name}", (1, 2)) for bag in bags] or [np.zeros(0, INT64)]
    device = common_device(**{f"bag {i}": array for i, array in enumerate(arrays)})
    return rearrange.concatenate(device, arrays, name)
