"""Tables sharded across the processes of an MPI communicator. Importing this does not start MPI."""

from tbe._tables.shard import Shard
from tbe.distributed._input import DistributedBatch
from tbe.distributed._pipeline import Stage
from tbe.distributed._planner import ShardingPlan, plan_sharding
from tbe.distributed._sharded import ShardedEmbeddingBagCollection, load

__all__ = [
    "DistributedBatch",
    "Shard",
    "ShardedEmbeddingBagCollection",
    "ShardingPlan",
    "Stage",
    "load",
    "plan_sharding",
]
