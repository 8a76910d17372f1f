"""The plan of tables on a GPU."""

import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jagged.backend.devices import Device
from jagged.backend.dtypes import INT64, Array
from jagged.backend.runtime.commit import Commit
from tbe._tables.fields import Bags
from tbe._tables.plan import Layout, Plan, Step
from tbe._tables.schema import Schema
from tbe._tables.store import Settings, Store
from tbe.cuda import forward, group, update
from tbe.cuda.group import Numbering, Runs


class CudaPlan(Plan[Runs]):
    def __init__(
        self, schema: Schema, stores: Mapping[str, Store], device: Device, settings: Settings,
        lags: Mapping[str, int],
    ) -> None:  # fmt: skip
        super().__init__(schema, stores, device, settings, lags)
        first_keys = [0, *itertools.accumulate(store.table.num_embeddings for store in self.stores)]
        self._numbering = Numbering(first_keys, device.put(np.array(first_keys, INT64)))
        widest = max((group.rows.row_bytes(group.shape.dim) for group in self.lookups), default=0)
        self._zeros = device.rows((widest,), np.uint8, zeroed=True)  # the row that a skipped id reads

    def pool_bags(self, layout: Layout, bags: Bags, out: Array) -> None:
        forward.lookup(self, layout, bags, out, self._zeros)

    def group_by_row(self, layout: Layout, bags: Bags) -> Runs:
        return group.group_by_row(self, self._numbering, layout, bags)

    def step_runs(self, commit: Commit, bags: Bags, runs: Runs, step: Step) -> None:
        update.add_step(commit, self, bags, runs, step)

    def renumber(self, runs: Runs, read: Callable[[Array | None], list[int]]) -> tuple[Runs, Sequence[Array]]:
        return group.renumber(self.device, runs, read)
