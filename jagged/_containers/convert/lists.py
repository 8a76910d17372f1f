"""A batch spelt out as `{key: [bag, ...]}`. Unlike a frame, it holds any numbers, and none may be missing."""

from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import numpy as np

from jagged._arguments import as_keys, from_sequence, is_number
from jagged._columns.messages import brief, listed
from jagged._columns.objects import flatten
from jagged._ops.layout import Arrays
from jagged.backend.devices import CPU

BagsByKey = Mapping[str, Iterable[Sized]]


def from_lists(data: BagsByKey, weights: BagsByKey | None) -> tuple[tuple[str, ...], tuple[int, ...], Arrays]:
    """The keys, strides and arrays. Weights become float32, and keys without any get ones."""
    if type(data) is not dict and not isinstance(data, Mapping):
        raise TypeError(f"from_lists takes a dict from key to a list of bags, got {type(data).__name__}")
    keys = as_keys(data)
    values, lengths = _read("values", data, keys)
    stride = len(lengths) // len(keys) if keys else 0
    flat_weights = None if weights is None else _read_weights(weights, keys, stride, lengths)
    return keys, (stride,) * len(keys), Arrays(CPU, values, flat_weights, np.array(lengths, np.int64), None)


def _read(name: str, data: BagsByKey, keys: tuple[str, ...]) -> tuple[np.ndarray, list[int]]:
    """The numbers of all keys' bags, and the lengths of the bags."""
    bags: list[Any] = []
    stride = None
    for key in keys:
        before = len(bags)
        try:
            bags.extend(data[key])
        except TypeError:
            raise TypeError(f"{name} of key {key!r} must be a list of bags, got {brief(data[key])}") from None
        if stride is None:
            stride = len(bags)
        elif len(bags) - before != stride:
            raise ValueError(
                f"every key needs the same number of samples, but in {name} "
                f"{keys[0]!r} has {stride} and {key!r} has {len(bags) - before}"
            )

    def describe(bag: int) -> str:
        k, sample = divmod(bag, stride or 1)
        return f"{name} of key {keys[k]!r}, sample {sample}"

    if not set(map(type, bags)) <= {list, tuple}:
        for i, bag in enumerate(bags):
            is_sized = hasattr(bag, "__len__") and getattr(bag, "ndim", 1) > 0
            if not is_sized or isinstance(bag, str | bytes | Mapping):
                raise TypeError(f"{describe(i)} must be a list, got {brief(bag)}")
    entries, kinds, lengths, _ = flatten(name, bags)
    if isinstance(entries, np.ndarray):
        return entries, lengths or []
    _check_numbers(bags, describe, kinds, exact=name == "values")
    numbers = from_sequence(entries, name)
    if numbers.dtype == object:
        raise OverflowError(f"{name} holds an integer that does not fit in 64 bits")
    return numbers, lengths or []


def _check_numbers(bags: list[Any], describe: Callable[[int], str], kinds: set[type], exact: bool) -> None:
    """Refuse what is no number. With `exact`, also an integer that floats beside it would round."""
    has_integers = any(issubclass(kind, int | np.integer) for kind in kinds)
    has_floats = any(issubclass(kind, float | complex | np.inexact) for kind in kinds)
    may_round = exact and has_integers and has_floats
    if not may_round and all(map(_is_number_type, kinds)):
        return
    for i, bag in enumerate(bags):
        for item in flatten("", [bag]).entries:
            if not _is_number_type(type(item)):
                advice = "; a Vocabulary or Hasher turns strings into ids" if isinstance(item, str) else ""
                raise TypeError(f"{describe(i)} must be numbers, got {brief(item)}{advice}")
            if may_round and isinstance(item, int | np.integer) and int(float(item)) != int(item):
                raise ValueError(
                    f"{describe(i)} holds {item}, which would be rounded because other values are floats"
                )


def _is_number_type(kind: type) -> bool:
    if issubclass(kind, np.generic):
        return is_number(np.dtype(kind))
    return issubclass(kind, int | float | complex)


def _read_weights(weights: BagsByKey, keys: tuple[str, ...], stride: int, lengths: list[int]) -> np.ndarray:
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict of lists like the values, got {type(weights).__name__}")
    if unknown := weights.keys() - keys:
        raise ValueError(
            f"weights has the key {min(unknown, key=str)!r}, but the values have only {listed(keys)}"
        )
    parts = [np.zeros(0)]
    for k, key in enumerate(keys):
        expected = lengths[k * stride : (k + 1) * stride]
        part, found = (
            _read("weights", weights, (key,)) if key in weights else (np.ones(sum(expected)), expected)
        )
        if len(found) != stride:
            raise ValueError(f"key {key!r} has {stride} bags of values but {len(found)} of weights")
        if found != expected:
            sample = next(i for i in range(stride) if found[i] != expected[i])
            raise ValueError(
                f"key {key!r}, sample {sample} has {expected[sample]} values but {found[sample]} weights"
            )
        parts.append(part)
    return np.concatenate(parts, dtype=np.float32, casting="unsafe")
