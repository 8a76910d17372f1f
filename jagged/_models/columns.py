"""Columns that must have exactly one entry in each row."""

import numpy as np

from jagged._arguments import ArrayLike
from jagged._columns.column import Column
from jagged._columns.sources import read_column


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
    return _complete(read_column(name, data))


def integer_column(data: ArrayLike, name: str) -> np.ndarray:
    """The same as int64, or as uint64 if that is what they are."""
    if not (type(data) is np.ndarray and data.ndim == 1 and data.dtype.kind in "iu"):
        data = _complete(read_column(name, data).as_ids())
    return np.ascontiguousarray(data, np.uint64 if (data.dtype.kind, data.itemsize) == ("u", 8) else np.int64)
