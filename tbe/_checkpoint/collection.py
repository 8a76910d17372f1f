"""What a checkpoint holds, and how it becomes a collection again."""

import dataclasses
import json
from collections.abc import Sequence

import numpy as np

from jagged._storage.tensor_file import FilePath, TensorFile, open_tensors, write_tensors
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, Array, dtype_named
from jagged.backend.runtime.memory import require_memory
from optim import Optimizer
from tbe._checkpoint.description import (
    Description,
    Json,
    describe,
    named_tensors,
    restore,
    state_name,
    weight_name,
)
from tbe._tables.quantized import Quantized
from tbe._tables.store import Contents, Store
from tbe._tables.table import Table

_FORMAT, _VERSION = "jagged-tbe collection", 1
_KINDS = {
    "pooled": (True, False),
    "unpooled": (False, False),
    "quantized pooled": (True, True),
    "quantized unpooled": (False, True),
}


def save(contents: Contents, path: FilePath) -> None:
    stores = contents.stores
    tables, optimizers = [s.table for s in stores], [s.optimizer for s in stores]
    description = describe(Description(tables, optimizers, contents.settings, contents.step, contents.lags))
    facts, tensors = (contents.pooled, stores[0].packed is not None), dict[str, Array]()
    description["kind"] = next(kind for kind in _KINDS if _KINDS[kind] == facts)
    for store, record in zip(stores, description["tables"]):
        if store.packed is not None:
            record["quantized"] = {"bits": store.packed.bits, "parameters": store.packed.parameters}
        tensors |= named_tensors(store.table.name, store.weights, store.state)
    metadata = {"format": _FORMAT, "version": str(_VERSION), "collection": json.dumps(description)}
    write_tensors(path, tensors, metadata)


def _outline(
    file: TensorFile, record: Json, table: Table, optimizer: Optimizer | None, trainable: bool
) -> Store:
    """A store that holds the names of its tensors in place of them, once they are known to fit."""
    name, rows, dim = table.name, table.num_embeddings, table.embedding_dim
    if (table.trainable and not trainable) or ("quantized" in record) == trainable:
        raise ValueError(f"table {name!r} contradicts the collection on how it is trained")
    if not trainable:
        packed = Quantized.of(dim, **record["quantized"])
        file.require(weight_name(name), np.uint8, (rows, packed.row_bytes(dim)))
        return Store(table, weight_name(name), packed=packed)
    file.require(weight_name(name), dtype_named(table.dtype), (rows, dim))
    layout = {} if optimizer is None else optimizer.state
    for key, kind in layout.items():
        file.require(state_name(name, key), FLOAT32, kind.shape(rows, dim))
    return Store(table, weight_name(name), optimizer, {key: state_name(name, key) for key in layout})


def read(path: FilePath, home: Device, mmap_mode: str | None, classes: Sequence[type[Optimizer]]) -> Contents:
    with open_tensors(path, _FORMAT, _VERSION) as file:
        description = json.loads(file.metadata["collection"])
        if description["kind"] not in _KINDS:
            raise ValueError(f"it holds a collection of the unknown kind {description['kind']!r}")
        pooled, quantized = _KINDS[description["kind"]]
        tables, optimizers, settings, step, lags = restore(description, classes)
        outlines = [_outline(file, *t, not quantized) for t in zip(description["tables"], tables, optimizers)]
        if stray := set(file.entries) - {name for o in outlines for name in (o.weights, *o.state.values())}:
            raise ValueError(f"the tensors {sorted(stray)} belong to no table")
        if home is CPU and mmap_mode is None:
            require_memory(file.occupied_bytes, f"loading {path} without mmap_mode='r' or 'c'")

        def tensor(name: str) -> Array:
            return file.read(name, home) if mmap_mode is None else file.map(name, mmap_mode)

        stores = [
            dataclasses.replace(
                o, weights=tensor(o.weights), state={k: tensor(n) for k, n in o.state.items()}
            )
            for o in outlines
        ]
    return Contents(stores, pooled, settings, step, lags)
