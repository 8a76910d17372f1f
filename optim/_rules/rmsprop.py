"""RMSProp (Tieleman and Hinton 2012)."""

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

    def rule(self, t: int, w: Row, g: Row, v: Row) -> Row:
        g = with_decay(g, self.weight_decay, w)
        v = self.alpha * v + (1 - self.alpha) * (g * g)
        return w - self.lr * g / (sqrt(v) + self.eps), v
