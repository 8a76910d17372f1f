"""Changes to a table other than steps. These functions prepare them, and change nothing themselves."""

import dataclasses

import numpy as np

from jagged import Encoder
from jagged._arguments import ArrayLike, as_array, checked_integer
from jagged._ids.embedded import row_moves
from jagged._storage.blocks import copy_rows
from jagged.backend.devices import CPU, device_of, to_host
from jagged.backend.dtypes import INT64, ROW_ITEMSIZES
from jagged.backend.runtime.device import Launch, no_launch
from jagged.backend.runtime.memory import require_memory
from optim import PER_ELEMENT, Optimizer
from optim._compiler.tracing import overwriting
from tbe._tables.encoders import has_unknown_row, require_fit
from tbe._tables.initial import fill, fresh_rows, starts_at_zero, without_spent_init
from tbe._tables.plan import Plan
from tbe._tables.schema import listed
from tbe._tables.store import Store, fresh_state
from tbe._tables.table import MAX_ROWS, Table, check_optimizer

_ELEMENTS_PER_MOVE = 1 << 22


def checked_rows(table: Table, rows: ArrayLike) -> np.ndarray:
    """The rows that a user wants reset: distinct, ascending and int64."""
    found = to_host(as_array(rows, "rows"))
    if found.size and found.dtype.kind not in "iu":
        raise TypeError(f"the rows to reset in table {table.name!r} must be integers, got {found.dtype}")
    found = np.unique(found)
    if len(found) and (found[0] < 0 or found[-1] >= table.num_embeddings):
        outside = found[0] if found[0] < 0 else found[-1]
        raise IndexError(
            f"row {outside} is outside table {table.name!r}, which has {table.num_embeddings} rows"
        )
    return found.astype(INT64)


def prepare_reset(plan: Plan, store: Store, rows: np.ndarray, step: int) -> Launch:
    """Compile a step that draws `rows` afresh and zeroes their state. They are distinct and ascending."""
    if not len(rows):
        return no_launch
    store.require_writable()
    values = fresh_rows(store.table, plan.settings.seed, step, rows)
    if rows[0] == 0 and has_unknown_row(store.encoder):
        values[0] = 0
    kinds = {} if store.optimizer is None else store.optimizer.state
    rule = overwriting(tuple(kind is PER_ELEMENT for kind in kinds.values()))
    return plan.target(store).prepare(rule, 0, plan.device.put(rows), plan.device.put(values))


def with_optimizer(old: Store, optimizer: Optimizer | None) -> Store:
    """The same rows, with fresh state for `optimizer`."""
    check_optimizer(optimizer, f"table {old.table.name!r}")
    if optimizer is not None:
        old.require_writable()
    table = dataclasses.replace(old.table, optimizer=optimizer, trainable=optimizer is not None)
    state = fresh_state(table, optimizer, old.weights.shape, device_of(old.weights))
    return dataclasses.replace(old, table=table, optimizer=optimizer, state=state)


def resized(
    old: Store, num_embeddings: int, encoder: Encoder | None, seed: int, step: int
) -> tuple[Store, np.ndarray]:
    """A store of that size in which every id keeps its values, and the rows that have changed owner."""
    name = old.table.name
    size = checked_integer(num_embeddings, f"table {name!r}: num_embeddings", 1, MAX_ROWS, allow_bool=False)
    if size < old.table.num_embeddings:
        raise ValueError(
            f"table {name!r}, of the features {listed(old.table.features)}, has {old.table.num_embeddings} "
            f"rows, and cannot shrink to {size}; make a new collection with the rows to keep as its `init`"
        )
    table = dataclasses.replace(without_spent_init(old.table), num_embeddings=size)
    moves = None
    if encoder is not None:
        require_fit(table, encoder)
        try:
            moves = None if old.encoder is None else row_moves(old.encoder, encoder)
        except ValueError as error:
            raise ValueError(f"table {name!r}: {error}; make a new table for the new encoder") from None
        if moves is not None and not len(moves[0]):
            raise ValueError(
                f"table {name!r}: the new encoder knows none of its ids, so every trained row would be lost; "
                "give the encoder the ids to keep, or make a new table"
            )

    store = old if size == old.table.num_embeddings and moves is None else _grown(old, table, seed)
    renumbered = np.zeros(0, INT64)
    if encoder is not None and encoder is not old.encoder:
        store = store.with_encoder(encoder, renumbered=moves is not None)
        if moves is not None:
            renumbered = _move_rows(old, store, *moves, seed, step)
    return store, renumbered


def _grown(old: Store, table: Table, seed: int) -> Store:
    """A copy of `old` in new memory, with as many rows as `table` has."""
    old.require_writable()
    device = device_of(old.weights)
    before = old.table.num_embeddings
    shape = size, dim = table.num_embeddings, table.embedding_dim
    if device is CPU and not starts_at_zero(table):
        require_memory(
            size * dim * ROW_ITEMSIZES[str(table.dtype)], f"growing table {table.name!r} to {size} rows"
        )
    weights = device.rows(shape, old.weights.dtype, zeroed=True, sparse=starts_at_zero(table))
    fill(weights[before:], table, seed, range(before, size), range(dim))
    state = fresh_state(table, old.optimizer, shape, device)
    store = dataclasses.replace(old, table=table, weights=weights, state=state)
    for source, target in zip(old.arrays, store.arrays, strict=True):
        copy_rows(source, target[:before])
    return store


def _move_rows(
    old: Store, new: Store, old_rows: np.ndarray, new_rows: np.ndarray, seed: int, step: int
) -> np.ndarray:
    """Let rows and their state follow their ids, and draw the vacated rows afresh. Returns both kinds."""
    assert old.encoder is not None
    device = device_of(new.weights)
    height = max(1, _ELEMENTS_PER_MOVE // new.table.embedding_dim)
    vacated = np.setdiff1d(np.arange(1, len(old.encoder)), new_rows)
    vacated = vacated[vacated != new.table.padding_idx]
    for start in range(0, len(vacated), height):
        rows = vacated[start : start + height]
        places = device.put(rows)
        new.weights[places] = device.put(fresh_rows(new.table, seed, step, rows).astype(new.weights.dtype))
        for array in new.state.values():
            array[places] = 0
    for start in range(0, len(old_rows), height):
        sources = device.put(old_rows[start : start + height])
        places = device.put(new_rows[start : start + height])
        for source, target in zip(old.arrays, new.arrays):
            target[places] = source[sources]
    return np.union1d(vacated, new_rows[new_rows != old_rows])
