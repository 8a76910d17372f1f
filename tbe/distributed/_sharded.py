"""The collection that users call."""

import contextlib
import dataclasses
import functools
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

from jagged import KeyedJaggedTensor, KeyedTensor
from jagged._storage.tensor_file import FilePath
from jagged.backend.devices import Device, get_device
from jagged.backend.dtypes import Array, dtype_named
from jagged.internal import trusted_keyed_tensor
from optim import Optimizer, SparseGradient
from optim.internal import zero_state
from tbe._checkpoint.optimizers import checked_classes
from tbe._collections.gradients import Gradients
from tbe._engine.locks import ProcessLock
from tbe._tables.initial import initial_rows
from tbe._tables.store import Settings, Store, checked_settings
from tbe._tables.table import Table
from tbe.distributed import _folder
from tbe.distributed._input import DistributedBatch
from tbe.distributed._pipeline import Pipeline, Stage
from tbe.distributed._planner import Entry, Shard, ShardingPlan, checked_memory, entries_of, requested_kinds
from tbe.distributed._ranks import Ranks
from tbe.distributed._routes import Routes
from tbe.distributed._setup import agreed_plan, drawn_bytes, facts_of, require_same

AnyBatch = KeyedJaggedTensor | DistributedBatch


def _draw(seed: int, entry: Entry, shard: Shard, device: Device) -> tuple[Array, dict[str, Array]]:
    layout = {} if entry.optimizer is None else entry.optimizer.state
    weights = initial_rows(entry.table, seed, device, shard.rows, shard.columns)
    return weights, zero_state(layout, weights.shape, device)


class ShardedEmbeddingBagCollection:
    """An `EmbeddingBagCollection` whose tables are spread over the ranks of an mpi4py communicator.

    Every rank makes the same calls in the same order, each with its own samples, and gets what one
    process would for those samples of the joined batch. What is wrong on one rank raises on all.
    `sharding` is "auto", "table", "row", "column", or a dict of those by table. `memory_per_rank`
    limits the bytes of weights and state; by default a rank has its share of the machine's memory.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        comm: Any,
        *,
        sharding: str | Mapping[str, str] = "auto",
        optimizer: Optimizer | None = None,
        output_dtype: Any = "float32",
        device: str = "cpu",
        bounds_check: str = "raise",
        stochastic_rounding: bool = True,
        seed: int | None = None,
        memory_per_rank: float | None = None,
    ) -> None:
        ranks = Ranks(comm)
        with ranks.together():
            entries, home = entries_of(tables, optimizer), get_device(device)
            settings = checked_settings(output_dtype, bounds_check, stochastic_rounding, seed)
            requested, memory = requested_kinds(entries, sharding), checked_memory(memory_per_rank)
            facts = facts_of(entries) | dataclasses.asdict(settings)
            facts |= {"seed": None if seed is None else settings.seed}
        require_same(ranks, facts | {"sharding": requested, "memory_per_rank": memory})
        settings = dataclasses.replace(settings, seed=ranks.gather(settings.seed)[0])
        filled, draw = functools.partial(drawn_bytes, entries), functools.partial(_draw, settings.seed)
        self._assemble(ranks, entries, requested, home, settings, 0, memory, filled, draw)

    def _assemble(
        self,
        ranks: Ranks,
        entries: Sequence[Entry],
        requested: dict[str, str],
        device: Device,
        settings: Settings,
        step: int,
        memory: float | None,
        filled: Callable[[ShardingPlan], Sequence[int]],
        arrays: Callable[[Entry, Shard, Device], tuple[Array, dict[str, Array]]],
    ) -> None:
        request = {"sharding": requested, "output_dtype": settings.output_dtype, "step": step + 1}
        plan = agreed_plan(ranks, device, memory, filled, entries, **request)
        with ranks.together():
            routes, by_name = Routes([e.table for e in entries], plan), {e.table.name: e for e in entries}
            self._stores, self._shards = {}, {}
            for shard, local in routes.local_tables(ranks.rank):
                entry, origin = by_name[local.name], (shard.rows.start, shard.columns.start)
                weights, state = arrays(entry, shard, device)
                self._stores[local.name] = Store(local, weights, entry.optimizer, state, origin=origin)
                self._shards[local.name] = shard
            stores = list(self._stores.values())
            self._pipeline = Pipeline(ranks, entries, plan, routes, stores, device, settings, step)
        self._entries = by_name
        self._requested, self._turn = requested, ProcessLock()

    def input_dist(self, batch: KeyedJaggedTensor) -> DistributedBatch:
        """Copy the batch's ids and start sending them, without waiting for any other rank.

        The result serves as the batch of later calls. They raise what is wrong with any rank's batch.
        """
        with self._turn():
            return self._pipeline.input_dist(batch)

    def __call__(self, batch: AnyBatch) -> KeyedTensor:
        """The pooled rows of this rank's samples."""
        pipeline, layout = self._pipeline, self._pipeline.routes.schema
        with self._turn():
            out = pipeline.lookup(pipeline.receive("a lookup", batch))
        return trusted_keyed_tensor(layout.keys, layout.dims, out)

    def update(self, batch: AnyBatch, grad: Any, *, max_gradient: float | None = None) -> None:
        """One step with the sum, not the mean, of the gradients of all ranks' samples."""
        pipeline = self._pipeline
        with self._turn():
            batch = pipeline.receive("update", batch)
            pipeline.update(batch, *pipeline.send_gradient(batch, grad, max_gradient, steps=True))

    def gradients(self, batch: AnyBatch, grad: Any, *, max_gradient: float | None = None) -> Gradients:
        """The first half of `update`, for this rank's shards. Rows are numbered as in `weights(table)`."""
        pipeline = self._pipeline
        with self._turn():
            batch = pipeline.receive("gradients", batch)
            return pipeline.gradients(batch, *pipeline.send_gradient(batch, grad, max_gradient, steps=False))

    def apply(self, gradients: Mapping[str, SparseGradient]) -> None:
        """The second half of `update`: one step of this rank's shards."""
        with self._turn():
            self._pipeline.begin("apply")
            self._pipeline.apply(gradients)

    def sample_weight_gradients(self, batch: AnyBatch, grad: Any) -> Array:
        """The gradient with respect to this rank's `batch.weights()`. Call it before `update`."""
        pipeline = self._pipeline
        with self._turn():
            batch = pipeline.receive("sample_weight_gradients", batch)
            return pipeline.weight_gradients(batch, pipeline.send_gradient(batch, grad, None, steps=False)[0])

    def save(self, folder: FilePath) -> None:
        """Write to a folder that all ranks share. A checkpoint there is replaced whole, or not at all."""
        pipeline, ranks = self._pipeline, self._pipeline.ranks
        with self._turn():
            pipeline.begin("save")
            token = ranks.gather(secrets.token_hex(8))[0]
            with ranks.together():
                about = (pipeline.entries, pipeline.settings, pipeline.step, self._requested, pipeline.plan)
                manifest = _folder.describe(*about)
                _folder.make_folder(folder)
            try:
                with ranks.together():
                    _folder.write_shards(folder, token, ranks.rank, list(self._stores.values()))
                with ranks.together():
                    if ranks.rank == 0:
                        _folder.commit(folder, token, ranks.size, manifest)
            except OSError:
                with contextlib.suppress(OSError):
                    _folder.shard_path(folder, token, ranks.rank).unlink()
                raise

    # The rest is local: a rank may call it alone.

    @property
    def plan(self) -> ShardingPlan:
        """Where every table lies."""
        return self._pipeline.plan

    @property
    def tables(self) -> tuple[Table, ...]:
        """The descriptions of the whole tables, in declared order."""
        return tuple(entry.table for entry in self._pipeline.entries)

    @property
    def device(self) -> str:
        """Where this rank's shards are: "cpu" or "cuda"."""
        return self._pipeline.device.name

    @property
    def step(self) -> int:
        """How many calls of `update` and `apply` there have been."""
        return self._pipeline.step

    def optimizer(self, table: str | Table) -> Optimizer | None:
        """The live optimizer of a table. Change its settings on every rank."""
        return self._entry(table).optimizer

    def shard(self, table: str | Table) -> tuple[range, range]:
        """The rows and the columns of a table that this rank holds. There may be no rows."""
        table = self._entry(table).table
        shard = self._shards.get(table.name)
        return (range(0), range(table.embedding_dim)) if shard is None else (shard.rows, shard.columns)

    def _entry(self, table: str | Table) -> Entry:
        name = table.name if isinstance(table, Table) else table
        if name not in self._entries:
            raise KeyError(f"there is no table {name!r}; the tables are {list(self._entries)}")
        return self._entries[name]

    def _store(self, table: str | Table) -> Store:
        whole, device = self._entry(table), self._pipeline.device
        if whole.table.name in self._stores:
            return self._stores[whole.table.name]
        shape, layout = (0, whole.table.embedding_dim), whole.optimizer.state if whole.optimizer else {}
        weights = device.rows(shape, dtype_named(whole.table.dtype))
        return Store(whole.table, weights, whole.optimizer, zero_state(layout, shape, device))

    def weights(self, table: str | Table) -> Array:
        """A live view of this rank's `shard` of a table."""
        return self._store(table).weights.view()

    def state(self, table: str | Table) -> dict[str, Array]:
        """Live views of the optimizer state of this rank's `shard`, by name."""
        return {name: array.view() for name, array in self._store(table).state.items()}

    def bounds_errors(self) -> int:
        """How many ids, of all ranks, lookups and updates have skipped for being outside their tables."""
        return self._pipeline.skipped

    def profile(self) -> dict[str, Stage]:
        """This rank's `(seconds, bytes_sent)` so far, by stage. Time spent waiting for others counts."""
        return dict(self._pipeline.stages)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded collection cannot be pickled or copied; use save and tbe.distributed.load")

    def __repr__(self) -> str:
        ranks, plan = self._pipeline.ranks, repr(self.plan).replace("\n", "\n  ")
        return f"{type(self).__name__}(rank {ranks.rank} of {ranks.size} on {self.device}\n  {plan}\n)"


def load(
    folder: FilePath,
    comm: Any,
    *,
    sharding: str | Mapping[str, str] | None = None,
    device: str = "cpu",
    optimizers: Iterable[type[Optimizer]] = (),
    memory_per_rank: float | None = None,
) -> ShardedEmbeddingBagCollection:
    """The collection that `save` wrote, on any number of ranks and ready to resume.

    `sharding` defaults to what the saved collection was asked for. `optimizers` lists the
    user-written classes that it uses. `tbe.load(folder)` loads it into one process instead.
    """
    ranks = Ranks(comm)
    with ranks.together():
        home, memory = get_device(device), checked_memory(memory_per_rank)
        saved = _folder.Checkpoint(folder, checked_classes(optimizers))
        requested = saved.sharding if sharding is None else requested_kinds(saved.entries, sharding)
    require_same(ranks, {"the checkpoint": saved.token, "sharding": requested, "memory_per_rank": memory})

    def filled(plan: ShardingPlan) -> list[int]:
        return [size * saved.occupied_bytes // sum(plan.memory) for size in plan.memory]

    bags = ShardedEmbeddingBagCollection.__new__(ShardedEmbeddingBagCollection)
    bags._assemble(
        ranks, saved.entries, requested, home, saved.settings, saved.step, memory, filled, saved.read
    )
    return bags
