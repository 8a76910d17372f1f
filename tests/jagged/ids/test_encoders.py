"""What the three encoders share, and the Hasher."""

import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jagged import Hasher, IdMap, KeyedJaggedTensor, Vocabulary
from jagged._ids.embedded import (
    check_overwrite,
    encoder_digest,
    encoder_tensors,
    overwrite,
    restore_encoder,
    row_moves,
)
from jagged._storage.tensor_file import namespaced, open_tensors, write_tensors

FILES = Path(__file__).parents[2] / "data"
WORDS = ["pear", "naïve", "", "pear", "a\0b", "a much longer id than eight bytes", "\udce9"]


def id_map(ids):
    made = IdMap(20, evict="lfu")
    made.admit(ids)
    return made


MAKERS = {"Vocabulary": Vocabulary, "Hasher": lambda ids: Hasher(1000, seed=2**64 - 1), "IdMap": id_map}
each_encoder = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
each_kind = pytest.mark.parametrize("ids", [WORDS, [5, -3, 5, 2**62], [2**64 - 1, 1], [b"\xff", b"a"]])


def embed(encoder, path, change=lambda tensors: None):
    description, tensors = encoder_tensors(encoder)
    tensors = {name: array.copy() for name, array in tensors.items()}
    change(tensors)
    about = {"format": "test", "version": "2", "encoder": json.dumps(description)}
    write_tensors(path, namespaced("e", tensors), about)


def restore(path, mapped):
    with open_tensors(path, "test", 2) as file:
        read = (lambda name: file.map(f"{name}.e", "r")) if mapped else lambda name: file.read(f"{name}.e")
        return restore_encoder(json.loads(file.metadata["encoder"]), read)


@each_encoder
@each_kind
def test_every_way_of_keeping_one_gives_the_same_rows(make, ids, tmp_path):
    encoder = make(ids)
    encoder.save(tmp_path / "alone")
    embed(encoder, tmp_path / "inside")
    twins = [
        type(encoder).load(tmp_path / "alone"),
        *(restore(tmp_path / "inside", m) for m in (True, False)),
    ]
    for twin in [*twins, *(pickle.loads(pickle.dumps(twins[1], protocol)) for protocol in (0, 5))]:
        assert type(twin) is type(encoder) and repr(twin) == repr(encoder)
        assert twin(ids).tolist() == encoder(ids).tolist()
    assert b"jagged._" not in pickle.dumps(encoder)


@each_encoder
@each_kind
def test_short_lists_get_the_rows_of_any_other_column(make, ids):
    encoder = make(ids[:-1])
    expected = encoder(tuple(ids)).tolist()
    assert [encoder([id_])[0] for id_ in ids] == [encoder(id_) for id_ in ids] == expected
    assert encoder(ids[:3] * 9).tolist() == expected[:3] * 9 and encoder(ids * 99).tolist() == expected * 99
    assert encoder([ids[0], None]).tolist() == [expected[0], 0] and encoder([]).tolist() == []
    batch = KeyedJaggedTensor.from_frame({"a": [ids[:2], None]}, encoders={"a": encoder})
    assert batch.to_lists() == {"a": [expected[:2], []]}


@pytest.mark.parametrize("make", [Vocabulary, id_map])
def test_a_mapped_encoder_survives_any_bytes_that_its_spot_check_misses(make, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)

    def wild_offsets(tensors):
        tensors["offsets"][1:-1] = rng.integers(-(2**63), 2**63, len(tensors["offsets"]) - 2)

    def wild_slots(tensors):
        tensors["slots"] |= rng.integers(2**20, 2**32, len(tensors["slots"]))

    for change in (wild_slots, wild_offsets):
        embed(make(WORDS), tmp_path / change.__name__, change)
        with pytest.raises(ValueError, match="zeros or damaged"):
            restore(tmp_path / change.__name__, True)
        with monkeypatch.context() as patch:
            patch.setattr("jagged._ids.stored._passes_spot_check", lambda index: True)
            mapped = restore(tmp_path / change.__name__, True)
        for ids in (WORDS[:3], WORDS * 99):
            assert ((mapped(ids) == 0) | (mapped(ids) == make(WORDS)(ids))).all()
    if make is id_map:
        with pytest.raises(ValueError, match="offsets"):
            mapped.admit(["new"])


@pytest.mark.parametrize("cls", [Vocabulary, IdMap])
@pytest.mark.parametrize("dtype", [np.int64, str])
def test_a_mapped_encoder_whose_arrays_end_in_zeros_is_refused(cls, dtype, tmp_path, monkeypatch):
    ids = np.arange(1, 5000).astype(dtype)
    encoder = Vocabulary(ids) if cls is Vocabulary else IdMap(5000)
    if cls is IdMap:
        encoder.admit(ids)
    for name, array in encoder_tensors(encoder)[1].items():
        for kept in (0, len(array) // 2, len(array) - 70):
            embed(encoder, tmp_path / "e", lambda tensors, name=name, kept=kept: tensors[name][kept:].fill(0))
            with pytest.raises(ValueError, match="zeros|offsets"):
                restore(tmp_path / "e", True)
    embed(encoder, tmp_path / "e")
    monkeypatch.setattr("jagged._ids.slots.count_copies", None)  # a sound one is not indexed again
    assert restore(tmp_path / "e", True)(ids).tolist() == list(range(1, 5000))


def test_a_mapped_id_map_copies_itself_to_admit(tmp_path):
    encoder = IdMap(4, evict="lfu", min_count=2)
    encoder.admit([*"aabbbccccd"])
    embed(encoder, tmp_path / "m")
    mapped = restore(tmp_path / "m", True)
    assert mapped.admit(["d", "e"])[0].tolist() == encoder.admit(["d", "e"])[0].tolist() == [1, 0]
    assert restore(tmp_path / "m", True)(["a", "d"]).tolist() == [1, 0]


@pytest.mark.parametrize("make", [Vocabulary, id_map])
def test_a_changed_byte_in_any_tensor_is_refused(make, tmp_path):
    encoder, path = make(WORDS), tmp_path / "e"
    encoder.save(path)
    content = path.read_bytes()
    with open_tensors(path, f"jagged.{type(encoder).__name__}", 2) as file:
        starts = [entry.start for entry in file.entries.values()]
    assert len(starts) == 4
    for start in starts:
        path.write_bytes(content[:start] + bytes([content[start] ^ 1]) + content[start + 1 :])
        with pytest.raises(ValueError, match="checksum"):
            type(encoder).load(path)
    with pytest.raises(ValueError, match="as a Hasher: it holds something else"):
        Hasher.load(path)


@pytest.mark.parametrize("mapped", [True, False])
def test_version_2_files_still_load(mapped):
    if mapped:
        with open_tensors(FILES / "words-v2.safetensors", "jagged.Vocabulary", 2) as file:
            description = {"class": "Vocabulary", **json.loads(file.metadata["encoder"])}
            words = restore_encoder(description, lambda name: file.map(name, "r"))
    else:
        words = Vocabulary.load(FILES / "words-v2.safetensors")
    assert words([*WORDS, "fig"]).tolist() == [1, 2, 0, 1, 4, 5, 6, 0]
    assert words.decode([3]).tolist() == [""]
    assert words.counts.tolist() == [0, 2, 1, 1, 1, 1, 1]
    assert Hasher.load(FILES / "hasher-v2.safetensors")(["apple"]) == Hasher(1000, seed=7)(["apple"])
    numbers = IdMap.load(FILES / "id-map-v2.safetensors")
    assert numbers.decode([1, 2, 3]).tolist() == [7, -3, 2**40]
    assert numbers.admit([9])[0] == 2


class Lowering(Vocabulary):
    def __call__(self, ids):
        return super().__call__([id_.lower() for id_ in ids])


def test_a_subclass_pickles_as_itself_but_is_not_saved_as_its_base():
    encoder = Lowering(["a"])
    encoder.note = "mine"
    twin = pickle.loads(pickle.dumps(encoder)).extend(["b"])
    assert twin.note == "mine" and twin(["A", "B"]).tolist() == [1, 2]
    with pytest.raises(TypeError, match="class Lowering"):
        encoder_tensors(encoder)


@each_encoder
@pytest.mark.parametrize("empty", ["", b""])
def test_empty_text_is_missing(make, empty):
    fig = "fig" if empty == "" else b"fig"
    encoder = make([empty, fig, empty])
    row = encoder(fig)
    for column in (list, tuple, np.array):
        assert encoder(column([empty, fig, empty])).tolist() == [0, row, 0]
    assert encoder([empty]).tolist() == [0] and encoder(empty) == 0
    if not isinstance(encoder, Hasher):
        assert row == 1 and empty not in encoder
        assert encoder.decode([[1, -1], [0, 1]]).tolist() == [[fig, None], [None, fig]]


@each_encoder
def test_bins_are_ids(make):
    pd = pytest.importorskip("pandas")
    bins = pd.Series(pd.cut([1, 7, 2, 99], [0, 5, 10]))
    encoder = make(bins)
    low, high, again, missing = encoder(bins).tolist()
    assert low == again == encoder(bins[0]) != high and missing == 0 and low and high
    batch = KeyedJaggedTensor.from_frame({"a": bins}, encoders={"a": encoder})
    assert batch.to_lists() == {"a": [[low], [high], [low], []]}


CODES = [f"u{i}" for i in range(1000)]
FIRST_IDS = [Vocabulary, Vocabulary([]).extend, id_map, lambda ids: IdMap(9, min_count=2).admit(ids)]


@pytest.mark.parametrize("take_in", FIRST_IDS)
@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*CODES[:501], "NULL", *CODES], "the text 'NULL'"),
        (["x", "NA"], "the text 'NA'"),
        (["Science Fiction|Drama", "Film Noir"], "split"),
        (["N12|N907", "N5"], "split"),
        (["[1, 2]", "[]", "[3]"], "lists"),
        (["['a' 'b']", "['c']"], "lists"),
        (["nan", "a|b"], "'nan'.*split"),
    ],
)
def test_first_ids_that_look_unparsed_get_one_warning(take_in, cells, message):
    with pytest.warns(UserWarning, match=message) as caught:
        take_in(cells)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error::UserWarning")
def test_ordinary_ids_and_later_ids_get_no_warning():
    for cells in [
        CODES,
        ["Matrix, The (1999)", "[REC]", "(500) Days of Summer", "Home | Shop"],
        ["auth0|123", "google|456"],
        ["US", "NA", "DE"],
        ["None", "Low", "High"],
        ["[deleted]", "[removed]", "{6B29FC40-CA47}"],
        [b"NULL", b"[1]"],
    ]:
        Vocabulary(cells).extend(cells[:1])
    for later in (IdMap(9), IdMap(9, min_count=2)):
        with pytest.raises(UserWarning):
            later.admit(["NULL"])
        assert later.num_ids == 0
        later.admit(["a"])
        later.admit(["NULL"])


@each_encoder
def test_a_mark_belongs_to_one_encoder_and_its_copies(make):
    encoder = make(["a"])
    assert encoder._mark() == copy.deepcopy(encoder)._mark() != make(["a"])._mark()
    assert encoder._takes_integers() == isinstance(encoder, Hasher)
    assert make([1])._takes_integers() and make([])._takes_integers()


@pytest.mark.parametrize("make", [Vocabulary, id_map])
@given(*[st.lists(st.integers(0, 4), unique=True)] * 2, st.sampled_from([int, str]))
def test_moves_and_digests_follow_the_rows(make, old_ids, new_ids, spell):
    old, new = (make([spell(id_) for id_ in ids]) for ids in (old_ids, new_ids))
    assert (encoder_digest(old) == encoder_digest(new)) == (old_ids == new_ids)
    moves = row_moves(old, new)
    if new_ids[: len(old_ids)] == old_ids:
        assert moves is None
    else:
        expected = [(old_ids.index(id_) + 1, new_ids.index(id_) + 1) for id_ in old_ids if id_ in new_ids]
        assert list(zip(*moves)) == expected


def test_moves_that_cannot_be_known_are_refused():
    assert row_moves(Hasher(5), Hasher(5)) is None and encoder_digest(Hasher(5)) == encoder_digest(Hasher(5))
    numbers = Vocabulary([1])
    for old, new in [(Hasher(5), Hasher(5, seed=1)), (numbers, Hasher(5)), (numbers, Vocabulary(["1"]))]:
        assert encoder_digest(old) != encoder_digest(new)
        with pytest.raises(ValueError):
            row_moves(old, new)


@pytest.mark.parametrize("make", [Vocabulary, id_map])
def test_an_encoder_is_restored_in_place(make):
    encoder = make(["a", "b"])
    for ids, keeps_mark in [(["a", "b"], True), ([7, 8, 9], False)]:
        mark = encoder._mark()
        description, tensors = encoder_tensors(make(ids))
        restored = restore_encoder(description, tensors.__getitem__)
        check_overwrite(encoder, restored)
        overwrite(encoder, restored)
        assert encoder(ids).tolist() == list(range(1, len(ids) + 1))
        assert (encoder._mark() == mark) == keeps_mark
    with pytest.raises(ValueError, match="a Hasher in the place of"):
        check_overwrite(encoder, Hasher(4))
    with pytest.raises(ValueError, match="'ids' is missing"):
        restore_encoder(description, {}.__getitem__)
