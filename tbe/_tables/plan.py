"""Which tables share a kernel call, and where each feature's bags and output lie."""

import collections
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jagged.backend.devices import Device
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense, Format
from jagged.backend.rows import RowShape
from jagged.backend.runtime.memory import CACHE_LINE
from optim._compiler.fusion import STATE, describe_table
from tbe._tables import fields as _fields
from tbe._tables.initial import table_seed
from tbe._tables.store import Store
from tbe._tables.table import POOLINGS, Table

_REMEMBERED_LAYOUTS = 16


class Output(NamedTuple):
    """One feature looked up in one table."""

    key: str
    feature: str
    table: Table


def outputs_of(tables: Sequence[Table]) -> list[Output]:
    """In declared order. A feature that feeds several tables is keyed `feature@table`."""
    uses = collections.Counter(feature for table in tables for feature in table.features)
    outputs = [
        Output(f"{feature}@{table.name}" if uses[feature] > 1 else feature, feature, table)
        for table in tables
        for feature in table.features
    ]
    for key, count in collections.Counter(output.key for output in outputs).items():
        if count > 1:
            raise ValueError(f"two outputs would both be named {key!r}; rename a feature or a table")
    return outputs


class Group(NamedTuple):
    """Neighbouring tables of the plan that one kernel call serves."""

    tables: range
    features: range
    shape: RowShape
    rows: Format
    maximum: bool


class Layout(NamedTuple):
    """A plan fitted to a batch's keys and batch sizes."""

    features: np.ndarray  # rows of `_fields`, in the plan's order
    device_features: Array
    samples: int  # the most bags in any feature
    size: int  # elements in the output
    starts: list[int]  # of each output, in declared order
    bags: list[int]
    bag_spans: np.ndarray  # (2, features): each one's first bag, and the one after its last

    def output_format(self, device: Device, array: Array, group: Group) -> Dense:
        """How `group`'s blocks of the output, or of its gradient, are aligned."""
        steps = self.features[group.features.start : group.features.stop, _fields.START :]
        step = int(np.gcd.reduce(steps, axis=None)) * array.itemsize
        return Dense.on(device.name, array.dtype.name, device.address(array), step)


class Plan:
    """Tables are ordered so that those of one kernel, and within them of one optimizer, are neighbours."""

    def __init__(self, stores: Sequence[Store], device: Device, pooled: bool, seed: int) -> None:
        self.device, self.pooled = device, pooled
        self.outputs = outputs_of([store.table for store in stores])
        self.keys = tuple(output.key for output in self.outputs)
        self.dims = tuple(output.table.embedding_dim for output in self.outputs)
        self.width = sum(self.dims)

        ranks: dict[Hashable, int] = {}
        kinds = (self._lookup_kind, self._update_kind)
        self.stores = sorted(stores, key=lambda s: [ranks.setdefault(kind(s), len(ranks)) for kind in kinds])
        self.first_features = [0, *itertools.accumulate(len(store.table.features) for store in self.stores)]
        self.lookups = self._groups(self._lookup_kind)
        self.updates = [
            g for g in self._groups(self._update_kind) if self.stores[g.tables[0]].table.trainable
        ]
        self.pools_by_max = any(group.maximum for group in self.lookups)
        self.copies = max(collections.Counter(output.feature for output in self.outputs).values())
        mean_row_bytes = sum(store.weights.strides[0] for store in stores) // len(stores)
        self.row_bytes = max(mean_row_bytes, CACHE_LINE)  # what an id moves, on average

        self.tables = self.describe(
            [
                describe_table(device, s.weights, s.state.values(), table_seed(seed, s.table.name), s.origin)
                for s in self.stores
            ]
        )
        self.memo: dict[Hashable, Any] = {}  # what the device's kernels work out once per plan
        self._layouts: dict[Hashable, Layout] = {}

    def describe(self, tables: list[list[int]]) -> Array:
        """`describe_table` rows as one array on the device."""
        width = max(STATE, *map(len, tables))
        return self.device.put(np.array([table + [0] * (width - len(table)) for table in tables], np.int64))

    def _pooling(self, store: Store) -> int:
        return POOLINGS.index(store.table.pooling) if self.pooled else _fields.SUM

    def _lookup_kind(self, store: Store) -> Hashable:
        return store.table.embedding_dim, store.table.dtype, store.packed, self._pooling(store) == _fields.MAX

    def _update_kind(self, store: Store) -> Hashable:
        return self._lookup_kind(store), store.table.trainable, id(store.optimizer)

    def _groups(self, kind: Callable[[Store], Hashable]) -> list[Group]:
        groups, first, device = [], 0, self.device
        for _, members in itertools.groupby(self.stores, kind):
            stores = list(members)
            store, last = stores[0], first + len(stores)
            dim, addresses = store.table.embedding_dim, [device.address(s.weights) for s in stores]
            rows = store.packed or Dense.on(
                device.name, store.table.dtype, dim * store.weights.itemsize, *addresses
            )
            features = range(self.first_features[first], self.first_features[last])
            shape = RowShape.on(device.name, dim, rows.itemsize)
            groups.append(
                Group(range(first, last), features, shape, rows, self._pooling(store) == _fields.MAX)
            )
            first = last
        return groups

    def positions(self, keys: tuple[str, ...]) -> dict[str, int]:
        """Where each feature that the tables need is among a batch's keys."""
        last = {key: position for position, key in enumerate(keys)}
        for _, feature, table in self.outputs:
            if feature not in last:
                raise KeyError(
                    f"table {table.name!r} needs the feature {feature!r}; the batch has {list(keys)}"
                )
        return {output.feature: last[output.feature] for output in self.outputs}

    def layout(self, keys: tuple[str, ...], strides: tuple[int, ...]) -> Layout:
        layout = self._layouts.get((keys, strides))
        if layout is None:
            if len(self._layouts) >= _REMEMBERED_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[keys, strides] = self._fit(keys, strides)
        return layout

    def _fit(self, keys: tuple[str, ...], strides: tuple[int, ...]) -> Layout:
        positions, first_bags = self.positions(keys), [0, *itertools.accumulate(strides)]
        bags = [strides[positions[output.feature]] for output in self.outputs]
        if self.pooled and len(set(bags)) > 1:
            sizes = {feature: strides[position] for feature, position in positions.items()}
            raise ValueError(
                f"a pooled lookup needs one batch size, or inverse_indices; the features have {sizes}"
            )
        # Pooled outputs are column blocks of one matrix. Unpooled ones are matrices, end to end.
        sizes_of_blocks = self.dims if self.pooled else [n * dim for n, dim in zip(bags, self.dims)]
        starts = [0, *itertools.accumulate(sizes_of_blocks)]
        declared = {(output.feature, output.table.name): i for i, output in enumerate(self.outputs)}

        rows, copies = [], collections.Counter[str]()
        for index, store in enumerate(self.stores):
            table = store.table
            padding = -1 if table.padding_idx is None else table.padding_idx
            about_table = (index, self.device.address(store.weights), table.num_embeddings, padding)
            stride = self.width if self.pooled else table.embedding_dim
            for feature in table.features:
                i = declared[feature, table.name]
                about_bags = (copies[feature], first_bags[positions[feature]], bags[i], starts[i], stride)
                rows.append((*about_table, self._pooling(store), table.trainable, *about_bags))
                copies[feature] += 1
        features = np.array(rows, np.int64)
        size = self.width * bags[0] if self.pooled else starts[-1]
        spans = features[:, _fields.FIRST_BAG : _fields.BAGS + 1].T.cumsum(0)
        return Layout(features, self.device.put(features), max(bags), size, starts[:-1], bags, spans)
