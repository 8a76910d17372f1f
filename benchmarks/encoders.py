"""Encoders beside pandas, TorchRec's managed collisions and Python dicts; their memory; and checksums."""

import heapq
import tempfile
import time
import timeit
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.timing import markdown, race
from benchmarks.workloads import BATCHES
from jagged import IdMap, KeyedJaggedTensor, Vocabulary
from tbe import EmbeddingBagCollection, Table, load

rng = np.random.default_rng(0)


def as_text(ids: np.ndarray) -> pa.Array:
    return pa.array(ids).cast(pa.large_string())


def versus(case: str, peer: str, ours: float, theirs: float, unit: str) -> list[str]:
    return [case, f"{ours:.3g} {unit}", f"{theirs:.3g} {unit}, {peer}", f"{theirs / ours:.2f}x"]


def lookups(text: bool, size: int = 2_000_000, count: int = 100_000) -> list[str]:
    """Uniform ids, a tenth of them unknown. pandas gets its own strings, already Python objects."""
    ids = rng.integers(0, 2**40 if text else 2**63, size + size // 9)
    known = pd.unique(ids[:size])
    queries = [rng.choice(ids, count) for _ in range(BATCHES)]
    if text:
        known = as_text(known)
        queries = [as_text(query) for query in queries]
    vocabulary = Vocabulary(known)
    index = pd.Index(np.asarray(known), dtype=object if text else None)
    theirs = [pd.Index(np.asarray(query), dtype=index.dtype) for query in queries]
    np.testing.assert_array_equal(vocabulary(queries[0]), index.get_indexer(theirs[0]) + 1)
    calls = {"ours": lambda b: vocabulary(queries[b]), "theirs": lambda b: index.get_indexer(theirs[b])}
    times = [seconds / count * 1e9 for seconds in race(calls, rounds=3).values()]
    case = f"`Vocabulary` of {size:,} {'strings, from Arrow' if text else 'integers'}"
    return versus(case, "`get_indexer`", *times, "ns an id")


def stream(num_rows: int, calls: int, size: int, exponent: float = 1.0) -> np.ndarray:
    """Scattered 63-bit ids, by Zipf's law over 20 times the map's rows."""
    odds = np.arange(1, 20 * num_rows + 1) ** -exponent
    return rng.choice(rng.integers(0, 2**62, len(odds)), (calls, size), p=odds / odds.sum())


def admission(evict: str, interval: int, num_rows: int = 1_000_000, size: int = 16_384) -> list[str]:
    """TorchRec admits only at every `interval`-th call; an IdMap does at each."""
    import torch
    from torchrec import JaggedTensor
    from torchrec.modules import mc_modules

    policy = {"lru": mc_modules.LRU_EvictionPolicy, "lfu": mc_modules.LFU_EvictionPolicy}[evict]()
    module = mc_modules.MCHManagedCollisionModule(num_rows, torch.device("cpu"), policy, interval)
    id_map = IdMap(num_rows, evict=evict)

    def theirs(ids: np.ndarray) -> np.ndarray:
        batch = JaggedTensor(values=torch.from_numpy(ids), lengths=torch.ones(len(ids), dtype=torch.int64))
        return module({"f": batch})["f"].values().numpy()

    filling = rng.integers(0, 2**62, (interval, num_rows // interval))
    times = []
    batches = stream(num_rows, 3 * max(interval, 3), size).reshape(3, -1, size)
    for call in (lambda ids: id_map.admit(ids)[0], theirs):
        for ids in filling:
            call(ids)
        rounds = []
        for part in batches:
            start = time.perf_counter()
            rows = [call(ids) for ids in part]
            rounds.append((time.perf_counter() - start) / len(part))
        times.append(np.median(rounds) * 1e3)
        pairs = np.unique([rows[-1], part[-1]], axis=1)[0]  # but for a shared row, none has two ids
        assert np.count_nonzero(np.bincount(pairs) > 1) <= (call is theirs)
    assert id_map.evicted
    case = f'`admit` of {size:,} ids, full `"{evict}"` map of {num_rows:,}'
    return versus(case, f"MCH at interval {interval}", *times, "ms")


def request() -> list[str]:
    """One sample of three single ids and a history of 20, from raw text to pooled rows."""
    words = as_text(np.arange(10**9, 10**9 + 100_000))
    sizes = {"user": 1, "item": 1, "shop": 1, "history": 20}
    vocabulary = Vocabulary(words)
    names = np.asarray(words)
    rows = {word: row for row, word in enumerate(words.to_pylist(), 1)}
    keys = list(sizes)
    tables = [Table(key, len(vocabulary), 32) for key in keys]
    bags = EmbeddingBagCollection(tables, encoders=dict.fromkeys(keys, vocabulary))
    requests = [{key: [rng.choice(names, n).tolist()] for key, n in sizes.items()} for _ in range(BATCHES)]

    def ours(b: int) -> np.ndarray:
        return bags(bags.encode(requests[b])).values()

    def by_hand(b: int) -> np.ndarray:
        values = np.array([rows.get(id_, 0) for (ids,) in requests[b].values() for id_ in ids])
        lengths = [len(ids) for (ids,) in requests[b].values()]
        return bags(KeyedJaggedTensor(keys, values, lengths=lengths)).values()

    np.testing.assert_array_equal(ours(0), by_hand(0))
    times = [seconds * 1e6 for seconds in race({"ours": ours, "theirs": by_hand}, rounds=5).values()]
    return versus("One request of 4 text features, encoded and looked up", "dicts", *times, "µs")


def checksums() -> list[str]:
    """Beside reading the file's bytes, which verifies nothing."""
    bags = EmbeddingBagCollection([Table("table", 1 << 20, 64)])
    with tempfile.TemporaryDirectory() as folder:
        bags.save(path := Path(folder, "model"))
        assert np.array_equal(load(path).weights("table"), bags.weights("table"))
        calls = [lambda: load(path), lambda: np.fromfile(path, np.uint8)]
        times = np.median([[timeit.timeit(call, number=1) for call in calls] for _ in range(5)], axis=0) * 1e3
    return versus("`tbe.load` of 256 MiB from the page cache, verified", "`np.fromfile`", *times, "ms")


def exact_hits(batches: np.ndarray, num_rows: int, evict: str) -> int:
    """The policy on a dict. Its "lfu" never lets a resident's count fade, and breaks ties by age."""
    scores: dict[int, tuple[int, int]] = {}
    hits = 0
    for clock, ids in enumerate(batches.tolist()):
        counts = Counter(ids)
        hits += sum(count for id_, count in counts.items() if id_ in scores)
        excess = len(scores) + sum(id_ not in scores for id_ in counts) - (num_rows - 1)
        for id_ in heapq.nsmallest(max(excess, 0), scores.keys() - counts.keys(), scores.get):
            del scores[id_]
        for id_, count in counts.items():
            scores[id_] = (scores.get(id_, (0, 0))[0] + count if evict == "lfu" else 0, clock)
    return hits


def hit_rate(evict: str, exponent: float, num_rows: int = 2000) -> list[str]:
    batches = stream(num_rows, 1500, 256, exponent)
    id_map = IdMap(num_rows, evict=evict)
    hits = 0
    for ids in batches:
        hits += np.count_nonzero(id_map(ids))
        id_map.admit(ids)
    rates = hits / batches.size, exact_hits(batches, num_rows, evict) / batches.size
    return [f'`"{evict}"`, exponent {exponent}', *(f"{rate:.2%}" for rate in rates)]


def vocabulary_peak(width: int, size: int = 200_000) -> list[str]:
    words = pa.array([f"{number:0{width}}" for number in range(size)])
    Vocabulary(words[:9])
    tracemalloc.start()
    Vocabulary(words)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return [
        f"Peak of building a vocabulary of {width}-byte ids",
        f"{peak / (size * width):.1f} times their text",
    ]


def id_map_growth(num_rows: int = 50_000) -> list[str]:
    def feed(id_map: IdMap, calls: range) -> int:
        for call in calls:
            id_map.admit(as_text(np.arange(10_000) // 2 + 10**9 + 10_000 * call))
        return tracemalloc.get_traced_memory()[0]

    feed(IdMap(9, min_count=2), range(2))
    tracemalloc.start()
    id_map = IdMap(num_rows, min_count=2)
    early = feed(id_map, range(40))
    late = feed(id_map, range(40, 400))
    tracemalloc.stop()
    case = f"`IdMap({num_rows}, min_count=2)` after 200,000 new text ids, and after 2 million"
    return [case, f"{early / 2**20:.1f} MiB, {late / 2**20:.1f} MiB"]


def main() -> None:
    admissions = [admission(evict, interval) for evict in ("lru", "lfu") for interval in (1, 10)]
    admissions.append(admission("lfu", 1, 100_000, 4096))
    admissions.append(admission("lru", 1, 300_000, 80_000))
    speeds = [lookups(False), lookups(True), *admissions, request(), checksums()]
    hit_rates = [hit_rate(evict, exponent) for evict in ("lru", "lfu") for exponent in (0.8, 1.1)]
    memory = [*map(vocabulary_peak, (8, 36, 200)), id_map_growth()]
    print(markdown(["Case", "jagged-tbe", "Peer", "Speed-up"], speeds), end="\n\n")
    print(markdown(["Hit rate", "`IdMap`", "Exact policy"], hit_rates), end="\n\n")
    print(markdown(["Memory", "Measured"], memory))


if __name__ == "__main__":
    main()
