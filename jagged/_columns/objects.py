"""Columns of Python objects, as in lists and pandas' object dtype.

These have no buffer to read, so their cells are visited, by `map` and `chain` where possible.
"""

import itertools
import operator
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from jagged._columns.column import Column, mask_or_none, not_ids, numbers, too_deep
from jagged._columns.strings import Strings

_BAGS = (list, tuple, range, set, frozenset, np.ndarray)
_INTEGERS = (int, np.integer, np.bool_)
_FLOATS = (float, np.floating)


def read_objects(label: str, cells: list[Any]) -> Column:
    """A column from cells that are each a scalar, a list of scalars or missing."""
    kinds = set(map(type, cells))
    if not any(issubclass(kind, _BAGS) for kind in kinds):
        return _scalars(label, cells, kinds)
    if not all(issubclass(kind, _BAGS) for kind in kinds):
        missing = _missing(cells, kinds).tolist()
        cells = [
            cell if isinstance(cell, _BAGS) else () if gone else (cell,) for cell, gone in zip(cells, missing)
        ]
    lengths = np.fromiter(map(len, cells), np.int64, len(cells))
    filled = list(filter(len, cells))
    if set(map(type, filled)) == {np.ndarray}:
        dtype, *others = set(map(operator.attrgetter("dtype"), filled))
        if set(map(operator.attrgetter("ndim"), filled)) != {1}:
            raise too_deep(label)
        if not others and dtype.kind in "biuf":
            return Column(label, numbers(label, np.concatenate(filled)), lengths=lengths)
    entries = list(itertools.chain.from_iterable(filled))
    return replace(_scalars(label, entries, set(map(type, entries))), lengths=lengths)


def _missing(items: list[Any], kinds: set[type]) -> np.ndarray:
    """Where `items` are None, NaN, or one of the markers of pandas and masked arrays."""
    markers = {type(None)}
    for module, name in (("pandas", "NA"), ("pandas", "NaT"), ("numpy.ma", "masked")):
        markers.add(type(getattr(sys.modules.get(module), name, None)))
    missing = _of_kinds(items, kinds & markers)
    floats = _of_kinds(items, {kind for kind in kinds if issubclass(kind, _FLOATS)})
    if floats.any():
        missing[floats] = np.isnan(np.array(_select(items, floats), np.float64))
    return missing


def _of_kinds(items: list[Any], kinds: set[type]) -> np.ndarray:
    if not kinds:
        return np.zeros(len(items), bool)
    return np.fromiter(map(kinds.__contains__, map(type, items)), bool, len(items))


def _select(items: list[Any], mask: np.ndarray) -> list[Any]:
    return list(itertools.compress(items, mask.tolist()))


def _scalars(label: str, items: list[Any], kinds: set[type]) -> Column:
    present = mask_or_none(~_missing(items, kinds))
    if present is not None:
        items = _select(items, present)
        kinds = set(map(type, items))
    return Column(label, _values(label, items, kinds), present)


def _values(label: str, items: list[Any], kinds: set[type]) -> Any:
    def all_are(classes: Any) -> bool:
        return all(issubclass(kind, classes) for kind in kinds)

    if np.timedelta64 in kinds:  # NumPy counts it among the integers
        raise not_ids(label, "timedelta64 objects")
    if all_are(_INTEGERS):
        return _integers(label, items if kinds == {int} else list(map(int, items)))
    if all_are(str) or all_are(bytes):
        return Strings.from_objects(items, all_are(str))
    if all_are(_INTEGERS + _FLOATS):
        return _numbers(label, items, {kind for kind in kinds if issubclass(kind, _FLOATS)})
    examples = dict(zip(map(type, items), items))
    for kind in examples:
        if issubclass(kind, _BAGS):
            raise too_deep(label)
        if not issubclass(kind, (*_INTEGERS, *_FLOATS, str, bytes)):
            raise not_ids(label, f"{kind.__name__} objects")
    raise TypeError(
        f"{label} mixes types, such as {' and '.join(map(repr, examples.values()))}; "
        "give it one type (in pandas.read_csv: dtype=str)"
    )


def _integers(label: str, items: list[int]) -> np.ndarray:
    for dtype in (np.int64, np.uint64):
        try:
            return np.array(items, dtype)
        except OverflowError:
            continue
    raise OverflowError(
        f"{label} holds integers from {min(items)} to {max(items)}, which fit neither int64 nor uint64"
    )


def _numbers(label: str, items: list[Any], float_kinds: set[type]) -> np.ndarray:
    """Floats, perhaps among integers, which must not be rounded on the way."""
    is_float = _of_kinds(items, float_kinds)
    floats = np.array(_select(items, is_float))
    if is_float.all():
        return floats
    try:
        Column(label, floats).as_ids()
    except ValueError:  # fine for weights; as ids they are refused later, with their sample
        return np.array(items, floats.dtype)
    return _integers(label, list(map(int, items)))
