"""Reading one column, or a frame of them, from whichever library holds it."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jagged._columns.arrow import arrow_columns, read_arrow
from jagged._columns.column import Column, is_a, is_bagged, mask_or_none, not_ids, numbers, too_deep
from jagged._columns.objects import read_objects
from jagged._columns.strings import Strings, offsets_of
from jagged.backend.devices import CPU, device_of


def frame_columns(frame: object, names: Iterable[str] | None = None) -> list[tuple[Any, Any]]:
    """The (name, column) pairs of a frame, unread; or those of `names` alone, which `dict` can hold."""
    if names is not None:
        found = dict(frame_columns(frame))
        return [(name, found[name]) for name in names]
    if isinstance(frame, Mapping) or is_a(frame, "pandas", "DataFrame"):
        return list(frame.items())
    if is_a(frame, "polars", "DataFrame"):
        return [(series.name, series) for series in frame.get_columns()]
    if is_a(frame, "awkward", "Array") and frame.fields:
        return [(name, frame[name]) for name in frame.fields]
    if is_a(frame, "pyarrow", "Table", "RecordBatch", "RecordBatchReader"):
        return list(arrow_columns(frame))
    advice = (
        "call .collect() first" if is_a(frame, "polars", "LazyFrame") else "name a column: {'key': column}"
    )
    raise TypeError(
        "expected a pandas or Polars DataFrame, an Awkward array of records or a dict of columns, "
        f"got {type(frame).__name__}; {advice}"
    )


def read_column(label: str, data: Any) -> Column:
    """`data`, which has a scalar or a list for each sample, as a Column."""
    if isinstance(data, Strings):
        return Column(label, data)
    if is_bagged(data):
        if data.values().ndim > 1:
            raise too_deep(label)
        return replace(read_column(label, data.values()), lengths=data.lengths(), declared=True)
    if is_a(data, "pyarrow", "Array", "ChunkedArray"):
        return read_arrow(label, data)
    if is_a(data, "pandas", "Series", "Index") or is_a(data, "pandas.api.extensions", "ExtensionArray"):
        return _read_pandas(label, data)
    if is_a(data, "polars", "Series"):
        return _read_polars(label, data)
    if is_a(data, "awkward", "Array"):
        return _read_awkward(label, data)
    if device_of(data) is not CPU:
        raise TypeError(
            f"{label} is on the GPU, and is needed on the host; move it with .get() or .to('cpu')"
        )
    if is_a(data, "scipy.sparse", "sparray", "spmatrix"):
        raise TypeError(f"{label} is a sparse matrix; use KeyedJaggedTensor.from_scipy")
    if hasattr(data, "__array__"):
        return _read_numpy(label, np.asanyarray(data))
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise TypeError(f"{label} must be a sequence or an array, got {type(data).__name__}")
    return read_objects(label, list(data))


def _read_numpy(label: str, array: np.ndarray) -> Column:
    if array.ndim == 0:
        raise TypeError(f"{label} must be a sequence or an array, got a scalar")
    if array.ndim > 2:
        raise too_deep(label)
    values, present = np.asarray(array).reshape(-1), None
    if is_a(array, "numpy.ma", "MaskedArray"):
        present = ~np.ma.getmaskarray(array).reshape(-1)
        values = values[present]
    if values.dtype.kind in "OSUT":
        column = read_objects(label, values.tolist())
        if column.lengths is not None and (array.ndim == 2 or present is not None):
            raise too_deep(label)
    else:
        column = Column(label, numbers(label, values))
    if present is not None:
        if column.present is not None:
            present[present.copy()] = column.present
        column = replace(column, present=mask_or_none(present))
    return column if array.ndim == 1 else replace(column, lengths=np.full(len(array), array.shape[1]))


def _read_pandas(label: str, series: Any) -> Column:
    pd = sys.modules["pandas"]
    if isinstance(series.dtype, np.dtype):
        return _read_numpy(label, series.to_numpy())
    array = getattr(series, "array", series)
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        return read_arrow(label, array.__arrow_array__())
    if isinstance(array, pd.Categorical):
        # The categories are the ids. Codes differ between two frames of the same data.
        categories = read_column(label, array.categories)
        if categories.lengths is not None:
            raise not_ids(label, "categories that are lists")
        present = array.codes >= 0
        return Column(label, categories.values[array.codes[present]], mask_or_none(present))
    if hasattr(array.dtype, "numpy_dtype") and array.dtype.kind in "biuf":
        present = ~np.asarray(array.isna())
        values = array[present].to_numpy(array.dtype.numpy_dtype)
        return Column(label, numbers(label, values), mask_or_none(present))
    return _read_numpy(label, np.asarray(array, object))


def _read_polars(label: str, series: Any) -> Column:
    """Through Polars' own calls, since its users need not have pyarrow."""
    pl = sys.modules["polars"]
    if series.dtype == pl.Object:
        return read_objects(label, series.to_list())
    if isinstance(series.dtype, pl.List | pl.Array):
        if isinstance(series.dtype.inner, pl.List | pl.Array):
            raise too_deep(label)
        lists = series.arr.to_list() if isinstance(series.dtype, pl.Array) else series
        lengths = lists.list.len().fill_null(0)
        try:
            entries = lists.explode(empty_as_null=False, keep_nulls=False)
        except TypeError:  # older Polars always explodes an empty list into a null
            entries = lists.filter(lengths > 0).explode().head(lengths.sum())
        return replace(_read_polars(label, entries), lengths=lengths.to_numpy(), declared=True)
    present = None
    if series.null_count():
        present, series = series.is_not_null().to_numpy(), series.drop_nulls()
    kind = series.dtype
    if kind == pl.Null:
        return Column(label, np.zeros(0, np.int64), present)
    if kind == pl.Binary:
        return Column(label, Strings.from_objects(series.to_list(), False), present)
    if kind == pl.String or isinstance(kind, pl.Categorical | pl.Enum):
        text = series.cast(pl.String)
        data = text.str.join("").cast(pl.Binary).item()
        return Column(
            label, Strings.from_offsets(data, offsets_of(text.str.len_bytes().to_numpy()), True), present
        )
    if not (kind.is_integer() or kind.is_float() or kind == pl.Boolean) or str(kind).endswith("128"):
        raise not_ids(label, kind)
    return Column(label, numbers(label, series.to_numpy()), present)


def _read_awkward(label: str, array: Any) -> Column:
    ak = sys.modules["awkward"]
    if array.fields:
        raise not_ids(label, "records")
    if array.ndim > 2:
        raise too_deep(label)
    if array.layout.minmax_depth[0] != array.layout.minmax_depth[1] or "union[" in str(array.type):
        return read_objects(label, array.to_list())  # NumPy would promote a union's integers to floats
    lengths = present = None
    if array.ndim == 2:
        lengths = ak.to_numpy(ak.fill_none(ak.num(array, axis=1), 0)).astype(np.int64)
        array = ak.flatten(array, axis=1)
    if array.layout.is_option:
        present, array = mask_or_none(~ak.to_numpy(ak.is_none(array))), ak.drop_none(array)
    layout = ak.to_packed(array).layout
    kind = layout.parameter("__array__")
    if kind == "categorical":
        layout = ak.to_packed(layout.project()).layout
        kind = layout.parameter("__array__")
    if kind in ("string", "bytestring"):
        layout = layout.to_ListOffsetArray64(True)
        data = np.ascontiguousarray(layout.content.data)
        values: Any = Strings.from_offsets(data, np.asarray(layout.offsets), kind == "string")
    else:
        values = np.zeros(0, np.int64) if layout.is_unknown else numbers(label, ak.to_numpy(layout))
    return Column(label, values, present, lengths, declared=lengths is not None)
