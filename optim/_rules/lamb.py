"""LAMB (You et al. 2020), with each row as a layer."""

from dataclasses import dataclass

from optim._compiler.state import PER_ELEMENT, PER_ROW
from optim._rules.adam import Moments
from optim.rowmath import Row, mean, norm, where


def _trust(w: Row, r: Row) -> Row:
    size, step = norm(w), norm(r)
    return where((size == 0) | (step == 0), 1, size / where(step == 0, 1, step))


@dataclass
class LAMB(Moments):
    """`Adam`'s direction r, scaled to the length of the row.

        w = w - lr * norm(w) / norm(r) * r

    The ratio is 1 when either norm is 0. State: "m" and "v", per element.
    """

    state = {"m": PER_ELEMENT, "v": PER_ELEMENT}

    def rule(self, t: int, w: Row, g: Row, m: Row, v: Row) -> Row:
        r, m, v = self._direction(t, w, g, g * g, m, v)
        return w - self.lr * _trust(w, r) * r, m, v


@dataclass
class PartialRowwiseLAMB(Moments):
    """`LAMB` with mean(g**2) in place of g**2. State: "m", per element, and "v", per row."""

    state = {"m": PER_ELEMENT, "v": PER_ROW}

    def rule(self, t: int, w: Row, g: Row, m: Row, v: Row) -> Row:
        r, m, v = self._direction(t, w, g, mean(g * g), m, v)
        return w - self.lr * _trust(w, r) * r, m, v
