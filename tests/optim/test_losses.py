"""The loss kernel and its derived gradient, on pooled rows, beside PyTorch's autograd in float64."""

import importlib.util
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from loss_cases import DIMS, LOSSES, autograd
from optimizer_cases import CASES
from support import host, on, run_python

from jagged.backend.devices import get_device
from optim import Adam, explain, rowmath
from optim._losses.kernel import replace_with_gradient
from optim._losses.tracing import trace_loss
from optim.rowmath import dot, log, sigmoid, softplus, tanh


def random_rows(dims, samples, seed=0):
    rng = np.random.default_rng(seed)
    return {key: 0.7 * rng.standard_normal((samples, dim), np.float32) for key, dim in dims.items()}


def differentiate(device, loss, rows, arrays=()):
    """Our losses, and our gradients by key."""
    arrays = [on(device, array) if np.ndim(array) else array for array in arrays]
    traced = trace_loss(
        loss, {key: array.shape[1] for key, array in rows.items()}, arrays, get_device(device)
    )
    pooled = on(device, np.hstack([rows[key] for key in traced.keys]), np.float32)
    losses = replace_with_gradient(traced, get_device(device), pooled, check_finite=True)
    ends = np.cumsum([rows[key].shape[1] for key in traced.keys])
    return host(losses), dict(zip(traced.keys, np.hsplit(host(pooled), ends[:-1])))


def check(device, loss, rows, arrays=(), tolerance=1e-5):
    losses, gradients = differentiate(device, partial(loss, rowmath), rows, arrays)
    expected_losses, expected = autograd(loss, rows, arrays)
    np.testing.assert_allclose(losses, expected_losses, rtol=tolerance, atol=tolerance)
    assert gradients.keys() >= expected.keys()
    for key, gradient in gradients.items():
        np.testing.assert_allclose(
            gradient, expected.get(key, 0), rtol=tolerance, atol=tolerance, err_msg=key
        )


@pytest.mark.parametrize("case", LOSSES.values(), ids=LOSSES)
def test_gradients_are_pytorchs(device, case):
    samples = 64 if device == "cpu" else 6
    check(device, case.loss, random_rows(DIMS, samples), case.arrays(np.random.default_rng(1), samples))


@pytest.mark.parametrize("case", LOSSES.values(), ids=LOSSES)
def test_a_loss_runs_as_plain_numpy(case):
    rows = random_rows(DIMS, 8)
    arrays = case.arrays(np.random.default_rng(1), 8)
    for i, expected in enumerate(autograd(case.loss, rows, arrays)[0]):
        values = [array[i] if np.ndim(array) else array for array in arrays]
        assert case.ours()({key: rows[key][i] for key in rows}, *values) == pytest.approx(expected, abs=1e-4)


def many_dims(f, rows):
    scale = f.mean(rows["wide"] * rows["wide"]) + f.norm(rows["odd"])
    return sum(f.mean(f.tanh(row * scale - f.mean(row)) ** 2) for row in rows.values())


def test_rows_of_any_dims_share_a_kernel(device):
    rows = random_rows({"one": 1, "odd": 37, "wide": 1100, "even": 8}, 2)
    losses, gradients = differentiate(device, partial(many_dims, rowmath), rows)
    if device == "cpu":
        expected_losses, expected = autograd(many_dims, rows, [])
    else:  # So this also runs where there is a GPU but no PyTorch.
        expected_losses, expected = differentiate("cpu", partial(many_dims, rowmath), rows)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-5)
    for key in rows:
        np.testing.assert_allclose(gradients[key], expected[key], rtol=1e-4, atol=1e-7)


# Each is smooth, or has its kinks where random numbers do not land, and keeps its operands moderate.
UNARY = [
    lambda f, a: -a,
    lambda f, a: abs(a),
    lambda f, a: f.sigmoid(a),
    lambda f, a: f.softplus(a),
    lambda f, a: f.tanh(a),
    lambda f, a: f.exp(f.tanh(a)),
    lambda f, a: f.log(a * a + 0.5),
    lambda f, a: f.sqrt(a * a + 0.5),
    lambda f, a: f.clip(a, -0.43, 0.61),
    lambda f, a: f.tanh(a) ** 3,
    lambda f, a: (a * a + 1) ** -0.7,
    lambda f, a: 1.5 ** f.tanh(a),
    lambda f, a: a * f.sign(a + 0.123),
    lambda f, a: f.mean(a),
    lambda f, a: f.sum(a) / 3,
    lambda f, a: f.norm(a + 0.321),
]
BINARY = [
    lambda f, a, b: a + b,
    lambda f, a, b: a - b,
    lambda f, a, b: a * f.tanh(b),
    lambda f, a, b: a / (b * b + 1),
    lambda f, a, b: (f.sigmoid(a) + 0.5) ** f.tanh(b),
    lambda f, a, b: f.minimum(a, b + 0.017),
    lambda f, a, b: f.maximum(a, b + 0.017),
    lambda f, a, b: f.where(a > b + 0.017, a, 0.5 * b),
]


def random_expression(seed):
    """Each operation takes earlier results, rows and values alike, so that many are used more than once."""

    def loss(f, rows, value, row):
        rng = np.random.default_rng(seed)
        terms = [rows["a"], rows["b"], f.sum(rows["c"]), value, row]
        for _ in range(20):
            a, b = (terms[i] for i in rng.integers(len(terms), size=2))
            terms.append(rng.choice(UNARY)(f, a) if rng.random() < 0.5 else rng.choice(BINARY)(f, a, b))
        return sum(f.mean(term) for term in terms[5:])

    return loss


@settings(max_examples=6)
@given(seed=st.integers(0, 10_000), dim=st.sampled_from([1, 3, 8, 21]))
def test_random_expressions(device, seed, dim):
    samples = 16 if device == "cpu" else 2
    rows = random_rows({"a": dim, "b": dim, "c": 2}, samples, seed)
    value, row = random_rows({"value": 1, "row": dim}, samples, seed + 1).values()
    check(device, random_expression(seed), rows, [value[:, 0], row], tolerance=5e-5)


EXTREMES = np.float32([-200, -80, -30, -3, -0.16, -0.14, -1e-6, 0, 1e-20, 0.1, 2, 17, 40, 200])[:, None]


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


@pytest.mark.parametrize(
    ("function", "value", "derivative"),
    [
        (sigmoid, logistic, lambda x: logistic(x) * logistic(-x)),
        (softplus, lambda x: np.logaddexp(0, x), logistic),
        (tanh, np.tanh, lambda x: np.cosh(x) ** -2),
        (lambda x: log(sigmoid(x)), lambda x: -np.logaddexp(0, -x), lambda x: logistic(-x)),
        (lambda x: log(1 - sigmoid(x)), lambda x: -np.logaddexp(0, x), lambda x: -logistic(x)),
    ],
    ids=["sigmoid", "softplus", "tanh", "log-sigmoid", "log-of-the-rest"],
)
def test_saturating_functions_keep_their_relative_precision(device, function, value, derivative):
    losses, gradients = differentiate(device, lambda rows: function(rows["x"]), {"x": EXTREMES})
    np.testing.assert_allclose(losses[:, None], value(np.float64(EXTREMES)), rtol=1e-6, atol=1e-37)
    np.testing.assert_allclose(gradients["x"], derivative(np.float64(EXTREMES)), rtol=1e-6, atol=1e-37)
    if function in (sigmoid, softplus, tanh):
        in_numpy = function(EXTREMES)
        assert in_numpy.dtype == np.float32
        np.testing.assert_allclose(in_numpy, value(np.float64(EXTREMES)), rtol=1e-6, atol=1e-37)


def test_saturating_functions_are_precise_everywhere():
    x = np.linspace(-86, 86, 200_000, dtype="f4").reshape(-1, 20) / np.float32([1, 50] * 10)
    for function, derivative in [(softplus, logistic), (sigmoid, lambda x: logistic(x) * logistic(-x))]:
        _, gradients = differentiate("cpu", lambda rows, f=function: rowmath.sum(f(rows["x"])), {"x": x})
        np.testing.assert_allclose(gradients["x"], derivative(np.float64(x)), rtol=1e-6)
    x = x.reshape(-1, 1)
    for function, value in [(softplus, lambda x: np.logaddexp(0, x)), (tanh, np.tanh)]:
        losses, _ = differentiate("cpu", lambda rows, f=function: f(rows["x"]), {"x": x})
        np.testing.assert_allclose(losses[:, None], value(np.float64(x)), rtol=1e-6)


def test_kinks_and_the_norm_of_a_zero_row_have_pytorchs_gradient(device):
    def loss(f, rows):
        a, b = rows["a"], rows["b"]
        return f.norm(a) + f.sum(abs(a) + 2 * f.maximum(a, b) + 8 * f.minimum(a, 0) + a**1.5 + b**0)

    check(device, loss, {"a": np.zeros((1, 3), "f4"), "b": np.zeros((1, 3), "f4")})


def test_the_side_not_taken_adds_nothing_even_if_it_overflows(device):
    def loss(f, rows):
        x = f.sum(rows["x"])
        if x > 20:
            return x
        return f.log(1 + f.exp(x)) + (1 / x if x != 0 else 0)

    check(device, loss, {"x": np.float32([[200], [0], [-1]])})


def test_a_row_may_be_changed_in_place():
    def loss(rows, shift):
        row = rows["a"]
        shift *= 2
        row += shift
        return rows["a"] @ shift if row.sum() > 0 else 0

    losses, gradients = differentiate("cpu", loss, {"a": np.float32([[1, 2], [-9, 0]])}, [np.ones((2, 2))])
    assert losses.tolist() == [14, 0]
    assert gradients["a"].tolist() == [[2, 2], [0, 0]]


@pytest.mark.parametrize("case", LOSSES.values(), ids=LOSSES)
def test_an_explained_loss_is_python_that_gives_the_gradient(case):
    rows = random_rows(DIMS, 1)
    arrays = case.arrays(np.random.default_rng(1), 1)
    names = {
        **vars(rowmath),
        "rows": {key: rows[key][0] for key in rows},
        "values": [array[0] if np.ndim(array) else array for array in arrays],
        "gradient": {},
    }
    with np.errstate(all="ignore"):
        exec(str(explain(case.ours(), DIMS, *arrays)), names)
    losses, expected = autograd(case.loss, rows, arrays)
    assert names["loss"] == pytest.approx(losses[0], abs=1e-5)
    for key in expected:
        np.testing.assert_allclose(names["gradient"][key], expected[key][0], atol=1e-5)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_an_explained_rule_is_python_that_takes_its_step(case):
    optimizer = case.optimizer()
    w, g = random_rows({"rows": 5}, 2)["rows"]
    state = {name: np.ones(kind.shape(5), "f4") for name, kind in optimizer.state.items()}
    expected = optimizer.rule(3, w, g, *state.values())
    names = {**vars(rowmath), "w": w, "g": g, "state": state}
    exec(str(explain(optimizer, 5, t=3)), names)
    for found, wanted in zip([names["w"], *state.values()], expected if state else [expected], strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_assembly_can_be_read():
    assert "sqrt" in explain(Adam(), 16).assembly()
    assert "log" in explain(lambda rows: log(dot(rows["a"], rows["b"])), 16).assembly()


@pytest.mark.skipif(not importlib.util.find_spec("numba_cuda"), reason="needs numba-cuda")
def test_ptx_can_be_read_without_a_gpu():
    code = """
        from optim import Adam, explain
        from optim.rowmath import dot
        assert "sqrt" in explain(Adam(), 16).ptx()
        assert "shfl" in explain(lambda rows: dot(rows["a"], rows["b"]), 16).ptx()
    """
    run_python(code, NUMBA_ENABLE_CUDASIM="0")
