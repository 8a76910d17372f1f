"""The lookups of a collection. Trainable and quantized ones take the same methods from here."""

from collections.abc import Iterable, Mapping
from typing import overload

from jagged import JaggedTensor, KeyedTensor
from jagged._arguments import ArrayLike
from jagged._containers.view import BatchLike
from jagged.backend.devices import follows_data
from jagged.backend.dtypes import Array
from tbe._collections.base import Collection


@follows_data
def pool(self: Collection, batch: BatchLike, *, features: Iterable[str] | None = None) -> KeyedTensor:
    """One row per sample: each feature's pooled bag, side by side in declared order.

    A feature that feeds two tables is keyed `feature@table`. Keys that no table reads are ignored.
    With `features`, only those are looked up, and the batch needs no others.
    """
    return self._engine.pool(batch, features)


@follows_data
def gather(
    self: Collection, batch: BatchLike, *, features: Iterable[str] | None = None
) -> dict[str, JaggedTensor]:
    """For each feature, or each of `features`, one row per id, in the bags of the batch."""
    return self._engine.gather(batch, features)


@overload
def scores(self: Collection, batch: BatchLike, queries: Mapping[str, ArrayLike]) -> dict[str, Array]: ...


@overload
def scores(self: Collection, batch: BatchLike, queries: ArrayLike | KeyedTensor) -> Array: ...


@follows_data
def scores(
    self: Collection, batch: BatchLike, queries: ArrayLike | KeyedTensor | Mapping[str, ArrayLike]
) -> Array | dict[str, Array]:
    """One float32 per id: its row, dotted with its sample's query. Padding scores 0; weights play no part.

    A dict of `(samples, dim)` queries by output gives a dict of flat scores. An array shaped like the
    pooled output gives one score for each of `batch.values()`: the sum over the tables that its feature
    feeds, or 0 if none. The features must pool by sum. No row is copied out.
    """
    return self._engine.scores(batch, queries)
