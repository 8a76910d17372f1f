"""A sharded collection in a PyTorch model, on two MPI ranks that each run this file."""

import re
import sys

import numpy as np
import pytest
from distributed_support import mpiexec, needs_mpi
from support import ROOT
from torch_support import DIM, ROWS, random_batch, torch

import tbe
from optim import SGD
from tbe.distributed import ShardedEmbeddingBagCollection
from tbe.torch import EmbeddingBagModule

TABLES = [tbe.Table("a", ROWS, DIM), tbe.Table("b", ROWS, DIM, pooling="mean")]


class Model(torch.nn.Module):
    def __init__(self, bags):
        super().__init__()
        torch.manual_seed(0)
        self.tables = EmbeddingBagModule(bags, fused=True)
        self.weight_of_id = torch.nn.Parameter(torch.rand(ROWS))
        self.head = torch.nn.Linear(2 * DIM, 1)

    def forward(self, batch, twice):
        pooled = self.tables(batch, self.weight_of_id[torch.tensor(batch.values())])
        if twice:
            pooled = pooled * self.tables(batch, features=["a"]).repeat(1, 2)
        return (self.head(pooled) - 1).square().mean()


def train(model, samples):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for seed in range(4):
        optimizer.zero_grad()
        model(random_batch(seed, samples=8)[samples], twice=seed % 2).backward()
        optimizer.step()


def compare_with_one_process(comm):
    whole = tbe.EmbeddingBagCollection(TABLES, optimizer=SGD(lr=0.5), seed=0)
    alone = Model(whole)
    train(alone, slice(None))
    sharding = {"a": "row", "b": "table"}
    sharded = ShardedEmbeddingBagCollection(TABLES, comm, sharding=sharding, optimizer=SGD(lr=0.5), seed=0)
    model = Model(sharded)
    train(torch.nn.parallel.DistributedDataParallel(model), slice(4 * comm.rank, 4 * comm.rank + 4))
    assert sharded.step == 4
    torch.testing.assert_close(list(model.parameters()), list(alone.parameters()))
    for table in TABLES:
        rows, _ = sharded.shard(table)
        np.testing.assert_allclose(sharded.weights(table), whole.weights(table)[rows], atol=1e-6)

    with pytest.raises(TypeError, match="got list"):
        model.tables([] if comm.rank else random_batch(0))
    with pytest.raises(RuntimeError, match="only this rank's shards"):
        model.state_dict()
    with pytest.raises(ValueError, match="fused=True"):
        EmbeddingBagModule(sharded, fused=False)


def run_the_manuals_example():
    page = (ROOT / "docs" / "pytorch.md").read_text("utf-8")
    (example,) = (block for block in re.findall(r"^```py\n(.*?)^```", page, re.S | re.M) if "MPI" in block)
    names = {}
    exec(example, names)
    assert names["sharded"].step == 3


@needs_mpi
@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_two_ranks_equal_one_process(tmp_path, monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    status, output = mpiexec(2, __file__, cwd=tmp_path)
    assert status == 0, output


if __name__ == "__main__":
    from mpi4py import MPI

    run_the_manuals_example()  # It starts PyTorch's process group.
    compare_with_one_process(MPI.COMM_WORLD)
    torch.distributed.destroy_process_group()
