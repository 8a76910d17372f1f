"""FTRL-Proximal."""

from dataclasses import KW_ONLY, dataclass

import numpy as np

from optim._compiler.state import PER_ELEMENT
from optim._optimizer import Optimizer
from optim._rules import checks
from optim.rowmath import Row, abs, sign, sqrt, where


@dataclass
class FTRL(Optimizer):
    """Follow the regularized leader, which sets small weights to exactly 0.

        z = z + g - (sqrt(n + g**2) - sqrt(n)) / lr * w
        n = n + g**2
        w = 0 if abs(z) <= l1, else (sign(z) * l1 - z) / ((beta + sqrt(n)) / lr + l2)

    A step with lr = 0 changes nothing. State: "z" and "n", per element.

    McMahan et al., "Ad Click Prediction: a View from the Trenches", 2013, algorithm 1.

    >>> import numpy as np
    >>> w, optimizer = np.float32([[3, 4]]), FTRL(lr=1, l1=3)
    >>> optimizer.apply(w, optimizer.init(w), [[1, -2]])
    >>> w.round(3)
    array([[0.   , 2.333]], dtype=float32)
    """

    lr: float = 0.01
    _: KW_ONLY
    beta: float = 1
    l1: float = 0
    l2: float = 0
    state = {"z": PER_ELEMENT, "n": PER_ELEMENT}

    def check(self) -> None:
        checks.non_negative(self, "lr", "beta", "l1", "l2")

    def rule(self, t: int, w: Row, g: Row, z: Row, n: Row) -> tuple[Row, ...]:
        """The new row, `z` and `n`."""
        if np.float32(self.lr) < np.finfo(np.float32).tiny:  # as in a warm-up from 0
            return w, z, n
        before, n = sqrt(n), n + g * g
        # The difference of the roots, in a form that does not cancel once n is large.
        growth = g * g / where(n == 0, 1, sqrt(n) + before)
        z = z + g - growth / self.lr * w
        curvature = (self.beta + sqrt(n)) / self.lr + self.l2
        zero = (abs(z) <= self.l1) | (curvature == 0)
        return where(zero, 0, (sign(z) * self.l1 - z) / where(zero, 1, curvature)), z, n
