"""Long-format pairs, padded arrays and SciPy matrices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from support import on

from jagged import KeyedJaggedTensor, Vocabulary

from_pairs, from_padded = KeyedJaggedTensor.from_pairs, KeyedJaggedTensor.from_padded
from_scipy = KeyedJaggedTensor.from_scipy


@given(st.lists(st.tuples(st.integers(0, 4), st.none() | st.integers(0, 2**64 - 1), st.integers(-9, 9))))
def test_pairs_keep_their_order_within_a_sample(lines):
    samples, ids, weights = ([line[k] for line in lines] for k in range(3))
    batch = from_pairs(samples, {"a": ids, "line": range(len(lines))}, weights={"a": weights}, num_samples=6)
    numbers = [[n for n, owner in enumerate(samples) if owner == sample] for sample in range(6)]
    kept = [[n for n in bag if ids[n] is not None] for bag in numbers]
    assert batch.to_lists() == {"a": [[ids[n] for n in bag] for bag in kept], "line": numbers}
    assert batch.weights().tolist() == [weights[n] for bag in kept for n in bag] + [1] * len(lines)


def test_pairs_with_lists_strings_and_shared_weights():
    batch = from_pairs(
        np.array([2, 0, 2], np.uint64),
        {"tags": [["x", "y"], ["y"], ["z"]]},
        weights=[[1, 2], [3], [4]],
        encoders={"tags": Vocabulary(["x", "y"])},
    )
    assert batch.to_lists() == {"tags": [[2], [], [1, 2, 0]]}
    assert batch.weights().tolist() == [3, 1, 2, 4]
    named = from_pairs([1, 0], {"a": [5, 6], "b": [7, None], "w": [0.5, 2]}, weights="w")
    assert named.to_lists() == {"a": [[6], [5]], "b": [[], [7]]}
    assert named.weights().tolist() == [2, 0.5, 0.5]
    assert from_pairs([], {"a": []}).to_lists() == {"a": []}


def test_weighted_baskets_join_other_columns():
    baskets = from_pairs([1, 0, 1], {"a": [50, 60, 70]}, weights=[2, 3, 4])["a"]
    batch = KeyedJaggedTensor.from_frame({"b": [None, 9], "a": baskets}, encoders={"a": Vocabulary(baskets)})
    assert batch.to_lists() == {"b": [[], [9]], "a": [[1], [2, 3]]}
    assert batch.weights().tolist() == [1, 3, 2, 4]


@pytest.mark.parametrize(
    ("samples", "settings", "error", "message"),
    [
        ([0, -1], {}, IndexError, "holds -1 at line 1"),
        ([0, 3], {"num_samples": 3}, IndexError, "holds 3 at line 1, but num_samples is 3"),
        ([0, 2**40], {}, ValueError, "pass the limit.*factorize"),
        ([0, None], {}, ValueError, "missing value at line 1"),
        (["A1", "A2"], {}, TypeError, "factorize"),
        ([0], {}, ValueError, "column 'a' has 2 lines, but samples has 1"),
        ([0, 1], {"weights": [1.0]}, ValueError, "has 1 samples, but column 'a' has 2"),
    ],
)
def test_bad_pairs(samples, settings, error, message):
    with pytest.raises(error, match=message):
        from_pairs(samples, {"a": [5, 6]}, **settings)


@pytest.mark.parametrize(
    ("dtype", "padding"), [("i4", -1), ("u8", 0), (">i2", 7), ("f8", np.nan), ("f4", -1)]
)
def test_padding_is_dropped_wherever_it_is(dtype, padding):
    rng = np.random.default_rng(0)
    ids, weights, kept = rng.integers(10, 99, (9, 4)), rng.random((9, 4), "f4"), rng.random((9, 4)) < 0.5
    padded = np.asfortranarray(np.where(kept, ids, padding).astype(dtype))
    batch = from_padded({"a": padded}, padding, weights={"a": np.where(kept, weights, np.nan)})
    assert batch.to_lists() == {"a": [row[keep].tolist() for row, keep in zip(ids, kept)]}
    assert batch.values().dtype.kind in "iu"
    np.testing.assert_array_equal(batch.weights(), weights[kept])


def test_padded_edges():
    huge = np.array([[2**64 - 1, 2**64 - 2]], np.uint64)
    assert from_padded({"a": huge}, 2**64 - 1).to_lists() == {"a": [[2**64 - 2]]}
    assert from_padded({"a": huge}, -1).to_lists() == {"a": huge.tolist()}
    assert from_padded({"a": np.zeros((2, 0)), "b": [[0], [1]]}, 0).to_lists() == {
        "a": [[], []],
        "b": [[], [1]],
    }
    with pytest.raises(ValueError, match="array 'a' must be 2-D"):
        from_padded({"a": np.arange(3)}, 0)
    with pytest.raises(TypeError, match="expected a dict"):
        from_padded(huge, 0)
    with pytest.raises(TypeError, match="array 'a' is on the GPU"):
        from_padded({"a": on("cuda", huge)}, 0)


@pytest.mark.parametrize("layout", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array, sparse.lil_array])
def test_scipy_both_ways(device, layout):
    rng = np.random.default_rng(0)
    dense = {key: rng.random((6, n), "f4") * (rng.random((6, n)) < 0.3) for key, n in (("a", 5), ("b", 11))}
    matrices = {key: layout(array) for key, array in dense.items()}
    batch = from_scipy(matrices)
    assert batch.to_lists() == {key: [np.flatnonzero(row).tolist() for row in dense[key]] for key in dense}
    back = batch.to(device).to_scipy({"a": 5, "b": 11})
    ones = from_scipy(matrices, weighted=False).to_scipy(11)
    for key, array in dense.items():
        np.testing.assert_array_equal(back[key].toarray(), array)
        np.testing.assert_array_equal(ones[key].toarray()[:, : array.shape[1]], array != 0)


def test_a_tidy_matrix_is_shared_and_an_untidy_one_is_not():
    tidy = sparse.csr_array(np.eye(3, dtype="f4"))
    assert np.shares_memory(from_scipy({"a": tidy}).values(), tidy.indices)
    assert np.shares_memory(from_scipy({"a": tidy}).weights(), tidy.data)
    untidy = sparse.csr_array(([1.0, 2.0, 3.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    batch = from_scipy({"a": untidy})
    untidy.sum_duplicates()
    matrix = batch.to_scipy(3)["a"]
    matrix.sum_duplicates()
    assert matrix.toarray().tolist() == [[2, 0, 4]]
    assert (batch.values().tolist(), batch.weights().tolist()) == ([2, 0, 2], [1, 2, 3])


def test_bad_scipy():
    for id_ in (4, -1):
        with pytest.raises(IndexError, match=f"key 'a', sample 2: id {id_} is outside the 4 columns"):
            KeyedJaggedTensor.from_lists({"a": [[1], [], [id_]]}).to_scipy(4)
    with pytest.raises(TypeError, match="must be integers"):
        KeyedJaggedTensor.from_lists({"a": [[0.5]]}).to_scipy(4)
    with pytest.raises(TypeError, match="matrix 'a' must be a SciPy sparse matrix"):
        from_scipy({"a": np.eye(2)})
    with pytest.raises(ValueError, match="matrix 'b' has 3 samples, but matrix 'a' has 2"):
        from_scipy({"a": sparse.eye_array(2), "b": sparse.eye_array(3)})
