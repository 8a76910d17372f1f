"""What the releases pickled still opens and behaves, and what is pickled now names no private module."""

import pickle
import pickletools
import re

import numpy as np
import pytest
import released
from support import ROOT, host

import jagged
import optim
import tbe
from jagged.backend.devices import device_of

FILES = sorted((ROOT / "tests" / "data").glob("pickles-*/*.pickle"))
OBJECTS = released.OBJECTS | released.SINCE_0_2_0
# The tests of the PyTorch bridge, of histories and of samplers say how these behave.
TESTED_ELSEWHERE = re.compile("fused_|table_optimizer|history|sampler")
NEEDS_TORCH = re.compile("module|state_dict|table_optimizer")


def behaviour(thing):
    """Plain data that tells what `thing` holds, and what it does next."""
    if isinstance(thing, np.ndarray) or device_of(thing).name == "cuda":
        return device_of(thing).name, str(thing.dtype), host(thing).astype(np.float64)
    if isinstance(thing, jagged.KeyedJaggedTensor):
        layout = thing.stride(), thing.stride_per_key(), thing.variable_stride_per_key(), thing.device()
        return repr(thing), layout, thing.length_per_key_or_none(), thing.expand()[::-1].to_lists()
    if isinstance(thing, jagged.JaggedTensor | jagged.KeyedTensor):
        return repr(thing), behaviour(thing.values())
    if isinstance(thing, jagged.Vocabulary):
        ids = thing.decode(np.arange(len(thing))).tolist()
        return ids, thing(ids[::-1]).tolist()
    if isinstance(thing, jagged.Hasher):
        return repr(thing), thing(["ann", "bob"]).tolist(), thing([3, -3]).tolist()
    if isinstance(thing, jagged.IdMap):
        before = repr(thing), thing.decode(np.arange(len(thing))).tolist()
        admissions = [thing.admit(ids) for ids in (["eve", "eve", "ann"], ["fay", "cy", "fay"])]
        return before, behaviour(admissions), repr(thing)
    if isinstance(thing, optim.SparseGradient):
        return behaviour([thing.rows, (thing + thing).values])
    if isinstance(thing, dict):
        items = {key: behaviour(value) for key, value in thing.items()}
        return type(thing).__name__, getattr(thing, "step", None), items
    if hasattr(thing, "encoder") and thing.encoder(thing.tables[0]) is not None:
        return behaviour_with_encoders(thing)
    if isinstance(thing, tbe.EmbeddingBagCollection | tbe.EmbeddingCollection):
        thing.update(released.batch(), thing(released.batch()))
        arrays = [[thing.weights(table), thing.state(table)] for table in thing.tables]
        return thing.tables, thing.step, thing.bounds_errors(), repr(thing), behaviour(arrays)
    if isinstance(thing, tbe.QuantizedEmbeddingBagCollection | tbe.QuantizedEmbeddingCollection):
        return thing.tables, [thing.bits(table) for table in thing.tables], behaviour(thing(released.batch()))
    if hasattr(thing, "state_dict"):
        return list(thing.state_dict()), thing(released.batch()).tolist(), behaviour(thing.bags)
    if isinstance(thing, list | tuple):
        return type(thing).__name__, [behaviour(item) for item in thing]
    return thing


def behaviour_with_encoders(collection):
    """Of the tables "user" and "shop", the rows that have an id. The rest has changed since, on purpose."""
    request = {**released.REQUEST, "user": ["dee", "bob", "cy"], "shop": [30, 10, 20], "other_shop": [10] * 3}
    batch = collection.encode(request)
    found = [collection.tables, behaviour(collection(batch, features=["user", "shop", "other_shop"]))]
    if hasattr(collection, "step"):
        collection.update(batch, collection(batch))
        found += [collection.step, *(behaviour(collection.weights(name)[1:]) for name in ("user", "shop"))]
    return found, [behaviour(collection.encoder(table)) for table in collection.tables]


def assert_same(found, expected):
    """Equal, but for the rounding of floats, which differs between CPUs."""
    if isinstance(expected, np.ndarray | float):
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-6)
    elif isinstance(expected, list | tuple | dict):
        assert type(found) is type(expected) and len(found) == len(expected)
        pairs = zip(found.items(), expected.items()) if isinstance(expected, dict) else zip(found, expected)
        for pair in pairs:
            assert_same(*pair)
    else:
        assert found == expected


def opened(name, release="0.2.0"):
    return pickle.loads((ROOT / "tests" / "data" / f"pickles-{release}" / f"{name}.pickle").read_bytes())


def skip_without_torch(name):
    if NEEDS_TORCH.search(name):
        pytest.importorskip("torch")


def test_every_object_has_its_pickles():
    expected = [f"pickles-0.1.0/{name}" for name in released.OBJECTS]
    expected += [f"pickles-0.2.0/{name}" for name in OBJECTS]
    assert sorted(expected) == sorted(f"{path.parent.name}/{path.stem}" for path in FILES)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_pickle_opens_and_behaves_like_a_new_object(path, request):
    name = path.stem
    skip_without_torch(name)
    if name == "cuda_batch" and "0.1.0" in path.parent.name and request.config.getoption("--cuda") == "gpu":
        pytest.skip("it holds the simulator's arrays")
    old = pickle.loads(path.read_bytes())
    again = pickle.loads(pickle.dumps(old))
    assert type(again) is type(old)
    if name != "text_vocabulary" and not TESTED_ELSEWHERE.search(name):
        fresh = OBJECTS[name]()
        assert type(old) is type(fresh)
        expected = behaviour(fresh)
        assert_same(behaviour(old), expected)
        assert_same(behaviour(again), expected)


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_vocabulary_that_gave_empty_text_a_row_keeps_all_its_rows(release):
    words = opened("text_vocabulary", release)
    assert words.decode(np.arange(5)).tolist() == [None, "fig", "pear", "", "café"]
    assert words(["café", "", "pear", "fig"]).tolist() == [4, 0, 2, 1]


@pytest.mark.parametrize(
    "name", ["pooled_with_encoders", "unpooled_with_encoders", "quantized_with_encoders"]
)
def test_a_collection_keeps_the_values_that_it_was_pickled_with(name):
    """A new one would differ in the table that FTRL trains."""
    collection = opened(name)
    rows = collection.dequantize("tag") if "quantized" in name else collection.weights("tag")
    trained = np.isin(np.arange(4), collection.encoder("tag")(["x", "y"]))
    np.testing.assert_allclose(rows, np.outer(trained, [-0.64011943] * 2), rtol=1e-3)
    if "quantized" not in name:
        np.testing.assert_array_equal(collection.state("tag")["n"], np.outer(trained, [3, 3]))


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_a_released_collection_does_not_start_to_check_for_nan(release):
    bags = opened("pooled", release)
    bags.update(released.batch(), np.full(bags(released.batch()).values().shape, np.nan))
    assert bags.step == 3


@pytest.mark.parametrize("name", OBJECTS)
def test_a_new_pickle_round_trips_and_names_no_private_module(name):
    skip_without_torch(name)
    thing = OBJECTS[name]()
    pickles = [pickle.dumps(thing, protocol) for protocol in (0, 4, 5)]
    texts = {text for _, text, _ in pickletools.genops(pickles[1])}
    ours = {text for text in texts if str(text).startswith(("jagged.", "optim.", "tbe."))}
    assert [path for path in ours if "._" in path or "backend" in path] == []
    twins = [pickle.loads(data) for data in pickles]
    if not TESTED_ELSEWHERE.search(name):
        expected = behaviour(thing)
        for twin in twins:
            assert_same(behaviour(twin), expected)
