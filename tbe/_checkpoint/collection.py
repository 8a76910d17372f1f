"""What a checkpoint holds, and how it becomes a collection again."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from jagged._storage.tensor_file import FilePath, TensorFile, open_tensors, write_tensors
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, Array, dtype_named
from jagged.backend.runtime.memory import require_memory
from optim import Optimizer
from tbe._checkpoint.optimizers import describe_optimizers, restore_optimizers
from tbe._tables.quantized import Quantized
from tbe._tables.schema import checked_tables
from tbe._tables.store import Contents, Settings, Store, checked_settings
from tbe._tables.table import Table

_FORMAT, _VERSION = "jagged-tbe collection", 1
_KINDS = {
    "pooled": (True, False),
    "unpooled": (False, False),
    "quantized pooled": (True, True),
    "quantized unpooled": (False, True),
}
_TABLE_FIELDS = (
    *("name", "num_embeddings", "embedding_dim", "features"),
    *("pooling", "dtype", "padding_idx", "trainable"),
)


def weight_name(table: str) -> str:
    return f"{table}.weight"


def state_name(table: str, state: str) -> str:
    """With no dot left in the state's name, no two tables' tensors can collide."""
    return f"{table}.{state.replace('%', '%25').replace('.', '%2E')}.state"


def named_tensors(table: str, weights: Array, state: dict[str, Array]) -> dict[str, Array]:
    return {weight_name(table): weights, **{state_name(table, key): array for key, array in state.items()}}


def describe_table(table: Table, numbers: dict[int, int]) -> dict[str, Any]:
    """A table as JSON. `numbers` comes from `describe_optimizers`. A spent `init` is not kept."""
    return {
        **{field: getattr(table, field) for field in _TABLE_FIELDS},
        "poolings": [table.pooling_of(feature) for feature in table.features],
        "init_scale": table.init_scale,
        "init": table.init if isinstance(table.init, str) else "uniform",
        "optimizer": numbers.get(id(table.optimizer)),
    }


def _numbered(optimizers: Sequence[Optimizer], number: Any) -> Optimizer | None:
    if number is not None and not (type(number) is int and 0 <= number < len(optimizers)):
        raise ValueError(f"a table names optimizer {number!r}, but there are {len(optimizers)}")
    return None if number is None else optimizers[number]


def restore_table(record: dict[str, Any], optimizers: Sequence[Optimizer]) -> Table:
    fields = {field: record[field] for field in (*_TABLE_FIELDS, "init")}
    if "poolings" in record:
        fields["features"] = dict(zip(record["features"], record["poolings"], strict=True))
    return Table(
        **fields, init_scale=record.get("init_scale"), optimizer=_numbered(optimizers, record["optimizer"])
    )


def restore_settings(record: dict[str, Any]) -> Settings:
    """The inverse of `dataclasses.asdict`."""
    if type(record["seed"]) is not int:
        raise ValueError(f"the seed must be an integer, got {record['seed']!r}")
    return checked_settings(**record)


def restore_step(step: Any) -> int:
    if type(step) is not int or not 0 <= step < 2**62:
        raise ValueError(f"the step must be a count, got {step!r}")
    return step


def save(contents: Contents, path: FilePath) -> None:
    stores = contents.stores
    optimizers, numbers = describe_optimizers(o for s in stores for o in (s.optimizer, s.table.optimizer))
    tables, tensors = [], dict[str, Array]()
    for store in stores:
        name, packed = store.table.name, store.packed
        record = {**describe_table(store.table, numbers), "trained_by": numbers.get(id(store.optimizer))}
        if isinstance(packed, Quantized):
            record["quantized"] = {"bits": packed.bits, "parameters": packed.parameters}
        tables.append(record)
        tensors |= named_tensors(name, store.weights, store.state)
    description = {
        "kind": next(
            kind for kind, facts in _KINDS.items() if facts == (contents.pooled, stores[0].packed is not None)
        ),
        "step": contents.step,
        "lags": dict(contents.lags),
        "settings": dataclasses.asdict(contents.settings),
        "optimizers": optimizers,
        "tables": tables,
    }
    metadata = {"format": _FORMAT, "version": str(_VERSION), "collection": json.dumps(description)}
    write_tensors(path, tensors, metadata)


def _outline(file: TensorFile, record: dict[str, Any], optimizers: list[Optimizer], trainable: bool) -> Store:
    """A store that holds the names of its tensors in place of them, once they are known to fit."""
    table, optimizer = restore_table(record, optimizers), _numbered(optimizers, record["trained_by"])
    name, rows, dim = table.name, table.num_embeddings, table.embedding_dim
    if (
        table.trainable != (optimizer is not None)
        or (table.trainable and table.optimizer is not None and table.optimizer is not optimizer)
        or (table.trainable and not trainable)
        or ("quantized" in record) == trainable
    ):
        raise ValueError(f"table {name!r} contradicts itself, or the collection, on how it is trained")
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
        lags = {name: restore_step(lag) for name, lag in description.get("lags", {}).items()}
        step, settings = restore_step(description["step"]), restore_settings(description["settings"])
        restored = restore_optimizers(description["optimizers"], classes)
        outlines = [_outline(file, r, restored, not quantized) for r in description["tables"]]
        checked_tables(outline.table for outline in outlines)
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
