"""What a file and a sharded folder both say about a collection, as JSON, and the check of it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from jagged.backend.dtypes import Array
from optim import Optimizer
from tbe._checkpoint.optimizers import describe_optimizers, restore_optimizers
from tbe._tables.schema import checked_tables, listed
from tbe._tables.store import Settings, checked_settings
from tbe._tables.table import Table

Json = dict[str, Any]
Thing = TypeVar("Thing")

_TABLE_FIELDS = (
    *("name", "num_embeddings", "embedding_dim", "features"),
    *("pooling", "dtype", "padding_idx", "trainable"),
)


class Description(NamedTuple):
    """A collection without its arrays."""

    tables: Sequence[Table]
    optimizers: Sequence[Optimizer | None]  # the one that trains each table
    settings: Settings
    step: int
    lags: Mapping[str, int]


def weight_name(table: str) -> str:
    return f"{table}.weight"


def state_name(table: str, state: str) -> str:
    """With no dot left in the state's name, no two tables' tensors can collide."""
    return f"{table}.{state.replace('%', '%25').replace('.', '%2E')}.state"


def named_tensors(table: str, weights: Array, state: Mapping[str, Array]) -> dict[str, Array]:
    return {weight_name(table): weights, **{state_name(table, key): array for key, array in state.items()}}


def describe(description: Description) -> Json:
    """Its "tables" has a record for each table, to which a format may add. A spent `init` is not kept."""
    pairs = list(zip(description.tables, description.optimizers, strict=True))
    optimizers, numbers = describe_optimizers(o for table, used in pairs for o in (used, table.optimizer))
    tables = [
        {
            **{field: getattr(table, field) for field in _TABLE_FIELDS},
            "pooling": table.pooling if isinstance(table.pooling, str) else "sum",
            "poolings": [table.pooling_of(feature) for feature in table.features],
            "init": table.init if isinstance(table.init, str) else "uniform",
            "init_scale": table.init_scale,
            "optimizer": numbers.get(id(table.optimizer)),
            "trained_by": numbers.get(id(optimizer)),
        }
        for table, optimizer in pairs
    ]
    return {
        "step": description.step,
        "lags": dict(description.lags),
        "settings": dataclasses.asdict(description.settings),
        "optimizers": optimizers,
        "tables": tables,
    }


def numbered(things: Sequence[Thing], number: object, noun: str) -> Thing | None:
    """What a table's record refers to by its place in a list."""
    if number is None:
        return None
    if type(number) is not int or not 0 <= number < len(things):
        raise ValueError(f"a table names {noun} {number!r}, but there are {len(things)}")
    return things[number]


def _count(value: object, what: str, most: int) -> int:
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError(f"{what} must be a count of at most {most}, got {value!r}")
    return value


def _restore_table(record: Json, optimizers: Sequence[Optimizer]) -> tuple[Table, Optimizer | None]:
    own, used = (numbered(optimizers, record[field], "optimizer") for field in ("optimizer", "trained_by"))
    if not isinstance(record["init"], str):
        raise ValueError(f"the init of table {record['name']!r} must be a name")
    fields = {field: record[field] for field in (*_TABLE_FIELDS, "init")}
    table = Table(**fields, init_scale=record.get("init_scale"), optimizer=own)
    if "poolings" in record:  # version 1 has one pooling for the table
        poolings = dict(zip(table.features, record["poolings"], strict=True))
        table = dataclasses.replace(table, features=poolings)
    if table.trainable != (used is not None) or (used is not None and own is not None and own is not used):
        raise ValueError(f"table {table.name!r} contradicts itself on how it is trained")
    return table, used


def restore(record: Json, classes: Sequence[type[Optimizer]]) -> Description:
    """The inverse of `describe`, for either version. `classes` are the user-written optimizers.

    What is malformed raises ValueError, TypeError, LookupError or AttributeError; the caller names the file.
    """
    step, seed = _count(record["step"], "the step", 2**62 - 1), record["settings"]["seed"]
    if type(seed) is not int:
        raise ValueError(f"the seed must be an integer, got {seed!r}")
    optimizers = restore_optimizers(record["optimizers"], classes)
    pairs = [_restore_table(table, optimizers) for table in record["tables"]]
    tables = checked_tables(table for table, _ in pairs)
    lags = {name: _count(lag, f"the lag of {name!r}", step) for name, lag in record.get("lags", {}).items()}
    if stray := lags.keys() - {table.name for table in tables}:
        raise ValueError(f"the lags of {listed(sorted(stray))} belong to no table")
    settings = checked_settings(**record["settings"])
    return Description(tables, [used for _, used in pairs], settings, step, lags)
