"""LARS, with each row as a layer."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np

from optim._compiler.state import PER_ELEMENT
from optim._optimizer import Optimizer
from optim._rules import checks
from optim._rules.decay import with_decay
from optim.rowmath import Row, norm, where


@dataclass
class LARS(Optimizer):
    """SGD with momentum, at a rate that follows the length of the row.

        trust = eta * norm(w) / (norm(g) + weight_decay * norm(w))
        m = momentum * m + lr * trust * (g + weight_decay * w)
        w = w - m

    `trust` is 1 when either norm is 0, and for a row of one element, such as a bias.
    State: "momentum", per element.

    You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks", 2017.

    >>> import numpy as np
    >>> w, optimizer = np.float32([[3, 4]]), LARS(lr=1, eta=0.1)
    >>> optimizer.apply(w, optimizer.init(w), [[1, -2]])
    >>> w.round(3)
    array([[2.776, 4.447]], dtype=float32)
    """

    lr: float = 0.01
    _: KW_ONLY
    momentum: float = 0.9
    eta: float = 0.001
    weight_decay: float = 0
    state = {"momentum": PER_ELEMENT}

    def check(self) -> None:
        checks.non_negative(self, "lr", "momentum", "eta", "weight_decay")

    def _trust(self, w: Row, g: Row) -> Row:
        if np.size(w) == 1:  # Steps in proportion to a single weight could never take it across 0.
            return 1.0
        w_norm = norm(w)
        g_norm = norm(g)
        undefined = (w_norm == 0) | (g_norm == 0)
        return where(
            undefined, 1, self.eta * w_norm / where(undefined, 1, g_norm + self.weight_decay * w_norm)
        )

    def rule(self, t: int, w: Row, g: Row, m: Row) -> tuple[Row, ...]:
        """The new row, and its momentum."""
        m = self.momentum * m + self.lr * self._trust(w, g) * with_decay(g, self.weight_decay, w)
        return w - m, m
