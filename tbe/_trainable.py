"""What the pooled and the unpooled collection share: making tables, and stepping them."""

import operator
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jagged.backend.devices import CPU, Device, get_device
from jagged.backend.dtypes import ROW_ITEMSIZES, Array, row_dtype_name
from jagged.backend.runtime.memory import require_memory
from optim import SGD, Optimizer, SparseGradient
from optim._compiler.state import zero_state
from optim._standalone import prepare_step
from tbe import _engine
from tbe._batch import Batch, prepare
from tbe._bounds import Bounds
from tbe._collection import Collection, Settings
from tbe._gradients import Gradients
from tbe._tables.initial import initial_rows, starts_at_zero, table_seed
from tbe._tables.plan import outputs_of
from tbe._tables.store import Store
from tbe._tables.table import Table, check_optimizer


def checked_tables(tables: Iterable[Table]) -> list[Table]:
    if isinstance(tables, set | frozenset):
        raise TypeError(
            "tables must be a list: a set's order, and so the output's, changes between processes"
        )
    tables = list(tables) if isinstance(tables, Iterable) else tables
    if not isinstance(tables, list) or not all(isinstance(table, Table) for table in tables):
        raise TypeError(f"tables must be a list of tbe.Table, got {tables!r}")
    names = [table.name for table in tables]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"a collection needs one or more tables with different names, got {names}")
    outputs_of(tables)
    return tables


def checked_settings(
    output_dtype: Any, bounds_check: str, stochastic_rounding: bool, seed: int | None
) -> Settings:
    if not isinstance(stochastic_rounding, bool | np.bool_):
        raise TypeError(f"stochastic_rounding must be a bool, got {stochastic_rounding!r}")
    if seed is not None and not hasattr(seed, "__index__"):
        raise TypeError(f"seed must be an integer or None, got {seed!r}")
    seed = secrets.randbits(63) if seed is None else operator.index(seed)
    return Settings(
        row_dtype_name(output_dtype, "output_dtype"),
        Bounds(bounds_check).mode,
        bool(stochastic_rounding),
        seed,
    )


def new_store(table: Table, default: Optimizer, seed: int, device: Device) -> Store:
    rows, dim = table.num_embeddings, table.embedding_dim
    weights = initial_rows(table, seed, device, range(rows), range(dim))
    if not table.trainable:
        return Store(table, weights)
    optimizer = default if table.optimizer is None else table.optimizer
    return Store(table, weights, optimizer, zero_state(optimizer.state, rows, dim, device))


class Trainable(Collection):
    def __init__(
        self,
        tables: Iterable[Table],
        *,
        optimizer: Optimizer | None = None,
        output_dtype: Any = "float32",
        device: str = "cpu",
        bounds_check: str = "raise",
        stochastic_rounding: bool = True,
        seed: int | None = None,
    ) -> None:
        tables, home = checked_tables(tables), get_device(device)
        settings = checked_settings(output_dtype, bounds_check, stochastic_rounding, seed)
        check_optimizer(optimizer, type(self).__name__)
        if home is CPU:
            filled = [table for table in tables if not starts_at_zero(table)]
            size = sum(t.num_embeddings * t.embedding_dim * ROW_ITEMSIZES[t.dtype] for t in filled)
            require_memory(size, f"the tables {[table.name for table in filled]}")
        default = SGD() if optimizer is None else optimizer
        self._assemble([new_store(table, default, settings.seed, home) for table in tables], home, settings)

    @property
    def step(self) -> int:
        """How many calls of `update` and `apply` there have been."""
        return self._step

    def optimizer(self, table: str | Table) -> Optimizer | None:
        """The live optimizer of a table, or None for a frozen one."""
        return self._store(table).optimizer

    def state(self, table: str | Table) -> dict[str, Array]:
        """Live views of a table's optimizer state, by name."""
        return {name: array.view() for name, array in self._store(table).state.items()}

    def _flat_gradient(self, batch: Batch, grad: Any) -> Array:
        """`grad`, laid out as the kernels' output is."""
        raise NotImplementedError

    def _advance(self) -> None:
        self._step += 1

    def update(self, batch: Any, grad: Any, *, max_gradient: float | None = None) -> None:
        """The backward pass and the optimizer's step, fused.

        `grad` is the gradient of what the lookup of `batch` returns; `max_gradient` clamps its
        elements. Each row in the batch is stepped once, with the sum of its gradients.
        """
        plan, limit, stochastic = (
            self._plan,
            _engine.checked_limit(max_gradient),
            self._settings.stochastic_rounding,
        )
        prepared = prepare(plan, batch)
        gradient = self._flat_gradient(prepared, grad)
        with self._writing():
            _engine.update(
                plan, prepared, self._bounds, gradient, limit, self._step + 1, stochastic, self._advance
            )

    def gradients(self, batch: Any, grad: Any, *, max_gradient: float | None = None) -> Gradients:
        """The first half of `update`: a `SparseGradient` for each trainable table. Nothing changes."""
        limit, prepared = _engine.checked_limit(max_gradient), prepare(self._plan, batch)
        found = _engine.gradients(
            self._plan, prepared, self._bounds, self._flat_gradient(prepared, grad), limit
        )
        return Gradients({name: found[name] for name in self._stores if name in found})

    def _by_name(self, gradients: Any) -> dict[str, SparseGradient]:
        if not isinstance(gradients, Mapping):
            raise TypeError(
                f"gradients must map table names to SparseGradient, got {type(gradients).__name__}"
            )
        by_name = {self._store(table).table.name: gradient for table, gradient in gradients.items()}
        if len(by_name) < len(gradients):
            raise ValueError("gradients names a table twice")
        return by_name

    def apply(self, gradients: Mapping[str, SparseGradient]) -> None:
        """The second half of `update`: one step of the rows that `gradients` names."""
        by_name = self._by_name(gradients)
        _engine.require_writable(self._plan)
        with self._writing():
            writes = [self._prepare_step(self._stores[name], gradient) for name, gradient in by_name.items()]
            self._advance()
            for write in writes:
                write()

    def _prepare_step(self, store: Store, gradient: SparseGradient) -> Any:
        name = store.table.name
        if store.optimizer is None:
            raise ValueError(f"table {name!r} is frozen, so it takes no gradient")
        return prepare_step(
            store.optimizer,
            store.weights,
            list(store.state.values()),
            gradient,
            self._step + 1,
            seed=table_seed(self._settings.seed, name),
            origin=store.origin,
            stochastic=self._settings.stochastic_rounding,
            name=f"table {name!r}",
        )
