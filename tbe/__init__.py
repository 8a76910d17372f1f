"""Table-batched embeddings: many tables looked up, and trained, in one call.

Describe tables with `Table`, and train them in an `EmbeddingBagCollection`, or unpooled in an
`EmbeddingCollection`. `quantize` and `load` make collections for serving. `tbe.distributed` shards
tables over MPI, and `tbe.torch` puts them in PyTorch models.

In signatures, `BatchLike` is a `KeyedJaggedTensor` or a dict of ids by feature, and `GradientLike` is an
array, a `KeyedTensor` or a dict by output. A returned array is NumPy's on the CPU, and CuPy's on a GPU.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tbe._collections.functional import embedding_bag, embedding_bag_backward
from tbe._collections.gradient_check import check_gradient
from tbe._collections.gradients import Gradients
from tbe._collections.loading import load, load_arrays
from tbe._collections.quantized import QuantizedEmbeddingBagCollection, QuantizedEmbeddingCollection, quantize
from tbe._collections.trainable import EmbeddingBagCollection, EmbeddingCollection
from tbe._tables.table import Table

__version__ = "0.3.0"

__all__ = [
    "EmbeddingBagCollection",
    "EmbeddingCollection",
    "Gradients",
    "QuantizedEmbeddingBagCollection",
    "QuantizedEmbeddingCollection",
    "Table",
    "check_gradient",
    "embedding_bag",
    "embedding_bag_backward",
    "load",
    "load_arrays",
    "quantize",
]


if TYPE_CHECKING:  # a type checker must not see `__getattr__`, or it would accept any name
    from tbe import distributed as distributed
    from tbe import reference as reference
    from tbe import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        """Import these submodules when they are first used, since two of them need optional libraries."""
        if name in ("distributed", "reference", "torch"):
            return importlib.import_module(f"tbe.{name}")
        raise AttributeError(f"module 'tbe' has no attribute {name!r}")
