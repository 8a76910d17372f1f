"""Columns of Python objects, as in lists and pandas' object dtype.

These have no buffer to read, so their cells are visited, by `map` and `chain` where possible.
"""

import array
import itertools
import operator
import sys
from collections.abc import Collection, Mapping, Set
from decimal import Decimal
from typing import Any

import numpy as np

from jagged._columns.column import FLOATS, Column, is_a, of_kinds, typed
from jagged._columns.messages import check_room, too_deep
from jagged.backend.devices import CPU, to_host
from jagged.backend.dtypes import is_real

# Older Parquet writers, and warehouses, wrap a list and its elements in records of one such field.
WRAPPERS = frozenset({"list", "bag", "array", "array_element", "element", "item"})

_BAGS = (list, tuple, range, np.ndarray)
_PLAIN = (list, tuple, range, str, bytes, int, float, Decimal, np.generic, type(None))
_MAYBE_NAN = (*FLOATS, Decimal, np.datetime64, np.timedelta64)


def read_objects(label: str, cells: list[Any], room: int = sys.maxsize) -> Column:
    """A column from cells that are each a scalar, a list of scalars or missing."""
    kinds = set(map(type, cells))
    if kinds == {int} or kinds == {str}:
        return Column(label, typed(cells, kinds))
    ordered = kinds == {list} or not any(issubclass(kind, set | frozenset) for kind in kinds)
    cells, kinds = _plain_cells(cells, kinds)
    bags = [issubclass(kind, _BAGS) for kind in kinds]
    if not any(bags):
        return _scalars(label, cells, kinds)
    if not all(bags):
        missing = _missing(cells, kinds).tolist()
        cells = [
            cell if isinstance(cell, _BAGS) else () if gone else (cell,) for cell, gone in zip(cells, missing)
        ]
    lengths = list(map(len, cells))
    check_room(label, sum(lengths), room)
    column = _entries(label, list(itertools.compress(cells, lengths)))
    column.lengths, column.ordered = np.array(lengths, np.int64), ordered
    return column


def in_one_order(items: Set[Any]) -> list[Any]:
    """A set's items. Python orders integers alike in every process, but not strings, None or NaN."""
    if all(isinstance(item, (int, np.integer, *FLOATS)) and item == item for item in items):
        return list(items)
    return sorted(items, key=lambda item: (str(item), type(item).__name__))


def _entries(label: str, bags: list[Any]) -> Column:
    if set(map(type, bags)) == {np.ndarray}:
        dtype, *others = set(map(operator.attrgetter("dtype"), bags))
        if set(map(operator.attrgetter("ndim"), bags)) != {1}:
            raise too_deep(label)
        if not others and is_real(dtype):
            return Column(label, CPU.contiguous(np.concatenate(bags)))
    entries = list(itertools.chain.from_iterable(bags))
    kinds = set(map(type, entries))
    if kinds == {int} or kinds == {str}:
        return Column(label, typed(entries, kinds))
    entries, kinds = _plain_cells(entries, kinds)
    if any(issubclass(kind, _BAGS) for kind in kinds):
        raise too_deep(label)
    return _scalars(label, entries, kinds)


def _plain_cells(cells: list[Any], kinds: set[type]) -> tuple[list[Any], set[type]]:
    """The cells, with those of other libraries as builtins or arrays, and their types."""
    odd = {kind for kind in kinds if not issubclass(kind, _PLAIN)}
    if np.ndarray in odd and all(cell.ndim for cell in cells if type(cell) is np.ndarray):
        odd.remove(np.ndarray)
    if not odd:
        return cells, kinds
    cells = [_plain(cell) if type(cell) in odd else cell for cell in cells]
    return cells, set(map(type, cells))


def _plain(cell: Any) -> Any:
    if isinstance(cell, _PLAIN):
        return cell
    if isinstance(cell, np.ndarray):
        return cell if cell.ndim else None if np.ma.is_masked(cell) else cell[()]
    if isinstance(cell, set | frozenset):
        return in_one_order(cell)
    if isinstance(cell, Mapping):
        return _plain(*cell.values()) if len(cell) == 1 and WRAPPERS.issuperset(cell) else cell
    if isinstance(cell, bytearray | memoryview):
        return bytes(cell)
    if is_a(cell, "uuid", "UUID"):
        return cell.bytes  # as Parquet, Arrow and Polars hold it
    if is_a(cell, "pyarrow", "Scalar"):
        return _plain(cell.as_py())
    if is_a(cell, "torch", "Tensor"):
        return _plain(cell.numpy(force=True))
    if not isinstance(cell, Collection) and not (hasattr(cell, "__len__") and hasattr(cell, "__getitem__")):
        return cell
    # Floats keep their width, which tells whether an id was rounded. Integers must not become floats.
    dtype = getattr(cell, "dtype", getattr(cell, "type", None))
    if isinstance(dtype, np.dtype) or isinstance(cell, array.array) or "float" in str(dtype).lower():
        return _plain(np.asarray(to_host(cell)))
    return list(cell)


def _missing(items: list[Any], kinds: set[type]) -> np.ndarray:
    """Where `items` are None, NaN, or one of the markers of pandas."""
    markers = {type(None), *(type(getattr(sys.modules.get("pandas"), name, None)) for name in ("NA", "NaT"))}
    missing = of_kinds(items, kinds & markers)
    if nans := {kind for kind in kinds if issubclass(kind, _MAYBE_NAN)}:
        where = of_kinds(items, nans)
        chosen = _select(items, where)
        missing[where] = list(map(operator.ne, chosen, chosen))
    return missing


def _select(items: list[Any], mask: np.ndarray) -> list[Any]:
    return list(itertools.compress(items, mask.tolist()))


def _scalars(label: str, items: list[Any], kinds: set[type]) -> Column:
    present = ~_missing(items, kinds)
    if present.all():
        return Column(label, typed(items, kinds))
    items = _select(items, present)
    return Column(label, typed(items, set(map(type, items))), present)
