"""The stages of a call. All but `input_dist` run within `Ranks.together`, so any line may raise."""

import dataclasses
import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from jagged import KeyedJaggedTensor, KeyedTensor
from jagged._containers.keyed_tensor import trusted_keyed_tensor
from jagged._containers.view import BatchLike
from jagged.backend.caller import warn
from jagged.backend.devices import CPU, Device, to_host
from jagged.backend.dtypes import FLOAT32, ROW_ITEMSIZES, Array, dtype_named
from jagged.pickling import blank
from optim import SparseGradient
from optim._compiler.tracing import trace
from tbe._calls.batch import checked_batch, kernel_batch
from tbe._calls.gradient import (
    GradientLike,
    checked_max_gradient,
    flat_gradient,
    outputs_named,
    require_finite,
)
from tbe._collections.gradients import Gradients
from tbe._collections.trainable import EmbeddingBagCollection
from tbe._tables.schema import Schema
from tbe._tables.store import Contents, Settings, Store, by_name
from tbe.distributed._cutting import Cutter
from tbe.distributed._exactness import why_inexact
from tbe.distributed._input import DistributedBatch, Outgoing, Transit, opened
from tbe.distributed._output import OutputDist
from tbe.distributed._planner import Entry, ShardingPlan
from tbe.distributed._ranks import Ranks
from tbe.distributed._routes import Routes

AnyBatch = BatchLike | DistributedBatch
Result = TypeVar("Result")

_CALLS = ("a lookup", "update", "gradients", "sample_weight_gradients", "apply", "save", "close")
_STAGES = ("input_dist", "lookup", "output_dist", "gradient_dist", "update")
_DTYPES = list(ROW_ITEMSIZES)
_REMEMBERED = 32  # subsets of the outputs


class Stage(NamedTuple):
    """What a rank has spent on one stage."""

    seconds: float
    bytes_sent: int  # to other ranks

    def __reduce__(self) -> tuple[object, ...]:
        return blank, ("tbe.distributed:Stage", *self)


class _Backward(NamedTuple):
    """What a rank's shards need for a backward pass. Without a shard in the call, there is no batch."""

    transit: Transit
    batch: KeyedJaggedTensor | None
    gradient: KeyedTensor
    limit: float | None


def _differ(values: Sequence[int]) -> bool:
    return len(set(values)) > 1


class Pipeline:
    """A rank's engine, which holds its shards, and the schema and plan of the whole tables."""

    def __init__(
        self, ranks: Ranks, entries: Sequence[Entry], plan: ShardingPlan, routes: Routes,
        stores: Sequence[Store], device: Device, settings: Settings, step: int,
    ) -> None:  # fmt: skip
        self.ranks, self.plan, self.schema, self.settings = ranks, plan, routes.schema, settings
        self.entries = {entry.table.name: entry for entry in entries}
        # Senders have checked every id, so the shards never wait for a device to report on them.
        unchecked = dataclasses.replace(settings, bounds_check="ignore", check_finite=False)
        self.engine, self.device = (
            EmbeddingBagCollection._around(Contents(by_name(stores), True, unchecked, step), device),
            device,
        )
        self.engine._before_writes = ranks.agree  # type: ignore[method-assign,assignment]
        self.stages = dict.fromkeys(_STAGES, Stage(0.0, 0))
        self._whole, self._parts = Cutter(routes), dict[tuple[int, ...], Cutter]()
        self._buffers: dict[str, np.ndarray] = {}
        self._started = 0  # calls of input_dist
        self._waiting: list[Transit | None] = []  # its results since the last exchange; None if refused
        self._mark = 0.0, 0  # the clock, and the bytes sent, when the last stage ended
        self._stage: str | None = None

    def _lap(self, stage: str | None = None) -> None:
        self._stage = stage
        before, self._mark = self._mark, (time.perf_counter(), self.ranks.bytes_sent)
        if stage is not None:
            seconds, sent = self.stages[stage]
            self.stages[stage] = Stage(seconds + self._mark[0] - before[0], sent + self._mark[1] - before[1])

    def together(self, call: Callable[[], Result]) -> Result:
        """`Ranks.together`, with the wait at its end counted to the last stage."""
        result = self.ranks.together(call)
        self._lap(self._stage)
        return result

    def _cutter(self, places: tuple[int, ...] | None) -> Cutter:
        if places is None or len(places) == len(self.schema.outputs):
            return self._whole
        if places not in self._parts:
            if len(self._parts) >= _REMEMBERED:
                self._parts.clear()
            self._parts[places] = Cutter(Routes(self.schema.only(places), self.plan))
        return self._parts[places]

    def _transit(self, cutter: Cutter, batch: BatchLike, schema: Schema | None) -> Transit:
        needed = None if schema is None else schema.features
        return Transit(self.ranks, Outgoing(cutter, batch, needed, self.device, self.settings.bounds_check))

    def input_dist(self, batch: BatchLike) -> DistributedBatch:
        self._lap()
        transit: Transit | Exception
        try:
            transit = self.device.call(self._transit, self._whole, batch, self.schema)
        except Exception as error:  # all ranks hear of it when the batch is used
            transit = error
        self._started += 1
        self._waiting.append(transit if isinstance(transit, Transit) else None)
        self._lap("input_dist")
        return DistributedBatch(self.ranks, self._started, transit)

    def begin(self, call: str, *facts: int) -> list[list[int]]:
        """Every call starts with the same agreement, so ranks that are out of step find out."""
        calls, *rest = self.ranks.agree(_CALLS.index(call), *facts)
        if _differ(calls):
            made = {_CALLS[call]: calls.index(call) for call in calls}
            raise RuntimeError(
                "every rank must make the same call, but they made "
                + " and ".join(f"{call} (rank {rank})" for call, rank in made.items())
            )
        return rest

    def _receive(self, call: str, batch: AnyBatch, places: tuple[int, ...] | None) -> tuple[Transit, Routes]:
        """Bring a batch to the shards, and start later ones. The routes are those of the outputs in use."""
        self._lap()
        ranks, cutter, waiting, self._waiting = self.ranks, self._cutter(places), self._waiting, []
        if isinstance(batch, DistributedBatch):
            serial, transit = opened(batch, ranks)
        else:  # weight gradients are laid out as all of a dict's keys are
            schema = None if call == "sample_weight_gradients" else cutter.routes.schema
            serial, transit = 0, self._transit(cutter, batch, schema)
        outputs = 0 if cutter is self._whole else 1 + zlib.crc32(repr(places).encode())
        refused = [i for i, later in enumerate(waiting) if later is None]
        ahead = zlib.crc32(repr((len(waiting), refused)).encode())
        started, serials, outputs_of, ahead_of = self.begin(call, self._started, serial, outputs, ahead)
        if _differ(started):
            raise RuntimeError(
                f"every rank must call input_dist equally often; the counts are {sorted(set(started))}"
            )
        if _differ(serials):
            given = [f"the result of exchange {n}" if n else "something else" for n in sorted(set(serials))]
            raise ValueError(f"all ranks must pass the same input_dist's result, or none may; got {given}")
        if _differ(outputs_of):
            raise ValueError("every rank must give the same features, or gradients for the same outputs")

        if not transit.is_sent:
            if error := transit.announce():
                raise error
            ranks.agree()  # nobody allocates for a batch that is past another rank's limit
            transit.send(wait=True)
        # Later batches travel while this one is computed. One that cannot is left for the call that uses it.
        for later in () if _differ(ahead_of) else waiting:
            if later and not later.is_sent and not any(*ranks.agree(later.announce() is not None)):
                later.send(wait=False)
        if transit.skipped and self.settings.bounds_check == "warn":
            complaints = enumerate(ranks.gather(transit.outgoing.complaint))
            first = next(f"rank {rank}: {text}" for rank, text in complaints if text)
            warn(f"skipped {transit.skipped} bad id(s); {first}")
        if cutter.routes.keys[ranks.rank]:
            transit.joined(self.device)
        self._lap("input_dist")
        return transit, cutter.routes

    def lookup(self, batch: AnyBatch, features: Iterable[str] | None) -> KeyedTensor:
        places = None if features is None else self.schema.places_of_features(features)
        transit, routes = self._receive("a lookup", batch, places)
        dtype, output = dtype_named(self.settings.output_dtype), OutputDist(self.ranks, routes, self._buffers)
        computed = FLOAT32 if routes.sums else dtype
        pooled = output.joined(transit.samples, computed)
        if keys := routes.keys[self.ranks.rank]:
            with self.engine._queue, self.engine._ordering:
                plan = self.engine._plan_of_features(keys)
                joined = checked_batch(plan, transit.joined(self.device))
                into = pooled if self.device is CPU else self.device.rows(pooled.shape, computed)
                pooled = to_host(self.engine._look_up(plan, joined, kernel_batch(plan, joined), into))
        self._lap("lookup")
        out = self.device.put(output.forward(pooled, transit.samples, transit.outgoing.divisors, dtype))
        self.engine._bounds.skipped += transit.skipped
        self._lap("output_dist")
        return trusted_keyed_tensor(routes.schema.keys, routes.schema.dims, out)

    def _checked_rules(self) -> int:
        """Refuse a step that shards cannot take exactly, and give a checksum of what the step does."""
        checksum, seen, step = 0, {}, self.engine._contents.step + 1
        for table, optimizer in self.entries.values():
            if optimizer is None:
                continue
            key = id(optimizer), table.embedding_dim, self.plan.sharding[table.name]
            if key not in seen:
                if reason := why_inexact(table, optimizer, key[2], self.ranks.size, step):
                    raise ValueError(reason)
                program, numbers = trace(optimizer, step, table.embedding_dim)
                seen[key] = repr(program).encode() + np.array(numbers, FLOAT32).tobytes()
            checksum = zlib.crc32(seen[key], checksum)
        return checksum

    def _agree_on_step(self, rules: int, *facts: int) -> list[list[int]]:
        checksums, *rest = self.ranks.agree(rules, *facts)
        if _differ(checksums):
            rank = next(rank for rank, checksum in enumerate(checksums) if checksum != checksums[0])
            raise ValueError(
                f"the optimizers' settings differ between rank 0 and rank {rank}; change them on every rank"
            )
        return rest

    def _backward(self, call: str, batch: AnyBatch, grad: GradientLike, limit: float | None) -> _Backward:
        transit, routes = self._receive(call, batch, outputs_named(self.schema, grad))
        outgoing, schema, limit = transit.outgoing, routes.schema, checked_max_gradient(limit)
        gradient = to_host(flat_gradient(schema, self.device, [outgoing.samples] * len(schema.keys), grad))
        if self.settings.check_finite and call != "sample_weight_gradients":
            weights = gradient[:0] if outgoing.weights is None else outgoing.weights
            require_finite({"grad": gradient, "the batch's weights": weights})
        rules = self._checked_rules() if call == "update" else 0
        bits = -1 if limit is None else int(np.float32(abs(limit)).view(np.int32))
        limits, dtypes = self._agree_on_step(rules, bits, _DTYPES.index(gradient.dtype.name))
        if _differ(limits):
            raise ValueError(f"max_gradient must be the same on every rank; this one has {limit}")
        if _differ(dtypes) or routes.means:
            gradient = gradient.astype(FLOAT32, copy=False)
        output, keys = OutputDist(self.ranks, routes, self._buffers), routes.keys[self.ranks.rank]
        joined = self.device.put(output.backward(gradient, transit.samples, outgoing.divisors, limit))
        self._lap("gradient_dist")
        keyed = trusted_keyed_tensor(keys, routes.dims(self.ranks.rank), joined)
        return _Backward(transit, transit.joined(self.device) if keys else None, keyed, limit)

    def update(self, batch: AnyBatch, grad: GradientLike, max_gradient: float | None) -> None:
        transit, joined, gradient, limit = self._backward("update", batch, grad, max_gradient)
        if joined is None:
            self.engine.apply({})
        else:
            self.engine.update(joined, gradient, max_gradient=limit)
        self.engine._bounds.skipped += transit.skipped
        self._lap("update")

    def gradients(self, batch: AnyBatch, grad: GradientLike, max_gradient: float | None) -> Gradients:
        transit, joined, gradient, limit = self._backward("gradients", batch, grad, max_gradient)
        found = {} if joined is None else self.engine.gradients(joined, gradient, max_gradient=limit)
        self.engine._bounds.skipped += transit.skipped
        self._lap("update")
        return Gradients({name: found[name] for name in self.entries if name in found})

    def apply(self, gradients: Mapping[str, SparseGradient]) -> None:
        self._lap()
        self.begin("apply")
        if self.settings.check_finite and isinstance(gradients, Mapping):
            require_finite(
                {
                    f"the gradient of table {n!r}": g.values
                    for n, g in gradients.items()
                    if isinstance(g, SparseGradient)
                }
            )
        for table in gradients if isinstance(gradients, Mapping) else ():
            name = getattr(table, "name", table)
            if name in self.entries and name not in self.engine._contents.stores:
                raise ValueError(f"this rank holds no shard of table {name!r}")
        self._agree_on_step(self._checked_rules())
        self.engine.apply(gradients)
        self._lap("update")

    def weight_gradients(self, batch: AnyBatch, grad: GradientLike) -> Array:
        transit, joined, gradient, _ = self._backward("sample_weight_gradients", batch, grad, None)
        if transit.outgoing.weights is None and (transit.outgoing.size or not transit.weighted):
            raise ValueError("the batch has no per-sample weights to take a gradient for")
        found = None if joined is None else to_host(self.engine.sample_weight_gradients(joined, gradient))
        self.engine._bounds.skipped += transit.skipped
        return self.device.put(transit.send_back(found))
