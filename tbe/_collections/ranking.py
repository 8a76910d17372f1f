"""Ranking the rows of a table as they are stored."""

from __future__ import annotations

from jagged import JaggedTensor
from jagged import top_k as top_k_of_floats
from jagged._arguments import ArrayLike
from jagged.backend.dtypes import Array
from tbe._tables.store import Store


def top_k(
    store: Store,
    queries: ArrayLike,
    k: int,
    *,
    bias: ArrayLike | None = None,
    exclude: JaggedTensor | None = None,
    allow: ArrayLike | None = None,
    among: JaggedTensor | None = None,
    metric: str = "dot",
) -> tuple[Array, Array]:
    """`jagged.top_k` over the rows of a table that stand for an item."""
    if store.packed or store.encoder or allow is not None or among is not None or metric != "dot":
        raise NotImplementedError("so far only plain float tables are ranked, by inner product")
    return top_k_of_floats(queries, store.weights, k, bias=bias, exclude=exclude)
