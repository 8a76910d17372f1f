"""Training steps through the PyTorch modules, beside PyTorch's own tables and the bare collection."""

import numpy as np
import torch

import tbe
from benchmarks import peers
from benchmarks.timing import markdown, milliseconds, race
from benchmarks.workloads import WORKLOADS, Workload
from optim import SGD, Adagrad, Optimizer, RowwiseAdagrad
from tbe.torch import EmbeddingBagModule, EmbeddingModule, TableOptimizer

LR = 0.01
HISTORIES = Workload([4000], [64], 256, 50)


def module_step(module, inputs, grad):
    optimizer = None if module.fused else TableOptimizer(module)

    def step(b):
        output = module(inputs[b])
        if isinstance(output, dict):
            (rows,) = output.values()
            rows.backward(grad[: len(rows)])
        else:
            output.backward(grad)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def row(label: str, peer: str, ours: float, theirs: float) -> list[str]:
    return [label, milliseconds(ours), peer, milliseconds(theirs), f"{theirs / ours:.2f}x"]


def unfused(workload: Workload, batches: list) -> list[str]:
    bags, grad = workload.collection(optimizer=Adagrad(LR)), torch.from_numpy(workload.gradient())
    tables = [torch.from_numpy(bags.weights(key).copy()) for key in workload.keys]

    def adagrad(parameters):
        optimizer = torch.optim.Adagrad(parameters, LR, eps=1e-8)
        for state in optimizer.state.values():  # on huge pages, as ours is
            state["sum"] = torch.from_numpy(np.zeros(state["sum"].shape, np.float32))
        return optimizer

    ours = module_step(EmbeddingBagModule(bags, fused=False), workload.jagged(batches), grad)
    theirs = peers.torch_step(tables, peers.per_table(workload, batches), adagrad, grad)
    ours(0), theirs(0)
    # The order of a sum shows where a gradient is nearly 0.
    assert np.mean(np.abs(bags.weights("t0") - tables[0].numpy()) > 1e-6) < 1e-5
    times = race({"ours": ours, "theirs": theirs}, rounds=3)
    return row("`multihot`, unfused, Adagrad", "`nn.EmbeddingBag(sparse=True)`", *times.values())


def fused(workload: Workload, batches: list) -> list[str]:
    inputs, grad = workload.jagged(batches), workload.gradient()
    bags, bare = (workload.collection(optimizer=RowwiseAdagrad(LR)) for _ in range(2))
    steps = {
        "ours": module_step(EmbeddingBagModule(bags, fused=True), inputs, torch.from_numpy(grad)),
        "bare": lambda b: (bare(inputs[b]), bare.update(inputs[b], grad)),
    }
    for step in steps.values():
        step(0)
    np.testing.assert_array_equal(bags.weights("t0"), bare.weights("t0"))
    bare = bags  # both are timed on the same memory, whose place alone can move a time by a fifth
    return row("`multihot`, fused, row-wise Adagrad", "our lookup and `update`", *race(steps).values())


def unpooled(rule: Optimizer, their_rule: type, options: dict) -> list[list[str]]:
    """PyTorch gets the faster of dense and sparse gradients."""
    batches, count, dim = HISTORIES.batches(), HISTORIES.rows[0], HISTORIES.dims[0]
    ids = [torch.from_numpy(values).long() for values, _ in batches]
    grad = torch.randn(max(map(len, ids)), dim, generator=torch.Generator().manual_seed(0))
    start = np.random.default_rng(0).standard_normal((count, dim), np.float32)

    def ours(is_fused):
        sequences = tbe.EmbeddingCollection([tbe.Table("t0", count, dim, init=start)], optimizer=rule)
        module = EmbeddingModule(sequences, fused=is_fused)
        return module_step(module, HISTORIES.jagged(batches), grad), sequences.weights("t0")

    def theirs(sparse):
        table = torch.nn.Embedding.from_pretrained(torch.tensor(start), freeze=False, sparse=sparse)
        optimizer = their_rule(table.parameters(), LR, **options, fused=not sparse)

        def step(b):
            table(ids[b]).backward(grad[: len(ids[b])])
            optimizer.step()
            optimizer.zero_grad()

        return step, table.weight.detach().numpy()

    runs = {"fused": ours(True), "unfused": ours(False), "dense": theirs(False), "sparse": theirs(True)}
    for step, weights in runs.values():
        step(0)
        np.testing.assert_allclose(weights, runs["fused"][1], atol=1e-4)
    times = race({name: step for name, (step, _) in runs.items()})
    best = min("dense", "sparse", key=times.get)
    return [
        row(
            f"4,000 rows, unpooled, {mode}, {type(rule).__name__}",
            f"`nn.Embedding`, {best}",
            times[mode],
            times[best],
        )
        for mode in ("fused", "unfused")
    ]


def main() -> None:
    case = WORKLOADS["multihot"], WORKLOADS["multihot"].batches()
    rows = [unfused(*case), fused(*case)]
    rows += unpooled(SGD(LR), torch.optim.SGD, {})
    rows += unpooled(Adagrad(LR), torch.optim.Adagrad, {"eps": 1e-8})
    print(markdown(["Step", "Module", "Beside", "Its time", "Speed"], rows))


if __name__ == "__main__":
    main()
