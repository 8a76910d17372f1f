"""Lookups and steps on a GPU, beside PyTorch and, if its GPU build is installed, FBGEMM.

`python -m benchmarks gpu --tiny` rehearses every path in seconds, and writes nothing. A PyTorch
without CUDA then runs on the CPU, which checks the results but makes the ratios meaningless.
"""

import dataclasses
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import cupy
import numpy as np

from benchmarks.timing import markdown
from benchmarks.workloads import BATCHES, Workload
from optim import SGD, Adagrad
from tbe import EmbeddingBagCollection

TINY = "--tiny" in sys.argv
LR, ROUNDS = 1e-3, 1 if TINY else 7
BATCH_SIZES = (4, 16) if TINY else (256, 4096, 65_536)
OPTIMIZERS = {"SGD": (SGD, {}, "EXACT_SGD"), "Adagrad": (Adagrad, {"eps": 1e-8}, "EXACT_ADAGRAD")}

Call = Callable[[int], object]  # of a batch's number


class Contender(NamedTuple):
    lookup: Call
    step: Call


class Times(NamedTuple):
    """Seconds per call."""

    wall: float
    host: float  # until the call returns
    gpu: float  # with the GPU kept from running out of work; meaningless for a call that waits


def workloads() -> dict[str, Workload]:
    """Tables far larger than the cache, yet small enough that five contenders hold them and their state."""
    rows = 50 if TINY else cupy.cuda.runtime.memGetInfo()[1] // 24 // (8 * 128 * 4)
    return {
        "uniform, dim 128": Workload([rows] * 8, [128] * 8, 0, 40, "uniform"),
        "skewed, dim 64": Workload([rows] * 8, [64] * 8, 0, 20),
        "one hot row, dim 32": Workload([rows] * 2, [32] * 2, 0, 20, "hot"),
        "one id a bag, dim 64": Workload([rows // 2] * 26, [64] * 26, 0, 1, exact=True),
    }


class Clock:
    """All contenders use the default stream."""

    def __init__(self) -> None:
        self.source, self.target = cupy.ones((2, 1 << (10 if TINY else 28)), "float32")
        self.copy_seconds = 1.0
        self.copy_seconds = self.times({"copy": self.copy})["copy"].wall

    def copy(self, batch: int = 0) -> None:
        cupy.copyto(self.target, self.source)

    def _round(self, call: Call) -> Times:
        cupy.cuda.runtime.deviceSynchronize()
        start = time.perf_counter()
        for batch in range(BATCHES):
            call(batch)
        host = time.perf_counter() - start
        cupy.cuda.runtime.deviceSynchronize()
        wall, first, last = time.perf_counter() - start, cupy.cuda.Event(), cupy.cuda.Event()
        for _ in range(min(int(2 * host / self.copy_seconds) + 1, 200)):  # the host gets ahead meanwhile
            self.copy()
        first.record()
        for batch in range(BATCHES):
            call(batch)
        last.record(), last.synchronize()
        return Times(wall / BATCHES, host / BATCHES, cupy.cuda.get_elapsed_time(first, last) / 1e3 / BATCHES)

    def times(self, calls: dict[str, Call]) -> dict[str, Times]:
        """Medians over rounds in which the contenders alternate, after one round to warm up."""
        rounds = [{name: self._round(call) for name, call in calls.items()} for _ in range(1 + ROUNDS)][1:]
        return {name: Times(*map(statistics.median, zip(*(r[name] for r in rounds)))) for name in calls}


def ours(bags: EmbeddingBagCollection, workload: Workload, batches: list) -> Contender:
    inputs, grad = [batch.to("cuda") for batch in workload.jagged(batches)], cupy.asarray(workload.gradient())
    return Contender(
        lambda b: bags(inputs[b]).values(), lambda b: (bags(inputs[b]), bags.update(inputs[b], grad))
    )


def peers_of(
    bags: EmbeddingBagCollection, workload: Workload, batches: list, optimizer: str
) -> dict[str, Contender]:
    """Each starts from a copy of the rows of `bags`."""
    if importlib.util.find_spec("torch") is None:
        return {}
    import torch

    from benchmarks import peers

    gpu = torch.cuda.is_available()
    if not gpu and not TINY:
        sys.exit("this PyTorch has no CUDA; install one that has, or uninstall it to time only ours")
    place, (_, options, fbgemm_optimizer) = "cuda" if gpu else "cpu", OPTIMIZERS[optimizer]
    tables = [torch.from_dlpack(w.copy() if gpu else w.get()) for w in map(bags.weights, workload.keys)]
    split, grad = peers.per_table(workload, batches, place), torch.from_numpy(workload.gradient()).to(place)
    step = peers.torch_step(tables, split, lambda p: getattr(torch.optim, optimizer)(p, LR, **options), grad)
    found = {"PyTorch": Contender(peers.torch_lookup(tables, split), step)}
    inputs = [(ids.to(place), offsets.to(place)) for ids, offsets in peers.tensors(batches, torch.int64)]

    def fbgemm(checked: bool) -> Contender:
        module = peers.fbgemm(workload, tables, fbgemm_optimizer, LR, gpu, checked)
        return Contender(
            torch.no_grad()(lambda b: module(*inputs[b])), lambda b: module(*inputs[b]).backward(grad)
        )

    try:
        return found | {"FBGEMM": fbgemm(False), "FBGEMM, checked": fbgemm(True)}
    except (ImportError, AssertionError, RuntimeError) as error:
        print(f"FBGEMM is left out: {error}", file=sys.stderr)
        return found


def contenders(
    start: EmbeddingBagCollection, workload: Workload, batches: list, optimizer: str
) -> dict[str, Contender]:
    tables = [dataclasses.replace(table, init=start.weights(table)) for table in start.tables]
    found = peers_of(start, workload, batches, optimizer)
    for name, mode in (("ours", "ignore"), ("ours, checked", "raise")):
        rule = OPTIMIZERS[optimizer][0](LR)
        bags = EmbeddingBagCollection(tables, optimizer=rule, device="cuda", bounds_check=mode)
        found[name] = ours(bags, workload, batches)
    for _ in range(2):  # before a step, and after one
        results = [contender.lookup(0) for contender in found.values()]
        first, *others = (x.get() if isinstance(x, cupy.ndarray) else x.cpu().numpy() for x in results)
        for other in others:
            assert np.linalg.norm(other - first) <= 1e-3 * np.linalg.norm(first), "the contenders disagree"
        for contender in found.values():
            contender.step(0)
    return found


def cells(times: dict[str, Times]) -> list[str]:
    def beside(peer: str, own: str) -> str:
        return f"{times[peer].wall / times[own].wall:.2f}x" if peer in times else "not run"

    own = [f"{seconds * 1e6:,.0f}" for seconds in (*times["ours"], times["ours, checked"].wall)]
    ratios = beside("PyTorch", "ours"), beside("FBGEMM", "ours"), beside("FBGEMM, checked", "ours, checked")
    return [*own, *ratios]


def main() -> None:
    clock, rows = Clock(), []
    copy_speed = 2 * clock.source.nbytes / clock.copy_seconds
    for name, shape in workloads().items():
        start = shape.collection(device="cuda")
        for workload in (dataclasses.replace(shape, batch=size) for size in BATCH_SIZES):
            batches, about = workload.batches(), [name, f"{workload.batch:,}"]
            for optimizer in OPTIMIZERS:
                found = contenders(start, workload, batches, optimizer)
                if optimizer == "SGD":
                    times = clock.times({name: contender.lookup for name, contender in found.items()})
                    share = workload.lookup_bytes() / times["ours"].wall / copy_speed
                    rows.append([*about, "lookup", *cells(times), f"{share:.0%}"])
                    print(*rows[-1], file=sys.stderr)
                times = clock.times({name: contender.step for name, contender in found.items()})
                rows.append([*about, f"step, {optimizer}", *cells(times), ""])
                print(*rows[-1], file=sys.stderr)
                del found
                cupy.get_default_memory_pool().free_all_blocks()
                if "torch" in sys.modules:
                    sys.modules["torch"].cuda.empty_cache()
    times = ["µs", "µs on the host", "µs on the GPU", "µs, checked"]
    ratios = ["against PyTorch", "against FBGEMM", "against FBGEMM, both checked", "of a copy's bandwidth"]
    print(markdown(["Workload", "Batch", "Call", *times, *ratios], rows))
    if importlib.util.find_spec("torch") is not None:
        from benchmarks.gpu_models import races

        rows = []
        for name, own, peer in races(TINY):
            found = clock.times({"ours": own, "PyTorch": peer})
            rows.append(
                [
                    name,
                    f"{found['ours'].wall * 1e6:,.0f}",
                    f"{found['PyTorch'].wall / found['ours'].wall:.2f}x",
                ]
            )
            print(*rows[-1], file=sys.stderr)
        print("\n" + markdown(["Call, with default checks", "µs", "against PyTorch"], rows))
    card = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    print(f"\n{card}; a device-to-device copy moves {copy_speed / 1e9:.0f} GB/s.")


if __name__ == "__main__":
    main()
