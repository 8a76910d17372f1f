"""Lookups and steps, for any collection: check once, then run the kernels of the plan's device."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from jagged import JaggedTensor, KeyedTensor
from jagged._containers.keyed_tensor import trusted_keyed_tensor
from jagged._containers.view import BatchLike, key_offsets, trusted_jagged_tensor, view_of
from jagged.backend.caller import warn
from jagged.backend.devices import CPU, Device, move
from jagged.backend.dtypes import FLOAT32, Array, dtype_named
from jagged.backend.runtime.commit import Commit
from jagged.backend.runtime.device import NO_CONTEXT
from jagged.backend.runtime.locks import WriteLock
from optim import SparseGradient
from optim._compiler.fusion import describe_table, row_step
from optim._compiler.tracing import overwriting, trace
from optim._sparse_gradient import check_fits, trusted_gradient
from tbe._engine import per_id, sharing
from tbe._engine.bounds import Bounds
from tbe._engine.calls import (
    AnyPlan,
    Call,
    GradientLike,
    checked_limit,
    flat_gradient,
    outputs_named,
    prepare,
    require_finite,
)
from tbe._tables.plan import GroupStep, Step
from tbe._tables.schema import Schema, listed
from tbe._tables.store import Contents, Settings, Store
from tbe._tables.table import Table
from tbe.cpu.plan import CpuPlan
from tbe.cuda.plan import CudaPlan

Result = TypeVar("Result")
Context = contextlib.AbstractContextManager[object]
Finish = Callable[[Commit], None]  # runs a commit; ranks first agree on it


class Snapshot(NamedTuple):
    """All that changes about an engine, apart from the values in its arrays. It is replaced whole."""

    stores: Mapping[str, Store]  # in declared order
    plan: AnyPlan
    step: int
    lags: Mapping[str, int]

    def t(self, table: str) -> int:
        """What the table's rule is told at the next step."""
        return self.step + 1 - self.lags.get(table, 0)

    def store(self, table: str | Table) -> Store:
        name = table.name if isinstance(table, Table) else table
        if name not in self.stores:
            raise KeyError(f"there is no table {name!r}; the tables are {listed(self.stores)}")
        return self.stores[name]


class Watcher(Protocol):
    """Shares the tables' memory, as PyTorch's parameters do."""

    def follow(self) -> None:
        """Agree again on where the tables are."""

    def forget(self, table: str, rows: np.ndarray) -> None:
        """These rows, ascending, start afresh: drop any gradient that waits for them."""


def _in_order(queue: Context, order: Context, function: Callable[..., Result], *arguments: object) -> Result:
    with queue, order:
        return function(*arguments)


class Engine:
    """Owns a collection's tables, plan, bounds, step counts and lock. Callers make its device current."""

    def __init__(self, contents: Contents, device: Device) -> None:
        self.device, self.pooled, self.settings = device, contents.pooled, contents.settings
        self.lock = WriteLock()  # changes take turns, and copies wait for them
        self._in_progress = threading.Lock()  # so that a signal handler cannot start one inside another
        # On a GPU, calls queue their work one at a time, each after the last one's on whatever stream.
        queue = threading.RLock()
        self._queue: Context = NO_CONTEXT if device is CPU else queue
        self._order = device.ordering()
        self._in_order = functools.partial(device.call, _in_order, self._queue, self._order)
        self.bounds = Bounds(self.settings.bounds_check, queue, self._in_order)
        self._output_dtype = dtype_named(self.settings.output_dtype)
        self.watcher: Callable[[], Watcher | None] = lambda: None  # or a weak reference to one
        self.now = self._in_order(self.snapshot, contents.stores, contents.step, contents.lags)

    def snapshot(
        self, stores: Iterable[Store], step: int, lags: Mapping[str, int], settings: Settings | None = None
    ) -> Snapshot:
        by_name = {store.table.name: store for store in stores}
        lags = {name: n for name, n in lags.items() if n}
        schema = Schema.of([store.table for store in by_name.values()], self.pooled)
        kind = CpuPlan if self.device is CPU else CudaPlan
        plan = kind(schema, by_name, self.device, settings or self.settings, lags)
        return Snapshot(by_name, plan, step, lags)

    def read(self, reader: Callable[[Contents], Result]) -> Result:
        """Call `reader` while nothing changes the tables. Lookups go on."""
        if watcher := self.watcher():
            watcher.follow()
        with self.lock(), contextlib.nullcontext() if self._in_progress.locked() else self._in_progress:
            now = self._in_order(lambda: self.now)
            stores = list(now.stores.values())
            result = reader(Contents(stores, self.pooled, self.settings, now.step, now.lags))
            return self._in_order(lambda: result)  # so that later steps wait for the reader's copies

    def change(
        self, prepare_writes: Callable[[Snapshot, Commit], Snapshot], finish: Finish = Commit.run
    ) -> None:
        """The one way in which tables change: prepare, check, then a commit that nothing can cut.

        `prepare_writes` does all that can fail, adds its writes to the commit, and returns what follows.
        """
        if watcher := self.watcher():
            watcher.follow()
        with self.lock():
            if self._in_progress.locked():
                raise RuntimeError(
                    "a signal handler cannot change a collection that is being stepped or saved"
                )
            with self._in_progress, self._queue, self._order:
                before, commit = self.now, Commit()
                after = prepare_writes(before, commit)
                commit.add(setattr, self, "now", after)
                finish(commit)
                if after.plan is not before.plan:
                    self.device.hold(before)
        if watcher and after.stores is not before.stores:
            watcher.follow()

    # Lookups

    def _look_up(
        self, batch: BatchLike, features: Iterable[str] | None, dtype: np.dtype, out: Array | None = None
    ) -> tuple[Call, Array]:
        with self._queue, self._order:
            plan = self.now.plan
            plan = plan if features is None else plan.only(plan.schema.places_of_features(features))
            _, _, layout, bags, shared = call = prepare(plan, batch)
            if out is None:
                samples = (shared.layout if shared else layout).samples
                out = self.device.rows((samples, plan.schema.width) if self.pooled else (layout.size,), dtype)
            pooled = out if shared is None else self.device.rows((layout.size,), FLOAT32)
            plan.pool_bags(layout, bags, pooled)
            if shared is not None:
                sharing.spread(plan, layout, shared, pooled, out)
            self.bounds.settle(call)
        return call, out

    def pool(
        self, batch: BatchLike, features: Iterable[str] | None = None, dtype: np.dtype | None = None,
        out: Array | None = None,
    ) -> KeyedTensor:  # fmt: skip
        call, out = self._look_up(batch, features, self._output_dtype if dtype is None else dtype, out)
        return trusted_keyed_tensor(call.plan.schema.keys, call.plan.schema.dims, out)

    def gather(self, batch: BatchLike, features: Iterable[str] | None = None) -> dict[str, JaggedTensor]:
        """An unpooled lookup."""
        (plan, source, layout, _, _), out = self._look_up(batch, features, self._output_dtype)
        view, lengths = view_of(source), move(source.lengths(), self.device)
        positions, first_bags = plan.schema.positions(view.keys), np.cumsum([0, *view.strides]).tolist()
        found = {}
        for (key, feature, table, _), start, count in zip(plan.schema.outputs, layout.starts, layout.bags):
            rows = out[start : start + count * table.embedding_dim].reshape(count, table.embedding_dim)
            own = lengths[first_bags[positions[feature]] : first_bags[positions[feature] + 1]]
            found[key] = trusted_jagged_tensor(self.device, rows, own, view.fault)
        return found

    # Gradients

    def _backward(
        self, plan: AnyPlan, batch: BatchLike, grad: GradientLike, limit: float | None = None,
        name: str = "grad", *, every_key: bool = False, weighted: bool = True, finite: bool = False,
    ) -> tuple[Call, Array, float | None]:  # fmt: skip
        """The call, the gradient of each of its stored bags, and the limit that is still to be applied."""
        places = outputs_named(plan.schema, grad, name)
        plan = plan if places is None else plan.only(places)
        call = prepare(plan, batch, every_key=every_key, weighted=weighted)
        layout = call.layout if call.sharing is None else call.sharing.layout
        gradient = flat_gradient(plan.schema, self.device, layout.bags, grad, name)
        if finite:
            require_finite(self.device, {name: gradient, "the batch's weights": call.bags.weights})
        if call.sharing is None:
            return call, gradient, limit
        return call, sharing.gather(plan, call.layout, call.sharing, gradient, limit), None

    def weight_gradients(self, batch: BatchLike, grad: GradientLike) -> Array:
        with self._queue, self._order:
            call, gradient, _ = self._backward(self.now.plan, batch, grad, every_key=True)
            if call.source.weights_or_none() is None:
                raise ValueError("the batch has no per-sample weights to take a gradient for")
            products = per_id.dot_rows(call, gradient)
            self.bounds.settle(call)
            return per_id.sum_over_tables(call, products)

    def scores(self, batch: BatchLike, queries: GradientLike) -> Array | dict[str, Array]:
        by_key = isinstance(queries, Mapping)
        with self._queue, self._order:
            call, flat, _ = self._backward(
                self.now.plan, batch, queries, name="queries", every_key=not by_key, weighted=False
            )
            schema, view = call.plan.schema, view_of(call.source)
            positions = schema.positions(view.keys)
            for _, feature, table, pooling in schema.outputs:
                if pooling != "sum":
                    raise ValueError(
                        f"scores needs features that pool by sum, but "
                        f"{feature!r} of table {table.name!r} pools by {pooling}"
                    )
                if sharing.repeats_bags(view, positions[feature]):
                    warn(
                        f"samples share the bags of {feature!r}, so an id's score is the sum over them; "
                        "use batch.expand()"
                    )
            products = per_id.dot_rows(call, flat)
            self.bounds.settle(call)
            if not by_key:
                return per_id.sum_over_tables(call, products)
            offsets, found = key_offsets(call.source), {}
            for (key, feature, _, _), copy in zip(schema.outputs, schema.copies):
                found[key] = products[copy, offsets[positions[feature]] : offsets[positions[feature] + 1]]
            return found

    def gradients(
        self, batch: BatchLike, grad: GradientLike, max_gradient: float | None,
        new_rows: Callable[[tuple[int, int]], Array] | None = None,
    ) -> dict[str, SparseGradient]:  # fmt: skip
        """A step whose tables hold only the batch's rows, and whose rule keeps the gradient."""
        device, keep, limit = self.device, overwriting(), checked_limit(max_gradient)
        new_rows = new_rows or functools.partial(device.rows, dtype=FLOAT32)
        with self._queue, self._order:
            finite = self.settings.check_finite
            call, gradient, limit = self._backward(self.now.plan, batch, grad, limit, finite=finite)
            plan, sources = call.plan, per_id.gradient_sources(call, gradient)
            runs = plan.group_by_row(call.layout, call.bags)
            runs, rows = plan.renumber(runs, functools.partial(self.bounds.settle, call))
            sums = [new_rows((len(r), s.table.embedding_dim)) for r, s in zip(rows, plan.stores)]
            groups, commit = [], Commit()
            for group, source in zip(plan.updates, sources):
                how = row_step(device, sums[group.tables.start : group.tables.stop], [], False, keep.program)
                groups.append(GroupStep(group, how, 0, keep.numbers, source))
            tables = plan.describe([describe_table(device, array, ()) for array in sums])
            plan.step_runs(commit, call.bags, runs, Step(groups, tables, limit))
            commit.run()
        found = {store.table.name: pair for store, pair in zip(plan.stores, zip(rows, sums))}
        trained = {o.table.name: o.table.num_embeddings for o in plan.schema.outputs if o.table.trainable}
        return {name: trusted_gradient(*found[name], count) for name, count in trained.items()}

    # Steps

    def update(
        self, batch: BatchLike, grad: GradientLike, max_gradient: float | None, finish: Finish = Commit.run
    ) -> None:
        def prepare_writes(now: Snapshot, commit: Commit) -> Snapshot:
            limit, finite = checked_limit(max_gradient), self.settings.check_finite
            call, gradient, limit = self._backward(now.plan, batch, grad, limit, finite=finite)
            plan, groups = call.plan, []
            for store in plan.read_only:
                store.require_writable()
            sources = per_id.gradient_sources(call, plan.written.apart(self.device, gradient))
            runs = plan.group_by_row(call.layout, call.bags)
            for group, source in zip(plan.updates, sources):
                store = plan.stores[group.tables.start]
                assert store.optimizer is not None
                program, numbers = trace(store.optimizer, t := now.t(store.table.name), group.shape.dim)
                groups.append(GroupStep(group, plan.row_step(group, program), t, numbers, source))
            plan.step_runs(commit, call.bags, runs, Step(groups, plan.tables, limit))
            self.bounds.settle(call)
            return Snapshot(now.stores, now.plan, now.step + 1, now.lags)

        self.change(prepare_writes, finish)

    def apply(
        self, gradients: Mapping[str, SparseGradient], finish: Finish = Commit.run, idle: Collection[str] = ()
    ) -> None:
        """One step of the rows that `gradients` names. The `t` of the `idle` tables stands still."""

        def prepare_writes(now: Snapshot, commit: Commit) -> Snapshot:
            if not isinstance(gradients, Mapping):
                raise TypeError(
                    f"gradients must map table names to SparseGradient, got {type(gradients).__name__}"
                )
            by_name = {now.store(table).table.name: gradient for table, gradient in gradients.items()}
            if len(by_name) < len(gradients):
                raise ValueError("gradients names a table twice")
            for store in now.plan.read_only:
                store.require_writable()
            for name, gradient in by_name.items():
                store = now.stores[name]
                if store.optimizer is None:
                    raise ValueError(f"table {name!r} is frozen, so it takes no gradient")
                check_fits(gradient, store.weights, f"table {name!r}")
                values = now.plan.written.apart(self.device, self.device.contiguous(gradient.values, FLOAT32))
                rule = trace(store.optimizer, now.t(name), store.table.embedding_dim)
                now.plan.target(name).step(commit, rule, now.t(name), gradient.rows, values)
            if self.settings.check_finite:
                require_finite(
                    self.device, {f"the gradient of table {name!r}": g.values for name, g in by_name.items()}
                )
            lags = {**now.lags, **{name: now.lags.get(name, 0) + 1 for name in idle}}
            stores = now.plan.stores
            if idle and any(
                len({lags.get(stores[t].table.name, 0) for t in g.tables}) > 1 for g in now.plan.updates
            ):
                return self.snapshot(now.stores.values(), now.step + 1, lags)  # a kernel call has one `t`
            return Snapshot(now.stores, now.plan, now.step + 1, lags)

        self.change(prepare_writes, finish)
