"""The description of one embedding table."""

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import numpy as np

from jagged.backend.devices import CPU, device_of
from jagged.backend.dtypes import MAX_DIM, is_real, row_dtype_name
from optim import Optimizer

POOLINGS = ("sum", "mean", "max")
_MAX_ROWS = 2**48


def check_optimizer(optimizer: Any, owner: str) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"{owner}: optimizer must be an instance of optim.Optimizer, such as SGD(), got {optimizer!r}"
        )


@dataclass(frozen=True, eq=False)
class Table:
    """What a table is, without its memory; one description can serve several collections.

    `features` names the batch keys that it looks up, and defaults to its own name. `init` is
    "uniform" (within +-sqrt(1 / rows)), "zeros", an array that each collection copies, or
    `f(rng, shape)`, which is called once for each block of rows. Ids equal to `padding_idx` are
    left out of every bag.

    >>> Table("items", num_embeddings=1000, embedding_dim=16, features=["clicked", "bought"]).features
    ('clicked', 'bought')
    """

    name: str
    num_embeddings: int
    embedding_dim: int
    _: KW_ONLY
    features: Sequence[str] = None  # type: ignore[assignment]
    pooling: str = "sum"
    dtype: Any = "float32"
    init: Any = field(default="uniform", repr=False)
    optimizer: Optimizer | None = None
    padding_idx: int | None = None
    trainable: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a table's name must be a string, got {self.name!r}")
        if not self.name:
            raise ValueError("a table's name must not be empty")
        owner = f"table {self.name!r}"
        rows = self._integer("num_embeddings", 1, _MAX_ROWS)
        self._integer("embedding_dim", 1, MAX_DIM)
        if self.padding_idx is not None:
            self._set("padding_idx", self._integer("padding_idx", -rows, rows - 1) % rows)
        self._set("features", self._checked_features(owner))
        self._set("dtype", row_dtype_name(self.dtype, f"{owner}: dtype"))
        self._set("init", self._checked_init(owner))
        if self.pooling not in POOLINGS:
            raise ValueError(f"{owner}: pooling must be one of {POOLINGS}, got {self.pooling!r}")
        if not isinstance(self.trainable, bool | np.bool_):
            raise TypeError(f"{owner}: trainable must be a bool, got {self.trainable!r}")
        self._set("trainable", bool(self.trainable))
        check_optimizer(self.optimizer, owner)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _integer(self, name: str, low: int, high: int) -> int:
        value = getattr(self, name)
        if isinstance(value, bool) or not hasattr(value, "__index__"):
            raise TypeError(f"table {self.name!r}: {name} must be an integer, got {value!r}")
        if not low <= value <= high:
            raise ValueError(f"table {self.name!r}: {name} must be from {low} to {high}, got {value}")
        self._set(name, operator.index(value))
        return operator.index(value)

    def _checked_features(self, owner: str) -> tuple[str, ...]:
        if isinstance(self.features, set | frozenset):  # the output's columns would move from run to run
            raise TypeError(f"{owner}: features must be a list, because a set has no order")
        features = (self.name,) if self.features is None else tuple(self.features)
        if isinstance(self.features, str) or not all(isinstance(feature, str) for feature in features):
            raise TypeError(f"{owner}: features must be a list of strings, got {self.features!r}")
        if not features or len(set(features)) < len(features):
            raise ValueError(f"{owner}: features must be one or more different names, got {list(features)}")
        return features

    def _checked_init(self, owner: str) -> Any:
        init, shape = self.init, (self.num_embeddings, self.embedding_dim)
        if isinstance(init, str):
            if init not in ("uniform", "zeros"):
                raise ValueError(
                    f"{owner}: init must be 'uniform', 'zeros', an array or a function, got {init!r}"
                )
        elif not callable(init):
            init = np.asarray(init) if device_of(init) is CPU else init
            if not is_real(init.dtype):
                raise TypeError(f"{owner}: init must hold real numbers, got {init.dtype}")
            if init.shape != shape:
                raise ValueError(f"{owner}: init must have shape {shape}, got {init.shape}")
        return init

    def _identity(self) -> tuple[Any, ...]:
        return self.name, self.num_embeddings, self.embedding_dim, self.features, self.pooling, self.dtype

    def __hash__(self) -> int:
        return hash(self._identity())

    def __eq__(self, other: object) -> bool:
        """Equal tables look up and train alike. Where their rows started from does not count."""
        return (
            isinstance(other, Table)
            and self._identity() == other._identity()
            and (self.optimizer, self.padding_idx, self.trainable)
            == (other.optimizer, other.padding_idx, other.trainable)
        )
