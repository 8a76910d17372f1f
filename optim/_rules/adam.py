"""Adam, with decoupled decay."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, dataclass

from optim._compiler.state import PER_ELEMENT, PER_ROW, StateKind
from optim._compiler.symbols import StepFormula
from optim._optimizer import Optimizer
from optim._rules import checks
from optim._rules.decay import with_decay
from optim.rowmath import Row, exp, mean, sqrt, where


def _correction(beta: float, t: Row) -> Row:
    """1 - beta**t. A row's own count is float32, in which that difference would cancel to nothing."""
    if isinstance(t, int | StepFormula):
        return 1 - beta**t
    x = t * -math.log(max(float(beta), 1e-30))
    return where(x < 0.03, x * (1 - x / 2 * (1 - x / 3)), 1 - exp(-x))


@dataclass
class Moments(Optimizer):
    """What the Adam and LAMB families share: their settings, and the direction of a step."""

    lr: float = 0.01
    _: KW_ONLY
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0

    def check(self) -> None:
        checks.non_negative(self, "lr", "weight_decay")
        checks.positive(self, "eps")
        checks.betas(self, self.betas)

    def _direction(self, t: Row, w: Row, g: Row, squared: Row, m: Row, v: Row) -> tuple[Row, Row, Row]:
        """Adam's r, and the new moments. `squared` is g**2, or its mean."""
        beta1, beta2 = self.betas
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * squared
        # Multiplying by reciprocals leaves one division per element.
        unbiased_m = m * (1 / _correction(beta1, t))
        unbiased_v = v * (1 / _correction(beta2, t))
        return with_decay(unbiased_m / (sqrt(unbiased_v) + self.eps), self.weight_decay, w), m, v


@dataclass
class Adam(Moments):
    """Steps by the running mean of the gradient over its running size.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        r = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * w
        w = w - lr * r

    With `rowwise_bias_correction`, t is the number of updates that the row itself has had.
    State: "m" and "v", per element; that number is "count", per row.

    Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015. The decay is from Loshchilov and
    Hutter, "Decoupled Weight Decay Regularization", 2019.

    >>> import numpy as np
    >>> w, optimizer = np.float32([[3, 4]]), Adam(lr=0.5)
    >>> optimizer.apply(w, optimizer.init(w), [[1, -2]])
    >>> w.round(3)
    array([[2.5, 4.5]], dtype=float32)
    """

    _: KW_ONLY
    rowwise_bias_correction: bool = False

    @property
    def state(self) -> dict[str, StateKind]:
        """`m` and `v` for each element; with `rowwise_bias_correction`, a `count` for each row."""
        count = {"count": PER_ROW} if self.rowwise_bias_correction else {}
        return {"m": PER_ELEMENT, "v": PER_ELEMENT, **count}

    def check(self) -> None:
        super().check()
        if self.rowwise_bias_correction not in (False, True):
            raise TypeError(f"rowwise_bias_correction must be a bool, got {self.rowwise_bias_correction!r}")

    def rule(self, t: int, w: Row, g: Row, m: Row, v: Row, count: Row | None = None) -> tuple[Row, ...]:
        """The new row, both moments and, if it is kept, the row's count of updates."""
        if count is None:
            r, m, v = self._direction(t, w, g, g * g, m, v)
            return w - self.lr * r, m, v
        r, m, v = self._direction(count + 1, w, g, g * g, m, v)
        return w - self.lr * r, m, v, count + 1


@dataclass
class PartialRowwiseAdam(Moments):
    """`Adam` with one second moment per row, as in FBGEMM, which halves its state.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * mean(g**2)
        r = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * w
        w = w - lr * r

    State: "m", per element, and "v", per row.

    It varies Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.

    >>> import numpy as np
    >>> w, optimizer = np.float32([[3, 4]]), PartialRowwiseAdam(lr=0.5)
    >>> optimizer.apply(w, optimizer.init(w), [[1, -2]])
    >>> w.round(3)
    array([[2.684, 4.632]], dtype=float32)
    """

    state = {"m": PER_ELEMENT, "v": PER_ROW}

    def rule(self, t: int, w: Row, g: Row, m: Row, v: Row) -> tuple[Row, ...]:
        """The new row, its first moments and its one second moment."""
        r, m, v = self._direction(t, w, g, mean(g * g), m, v)
        return w - self.lr * r, m, v
