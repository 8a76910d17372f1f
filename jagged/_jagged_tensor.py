"""One feature's bags."""

from typing import Any

from jagged._container import Container
from jagged._ops.layout import Bags
from jagged._printing import bags_text, fault_text
from jagged.backend.devices import get_device


class JaggedTensor(Container):
    """Bags of different lengths, stored end to end. Values are 1-D or `(N, D)`.

    >>> JaggedTensor([3, 7, 5], lengths=[2, 0, 1])
    JaggedTensor([[3, 7], [], [5]], dtype=int64, device='cpu')
    """

    def __init__(self, values: Any, weights: Any = None, lengths: Any = None, offsets: Any = None) -> None:
        self._take(values, weights, lengths, offsets, (1, 2))
        self._validate()

    @classmethod
    def _from_bags(cls, bags: Bags) -> "JaggedTensor":
        self = cls.__new__(cls)
        self._adopt(bags)
        return self

    def to(self, device: Any) -> "JaggedTensor":
        """These bags on "cpu" or "cuda"."""
        device = get_device(device)
        return self if device is self._device else self._from_bags(self._moved(device))

    def to_lists(self) -> list[list[Any]]:
        """The values as a Python list per bag."""
        return self._lists(self._values)

    def __repr__(self) -> str:
        if text := fault_text("JaggedTensor", self._fault, self._raise_fault):
            return text
        weights = "" if self._weights is None else f", weights={bags_text(self._weights, self.offsets())}"
        return (
            f"JaggedTensor({bags_text(self._values, self.offsets())}{weights}, "
            f"dtype={self._values.dtype}, device={self.device()!r})"
        )
