"""The columns of a frame of any library, by name."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from jagged._columns.arrow import arrow_columns, as_table
from jagged._columns.column import is_a
from jagged._columns.messages import brief, listed

# These libraries are optional and share no base class, so their objects have no type to name.
Frame = Any
ColumnData = Any


def frame_columns(frame: Frame, names: Iterable[str] | None = None) -> list[tuple[str, ColumnData]]:
    """The (name, column) pairs of a frame, unread.

    Given `names`, no other column is touched, and no name comes twice: `dict` of the result is a frame.
    """
    if isinstance(frame, Mapping):
        return list(frame.items()) if names is None else _picked(frame, frame, names)
    if is_a(frame, "pandas", "DataFrame"):
        return list(frame.items()) if names is None else _picked(frame, frame.columns.tolist(), names)
    if is_a(frame, "polars", "DataFrame"):
        return _picked(frame, frame.columns, names)
    if is_a(frame, "awkward", "Array") and frame.fields:
        return _picked(frame, frame.fields, names)
    if is_a(frame, "pyarrow", "Table", "RecordBatch", "RecordBatchReader"):
        table = as_table(frame)
        return arrow_columns(table) if names is None else _picked(table, table.column_names, names)
    advice = (
        "call .collect() first" if is_a(frame, "polars", "LazyFrame") else "name a column: {'key': column}"
    )
    raise TypeError(
        "expected a pandas or Polars DataFrame, an Awkward array of records or a dict of columns, "
        f"got {type(frame).__name__}; {advice}"
    )


def _picked(frame: Frame, held: Iterable[str], names: Iterable[str] | None) -> list[tuple[str, ColumnData]]:
    counts, columns = dict.fromkeys(held, 1) if type(held) is dict else Counter(iter(held)), []
    for name in counts if names is None else dict.fromkeys(names):
        if name not in counts:
            raise KeyError(f"there is no column {brief(name)}; the columns are {listed(counts)}")
        if counts[name] > 1:
            raise ValueError(f"{counts[name]} columns are named {brief(name)}; rename or drop all but one")
        columns.append((name, frame[name]))
    return columns
