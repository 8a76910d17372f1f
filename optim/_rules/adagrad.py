"""Adagrad, by element and by row."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from optim._compiler.state import PER_ELEMENT, PER_ROW
from optim._optimizer import Optimizer
from optim._rules import checks
from optim._rules.decay import with_decay
from optim.rowmath import Row, maximum, mean, norm, sqrt


@dataclass
class Adagrad(Optimizer):
    """Each element's rate falls with the gradient it has seen.

        g = g + weight_decay * w
        s = s + g**2
        w = w - lr * g / (sqrt(s) + eps)

    State: "sum", per element.

    Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic Optimization",
    2011.

    >>> import numpy as np
    >>> w, optimizer = np.float32([[3, 4]]), Adagrad(lr=0.5)
    >>> optimizer.apply(w, optimizer.init(w), [[1, -2]])
    >>> w.round(3)
    array([[2.5, 4.5]], dtype=float32)
    """

    lr: float = 0.01
    _: KW_ONLY
    eps: float = 1e-8
    weight_decay: float = 0
    state = {"sum": PER_ELEMENT}

    def check(self) -> None:
        checks.non_negative(self, "lr", "weight_decay")
        checks.positive(self, "eps")

    def rule(self, t: int, w: Row, g: Row, s: Row) -> tuple[Row, ...]:
        """The new row, and each element's sum of squared gradients."""
        g = with_decay(g, self.weight_decay, w)
        s = s + g * g
        return w - self.lr * g / (sqrt(s) + self.eps), s


@dataclass
class RowwiseAdagrad(Optimizer):
    """Adagrad with one accumulator per row, as in FBGEMM.

        g = g + weight_decay * w            if weight_decay_mode is "l2"
        w = (1 - lr * weight_decay) * w     if it is "decoupled"
        s = s + mean(g**2)
        w = w - lr * g / (sqrt(s) + eps)

    A row that ends longer than `max_norm` is scaled back to it. State: "sum", per row.

    Adagrad is from Duchi, Hazan and Singer, "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization", 2011. The row-wise form is in Mudigere et al., "Software-Hardware Co-design for Fast and
    Scalable Training of Deep Learning Recommendation Models", 2022.

    >>> import numpy as np
    >>> w, optimizer = np.float32([[3, 4]]), RowwiseAdagrad(lr=0.5)
    >>> optimizer.apply(w, optimizer.init(w), [[1, -2]])
    >>> w.round(3)
    array([[2.684, 4.632]], dtype=float32)
    """

    lr: float = 0.01
    _: KW_ONLY
    eps: float = 1e-8
    weight_decay: float = 0
    weight_decay_mode: str = "l2"
    max_norm: float | None = None
    state = {"sum": PER_ROW}

    def check(self) -> None:
        checks.non_negative(self, "lr", "weight_decay")
        checks.positive(self, "eps")
        if self.max_norm is not None:
            checks.positive(self, "max_norm")
        if self.weight_decay_mode not in ("l2", "decoupled"):
            raise ValueError(f"weight_decay_mode must be 'l2' or 'decoupled', got {self.weight_decay_mode!r}")

    def rule(self, t: int, w: Row, g: Row, s: Row) -> tuple[Row, ...]:
        """The new row, and its sum of mean squared gradients."""
        if self.weight_decay_mode == "l2":
            g = with_decay(g, self.weight_decay, w)
        else:
            w = (1 - self.lr * self.weight_decay) * w
        s = s + mean(g * g)
        w = w - self.lr / (sqrt(s) + self.eps) * g
        if self.max_norm is not None:
            w = w * (self.max_norm / maximum(norm(w), self.max_norm))
        return w, s
