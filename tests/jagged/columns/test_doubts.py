"""Warnings on evidence and never on ordinary data; limits; and the size of messages."""

import io
import tracemalloc
import warnings
from functools import partial

import numpy as np
import pytest
import scipy.sparse

from jagged import Hasher, KeyedJaggedTensor, hash_ids
from jagged._containers.view import as_batch

pa, csv, pd, pl = map(pytest.importorskip, ["pyarrow", "pyarrow.csv", "pandas", "polars"])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
from_frame, from_pairs = KeyedJaggedTensor.from_frame, KeyedJaggedTensor.from_pairs
hashed = partial(hash_ids, num_rows=10**9)
CODES = [f"u{i}" for i in range(1000)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["x", ""], "the text ''"),
        ([*CODES[:500], "NULL", *CODES], "the text 'NULL'"),
        (["apple", "nan"], "the text 'nan'"),
        (["u1", "None"], "the text 'None'"),
        (["x", "NA"], "the text 'NA'"),
        (["-1", "-nan"], "the text '-nan'"),
        (["x", "#NA"], "the text '#NA'"),
        (["12,12", "5"], r"split\(','\)"),
        (["red,green", "blue"], r"split\(','\)"),
        (["US", "NA", r"\N"], "the text '..N'"),
        ([["a", "b"], [""]], "the text ''"),
        (["Comedy|Drama", "Drama", "Action|Comedy"], r"split\('\|'\)"),
        (["Comedy, Drama", "Drama", "Action, Comedy"], r"split\(','\)"),
        (["Science Fiction|Drama", "Film Noir"], r"split\('\|'\)"),
        (["12;907;33", "5", "61;8"], r"split\(';'\)"),
        (["N12 N907 N33", "N5"], r"split\(' '\)"),
        (["[1, 2]", "[]", "[3]"], "lists written as text"),
        (["['a' 'b']", "['c']"], "lists written as text"),
        (["{a,b}", "{c}"], "lists written as text"),
        ([str(list(range(500)))], "lists written as text"),
        (["19119.0", "19120.0"], "written as floats"),
        (["7", "7.0"], "written as floats"),
        (["1.23457E+11", "19119"], "written as floats"),
        (["New York", "New York "], "white space"),
        (["New York  ", "Oslo      "], "white space"),
        ([*CODES[:500], "u7\r", *CODES], "white space"),
        (["a\xa0", "b"], "white space"),
        (["\ufeffNew York", "Oslo"], "byte order mark"),
    ],
)
def test_suspect_text_is_told_once_and_keeps_its_rows(cells, message):
    with pytest.warns(UserWarning, match=message):
        from_frame({"a": cells}, encoders={"a": Hasher(10**9)})
    with pytest.warns(UserWarning, match=f"^column 'a' .*{message}") as caught:
        batch = from_frame({"a": cells}, encoders={"a": hashed})
    assert [warning.filename for warning in caught] == [__file__]
    assert batch.to_lists()["a"] == [hashed(cell).reshape(-1).tolist() for cell in cells]
    with pytest.raises(TypeError, match=f"column 'a' holds strings.*encoders.*{message}"):
        from_frame({"a": cells})


@pytest.mark.parametrize(
    "cells",
    [
        CODES,
        [
            "Matrix, The (1999)",
            "Godfather, The (1972)",
            "Heat (1995)",
            "Good, the Bad and the Ugly, The (1966)",
        ],
        [
            "Paris",
            "Paris, Texas",
            "I, Robot",
            "[REC]",
            "(500) Days of Summer",
            "10,000 BC",
            "2001 A Space Odyssey",
        ],
        ["Paris, France", "Lyon, France", "Austin, TX, USA", "Singapore"],
        ["RED MUG ", "BLUE PEN", "SOMBRERO ", "SET OF 3 TINS", "JAM JAR"],
        ["FEATHER PEN,HOT PINK", "TEA,COFFEE,SUGAR JARS", "SOMBRERO"],
        ["auth0|123", "google|456"],
        ["US", "NA", "DE"],
        ["EMEA", "NA", "APAC"],
        ["NA"],
        ["iPhone12,1", "SM-G991B", "iPad7,11"],
        ["auth0|123", "502e32297b46", "samlp|corp|u677"],
        ["https://x.com/p/1?a=b,c", "https://x.com/p/2", "https://x.com/p/3;v=2"],
        ["en-GB,en;q=0.8", "de", "fr-FR"],
        ["$1,250", "$500"],
        ["New York, New York", "Tora, Tora, Tora", "Heat"],
        ["(51.232, -40.798)", "(71.221, 89.371)"],
        ["None", "Low", "High"],
        ["1.0", "2.0", "2.1", "10.0.0"],
        ["500", "1,000", "10,000"],
        ["SW1A 1AA", "020 7946 0958", "Room 12"],
        ["[deleted]", "[removed]", "bob"],
        ["{6B29FC40-CA47-1067-B31D-00DD010662DA}"],
        ["Mozilla/5.0 (X11; Linux x86_64)", "curl/8.0"],
        [["a", "null", "pointer"], [",", "a"]],
        [b" \xff|\x00", b"[1]"],
    ],
)
def test_ordinary_text_is_not_warned_of(cells):
    assert from_frame({"a": cells}, encoders={"a": hashed}).stride() == len(cells)


def test_an_encoder_that_cleans_its_text_is_not_warned():
    batch = from_frame({"a": ["x", "x "]}, encoders={"a": lambda ids: hashed([x.strip() for x in ids])})
    assert len(set(batch.values())) == 1


def test_a_stream_of_wide_tables_is_warned_once():
    names = [f"c{i}" for i in range(50)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for lines in (["x", ""], ["", "y", "z"]):
            text = "\n".join(",".join(line) for line in [names, *([cell] * 50 for cell in lines)])
            from_frame(csv.read_csv(io.BytesIO(text.encode())), encoders=dict.fromkeys(names, hashed))
    (warning,) = caught
    assert "strings_can_be_null" in str(warning.message) and "'c5', and 44 more" in str(warning.message)


@pytest.mark.parametrize("bad", [-np.inf, 1e39])
def test_weights_that_are_not_finite(bad):
    weights = np.array([1, bad])
    for convert in (
        lambda: from_frame({"a": [1, 2]}, weights={"a": weights}),
        lambda: from_pairs([1, 0], {"a": [1, 2]}, weights=weights),
        lambda: KeyedJaggedTensor.from_padded({"a": [[1, 2]]}, 0, weights={"a": weights[None]}),
        lambda: KeyedJaggedTensor.from_scipy({"a": scipy.sparse.csr_array(weights[None])}),
    ):
        with pytest.warns(UserWarning, match="'a'.* not finite"):
            assert np.isinf(convert().weights()).sum() == 1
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
    ]:
        with pytest.warns(UserWarning, match=f"{label} has another index than column 'a'"):
            assert convert()["a"].values().tolist() == [1, 2, 3]
    for weights in (frame["w"][1:], pd.Series([5, 6])):
        assert from_frame(ids[1:], weights={"a": weights}).weights().tolist() == [5, 6]


def test_names_that_mislead():
    with pytest.warns(UserWarning, match="column 'w' has the same name as another"):
        batch = from_frame(pd.DataFrame([[1, 2, 3]], columns=["a", "w", "w"]), weights={"a": "w"})
    assert batch.weights().tolist() == [3]
    with pytest.warns(UserWarning, match="index that pandas stored"):
        from_frame(pl.read_parquet(io.BytesIO(pd.DataFrame({"a": [5, 6, 7]}, index=[4, 0, 1]).to_parquet())))


def test_a_set_has_no_order_for_weights():
    with pytest.warns(UserWarning, match="column 'a' holds a set"):
        from_frame({"a": [{1, 2}]}, weights={"a": [[0.5, 2]]})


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
