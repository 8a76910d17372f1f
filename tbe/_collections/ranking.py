"""Ranking the rows of a table as they are stored."""

from __future__ import annotations

from jagged import Encoder, IdMap, Vocabulary
from jagged._arguments import ArrayLike
from jagged._models.bags_of_ids import BagsLike
from jagged._models.top_k import Metric, float_format, rank
from jagged.backend.dtypes import Array
from tbe._tables.store import Store


def _rows_with_ids(encoder: Encoder | None, num_rows: int) -> range:
    """Row 0 of a Vocabulary or an IdMap is the unknown id's, and a map fills its other rows in order."""
    if isinstance(encoder, IdMap):
        return range(1, encoder.num_ids + 1)
    if isinstance(encoder, Vocabulary):
        return range(1, len(encoder))
    return range(num_rows if encoder is None else len(encoder))


def top_k(
    store: Store,
    queries: ArrayLike,
    k: int,
    *,
    bias: ArrayLike | None = None,
    exclude: BagsLike | None = None,
    allow: ArrayLike | None = None,
    among: BagsLike | None = None,
    metric: Metric = "dot",
) -> tuple[Array, Array]:
    """`jagged.top_k` over a table, with no float copy of it. `bias` and `allow` have an entry for each row.

    It never returns the unknown row, a row that has no id, or the padding row.
    """
    return rank(
        queries,
        store.weights,
        store.packed or float_format(store.weights),
        store.table.embedding_dim,
        k,
        eligible=_rows_with_ids(store.encoder, len(store.weights)),
        padding=store.table.padding_idx,
        bias=bias,
        exclude=exclude,
        allow=allow,
        among=among,
        metric=metric,
    )
