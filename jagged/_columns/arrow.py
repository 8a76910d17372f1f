"""Arrow arrays and tables."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Hashable
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from jagged._columns.column import Column
from jagged._columns.messages import check_room, too_deep
from jagged._columns.objects import WRAPPERS, read_objects
from jagged._columns.strings import Strings
from jagged.backend.devices import CPU

if TYPE_CHECKING:
    from pyarrow import Array, ChunkedArray, DataType, RecordBatch, Table

STORED_INDEX = re.compile(r"__index_level_\d+__")  # pandas stores an unnamed index as such a column
EXTENSION_DOUBTS = {
    "pandas.period": "holds pandas periods, which are read as their ordinals; convert them to text or "
    "to integers of your own, or leave the column out"
}


def import_pyarrow() -> tuple[ModuleType, ModuleType]:
    try:
        import pyarrow
        import pyarrow.compute
    except ImportError as error:
        raise ImportError("Arrow data needs pyarrow: pip install pyarrow") from error
    return pyarrow, pyarrow.compute


def as_table(data: object) -> Table | RecordBatch:
    """A table or a record batch as it is, and a stream read to its end."""
    pa, _ = import_pyarrow()
    if isinstance(data, pa.Array | pa.ChunkedArray) or not hasattr(data, "__arrow_c_stream__"):
        raise TypeError(
            f"expected an Arrow Table or RecordBatch, got {type(data).__name__}; "
            "pyarrow.table({'name': array}) makes one, and pyarrow.parquet.read_table reads one"
        )
    return data if isinstance(data, pa.Table | pa.RecordBatch) else pa.table(data)


def arrow_columns(data: object) -> list[tuple[str, Array | ChunkedArray]]:
    """The named columns of a table, a record batch or a stream of them."""
    table = as_table(data)
    columns = zip(table.column_names, table.columns)
    return [(name, column) for name, column in columns if not STORED_INDEX.fullmatch(name)]


def read_arrow(label: str, array: Array | ChunkedArray, room: int) -> Column:
    pa, _ = import_pyarrow()
    try:
        return _read(label, pa.chunked_array([array]) if isinstance(array, pa.Array) else array, room)
    except pa.ArrowNotImplementedError:  # Arrow has no kernel for every nesting of its layouts
        return read_objects(label, array.to_pylist(), room)
    except pa.ArrowInvalid as error:
        raise ValueError(f"{label} cannot be read: {error}; cast it to integers or strings") from None


def _read(label: str, array: ChunkedArray, room: int) -> Column:
    pa, pc = import_pyarrow()
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        storage = pa.chunked_array([chunk.storage for chunk in array.chunks], kind.storage_type)
        return replace(_read(label, storage, room), doubt=EXTENSION_DOUBTS.get(kind.extension_name))
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _read(label, _decoded(array), room)
    if pa.types.is_struct(kind) and kind.num_fields == 1 and kind.field(0).name in WRAPPERS:
        return _read(label, array.flatten()[0], room)
    if not hasattr(kind, "value_field"):
        return _scalars(label, array, room)
    # Both functions allow for slices, and for a null that still spans some of the child array.
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    check_room(label, int(lengths.sum(dtype=np.int64)), room)
    entries = _read(label, pc.list_flatten(array), room)
    if entries.lengths is not None:
        raise too_deep(label)
    return replace(entries, lengths=lengths, declared=True)


def _decoded(array: ChunkedArray) -> ChunkedArray:
    """The values that dictionary codes, or runs, stand for."""
    pa, _ = import_pyarrow()
    kind = array.type.value_type
    wide, parts = _wide_strings(kind) or kind, []
    for _, group in itertools.groupby(map(_values_and_codes, array.chunks), lambda pair: _identity(pair[0])):
        (values, *_), codes = zip(*group)
        # Widen the shorter side. Arrow cannot take from views at all.
        if len(values) <= sum(map(len, codes)) or str(kind).endswith("_view"):
            values = values.cast(wide)
        parts.append(values.take(pa.concat_arrays(codes)).cast(wide))
    return pa.chunked_array(parts, wide)


def _values_and_codes(chunk: Array) -> tuple[Array, Array]:
    pa, _ = import_pyarrow()
    if pa.types.is_dictionary(chunk.type):
        return chunk.dictionary, chunk.indices
    first, runs = chunk.find_physical_offset(), chunk.find_physical_length()
    ends = chunk.run_ends.slice(first, runs).to_numpy().astype(np.int64).clip(max=chunk.offset + len(chunk))
    codes = np.repeat(np.arange(runs), np.diff(ends, prepend=chunk.offset))
    return chunk.values.slice(first, runs), pa.array(codes)


def _identity(values: Array) -> Hashable:
    """Equal for the chunks that share one dictionary. Buffers do not tell nested arrays apart."""
    if values.type.num_fields or hasattr(values, "dictionary") or hasattr(values, "storage"):
        return object()
    return values.offset, len(values), *(buffer and buffer.address for buffer in values.buffers())


def _wide_strings(kind: DataType) -> DataType | None:
    """The type with 64-bit offsets for a string or binary type; None for any other."""
    pa, _ = import_pyarrow()
    if str(kind) in ("string", "large_string", "string_view"):
        return pa.large_string()
    if str(kind) in ("binary", "large_binary", "binary_view") or pa.types.is_fixed_size_binary(kind):
        return pa.large_binary()
    return None


def _scalars(label: str, array: ChunkedArray, room: int) -> Column:
    pa, _ = import_pyarrow()
    kind, wide = array.type, _wide_strings(array.type)
    if wide is not None:
        array = array.cast(wide)
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        if pa.types.is_decimal(kind) or pa.types.is_null(kind):
            for integer in (pa.int64(), pa.uint64()):
                with contextlib.suppress(pa.ArrowInvalid):  # a fraction, or out of range
                    return _scalars(label, array.cast(integer), room)
        return read_objects(label, array.to_pylist(), room)
    present = None
    if array.null_count:
        # Nulls go before NumPy sees the array, or it would turn integers into floats.
        present, array = array.is_valid().to_numpy(), array.drop_null()
    array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if wide is None:
        return Column(label, CPU.contiguous(array.to_numpy(zero_copy_only=False)), present)
    _, offsets, data = array.buffers()
    bounds = np.zeros(1, np.int64)
    if len(array):
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return Column(label, Strings.from_offsets(data or b"", bounds, wide == pa.large_string()), present)
