"""Columns that must have exactly one entry in each row."""

import numpy as np

from jagged._arguments import ArrayLike, as_numbers
from jagged._columns.column import Column, is_a
from jagged._columns.frames import ColumnData
from jagged._columns.sources import read_column


def flat(column: Column) -> Column:
    """Refuse a column of lists."""
    if column.lengths is not None:
        raise ValueError(f"{column.label} must be 1-D, with one entry in each row")
    return column


def missing_value(name: str, position: int | np.integer) -> ValueError:
    return ValueError(f"{name} has a missing value at position {position}; fill it in, or drop that row")


def _numbers(column: Column) -> np.ndarray:
    present = flat(column).present
    if present is not None:
        raise missing_value(column.label, present.argmin())
    if not isinstance(column.values, np.ndarray):
        raise TypeError(f"{column.label} holds text; a Vocabulary turns strings into ids")
    return column.values


def number_column(data: ArrayLike, name: str) -> np.ndarray:
    """The numbers of any library's column."""
    if isinstance(data, list | tuple):
        return as_numbers(data, name)
    return _numbers(read_column(name, data))


def integer_column(data: ColumnData, name: str) -> np.ndarray:
    """The integers of any library's column, in the dtype that they have."""
    return _numbers(read_column(name, data).as_ids())


def require_item_order(data: ArrayLike | None, name: str) -> None:
    """A number for each item is read by position, but `value_counts` lists the commonest item first."""
    if not is_a(data, "pandas", "Series"):
        return
    index = np.asarray(data.index)  # type: ignore[union-attr]
    items = np.arange(len(index))
    if index.dtype.kind in "iu" and (index != items).any() and (np.sort(index) == items).all():
        raise ValueError(
            f"{name} is read by position, but its index holds the items in another order; call "
            ".sort_index(), or .to_numpy() if the positions are right"
        )
