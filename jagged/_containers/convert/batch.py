"""Columns, pairs and padded arrays as the arguments of a KeyedJaggedTensor."""

import operator
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jagged._columns.arrow import STORED_INDEX
from jagged._columns.column import Column, is_bagged
from jagged._columns.frames import ColumnData, Frame, frame_columns
from jagged._columns.messages import Doubt, brief, check_room, tell
from jagged._columns.sources import read_column
from jagged._columns.strings import Strings, offsets_of
from jagged._containers.convert.encoding import Encoders, encoded
from jagged._containers.convert.short import from_short_lists
from jagged._containers.convert.weights import (
    Weights,
    aligned,
    by_key,
    order_doubts,
    read_weights,
    weight_doubts,
)
from jagged._containers.marks import Mark, mark_of_encoder
from jagged.backend.dtypes import INT64, MAX_BATCH

Arguments = dict[str, Any]
Named = Sequence[tuple[str, ColumnData]]

_NUMBERING = "number the samples from 0, as pandas.factorize or numpy.unique(return_inverse=True) does"


def from_columns(named: Named, weights: Weights | None, encoders: Encoders | None) -> Arguments:
    """Every column is a key, but for those that `weights` names."""
    marks = _marks_of(named, encoders)
    if weights is None and (arguments := from_short_lists(named, encoders)):
        return arguments | {"marks": marks}
    return assemble(*_read(named, weights, encoders)) | {"marks": marks}


def _marks_of(named: Named, encoders: Encoders | None) -> dict[str, Mark]:
    """The marks of the columns that hold rows, or will once they are encoded."""
    marks = {}
    for key, data in named:
        mark = getattr(data, "_mark", None) if type(data) is not list and is_bagged(data) else None
        if isinstance(encoders, Mapping) and key in encoders:
            if mark is not None:
                raise ValueError(
                    f"column {brief(key)} holds rows that were encoded already; encode raw ids only once"
                )
            mark = mark_of_encoder(encoders[key])
        if mark is not None:
            marks[key] = mark
    return marks


def from_pairs(
    samples: ColumnData,
    ids: Frame,
    weights: Weights | ColumnData,
    num_samples: int | None,
    encoders: Encoders | None,
) -> Arguments:
    """Line i gives `ids[key][i]` to sample `samples[i]`."""
    owners, count = _sample_numbers(samples, num_samples)
    named = frame_columns(ids)
    marks = _marks_of(named, encoders)
    if weights is not None and not isinstance(weights, Mapping):
        weights = {name: weights for name, _ in named if not isinstance(weights, str) or name != weights}
    keys, columns, sources, doubts = _read(named, weights, encoders, count)
    doubts += order_doubts(
        [*((f"column {brief(name)}", data) for name, data in named[:1]), ("samples", samples)]
    )
    order = None if (owners[1:] >= owners[:-1]).all() else np.argsort(owners, kind="stable")
    grouped, grouped_weights = [], []
    for column, source in zip(columns, sources):
        if column.samples != len(owners):
            raise ValueError(f"{column.label} has {column.samples} lines, but samples has {len(owners)}")
        per_line = column.values_per_sample()
        picks = slice(None) if order is None else _gather(per_line, order)
        lengths = np.zeros(count, np.int64)
        np.add.at(lengths, owners, per_line.astype(np.int64, copy=False))
        grouped.append(Column(column.label, column.values[picks], lengths=lengths, ordered=column.ordered))
        weight = None
        if source is not None:
            weight = Column(source.label, aligned(source, column)[picks], lengths=lengths)
        grouped_weights.append(weight)
    return assemble(keys, grouped, grouped_weights, doubts) | {"marks": marks}


def from_padded(arrays: Mapping[str, ColumnData], padding_value: float, weights: Weights | None) -> Arguments:
    """Each row of each 2-D array is a bag, less the cells that equal `padding_value`."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"expected a dict of 2-D arrays, such as {{'key': ids}}, got {type(arrays).__name__}")
    if not isinstance(padding_value, int | float | np.integer | np.floating):
        raise TypeError(f"padding_value must be a number, got {brief(padding_value)}")
    keys, columns = checked_keys(list(arrays)), []
    weights = by_key("weights", weights, keys)
    for column in _read_within_limits(
        [(f"array {brief(key)}", data) for key, data in arrays.items()], padding_value
    ):
        if column.lengths is None and column.samples and not isinstance(column.values, Strings):
            raise ValueError(f"{column.label} must be 2-D, with a row for each sample; it is 1-D")
        if not isinstance(column.values, Strings):
            with np.errstate(over="ignore"):
                column = column.keeping(column.array != padding_value).as_ids()
        if isinstance(column.values, Strings):
            raise TypeError(f"{column.label} holds strings; map them with hash_ids or a Vocabulary first")
        columns.append(column)
    doubts = [
        doubt
        for key, source in weights.items()
        for doubt in order_doubts([(f"array {brief(key)}", arrays[key]), (f"weights[{brief(key)}]", source)])
    ]
    return assemble(keys, columns, [read_weights(key, arrays, weights) for key in keys], doubts) | {
        "marks": _marks_of(list(arrays.items()), None)
    }


def assemble(
    keys: list[str], columns: Sequence[Column], weights: Sequence[Column | None], doubts: Iterable[Doubt] = ()
) -> Arguments:
    """Join columns of numbers, and warn of `doubts`. If any has weights, those without get 1."""
    check_samples([(column.label, column.samples) for column in columns])
    check_room("the columns", sum(len(column.values) for column in columns))
    doubts = list(doubts)
    arguments = {
        "keys": keys,
        "values": _join([column.array for column in columns], _common_dtype(columns)),
        "lengths": _join([column.values_per_sample() for column in columns], np.int64),
    }
    if any(weights):
        parts = []
        for column, weight in zip(columns, weights):
            parts.append(aligned(weight, column) if weight else np.ones(len(column.values), np.float32))
            doubts += weight_doubts(weight, column, parts[-1]) if weight else ()
        arguments["weights"] = _join(parts, np.float32)
    tell(doubts)
    return arguments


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
        check_room(label, count, MAX_BATCH - position * count, "bags")


def _read_within_limits(labelled: Named, padding: float | None = None) -> list[Column]:
    """Views, runs and sparse columns can be far larger than their memory, so sizes are checked first."""
    bags = cells = MAX_BATCH
    for label, data in labelled:
        if is_bagged(data):
            samples, size = len(data.lengths()), len(data.values())
        else:
            samples = len(data) if _is_sized(data) else 0
            size = data.size if isinstance(data, np.ndarray) else 0
        check_room(label, samples, bags, "bags")
        if size > cells and padding is not None and isinstance(data, np.ndarray):
            blocks = np.array_split(data, min(samples, size >> 24) or 1)
            size = sum(int(np.count_nonzero(block != padding)) for block in blocks)
        check_room(label, size, cells)
        bags, cells = bags - samples, cells - size
    columns, room = [], MAX_BATCH
    for label, data in labelled:
        columns.append(read_column(label, data, room))
        room -= len(columns[-1].values) if padding is None else 0
    return columns


def _is_sized(data: ColumnData) -> bool:
    """Scalars in arrays, and sparse matrices, have a `len` that raises."""
    return hasattr(data, "__len__") and getattr(data, "ndim", 1) > 0 and not hasattr(data, "nnz")


def _read(
    named: Named, weights: Weights | None, encoders: Encoders | None, samples: int = 0
) -> tuple[list[str], list[Column], list[Column | None], list[Doubt]]:
    """The keys, their ids, their weights and what to warn of. Each key is to have `samples` bags."""
    by_name = dict(named)
    weights = by_key("weights", weights, by_name)
    used = {source for source in weights.values() if isinstance(source, str)}
    keys = checked_keys([name for name, _ in named if name not in used])
    weights, encoders = by_key("weights", weights or None, keys), by_key("encoders", encoders, keys)
    if len(keys) * samples > MAX_BATCH:
        raise ValueError(
            f"{len(keys):,} keys of {samples:,} samples pass the limit of {MAX_BATCH:,} bags; {_NUMBERING}"
        )
    labelled = [(f"column {brief(name)}", data) for name, data in named if name not in used]
    columns = _read_within_limits(labelled)
    sources = [read_weights(key, by_name, weights) for key in keys]
    # Lists declared as floats, with no ids beside them, are data rather than ids gone astray.
    if encoders or not all(column.declared and column.holds_floats() for column in columns):
        columns = [encoded(key, column, encoders) for key, column in zip(keys, columns)]
    doubts: list[Doubt] = [(column.label, column.doubt) for column in columns if column.doubt]
    for key, source in zip(keys, sources):
        if source and (given := weights.get(key)) is not None:
            labelled.append((source.label, by_name[given] if isinstance(given, str) else given))
        if STORED_INDEX.fullmatch(key):
            doubts.append(
                (f"column {brief(key)}", "is the index that pandas stored, and no feature; drop it")
            )
    doubts += order_doubts(pair for pair in labelled if type(pair[1]) is not list)
    if len(by_name) < len(named):
        twice = "has the same name as another, and the name stands for the last; rename or drop one"
        counts = Counter(name for name, _ in named)
        doubts += [(f"column {brief(name)}", twice) for name, count in counts.items() if count > 1]
    return keys, columns, sources, doubts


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


def _gather(lengths: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The positions of the values of runs `order`, one run after another."""
    if (lengths == 1).all():
        return order
    offsets = offsets_of(lengths[order])
    return np.repeat(offsets_of(lengths)[order] - offsets[:-1], lengths[order]) + np.arange(offsets[-1])
