"""Which tables share a kernel call, and where each feature's bags and output lie."""

import abc
import itertools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np

from jagged.backend.devices import Device
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense, Format
from jagged.backend.rows import RowShape
from jagged.backend.runtime.commit import Commit
from jagged.backend.runtime.memory import CACHE_LINE
from optim._compiler.fusion import STATE, RowStep, describe_table, row_step
from optim._compiler.tracing import Program
from optim._step import Target, Written, spans_of
from tbe._tables.fields import FIRST_BAG, Bags
from tbe._tables.initial import table_seed
from tbe._tables.schema import Schema
from tbe._tables.store import Settings, Store
from tbe._tables.table import POOLINGS

_REMEMBERED = 32  # layouts, and parts, of a plan

Runs = TypeVar("Runs")  # a device's own record of a batch's ids, sorted by row


class Group(NamedTuple):
    """Neighbouring tables of the plan that one kernel call serves."""

    tables: range
    features: range
    shape: RowShape
    rows: Format
    maximum: bool


class Layout(NamedTuple):
    """A plan fitted to a batch's keys and batch sizes."""

    features: Array  # on the device: a row of `fields` for each output, in the plan's order
    samples: int  # the most bags in any feature
    size: int  # elements in the output
    starts: list[int]  # of each output, in declared order
    bags: list[int]


class GroupStep(NamedTuple):
    group: Group
    how: RowStep
    t: int
    numbers: tuple[np.float32, ...]  # the rule's run-time values
    gradient: Array  # the output's gradient; under max pooling, one row per id


class Step(NamedTuple):
    """What an update hands to a device's kernels."""

    groups: list[GroupStep]
    tables: Array  # where the rows to write are, as `Plan.describe` gives it
    limit: float | None  # max_gradient


class Plan(abc.ABC, Generic[Runs]):
    """A snapshot of where the tables of a schema lie. It never changes; when a table moves, it is replaced.

    Tables are ordered so that those of one kernel, and within them of one optimizer and `t`, are
    neighbours. Each device has a subclass, which adds its kernels.
    """

    def __init__(
        self, schema: Schema, stores: Mapping[str, Store], device: Device, settings: Settings,
        lags: Mapping[str, int],
    ) -> None:  # fmt: skip
        self.schema, self.device, self._made_from = schema, device, (stores, device, settings, lags)
        places: dict[str, list[int]] = {}  # of each table's outputs
        for place, output in enumerate(schema.outputs):
            places.setdefault(output.table.name, []).append(place)

        def lookup_kind(store: Store) -> Hashable:
            table = store.table
            return table.embedding_dim, str(table.dtype), store.packed, self._by_max(store)

        def update_kind(store: Store) -> Hashable:
            table = store.table
            return lookup_kind(store), table.trainable, id(store.optimizer), lags.get(table.name, 0)

        ranks: dict[Hashable, int] = {}
        self.stores = sorted(
            (stores[name] for name in places),
            key=lambda store: [
                ranks.setdefault(kind(store), len(ranks)) for kind in (lookup_kind, update_kind)
            ],
        )
        by_table = [places[store.table.name] for store in self.stores]
        self.order = list(itertools.chain(*by_table))  # the declared place of each of the plan's features
        self.first_features = [0, *itertools.accumulate(map(len, by_table))]
        self.lookups = self._groups(lookup_kind)
        self.updates = [g for g in self._groups(update_kind) if self.stores[g.tables[0]].table.trainable]
        self.copies = max(schema.features.values(), default=1)
        self.scaled = any(output.pooling != "sum" for output in schema.outputs)
        self.granule = math.gcd(*schema.dims)  # every row of an output starts at a multiple of it
        row_bytes = sum(store.weights.strides[0] for store in self.stores) // max(len(self.stores), 1)
        self.row_bytes = max(row_bytes, CACHE_LINE)  # what an id moves, on average
        self.read_only = [store for store in self.stores if store.table.trainable and store.read_only]
        self.written = Written(span for store in self.stores for span in spans_of(device, store.arrays))
        about = [(store, table_seed(settings.seed, store.table.name)) for store in self.stores]
        self.tables = self.describe(
            [describe_table(device, s.weights, s.state.values(), seed, s.origin) for s, seed in about]
        )
        self._stochastic, self._features = settings.stochastic_rounding, self._describe_features(by_table)
        self.no_weights, self.no_uses = device.xp.empty(0, np.float32), device.xp.empty(0, np.int64)
        # What has been worked out before. None of it can go stale.
        self._parts: dict[tuple[int, ...], Self] = {}
        self._layouts: dict[Hashable, Layout] = {}
        self._row_steps: dict[range, RowStep] = {}
        self._targets: dict[str, Target] = {}

    def describe(self, tables: list[list[int]]) -> Array:
        """`describe_table` rows as one array on the device."""
        width = max(map(len, tables), default=STATE)
        return self.device.put(np.array([table + [0] * (width - len(table)) for table in tables], np.int64))

    def _by_max(self, store: Store) -> bool:
        return self.schema.pooled and store.table.pooling == "max"

    def _groups(self, kind: Callable[[Store], Hashable]) -> list[Group]:
        groups, first, device = [], 0, self.device
        for _, members in itertools.groupby(self.stores, kind):
            stores = list(members)
            table, last = stores[0].table, first + len(stores)
            dim, addresses = table.embedding_dim, [device.address(store.weights) for store in stores]
            row_bytes = dim * stores[0].weights.itemsize
            rows: Format = stores[0].packed or Dense.on(device.name, str(table.dtype), row_bytes, *addresses)
            features = range(self.first_features[first], self.first_features[last])
            shape = RowShape.on(device.name, dim, rows.itemsize)
            groups.append(Group(range(first, last), features, shape, rows, self._by_max(stores[0])))
            first = last
        return groups

    def _describe_features(self, by_table: list[list[int]]) -> np.ndarray:
        """The `fields` that no batch changes."""
        rows = []
        for index, (store, places) in enumerate(zip(self.stores, by_table)):
            table, address = store.table, self.device.address(store.weights)
            padding = -1 if table.padding_idx is None else table.padding_idx
            about = index, address, table.num_embeddings, table.embedding_dim, padding
            for place in places:
                pooling = POOLINGS.index(self.schema.outputs[place].pooling)
                rows.append((*about, pooling, table.trainable, self.schema.copies[place], 0, 0, 0, 0))
        return np.array(rows, np.int64)

    def only(self, places: tuple[int, ...]) -> Self:
        """The plan for those of the schema's outputs."""
        if len(places) == len(self.schema.outputs):
            return self
        part = self._parts.get(places)
        if part is None:
            if len(self._parts) >= _REMEMBERED:
                self._parts.clear()
            part = self._parts[places] = type(self)(self.schema.only(places), *self._made_from)
        return part

    def layout(self, keys: tuple[str, ...], strides: tuple[int, ...], stacked: bool = False) -> Layout:
        """Outputs are column blocks of one matrix; or, if `stacked`, matrices that lie end to end."""
        layout = self._layouts.get((keys, strides, stacked))
        if layout is None:
            if len(self._layouts) >= _REMEMBERED:
                self._layouts.clear()
            layout = self._layouts[keys, strides, stacked] = self._fit(keys, strides, stacked)
        return layout

    def _fit(self, keys: tuple[str, ...], strides: tuple[int, ...], stacked: bool) -> Layout:
        schema, first_bags = self.schema, [0, *itertools.accumulate(strides)]
        by_feature = schema.positions(keys)
        positions = [by_feature[output.feature] for output in schema.outputs]
        bags = [strides[position] for position in positions]
        sizes = [count * dim for count, dim in zip(bags, schema.dims)] if stacked else schema.dims
        starts = [0, *itertools.accumulate(sizes)]
        features = self._features.copy()
        features[:, FIRST_BAG:] = [
            (first_bags[positions[i]], bags[i], starts[i], schema.dims[i] if stacked else schema.width)
            for i in self.order
        ]
        size = starts[-1] if stacked else schema.width * schema.samples(keys, strides)
        return Layout(self.device.put(features), max(bags), size, starts[:-1], bags)

    def format_of(self, array: Array) -> Dense:
        """How the rows in an output, or in its gradient, are aligned."""
        offsets = self.device.address(array), self.granule * array.itemsize
        return Dense.on(self.device.name, array.dtype.type.__name__, *offsets)

    def row_step(self, group: Group, program: Program) -> RowStep:
        """How to step the rows of `group`."""
        how = self._row_steps.get(group.tables)
        if how is None or (how.program is not program and how.program != program):
            stores = self.stores[group.tables.start : group.tables.stop]
            weights, state = [s.weights for s in stores], [a for s in stores for a in s.state.values()]
            how = row_step(self.device, weights, state, self._stochastic, program)
            self._row_steps[group.tables] = how
        return how

    def target(self, table: str) -> Target:
        """A table, for steps whose gradients are already summed."""
        if table not in self._targets:
            stores, _, settings, _ = self._made_from
            store, seed = stores[table], table_seed(settings.seed, table)
            self._targets[table] = Target(
                store.weights, store.arrays[1:], seed, store.origin, self._stochastic
            )
        return self._targets[table]

    # The stages of a lookup and of a step. `tbe.reference` has the same ones in plain NumPy.

    @abc.abstractmethod
    def pool_bags(self, layout: Layout, bags: Bags, out: Array) -> None:
        """Fill `out` with the pooled rows."""

    @abc.abstractmethod
    def group_by_row(self, layout: Layout, bags: Bags) -> Runs:
        """Check every id, pair it with the source of its gradient, and sort the pairs. It writes no table."""

    @abc.abstractmethod
    def step_runs(self, commit: Commit, bags: Bags, runs: Runs, step: Step) -> None:
        """Add to `commit` the kernels that sum each row's run of pairs, and step the row."""

    @abc.abstractmethod
    def renumber(self, runs: Runs, read: Callable[[Array | None], list[int]]) -> tuple[Runs, Sequence[Array]]:
        """Replace each row by its rank among its table's rows in the batch, and list those rows.

        `read` must be called once. It raises what the status holds, and brings integers to the host too.
        """
