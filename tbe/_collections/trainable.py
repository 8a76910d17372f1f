"""Collections that train themselves: pooled, and unpooled for sequence models."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np
from numpy.typing import DTypeLike

from jagged import Encoder, KeyedJaggedTensor
from jagged._arguments import ArrayLike
from jagged._containers.keyed_jagged_tensor import BatchLike
from jagged.backend.devices import CPU, Device, follows_data, get_device
from jagged.backend.dtypes import FLOAT32, INT64, ROW_ITEMSIZES, Array
from jagged.backend.runtime.memory import require_memory
from jagged.backend.runtime.signals import signals_held
from optim import Optimizer, RowwiseAdagrad, SparseGradient
from optim._compiler.fusion import describe_table, rule_spec
from optim._compiler.tracing import overwriting, trace
from optim._sparse_gradient import check_fits, trusted_gradient
from tbe._calls import per_id, sharing
from tbe._calls.batch import checked_batch, kernel_batch, output_layout, require_same_owners
from tbe._calls.gradient import (
    GradientLike,
    by_output,
    checked_block,
    checked_max_gradient,
    flag_not_finite,
    flat_gradient,
    require_finite,
)
from tbe._collections.base import PooledLookups, UnpooledLookups, takes_turns
from tbe._collections.copying import Copyable
from tbe._collections.encoding import Encodes
from tbe._collections.gradients import Gradients
from tbe._collections.losses import Minimizes
from tbe._tables import editing
from tbe._tables.encoders import EncodersByTable, checked_encoders, has_unknown_row
from tbe._tables.fields import NOT_FINITE, STATUS_SIZE, KernelBatch, Step
from tbe._tables.initial import initial_rows, starts_at_zero
from tbe._tables.plan import Plan, StepKind
from tbe._tables.schema import checked_tables, listed
from tbe._tables.store import BoundsCheck, Contents, Store, by_name, checked_settings, fresh_state
from tbe._tables.table import Table, check_optimizer


def _new_store(table: Table, encoder: Encoder | None, default: Optimizer, seed: int, device: Device) -> Store:
    whole = range(table.num_embeddings), range(table.embedding_dim)
    weights = initial_rows(table, seed, device, *whole, has_unknown_row(encoder))
    if not table.trainable:
        return Store(table, weights, encoder=encoder)
    optimizer = default if table.optimizer is None else table.optimizer
    state = fresh_state(table, optimizer, weights.shape, device)
    return Store(table, weights, optimizer, state, encoder=encoder)


class Trainable(Encodes, Copyable):
    @follows_data
    def __init__(
        self,
        tables: Iterable[Table],
        *,
        optimizer: Optimizer | None = None,
        output_dtype: DTypeLike = "float32",
        device: str = "cpu",
        bounds_check: BoundsCheck = "raise",
        stochastic_rounding: bool = True,
        seed: int | None = None,
        check_finite: bool = True,
        encoders: EncodersByTable | None = None,
    ) -> None:
        tables = checked_tables(tables)
        home = get_device(device)
        settings = checked_settings(output_dtype, bounds_check, stochastic_rounding, seed, check_finite)
        check_optimizer(optimizer, type(self).__name__)
        coders = checked_encoders(encoders, tables)
        if home is CPU:
            filled = [table for table in tables if not starts_at_zero(table)]
            size = sum(t.num_embeddings * t.embedding_dim * ROW_ITEMSIZES[str(t.dtype)] for t in filled)
            require_memory(size, f"the tables {listed(table.name for table in filled)}")
        default = RowwiseAdagrad() if optimizer is None else optimizer
        stores = [_new_store(*pair, default, settings.seed, home) for pair in zip(tables, coders)]
        self._start(Contents(by_name(stores), self._pooled, settings), home)

    @property
    def step(self) -> int:
        """How many calls of `update`, `apply` and `minimize` there have been."""
        return self._contents.step

    def optimizer(self, table: str | Table) -> Optimizer | None:
        """The live optimizer of a table, or None for a frozen one."""
        return self._contents.store(table).optimizer

    def state(self, table: str | Table) -> dict[str, Array]:
        """Live views of a table's optimizer state, by name."""
        self._catch_up()
        return {name: array.view() for name, array in self._contents.store(table).state.items()}

    @follows_data
    @takes_turns
    def update(self, batch: BatchLike, grad: GradientLike, *, max_gradient: float | None = None) -> None:
        """The backward pass and the optimizer's step, fused.

        `grad` is the gradient of what the lookup of `batch` returns; it may be `(samples, features, dim)`.
        Or it is a dict by output, and the outputs left out take no part. `max_gradient` clamps its elements.
        Each row in the batch is stepped once, with the sum of its gradients.
        """
        plan = self._plan_of_gradient(grad)
        batch = checked_batch(plan, batch)
        arrays = kernel_batch(plan, batch)
        gradient = flat_gradient(plan.schema, self._device, output_layout(plan, batch).num_bags, grad)
        if plan.settings.check_finite:
            flag_not_finite(self._device, gradient, arrays.status)
        self._step(plan, batch, arrays, plan.copy_if_aliased(gradient), checked_max_gradient(max_gradient))

    def _step(
        self,
        plan: Plan,
        batch: KeyedJaggedTensor,
        arrays: KernelBatch,
        gradient: Array,
        max_gradient: float | None,
    ) -> None:
        """Group by row, raise what the checks have found, and write. `arrays` is the batch for kernels."""
        for store in plan.read_only:
            store.require_writable()
        if plan.settings.check_finite and batch._weights is not None:
            flag_not_finite(self._device, arrays.weights, arrays.status)
        sources, max_gradient = _gradient_sources(plan, batch, arrays, gradient, max_gradient)
        runs = self._kernels.group_by_row(plan, arrays)
        steps = plan.steps(sources, max_gradient, self._contents.steps_by_table)
        step_runs = self._kernels.compile_step_runs(plan, arrays, runs, steps)
        self._bounds.raise_or_count(
            arrays.status, plan.schema, batch, lambda: _raise_not_finite(plan, batch, arrays, gradient)
        )
        self._before_writes()
        with signals_held():
            step_runs()
            self._count_step(plan.trained)

    def _before_writes(self) -> None:
        """The shards of a sharded collection agree here that every rank is ready to step."""

    def _count_step(self, tables: Iterable[str]) -> None:
        self._contents.step += 1
        steps_by_table = self._contents.steps_by_table
        for name in tables:
            steps_by_table[name] += 1

    @follows_data
    def gradients(
        self, batch: BatchLike, grad: GradientLike, *, max_gradient: float | None = None
    ) -> Gradients:
        """The first half of `update`: a `SparseGradient` for each trainable table. Nothing changes."""
        return self._gradients(batch, grad, max_gradient, self._contents.settings.check_finite)

    def _gradients(
        self,
        batch: BatchLike,
        grad: GradientLike,
        max_gradient: float | None,
        check_finite: bool,
        allocate: Callable[[tuple[int, int], np.dtype], Array] | None = None,
    ) -> Gradients:
        """This is a step too, of tables that hold only the batch's rows. Its rule keeps the gradient."""
        device = self._device
        max_gradient = checked_max_gradient(max_gradient)
        self._catch_up()
        with self._queue, self._ordering:
            plan = self._plan_of_gradient(grad)
            batch = checked_batch(plan, batch)
            arrays = kernel_batch(plan, batch)
            gradient = flat_gradient(plan.schema, device, output_layout(plan, batch).num_bags, grad)
            if check_finite:
                flag_not_finite(device, gradient, arrays.status)
                flag_not_finite(device, arrays.weights, arrays.status)
            sources, max_gradient = _gradient_sources(plan, batch, arrays, gradient, max_gradient)
            runs, rows, status = self._kernels.renumber(
                plan, arrays, self._kernels.group_by_row(plan, arrays)
            )
            self._bounds.act_on(
                status, plan.schema, batch, lambda: _raise_not_finite(plan, batch, arrays, gradient)
            )

            shapes = [(len(own), store.table.embedding_dim) for own, store in zip(rows, plan.stores)]
            sums = [(allocate or device.rows)(shape, FLOAT32) for shape in shapes]
            tables = plan.describe([describe_table(device, array, ()) for array in sums])
            program, numbers = overwriting()
            steps = []
            for group, source in zip(plan.updates, sources):
                first = group.tables.start
                end = group.tables.stop
                spec = rule_spec(device, sums[first:end], [], False, program)
                kind = StepKind(spec, plan.gradient_format(group, source), max_gradient is not None)
                step = Step(
                    first, end, tables, 0, numbers, device.address(source), np.float32(max_gradient or 0)
                )
                steps.append((kind, step))
            self._kernels.compile_step_runs(plan, arrays, runs, steps)()

        found = dict(zip(plan.names, zip(plan.stores, rows, sums)))
        gradients = Gradients()
        in_declared_order = [output.table.name for output in plan.schema.outputs if output.table.trainable]
        for name in dict.fromkeys(in_declared_order):
            store, own_rows, own_sums = found[name]
            gradients[name] = trusted_gradient(own_rows, own_sums, store.table.num_embeddings, check_finite)
            if store.encoder is not None:
                gradients[name]._origins = ((store.encoder._mark(), own_rows),)
        return gradients

    def _weight_gradients(self, batch: BatchLike, grad: GradientLike) -> Array:
        self._catch_up()
        with self._queue, self._ordering:
            plan = self._plan_of_gradient(grad)
            batch = checked_batch(plan, batch, every_key=True)
            if batch._weights is None:
                raise ValueError("the batch has no per-sample weights to take a gradient for")
            return per_id.sum_over_tables(
                plan, batch, self._dot_rows(plan, batch, grad, "grad", weighted=True)
            )

    @follows_data
    @takes_turns
    def apply(self, gradients: Mapping[str, SparseGradient | ArrayLike]) -> None:
        """The second half of `update`: one step of the rows that `gradients` names.

        A dense array of a table's shape, as a tied softmax gives, steps all its rows.
        """
        device = self._device
        plan = self._plan()
        parts = self._checked_gradients(plan, gradients)
        status = device.xp.zeros(STATUS_SIZE, INT64)
        # On a GPU the check takes a wait, so it is spared for what `gradients` has checked already.
        known_finite = device is not CPU and all(
            getattr(g, "_known_finite", False) for g in gradients.values()
        )
        check_finite = plan.settings.check_finite and not known_finite
        if check_finite:
            for _, values in parts.values():
                flag_not_finite(device, values, status)
            named = {f"the gradient of table {name!r}": values for name, (_, values) in parts.items()}
            self._bounds.raise_or_count(status, plan.schema, None, lambda: require_finite(named))

        launches = []
        for name, (rows, values) in parts.items():
            store = self._contents.stores[name]
            assert store.optimizer is not None
            if check_finite and device is not CPU and self._bounds.mode != "raise":
                # The status has not been read, so the GPU must drop the step by itself: it skips row -1.
                rows = device.xp.arange(len(values), dtype=INT64) if rows is None else rows
                rows = device.xp.where(status[NOT_FINITE : NOT_FINITE + 1] != 0, -1, rows)
            t = self._contents.steps_by_table[name] + 1
            rule = trace(store.optimizer, t, store.table.embedding_dim)
            launches.append(plan.target(store).prepare(rule, t, rows, values))
        self._before_writes()
        with signals_held():
            for launch in launches:
                launch()
            self._count_step(parts)

    def _checked_gradients(self, plan: Plan, gradients: object) -> dict[str, tuple[Array | None, Array]]:
        """By table: the rows to step, or None for all, and their float32 gradients."""
        if not isinstance(gradients, Mapping):
            raise TypeError(
                f"gradients must map table names to SparseGradient, got {type(gradients).__name__}"
            )
        parts = {}
        for table, gradient in gradients.items():
            store = self._contents.store(table)
            name = store.table.name
            if name in parts:
                raise ValueError("gradients names a table twice")
            if store.optimizer is None:
                raise ValueError(f"table {name!r} is frozen, so it takes no gradient")
            store.require_writable()
            if isinstance(gradient, SparseGradient):
                check_fits(gradient, store.weights, f"table {name!r}")
                for mark, origin in gradient._origins:
                    require_same_owners(store, mark, "the gradient's batch", origin.view)
                rows = gradient.rows
                values = gradient._values
            else:
                rows = None
                values = checked_block(
                    self._device, gradient, store.weights.shape, f"the gradient of table {name!r}", "table"
                )
            parts[name] = rows, plan.copy_if_aliased(self._device.contiguous(values, FLOAT32))
        return parts

    @follows_data
    @takes_turns
    def reset_rows(self, table: str | Table, rows: ArrayLike) -> None:
        """Draw those rows afresh, and zero their state. An array or function `init` counts as "uniform"."""
        store = self._contents.store(table)
        distinct = editing.checked_rows(store.table, rows)
        reset = editing.prepare_reset(self._plan(), store, distinct, self.step)
        with signals_held():
            reset()
            self._forget_gradients(store.table.name, distinct)

    @follows_data
    @takes_turns
    def resize(self, table: str | Table, num_embeddings: int, *, encoder: Encoder | None = None) -> None:
        """Grow a table, keeping its rows, their state and the step count.

        New rows are drawn as in `reset_rows`. Views taken earlier keep the old memory alive, and go stale.
        `encoder` replaces the table's. If it gives old ids other rows, their values and state follow them.
        """
        old = self._contents.store(table)
        store, renumbered = editing.resized(
            old, num_embeddings, encoder, self._contents.settings.seed, self.step
        )
        if store is not old:
            with signals_held():
                self._replace_store(store)
                self._forget_gradients(store.table.name, renumbered[renumbered < len(old.weights)])

    @follows_data
    @takes_turns
    def set_optimizer(self, table: str | Table, optimizer: Optimizer | None) -> None:
        """Train a table with `optimizer` from now on, with fresh state and from t = 1. None freezes it."""
        store = editing.with_optimizer(self._contents.store(table), optimizer)
        with signals_held():
            self._replace_store(store)
            self._contents.steps_by_table[store.table.name] = 0


def _gradient_sources(
    plan: Plan, batch: KeyedJaggedTensor, arrays: KernelBatch, gradient: Array, max_gradient: float | None
) -> tuple[list[Array], float | None]:
    """The array that each group's ids take their gradients from, and the clamp still to be applied."""
    if batch._inverse is not None:
        gradient = sharing.sum_over_samples(plan, arrays, output_layout(plan, batch), gradient, max_gradient)
        max_gradient = None
    if plan.schema.by_max is not None:
        return per_id.route_to_maxima(plan, arrays, gradient), max_gradient
    return [gradient] * len(plan.updates), max_gradient


def _raise_not_finite(plan: Plan, batch: KeyedJaggedTensor, arrays: KernelBatch, gradient: Array) -> None:
    require_finite({"the batch's weights": arrays.weights})
    require_finite(by_output(plan.schema, output_layout(plan, batch).starts, gradient))


class EmbeddingBagCollection(Trainable, PooledLookups, Minimizes):
    """Tables that pool each bag of ids into one row, and train themselves.

    - `optimizer`: serves the tables that name none; by default `RowwiseAdagrad()`. They share it, and
      it is held by reference, so one `lr` changes them all.
    - `output_dtype`: "float32", "float16" or "bfloat16". The output is rounded once, inside the kernel.
    - `device`: "cpu", "cuda" for the current GPU, or a numbered one such as "cuda:1".
    - `bounds_check`: under "raise", an id outside its table is an `IndexError`. Under "warn" and
      "ignore" it counts as padding.
    - `stochastic_rounding`: whether updated 16-bit rows are rounded without bias, or to nearest.
    - `seed`: seeds the rows and the rounding. None draws one, and keeps it.
    - `check_finite`: whether a NaN or infinite gradient or per-sample weight is a `ValueError` before
      any write.
    - `encoders`: by table, the `Vocabulary`, `Hasher` or `IdMap` with which `encode` reads raw ids.
      They are held by reference.

    A batch is a `KeyedJaggedTensor`, or a dict of `JaggedTensor`, 1-D arrays (one id a sample) or 2-D
    arrays (a fixed number).

    >>> import numpy as np
    >>> from optim import SGD
    >>> items = Table("items", 4, 2, init=np.arange(8).reshape(4, 2))
    >>> bags = EmbeddingBagCollection([items], optimizer=SGD(lr=0.5))
    >>> batch = KeyedJaggedTensor.from_lists({"items": [[1, 3], []]})
    >>> bags(batch)["items"]
    array([[ 8., 10.],
           [ 0.,  0.]], dtype=float32)
    >>> bags.update(batch, np.ones((2, 2)))
    >>> bags.weights("items")[3]
    array([5.5, 6.5], dtype=float32)
    """

    @follows_data
    def sample_weight_gradients(self, batch: BatchLike, grad: GradientLike) -> Array:
        """The gradient with respect to `batch.weights()`. It reads the tables, so call it before `update`."""
        return self._weight_gradients(batch, grad)


class EmbeddingCollection(Trainable, UnpooledLookups):
    """Tables that return a row for every id, and train themselves.

    It takes the arguments of `EmbeddingBagCollection`. A table's `pooling` plays no part; a padding
    id gives zeros; per-sample weights scale their rows. Gradients are a dict like the output.

    >>> import numpy as np
    >>> sequences = EmbeddingCollection([Table("items", 4, 2, init=np.arange(8).reshape(4, 2))])
    >>> sequences({"items": [[1, 3]]})["items"].values()
    array([[2., 3.],
           [6., 7.]], dtype=float32)
    """
