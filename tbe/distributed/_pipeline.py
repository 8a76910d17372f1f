"""The stages that a sharded collection's calls are made of. They run within `Ranks.together`."""

import time
import zlib
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jagged import KeyedTensor
from jagged._containers.keyed_jagged_tensor import BatchLike, as_batch
from jagged._containers.keyed_tensor import trusted_keyed_tensor
from jagged.backend.caller import warn
from jagged.backend.devices import Device, device_of, to_host
from jagged.backend.dtypes import FLOAT32, INT64, ROW_ITEMSIZES, Array
from jagged.pickling import blank
from optim._compiler.tracing import trace
from tbe._calls.gradient import GradientLike, by_output, flag_not_finite, flat_gradient, require_finite
from tbe._tables.encoders import encoders_by_feature
from tbe._tables.fields import NOT_FINITE, STATUS_SIZE
from tbe._tables.schema import Schema
from tbe._tables.shard import Kind
from tbe._tables.store import Contents
from tbe.distributed._cutting import Cutter
from tbe.distributed._input import DistributedBatch, Transit
from tbe.distributed._output import OutputDist
from tbe.distributed._planner import ShardingPlan, why_inexact
from tbe.distributed._ranks import Ranks
from tbe.distributed._routes import Routes
from tbe.distributed._shards import Shards

AnyBatch = BatchLike | DistributedBatch

_CALLS = ("a lookup", "update", "minimize", "gradients", "sample_weight_gradients", "apply", "save", "close")
_STAGES = ("input_dist", "lookup", "output_dist", "gradient_dist", "update")
_REMEMBERED_CUTTERS = 32


class Stage(NamedTuple):
    """What a rank has spent on one stage."""

    seconds: float
    bytes_sent: int  # to other ranks

    def __reduce__(self) -> tuple[object, ...]:
        return blank, ("tbe.distributed:Stage", *self)


def _differ(values: Sequence[int]) -> bool:
    return len(set(values)) > 1


class Pipeline:
    """Every rank has a store for every table: the whole table's description, and this rank's part of it."""

    def _start(
        self, contents: Contents, plan: ShardingPlan, sharding: dict[str, Kind], ranks: Ranks, device: Device
    ) -> None:
        self._contents = contents
        self._sharding_plan = plan
        self._sharding = sharding  # as it was asked for
        self._ranks = ranks
        self._device = device
        stores = contents.stores.values()
        self._schema = Schema.of([store.table for store in stores])
        self._encoders, _ = encoders_by_feature((store.table, store.encoder) for store in stores)
        self._cutters: dict[tuple[int, ...] | None, Cutter] = {}  # by the outputs that they serve
        self._shards = Shards(contents, self._cutter(None).routes, ranks, device)
        self._output = OutputDist(ranks)
        self._skipped = 0  # ids outside their tables
        self._input_dists = 0  # how many calls of `input_dist` there have been
        self._upcoming: list[DistributedBatch] = []  # its results since the last exchange
        self._stages = dict.fromkeys(_STAGES, Stage(0.0, 0))
        self._stage: str | None = None
        self._stage_began = Stage(0.0, 0)

    def _enter(self, stage: str | None) -> None:
        """Charge the time and the traffic to this stage from now on."""
        now = Stage(time.perf_counter(), self._ranks.bytes_sent)
        if self._stage is not None:
            total = self._stages[self._stage]
            self._stages[self._stage] = Stage(
                total.seconds + now.seconds - self._stage_began.seconds,
                total.bytes_sent + now.bytes_sent - self._stage_began.bytes_sent,
            )
        self._stage = stage
        self._stage_began = now

    def _cutter(self, outputs: tuple[int, ...] | None) -> Cutter:
        """The cutter, with its routes, for those of the outputs or for all."""
        if outputs not in self._cutters:
            if len(self._cutters) >= _REMEMBERED_CUTTERS:
                self._cutters.clear()
            schema = self._schema if outputs is None else self._schema.only(outputs)
            self._cutters[outputs] = Cutter(Routes(schema, self._sharding_plan))
        return self._cutters[outputs]

    def _begin(self, call: str, *facts: int) -> list[list[int]]:
        """Every call starts with this agreement, so ranks that are out of step find out."""
        calls, *gathered = self._ranks.agree(_CALLS.index(call), *facts)
        if _differ(calls):
            made = [f"{_CALLS[number]} (rank {calls.index(number)})" for number in dict.fromkeys(calls)]
            raise RuntimeError(f"every rank must make the same call, but they made {' and '.join(made)}")
        return gathered

    def _receive(self, call: str, batch: AnyBatch, outputs: tuple[int, ...] | None) -> tuple[Routes, Transit]:
        """Bring a batch to the shards, and start later ones. The routes are those of `outputs`."""
        self._enter("input_dist")
        if outputs is not None and len(outputs) == len(self._schema.outputs):
            outputs = None
        cutter = self._cutter(outputs)
        if not isinstance(batch, DistributedBatch):
            # The gradients of weights are laid out as all of a dict's keys are.
            needed = None if call == "sample_weight_gradients" else cutter.routes.schema.features
            transit = Transit(as_batch(batch, needed), cutter, self._contents, self._device)
            batch = DistributedBatch(self._ranks, 0, transit)
        if batch._ranks is not self._ranks:
            raise ValueError("the batch comes from the input_dist of another collection")
        if isinstance(batch._transit, Exception):
            raise batch._transit
        transit = batch._transit

        checksum = zlib.crc32(repr(outputs).encode())
        counts, serials, checksums = self._begin(call, self._input_dists, batch._serial, checksum)
        if _differ(counts):
            raise RuntimeError(
                f"every rank must call input_dist equally often; the counts are {sorted(set(counts))}"
            )
        if _differ(serials):
            given = [f"the result of exchange {n}" if n else "something else" for n in sorted(set(serials))]
            raise ValueError(f"all ranks must pass the same input_dist's result, or none may; got {given}")
        if _differ(checksums):
            raise ValueError(
                "every rank must use the same features: in `features`, in the gradient's keys, or in the loss"
            )

        upcoming = [later._transit for later in self._upcoming if later is not batch]
        self._upcoming = []
        if not transit.is_sent:
            transit.send(self._ranks, wait=True)
        for later in upcoming:  # They travel while this batch is computed.
            (refused,) = self._ranks.agree(isinstance(later, Exception))
            if isinstance(later, Transit) and not any(refused):
                later.send(self._ranks, wait=False)
        if transit.skipped and self._contents.settings.bounds_check == "warn":
            complaints = enumerate(self._ranks.gather(transit.complaint))
            first = next(f"rank {rank}: {text}" for rank, text in complaints if text)
            warn(f"skipped {transit.skipped} bad id(s); {first}")
        if self._holds_part_of(cutter.routes):
            transit.joined(self._device)
        return cutter.routes, transit

    def _holds_part_of(self, routes: Routes) -> bool:
        return bool(routes.slots[self._ranks.rank])

    def _pool(self, routes: Routes, transit: Transit, dtype: np.dtype) -> Array:
        """The pooled rows of this rank's samples, in new memory."""
        self._enter("lookup")
        # Row shards' partial sums travel as float32, so that the output is rounded only once.
        pooled = self._output.joined_rows(routes, transit, FLOAT32 if any(routes.by_row) else dtype)
        if self._holds_part_of(routes):
            pooled = self._shards.pool(transit.joined(self._device), routes.keys[self._ranks.rank], pooled)
        self._enter("output_dist")
        return self._device.put(self._output.forward(routes, transit, pooled, dtype))

    def _checked_gradient(
        self, routes: Routes, transit: Transit, grad: GradientLike, check_finite: bool
    ) -> np.ndarray:
        """The gradient of this rank's samples, as one matrix on the host."""
        self._enter("gradient_dist")
        schema = routes.schema
        flat = flat_gradient(schema, self._device, [transit.own_samples] * len(schema.keys), grad)
        gradient = to_host(flat).reshape(transit.own_samples, schema.width)
        if check_finite:
            self._require_finite_weights(transit)
            if not all_finite(gradient):
                require_finite(by_output(schema, np.cumsum([0, *schema.dims[:-1]]).tolist(), gradient))
        return gradient

    def _require_finite_weights(self, transit: Transit) -> None:
        if transit.weights is not None and not all_finite(transit.weights):
            require_finite({"the batch's weights": transit.weights})

    def _send_gradient(
        self, routes: Routes, transit: Transit, gradient: np.ndarray, max_gradient: float | None
    ) -> KeyedTensor:
        """From the gradient of this rank's samples, to that of all samples for this rank's shards."""
        self._enter("gradient_dist")
        bits = -1 if max_gradient is None else int(np.float32(abs(max_gradient)).view(np.int32))
        limits, dtypes = self._ranks.agree(bits, list(ROW_ITEMSIZES).index(gradient.dtype.type.__name__))
        if _differ(limits):
            raise ValueError(f"max_gradient must be the same on every rank; this one has {max_gradient}")
        if _differ(dtypes):
            gradient = gradient.astype(FLOAT32, copy=False)
        joined = self._device.put(self._output.backward(routes, transit, gradient, max_gradient))
        self._enter("update")
        dims = tuple(slot.width for slot in routes.slots[self._ranks.rank])
        return trusted_keyed_tensor(routes.keys[self._ranks.rank], dims, joined, self._device)

    def _step(
        self, routes: Routes, transit: Transit, gradient: np.ndarray, max_gradient: float | None
    ) -> None:
        """Send the gradient to the shards, and step them: on all ranks, or on none."""
        trained = dict.fromkeys(o.table.name for o in routes.schema.outputs if o.table.trainable)
        joined = self._send_gradient(routes, transit, gradient, max_gradient)
        self._require_same_rules(trained)
        if self._holds_part_of(routes):
            self._shards.update(transit.joined(self._device), joined, max_gradient=max_gradient)
        else:
            self._ranks.agree()  # The others agree just before they write.
        self._count_step(trained)
        self._skipped += transit.skipped

    def _count_step(self, tables: Iterable[str]) -> None:
        self._contents.step += 1
        for name in tables:
            self._contents.steps_by_table[name] += 1

    def _require_same_rules(self, tables: Collection[str]) -> None:
        """Refuse a step that shards cannot take exactly, or that the ranks would take differently."""
        rules: dict[object, bytes] = {}  # Most tables share theirs.
        checksum = 0
        for name in tables:
            store = self._contents.stores[name]
            assert store.optimizer is not None
            dim = store.table.embedding_dim
            kind = self._sharding_plan.sharding[name]
            t = self._contents.steps_by_table[name] + 1
            key = id(store.optimizer), dim, kind, t
            if key not in rules:
                if reason := why_inexact(store.table, store.optimizer, kind, self._ranks.size, t):
                    raise ValueError(reason)
                program, numbers = trace(store.optimizer, t, dim)
                rules[key] = repr(program).encode() + np.array(numbers, FLOAT32).tobytes()
            checksum = zlib.crc32(rules[key], checksum)
        (checksums,) = self._ranks.agree(checksum)
        for rank, other in enumerate(checksums):
            if other != checksums[0]:
                raise ValueError(
                    f"the optimizers' settings differ between rank 0 and rank {rank}; "
                    "change them on every rank"
                )


def all_finite(array: Array) -> bool:
    """It takes one pass over an array of floats, and allocates nothing of its size."""
    device = device_of(array)
    status = device.xp.zeros(STATUS_SIZE, INT64)
    flag_not_finite(device, device.contiguous(array), status)
    return not to_host(status)[NOT_FINITE]
