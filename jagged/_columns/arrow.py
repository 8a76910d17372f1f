"""Reading Arrow arrays."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable
from dataclasses import replace
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from jagged._columns.column import Column
from jagged._columns.messages import check_limit, too_deep
from jagged._columns.objects import WRAPPERS, read_objects
from jagged._columns.strings import Strings
from jagged.backend.devices import CPU

if TYPE_CHECKING:
    from pyarrow import Array, ChunkedArray, DataType, RecordBatch, Table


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


def check_extension(label: str, name: str) -> None:
    """An extension type is read as its storage, unless that would give other ids than pandas does."""
    if name == "pandas.period":
        raise TypeError(
            f"{label} holds pandas periods, which are stored as ordinals without their unit; convert them "
            "to text or to integers of your own, or leave the column out"
        )


def read_arrow(label: str, array: Array | ChunkedArray) -> Column:
    pa, _ = import_pyarrow()
    try:
        return _read(label, pa.chunked_array([array]) if isinstance(array, pa.Array) else array)
    except pa.ArrowNotImplementedError:  # Arrow has no kernel for every nesting of its layouts
        return read_objects(label, array.to_pylist())
    except pa.ArrowInvalid as error:
        raise ValueError(f"{label} cannot be read: {error}; cast it to integers or strings") from None


def _read(label: str, array: ChunkedArray) -> Column:
    pa, pc = import_pyarrow()
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        check_extension(label, kind.extension_name)
        return _read(label, pa.chunked_array([chunk.storage for chunk in array.chunks], kind.storage_type))
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _read(label, _decoded(array))
    if pa.types.is_struct(kind) and kind.num_fields == 1 and kind.field(0).name in WRAPPERS:
        return _read(label, array.flatten()[0])
    if not hasattr(kind, "value_field"):
        return _scalars(label, array)
    # Both functions allow for slices, and for a null that still spans some of the child array.
    lengths = pc.list_value_length(array).fill_null(0).to_numpy()
    check_limit(label, int(lengths.sum(dtype=np.int64)))
    entries = _read(label, pc.list_flatten(array))
    if entries.lengths is not None:
        raise too_deep(label)
    return replace(entries, lengths=lengths, declared=True)


def _decoded(array: ChunkedArray) -> ChunkedArray:
    """The values that dictionary codes, or runs, stand for."""
    pa, _ = import_pyarrow()
    kind = array.type.value_type
    wide = _wide_strings(kind) or kind
    parts = []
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
    first = chunk.find_physical_offset()
    runs = chunk.find_physical_length()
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


def _scalars(label: str, array: ChunkedArray) -> Column:
    pa, _ = import_pyarrow()
    kind = array.type
    wide = _wide_strings(kind)
    if wide is not None:
        array = array.cast(wide)
    elif not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        if pa.types.is_decimal(kind) or pa.types.is_null(kind):
            for integer in (pa.int64(), pa.uint64()):
                with contextlib.suppress(pa.ArrowInvalid):  # a fraction, or out of range
                    return _scalars(label, array.cast(integer))
        return read_objects(label, array.to_pylist())
    present = None
    if array.null_count:
        # Nulls go before NumPy sees the array, or it would turn integers into floats.
        present = array.is_valid().to_numpy()
        array = array.drop_null()
    array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if wide is None:
        return Column(label, CPU.contiguous(array.to_numpy(zero_copy_only=False)), present)
    _, offsets, data = array.buffers()
    bounds = np.zeros(1, np.int64)
    if len(array):
        bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return Column(label, Strings.from_offsets(data or b"", bounds, wide == pa.large_string()), present)
