"""Which ways of cutting a table give the results of the whole table."""

from optim import Optimizer
from optim._compiler.tracing import trace
from tbe._tables.table import Table


def cut(size: int, ranks: int) -> list[range]:
    """Equal blocks, one for each rank. The last ones are shorter, or empty.

    >>> cut(5, 4)
    [range(0, 2), range(2, 4), range(4, 5), range(5, 5)]
    """
    block = -(-size // ranks)
    return [range(min(rank * block, size), min((rank + 1) * block, size)) for rank in range(ranks)]


def _is_element_wise(optimizer: Optimizer, step: int, dim: int, ranks: int) -> bool:
    whole = trace(optimizer, step, dim)
    if not whole.program.is_element_wise:
        return False
    # A rule can also see the row's length.
    return all(trace(optimizer, step, width) == whole for width in set(map(len, cut(dim, ranks))) - {0, dim})


def why_inexact(
    table: Table, optimizer: Optimizer | None, kind: str, ranks: int, step: int = 1
) -> str | None:
    """What is wrong with sharding `table` this way, if anything. A rule may differ from step to step."""
    if kind == "row" and table.pooling == "max":
        return (
            f"table {table.name!r} cannot be sharded by row: max pooling needs a whole bag on one rank; "
            "shard it by 'table' or 'column'"
        )
    if kind == "column" and optimizer and not _is_element_wise(optimizer, step, table.embedding_dim, ranks):
        return (
            f"table {table.name!r} cannot be sharded by column: {type(optimizer).__name__} needs whole "
            f"rows{f' at step {step}' if step > 1 else ''}; shard it by 'table' or 'row'"
        )
    return None
