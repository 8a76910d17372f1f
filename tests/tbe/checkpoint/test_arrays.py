"""The rest of a model, in its collection's file."""

import copy
import os
import pickle
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import host, on
from table_support import normal, small_bags

import tbe
from jagged import JaggedTensor
from optim import SGD, Adam, RowwiseAdagrad, State


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def plain(value):
    """Builtins that are equal only if every bit, dtype, shape, order and step count is."""
    if isinstance(value, dict):
        return type(value), getattr(value, "step", None), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, JaggedTensor):
        return [plain(array) for array in (value.values(), value.weights_or_none(), value.lengths())]
    return None if value is None else (value.dtype, value.shape, host(value).tobytes())


def rest_of_a_model():
    params = {"w": normal(np.random.default_rng(0), 3, 2), "b": np.ones(2, "f4")}
    state = Adam().init(params)
    for part in (state, state["w"]):
        part.step = 7
    state["w"]["m"][:] = params["w"]
    return {"seen": JaggedTensor([3, 1, 2], lengths=[2, 0, 1]), **params, "adam": state}


ROUTES = {
    "save": lambda bags: bags,
    "quantize": lambda bags: tbe.quantize(bags, 8),
    "to_cuda": lambda bags: bags.to("cuda"),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda bags: pickle.loads(pickle.dumps(bags)),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("mmap_mode", [None, "r", "c"])
def test_the_arrays_of_a_file_are_saved_again(route, mmap_mode, path):
    small_bags("cpu").save(path, arrays=rest_of_a_model())
    bags = ROUTES[route](tbe.load(path, mmap_mode=mmap_mode))
    target = path.with_stem("other") if os.name == "nt" else path
    for _ in range(2):
        bags.save(target)
        assert plain(tbe.load_arrays(target)) == plain(rest_of_a_model())


@pytest.mark.parametrize("arrays", [{}, {"other": np.ones(2)}])
def test_given_arrays_replace_all_those_of_the_file(arrays, path):
    small_bags("cpu").save(path, arrays=rest_of_a_model())
    bags = tbe.load(path)
    bags.save(path, arrays=arrays)
    assert plain(tbe.load_arrays(path)) == plain(arrays)


@pytest.mark.parametrize("optimizer", [Adam(lr=0.1), RowwiseAdagrad(lr=0.1), SGD(lr=0.1)], ids=repr)
def test_a_dense_optimizer_resumes_bit_for_bit(optimizer, path):
    rng = np.random.default_rng(0)
    params = {"w": normal(rng, 3, 2), "b": normal(rng, 2)}
    grads = {name: normal(rng, *array.shape) for name, array in params.items()}
    state = optimizer.init(params)
    optimizer.apply(params, state, grads)
    optimizer.apply(params, state, {"w": grads["w"]})  # so that the step counts differ
    small_bags("cpu").save(path, arrays={**params, "state": state})
    loaded = tbe.load_arrays(path)
    loaded_state = loaded.pop("state")
    assert plain(loaded_state) == plain(state) and (state["w"].step, state["b"].step) == (2, 1)
    optimizer.apply(params, state, grads)
    optimizer.apply(loaded, loaded_state, grads)
    assert plain(loaded) == plain(params) and plain(loaded_state) == plain(state)


def test_arrays_of_a_device_come_back_on_the_host(device, path):
    weight = on(device, normal(np.random.default_rng(0), 3, 2))
    arrays = {"seen": rest_of_a_model()["seen"].to(device), "state": State({0: State({"m": weight})})}
    small_bags(device).save(path, arrays=arrays)
    loaded = tbe.load_arrays(path)
    assert plain(loaded) == plain(arrays)
    assert loaded["seen"].device() == "cpu" and type(loaded["state"][0]["m"]) is np.ndarray


@given(
    lengths=st.lists(st.integers(0, 4), max_size=5),
    dtype=st.sampled_from(["i4", "i8"]),
    row=st.sampled_from([(), (3,)]),
    weighted=st.booleans(),
    name=st.sampled_from(["seen", "", "0", "layout", "0.part", "caf\udce9"]),
)
def test_any_jagged_tensor_comes_back(lengths, dtype, row, weighted, name):
    rng = np.random.default_rng(0)
    values = rng.integers(1, 99, (sum(lengths), *row), dtype)
    weights = normal(rng, len(values)) if weighted else None
    arrays = {name: JaggedTensor(values, weights, np.array(lengths, dtype)), "1": np.ones(2)}
    with tempfile.TemporaryDirectory() as folder:
        small_bags("cpu").save(Path(folder, "model"), arrays=arrays)
        assert plain(tbe.load_arrays(Path(folder, "model"))) == plain(arrays)


@pytest.mark.parametrize("state", [State({(1, 2): np.ones(2)}), State({"m": None})])
def test_a_state_that_cannot_be_saved_is_named(state, path):
    with pytest.raises(TypeError, match=r"arrays\['adam'\]"):
        small_bags("cpu").save(path, arrays={"adam": state})
    assert not path.exists()
