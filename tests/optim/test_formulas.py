"""One list of optimizers, through the same tests."""

import numpy as np
import pytest
from optimizer_cases import CASES, Oracle
from support import host, on

from optim import SparseGradient

DIM = 20

pytestmark = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def gradients(rows=7, steps=5):
    """The last row is never touched, and the others only now and then."""
    rng = np.random.default_rng(1)
    for _ in range(steps):
        yield np.sort(rng.choice(rows - 1, 3, replace=False)), rng.standard_normal((3, DIM), np.float32)


def start():
    return np.random.default_rng(0).standard_normal((7, DIM), np.float32)


def test_steps_follow_the_formula(device, case):
    optimizer, oracle, weight = case.optimizer(), Oracle(case, start()), on(device, start())
    state = optimizer.init(weight)
    for rows, g in gradients():
        optimizer.apply(weight, state, SparseGradient(on(device, rows), on(device, g)))
        oracle.step(rows, g)
        oracle.check(host(weight), {name: host(state[name]) for name in state})
        optimizer.lr = oracle.settings["lr"] = optimizer.lr * 0.8
    np.testing.assert_array_equal(host(weight)[-1], start()[-1])


def test_the_rule_runs_as_plain_numpy(case):
    optimizer, oracle, weight = case.optimizer(), Oracle(case, start()), start()
    state = dict(optimizer.init(weight))
    for t, (rows, g) in enumerate(gradients(), 1):
        oracle.step(rows, g)
        for row, of_row in zip(rows, g):
            result = optimizer.rule(t, weight[row], of_row, *(array[row] for array in state.values()))
            for array, value in zip([weight, *state.values()], result if state else [result], strict=True):
                array[row] = value
    oracle.check(weight, state, tolerance=1e-4)


def test_zero_rows_and_zero_gradients_give_no_nan(device, case):
    initial, g = start()[:3], start()[3:6]
    initial[:2] = g[1:] = 0
    optimizer, oracle, weight = case.optimizer(), Oracle(case, initial), on(device, initial.copy())
    state = optimizer.init(weight)
    for _ in range(2):
        optimizer.apply(weight, state, SparseGradient(on(device, [0, 1, 2]), on(device, g)))
        oracle.step([0, 1, 2], g)
    assert np.isfinite(host(weight)).all()
    assert host(weight)[0].any() and not host(weight)[1].any()
    oracle.check(host(weight), {name: host(state[name]) for name in state})


def test_an_unchecked_nan_gradient_shows_in_its_row_alone(device, case):
    optimizer, weight, g = case.optimizer(), on(device, start()), start()[:2]
    g[0, -1] = np.nan
    optimizer.apply(
        weight, optimizer.init(weight), SparseGradient(on(device, [2, 3]), on(device, g)), check_finite=False
    )
    assert np.isnan(host(weight)[2, -1])
    assert np.isfinite(np.delete(host(weight), 2, axis=0)).all()
