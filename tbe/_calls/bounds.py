"""What happens when kernels report ids outside their tables, a malformed batch, or a NaN."""

import itertools
import math
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from jagged import KeyedJaggedTensor
from jagged._ops.faults import raise_fault
from jagged.backend.caller import warn
from jagged.backend.devices import CPU, Device, to_host
from jagged.backend.dtypes import Array
from jagged.backend.runtime.device import after_next_read
from tbe._tables.fields import BAD_BATCH, BAD_IDS, BAD_OFFSETS, NOT_FINITE
from tbe._tables.schema import Schema
from tbe._tables.store import BoundsCheck

_MOST_UNREAD = 64


def describe_bad_id(schema: Schema, batch: KeyedJaggedTensor) -> str:
    """Find the first bad id again, on the host, now that speed no longer matters."""
    values = to_host(batch._values)
    offsets = to_host(batch.offsets())
    positions = schema.positions(batch._keys)
    first_bags = [0, *itertools.accumulate(batch._strides)]
    for _, feature, table, _ in schema.outputs:
        key = positions[feature]
        bounds = offsets[first_bags[key] : first_bags[key + 1] + 1]
        ids = values[bounds[0] : bounds[-1]]
        bad = bounds[0] + np.flatnonzero((ids < 0) | (ids >= table.num_embeddings))
        bad_bags = np.searchsorted(bounds, bad, side="right") - 1
        bag_of_sample = (
            np.arange(batch._strides[key]) if batch._inverse is None else to_host(batch._inverse[key])
        )
        if len(samples := np.flatnonzero(np.isin(bag_of_sample, bad_bags))):
            id_ = values[bad[np.searchsorted(bad_bags, bag_of_sample[samples[0]])]]
            return (
                f"feature {feature!r}, sample {samples[0]}: id {id_} is outside "
                f"table {table.name!r}, which has {table.num_embeddings} rows"
            )
    return "an id was outside its table, and has changed since"


class Bounds:
    """A collection's `bounds_check` mode, and its count of skipped ids.

    Reading a status from a GPU makes the host wait. So unless the mode is "raise", statuses stay there
    until the library next has to read anyway.
    """

    def __init__(self, mode: BoundsCheck, device: Device, ordering: AbstractContextManager[None]) -> None:
        self.mode = mode
        self.skipped = 0
        self.queue = threading.RLock()  # On a GPU, a call holds this while it queues its work.
        self._device = device
        self._ordering = ordering
        self._unread: list[Array] = []

    def raise_or_count(
        self,
        status: Array,
        schema: Schema,
        batch: KeyedJaggedTensor | None,
        raise_not_finite: Callable[[], None] = lambda: None,
    ) -> None:
        """Act on what a call's kernels have reported, or put that off."""
        if self._device is not CPU and self.mode != "raise":
            self.put_off(status)
        elif any(counts := self._device.read(status).tolist()):
            self.act_on(counts, schema, batch, raise_not_finite)

    def after_lookup(self, status: Array, schema: Schema, batch: KeyedJaggedTensor) -> None:
        """As `raise_or_count`. But where the host knows that all ids fit, it need not wait for a GPU."""
        if self._device is not CPU and self.mode == "raise":
            largest = batch._find_largest_ids() if batch._device is CPU else batch._largest_ids
            if all(largest.get(o.feature, math.inf) < o.table.num_embeddings for o in schema.outputs):
                return
        self.raise_or_count(status, schema, batch)

    def act_on(
        self,
        counts: list[int],
        schema: Schema,
        batch: KeyedJaggedTensor | None,
        raise_not_finite: Callable[[], None],
    ) -> None:
        """Raise, warn or count, given a status that has been read."""
        if counts[BAD_BATCH]:
            raise_fault(counts[BAD_BATCH])
        if counts[BAD_OFFSETS]:
            raise ValueError("the batch's offsets are malformed: they must rise from 0 to the number of ids")
        if counts[NOT_FINITE]:
            raise_not_finite()
            raise ValueError("a gradient was not finite, and has changed since")
        if counts[BAD_IDS] and batch is not None:
            if self.mode == "raise":
                raise IndexError(describe_bad_id(schema, batch))
            if self.mode == "warn":
                warn(f"skipped {counts[BAD_IDS]} bad id(s); {describe_bad_id(schema, batch)}")
            self.skipped += counts[BAD_IDS]

    def put_off(self, status: Array) -> None:
        """Keep a status on the GPU for `report`."""
        self._unread.append(status)
        if len(self._unread) > _MOST_UNREAD:
            self._unread = [self._total(self._unread)]
        if self.mode == "warn":
            after_next_read[id(self)] = self

    def _total(self, statuses: list[Array]) -> Array:
        xp = self._device.xp
        return xp.sum(xp.concatenate(statuses).reshape(len(statuses), -1), axis=0)

    def _read_unread(self) -> list[int]:
        after_next_read.pop(id(self), None)
        unread = self._unread
        self._unread = []
        with self._ordering:
            return to_host(self._total(unread)).tolist()

    def report(self, wait: bool = False) -> None:
        """Read what the device has counted since the last time.

        Another collection's read must not `wait` for a call of this one, which may be about to do the same.
        """
        if not self._unread or not self.queue.acquire(wait):
            return
        try:
            if not self._unread:
                return
            counts = self._device.call(self._read_unread)
            self.skipped += counts[BAD_IDS]
        finally:
            self.queue.release()
        if counts[BAD_OFFSETS] or counts[BAD_BATCH]:
            warn("a batch on the device was malformed; its lookups are wrong and its updates were dropped")
        if counts[NOT_FINITE]:
            warn(f"dropped {counts[NOT_FINITE]} step(s) whose gradient or weights were not finite")
        if counts[BAD_IDS] and self.mode == "warn":
            warn(f"skipped {counts[BAD_IDS]} id(s) outside their tables")

    def take_over(self, other: "Bounds") -> None:
        """Start from the count of `other`. On its own device that needs no read."""
        if other._device is self._device:
            self._unread = other._unread[:]
        else:
            other.report(wait=True)
        self.skipped = other.skipped
