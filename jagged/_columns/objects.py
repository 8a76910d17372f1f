"""The one reader of Python lists, which also reads pandas' object dtype.

These have no buffer to read, so their cells are visited, by `map` and `chain` where possible.
"""

import array
import itertools
import operator
import sys
from collections.abc import Collection, Mapping, Set
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from jagged._columns.column import FLOATS, Column, is_a, of_kinds, typed
from jagged._columns.messages import check_limit, too_deep
from jagged.backend.devices import CPU, to_host
from jagged.backend.dtypes import INT64, is_real

# Older Parquet writers, and warehouses, wrap a list and its elements in records of one such field.
WRAPPERS = frozenset({"list", "bag", "array", "array_element", "element", "item"})

_BAGS = (list, tuple, range, np.ndarray)
_PLAIN = (list, tuple, range, str, bytes, int, float, Decimal, np.generic, type(None))
_MAYBE_NAN = (*FLOATS, Decimal, np.datetime64, np.timedelta64)


class Flat(NamedTuple):
    """Cells end to end."""

    entries: list[Any] | np.ndarray  # an array if they are plain integers, or arrays of one dtype
    kinds: set[type]  # the types of the entries
    lengths: list[int] | None  # entries per cell; None if no cell was a bag
    ordered: bool = True  # False if a cell was a set


def flatten(label: str, cells: list[Any]) -> Flat:
    """The entries of cells that are each a scalar, a bag of scalars or missing. No entry is judged."""
    if (integers := _plain_integers(cells)) is not None:
        return Flat(integers, {int}, None)
    kinds = set(map(type, cells))
    if kinds == {str}:
        return Flat(cells, kinds, None)
    ordered = True
    if kinds != {list}:
        if any(issubclass(kind, set | frozenset) for kind in kinds):
            ordered = not any(isinstance(cell, set | frozenset) and len(cell) > 1 for cell in cells)
        cells, kinds = _plain_cells(cells, kinds)
        is_bag = [issubclass(kind, _BAGS) for kind in kinds]
        if not any(is_bag):
            return Flat(cells, kinds, None)
        if not all(is_bag):
            cells = list(map(_as_bag, cells, _missing(cells, kinds).tolist()))
    lengths = list(map(len, cells))
    check_limit(label, sum(lengths))
    if np.ndarray in kinds:
        joined = _joined_arrays(list(itertools.compress(cells, lengths)))
        if joined is not None:
            return Flat(joined, {joined.dtype.type}, lengths)
    entries = list(itertools.chain.from_iterable(cells))
    if (integers := _plain_integers(entries)) is not None:
        return Flat(integers, {int}, lengths, ordered)
    return Flat(*_plain_cells(entries, set(map(type, entries))), lengths, ordered)


def read_objects(label: str, cells: list[Any]) -> Column:
    """The same cells as a column."""
    entries, kinds, lengths, ordered = flatten(label, cells)
    if isinstance(entries, np.ndarray):
        column = Column(label, entries)
    elif kinds == {str}:
        column = Column(label, typed(entries, kinds))
    elif any(issubclass(kind, _BAGS) for kind in kinds):
        raise too_deep(label)
    else:
        column = _scalars(label, entries, kinds)
    column.lengths = None if lengths is None else np.array(lengths, np.int64)
    column.ordered = ordered
    return column


def in_one_order(items: Set[Any]) -> list[Any]:
    """A set's items. Python orders integers alike in every process, but not strings, None or NaN."""
    if all(isinstance(item, (int, np.integer, *FLOATS)) and item == item for item in items):
        return list(items)
    return sorted(items, key=lambda item: (str(item), type(item).__name__))


def _plain_integers(items: list[Any]) -> np.ndarray | None:
    """The items as int64, if they are Python's own integers and fit. This is twice as quick as `typed`."""
    if not items or type(items[0]) is not int:
        return None
    try:
        integers = array.array("q", items)  # it refuses floats and text, which NumPy would convert
        is_plain = type(sum(items)) is int  # another library's scalar, which may be masked, changes the type
    except (TypeError, OverflowError):
        return None
    return np.frombuffer(integers, INT64) if is_plain else None


def _as_bag(cell: Any, is_missing: bool) -> Any:
    if isinstance(cell, _BAGS):
        return cell
    return () if is_missing else (cell,)


def _joined_arrays(bags: list[Any]) -> np.ndarray | None:
    """The bags end to end, if they are flat arrays of one numeric dtype."""
    if set(map(type, bags)) != {np.ndarray} or set(map(operator.attrgetter("ndim"), bags)) != {1}:
        return None
    dtype, *others = set(map(operator.attrgetter("dtype"), bags))
    return CPU.contiguous(np.concatenate(bags)) if not others and is_real(dtype) else None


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
        if cell.ndim:
            return cell
        return None if np.ma.is_masked(cell) else cell[()]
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
