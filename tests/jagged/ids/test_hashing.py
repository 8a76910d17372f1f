import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import host, on, run_python

from jagged import hash_ids


def splitmix64(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ (x // 2**30)) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ (x // 2**27)) * 0x94D049BB133111EB % 2**64
    return x ^ (x // 2**31)


def oracle(raw, rows, seed=0):
    if isinstance(raw, int):
        return splitmix64(splitmix64(seed) ^ raw % 2**64) % rows
    raw = raw.encode() if isinstance(raw, str) else raw
    state = splitmix64(splitmix64(seed) ^ len(raw))
    for first in range(0, len(raw), 8):
        state = splitmix64(state ^ int.from_bytes(raw[first : first + 8], "little"))
    return state % rows


def test_the_oracle_is_splitmix64():
    assert splitmix64(0) == 0xE220A8397B1DCDAF


ROWS, SEEDS = st.integers(1, 2**63 - 1), st.integers(0, 2**64 - 1)


@given(st.lists(st.integers(0, 2**64 - 1), max_size=6), ROWS, SEEDS)
def test_integers(device, ids, rows, seed):
    result = host(hash_ids(on(device, ids, np.uint64), rows, seed=seed))
    assert result.dtype == np.int64
    assert result.tolist() == [oracle(id_, rows, seed) for id_ in ids]


@given(st.lists(st.text()) | st.lists(st.binary()), ROWS, SEEDS)
def test_strings(ids, rows, seed):
    assert hash_ids(ids, rows, seed=seed).tolist() == [oracle(id_, rows, seed) for id_ in ids]


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8"])
def test_the_value_decides_and_the_shape_is_kept(device, dtype):
    ids = np.array([[-128, -1, 0], [1, 5, 127]], dtype)
    expected = [[oracle(id_, 1009, 3) for id_ in row] for row in ids.tolist()]
    assert host(hash_ids(on(device, ids), 1009, seed=3)).tolist() == expected
    for alike in (ids.tolist(), ids.astype(">i8"), ids.astype("f4"), np.asfortranarray(ids)):
        assert hash_ids(alike, 1009, seed=3).tolist() == expected


def test_large_python_integers_never_pass_through_float():
    ids = [2**53 + 1, 2**53 + 2, 2**64 - 1, np.int64(4), 7.0]
    assert hash_ids(ids, 2**62).tolist() == [oracle(int(id_), 2**62) for id_ in ids]


def test_scalars_and_nothing():
    assert hash_ids("abc", 97) == oracle("abc", 97)
    assert hash_ids(5, 97).shape == ()
    assert hash_ids([], 97).shape == (0,)
    assert hash_ids(np.zeros((0, 3), "U1"), 97).shape == (0, 3)


def test_every_container_of_strings_agrees():
    pd, pl, pa, ak = map(pytest.importorskip, ["pandas", "polars", "pyarrow", "awkward"])
    words = ["", "a", "naïve 🙂", "exactly8", "a", "rather more than sixteen bytes"]
    padded = ["skipped", *words]
    for column in [
        np.array(words),
        np.array(words, "T"),
        np.array([word.encode() for word in words]),
        iter(words),
        *(pd.Series(padded, dtype=kind)[1:] for kind in (object, "string[python]", "string", "category")),
        pd.Index(words),
        *(pl.Series(padded).cast(kind)[1:] for kind in (pl.String, pl.Categorical, pl.Binary)),
        *(pa.array(padded, kind)[1:] for kind in (pa.string(), pa.large_string(), pa.string_view())),
        pa.chunked_array([words[:2], [], words[2:]], pa.string()),
        pa.array(padded).dictionary_encode()[1:],
        ak.Array(padded)[1:],
        ak.str.to_categorical(ak.Array(words)),
    ]:
        assert hash_ids(column, 2**40).tolist() == [oracle(word, 2**40) for word in words], column


def test_another_process_agrees():
    code = "from jagged import hash_ids; print(hash_ids(['user:1'], 10**9, seed=7)[0])"
    assert int(run_python(code, PYTHONHASHSEED="123").stdout) == oracle("user:1", 10**9, 7)


@pytest.mark.parametrize("ids", [np.arange(25_600) << 20, [f"user{n:06}" for n in range(25_600)]])
def test_patterned_ids_spread_evenly_and_seeds_are_unrelated(ids, threads):
    threads(2)
    cells = 16 * hash_ids(ids, 16, seed=0) + hash_ids(ids, 16, seed=1)
    chi_square = ((np.bincount(cells, minlength=256) - 100) ** 2 / 100).sum()
    assert 170 < chi_square < 350  # 255 +- 4 standard deviations


@pytest.mark.parametrize(
    ("ids", "settings", "error", "message"),
    [
        ([1], {"num_rows": 0}, ValueError, "num_rows must be at least 1"),
        ([1], {"num_rows": 1e6}, TypeError, "num_rows must be an integer"),
        ([1], {"seed": -1}, ValueError, "seed must be from 0"),
        (["a", None], {}, ValueError, "missing value at position 1"),
        ([1.0, np.nan], {}, ValueError, "missing value at position 1"),
        ([1.5], {}, ValueError, "1.5 .* whole numbers"),
        (np.array([2.0**53]), {}, ValueError, "may have been rounded"),
        ([1, "1"], {}, TypeError, "mixes types"),
        ([2**64], {}, OverflowError, "neither int64 nor uint64"),
        ([[1], [2, 3]], {}, TypeError, "encoders"),
    ],
)
def test_bad_input(ids, settings, error, message):
    with pytest.raises(error, match=message):
        hash_ids(ids, **{"num_rows": 10, **settings})
