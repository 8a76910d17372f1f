"""What every collection of tables has: memory on one device, and the settings of its calls."""

import copy
import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from jagged.backend.devices import CPU, Device, get_device
from jagged.backend.dtypes import Array, dtype_named
from jagged.backend.runtime.memory import format_bytes
from tbe import _html
from tbe._bounds import Bounds
from tbe._locks import WriteLock
from tbe._tables.plan import Plan
from tbe._tables.store import Store
from tbe._tables.table import Table


@dataclass(frozen=True)
class Settings:
    output_dtype: str = "float32"
    bounds_check: str = "raise"
    stochastic_rounding: bool = True
    seed: int = 0


class Collection:
    _pooled = True

    def _assemble(self, stores: Sequence[Store], device: Device, settings: Settings, step: int = 0) -> None:
        self._stores = {store.table.name: store for store in stores}
        self._settings, self._step = settings, step
        self._output_dtype = dtype_named(settings.output_dtype)
        self._bounds = Bounds(settings.bounds_check)
        self._plan = Plan(stores, device, self._pooled, settings.seed)
        self._writing = WriteLock()  # updates take turns, and copies wait for them

    @classmethod
    def _from_stores(cls, stores: Sequence[Store], device: Device, settings: Settings, step: int = 0) -> Self:
        """A collection around memory that exists already."""
        collection = cls.__new__(cls)
        collection._assemble(stores, device, settings, step)
        return collection

    def _store(self, table: str | Table) -> Store:
        name = table.name if isinstance(table, Table) else table
        if name not in self._stores:
            raise KeyError(f"there is no table {name!r}; the tables are {list(self._stores)}")
        return self._stores[name]

    @property
    def tables(self) -> tuple[Table, ...]:
        """The descriptions, in declared order."""
        return tuple(store.table for store in self._stores.values())

    @property
    def device(self) -> str:
        """Where the tables are: "cpu" or "cuda"."""
        return self._plan.device.name

    def weights(self, table: str | Table) -> Array:
        """A live (rows, dim) view of a table."""
        return self._store(table).weights.view()

    def bounds_errors(self) -> int:
        """How many ids lookups and updates have skipped for being outside their tables."""
        return self._bounds.skipped()

    def _copy_to(self, device: Device, stores: Sequence[Store]) -> Self:
        with self._writing():
            other = self._from_stores(
                [store.copy_to(device) for store in stores], device, self._settings, self._step
            )
        other._bounds = copy.copy(self._bounds)
        return other

    def to(self, device: str) -> Self:
        """This collection on `device`: itself, or a copy that shares only the optimizers' settings."""
        target = get_device(device)
        return self if target is self._plan.device else self._copy_to(target, list(self._stores.values()))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file for `tbe.load`. A file at `path` is replaced whole, or not at all."""
        from tbe._checkpoint.collection import save  # it imports every kind of collection

        save(self, path)

    def _portable_stores(self) -> list[Store]:
        """The stores without `init`, which is spent, and may be huge or impossible to pickle."""
        stores = self._stores.values()
        return [
            store
            if isinstance(store.table.init, str)
            else dataclasses.replace(store, table=dataclasses.replace(store.table, init="uniform"))
            for store in stores
        ]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        stores = []
        for store in self._stores.values():
            table = dataclasses.replace(store.table, optimizer=copy.deepcopy(store.table.optimizer, memo))
            stores.append(
                dataclasses.replace(store, table=table, optimizer=copy.deepcopy(store.optimizer, memo))
            )
        return self._copy_to(self._plan.device, stores)

    def __getstate__(self) -> tuple[Any, ...]:
        with self._writing():  # a snapshot, because pickle reads the arrays after the lock is gone
            stores = [store.copy_to(CPU) for store in self._portable_stores()]
            return stores, self.device, self._settings, self._step, self._bounds

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        stores, name, settings, step, bounds = state
        device = get_device(name)
        self._assemble([store.copy_to(device) for store in stores], device, settings, step)  # aligned again
        self._bounds = copy.copy(bounds)

    def _repr_html_(self) -> str:
        stores = list(self._stores.values())
        return _html.collection(type(self).__name__, stores, self.device, self._step, self._pooled)

    def __repr__(self) -> str:
        stores = list(self._stores.values())
        lines = [f"{type(self).__name__}({len(stores)} table(s) on {self.device}"]
        for store in stores[:12]:
            table, size = store.table, store.weights.nbytes + sum(a.nbytes for a in store.state.values())
            trained = "frozen" if store.optimizer is None else type(store.optimizer).__name__
            lines.append(
                f"  {table.name}: {table.num_embeddings:,} x {table.embedding_dim}, "
                f"features {list(table.features)}, {trained}, {format_bytes(size)}"
            )
        return "\n".join([*lines, *(["  ..."] if stores[12:] else []), ")"])
