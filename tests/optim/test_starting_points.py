"""Rules take rows as they find them: pretrained, edited, or of one element."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import host, on

from optim import FTRL, LAMB, LARS, PartialRowwiseLAMB


def papers_ftrl_step(w, g, z, n, lr, beta, l1, l2):
    """McMahan et al., algorithm 1."""
    z = z + g - (np.sqrt(n + g**2) - np.sqrt(n)) / lr * w
    n = n + g**2
    return np.where(np.abs(z) <= l1, 0, (np.sign(z) * l1 - z) / ((beta + np.sqrt(n)) / lr + l2)), z, n


@given(seed=st.integers(0, 99), l1=st.sampled_from([0, 0.5, 2]), handover=st.sampled_from([0, 10]))
def test_ftrl_takes_the_papers_steps_from_zeros_and_from_the_papers_state(seed, l1, handover):
    settings = {"lr": 0.5, "beta": 0.7, "l1": l1, "l2": 0.2}
    gradients = np.random.default_rng(seed).standard_normal((40, 3, 20), np.float32)
    w, z, n = np.zeros((3, 3, 20))
    for g in gradients[:handover]:
        w, z, n = papers_ftrl_step(w, g, z, n, **settings)
    optimizer = FTRL(**settings)
    weight = np.float32(w)
    state = optimizer.init(weight)
    state["z"][:] = z
    state["n"][:] = n
    for g in gradients[handover:]:
        optimizer.apply(weight, state, g)
        w, z, n = papers_ftrl_step(w, g, z, n, **settings)
    np.testing.assert_allclose([weight, state["z"], state["n"]], [w, z, n], rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("settings", [{}, {"lr": 0.1, "l1": 1, "l2": 5}], ids=str)
def test_ftrl_keeps_pretrained_and_edited_rows_under_any_schedule(device, settings):
    pretrained = np.float32([[1, -2, 0.5, 0]])
    optimizer = FTRL(**settings)
    weight = on(device, pretrained.copy())
    state = optimizer.init(weight)
    gradient = on(device, np.float32([[0.001, 0, -0.001, 0]]))
    for lr in optimizer.lr * np.array([1, 0.001, 1, 0.1]):
        optimizer.lr = lr
        optimizer.apply(weight, state, gradient)
        np.testing.assert_allclose(host(weight), pretrained, atol=1e-3)
    weight[...] = on(device, -pretrained)
    optimizer.apply(weight, state, gradient)
    np.testing.assert_allclose(host(weight), -pretrained, atol=1e-3)


def test_ftrl_without_curvature_leaves_a_weight_that_has_no_gradient():
    weight = np.float32([[1, 2]])
    optimizer = FTRL(lr=0.5, beta=0)
    optimizer.apply(weight, optimizer.init(weight), [[0, 4]])
    assert weight.tolist() == [[1, 1.5]]


def test_ftrl_clears_small_initial_values_under_l1():
    weight = np.random.default_rng(0).uniform(-0.01, 0.01, (50, 4)).astype("f4")
    optimizer = FTRL(lr=0.1, l1=1)
    optimizer.apply(weight, optimizer.init(weight), np.full((50, 4), 0.1))
    assert not weight.any()


@pytest.mark.parametrize("kind", [LAMB, PartialRowwiseLAMB, LARS])
@pytest.mark.parametrize("shape", [(), (3, 1)])
def test_a_row_of_one_element_can_change_sign(kind, shape):
    weight = np.full(shape, -0.3, "f4")
    optimizer = kind()
    state = optimizer.init(weight)
    for _ in range(500):
        optimizer.apply(weight, state, weight - 1)
    np.testing.assert_allclose(weight, 1, atol=0.05)
