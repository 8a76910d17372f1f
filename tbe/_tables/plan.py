"""Which tables share a kernel call, and where each feature's bags and output lie."""

import bisect
import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import INT64, Array
from jagged.backend.formats import Dense, Format
from jagged.backend.rows import RowShape
from jagged.backend.runtime.memory import CACHE_LINE
from optim._compiler.fusion import STATE, RuleSpec, describe_table, rule_spec
from optim._compiler.tracing import Program, trace
from optim._step import Target
from tbe._tables.fields import FIRST_BAG, Step
from tbe._tables.initial import table_seed
from tbe._tables.schema import Schema
from tbe._tables.store import Settings, Store
from tbe._tables.table import POOLINGS

_REMEMBERED_LAYOUTS = 32
_ZERO = np.float32(0)


class Group(NamedTuple):
    """Neighbouring tables of the plan that one kernel call serves."""

    tables: range
    features: range
    shape: RowShape
    rows: Format
    maximum: bool  # whether they pool by max


class Layout(NamedTuple):
    """A plan fitted to a batch's keys and batch sizes."""

    features: Array  # on the device: a row of `fields` for each output, in the plan's order
    samples: int  # the most bags in any feature
    size: int  # elements in the output
    starts: list[int]  # of each output, in declared order
    num_bags: list[int]  # likewise


class StepKind(NamedTuple):
    """All that a step's kernel is compiled for."""

    spec: RuleSpec
    gradients: Dense
    clamped: bool  # whether there is a `max_gradient`


class Plan:
    """Where the tables of a schema lie. It never changes; when a table moves, a new plan is made.

    Tables are ordered so that those of one kernel, and within them of one optimizer, are neighbours.
    """

    def __init__(
        self, schema: Schema, stores: Mapping[str, Store], device: Device, settings: Settings
    ) -> None:
        self.schema = schema
        self.device = device
        self.settings = settings
        outputs_of: dict[str, list[int]] = {}
        for place, output in enumerate(schema.outputs):
            outputs_of.setdefault(output.table.name, []).append(place)

        first_seen: dict[Hashable, int] = {}

        def rank(store: Store) -> list[int]:
            kinds = self._lookup_kind(store), self._update_kind(store)
            return [first_seen.setdefault(kind, len(first_seen)) for kind in kinds]

        self.stores = sorted((stores[name] for name in outputs_of), key=rank)
        self.names = [store.table.name for store in self.stores]
        self.trained = [store.table.name for store in self.stores if store.optimizer is not None]
        self.read_only = [store for store in self.stores if store.optimizer is not None and store.read_only]
        # The features whose ids may be raw, or stale.
        self.encoded = [
            (o.feature, s) for o in schema.outputs if (s := stores[o.table.name]).encoder is not None
        ]

        # The plan's features are the outputs, table by table. `order` has the declared place of each.
        self.order = [place for name in self.names for place in outputs_of[name]]
        self.first_features = np.cumsum([0, *(len(outputs_of[name]) for name in self.names)], dtype=INT64)
        self.lookups = self._groups(self._lookup_kind)
        self.updates = [
            g for g in self._groups(self._update_kind) if self.stores[g.tables[0]].table.trainable
        ]

        self.copies = max(schema.features.values(), default=1)  # the most tables that one feature feeds
        self.scaled = any(output.pooling != "sum" for output in schema.outputs)
        self.granule = math.gcd(*schema.dims)  # every row of an output starts at a multiple of it
        row_bytes = sum(store.weights.strides[0] for store in self.stores) // max(len(self.stores), 1)
        self.row_bytes = max(row_bytes, CACHE_LINE)  # what an id moves, on average
        self.row_bits = max((store.table.num_embeddings - 1 for store in self.stores), default=0).bit_length()

        self.tables = self.describe([self._describe_table(store) for store in self.stores])
        self.no_floats = device.xp.empty(0, np.float32)
        self.no_integers = device.xp.empty(0, INT64)
        self._features = self._describe_features(outputs_of)
        arrays = [array for store in self.stores for array in store.arrays if array.size]
        self._spans = sorted((device.address(a), device.address(a) + a.nbytes) for a in arrays)

        # These remember what has been worked out before. None of it can go stale.
        self.cache: dict[Hashable, Any] = {}  # for the kernels' own use
        self._layouts: dict[Hashable, Layout] = {}
        self._formats: dict[Hashable, Dense] = {}
        self._specs: dict[range, RuleSpec] = {}
        self._targets: dict[str, Target] = {}

    def _by_max(self, store: Store) -> bool:
        return self.schema.pooled and store.table.pooling == "max"

    def _lookup_kind(self, store: Store) -> Hashable:
        return store.table.embedding_dim, str(store.table.dtype), store.packed, self._by_max(store)

    def _update_kind(self, store: Store) -> Hashable:
        return self._lookup_kind(store), store.table.trainable, id(store.optimizer)

    def _groups(self, kind: Callable[[Store], Hashable]) -> list[Group]:
        groups = []
        first = 0
        for _, members in itertools.groupby(self.stores, kind):
            stores = list(members)
            end = first + len(stores)
            table = stores[0].table
            row_bytes = table.embedding_dim * stores[0].weights.itemsize
            addresses = [self.device.address(store.weights) for store in stores]
            rows: Format = stores[0].packed or Dense.on(
                self.device.name, str(table.dtype), row_bytes, *addresses
            )
            features = range(self.first_features[first], self.first_features[end])
            shape = RowShape.on(self.device.name, table.embedding_dim, rows.itemsize)
            groups.append(Group(range(first, end), features, shape, rows, self._by_max(stores[0])))
            first = end
        return groups

    def _describe_table(self, store: Store) -> list[int]:
        seed = table_seed(self.settings.seed, store.table.name)
        return describe_table(self.device, store.weights, store.state.values(), seed, store.origin)

    def describe(self, tables: list[list[int]]) -> Array:
        """Put rows of `describe_table` on the device, as one array."""
        width = max(map(len, tables), default=STATE)
        return self.device.put(np.array([table + [0] * (width - len(table)) for table in tables], INT64))

    def _describe_features(self, outputs_of: dict[str, list[int]]) -> np.ndarray:
        """Fill in the `fields` that no batch changes."""
        rows = []
        for index, store in enumerate(self.stores):
            table = store.table
            padding = -1 if table.padding_idx is None else table.padding_idx
            about = (
                index,
                self.device.address(store.weights),
                table.num_embeddings,
                table.embedding_dim,
                padding,
            )
            for place in outputs_of[table.name]:
                pooling = POOLINGS.index(self.schema.outputs[place].pooling)
                rows.append((*about, pooling, table.trainable, self.schema.copies[place], 0, 0, 0, 0))
        return np.array(rows, INT64)

    def layout(self, keys: tuple[str, ...], strides: tuple[int, ...], stacked: bool = False) -> Layout:
        """Outputs are column blocks of one matrix; or, if `stacked`, matrices that lie end to end."""
        layout = self._layouts.get((keys, strides, stacked))
        if layout is None:
            if len(self._layouts) >= _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[keys, strides, stacked] = self._fit(keys, strides, stacked)
        return layout

    def _fit(self, keys: tuple[str, ...], strides: tuple[int, ...], stacked: bool) -> Layout:
        schema = self.schema
        first_bags = [0, *itertools.accumulate(strides)]
        by_feature = schema.positions(keys)
        positions = [by_feature[output.feature] for output in schema.outputs]
        num_bags = [strides[position] for position in positions]
        sizes = [count * dim for count, dim in zip(num_bags, schema.dims)] if stacked else schema.dims
        starts = [0, *itertools.accumulate(sizes)]
        features = self._features.copy()
        features[:, FIRST_BAG:] = [
            (first_bags[positions[i]], num_bags[i], starts[i], schema.dims[i] if stacked else schema.width)
            for i in self.order
        ]
        size = starts[-1] if stacked else schema.width * schema.samples(keys, strides)
        return Layout(self.device.put(features), max(num_bags), size, starts[:-1], num_bags)

    def format_of(self, array: Array) -> Dense:
        """How the rows in an output, or in its gradient, are stored and aligned."""
        key = array.dtype, 0 if self.device is CPU else self.device.address(array) % 16
        if key not in self._formats:
            offsets = key[1], self.granule * array.itemsize
            self._formats[key] = Dense.on(self.device.name, array.dtype.type.__name__, *offsets)
        return self._formats[key]

    def copy_if_aliased(self, gradient: Array) -> Array:
        """Copy a gradient that lies in a table, since later rows would read what earlier ones wrote."""
        start = self.device.address(gradient)
        starting_before = bisect.bisect(self._spans, (start + gradient.nbytes,))
        aliased = starting_before and self._spans[starting_before - 1][1] > start
        return gradient.copy() if aliased else gradient

    def steps(
        self, gradients: list[Array], max_gradient: float | None, steps_by_table: Mapping[str, int]
    ) -> list[tuple[StepKind, Step]]:
        """Trace each group's optimizer, and describe the kernel calls that apply it.

        `gradients` has an array for each of `updates`. The caller must keep them alive.
        """
        steps = []
        limit = _ZERO if max_gradient is None else np.float32(max_gradient)
        for group, gradient in zip(self.updates, gradients):
            first = group.tables.start
            optimizer = self.stores[first].optimizer
            assert optimizer is not None
            source = self.gradient_format(group, gradient)
            # A kernel call has one `t`, so tables that have taken different numbers of steps need several.
            counts = map(steps_by_table.__getitem__, self.names[first : group.tables.stop])
            for count, alike in itertools.groupby(counts):
                end = first + len(list(alike))
                program, numbers = trace(optimizer, count + 1, group.shape.dim)
                kind = StepKind(self._spec(group, program), source, max_gradient is not None)
                step = Step(first, end, self.tables, count + 1, numbers, self.device.address(gradient), limit)
                steps.append((kind, step))
                first = end
        return steps

    def gradient_format(self, group: Group, gradient: Array) -> Dense:
        """Under max pooling the gradient is a new array, with a row for each id."""
        if group.maximum:
            return Dense.on(self.device.name, "float32", 4 * group.shape.dim)
        return self.format_of(gradient)

    def _spec(self, group: Group, program: Program) -> RuleSpec:
        spec = self._specs.get(group.tables)
        if spec is None or (spec.program is not program and spec.program != program):
            stores = self.stores[group.tables.start : group.tables.stop]
            weights = [store.weights for store in stores]
            state = [array for store in stores for array in store.state.values()]
            spec = rule_spec(self.device, weights, state, self.settings.stochastic_rounding, program)
            self._specs[group.tables] = spec
        return spec

    def target(self, store: Store) -> Target:
        """One of the plan's tables, ready for steps whose gradients are already summed."""
        name = store.table.name
        if name not in self._targets:
            seed = table_seed(self.settings.seed, name)
            stochastic = self.settings.stochastic_rounding
            self._targets[name] = Target(store.weights, store.arrays[1:], seed, store.origin, stochastic)
        return self._targets[name]
