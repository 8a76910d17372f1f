"""The shapes of optimizer state."""

import enum
from collections.abc import Mapping

from jagged.backend.devices import Device
from jagged.backend.dtypes import FLOAT32, Array


class StateKind(enum.StrEnum):
    PER_ROW = "per_row"
    PER_ELEMENT = "per_element"

    def shape(self, rows: int, dim: int) -> tuple[int, ...]:
        return (rows,) if self is StateKind.PER_ROW else (rows, dim)


PER_ROW = StateKind.PER_ROW
PER_ELEMENT = StateKind.PER_ELEMENT


class State(dict[str, Array]):
    """What `Optimizer.init` returns: the state arrays by name, and the count of steps so far."""

    step = 0


def zero_state(layout: Mapping[str, StateKind], rows: int, dim: int, device: Device) -> dict[str, Array]:
    """Fresh float32 state. On the host it takes memory only as rows are updated."""
    return {name: device.rows(kind.shape(rows, dim), FLOAT32, zeroed=True) for name, kind in layout.items()}
