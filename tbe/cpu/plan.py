"""The plan of tables on the CPU."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from jagged.backend.devices import Device
from jagged.backend.runtime.commit import Commit
from tbe._tables.fields import Bags
from tbe._tables.plan import Layout, Plan, Step
from tbe._tables.schema import Schema
from tbe._tables.store import Settings, Store
from tbe.cpu import forward, group, renumber, update
from tbe.cpu.group import Runs


class CpuPlan(Plan[Runs]):
    def __init__(
        self, schema: Schema, stores: Mapping[str, Store], device: Device, settings: Settings,
        lags: Mapping[str, int],
    ) -> None:  # fmt: skip
        super().__init__(schema, stores, device, settings, lags)
        self._first_features = np.array(self.first_features, np.int64)
        self._row_bits = max((s.table.num_embeddings - 1 for s in self.stores), default=0).bit_length()
        self._lookup_kernels: forward.Kernels = {}
        self._step_kernels: update.Kernels = {}

    def pool_bags(self, layout: Layout, bags: Bags, out: np.ndarray) -> None:
        forward.lookup(self, self._lookup_kernels, bags, out)

    def group_by_row(self, layout: Layout, bags: Bags) -> Runs:
        return group.group_by_row(self, self._first_features, self._row_bits, layout, bags)

    def step_runs(self, commit: Commit, bags: Bags, runs: Runs, step: Step) -> None:
        update.add_step(commit, self, self._step_kernels, runs, step)

    def renumber(
        self, runs: Runs, read: Callable[[np.ndarray | None], list[int]]
    ) -> tuple[Runs, Sequence[np.ndarray]]:
        read(None)
        return renumber.renumber(runs)
