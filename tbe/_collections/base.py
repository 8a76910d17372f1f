"""What every collection has: its contents, lookups in them, and the rule that changes take turns."""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, Self, TypeVar, overload

import numpy as np

from jagged import Encoder, IdMap, JaggedTensor, KeyedJaggedTensor, KeyedTensor
from jagged._arguments import ArrayLike
from jagged._containers.jagged_tensor import trusted_jagged_tensor
from jagged._containers.keyed_jagged_tensor import BatchLike
from jagged._containers.keyed_tensor import trusted_keyed_tensor
from jagged._ids.id_map import ADMITTING
from jagged.backend.devices import CPU, Device, follows_data, move
from jagged.backend.dtypes import FLOAT32, Array, dtype_named
from jagged.backend.runtime.locks import fork_safe_lock
from jagged.backend.runtime.signals import signals_held
from tbe import cpu, cuda
from tbe._calls import per_id, sharing
from tbe._calls.batch import checked_batch, kernel_batch, output_layout
from tbe._calls.bounds import Bounds
from tbe._calls.gradient import GradientLike, flat_gradient, outputs_named
from tbe._collections import ranking
from tbe._tables.editing import prepare_reset
from tbe._tables.fields import KernelBatch
from tbe._tables.plan import Plan
from tbe._tables.schema import Schema
from tbe._tables.store import Contents, Store
from tbe._tables.table import Table

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")
Holder = TypeVar("Holder", bound="Tables")

_REMEMBERED_PLANS = 32


class Watcher(Protocol):
    """Shares the tables' memory, as PyTorch's parameters do."""

    def follow(self) -> None:
        """Point each parameter at its table's current memory, or the table at the parameter's."""

    def forget(self, table: str, rows: np.ndarray) -> None:
        """These rows, ascending, start afresh: drop any gradient that waits for them."""


def takes_turns(
    method: Callable[Concatenate[Holder, Arguments], Result],
) -> Callable[Concatenate[Holder, Arguments], Result]:
    """Run a method that changes the tables while no other change, save or copy is under way.

    The method does all that can fail first, and then writes inside `signals_held`.
    """

    @functools.wraps(method)
    def call(self: Holder, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        if watcher := self._watcher():
            watcher.follow()
        plans = self._plans
        with self._lock:
            if self._busy.locked():  # This thread holds the lock already, so we are in a signal handler.
                raise RuntimeError(
                    "a signal handler cannot change a collection that is being stepped or saved"
                )
            with self._busy, self._queue, self._ordering:
                if self._evicting_calls != IdMap._evicting_calls:
                    self._reset_evicted_rows()
                result = method(self, *arguments, **options)
        if watcher and self._plans is not plans:
            watcher.follow()
        return result

    return call


class Tables:
    """Holds a collection's `Contents` on one device, and plans the kernel calls on them."""

    _pooled: bool

    def _start(self, contents: Contents, device: Device) -> None:
        self._contents = contents
        self._device = device
        self._kernels: ModuleType = cpu if device is CPU else cuda
        self._output_dtype = dtype_named(contents.settings.output_dtype)
        self._plans: dict[tuple[int, ...] | None, Plan] = {}  # by the outputs that they serve
        self._watcher: Callable[[], Watcher | None] = lambda: None  # or a weak reference to one
        self._lock = fork_safe_lock()
        self._busy = threading.Lock()
        # On a GPU, calls queue their work one at a time, each after the last one's on whatever stream.
        self._ordering = device.ordering()
        self._bounds = Bounds(contents.settings.bounds_check, device, self._ordering)
        self._queue: contextlib.AbstractContextManager[Any] = (
            contextlib.nullcontext() if device is CPU else self._bounds.queue
        )
        self._clocks: dict[str, tuple[IdMap, int]] = {}  # by table: the evictions that its rows have followed
        self._evicting_calls = -1  # `IdMap._evicting_calls`, when the clocks were last found right
        for store in contents.stores.values():
            self._note_clock(store)
        device.call(self._order_streams)

    @classmethod
    def _around(cls, contents: Contents, device: Device) -> Self:
        """A collection around memory that exists already."""
        collection = cls.__new__(cls)
        collection._start(contents, device)
        return collection

    @property
    def tables(self) -> tuple[Table, ...]:
        """The descriptions, in declared order."""
        return tuple(store.table for store in self._contents.stores.values())

    @property
    def device(self) -> str:
        """Where the tables are: "cpu" or "cuda"."""
        return self._device.name

    def weights(self, table: str | Table) -> Array:
        """A live (rows, dim) view of a table."""
        self._catch_up()
        return self._contents.store(table).weights.view()

    def encoder(self, table: str | Table) -> Encoder | None:
        """The live encoder of a table, or None for one whose ids are its rows."""
        return self._contents.store(table).encoder

    def bounds_errors(self) -> int:
        """How many ids outside their tables have been skipped, counted by each call that met them."""
        self._bounds.report(wait=True)
        return self._bounds.skipped

    @follows_data
    def top_k(
        self,
        table: str | Table,
        queries: ArrayLike,
        k: int,
        *,
        bias: ArrayLike | None = None,
        exclude: JaggedTensor | ArrayLike | None = None,
        allow: ArrayLike | None = None,
        among: JaggedTensor | ArrayLike | None = None,
        metric: Literal["dot", "cosine"] = "dot",
    ) -> tuple[Array, Array]:
        """`jagged.top_k` over a table as it is stored, with no float copy: the best scores, and their rows.

        It never returns the unknown row, a row that no id has, or the padding row.
        """
        if watcher := self._watcher():
            watcher.follow()
        self._catch_up()
        with self._queue, self._ordering:
            store = self._contents.store(table)
            store.require_own_encoder()
            return ranking.top_k(
                store, queries, k, bias=bias, exclude=exclude, allow=allow, among=among, metric=metric
            )

    def _plan(self, outputs: tuple[int, ...] | None = None) -> Plan:
        """The plan for those of the outputs, or for all. It is made when it is first needed."""
        plans = self._plans  # If another thread replaces a table meanwhile, it discards this dict.
        plan = plans.get(outputs)
        if plan is None:
            contents = self._contents
            stores = dict(contents.stores)
            if outputs is None:
                schema = Schema.of([store.table for store in stores.values()], contents.pooled)
            else:
                schema = self._plan().schema.only(outputs)
            if len(plans) >= _REMEMBERED_PLANS:
                plans.clear()
            plan = plans[outputs] = self._device.call(Plan, schema, stores, self._device, contents.settings)
        return plan

    def _plan_of_features(self, features: Iterable[str] | None) -> Plan:
        plan = self._plan()
        return plan if features is None else self._plan(plan.schema.places_of_features(features))

    def _plan_of_gradient(self, grad: GradientLike, name: str = "grad") -> Plan:
        plan = self._plan()
        outputs = outputs_named(plan.schema, grad, name)
        return plan if outputs is None or len(outputs) == len(plan.schema.keys) else self._plan(outputs)

    def _replace_store(self, store: Store) -> None:
        """Put a table's new memory or description in place. The caller has its turn, and holds signals."""
        old = self._contents.stores[store.table.name]
        self._device.hold(old, self._plans)  # A GPU may still be working on them.
        self._contents.stores[store.table.name] = store
        self._plans = {}
        if store.encoder is not old.encoder:
            self._note_clock(store)

    def _order_streams(self) -> None:
        with self._queue, self._ordering:
            pass

    def _read(self, reader: Callable[[Contents], Result]) -> Result:
        """Call `reader` while nothing changes the tables. Lookups go on."""
        if watcher := self._watcher():
            watcher.follow()
        with self._lock:
            self._catch_up()
            for store in self._contents.stores.values():
                store.require_own_encoder()
            # A signal handler may save in the middle of another call, since no write is ever under way then.
            with contextlib.nullcontext() if self._busy.locked() else self._busy:
                self._device.call(self._order_streams)  # The reader waits for earlier steps,
                result = reader(self._contents)
                self._device.call(self._order_streams)  # and later steps wait for its copies.
                return result

    # An IdMap may evict ids behind the collection's back: directly, or through another collection.

    def _note_clock(self, store: Store) -> None:
        """Take a table's rows to be right for its encoder as that is now."""
        if isinstance(store.encoder, IdMap):
            self._clocks[store.table.name] = store.encoder, store.encoder.evicted
        else:
            self._clocks.pop(store.table.name, None)

    def _catch_up(self) -> None:
        """Before the tables are read, reset the rows that have changed owner."""
        evicting_calls = IdMap._evicting_calls
        if self._evicting_calls == evicting_calls:
            return
        if any(id_map.evicted != clock for id_map, clock in list(self._clocks.values())):
            self._device.call(takes_turns(Tables._reset_evicted_rows), self)
        else:
            self._evicting_calls = evicting_calls

    def _reset_evicted_rows(self) -> None:
        evicting_calls = IdMap._evicting_calls
        for name, (id_map, clock) in self._clocks.items():
            if id_map.evicted == clock:
                continue
            store = self._contents.stores[name]
            if store.packed is not None or store.read_only:
                raise ValueError(
                    f"the IdMap of table {name!r} has given rows to new ids, but the table is quantized or "
                    "read-only, so they cannot be reset; load it again, and admit ids only where you train"
                )
            with ADMITTING:
                rows = id_map._rows_changed_since(clock)
                reset = prepare_reset(self._plan(), store, rows, self._contents.step)
                with signals_held():
                    reset()
                    self._note_clock(store)
                    self._forget_gradients(name, rows)
        self._evicting_calls = evicting_calls

    def _forget_gradients(self, table: str, rows: np.ndarray) -> None:
        if len(rows) and (watcher := self._watcher()):
            watcher.forget(table, rows)

    def _look_up(self, plan: Plan, batch: KeyedJaggedTensor, arrays: KernelBatch, out: Array) -> Array:
        """Fill `out` with the pooled rows. `arrays` is the batch as kernels read it."""
        if batch._inverse is None:
            self._kernels.pool_bags(plan, arrays, out)
        else:
            pooled = self._device.rows((arrays.size,), FLOAT32)
            self._kernels.pool_bags(plan, arrays, pooled)
            sharing.copy_to_samples(plan, arrays, output_layout(plan, batch), pooled, out)
        return out

    def _dot_rows(
        self, plan: Plan, batch: KeyedJaggedTensor, rows: GradientLike, name: str, weighted: bool
    ) -> Array:
        """Dot each id's row with its sample's part of `rows`, which is shaped like the output."""
        arrays = kernel_batch(plan, batch, weighted=weighted)
        layout = output_layout(plan, batch)
        flat = flat_gradient(plan.schema, self._device, layout.num_bags, rows, name)
        if batch._inverse is not None:
            flat = sharing.sum_over_samples(plan, arrays, layout, flat, None)
        products = per_id.dot_rows(plan, arrays, flat)
        self._bounds.after_lookup(arrays.status, plan.schema, batch)
        return products


class PooledLookups(Tables):
    _pooled = True

    @follows_data
    def __call__(self, batch: BatchLike, *, features: Iterable[str] | None = None) -> KeyedTensor:
        """One row per sample: each feature's pooled bag, side by side in declared order.

        A feature that feeds two tables is keyed `feature@table`. Keys that no table reads are ignored.
        With `features`, only those are looked up, and the batch needs no others.
        """
        self._catch_up()
        with self._queue, self._ordering:
            plan = self._plan_of_features(features)
            batch = checked_batch(plan, batch)
            arrays = kernel_batch(plan, batch)
            samples = arrays.samples if batch._inverse is None else batch._samples
            out = self._device.rows((samples, plan.schema.width), self._output_dtype)
            self._look_up(plan, batch, arrays, out)
            self._bounds.after_lookup(arrays.status, plan.schema, batch)
        return trusted_keyed_tensor(plan.schema.keys, plan.schema.dims, out, self._device)

    @overload
    def scores(self, batch: BatchLike, queries: Mapping[str, ArrayLike]) -> dict[str, Array]: ...

    @overload
    def scores(self, batch: BatchLike, queries: ArrayLike | KeyedTensor) -> Array: ...

    @follows_data
    def scores(self, batch: BatchLike, queries: GradientLike) -> Array | dict[str, Array]:
        """One float32 per id: its row, dotted with its sample's query.

        A dict of `(samples, dim)` queries by output gives a dict of flat scores. An array shaped like the
        pooled output gives one score for each of `batch.values()`: the sum over the tables that its feature
        feeds, or 0 if none. The features must pool by sum, and samples must not share their bags.
        Padding scores 0, and weights play no part. No row is copied out.
        """
        by_key = isinstance(queries, Mapping)
        self._catch_up()
        with self._queue, self._ordering:
            plan = self._plan_of_gradient(queries, "queries")
            batch = checked_batch(plan, batch, every_key=not by_key)
            positions = plan.schema.positions(batch._keys)
            for _, feature, table, pooling in plan.schema.outputs:
                if pooling != "sum":
                    raise ValueError(
                        f"scores needs features that pool by sum, but "
                        f"{feature!r} of table {table.name!r} pools by {pooling}"
                    )
                if sharing.repeats_bags(batch, positions[feature]):
                    raise ValueError(
                        f"samples share the bags of {feature!r}, so an id there has several scores; "
                        "pass batch.expand()"
                    )
            products = self._dot_rows(plan, batch, queries, "queries", weighted=False)
            if not by_key:
                return per_id.sum_over_tables(plan, batch, products)
            offsets = batch.offset_per_key()
            return {
                key: products[copy, offsets[positions[feature]] : offsets[positions[feature] + 1]]
                for (key, feature, _, _), copy in zip(plan.schema.outputs, plan.schema.copies)
            }


class UnpooledLookups(Tables):
    _pooled = False

    @follows_data
    def __call__(self, batch: BatchLike, *, features: Iterable[str] | None = None) -> dict[str, JaggedTensor]:
        """For each feature, or each of `features`, one row per id, in the bags of the batch."""
        self._catch_up()
        with self._queue, self._ordering:
            plan = self._plan_of_features(features)
            batch = checked_batch(plan, batch)
            arrays = kernel_batch(plan, batch)
            out = self._look_up(plan, batch, arrays, self._device.rows((arrays.size,), self._output_dtype))
            self._bounds.after_lookup(arrays.status, plan.schema, batch)

        layout = output_layout(plan, batch)
        lengths = move(batch.lengths(), self._device)
        positions = plan.schema.positions(batch._keys)
        first_bags = [0, *itertools.accumulate(batch._strides)]
        found = {}
        for (key, feature, table, _), start, count in zip(
            plan.schema.outputs, layout.starts, layout.num_bags
        ):
            rows = out[start : start + count * table.embedding_dim].reshape(count, table.embedding_dim)
            own_lengths = lengths[first_bags[positions[feature]] : first_bags[positions[feature] + 1]]
            found[key] = trusted_jagged_tensor(self._device, rows, own_lengths, batch._fault)
        return found
