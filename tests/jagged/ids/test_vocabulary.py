import os
import pickle
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file
from support import host, on, run_python

from jagged import IdMap, Vocabulary
from jagged._ids.hashing import mix

FILES = Path(__file__).parents[2] / "data"
IDS = [
    st.text("abé\0", max_size=3),
    st.binary(max_size=1),
    st.integers(-3, 3),
    st.sampled_from([0, 2**53 + 1, 2**53 + 2, 2**63, 2**64 - 1]),
]


@pytest.mark.parametrize("ids", IDS, ids=["str", "bytes", "int64", "uint64"])
@given(data=st.data(), min_count=st.integers(1, 3))
def test_against_a_dict(ids, data, min_count, tmp_path):
    seen, asked = (data.draw(st.lists(ids | st.none(), max_size=40)) for _ in range(2))
    counts = Counter(id_ for id_ in seen if id_ not in (None, "", b""))
    kept = [id_ for id_, count in counts.most_common() if count >= min_count]
    rows = {id_: row for row, id_ in enumerate(kept, 1)}
    made = Vocabulary(seen, min_count=min_count)
    made.save(tmp_path / "v")
    for vocabulary in (made, Vocabulary.load(tmp_path / "v"), pickle.loads(pickle.dumps(made))):
        assert len(vocabulary) == len(kept) + 1
        assert vocabulary(seen + asked).tolist() == [rows.get(id_, 0) for id_ in seen + asked]
        assert vocabulary.decode(np.arange(len(vocabulary))).tolist() == [None, *kept]


@pytest.mark.parametrize("ids", IDS, ids=["str", "bytes", "int64", "uint64"])
@given(data=st.data(), min_count=st.integers(1, 2), max_size=st.integers(1, 5))
def test_max_size_extend_and_counts(ids, data, min_count, max_size):
    first, second = (
        data.draw(st.lists(ids.filter(lambda id_: id_ not in ("", b"")), max_size=15)) for _ in range(2)
    )
    counts = dict(Counter(first).most_common(max_size - 1))
    old = Vocabulary(first, 1, max_size=max_size)
    new = old.extend(second, min_count)
    assert old.decode(np.arange(len(old))).tolist() == [None, *counts]
    for id_, count in Counter(second).most_common():
        if id_ in counts or count >= min_count:
            counts[id_] = counts.get(id_, 0) + count
    assert new.decode(np.arange(len(new))).tolist() == [None, *counts]
    assert new.counts.tolist() == [len(first + second) - sum(counts.values()), *counts.values()]
    assert new(list(counts)).tolist() == list(range(1, len(new)))
    assert [id_ in new for id_ in first + second] == [id_ in counts for id_ in first + second]


def test_ids_whose_tags_collide_are_told_apart():
    for spell in (np.asarray, lambda ids: ids.astype("S9")):  # 31-bit tags collide among this many
        ids = spell(np.arange(400_000))
        np.testing.assert_array_equal(Vocabulary(ids[:200_000])(ids), np.r_[1:200_001, [0] * 200_000])


def test_strings_whose_keys_collide_are_told_apart(tmp_path):
    """The second word of each cancels what its first did to the key."""
    words = [(word, int(mix(int(mix(16)) ^ word))) for word in (1, 2, 3)]
    ids = [np.array(pair, "<u8").tobytes() for pair in words]
    Vocabulary([*ids[:2], ids[1]]).save(tmp_path / "v")
    assert Vocabulary.load(tmp_path / "v")(ids).tolist() == [2, 1, 0]
    id_map = IdMap(3)
    assert id_map.admit(ids[:2] * 2)[0].tolist() == [1, 2, 1, 2]
    assert id_map.admit(ids[1:])[0].tolist() == [2, 1]
    assert id_map(ids).tolist() == [0, 2, 1]


def test_a_set_gives_one_mapping_in_every_process():
    code = "from jagged import Vocabulary; print(Vocabulary(set('abcdefg'))(list('abcdefg')))"
    assert len({run_python(code, PYTHONHASHSEED=seed).stdout for seed in "12"}) == 1


@pytest.mark.parametrize("width", [12, 200])
def test_building_takes_a_few_times_the_text(width):
    words = pytest.importorskip("pyarrow").array([f"{i:0{width}}" for i in range(50_000)])
    Vocabulary(words[:9])
    tracemalloc.start()
    try:
        Vocabulary(words)
        assert tracemalloc.get_traced_memory()[1] < 5 * words.nbytes
    finally:
        tracemalloc.stop()


def test_many_strings(threads):
    threads(2)
    numbers = np.random.default_rng(0).zipf(1.2, 30_000)
    by_text, by_number = Vocabulary(numbers.astype(str), min_count=2), Vocabulary(numbers, min_count=2)
    assert len(by_text) > 1000
    np.testing.assert_array_equal(by_text(numbers.astype(str)), by_number(numbers))


def test_neighbouring_64_bit_ids_get_rows_of_their_own(device):
    ids = on(device, [2**53 + 1, 2**53 + 2, 2**64 - 1], np.uint64)
    vocabulary = Vocabulary(ids)
    rows = vocabulary(ids)
    assert type(rows) is type(ids)
    assert host(rows).tolist() == [1, 2, 3]
    assert vocabulary(np.array([[2**53 + 2, -1]])).tolist() == [[2, 0]]
    assert Vocabulary([-1, 5])(np.array([2**64 - 1, 5], np.uint64)).tolist() == [0, 2]


def test_lists_and_floats_from_pandas():
    pd = pytest.importorskip("pandas")
    assert Vocabulary(pd.Series([["a", "b"], None, ["b"]]))(["b", "a"]).tolist() == [1, 2]
    customers = pd.Series([17850, None, 13047, 13047])
    assert Vocabulary(customers)(customers).tolist() == [2, 0, 1, 1]


def test_it_keeps_nothing_of_the_callers():
    ids = np.array([4, 9])
    vocabulary = Vocabulary(ids)
    ids[:] = 0
    assert vocabulary([4, 9, 0]).tolist() == [1, 2, 0]


def test_repr():
    assert repr(Vocabulary(["a"])) == "Vocabulary(2 rows: <unknown>, 'a')"
    assert repr(Vocabulary(range(1999))) == "Vocabulary(2,000 rows: <unknown>, 0, 1, 2, 3, 4, ...)"


def test_bad_input():
    with pytest.raises(TypeError, match="holds strings, but got integers, such as 7"):
        Vocabulary(["7"])([7])
    with pytest.raises(ValueError, match="min_count"):
        Vocabulary([1], min_count=0)
    with pytest.raises(ValueError, match="max_size"):
        Vocabulary([1], max_size=0)
    with pytest.raises(TypeError, match="holds integers, but got strings"):
        Vocabulary([1]).extend(["a"])
    with pytest.raises(OverflowError, match="both the ids -1 and"):
        Vocabulary([-1]).extend([2**63])
    with pytest.raises(ValueError, match="read-only"):
        Vocabulary([1]).counts[0] = 1
    assert not any(id_ in Vocabulary([7]) for id_ in ("7", None, 7.5, [7], 2**70, object()))
    with pytest.raises(TypeError, match="sequence"):
        Vocabulary("abc")
    for row in (-2, 2):
        with pytest.raises(IndexError, match=f"row {row} is outside"):
            Vocabulary([1]).decode([row])


def test_version_1_files_still_load():
    words = Vocabulary.load(FILES / "words-v1.safetensors")
    assert words(["pear", "naïve", "", "fig"]).tolist() == [1, 2, 0, 0]
    assert words.decode([3]).tolist() == [""]
    assert words.counts is None and words.extend(["fig"]).counts is None
    numbers = Vocabulary.load(FILES / "numbers-v1.safetensors")
    assert numbers.decode([1, 2]).tolist() == [2**64 - 1, 7]


def test_a_stored_row_for_empty_text_still_decodes():
    words = pickle.loads((FILES / "pickles-0.1.0" / "text_vocabulary.pickle").read_bytes()).extend(
        ["kiwi", ""]
    )
    assert words.decode(np.arange(len(words))).tolist() == [None, "fig", "pear", "", "café", "kiwi"]
    assert words(["", "café"]).tolist() == words(("", "café")).tolist() == [0, 4]


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    Vocabulary(["old"]).save(tmp_path / "v")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        Vocabulary(["new"]).save(tmp_path / "v")
    assert os.listdir(tmp_path) == ["v"]
    assert Vocabulary.load(tmp_path / "v").decode([1]).tolist() == ["old"]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
def test_saving_again_keeps_a_private_file_private(tmp_path):
    (tmp_path / "v").touch(0o600)
    Vocabulary(["secret"]).save(tmp_path / "v")
    assert (tmp_path / "v").stat().st_mode & 0o777 == 0o600


def test_any_shape_goes_in_and_a_lone_missing_value_is_unknown():
    ids = np.array([[[7, 9]], [[9, 4]]])
    vocabulary = Vocabulary(ids)
    assert vocabulary(ids).tolist() == [[[2, 1]], [[1, 3]]]
    assert vocabulary(None) == 0


def test_bad_paths(tmp_path):
    with pytest.raises(IsADirectoryError, match="not a regular file"):
        Vocabulary([1]).save(tmp_path)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        Vocabulary([1]).save(tmp_path / "nowhere" / "v")
    with pytest.raises(FileNotFoundError, match="nothing"):
        Vocabulary.load(tmp_path / "nothing")


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"ids": np.arange(2)}, {"format": "other"}, "something else"),
        ({"ids": np.arange(2)}, {"version": "3"}, "format version 3.*upgrade"),
        ({"ids": np.arange(2)}, {"kind": "float"}, "unknown kind"),
        ({"ids": np.ones(2, np.int64)}, {}, "repeats an id"),
        ({"ids": np.ones(2)}, {}, "wrong dtype"),
        ({"other": np.arange(2)}, {}, "ids"),
        ({"data": np.ones(2, np.uint8), "offsets": np.array([0, 9, 2])}, {"kind": "str"}, "offsets"),
        ({"data": np.uint8([97, 255]), "offsets": np.array([0, 2])}, {"kind": "str"}, "UTF-8"),
        ({"data": np.uint8([*"é".encode()]), "offsets": np.array([0, 1, 2])}, {"kind": "str"}, "UTF-8"),
    ],
)
def test_other_files_are_refused(tmp_path, tensors, metadata, message):
    save_file(
        tensors, tmp_path / "v", {"format": "jagged.Vocabulary", "version": "1", "kind": "int", **metadata}
    )
    with pytest.raises(ValueError, match=f"cannot load .* as a vocabulary: .*{message}"):
        Vocabulary.load(tmp_path / "v")


def test_truncated_files_are_refused(tmp_path):
    content = (FILES / "words-v1.safetensors").read_bytes()
    for size in (0, 20, len(content) - 1):
        (tmp_path / "v").write_bytes(content[:size])
        with pytest.raises(ValueError, match="cannot load"):
            Vocabulary.load(tmp_path / "v")
