import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import host, on, run_python

from jagged import Hasher, KeyedJaggedTensor


def splitmix64(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ (x // 2**30)) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ (x // 2**27)) * 0x94D049BB133111EB % 2**64
    return x ^ (x // 2**31)


def hashed(ids, num_rows, seed=0):
    return Hasher(num_rows, seed=seed)(ids)


def oracle(raw, rows, seed=0):
    if not isinstance(raw, int):
        raw = raw.encode() if isinstance(raw, str) else raw
        if not raw:
            return 0
        if re.fullmatch(rb"0|-?[1-9][0-9]*", raw) and -(2**63) <= int(raw) < 2**64:
            raw = int(raw)
    if isinstance(raw, int):
        return splitmix64(splitmix64(seed) ^ raw % 2**64) % rows
    state = splitmix64(splitmix64(seed) ^ len(raw))
    for first in range(0, len(raw), 8):
        state = splitmix64(state ^ int.from_bytes(raw[first : first + 8], "little"))
    return state % rows


def test_the_oracle_is_splitmix64():
    assert splitmix64(0) == 0xE220A8397B1DCDAF


ROWS, SEEDS = st.integers(1, 2**63 - 1), st.integers(0, 2**64 - 1)


@given(st.lists(st.integers(0, 2**64 - 1), max_size=6), ROWS, SEEDS)
def test_integers(device, ids, rows, seed):
    result = host(hashed(on(device, ids, np.uint64), rows, seed=seed))
    assert result.dtype == np.int64
    assert result.tolist() == [oracle(id_, rows, seed) for id_ in ids]


@given(st.lists(st.text()) | st.lists(st.binary()), ROWS, SEEDS)
def test_strings(ids, rows, seed):
    expected = [oracle(id_, rows, seed) for id_ in ids]
    assert hashed(ids, rows, seed).tolist() == hashed(tuple(ids), rows, seed).tolist() == expected


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8"])
def test_the_value_decides_and_the_shape_is_kept(device, dtype):
    ids = np.array([[-128, -1, 0], [1, 5, 127]], dtype)
    expected = [[oracle(id_, 1009, 3) for id_ in row] for row in ids.tolist()]
    assert host(hashed(on(device, ids), 1009, seed=3)).tolist() == expected
    for alike in (ids.tolist(), ids.astype(">i8"), ids.astype("f4"), np.asfortranarray(ids)):
        assert hashed(alike, 1009, seed=3).tolist() == expected


def test_large_python_integers_never_pass_through_float():
    ids = [2**53 + 1, 2**53 + 2, 2**64 - 1, np.int64(4), 7.0]
    assert hashed(ids, 2**62).tolist() == [oracle(int(id_), 2**62) for id_ in ids]


def test_scalars_and_nothing():
    assert hashed("abc", 97) == oracle("abc", 97)
    assert hashed(5, 97).shape == ()
    assert hashed([], 97).shape == (0,)
    assert hashed(np.zeros((0, 3), "U1"), 97).shape == (0, 3)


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
        assert hashed(column, 2**40).tolist() == [oracle(word, 2**40) for word in words], column


def test_another_process_agrees():
    code = "from jagged import Hasher; print(Hasher(10**9, seed=7)(['user:1'])[0])"
    assert int(run_python(code, PYTHONHASHSEED="123").stdout) == oracle("user:1", 10**9, 7)


@pytest.mark.parametrize("ids", [np.arange(25_600) << 20, [f"user{n:06}" for n in range(25_600)]])
def test_patterned_ids_spread_evenly_and_seeds_are_unrelated(ids, threads):
    threads(2)
    cells = 16 * hashed(ids, 16, seed=0) + hashed(ids, 16, seed=1)
    chi_square = ((np.bincount(cells, minlength=256) - 100) ** 2 / 100).sum()
    assert 170 < chi_square < 350  # 255 +- 4 standard deviations


@pytest.mark.parametrize(
    ("ids", "settings", "error", "message"),
    [
        ([1], {"num_rows": 0}, ValueError, "num_rows must be at least 1"),
        ([1], {"num_rows": 1e6}, TypeError, "num_rows must be an integer"),
        ([1], {"seed": -1}, ValueError, "seed must be from 0"),
        ([1.5], {}, ValueError, "1.5 .* whole numbers"),
        (np.array([2.0**53]), {}, ValueError, "may have been rounded"),
        ([[1], [2, 3]], {}, TypeError, "encoders"),
    ],
)
def test_bad_input(ids, settings, error, message):
    with pytest.raises(error, match=message):
        hashed(ids, **{"num_rows": 10, **settings})


@given(st.lists(st.integers(-(2**65), 2**65).map(str) | st.text("-+019 ._٣", max_size=4), min_size=1))
@example([str(n + step) for n in (-(2**63), 0, 2**63, 2**64, 10**20) for step in (-1, 0, 1)] + ["-0", "-"])
def test_text_that_spells_an_integer_hashes_as_that_integer(texts):
    hasher = Hasher(2**40, seed=3)
    expected = [oracle(text, 2**40, 3) for text in texts]
    assert hasher(texts).tolist() == hasher(np.array(texts)).tolist() == expected


def test_a_hasher_takes_numbers_mixed_with_text_and_gpu_arrays(device):
    hasher = Hasher(1000)
    assert len(hasher) == 1000 and hasher([19119, "19119", "apple"]).tolist() == [213, 213, 468]
    batch = KeyedJaggedTensor.from_frame({"a": [19119, "19119"]}, encoders={"a": hasher})
    assert batch.values().tolist() == [213, 213]
    assert host(hasher(on(device, [[19119]]))).tolist() == [[213]]
    with pytest.raises(ValueError, match="num_rows"):
        Hasher(0)
