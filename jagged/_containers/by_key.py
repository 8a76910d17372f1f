"""Rearranging the keys of a KeyedJaggedTensor, and carrying along what is known about each."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from jagged._arguments import as_integers, as_keys, as_size, read_only
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._ops import inverse, rearrange
from jagged._ops.layout import Bags
from jagged.backend.devices import CPU, to_host
from jagged.backend.dtypes import INT64

if TYPE_CHECKING:
    from jagged._containers.keyed_jagged_tensor import KeyedJaggedTensor


def _of_keys(source: KeyedJaggedTensor, rows: Sequence[int], bags: Bags) -> KeyedJaggedTensor:
    """`bags`, which holds the keys `rows` of `source`, with all that `source` knows about them."""
    keys, strides, offsets = source._keys, source._strides, source._offset_per_key
    keys, strides = tuple([keys[k] for k in rows]), tuple([strides[k] for k in rows])
    result = source._from_bags(keys, strides, bags, 0 if rows else source.stride())
    result._variable = source.variable_stride_per_key()
    if offsets is not None:
        result._offset_per_key = [0, *accumulate([offsets[k + 1] - offsets[k] for k in rows])]
    if source._inverse_indices is not None:
        result._inverse_indices = read_only(inverse.take_rows(source._inverse_indices, list(rows)))
        if source._expanded_per_key is not None:
            result._expanded_per_key = [source._expanded_per_key[k] for k in rows]
    return result


def permute(source: KeyedJaggedTensor, indices: Any, size: int | None) -> KeyedJaggedTensor:
    count = len(source._keys)
    is_plain = type(indices) is list and set(map(type, indices)) == {int}
    rows = indices if is_plain else to_host(as_integers(indices, "indices")).tolist()
    for k in rows:
        if not 0 <= k < count:
            raise IndexError(f"permute got the index {k}, but there are {count} keys")
    if size is None and sorted(rows) == list(range(count)):
        size = len(source._values)
    value_spans = None
    if size is None or source._device is CPU or source._offset_per_key is not None:
        offsets = source._key_offsets()
        value_spans = [(offsets[k], offsets[k + 1]) for k in rows]
    firsts = source._key_bags()
    bag_spans = [(firsts[k], firsts[k + 1]) for k in rows]
    return _of_keys(
        source, rows, rearrange.reorder(source._bags_with_lengths(), bag_spans, value_spans, size)
    )


def split(source: KeyedJaggedTensor, segments: Iterable[int]) -> list[KeyedJaggedTensor]:
    count = len(source._keys)
    cuts = [0, *accumulate(as_size(segment, "each of segments") for segment in segments)]
    if cuts[-1] != count:
        raise ValueError(f"segments sum to {cuts[-1]}, but there are {count} keys")
    if len(cuts) == 2:
        return [source]
    firsts, offsets = source._key_bags(), source.offset_per_key()
    return [
        _of_keys(source, range(k, end), source._run(firsts[k], firsts[end], offsets[k], offsets[end]))
        for k, end in pairwise(cuts)
    ]


def as_batches(
    kind: type[KeyedJaggedTensor], batches: Iterable[KeyedJaggedTensor]
) -> list[KeyedJaggedTensor]:
    parts = [] if isinstance(batches, kind) else list(batches)
    if isinstance(batches, kind) or not all(isinstance(part, kind) for part in parts):
        raise TypeError("expected a list of KeyedJaggedTensors")
    if not parts:
        raise ValueError("at least one KeyedJaggedTensor is needed")
    return parts


def concat(parts: list[KeyedJaggedTensor]) -> KeyedJaggedTensor:
    parts = [part for part in parts if part._keys] or parts[:1]
    variable = any(part.variable_stride_per_key() for part in parts)
    indirect = any(part._inverse_indices is not None for part in parts)
    if indirect or not variable:
        for part in parts:
            if part._samples("concat with inverse_indices") != parts[0].stride():
                raise ValueError(
                    f"concat joins keys, so batch sizes must agree, but got {parts[0].stride()} and "
                    f"{part.stride()}; concat_batches joins samples"
                )
    bags = rearrange.join([part._bags_with_lengths(offsets=False) for part in parts])
    keys = tuple(key for part in parts for key in part._keys)
    strides = tuple(stride for part in parts for stride in part._strides)
    result = parts[0]._from_bags(keys, strides, bags, parts[0].stride())
    result._variable = variable
    known = [part.length_per_key_or_none() for part in parts]
    if None not in known:
        result._offset_per_key = [0, *accumulate(size for sizes in known for size in sizes or ())]
    if indirect:
        xp = bags.device.xp
        each_own = xp.arange(parts[0].stride(), dtype=INT64)
        rows = [
            xp.tile(each_own, (len(part._keys), 1))
            if part._inverse_indices is None
            else part._inverse_indices
            for part in parts
        ]
        result._inverse_indices = read_only(xp.concatenate(rows))
        known = [
            sizes if part._inverse_indices is None else part._expanded_per_key
            for part, sizes in zip(parts, known)
        ]
        if None not in known:
            result._expanded_per_key = [size for sizes in known for size in sizes or ()]
    return result


def from_jt_dict(kind: type[KeyedJaggedTensor], tensors: Mapping[str, JaggedTensor]) -> KeyedJaggedTensor:
    keys = as_keys(tensors)
    if not keys:
        return kind([], []).sync()
    for key, tensor in tensors.items():
        if not isinstance(tensor, JaggedTensor):
            raise TypeError(f"key {key!r} must hold a JaggedTensor, got {type(tensor).__name__}")
        if tensor._values.ndim != 1:
            raise ValueError(f"the values of key {key!r} must be 1-D, got shape {tensor._values.shape}")
    bags = rearrange.join([tensor._bags_with_lengths(offsets=False) for tensor in tensors.values()])
    result = kind._from_bags(keys, tuple(len(tensor.lengths()) for tensor in tensors.values()), bags)
    result._offset_per_key = [0, *accumulate(len(tensor._values) for tensor in tensors.values())]
    return result
