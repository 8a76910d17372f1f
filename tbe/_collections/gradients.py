"""The gradients of a collection's tables."""

import numbers
from collections.abc import Mapping

from jagged._containers.printing import abridged
from jagged.pickling import PickledByName
from optim import SparseGradient


class Gradients(PickledByName, dict[str, SparseGradient]):
    """A `SparseGradient` by table name. Add them to accumulate micro-batches; scale them with `*`."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to __rmul__

    def __add__(self, other: Mapping[str, SparseGradient] | int) -> "Gradients":
        if isinstance(other, int) and other == 0:  # where the built-in sum starts
            return Gradients(self)
        if not isinstance(other, Mapping):
            return NotImplemented
        both = {name: self[name] + other[name] for name in self if name in other}
        return Gradients({**self, **other, **both})

    def __mul__(self, factor: float) -> "Gradients":
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        return Gradients({name: gradient * factor for name, gradient in self.items()})

    def __repr__(self) -> str:
        names = list(self)
        items = abridged(len(names), lambda i: f"{names[i]!r}: {self[names[i]]!r}", 10)
        return f"{{{', '.join(items)}}}"

    __radd__ = __add__
    __rmul__ = __mul__
