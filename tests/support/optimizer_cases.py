"""Every optimizer that the tests know, each beside its formula in float64.

An oracle takes the touched rows as (rows, dim) arrays, changes the dict `s` of their state, and
returns the new rows. Per-row state has the shape (rows, 1) here.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

import optim
from optim import PER_ELEMENT, PER_ROW, Optimizer
from optim.rowmath import maximum, mean, minimum, norm, sign, sqrt, where


@dataclass
class Lion(Optimizer):
    """Chen et al. 2023, as a user would write it."""

    lr: float = 0.01
    betas: tuple[float, float] = (0.9, 0.99)
    weight_decay: float = 0.0
    state = {"m": PER_ELEMENT}

    def rule(self, t, w, g, m):
        beta1, beta2 = self.betas
        direction = sign(beta1 * m + (1 - beta1) * g)
        return w - self.lr * (direction + self.weight_decay * w), beta2 * m + (1 - beta2) * g


@dataclass
class CowClip(Optimizer):
    """FBGEMM's row-wise Adagrad with CowClip and L2 decay, as a user would write it."""

    lr: float = 0.01
    eps: float = 1e-8
    weight_decay: float = 0.0
    half_life: float = 4.0
    coefficient: float = 0.5
    lower_bound: float = 0.1
    state = {"sum": PER_ROW, "last_step": PER_ROW, "count": PER_ROW}

    def rule(self, t, w, g, s, last_step, count):
        count = 1 + 2 ** (-where(last_step == 0, 1, t - last_step) / self.half_life) * count
        g = g + self.weight_decay * w
        s = s + mean(g * g)
        limit = count * maximum(self.coefficient * norm(w), self.lower_bound)
        rate = self.lr / (sqrt(s) + self.eps) * minimum(1, limit / (norm(g) + 1e-30))
        return w - rate * g, s, t, count


def length(x):
    return np.linalg.norm(x, axis=1, keepdims=True)


def mean_square(x):
    return np.square(x).mean(axis=1, keepdims=True)


def ratio_or_one(top, bottom, defined):
    return np.divide(top, bottom, out=np.ones_like(top), where=defined)


def sgd(t, w, g, s, lr, momentum=0, weight_decay=0):
    step = g + weight_decay * w
    if momentum:
        step = s["momentum"] = momentum * s["momentum"] + step
    return w - lr * step


def adagrad(t, w, g, s, lr, eps=1e-8, weight_decay=0):
    g = g + weight_decay * w
    s["sum"] += g**2
    return w - lr * g / (s["sum"] ** 0.5 + eps)


def rowwise_adagrad(t, w, g, s, lr, eps=1e-8, weight_decay=0, weight_decay_mode="l2", max_norm=None):
    l2 = weight_decay_mode == "l2"
    s["sum"] += mean_square(g + weight_decay * w if l2 else g)
    rate = lr / (s["sum"] ** 0.5 + eps)
    w = (1 - (rate if l2 else lr) * weight_decay) * w - rate * g
    return w if max_norm is None else w * ratio_or_one(max_norm + 0 * rate, length(w), length(w) > max_norm)


def adam(
    t, w, g, s, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, rowwise_bias_correction=False,
    square=np.square, trust=False,
):  # fmt: skip
    if rowwise_bias_correction:
        t = s["count"] = s["count"] + np.ones((len(w), 1))
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * g
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * square(g)
    r = s["m"] / (1 - betas[0] ** t) / ((s["v"] / (1 - betas[1] ** t)) ** 0.5 + eps) + weight_decay * w
    if trust and w.shape[1] > 1:
        r = r * ratio_or_one(length(w), length(r), length(w) * length(r) > 0)
    return w - lr * r


def lars(t, w, g, s, lr, momentum=0.9, eta=0.001, weight_decay=0):
    defined = (length(w) * length(g) > 0) & (w.shape[1] > 1)
    trust = ratio_or_one(eta * length(w), length(g) + weight_decay * length(w), defined)
    s["momentum"] = momentum * s["momentum"] + lr * trust * (g + weight_decay * w)
    return w - s["momentum"]


def rmsprop(t, w, g, s, lr, alpha=0.99, eps=1e-8, weight_decay=0):
    g = g + weight_decay * w
    s["v"] = alpha * s["v"] + (1 - alpha) * g**2
    return w - lr * g / (s["v"] ** 0.5 + eps)


def ftrl(t, w, g, s, lr, beta=1, l1=0, l2=0):
    """The paper's step, from the z for which its last step would have given w."""
    before = (beta + s["n"] ** 0.5) / lr + l2
    growth = ((s["n"] + g**2) ** 0.5 - s["n"] ** 0.5) / lr
    is_noise = (s["n"] == 0) & ((before + growth) * np.abs(w) <= l1)
    s["z"] = np.where(w == 0, s["z"], -before * w - np.where(is_noise, 0, l1 * np.sign(w)))
    s["z"] += g - growth * w
    s["n"] += g**2
    shrunk = -(s["z"] - np.sign(s["z"]) * l1) / ((beta + s["n"] ** 0.5) / lr + l2)
    return np.where(np.abs(s["z"]) <= l1, 0, shrunk)


def lion(t, w, g, s, lr, betas=(0.9, 0.99), weight_decay=0):
    w = (1 - lr * weight_decay) * w - lr * np.sign(betas[0] * s["m"] + (1 - betas[0]) * g)
    s["m"] = betas[1] * s["m"] + (1 - betas[1]) * g
    return w


def cowclip(t, w, g, s, lr, weight_decay, coefficient, eps=1e-8, half_life=4, lower_bound=0.1):
    gap = np.where(s["last_step"] == 0, 1, t - s["last_step"]) * np.ones((len(w), 1))
    s["count"] = 1 + 0.5 ** (gap / half_life) * s["count"]
    s["last_step"] = np.full((len(w), 1), t)
    decayed = g + weight_decay * w
    s["sum"] += mean_square(decayed)
    limit = s["count"] * np.maximum(coefficient * length(w), lower_bound)
    rate = lr / (s["sum"] ** 0.5 + eps) * ratio_or_one(limit, length(decayed), length(decayed) > limit)
    return (1 - weight_decay * rate) * w - rate * g


class Case(NamedTuple):
    kind: type
    oracle: Callable
    settings: dict

    def optimizer(self):
        return self.kind(**self.settings)


class Oracle:
    """A table and its state in float64, stepped by a case's formula."""

    def __init__(self, case, weight):
        self.formula, self.settings = case.oracle, dict(case.settings)
        self.weight, self.state, self.t = np.array(weight, np.float64), {}, 0

    def step(self, rows, g):
        self.t += 1
        s = defaultdict(float, {name: array[rows] for name, array in self.state.items()})
        self.weight[rows] = self.formula(self.t, self.weight[rows], np.float64(g), s, **self.settings)
        for name, value in s.items():
            self.state.setdefault(name, np.zeros((len(self.weight), value.shape[1])))[rows] = value

    def check(self, weight, state, tolerance=2e-5):
        np.testing.assert_allclose(weight, self.weight, rtol=tolerance, atol=tolerance / 10)
        assert set(state) == set(self.state)
        for name, expected in self.state.items():
            assert state[name].dtype == np.float32
            if expected.shape[1] < self.weight.shape[1]:
                assert state[name].shape == (len(expected),)
            np.testing.assert_allclose(
                state[name].reshape(expected.shape),
                expected,
                rtol=tolerance,
                atol=tolerance / 10 * np.abs(expected).max(),
                err_msg=name,
            )


# A large eps shows on which side of the square root it stands.
_DECAY = {"lr": 0.05, "weight_decay": 0.1}
_EPS = {**_DECAY, "eps": 0.01}
_MOMENTS = {**_EPS, "betas": (0.8, 0.95)}

CASES = {
    "sgd": Case(optim.SGD, sgd, {"lr": 0.05}),
    "sgd-momentum": Case(optim.SGD, sgd, {**_DECAY, "momentum": 0.9}),
    "adagrad": Case(optim.Adagrad, adagrad, _EPS),
    "rowwise-adagrad": Case(optim.RowwiseAdagrad, rowwise_adagrad, {"lr": 0.05}),
    "rowwise-adagrad-l2": Case(optim.RowwiseAdagrad, rowwise_adagrad, _EPS),
    "rowwise-adagrad-decoupled-max-norm": Case(
        optim.RowwiseAdagrad, rowwise_adagrad, {**_EPS, "weight_decay_mode": "decoupled", "max_norm": 4.0}
    ),
    "adam": Case(optim.Adam, adam, {"lr": 0.05}),
    "adam-row-counts": Case(optim.Adam, adam, {**_MOMENTS, "rowwise_bias_correction": True}),
    "partial-rowwise-adam": Case(optim.PartialRowwiseAdam, partial(adam, square=mean_square), _MOMENTS),
    "lamb": Case(optim.LAMB, partial(adam, trust=True), _MOMENTS),
    "partial-rowwise-lamb": Case(
        optim.PartialRowwiseLAMB, partial(adam, square=mean_square, trust=True), _MOMENTS
    ),
    "lars": Case(optim.LARS, lars, {**_DECAY, "momentum": 0.8, "eta": 0.3}),
    "rmsprop": Case(optim.RMSProp, rmsprop, {**_EPS, "alpha": 0.9}),
    "ftrl": Case(optim.FTRL, ftrl, {"lr": 0.5, "beta": 0.7, "l1": 0.4, "l2": 0.2}),
    "lion": Case(Lion, lion, _DECAY),
    "cowclip": Case(CowClip, cowclip, {**_DECAY, "coefficient": 0.8}),
}
