"""A table together with its memory."""

import dataclasses
from dataclasses import dataclass, field

from jagged.backend.devices import CPU, Device, device_of, to_host
from jagged.backend.dtypes import Array
from jagged.backend.formats import Format
from optim import Optimizer
from tbe._tables.table import Table


def _copy_to(array: Array, device: Device) -> Array:
    if device is not CPU:
        return device.put(to_host(array))
    out = device.rows(array.shape, array.dtype, zeroed=True)
    step = max(1, (16 << 20) * len(array) // max(array.nbytes, 1))
    for start in range(0, len(array), step):
        block = to_host(array[start : start + step])
        if block.view("u1").any():  # pages of zeros stay untouched, and so cost nothing
            out[start : start + step] = block
    return out


@dataclass(frozen=True)
class Store:
    """Kernels keep the addresses of these arrays, so a store's arrays are never replaced."""

    table: Table
    weights: Array  # C-contiguous, one row per id
    optimizer: Optimizer | None = None  # None for a table that is not trained
    state: dict[str, Array] = field(default_factory=dict)  # in the order of optimizer.state
    packed: Format | None = None  # how to read rows that are not plain `table.dtype`
    origin: tuple[int, int] = (0, 0)  # where a shard lies in its whole table

    @property
    def read_only(self) -> bool:
        arrays = (self.weights, *self.state.values())
        return device_of(self.weights) is CPU and not all(array.flags.writeable for array in arrays)

    def copy_to(self, device: Device) -> "Store":
        """A copy of the rows and their state. The optimizer is shared."""
        state = {name: _copy_to(array, device) for name, array in self.state.items()}
        return dataclasses.replace(self, weights=_copy_to(self.weights, device), state=state)
