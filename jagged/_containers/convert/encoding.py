"""From a column of raw ids to a column of rows."""

from collections.abc import Callable, Mapping
from decimal import Decimal

import numpy as np
from numpy.typing import ArrayLike

from jagged._columns.column import Column, Values
from jagged._columns.frames import Columns
from jagged._columns.messages import brief, not_ids
from jagged._columns.strings import Strings
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._containers.marks import Marks, marks_of_encoder

Encoders = Mapping[str, Callable[[Values], ArrayLike]]


def marks_of(columns: Columns, encoders: Encoders) -> dict[str, Marks]:
    """The marks of the columns that hold rows, or will once encoded. Take them before any id is looked up."""
    marks = {}
    for key, data in columns.items():
        if isinstance(data, JaggedTensor) and data._mark is not None:
            if key in encoders:
                raise ValueError(
                    f"column {brief(key)} holds rows, which an encoder gave; encode raw ids only once"
                )
            marks[key] = data._mark
        elif key in encoders:
            marks[key] = marks_of_encoder(encoders[key])
    return marks


def encoded(key: str, column: Column, encoders: Encoders) -> Column:
    """The column with integers for values."""
    if key not in encoders:
        return _unencoded(key, column)
    if not callable(encoders[key]):
        raise TypeError(
            f"encoders[{brief(key)}] must be a Vocabulary or a function, got {brief(encoders[key])}"
        )
    refusal = None
    try:
        ids = column.as_ids()
    except (TypeError, ValueError, OverflowError) as error:
        # An encoder may know what to do with times or prices, but none can bring a rounded id back.
        ids = column.without_nan()
        refusal = error
        if isinstance(error, ValueError) and not _has_fractions(ids):
            raise
    if not len(ids.values):
        return _unencoded(key, ids)
    # A user's function gets dates and intervals as they are, not as the text that stands for them.
    raw = column.values if column.holds_objects() and isinstance(ids.values, Strings) else ids.values
    try:
        rows = np.asarray(encoders[key](raw))
    except Exception as error:
        if refusal is not None and type(error) is type(refusal):
            raise refusal from error  # it names the column and the sample
        error.add_note(f"while encoding {column.label}")
        raise
    if rows.shape != (len(raw),) or rows.dtype.kind not in "iu":
        raise ValueError(
            f"encoders[{brief(key)}] must return {len(raw)} integers, got {rows.dtype} of shape {rows.shape}"
        )
    return ids.holding(rows)


def _has_fractions(column: Column) -> bool:
    values = column.array
    if column.holds_objects():
        values = np.array([x for x in values if isinstance(x, float | np.floating | Decimal)], np.float64)
    return bool(((values != np.trunc(values)) | np.isinf(values)).any())


def _unencoded(key: str, column: Column) -> Column:
    ids = column.as_ids()
    if not isinstance(ids.values, Strings):
        return ids
    if not len(ids.values):
        return ids.holding(np.zeros(0, np.int64))
    if column.holds_objects() and not isinstance(column.values[0], str | bytes):
        raise not_ids(column.label, column.values[0])
    example = ids.quote(ids.first_non_number(among=10_000) or 0)
    raise TypeError(
        f"{ids.label} holds strings, such as {example}; map them to rows with "
        f"encoders={{{brief(key)}: Vocabulary(column)}} or with a Hasher, or leave the column out"
    )
