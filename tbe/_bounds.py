"""What happens when kernels report ids outside their tables, or a malformed batch."""

import warnings

import numpy as np

from jagged import KeyedJaggedTensor
from jagged.backend import devices
from jagged.backend.devices import CPU, to_host
from jagged.backend.dtypes import INT64, Array
from tbe._batch import Batch
from tbe._locks import ProcessLock
from tbe._tables.fields import BAD_BATCH
from tbe._tables.plan import Plan

_MALFORMED = "the batch's offsets are malformed: they must rise from 0 to the number of ids"


def describe_bad_id(plan: Plan, batch: KeyedJaggedTensor) -> str:
    """Find the first bad id again, on the host, now that speed no longer matters."""
    values, offsets = to_host(batch._values), to_host(batch.offsets())
    positions = plan.positions(batch._keys)
    for _, feature, table in plan.outputs:
        first = sum(batch._strides[: positions[feature]])
        bounds = offsets[first : first + batch._strides[positions[feature]] + 1]
        ids = values[bounds[0] : bounds[-1]]
        bad = np.flatnonzero((ids < 0) | (ids >= table.num_embeddings))
        if len(bad):
            sample = np.searchsorted(bounds, bounds[0] + bad[0], side="right") - 1
            return (
                f"feature {feature!r}, sample {sample}: id {ids[bad[0]]} is outside "
                f"table {table.name!r}, which has {table.num_embeddings} rows"
            )
    return "an id was outside its table, and has changed since"


class Bounds:
    """A collection's `bounds_check` mode, and its count of skipped ids."""

    def __init__(self, mode: str) -> None:
        if mode not in ("raise", "warn", "ignore"):
            raise ValueError(f"bounds_check must be 'raise', 'warn' or 'ignore', got {mode!r}")
        self.mode = mode
        self._skipped = 0
        self._unread: Array = None  # the sum of the device's status arrays since the last read
        self._lock = ProcessLock()

    def new_status(self, plan: Plan, batch: Batch) -> Array:
        status = plan.device.xp.zeros(3, INT64)
        if batch.source._fault is not None:
            status[BAD_BATCH:] = batch.source._fault  # so that one read serves both
        return status

    def settle(self, plan: Plan, batch: Batch, status: Array) -> None:
        """Raise, warn or count. A device is read only under "raise"."""
        if plan.device is not CPU and self.mode != "raise":
            with self._lock():
                self._unread = status if self._unread is None else self._unread + status
            if self.mode == "warn":
                devices.after_next_read.add(self)
            return
        bad_ids, bad_offsets, bad_batch = (status if plan.device is CPU else to_host(status)).tolist()
        if bad_batch:
            batch.source._raise_fault(bad_batch)
        if bad_offsets:
            raise ValueError(_MALFORMED)
        if bad_ids:
            if self.mode == "raise":
                raise IndexError(describe_bad_id(plan, batch.source))
            if self.mode == "warn":
                message = f"skipped {bad_ids} bad id(s); {describe_bad_id(plan, batch.source)}"
                warnings.warn(message, RuntimeWarning, stacklevel=4)
            with self._lock():
                self._skipped += bad_ids

    def report(self) -> None:
        """Read what the device has counted since the last time."""
        with self._lock():
            unread, self._unread = self._unread, None
            if unread is None:
                return
            bad_ids, bad_offsets, bad_batch = to_host(unread).tolist()
            self._skipped += bad_ids
        if bad_offsets or bad_batch:
            message = (
                "a batch on the device was malformed; its lookups are wrong and its updates were dropped"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        if bad_ids and self.mode == "warn":
            warnings.warn(f"skipped {bad_ids} id(s) outside their tables", RuntimeWarning, stacklevel=3)

    def skipped(self) -> int:
        self.report()
        return self._skipped

    def __reduce__(self) -> tuple[object, ...]:
        return Bounds, (self.mode,), {"_skipped": self.skipped()}
