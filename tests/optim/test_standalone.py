"""Optimizers on arrays that the caller owns."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optimizer_cases import CASES, Oracle
from support import host, on

from jagged.backend.dtypes import dtype_named
from optim import SGD, Adagrad, Adam, RMSProp, RowwiseAdagrad, SparseGradient

DIM = 20


def normal(seed, rows):
    return np.random.default_rng(seed).standard_normal((rows, DIM), np.float32)


def step(optimizer, weight, rows, values, device="cpu"):
    optimizer.apply(weight, optimizer.init(weight), SparseGradient(on(device, rows), on(device, values)))


def dense(gradient):
    out = np.zeros((10, DIM))
    np.add.at(out, host(gradient.rows), host(gradient.values))
    return out


def test_one_optimizer_keeps_a_step_count_for_each_array(device):
    case = CASES["adam"]
    optimizer = case.optimizer()
    weights = [on(device, normal(seed, 3)) for seed in range(2)]
    states = [optimizer.init(weight) for weight in weights]
    oracles = [Oracle(case, host(weight)) for weight in weights]
    for seed, i in enumerate([0, 0, 0, 1, 0, 1]):
        optimizer.apply(weights[i], states[i], SparseGradient(on(device, [1]), on(device, normal(seed, 1))))
        oracles[i].step([1], normal(seed, 1))
    for weight, state, oracle in zip(weights, states, oracles):
        oracle.check(host(weight), {name: host(state[name]) for name in state})


def test_repeated_and_unsorted_rows_are_summed_and_updated_once(device):
    case, weight, g = CASES["adagrad"], on(device, normal(0, 4)), normal(1, 3)
    oracle = Oracle(case, normal(0, 4))
    step(case.optimizer(), weight, [3, 1, 3], g, device)
    oracle.step([1, 3], np.array([g[1], g[0] + g[2]]))
    np.testing.assert_allclose(host(weight), oracle.weight, atol=1e-6)


@pytest.mark.parametrize("kind", [SGD, Adagrad, RowwiseAdagrad, Adam, RMSProp])
def test_without_decay_an_infinite_weight_stays_infinite_and_spoils_no_other(device, kind):
    initial = normal(0, 1)
    initial[0, :2] = np.inf, -np.inf
    weight = on(device, initial)
    step(kind(), weight, [0], normal(1, 1), device)
    assert host(weight)[0, :2].tolist() == [np.inf, -np.inf]
    assert np.isfinite(host(weight)[0, 2:]).all()


@pytest.mark.parametrize("beta", [0, 0.99, 0.99999, 1 - 1e-9])
def test_rowwise_bias_correction_holds_for_any_beta(beta):
    optimizer = Adam(lr=1, betas=(beta, beta), rowwise_bias_correction=True)
    weight = np.zeros((1, 2), np.float32)
    state = optimizer.init(weight)
    for steps in range(1, 6):  # a constant gradient moves a weight by lr
        optimizer.apply(weight, state, SparseGradient([0], [[0, 3]]))
        np.testing.assert_allclose(weight, [[0, -steps]], rtol=2e-6)


def test_an_empty_gradient_changes_no_row(device):
    weight = on(device, normal(0, 4))
    step(Adam(), weight, np.zeros(0, np.int64), normal(1, 0), device)
    np.testing.assert_array_equal(host(weight), normal(0, 4))


@pytest.mark.parametrize("row", [4, -1, 2**32 + 1])
def test_a_row_outside_the_array_raises_before_any_write(device, row):
    weight = on(device, normal(0, 4))
    with pytest.raises(IndexError, match=str(row)):
        step(SGD(), weight, sorted([1, row]), normal(1, 2), device)
    np.testing.assert_array_equal(host(weight), normal(0, 4))


@pytest.mark.parametrize("shape", [(2, DIM - 1), (3, DIM), (2 * DIM,)])
def test_a_gradient_of_another_shape_is_refused(device, shape):
    with pytest.raises(ValueError):
        step(SGD(), on(device, normal(0, 4)), [0, 1], np.ones(shape, np.float32), device)


def test_float_rows_are_refused(device):
    with pytest.raises(TypeError, match="float"):
        step(SGD(), on(device, normal(0, 4)), [0.0, 1.5], normal(1, 2), device)


def test_state_made_for_another_array_or_optimizer_is_refused(device):
    weight = on(device, normal(0, 4))
    gradient = SparseGradient(on(device, [3]), on(device, normal(1, 1)))
    for state in (Adam().init(on(device, normal(0, 2))), SGD(momentum=0.9).init(weight)):
        with pytest.raises(ValueError, match="state"):
            Adam().apply(weight, state, gradient)
    np.testing.assert_array_equal(host(weight), normal(0, 4))


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "spoil",
    [
        read_only,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: array.astype(np.float64),
        lambda array: array.astype(np.int32),
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: array.reshape(4, 2, -1),
    ],
    ids=["read-only", "fortran", "list", "strided", "float64", "int32", "byte-order", "3-d"],
)
def test_an_array_that_cannot_be_updated_in_place_is_refused(spoil):
    weight, state = spoil(normal(0, 4)), SGD().init(normal(0, 4))
    with pytest.raises((ValueError, TypeError), match="weight"):
        SGD().apply(weight, state, SparseGradient(np.array([1]), normal(1, 1)))


def test_an_array_needs_only_element_alignment(device):
    memory = on(device, np.concatenate([[7], normal(0, 4).ravel(), [7]]), np.float32)
    step(SGD(lr=0.5), memory[1:-1].reshape(4, DIM), [0, 3], normal(1, 2), device)
    expected = normal(0, 4)
    expected[[0, 3]] -= 0.5 * normal(1, 2)
    np.testing.assert_array_equal(host(memory), [7, *expected.ravel(), 7])


def test_a_mapped_file_is_updated_in_place(tmp_path):
    np.save(tmp_path / "table.npy", normal(0, 4))
    step(SGD(lr=1.0), np.load(tmp_path / "table.npy", mmap_mode="r+"), [2], normal(1, 1))
    np.testing.assert_array_equal(np.load(tmp_path / "table.npy")[2], normal(0, 4)[2] - normal(1, 1)[0])


@pytest.mark.parametrize(("dtype", "spacing"), [(np.float16, 2**-10), (dtype_named("bfloat16"), 2**-7)])
def test_16_bit_arrays_are_updated(device, dtype, spacing):
    initial = normal(0, 2).astype(dtype)
    weight = on(device, initial.copy())
    step(SGD(lr=0.5), weight, [0, 1], normal(1, 2), device)
    expected = initial.astype(np.float32) - 0.5 * normal(1, 2)
    np.testing.assert_allclose(host(weight).astype(np.float32), expected, rtol=spacing)


def test_a_host_gradient_for_a_cuda_array_is_refused():
    with pytest.raises(ValueError, match="cuda"):
        step(SGD(), on("cuda", normal(0, 4)), [1], normal(1, 1))


@given(left=st.sets(st.integers(0, 9)), right=st.sets(st.integers(0, 9)))
def test_gradients_add_and_scale(device, left, right):
    a, b = (
        SparseGradient(on(device, sorted(rows), np.int64), on(device, normal(seed, len(rows))))
        for seed, rows in enumerate([left, right])
    )
    before = dense(a), dense(b)
    total = 2 * a + b * np.float64(0.5)
    assert host(total.rows).tolist() == sorted(left | right)
    assert total.values.dtype == np.float32
    np.testing.assert_allclose(dense(total), 2 * before[0] + 0.5 * before[1], atol=1e-6)
    np.testing.assert_array_equal((dense(a), dense(b)), before)
