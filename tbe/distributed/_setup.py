"""Before any row exists: checking that the ranks ask for the same thing, and that it fits."""

import dataclasses
import math
import numbers
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from jagged import Encoder, IdMap
from jagged._arguments import as_array
from jagged._ids.embedded import encoder_digest
from jagged.backend.devices import CPU, Device, to_host
from jagged.backend.dtypes import ROW_ITEMSIZES
from jagged.backend.runtime.memory import available_memory
from optim._optimizer import settings_of
from tbe._tables.initial import starts_at_zero
from tbe._tables.shard import Kind
from tbe._tables.table import Table
from tbe.distributed._planner import Entry, ShardingPlan, make_plan, require_fit
from tbe.distributed._ranks import Ranks

Facts = dict[str, object]  # by what a message calls them

_SAMPLED_ROWS = 64


def _comparable(value: object) -> object:
    """What can be compared between processes. Other objects count by their type."""
    if isinstance(value, tuple | list):
        return tuple(map(_comparable, value))
    return str(value) if isinstance(value, numbers.Number | str | None) else type(value).__name__


def _describe_init(table: Table) -> str:
    if isinstance(table.init, str) or callable(table.init):
        return str(getattr(table.init, "__qualname__", _comparable(table.init)))
    # Reading it all would take as long as loading the whole table on every rank.
    rows = to_host(as_array(table.init, "init")[:: math.ceil(table.num_embeddings / _SAMPLED_ROWS)])
    return f"an array with checksum {zlib.crc32(np.asarray(rows, np.float64).tobytes()):08x}"


def facts_of_tables(entries: Sequence[Entry]) -> Facts:
    facts: Facts = {"the tables": [entry.table.name for entry in entries]}
    for table, optimizer in entries:
        fields = {field.name: getattr(table, field.name) for field in dataclasses.fields(table)}
        fields["init"] = _describe_init(table)
        if optimizer is not None:
            settings = {name: _comparable(value) for name, value in settings_of(optimizer).items()}
            fields["optimizer"] = type(optimizer).__name__, settings
        else:
            fields["optimizer"] = None
        facts |= {f"{field} of table {table.name!r}": value for field, value in fields.items()}
    return facts


def facts_of_encoders(tables: Sequence[Table], encoders: Sequence[Encoder | None]) -> Facts:
    """Ranks whose encoders differ would train one row for different ids."""
    described: dict[Encoder | None, str] = {None: "none"}
    facts: Facts = {}
    for table, encoder in zip(tables, encoders):
        if isinstance(encoder, IdMap):
            raise ValueError(
                f"table {table.name!r} cannot be sharded with an IdMap, since each rank would admit other "
                "ids; use a Vocabulary or a Hasher"
            )
        if encoder is not None and encoder not in described:
            digest = encoder_digest(encoder)[:16]
            described[encoder] = f"a {type(encoder).__name__} of {len(encoder)} rows with digest {digest}"
        advice = "(build it on one rank, and share it with comm.bcast)"
        facts[f"the encoder of table {table.name!r} {advice}"] = described[encoder]
    return facts


def require_same(ranks: Ranks, facts: Facts) -> None:
    first, *others = ranks.gather(facts)
    for rank, other in enumerate(others, 1):
        for name in first:
            if other.get(name) != first[name]:
                raise ValueError(
                    f"the ranks disagree about {name}: "
                    f"rank 0 has {first[name]!r:.300}, rank {rank} {other.get(name)!r:.300}"
                )


def drawn_bytes(tables: Sequence[Table], plan: ShardingPlan) -> list[int]:
    """What each rank fills at construction. Zeros and fresh state touch no page."""
    sizes = [0] * len(plan.memory)
    for table in tables:
        if not starts_at_zero(table):
            for rank, rows, columns in plan.shards[table.name]:
                sizes[rank] += len(rows) * len(columns) * ROW_ITEMSIZES[str(table.dtype)]
    return sizes


def agreed_plan(
    ranks: Ranks,
    entries: Sequence[Entry],
    sharding: dict[str, Kind],
    output_dtype: str,
    device: Device,
    memory: float | None,
    filled: Callable[[ShardingPlan], Sequence[int]],
) -> ShardingPlan:
    """A plan within `memory` bytes a rank, or else within the least share of a machine that any rank has.

    `filled` gives the bytes that each rank writes at the start. Only those count against the machine.
    """
    asked = {f"sharding of table {name!r}": kind for name, kind in sharding.items()}
    require_same(ranks, {**asked, "memory_per_rank": memory})
    share = available_memory() / ranks.on_this_machine()
    limit = memory or min(ranks.gather(share if device is CPU else math.inf))
    plan = make_plan(entries, ranks.size, sharding, limit, output_dtype)
    if memory is None and max(plan.memory) > limit:
        unlimited = make_plan(entries, ranks.size, sharding, math.inf, output_dtype)
        if max(filled(unlimited)) <= limit:
            plan = unlimited
    require_fit(entries, plan, filled(plan) if memory is None else plan.memory, limit)
    return plan
