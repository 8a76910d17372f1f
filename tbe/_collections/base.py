"""What every collection of tables has: an engine, and ways to copy, save and show what it holds."""

import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

from jagged import Encoder, KeyedJaggedTensor
from jagged._arguments import ArrayLike
from jagged._storage.files import FilePath
from jagged.backend.devices import CPU, Device, follows_data, get_device
from jagged.backend.dtypes import Array
from jagged.pickling import PickledByName
from tbe._checkpoint.collection import save
from tbe._collections import display
from tbe._collections.encoding import Encoding
from tbe._engine.engine import Engine
from tbe._tables.initial import without_spent_init
from tbe._tables.quantized import Quantized
from tbe._tables.store import Contents, Settings, Store
from tbe._tables.table import Table


def _copied(contents: Contents, device: Device) -> Contents:
    return contents._replace(stores=[store.copy_to(device) for store in contents.stores])


class Collection(PickledByName):
    _pooled: bool

    def _start(self, contents: Contents, device: Device) -> None:
        self._engine, self._device = Engine(contents, device), device
        self._encoding = Encoding(self._engine)

    @classmethod
    def _around(cls, contents: Contents, device: Device) -> Self:
        """A collection around memory that exists already."""
        collection = cls.__new__(cls)
        collection._start(contents, device)
        return collection

    @property
    def tables(self) -> tuple[Table, ...]:
        """The descriptions, in declared order."""
        return tuple(store.table for store in self._engine.now.stores.values())

    @property
    def device(self) -> str:
        """Where the tables are: "cpu" or "cuda"."""
        return self._device.name

    def weights(self, table: str | Table) -> Array:
        """A live (rows, dim) view of a table."""
        return self._engine.now.store(table).weights.view()

    def encoder(self, table: str | Table) -> Encoder | None:
        """The live encoder of a table, or None for one whose ids are its rows."""
        return self._engine.now.store(table).encoder

    @follows_data
    def encode(
        self,
        data: object,
        *,
        features: Iterable[str] | None = None,
        admit: bool | Iterable[str] = False,
        weights: Mapping[str, object] | None = None,
    ) -> KeyedJaggedTensor:
        """A host batch of rows, from what `KeyedJaggedTensor.from_frame` takes or a batch of raw integers.

        It reads `features`, by default all that the tables need, and `weights` as `from_frame` does. Other
        columns are ignored. A batch keeps its weights and shared bags, and a shared bag's ids count once.

        `admit` is True, or the features whose ids an `IdMap` counts; leave out a history, which repeats its
        events. No id that is read is evicted. A row that gets a new owner is reset in every table of that
        map, which makes earlier batches stale: train on each before the next.

        >>> from jagged import IdMap
        >>> from tbe import EmbeddingBagCollection
        >>> bags = EmbeddingBagCollection([Table("user", 100, 8)], encoders={"user": IdMap(100)})
        >>> bags.encode({"user": ["ann", "bob", "ann"]}, admit=True).to_lists()
        {'user': [[1], [2], [1]]}
        >>> bags.encode({"user": ["bob", "cy"]}).to_lists()
        {'user': [[2], [0]]}
        """
        return self._encoding.encode(data, features, admit, weights)

    def bounds_errors(self) -> int:
        """How many ids outside their tables have been skipped, counted by each call that met them."""
        return self._engine.bounds.skipped()

    def _with(self, contents: Contents, device: Device) -> Self:
        other = self._around(contents, device)
        other._engine.bounds.take_over(self._engine.bounds, device is self._device)
        return other

    @follows_data
    def to(self, device: str) -> Self:
        """This collection on `device`: itself, or a copy that shares only the optimizers and encoders."""
        target = get_device(device)
        if target is self._device:
            return self
        return self._with(self._engine.read(functools.partial(_copied, device=target)), target)

    @follows_data
    def save(self, path: FilePath, *, arrays: Mapping[str, ArrayLike] | None = None) -> None:
        """Write one safetensors file for `tbe.load`. A file at `path` is replaced whole, or not at all.

        It holds the tables, their state and encoders, and your own `arrays`, for `tbe.load_arrays`.
        """
        self._encoding.warn_if_stale()
        self._engine.read(functools.partial(save, path=path, arrays=arrays))

    def __copy__(self) -> Self:
        return self._with(self._engine.read(functools.partial(_copied, device=self._device)), self._device)

    @follows_data
    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        def independent(store: Store) -> Store:
            own, optimizer, encoder = copy.deepcopy(
                (store.table.optimizer, store.optimizer, store.encoder), memo
            )
            table = dataclasses.replace(store.table, optimizer=own)
            return dataclasses.replace(
                store.copy_to(self._device), table=table, optimizer=optimizer, encoder=encoder
            )

        contents = self._engine.read(lambda now: now._replace(stores=list(map(independent, now.stores))))
        return self._with(contents, self._device)

    @follows_data
    def __getstate__(self) -> dict[str, object]:
        def snapshot(contents: Contents) -> Contents:
            """Pickle reads it after the lock is gone."""
            encoders = copy.deepcopy([store.encoder for store in contents.stores])
            stores = [
                dataclasses.replace(s.copy_to(CPU), encoder=e) for s, e in zip(contents.stores, encoders)
            ]
            return contents._replace(stores=stores)

        stores, _, settings, step, lags = self._engine.read(snapshot)
        plain = [
            {
                **vars(s),
                "table": without_spent_init(s.table),
                "packed": s.packed and dataclasses.astuple(s.packed),
            }
            for s in stores
        ]
        about = {"settings": dataclasses.asdict(settings), "step": step, "lags": dict(lags)}
        return {"stores": plain, "device": self.device, "skipped": self.bounds_errors(), **about}

    def __setstate__(self, state: dict[str, Any] | tuple[Any, ...]) -> None:
        if isinstance(state, tuple):  # from release 0.1.0
            stores, name, settings, step, bounds = state
            contents, skipped = Contents(stores, self._pooled, settings, step), bounds.skipped()
        else:
            stores = [
                Store(**{**s, "packed": s["packed"] and Quantized(*s["packed"])}) for s in state["stores"]
            ]
            contents = Contents(
                stores, self._pooled, Settings(**state["settings"]), state["step"], state["lags"]
            )
            name, skipped = state["device"], state["skipped"]
        device = get_device(name)
        self._start(_copied(contents, device), device)  # aligned again
        self._engine.bounds.add(skipped)

    def _repr_html_(self) -> str:
        now = self._engine.now
        return display.as_html(
            type(self).__name__, list(now.stores.values()), self.device, now.step, self._pooled
        )

    def __repr__(self) -> str:
        return display.as_text(type(self).__name__, list(self._engine.now.stores.values()), self.device)
