"""What a checkpoint holds, and how it becomes a collection again."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from jagged import Encoder
from jagged._arguments import ArrayLike, as_array
from jagged._ids.embedded import encoder_tensors, restore_encoder
from jagged._storage.files import FilePath
from jagged._storage.tensor_file import TensorFile, namespaced, open_tensors, write_tensors
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, Array, dtype_named
from jagged.backend.runtime.memory import require_memory
from optim import Optimizer
from tbe._checkpoint.description import (
    Description,
    Json,
    describe,
    named_tensors,
    numbered,
    restore,
    state_name,
    weight_name,
)
from tbe._tables.encoders import require_room
from tbe._tables.initial import starts_at_zero
from tbe._tables.quantized import Quantized
from tbe._tables.store import Contents, Store, by_name
from tbe._tables.table import Table

_FORMAT, _VERSION = "jagged-tbe collection", 2
_ARRAYS = "array"
_KINDS = {
    "pooled": (True, False),
    "unpooled": (False, False),
    "quantized pooled": (True, True),
    "quantized unpooled": (False, True),
}


def _own_tensors(arrays: Mapping[str, ArrayLike] | None) -> dict[str, Array]:
    if arrays is None:
        return {}
    if not isinstance(arrays, Mapping):
        raise TypeError(f"arrays must be a dict of arrays by name, got {type(arrays).__name__}")
    for name in arrays:
        if not isinstance(name, str):
            raise TypeError(f"the names of arrays must be strings, got {name!r}")
    return namespaced(_ARRAYS, {name: as_array(array, f"arrays[{name!r}]") for name, array in arrays.items()})


def save(contents: Contents, path: FilePath, arrays: Mapping[str, ArrayLike] | None = None) -> None:
    stores, tensors = list(contents.stores.values()), _own_tensors(arrays)
    tables, optimizers = [s.table for s in stores], [s.optimizer for s in stores]
    lags = {
        n: contents.step - taken
        for n, taken in contents.steps_by_table.items()
        if taken != contents.step and contents.stores[n].optimizer is not None
    }
    description = describe(Description(tables, optimizers, contents.settings, contents.step, lags))
    facts, numbers = (contents.pooled, stores[0].packed is not None), dict[int, int]()
    description["encoders"] = []
    description["kind"] = next(kind for kind in _KINDS if _KINDS[kind] == facts)
    for store, record in zip(stores, description["tables"]):
        if store.packed is not None:
            record["quantized"] = {"bits": store.packed.bits, "parameters": store.packed.parameters}
        tensors |= named_tensors(store.table.name, store.weights, store.state)
        if store.encoder is not None and id(store.encoder) not in numbers:
            about, parts = encoder_tensors(store.encoder)
            tensors |= namespaced(f"encoder{len(numbers)}", parts)
            numbers[id(store.encoder)] = len(numbers)
            description["encoders"].append(about)
        record["encoder"] = numbers.get(id(store.encoder))
    metadata = {"format": _FORMAT, "version": str(_VERSION), "collection": json.dumps(description)}
    write_tensors(path, tensors, metadata)


def _packing(record: Json, table: Table, quantized: bool) -> Quantized | None:
    if (table.trainable and quantized) or ("quantized" in record) != quantized:
        raise ValueError(f"table {table.name!r} contradicts the collection on how it is trained")
    return Quantized.of(table.embedding_dim, **record["quantized"]) if quantized else None


def _required(
    file: TensorFile, table: Table, optimizer: Optimizer | None, packed: Quantized | None
) -> dict[str, str]:
    """Check that a table's tensors fit it, and give the name of each state's."""
    name, rows, dim = table.name, table.num_embeddings, table.embedding_dim
    if packed is None:
        file.require(weight_name(name), dtype_named(table.dtype), (rows, dim))
    else:
        file.require(weight_name(name), np.uint8, (rows, packed.row_bytes(dim)))
    layout = {} if optimizer is None else optimizer.state
    for key, kind in layout.items():
        file.require(state_name(name, key), FLOAT32, kind.shape(rows, dim))
    return {key: state_name(name, key) for key in layout}


def _encoder(file: TensorFile, record: Json, names: dict[str, str], mapped: bool) -> Encoder:
    """A mapped one is read-only in either mode: an IdMap copies what it is about to change."""
    return restore_encoder(
        record, lambda name: file.map(names[name], "r") if mapped else file.read(names[name])
    )


def read(path: FilePath, home: Device, mmap_mode: str | None, classes: Sequence[type[Optimizer]]) -> Contents:
    with open_tensors(path, _FORMAT, _VERSION) as file:
        description = json.loads(file.metadata["collection"])
        if description["kind"] not in _KINDS:
            raise ValueError(f"it holds a collection of the unknown kind {description['kind']!r}")
        pooled, quantized = _KINDS[description["kind"]]
        tables, optimizers, settings, step, lags = restore(description, classes)
        records, described = description["tables"], description.get("encoders", [])
        packings = [_packing(record, table, quantized) for record, table in zip(records, tables)]
        states = [_required(file, *about) for about in zip(tables, optimizers, packings)]
        parts = [file.namespace(f"encoder{number}") for number in range(len(described))]
        claimed = {weight_name(table.name) for table in tables}
        claimed.update(*(names.values() for names in (*states, *parts, file.namespace(_ARRAYS))))
        if stray := set(file.entries) - claimed:
            raise ValueError(f"the tensors {sorted(stray)} belong to no table")
        if home is CPU and mmap_mode is None:
            require_memory(file.occupied_bytes, f"loading {path} without mmap_mode='r' or 'c'")

        distinct = [_encoder(file, *pair, mmap_mode is not None) for pair in zip(described, parts)]
        encoders = [numbered(distinct, record.get("encoder"), "encoder") for record in records]
        for table, encoder in zip(tables, encoders):
            if encoder is not None:
                require_room(table, encoder)

        def tensor(table: Table, name: str) -> Array:
            return (
                file.read(name, home, sparse=starts_at_zero(table))
                if mmap_mode is None
                else file.map(name, mmap_mode)
            )

        stores = []
        for table, optimizer, names, packed, encoder in zip(tables, optimizers, states, packings, encoders):
            weights, state = (
                tensor(table, weight_name(table.name)),
                {key: tensor(table, names[key]) for key in names},
            )
            stores.append(Store(table, weights, optimizer, state, packed, encoder=encoder))
    return Contents(by_name(stores), pooled, settings, step, {name: step - lag for name, lag in lags.items()})


def read_arrays(path: FilePath) -> dict[str, np.ndarray]:
    with open_tensors(path, _FORMAT, _VERSION) as file:
        return {name: file.read(stored) for name, stored in file.namespace(_ARRAYS).items()}
