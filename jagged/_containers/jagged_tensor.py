"""One feature's bags."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, Self, SupportsIndex, cast, overload

import numpy as np

from jagged._arguments import (
    INT64_MAX,
    ArrayLike,
    DeviceLike,
    Number,
    as_integers,
    as_numbers,
    as_size_or_none,
    as_weights,
    checked_integer,
    place,
    shared_device,
)
from jagged._containers import html, printing
from jagged._containers.container import Container, Trim, as_arrays, checked
from jagged._containers.marks import Marks
from jagged._ops import faults, padding, rearrange, select
from jagged._ops.layout import Arrays, offsets_from_lengths
from jagged._ops.padding import Side
from jagged.backend.devices import CPU, Device, common_device, device_of, follows_data
from jagged.backend.dtypes import INT64, Array

Bag = Array | Sequence[Any]


class JaggedTensor(Container):
    """Bags of different lengths, stored end to end. Values are 1-D or `(N, D)`.

    >>> JaggedTensor([3, 7, 5], lengths=[2, 0, 1])
    JaggedTensor([[3, 7], [], [5]], dtype=int64, device='cpu')
    """

    _mark: Marks | None = None  # set if the values are rows that an encoder gave

    def __init__(
        self,
        values: ArrayLike,
        weights: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
    ) -> None:
        self._hold(checked(as_arrays(values, weights, lengths, offsets)))

    @classmethod
    def _trusted(cls, arrays: Arrays, mark: Marks | None = None) -> Self:
        """A tensor made with no checks and no copies."""
        self = cls.__new__(cls)
        self._mark = mark
        self._hold(arrays)
        return self

    @classmethod
    @follows_data
    def from_dense(cls, values: Sequence[Bag], weights: Sequence[Bag] | None = None) -> Self:
        """From an array, or a list, per bag."""
        lengths = [len(bag) for bag in values]
        if weights is None:
            return cls(_end_to_end(values, "values"), None, lengths)
        if [len(bag) for bag in weights] != lengths:
            raise ValueError("weights needs as many bags as values, and of the same lengths")
        are_lists = all(isinstance(bag, list | tuple) for bag in weights)
        flat = list(chain.from_iterable(weights)) if are_lists else _end_to_end(weights, "weights")
        return cls(_end_to_end(values, "values"), flat, lengths)

    @classmethod
    @follows_data
    def from_dense_lengths(
        cls,
        values: ArrayLike,
        lengths: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        num_values: int | None = None,
    ) -> Self:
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
        if device is not CPU:
            too_long = device.xp.any(lengths > values.shape[1]).astype(INT64) * faults.MALFORMED
            self._fault = device.xp.maximum(self._fault, too_long)
        return self

    @classmethod
    @follows_data
    def empty_like(cls, jt: JaggedTensor, device: DeviceLike | None = None) -> Self:
        """No bags, in the dtypes of `jt`. With a `device`, bags of its lengths there, filled with zeros."""
        return cls._trusted(jt._zeroed(keep_bags=device is not None)).to(device or jt._device)

    def __len__(self) -> int:
        return self._arrays().num_bags

    def __bool__(self) -> bool:
        return True  # so that `if tensor:` tells a tensor from None, even one with no bags

    def __iter__(self) -> Iterator[Array]:
        return iter(self.to_dense())

    @overload
    def __getitem__(self, index: int | np.integer) -> Array: ...

    @overload
    def __getitem__(self, index: slice | Array | Sequence[int]) -> Self: ...

    @follows_data
    def __getitem__(self, index: int | np.integer | slice | Array | Sequence[int]) -> Array | Self:
        """A view of one bag's values; or a copy of the bags that a slice, positions or a mask select.

        >>> bags = JaggedTensor([3, 7, 5], lengths=[2, 0, 1])
        >>> bags[0], bags[1:].to_lists(), bags[bags.lengths() > 0].to_lists()
        (array([3, 7]), [[], [5]], [[3, 7], [5]])
        """
        is_scalar = isinstance(index, SupportsIndex) and getattr(index, "shape", ()) == ()
        if not is_scalar or isinstance(index, bool | np.bool_):
            return self.index_select(select.subscript(index, len(self), "a position"))
        bag = checked_integer(cast(int, index), "the position", -INT64_MAX)
        if not -len(self) <= bag < len(self):
            raise IndexError(f"there is no bag {bag} among {len(self)}")
        start, end = faults.read(self.offsets()[bag % len(self) :][:2], self._fault)
        return self.values()[start:end]

    @follows_data
    def _views(self, array: Array) -> list[Array]:
        return [array[start:end] for start, end in pairwise(faults.read(self.offsets(), self._fault))]

    def to_dense(self) -> list[Array]:
        """A view of each bag's values."""
        return self._views(self.values())

    def to_dense_weights(self) -> list[Array] | None:
        """A view of each bag's weights, or None."""
        return None if self._weights is None else self._views(self.weights())

    @follows_data
    def _padded(self, array: Array, length: int | None, padding_value: Number, side: Side) -> Array:
        if length is None:
            length = padding.longest_bag(self.offsets(), self._fault)
        length = checked_integer(length, "desired_length")
        return padding.pad(self._device, array, self.offsets(), length, padding_value, side)

    def to_padded_dense(
        self, desired_length: int | None = None, padding_value: Number = 0, *, side: Side = "right"
    ) -> Array:
        """A row per bag, cut or padded to `desired_length`, which by default is the longest bag's.

        Both happen on the `side` given, so "left" keeps the newest values and ends each row with them.

        >>> bags = JaggedTensor([3, 7, 9, 5], lengths=[3, 0, 1])
        >>> bags.to_padded_dense(2, -1).tolist()
        [[3, 7], [-1, -1], [5, -1]]
        >>> bags.to_padded_dense(2, -1, side="left").tolist()
        [[7, 9], [-1, -1], [-1, 5]]
        """
        return self._padded(self._values, desired_length, padding_value, side)

    def to_padded_dense_weights(
        self, desired_length: int | None = None, padding_value: Number = 0, *, side: Side = "right"
    ) -> Array | None:
        """The same for the weights, or None."""
        if self._weights is None:
            return None
        return self._padded(self._weights, desired_length, padding_value, side)

    @follows_data
    def index_select(self, indices: ArrayLike, selected_lengths_sum: int | None = None) -> Self:
        """The bags at `indices`, repeats allowed, or where a boolean mask is true.

        With positions and the result's number of values, no device is read.
        """
        size = as_size_or_none(selected_lengths_sum, "selected_lengths_sum")
        count = len(self)
        indices = select.as_samples(select.as_positions(indices, count), count, self._device)
        return self._holding(select.select(self._by_offsets(), 1, count, indices, size))

    def keep_last(self, n: int, kept_lengths_sum: int | None = None) -> Self:
        """The last `n` values of each bag. With the result's number of values, no device is read."""
        return self._trimmed(rearrange.keep_last, n, kept_lengths_sum)

    def drop_first(self, n: int, kept_lengths_sum: int | None = None) -> Self:
        """Each bag without its first `n` values. Otherwise as `keep_last`."""
        return self._trimmed(rearrange.drop_first, n, kept_lengths_sum)

    def drop_last(self, n: int, kept_lengths_sum: int | None = None) -> Self:
        """Each bag without its last `n` values. With `drop_first`, it cuts sequences into inputs and targets.

        >>> seen = JaggedTensor([3, 7, 9, 5], lengths=[3, 1])
        >>> seen.drop_last(1).to_lists(), seen.drop_first(1).to_lists()
        ([[3, 7], []], [[7, 9], []])
        """
        return self._trimmed(rearrange.drop_last, n, kept_lengths_sum)

    @follows_data
    def _trimmed(self, trim: Trim, n: int, size: int | None) -> Self:
        size = as_size_or_none(size, "kept_lengths_sum")
        return self._holding(trim(self._complete(), [(len(self), checked_integer(n, "n"))], size))

    @follows_data
    def to_lists(self) -> list[list[Any]]:
        """The values as a Python list per bag."""
        return self._lists()

    @follows_data
    def _repr_html_(self) -> str:
        return html.jagged_tensor(self._by_offsets())

    @follows_data
    def __repr__(self) -> str:
        return printing.jagged_tensor(self._by_offsets())


def trusted_jagged_tensor(
    device: Device, values: Array, lengths: Array, fault: Array | None = None
) -> JaggedTensor:
    """A tensor made with no checks and no copies."""
    return JaggedTensor._trusted(Arrays(device, values, None, lengths.view(), None, fault))


def _end_to_end(bags: Sequence[Bag], name: str) -> Array:
    arrays = [as_numbers(bag, f"each bag of {name}", (1, 2)) for bag in bags] or [np.zeros(0, INT64)]
    device = common_device(**{f"bag {i}": array for i, array in enumerate(arrays)})
    return rearrange.concatenate(device, arrays, name)
