"""Deciding which rank holds which part of each table. Nothing here needs MPI."""

import bisect
import functools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from numpy.typing import DTypeLike

from jagged._arguments import checked_integer
from jagged._containers.printing import printable
from jagged.backend.dtypes import ROW_ITEMSIZES, row_dtype_name
from jagged.backend.runtime.memory import format_bytes
from jagged.pickling import PickledByName
from optim import SGD, Optimizer
from optim._compiler.tracing import is_built_in
from tbe._tables.schema import checked_tables, listed
from tbe._tables.shard import KINDS, Kind, Shard
from tbe._tables.table import Table, check_optimizer
from tbe.distributed._exactness import cut, why_inexact

_SHOWN = 20  # tables in a plan's repr
_SMALL = 16 << 20  # cutting a smaller table adds more traffic than its balance is worth
_NARROWEST = 32  # columns; narrower shards waste cache lines, and each one sorts all the ids again


Sharding = Kind | Mapping[str, Kind]


class Entry(NamedTuple):
    """A table, the optimizer that trains it, and what it costs."""

    table: Table
    optimizer: Optimizer | None

    @property
    def whole(self) -> tuple[range, range]:
        return range(self.table.num_embeddings), range(self.table.embedding_dim)

    @property
    def work(self) -> int:
        return len(self.table.features) * self.table.embedding_dim

    def size(self, rows: range, columns: range) -> int:
        """The bytes of that part, with its optimizer state."""
        state = self.optimizer.state.values() if self.optimizer else ()
        weights = len(rows) * len(columns) * ROW_ITEMSIZES[str(self.table.dtype)]
        return weights + sum(4 * math.prod(kind.shape(len(rows), len(columns))) for kind in state)


def entries_of(tables: Iterable[Table], optimizer: Optimizer | None) -> list[Entry]:
    check_optimizer(optimizer, "ShardedEmbeddingBagCollection")
    default = SGD() if optimizer is None else optimizer
    return [Entry(t, (t.optimizer or default) if t.trainable else None) for t in checked_tables(tables)]


@dataclass(frozen=True, repr=False)
class ShardingPlan(PickledByName):
    """Where every table lies. Print it for a summary."""

    sharding: dict[str, Kind]  # "table", "row" or "column", by table
    shards: dict[str, tuple[Shard, ...]]  # by table, in the order of their ranks; none is empty
    memory: tuple[int, ...]  # bytes of weights and optimizer state, by rank
    traffic: dict[str, int]  # bytes of pooled rows that one sample's lookup moves, by table

    def __repr__(self) -> str:
        lines = [("table", "sharding", "ranks", "largest shard", "pooled per sample")]
        for name, shards in list(self.shards.items())[:_SHOWN]:
            first, last = shards[0], shards[-1]
            ranks = str(first.rank) if first is last else f"{first.rank}-{last.rank}"
            shape = f"{len(first.rows):,} x {len(first.columns)}"
            traffic = format_bytes(self.traffic[name])
            lines.append((printable(name), self.sharding[name], ranks, shape, traffic))
        widths = [max(map(len, column)) for column in zip(*lines)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        if len(self.shards) > _SHOWN:
            text.append(f"... and {len(self.shards) - _SHOWN:,} more tables")
        least, most = format_bytes(min(self.memory)), format_bytes(max(self.memory))
        return "\n".join([*text, f"memory per rank: {most if least == most else f'{least} to {most}'}"])


def requested_kinds(entries: Sequence[Entry], sharding: Sharding) -> dict[str, Kind]:
    names = dict.fromkeys(entry.table.name for entry in entries)
    given: Mapping[str, Kind] = sharding if isinstance(sharding, Mapping) else dict.fromkeys(names, sharding)
    for name, kind in given.items():
        if name not in names:
            raise ValueError(f"sharding names {name!r}, but the tables are {listed(names)}")
        if not isinstance(kind, str) or kind not in KINDS:
            raise ValueError(
                f"sharding must be one of {KINDS}, or a dict of them by table; got {kind!r:.200}"
            )
    return {name: given.get(name, "auto") for name in names}


def checked_memory(memory: float | None) -> float | None:
    if memory is not None and (isinstance(memory, bool) or not isinstance(memory, numbers.Real)):
        raise TypeError(f"memory_per_rank must be a number of bytes or None, got {memory!r}")
    if memory is not None and not float(memory) > 0:
        raise ValueError(f"memory_per_rank must be above 0, got {memory}")
    return None if memory is None else float(memory)


def _best_cut(entry: Entry, ranks: int) -> Kind | None:
    """Columns move 1 / ranks of the pooled bytes that rows do, but only some rules allow them."""
    table, optimizer = entry
    # A user's rule might look at whole rows at some later step.
    known = optimizer is None or is_built_in(optimizer)
    by_column = known and not why_inexact(table, optimizer, "column", ranks)
    by_row = not why_inexact(table, optimizer, "row", ranks)
    if by_column and (not by_row or table.embedding_dim >= _NARROWEST * ranks):
        return "column"
    return "row" if by_row else None


def _place(
    entries: Sequence[Entry], kinds: dict[str, Kind], ranks: int, by_work: bool
) -> tuple[dict[str, tuple[Shard, ...]], list[int]]:
    """Cut tables lie across the ranks. Whole ones go, heaviest first, to the least loaded rank."""
    total_size, total_work = sum(e.size(*e.whole) for e in entries), sum(e.work for e in entries)

    def load(entry: Entry) -> float:
        return entry.size(*entry.whole) / total_size + by_work * entry.work / total_work

    shards, memory, loads = {}, [0] * ranks, [0.0] * ranks
    for entry in sorted(entries, key=lambda e: (kinds[e.table.name] == "table", -load(e))):
        name, (rows, columns) = entry.table.name, entry.whole
        if kinds[name] == "row":
            parts = [Shard(rank, block, columns) for rank, block in enumerate(cut(len(rows), ranks))]
        elif kinds[name] == "column":
            parts = [Shard(rank, rows, block) for rank, block in enumerate(cut(len(columns), ranks))]
        else:
            parts = [Shard(loads.index(min(loads)), rows, columns)]
        shards[name] = tuple(part for part in parts if part.rows and part.columns)
        weight, whole = load(entry), entry.size(rows, columns)
        for rank, *part in shards[name]:
            memory[rank] += (size := entry.size(*part))
            loads[rank] += weight * size / whole

    # Alike tables trade places so that a rank's are neighbours: their columns are then copied as one block.
    alike: dict[tuple[int, int], list[Entry]] = {}
    for entry in entries:
        if kinds[entry.table.name] == "table":
            alike.setdefault((entry.size(*entry.whole), entry.work), []).append(entry)
    for group in alike.values():
        for entry, rank in zip(group, sorted(shards[e.table.name][0].rank for e in group)):
            shards[entry.table.name] = (Shard(rank, *entry.whole),)
    return {entry.table.name: shards[entry.table.name] for entry in entries}, memory


def make_plan(
    entries: Sequence[Entry], ranks: int, sharding: Sharding, limit: float, output_dtype: str, step: int = 1
) -> ShardingPlan:
    """The first plan within `limit` bytes a rank, as ever more tables are cut; or else the tightest."""
    requested = requested_kinds(entries, sharding)
    for table, optimizer in entries:
        if reason := why_inexact(table, optimizer, requested[table.name], ranks, step):
            raise ValueError(reason)
    kinds: dict[str, Kind] = {name: "table" if kind == "auto" else kind for name, kind in requested.items()}

    sizes = {entry.table.name: entry.size(*entry.whole) for entry in entries}
    free = [e for e in entries if requested[e.table.name] == "auto" and ranks > 1]
    cuts = {entry.table.name: kind for entry in free if (kind := _best_cut(entry, ranks))}
    waiting = sorted(cuts, key=sizes.__getitem__)
    too_large = min(limit, max(_SMALL, 1.25 * sum(sizes.values()) / ranks))
    while waiting and sizes[waiting[-1]] > too_large:
        name = waiting.pop()
        kinds[name] = cuts[name]

    @functools.cache
    def attempt(count: int) -> tuple[dict[str, Kind], dict[str, tuple[Shard, ...]], list[int]]:
        """With that many more tables cut. Traffic is evened out too, if memory allows."""
        tried = kinds | {name: cuts[name] for name in waiting[len(waiting) - count :]}
        shards, memory = _place(entries, tried, ranks, by_work=True)
        if max(memory) > limit:
            shards, memory = _place(entries, tried, ranks, by_work=False)
        return tried, shards, memory

    def fits(count: int) -> bool:
        return max(attempt(count)[2]) <= limit

    # Cutting one for each rank usually evens out the rest. Past that, counts are doubled and then bisected.
    low, high = 0, 0 if sum(sizes.values()) <= limit * ranks else len(waiting)
    while high < len(waiting) and not fits(high):
        low, high = high + 1, min(high + 1 if high < ranks else 2 * high, len(waiting))
    chosen, shards, memory = attempt(
        bisect.bisect_left(range(high), True, low, key=fits) if fits(high) else high
    )

    itemsize, traffic = ROW_ITEMSIZES[output_dtype], {}
    for entry in entries:
        name = entry.table.name
        traffic[name] = entry.work * (4 * len(shards[name]) if chosen[name] == "row" else itemsize)
    return ShardingPlan(chosen, shards, tuple(memory), traffic)


def require_fit(plan: ShardingPlan, memory: Sequence[int], limit: float) -> None:
    size = max(memory)
    if size > limit:
        raise MemoryError(
            f"the tables do not fit on {len(memory)} rank(s): rank {memory.index(size)} would hold "
            f"{format_bytes(size)} ({size} bytes), but a rank has {format_bytes(limit)}\n{plan}"
        )


def plan_sharding(
    tables: Iterable[Table],
    ranks: int,
    *,
    sharding: Sharding = "auto",
    optimizer: Optimizer | None = None,
    output_dtype: DTypeLike = "float32",
    memory_per_rank: float | None = None,
) -> ShardingPlan:
    """The plan that a collection would follow on `ranks` ranks. Nothing is allocated.

    >>> plan_sharding([Table("items", 10**8, 16), Table("shops", 1000, 16)], 4)
    table  sharding  ranks  largest shard    pooled per sample
    items  row       0-3    25,000,000 x 16  256 B
    shops  table     0      1,000 x 16       64 B
    memory per rank: 1.49 GiB
    """
    limit, dtype = checked_memory(memory_per_rank) or math.inf, row_dtype_name(output_dtype, "output_dtype")
    plan = make_plan(
        entries_of(tables, optimizer), checked_integer(ranks, "ranks", 1), sharding, limit, dtype
    )
    require_fit(plan, plan.memory, limit)
    return plan
