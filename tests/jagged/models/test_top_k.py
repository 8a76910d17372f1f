"""`top_k` against the reference. Small whole numbers make scores exact, and ties common."""

import tracemalloc

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jagged_support import same, seeds
from scipy import sparse
from support import host, on

import jagged
from jagged import JaggedTensor, reference
from jagged._models import search


@pytest.fixture(params=["stored", "tiled", "decoded as it goes"])
def small_blocks(request, monkeypatch):
    """Several blocks of queries and of items on tiny inputs, by each of the ways to score."""
    monkeypatch.setattr(search, "_FLOATS", {"cpu": 600, "cuda": 80})
    monkeypatch.setattr(search, "_KEYS", {"cpu": 400, "cuda": 200})
    monkeypatch.setattr(search, "_MOST_CHEAP_KEYS", 4)
    monkeypatch.setattr(search, "_FEW_SCORES", 0)
    monkeypatch.setattr(search, "_FEW_QUERIES", 10**9 if request.param == "stored" else 0)
    monkeypatch.setattr(search, "_SOME_QUERIES", 0 if request.param == "tiled" else 10**9)


def whole(rng, *shape):
    return rng.integers(-4, 5, shape).astype(np.float32)


def check(device, queries, items, k, *, bags_on=None, rtol=0, **options):
    given = dict(options)
    for name in options.keys() & {"bias", "allow"}:
        given[name] = on(device, options[name])
    for name in options.keys() & {"exclude", "among"}:
        given[name] = JaggedTensor.from_dense(options[name]).to(bags_on or device)
    scores, ids = jagged.top_k(on(device, queries), on(device, items), k, **given)
    expected_scores, expected_ids = reference.top_k(queries, items, k, **options)
    same(ids, expected_ids)
    assert scores.dtype == np.float32
    np.testing.assert_allclose(host(scores), expected_scores, rtol=rtol, atol=rtol)


def random_options(rng, count, num_items, names):
    def bags(dtype):
        lengths = rng.integers(0, num_items + 1, count)
        return [rng.integers(0, max(num_items, 1), length, dtype) for length in lengths]

    options = {
        "bias": np.where(rng.random(num_items) < 0.2, -np.inf, whole(rng, num_items)),
        "allow": rng.random(num_items) < 0.7,
        "exclude": bags(np.int32),
        "among": bags(np.int64),
    }
    return {name: options[name] for name in names}


@settings(max_examples=40)
@given(
    seeds,
    st.integers(0, 40),
    st.integers(0, 700),
    st.sampled_from([3, 20]),
    st.integers(0, 40),
    st.sets(st.sampled_from(["bias", "allow", "exclude", "among"])),
)
def test_any_sizes(small_blocks, threads, seed, count, num_items, dim, k, names):
    rng = np.random.default_rng(seed)
    threads(1 + seed % 3)
    options = random_options(rng, count, num_items, names)
    check("cpu", whole(rng, count, dim), whole(rng, num_items, dim), k, **options)


@pytest.mark.parametrize(("dim", "k", "bags_on"), [(4, 3, None), (4, 60, "cpu"), (3, 2, None)])
def test_blocks_and_filters(device, small_blocks, dim, k, bags_on):
    rng = np.random.default_rng(0)
    options = random_options(rng, 5, 45, ["bias", "allow", "exclude"])
    check(device, whole(rng, 5, dim), whole(rng, 45, dim), k, bags_on=bags_on, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_candidates(device, monkeypatch, dtype):
    monkeypatch.setattr(search, "_FLOATS", {"cpu": 80, "cuda": 80})
    rng = np.random.default_rng(0)
    options = random_options(rng, 4, 45, ["bias", "allow", "exclude", "among"])
    check(device, whole(rng, 4, 3), whole(rng, 45, 3).astype(dtype), 4, **options)


def test_candidates_of_a_table_that_could_not_be_walked():
    items = np.broadcast_to(np.float64([1, 2, 3]), (2**40, 3))
    assert jagged.top_k([1, 1, 1], items, 3, among=[2**39, 7, 2**39])[1].tolist() == [7, 2**39, -1]
    with pytest.raises(ValueError, match="items pass the limit"):
        jagged.top_k([1, 1, 1], items, 3)


@pytest.mark.parametrize("candidates", [False, True])
def test_cosine_at_any_scale(device, small_blocks, candidates):
    rng = np.random.default_rng(0)
    queries, items = (
        (rng.normal(size=(count, 3)) * 10.0 ** rng.choice([-30, 0, 30], (count, 1))).astype(np.float32)
        for count in (5, 30)
    )
    queries[1] = items[[4, 9]] = 0
    options = {"among": [np.arange(0, 30, 2)] * 5} if candidates else {"bias": whole(rng, 30)}
    check(device, queries, items, 20, rtol=1e-6, metric="cosine", **options)


def test_scores_that_only_rise_overflow_no_buffer(small_blocks):
    items = np.arange(3000, dtype=np.float32)[:, None] * np.float32([1, 0, 0])
    check("cpu", np.float32([[1, 0, 0], [-1, 0, 0]] * 10), items, 3)


def test_bags_in_any_form_and_one_query(device):
    rng = np.random.default_rng(0)
    queries, items = on(device, whole(rng, 2, 3)), on(device, whole(rng, 9, 3))
    lists = [[7, 2], [0, 5]]
    matrix = sparse.coo_array(([1, 3, 1, 1, 0], ([0, 0, 1, 1, 1], [7, 2, 0, 5, 8])), (2, 9))
    forms = [lists, on(device, lists, np.int32), matrix, sparse.csr_matrix(matrix), pd.Series(lists)]
    for name in ("exclude", "among"):
        expected = reference.top_k(host(queries), host(items), 9, **{name: lists})[1]
        for form in [*forms, [set(bag) for bag in lists]]:
            same(jagged.top_k(queries, items, 9, **{name: form})[1], expected)
        for form in (lists[1], lists[1:], on(device, lists[1]), sparse.csr_matrix(matrix)[1]):
            same(jagged.top_k(queries[1], items, 9, **{name: form})[1], expected[1])
    same(jagged.top_k(queries[0], items, 2, among=[])[1], np.array([-1, -1]))
    same(jagged.top_k(queries, items, 1, among=[[], []], exclude=[[], []])[1], np.array([[-1], [-1]]))


def test_lanes_share_the_cut_of_a_buffer(device):
    rng = np.random.default_rng(0)
    check(device, whole(rng, 2, 4), whole(rng, 200, 4), 9)


@pytest.mark.parametrize(("count", "num_items", "k"), [(0, 3, 2), (2, 0, 2), (2, 3, 0)])
def test_nothing_to_rank(device, count, num_items, k):
    check(device, np.ones((count, 4), np.float32), np.ones((num_items, 4), np.float32), k)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("k", [2, 80])
def test_nan_is_never_returned(device, small_blocks, k):
    rng = np.random.default_rng(0)
    queries, items, bias = whole(rng, 3, 4), whole(rng, 70, 4), whole(rng, 70)
    items[[0, 9, 30, 40], 0], items[[5, 6], 1], queries[2, 0] = np.nan, np.inf, np.nan
    bias[[0, 5]], bias[50], bias[51] = -np.inf, np.nan, np.inf
    check(device, queries, items, k, bias=bias)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.int8, ">f4"])
def test_other_dtypes_and_strides(small_blocks, dtype):
    rng = np.random.default_rng(0)
    check("cpu", whole(rng, 3, 3).astype(dtype).T, whole(rng, 400, 6).astype(dtype)[::-1, ::2], 5)


def test_16_bit_items_are_multiplied_in_float32(device, small_blocks):
    rng = np.random.default_rng(0)
    check(device, *((100 * whole(rng, count, 4)).astype(np.float16) for count in (2, 25)), 3)


def test_equal_items_tie_however_tiles_round_them(threads):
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


def test_scores_that_differ_only_by_rounding_rank_alike_alone_and_in_a_batch():
    rng = np.random.default_rng(0)
    queries = rng.normal(size=(20, 20)).astype(np.float32)
    items = (rng.normal(size=20) + 1e-7 * rng.normal(size=(5000, 20))).astype(np.float32)
    for query, scores, ids in zip(queries, *jagged.top_k(queries, items, 10)):
        alone = jagged.top_k(query, items, 10)
        same(alone[0], scores)
        same(alone[1], ids)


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
    with pytest.raises(IndexError, match="among holds id 3 in bag 0"):
        jagged.top_k(on("cuda", np.ones((2, 4), "f4")), on("cuda", np.ones((3, 4), "f4")), 3, among=exclude)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, "queries must be 1-D or 2-D", {"queries": 1.0}),
        (ValueError, "queries have 2 columns, but items have 1", {"items": [[1.0]]}),
        (TypeError, "items must be real", {"items": [[1j, 1]]}),
        (ValueError, "k must be at least 0", {"k": -1}),
        (TypeError, "k must be an integer", {"k": 1.5}),
        (MemoryError, "the best 1000000000000000 items", {"k": 10**15}),
        (ValueError, "bias has 1 entries, but there are 3", {"bias": [0.0]}),
        (TypeError, "items has dtype uint8.*bags.top_k", {"items": np.ones((3, 2), np.uint8)}),
        (TypeError, "bias is boolean.*allow", {"bias": [True, False, True]}),
        (ValueError, "allow has 2 entries, but there are 3", {"allow": [True, False]}),
        (TypeError, "allow must be a boolean mask", {"allow": [0, 1, 2]}),
        (ValueError, "metric must be", {"metric": "l2"}),
        (ValueError, "exclude must have a bag of ids for each query", {"exclude": [0]}),
        (ValueError, "exclude holds only 0 and 1", {"exclude": np.array([[0, 0, 1]])}),
        (TypeError, "among must hold integer ids", {"among": np.array([[True, True]])}),
        (TypeError, "exclude must hold integer ids", {"queries": [1, 2], "exclude": pd.Series([True] * 3)}),
        (TypeError, "among holds text", {"among": [["fig"]]}),
        (IndexError, "among holds id -1 in bag 0", {"among": [[0, -1]]}),
        (ValueError, "among has 0 bags", {"among": []}),
        (TypeError, "exclude must hold integer ids", {"exclude": JaggedTensor.from_dense([[0.5]])}),
        (ValueError, "exclude has 2 bags", {"exclude": JaggedTensor.from_dense([[0], [1]])}),
        (IndexError, "exclude holds id 3 in bag 0", {"exclude": JaggedTensor.from_dense([[0, 3]])}),
    ],
)
def test_errors_name_the_argument(error, message, change):
    with pytest.raises(error, match=message):
        jagged.top_k(**{"queries": [[1.0, 2.0]], "items": np.ones((3, 2)), "k": 1, **change})


def test_a_bias_in_another_order_is_refused():
    with pytest.raises(ValueError, match="bias is read by position"):
        jagged.top_k([[1]], [[1], [2]], 1, bias=pd.Series([1, 1, 0]).value_counts())
