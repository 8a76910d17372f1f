"""Collections that train themselves: pooled, and unpooled for sequence models."""

from collections.abc import Iterable, Mapping

from numpy.typing import DTypeLike

from jagged import Encoder
from jagged._arguments import ArrayLike
from jagged._containers.view import BatchLike
from jagged.backend.devices import CPU, Device, follows_data, get_device
from jagged.backend.dtypes import ROW_ITEMSIZES, Array
from jagged.backend.runtime.memory import require_memory
from optim import SGD, Optimizer, SparseGradient
from tbe._collections import lookups
from tbe._collections.base import Collection
from tbe._collections.gradients import Gradients
from tbe._engine import editing
from tbe._engine.calls import GradientLike
from tbe._tables.encoders import EncodersByTable, checked_encoders
from tbe._tables.initial import initial_rows, starts_at_zero
from tbe._tables.schema import checked_tables, listed
from tbe._tables.store import BoundsCheck, Contents, Store, checked_settings, fresh_state
from tbe._tables.table import Table, check_optimizer


def _new_store(table: Table, encoder: Encoder | None, default: Optimizer, seed: int, device: Device) -> Store:
    weights = initial_rows(table, seed, device, range(table.num_embeddings), range(table.embedding_dim))
    if not table.trainable:
        return Store(table, weights, encoder=encoder)
    optimizer = default if table.optimizer is None else table.optimizer
    return Store(
        table, weights, optimizer, fresh_state(table, optimizer, weights.shape, device), encoder=encoder
    )


class Trainable(Collection):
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
        check_finite: bool = False,
        encoders: EncodersByTable | None = None,
    ) -> None:
        tables, home = checked_tables(tables), get_device(device)
        settings = checked_settings(output_dtype, bounds_check, stochastic_rounding, seed, check_finite)
        check_optimizer(optimizer, type(self).__name__)
        coders = checked_encoders(encoders, tables)
        if home is CPU:
            filled = [table for table in tables if not starts_at_zero(table)]
            size = sum(t.num_embeddings * t.embedding_dim * ROW_ITEMSIZES[str(t.dtype)] for t in filled)
            require_memory(size, f"the tables {listed(table.name for table in filled)}")
        default = SGD() if optimizer is None else optimizer
        stores = [_new_store(*pair, default, settings.seed, home) for pair in zip(tables, coders)]
        self._start(Contents(stores, self._pooled, settings), home)

    @property
    def step(self) -> int:
        """How many calls of `update` and `apply` there have been."""
        return self._engine.now.step

    def optimizer(self, table: str | Table) -> Optimizer | None:
        """The live optimizer of a table, or None for a frozen one."""
        return self._engine.now.store(table).optimizer

    def state(self, table: str | Table) -> dict[str, Array]:
        """Live views of a table's optimizer state, by name."""
        return {name: array.view() for name, array in self._engine.now.store(table).state.items()}

    @follows_data
    def update(self, batch: BatchLike, grad: GradientLike, *, max_gradient: float | None = None) -> None:
        """The backward pass and the optimizer's step, fused.

        `grad` is the gradient of what the lookup of `batch` returns, or a dict by output, in which case
        the outputs left out take no part. `max_gradient` clamps its elements. Each row in the batch is
        stepped once, with the sum of its gradients.
        """
        self._engine.update(batch, grad, max_gradient)

    @follows_data
    def gradients(
        self, batch: BatchLike, grad: GradientLike, *, max_gradient: float | None = None
    ) -> Gradients:
        """The first half of `update`: a `SparseGradient` for each trainable table. Nothing changes."""
        return Gradients(self._engine.gradients(batch, grad, max_gradient))

    @follows_data
    def apply(self, gradients: Mapping[str, SparseGradient]) -> None:
        """The second half of `update`: one step of the rows that `gradients` names."""
        self._engine.apply(gradients)

    @follows_data
    def reset_rows(self, table: str | Table, rows: ArrayLike) -> None:
        """Draw those rows afresh, and zero their state. An array or function `init` counts as "uniform"."""
        self._engine.change(lambda now, commit: editing.reset_rows(self._engine, now, commit, table, rows))
        self._encoding.catch_up(self._engine.now.store(table))

    @follows_data
    def resize(self, table: str | Table, num_embeddings: int, *, encoder: Encoder | None = None) -> None:
        """Grow a table, keeping its rows, their state and the step count.

        New rows are drawn as in `reset_rows`. Views taken earlier keep the old memory alive, and go stale.
        `encoder` replaces the table's, and should keep the rows of its ids, as `Vocabulary.extend` does.
        """
        with self._engine.lock():
            before = self.encoder(table)
            self._engine.change(
                lambda now, _: editing.resize(self._engine, now, table, num_embeddings, encoder)
            )
            if self.encoder(table) is not before:
                self._encoding.catch_up(self._engine.now.store(table))

    @follows_data
    def set_optimizer(self, table: str | Table, optimizer: Optimizer | None) -> None:
        """Train a table with `optimizer` from now on, with fresh state and from t = 1. None freezes it."""
        self._engine.change(lambda now, _: editing.set_optimizer(self._engine, now, table, optimizer))


class EmbeddingBagCollection(Trainable):
    """Tables that pool each bag of ids into one row, and train themselves.

    - `optimizer`: serves the tables that name none; by default `SGD()`. It is held by reference.
    - `output_dtype`: "float32", "float16" or "bfloat16". The output is rounded once, inside the kernel.
    - `device`: "cpu", "cuda" for the current GPU, or a numbered one such as "cuda:1".
    - `bounds_check`: under "raise", an id outside its table is an `IndexError`. Under "warn" and
      "ignore" it counts as padding.
    - `stochastic_rounding`: whether updated 16-bit rows are rounded without bias, or to nearest.
    - `seed`: seeds the rows and the rounding. None draws one, and keeps it.
    - `check_finite`: if true, a NaN or infinite gradient or per-sample weight is a `ValueError` before
      any write. On a GPU it costs a read.
    - `encoders`: by table, the `Vocabulary`, `Hasher` or `IdMap` with which `encode` reads raw ids.
      They are held by reference.

    A batch is a `KeyedJaggedTensor`, or a dict of `JaggedTensor`, 1-D arrays (one id a sample) or 2-D
    arrays (a fixed number).

    >>> import numpy as np
    >>> from jagged import KeyedJaggedTensor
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

    _pooled = True
    __call__, scores = lookups.pool, lookups.scores

    @follows_data
    def sample_weight_gradients(self, batch: BatchLike, grad: GradientLike) -> Array:
        """The gradient with respect to `batch.weights()`. It reads the tables, so call it before `update`."""
        return self._engine.weight_gradients(batch, grad)


class EmbeddingCollection(Trainable):
    """Tables that return a row for every id, and train themselves.

    It takes the arguments of `EmbeddingBagCollection`. A table's `pooling` plays no part; a padding
    id gives zeros; per-sample weights scale their rows. Gradients are a dict like the output.

    >>> import numpy as np
    >>> sequences = EmbeddingCollection([Table("items", 4, 2, init=np.arange(8).reshape(4, 2))])
    >>> sequences({"items": [[1, 3]]})["items"].values()
    array([[2., 3.],
           [6., 7.]], dtype=float32)
    """

    _pooled = False
    __call__ = lookups.gather
