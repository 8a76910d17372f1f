"""What a rule may do, and what it is told when it does something else."""

import inspect
import math
from dataclasses import dataclass

import numpy as np
import pytest
import scipy.special
from numba.core import event
from support import host, on

from optim import PER_ELEMENT, PER_ROW, Optimizer, SparseGradient, rowmath
from optim.rowmath import mean, sqrt, where


def normal(seed, dim):
    return np.random.default_rng(seed).standard_normal((2, dim), np.float32)


def run(device, optimizer, w, g, steps=1, **options):
    weight = on(device, w.copy())
    state = optimizer.init(weight)
    for _ in range(steps):
        optimizer.apply(
            weight, state, SparseGradient(on(device, np.arange(len(g))), on(device, g)), **options
        )
    return host(weight), {name: host(state[name]) for name in state}


class NumpyMath:
    sqrt, abs, sign, exp, log = np.sqrt, np.abs, np.sign, np.exp, np.log
    minimum, maximum, tanh, dot = np.minimum, np.maximum, np.tanh, staticmethod(np.dot)
    sigmoid = scipy.special.expit
    softplus = staticmethod(lambda x: np.logaddexp(0, x))
    clip, where, sum, mean, norm = map(staticmethod, (np.clip, np.where, np.sum, np.mean, np.linalg.norm))


OF_ELEMENTS = {
    "sqrt": lambda f, w, g: f.sqrt(f.abs(w)) + abs(g),
    "sign": lambda f, w, g: f.sign(w) + 2 * f.sign(g - g),
    "exp": lambda f, w, g: f.exp(-w),
    "log": lambda f, w, g: f.log(g * g + 0.5),
    "saturating": lambda f, w, g: f.sigmoid(9 * w) + f.softplus(9 * g) + f.tanh(w * g) + f.dot(w, g),
    "powers": lambda f, w, g: w**2 + g**3 + abs(w) ** 0.5 + abs(g) ** 1.3 + 2**g + (abs(w) + 1) ** -1,
    "reflected": lambda f, w, g: (1 - w) + 3 / (g * g + 1) + np.float64(2) * g - np.float32(1),
    "extremes": lambda f, w, g: f.minimum(w, g) + 2 * f.maximum(0, g) + 4 * f.clip(w, -0.5, 0.25),
    "where": lambda f, w, g: f.where(w < g, w, 1) + f.where(w >= 0, 2, g) + f.where(w != w, 5, 7),
    "logic": lambda f, w, g: f.where((w > 0) & (g <= 0) | ~(w > -1), w, g),
    "mask": lambda f, w, g: g * (w * g > 0),
    "centred": lambda f, w, g: (w - f.mean(w)) / f.sqrt(f.mean((w - f.mean(w)) ** 2)),
    "spread": lambda f, w, g: f.sum(g),
    "dot": lambda f, w, g: np.dot(0.5, g) + np.dot(w, f.mean(g)) + np.dot(w, g),
    "ufuncs": lambda f, w, g: np.sqrt(np.abs(w)) + np.maximum(g, 0),
}
# Lanes past the row's end would add 1, or NaN, to these.
OF_ROWS = {
    "sum": lambda f, w, g: f.sum(w * g + 1),
    "mean": lambda f, w, g: f.mean(g / g),
    "norm": lambda f, w, g: f.norm(w + 1),
    "count": lambda f, w, g: f.sum(f.where(g > 0, 1, 0)),
    "nested": lambda f, w, g: f.norm(g - w * f.sum(w * g) / f.norm(w) ** 2),
}
EXPRESSIONS = OF_ELEMENTS | OF_ROWS


@dataclass
class Calculator(Optimizer):
    state = dict.fromkeys(OF_ELEMENTS, PER_ELEMENT) | dict.fromkeys(OF_ROWS, PER_ROW)

    def rule(self, t, w, g, *state):
        return w, *(expression(rowmath, w, g) for expression in EXPRESSIONS.values())


@pytest.mark.parametrize("dim", [7, 300])
def test_row_maths_agrees_with_numpy(device, dim):
    w, g = normal(0, dim), normal(1, dim)
    weight, results = run(device, Calculator(), w, g)
    np.testing.assert_array_equal(weight, w)
    for name, expression in EXPRESSIONS.items():
        for row in range(2):
            expected = expression(NumpyMath, np.float64(w[row]), np.float64(g[row]))
            np.testing.assert_allclose(results[name][row], expected, rtol=1e-5, atol=1e-5, err_msg=name)
            np.testing.assert_allclose(expression(rowmath, w[row], g[row]), expected, rtol=1e-5, atol=1e-5)


def test_row_maths_keeps_nan(device):
    @dataclass
    class Limits(Optimizer):
        state = dict.fromkeys("abcd", PER_ELEMENT)

        def rule(self, t, w, g, *state):
            f = rowmath
            return f.sign(g), f.minimum(g, w), f.minimum(w, g), f.maximum(w, g), f.clip(g, -1, 1)

    weight, state = run(
        device, Limits(), normal(0, 3), np.full((2, 3), np.nan, np.float32), check_finite=False
    )
    assert np.isnan([weight, *state.values()]).all()


@dataclass
class Branching(Optimizer):
    lr: float = 0.5
    warm_up: int = 2
    mode: str = "plain"
    limit: float | None = None

    def rate(self, t):
        return self.lr * t / self.warm_up if t < self.warm_up else self.lr / math.sqrt(t)

    def rule(self, t, w, g):
        if self.mode == "sign":
            g = rowmath.sign(g)
        if self.limit is not None and rowmath.norm(g) > self.limit:
            g = g * self.limit / rowmath.norm(g)
        return w - self.rate(t) * g


@pytest.mark.parametrize("settings", [{}, {"mode": "sign"}, {"limit": 2.0}], ids=str)
def test_a_rule_may_branch_on_settings_the_step_and_per_row_values(device, settings):
    w, g = normal(0, 3), np.float32([[3, -4, 12], [0.3, 0.4, -1.2]])
    used = np.sign(g) if "mode" in settings else g * [[2 / 13], [1]] if "limit" in settings else g
    weight, _ = run(device, Branching(**settings), w, g, steps=3)
    np.testing.assert_allclose(weight, w - (0.25 + 0.5 / 2**0.5 + 0.5 / 3**0.5) * used, atol=1e-5)


def test_new_values_of_settings_compile_nothing():
    optimizer, w, g = Branching(limit=2.0), normal(0, 3), normal(1, 3)
    first, _ = run("cpu", optimizer, w, g)
    with event.install_recorder("numba:compile") as compiled:
        for optimizer.lr, optimizer.limit in [(0, 1), (1, 0.5), (2, 2), (np.float32(0.3), 7.0)]:
            assert not np.array_equal(run("cpu", optimizer, w, g, steps=4)[0], first)
    assert not compiled.buffer


def test_a_rule_that_assigns_in_place_works(device):
    @dataclass
    class InPlace(Optimizer):
        state = {"m": PER_ELEMENT, "before": PER_ELEMENT, "count": PER_ROW}

        def rule(self, t, w, g, m, before, count):
            for row in [m]:  # another name for the same row
                row *= 0.5
                row += g
            before, earlier = w.copy(), count
            count += 1
            w -= m
            if earlier > 0:
                w /= 2
            return w, m, before, count

    w, g = normal(0, 3), normal(1, 3)
    weight, state = run(device, InPlace(), w, g, steps=2)
    np.testing.assert_allclose(weight, (w - 2.5 * g) / 2, atol=1e-6)
    np.testing.assert_allclose(state["before"], w - g, atol=1e-6)


CELL = """
@dataclass
class Mine(Optimizer):
    lr: float = 0.5

    def rule(self, t, w, g):
        return w {sign} self.lr * FACTOR * g
"""


def test_running_an_edited_cell_takes_effect(device):
    notebook = {"dataclass": dataclass, "Optimizer": Optimizer, "__name__": "__main__"}
    w, g = normal(0, 3), normal(1, 3)
    for sign, notebook["FACTOR"], expected in [("-", 1, -0.5), ("+", 1, 0.5), ("+", 4, 2)]:
        exec(CELL.format(sign=sign), notebook)
        np.testing.assert_allclose(run(device, notebook["Mine"](), w, g)[0], w + expected * g, atol=1e-6)


def branches_on_a_row(self, t, w, g, s):
    return (w if g > 0 else -w), s


def indexes_a_row(self, t, w, g, s):
    return w - g[0], s


def uses_math_on_a_row(self, t, w, g, s):
    return w - math.sqrt(g), s


def sorts_a_row(self, t, w, g, s):
    return w - np.sort(g), s


def adds_a_string(self, t, w, g, s):
    return w + "g", s


def misspells_a_setting(self, t, w, g, s):
    return w - self.rate * g, s


def inverts_a_plain_number(self, t, w, g, s):
    return where(~t & (g > 0), w, g), s


def with_rule(rule):
    return dataclass(type("Faulty", (Optimizer,), {"rule": rule, "state": {"sum": PER_ROW}}))()


@pytest.mark.parametrize(
    "rule",
    [
        branches_on_a_row,
        indexes_a_row,
        uses_math_on_a_row,
        sorts_a_row,
        adds_a_string,
        misspells_a_setting,
        inverts_a_plain_number,
    ],
)
def test_a_rule_that_cannot_compile_gets_a_short_error_that_quotes_its_line(device, rule):
    (_, line), first = inspect.getsourcelines(rule)
    with pytest.raises(TypeError) as caught:
        run(device, with_rule(rule), normal(0, 3), normal(1, 3))
    message = str(caught.value)
    assert "test_user_rules.py" in message and str(first + 1) in message and line.strip() in message
    assert len(message.splitlines()) <= 8


@pytest.mark.parametrize(
    "rule",
    [
        lambda self, t, w, g, s: w - g,
        lambda self, t, w, g, s: (w, s, s),
        lambda self, t, w, g, s: None,
        lambda self, t, w, g, s: (w, s + g * g),
        lambda self, t, w, g: (w, mean(g)),
    ],
    ids=["too-few", "too-many", "nothing", "row-for-per-row-state", "no-state-argument"],
)
def test_a_rule_must_match_its_state(device, rule):
    with pytest.raises(TypeError, match="Faulty"):
        run(device, with_rule(rule), normal(0, 3), normal(1, 3))


def test_state_may_depend_on_settings(device):
    @dataclass
    class Either(Optimizer):
        rowwise: bool = False

        @property
        def state(self):
            return {"sum": PER_ROW if self.rowwise else PER_ELEMENT}

        def rule(self, t, w, g, s):
            s = s + (mean(g * g) if self.rowwise else g * g)
            return w - where(s > 0, g / sqrt(s), 0), s

    w, g = normal(0, 3), normal(1, 3)
    np.testing.assert_allclose(run(device, Either(), w, g)[1]["sum"], g * g, rtol=1e-6)
    np.testing.assert_allclose(run(device, Either(True), w, g)[1]["sum"], (g * g).mean(axis=1), rtol=1e-6)


def test_a_rule_may_have_64_paths():
    @dataclass
    class Halving(Optimizer):
        def rule(self, t, w, g):
            size = rowmath.norm(g)
            for k in range(6):
                if size > k:
                    g = g * 0.5
            return w - 0.1 * g

    gradients = np.linspace(0.2, 3.2, 7)[:, None] * np.ones(4)
    weight, optimizer = np.zeros((7, 4), "f4"), Halving()
    optimizer.apply(weight, optimizer.init(weight), SparseGradient(range(7), gradients))
    np.testing.assert_allclose(weight, [optimizer.rule(1, 0, g) for g in gradients], rtol=1e-6)


def test_a_rule_with_too_many_numbers_is_told_the_limit():
    @dataclass
    class Long(Optimizer):
        def rule(self, t, w, g):
            return w - sum(g * k for k in range(1000))

    weight = np.zeros((1, 4), "f4")
    with pytest.raises(TypeError, match="limit is 900"):
        Long().apply(weight, Long().init(weight), np.ones((1, 4)))
