"""What happens when kernels report ids outside their tables, or a malformed batch."""

import itertools
import operator
import threading
from collections.abc import Callable

import numpy as np

from jagged._containers.view import BatchView, view_of
from jagged._ops.faults import raise_fault
from jagged.backend.caller import warn
from jagged.backend.devices import CPU, device_of, to_host
from jagged.backend.dtypes import Array
from jagged.backend.runtime.device import after_next_read
from jagged.backend.runtime.locks import ProcessLock
from tbe._engine.calls import Call
from tbe._tables.schema import Schema
from tbe._tables.store import BoundsCheck

_MOST_UNREAD = 64
_MALFORMED = "the batch's offsets are malformed: they must rise from 0 to the number of ids"


def describe_bad_id(schema: Schema, view: BatchView) -> str:
    """Find the first bad id again, on the host, now that speed no longer matters."""
    values, offsets = to_host(view.values), to_host(view.offsets)
    positions, first_bags = schema.positions(view.keys), [0, *itertools.accumulate(view.strides)]
    for _, feature, table, _ in schema.outputs:
        key = positions[feature]
        bounds = offsets[first_bags[key] : first_bags[key + 1] + 1]
        ids = values[bounds[0] : bounds[-1]]
        bad = bounds[0] + np.flatnonzero((ids < 0) | (ids >= table.num_embeddings))
        bags = np.searchsorted(bounds, bad, side="right") - 1
        used = np.arange(view.strides[key]) if view.inverse is None else to_host(view.inverse[key])
        if len(samples := np.flatnonzero(np.isin(used, bags))):
            id_ = values[bad[np.searchsorted(bags, used[samples[0]])]]
            return (
                f"feature {feature!r}, sample {samples[0]}: id {id_} is outside "
                f"table {table.name!r}, which has {table.num_embeddings} rows"
            )
    return "an id was outside its table, and has changed since"


def _describe(call: Call) -> str:
    return describe_bad_id(call.plan.schema, view_of(call.source))


def _total(statuses: list[Array]) -> Array:
    xp = device_of(statuses[0]).xp
    return xp.sum(xp.concatenate(statuses).reshape(len(statuses), -1), axis=0)


class Bounds:
    """A collection's `bounds_check` mode, and its count of skipped ids."""

    def __init__(
        self, mode: BoundsCheck, queue: "threading.RLock | None" = None,
        in_order: Callable[..., Array] = operator.call,
    ) -> None:  # fmt: skip
        self.mode, self._skipped = mode, 0
        self._in_order = in_order  # makes a call after all that has been queued for these tables
        self._unread: list[Array] = []  # the device's status arrays since the last read
        self._queue = queue or threading.RLock()  # on a GPU, calls hold it while they queue work
        self._lock = ProcessLock()

    def settle(self, call: Call, along: Array | None = None) -> list[int]:
        """Raise, warn or count. A GPU is read only under "raise", or to return the integers `along`."""
        device, status = call.plan.device, call.bags.status
        if device is not CPU and self.mode != "raise" and along is None:
            self._unread.append(status)
            if len(self._unread) > _MOST_UNREAD:
                self._unread = [_total(self._unread)]
            if self.mode == "warn":
                after_next_read[id(self)] = self
            return []
        status = status if along is None else device.xp.concatenate([status, along])
        bad_ids, bad_offsets, bad_batch, *rest = device.read(status).tolist()
        if bad_batch:
            raise_fault(bad_batch)
        if bad_offsets:
            raise ValueError(_MALFORMED)
        if bad_ids:
            if self.mode == "raise":
                raise IndexError(_describe(call))
            if self.mode == "warn":
                warn(f"skipped {bad_ids} bad id(s); {_describe(call)}")
            self.add(bad_ids)
        return rest

    def report(self, wait: bool = False) -> None:
        """Read what the device has counted since the last time.

        Another collection's read must not `wait` for a call of this one, which may be about to do the same.
        """
        if not self._unread or not self._queue.acquire(wait):
            return
        try:
            after_next_read.pop(id(self), None)
            unread, self._unread = self._unread, []
            totals = self._in_order(lambda: to_host(_total(unread))).tolist() if unread else [0, 0, 0]
            bad_ids, bad_offsets, bad_batch = totals
            self.add(bad_ids)
        finally:
            self._queue.release()
        if bad_offsets or bad_batch:
            warn("a batch on the device was malformed; its lookups are wrong and its updates were dropped")
        if bad_ids and self.mode == "warn":
            warn(f"skipped {bad_ids} id(s) outside their tables")

    def add(self, skipped: int) -> None:
        with self._lock():
            self._skipped += skipped

    def skipped(self) -> int:
        self.report(wait=True)
        return self._skipped

    def take_over(self, other: "Bounds", same_device: bool) -> None:
        """Start from the count of `other`. On its own device that needs no read."""
        self._skipped = other._skipped if same_device else other.skipped()
        self._unread = other._unread[:] if same_device else []
