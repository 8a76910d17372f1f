"""Table-batched embeddings: many tables looked up, and trained, in one call."""

import importlib
from types import ModuleType

from tbe._bags import EmbeddingBagCollection
from tbe._checkpoint.collection import load
from tbe._functional import embedding_bag, embedding_bag_backward
from tbe._quantized.collections import QuantizedEmbeddingBagCollection, QuantizedEmbeddingCollection, quantize
from tbe._sequences import EmbeddingCollection
from tbe._tables.table import Table

__all__ = [
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "QuantizedEmbeddingBagCollection",
    "QuantizedEmbeddingCollection",
    "Table",
    "embedding_bag",
    "embedding_bag_backward",
    "load",
    "quantize",
]


def __getattr__(name: str) -> ModuleType:
    """Import a submodule that needs an optional library only when it is first used."""
    if name in ("distributed", "torch"):
        return importlib.import_module(f"tbe.{name}")
    raise AttributeError(f"module 'tbe' has no attribute {name!r}")
