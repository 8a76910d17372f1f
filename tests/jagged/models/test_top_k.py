"""`top_k` against the reference. Small whole numbers make scores exact, and ties common."""

import tracemalloc

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jagged_support import same, seeds
from support import host, on

import jagged
from jagged import JaggedTensor, reference
from jagged._models import top_k as implementation


@pytest.fixture
def small_blocks(monkeypatch):
    """Several blocks of queries and of items, and several heaps for a query, on tiny inputs."""
    monkeypatch.setattr(implementation, "_BLOCK", {"cpu": 300, "cuda": 40})
    monkeypatch.setattr(implementation, "_QUERIES", {"cpu": 2, "cuda": 2})
    monkeypatch.setattr(implementation, "_ITEMS_PER_HEAP", 2)


def whole(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


def check(device, queries, items, k, bias=None, exclude=None, exclude_on=None):
    bags = None if exclude is None else JaggedTensor.from_dense(exclude).to(exclude_on or device)
    scores, ids = jagged.top_k(on(device, queries), on(device, items), k, bias=on(device, bias), exclude=bags)
    expected_scores, expected_ids = reference.top_k(queries, items, k, bias, exclude)
    same(ids, expected_ids)
    same(scores, expected_scores.astype(np.float32))


def check_random(device, rng, count, num_items, dim, k, **options):
    bias = np.where(rng.random(num_items) < 0.2, -np.inf, whole(rng, num_items)).astype(np.float32)
    exclude = [rng.integers(0, max(num_items, 1), rng.integers(0, num_items + 1)) for _ in range(count)]
    check(device, whole(rng, count, dim), whole(rng, num_items, dim), k, bias, exclude, **options)


@given(seeds, st.integers(0, 5), st.integers(0, 700), st.sampled_from([3, 20]), st.integers(0, 40))
def test_any_sizes(small_blocks, seed, count, num_items, dim, k):
    check_random("cpu", np.random.default_rng(seed), count, num_items, dim, k)


@pytest.mark.parametrize(("dim", "k", "exclude_on"), [(4, 3, None), (4, 60, "cpu"), (3, 2, None)])
def test_blocks_bias_and_exclusions(device, small_blocks, dim, k, exclude_on):
    check_random(device, np.random.default_rng(0), 3, 45, dim, k, exclude_on=exclude_on)


def test_lanes_share_the_chunks_of_a_query(device):
    rng = np.random.default_rng(0)
    check(device, whole(rng, 2, 8), whole(rng, 200, 8), 2)


@pytest.mark.parametrize(("count", "num_items", "k"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_nothing_to_rank(device, count, num_items, k):
    check(device, np.ones((count, 4), np.float32), np.ones((num_items, 4), np.float32), k)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("k", [2, 6, 80])
def test_nan_comes_first_unless_it_is_banned(device, k):
    rng = np.random.default_rng(0)
    queries, items, bias = whole(rng, 3, 4), whole(rng, 70, 4), whole(rng, 70)
    items[[0, 9, 30, 40], 0], items[[5, 6], 1], queries[2, 0] = np.nan, np.inf, np.nan
    bias[[0, 5]], bias[50], bias[51] = -np.inf, np.nan, np.inf
    check(device, queries, items, k, bias)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int8, ">f4"])
def test_other_dtypes_and_strides(small_blocks, dtype):
    rng = np.random.default_rng(0)
    check("cpu", whole(rng, 3, 3).astype(dtype).T, whole(rng, 400, 6).astype(dtype)[::-1, ::2], 5)


def test_16_bit_items_are_multiplied_in_float32(device, small_blocks):
    rng = np.random.default_rng(0)
    check(device, *((100 * whole(rng, count, 4)).astype(np.float16) for count in (2, 25)), 3)


def test_equal_items_tie_however_blas_rounds_them(threads):
    rng = np.random.default_rng(0)
    queries, distinct = (rng.normal(size=(count, 20)).astype(np.float32) for count in (37, 7))
    items = np.tile(distinct, (143, 1))
    threads(1)
    scores, ids = jagged.top_k(queries, items, 143)
    same(ids, (queries @ distinct.T).argmax(axis=1)[:, None] + 7 * np.arange(143))
    np.testing.assert_allclose(scores, reference.top_k(queries, items, 143)[0], rtol=1e-5)
    same(jagged.top_k(queries[3:4], items, 143)[0], scores[3:4])
    threads(3)
    same(jagged.top_k(queries, items, 143)[0], scores)


def test_memory_does_not_grow_with_queries_times_items():
    rng = np.random.default_rng(0)
    queries, items = whole(rng, 2000, 3), whole(rng, 20_000, 3).astype(np.float16)
    jagged.top_k(queries[:1], items, 2)
    tracemalloc.start()
    jagged.top_k(queries, items, 2)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4 * len(queries) * len(items) / 10


def test_cuda_ignores_excluded_ids_that_name_no_item_and_reads_nothing(reads):
    exclude = JaggedTensor(on("cuda", [3, -2, 2**62, 1, 4]), lengths=on("cuda", [4, 1]))
    _, ids = jagged.top_k(
        on("cuda", np.ones((2, 4), "f4")), on("cuda", np.ones((3, 4), "f4")), 3, exclude=exclude
    )
    assert not reads
    assert host(ids).tolist() == [[0, 2, -1], [0, 1, 2]]


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, "queries must be 2-D", {"queries": [1.0, 2.0]}),
        (ValueError, "queries have 2 columns, but items have 1", {"items": [[1.0]]}),
        (TypeError, "items must be real", {"items": [[1j, 1]]}),
        (ValueError, "k must be at least 0", {"k": -1}),
        (TypeError, "k must be an integer", {"k": 1.5}),
        (MemoryError, "the best 1000000000000000 items", {"k": 10**15}),
        (ValueError, "bias has 1 entries, but there are 3", {"bias": [0.0]}),
        (TypeError, "exclude must be a JaggedTensor", {"exclude": [[0]]}),
        (TypeError, "exclude must hold integer ids", {"exclude": JaggedTensor.from_dense([[0.5]])}),
        (ValueError, "exclude has 2 bags", {"exclude": JaggedTensor.from_dense([[0], [1]])}),
        (IndexError, "exclude holds id 3 in bag 0", {"exclude": JaggedTensor.from_dense([[0, 3]])}),
    ],
)
def test_errors_name_the_argument(error, message, change):
    with pytest.raises(error, match=message):
        jagged.top_k(**{"queries": [[1.0, 2.0]], "items": np.ones((3, 2)), "k": 1, **change})


def test_a_bias_in_another_order_is_told():
    with pytest.warns(UserWarning, match="bias is read by position"):
        jagged.top_k([[1]], [[1], [2]], 1, bias=pd.Series([1, 1, 0]).value_counts())
