"""Table-batched embeddings: many tables looked up, and trained, in one call."""

from tbe._bags import EmbeddingBagCollection
from tbe._functional import embedding_bag, embedding_bag_backward
from tbe._sequences import EmbeddingCollection
from tbe._table import Table

__all__ = [
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Table",
    "embedding_bag",
    "embedding_bag_backward",
]
