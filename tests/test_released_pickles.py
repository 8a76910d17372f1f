"""What release 0.1.0 pickled still opens and behaves, and what is pickled now names no private module."""

import pickle
import pickletools

import numpy as np
import pytest
import released
from support import ROOT, host

import jagged
import optim
import tbe
from jagged.backend.devices import device_of

FOLDER = ROOT / "tests" / "data" / "pickles-0.1.0"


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
    if isinstance(thing, optim.SparseGradient):
        return behaviour([thing.rows, (thing + thing).values])
    if isinstance(thing, dict):
        items = {key: behaviour(value) for key, value in thing.items()}
        return type(thing).__name__, getattr(thing, "step", None), items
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


@pytest.fixture(params=released.OBJECTS)
def name(request):
    if request.param == "torch_module":
        pytest.importorskip("torch")
    return request.param


def test_a_released_pickle_opens_and_behaves_like_a_new_object(name, request):
    if name == "cuda_batch" and request.config.getoption("--cuda") == "gpu":
        pytest.skip("it holds the simulator's arrays")
    opened = pickle.loads((FOLDER / f"{name}.pickle").read_bytes())
    fresh = released.OBJECTS[name]()
    assert type(opened) is type(fresh)
    assert_same(behaviour(opened), behaviour(fresh))


@pytest.mark.parametrize("protocol", [0, 4, 5])
def test_a_new_pickle_round_trips(name, protocol):
    thing = released.OBJECTS[name]()
    twin = pickle.loads(pickle.dumps(thing, protocol))
    assert_same(behaviour(twin), behaviour(thing))


def test_a_new_pickle_names_no_private_module(name):
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(released.OBJECTS[name]()))}
    ours = {text for text in texts if str(text).startswith(("jagged.", "optim.", "tbe."))}
    assert [path for path in ours if "._" in path or "backend" in path] == []
