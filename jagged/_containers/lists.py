"""Flattening nested Python lists."""

from collections.abc import Iterable, Mapping, Sized
from itertools import chain
from typing import Any

import numpy as np

from jagged._arguments import as_keys, from_sequence, is_number
from jagged._columns.messages import listed
from jagged._containers.key_layout import KeyLayout
from jagged._ops.layout import Bags
from jagged.backend.devices import CPU

BagsByKey = Mapping[str, Iterable[Sized]]
_NUMBERS = (int, float, complex)


def _bags_of(data: BagsByKey, keys: tuple[str, ...], name: str) -> tuple[list[Any], list[int]]:
    """The bags of all keys, and their lengths."""
    bags: list[Any] = []
    stride = None
    for key in keys:
        before = len(bags)
        try:
            bags.extend(data[key])
        except TypeError:
            raise TypeError(f"{name} of key {key!r} must be a list of bags, got {data[key]!r}") from None
        if stride is None:
            stride = len(bags)
        elif len(bags) - before != stride:
            raise ValueError(
                f"every key needs the same number of samples, but in {name} "
                f"{keys[0]!r} has {stride} and {key!r} has {len(bags) - before}"
            )
    if not set(map(type, bags)) <= {list, tuple}:
        for i, bag in enumerate(bags):
            if (
                isinstance(bag, str | bytes | Mapping)
                or not hasattr(bag, "__len__")
                or not getattr(bag, "ndim", 1)
            ):
                row, sample = divmod(i, stride or 1)
                raise TypeError(f"{name} of key {keys[row]!r}, sample {sample} must be a list, got {bag!r}")
    return bags, list(map(len, bags))


def _join(bags: list[Any], name: str) -> np.ndarray:
    if bags and type(bags[0]) is np.ndarray:
        filled = [bag for bag in bags if len(bag)]
        dtypes = {bag.dtype if type(bag) is np.ndarray else np.dtype(object) for bag in filled}
        if len(dtypes) == 1 and is_number(*dtypes):
            return np.concatenate(filled)
    return from_sequence(list(chain.from_iterable(bags)), name)


def _refuse_other_than_numbers(bags: list[Any], keys: tuple[str, ...], name: str) -> None:
    for i, bag in enumerate(bags):
        for item in bag:
            if not (is_number(item.dtype) if isinstance(item, np.generic) else isinstance(item, _NUMBERS)):
                row, sample = divmod(i, len(bags) // len(keys))
                advice = "; hash_ids and Vocabulary turn strings into ids" if isinstance(item, str) else ""
                raise TypeError(
                    f"{name} of key {keys[row]!r}, sample {sample} must be numbers, got {item!r}{advice}"
                )


def _numbers(bags: list[Any], keys: tuple[str, ...], name: str) -> np.ndarray:
    try:
        array = _join(bags, name)
    except ValueError:
        _refuse_other_than_numbers(bags, keys, name)
        raise
    if array.ndim != 1 or not is_number(array.dtype):
        _refuse_other_than_numbers(bags, keys, name)
        if array.dtype == object:
            raise OverflowError(f"{name} holds an integer that does not fit in 64 bits")
    return array


def flatten(data: BagsByKey, weights: BagsByKey | None) -> tuple[KeyLayout, Bags]:
    """The batch that `{key: [bag, ...]}` spells. Weights become float32, and keys without any get ones."""
    if type(data) is not dict and not isinstance(data, Mapping):
        raise TypeError(f"from_lists takes a dict from key to a list of bags, got {type(data).__name__}")
    keys = as_keys(data)
    bags, lengths = _bags_of(data, keys, "values")
    values = _numbers(bags, keys, "values")
    if values.dtype.kind == "f":
        _refuse_rounded_integers(bags, keys)
    stride = len(bags) // len(keys) if keys else 0
    flat = None if weights is None else _weights(weights, keys, stride, lengths)
    layout = KeyLayout(keys, (stride,) * len(keys), stride)
    return layout, Bags(CPU, values, flat, np.array(lengths, np.int64), None)


def _weights(weights: BagsByKey, keys: tuple[str, ...], stride: int, lengths: list[int]) -> np.ndarray:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict of lists like the values, got {type(weights).__name__}")
    if unknown := weights.keys() - keys:
        raise ValueError(
            f"weights has the key {min(unknown, key=str)!r}, but the values have only {listed(keys)}"
        )
    weight_bags: list[Any] = []
    for row, key in enumerate(keys):
        expected = lengths[row * stride : (row + 1) * stride]
        if key not in weights:
            weight_bags += ([1.0] * length for length in expected)
            continue
        own, found = _bags_of(weights, (key,), "weights")
        if len(found) != stride:
            raise ValueError(f"key {key!r} has {stride} bags of values but {len(found)} of weights")
        if found != expected:
            sample = next(i for i in range(stride) if found[i] != expected[i])
            raise ValueError(
                f"key {key!r}, sample {sample} has {expected[sample]} values but {found[sample]} weights"
            )
        weight_bags += own
    return _numbers(weight_bags, keys, "weights").astype(np.float32)


def _refuse_rounded_integers(bags: list[Any], keys: tuple[str, ...]) -> None:
    """One float makes all values floats, which must not change a large id."""
    for i, bag in enumerate(bags):
        if type(bag) is not np.ndarray or bag.dtype.kind != "f":
            for item in bag:
                if isinstance(item, int | np.integer) and int(float(item)) != int(item):
                    row, sample = divmod(i, len(bags) // len(keys))
                    raise ValueError(
                        f"key {keys[row]!r}, sample {sample} holds {item}, which would be rounded "
                        "because other values are floats"
                    )
