"""Arrow arrays and tables."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from jagged._columns.column import Column, not_ids, numbers, too_deep
from jagged._columns.strings import Strings


def import_pyarrow() -> tuple[Any, Any]:
    try:
        import pyarrow
        import pyarrow.compute
    except ImportError as error:
        raise ImportError("Arrow data needs pyarrow: pip install pyarrow") from error
    return pyarrow, pyarrow.compute


def arrow_columns(table: Any) -> list[tuple[str, Any]]:
    """The named columns of a table, a record batch or a stream of them."""
    pa, _ = import_pyarrow()
    if isinstance(table, pa.Array | pa.ChunkedArray) or not hasattr(table, "__arrow_c_stream__"):
        raise TypeError(
            f"expected an Arrow Table or RecordBatch, got {type(table).__name__}; "
            "pyarrow.table({'name': array}) makes one, and pyarrow.parquet.read_table reads one"
        )
    if not isinstance(table, pa.Table | pa.RecordBatch):
        table = pa.table(table)
    # pandas stores an unnamed index as a column, which is no feature.
    columns = zip(table.column_names, table.columns)
    return [(name, column) for name, column in columns if not re.fullmatch(r"__index_level_\d+__", name)]


def read_arrow(label: str, array: Any) -> Column:
    """A column from an Array or a ChunkedArray."""
    pa, pc = import_pyarrow()
    array = _plain(pa.chunked_array([array]) if isinstance(array, pa.Array) else array)
    if not _is_list(array.type):
        return _scalars(label, array)
    # Both functions allow for slices, and for a null that still spans some of the child array.
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    entries = _plain(pc.list_flatten(array))
    if _is_list(entries.type):
        raise too_deep(label)
    return replace(_scalars(label, entries), lengths=lengths, declared=True)


def _is_list(kind: Any) -> bool:
    return hasattr(kind, "value_field")


def _plain(array: Any) -> Any:
    """The values that a dictionary, run-end or extension array stands for."""
    pa, pc = import_pyarrow()
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _plain(pa.chunked_array([chunk.storage for chunk in array.chunks], kind.storage_type))
    if pa.types.is_run_end_encoded(kind):
        return _plain(pc.run_end_decode(array))
    if pa.types.is_dictionary(kind):
        wide = _wide_strings(kind.value_type) or kind.value_type
        chunks = [chunk.dictionary.cast(wide).take(chunk.indices) for chunk in array.chunks]
        return _plain(pa.chunked_array(chunks, wide))
    return array


def _wide_strings(kind: Any) -> Any:
    """The type with 64-bit offsets for a string or binary type; None for any other."""
    pa, _ = import_pyarrow()
    if str(kind) in ("string", "large_string", "string_view"):
        return pa.large_string()
    if str(kind) in ("binary", "large_binary", "binary_view") or pa.types.is_fixed_size_binary(kind):
        return pa.large_binary()
    return None


def _scalars(label: str, array: Any) -> Column:
    pa, _ = import_pyarrow()
    kind, wide = array.type, _wide_strings(array.type)
    if wide is not None:
        array = array.cast(wide)
    elif pa.types.is_null(kind):
        array = array.cast(pa.int64())
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise not_ids(label, kind)
    present = None
    if array.null_count:
        # Nulls go before NumPy sees the array, or it would turn integers into floats.
        present, array = array.is_valid().to_numpy(), array.drop_null()
    array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if wide is None:
        return Column(label, numbers(label, array.to_numpy(zero_copy_only=False)), present)
    _, offsets, data = array.buffers()
    bounds = np.zeros(1, np.int64)
    if len(array):
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return Column(label, Strings.from_offsets(data or b"", bounds, wide == pa.large_string()), present)
