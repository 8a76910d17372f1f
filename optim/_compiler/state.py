"""The shapes of optimizer state."""

from __future__ import annotations

import enum
import pkgutil
import threading
from collections.abc import Mapping
from typing import Any

from jagged._containers.printing import abridged
from jagged.backend.devices import Device
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.runtime.locks import fork_safe_lock
from jagged.pickling import PickledByName


class StateKind(enum.StrEnum):
    """How much state a row keeps: one float32, or one for each element."""

    PER_ROW = "per_row"
    PER_ELEMENT = "per_element"

    def shape(self, *shape: int) -> tuple[int, ...]:
        """That of the state for an array of `shape`, whose last axis is the row."""
        return shape[:-1] if self is StateKind.PER_ROW else shape

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return pkgutil.resolve_name, (f"optim:{self.name}",)


PER_ROW = StateKind.PER_ROW
PER_ELEMENT = StateKind.PER_ELEMENT
_NOT_COPIED = ("_prepared", "_device", "_lock")


class State(PickledByName, dict[str, Any]):
    """What `Optimizer.init` returns: arrays by name, or for a dict of parameters a `State` by name."""

    step = 0  # the count of steps so far
    _prepared: object = None  # what `apply` worked out about the arrays
    _device: Device | None = None  # the CPU if the last step ran there, which saves searching for a GPU

    @property
    def _lock(self) -> threading.RLock:
        """Steps take turns, and a fork waits for them."""
        return vars(self).get("_lock") or vars(self).setdefault("_lock", fork_safe_lock())

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}

    def __repr__(self) -> str:
        names = list(self)
        items = abridged(len(names), lambda i: f"{names[i]!r}: {self[names[i]]!r}", 10)
        return f"{{{', '.join(items)}}}"


def zero_state(
    layout: Mapping[str, StateKind], shape: tuple[int, ...], device: Device, sparse: bool = False
) -> dict[str, Array]:
    """Fresh float32 state. On the host it takes memory only as rows are updated."""
    return {
        name: device.rows(kind.shape(*shape), FLOAT32, zeroed=True, sparse=sparse)
        for name, kind in layout.items()
    }
