"""Life inside a program: threads, shared bags, BLAS, small calls, start-up and memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import jagged
from benchmarks.timing import markdown, race
from benchmarks.workloads import BATCHES, WORKLOADS, Workload
from jagged import KeyedJaggedTensor
from optim import RowwiseAdagrad
from tbe import cpu
from tbe._calls.batch import checked_batch, kernel_batch

Rows = Iterator[tuple[str, str]]

FIRST_STEP = """
import numpy as np, jagged, optim, tbe
bags = tbe.EmbeddingBagCollection([tbe.Table("a", 1000, 64)], optimizer=optim.RowwiseAdagrad())
batch = jagged.KeyedJaggedTensor.from_lists({"a": [[1, 2], [3]]})
bags.update(batch, np.ones_like(bags(batch).values()))
"""


def halves(workload: Workload, inputs: list | None = None) -> tuple[Callable, Callable]:
    collection = workload.collection(optimizer=RowwiseAdagrad(lr=1e-3))
    grad = workload.gradient()
    inputs = inputs or workload.jagged(workload.batches())
    return lambda b: collection(inputs[b]), lambda b: collection.update(inputs[b], grad)


def sorting(workload: Workload, inputs: list | None = None) -> Callable:
    plan = workload.collection()._plan()
    inputs = inputs or workload.jagged(workload.batches())
    batches = [kernel_batch(plan, checked_batch(plan, batch)) for batch in inputs]
    return lambda b: cpu.group_by_row(plan, batches[b])


def in_turn(*calls: Callable, threads: int = jagged.get_num_threads()) -> Callable:
    def run(batch: int) -> None:
        jagged.set_num_threads(threads)
        for call in calls:
            call(batch)

    return run


def thread_scaling() -> Rows:
    one = Workload([20_000], [32], 16_384, 20)
    unequal = Workload([20_000] * 4, [32] * 4, 8192, 1)
    rng = np.random.default_rng(0)
    lengths = np.repeat([40, 1, 1, 1], unequal.batch)
    lopsided = [
        KeyedJaggedTensor(unequal.keys, rng.integers(0, 20_000, lengths.sum()), lengths=lengths)
        for _ in range(BATCHES)
    ]
    for label, case in {"one table": (one,), "one table with 93% of the ids": (unequal, lopsided)}.items():
        speedups = []
        for call in (*halves(*case), sorting(*case)):
            times = race({"one": in_turn(call, threads=1), "two": in_turn(call, threads=2)})
            speedups.append(times["one"] / times["two"])
        result = "lookup {:.2f}x, update {:.2f}x, its sort {:.2f}x".format(*speedups)
        yield f"2 threads against 1, {label}, in cache", result


def shared_bags() -> Rows:
    for sharers in (16, 64):
        stored = Workload([100_000] * 2, [64] * 2, 4096 // sharers, 100, exact=True)
        inverse = np.random.default_rng(0).permuted(np.tile(np.arange(stored.batch), (2, sharers)), axis=1)
        shared = [
            KeyedJaggedTensor(
                stored.keys, ids, offsets=offsets, stride_per_key=[stored.batch] * 2, inverse_indices=inverse
            )
            for ids, offsets in stored.batches()
        ]
        full = replace(stored, batch=4096)
        quick = halves(full, shared)
        slow = halves(full, [batch.expand() for batch in shared])
        for call in (quick[1], slow[1]):
            call(0)
        np.testing.assert_allclose(quick[0](1).values(), slow[0](1).values(), atol=1e-5)
        times = [race({"shared": a, "expanded": b}) for a, b in zip(quick, slow)]
        yield (
            f"bags of 100 ids that {sharers} of 4,096 samples share, against the expanded batch",
            "lookup {:.1f}x, update {:.1f}x".format(*(t["expanded"] / t["shared"] for t in times)),
        )


def beside_blas() -> Rows:
    workload = WORKLOADS["multihot"]
    lookup, update = halves(workload)
    x = workload.gradient()
    w = np.ones((512, 256), np.float32)
    parts = {"lookup": lookup, "product": lambda b: x @ w, "update": update}
    whole = {"threads": in_turn(*parts.values()), "serial": in_turn(*parts.values(), threads=1)}
    times = race({**{name: in_turn(part) for name, part in parts.items()}, **whole}, seconds=0.1, pause=0.25)
    label = "lookup, matrix product and update in turn (`multihot`)"
    alone = sum(times[name] for name in parts)
    together = times["threads"]
    serial = times["serial"]
    yield (
        label,
        f"{together / alone:.2f}x the time of the parts alone, {together / serial:.2f}x that on 1 thread",
    )
    in_turn()(0)


def small_calls() -> Rows:
    workload = replace(WORKLOADS["small"], batch=1)
    batches = workload.batches()
    keys = workload.keys
    lengths = [np.diff(offsets) for _, offsets in batches]
    lists = [batch.to_lists() for batch in workload.jagged(batches)]
    calls = {
        "lookup of one sample over 4 tables": halves(workload)[0],
        "building its KJT from arrays": lambda b: KeyedJaggedTensor(keys, batches[b][0], lengths=lengths[b]),
        "building it with `from_lists`": lambda b: KeyedJaggedTensor.from_lists(lists[b]),
    }
    calls["update of 8 samples over 3 tables"] = halves(Workload([1000] * 3, [16] * 3, 8, 3))[1]
    for label, seconds in race(calls).items():
        yield label, f"{seconds * 1e6:.1f} µs"


def start_up() -> Rows:
    def seconds(code: str, cache: str) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", code], env={**os.environ, "NUMBA_CACHE_DIR": cache}, check=True)
        return time.perf_counter() - start

    rounds = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([seconds(code, cache) for code in ("import torchrec", FIRST_STEP, FIRST_STEP)])
    theirs, cold, warm = map(statistics.median, zip(*rounds))
    for label, ours in (("empty", cold), ("full", warm)):
        yield (
            f"new process to first step, {label} compile cache",
            f"{ours:.2f} s, {ours / theirs:.2f}x `import torchrec`",
        )


def scratch(update: Callable) -> int:
    tracemalloc.start()
    update(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def memory() -> Rows:
    base = Workload([200_000] * 4, [32] * 4, 2048, 20, "uniform")
    cases = {"base": base, "batch": replace(base, batch=20_480), "rows": replace(base, rows=[2_000_000] * 4)}
    updates = {name: halves(workload)[1] for name, workload in cases.items()}
    times = race(updates)
    sizes = {name: scratch(update) for name, update in updates.items()}
    for name in ("batch", "rows"):
        yield (
            f"update at ten times the {name}",
            f"{times[name] / times['base']:.1f}x the time, {sizes[name] / sizes['base']:.1f}x the scratch",
        )
    if Path("/proc/self/statm").exists():
        step = in_turn(*halves(replace(WORKLOADS["small"], batch=1024)))
        resident = []
        for steps in (100, 10_000):
            for i in range(steps):
                step(i % BATCHES)
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
        yield "growth of resident memory over 10,000 steps", f"{(resident[1] - resident[0]) // 1024} KiB"


def main() -> None:
    parts = (thread_scaling, shared_bags, beside_blas, small_calls, start_up, memory)
    chosen = [part for part in parts if part.__name__ in sys.argv[1:]] or parts
    print(markdown(["Case", "Result"], [row for part in chosen for row in part()]))


if __name__ == "__main__":
    main()
