"""Selecting, joining and trimming the samples of a KeyedJaggedTensor."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from jagged._arguments import as_integers, as_size, position_of
from jagged._containers import by_key as _by_key
from jagged._ops import faults, inverse, rearrange, select
from jagged.backend.devices import CPU, device_of
from jagged.backend.dtypes import INT64, Array

if TYPE_CHECKING:
    from jagged._containers.keyed_jagged_tensor import KeyedJaggedTensor


def _stored_bags(source: KeyedJaggedTensor, columns: Array) -> Array:
    """The stored bag that each entry of `columns`, a part of the inverse indices, stands for."""
    return inverse.bag_numbers(columns, source._strides).ravel()


def _lengths_by_sample(source: KeyedJaggedTensor) -> tuple[Array, Array | None]:
    """A (keys, samples) array of bag lengths, with inverse indices applied, and its flag."""
    lengths, fault = source.lengths(), source._fault
    if source._inverse_indices is not None:
        bags = _stored_bags(source, source._inverse_indices)
        _, lengths, fault = select.locate(source._bags(), len(source._values), 1, len(lengths), bags)
    return lengths.reshape(len(source._keys), source.stride()), fault


def expanded_per_key(source: KeyedJaggedTensor) -> list[int]:
    """The values of each key once inverse indices are applied. A device is read once."""
    if source._expanded_per_key is None:
        lengths, fault = _lengths_by_sample(source)
        source._expanded_per_key = faults.read(source._device.xp.sum(lengths, axis=1, dtype=INT64), fault)
    return source._expanded_per_key


def expand(source: KeyedJaggedTensor, size: int | None) -> KeyedJaggedTensor:
    if size is None and (source._device is not CPU or source._expanded_per_key is not None):
        size = sum(expanded_per_key(source))
    bags = _stored_bags(source, source._inverse_indices)
    chosen = select.select(source._bags(), 1, sum(source._strides), bags, size, "expanded_lengths_sum")
    return source._from_bags(source._keys, (source.stride(),) * len(source._keys), chosen, source.stride())


def _check_permutation(indices: Array, samples: int) -> None:
    if len(indices) != samples:
        raise ValueError(
            f"is_permutation=True needs one index for each of {samples} samples, got {len(indices)}"
        )
    if device_of(indices) is CPU:
        seen = np.zeros(samples, bool)
        seen[indices] = True
        if not seen.all():
            raise ValueError(f"is_permutation=True, but indices lacks sample {seen.argmin()}")


def index_select(
    source: KeyedJaggedTensor, indices: Any, size: int | None, is_permutation: bool
) -> KeyedJaggedTensor:
    keys, samples, device = len(source._keys), source._samples("index_select"), source._device
    given = as_integers(indices, "indices")
    indices = select.as_samples(given, samples, device)
    if is_permutation:
        _check_permutation(given, samples)
    bags = source._bags()
    if source._inverse_indices is None:
        if is_permutation and size is None:
            size = len(source._values)
        chosen = select.select(bags, keys, samples, indices, size)
    else:
        if is_permutation and size is None:
            size = sum(expanded_per_key(source))
        columns, fault = inverse.take_columns(source._inverse_indices, indices, source._fault)
        chosen = select.select(
            bags._replace(fault=fault), 1, sum(source._strides), _stored_bags(source, columns), size
        )
    result = source._from_bags(source._keys, (len(indices),) * keys, chosen, len(indices))
    if is_permutation and device_of(given) is CPU and source._inverse_indices is None:
        result._offset_per_key = source._offset_per_key
    return result


def batches(
    source: KeyedJaggedTensor, batch_size: int, shuffle: bool, seed: Any
) -> Iterator[tuple[np.ndarray, KeyedJaggedTensor]]:
    batch_size, samples = as_size(batch_size, "batch_size", 1), source._samples("batches")
    order = np.random.default_rng(seed).permutation(samples) if shuffle else np.arange(samples)
    sizes = None
    if source._device is not CPU:  # one read now, instead of one for each batch
        lengths, fault = _lengths_by_sample(source)
        sizes = np.array(faults.read(source._device.xp.sum(lengths, axis=0, dtype=INT64), fault), INT64)

    def cut(first: int) -> tuple[np.ndarray, KeyedJaggedTensor]:
        chosen = order[first : first + batch_size]
        return chosen, index_select(
            source, chosen, None if sizes is None else int(sizes[chosen].sum()), False
        )

    return map(cut, range(0, samples, batch_size))


def concat_batches(parts: list[KeyedJaggedTensor]) -> KeyedJaggedTensor:
    keys = parts[0]._keys
    for part in parts:
        if part._keys != keys:
            raise ValueError(
                f"concat_batches needs the same keys in the same order, got {list(keys)} and {part.keys()}"
            )
    samples = sum(part._samples("concat_batches") for part in parts)
    parts = [part.expand() for part in parts]
    count = len(keys)
    # Seen as one batch with each key many times over, this is a permutation of keys.
    joined = parts[0]._from_bags(
        keys * len(parts),
        tuple(stride for part in parts for stride in part._strides),
        rearrange.join([part._bags_with_lengths(offsets=False) for part in parts]),
    )
    order = [i * count + k for k in range(count) for i in range(len(parts))]
    bags = _by_key.permute(joined, order, None)._bags_with_lengths(offsets=False)
    result = joined._from_bags(keys, (samples,) * count, bags, samples)
    known = [sizes for part in parts if (sizes := part.length_per_key_or_none()) is not None]
    if len(known) == len(parts):
        result._offset_per_key = [0, *accumulate(map(sum, zip(*known)))]
    return result


def keep_last(source: KeyedJaggedTensor, n: int | Mapping[str, int], size: int | None) -> KeyedJaggedTensor:
    firsts = source._key_bags()
    if isinstance(n, Mapping):
        for key in n:
            position_of(key, source._keys)
        most = [as_size(n.get(key, len(source._values)), f"n of key {key!r}") for key in source._keys]
        limits = list(zip(pairwise(firsts), most)) or [((0, 0), 0)]
    else:
        limits = [((0, firsts[-1]), as_size(n, "n"))]
    bags = rearrange.keep_last(source._bags_with_lengths(), limits, size)
    result = source._from_bags(source._keys, source._strides, bags, source.stride())
    result._variable, result._inverse_indices = source._variable, source._inverse_indices
    return result
