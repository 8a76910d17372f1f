"""A collection as one file."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jagged._storage.files import FilePath
from jagged._storage.tensor_file import TensorFile, open_tensors, write_tensors
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, Array, dtype_named
from jagged.backend.runtime.memory import require_memory
from optim import Optimizer
from tbe._checkpoint.arrays import kept_arrays, read_arrays
from tbe._checkpoint.contents import (
    Record,
    extra_names,
    from_json,
    read_encoders,
    state_name,
    store_tensors,
    weight_name,
)
from tbe._tables.initial import starts_at_zero
from tbe._tables.store import Contents, Store

_FORMAT = "jagged-tbe collection"
_VERSION = 2


def write(path: FilePath, contents: Contents, record: Record, extras: Mapping[str, Array]) -> None:
    """Write the tables of `contents`, and what `to_json` gave for them."""
    tensors = dict(extras)
    for store in contents.stores.values():
        tensors |= store_tensors(store)
    metadata = {"format": _FORMAT, "version": str(_VERSION), "collection": json.dumps(record)}
    write_tensors(path, tensors, metadata)


def _required_tensors(file: TensorFile, store: Store) -> list[str]:
    """Check that the file's tensors fit a table, and return their names: its rows', then its state's."""
    table = store.table
    names = [weight_name(table.name)]
    shape = table.num_embeddings, table.embedding_dim
    if store.packed is None:
        file.require(names[0], dtype_named(table.dtype), shape)
    else:
        file.require(names[0], np.uint8, (shape[0], store.packed.row_bytes(table.embedding_dim)))
    if store.optimizer is not None:
        for key, kind in store.optimizer.state.items():
            names.append(state_name(table.name, key))
            file.require(names[-1], FLOAT32, kind.shape(*shape))
    return names


def _filled(file: TensorFile, store: Store, names: list[str], device: Device, mmap_mode: str | None) -> Store:
    if mmap_mode is None:
        weights, *state = (file.read(name, device, sparse=starts_at_zero(store.table)) for name in names)
    else:
        weights, *state = (file.map(name, mmap_mode) for name in names)
    keys = () if store.optimizer is None else store.optimizer.state
    return dataclasses.replace(store, weights=weights, state=dict(zip(keys, state)))


def read(
    path: FilePath, device: Device, mmap_mode: str | None, classes: Sequence[type[Optimizer]]
) -> Contents:
    mapped = mmap_mode is not None
    with open_tensors(path, _FORMAT, _VERSION) as file:
        record = json.loads(file.metadata["collection"])
        if device is CPU and not mapped:
            require_memory(file.occupied_bytes, f"loading {path} without mmap_mode='r' or 'c'")
        contents = from_json(record, classes, read_encoders(file, record, mapped))
        names = [_required_tensors(file, store) for store in contents.stores.values()]
        if stray := file.entries.keys() - extra_names(file, record).union(*names):
            raise ValueError(f"the tensors {sorted(stray)} belong to no table")
        contents.arrays = kept_arrays(file, mapped)
        return contents.with_stores(
            _filled(file, store, own, device, mmap_mode)
            for store, own in zip(contents.stores.values(), names)
        )


def load_arrays(path: FilePath) -> dict[str, Any]:
    with open_tensors(path, _FORMAT, _VERSION) as file:
        return read_arrays(file)
