import copy
import inspect
import pickle
from dataclasses import InitVar, dataclass

import numpy as np
import pytest
from optimizer_cases import CASES, Lion

import optim
from optim import (
    FTRL,
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adam,
    PartialRowwiseAdam,
    PartialRowwiseLAMB,
    RMSProp,
    RowwiseAdagrad,
)

MOMENTS = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0}
DEFAULTS = {
    SGD: {"momentum": 0, "weight_decay": 0},
    Adagrad: {"eps": 1e-8, "weight_decay": 0},
    RowwiseAdagrad: {"eps": 1e-8, "weight_decay": 0, "weight_decay_mode": "l2", "max_norm": None},
    Adam: {**MOMENTS, "rowwise_bias_correction": False},
    PartialRowwiseAdam: MOMENTS,
    LAMB: MOMENTS,
    PartialRowwiseLAMB: MOMENTS,
    LARS: {"momentum": 0.9, "eta": 0.001, "weight_decay": 0},
    RMSProp: {"alpha": 0.99, "eps": 1e-8, "weight_decay": 0},
    FTRL: {"beta": 1, "l1": 0, "l2": 0},
}


def test_the_shared_list_has_every_built_in_optimizer():
    classes = {value for value in vars(optim).values() if isinstance(value, type)}
    built_in = {kind for kind in classes if issubclass(kind, optim.Optimizer)} - {optim.Optimizer}
    assert built_in == set(DEFAULTS)
    assert built_in <= {case.kind for case in CASES.values()}


@pytest.mark.parametrize("kind", DEFAULTS)
def test_defaults(kind):
    expected = {"lr": 0.01, **DEFAULTS[kind]}
    assert {name: getattr(kind(), name) for name in expected} == expected


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *((kind, "lr", value) for kind in DEFAULTS for value in (-0.1, np.nan)),
        *((kind, "weight_decay", -1.0) for kind in DEFAULTS if kind is not FTRL),
        (SGD, "lr", np.inf),
        (SGD, "lr", "0.1"),
        (SGD, "lr", None),
        (SGD, "momentum", -0.5),
        (Adagrad, "eps", -1e-8),
        (RowwiseAdagrad, "weight_decay_mode", "l1"),
        (RowwiseAdagrad, "max_norm", -1.0),
        (Adam, "betas", (0.9, 1.0)),
        (Adam, "betas", (-0.1, 0.9)),
        (Adam, "betas", (0.9,)),
        (Adam, "betas", 0.9),
        (LAMB, "betas", (1.5, 0.9)),
        (LARS, "eta", -1.0),
        (RMSProp, "alpha", 1.5),
        (FTRL, "l1", -1.0),
        (FTRL, "l2", -1.0),
        (FTRL, "beta", -1.0),
    ],
)
def test_an_invalid_setting_is_refused_when_set(kind, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        kind(**{name: value})
    optimizer = kind()
    with pytest.raises((ValueError, TypeError), match=name):
        setattr(optimizer, name, value)
    assert getattr(optimizer, name) == getattr(kind(), name)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(SGD, "learning_rate"), (FTRL, "weight_decay"), (LAMB, "rowwise_bias_correction"), (Lion, "momentum")],
)
def test_an_unknown_setting_is_refused(kind, name):
    with pytest.raises(TypeError, match=name):
        kind(**{name: 0.1})
    with pytest.raises(AttributeError, match=name):
        setattr(kind(), name, 0.1)


@pytest.mark.parametrize(
    ("optimizer", "name", "value"),
    [(SGD(), "momentum", 0.9), (SGD(momentum=0.9), "momentum", 0), (Adam(), "rowwise_bias_correction", True)],
)
def test_a_setting_that_would_change_the_state_is_refused(optimizer, name, value):
    before = getattr(optimizer, name)
    with pytest.raises(ValueError, match=name):
        setattr(optimizer, name, value)
    assert getattr(optimizer, name) == before


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_copies_keep_the_settings(case):
    optimizer = case.optimizer()
    for other in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert {name: getattr(other, name) for name in case.settings} == case.settings
        other.lr = 0.25
        assert optimizer.lr == case.settings["lr"]


class Descent(optim.Optimizer):
    def rule(self, t, w, g):
        return w - self.lr * g


@dataclass(frozen=True)
class Frozen(Descent):
    lr: float = 0.5


@dataclass
class Derived(Descent):
    steps: InitVar[int]

    def __post_init__(self, steps):
        self.lr = 1 / steps


class Slotted(Descent):
    __slots__ = ("lr",)

    def __init__(self):
        self.lr = 0.5


class Attribute(Descent):
    lr = np.float32(0.5)


@pytest.mark.parametrize(
    "optimizer", [Frozen(), Derived(2), Slotted(), Attribute()], ids=lambda o: type(o).__name__
)
def test_settings_may_be_held_in_any_way(optimizer):
    for other in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert other.lr == 0.5
        if not isinstance(other, Frozen):
            other.lr = 0.25
            assert (other.lr, optimizer.lr) == (0.25, 0.5)
        with pytest.raises(AttributeError, match="rate"):
            other.rate = 0.25


@pytest.mark.parametrize("kind", DEFAULTS)
def test_help_shows_the_real_parameters(kind):
    parameters = inspect.signature(kind).parameters
    assert {name: parameter.default for name, parameter in parameters.items()} == {
        "lr": 0.01,
        **DEFAULTS[kind],
    }
    for function in (kind, kind.rule, kind.init, kind.apply):
        assert len(str(inspect.signature(function))) < 200


def test_help_shows_the_parameters_of_a_users_optimizer():
    assert list(inspect.signature(Lion).parameters) == ["lr", "betas", "weight_decay"]
    assert list(inspect.signature(Derived).parameters) == ["steps"]
    assert not inspect.signature(Slotted).parameters and not inspect.signature(Attribute).parameters


def test_a_new_default_that_a_dataclass_would_ignore_is_refused():
    class Fast(SGD):
        lr: float = 0.5

    with pytest.raises(TypeError, match="Fast.lr = 0.5 .* @dataclass"):
        Fast()
    assert Fast(lr=0.25).lr == 0.25
    assert dataclass(Fast)().lr == 0.5
