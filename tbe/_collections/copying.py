"""How a collection is saved, moved, copied, pickled and shown."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any, Self

from jagged._ids.id_map import ADMITTING
from jagged._storage.files import FilePath
from jagged.backend.devices import CPU, Device, follows_data, get_device
from jagged.pickling import PickledByName, collection_state
from tbe._checkpoint.arrays import UserArrays, array_tensors, replace_kept
from tbe._checkpoint.collection import write
from tbe._checkpoint.contents import describe, restore, to_json
from tbe._collections import display
from tbe._collections.base import Tables
from tbe._tables.store import Contents, Store

_PICKLED = ("weights", "state", "outgrown_encoders", "retired_encoders")  # the rest of a store is described


def _copied(contents: Contents, device: Device) -> Contents:
    return contents.with_stores(store.copy_to(device) for store in contents.stores.values())


def _independent(store: Store, memo: dict[int, object]) -> Store:
    """The same memory, with copies of the optimizer and the encoder."""
    table = dataclasses.replace(store.table, optimizer=copy.deepcopy(store.table.optimizer, memo))
    optimizer = copy.deepcopy(store.optimizer, memo)
    encoder = copy.deepcopy(store.encoder, memo)
    return dataclasses.replace(store, table=table, optimizer=optimizer, encoder=encoder)


class Copyable(Tables, PickledByName):
    def _snapshot(self, device: Device) -> tuple[Contents, dict[str, int]]:
        """A copy of the tables on `device`, and by table the evictions that the copied rows have followed.

        The IdMaps are shared, or copied later, so they may have evicted more ids by then.
        """

        def copy_contents(contents: Contents) -> tuple[Contents, dict[str, int]]:
            return _copied(contents, device), {name: clock for name, (_, clock) in self._clocks.items()}

        return self._read(copy_contents)

    def _set_clocks(self, clocks: dict[str, int]) -> None:
        for name, clock in clocks.items():
            self._clocks[name] = self._clocks[name][0], clock

    def _copy(self, device: Device, memo: dict[int, object] | None = None) -> Self:
        """A copy on `device`. It shares the optimizers and encoders, unless `deepcopy` gives its `memo`."""
        contents, clocks = self._snapshot(device)
        if memo is not None:
            contents = contents.with_stores(_independent(store, memo) for store in contents.stores.values())
            contents.arrays = copy.deepcopy(contents.arrays, memo)
        twin = self._around(contents, device)
        twin._set_clocks(clocks)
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
        collection came from, if any, or the last that replaced them.
        """
        given = None if arrays is None else array_tensors(arrays)

        def save_contents(contents: Contents) -> None:
            if given is not None:
                contents = dataclasses.replace(contents, arrays=given)
            # The rows must be right for the IdMaps as they are saved, even if another thread is admitting.
            with self._queue, self._ordering, ADMITTING:
                self._reset_evicted_rows()
                record, extras = to_json(contents)
            write(path, contents, record, extras)
            if given is not None:
                replace_kept(self._contents, given)

        self._read(save_contents)

    @follows_data
    def __copy__(self) -> Self:
        return self._copy(self._device)

    @follows_data
    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self._copy(self._device, memo)

    @follows_data
    def __getstate__(self) -> dict[str, object]:
        """What `save` writes, with optimizers and encoders as objects; and what only a process needs."""
        contents, clocks = self._snapshot(CPU)
        return {
            "collection": describe(contents),
            "stores": [
                {field: getattr(store, field) for field in _PICKLED} for store in contents.stores.values()
            ],
            "arrays": contents.arrays,
            "device": self.device,
            "skipped": self.bounds_errors(),
            "clocks": clocks,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = collection_state(state, self._pooled)
        contents = restore(state["collection"])
        pairs = zip(contents.stores.values(), state["stores"], strict=True)
        contents = contents.with_stores(dataclasses.replace(store, **fields) for store, fields in pairs)
        contents.arrays = state["arrays"]
        device = get_device(state["device"])
        self._start(_copied(contents, device), device)  # The copy aligns the rows again.
        self._set_clocks(state["clocks"])
        self._bounds.skipped = state["skipped"]

    def _repr_html_(self) -> str:
        stores = list(self._contents.stores.values())
        return display.as_html(type(self).__name__, stores, self.device, self._contents.step, self._pooled)

    def __repr__(self) -> str:
        return display.as_text(type(self).__name__, list(self._contents.stores.values()), self.device)
