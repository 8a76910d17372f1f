"""A collection's `Contents` as a record of plain values, and back. Files, folders and pickles all hold it."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from jagged import Encoder
from jagged._ids.embedded import encoder_tensors, restore_encoder
from jagged._storage.tensor_file import TensorFile, namespaced
from jagged.backend.dtypes import Array
from optim import Optimizer
from tbe._checkpoint.arrays import array_names
from tbe._checkpoint.optimizers import describe_optimizers, restore_optimizers
from tbe._tables.encoders import require_room
from tbe._tables.quantized import Quantized
from tbe._tables.schema import checked_tables, listed
from tbe._tables.store import Contents, Store, by_name, checked_settings
from tbe._tables.table import Table

Record = dict[str, Any]
Shared = TypeVar("Shared")

UNREAD = np.empty((0, 0), np.float32)  # the weights of a store that is only described

_MAX_STEP = 2**62 - 1
_TABLE_FIELDS = ("name", "num_embeddings", "embedding_dim", "features", "dtype", "padding_idx", "trainable")
_KINDS = {  # whether it is pooled, and whether it is quantized
    "pooled": (True, False),
    "unpooled": (False, False),
    "quantized pooled": (True, True),
    "quantized unpooled": (False, True),
}


def weight_name(table: str) -> str:
    return f"{table}.weight"


def state_name(table: str, state: str) -> str:
    """With no dot left in the state's name, no two tables' tensors can collide."""
    return f"{table}.{state.replace('%', '%25').replace('.', '%2E')}.state"


def store_tensors(store: Store) -> dict[str, Array]:
    """A table's rows and state, by their names in a file."""
    name = store.table.name
    state = {state_name(name, key): array for key, array in store.state.items()}
    return {weight_name(name): store.weights, **state}


def _distinct(objects: Iterable[Shared | None]) -> list[Shared]:
    """Each object once. Two that are equal but not the same stay two."""
    return list({id(item): item for item in objects if item is not None}.values())


def _describe_store(store: Store, places: Mapping[int, int]) -> Record:
    table = store.table
    record = {field: getattr(table, field) for field in _TABLE_FIELDS}
    record["pooling"] = table.pooling if isinstance(table.pooling, str) else "sum"
    record["poolings"] = [table.pooling_of(feature) for feature in table.features]
    record["init"] = table.init if isinstance(table.init, str) else "uniform"  # an array or function is spent
    record["init_scale"] = table.init_scale
    record["optimizer"] = places.get(id(table.optimizer))
    record["trained_by"] = places.get(id(store.optimizer))
    record["encoder"] = places.get(id(store.encoder))
    if store.packed is not None:
        record["quantized"] = {"bits": store.packed.bits, "parameters": store.packed.parameters}
    return record


def describe(contents: Contents) -> Record:
    """All but the arrays. Optimizers and encoders are lists of objects, in which each table names a place."""
    stores = list(contents.stores.values())
    optimizers = _distinct(used for store in stores for used in (store.optimizer, store.table.optimizer))
    encoders = _distinct(store.encoder for store in stores)
    places = {id(item): place for shared in (optimizers, encoders) for place, item in enumerate(shared)}
    kind = contents.pooled, stores[0].packed is not None
    lags = {
        name: contents.step - taken
        for name, taken in contents.steps_by_table.items()
        if taken != contents.step and contents.stores[name].optimizer is not None
    }
    return {
        "kind": next(name for name in _KINDS if _KINDS[name] == kind),
        "step": contents.step,
        "lags": lags,
        "settings": dataclasses.asdict(contents.settings),
        "optimizers": optimizers,
        "encoders": encoders,
        "tables": [_describe_store(store, places) for store in stores],
    }


def _at_place(objects: Sequence[Shared], place: object, noun: str) -> Shared | None:
    if place is None:
        return None
    if type(place) is not int or not 0 <= place < len(objects):
        raise ValueError(f"a table names {noun} {place!r}, but there are {len(objects)}")
    return objects[place]


def _steps_by_table(step: int, lags: Mapping[str, object], names: Collection[str]) -> dict[str, int]:
    """A table's lag is how many of the collection's steps its optimizer has not taken."""
    if stray := lags.keys() - names:
        raise ValueError(f"the lags of {listed(sorted(stray))} belong to no table")
    taken = {}
    for name, lag in lags.items():
        if type(lag) is not int or not 0 <= step - lag <= _MAX_STEP:
            raise ValueError(f"the lag of {name!r} must be an integer of at most {step}, got {lag!r}")
        taken[name] = step - lag
    return taken


def _restore_store(
    record: Record, optimizers: Sequence[Optimizer], encoders: Sequence[Encoder], quantized: bool
) -> Store:
    own = _at_place(optimizers, record["optimizer"], "optimizer")
    used = _at_place(optimizers, record["trained_by"], "optimizer")
    encoder = _at_place(encoders, record.get("encoder"), "encoder")
    if not isinstance(record["init"], str):
        raise ValueError(f"the init of table {record['name']!r} must be a name")
    fields = {field: record[field] for field in (*_TABLE_FIELDS, "pooling", "init")}
    table = Table(**fields, init_scale=record.get("init_scale"), optimizer=own)
    if "poolings" in record:  # format version 1 has one pooling for the table
        poolings = dict(zip(table.features, record["poolings"], strict=True))
        table = dataclasses.replace(table, features=poolings)

    if table.trainable != (used is not None) or (used is not None and own is not None and own is not used):
        raise ValueError(f"table {table.name!r} contradicts itself on how it is trained")
    if (table.trainable and quantized) or ("quantized" in record) != quantized:
        raise ValueError(f"table {table.name!r} contradicts the collection on how it is trained")
    if encoder is not None:
        require_room(table, encoder)
    packed = Quantized.of(table.embedding_dim, **record["quantized"]) if quantized else None
    return Store(table, UNREAD, used, packed=packed, encoder=encoder)


def restore(record: Record) -> Contents:
    """The inverse of `describe`. The caller gives each store its weights and state.

    What is malformed raises ValueError, TypeError, LookupError or AttributeError; the caller names the file.
    """
    kind = record.get("kind", "pooled")
    if kind not in _KINDS:
        raise ValueError(f"it holds a collection of the unknown kind {kind!r}")
    pooled, quantized = _KINDS[kind]
    step = record["step"]
    if type(step) is not int or not 0 <= step <= _MAX_STEP:
        raise ValueError(f"the step must be a count of at most {_MAX_STEP}, got {step!r}")
    if type(record["settings"]["seed"]) is not int:
        raise ValueError(f"the seed must be an integer, got {record['settings']['seed']!r}")
    settings = checked_settings(**record["settings"])
    stores = [
        _restore_store(table, record["optimizers"], record["encoders"], quantized)
        for table in record["tables"]
    ]
    names = {table.name for table in checked_tables(store.table for store in stores)}
    taken = _steps_by_table(step, record.get("lags", {}), names)
    return Contents(by_name(stores), pooled, settings, step, taken)


# A file holds no objects. There, optimizers are JSON, and encoders are JSON and tensors.


def to_json(contents: Contents) -> tuple[Record, dict[str, Array]]:
    """What `describe` gives, as JSON; and the tensors that are no table's: the encoders' and the user's."""
    record = describe(contents)
    tensors: dict[str, Any] = dict(contents.arrays)
    encoders = []
    for place, encoder in enumerate(record["encoders"]):
        description, own = encoder_tensors(encoder)
        encoders.append(description)
        tensors |= namespaced(f"encoder{place}", own)
    return {
        **record,
        "optimizers": describe_optimizers(record["optimizers"])[0],
        "encoders": encoders,
    }, tensors


def from_json(record: Record, classes: Sequence[type[Optimizer]], encoders: Sequence[Encoder]) -> Contents:
    """`restore` for what `to_json` gave. `classes` are the user-written optimizers."""
    optimizers = restore_optimizers(record["optimizers"], classes)
    return restore({**record, "optimizers": optimizers, "encoders": encoders})


def _read_encoder(file: TensorFile, description: Record, names: Mapping[str, str], mapped: bool) -> Encoder:
    if mapped:  # It is read-only in either mode, since an IdMap copies what it is about to change.
        return restore_encoder(description, lambda name: file.map(names[name], "r"))
    return restore_encoder(description, lambda name: file.read(names[name]))


def read_encoders(file: TensorFile, record: Record, mapped: bool = False) -> list[Encoder]:
    """The encoders that `to_json` described in `record`, from the file that has their tensors."""
    return [
        _read_encoder(file, description, file.namespace(f"encoder{place}"), mapped)
        for place, description in enumerate(record.get("encoders", []))
    ]


def extra_names(file: TensorFile, record: Record) -> set[str]:
    """The names of the file's tensors that `to_json` gave."""
    names = set(array_names(file))
    for place in range(len(record.get("encoders", []))):
        names.update(file.namespace(f"encoder{place}").values())
    return names
