"""The shapes that every benchmark uses."""

import functools
from dataclasses import dataclass

import numpy as np

from jagged import KeyedJaggedTensor
from tbe import EmbeddingBagCollection, Table

BATCHES = 8


@functools.lru_cache(2)
def _zipf_cdf(rows: int) -> np.ndarray:
    cdf = np.cumsum(np.arange(1, rows + 1) ** -1.05)
    return cdf / cdf[-1]


@dataclass(frozen=True)
class Workload:
    """One feature per table. Lengths are Poisson unless `exact`."""

    rows: list[int]
    dims: list[int]
    batch: int
    ids_per_bag: float
    ids: str = "skewed"  # Zipf(1.05) over a shuffled table; or "uniform"; or "hot": one id is half of all
    exact: bool = False

    @property
    def keys(self) -> list[str]:
        return [f"t{i}" for i in range(len(self.rows))]

    def _draw(self, rng: np.random.Generator, rows: int, count: int) -> np.ndarray:
        if self.ids == "skewed":
            return rng.permutation(rows)[np.searchsorted(_zipf_cdf(rows), rng.random(count))]
        ids = rng.integers(0, rows, count)
        return np.where(rng.random(count) < 0.5, rows // 2, ids) if self.ids == "hot" else ids

    def batches(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Key-major int32 (ids, offsets) pairs. The hot rows are the same in all of them."""
        rng = np.random.default_rng(0)
        shape = (len(self.rows), BATCHES, self.batch)
        lengths = (
            np.full(shape, int(self.ids_per_bag)) if self.exact else rng.poisson(self.ids_per_bag, shape)
        )
        ids = [
            np.split(self._draw(rng, rows, counts.sum()), counts.cumsum()[:-1])
            for rows, counts in zip(self.rows, lengths.sum(2))
        ]
        return [
            (
                np.concatenate([table[b] for table in ids]).astype("i4"),
                np.r_[0, lengths[:, b].cumsum()].astype("i4"),
            )
            for b in range(BATCHES)
        ]

    def jagged(self, batches: list[tuple[np.ndarray, np.ndarray]]) -> list[KeyedJaggedTensor]:
        return [KeyedJaggedTensor(self.keys, ids, offsets=offsets) for ids, offsets in batches]

    def collection(self, dtype: str = "float32", **settings: object) -> EmbeddingBagCollection:
        tables = [
            Table(key, rows, dim, dtype=dtype) for key, rows, dim in zip(self.keys, self.rows, self.dims)
        ]
        return EmbeddingBagCollection(tables, seed=0, **settings)

    def gradient(self) -> np.ndarray:
        return np.random.default_rng(1).standard_normal((self.batch, sum(self.dims)), np.float32)

    def lookup_bytes(self) -> float:
        """The rows that a float32 lookup reads, plus its output."""
        return 4 * self.batch * sum(self.dims) * (self.ids_per_bag + 1)


WORKLOADS = {
    "small": Workload([10_000] * 4, [16] * 4, 128, 5),
    "onehot": Workload(np.geomspace(3, 1e6, 26).round().astype(int).tolist(), [64] * 26, 2048, 1, exact=True),
    "multihot": Workload([1_000_000] * 8, [64] * 8, 2048, 20),
    "uniform": Workload([1_000_000] * 4, [128] * 4, 1024, 40, "uniform"),
    "single": Workload([5_000_000], [32], 8192, 20),
    "odd": Workload([500_000] * 6, [12, 20, 36, 72, 100, 200], 2048, 10),
    "notebook": Workload([1000, 1700, 3700, 6000], [64] * 4, 2048, 5),
}
