"""Plain records of what a collection holds."""

import dataclasses
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
from numpy.typing import DTypeLike

from jagged import Encoder, IdMap
from jagged._storage.blocks import copy_rows
from jagged.backend.devices import CPU, Device, device_of
from jagged.backend.dtypes import Array, row_dtype_name
from optim import Optimizer
from optim._compiler.state import zero_state
from tbe._tables.initial import starts_at_zero
from tbe._tables.quantized import Quantized
from tbe._tables.schema import listed
from tbe._tables.table import Table, checked_bool

BoundsCheck = Literal["raise", "warn", "ignore"]


def fresh_state(
    table: Table, optimizer: Optimizer | None, shape: tuple[int, ...], device: Device
) -> dict[str, Array]:
    """For a table, or a shard, of that shape."""
    return {} if optimizer is None else zero_state(optimizer.state, shape, device, starts_at_zero(table))


def _copy_to(array: Array, device: Device, sparse: bool) -> Array:
    copy = device.rows(array.shape, array.dtype, zeroed=True, sparse=sparse)
    device.call(copy_rows, array, copy)
    return copy


@dataclass(frozen=True)
class Store:
    """A table together with its memory. Kernels keep the arrays' addresses, so they are never replaced."""

    table: Table
    weights: Array  # C-contiguous, one row per id
    optimizer: Optimizer | None = None  # None for a table that is not trained
    state: dict[str, Array] = field(default_factory=dict)  # in the order of optimizer.state
    packed: Quantized | None = None  # how to read rows that are not plain `table.dtype`
    origin: tuple[int, int] = (0, 0)  # where a shard lies in its whole table
    encoder: Encoder | None = None  # from raw ids to these rows
    # A batch is marked with the token of its encoder. These are the tokens of the table's earlier ones:
    outgrown_encoders: frozenset[int] = frozenset()  # their ids have kept their rows
    retired_encoders: frozenset[int] = frozenset()  # their ids have moved, so their batches are stale
    encoder_token: int | None = None  # of the encoder, as it was when it got these rows

    def __post_init__(self) -> None:
        if self.encoder is not None and self.encoder_token is None:
            object.__setattr__(self, "encoder_token", self.encoder._token)

    def require_own_encoder(self) -> None:
        """Loading a PyTorch checkpoint overwrites an encoder, which other collections may share."""
        if self.encoder is not None and self.encoder._token != self.encoder_token:
            raise ValueError(
                f"the encoder of table {self.table.name!r} has been overwritten by another model's "
                "load_state_dict, so its ids no longer match these rows; build this collection again"
            )

    @property
    def arrays(self) -> tuple[Array, ...]:
        return self.weights, *self.state.values()

    @property
    def read_only(self) -> bool:
        return device_of(self.weights) is CPU and not all(array.flags.writeable for array in self.arrays)

    def require_writable(self) -> None:
        if self.read_only:
            raise ValueError(
                f"table {self.table.name!r} is read-only; load it with mmap_mode='c' or None to train"
            )

    def with_encoder(self, encoder: Encoder, renumbered: bool) -> "Store":
        """The same memory under another encoder. `renumbered` says whether it gives old ids other rows."""
        outgrown = self.outgrown_encoders
        retired = self.retired_encoders
        if self.encoder is not None:
            outgrown |= {self.encoder._token}
        # A map that has evicted can say which of its batches are stale, but its successor cannot.
        if renumbered or (isinstance(self.encoder, IdMap) and self.encoder.evicted):
            retired |= outgrown
            outgrown = frozenset()
        retired -= {encoder._token}
        return dataclasses.replace(
            self,
            encoder=encoder,
            encoder_token=encoder._token,
            outgrown_encoders=outgrown,
            retired_encoders=retired,
        )

    def copy_to(self, device: Device) -> "Store":
        """A copy of the rows and their state. The optimizer is shared."""
        sparse = starts_at_zero(self.table)
        state = {name: _copy_to(array, device, sparse) for name, array in self.state.items()}
        return dataclasses.replace(self, weights=_copy_to(self.weights, device, sparse), state=state)


@dataclass(frozen=True)
class Settings:
    output_dtype: str = "float32"
    bounds_check: BoundsCheck = "raise"
    stochastic_rounding: bool = True
    seed: int = 0
    check_finite: bool = False  # what a stored collection that does not say was made with


def checked_settings(
    output_dtype: DTypeLike,
    bounds_check: BoundsCheck,
    stochastic_rounding: bool,
    seed: int | None,
    check_finite: bool = False,
) -> Settings:
    if bounds_check not in get_args(BoundsCheck):
        raise ValueError(f"bounds_check must be 'raise', 'warn' or 'ignore', got {bounds_check!r}")
    if seed is not None and (not hasattr(seed, "__index__") or np.ndim(seed)):
        raise TypeError(f"seed must be an integer or None, got {seed!r}")
    return Settings(
        row_dtype_name(output_dtype, "output_dtype"),
        bounds_check,
        checked_bool(stochastic_rounding, "stochastic_rounding"),
        secrets.randbits(63) if seed is None else seed.__index__(),
        checked_bool(check_finite, "check_finite"),
    )


@dataclass
class Contents:
    """All that a collection holds. A checkpoint, a pickle and a copy are made from this."""

    stores: dict[str, Store]  # by table name, in declared order
    pooled: bool
    settings: Settings
    step: int = 0
    # How many steps each table's optimizer has taken. A table that is left out has taken all of them.
    steps_by_table: dict[str, int] = field(default_factory=dict)
    arrays: Mapping[str, Array] = field(default_factory=dict)  # the user's own, if they came in a file

    def __post_init__(self) -> None:
        self.steps_by_table = {name: self.steps_by_table.get(name, self.step) for name in self.stores}

    def store(self, table: str | Table) -> Store:
        name = table.name if isinstance(table, Table) else table
        if name not in self.stores:
            raise KeyError(f"there is no table {name!r}; the tables are {listed(self.stores)}")
        return self.stores[name]

    def with_stores(self, stores: Iterable[Store]) -> "Contents":
        """New contents around those stores, with the settings and step counts of these."""
        return dataclasses.replace(self, stores=by_name(stores))


def by_name(stores: Iterable[Store]) -> dict[str, Store]:
    return {store.table.name: store for store in stores}
