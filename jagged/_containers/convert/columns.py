"""Frames, pairs and padded arrays. Each source is read as a `Column`, and `assemble` joins the columns."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jagged._columns.column import Column, is_bagged
from jagged._columns.frames import ColumnData, Columns, Frame, check_same_index, frame_columns
from jagged._columns.messages import brief, check_limit
from jagged._columns.objects import flatten
from jagged._columns.sources import read_column
from jagged._columns.strings import Strings, offsets_of
from jagged._containers.container import as_arrays, checked
from jagged._containers.convert.encoding import Encoders, encoded, marks_of
from jagged._containers.convert.weights import Weights, aligned, by_key, read_weights, weight_sources
from jagged._containers.marks import Marks
from jagged._ids.encoder import Encoder
from jagged._ops.layout import Arrays
from jagged.backend.devices import CPU
from jagged.backend.dtypes import INT64, MAX_BATCH

Converted = tuple[Sequence[str], Arrays, dict[str, Marks]]  # a batch's keys, sound arrays, and marks

_SHORT = 256  # samples
_NUMBERING = "number the samples from 0, as pandas.factorize or numpy.unique(return_inverse=True) does"


def from_columns(frame: Columns, weights: Weights | None, encoders: Encoders | None) -> Converted:
    """Every column is a key, but for those that `weights` names."""
    keys, weights, encoders = _options(frame, weights, encoders)
    marks = marks_of(frame, encoders)
    arrays = None if weights else from_short_lists(frame, encoders)
    if arrays is None:
        arrays = assemble(*_read(frame, keys, weights, encoders))
    return keys, arrays, marks


def from_short_lists(frame: Columns, encoders: Encoders) -> Arrays | None:
    """A small request in plain lists, with few NumPy calls, since their fixed cost is all its cost.

    The result is None if anything is out of the ordinary, and the general path then judges it.
    """
    parts: list[Any] = []
    lengths: list[int] = []
    for position, (key, cells) in enumerate(frame.items()):
        if type(cells) is not list or len(cells) > _SHORT or len(lengths) != position * len(cells):
            return None
        ids, kinds, sizes, _ = flatten("a column", cells)
        if key in encoders:
            is_plain = kinds <= {int} or (kinds == {str} and "" not in ids)
            # Our encoders change nothing, so the general path may call them again.
            if not is_plain or type(encoders[key]).__call__ is not Encoder.__call__:
                return None
            raw = ids if isinstance(ids, list) else ids.tolist()  # they have a quick path for lists
            try:
                parts.append(encoders[key](raw))  # type: ignore[arg-type]
            except (TypeError, OverflowError):
                return None
        elif kinds == {int} and isinstance(ids, np.ndarray):
            parts.append(ids)
        elif len(ids):
            return None
        lengths += sizes or [1] * len(cells)
    return Arrays(CPU, np.concatenate(parts), None, np.array(lengths, INT64), None) if parts else None


def from_pairs(
    samples: ColumnData,
    ids: Frame,
    weights: Weights | ColumnData,
    num_samples: int | None,
    encoders: Encoders | None,
) -> Converted:
    """Line i gives `ids[key][i]` to sample `samples[i]`."""
    owners, count = _sample_numbers(samples, num_samples)
    frame = frame_columns(ids)
    if weights is not None and not isinstance(weights, Mapping):
        weights = {name: weights for name in frame if not isinstance(weights, str) or name != weights}
    keys, weights, encoders = _options(frame, weights, encoders)
    if len(keys) * count > MAX_BATCH:
        raise ValueError(
            f"{len(keys):,} keys of {count:,} samples pass the limit of {MAX_BATCH:,} bags; {_NUMBERING}"
        )
    marks = marks_of(frame, encoders)
    order = None if (owners[1:] >= owners[:-1]).all() else np.argsort(owners, kind="stable")
    grouped = []
    grouped_weights: list[Column | None] = []
    for column, source in zip(*_read(frame, keys, weights, encoders, samples)):
        if column.samples != len(owners):
            raise ValueError(f"{column.label} has {column.samples} lines, but samples has {len(owners)}")
        per_line = column.values_per_sample()
        picks = slice(None) if order is None else _positions_of_runs(per_line, order)
        lengths = np.zeros(count, np.int64)
        np.add.at(lengths, owners, per_line.astype(np.int64, copy=False))
        grouped.append(Column(column.label, column.values[picks], lengths=lengths))
        if source is None:
            grouped_weights.append(None)
        else:
            grouped_weights.append(Column(source.label, aligned(source, column)[picks], lengths=lengths))
    return keys, assemble(grouped, grouped_weights), marks


def from_padded(arrays: Mapping[str, ColumnData], padding_value: float, weights: Weights | None) -> Converted:
    """Each row of each 2-D array is a bag, less the cells that equal `padding_value`."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"expected a dict of 2-D arrays, such as {{'key': ids}}, got {type(arrays).__name__}")
    if not isinstance(padding_value, int | float | np.integer | np.floating):
        raise TypeError(f"padding_value must be a number, got {brief(padding_value)}")
    keys = checked_keys(list(arrays))
    sources = weight_sources(arrays, by_key("weights", weights, arrays))
    labelled = [(f"array {brief(key)}", data) for key, data in arrays.items()]
    check_same_index([*labelled, *sources.values()])
    columns = []
    for column in _read_within_limits(labelled, padding_value):
        if not isinstance(column.values, Strings):
            if column.lengths is None and column.samples:
                raise ValueError(f"{column.label} must be 2-D, with a row for each sample; it is 1-D")
            with np.errstate(over="ignore"):
                column = column.keeping(column.array != padding_value).as_ids()
        if isinstance(column.values, Strings):
            raise TypeError(f"{column.label} holds strings; map them with a Vocabulary or Hasher first")
        columns.append(column)
    return keys, assemble(columns, [read_weights(key, arrays, sources) for key in keys]), marks_of(arrays, {})


def assemble(columns: Sequence[Column], weights: Sequence[Column | None]) -> Arrays:
    """Join columns of numbers. If any has weights, those without get 1."""
    check_samples([(column.label, column.samples) for column in columns])
    check_limit("the columns", sum(len(column.values) for column in columns))
    values = _join([column.array for column in columns], _common_dtype(columns))
    lengths = _join([column.values_per_sample() for column in columns], np.int64)
    flat_weights = None
    if any(weights):
        parts = [
            aligned(weight, column) if weight else np.ones(len(column.values), np.float32)
            for column, weight in zip(columns, weights)
        ]
        flat_weights = _join(parts, np.float32)
    return checked(as_arrays(values, flat_weights, lengths, None))


def checked_keys(names: list[str]) -> list[str]:
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"column names must be strings, got {brief(name)}; rename the column")
    return names


def check_samples(counts: Sequence[tuple[str, int]]) -> None:
    """Labelled columns must have as many samples each, and not too many in all."""
    for position, (label, count) in enumerate(counts):
        if count != counts[0][1]:
            raise ValueError(f"{label} has {count} samples, but {counts[0][0]} has {counts[0][1]}")
        check_limit(label, (position + 1) * count, "bags")


def _options(
    frame: Columns, weights: Weights | None, encoders: Encoders | None
) -> tuple[list[str], Weights, Encoders]:
    """The keys, and the weights and encoders that were given for them."""
    weights = by_key("weights", weights, frame)
    if weights:
        not_keys = {source for source in weights.values() if isinstance(source, str)}
        frame = {name: data for name, data in frame.items() if name not in not_keys}
        by_key("weights", weights, frame)
    return checked_keys(list(frame)), weights, by_key("encoders", encoders, frame)


def _read(
    frame: Columns, keys: list[str], weights: Weights, encoders: Encoders, samples: ColumnData = None
) -> tuple[list[Column], list[Column | None]]:
    """The ids of each key, encoded, and its weights. `samples` is a column that goes with them."""
    labelled = [(f"column {brief(key)}", frame[key]) for key in keys]
    sources = weight_sources(frame, weights)
    check_same_index([*labelled, *sources.values(), ("samples", samples)])
    columns = _read_within_limits(labelled)
    weight_columns = [read_weights(key, frame, sources) for key in keys]
    # Lists declared as floats, with no ids beside them, are data rather than ids gone astray.
    if encoders or not all(column.declared and column.holds_floats() for column in columns):
        columns = [encoded(key, column, encoders) for key, column in zip(keys, columns)]
    return columns, weight_columns


def _read_within_limits(labelled: list[tuple[str, ColumnData]], padding: float | None = None) -> list[Column]:
    """Views, runs and sparse columns can be far larger than their memory, so sizes are checked first."""
    bags = ids = 0
    for label, data in labelled:
        samples, size = _size_unread(data)
        bags += samples
        check_limit(label, bags, "bags")
        if ids + size > MAX_BATCH and padding is not None and isinstance(data, np.ndarray):
            blocks = np.array_split(data, min(samples, size >> 24) or 1)
            size = sum(int(np.count_nonzero(block != padding)) for block in blocks)
        ids += size
        check_limit(label, ids)
    columns = []
    ids = 0
    for label, data in labelled:
        columns.append(read_column(label, data))
        if padding is None:
            ids += len(columns[-1].values)
            check_limit(label, ids)
    return columns


def _size_unread(data: Any) -> tuple[int, int]:
    """A column's samples and ids, each 0 if only reading it would tell."""
    if is_bagged(data):
        return len(data.lengths()), len(data.values())
    # Scalars in arrays, and sparse matrices, have a `len` that raises.
    has_length = hasattr(data, "__len__") and getattr(data, "ndim", 1) > 0 and not hasattr(data, "nnz")
    return len(data) if has_length else 0, data.size if isinstance(data, np.ndarray) else 0


def _common_dtype(columns: Sequence[Column]) -> np.dtype:
    """A dtype that holds every value exactly. NumPy would join uint64 and int64 as float64."""
    filled = [column for column in columns if len(column.values)] or columns
    dtype = np.result_type(*{column.array.dtype for column in filled} or {INT64})
    if dtype.kind != "f" or all(column.holds_floats() for column in filled):
        return dtype
    huge = [column for column in filled if column.array.max(initial=0) >= 2**63]
    negative = [column for column in filled if column.array.min(initial=0) < 0]
    if huge and negative:
        raise OverflowError(
            f"{huge[0].label} holds {huge[0].array.max()} and {negative[0].label} holds "
            f"{negative[0].array.min()}; no integer type holds both, so map one to rows with an encoder"
        )
    return np.dtype(np.uint64 if huge else np.int64)


def _join(parts: list[np.ndarray], dtype: DTypeLike) -> np.ndarray:
    if len(parts) == 1:
        return parts[0].astype(dtype, copy=False)
    return np.concatenate(parts or [np.zeros(0)], dtype=dtype, casting="unsafe")


def _sample_numbers(samples: ColumnData, num_samples: int | None) -> tuple[np.ndarray, int]:
    """The sample of each line, and the number of samples."""
    column = _read_within_limits([("samples", samples)])[0].as_ids()
    owners = column.values
    if isinstance(owners, Strings) or column.lengths is not None:
        raise TypeError(f"samples must hold one integer for each line; {_NUMBERING}")
    if column.present is not None:
        raise ValueError(f"samples has a missing value at line {column.present.argmin()}; drop such lines")
    if owners.min(initial=0) < 0:
        raise IndexError(f"samples holds {owners.min()} at line {owners.argmin()}; {_NUMBERING}")
    last = int(owners.max()) if len(owners) else -1
    count = last + 1 if num_samples is None else operator.index(num_samples)
    if count < 0:
        raise ValueError(f"num_samples must not be negative, got {count}")
    if last >= count:
        raise IndexError(f"samples holds {last} at line {owners.argmax()}, but num_samples is {count}")
    if count > MAX_BATCH:
        raise ValueError(f"{count:,} samples pass the limit of {MAX_BATCH:,}; {_NUMBERING}")
    return owners.astype(np.int64, copy=False), count


def _positions_of_runs(lengths: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The positions of the values of the runs `order`, one run after another."""
    if (lengths == 1).all():
        return order
    offsets = offsets_of(lengths[order])
    return np.repeat(offsets_of(lengths)[order] - offsets[:-1], lengths[order]) + np.arange(offsets[-1])
