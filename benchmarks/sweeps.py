"""A search for cliffs: one parameter at a time moves away from a middling shape."""

import numpy as np

from benchmarks.timing import markdown, race
from benchmarks.workloads import Workload
from optim import RowwiseAdagrad


def shape(dim=32, tables=4, bag=10, batch=2048, ids="uniform") -> Workload:
    return Workload([800_000 // tables] * tables, [dim] * tables, batch, bag, ids, exact=True)


SWEEPS = {
    "dim": {
        d: shape(dim=d) for d in (1, 2, 3, 7, 8, 15, 16, 17, 33, 64, 127, 128, 255, 257, 512, 1023, 1024)
    },
    "tables": {t: shape(tables=t, batch=8192 // t) for t in (1, 3, 10, 50, 500)},
    "ids per bag": {n: shape(bag=n, batch=20_480 // n) for n in (1, 3, 10, 100, 1000, 10_000)},
    "batch": {b: shape(batch=b) for b in (1, 16, 128, 512, 2048, 8192, 65_536)},
    "ids": {ids: shape(ids=ids) for ids in ("uniform", "skewed", "hot")},
}


def nanoseconds_per_id(workload: Workload) -> list[float]:
    bags = workload.collection(optimizer=RowwiseAdagrad())
    grad = workload.gradient()
    inputs = workload.jagged(workload.batches())
    calls = {"lookup": lambda b: bags(inputs[b]), "update": lambda b: bags.update(inputs[b], grad)}
    return [1e9 * time / len(inputs[0].values()) for time in race(calls, 5, 0.01, 0).values()]


def main() -> None:
    rows = []
    for parameter, workloads in SWEEPS.items():
        # Whole passes, each on new tables, so that a slow spell of the machine does not look like a cliff.
        times = np.median([list(map(nanoseconds_per_id, workloads.values())) for _ in range(3)], axis=0)
        cells = (
            f"**{value}**: {lookup:.1f} / {update:.1f}" for value, (lookup, update) in zip(workloads, times)
        )
        rows.append([parameter, "; ".join(cells)])
    print(markdown(["Varied", "Value: nanoseconds per id, lookup / update"], rows))


if __name__ == "__main__":
    main()
