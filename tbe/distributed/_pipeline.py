"""The stages of a call, and the points at which ranks check that all is well."""

import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jagged import KeyedJaggedTensor
from jagged.backend.caller import warn
from jagged.backend.devices import CPU, Device, to_host
from jagged.backend.dtypes import FLOAT32, ROW_ITEMSIZES, Array, dtype_named
from jagged.backend.runtime.commit import Commit
from jagged.internal import as_batch, view_of
from optim.internal import trace
from tbe._collections.gradients import Gradients
from tbe._engine.calls import checked_limit, flat_gradient
from tbe._engine.engine import Engine
from tbe._tables.store import Contents, Settings, Store
from tbe.distributed._exactness import why_inexact
from tbe.distributed._input import DistributedBatch, Outgoing
from tbe.distributed._output import OutputDist
from tbe.distributed._planner import Entry, ShardingPlan
from tbe.distributed._ranks import Ranks
from tbe.distributed._routes import Routes

_CALLS = ("a lookup", "update", "gradients", "sample_weight_gradients", "apply", "save")
_STAGES = ("input_dist", "lookup", "output_dist", "gradient_dist", "update")
_DTYPES = list(ROW_ITEMSIZES)


class Stage(NamedTuple):
    seconds: float
    bytes_sent: int  # to other ranks


class Pipeline:
    """Every method but `input_dist` is entered through `begin`, on all ranks."""

    def __init__(
        self,
        ranks: Ranks,
        entries: Sequence[Entry],
        plan: ShardingPlan,
        routes: Routes,
        stores: Sequence[Store],
        device: Device,
        settings: Settings,
        step: int,
    ) -> None:
        self.ranks, self.entries, self.plan, self.routes = ranks, entries, plan, routes
        self.device, self.settings = device, settings
        # Senders have checked every id, so the shards never wait for a device to report on them.
        unchecked = Settings("float32", "ignore", settings.stochastic_rounding, settings.seed)
        self.local = Engine(Contents(stores, True, unchecked, step), device)
        self.skipped = 0
        self.stages = dict.fromkeys(_STAGES, Stage(0.0, 0))
        self._output = OutputDist(ranks, routes)
        self._started = 0
        self._waiting: list[DistributedBatch] = []  # those whose ids have not been sent yet
        self._clock = 0.0

    def _lap(self, stage: str, sent: int = 0) -> None:
        before, self._clock = self._clock, time.perf_counter()
        seconds, total = self.stages[stage]
        self.stages[stage] = Stage(seconds + self._clock - before, total + sent)

    def _start(self, batch: Any) -> DistributedBatch:
        outgoing: Outgoing | Exception
        try:
            batch = as_batch(batch, self.routes.schema.features)
            if view_of(batch).device not in (CPU, self.device):
                raise ValueError("the batch is on cuda and the tables on the cpu; use batch.to('cpu')")
            outgoing = Outgoing(self.routes, batch.to(CPU), self.settings.bounds_check)
        except Exception as error:  # the other ranks hear of it with the sizes
            outgoing = error
        self._started += 1
        self._waiting.append(DistributedBatch(self.ranks, self.routes, self._started, outgoing))
        return self._waiting[-1]

    def input_dist(self, batch: Any) -> DistributedBatch:
        self._clock = time.perf_counter()
        started = self._start(batch)
        self._lap("input_dist")
        return started

    def begin(self, call: str, batch: Any = None) -> None:
        """Every call starts with the same small exchange, so ranks that are out of step find out."""
        self._clock, error, serial = time.perf_counter(), None, 0
        if isinstance(batch, DistributedBatch):
            serial = batch._serial
            if batch._ranks is not self.ranks:
                error = ValueError("the batch comes from the input_dist of another collection")
        calls, started, serials = self.ranks.agree(error, (_CALLS.index(call), self._started, serial))
        if len(set(calls)) > 1:
            raise RuntimeError(
                f"every rank must make the same call, but they made {[_CALLS[c] for c in calls]}"
            )
        if len(set(started)) > 1:
            raise RuntimeError(
                f"every rank must call input_dist equally often; the counts are {list(started)}"
            )
        if len(set(serials)) > 1:
            given = [f"the result of exchange {n}" if n else "something else" for n in serials]
            raise ValueError(f"all ranks must pass the same input_dist's result, or none may; got {given}")

    def receive(self, call: str, batch: Any) -> DistributedBatch:
        self.begin(call, batch)
        batch = batch if isinstance(batch, DistributedBatch) else self._start(batch)
        sent = 0
        while self._waiting:  # later batches travel while this one is computed
            sent += self._waiting.pop(0)._send_ids()
        batch._arrive()
        if batch._skipped and self.settings.bounds_check == "warn":
            complaints = enumerate(self.ranks.gather(batch._outgoing.complaint))
            first = next(f"rank {rank}: {text}" for rank, text in complaints if text)
            with self.ranks.together():  # one rank's filters may turn it into an error
                warn(f"skipped {batch._skipped} bad id(s); {first}")
        self._lap("input_dist", sent)
        return batch

    @property
    def step(self) -> int:
        return self.local.now.step

    def _joined(self, batch: DistributedBatch, stage: str) -> KeyedJaggedTensor:
        self._lap(stage)
        joined = batch._joined(self.local.now.plan.schema.keys, self.device)
        self._lap("input_dist")
        return joined

    def lookup(self, batch: DistributedBatch) -> Array:
        dtype = dtype_named(self.settings.output_dtype)
        computed = FLOAT32 if self.routes.sums else dtype
        with self.ranks.together():
            pooled = self._output.joined(batch._samples, computed)
            if self.local.now.stores:
                into = pooled if self.device is CPU else None
                pooled = to_host(
                    self.local.pool(self._joined(batch, "lookup"), None, computed, into).values()
                )
            self._lap("lookup")
        out = self.device.put(self._output.forward(pooled, batch._samples, batch._outgoing.divisors, dtype))
        self.skipped += batch._skipped
        self._lap("output_dist", self._output.sent)
        return out

    def _checked_rules(self) -> int:
        """Refuse a step that shards cannot take exactly, and give a checksum of what the step does."""
        checksum, seen, step = 0, {}, self.step + 1
        for table, optimizer in self.entries:
            if optimizer is None:
                continue
            key = id(optimizer), table.embedding_dim, self.plan.sharding[table.name]
            if key not in seen:
                if reason := why_inexact(table, optimizer, key[2], self.ranks.size, step):
                    raise ValueError(reason)
                program, numbers = trace(optimizer, step, table.embedding_dim)
                seen[key] = np.array([len(program.nodes), *numbers], FLOAT32).tobytes()
            checksum = zlib.crc32(seen[key], checksum)
        return checksum

    def _agree_on_step(self, error: Exception | None, rules: int, *facts: int) -> list[tuple[int, ...]]:
        checksums, *rest = self.ranks.agree(error, (rules, *facts))
        if len(set(checksums)) > 1:
            rank = next(rank for rank, checksum in enumerate(checksums) if checksum != checksums[0])
            raise ValueError(
                f"the optimizers' settings differ between rank 0 and rank {rank}; change them on every rank"
            )
        return rest

    def send_gradient(
        self, batch: DistributedBatch, grad: Any, max_gradient: Any, steps: bool
    ) -> tuple[np.ndarray, float | None]:
        """The gradient of this rank's shards for all samples, and the checked `max_gradient`."""
        outgoing, error, rules, facts = batch._outgoing, None, 0, (0, 0)
        try:
            schema = self.routes.schema
            limit = checked_limit(max_gradient)
            gradient = to_host(
                flat_gradient(schema, self.device, [outgoing.samples] * len(schema.keys), grad)
            )
            rules = self._checked_rules() if steps else 0
            bits = -1 if limit is None else int(np.float32(abs(limit)).view(np.int32))
            facts = bits, _DTYPES.index(gradient.dtype.name)
        except Exception as caught:
            error = caught
        limits, dtypes = self._agree_on_step(error, rules, *facts)
        if len(set(limits)) > 1:
            raise ValueError(f"max_gradient must be the same on every rank; this one has {max_gradient}")
        if len(set(dtypes)) > 1 or self.routes.means:
            gradient = gradient.astype(FLOAT32, copy=False)
        joined = self._output.backward(gradient, batch._samples, outgoing.divisors, limit)
        self._lap("gradient_dist", self._output.sent)
        return joined, limit

    def _step(self, take: Callable[[Callable[[Commit], None]], None]) -> None:
        """`take(finish)` is the engine's step. All ranks agree between what can fail and the first write."""
        agreed = False

        def finish(commit: Commit) -> None:
            nonlocal agreed
            agreed = True
            self.ranks.agree(None)
            commit.run()

        try:
            take(finish)
        except Exception as error:
            if not agreed:
                self.ranks.agree(error)
            raise
        self._lap("update")

    def update(self, batch: DistributedBatch, gradient: np.ndarray, limit: float | None) -> None:
        local = self.local
        if local.now.stores:
            self._step(
                lambda finish: local.update(
                    self._joined(batch, "update"), self.device.put(gradient), limit, finish
                )
            )
        else:
            self._step(lambda finish: local.apply({}, finish))
        self.skipped += batch._skipped

    def gradients(self, batch: DistributedBatch, gradient: np.ndarray, limit: float | None) -> Gradients:
        found = Gradients()
        with self.ranks.together():
            if self.local.now.stores:
                found |= self.local.gradients(self._joined(batch, "update"), self.device.put(gradient), limit)
        self.skipped += batch._skipped
        self._lap("update")
        return Gradients({t.name: found[t.name] for t, _ in self.entries if t.name in found})

    def apply(self, gradients: Any) -> None:
        error, rules = None, 0
        try:
            rules = self._checked_rules()
            for table in gradients if isinstance(gradients, dict) else ():
                name = getattr(table, "name", table)
                if name in self.plan.shards and name not in self.local.now.stores:
                    raise ValueError(f"this rank holds no shard of table {name!r}")
        except Exception as caught:
            error = caught
        self._agree_on_step(error, rules)
        self._step(lambda finish: self.local.apply(gradients, finish))

    def weight_gradients(self, batch: DistributedBatch, gradient: np.ndarray) -> Array:
        outgoing, found = batch._outgoing, np.zeros(0, FLOAT32)
        with self.ranks.together():
            if not outgoing.weighted and (outgoing.size or not batch._weighted):
                raise ValueError("the batch has no per-sample weights to take a gradient for")
            if self.local.now.stores:
                found = to_host(
                    self.local.weight_gradients(self._joined(batch, "update"), self.device.put(gradient))
                )
        self.skipped += batch._skipped
        return self.device.put(batch._send_back(found))
