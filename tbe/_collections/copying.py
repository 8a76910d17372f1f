"""How a collection is saved, moved, copied, pickled and shown."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from typing import Any, Self

from jagged._ids.id_map import ADMITTING
from jagged._storage.files import FilePath
from jagged.backend.devices import CPU, Device, follows_data, get_device
from jagged.pickling import PickledByName
from tbe._checkpoint.arrays import UserArrays, array_tensors
from tbe._checkpoint.collection import write
from tbe._checkpoint.contents import to_json
from tbe._collections import display
from tbe._collections.base import Tables
from tbe._tables.initial import without_spent_init
from tbe._tables.quantized import Quantized
from tbe._tables.store import Contents, Settings, Store, by_name


def _copied(contents: Contents, device: Device) -> Contents:
    return contents.with_stores(store.copy_to(device) for store in contents.stores.values())


class Copyable(Tables, PickledByName):
    def _copy(self, device: Device, memo: dict[int, object] | None = None) -> Self:
        """A copy on `device`. It shares the optimizers and encoders, unless `deepcopy` gives its `memo`."""

        def independent(store: Store) -> Store:
            own, optimizer, encoder = copy.deepcopy(
                (store.table.optimizer, store.optimizer, store.encoder), memo
            )
            table = dataclasses.replace(store.table, optimizer=own)
            return dataclasses.replace(store, table=table, optimizer=optimizer, encoder=encoder)

        def twin_of(contents: Contents) -> Self:
            contents = _copied(contents, device)
            if memo is not None:
                contents = contents.with_stores(map(independent, contents.stores.values()))
                contents.arrays = copy.deepcopy(contents.arrays, memo)
            return self._around(contents, device)

        twin = self._read(twin_of)
        twin._bounds.take_over(self._bounds)
        return twin

    @follows_data
    def to(self, device: str) -> Self:
        """This collection on `device`: itself, or a copy that shares only the optimizers and encoders."""
        target = get_device(device)
        return self if target is self._device else self._copy(target)

    @follows_data
    def save(self, path: FilePath, *, arrays: UserArrays | None = None) -> None:
        """Write one safetensors file for `tbe.load`. A file at `path` is replaced whole, or not at all.

        It holds the tables, their state and encoders, and your own `arrays` for `tbe.load_arrays`: arrays,
        `JaggedTensor`s and a dense optimizer's `State`. By default they are those of the file that this
        collection came from, if any.
        """
        given = None if arrays is None else array_tensors(arrays)

        def save_contents(contents: Contents) -> None:
            if given is not None:
                contents = dataclasses.replace(contents, arrays=given)
            record, extras = to_json(contents)
            admissions.close()
            write(path, contents, record, extras)

        # Until the IdMaps are read, no id may lose its row, or the new owner would be saved with old values.
        with self._lock, contextlib.ExitStack() as admissions:
            admissions.enter_context(ADMITTING)
            self._read(save_contents)

    @follows_data
    def __copy__(self) -> Self:
        return self._copy(self._device)

    @follows_data
    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self._copy(self._device, memo)

    @follows_data
    def __getstate__(self) -> dict[str, object]:
        # Pickle reads the encoders later, so their clocks go along to say what the rows have followed.
        contents, clocks = self._read(lambda now: (_copied(now, CPU), dict(self._clocks)))
        stores = [
            {
                **vars(s),
                "table": without_spent_init(s.table),
                "packed": s.packed and dataclasses.astuple(s.packed),
            }
            for s in contents.stores.values()
        ]
        return {
            "stores": stores,
            "device": self.device,
            "skipped": self.bounds_errors(),
            "settings": dataclasses.asdict(contents.settings),
            "step": contents.step,
            "lags": {name: contents.step - taken for name, taken in contents.steps_by_table.items()},
            "clocks": clocks,
        }

    def __setstate__(self, state: dict[str, Any] | tuple[Any, ...]) -> None:
        if isinstance(state, tuple):  # from release 0.1.0
            stores, name, settings, step, bounds = state
            contents = Contents(by_name(stores), self._pooled, settings, step)
            state = {"device": name, "skipped": bounds._skipped}
        else:
            stores = [
                Store(**{**s, "packed": s["packed"] and Quantized(*s["packed"])}) for s in state["stores"]
            ]
            taken = {name: state["step"] - lag for name, lag in state["lags"].items()}
            contents = Contents(
                by_name(stores), self._pooled, Settings(**state["settings"]), state["step"], taken
            )
        device = get_device(state["device"])
        self._start(_copied(contents, device), device)  # The copy aligns the rows again.
        self._clocks.update(state.get("clocks", {}))
        self._bounds.skipped = state["skipped"]

    def _repr_html_(self) -> str:
        stores = list(self._contents.stores.values())
        return display.as_html(type(self).__name__, stores, self.device, self._contents.step, self._pooled)

    def __repr__(self) -> str:
        return display.as_text(type(self).__name__, list(self._contents.stores.values()), self.device)
