"""Lookups and steps on a GPU, beside PyTorch and, if its GPU build is installed, FBGEMM."""

import sys
from collections.abc import Callable

import cupy
import torch

from benchmarks import peers
from benchmarks.timing import markdown, milliseconds, race
from benchmarks.workloads import BATCHES, Workload
from optim import SGD, Adagrad

LR = 1e-3
OPTIMIZERS = {
    "SGD": (SGD(LR), lambda p: torch.optim.SGD(p, LR), "EXACT_SGD"),
    "Adagrad": (Adagrad(LR), lambda p: torch.optim.Adagrad(p, LR, eps=1e-8), "EXACT_ADAGRAD"),
}


def workloads() -> dict[str, Workload]:
    """Tables that take an eighth of the card, since three contenders each hold them and their state."""
    rows = cupy.cuda.runtime.memGetInfo()[1] // 8 // (8 * 128 * 4)
    return {
        "uniform, dim 128": Workload([rows] * 8, [128] * 8, 16_384, 40, "uniform"),
        "skewed, dim 64": Workload([rows] * 8, [64] * 8, 32_768, 20),
        "one hot row, dim 32": Workload([rows] * 2, [32] * 2, 32_768, 20, "hot"),
        "one id a bag, dim 64": Workload([rows // 4] * 26, [64] * 26, 65_536, 1, exact=True),
    }


def gpu_race(contenders: dict[str, Callable]) -> dict[str, float]:
    def waiting(call: Callable) -> Callable:
        return lambda b: (call(b), b == BATCHES - 1 and torch.cuda.synchronize())

    return race({name: waiting(call) for name, call in contenders.items()})


def compare(workload: Workload, batches: list, optimizer: str) -> tuple[dict[str, float], dict[str, float]]:
    ours, torch_optimizer, fbgemm_optimizer = OPTIMIZERS[optimizer]
    bags = workload.collection(optimizer=ours, device="cuda")
    inputs, grad = [batch.to("cuda") for batch in workload.jagged(batches)], cupy.asarray(workload.gradient())
    tables = [torch.from_dlpack(bags.weights(key)).clone() for key in workload.keys]
    split, torch_grad = peers.per_table(workload, batches, "cuda"), torch.from_dlpack(grad)
    lookups = {"ours": lambda b: bags(inputs[b]).values(), "PyTorch": peers.torch_lookup(tables, split)}
    steps = {
        "ours": lambda b: (bags(inputs[b]), bags.update(inputs[b], grad)),
        "PyTorch": peers.torch_step(tables, split, torch_optimizer, torch_grad),
    }
    try:
        module = peers.fbgemm(workload, tables, fbgemm_optimizer, LR, gpu=True)
    except (ImportError, AssertionError, RuntimeError) as error:
        print(f"FBGEMM is left out: {error}", file=sys.stderr)
    else:
        theirs = [(ids.cuda(), offsets.cuda()) for ids, offsets in peers.tensors(batches, torch.int64)]
        lookups["FBGEMM"] = lambda b: module(*theirs[b]).detach()
        steps["FBGEMM"] = lambda b: module(*theirs[b]).backward(torch_grad)
    for _ in range(2):  # before a step, and after one
        torch.testing.assert_close(
            torch.from_dlpack(lookups["ours"](0)), lookups["PyTorch"](0), rtol=1e-3, atol=1e-3
        )
        steps["ours"](0), steps["PyTorch"](0)
    return gpu_race(lookups), gpu_race(steps)


def cell(times: dict[str, float]) -> str:
    ratios = [f"{time / times['ours']:.2f}x {name}" for name, time in times.items() if name != "ours"]
    return ", ".join([milliseconds(times["ours"]), *ratios])


def main() -> None:
    source, target = cupy.ones((2, 1 << 28), "float32")
    copy_speed = 2 * source.nbytes / gpu_race({"copy": lambda b: cupy.copyto(target, source)})["copy"]
    rows = []
    for name, workload in workloads().items():
        batches, steps = workload.batches(), []
        for optimizer in OPTIMIZERS:
            cupy.get_default_memory_pool().free_all_blocks()
            torch.cuda.empty_cache()
            lookup, step = compare(workload, batches, optimizer)
            steps.append(cell(step))
        speed = workload.lookup_bytes() / lookup["ours"]
        rows.append([name, cell(lookup), f"{speed / 1e9:.0f} ({speed / copy_speed:.0%} of a copy)", *steps])
    print(markdown(["Workload", "lookup", "lookup, GB/s", *(f"step, {name}" for name in OPTIMIZERS)], rows))
    print(f"\n{torch.cuda.get_device_name()}; a device-to-device copy moves {copy_speed / 1e9:.0f} GB/s.")


if __name__ == "__main__":
    main()
