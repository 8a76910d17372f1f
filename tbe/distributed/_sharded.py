"""The collection that users call."""

from __future__ import annotations

import dataclasses
import functools
import secrets
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Concatenate, NoReturn, ParamSpec, TypeVar

from numpy.typing import DTypeLike

from jagged import Encoder, KeyedJaggedTensor, KeyedTensor
from jagged._arguments import ArrayLike
from jagged._containers.keyed_jagged_tensor import BatchLike, as_batch
from jagged._containers.keyed_tensor import trusted_keyed_tensor
from jagged._storage.files import FilePath
from jagged.backend.devices import Device, follows_data, get_device, to_host
from jagged.backend.dtypes import FLOAT32, Array, dtype_named
from optim import Optimizer, SparseGradient
from optim._losses.kernel import not_finite_error, replace_with_gradient
from optim._losses.tracing import Loss, trace_loss
from tbe._calls.gradient import (
    GradientLike,
    checked_block,
    checked_max_gradient,
    outputs_named,
    require_finite,
)
from tbe._checkpoint.arrays import UserArrays, array_tensors, replace_kept
from tbe._checkpoint.folder import Checkpoint, Save, retrying
from tbe._checkpoint.optimizers import checked_classes
from tbe._collections.encoding import encode
from tbe._collections.gradients import Gradients
from tbe._tables.encoders import EncodersByTable, checked_encoders, has_unknown_row
from tbe._tables.initial import initial_rows
from tbe._tables.shard import Shard
from tbe._tables.store import BoundsCheck, Contents, Store, by_name, checked_settings, fresh_state
from tbe._tables.table import Table
from tbe.distributed._input import DistributedBatch, Transit
from tbe.distributed._pipeline import AnyBatch, Pipeline, Stage, all_finite
from tbe.distributed._planner import (
    Entry,
    Sharding,
    ShardingPlan,
    checked_memory,
    entries_of,
    requested_kinds,
    shard_on,
)
from tbe.distributed._ranks import Ranks
from tbe.distributed._setup import agreed_plan, drawn_bytes, facts_of_encoders, facts_of_tables, require_same

if TYPE_CHECKING:
    from mpi4py import MPI

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Sharded = TypeVar("Sharded", bound=Pipeline)

_REBUILD = "save it, and make a new one whose tables have rows of `tbe.load(folder)` as their `init`"


def _unsupported(what: str, way_out: str) -> NotImplementedError:
    return NotImplementedError(f"a sharded collection does not support {what}; {way_out}")


def _collective(
    method: Callable[Concatenate[Sharded, Arguments], Result],
) -> Callable[Concatenate[Sharded, Arguments], Result]:
    """Run a method within `Ranks.together`. Even one rank's mix of GPUs is then refused on all."""
    located = follows_data(method)

    @functools.wraps(method)
    def call(self: Sharded, /, *arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        with self._ranks.turn:
            try:
                with self._ranks.together():
                    return located(self, *arguments, **options)
            finally:
                self._enter(None)

    return call


def _new_store(entry: Entry, encoder: Encoder | None, shard: Shard, seed: int, device: Device) -> Store:
    table, optimizer = entry
    weights = initial_rows(table, seed, device, shard.rows, shard.columns, has_unknown_row(encoder))
    state = fresh_state(table, optimizer, weights.shape, device)
    origin = shard.rows.start, shard.columns.start
    return Store(table, weights, optimizer, state, origin=origin, encoder=encoder)


def _checksum(tensors: Mapping[str, Array]) -> int:
    checksum = 0
    for name in sorted(tensors):
        tensor = to_host(tensors[name])
        checksum = zlib.crc32(repr((name, tensor.dtype, tensor.shape)).encode(), checksum)
        checksum = zlib.crc32(tensor.tobytes(), checksum)
    return checksum


class ShardedEmbeddingBagCollection(Pipeline):
    """An `EmbeddingBagCollection` whose tables are spread over the ranks of an mpi4py communicator.

    Every rank makes the same calls in the same order, each with its own samples, and gets what one
    process would for those samples of the joined batch. What is wrong on one rank raises on all.

    - `sharding`: "auto", "table", "row", "column", or a dict of those by table.
    - `memory_per_rank`: limits the bytes of weights and state. By default a rank has its share of the
      machine's memory.
    - `encoders`: by table, a `Vocabulary` or `Hasher`, which must be the same on all ranks.
    """

    def __init__(
        self,
        tables: Iterable[Table],
        comm: MPI.Intracomm,
        *,
        sharding: Sharding = "auto",
        optimizer: Optimizer | None = None,
        output_dtype: DTypeLike = "float32",
        device: str = "cpu",
        bounds_check: BoundsCheck = "raise",
        stochastic_rounding: bool = True,
        seed: int | None = None,
        check_finite: bool = True,
        memory_per_rank: float | None = None,
        encoders: EncodersByTable | None = None,
    ) -> None:
        ranks = Ranks(comm)
        with ranks.together():
            entries = entries_of(tables, optimizer)
            tables = [entry.table for entry in entries]
            home = get_device(device)
            settings = checked_settings(output_dtype, bounds_check, stochastic_rounding, seed, check_finite)
            coders = checked_encoders(encoders, tables)
            kinds = requested_kinds(entries, sharding)
            memory = checked_memory(memory_per_rank)

            facts = facts_of_tables(entries) | facts_of_encoders(tables, coders)
            facts |= dataclasses.asdict(settings) | {"seed": None if seed is None else settings.seed}
            require_same(ranks, facts)
            settings = dataclasses.replace(settings, seed=ranks.gather(settings.seed)[0])
            filled = functools.partial(drawn_bytes, tables)
            plan = agreed_plan(ranks, entries, kinds, settings.output_dtype, home, memory, filled)

            stores = []
            for entry, encoder in zip(entries, coders):
                shard = shard_on(ranks.rank, plan, entry.table)
                stores.append(home.call(_new_store, entry, encoder, shard, settings.seed, home))
            self._start(Contents(by_name(stores), True, settings), plan, kinds, ranks, home)

    def input_dist(self, batch: BatchLike) -> DistributedBatch:
        """Copy and check the batch's ids, without waiting for any other rank. They travel in the next call.

        The result serves as the batch of later calls. They raise what is wrong with any rank's batch.
        """
        with self._ranks.turn:
            self._enter("input_dist")
            transit: Transit | Exception
            try:
                checked = self._device.call(as_batch, batch, self._schema.features)
                transit = self._device.call(
                    Transit, checked, self._cutter(None), self._contents, self._device
                )
            except Exception as error:  # All ranks hear of it when the batch is used.
                transit = error
            finally:
                self._enter(None)
            self._input_dists += 1
            self._upcoming.append(DistributedBatch(self._ranks, self._input_dists, transit))
            return self._upcoming[-1]

    @_collective
    def __call__(self, batch: AnyBatch, *, features: Iterable[str] | None = None) -> KeyedTensor:
        """The pooled rows of this rank's samples. All ranks must ask for the same `features`."""
        outputs = None if features is None else self._schema.places_of_features(features)
        routes, transit = self._receive("a lookup", batch, outputs)
        pooled = self._pool(routes, transit, dtype_named(self._contents.settings.output_dtype))
        self._skipped += transit.skipped
        return trusted_keyed_tensor(routes.schema.keys, routes.schema.dims, pooled, self._device)

    @_collective
    def update(self, batch: AnyBatch, grad: GradientLike, *, max_gradient: float | None = None) -> None:
        """One step with the sum, not the mean, of the gradients of all ranks' samples."""
        max_gradient = checked_max_gradient(max_gradient)
        routes, transit = self._receive("update", batch, outputs_named(self._schema, grad))
        gradient = self._checked_gradient(routes, transit, grad, self._contents.settings.check_finite)
        self._step(routes, transit, gradient, max_gradient)

    @_collective
    def minimize(
        self, loss: Loss, batch: AnyBatch, *arrays: ArrayLike, max_gradient: float | None = None
    ) -> Array:
        """One step down the sum of the losses of all ranks' samples. Returns this rank's, before the step.

        The loss runs on each rank's own samples and `arrays`, and must read the same outputs on all.
        """
        device = self._device
        schema = self._schema
        check_finite = self._contents.settings.check_finite
        max_gradient = checked_max_gradient(max_gradient)
        frozen = {output.key for output in schema.outputs if not output.table.trainable}
        traced = trace_loss(loss, dict(zip(schema.keys, schema.dims)), arrays, device, frozen)
        routes, transit = self._receive("minimize", batch, schema.places_of_keys(traced.keys, "rows"))
        rows = self._pool(routes, transit, FLOAT32)
        self._enter("update")
        losses = replace_with_gradient(traced, device, rows, check_finite)
        if check_finite:
            self._require_finite_weights(transit)
            if not all_finite(losses):
                raise not_finite_error(losses)
        self._step(routes, transit, to_host(rows), max_gradient)
        return losses

    @_collective
    def gradients(
        self, batch: AnyBatch, grad: GradientLike, *, max_gradient: float | None = None
    ) -> Gradients:
        """The first half of `update`, for this rank's shards. Rows are numbered as in `weights(table)`."""
        max_gradient = checked_max_gradient(max_gradient)
        routes, transit = self._receive("gradients", batch, outputs_named(self._schema, grad))
        gradient = self._checked_gradient(routes, transit, grad, self._contents.settings.check_finite)
        joined = self._send_gradient(routes, transit, gradient, max_gradient)
        found = Gradients({})
        if self._holds_part_of(routes):
            found = self._shards.gradients(transit.joined(self._device), joined, max_gradient=max_gradient)
        self._skipped += transit.skipped
        return Gradients({name: found[name] for name in self._contents.stores if name in found})

    @_collective
    def apply(self, gradients: Mapping[str, SparseGradient | ArrayLike]) -> None:
        """The second half of `update`: one step of this rank's shards, with this rank's `gradients`.

        A dense array has the shape of `weights(table)`. A table's `t` advances if any rank names it.
        """
        self._enter("update")
        self._begin("apply")
        if not isinstance(gradients, Mapping):
            raise TypeError(
                f"gradients must map table names to SparseGradient, got {type(gradients).__name__}"
            )
        named = set()
        own = {}
        for table, gradient in gradients.items():
            store = self._contents.store(table)
            name = store.table.name
            label = f"the gradient of this rank's shard of table {name!r}"
            if isinstance(gradient, SparseGradient):
                values = gradient.values
            else:
                values = checked_block(self._device, gradient, store.weights.shape, label)
            if len(values) and not len(store.weights):
                raise ValueError(f"this rank holds no shard of table {name!r}")
            if self._contents.settings.check_finite and not all_finite(values):
                require_finite({label: values})
            if store.optimizer is None:
                raise ValueError(f"table {name!r} is frozen, so it takes no gradient")
            if len(store.weights):
                own[table] = gradient
            named.add(name)

        is_named = self._ranks.on_any_rank([name in named for name in self._contents.stores])
        trained = [name for name, flag in zip(self._contents.stores, is_named) if flag]
        self._require_same_rules(trained)
        if own:
            self._shards.apply(own)
        else:
            self._ranks.agree()  # The others agree just before they write.
        self._count_step(trained)

    @_collective
    def sample_weight_gradients(self, batch: AnyBatch, grad: GradientLike) -> Array:
        """The gradient with respect to this rank's `batch.weights()`. Call it before `update`."""
        routes, transit = self._receive("sample_weight_gradients", batch, outputs_named(self._schema, grad))
        if transit.weights is None and (len(transit.bags.ids) or not transit.weighted):
            raise ValueError("the batch has no per-sample weights to take a gradient for")
        gradient = self._checked_gradient(routes, transit, grad, check_finite=False)
        joined = self._send_gradient(routes, transit, gradient, None)
        found = None
        if self._holds_part_of(routes):
            found = to_host(self._shards.sample_weight_gradients(transit.joined(self._device), joined))
        self._skipped += transit.skipped
        return self._device.put(transit.send_back(self._ranks, found))

    @_collective
    def save(self, folder: FilePath, *, arrays: UserArrays | None = None) -> None:
        """Write to a folder that all ranks share. A checkpoint there is replaced whole, or not at all.

        It holds the encoders too, and rank 0's `arrays`, for `tbe.load_arrays`. The other ranks pass the
        same, or none. Without `arrays`, those of the folder that this collection came from are kept.
        """
        ranks = self._ranks
        contents = self._contents
        checksum = -1
        if arrays is not None:
            tensors = array_tensors(arrays)
            checksum = _checksum(tensors)
            contents = dataclasses.replace(contents, arrays=tensors)
        (checksums,) = self._begin("save", checksum)
        if checksum not in (-1, checksums[0]):
            raise ValueError(
                "a folder holds rank 0's arrays, and this rank's would be lost; pass the same or None"
            )

        save = Save(folder, ranks.gather(secrets.token_hex(8))[0], ranks.size)
        try:
            if ranks.rank == 0:
                save.begin(contents, self._sharding, self._sharding_plan.shards)
            ranks.agree()
            self._shards._read(lambda shards: save.write(ranks.rank, shards.stores.values()))
            ranks.agree()
            if ranks.rank == 0:
                save.commit()
        except BaseException as error:
            ranks.share(error)  # After this, all ranks have stopped writing.
            if ranks.rank == 0:
                save.abandon()
            raise
        if arrays is not None:
            replace_kept(self._contents, contents.arrays)

    def close(self) -> None:
        """Free the collection's communicator, on all ranks. Only the local calls work afterwards."""
        with self._ranks.turn:
            if not self._ranks.closed:
                with self._ranks.together():
                    self._begin("close")
                self._ranks.close()

    # The rest is local: a rank may call it alone.

    @follows_data
    def encode(
        self,
        data: object,
        *,
        features: Iterable[str] | None = None,
        rows: bool | Iterable[str] = (),
        weights: Mapping[str, object] | None = None,
    ) -> KeyedJaggedTensor:
        """A host batch of rows from this rank's raw ids, as `EmbeddingBagCollection.encode` gives."""
        schema = self._schema
        if features is not None:
            schema = schema.only(schema.places_of_features(features))
        if weights is not None:
            if not isinstance(weights, Mapping):
                raise TypeError(f"weights must be a dict by feature, got {type(weights).__name__}")
            unread = self._schema.features.keys() - schema.features.keys()
            weights = {name: source for name, source in weights.items() if name not in unread}
        encoders = {name: self._encoders[name] for name in schema.features if name in self._encoders}
        return encode(data, list(schema.features), encoders, rows, weights)

    @property
    def plan(self) -> ShardingPlan:
        """Where every table lies."""
        return self._sharding_plan

    @property
    def tables(self) -> tuple[Table, ...]:
        """The descriptions of the whole tables, in declared order."""
        return tuple(store.table for store in self._contents.stores.values())

    @property
    def device(self) -> str:
        """Where this rank's shards are: "cpu" or "cuda"."""
        return self._device.name

    @property
    def step(self) -> int:
        """How many calls of `update`, `minimize` and `apply` there have been."""
        return self._contents.step

    def optimizer(self, table: str | Table) -> Optimizer | None:
        """The live optimizer of a table. Change its settings on every rank."""
        return self._contents.store(table).optimizer

    def encoder(self, table: str | Table) -> Encoder | None:
        """The encoder of a table, or None for one whose ids are its rows."""
        return self._contents.store(table).encoder

    def shard(self, table: str | Table) -> tuple[range, range]:
        """The rows and the columns of a table that this rank holds. There may be no rows."""
        shard = shard_on(self._ranks.rank, self._sharding_plan, self._contents.store(table).table)
        return shard.rows, shard.columns

    def weights(self, table: str | Table) -> Array:
        """A live view of this rank's `shard` of a table."""
        return self._contents.store(table).weights.view()

    def state(self, table: str | Table) -> dict[str, Array]:
        """Live views of the optimizer state of this rank's `shard`, by name."""
        return {name: array.view() for name, array in self._contents.store(table).state.items()}

    def bounds_errors(self) -> int:
        """How many ids, of all ranks, lookups and updates have skipped for being outside their tables."""
        return self._skipped

    def profile(self) -> dict[str, Stage]:
        """This rank's `(seconds, bytes_sent)` so far, by stage. Time spent waiting for others counts."""
        return dict(self._stages)

    def resize(self, table: str | Table, num_embeddings: int, *, encoder: Encoder | None = None) -> NoReturn:
        """Not supported when sharded."""
        raise _unsupported("resize", _REBUILD)

    def set_optimizer(self, table: str | Table, optimizer: Optimizer | None) -> NoReturn:
        """Not supported when sharded."""
        raise _unsupported("set_optimizer", f"change the settings of `optimizer(table)`, or {_REBUILD}")

    def reset_rows(self, table: str | Table, rows: ArrayLike) -> NoReturn:
        """Not supported when sharded."""
        raise _unsupported("reset_rows", "write to `weights(table)` and `state(table)` where the shard is")

    def scores(self, batch: AnyBatch, queries: GradientLike) -> NoReturn:
        """Not supported when sharded."""
        raise _unsupported("scores", "`sample_weight_gradients` gives them for a batch with weights")

    def __reduce__(self) -> NoReturn:
        raise TypeError("a sharded collection cannot be pickled or copied; use save and tbe.distributed.load")

    def __repr__(self) -> str:
        where = f"rank {self._ranks.rank} of {self._ranks.size} on {self.device}"
        plan = repr(self.plan).replace("\n", "\n  ")
        return f"{type(self).__name__}({where}\n  {plan}\n)"


def load(
    folder: FilePath,
    comm: MPI.Intracomm,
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
    ranks = Ranks(comm)
    with ranks.together():
        classes = checked_classes(optimizers)
        home = get_device(device)
        memory = checked_memory(memory_per_rank)

    def attempt() -> ShardedEmbeddingBagCollection:
        with ranks.together():
            saved = Checkpoint(folder, classes)
            if len(set(ranks.gather(saved.token))) > 1:
                saved.require_current()  # Another job may have saved between two ranks' reads.
                require_same(ranks, {"the checkpoint": saved.token})
            entries = [Entry(store.table, store.optimizer) for store in saved.contents.stores.values()]
            kinds = requested_kinds(entries, saved.sharding if sharding is None else sharding)

            def filled(plan: ShardingPlan) -> list[int]:
                return [size * saved.occupied_bytes // sum(plan.memory) for size in plan.memory]

            output_dtype = saved.contents.settings.output_dtype
            plan = agreed_plan(ranks, entries, kinds, output_dtype, home, memory, filled)
            wanted = {table.name: shard_on(ranks.rank, plan, table) for table, _ in entries}
            contents = home.call(saved.read, wanted, home, ranks.rank, ranks.size)
            collection = ShardedEmbeddingBagCollection.__new__(ShardedEmbeddingBagCollection)
            collection._start(contents, plan, kinds, ranks, home)
            return collection

    return retrying(attempt)
