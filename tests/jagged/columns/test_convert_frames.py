"""Arrow, pandas, Polars, Awkward and dicts of columns."""

import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import run_python

from jagged import Hasher, KeyedJaggedTensor, Vocabulary

pa, pq, pd, pl, ak = map(pytest.importorskip, ["pyarrow", "pyarrow.parquet", "pandas", "polars", "awkward"])
from_arrow, from_frame = KeyedJaggedTensor.from_arrow, KeyedJaggedTensor.from_frame


def bags(cells):
    """The oracle: what is left of a column once everything missing is gone."""
    return [[x for x in (cell if isinstance(cell, list) else [cell]) if x is not None] for cell in cells]


def through_parquet(table):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=3)
    return pq.read_table(pa.BufferReader(sink.getvalue()))


def objects(table):
    return pd.DataFrame({name: pd.Series(cells, dtype=object) for name, cells in table.to_pydict().items()})


def awkward(table):
    """A slice of an Awkward array. `ak.from_arrow` misreads the nulls of a sliced table: it gets a copy."""
    return ak.from_arrow(table.take(np.tile(np.arange(len(table)), 2)))[len(table) :]


# Each turns an Arrow table into a batch, by way of another library or layout.
ROUTES = {
    "arrow": from_arrow,
    "chunked": lambda t, **k: from_arrow(pa.concat_tables([t[:2], t[:0], t[2:]]), **k),
    "stream": lambda t, **k: from_arrow(t.to_reader(max_chunksize=2), **k),
    "parquet": lambda t, **k: from_arrow(through_parquet(t), **k),
    "pandas objects": lambda t, **k: from_frame(objects(t), **k),
    "pandas arrow": lambda t, **k: from_frame(t.to_pandas(types_mapper=pd.ArrowDtype), **k),
    "polars": lambda t, **k: from_frame(pl.from_arrow(t), **k),
    "polars as arrow": lambda t, **k: from_arrow(pl.from_arrow(t), **k),
    "awkward": lambda t, **k: from_frame(awkward(t), **k),
    "dict": lambda t, **k: from_frame(t.to_pydict(), **k),
}
routes = pytest.mark.parametrize("convert", ROUTES.values(), ids=ROUTES)


def cells(element):
    return st.none() | st.lists(st.none() | element, max_size=3)


INT64, WORD = st.integers(-(2**63), 2**63 - 1), st.text("aé", max_size=2)


@routes
@given(
    st.lists(st.tuples(st.none() | INT64, cells(INT64), cells(st.integers(0, 9)), cells(WORD)), max_size=8),
    st.integers(0, 2),
)
def test_sliced_columns_with_nulls(convert, rows, skip):
    kinds = {
        "one": pa.int64(),
        "many": pa.list_(pa.int64()),
        "small": pa.large_list(pa.int32()),
        "words": pa.list_(pa.string()),
    }
    table = pa.table({name: pa.array([row[k] for row in rows], kinds[name]) for k, name in enumerate(kinds)})
    table = table.slice(min(skip, len(rows)))
    vocabulary = Vocabulary(["a", "é", "aé"])
    numbers = {"a": 1, "é": 2, "aé": 3}
    expected = {name: bags(column) for name, column in table.to_pydict().items()}
    expected["words"] = [[numbers.get(word, 0) for word in bag if word] for bag in expected["words"]]
    batch = convert(table, encoders={"words": vocabulary})
    assert batch.keys() == list(kinds)
    assert batch.to_lists() == expected
    assert batch.values().dtype.kind == "i"
    assert batch.weights_or_none() is None


@routes
def test_fixed_size_lists_uint64_and_all_null_columns(convert):
    data = {
        "pair": pa.array([[0, 0], [2**64 - 1, None], [2**53 + 1, 4]], pa.list_(pa.uint64(), 2)),
        "signed": pa.array([0, 2**53 + 1, None]),
        "null": pa.nulls(3),
        "empty": pa.array([[], [], None]),
    }
    batch = convert(pa.table(data)[1:])
    assert batch.values().dtype == np.uint64
    assert batch.to_lists() == {name: bags(column.to_pylist()[1:]) for name, column in data.items()}


@routes
def test_weights_follow_their_ids(convert):
    table = pa.table(
        {
            "user": [7, None, 9, 3],
            "item": [[1, None, 2], None, [3], []],
            "count": [[0.5, None, 2.0], [8.0], [4.0], None],
        }
    )
    batch = convert(table, weights={"item": "count"})
    assert batch.to_lists() == {"user": [[7], [], [9], [3]], "item": [[1, 2], [], [3], []]}
    assert batch.weights().tolist() == [1, 1, 1, 0.5, 2, 4]
    assert batch.weights().dtype == np.float32


@routes
def test_empty_text_is_missing(convert):
    words = ["x", "", None, "y"]
    columns = {
        "text": words,
        "bytes": [None if word is None else word.encode() for word in words],
        "category": pa.array(words).dictionary_encode(),
        "list": [["", "x"], [""], None, ["y", ""]],
    }
    table = pa.table(columns | {"w": [[1, 2], [3], None, [4, 5]]})
    batch = convert(table, weights={"list": "w"}, encoders=dict.fromkeys(columns, Vocabulary(["x", "y"])))
    assert batch.to_lists() == {name: [[1], [], [], [2]] for name in columns}
    assert batch["list"].weights().tolist() == [2, 4]


def test_empty_text_is_missing_beside_any_cell():
    frame = {"a": [7, "", 8], "b": [[7, ""], "", [8]], "c": np.array([""] * 3)}
    assert from_frame(frame).to_lists() == {"a": [[7], [], [8]], "b": [[7], [], [8]], "c": [[], [], []]}
    for cells in (["x", ""], pd.Categorical(["x", ""])):
        assert from_frame({"a": cells}, encoders={"a": Vocabulary(["x"])}).to_lists() == {"a": [[1], []]}


@routes
def test_categories_give_their_values_not_their_codes(convert):
    table = pa.table({"n": [50, None, 20, 50], "s": ["y", "x", None, "y"]})
    table = pa.table({name: table[name].dictionary_encode() for name in table.column_names})
    x, y = Hasher(1000)(["x", "y"]).tolist()
    batch = convert(table, encoders={"s": Hasher(1000)})
    assert batch.to_lists() == {"n": [[50], [], [20], [50]], "s": [[y], [x], [], [y]]}


@routes
@pytest.mark.parametrize(
    ("column", "error", "message"),
    [
        (["a", "b"], TypeError, "holds strings, such as 'a'.*encoders"),
        ([None, 2.5], ValueError, "holds 2.5 at sample 1; ids must be whole"),
        ([[1.0, None], [2.0**60]], ValueError, "holds .* at sample 1; float64 is exact only below 2\\^53"),
        ([1.0, np.inf], ValueError, "holds inf at sample 1"),
        ([[[1]], [[2, 3]]], TypeError, "holds lists of lists"),
        ([{"x": 1}, {"x": 2}], TypeError, "holds .*not numbers or strings"),
        (np.array([0, 1], "M8[ms]"), TypeError, "holds .*not numbers or strings"),
        (
            pa.array([2**63, 1], pa.uint64()),
            OverflowError,
            "holds 9223372036854775808 and column 'fine' holds -1",
        ),
    ],
)
def test_errors_name_the_column(convert, column, error, message):
    with pytest.raises(error, match=f"column 'bad' {message}"):
        convert(pa.table({"fine": [-1, 2], "bad": column}))


@pytest.mark.skipif(pl.__version__.startswith("1."), reason="Polars 1 cannot import a sliced fixed-size list")
def test_arrow_layouts():
    hidden = pa.ListArray.from_arrays([0, 2, 4, 5], [1, 2, 3, 4, 5], mask=pa.array([False, True, False]))
    expected = [[1, 2], [], [5]]
    view = pa.ListViewArray.from_arrays([1, 0, 0], [2, 0, 1], [5, 1, 2])
    for column in (hidden, view):
        assert from_arrow(pa.record_batch({"a": column})).to_lists() == {"a": expected}
    fixed = pa.array([[9, 9], None, [1, 2]], pa.list_(pa.int8(), 2))
    for convert in (from_arrow, ROUTES["polars"], ROUTES["awkward"]):
        assert convert(pa.table({"a": hidden})).to_lists() == {"a": expected}
        assert convert(pa.table({"a": fixed})[1:]).to_lists() == {"a": [[], [1, 2]]}
    runs = pa.RunEndEncodedArray.from_arrays([2, 3], [8, None])
    assert from_arrow(pa.table({"a": runs})).to_lists() == {"a": [[8], [8], []]}
    assert from_arrow(pa.table({"a": pa.chunked_array([], pa.list_(pa.int32()))})).stride() == 0
    assert from_arrow(pa.table({})).keys() == []


def test_an_unnamed_pandas_index_is_no_feature():
    table = pa.Table.from_pandas(pd.DataFrame({"a": [5, 6, 7]}, index=[4, 0, 1]))
    assert from_arrow(table).to_lists() == {"a": [[5], [6], [7]]}


@pytest.mark.skipif(pl.__version__.startswith("1."), reason="lists are copied under Polars 1")
def test_one_column_without_nulls_is_not_copied():
    ids = np.arange(10, dtype=np.int32)
    lists = pa.table({"a": pa.ListArray.from_arrays([0, 3, 3, 10], ids)})
    for batch in (
        from_arrow(lists[1:]),
        from_frame({"a": ids}),
        from_frame({"a": ids.reshape(5, 2)}),
        from_frame(pd.DataFrame({"a": ids}, copy=False)),
        from_frame(pl.from_arrow(lists)),
        from_frame({"a": ak.unflatten(ids, [3, 0, 7])}),
    ):
        assert np.shares_memory(batch.values(), ids)
        assert batch.values().dtype == np.int32


def test_pandas_mess():
    frame = pd.DataFrame(
        {
            "floated": [17850, None, 3],
            "nullable": pd.array([2**53 + 1, pd.NA, 1], "Int64"),
            "category": pd.Categorical([30, None, 10], categories=[99, 30, 10]),
            "mixed": [[1, np.nan, 2**53 + 1], np.nan, 5],
            "arrays": [np.array([1.0, np.nan]), None, np.array([4.0])],
            "dtypes": [np.array([2**53 + 1], np.uint64), np.array([-1]), np.array([])],
            "others": [(1, pd.NA), pd.NA, {2}],
            "flag": [True, False, True],
            "sparse": pd.arrays.SparseArray([np.nan, 4, np.nan]),
        },
    ).set_axis([9, 2, 2])
    assert from_frame(frame).to_lists() == {
        "floated": [[17850], [], [3]],
        "nullable": [[2**53 + 1], [], [1]],
        "category": [[30], [], [10]],
        "mixed": [[1, 2**53 + 1], [], [5]],
        "arrays": [[1], [], [4]],
        "dtypes": [[2**53 + 1], [-1], []],
        "others": [[1], [], [2]],
        "flag": [[1], [0], [1]],
        "sparse": [[], [4], []],
    }
    assert from_frame(frame[:0]).to_lists() == {name: [] for name in frame}


def test_masked_arrays_and_awkward_unions():
    masked = np.ma.array([[1, 2], [3, 4]], mask=[[True, False], [False, False]])
    batch = from_frame({"a": masked, "b": ak.Array([2**53 + 1, [1, 2]])}, weights={"a": [[5, 6], [7, 8]]})
    assert batch.to_lists() == {"a": [[2], [3, 4]], "b": [[2**53 + 1], [1, 2]]}
    assert batch.weights().tolist() == [6, 7, 8, 1, 1, 1]


def test_an_encoder_may_be_any_function():
    batch = from_frame({"a": [["x", "yyy"], None]}, encoders={"a": lambda words: [len(w) for w in words]})
    assert batch.to_lists() == {"a": [[1, 3], []]}


@pytest.mark.parametrize(
    ("frame", "settings", "error", "message"),
    [
        ({"a": [1], "b": [1, 2]}, {}, ValueError, "column 'b' has 2 samples, but column 'a' has 1"),
        ({"a": [85123, "85123A"]}, {}, TypeError, "column 'a' mixes types.*dtype=str"),
        ({"a": np.array([2**24], "f4")}, {}, ValueError, "float32 is exact only below 2\\^24"),
        ({"a": [[1], [2, 3]]}, {"weights": {"a": [[1], [1]]}}, ValueError, "1 weights at sample 1.* 2 ids"),
        ({"a": [1, 2], "w": [1, np.nan]}, {"weights": {"a": "w"}}, ValueError, "'w' lacks .* at sample 1"),
        ({"a": [1]}, {"weights": {"a": "w"}}, KeyError, "names the column 'w'"),
        ({"a": [1]}, {"weights": {"b": [1]}}, KeyError, "entry for 'b'"),
        ({"a": [1]}, {"weights": [1]}, TypeError, "dict by key"),
        ({"a": [1]}, {"encoders": {"b": abs}}, KeyError, "entry for 'b'"),
        ({"a": [1]}, {"encoders": {"a": 100}}, TypeError, "Vocabulary or a function"),
        ({"a": [1]}, {"encoders": {"a": np.sqrt}}, ValueError, "must return 1 integers"),
        ({"a": [1]}, {"encoders": {"a": Vocabulary}}, ValueError, "must return 1 integers"),
        ({"a": 1}, {}, TypeError, "column 'a' must be a sequence"),
        (pd.DataFrame([[1]]), {}, TypeError, "column names must be strings, got 0"),
        (pd.Series([1]), {}, TypeError, "got Series"),
        (pl.LazyFrame({"a": [1]}), {}, TypeError, "collect"),
    ],
)
def test_bad_frames(frame, settings, error, message):
    with pytest.raises(error, match=message):
        from_frame(frame, **settings)


def test_from_arrow_wants_a_table():
    for wrong in (pa.chunked_array([[1]]), "data.parquet"):
        with pytest.raises(TypeError, match="expected an Arrow Table"):
            from_arrow(wrong)


@pytest.mark.parametrize("dtype", [np.int32, np.uint64, np.float32])
def test_to_arrow_and_back(device, dtype):
    batch = KeyedJaggedTensor(["a", "b"], np.array([4, 5, 6], dtype), [0.5, 2, 3], lengths=[2, 0, 0, 1])
    table = through_parquet(batch.to(device).to_arrow())
    assert table.to_pydict() == {
        "a": [[4, 5], []],
        "b": [[], [6]],
        "a_weights": [[0.5, 2], []],
        "b_weights": [[], [3]],
    }
    back = from_arrow(table, weights={"a": "a_weights", "b": "b_weights"})
    assert (back.to_lists(), back.values().dtype) == (batch.to_lists(), dtype)
    assert back.weights().tolist() == [0.5, 2, 3]


def test_to_arrow_takes_a_batch_size_per_key_if_they_are_equal():
    batch = KeyedJaggedTensor(["a", "b"], [4, 5], lengths=[1, 1], stride_per_key=[1, 1])
    assert batch.to_arrow().to_pydict() == {"a": [[4]], "b": [[5]]}


def test_durations_in_lists_are_not_ids():
    with pytest.raises(TypeError, match="column 'a' holds timedelta64"):
        KeyedJaggedTensor.from_frame({"a": [np.array([5], "m8[ns]")]})


def test_to_arrow_gives_every_sample_its_bag():
    arguments = {"keys": ["a", "b"], "values": [4, 5, 6], "lengths": [1, 1, 1], "stride_per_key": [1, 2]}
    shared = KeyedJaggedTensor(**arguments, inverse_indices=[[0, 0], [1, 0]])
    assert shared.to_arrow().to_pydict() == {"a": [[4], [4]], "b": [[6], [5]]}
    with pytest.raises(ValueError, match="one length"):
        KeyedJaggedTensor(**arguments).to_arrow()


@pytest.mark.parametrize("route", ["arrow", "pandas arrow", "polars", "awkward"])
def test_python_calls_do_not_grow_with_the_rows(route):
    def calls(rows):
        table = pa.table({"a": [[1, None], None] * rows, "s": [["x"], None] * rows})
        count = 0

        def tally(*event):
            nonlocal count
            count += 1

        sys.setprofile(tally)
        try:
            ROUTES[route](table, encoders={"s": Hasher(9)})
        finally:
            sys.setprofile(None)
        return count

    Hasher(9)(np.array(["compile"]))
    assert calls(5) + 2000 > calls(5000)


def test_pandas_and_polars_need_no_pyarrow():
    run_python("""
        import sys
        sys.modules["pyarrow"] = None
        import pandas, polars
        from jagged import KeyedJaggedTensor, Vocabulary
        for library in (pandas, polars):
            frame = library.DataFrame({"a": [[1, 2], None], "s": [None, "x"]})
            batch = KeyedJaggedTensor.from_frame(frame, encoders={"s": Vocabulary(frame["s"])})
            assert batch.to_lists() == {"a": [[1, 2], []], "s": [[], [1]]}
        try:
            batch.to_arrow()
        except ImportError as error:
            assert "pip install pyarrow" in str(error)
        else:
            raise AssertionError
    """)


def outcome(frame, encoders):
    try:
        batch = from_frame(frame, encoders=encoders)
    except (TypeError, ValueError, OverflowError) as error:
        return repr(error)
    return batch.to_lists(), batch.values().dtype


SHORT_IDS = [st.sampled_from([0, 7, -1, 2**63, 2**70]), st.text("a7 \n", max_size=2), st.integers(0, 9)]
SHORT_CELLS = [*SHORT_IDS, *(st.lists(ids, max_size=2) for ids in SHORT_IDS)]


@given(
    st.dictionaries(
        st.sampled_from("ab"), st.one_of(st.lists(cell, min_size=2, max_size=2) for cell in SHORT_CELLS)
    ),
    st.sampled_from([None, ["a", "7"], [7, 0]]),
)
def test_short_lists_give_what_any_other_column_does(frame, known):
    encoders = known and dict.fromkeys(frame, Vocabulary(known))
    assert outcome(frame, encoders) == outcome({key: tuple(cells) for key, cells in frame.items()}, encoders)
