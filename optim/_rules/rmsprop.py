"""RMSProp."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from optim._compiler.state import PER_ELEMENT
from optim._optimizer import Optimizer
from optim._rules import checks
from optim._rules.decay import with_decay
from optim.rowmath import Row, sqrt


@dataclass
class RMSProp(Optimizer):
    """Divides the gradient by its running size, uncentred, as in PyTorch.

        g = g + weight_decay * w
        v = alpha * v + (1 - alpha) * g**2
        w = w - lr * g / (sqrt(v) + eps)

    State: "v", per element.

    Tieleman and Hinton, "Neural Networks for Machine Learning", lecture 6.5, 2012.

    >>> import numpy as np
    >>> w, optimizer = np.float32([[3, 4]]), RMSProp(lr=0.05)
    >>> optimizer.apply(w, optimizer.init(w), [[1, -2]])
    >>> w.round(3)
    array([[2.5, 4.5]], dtype=float32)
    """

    lr: float = 0.01
    _: KW_ONLY
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0
    state = {"v": PER_ELEMENT}

    def check(self) -> None:
        checks.non_negative(self, "lr", "weight_decay")
        checks.positive(self, "eps")
        checks.decay_rate(self, "alpha", self.alpha)

    def rule(self, t: int, w: Row, g: Row, v: Row) -> tuple[Row, ...]:
        """The new row, and each element's running mean of squared gradients."""
        g = with_decay(g, self.weight_decay, w)
        v = self.alpha * v + (1 - self.alpha) * (g * g)
        return w - self.lr * g / (sqrt(v) + self.eps), v
