"""Top-k beside `implicit` and Faiss, histories beside an index select, and the segment operations.

python -m benchmarks.retrieval [top_k] [histories] [segments]
"""

import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable

import numpy as np

import jagged
from benchmarks.timing import markdown, milliseconds, race
from benchmarks.workloads import BATCHES

ITEMS, USERS, EVENTS, BATCH, MAX_LENGTH = 200_000, 200_000, 5_000_000, 4096, 50


def slow_race(contenders: dict[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """As `race`, for long calls. Three thread pools take turns, and each spins for a while when idle."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(0.15)
            calls, start = 0, time.perf_counter()
            while time.perf_counter() - start < 0.05:  # wakes the contender's threads
                call()
                calls += 1
            if time.perf_counter() - start < 0.1:  # or else waking was a negligible part of it
                start = time.perf_counter()
                for _ in range(calls):
                    call()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(values) for name, values in times.items()}


def top_k_row(count: int, dim: int, k: int) -> list[str]:
    import faiss
    from implicit.cpu.topk import topk
    from threadpoolctl import threadpool_limits

    rng = np.random.default_rng(0)
    queries, items = (rng.standard_normal((rows, dim), np.float32) for rows in (count, ITEMS))
    index = faiss.IndexFlatIP(dim)
    index.add(items)

    def implicit_with_serial_blas() -> np.ndarray:
        with threadpool_limits(1, "blas"):
            return topk(items, queries, k)[1]

    contenders = {
        "ours": lambda: jagged.top_k(queries, items, k)[0],
        "implicit": lambda: topk(items, queries, k)[1],
        "implicit, serial BLAS": implicit_with_serial_blas,
        "faiss": lambda: index.search(queries, k)[0],
    }
    scores, *others = (call() for call in contenders.values())
    for found in others:
        np.testing.assert_allclose(found, scores, rtol=1e-5)
    tracemalloc.start()
    contenders["ours"]()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    times = slow_race(contenders)
    ours, peers = times["ours"], (min(times["implicit"], times["implicit, serial BLAS"]), times["faiss"])
    beside = [f"{milliseconds(peer)} ({peer / ours:.2f}x)" for peer in peers]
    return [f"B = {count}, dim {dim}, k = {k}", milliseconds(ours), *beside, f"{peak / 2**20:.1f} MiB"]


def top_k() -> str:
    header = [f"Top k of {ITEMS:,} items", "Ours", "`implicit`", "Faiss flat index", "Our peak memory"]
    shapes = [(512, 64, 10), (512, 64, 100), (512, 16, 10), (512, 128, 10), (16, 64, 10), (1, 64, 10)]
    return markdown(header, [top_k_row(*shape) for shape in shapes])


def history_row(label: str, raw_ids: np.ndarray, users: np.ndarray) -> list[str]:
    """The index select reads the same ids, from histories that were cut beforehand for all batches."""
    rng = np.random.default_rng(0)
    owners, items, times = raw_ids[users], rng.integers(0, ITEMS, EVENTS), rng.integers(0, 10**9, EVENTS)
    start = time.perf_counter()
    log = jagged.History(owners, items, times)
    building = time.perf_counter() - start
    events = rng.integers(0, EVENTS, 8 * BATCHES * BATCH)
    cut = log(owners[events], before=times[events], max_length=MAX_LENGTH)
    samples = rng.permutation(len(events))[: BATCHES * BATCH].reshape(BATCHES, BATCH)
    asked, before = owners[events[samples]], times[events[samples]]
    contenders = {
        "history": lambda b: log(asked[b], before=before[b], max_length=MAX_LENGTH),
        "select": lambda b: cut.index_select(samples[b]),
    }
    assert contenders["history"](0).to_lists() == contenders["select"](0).to_lists()
    ours, select = race(contenders).values()
    ids = len(contenders["history"](0).values())
    return [
        label,
        f"{ids:,}",
        milliseconds(ours),
        milliseconds(select),
        f"{ours / select:.2f}x",
        f"{building:.2f} s",
    ]


def histories() -> str:
    rng = np.random.default_rng(0)
    activity = rng.lognormal(0, 1, USERS)
    users = rng.choice(USERS, EVENTS, p=activity / activity.sum())
    header = [
        f"{BATCH:,} histories",
        "Ids",
        "`History`",
        "`index_select`",
        "Time, as a multiple",
        "Indexing the log",
    ]
    owners = {
        "Owners numbered from 0": np.arange(USERS),
        "Random 63-bit owners": rng.integers(0, 2**63, USERS),
    }
    return markdown(header, [history_row(label, raw_ids, users) for label, raw_ids in owners.items()])


def segments() -> str:
    rng = np.random.default_rng(0)
    offsets = jagged.offsets_from_lengths(np.minimum(rng.geometric(1 / 25, BATCH), 200))
    keys, queries = (rng.standard_normal((rows, 64), np.float32) for rows in (offsets[-1], BATCH))
    scores = jagged.segment_dot(keys, offsets, queries)
    weights = jagged.segment_softmax(scores, offsets)
    times = race(
        {
            "`segment_dot`": lambda _: jagged.segment_dot(keys, offsets, queries),
            "`segment_softmax`": lambda _: jagged.segment_softmax(scores, offsets),
            "`segment_sum`, weighted": lambda _: jagged.segment_sum(keys, offsets, weights),
            "`segment_softmax_backward`": lambda _: jagged.segment_softmax_backward(scores, weights, offsets),
            "`segment_repeat`, weighted": lambda _: jagged.segment_repeat(queries, offsets, weights),
            "NumPy's copy of the rows": lambda _: keys.copy(),
        }
    )
    header = [f"{len(keys):,} rows of dim 64 in {BATCH:,} bags", "Time"]
    return markdown(header, [(name, milliseconds(seconds)) for name, seconds in times.items()])


if __name__ == "__main__":
    tables = {table.__name__: table for table in (top_k, histories, segments)}
    print("\n\n".join(tables[name]() for name in sys.argv[1:] or tables))
