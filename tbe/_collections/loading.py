"""From a checkpoint to a collection of the kind that was saved."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from jagged._storage.files import FilePath
from jagged.backend.devices import CPU, get_device
from optim import Optimizer
from tbe._checkpoint import collection, folder
from tbe._checkpoint.optimizers import checked_classes
from tbe._collections.quantized import QuantizedEmbeddingBagCollection, QuantizedEmbeddingCollection
from tbe._collections.trainable import EmbeddingBagCollection, EmbeddingCollection

AnyCollection: TypeAlias = (
    EmbeddingBagCollection
    | EmbeddingCollection
    | QuantizedEmbeddingBagCollection
    | QuantizedEmbeddingCollection
)


def load(
    path: FilePath,
    *,
    device: str = "cpu",
    mmap_mode: Literal["r", "c"] | None = None,
    optimizers: Iterable[type[Optimizer]] = (),
) -> AnyCollection:
    """The collection that `save` wrote, of the same kind and ready to resume. A damaged file is refused.

    `mmap_mode="r"` leaves the tables in the file, read-only; `"c"` lets them train, in private copies
    of the pages that change. Mapped rows are verified only when they are saved or copied. `optimizers`
    lists the user-written classes that the file uses: nothing that a file names is ever imported. The folder
    of a sharded collection loads too, without MPI.

    >>> import pathlib, tempfile, numpy as np
    >>> from tbe import Table
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "model.safetensors")
    ...     EmbeddingBagCollection([Table("items", 2, 2, init=np.eye(2))]).save(path)
    ...     load(path).weights("items").tolist()
    [[1.0, 0.0], [0.0, 1.0]]
    """
    home = get_device(device)
    classes = checked_classes(optimizers)
    if mmap_mode not in (None, "r", "c"):
        raise ValueError(f"mmap_mode must be None, 'r' or 'c', got {mmap_mode!r}")
    if mmap_mode is not None and home is not CPU:
        raise ValueError(
            f"a mapped file stays on the host: use device='cpu', or mmap_mode=None for {device!r}"
        )

    if os.path.isdir(path):
        if mmap_mode is not None:
            raise ValueError(f"{path} is a folder of shards, which cannot be mapped; load it and save a file")
        contents = folder.load_whole(path, home, classes)
    else:
        contents = collection.read(path, home, mmap_mode, classes)
    if next(iter(contents.stores.values())).packed is None:
        return (EmbeddingBagCollection if contents.pooled else EmbeddingCollection)._around(contents, home)
    cls = QuantizedEmbeddingBagCollection if contents.pooled else QuantizedEmbeddingCollection
    return cls._around(contents, home)


def load_arrays(path: FilePath) -> dict[str, Any]:
    """The `arrays` of a saved file or sharded folder, on the host and verified. No table is read.

    A `JaggedTensor` or an optimizer's `State` comes back as one, and all else as NumPy arrays.
    """
    return folder.load_arrays(path) if os.path.isdir(path) else collection.load_arrays(path)
