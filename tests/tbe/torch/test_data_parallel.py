"""Two gloo ranks, each a process of this file."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import run_python
from torch_support import (
    DIM,
    ROWS,
    Twin,
    assert_same_tables,
    assert_shares_memory,
    loss_of,
    module,
    random_batch,
    torch,
    train,
)

from jagged import IdMap, Vocabulary
from optim import SGD
from tbe import EmbeddingBagCollection, Table
from tbe.torch import EmbeddingBagModule, TableOptimizer, clip_grad_norm_, dense_parameters

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}


def wrapped(sparse):
    torch.manual_seed(0)
    return torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(sparse, torch.nn.Linear(16, 2)))


def is_alike_on_both(parameter):
    copies = [torch.empty_like(parameter) for _ in range(2)]
    torch.distributed.all_gather(copies, parameter.detach())
    return torch.equal(*copies)


def look_up_under_ddp(encoder):
    bags = EmbeddingBagCollection([Table("a", ROWS, 16)], encoders={"a": encoder})
    wrapped(EmbeddingBagModule(bags, fused=False))(bags.encode({"a": ["pear"]}))


def run_rank(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    ours = module(optimizer=SGD(lr=0.05), seed=rank, fused=False)  # wrapping hands out the rows of rank 0
    twin = Twin(ours.bags, sparse=True)
    for model in map(wrapped, (ours, twin)):
        optimizers = [torch.optim.SGD(dense_parameters(model), lr=0.05)]
        optimizers += [TableOptimizer(model)] if model.module[0] is ours else []
        for step in range(4):
            model.zero_grad()
            with model.no_sync():
                loss_of(model(random_batch(10 * step + rank))).backward()
            loss_of(model(random_batch(100 + 10 * step + rank, samples=step * rank))).backward()
            clip_grad_norm_(model.parameters(), 1.0)
            for optimizer in optimizers:
                optimizer.step()
    assert_same_tables(ours, twin)
    assert_shares_memory(ours)
    assert is_alike_on_both(ours.a.weight) and ours.bags.step == 4

    tables = [Table(name, ROWS, DIM, dtype="bfloat16") for name in "ab"]  # which round by the seed
    model = wrapped(EmbeddingBagModule(EmbeddingBagCollection(tables, seed=rank), fused=False))
    train(model, TableOptimizer(model), [rank, rank + 2])
    assert is_alike_on_both(model.module[0].a.weight)

    with pytest.raises(RuntimeError, match="DistributedDataParallel.*fused=False"):
        wrapped(module())(random_batch(0))
    words = ["fig", "pear"]
    look_up_under_ddp(Vocabulary(words))
    with pytest.raises(ValueError, match="encoders of table 'a' give ids different rows"):
        look_up_under_ddp(Vocabulary(words[rank:]))
    with pytest.raises(ValueError, match="IdMap .* table 'a'"):
        look_up_under_ddp(IdMap(ROWS))
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(
    not torch.distributed.is_available(), reason="PyTorch was built without torch.distributed"
)
def test_two_ranks_train_like_pytorchs_tables(tmp_path):
    def start(rank):
        code = f"import runpy; runpy.run_path({__file__!r})['run_rank']({rank}, {str(tmp_path / 'store')!r})"
        return run_python(code, timeout=120, **LOOPBACK)

    with ThreadPoolExecutor(2) as pool:
        assert [result.returncode for result in pool.map(start, range(2))] == [0, 0]
