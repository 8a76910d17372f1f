"""Cutting batches from a large data set; then index select, permute and padding on `multihot` batches.

python -m benchmarks.jagged_ops [--quick]
"""

import dataclasses
import itertools
import sys
import tracemalloc
from collections.abc import Callable
from typing import Any, NamedTuple

import fbgemm_gpu  # noqa: F401  (registers the operators)
import numpy as np
import scipy.sparse
import torch

import jagged
from benchmarks.timing import markdown, milliseconds, race
from benchmarks.workloads import BATCHES, WORKLOADS, Workload

PADDED_LENGTH = 32  # cuts about one bag in 200
SELECTED = 2048
# The keys, the samples and the mean length. Every data set is far larger than the cache.
DATA_SETS = [(1, 8_000_000, 8), (8, 1_000_000, 10), (26, 1_000_000, 2)]
fbgemm = torch.ops.fbgemm


class Case(NamedTuple):
    """Both calls take a batch number, and return the same list of arrays."""

    ours: Callable[[int], list[np.ndarray]]
    theirs: Callable[[int], Any]


def cases(workload: Workload, dtype: type) -> dict[str, Case]:
    """FBGEMM gets its permutations ready made, and the sizes of its results."""
    rng = np.random.default_rng(0)
    keys = len(workload.keys)
    size = workload.batch
    batches = workload.jagged(
        [(ids.astype(dtype), offsets.astype(dtype)) for ids, offsets in workload.batches()]
    )
    values = [torch.from_numpy(batch.values()) for batch in batches]
    lengths = [torch.from_numpy(batch.lengths().copy()) for batch in batches]
    offsets = [torch.from_numpy(batch.offsets().copy()) for batch in batches]
    samples = [rng.permutation(size) for _ in batches]
    bags = [torch.from_numpy((size * np.arange(keys)[:, None] + s).ravel().astype("i4")) for s in samples]
    key_order = rng.permutation(keys).tolist()
    key_tensor = torch.tensor(key_order, dtype=torch.int32)

    def arrays(batch: jagged.KeyedJaggedTensor) -> list[np.ndarray]:
        return [batch.lengths(), batch.values()]

    return {
        "index select": Case(
            lambda b: arrays(batches[b].index_select(samples[b], len(values[b]))),
            lambda b: fbgemm.permute_1D_sparse_data(bags[b], lengths[b], values[b], None, len(values[b]))[:2],
        ),
        "permute": Case(
            lambda b: arrays(batches[b].permute(key_order)),
            lambda b: fbgemm.permute_2D_sparse_data(
                key_tensor, lengths[b].view(keys, size), values[b], None, len(values[b])
            )[:2],
        ),
        "padding": Case(
            lambda b: [
                jagged.jagged_to_padded_dense(batches[b].values(), batches[b].offsets(), PADDED_LENGTH)
            ],
            lambda b: [fbgemm.jagged_to_padded_dense(values[b], [offsets[b]], [PADDED_LENGTH])],
        ),
    }


def check(case: Case) -> None:
    for b in range(BATCHES):
        for ours, theirs in zip(case.ours(b), case.theirs(b), strict=True):
            np.testing.assert_array_equal(ours.ravel(), theirs.numpy().ravel())


def plain_copy(case: Case) -> Callable[[int], object]:
    """A copy of arrays as large as the result's."""
    results = [case.ours(b) for b in range(BATCHES)]
    return lambda b: [array.copy() for array in results[b]]


def peak_bytes(case: Case) -> int:
    tracemalloc.start()
    case.ours(0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def cut_batches(keys: int, samples: int, mean: int, rounds: int) -> list[str]:
    """A row of the table. Every call takes new random samples, so that no bag is in the cache."""
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 2 * mean + 1, keys * samples, np.int32)
    ids = rng.integers(0, 1 << 20, lengths.sum(), np.int32)
    data = jagged.KeyedJaggedTensor([f"key{k}" for k in range(keys)], ids, lengths=lengths)
    # SciPy has to copy an entry with each id, so the entries are as small as they can be.
    matrix = scipy.sparse.csr_array((np.ones(len(ids), bool), ids, data.offsets().copy()))
    tensors = (torch.from_numpy(lengths), torch.from_numpy(ids))
    first_bags = samples * np.arange(keys, dtype=np.int32)[:, None]

    def ours(indices: np.ndarray) -> np.ndarray:
        return data.index_select(indices).values()

    def with_fbgemm(indices: np.ndarray) -> np.ndarray:
        """It takes lengths and not offsets, so it sums all the data set's lengths in every call."""
        bags = torch.from_numpy((first_bags + indices).ravel())
        return fbgemm.permute_1D_sparse_data(bags, *tensors)[1].numpy()

    def with_scipy(indices: np.ndarray) -> np.ndarray:
        return matrix[(first_bags + indices).ravel()].indices

    draws = rng.integers(0, samples, (1000, SELECTED), np.int32)
    np.testing.assert_array_equal(with_fbgemm(draws[0]), ours(draws[0]))
    np.testing.assert_array_equal(with_scipy(draws[0]), ours(draws[0]))
    fresh = itertools.cycle(draws)
    calls = {f.__name__: lambda _, f=f: f(next(fresh)) for f in (ours, with_fbgemm, with_scipy)}
    seconds = list(race(calls, rounds).values())
    name = f"{keys} x {samples:,}, mean length {mean}"
    return [name, *map(milliseconds, seconds), f"{min(seconds[1:]) / seconds[0]:.1f}x"]


def main() -> None:
    quick = "--quick" in sys.argv
    workload = WORKLOADS["multihot"]
    rounds = 1 if quick else 9
    if quick:
        workload = dataclasses.replace(workload, rows=[1000] * 8, batch=64)
    torch.set_num_threads(jagged.get_num_threads())

    rows = [cut_batches(keys, 5000 if quick else samples, mean, rounds) for keys, samples, mean in DATA_SETS]
    header = [f"{SELECTED:,} random samples of keys x samples", "jagged", "FBGEMM", "SciPy", "Speed-up"]
    print(markdown(header, rows), end="\n\n")

    rows = []
    for dtype in (np.int32, np.int64):
        for name, case in cases(workload, dtype).items():
            check(case)
            ours, theirs, copy = race(
                {"ours": case.ours, "fbgemm": case.theirs, "copy": plain_copy(case)}, rounds
            ).values()
            times = map(milliseconds, (ours, theirs, copy))
            rows.append([name, dtype.__name__, *times, f"{theirs / ours:.2f}x", f"{ours / copy:.2f}x"])
    header = ["Operation", "Ids", "jagged", "FBGEMM", "Plain copy", "Speed-up over FBGEMM", "Time / copy's"]
    print(markdown(header, rows), end="\n\n")

    rows = []
    larger = cases(dataclasses.replace(workload, batch=10 * workload.batch), np.int64)
    for name, small in cases(workload, np.int64).items():
        large = larger[name]
        check(large)
        calls = {
            "small": small.ours,
            "large": large.ours,
            "copy": plain_copy(small),
            "large copy": plain_copy(large),
        }
        seconds = race(calls, rounds)
        growth = (
            seconds["large"] / seconds["small"],
            seconds["large copy"] / seconds["copy"],
            peak_bytes(large) / peak_bytes(small),
        )
        rows.append([name, *(f"{ratio:.1f}x" for ratio in growth)])
    print(markdown(["Ten times the batch, int64", "Time", "A plain copy's time", "Peak memory"], rows))


if __name__ == "__main__":
    main()
