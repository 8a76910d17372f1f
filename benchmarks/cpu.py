"""The workloads on the CPU, beside FBGEMM and PyTorch."""

import functools
import statistics
import sys
from pathlib import Path

import numpy as np
import torch

import jagged
from benchmarks import limits, peers
from benchmarks.timing import markdown, milliseconds, race, write_headline
from benchmarks.workloads import WORKLOADS, Workload
from optim import SGD, RowwiseAdagrad

ROOT = Path(__file__).parent.parent
LR = 1e-3
# Ours, FBGEMM's, and PyTorch's dense one. PyTorch has no row-wise Adagrad, so its plain one stands in.
OPTIMIZERS = {
    "SGD": (SGD, "EXACT_SGD", torch.optim.SGD),
    "row-wise Adagrad": (RowwiseAdagrad, "EXACT_ROWWISE_ADAGRAD", torch.optim.Adagrad),
}
DENSE_UP_TO = 10_000  # rows; a dense optimizer steps them all, so it cannot compete on larger tables
INDEX_DTYPES = (torch.int32, torch.int64)  # FBGEMM is timed with both


def against_fastest(times: dict[str, float]) -> tuple[float, float, str]:
    peer = min((name for name in times if name.startswith(("FBGEMM", "PyTorch"))), key=times.get)
    return times["ours"], times[peer] / times["ours"], peer.split()[0]


def lookup(workload: Workload, batches: list) -> tuple[tuple[float, float, str], float]:
    """The race, and the seconds that a bare gather of the same rows takes."""
    collection = workload.collection()
    inputs = workload.jagged(batches)
    tables = [collection.weights(key) for key in workload.keys]
    module = peers.fbgemm(workload, tables, "EXACT_SGD", LR)
    contenders = {
        "ours": lambda b: collection(inputs[b]).values(),
        "PyTorch": peers.torch_lookup(
            [torch.from_numpy(t) for t in tables], peers.per_table(workload, batches)
        ),
    }
    for dtype in INDEX_DTYPES:
        contenders[f"FBGEMM {dtype}"] = lambda b, theirs=peers.tensors(batches, dtype): module(*theirs[b])  # noqa: B008
    spans = [
        [ids[o[t * workload.batch] : o[(t + 1) * workload.batch]] for ids, o in batches]
        for t in range(len(tables))
    ]
    gathers = [limits.gather(table, ids) for table, ids in zip(tables, spans)]
    with torch.no_grad():
        for call in contenders.values():
            np.testing.assert_allclose(contenders["ours"](0), call(0), rtol=1e-4, atol=1e-6)
        times = race({**contenders, "gather": lambda b: [gather(b) for gather in gathers]})
    return against_fastest(times), times["gather"]


def step(workload: Workload, batches: list, optimizer: str) -> tuple[float, float, str]:
    ours, theirs, dense = OPTIMIZERS[optimizer]
    collection = workload.collection(optimizer=ours(lr=LR))
    inputs = workload.jagged(batches)
    grad = workload.gradient()
    torch_grad = torch.from_numpy(grad)
    tables = [collection.weights(key) for key in workload.keys]
    module = peers.fbgemm(workload, tables, theirs, LR)
    contenders = {"ours": lambda b: (collection(inputs[b]), collection.update(inputs[b], grad))}
    for dtype in INDEX_DTYPES:
        tensors = peers.tensors(batches, dtype)
        contenders[f"FBGEMM {dtype}"] = lambda b, tensors=tensors: module(*tensors[b]).backward(torch_grad)
    contenders["ours"](0)
    contenders[f"FBGEMM {torch.int64}"](0)
    for table, other in zip(tables, module.split_embedding_weights()):
        assert np.abs(table - other.numpy()).max() < 1e-5, "the steps disagree"
    torch_tables = [torch.from_numpy(table) for table in tables]
    by_table = peers.per_table(workload, batches)
    if ours is SGD:
        sparse_sgd = functools.partial(torch.optim.SGD, lr=LR)
        contenders["PyTorch"] = peers.torch_step(torch_tables, by_table, sparse_sgd, torch_grad)
    if max(workload.rows) <= DENSE_UP_TO:
        fused = functools.partial(dense, lr=LR, fused=True)
        copies = [table.clone() for table in torch_tables]
        contenders["PyTorch dense"] = peers.torch_step(copies, by_table, fused, torch_grad, sparse=False)
    return against_fastest(race(contenders, rounds=5))


def plot(ratios: dict[str, list[float]]) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 2.8), layout="constrained")
    for i, (label, values) in enumerate(ratios.items()):
        axes.bar_label(
            axes.bar(np.arange(len(values)) + 0.28 * (i - 1), values, 0.27, label=label), fmt="%.1f", size=8
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(WORKLOADS)), WORKLOADS)
    axes.set_ylabel("times the fastest peer's speed")
    axes.margins(y=0.1)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(ROOT / "docs" / "performance.png", dpi=110)


def main() -> None:
    torch.set_num_threads(jagged.get_num_threads())
    names = sys.argv[1:] or list(WORKLOADS)
    ratios = {"lookup": [], **{f"lookup + update, {name}": [] for name in OPTIMIZERS}}
    table = []
    for name in names:
        workload = WORKLOADS[name]
        batches = workload.batches()
        first, gather = lookup(workload, batches)
        results = [first, *(step(workload, batches, optimizer) for optimizer in OPTIMIZERS)]
        for values, result in zip(ratios.values(), results):
            values.append(result[1])
        cells = [f"**{ratio:.2f}x** {peer}, {milliseconds(time)}" for time, ratio, peer in results]
        row_bytes = 4e-9 * workload.batch * sum(workload.dims) * workload.ids_per_bag
        table.append([f"`{name}`", *cells, f"{row_bytes / first[0]:.0f}", f"{row_bytes / gather:.0f}"])
        print(*table[-1], file=sys.stderr)
    table.append(
        ["geometric mean", *(f"**{statistics.geometric_mean(v):.2f}x**" for v in ratios.values()), "", ""]
    )
    print(markdown(["Workload", *ratios, "lookup, GB/s", "bare gather, GB/s"], table))
    read, size = limits.streaming_read()
    speed = size / race({"read": read})["read"] / 1e9
    print(f"\n{limits.hardware()}; streaming read {speed:.0f} GB/s; torch {torch.__version__}.")
    if not sys.argv[1:]:
        plot(ratios)
        for label, values in ratios.items():
            write_headline(f"L{label[1:]}".replace("+", "and"), values)


if __name__ == "__main__":
    main()
