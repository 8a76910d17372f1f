"""The collection that users call."""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Concatenate, NoReturn, ParamSpec, TypeVar

from numpy.typing import DTypeLike

from jagged import KeyedTensor
from jagged._containers.view import BatchLike
from jagged._storage.files import FilePath
from jagged.backend.devices import Device, follows_data, get_device
from jagged.backend.dtypes import Array, dtype_named
from optim import Optimizer, SparseGradient
from tbe._calls.gradient import GradientLike
from tbe._checkpoint.description import Description
from tbe._checkpoint.folder import Checkpoint, Save, retrying
from tbe._checkpoint.optimizers import checked_classes
from tbe._collections.gradients import Gradients
from tbe._tables.initial import initial_rows
from tbe._tables.schema import Schema, listed
from tbe._tables.shard import Kind, Shard
from tbe._tables.store import BoundsCheck, Settings, Store, checked_settings, fresh_state
from tbe._tables.table import Table
from tbe.distributed._input import DistributedBatch
from tbe.distributed._pipeline import AnyBatch, Pipeline, Stage
from tbe.distributed._planner import (
    Entry,
    Sharding,
    ShardingPlan,
    checked_memory,
    entries_of,
    requested_kinds,
)
from tbe.distributed._ranks import Ranks
from tbe.distributed._routes import Routes
from tbe.distributed._setup import agreed_plan, drawn_bytes, facts_of, require_same

if TYPE_CHECKING:
    from mpi4py import MPI

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ENCODE_FIRST = "encode ids first, with the same Vocabulary or Hasher on every rank, and save that beside it"
_REBUILD = "save it, and make a new one whose tables have rows of `tbe.load(folder)` as their `init`"


def _unsupported(what: str, way_out: str) -> NotImplementedError:
    return NotImplementedError(f"a sharded collection does not support {what}; {way_out}")


def _refusing(what: str, way_out: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: object, **options: object) -> NoReturn:
        raise _unsupported(what, way_out)

    refuse.__doc__ = f"Not supported when sharded: {way_out}."
    return refuse


def _collective(
    method: "Callable[Concatenate[ShardedEmbeddingBagCollection, Arguments], Result]",
) -> "Callable[Concatenate[ShardedEmbeddingBagCollection, Arguments], Result]":
    """`follows_data`, within `Ranks.together`, so that one rank's mix of GPUs is refused on all."""
    located = follows_data(method)

    @functools.wraps(located)
    def call(
        self: "ShardedEmbeddingBagCollection", /, *arguments: Arguments.args, **options: Arguments.kwargs
    ) -> Result:
        return self._pipeline.together(lambda: located(self, *arguments, **options))

    return call


def _with_state(entry: Entry, weights: Array, device: Device) -> Store:
    state = fresh_state(entry.table, entry.optimizer, weights.shape, device)
    return Store(entry.table, weights, entry.optimizer, state)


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
        comm: "MPI.Intracomm",
        *,
        sharding: Sharding = "auto",
        optimizer: Optimizer | None = None,
        output_dtype: DTypeLike = "float32",
        device: str = "cpu",
        bounds_check: BoundsCheck = "raise",
        stochastic_rounding: bool = True,
        seed: int | None = None,
        check_finite: bool = False,
        memory_per_rank: float | None = None,
        encoders: None = None,
    ) -> None:
        @follows_data
        def construct(tables: Iterable[Table]) -> None:
            if encoders:
                raise _unsupported("encoders", _ENCODE_FIRST)
            entries, home = entries_of(tables, optimizer), get_device(device)
            settings = checked_settings(output_dtype, bounds_check, stochastic_rounding, seed, check_finite)
            requested, memory = requested_kinds(entries, sharding), checked_memory(memory_per_rank)
            asked = dataclasses.asdict(settings) | {"seed": None if seed is None else settings.seed}
            require_same(ranks, facts_of(entries) | asked)
            settings = dataclasses.replace(settings, seed=ranks.gather(settings.seed)[0])

            def draw(shards: Mapping[str, Shard]) -> dict[str, Store]:
                return {
                    name: _with_state(e, initial_rows(e.table, settings.seed, home, *shards[name][1:]), home)
                    for e in entries
                    if (name := e.table.name) in shards
                }

            filled = functools.partial(drawn_bytes, entries)
            self._assemble(ranks, entries, requested, settings, 0, home, memory, filled, draw)

        ranks = Ranks(comm)
        ranks.together(lambda: construct(tables))

    def _assemble(
        self, ranks: Ranks, entries: Sequence[Entry], requested: dict[str, Kind], settings: Settings,
        step: int, device: Device, memory: float | None, filled: Callable[[ShardingPlan], Sequence[int]],
        fill: Callable[[Mapping[str, Shard]], Mapping[str, Store]],
    ) -> None:  # fmt: skip
        plan = agreed_plan(ranks, entries, requested, settings.output_dtype, step, device, memory, filled)
        routes = Routes(Schema.of([entry.table for entry in entries]), plan)
        local = routes.local_tables(ranks.rank)
        memories = device.call(fill, {table.name: shard for shard, table in local})
        stores = [
            dataclasses.replace(memories[table.name], table=table, origin=(rows.start, columns.start))
            for (_, rows, columns), table in local
        ]
        self._pipeline = Pipeline(ranks, entries, plan, routes, stores, device, settings, step)
        self._requested, self._device = requested, device

    def input_dist(self, batch: BatchLike) -> DistributedBatch:
        """Copy and check the batch's ids, without waiting for any other rank. They travel in the next call.

        The result serves as the batch of later calls. They raise what is wrong with any rank's batch.
        """
        with self._pipeline.ranks.turn:
            return self._pipeline.input_dist(batch)

    @_collective
    def __call__(self, batch: AnyBatch, *, features: Iterable[str] | None = None) -> KeyedTensor:
        """The pooled rows of this rank's samples. All ranks must ask for the same `features`."""
        return self._pipeline.lookup(batch, features)

    @_collective
    def update(self, batch: AnyBatch, grad: GradientLike, *, max_gradient: float | None = None) -> None:
        """One step with the sum, not the mean, of the gradients of all ranks' samples."""
        self._pipeline.update(batch, grad, max_gradient)

    @_collective
    def gradients(
        self, batch: AnyBatch, grad: GradientLike, *, max_gradient: float | None = None
    ) -> Gradients:
        """The first half of `update`, for this rank's shards. Rows are numbered as in `weights(table)`."""
        return self._pipeline.gradients(batch, grad, max_gradient)

    @_collective
    def apply(self, gradients: Mapping[str, SparseGradient]) -> None:
        """The second half of `update`: one step of this rank's shards."""
        self._pipeline.apply(gradients)

    @_collective
    def sample_weight_gradients(self, batch: AnyBatch, grad: GradientLike) -> Array:
        """The gradient with respect to this rank's `batch.weights()`. Call it before `update`."""
        return self._pipeline.weight_gradients(batch, grad)

    def save(self, folder: FilePath, *, arrays: None = None) -> None:
        """Write to a folder that all ranks share. A checkpoint there is replaced whole, or not at all."""
        pipeline, ranks, saves = self._pipeline, self._pipeline.ranks, list[Save]()

        def write() -> None:
            if arrays:
                raise _unsupported("save(arrays=...)", "have one rank save them with numpy.savez")
            pipeline.begin("save")
            saves.append(save := Save(folder, ranks.gather(secrets.token_hex(8))[0], ranks.size))
            if ranks.rank == 0:
                optimizers = [entry.optimizer for entry in pipeline.entries.values()]
                about = Description(self.tables, optimizers, pipeline.settings, self.step, {})
                save.begin(about, self._requested, pipeline.plan.shards)
            ranks.agree()
            pipeline.engine._read(lambda contents: save.write(ranks.rank, list(contents.stores.values())))
            ranks.agree()
            if ranks.rank == 0:
                save.commit()

        try:
            self._device.call(ranks.together, write)
        except BaseException:
            if saves and ranks.rank == 0:  # all ranks have stopped writing
                saves[0].abandon()
            raise

    def close(self) -> None:
        """Free the collection's communicator, on all ranks. Only the local calls work afterwards."""
        ranks = self._pipeline.ranks
        if not ranks.closed:
            ranks.together(lambda: self._pipeline.begin("close"))
            ranks.close()

    encode = _refusing("encode", _ENCODE_FIRST)
    encoder = _refusing("encoder", _ENCODE_FIRST)
    resize = _refusing("resize", _REBUILD)
    set_optimizer = _refusing("set_optimizer", f"change the settings of `optimizer(table)`, or {_REBUILD}")
    reset_rows = _refusing("reset_rows", "write to `weights(table)` and `state(table)` where the shard is")
    scores = _refusing("scores", "`sample_weight_gradients(batch, queries)` gives them for a weighted batch")

    # The rest is local: a rank may call it alone.

    @property
    def plan(self) -> ShardingPlan:
        """Where every table lies."""
        return self._pipeline.plan

    @property
    def tables(self) -> tuple[Table, ...]:
        """The descriptions of the whole tables, in declared order."""
        return tuple(entry.table for entry in self._pipeline.entries.values())

    @property
    def device(self) -> str:
        """Where this rank's shards are: "cpu" or "cuda"."""
        return self._device.name

    @property
    def step(self) -> int:
        """How many calls of `update` and `apply` there have been."""
        return self._pipeline.engine._contents.step

    def _entry(self, table: str | Table) -> Entry:
        name, entries = table.name if isinstance(table, Table) else table, self._pipeline.entries
        if name not in entries:
            raise KeyError(f"there is no table {name!r}; the tables are {listed(entries)}")
        return entries[name]

    def optimizer(self, table: str | Table) -> Optimizer | None:
        """The live optimizer of a table. Change its settings on every rank."""
        return self._entry(table).optimizer

    def _store(self, table: str | Table) -> Store:
        entry, device = self._entry(table), self._device
        if store := self._pipeline.engine._contents.stores.get(entry.table.name):
            return store
        no_rows = device.rows((0, entry.table.embedding_dim), dtype_named(entry.table.dtype))
        return _with_state(entry, no_rows, device)

    @follows_data
    def shard(self, table: str | Table) -> tuple[range, range]:
        """The rows and the columns of a table that this rank holds. There may be no rows."""
        store = self._store(table)
        (top, left), (height, width) = store.origin, store.weights.shape
        return range(top, top + height), range(left, left + width)

    @follows_data
    def weights(self, table: str | Table) -> Array:
        """A live view of this rank's `shard` of a table."""
        return self._store(table).weights.view()

    @follows_data
    def state(self, table: str | Table) -> dict[str, Array]:
        """Live views of the optimizer state of this rank's `shard`, by name."""
        return {name: array.view() for name, array in self._store(table).state.items()}

    def bounds_errors(self) -> int:
        """How many ids, of all ranks, lookups and updates have skipped for being outside their tables."""
        return self._pipeline.engine.bounds_errors()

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
    comm: "MPI.Intracomm",
    *,
    sharding: Sharding | None = None,
    device: str = "cpu",
    optimizers: Iterable[type[Optimizer]] = (),
    memory_per_rank: float | None = None,
) -> ShardedEmbeddingBagCollection:
    """The collection that `save` wrote, on any number of ranks and ready to resume.

    `sharding` defaults to what the saved collection was asked for. `optimizers` lists the
    user-written classes that it uses. `tbe.load(folder)` loads it into one process instead.
    """
    ranks, bags = Ranks(comm), ShardedEmbeddingBagCollection.__new__(ShardedEmbeddingBagCollection)
    classes = ranks.together(lambda: checked_classes(optimizers))

    def attempt() -> None:
        home, memory, saved = get_device(device), checked_memory(memory_per_rank), Checkpoint(folder, classes)
        if len(set(ranks.gather(saved.token))) > 1:
            saved.require_current()  # another job may have saved between two ranks' reads
            require_same(ranks, {"the checkpoint": saved.token})
        tables, trained_by, settings, step, _ = saved.about
        entries = list(map(Entry, tables, trained_by))
        requested = requested_kinds(entries, saved.sharding if sharding is None else sharding)

        def filled(plan: ShardingPlan) -> list[int]:
            return [size * saved.occupied_bytes // sum(plan.memory) for size in plan.memory]

        read = functools.partial(saved.read, device=home, reader=ranks.rank, readers=ranks.size)
        bags._assemble(ranks, entries, requested, settings, step, home, memory, filled, read)

    retrying(lambda: ranks.together(attempt))
    return bags
