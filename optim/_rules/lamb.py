"""LAMB, with each row as a layer."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from optim._compiler.state import PER_ELEMENT, PER_ROW
from optim._rules.adam import Moments
from optim.rowmath import Row, mean, norm, where


def _trust(w: Row, r: Row) -> Row:
    if np.size(w) == 1:  # Steps in proportion to a single weight could never take it across 0.
        return 1.0
    w_norm = norm(w)
    r_norm = norm(r)
    return where((w_norm == 0) | (r_norm == 0), 1, w_norm / where(r_norm == 0, 1, r_norm))


@dataclass
class LAMB(Moments):
    """`Adam`'s direction r, scaled to the length of the row.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g**2
        r = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * w
        w = w - lr * norm(w) / norm(r) * r

    The ratio is 1 when either norm is 0, and for a row of one element, such as a bias.
    State: "m" and "v", per element.

    You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes", 2020.

    >>> import numpy as np
    >>> w, optimizer = np.float32([[3, 4]]), LAMB(lr=0.1)
    >>> optimizer.apply(w, optimizer.init(w), [[1, -2]])
    >>> w.round(3)
    array([[2.646, 4.354]], dtype=float32)
    """

    state = {"m": PER_ELEMENT, "v": PER_ELEMENT}

    def rule(self, t: int, w: Row, g: Row, m: Row, v: Row) -> tuple[Row, ...]:
        """The new row, and both moments."""
        r, m, v = self._direction(t, w, g, g * g, m, v)
        return w - self.lr * _trust(w, r) * r, m, v


@dataclass
class PartialRowwiseLAMB(Moments):
    """`LAMB` with one second moment per row, as in FBGEMM.

        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * mean(g**2)
        r = m / (1 - beta1**t) / (sqrt(v / (1 - beta2**t)) + eps) + weight_decay * w
        w = w - lr * norm(w) / norm(r) * r

    The ratio is 1 when either norm is 0, and for a row of one element, such as a bias.
    State: "m", per element, and "v", per row.

    It varies You et al., "Large Batch Optimization for Deep Learning: Training BERT in 76 minutes", 2020.

    >>> import numpy as np
    >>> w, optimizer = np.float32([[3, 4]]), PartialRowwiseLAMB(lr=0.1)
    >>> optimizer.apply(w, optimizer.init(w), [[1, -2]])
    >>> w.round(3)
    array([[2.776, 4.447]], dtype=float32)
    """

    state = {"m": PER_ELEMENT, "v": PER_ROW}

    def rule(self, t: int, w: Row, g: Row, m: Row, v: Row) -> tuple[Row, ...]:
        """The new row, its first moments and its one second moment."""
        r, m, v = self._direction(t, w, g, mean(g * g), m, v)
        return w - self.lr * _trust(w, r) * r, m, v
