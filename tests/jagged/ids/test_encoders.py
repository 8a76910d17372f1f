"""What the three encoders share, and the Hasher."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import host, on

from jagged import Hasher, IdMap, KeyedJaggedTensor, Vocabulary
from jagged._ids.embedded import encoder_tensors, restore_encoder
from jagged._ids.hashing import hash_ids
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
def test_a_mapped_encoder_builds_no_index_and_survives_any_bytes(make, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)

    def wild_offsets(tensors):
        tensors["offsets"][1:-1] = rng.integers(-(2**63), 2**63, len(tensors["offsets"]) - 2)

    def wild_slots(tensors):
        tensors["slots"] |= rng.integers(2**20, 2**32, len(tensors["slots"]))

    for change in (wild_slots, wild_offsets):
        embed(make(WORDS), tmp_path / change.__name__, change)
    with monkeypatch.context() as patch:
        patch.setattr("jagged._ids.slots.link", None)
        for name in ("wild_slots", "wild_offsets"):
            mapped = restore(tmp_path / name, True)
            assert not mapped(WORDS[:3]).any() and not mapped(WORDS * 99).any()
    if make is id_map:
        with pytest.raises(ValueError, match="offsets"):
            mapped.admit(["new"])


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
    assert words([*WORDS, "fig"]).tolist() == [1, 2, 3, 1, 4, 5, 6, 0]
    assert words.counts.tolist() == [0, 2, 1, 1, 1, 1, 1]
    assert Hasher.load(FILES / "hasher-v2.safetensors")(["apple"]) == hash_ids(["apple"], 1000, seed=7)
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


@given(st.lists(st.integers(-(2**65), 2**65).map(str) | st.text("-+019 ._٣", max_size=4), min_size=1))
@example([str(n + step) for n in (-(2**63), 0, 2**63, 2**64, 10**20) for step in (-1, 0, 1)] + ["-0", "-"])
def test_text_that_spells_an_integer_hashes_as_that_integer(texts):
    def meant(text):
        try:
            return int(text) if str(int(text)) == text and -(2**63) <= int(text) < 2**64 else text
        except ValueError:
            return text

    hasher, expected = Hasher(2**40, seed=3), [int(hash_ids(meant(text), 2**40, seed=3)) for text in texts]
    assert hasher(texts).tolist() == hasher(np.array(texts)).tolist() == expected


def test_a_hasher_takes_numbers_mixed_with_text_and_gpu_arrays(device):
    hasher = Hasher(1000)
    assert len(hasher) == 1000 and hasher([19119, "19119", "apple"]).tolist() == [213, 213, 468]
    batch = KeyedJaggedTensor.from_frame({"a": [19119, "19119"]}, encoders={"a": hasher})
    assert batch.values().tolist() == [213, 213]
    assert host(hasher(on(device, [[19119]]))).tolist() == [[213]]
    with pytest.raises(ValueError, match="num_rows"):
        Hasher(0)
