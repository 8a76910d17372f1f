"""The description of one embedding table."""

from __future__ import annotations

import collections
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from jagged._arguments import ArrayLike, checked_integer
from jagged._containers.printing import abridged
from jagged.backend.devices import CPU, Device, device_of, native
from jagged.backend.dtypes import MAX_DIM, is_real, row_dtype_name
from jagged.pickling import PickledByName
from optim import Optimizer

Pooling = Literal["sum", "mean", "max"]
Init = Literal["uniform", "normal", "zeros"]
InitFunction = Callable[[np.random.Generator, tuple[int, int]], ArrayLike]
POOLINGS: tuple[Pooling, ...] = get_args(Pooling)
MAX_ROWS = 2**48


def checked_bool(value: object, name: str) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be a bool, got {value!r}")
    return bool(value)


def repeats(names: Sequence[str]) -> str:
    """For a message about names that are too few, or not all different."""
    return (
        "but {!r} comes {} times".format(*collections.Counter(names).most_common(1)[0]) if names else "got []"
    )


def check_optimizer(optimizer: object, owner: str) -> None:
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"{owner}: optimizer must be an instance of optim.Optimizer, such as SGD(), "
            f"got {optimizer!r:.500}"
        )


@dataclass(frozen=True, eq=False)
class Table(PickledByName):
    """What a table is, without its memory. It is immutable, and can serve several collections.

    - `features`: the batch keys that it looks up, which share its rows and state; by default its own
      name. A dict, such as `{"history": "mean", "item": "sum"}`, gives each its own pooling.
    - `pooling`: "sum", "mean" or "max". Where the features pool differently, it is a dict by feature.
      Within a table, max does not mix with the others.
    - `dtype`: "float32", "float16" or "bfloat16". Sums and optimizer state are float32 regardless.
    - `init`: "uniform", within +-`init_scale`; "normal", of that deviation; "zeros", which takes memory
      only for the 4 KiB pages that are trained, and so does without the speed of huge pages; an array,
      which each collection copies; or `f(rng, shape)`, which is called once for each block of rows.
    - `init_scale`: by default sqrt(1 / rows).
    - `optimizer`: overrides the collection's.
    - `padding_idx`: an id that is left out of pools, counts and gradients. Negative ones count from the end.
    - `trainable`: a frozen table has no optimizer, state or gradient.

    Rows are drawn in blocks of `2**18 // dim`, each seeded by the collection's seed, the table's name and
    the block's number. A table therefore starts the same on any device and under any sharding.

    >>> Table("items", num_embeddings=1000, embedding_dim=16, features=["clicked", "bought"]).features
    ('clicked', 'bought')
    """

    name: str
    num_embeddings: int
    embedding_dim: int
    _: KW_ONLY
    features: Sequence[str] | Mapping[str, Pooling] = None  # type: ignore[assignment]
    pooling: Pooling | Mapping[str, Pooling] = "sum"
    dtype: DTypeLike = "float32"
    init: Init | ArrayLike | InitFunction = field(default="uniform", repr=False)
    init_scale: float | None = field(default=None, repr=False)
    optimizer: Optimizer | None = None
    padding_idx: int | None = None
    trainable: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a table's name must be a string, got {self.name!r}")
        if not self.name:
            raise ValueError("a table's name must not be empty")
        owner = f"table {self.name!r}"
        rows = self._integer("num_embeddings", 1, MAX_ROWS)
        self._integer("embedding_dim", 1, MAX_DIM)
        if self.padding_idx is not None:
            self._set("padding_idx", self._integer("padding_idx", -rows, rows - 1) % rows)
        self._set_features(owner)
        self._set("dtype", row_dtype_name(self.dtype, f"{owner}: dtype"))
        self._set("init", self._checked_init(owner))
        self._set("init_scale", self._checked_scale(owner))
        self._set("trainable", checked_bool(self.trainable, f"{owner}: trainable"))
        check_optimizer(self.optimizer, owner)

    def pooling_of(self, feature: str) -> Pooling:
        """How this table pools one of its features."""
        return self.pooling if isinstance(self.pooling, str) else self.pooling[feature]

    @property
    def _device(self) -> Device:
        return device_of(self.init)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _integer(self, name: str, low: int, high: int) -> int:
        value = checked_integer(
            getattr(self, name), f"table {self.name!r}: {name}", low, high, allow_bool=False
        )
        self._set(name, value)
        return value

    def _set_features(self, owner: str) -> None:
        features = self._checked_features(owner)
        if not isinstance(self.pooling, Mapping) and self.pooling not in POOLINGS:
            raise ValueError(f"{owner}: pooling must be one of {POOLINGS}, got {self.pooling!r}")
        given = self.features if isinstance(self.features, Mapping) else self.pooling
        poolings = {}
        for name in features:
            pooling = given.get(name) if isinstance(given, Mapping) else given
            if not isinstance(pooling, str) or pooling not in POOLINGS:
                raise ValueError(
                    f"{owner}: the pooling of {name!r} must be one of {POOLINGS}, got {pooling!r}; "
                    "give `features` as a dict from each feature to its pooling"
                )
            poolings[name] = pooling
        kinds = set(poolings.values())
        if len(kinds) > 1 and "max" in kinds:
            raise ValueError(
                f"{owner}: max pooling does not mix with others, got {poolings!r:.500}; use two tables"
            )
        self._set("features", features)
        self._set("pooling", poolings if len(kinds) > 1 else kinds.pop())

    def _checked_scale(self, owner: str) -> float | None:
        scale = self.init_scale
        if scale is None:
            return None
        if isinstance(scale, bool) or not isinstance(scale, numbers.Real):
            raise TypeError(f"{owner}: init_scale must be a number or None, got {scale!r}")
        if not 0 <= float(scale) < 1e37:
            raise ValueError(f"{owner}: init_scale must be finite and at least 0, got {scale}")
        return float(scale)

    def _checked_features(self, owner: str) -> tuple[str, ...]:
        if isinstance(self.features, set | frozenset):  # the output's columns would move from run to run
            raise TypeError(f"{owner}: features must be a list, because a set has no order")
        features = (self.name,) if self.features is None else tuple(self.features)
        if isinstance(self.features, str) or not all(isinstance(feature, str) for feature in features):
            raise TypeError(f"{owner}: features must be a list of strings, got {self.features!r:.500}")
        if not features or len(set(features)) < len(features):
            raise ValueError(f"{owner}: features must be one or more different names, {repeats(features)}")
        return features

    def _checked_init(self, owner: str) -> object:
        init = self.init
        shape = self.num_embeddings, self.embedding_dim
        if isinstance(init, str):
            if init not in get_args(Init):
                raise ValueError(
                    f"{owner}: init must be one of {get_args(Init)}, an array or a function, got {init!r}"
                )
        elif not callable(init):
            init = np.asarray(init) if device_of(init) is CPU else native(init)
            if not is_real(init.dtype):
                raise TypeError(f"{owner}: init must hold real numbers, got {init.dtype}")
            if init.shape != shape:
                raise ValueError(f"{owner}: init must have shape {shape}, got {init.shape}")
        return init

    def __repr__(self) -> str:
        shown = {f.name: repr(getattr(self, f.name)) for f in fields(self) if f.repr}
        if len(names := list(self.features)) > 1:
            shown["features"] = f"({', '.join(abridged(len(names), lambda i: repr(names[i]), 10))})"
        if isinstance(self.pooling, Mapping):
            pairs = abridged(len(names), lambda i: f"{names[i]!r}: {self.pooling_of(names[i])!r}", 10)
            shown["pooling"] = f"{{{', '.join(pairs)}}}"
        return f"{type(self).__name__}({', '.join(f'{name}={text}' for name, text in shown.items())})"

    def _identity(self) -> tuple[object, ...]:
        poolings = tuple(map(self.pooling_of, self.features))
        return self.name, self.num_embeddings, self.embedding_dim, self.features, poolings, self.dtype

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "features": {feature: self.pooling_of(feature) for feature in self.features}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._set_features(f"table {self.name!r}")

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
