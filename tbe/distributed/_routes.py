"""What goes to which rank. Every rank works out the same routes from the plan."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from tbe._tables.schema import Schema
from tbe._tables.shard import Shard
from tbe._tables.table import Table
from tbe.distributed._planner import ShardingPlan


class Slot(NamedTuple):
    """One of the collection's outputs, as one shard serves it."""

    output: int
    part: int  # which of the table's shards
    columns: slice  # of the collection's output
    partial: bool  # whether it is a row shard's share of a sum


class Copy(NamedTuple):
    """Columns of a rank's pooled rows, and where they lie in the collection's output."""

    shard: slice
    whole: slice
    adds: bool  # whether an earlier rank has a share of the same sums


def _copies(slots: Sequence[Slot]) -> list[Copy]:
    """Neighbours are merged, because one wide copy is faster than two narrow ones."""
    copies: list[Copy] = []
    for slot in slots:
        start = copies[-1].shard.stop if copies else 0
        shard, whole = slice(start, start + slot.columns.stop - slot.columns.start), slot.columns
        adds = slot.partial and slot.part > 0
        if copies and (copies[-1].whole.stop, copies[-1].adds) == (whole.start, adds):
            last = copies.pop()
            shard, whole = slice(last.shard.start, shard.stop), slice(last.whole.start, whole.stop)
        copies.append(Copy(shard, whole, adds))
    return copies


class Columns:
    """Some slots of each rank, side by side."""

    def __init__(self, slots: Sequence[Sequence[Slot]]) -> None:
        self.copies = [_copies(of_rank) for of_rank in slots]
        self.widths = [copies[-1].shard.stop if copies else 0 for copies in self.copies]


class Routes:
    """A rank's slots are in declared order, but with all partial ones last."""

    def __init__(self, schema: Schema, plan: ShardingPlan) -> None:
        self.schema, self.outputs, self.width = schema, schema.outputs, 0
        self.by_row = [plan.sharding[output.table.name] == "row" for output in self.outputs]
        self.shards = [plan.shards[output.table.name] for output in self.outputs]
        self.slots: list[list[Slot]] = [[] for _ in plan.memory]
        self.sums: list[slice] = []  # the columns of row-sharded outputs
        self.means: dict[str, slice] = {}  # those that pool by mean, by key; their shards only sum
        for index, (key, _, table, pooling) in enumerate(self.outputs):
            first, self.width = self.width, self.width + table.embedding_dim
            for part, (rank, _, columns) in enumerate(self.shards[index]):
                place = slice(first + columns.start, first + columns.stop)
                self.slots[rank].append(Slot(index, part, place, self.by_row[index]))
            if self.by_row[index]:
                self.sums.append(slice(first, self.width))
                if pooling == "mean":
                    self.means[key] = self.sums[-1]
        for slots in self.slots:
            slots.sort(key=lambda slot: slot.partial)
        self.most_slots = max(map(len, self.slots))
        self.keys = [tuple(schema.keys[slot.output] for slot in slots) for slots in self.slots]
        self.everything = Columns(self.slots)
        self.finished = Columns([[slot for slot in slots if not slot.partial] for slots in self.slots])
        self.partial = Columns([[slot for slot in slots if slot.partial] for slots in self.slots])

    def dims(self, rank: int) -> tuple[int, ...]:
        return tuple(slot.columns.stop - slot.columns.start for slot in self.slots[rank])

    def local_tables(self, rank: int) -> list[tuple[Shard, Table]]:
        """Each shard that `rank` holds, and the same as a table of its own.

        Its features are the collection's output keys. Padding is dropped before ids are sent.
        """
        by_name: dict[str, list[Slot]] = {}
        for slot in self.slots[rank]:
            by_name.setdefault(self.outputs[slot.output].table.name, []).append(slot)
        found = []
        for slots in by_name.values():
            first = slots[0]
            table, shard = self.outputs[first.output].table, self.shards[first.output][first.part]
            outputs = [self.outputs[slot.output] for slot in slots]
            local = dataclasses.replace(
                table,
                num_embeddings=len(shard.rows),
                embedding_dim=len(shard.columns),
                features={o.key: "sum" if first.partial else o.pooling for o in outputs},
                init="zeros",
                padding_idx=None,
            )
            found.append((shard, local))
        return found
