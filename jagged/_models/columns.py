"""Columns that must have exactly one entry in each row."""

import numpy as np

from jagged._arguments import ArrayLike, as_numbers
from jagged._columns.column import Column, is_a
from jagged._columns.sources import read_column
from jagged.backend.caller import warn


def _complete(column: Column) -> np.ndarray:
    if column.lengths is not None:
        raise ValueError(f"{column.label} must be 1-D, with one entry in each row")
    if column.present is not None:
        raise ValueError(f"{column.label} has a missing value at position {column.present.argmin()}")
    if not isinstance(column.values, np.ndarray):
        raise TypeError(f"{column.label} holds text; hash_ids and Vocabulary turn strings into ids")
    return column.values


def number_column(data: ArrayLike, name: str) -> np.ndarray:
    """The numbers of any library's column."""
    return as_numbers(data, name) if isinstance(data, list | tuple) else _complete(read_column(name, data))


def integer_column(data: ArrayLike, name: str) -> np.ndarray:
    """The same as int64, or as uint64 if that is what they are."""
    if not (type(data) is np.ndarray and data.ndim == 1 and data.dtype.kind in "iu"):
        data = _complete(read_column(name, data).as_ids())
    return np.ascontiguousarray(data, np.uint64 if (data.dtype.kind, data.itemsize) == ("u", 8) else np.int64)


def warn_if_reordered(data: ArrayLike | None, name: str) -> None:
    """A number for each item is read by position, but `value_counts` lists the commonest item first."""
    if not is_a(data, "pandas", "Series"):
        return
    index, items = np.asarray(data.index), np.arange(len(data))  # type: ignore[union-attr,arg-type]
    if index.dtype.kind in "iu" and (index != items).any() and (np.sort(index) == items).all():
        warn(
            f"{name} is read by position, but its index holds the items in another order; call "
            ".sort_index(), or .to_numpy() if the positions are right",
            UserWarning,
        )
