"""Adam beside PyTorch's, half-precision tables, and a user's rule beside the built-in one."""

from dataclasses import dataclass

import numpy as np
import torch

from benchmarks import peers
from benchmarks.timing import markdown, race
from benchmarks.workloads import WORKLOADS, Workload
from optim import PER_ROW, Adam, Optimizer, RowwiseAdagrad
from optim.rowmath import mean, sqrt


@dataclass
class MyAdagrad(Optimizer):
    lr: float = 0.01
    eps: float = 1e-8
    state = {"sum": PER_ROW}

    def rule(self, t, w, g, s):
        s = s + mean(g * g)
        return w - self.lr * g / (sqrt(s) + self.eps), s


def training_step(collection, inputs, grad):
    return lambda b: (collection(inputs[b]), collection.update(inputs[b], grad))


def adam(workload: Workload, batches: list) -> float:
    collection = workload.collection(optimizer=Adam(lr=1e-3))
    grad = workload.gradient()
    tables = [torch.from_numpy(collection.weights(key).copy()) for key in workload.keys]
    ours = training_step(collection, workload.jagged(batches), grad)
    split = peers.per_table(workload, batches)
    theirs = peers.torch_step(
        tables, split, lambda p: torch.optim.SparseAdam(p, 1e-3), torch.from_numpy(grad)
    )
    ours(0)
    theirs(0)
    # SparseAdam adds eps before the bias correction, which shows where a gradient is nearly 0.
    assert np.mean(np.abs(collection.weights("t0") - tables[0].detach().numpy()) > 1e-6) < 1e-4
    times = race({"ours": ours, "theirs": theirs}, rounds=3)
    return times["theirs"] / times["ours"]


def half(workload: Workload, batches: list) -> float:
    inputs = workload.jagged(batches)
    wide = workload.collection()
    narrow = workload.collection("float16")
    np.testing.assert_allclose(narrow(inputs[0]).values(), wide(inputs[0]).values(), atol=2e-5)
    times = race({"wide": lambda b: wide(inputs[b]), "narrow": lambda b: narrow(inputs[b])})
    return times["wide"] / times["narrow"]


def own_rule(workload: Workload, batches: list) -> float:
    inputs = workload.jagged(batches)
    grad = workload.gradient()
    rules = {"own": MyAdagrad(), "built in": RowwiseAdagrad()}
    steps = {
        name: training_step(workload.collection(optimizer=rule), inputs, grad) for name, rule in rules.items()
    }
    times = race(steps, rounds=21)
    return times["built in"] / times["own"]


def main() -> None:
    comparisons = {
        "Adam step, against `torch.optim.SparseAdam`": adam,
        "lookup in float16 tables, against float32": half,
        "step with a user's row-wise Adagrad, against the built-in": own_rule,
    }
    cases = {name: (WORKLOADS[name], WORKLOADS[name].batches()) for name in ("multihot", "uniform")}
    rows = [
        [label, *(f"{compare(*case):.2f}x" for case in cases.values())]
        for label, compare in comparisons.items()
    ]
    print(markdown(["Speed of", *(f"`{name}`" for name in cases)], rows))


if __name__ == "__main__":
    main()
