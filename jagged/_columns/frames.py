"""The columns of a frame of any library, by name."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from jagged._columns.arrow import as_table
from jagged._columns.column import is_a
from jagged._columns.messages import brief, listed

# These libraries are optional and share no base class, so their objects have no type to name.
Frame = Any
ColumnData = Any
Columns = Mapping[str, ColumnData]


def frame_columns(frame: Frame, names: Iterable[str] | None = None) -> Columns:
    """The columns of a frame, unread. Given `names`, no other column is touched."""
    if type(frame) is dict or isinstance(frame, Mapping):
        return dict(frame) if names is None else _picked(frame, frame, names)
    if is_a(frame, "pandas", "DataFrame"):
        return _picked(frame, Counter(frame.columns.tolist()), names)
    if is_a(frame, "polars", "DataFrame"):
        return _picked(frame, Counter(frame.columns), names)
    if is_a(frame, "awkward", "Array") and frame.fields:
        return _picked(frame, Counter(frame.fields), names)
    if is_a(frame, "pyarrow", "Table", "RecordBatch", "RecordBatchReader"):
        return arrow_columns(frame, names)
    advice = (
        "call .collect() first" if is_a(frame, "polars", "LazyFrame") else "name a column: {'key': column}"
    )
    raise TypeError(
        "expected a pandas or Polars DataFrame, an Awkward array of records or a dict of columns, "
        f"got {type(frame).__name__}; {advice}"
    )


def arrow_columns(data: Frame, names: Iterable[str] | None = None) -> Columns:
    """The same for an Arrow table, a record batch or a stream of them."""
    table = as_table(data)
    return _picked(table, Counter(table.column_names), names)


def _picked(frame: Frame, held: Mapping[str, Any], names: Iterable[str] | None) -> Columns:
    """`held` has the frame's names for keys. It counts them, if the frame can repeat one."""
    if names is None:
        # pandas stores an unnamed index as a column, but that is no feature.
        names = [name for name in held if not re.fullmatch(r"__index_level_\d+__", str(name))]
    columns = {}
    for name in names:
        if name not in held:
            raise KeyError(f"there is no column {brief(name)}; the columns are {listed(held)}")
        if held is not frame and held[name] > 1:
            raise ValueError(f"{held[name]} columns are named {brief(name)}; rename or drop all but one")
        columns[name] = frame[name]
    return columns


def check_same_index(labelled: Iterable[tuple[str, ColumnData]]) -> None:
    """We match columns by position, so refuse those that pandas would match otherwise, by their labels."""
    indexes = [(label, data.index) for label, data in labelled if is_a(data, "pandas", "Series", "DataFrame")]
    for label, index in indexes[1:]:
        first_label, first = indexes[0]
        if len(index) == len(first) and not index.equals(first):  # other lengths have an error of their own
            raise ValueError(
                f"{label} has another index than {first_label}; put it in the same order with .reindex, "
                "or pass .to_numpy() if the positions are right"
            )
