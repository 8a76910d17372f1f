"""Single-threaded ranks against one single-threaded process.

mpiexec -n 2 python -m benchmarks.sharded [workload]
"""

import os
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from mpi4py import MPI

import jagged
from benchmarks.timing import markdown, milliseconds
from benchmarks.workloads import BATCHES, WORKLOADS
from jagged.backend.runtime.memory import format_bytes
from optim import SGD
from tbe import Table
from tbe.distributed import ShardedEmbeddingBagCollection

ROUNDS = 9
STEPS = 2 * BATCHES
comm = MPI.COMM_WORLD


def alone(call: Callable[[], float]) -> float:
    """Run `call` on rank 0. The others sleep, because a rank that waits in MPI spins."""
    result = call() if comm.rank == 0 else None
    done = comm.Ibarrier()
    while not done.Test():
        time.sleep(0.02)
    return comm.bcast(result)


def main() -> None:
    jagged.set_num_threads(1)
    if hasattr(os, "sched_setaffinity") and len(cores := sorted(os.sched_getaffinity(0))) >= comm.size:
        os.sched_setaffinity(0, {cores[comm.rank]})  # as `mpiexec -bind-to core` would
    name = sys.argv[1] if sys.argv[1:] else "multihot"
    workload = WORKLOADS[name]
    tables = [Table(*shape) for shape in zip(workload.keys, workload.rows, workload.dims)]
    joined = workload.jagged(workload.batches())
    gradient = workload.gradient()
    mine = slice(workload.batch * comm.rank // comm.size, workload.batch * (comm.rank + 1) // comm.size)
    whole = workload.collection(optimizer=SGD()) if comm.rank == 0 else None

    def single() -> float:
        start = time.perf_counter()
        for step in range(STEPS):
            whole(joined[step % BATCHES])
            whole.update(joined[step % BATCHES], gradient)
        return (time.perf_counter() - start) / STEPS

    def sharded(bags: ShardedEmbeddingBagCollection, batches: list, grad: np.ndarray) -> float:
        comm.Barrier()
        start = time.perf_counter()
        upcoming = bags.input_dist(batches[0])
        for step in range(1, STEPS + 1):
            batch = upcoming
            if step < STEPS:
                upcoming = bags.input_dist(batches[step % BATCHES])
            bags(batch)
            bags.update(batch, grad)
        return comm.allreduce(time.perf_counter() - start, MPI.MAX) / STEPS

    alone(single)
    expected = comm.bcast(whole(joined[0]).values() if comm.rank == 0 else None)[mine]
    split = [batch[mine] for batch in joined], gradient[mine]
    full = [joined[(i + comm.rank) % BATCHES] for i in range(BATCHES)], gradient
    rows = []
    for kind, inputs in (("table", split), ("table", full), ("row", split), ("column", split)):
        bags = ShardedEmbeddingBagCollection(tables, comm, sharding=kind, optimizer=SGD(), seed=0)
        sharded(bags, *split)
        np.testing.assert_allclose(bags(split[0][0]).values(), expected, rtol=1e-4, atol=1e-4)
        sharded(bags, *inputs)
        before = bags.profile()
        samples = comm.allreduce(len(inputs[1]))
        pairs = [(alone(single), sharded(bags, *inputs)) for _ in range(ROUNDS)]
        used = np.array([np.subtract(after, before[stage]) for stage, after in bags.profile().items()])
        seconds, sent = comm.allreduce(used).T / (ROUNDS * STEPS)
        rows.append(
            [
                kind,
                f"{samples:,}",
                *map(milliseconds, seconds / comm.size),
                format_bytes(sent[0]),
                format_bytes(sent[1:].sum()),
                *(milliseconds(statistics.median(times)) for times in zip(*pairs)),
                f"{statistics.median(one / many for one, many in pairs) * samples / workload.batch:.2f}x",
            ]
        )
        del bags
    if comm.rank == 0:
        print(
            f"`{name}` with SGD: a step is a lookup and an update. The one process always takes "
            f"{workload.batch:,} samples a step, the ranks share the number in the Samples column, "
            "and throughput compares samples per second. It is the median of the rounds' ratios, "
            "so it can differ from the ratio of the two median times. "
            "Stage times are means over steps and ranks, waiting included; bytes are those that all ranks "
            "send to others in a step.\n"
        )
        totals = ["Ids sent", "Rows and gradients sent", "1 process", f"{comm.size} ranks", "Throughput"]
        print(markdown(["Sharding", "Samples", *before, *totals], rows))


if __name__ == "__main__":
    main()
