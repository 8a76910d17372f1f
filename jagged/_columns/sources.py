"""Reading one column from whichever library holds it."""

from __future__ import annotations

import array
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from jagged._columns.arrow import check_extension, read_arrow
from jagged._columns.column import Categories, Column, is_a, is_bagged
from jagged._columns.frames import ColumnData
from jagged._columns.messages import check_limit, too_deep
from jagged._columns.objects import WRAPPERS, in_one_order, read_objects
from jagged._columns.strings import Strings, offsets_of
from jagged.backend.devices import CPU, device_of
from jagged.backend.dtypes import is_real

if TYPE_CHECKING:
    import awkward
    import pandas
    import polars


def read_column(label: str, data: ColumnData) -> Column:
    """`data`, which has a scalar or a list for each sample, as a Column."""
    return _read(label, data).without_empty_text()


def _read(label: str, data: ColumnData) -> Column:
    if type(data) is list:
        return read_objects(label, data)
    if isinstance(data, Strings) or (type(data) is Categories and data.ndim == 1):
        return Column(label, data)
    if isinstance(data, np.ndarray):
        return _read_numpy(label, data)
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
    if is_a(data, "torch", "Tensor"):
        return _read_numpy(label, data.numpy(force=True))
    if hasattr(data, "__array__") or (isinstance(data, array.array) and data.typecode == "f"):
        return _read_numpy(label, np.asanyarray(data))
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise TypeError(f"{label} must be a sequence or an array, got {type(data).__name__}")
    if isinstance(data, set | frozenset):
        return replace(read_objects(label, in_one_order(data)), ordered=len(data) < 2)
    return read_objects(label, list(data))


def _read_numpy(label: str, array: np.ndarray) -> Column:
    if array.ndim == 0:
        raise TypeError(f"{label} must be a sequence or an array, got a scalar")
    if array.ndim > 2:
        raise too_deep(label)
    values = np.asarray(array).reshape(-1)
    dtype = array.dtype
    present = None
    if type(array) is not np.ndarray and is_a(array, "numpy.ma", "MaskedArray"):
        present = ~np.ma.getmaskarray(array).reshape(-1)
        values = values[present]
    if is_real(dtype):
        column = Column(label, CPU.contiguous(values))
    else:
        # `tolist` would turn records into tuples, and some times into integers.
        as_python = (dtype.kind in "OSUTV" and not dtype.names) or dtype == "M8[D]"
        column = read_objects(label, values.tolist() if as_python else list(values))
        if column.lengths is not None and (array.ndim == 2 or present is not None):
            raise too_deep(label)
    column = column.within(present)
    return column if array.ndim == 1 else replace(column, lengths=np.full(len(array), array.shape[1]))


def _read_pandas(label: str, series: pandas.Series) -> Column:
    pd = sys.modules["pandas"]
    if isinstance(series.dtype, np.dtype) and series.dtype.kind not in "mM":
        return _read_numpy(label, series.to_numpy())
    array = getattr(series, "array", series)
    if isinstance(array, pd.arrays.ArrowExtensionArray):
        return read_arrow(label, array.__arrow_array__())
    if isinstance(array, pd.Categorical):
        return _read_categorical(label, array)
    if isinstance(array.dtype, pd.SparseDtype) and array.dtype.kind == "f":
        return _read_numpy(label, np.asarray(array, array.dtype.subtype))
    # As objects, floats would lose their width; beside NaN, integers would lose their digits.
    dtype = getattr(array.dtype, "numpy_dtype", None)
    if array.dtype.kind in "biuf" and isinstance(dtype, np.dtype):
        present = ~np.asarray(array.isna())
        return Column(label, CPU.contiguous(array[present].to_numpy(dtype))).within(present)
    return _read_numpy(label, np.asarray(array, object))


def _read_categorical(label: str, array: pandas.Categorical) -> Column:
    """The categories are the ids. Codes differ between two frames of the same data."""
    present = array.codes >= 0
    codes = array.codes[present]
    categories = array.categories
    if len(categories) > len(codes):  # a batch cut from a large frame keeps all its categories
        categories = categories.take(codes)
        codes = slice(None)
    column = _read(label, categories)
    if column.lengths is not None or column.present is not None:
        return _read_numpy(label, np.asarray(array, object))
    values = column.values[codes]
    return column.holding(values.view(Categories) if column.holds_objects() else values).within(present)


def _read_polars(label: str, series: polars.Series) -> Column:
    """Through Polars' own calls, since its users need not have pyarrow."""
    pl = sys.modules["polars"]
    kind = series.dtype
    if hasattr(kind, "ext_name"):
        check_extension(label, kind.ext_name())
        return _read_polars(label, series.ext.storage())
    if isinstance(kind, pl.Struct) and len(kind.fields) == 1 and kind.fields[0].name in WRAPPERS:
        return _read_polars(label, series.struct[0])
    if isinstance(kind, pl.List | pl.Array):
        lists = series.arr.to_list() if isinstance(kind, pl.Array) else series
        lengths = lists.list.len().fill_null(0).cast(pl.Int64)
        if lists.null_count():  # older Polars counts the entries that a null hides
            lengths *= lists.is_not_null().cast(pl.Int64)
        check_limit(label, lengths.sum())
        try:
            entries = lists.explode(empty_as_null=False, keep_nulls=False)
        except TypeError:  # older Polars always explodes an empty list into a null
            entries = lists.filter(lengths > 0).explode().head(lengths.sum())
        column = _read_polars(label, entries)
        if column.lengths is not None:
            raise too_deep(label)
        return replace(column, lengths=lengths.to_numpy(), declared=True)
    wide = str(kind).endswith("Int128") or (isinstance(kind, pl.Decimal) and not kind.scale)
    if wide or kind == pl.Null:
        for integer in (pl.Int64, pl.UInt64):
            if (narrow := series.cast(integer, strict=False)).null_count() == series.null_count():
                return _read_polars(label, narrow)
    is_text = kind == pl.String or isinstance(kind, pl.Categorical | pl.Enum)
    if wide or not (is_text or kind.is_integer() or kind.is_float() or kind == pl.Boolean):
        return read_objects(label, series.to_list())
    present = None
    if series.null_count():
        present = series.is_not_null().to_numpy()
        series = series.drop_nulls()
    if not is_text:
        return Column(label, CPU.contiguous(series.to_numpy()), present)
    text = series.cast(pl.String)
    data = text.str.join("").cast(pl.Binary).item()
    offsets = offsets_of(text.str.len_bytes().to_numpy())
    return Column(label, Strings.from_offsets(data, offsets, True), present)


def _read_awkward(label: str, array: awkward.Array) -> Column:
    ak = sys.modules["awkward"]
    if array.ndim > 2:
        raise too_deep(label)
    least, most = array.layout.minmax_depth
    if array.fields or least != most or "union[" in str(array.type):
        return read_objects(label, array.to_list())  # NumPy would promote a union's integers to floats
    lengths = present = None
    if array.ndim == 2:
        lengths = ak.to_numpy(ak.fill_none(ak.num(array, axis=1), 0)).astype(np.int64)
        check_limit(label, int(lengths.sum()))
        array = ak.flatten(array, axis=1)
    if array.layout.is_option:
        present = ~ak.to_numpy(ak.is_none(array))
        array = ak.drop_none(array)
    layout = ak.to_packed(array).layout
    kind = layout.parameter("__array__")
    if kind == "categorical":
        layout = ak.to_packed(layout.project()).layout
        kind = layout.parameter("__array__")
    if kind in ("string", "bytestring"):
        layout = layout.to_ListOffsetArray64(True)
        data = np.ascontiguousarray(layout.content.data)
        column = Column(label, Strings.from_offsets(data, np.asarray(layout.offsets), kind == "string"))
    else:
        column = _read_numpy(label, np.zeros(0, np.int64) if layout.is_unknown else ak.to_numpy(layout))
    return replace(column.within(present), lengths=lengths, declared=lengths is not None)
