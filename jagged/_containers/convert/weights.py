"""Finding each key's weights, and matching them with its ids."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from jagged._columns.column import Column, is_a, is_bagged
from jagged._columns.frames import ColumnData
from jagged._columns.messages import Doubt, brief, listed
from jagged._columns.sources import read_column
from jagged.backend.dtypes import MAX_BATCH

Weights = Mapping[str, ColumnData]  # by key: a column, or the name of one
Value = TypeVar("Value")


def by_key(argument: str, mapping: Mapping[str, Value] | None, keys: Collection[str]) -> Mapping[str, Value]:
    """An optional argument that may have an entry for each key."""
    if mapping is None:
        return {}
    if type(mapping) is not dict and not isinstance(mapping, Mapping):
        raise TypeError(f"{argument} must be a dict by key, got {type(mapping).__name__}")
    if unknown := mapping.keys() - keys:
        key = next(key for key in mapping if key in unknown)
        raise KeyError(
            f"{argument} has an entry for {brief(key)}, which is not among the keys {listed(keys)}"
        )
    return mapping


def read_weights(key: str, columns: Mapping[str, ColumnData], weights: Weights) -> Column | None:
    source = weights.get(key)
    if isinstance(source, str):
        if source not in columns:
            raise KeyError(f"weights names the column {brief(source)}, which is not among {listed(columns)}")
        return read_column(f"column {brief(source)}", columns[source], MAX_BATCH)
    if source is not None:
        return read_column(f"weights[{brief(key)}]", source, MAX_BATCH)
    if is_bagged(ids := columns[key]) and (source := ids.weights_or_none()) is not None:
        return replace(read_column(f"weights[{brief(key)}]", source), lengths=ids.lengths())
    return None


def aligned(weights: Column, ids: Column) -> np.ndarray:
    """A float32 weight for each id that is present. The weights of missing ids are dropped."""
    weights = weights.as_weights()
    if weights.samples != ids.samples:
        raise ValueError(f"{weights.label} has {weights.samples} samples, but {ids.label} has {ids.samples}")
    have, need = weights.entries_per_sample(), ids.entries_per_sample()
    if weights.present is None and ids.present is None and np.array_equal(have, need):
        return weights.array
    wanted = ids.values_per_sample() > 0  # what stands beside an empty bag does not matter
    if (unequal := (have != need) & wanted).any():
        sample = int(unequal.argmax())
        raise ValueError(
            f"{weights.label} has {have[sample]} weights at sample {sample}, "
            f"but {ids.label} has {need[sample]} ids"
        )
    spread = np.full(weights.entries, np.nan, np.float32)
    spread[slice(None) if weights.present is None else weights.present] = weights.array
    spread = spread[np.repeat(wanted, have)]
    if ids.present is not None:
        spread = spread[ids.present[np.repeat(wanted, need)]]
    if np.isnan(spread).any():
        sample = ids.sample_of_value(int(np.isnan(spread).argmax()))
        raise ValueError(f"{weights.label} lacks the weight of an id at sample {sample}; fill it in")
    return spread


def weight_doubts(weights: Column, ids: Column, values: np.ndarray) -> Iterator[Doubt]:
    """`values` are the weights, aligned."""
    if np.isinf(values).any():
        yield (
            weights.label,
            "holds a weight that is not finite (inf or -inf, or too large for float32), which makes pooled "
            "rows and their updates infinite or NaN; clip it, or take log1p of counts",
        )
    for column in (ids, weights):
        if not column.ordered and len(values) > 1 and (column.lengths is None or column.lengths.max() > 1):
            yield column.label, "holds a set, which has no order to match ids with weights by; use lists"


def order_doubts(labelled: Iterable[tuple[str, ColumnData]]) -> Iterator[Doubt]:
    """The pandas columns that pandas itself would line up otherwise than by position."""
    indexes = [(label, data.index) for label, data in labelled if is_a(data, "pandas", "Series", "DataFrame")]
    for label, index in indexes[1:]:
        first_label, first = indexes[0]
        if len(index) != len(first) or index.equals(first):
            continue
        # Beside other labels, such as a filter leaves, 0, 1, 2, ... only says that there are none.
        unlabelled = any(np.array_equal(one, np.arange(len(one))) for one in (first, index))
        if not unlabelled or (first.nlevels == index.nlevels and set(first) == set(index)):
            yield (
                label,
                f"has another index than {first_label}, and is matched with it by position; put it in the "
                "same order with .reindex, or pass .to_numpy() if the positions are right",
            )
