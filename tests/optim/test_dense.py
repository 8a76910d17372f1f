"""Dense parameters: arrays of any shape, and dicts of them."""

import copy
import functools
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from optimizer_cases import CASES, Oracle
from support import host, on

import jagged
import optim
from optim import SGD, Adam, Optimizer, RowwiseAdagrad, SparseGradient
from tbe import reference

# Few lengths of row, since each is a kernel to compile.
SHAPES = {"scalar": (), "bias": (3,), "layer": (2, 3), "stack": (2, 2, 3), "empty": (0, 3)}


def normal(seed, shapes=SHAPES):
    rng = np.random.default_rng(seed)
    return {key: np.array(rng.standard_normal(shape), "f4") for key, shape in shapes.items()}


def moved(device, arrays):
    return {key: on(device, array.copy()) for key, array in arrays.items()}


def bits(params, state):
    states = {
        key: (own.step, [host(array).tobytes() for array in own.values()]) for key, own in state.items()
    }
    return state.step, states, {key: host(array).tobytes() for key, array in params.items()}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_rule_steps_arrays_of_any_shape_by_their_last_axis(device, case):
    optimizer, params = case.optimizer(), moved(device, normal(0))
    state = optimizer.init(params)
    as_rows = {key: (-1, (shape or [1])[-1]) for key, shape in SHAPES.items()}
    oracles = {key: Oracle(case, array.reshape(as_rows[key])) for key, array in normal(0).items()}
    plain = {key: array.astype("f8") for key, array in normal(0).items()}
    plain_state = {key: {name: np.zeros(array.shape) for name, array in state[key].items()} for key in SHAPES}
    for t in (1, 2):
        optimizer.apply(params, state, moved(device, normal(t)))
        for key, grad in normal(t).items():
            oracles[key].step(np.arange(len(oracles[key].weight)), grad.reshape(as_rows[key]))
            reference.dense_update(optimizer, t, plain[key], plain_state[key], grad)
    for key, shape in SHAPES.items():
        assert params[key].shape == shape and state[key].step == state.step == 2
        for expected in (plain[key], oracles[key].weight.reshape(shape)):
            np.testing.assert_allclose(host(params[key]), expected, rtol=2e-5, atol=2e-6)
        for name, kind in optimizer.state.items():
            assert state[key][name].shape == (shape[:-1] if kind is optim.PER_ROW else shape)
            np.testing.assert_allclose(host(state[key][name]), plain_state[key][name], rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize(
    ("name", "peer"),
    [("sgd-momentum", "SGD"), ("adagrad", "Adagrad"), ("rmsprop", "RMSprop"), ("adam", "AdamW")],
)
def test_steps_are_pytorchs_also_where_an_array_is_left_out(name, peer):
    torch, case = pytest.importorskip("torch"), CASES[name]
    shapes = {**SHAPES, "wide": (5, 128)}
    optimizer, params = case.optimizer(), normal(0, shapes)
    theirs = {key: torch.tensor(array, dtype=torch.float64) for key, array in params.items()}
    peer = getattr(torch.optim, peer)(theirs.values(), **{"weight_decay": 0, **case.settings})
    state = optimizer.init(params)
    for t in range(1, 6):
        grads = {key: grad for key, grad in normal(t, shapes).items() if (t, key) != (2, "layer")}
        optimizer.apply(params, state, grads)
        for key, tensor in theirs.items():
            tensor.grad = torch.tensor(grads[key], dtype=torch.float64) if key in grads else None
        peer.step()
    for key, tensor in theirs.items():
        np.testing.assert_allclose(params[key], tensor, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("shape", [(), (3,), (100_003,), (2, 20_001), (3, 64)])
def test_one_array_of_any_length_takes_a_gradient_of_any_layout(shape):
    optimizer, (start, grad) = CASES["adam"].optimizer(), normal(0, {0: shape, 1: shape}).values()
    expected = start - 0.05 * grad / (np.abs(grad) + 1e-8)
    for given in (grad, grad.astype("f8"), grad.tolist(), grad.T.copy().T, grad[()]):
        param = start.copy()
        optimizer.apply(param, optimizer.init(param), given)
        np.testing.assert_allclose(param, expected, atol=1e-6)


def test_small_arrays_of_any_sizes_take_two_launches_and_follow_the_settings(device):
    shapes = {"odd": (5,), "long": (3, 23), "whole": (2, 32), "scalar": ()}
    optimizer, params = Adam(lr=0.05), moved(device, normal(0, shapes))
    state = optimizer.init(params)
    plain = {key: array.astype("f8") for key, array in normal(0, shapes).items()}
    plain_state = {key: {name: np.zeros(shape) for name in "mv"} for key, shape in shapes.items()}
    for t, (optimizer.lr, optimizer.weight_decay) in enumerate([(0.05, 0), (0.02, 0), (0.02, 0.5)], 1):
        grads = {key: grad.T.copy().T for key, grad in moved(device, normal(t, shapes)).items()}
        with jagged.count_device_calls() as counts:
            optimizer.apply(params, state, grads)
        assert (counts.launches, counts.reads) == (2 * (device == "cuda"), 0)
        for key, grad in normal(t, shapes).items():
            reference.dense_update(optimizer, t, plain[key], plain_state[key], grad)
            np.testing.assert_allclose(host(params[key]), plain[key], atol=2e-6)


def test_a_users_rule_sees_the_true_length_of_a_row():
    @dataclass
    class PerInput(Optimizer):
        def rule(self, t, w, g):
            return w - g / len(w)

    param = np.zeros((16, 4), "f4")
    PerInput().apply(param, PerInput().init(param), np.ones((16, 4)))
    assert (param == -0.25).all()


def test_sparse_and_dense_gradients_share_a_step_that_never_reads_the_device(device):
    params, optimizer = (
        moved(device, {"table": np.zeros((4, 3), "f4"), "bias": np.zeros(3, "f2")}),
        SGD(lr=0.5),
    )
    state, grad = optimizer.init(params), on(device, [2, 4, 6], "f4")
    optimizer.apply(params, state, {"table": SparseGradient(on(device, [2]), grad[None]), "bias": grad})
    with jagged.count_device_calls() as counts:
        optimizer.apply(params, state, {"bias": grad})
    assert counts.reads == counts.uploads == 0
    assert host(params["table"]).tolist() == [[0] * 3, [0] * 3, [-1, -2, -3], [0] * 3]
    assert host(params["bias"]).tolist() == [-2, -4, -6]


def test_gradients_that_view_parameters_or_state_are_read_as_they_were(device):
    shapes, results = dict.fromkeys("abc", (2, 3)), []
    for read in (lambda array: array, lambda array: array.copy()):
        optimizer, params = CASES["adam"].optimizer(), moved(device, normal(0, shapes))
        state = optimizer.init(params)
        optimizer.apply(params, state, moved(device, normal(1, shapes)))
        grads = {"a": params["b"], "b": params["a"], "c": state["a"]["m"]}
        optimizer.apply(params, state, {key: read(grad) for key, grad in grads.items()})
        results.append(bits(params, state))
    assert results[0] == results[1]


def test_parameters_that_share_memory_are_refused(device):
    memory = on(device, np.zeros(6, "f4"))
    params = {"a": memory[:4], "b": memory[2:]}
    with pytest.raises(ValueError, match=r"params\['a'\] and params\['b'\] share memory"):
        SGD().apply(params, SGD().init(params), dict.fromkeys(params, on(device, np.ones(4, "f4"))))
    assert not host(memory).any()


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (
            {"layer": np.ones((3, 2))},
            ValueError,
            r"gradient of params\['layer'\] must have its shape \(2, 3\)",
        ),
        ({"layer": np.ones(3)}, ValueError, r"params\['layer'\]"),
        ({"layer": np.ones((2, 3), complex)}, TypeError, r"params\['layer'\]"),
        ({"other": np.ones(3)}, KeyError, "grads has .'other'."),
    ],
)
def test_a_failed_step_changes_nothing(device, wrong, error, message):
    optimizer, params = CASES["adam"].optimizer(), moved(device, normal(0))
    state = optimizer.init(params)
    optimizer.apply(params, state, moved(device, normal(1)))
    before = bits(params, state)
    with pytest.raises(error, match=message):
        optimizer.apply(params, state, moved(device, {**normal(2), **wrong}))
    assert bits(params, state) == before


@pytest.mark.parametrize("name", ["adam", "lamb"], ids=["together", "one-by-one"])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_gradient_that_is_not_finite_is_refused_with_one_read(device, name, bad):
    optimizer = CASES[name].optimizer()
    apply = optimizer.apply if device == "cpu" else functools.partial(optimizer.apply, check_finite=True)
    params = moved(device, normal(0))
    state = optimizer.init(params)
    grads = moved(device, normal(1))
    with jagged.count_device_calls() as counts:
        apply(params, state, grads)
    assert counts.reads == (device == "cuda")
    before = bits(params, state)
    grads = normal(2)
    grads["layer"][1, 2] = bad
    with pytest.raises(ValueError, match=r"gradient of params\['layer'\] is not finite"):
        apply(params, state, moved(device, grads))
    with pytest.raises(ValueError, match="not finite"):
        apply(params["layer"], state["layer"], SparseGradient([0, 1], on(device, grads["layer"])))
    assert bits(params, state) == before


def test_wrong_arguments_are_named():
    params = normal(0)
    state = Adam().init(params)
    for arguments, message in [
        ((params, state, params["bias"]), "grads must be a dict"),
        ((params, state, {"bias": None}), r"gradient of params\['bias'\]"),
        ((params, state, {"bias": SparseGradient([0], [[1.0]])}), r"params\['bias'\] must be \(rows, dim\)"),
        ((params, state["bias"], params), "state must come from"),
        ((params["bias"], state, params["bias"]), "keeps the state"),
        (({**params, "bias": np.zeros(3)}, state, params), r"params\['bias'\] must be float32"),
        (
            ({**params, "bias": np.zeros(4, "f4")}, state, params),
            r"state 'm' of params\['bias'\] must have shape",
        ),
        (
            ({**params, "scalar": np.float32(0)}, state, params),
            r"params\['scalar'\] must be a NumPy or CuPy array",
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            Adam().apply(*arguments)
    with pytest.raises(TypeError, match=r"params\['inner'\] must be a NumPy or CuPy array"):
        Adam().init({"inner": params})
    wide = np.zeros(20_000, "f4")
    with pytest.raises(ValueError, match="rows of 20000 elements"):
        RowwiseAdagrad().apply(wide, RowwiseAdagrad().init(wide), wide)


def test_an_array_that_changes_between_steps_is_checked_again():
    optimizer, params = CASES["adam"].optimizer(), normal(0)
    state = optimizer.init(params)
    optimizer.apply(params, state, normal(1))
    old, params["bias"] = params["bias"], params["bias"].copy()
    kept = old.copy()
    optimizer.apply(params, state, normal(2))
    assert (old == kept).all() and (params["bias"] != kept).all()
    params["layer"].flags.writeable = False
    with pytest.raises(ValueError, match=r"params\['layer'\] is read-only"):
        optimizer.apply(params, state, normal(3))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_training_resumes_from_a_copy(clone):
    optimizer, params = CASES["adam"].optimizer(), normal(0)
    state = optimizer.init(params)
    optimizer.apply(params, state, normal(1))
    copied = clone((params, state))
    for pair in ((params, state), copied):
        optimizer.apply(*pair, normal(2))
    assert bits(*copied) == bits(params, state)


def test_ftrl_at_a_rate_of_zero_changes_nothing(device):
    optimizer, params = CASES["ftrl"].optimizer(), moved(device, normal(0, {"layer": (2, 3)}))
    state = optimizer.init(params)
    optimizer.apply(params, state, moved(device, normal(1, {"layer": (2, 3)})))
    before, optimizer.lr = [host(array).tolist() for array in (params["layer"], *state["layer"].values())], 0
    optimizer.apply(params, state, moved(device, normal(2, {"layer": (2, 3)})))
    assert [host(array).tolist() for array in (params["layer"], *state["layer"].values())] == before
