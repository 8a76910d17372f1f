"""Changes to a table other than steps. Each is for `Engine.change`, so it is whole or absent."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np

from jagged import Encoder
from jagged._arguments import ArrayLike, as_array, checked_integer
from jagged._storage.blocks import copy_rows
from jagged.backend.devices import CPU, to_host
from jagged.backend.dtypes import INT64, ROW_ITEMSIZES, Array
from jagged.backend.runtime.commit import Commit
from jagged.backend.runtime.memory import require_memory
from optim import PER_ELEMENT, Optimizer
from optim._compiler.tracing import overwriting
from tbe._engine.engine import Engine, Snapshot
from tbe._tables.encoders import check_encoder, check_successor
from tbe._tables.initial import fill, fresh_rows, starts_at_zero, without_spent_init
from tbe._tables.schema import listed
from tbe._tables.store import Store, fresh_state
from tbe._tables.table import MAX_ROWS, Table, check_optimizer


def _replacing(engine: Engine, now: Snapshot, store: Store, lags: Mapping[str, int]) -> Snapshot:
    return engine.snapshot({**now.stores, store.table.name: store}.values(), now.step, lags)


def reset_rows(
    engine: Engine, now: Snapshot, commit: Commit, table: str | Table, rows: ArrayLike
) -> Snapshot:
    store, ids = now.store(table), to_host(as_array(rows, "rows"))
    name, count = store.table.name, store.table.num_embeddings
    if ids.size and ids.dtype.kind not in "iu":
        raise TypeError(f"the rows to reset in table {name!r} must be integers, got {ids.dtype}")
    ids = np.unique(ids)
    if len(ids):
        if ids[0] < 0 or ids[-1] >= count:
            raise IndexError(
                f"row {ids[0] if ids[0] < 0 else ids[-1]} is outside table {name!r}, which has {count} rows"
            )
        store.require_writable()
        ids = ids.astype(INT64)
        values: Array = engine.device.put(fresh_rows(store.table, engine.settings.seed, now.step, ids))
        kinds = {} if store.optimizer is None else store.optimizer.state
        rule = overwriting(tuple(kind is PER_ELEMENT for kind in kinds.values()))
        now.plan.target(name).step(commit, rule, 0, engine.device.put(ids), values)
        if watcher := engine.watcher():
            commit.afterwards.append(functools.partial(watcher.forget, name, ids))
    return now


def resize(
    engine: Engine, now: Snapshot, table: str | Table, num_embeddings: int, encoder: Encoder | None = None
) -> Snapshot:
    old, device = now.store(table), engine.device
    name, before, dim = old.table.name, old.table.num_embeddings, old.table.embedding_dim
    rows = checked_integer(num_embeddings, f"table {name!r}: num_embeddings", 1, MAX_ROWS, allow_bool=False)
    if rows < before:
        raise ValueError(
            f"table {name!r}, of the features {listed(old.table.features)}, has {before} rows, and cannot "
            f"shrink to {rows}; make a new collection with the rows to keep as its `init`"
        )
    grown = dataclasses.replace(without_spent_init(old.table), num_embeddings=rows)
    if encoder is not None and encoder is not old.encoder:
        check_encoder(grown, encoder)
        if old.encoder is not None:
            check_successor(grown, old.encoder, encoder)
        old = dataclasses.replace(old, encoder=encoder)
    if rows == before:
        return now if encoder is None else _replacing(engine, now, old, now.lags)
    old.require_writable()
    if device is CPU and not starts_at_zero(grown):
        require_memory(rows * dim * ROW_ITEMSIZES[str(grown.dtype)], f"growing table {name!r} to {rows} rows")
    weights = device.rows((rows, dim), old.weights.dtype, zeroed=True, sparse=starts_at_zero(grown))
    fill(weights[before:], grown, engine.settings.seed, range(before, rows), range(dim))
    state = fresh_state(grown, old.optimizer, (rows, dim), device)
    store = dataclasses.replace(old, table=grown, weights=weights, state=state)
    for source, target in zip(old.arrays, store.arrays, strict=True):
        copy_rows(source, target[:before])
    return _replacing(engine, now, store, now.lags)


def set_optimizer(engine: Engine, now: Snapshot, table: str | Table, optimizer: Optimizer | None) -> Snapshot:
    old = now.store(table)
    check_optimizer(optimizer, f"table {old.table.name!r}")
    if optimizer is not None:
        old.require_writable()
    described = dataclasses.replace(old.table, optimizer=optimizer, trainable=optimizer is not None)
    state = fresh_state(described, optimizer, old.weights.shape, engine.device)
    store = dataclasses.replace(old, table=described, optimizer=optimizer, state=state)
    return _replacing(engine, now, store, {**now.lags, described.name: now.step})
