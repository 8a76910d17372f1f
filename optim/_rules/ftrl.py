"""FTRL-Proximal."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass

import numpy as np

from optim._compiler.state import PER_ELEMENT
from optim._optimizer import Optimizer
from optim._rules import checks
from optim.rowmath import Row, abs, clip, sign, sqrt, where


@dataclass
class FTRL(Optimizer):
    """Follow the regularized leader, which sets small weights to exactly 0.

        n = n + g**2
        c = (beta + sqrt(n)) / lr + l2
        z = (clip(z, -l1, l1) if w == 0 else -l1 * sign(w)) + g - c * w
        w = 0 if abs(z) <= l1, else (sign(z) * l1 - z) / c

    The paper adds to z at each step, and starts from zeros. Here z is worked out from the weight, which
    gives the same steps, and also holds for pretrained rows, edited rows and a changing `lr`. At its first
    step a weight with c * abs(w) <= l1 is treated as 0 in the choice above, so `l1` clears initial noise.

    A step with lr = 0 changes nothing. State: "z" and "n", per element.

    McMahan et al., "Ad Click Prediction: a View from the Trenches", 2013, algorithm 1.

    >>> import numpy as np
    >>> w, optimizer = np.float32([[0, 4]]), FTRL(lr=1, l1=3)
    >>> optimizer.apply(w, optimizer.init(w), [[1, -2]])
    >>> w.round(3)
    array([[0.   , 4.667]], dtype=float32)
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
        has_trained = n > 0
        n = n + g * g
        curvature = (self.beta + sqrt(n)) / self.lr + self.l2
        is_active = (w != 0) & (has_trained | (curvature * abs(w) > self.l1))
        z = where(is_active, -self.l1 * sign(w), clip(z, -self.l1, self.l1)) + g - curvature * w
        shrunk = where(abs(z) <= self.l1, 0, (sign(z) * self.l1 - z) / where(curvature == 0, 1, curvature))
        return where(curvature == 0, w, shrunk), z, n
