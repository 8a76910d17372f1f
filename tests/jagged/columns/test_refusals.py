"""Columns that cannot be matched up; limits; and the size of messages."""

import io
import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from jagged import KeyedJaggedTensor
from jagged._containers.keyed_jagged_tensor import as_batch

pa, pd, pl = map(pytest.importorskip, ["pyarrow", "pandas", "polars"])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
from_frame, from_pairs = KeyedJaggedTensor.from_frame, KeyedJaggedTensor.from_pairs


@pytest.mark.parametrize("bad", [-np.inf, 1e39])
def test_weights_that_are_not_finite(bad):
    weights = np.array([1, bad])
    for convert in (
        lambda: from_frame({"a": [1, 2]}, weights={"a": weights}),
        lambda: from_pairs([1, 0], {"a": [1, 2]}, weights=weights),
        lambda: KeyedJaggedTensor.from_padded({"a": [[1, 2]]}, 0, weights={"a": weights[None]}),
        lambda: KeyedJaggedTensor.from_scipy({"a": scipy.sparse.csr_array(weights[None])}),
    ):
        with pytest.raises(ValueError, match="'a'.* not finite"):
            convert()
    assert from_frame({"a": [1, None]}, weights={"a": weights}).weights().tolist() == [1]


@pytest.mark.parametrize("weights", [["1.5", "n/a"], [1.5, "n/a"], pa.array([["1.5"], ["n/a"]])])
def test_one_bad_weight_is_shown(weights):
    with pytest.raises(TypeError, match=r"weights\['a'\] holds strings, such as 'n/a' at sample 1"):
        from_frame({"a": [1, 2]}, weights={"a": weights})


def test_series_with_another_index():
    frame = pd.DataFrame({"a": [1, 2, 3], "w": [4, 5, 6]})
    ids, turned = frame[["a"]], frame["w"][::-1]
    for convert, label in [
        (lambda: from_frame(ids, weights={"a": turned}), r"weights\['a'\]"),
        (lambda: from_frame({"a": ids["a"], "b": turned}), "column 'b'"),
        (lambda: from_pairs([0, 0, 0], ids, weights=turned), r"weights\['a'\]"),
        (lambda: from_pairs(turned * 0, ids), "samples"),
        (lambda: from_frame(ids[1:], weights={"a": pd.Series([5, 6])}), r"weights\['a'\]"),
        (lambda: KeyedJaggedTensor.from_padded({"a": ids, "b": ids[::-1]}, 0), "array 'b'"),
        (lambda: as_batch({"a": ids["a"], "b": turned}), "key 'b'"),
    ]:
        with pytest.raises(ValueError, match=f"{label} has another index than .* 'a'"):
            convert()
    for weights in (frame["w"][1:], np.array([5, 6])):
        assert from_frame(ids[1:], weights={"a": weights}).weights().tolist() == [5, 6]


def test_two_columns_of_one_name():
    frame = pd.DataFrame([[1, 2, 3]], columns=["a", "w", "w"])
    table = pa.table([[1], [2], [3]], names=["a", "w", "w"])
    for convert in (
        lambda: from_frame(frame),
        lambda: from_frame(frame, weights={"a": "w"}),
        lambda: from_pairs([0], frame),
        lambda: from_frame(table),
        lambda: KeyedJaggedTensor.from_arrow(table),
    ):
        with pytest.raises(ValueError, match="2 columns are named 'w'"):
            convert()


def test_a_stored_index_is_no_feature_in_polars():
    file = io.BytesIO(pd.DataFrame({"a": [5, 6, 7]}, index=[4, 0, 1]).to_parquet())
    assert from_frame(pl.read_parquet(file)).keys() == ["a"]


def test_a_set_has_no_order_for_weights():
    for ids, weights in [([{1, 2}], [[0.5, 2]]), ([[1, 2]], [{0.5, 2}]), ({1, 2}, [0.5, 2])]:
        with pytest.raises(ValueError, match="holds a set"):
            from_frame({"a": ids}, weights={"a": weights})
    assert from_frame({"a": [{1}, set()]}, weights={"a": [[2], []]}).weights().tolist() == [2]


def runs(count):
    return pa.RunEndEncodedArray.from_arrays([count], [1])


def spread(*shape):
    return np.broadcast_to(np.int8(1), shape)


BIG, WIDE = 1_700_000_000, 2**16


@pytest.mark.parametrize(
    "convert",
    [
        lambda: from_pairs([BIG], {"a": [1], "b": [2]}),
        lambda: from_pairs([0], {"a": [1], "b": [2]}, num_samples=BIG),
        lambda: from_pairs(range(2 * BIG), {"a": [1]}),
        lambda: from_frame({"a": range(BIG), "b": range(BIG)}),
        lambda: from_frame({"a": runs(BIG), "b": runs(BIG)}),
        lambda: from_frame({"a": spread(2, BIG // 2), "b": spread(2, BIG // 2)}),
        lambda: from_frame({"a": [range(BIG)] * 2}),
        lambda: as_batch({"a": spread(BIG), "b": spread(2, BIG // 2)}),
        lambda: from_frame({"a": pa.LargeListArray.from_arrays([0, 2 * BIG], runs(2 * BIG))}),
        lambda: from_frame({"a": pa.ListViewArray.from_arrays([0] * WIDE, [WIDE] * WIDE, np.arange(WIDE))}),
        lambda: KeyedJaggedTensor.from_padded({"a": spread(BIG, 1), "b": spread(BIG, 1)}, 0),
        lambda: KeyedJaggedTensor.from_padded({"a": spread(WIDE, WIDE // 2)}, 0),
        lambda: KeyedJaggedTensor.from_scipy(dict.fromkeys("ab", scipy.sparse.coo_array((BIG, 1)))),
    ],
)
def test_limits_come_before_allocation(convert):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="limit of 2,147,483,647"):
            convert()
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_names_are_not_compared_pairwise():
    comparisons = 0

    class Name(str):
        __hash__ = str.__hash__

        def __eq__(self, other):
            nonlocal comparisons
            comparisons += 1
            return str.__eq__(self, other)

    frame = {Name(f"k{i}"): [i] for i in range(300)}
    batch = from_frame(frame, weights=frame, encoders=dict.fromkeys(frame, abs))
    assert comparisons < 3000 and batch.weights().tolist() == list(range(300))


NASTY = "\x1b[2J" * 5000


@pytest.mark.parametrize(
    ("frame", "options"),
    [
        ({NASTY: [NASTY]}, {}),
        ({"a": [1, NASTY]}, {}),
        ({"a": [{NASTY: 1}]}, {}),
        ({"a": pa.array([{NASTY: 1}])}, {}),
        ({"a": [1]}, {"weights": {"a": [NASTY]}}),
        ({"a": [1]}, {"encoders": {"a": NASTY}}),
        ({f"k{i}": [1] for i in range(3000)}, {"encoders": {NASTY: abs}}),
        ({f"k{i}": [1] for i in range(3000)}, {"weights": {"k0": NASTY}}),
    ],
)
def test_messages_are_short_and_printable(frame, options):
    with pytest.raises((TypeError, KeyError)) as caught:
        from_frame(frame, **options)
    assert len(str(caught.value)) < 600 and str(caught.value).isprintable()
