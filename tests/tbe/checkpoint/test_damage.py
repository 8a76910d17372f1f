"""A damaged file is refused, and its damage never gets good checksums."""

import copy
import os
import pickle
import re

import numpy as np
import pytest
from checkpoint_support import damage, split_file
from stream_support import everything, follow, stream_bags

import tbe
from jagged import Hasher, IdMap, Vocabulary
from jagged._storage.checksums import Checksum
from jagged._storage.tensor_file import TensorFile
from tbe import EmbeddingBagCollection, Table


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def model():
    tables = [Table("a", 3000, 8), Table("b", 9, 2)]
    return EmbeddingBagCollection(
        tables, encoders={"a": Vocabulary(np.arange(1, 999)), "b": Hasher(9)}, seed=1
    )


def with_changed_header(path, pattern):
    """Change each byte of the header that matches, in turn."""
    whole = path.read_bytes()
    end = len(whole) - len(split_file(path)[1])
    for match in re.finditer(pattern, whole[:end]):
        content = bytearray(whole)
        content[match.start()] ^= 1
        path.write_bytes(content)
        yield


@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_any_changed_digit_in_a_header_is_refused(mmap_mode, path):
    model().save(path, arrays={"w1": np.ones(3), "day": np.datetime64("2020-01-02")})
    for _ in with_changed_header(path, rb"\d"):
        with pytest.raises(ValueError, match=r"model\.safetensors"):
            tbe.load(path, mmap_mode=mmap_mode)


@pytest.mark.parametrize("make", [lambda: Hasher(25, seed=987), lambda: Vocabulary([5, 7]), lambda: IdMap(9)])
def test_any_changed_byte_in_the_header_of_an_encoder_is_refused(make, path):
    encoder = make()
    encoder.save(path)
    for _ in with_changed_header(path, rb"."):
        with pytest.raises(ValueError, match=r"model\.safetensors"):
            type(encoder).load(path)


def test_a_damaged_digest_key_does_not_pass_for_a_file_without_one(path):
    Hasher(25, seed=987654).save(path)
    path.write_bytes(path.read_bytes().replace(b"987654", b"987655").replace(b"digest", b"digesu"))
    with pytest.raises(ValueError, match="no digest: it is damaged"):
        Hasher.load(path)


@pytest.mark.parametrize("mmap_mode", ["r", "c"])
@pytest.mark.parametrize("encoded", [True, False])
def test_a_mapped_file_that_ends_in_zeros_is_refused_without_reading_it(
    encoded, mmap_mode, path, monkeypatch
):
    (model() if encoded else EmbeddingBagCollection([Table("a", 3000, 8)])).save(path)
    whole = path.read_bytes()
    monkeypatch.setattr(TensorFile, "blocks", pytest.fail)
    monkeypatch.setattr(Checksum, "add", pytest.fail)
    for kept in (len(whole) // 2, len(whole) - 8):
        path.write_bytes(whole[:kept].ljust(len(whole), b"\0"))
        with pytest.raises(ValueError, match="zeros.*copy it again"):
            tbe.load(path, mmap_mode=mmap_mode)


COPIES = {
    "save": lambda bags, path: bags.save(path.with_stem("other")),
    "save_over": lambda bags, path: bags.save(path, arrays={}),
    "quantize": lambda bags, path: tbe.quantize(bags, 8),
    "copy": lambda bags, path: copy.copy(bags),
    "deepcopy": lambda bags, path: copy.deepcopy(bags),
    "pickle": lambda bags, path: pickle.dumps(bags),
    "to_cuda": lambda bags, path: bags.to("cuda"),
    "resize": lambda bags, path: bags.resize("a", 4000),
    "vocabulary": lambda bags, path: bags.encoder("a").save(path.with_stem("other")),
    "as_array": lambda bags, path: model().save(path.with_stem("other"), arrays={"a": bags.weights("a")[5:]}),
}


@pytest.mark.parametrize("call", COPIES)
@pytest.mark.parametrize("tensor", ["a.weight", "a.sum.state", "counts.encoder0", "w.array"])
def test_damage_in_a_mapped_file_is_never_copied_even_from_a_page_that_has_trained(tensor, call, path):
    model().save(path, arrays={"w": np.ones(9)})
    damage(path, tensor, 32)
    content = path.read_bytes()
    bags = tbe.load(path, mmap_mode="c")
    bags.update(bags.encode({"a": [1, 8], "b": [3, 4]}), np.ones((2, 10)))
    for _ in range(2):
        with pytest.raises(ValueError, match=rf"model\.safetensors is damaged: tensor '{tensor}'"):
            COPIES[call](bags, path)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == content


def test_damaged_quantized_rows_are_neither_saved_nor_exported(path):
    tbe.quantize(model(), 8).save(path)
    damage(path, "a.weight", 100)
    bags = tbe.load(path, mmap_mode="r")
    for call in (lambda: bags.save(path), lambda: bags.export("a"), lambda: bags.dequantize("a")):
        with pytest.raises(ValueError, match="is damaged"):
            call()


@pytest.mark.skipif(os.name == "nt", reason="Windows lets nobody change a mapped file")
def test_a_mapped_file_is_verified_once_until_it_changes(path, monkeypatch):
    model().save(path)
    os.utime(path, (0, 0))
    bags = tbe.load(path, mmap_mode="r")
    copy.copy(bags)
    with monkeypatch.context() as patch:
        patch.setattr(Checksum, "add", pytest.fail)
        copy.copy(bags)
    damage(path, "b.weight")
    with pytest.raises(ValueError, match="is damaged"):
        copy.copy(bags)
    os.truncate(path, 100)
    with pytest.raises(ValueError, match="truncated"):
        copy.copy(bags)


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot replace a mapped file")
def test_the_file_that_was_mapped_is_verified_and_not_what_has_its_name_now(path):
    bags = follow(stream_bags(), range(3))
    bags.save(path)
    mapped = follow(tbe.load(path, mmap_mode="c"), [3])
    model().save(path)
    damage(path, "a.weight")
    mapped.save(path)
    assert everything(tbe.load(path)) == everything(follow(bags, [3]))
