"""Top-k beside `implicit` and Faiss, its metrics, histories beside an index select, and segment operations.

python -m benchmarks.retrieval [top_k] [metrics] [histories] [segments]
"""

import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable

import numpy as np

import jagged
import tbe
from benchmarks.timing import markdown, milliseconds, race
from benchmarks.workloads import BATCHES

ITEMS = 200_000
USERS = 200_000
EVENTS = 5_000_000
BATCH = 4096
MAX_LENGTH = 50
QUERIES = 1_000_000
SMALL_CATALOGUE = 4000


def slow_race(contenders: dict[str, Callable[[], object]], rounds: int = 3) -> dict[str, float]:
    """As `race`, for long calls. Three thread pools take turns, and each spins for a while when idle."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(0.15)
            calls = 0
            start = time.perf_counter()
            while time.perf_counter() - start < 0.05:  # wakes the contender's threads
                call()
                calls += 1
            if time.perf_counter() - start < 0.1:  # or else waking was a negligible part of it
                start = time.perf_counter()
                for _ in range(calls):
                    call()
            times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(values) for name, values in times.items()}


def peak_memory(call: Callable[[], object]) -> str:
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return f"{peak / 2**20:.1f} MiB"


def peers(queries: np.ndarray, items: np.ndarray, k: int) -> dict[str, Callable[[], np.ndarray]]:
    """Calls that give the best scores. Each library comes in both of its ways, under the same first word."""
    import faiss
    from implicit.cpu.topk import topk
    from threadpoolctl import threadpool_limits

    index = faiss.IndexFlatIP(items.shape[1])
    index.add(items)

    def implicit_with_serial_blas() -> np.ndarray:
        with threadpool_limits(1, "blas"):
            return topk(items, queries, k)[1]

    def faiss_with_blas_from(threshold: int) -> np.ndarray:
        faiss.cvar.distance_compute_blas_threshold = threshold
        return index.search(queries, k)[0]

    return {
        "implicit threaded": lambda: topk(items, queries, k)[1],
        "implicit serial": implicit_with_serial_blas,
        "faiss with BLAS": lambda: faiss_with_blas_from(0),
        "faiss without": lambda: faiss_with_blas_from(2**31 - 1),
    }


def top_k_row(count: int, dim: int, k: int, bits: int | None = None) -> list[str]:
    """With `bits`, we rank a quantized table, and the others get the floats that it stands for."""
    import faiss

    rng = np.random.default_rng(0)
    queries = rng.standard_normal((count, dim), np.float32)
    items = rng.standard_normal((ITEMS, dim), np.float32)
    bags = tbe.EmbeddingBagCollection([tbe.Table("items", ITEMS, dim, init=items)])
    if bits:
        bags = tbe.quantize(bags, bits)
        items = bags.dequantize("items")
    contenders = {"ours": lambda: bags.top_k("items", queries, k)[0], **peers(queries, items, k)}
    scores, *others = (call() for call in contenders.values())
    for found in others:
        np.testing.assert_allclose(found, scores, rtol=1e-5)
    if bits:
        index = faiss.IndexScalarQuantizer(dim, faiss.ScalarQuantizer.QT_8bit, faiss.METRIC_INNER_PRODUCT)
        index.train(items)
        index.add(items)
        contenders["quantizer"] = lambda: index.search(queries, k)[0]
        np.testing.assert_allclose(contenders["quantizer"](), scores, rtol=0.02)  # it rounds once more
    times = slow_race(contenders)

    def beside(peer: str) -> str:
        own = [seconds for name, seconds in times.items() if name.startswith(peer)]
        return f"{milliseconds(min(own))} ({min(own) / times['ours']:.2f}x)" if own else ""

    label = f"B = {count}, dim {dim}, k = {k}" + (f", {bits} bits" if bits else "")
    cells = map(beside, ["implicit", "faiss", "quantizer"])
    return [label, milliseconds(times["ours"]), *cells, peak_memory(contenders["ours"])]


def top_k() -> str:
    header = [
        f"Top k of {ITEMS:,} items",
        "Ours",
        "`implicit`",
        "Faiss flat index",
        "Faiss 8-bit scalar quantizer",
        "Our peak memory",
    ]
    shapes = [(1, 64, 10, 8), (1, 64, 10), (16, 64, 10), (512, 64, 100), (512, 64, 10)]
    shapes += [(512, 16, 10), (512, 128, 10)]
    return markdown(header, [top_k_row(*shape) for shape in shapes])


def metrics() -> str:
    """The catalogue is small, which makes ranking cheap, and is the hard case for the metrics."""
    rng = np.random.default_rng(0)
    queries = rng.standard_normal((QUERIES, 64), np.float32)
    items = rng.standard_normal((SMALL_CATALOGUE, 64), np.float32)
    lengths = rng.poisson(5, QUERIES) + 1
    truth = jagged.JaggedTensor(rng.integers(0, len(items), lengths.sum()), lengths=lengths)
    ranked = jagged.top_k(queries, items, 10)[1]
    found = jagged.ranking_metrics(ranked, truth, per_query=True)
    for query in range(0, QUERIES, 500):
        for name, expected in jagged.reference.ranking_metrics(ranked[query], truth[query]).items():
            np.testing.assert_allclose(found[name][query], expected)
    contenders = {
        "ranking": lambda: jagged.top_k(queries, items, 10),
        "metrics": lambda: jagged.ranking_metrics(ranked, truth),
    }
    ranking, measuring = slow_race(contenders, rounds=1).values()
    label = f"{QUERIES:,} queries, {SMALL_CATALOGUE:,} items, k = 10"
    row = [label, f"{ranking:.2f} s", milliseconds(measuring), f"{measuring / ranking:.1%}"]
    return markdown(["Evaluation", "`top_k`", "`ranking_metrics`", "Share"], [row])


def history_row(label: str, raw_ids: np.ndarray, users: np.ndarray) -> list[str]:
    """The index select reads the same ids, from histories that were cut beforehand for all batches."""
    rng = np.random.default_rng(0)
    owners = raw_ids[users]
    items = rng.integers(0, ITEMS, EVENTS)
    times = rng.integers(0, 10**9, EVENTS)
    start = time.perf_counter()
    log = jagged.History(owners, items, times)
    building = time.perf_counter() - start
    events = rng.integers(0, EVENTS, 8 * BATCHES * BATCH)
    cut = log(owners[events], before=times[events], max_length=MAX_LENGTH)
    samples = rng.permutation(len(events))[: BATCHES * BATCH].reshape(BATCHES, BATCH)
    asked = owners[events[samples]]
    before = times[events[samples]]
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
    tables = {table.__name__: table for table in (top_k, metrics, histories, segments)}
    print("\n\n".join(tables[name]() for name in sys.argv[1:] or tables))
