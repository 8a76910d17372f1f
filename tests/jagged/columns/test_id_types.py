"""What warehouses and Parquet files make of ids: every reader must give the same rows."""

import array
import collections
import datetime
import io
import os
import pickle
import subprocess
import sys
import uuid
from decimal import Decimal
from functools import partial

import numpy as np
import pytest

from jagged import Hasher, KeyedJaggedTensor, Vocabulary
from jagged._columns.frames import frame_columns
from jagged._columns.sources import read_column

pa, pq, csv, pd, pl, ak = map(
    pytest.importorskip, ["pyarrow", "pyarrow.parquet", "pyarrow.csv", "pandas", "polars", "awkward"]
)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
from_frame = KeyedJaggedTensor.from_frame
hashed = Hasher(10**9)

PARQUET = {
    "arrow": pq.read_table,
    "pandas": pd.read_parquet,
    "pandas arrow": partial(pd.read_parquet, dtype_backend="pyarrow"),
    "polars": pl.read_parquet,
}
readers = pytest.mark.parametrize("read", PARQUET.values(), ids=PARQUET)
UUID, DAY, NOON = uuid.UUID(int=2**100 + 7), datetime.date(2020, 2, 29), datetime.datetime(2020, 2, 29, 12)


def skip_in_polars_1(read, what):
    if read in (pl.read_parquet, pl.read_csv) and pl.__version__.startswith("1."):
        pytest.skip(f"Polars 1 may not read {what}")


def parquet(**columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=2)
    return io.BytesIO(file.getvalue())


def rows(bags):
    return [hashed(bag).tolist() for bag in bags]


def bags_of(column, **options):
    return from_frame({"a": column}, **options).to_lists()["a"]


def decimals(values, scale=0):
    return pa.array([value and Decimal(value) for value in values], pa.decimal128(38, scale))


@readers
@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (decimals([2**53 + 1, None, -3]), [[2**53 + 1], [], [-3]]),
        (decimals([2**64 - 1, None, 3]), [[2**64 - 1], [], [3]]),
        (decimals([19119, None, 3], 9), [[19119], [], [3]]),
        (pa.ListArray.from_arrays([0, 2, 2, 3], decimals([5, None, 3])), [[5], [], [3]]),
        (pa.array([UUID.bytes, None], pa.uuid()), [[UUID.bytes], []]),
        (pa.array([b"ab\0", None], pa.binary(3)), [[b"ab\0"], []]),
        (pa.array([DAY, None]), [["2020-02-29"], []]),
        (pa.array([[DAY, None], None]), [["2020-02-29"], []]),
        (pa.array([[{"element": 4}, {"element": None}, None], [], None]), [[4], [], []]),
        (pa.array([{"list": [{"item": "x"}, {"item": "y"}]}, {"list": []}, None]), [["x", "y"], [], []]),
    ],
)
def test_one_parquet_file_gives_the_same_rows(read, column, expected):
    if column.type == pa.uuid():
        skip_in_polars_1(read, "UUIDs")
    assert from_frame(read(parquet(a=column)), encoders={"a": hashed}).to_lists()["a"] == rows(expected)


@pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv, csv.read_csv])
def test_one_csv_file_gives_the_same_rows(read):
    frame = read(io.BytesIO(b"a,b\n2020-02-29,7\n2020-03-01,\n"))
    batch = from_frame(frame, encoders={"a": hashed})
    assert batch.to_lists() == {"a": rows([["2020-02-29"], ["2020-03-01"]]), "b": [[7], []]}
    skip_in_polars_1(read, "integers past int64")
    frame = read(io.BytesIO(b"a\n10000000000000000001\n3\n"))
    if read is csv.read_csv:
        with pytest.raises(ValueError, match="column 'a'.*rounded.*column_types"):
            from_frame(frame)
    else:
        assert from_frame(frame).to_lists() == {"a": [[10**19 + 1], [3]]}


@readers
@pytest.mark.parametrize(
    ("column", "value", "error", "message"),
    [
        (pa.array([None, NOON]), NOON, TypeError, "such as .*2020.*not numbers or strings.*encoders"),
        (pa.array([None, {"x": "y"}]), {"x": "y"}, TypeError, "dict objects"),
        (decimals([None, "2.5"], 2), 2.5, ValueError, "at sample 1; ids must be whole"),
        (pa.array([None, 2.5]), 2.5, ValueError, "2.5 at sample 1; ids must be whole"),
        (decimals([None, 2**70]), 2**70, OverflowError, "neither int64 nor uint64; read it as text"),
    ],
)
def test_a_custom_encoder_sees_what_is_no_id(read, column, value, error, message):
    frame = read(parquet(a=column))
    batch = from_frame(frame, encoders={"a": lambda values: [7 * (x == value) for x in values]})
    assert batch.to_lists() == {"a": [[], [7]]}
    for encoders in (None, {"a": Vocabulary([1])}):
        with pytest.raises(error, match=f"^column 'a' holds.*{message}"):
            from_frame(frame, encoders=encoders)


@readers
def test_dates_reach_a_custom_encoder_as_dates(read):
    frame = read(parquet(a=[DAY, None]))
    assert from_frame(frame, encoders={"a": lambda days: [day.month for day in days]}).values().tolist() == [
        2
    ]
    with pytest.raises(TypeError, match="column 'a' holds date objects"):
        from_frame(frame)


@readers
def test_decimal_weights(read):
    frame = read(parquet(a=[1, 2], w=decimals(["0.25", "3"], 2)))
    assert from_frame(frame, weights={"a": "w"}).weights().tolist() == [0.25, 3]


def test_integers_among_text_can_be_spelled():
    column = read_column("ids", [19119, "19119", None, 3.0, 2**70])
    assert list(column.as_ids(spell=True).values) == ["19119", "19119", "3", str(2**70)]
    with pytest.raises(TypeError, match="column 'a' mixes types, such as 19119 at sample 0 and 'x'.*Hasher"):
        bags_of([19119, "x"], encoders={"a": Vocabulary(["x"])})
    hasher = {"a": Hasher(10**9)}
    assert bags_of([19119, "19119", [19119.0, "x"]], encoders=hasher) == [
        [hashed(19119)],
        [hashed(19119)],
        [hashed(19119), hashed("x")],
    ]
    assert bags_of([19119, "x"], encoders={"a": lambda ids: [len(str(x)) for x in ids]}) == [[5], [1]]


@pytest.mark.parametrize("kind", [pa.string(), pa.string_view(), pa.binary_view()], ids=str)
def test_nested_and_sliced_arrow_layouts(kind):
    words = pa.array(["a rather long word", None, "y", "z"], kind)
    coded = pa.DictionaryArray.from_arrays([2, 1, 0, None], words)
    for values in (words, coded):
        flat = [[] if x is None else [x] for x in values.to_pylist()]
        runs = pa.RunEndEncodedArray.from_arrays([2, 3, 5, 6], values)
        expanded = [flat[i] for i in (0, 0, 1, 2, 2, 3)]
        for column, expected in [
            (values, flat),
            (runs, expanded),
            (
                pa.ListArray.from_arrays([0, 1, 4, 6], runs),
                [flat[0], flat[0] + flat[1] + flat[2], flat[2] + flat[3]],
            ),
            (
                pa.ListViewArray.from_arrays([2, 0, 0], [2, 0, 3], values),
                [flat[2] + flat[3], [], flat[0] + flat[2]],
            ),
        ]:
            pieces = pa.chunked_array([column[:1], column[:0], column[1:2], column[2:]])
            assert bags_of(pieces, encoders={"a": hashed}) == rows(expected)
            assert bags_of(column[1:-1], encoders={"a": hashed}) == rows(expected[1:-1])


def test_arrow_dictionaries_and_unions():
    lists = pa.DictionaryArray.from_arrays([1, None, 0], pa.array([[1], [2, 3]]))
    assert bags_of(lists) == [[2, 3], [], [1]]
    own = [pa.array(values).dictionary_encode() for values in ([5, 6], [6, 5], [7])]
    assert bags_of(pa.chunked_array(own)) == [[5], [6], [6], [5], [7]]
    union = pa.UnionArray.from_sparse(
        pa.array([0, 1], pa.int8()), [pa.array([2**53 + 1, 0]), pa.array([0, 2.0])]
    )
    assert bags_of(union) == [[2**53 + 1], [2]]


@pytest.mark.skipif(not hasattr(pa.MemoryPool, "total_bytes_allocated"), reason="needs a newer pyarrow")
def test_a_shared_dictionary_is_not_copied_for_each_chunk():
    whole = pa.array(np.arange(20_000)).cast(pa.string()).dictionary_encode()
    chunks = pa.chunked_array([whole.slice(i, 100) for i in range(0, len(whole), 100)])
    pool = pa.default_memory_pool()
    for column, allowance in ((chunks, 10 * whole.nbytes), (whole[:100], whole.nbytes // 10)):
        before = pool.total_bytes_allocated()
        assert bags_of(column, encoders={"a": lambda ids: list(map(int, ids))})[-1] == [len(column) - 1]
        assert pool.total_bytes_allocated() - before < allowance


def test_periods_are_not_taken_for_ids_silently():
    frame = pd.DataFrame({"a": pd.period_range("2020", periods=2, freq="M")})
    with pytest.raises(TypeError, match="column 'a' holds Period objects"):
        from_frame(frame)
    skip_in_polars_1(pl.read_parquet, "periods")
    for other in (pa.table(frame), pl.read_parquet(io.BytesIO(frame.to_parquet()))):
        with pytest.raises(TypeError, match="column 'a' holds pandas periods"):
            from_frame(other)


def test_categories_of_any_type():
    bins = pd.Series(pd.cut([1, 7, np.nan], [0, 5, 10, 15]))
    assert bags_of(bins, encoders={"a": lambda bins: [x.right for x in bins]}) == [[5], [10], []]
    for categories in ([3, "unused"], [3, "unused", 4, 5, 6]):
        assert bags_of(pd.Categorical([3, None, 3], categories)) == [[3], [], [3]]


@pytest.mark.parametrize(
    "categories",
    [
        pd.interval_range(0, 15, 3),
        pd.interval_range(0.5, 2.0, 3),
        pd.interval_range(pd.Timestamp(NOON), periods=3),
        pd.date_range(NOON, periods=3),
        pd.period_range("2020", periods=3, freq="M"),
        pd.timedelta_range("1h", periods=3),
    ],
)
def test_built_in_encoders_take_any_categories(categories):
    column = pd.Series(pd.Categorical.from_codes([2, -1, 0, 2], categories))
    vocabulary = Vocabulary(column)
    assert vocabulary(column).tolist() == [1, 0, 2, 1]
    assert vocabulary(column[2:3]).tolist() == [2]
    for encoder in (vocabulary, lambda ids: vocabulary(ids)):
        assert bags_of(column, encoders={"a": encoder}) == [[1], [], [2], [1]]
    assert bags_of(column[3:], encoders={"a": hashed}) == rows([[str(categories[2])]])
    with pytest.raises(TypeError, match="column 'a' holds .* objects"):
        bags_of(column)


def test_a_bin_is_one_id_in_any_form():
    bins = pd.Series(pd.cut([1, 7, np.nan], [0, 5, 10]))
    for other in (bins.astype(object), list(bins), [pd.Interval(0.0, 5.0), pd.Interval(5, 10), None]):
        assert Vocabulary(bins)(other).tolist() == [1, 2, 0]
    with pytest.raises(TypeError, match="holds object objects"):
        Vocabulary(pd.Categorical([object()]))


def test_cells_may_be_any_sequence():
    lines = pd.DataFrame({"user": [1, 1, 2], "item": ["x", "y", "x"]})
    for items in (lines["item"], lines["item"].astype("category")):
        assert bags_of(items.groupby(lines["user"]).unique(), encoders={"a": hashed}) == rows(
            [["x", "y"], ["x"]]
        )
    big = 2**53 + 1
    cells = [
        *(make([big, 2]) for make in (pd.Series, pd.Index, pl.Series, pa.array, ak.Array, collections.deque)),
        *(
            make([big, None, 2])
            for make in (partial(pd.array, dtype="Int64"), pl.Series, pa.array, pa.scalar)
        ),
        array.array("q", [big, 2]),
        dict.fromkeys([big, 2]).keys(),
        [np.array(big), np.array(2)],
    ]
    assert bags_of(cells) == [[big, 2]] * len(cells)
    assert bags_of([UUID, bytearray(b"x")], encoders={"a": hashed}) == rows([[UUID.bytes], [b"x"]])


def test_cells_may_be_tensors():
    torch = pytest.importorskip("torch")
    ids = [torch.tensor([4, 5]), torch.tensor(6)]
    weights = [torch.tensor([0.5, 2], requires_grad=True), torch.tensor(3.0)]
    batch = from_frame({"a": ids}, weights={"a": weights})
    assert (batch.to_lists(), batch.weights().tolist()) == ({"a": [[4, 5], [6]]}, [0.5, 2, 3])
    assert from_frame({"a": ids[0]}, weights={"a": weights[0]}).weights().tolist() == [0.5, 2]


@pytest.mark.parametrize("id_", [UUID, DAY, Decimal(7)])
def test_what_a_column_may_hold_is_an_id_on_its_own(id_):
    assert Vocabulary([id_])(id_).tolist() == 1


def test_sets_have_one_order_in_every_process():
    code = """if True:
        from jagged._columns.sources import read_column
        words = set("dbeac") | {None}
        print(*read_column("", words).values, *read_column("", [frozenset(words), "f"]).values)"""
    for seed in "12":
        printed = subprocess.check_output(
            [sys.executable, "-c", code], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        assert printed.split() == b"a b c d e a b c d e f".split()
    numbers = {100, 5, 3}
    assert Vocabulary(numbers)(list(numbers)).tolist() == [1, 2, 3]


ROUNDED = np.float32(2**24 + 1)


@pytest.mark.parametrize(
    "column",
    [
        [1.0, ROUNDED],
        [2**53 + 1, ROUNDED],
        [np.float64([1]), np.float32([ROUNDED])],
        [np.float32(1), np.float16(2049)],
        pd.Series([None, ROUNDED], dtype="Sparse[float32]"),
        array.array("f", [1, ROUNDED]),
        [[1], pl.Series([ROUNDED], dtype=pl.Float32)],
        [[1], pd.array([ROUNDED, None], "Float32")],
        pd.Categorical(np.float32([1, ROUNDED])),
    ],
)
def test_a_rounded_id_is_refused_wherever_it_hides(column):
    for encoders in (None, {"a": lambda ids: np.zeros(len(ids), int)}):
        with pytest.raises(ValueError, match="column 'a' .* at sample 1.*rounded"):
            bags_of(column, encoders=encoders)
    with pytest.raises(ValueError, match="rounded"):
        Vocabulary(column)


def test_masked_entries_are_missing_inside_cells_too():
    assert bags_of([np.ma.array([1, 2], mask=[0, 1]), np.ma.masked, [np.ma.masked, 3]]) == [[1], [], [3]]
    assert bags_of([1, np.ma.array(2, mask=True)]) == [[1], []]


def test_an_infinite_number_is_no_id_but_reaches_a_custom_encoder():
    with pytest.raises(ValueError, match="inf at sample 1; ids must be whole"):
        bags_of([1.0, -np.inf])
    assert bags_of([1.0, -np.inf], encoders={"a": lambda x: np.digitize(x, [0])}) == [[1], [0]]


def test_mixed_numbers_keep_their_digits():
    assert bags_of([np.float16(2), 2**53 + 1, Decimal(7), Decimal("NaN")]) == [[2], [2**53 + 1], [7], []]
    assert bags_of(pd.arrays.SparseArray([2**53 + 1, 0])) == [[2**53 + 1], [0]]
    batch = from_frame({"a": [1, 2, 3]}, weights={"a": [np.float16(0.5), 2049, 2**70]})
    assert batch.weights().tolist() == [0.5, 2049, 2**70]


def test_polars_lengths_are_signed():
    """Some builds of Polars count in uint64, which NumPy cannot repeat by."""
    assert read_column("a", pl.Series([[1, None]])).lengths.dtype == np.int64


def test_a_pickled_arrow_table_holds_each_key_once():
    table = KeyedJaggedTensor.from_lists({f"k{i}": [range(1000)] for i in range(30)}).to_arrow()
    assert len(pickle.dumps(table)) < 2 * table.nbytes


@pytest.mark.parametrize("make", [dict, pd.DataFrame, pl.DataFrame, pa.table, ak.Array])
def test_picking_columns_ignores_the_others(make):
    frame = make({"a": [1, 2], "deep": [[[1.5]], []], "b": [[3], []]})
    assert from_frame(dict(frame_columns(frame, ["b", "a", "b"]))).to_lists() == {
        "b": [[3], []],
        "a": [[1], [2]],
    }
    with pytest.raises(KeyError, match=r"no column 'c'; the columns are \['a', 'deep', 'b'\]"):
        frame_columns(frame, ["c"])


def test_picking_a_name_that_two_columns_have():
    frame = pd.DataFrame([[1, 2, 3, 4]], columns=["w", "w", "a", 0])
    assert from_frame(dict(frame_columns(frame, ["a"]))).to_lists() == {"a": [[3]]}
    with pytest.raises(ValueError, match="2 columns are named 'w'"):
        frame_columns(frame, ["w"])
