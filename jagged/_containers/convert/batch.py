"""Columns, pairs and padded arrays as the arguments of a KeyedJaggedTensor."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jagged._columns.column import Column, is_bagged
from jagged._columns.sources import frame_columns, read_column
from jagged._columns.strings import Strings, offsets_of
from jagged.backend.dtypes import MAX_BATCH

Encoders = Mapping[str, Callable[[Any], Any]]
Arguments = dict[str, Any]


def from_columns(
    named: Sequence[tuple[Any, Any]], weights: Mapping[str, Any] | None, encoders: Encoders | None
) -> Arguments:
    """Every column is a key, but for those that `weights` names."""
    return assemble(*_read(named, weights, encoders))


def from_pairs(
    samples: Any, ids: Any, weights: Any, num_samples: int | None, encoders: Encoders | None
) -> Arguments:
    """Line i gives `ids[key][i]` to sample `samples[i]`."""
    owners = _sample_numbers(samples)
    last = int(owners.max()) if len(owners) else -1
    count = last + 1 if num_samples is None else operator.index(num_samples)
    if count < 0:
        raise ValueError(f"num_samples must not be negative, got {count}")
    if last >= count:
        raise IndexError(f"samples holds {last} at line {owners.argmax()}, but num_samples is {count}")
    if count > MAX_BATCH:
        raise ValueError(
            f"{count:,} samples pass the limit of {MAX_BATCH:,}; number them from 0, as pandas.factorize does"
        )
    owners = owners.astype(np.int64, copy=False)
    named = frame_columns(ids)
    if weights is not None and not isinstance(weights, Mapping):
        weights = {name: weights for name, _ in named if not isinstance(weights, str) or name != weights}
    keys, columns, sources = _read(named, weights, encoders)
    order = None if (owners[1:] >= owners[:-1]).all() else np.argsort(owners, kind="stable")
    grouped, grouped_weights = [], []
    for column, source in zip(columns, sources):
        if column.samples != len(owners):
            raise ValueError(f"{column.label} has {column.samples} lines, but samples has {len(owners)}")
        per_line = column.values_per_sample()
        picks = slice(None) if order is None else _gather(per_line, order)
        lengths = np.bincount(owners, per_line, count).astype(np.int64)
        grouped.append(Column(column.label, column.values[picks], lengths=lengths))
        weight = None
        if source is not None:
            weight = Column(source.label, _aligned(source, column)[picks], lengths=lengths)
        grouped_weights.append(weight)
    return assemble(keys, grouped, grouped_weights)


def from_padded(arrays: Any, padding_value: Any, weights: Mapping[str, Any] | None) -> Arguments:
    """Each row of each 2-D array is a bag, less the cells that equal `padding_value`."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"expected a dict of 2-D arrays, such as {{'key': ids}}, got {type(arrays).__name__}")
    if not isinstance(padding_value, int | float | np.integer | np.floating):
        raise TypeError(f"padding_value must be a number, got {padding_value!r}")
    keys, columns = checked_keys(list(arrays)), []
    for key, data in arrays.items():
        column = read_column(f"array {key!r}", data)
        if isinstance(column.values, Strings):
            raise TypeError(f"{column.label} holds strings; map them with hash_ids or a Vocabulary first")
        if column.lengths is None and column.samples:
            raise ValueError(f"{column.label} must be 2-D, with a row for each sample; it is 1-D")
        with np.errstate(over="ignore"):
            columns.append(column.keeping(column.values != padding_value).as_ids())
    return assemble(keys, columns, _read_weights(keys, arrays, weights))


def assemble(keys: list[str], columns: Sequence[Column], weights: Sequence[Column | None]) -> Arguments:
    """Join columns of numbers. If any has weights, those without get 1."""
    for column in columns:
        if column.samples != columns[0].samples:
            raise ValueError(
                f"{column.label} has {column.samples} samples, "
                f"but {columns[0].label} has {columns[0].samples}"
            )
    arguments = {
        "keys": keys,
        "values": _join([column.values for column in columns], _common_dtype(columns)),
        "lengths": _join([column.values_per_sample() for column in columns], np.int64),
    }
    if any(weight is not None for weight in weights):
        parts = [
            np.ones(len(column.values), np.float32) if weight is None else _aligned(weight, column)
            for column, weight in zip(columns, weights)
        ]
        arguments["weights"] = _join(parts, np.float32)
    return arguments


def checked_keys(names: list[Any]) -> list[str]:
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"column names must be strings, got {name!r}; rename the column")
    return names


def _by_key(argument: str, mapping: Mapping[str, Any] | None, keys: list[str]) -> Mapping[str, Any]:
    if mapping is None:
        return {}
    if not isinstance(mapping, Mapping):
        raise TypeError(f"{argument} must be a dict by key, got {type(mapping).__name__}")
    for key in mapping:
        if key not in keys:
            raise KeyError(f"{argument} has an entry for {key!r}, which is not among the keys {keys}")
    return mapping


def _read(
    named: Sequence[tuple[Any, Any]], weights: Mapping[str, Any] | None, encoders: Encoders | None
) -> tuple[list[str], list[Column], list[Column | None]]:
    """The keys, their ids and their weights."""
    by_name = dict(named)
    weights = _by_key("weights", weights, list(by_name))
    used = {source for source in weights.values() if isinstance(source, str)}
    keys = checked_keys([name for name, _ in named if name not in used])
    encoders = _by_key("encoders", encoders, keys)
    columns = [read_column(f"column {name!r}", data) for name, data in named if name not in used]
    # Lists declared as floats, with no ids beside them, are data rather than ids gone astray.
    if encoders or not all(column.declared and column.holds_floats() for column in columns):
        columns = [_encoded(key, column.as_ids(), encoders) for key, column in zip(keys, columns)]
    return keys, columns, _read_weights(keys, by_name, weights)


def _read_weights(
    keys: list[str], by_name: Mapping[str, Any], weights: Mapping[str, Any] | None
) -> list[Column | None]:
    weights = _by_key("weights", weights, keys)

    def read(key: str) -> Column | None:
        source, ids = weights.get(key), by_name[key]
        if isinstance(source, str):
            if source not in by_name:
                raise KeyError(f"weights names the column {source!r}, which is not among {list(by_name)}")
            return read_column(f"column {source!r}", by_name[source])
        if source is None and is_bagged(ids) and ids.weights_or_none() is not None:
            return replace(read_column(f"weights[{key!r}]", ids.weights_or_none()), lengths=ids.lengths())
        return None if source is None else read_column(f"weights[{key!r}]", source)

    return [read(key) for key in keys]


def _encoded(key: str, column: Column, encoders: Encoders) -> Column:
    if key in encoders and not callable(encoders[key]):
        raise TypeError(f"encoders[{key!r}] must be a Vocabulary or a function, got {encoders[key]!r}")
    if not len(column.values):
        return replace(column, values=np.zeros(0, np.int64)) if isinstance(column.values, Strings) else column
    if key not in encoders:
        if isinstance(column.values, Strings):
            raise TypeError(
                f"{column.label} holds strings, such as {column.values[0]!r}; map them to rows with "
                f"encoders={{{key!r}: Vocabulary(column)}} or with hash_ids, or leave the column out"
            )
        return column
    try:
        rows = np.asarray(encoders[key](column.values))
    except Exception as error:
        error.add_note(f"while encoding {column.label}")
        raise
    if rows.shape != (len(column.values),) or rows.dtype.kind not in "iu":
        raise ValueError(
            f"encoders[{key!r}] must return {len(column.values)} integers, "
            f"got {rows.dtype} of shape {rows.shape}"
        )
    return replace(column, values=rows)


def _aligned(weights: Column, ids: Column) -> np.ndarray:
    """A float32 weight for each id that is present. The weights of missing ids are dropped."""
    if isinstance(weights.values, Strings):
        raise TypeError(f"{weights.label} holds strings; weights must be numbers")
    if weights.samples != ids.samples:
        raise ValueError(f"{weights.label} has {weights.samples} samples, but {ids.label} has {ids.samples}")
    weights = weights.without_nan()
    with np.errstate(over="ignore"):
        values = weights.values.astype(np.float32, copy=False)
    have, need = weights.entries_per_sample(), ids.entries_per_sample()
    if weights.present is None and ids.present is None and np.array_equal(have, need):
        return values
    wanted = ids.values_per_sample() > 0  # what stands beside an empty bag does not matter
    if (unequal := (have != need) & wanted).any():
        sample = int(unequal.argmax())
        raise ValueError(
            f"{weights.label} has {have[sample]} weights at sample {sample}, "
            f"but {ids.label} has {need[sample]} ids"
        )
    spread = np.full(weights.entries, np.nan, np.float32)
    spread[slice(None) if weights.present is None else weights.present] = values
    spread = spread[np.repeat(wanted, have)]
    if ids.present is not None:
        spread = spread[ids.present[np.repeat(wanted, need)]]
    if np.isnan(spread).any():
        sample = ids.sample_of_value(int(np.isnan(spread).argmax()))
        raise ValueError(f"{weights.label} lacks the weight of an id at sample {sample}; fill it in")
    return spread


def _common_dtype(columns: Sequence[Column]) -> np.dtype:
    """A dtype that holds every value exactly. NumPy would join uint64 and int64 as float64."""
    filled = [column for column in columns if len(column.values)] or columns
    dtype = np.result_type(*{column.values.dtype for column in filled} or {np.int64})
    if dtype.kind != "f" or all(column.holds_floats() for column in filled):
        return dtype
    huge = [column for column in filled if column.values.max(initial=0) >= 2**63]
    negative = [column for column in filled if column.values.min(initial=0) < 0]
    if huge and negative:
        raise OverflowError(
            f"{huge[0].label} holds {huge[0].values.max()} and {negative[0].label} holds "
            f"{negative[0].values.min()}; no integer type holds both, so map one to rows with an encoder"
        )
    return np.dtype(np.uint64 if huge else np.int64)


def _join(parts: list[np.ndarray], dtype: Any) -> np.ndarray:
    if len(parts) == 1:
        return parts[0].astype(dtype, copy=False)
    return np.concatenate(parts or [np.zeros(0)], dtype=dtype, casting="unsafe")


def _sample_numbers(samples: Any) -> np.ndarray:
    column = read_column("samples", samples).as_ids()
    advice = "number the samples from 0, as pandas.factorize or numpy.unique(return_inverse=True) does"
    if isinstance(column.values, Strings) or column.lengths is not None:
        raise TypeError(f"samples must hold one integer for each line; {advice}")
    if column.present is not None:
        raise ValueError(f"samples has a missing value at line {column.present.argmin()}; drop such lines")
    if column.values.min(initial=0) < 0:
        raise IndexError(f"samples holds {column.values.min()} at line {column.values.argmin()}; {advice}")
    return column.values


def _gather(lengths: np.ndarray, order: np.ndarray) -> np.ndarray:
    """The positions of the values of runs `order`, one run after another."""
    if (lengths == 1).all():
        return order
    offsets = offsets_of(lengths[order])
    return np.repeat(offsets_of(lengths)[order] - offsets[:-1], lengths[order]) + np.arange(offsets[-1])
