"""Before any row exists: checking that the ranks ask for the same thing, and that it fits."""

import dataclasses
import itertools
import math
import numbers
import zlib
from collections.abc import Callable, Sequence

import numpy as np

from jagged._arguments import as_array
from jagged.backend.devices import CPU, Device, to_host
from jagged.backend.dtypes import ROW_ITEMSIZES
from jagged.backend.runtime.memory import available_memory
from optim import Optimizer
from optim._optimizer import settings_of
from tbe._tables.initial import starts_at_zero
from tbe._tables.shard import Kind
from tbe._tables.table import Table
from tbe.distributed._planner import Entry, ShardingPlan, make_plan, require_fit
from tbe.distributed._ranks import Ranks

_SAMPLED_ROWS = 64


def _plain(value: object) -> object:
    """What can be compared between processes. Other objects count by their type."""
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return str(value) if isinstance(value, numbers.Number | str | None) else type(value).__name__


def _init(table: Table) -> str:
    if isinstance(table.init, str) or callable(table.init):
        return str(getattr(table.init, "__qualname__", _plain(table.init)))
    # Reading it all would take as long as loading the whole table on every rank.
    rows = to_host(as_array(table.init, "init")[:: -(-table.num_embeddings // _SAMPLED_ROWS)])
    return f"an array with checksum {zlib.crc32(np.asarray(rows, np.float64).tobytes()):08x}"


def _optimizer(optimizer: Optimizer | None) -> object:
    return optimizer and (type(optimizer).__name__, {k: _plain(v) for k, v in settings_of(optimizer).items()})


def facts_of(entries: Sequence[Entry]) -> dict[str, object]:
    """All that ranks must agree on about their tables, by what to call it."""
    facts: dict[str, object] = {"the tables": [entry.table.name for entry in entries]}
    for table, optimizer in entries:
        fields = {field.name: getattr(table, field.name) for field in dataclasses.fields(table)}
        fields |= {"init": _init(table), "optimizer": _optimizer(optimizer), "features": list(table.features)}
        fields["pooling"] = list(map(table.pooling_of, table.features))
        facts |= {f"{field} of table {table.name!r}": value for field, value in fields.items()}
    return facts


def require_same(ranks: Ranks, facts: dict[str, object]) -> None:
    first, *others = ranks.gather(facts)
    for (rank, other), name in itertools.product(enumerate(others, 1), first):
        if other.get(name) != first[name]:
            raise ValueError(
                f"the ranks disagree about {name}: "
                f"rank 0 has {first[name]!r:.300}, rank {rank} {other.get(name)!r:.300}"
            )


def drawn_bytes(entries: Sequence[Entry], plan: ShardingPlan) -> list[int]:
    """What each rank fills at construction. Zeros and fresh state touch no page."""
    sizes = [0] * len(plan.memory)
    for table, _ in entries:
        for rank, rows, columns in () if starts_at_zero(table) else plan.shards[table.name]:
            sizes[rank] += len(rows) * len(columns) * ROW_ITEMSIZES[str(table.dtype)]
    return sizes


def agreed_plan(
    ranks: Ranks, entries: Sequence[Entry], sharding: dict[str, Kind], output_dtype: str, step: int,
    device: Device, memory: float | None, filled: Callable[[ShardingPlan], Sequence[int]],
) -> ShardingPlan:  # fmt: skip
    """A plan within `memory` bytes a rank, or else within the least share of a machine that any rank has."""
    asked = {f"sharding of table {name!r}": kind for name, kind in sharding.items()}
    require_same(ranks, {**asked, "memory_per_rank": memory})
    share = available_memory() / ranks.on_this_machine()
    limit = memory or min(ranks.gather(share if device is CPU else math.inf))
    plan = make_plan(entries, ranks.size, sharding, limit, output_dtype, step + 1)
    if memory is None and max(plan.memory) > limit:  # it may still do, if few of its pages are touched
        relaxed = make_plan(entries, ranks.size, sharding, math.inf, output_dtype, step + 1)
        plan = relaxed if max(filled(relaxed)) <= limit else plan
    require_fit(plan, filled(plan) if memory is None else plan.memory, limit)
    return plan
