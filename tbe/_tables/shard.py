"""Parts of tables, as the planner makes them and a folder of shards records them."""

from typing import Literal, NamedTuple, get_args

from jagged.pickling import blank

Kind = Literal["auto", "table", "row", "column"]
KINDS: tuple[Kind, ...] = get_args(Kind)


class Shard(NamedTuple):
    """The part of a table that one rank holds."""

    rank: int
    rows: range
    columns: range

    def __reduce__(self) -> tuple[object, ...]:
        return blank, ("tbe.distributed:Shard", *self)
