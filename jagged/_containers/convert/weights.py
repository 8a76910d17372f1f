"""Finding each key's weights, and matching them with its ids."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

import numpy as np

from jagged._columns.column import Column, is_bagged
from jagged._columns.frames import ColumnData, Columns
from jagged._columns.messages import brief, listed
from jagged._columns.sources import read_column

Weights = Mapping[str, ColumnData]  # by key: a column, or the name of one
Sources = dict[str, tuple[str, ColumnData]]  # by key: a label for messages, and the column
Value = TypeVar("Value")


def by_key(argument: str, mapping: Mapping[str, Value] | None, keys: Columns) -> Mapping[str, Value]:
    """An optional argument that may have an entry for each key."""
    if mapping is None:
        return {}
    if type(mapping) is not dict and not isinstance(mapping, Mapping):
        raise TypeError(f"{argument} must be a dict by key, got {type(mapping).__name__}")
    for key in mapping:
        if key not in keys:
            raise KeyError(
                f"{argument} has an entry for {brief(key)}, which is not among the keys {listed(keys)}"
            )
    return mapping


def weight_sources(frame: Columns, weights: Weights) -> Sources:
    """The columns that `weights` gives or names, unread."""
    sources = {}
    for key, source in weights.items():
        if isinstance(source, str):
            if source not in frame:
                raise KeyError(
                    f"weights names the column {brief(source)}, which is not among {listed(frame)}"
                )
            sources[key] = f"column {brief(source)}", frame[source]
        elif source is not None:
            sources[key] = f"weights[{brief(key)}]", source
    return sources


def read_weights(key: str, frame: Columns, sources: Sources) -> Column | None:
    """A key's weights: those given for it, or else those that its JaggedTensor brings along."""
    if key in sources:
        return read_column(*sources[key])
    ids = frame[key]
    if is_bagged(ids) and (own := ids.weights_or_none()) is not None:
        return replace(read_column(f"weights[{brief(key)}]", own), lengths=ids.lengths())
    return None


def aligned(weights: Column, ids: Column) -> np.ndarray:
    """A finite float32 weight for each id that is present. The weights of missing ids are dropped."""
    for column in (ids, weights):
        if not column.ordered:
            raise ValueError(f"{column.label} holds a set, which has no order to match weights by; use lists")
    values = _matched(weights.as_weights(), ids)
    if not (finite := np.isfinite(values)).all():
        index = int(finite.argmin())
        sample = ids.sample_of_value(index)
        if np.isnan(values[index]):
            raise ValueError(f"{weights.label} lacks the weight of an id at sample {sample}; fill it in")
        raise ValueError(
            f"{weights.label} holds a weight that is not finite in float32 at sample {sample}; "
            "clip it, or take log1p of counts"
        )
    return values


def _matched(weights: Column, ids: Column) -> np.ndarray:
    """The weight that stands beside each id, or NaN if that is missing."""
    if weights.samples != ids.samples:
        raise ValueError(f"{weights.label} has {weights.samples} samples, but {ids.label} has {ids.samples}")
    have = weights.entries_per_sample()
    need = ids.entries_per_sample()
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
    return spread if ids.present is None else spread[ids.present[np.repeat(wanted, need)]]
