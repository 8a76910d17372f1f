"""Saving, resuming, pickling and copying."""

import contextlib
import copy
import json
import pickle
from dataclasses import dataclass, make_dataclass

import numpy as np
import pytest
from checkpoint_support import MyAdagrad, mixed_bags, rewrite, split_file, train
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from support import ROOT, host, run_python
from table_support import keyed, pooled, random_table, small_bags, snapshot

import optim
import tbe
from jagged import Hasher, IdMap, Vocabulary
from optim import PER_ELEMENT, SGD, Adam, Optimizer
from tbe import EmbeddingBagCollection, EmbeddingCollection, Table

BUILT_IN = [
    cls
    for cls in map(vars(optim).get, optim.__all__)
    if isinstance(cls, type) and issubclass(cls, Optimizer) and cls is not Optimizer
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(bags, path, **options):
    bags.save(path)
    return tbe.load(path, **options)


def test_a_new_process_resumes_bit_for_bit(device, path):
    bags = train(mixed_bags(device), range(3))
    bags.optimizer("half").lr = 0.01
    bags.save(path)
    run_python(
        f"""
        import tbe
        from checkpoint_support import MyAdagrad, train
        bags = tbe.load({str(path)!r}, device={device!r}, optimizers=[MyAdagrad])
        train(bags, range(3, 6)).save({str(path)!r})
        """,
    )
    assert snapshot(tbe.load(path, optimizers=[MyAdagrad])) == snapshot(train(bags, range(3, 6)))


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_file_from_one_device_loads_on_either(device, target, path):
    bags = train(mixed_bags(device), [0])
    loaded = reloaded(bags, path, device=target, optimizers=[MyAdagrad])
    assert (type(loaded), loaded.device, loaded.tables) == (EmbeddingBagCollection, target, bags.tables)
    assert snapshot(loaded) == snapshot(bags)
    assert loaded.optimizer("half") is loaded.optimizer("brain") is not bags.optimizer("half")
    assert loaded.optimizer("mine") is loaded.tables[2].optimizer
    assert loaded.optimizer("frozen") is None


def test_equal_optimizers_that_were_apart_stay_apart(path):
    tables = [Table(name, 2, 1, optimizer=SGD()) for name in "ab"]
    loaded = reloaded(EmbeddingBagCollection(tables), path)
    assert loaded.optimizer("a") is not loaded.optimizer("b")


def test_an_unpooled_collection_keeps_its_kind_and_settings(device, path):
    table = random_table("f", 4, 3)
    sequences = EmbeddingCollection([table], output_dtype="float16", bounds_check="ignore", device=device)
    out = reloaded(sequences, path, device=device)(keyed(device, {"f": [[3, 9], [1]]}))["f"].values()
    np.testing.assert_array_equal(
        host(out), (table.init[[3, 0, 1]] * [[1], [0], [1]]).astype("f2"), strict=True
    )


@pytest.mark.parametrize("cls", BUILT_IN)
def test_every_built_in_optimizer_comes_back(cls, path):
    bags = small_bags("cpu", optimizer=cls(lr=0.3))
    for array in bags.state("f").values():
        array[...] = np.random.default_rng(0).random(array.shape)
    loaded = reloaded(bags, path)
    assert loaded.optimizer("f") == bags.optimizer("f") and snapshot(loaded) == snapshot(bags)
    with pytest.raises(AttributeError, match="no setting"):
        loaded.optimizer("f").rate = 1


@dataclass
class Holder(Optimizer):
    value: object = abs

    def rule(self, t, w, g):
        return w - g


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 2**70, 0.1, -0.0, float("inf"), float("nan"), "é", abs),
        *(np.float32(0.1), np.float64(0.1), np.int8(3), np.array([0.5, 2], "f4")),
        *((1, (2.0, None)), [1, [2]], {"float": 1, 2: (3,)}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_settings_keep_their_value_and_type(value, path):
    loaded = reloaded(small_bags("cpu", optimizer=Holder(value)), path, optimizers=[Holder])
    assert repr(loaded.optimizer("f").value) == repr(value)
    json.loads(split_file(path)[0]["__metadata__"]["collection"], parse_constant=pytest.fail)


def test_a_setting_that_cannot_be_saved_is_named(path):
    with pytest.raises(TypeError, match=r"Holder\.value"):
        small_bags("cpu", optimizer=Holder(lambda t: t)).save(path)
    assert not list(path.parent.iterdir())


@dataclass
class Rescaled(Holder):
    def __post_init__(self):
        self.value *= 2
        self._first = self.value


class Renamed(Optimizer):
    def __init__(self, rate):
        self.lr = rate

    def rule(self, t, w, g):
        return w - self.lr * g


@pytest.mark.parametrize(("cls", "setting"), [(Rescaled, "value"), (Renamed, "lr")])
def test_constructors_do_not_disturb_saved_settings(cls, setting, path):
    optimizer = cls(1.0)
    setattr(optimizer, setting, 0.3)
    assert vars(
        reloaded(small_bags("cpu", optimizer=optimizer), path, optimizers=[cls]).optimizer("f")
    ) == vars(optimizer)


def test_a_users_class_must_be_passed_and_is_never_imported(path):
    mixed_bags().save(path)
    with pytest.raises(ValueError, match=r"model\.safetensors.*optimizers=\[MyAdagrad\]"):
        tbe.load(path)
    for wrong in (MyAdagrad, [MyAdagrad()], "MyAdagrad"):
        with pytest.raises(TypeError, match="list of subclasses"):
            tbe.load(path, optimizers=wrong)


def test_a_class_is_found_by_name_but_must_still_fit(path):
    mixed_bags().save(path)
    moved = type("MyAdagrad", (MyAdagrad,), {})
    assert type(tbe.load(path, optimizers=[moved]).optimizer("mine")) is moved
    assert type(tbe.load(path, optimizers=[moved, MyAdagrad]).optimizer("mine")) is MyAdagrad
    with pytest.raises(ValueError, match="now keeps"):
        tbe.load(path, optimizers=[type("MyAdagrad", (MyAdagrad,), {"state": {"sum": PER_ELEMENT}})])
    with pytest.raises(ValueError, match=r"settings \['eps'\]"):
        tbe.load(path, optimizers=[make_dataclass("MyAdagrad", [("lr", float, 1.0)], bases=(Holder,))])


def test_a_users_class_is_not_mistaken_for_a_built_in_of_its_name(path):
    mine = type("Adam", (Adam,), {})
    tables = [Table("a", 2, 1, optimizer=mine()), Table("b", 2, 1, optimizer=Adam())]
    loaded = reloaded(EmbeddingBagCollection(tables), path, optimizers=[mine])
    assert [type(loaded.optimizer(name)) for name in "ab"] == [mine, Adam]
    with pytest.raises(ValueError, match=r"optimizers=\[Adam\]"):
        tbe.load(path)


@given(
    shapes=st.dictionaries(
        st.sampled_from(["a", "a.m", "a.weight", "a.m.state", "0.padding", "__metadata__", 'é/"\n']),
        st.tuples(st.integers(1, 1500), st.integers(1, 9), st.sampled_from(["float32", "float16"])),
        min_size=1,
    ),
    density=st.sampled_from([0, 0.002, 1]),
)
def test_any_tables_are_aligned_and_read_by_the_safetensors_library(shapes, density, tmp_path):
    path, rng = tmp_path / "any.safetensors", np.random.default_rng(0)
    tables = [Table(name, rows, dim, dtype=dtype) for name, (rows, dim, dtype) in shapes.items()]
    bags = EmbeddingBagCollection(tables, optimizer=Adam(), seed=0)
    for name in shapes:
        for array in (bags.weights(name), *bags.state(name).values()):
            array[:] = rng.standard_normal(array.shape) * (rng.random((len(array), 1)) < density) + 0.0
    assert snapshot(reloaded(bags, path)) == snapshot(bags)
    header, data = split_file(path)
    with safe_open(path, "numpy") as file:
        for name in shapes:
            np.testing.assert_array_equal(file.get_tensor(f"{name}.weight"), bags.weights(name), strict=True)
            np.testing.assert_array_equal(file.get_tensor(f"{name}.v.state"), bags.state(name)["v"])
            assert (path.stat().st_size - len(data) + header[f"{name}.weight"]["data_offsets"][0]) % 64 == 0


def test_tables_of_many_blocks_keep_every_bit(device, path):
    bits = np.random.default_rng(0).integers(0, 2**32, (300_001, 3), np.uint32)  # NaNs among them
    bits[10:200_000], bits[100_000] = 0, 0x8000_0000
    loaded = reloaded(small_bags(device, init=bits.view("f4")), path, device=device)
    np.testing.assert_array_equal(host(loaded.weights("f")).view("u4"), bits)


DAMAGE = {
    "version 3.*upgrade": lambda header, _: header["__metadata__"].update(version="3"),
    "does not name": lambda header, _: header["__metadata__"].pop("format"),
    "does not fit its offsets": lambda header, _: header["mine.weight"].update(shape=[2**40, 8]),
    "unexpected dtype": lambda header, _: header["mine.weight"].update(dtype="F128"),
    "malformed shape": lambda header, _: header["mine.weight"].update(shape=[-5, -8]),
    "starts at byte": lambda header, _: header.pop("mine.weight"),
    "but is missing": lambda header, _: header.update(other=header.pop("mine.sum.state")),
    "belong to no table": lambda _, about: about["tables"].pop(),
    "different names": lambda _, about: about["tables"].append(about["tables"][0]),
    r"shape \(1099511627776, 3\)": lambda _, about: about["tables"][0].update(num_embeddings=2**40),
    "should be float32": lambda _, about: about["tables"][0].update(dtype="float32"),
    "pooling must be": lambda _, about: about["tables"][0].update(pooling="median"),
    "contradicts": lambda _, about: about["tables"][0].update(trained_by=None),
    "names optimizer -1": lambda _, about: about["tables"][0].update(trained_by=-1),
    "'features' is missing": lambda _, about: about["tables"][0].pop("features"),
    "unknown kind": lambda _, about: about.update(kind="other"),
    "step must be": lambda _, about: about.update(step=-1),
    "seed must be": lambda _, about: about["settings"].update(seed=None),
    "lr must be": lambda _, about: about["optimizers"][0]["settings"].update(lr=-1),
    "does not have": lambda _, about: about["optimizers"][0].update({"class": "SparseGradient"}),
    "malformed": lambda _, about: about.update(tables=3),
}


@pytest.mark.parametrize("cause", DAMAGE)
@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_an_inconsistent_file_is_refused_by_name_and_cause(cause, mmap_mode, path):
    mixed_bags().save(path)
    rewrite(path, DAMAGE[cause])
    with pytest.raises(ValueError, match=rf"model\.safetensors: .*{cause}"):
        tbe.load(path, mmap_mode=mmap_mode, optimizers=[MyAdagrad])


def test_truncated_and_foreign_files_are_refused(path):
    small_bags("cpu").save(path)
    whole = path.read_bytes()
    cases = [(whole[:size], "truncated") for size in range(0, len(whole), 7)]
    cases += [(whole + b"\0", "too long"), (whole[:20] + b"\xff" + whole[21:], "not valid JSON")]
    cases += [
        (pickle.dumps(list(range(99))), "not a safetensors"),
        (b"\xff" * 8 + b"{}", "not a safetensors"),
    ]
    cases += [((2).to_bytes(8, "little") + b"{}", "does not name")]
    for content, cause in cases:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"model\.safetensors: .*{cause}"):
            tbe.load(path)
    with pytest.raises(FileNotFoundError):
        tbe.load(path.with_name("absent"))


@pytest.mark.parametrize("saved", [True, False, None])
def test_a_collection_keeps_the_check_finite_that_it_was_saved_with(saved, path):
    EmbeddingBagCollection([Table("f", 4, 2)], check_finite=saved is not False).save(path)
    if saved is None:
        rewrite(path, lambda _, about: about["settings"].pop("check_finite"))
    loaded = tbe.load(path)
    for bags in (loaded, pickle.loads(pickle.dumps(loaded))):
        with pytest.raises(ValueError, match="finite|NaN") if saved else contextlib.nullcontext():
            bags.update(keyed("cpu", {"f": [[1]]}), np.full((1, 2), np.nan))


def test_a_stored_table_whose_padding_row_an_id_can_get_still_opens(path):
    EmbeddingBagCollection([Table("f", 4, 2)], encoders={"f": Hasher(4)}).save(path)
    rewrite(path, lambda _, about: about["tables"][0].update(padding_idx=2))
    loaded = tbe.load(path)
    for bags in (loaded, pickle.loads(pickle.dumps(loaded)), reloaded(tbe.quantize(loaded, 8), path)):
        assert bags.tables[0].padding_idx == 2 and len(bags.encoder("f")) == 4


def test_version_1_files_still_open(device):
    path = ROOT / "tests/data/collection-v1.safetensors"
    bags = tbe.load(path, device=device, optimizers=[MyAdagrad])
    assert bags.tables == mixed_bags().tables and bags.step == 2
    assert bags.optimizer("half") is bags.optimizer("brain")
    assert bags.optimizer("half") == Adam(lr=0.125, betas=(0.8, 0.9))
    header, data = split_file(path)
    for table in bags.tables:
        state = {f"{key}.state": array for key, array in bags.state(table).items()}
        for key, array in {"weight": bags.weights(table), **state}.items():
            assert host(array).tobytes() == data[slice(*header.pop(f"{table.name}.{key}")["data_offsets"])]
    assert all(name.endswith(("padding", "__")) for name in header)
    assert train(bags, [2]).step == 3

    quantized = tbe.load(ROOT / "tests/data/quantized-v1.safetensors", device=device)
    assert [quantized.bits(table) for table in quantized.tables] == [8, 4, 2]
    out = pooled(quantized, keyed(device, {name: [[1]] for name in "abc"}))
    assert out.tolist() == [[-1, 0.5, 126.5, -1, 0.5, 6.5, -1, 0, 0.5]]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda bags: pickle.loads(pickle.dumps(bags))])
def test_copies_train_like_the_original_and_apart_from_it(device, clone):
    bags = train(mixed_bags(device), [0])
    before, other = snapshot(bags), clone(bags)
    assert other.optimizer("half") is other.optimizer("brain") is not bags.optimizer("half")
    train(other, [1])
    assert snapshot(bags) == before
    assert snapshot(train(bags, [1])) == snapshot(other) != before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_keeps_sharing_its_encoder_and_optimizer_with_its_collection(clone):
    users = IdMap(5)
    optimizer = Holder(abs)
    bags = EmbeddingBagCollection([Table("f", 5, 2)], optimizer=optimizer, encoders={"f": users})
    new_users, new_bags, new_optimizer = clone([users, bags, optimizer])
    assert new_bags.encoder("f") is new_users is not users
    assert new_bags.optimizer("f") is new_optimizer is not optimizer


def test_a_pickle_remembers_which_batches_are_stale():
    bags = EmbeddingBagCollection([Table("f", 3, 2)], encoders={"f": Vocabulary([7, 9])})
    batch = bags.encode({"f": [7]})
    bags.resize("f", 3, encoder=Vocabulary([9, 7]))
    with pytest.raises(ValueError, match="encode the raw ids again"):
        pickle.loads(pickle.dumps(bags))(batch)


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda bags: pickle.loads(pickle.dumps(bags))])
def test_a_row_that_is_evicted_during_a_copy_is_reset_in_the_copy(clone, monkeypatch):
    users = IdMap(2)
    users.admit([7])
    bags = EmbeddingBagCollection([Table("f", 2, 2, init=np.full((2, 2), 5))], encoders={"f": users})

    def evict_and_copy(source, target):
        users.admit([8])  # as another thread may
        target[...] = source

    monkeypatch.setattr("tbe._tables.store.copy_rows", evict_and_copy)
    assert (clone(bags).weights("f")[1] < 5).all()
