"""Stochastic gradient descent."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

from optim._compiler.state import PER_ELEMENT, StateKind
from optim._optimizer import Optimizer
from optim._rules import checks
from optim._rules.decay import with_decay
from optim.rowmath import Row


@dataclass
class SGD(Optimizer):
    """Gradient descent, with PyTorch's momentum.

        g = g + weight_decay * w
        m = momentum * m + g
        w = w - lr * m

    State: "momentum", per element; none when `momentum` is 0.

    Polyak, "Some methods of speeding up the convergence of iteration methods", 1964.

    >>> import numpy as np
    >>> w, optimizer = np.float32([[3, 4]]), SGD(lr=0.5)
    >>> optimizer.apply(w, optimizer.init(w), [[1, -2]])
    >>> w.round(3)
    array([[2.5, 5. ]], dtype=float32)
    """

    lr: float = 0.01
    _: KW_ONLY
    momentum: float = 0
    weight_decay: float = 0

    @property
    def state(self) -> dict[str, StateKind]:
        """`momentum` for each element, unless that setting is 0."""
        return {"momentum": PER_ELEMENT} if self.momentum else {}

    def check(self) -> None:
        checks.non_negative(self, "lr", "momentum", "weight_decay")

    def rule(self, t: int, w: Row, g: Row, m: Row | None = None) -> Row | tuple[Row, ...]:
        """The new row and, if it is kept, its momentum."""
        g = with_decay(g, self.weight_decay, w)
        if m is None:
            return w - self.lr * g
        m = self.momentum * m + g
        return w - self.lr * m, m
