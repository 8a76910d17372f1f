"""Format version 2: encoders and the user's arrays beside the tables, and checksums over all of them."""

import copy
import mmap
import sys
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_support import rewrite, split_file
from stream_support import everything, follow, frame_of, stream_bags
from support import ROOT, host, on, run_python
from table_support import assert_close, pooled, small_bags

import tbe
from jagged import IdMap, Vocabulary
from optim import Adam
from tbe import EmbeddingBagCollection, Table

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def edited(bags):
    more = bags.encoder("shop").extend([8])
    bags.resize("shop", len(more), encoder=more)
    bags.set_optimizer("item", Adam(lr=0.25))
    return bags


def test_a_stream_resumed_in_a_new_process_gives_the_same_bits(device, path):
    bags = follow(edited(follow(stream_bags(device), range(5))), [5])
    bags.save(path)
    run_python(f"""
        import tbe, stream_support
        stream_support.follow(tbe.load({str(path)!r}, device={device!r}), range(6, 14)).save({str(path)!r})
    """)
    assert everything(tbe.load(path)) == everything(follow(bags, range(6, 14)))
    assert bags.encoder("item").evicted and bags.encoder("user").evicted


def test_a_private_mapping_admits_and_grows_without_changing_the_file(path):
    bags = follow(stream_bags(), range(6))
    bags.save(path)
    content, mapped = path.read_bytes(), tbe.load(path, mmap_mode="c")
    assert everything(follow(edited(mapped), range(6, 14))) == everything(follow(edited(bags), range(6, 14)))
    assert path.read_bytes() == content


@pytest.mark.parametrize("bits", [None, 8])
def test_a_mapped_model_serves_raw_requests_and_admits_nothing(bits, path):
    bags = follow(stream_bags(), range(6))
    bags = tbe.quantize(bags, bits) if bits else bags
    bags.save(path)
    served, request = tbe.load(path, mmap_mode="r"), frame_of(6)
    assert served.encoder("item") is served.encoder("bias") is not served.encoder("user")
    with pytest.raises(TypeError if bits else ValueError, match="cannot admit ids of .'user'."):
        served.encode(request, admit=True)
    served.save(again := path.with_stem("again"))
    for other in (served, copy.deepcopy(served), tbe.load(again)):
        assert_close(pooled(other, other.encode(request)), pooled(bags, bags.encode(request)), 0)


def test_mapping_leaves_large_encoders_in_the_file(path):
    words, ids = [f"word{number}" for number in range(100_000)], IdMap(100_001)
    ids.admit(words)
    tables = [Table(name, len(ids), 1, init="zeros") for name in "ab"]
    EmbeddingBagCollection(tables, encoders={"a": Vocabulary(words), "b": ids}).save(path)
    tbe.load(path, mmap_mode="r").encode({"a": ["word7"], "b": ["word8"]})  # compiles
    tracemalloc.start()
    batch = tbe.load(path, mmap_mode="r").encode({"a": ["word7"], "b": ["word8"]})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert batch.values().tolist() == [8, 9] and peak < 100_000


def test_arrays_of_any_device_dtype_shape_and_name_come_back(device, path):
    matrix = np.arange(6, dtype="f4").reshape(2, 3)
    arrays = {
        **{"f.weight": on(device, matrix).T, "": 0.5, "__metadata__": [1, 2], "caf\udce9": np.zeros((0, 2))},
        **{"text": np.array(["a", "bé"]), "day": np.datetime64("2020-01-02"), "mask": matrix > 2},
        **{"brain": matrix.astype(ml_dtypes.bfloat16), "swapped": matrix.astype(">f8")},
    }
    small_bags(device).save(path, arrays=arrays)
    loaded = tbe.load_arrays(path)
    assert list(loaded) == list(arrays) and tbe.load(path).weights("f").shape == (4, 2)
    for name, array in loaded.items():
        np.testing.assert_array_equal(array, host(arrays[name]), strict=True)
        assert array.flags.writeable
    assert tbe.load_arrays(ROOT / "tests/data/collection-v1.safetensors") == {}


@pytest.mark.parametrize("arrays", [[np.ones(2)], {3: np.ones(2)}, {"w": None}, {"w": {"nested": 1}}])
def test_arrays_that_cannot_be_saved_leave_the_file_as_it_was(arrays, path):
    small_bags("cpu").save(path, arrays={"w": [1]})
    with pytest.raises(TypeError, match="array"):
        small_bags("cpu").save(path, arrays=arrays)
    assert list(path.parent.iterdir()) == [path] and tbe.load_arrays(path)["w"].tolist() == [1]


def test_a_changed_byte_in_any_tensor_is_found_unless_mapped(path):
    follow(stream_bags(), range(4)).save(path, arrays={"w": np.ones(3)})
    (header, data), whole = split_file(path), path.read_bytes()
    for name, record in header.items():
        if name.endswith(("padding", "__")) or 0 in record["shape"]:
            continue
        content = bytearray(whole)
        content[len(whole) - len(data) + record["data_offsets"][1] - 1] ^= 1
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.safetensors: .*checksum"):
            tbe.load(path)
        if name.endswith(".weight"):
            assert tbe.load(path, mmap_mode="r").step == 4


DAMAGE = {
    "names encoder 9": lambda _, about: about["tables"][0].update(encoder=9),
    "needs 7 rows": lambda _, about: about["tables"][0].update(encoder=1),
    "unknown class": lambda _, about: about["encoders"][0].update({"class": "Other"}),
    "belong to no table": lambda _, about: (about["encoders"].pop(), about["tables"][4].update(encoder=None)),
    "lag of 'user' must be": lambda _, about: about.update(lags={"user": 5}),
    "lags of .'typo'.": lambda _, about: about.update(lags={"typo": 0}),
    "pooling of 'item' must be": lambda _, about: about["tables"][1].update(poolings=["median", "sum"]),
    "init_scale must be": lambda _, about: about["tables"][0].update(init_scale=-1),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_an_inconsistent_description_is_refused(cause, path):
    stream_bags().save(path)
    rewrite(path, DAMAGE[cause])
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{cause}"):
        tbe.load(path, mmap_mode="r")


def test_odd_table_names_are_saved_readably_and_shown_as_text(path):
    names = ["caf\udce9", "a\x1b[2J", "ids.encoder0"]
    bags = EmbeddingBagCollection(
        [Table(n, 3, 2) for n in names], encoders=dict.fromkeys(names, Vocabulary([5]))
    )
    bags.save(path)
    assert everything(tbe.load(path)) == everything(bags) and safetensors.numpy.load_file(path)
    shown = (repr(bags) + bags._repr_html_()).encode()
    assert b"\x1b" not in shown


@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_version_2_files_still_open(mmap_mode):
    path = ROOT / "tests/data/collection-v2.safetensors"
    bags = tbe.load(path, mmap_mode=mmap_mode)
    small = tbe.load(path.with_stem("quantized-v2"), mmap_mode=mmap_mode)
    twin, arrays = follow(edited(follow(stream_bags(), range(9))), [9]), tbe.load_arrays(path)
    assert bags.tables == twin.tables and bags.step == 10 and bags.encoder("item") is bags.encoder("bias")
    for model, tolerance in ((bags, 1e-6), (small, 0.02)):
        batch = model.encode(frame_of(9))
        assert batch.values().tolist() == arrays["rows"].tolist()
        assert_close(pooled(model, batch), arrays["pooled"], tolerance)
    resumed = follow(copy.deepcopy(bags), [10])
    assert_close(resumed.weights("item")[1:], follow(twin, [10]).weights("item")[1:])
    assert_close(resumed.weights("item")[0], [0.21301273, 0.07062764, -0.23236498])  # a new unknown row is 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_copies_of_a_sparse_table_stay_sparse():
    def resident_mib():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE >> 20

    bags = EmbeddingBagCollection([Table("a", 2**21, 64, init="zeros")])  # 512 MiB
    bags.weights("a")[:: 2**18] = 1
    before, twins = resident_mib(), [copy.copy(bags), copy.deepcopy(bags)]
    bags.resize("a", 2**22)
    assert resident_mib() - before < 64
    assert all(twin.weights("a")[: 2**21 : 2**18].all() for twin in (bags, *twins))
