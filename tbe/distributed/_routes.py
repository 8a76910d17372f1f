"""What goes to which rank. Every rank works out the same routes from the plan."""

from collections.abc import Sequence
from typing import NamedTuple

from tbe._tables.schema import Schema
from tbe.distributed._planner import ShardingPlan


class Slot(NamedTuple):
    """One of the collection's outputs, as one shard serves it."""

    output: int
    columns: slice  # of the collection's output
    adds: bool  # whether it is a row shard, whose sum is added to that of an earlier rank

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start


class Copy(NamedTuple):
    """Columns of a rank's pooled rows, and where they lie in the collection's output."""

    shard: slice
    whole: slice
    adds: bool


def _copies(slots: Sequence[Slot]) -> list[Copy]:
    """Neighbours are merged, because one wide copy is faster than two narrow ones."""
    copies: list[Copy] = []
    end = 0
    for slot in slots:
        end += slot.width
        if copies and copies[-1].whole.stop == slot.columns.start and copies[-1].adds == slot.adds:
            shard, whole, adds = copies.pop()
            copies.append(Copy(slice(shard.start, end), slice(whole.start, slot.columns.stop), adds))
        else:
            copies.append(Copy(slice(end - slot.width, end), slot.columns, slot.adds))
    return copies


class Routes:
    """A rank's pooled rows have its slots side by side, in declared order."""

    def __init__(self, schema: Schema, plan: ShardingPlan) -> None:
        self.schema = schema
        self.by_row = [plan.sharding[output.table.name] == "row" for output in schema.outputs]
        self.shards = [plan.shards[output.table.name] for output in schema.outputs]
        self.slots: list[list[Slot]] = [[] for _ in plan.memory]  # by rank
        self.means: dict[str, slice] = {}  # the columns of row-sharded means, by key; their shards only sum
        first = 0
        for output, (key, _, table, pooling) in enumerate(schema.outputs):
            for rank, rows, columns in self.shards[output]:
                place = slice(first + columns.start, first + columns.stop)
                self.slots[rank].append(Slot(output, place, adds=rows.start > 0))
            if self.by_row[output] and pooling == "mean":
                self.means[key] = slice(first, first + table.embedding_dim)
            first += table.embedding_dim
        self.most_slots = max(map(len, self.slots))
        self.keys = [tuple(schema.keys[slot.output] for slot in slots) for slots in self.slots]
        self.widths = [sum(slot.width for slot in slots) for slots in self.slots]
        self.copies = [_copies(slots) for slots in self.slots]
