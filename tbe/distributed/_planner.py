"""Deciding which rank holds which part of each table. Nothing here needs MPI."""

from __future__ import annotations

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
from optim import Optimizer, RowwiseAdagrad
from optim._compiler.tracing import is_built_in, trace
from tbe._tables.schema import checked_tables, listed
from tbe._tables.shard import KINDS, Kind, Shard
from tbe._tables.table import Table, check_optimizer

_SHOWN = 20  # tables in a plan's repr
_SMALL = 16 << 20  # cutting a smaller table adds more traffic than its balance is worth
_NARROWEST = 32  # columns; narrower shards waste cache lines, and each one sorts all the ids again

Sharding = Kind | Mapping[str, Kind]
Placement = dict[str, tuple[Shard, ...]]  # by table


class Entry(NamedTuple):
    """A table, the optimizer that trains it, and what it costs."""

    table: Table
    optimizer: Optimizer | None

    @property
    def whole(self) -> tuple[range, range]:
        return range(self.table.num_embeddings), range(self.table.embedding_dim)

    @property
    def work(self) -> int:
        """The elements of pooled rows that one sample takes from it."""
        return len(self.table.features) * self.table.embedding_dim

    def size(self, rows: range, columns: range) -> int:
        """The bytes of that part, with its optimizer state."""
        state = self.optimizer.state.values() if self.optimizer else ()
        weights = len(rows) * len(columns) * ROW_ITEMSIZES[str(self.table.dtype)]
        return weights + sum(4 * math.prod(kind.shape(len(rows), len(columns))) for kind in state)


def entries_of(tables: Iterable[Table], optimizer: Optimizer | None) -> list[Entry]:
    check_optimizer(optimizer, "ShardedEmbeddingBagCollection")
    default = RowwiseAdagrad() if optimizer is None else optimizer
    return [Entry(t, (t.optimizer or default) if t.trainable else None) for t in checked_tables(tables)]


@dataclass(frozen=True, repr=False)
class ShardingPlan(PickledByName):
    """Where every table lies. Print it for a summary.

    By table, `sharding` is "table", "row" or "column"; `shards` are in the order of their ranks; and
    `traffic` is the bytes of pooled rows that one sample's lookup moves. `memory` is the bytes of weights and
    optimizer state on each rank.
    """

    sharding: dict[str, Kind]
    shards: dict[str, tuple[Shard, ...]]
    memory: tuple[int, ...]
    traffic: dict[str, int]

    def __repr__(self) -> str:
        lines = [("table", "sharding", "ranks", "largest shard", "pooled per sample")]
        for name, shards in list(self.shards.items())[:_SHOWN]:
            first = shards[0]
            ranks = str(first.rank) if len(shards) == 1 else f"{first.rank}-{shards[-1].rank}"
            shape = f"{len(first.rows):,} x {len(first.columns)}"
            traffic = format_bytes(self.traffic[name])
            lines.append((printable(name), self.sharding[name], ranks, shape, traffic))
        widths = [max(map(len, column)) for column in zip(*lines)]
        text = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        if len(self.shards) > _SHOWN:
            text.append(f"... and {len(self.shards) - _SHOWN:,} more tables")
        least = format_bytes(min(self.memory))
        most = format_bytes(max(self.memory))
        return "\n".join([*text, f"memory per rank: {most if least == most else f'{least} to {most}'}"])


def shard_on(rank: int, plan: ShardingPlan, table: Table) -> Shard:
    """The part of a table that a rank holds. It may have no rows."""
    nothing = Shard(rank, range(0), range(table.embedding_dim))
    return next((shard for shard in plan.shards[table.name] if shard.rank == rank), nothing)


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
    if memory is None:
        return None
    if isinstance(memory, bool) or not isinstance(memory, numbers.Real):
        raise TypeError(f"memory_per_rank must be a number of bytes or None, got {memory!r}")
    if not float(memory) > 0:
        raise ValueError(f"memory_per_rank must be above 0, got {memory}")
    return float(memory)


def cut(size: int, ranks: int) -> list[range]:
    """Equal blocks, one for each rank. The last ones are shorter, or empty.

    >>> cut(5, 4)
    [range(0, 2), range(2, 4), range(4, 5), range(5, 5)]
    """
    block = -(-size // ranks)
    return [range(min(rank * block, size), min((rank + 1) * block, size)) for rank in range(ranks)]


def _works_on_columns(optimizer: Optimizer, t: int, dim: int, ranks: int) -> bool:
    whole = trace(optimizer, t, dim)
    # A rule can also see the row's length, as LAMB does, and a shard must not pass for a shorter row.
    widths = {len(block) for block in cut(dim, ranks)} - {0, dim}
    return whole.program.is_element_wise and all(trace(optimizer, t, width) == whole for width in widths)


def why_inexact(table: Table, optimizer: Optimizer | None, kind: Kind, ranks: int, t: int = 1) -> str | None:
    """What is wrong with sharding `table` this way, if anything. A rule may differ from step to step."""
    if kind == "row" and table.pooling == "max":
        return (
            f"table {table.name!r} cannot be sharded by row: max pooling needs a whole bag on one rank; "
            "shard it by 'table' or 'column'"
        )
    if kind == "column" and optimizer and not _works_on_columns(optimizer, t, table.embedding_dim, ranks):
        return (
            f"table {table.name!r} cannot be sharded by column: {type(optimizer).__name__} needs whole "
            f"rows{f' at step {t}' if t > 1 else ''}; shard it by 'table' or 'row', or give it an "
            "element-wise optimizer such as Adagrad"
        )
    return None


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
) -> tuple[Placement, list[int]]:
    """Cut tables lie across the ranks. Whole ones go, heaviest first, to the least loaded rank."""
    total_size = sum(entry.size(*entry.whole) for entry in entries)
    total_work = sum(entry.work for entry in entries)

    def load(entry: Entry) -> float:
        return entry.size(*entry.whole) / total_size + (entry.work / total_work if by_work else 0)

    shards: Placement = {}
    memory = [0] * ranks
    loads = [0.0] * ranks
    for entry in sorted(entries, key=lambda entry: (kinds[entry.table.name] == "table", -load(entry))):
        name = entry.table.name
        rows, columns = entry.whole
        if kinds[name] == "row":
            parts = [Shard(rank, block, columns) for rank, block in enumerate(cut(len(rows), ranks))]
        elif kinds[name] == "column":
            parts = [Shard(rank, rows, block) for rank, block in enumerate(cut(len(columns), ranks))]
        else:
            parts = [Shard(loads.index(min(loads)), rows, columns)]
        shards[name] = tuple(part for part in parts if part.rows and part.columns)
        whole_load = load(entry)
        whole_size = entry.size(rows, columns)
        for shard in shards[name]:
            size = entry.size(shard.rows, shard.columns)
            memory[shard.rank] += size
            loads[shard.rank] += whole_load * size / whole_size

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
    entries: Sequence[Entry], ranks: int, sharding: dict[str, Kind], limit: float, output_dtype: str
) -> ShardingPlan:
    """The first plan within `limit` bytes a rank, as ever more tables are cut; or else the tightest."""
    for table, optimizer in entries:
        if reason := why_inexact(table, optimizer, sharding[table.name], ranks):
            raise ValueError(reason)
    kinds: dict[str, Kind] = {name: "table" if kind == "auto" else kind for name, kind in sharding.items()}
    sizes = {entry.table.name: entry.size(*entry.whole) for entry in entries}
    free = [entry for entry in entries if sharding[entry.table.name] == "auto" and ranks > 1]
    cuts = {entry.table.name: kind for entry in free if (kind := _best_cut(entry, ranks))}
    largest_first = sorted(cuts, key=sizes.__getitem__)[::-1]

    @functools.cache
    def cutting(count: int) -> ShardingPlan:
        """The plan that cuts that many of the largest tables. It evens out traffic too, if memory allows."""
        chosen = kinds | {name: cuts[name] for name in largest_first[:count]}
        shards, memory = _place(entries, chosen, ranks, by_work=True)
        if max(memory) > limit:
            shards, memory = _place(entries, chosen, ranks, by_work=False)
        itemsize = 4 if "row" in chosen.values() else ROW_ITEMSIZES[output_dtype]
        traffic = {}
        for entry in entries:
            name = entry.table.name
            traffic[name] = entry.work * itemsize * (len(shards[name]) if chosen[name] == "row" else 1)
        return ShardingPlan(chosen, shards, tuple(memory), traffic)

    def fits(count: int) -> bool:
        return max(cutting(count).memory) <= limit

    if sum(sizes.values()) > limit * ranks:
        return cutting(len(cuts))
    too_large = min(limit, max(_SMALL, 1.25 * sum(sizes.values()) / ranks))
    fewest = sum(sizes[name] > too_large for name in cuts)
    # Cutting one more table for each rank usually evens out the rest. Past that, bisect.
    counts = range(fewest, len(cuts))
    for count in counts[: ranks + 1]:
        if fits(count):
            return cutting(count)
    return cutting(fewest + bisect.bisect_left(counts, True, min(ranks + 1, len(counts)), key=fits))


def require_fit(entries: Sequence[Entry], plan: ShardingPlan, memory: Sequence[int], limit: float) -> None:
    size = max(memory)
    if size <= limit:
        return
    uncuttable = [entry.table.name for entry in entries if not _best_cut(entry, len(memory))]
    advice = f"; {listed(uncuttable)} pool by max, so only an optimizer such as Adagrad lets them be cut"
    raise MemoryError(
        f"the tables do not fit on {len(memory)} rank(s): rank {memory.index(size)} would hold "
        f"{format_bytes(size)} ({size} bytes), but a rank has {format_bytes(limit)}"
        f"{advice if uncuttable else ''}\n{plan}"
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
    memory per rank: 1.583 GiB
    """
    entries = entries_of(tables, optimizer)
    ranks = checked_integer(ranks, "ranks", 1)
    limit = checked_memory(memory_per_rank) or math.inf
    dtype = row_dtype_name(output_dtype, "output_dtype")
    plan = make_plan(entries, ranks, requested_kinds(entries, sharding), limit, dtype)
    require_fit(entries, plan, plan.memory, limit)
    return plan
