"""A step down a loss that is written in plain Python: a lookup, the loss's kernel, and an update."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from jagged._arguments import ArrayLike
from jagged._columns.column import is_a
from jagged._columns.frames import check_same_index
from jagged._containers.keyed_jagged_tensor import BatchLike
from jagged.backend.devices import follows_data, to_host
from jagged.backend.dtypes import FLOAT32, Array
from optim._losses.kernel import not_finite_error, replace_with_gradient
from optim._losses.tracing import Loss, trace_loss
from tbe._calls.batch import checked_batch, kernel_batch
from tbe._calls.bounds import describe_bad_id
from tbe._calls.gradient import checked_max_gradient, flag_not_finite
from tbe._collections.base import Tables, takes_turns
from tbe._tables.fields import BAD_IDS, NOT_FINITE


class Minimizes(Tables):
    _step: Callable[..., None]  # from `Trainable`

    @follows_data
    @takes_turns
    def minimize(
        self, loss: Loss, batch: BatchLike, *arrays: ArrayLike, max_gradient: float | None = None
    ) -> Array:
        """One step down the sum of the samples' losses. Returns the `(B,)` float32 losses before the step.

        `loss(rows, *values)` is written for one sample, with operators and `optim.rowmath`. `rows[key]` is
        the sample's pooled row for that output; outputs that it never reads take no part in the step. Each
        of `arrays` is a number, `(B,)` or `(B, D)`, and arrives as this sample's value or row. The loss is
        differentiated and compiled, and `max_gradient` clamps the gradient's elements, as in `update`.

        >>> import numpy as np
        >>> from optim import SGD
        >>> from optim.rowmath import dot
        >>> from tbe import EmbeddingBagCollection, Table
        >>> tables = [Table(name, 3, 2, init=np.ones((3, 2))) for name in ("user", "movie")]
        >>> bags = EmbeddingBagCollection(tables, optimizer=SGD(lr=0.25))
        >>> def rating_error(rows, stars):
        ...     return (dot(rows["user"], rows["movie"]) - stars) ** 2
        >>> bags.minimize(rating_error, {"user": [0, 1], "movie": [2, 2]}, [3, 2])
        array([1., 0.], dtype=float32)
        >>> bags.weights("user")[0]
        array([1.5, 1.5], dtype=float32)
        """
        device = self._device
        if any(is_a(array, "pandas", "Series", "DataFrame") for array in arrays):
            columns = (
                [(f"feature {key!r}", ids) for key, ids in batch.items()] if isinstance(batch, dict) else []
            )
            check_same_index([*columns, *((f"array {i}", array) for i, array in enumerate(arrays))])
        max_gradient = checked_max_gradient(max_gradient)
        plan = self._plan()
        schema = plan.schema
        frozen = {output.key for output in schema.outputs if not output.table.trainable}
        traced = trace_loss(loss, dict(zip(schema.keys, schema.dims)), arrays, device, frozen)
        if traced.keys != schema.keys:
            plan = self._plan(schema.places_of_keys(traced.keys, "rows"))

        batch = checked_batch(plan, batch)
        ids = kernel_batch(plan, batch)
        samples = ids.samples if batch._inverse is None else batch._samples
        rows = self._look_up(plan, batch, ids, device.rows((samples, plan.schema.width), FLOAT32))
        ids.status[BAD_IDS : BAD_IDS + 1] = 0  # The update counts them again.

        losses = replace_with_gradient(traced, device, rows, plan.settings.check_finite)
        if plan.settings.check_finite:
            flag_not_finite(device, losses, ids.status)

        try:
            self._step(plan, batch, ids, rows, max_gradient)
        except ValueError:
            status = to_host(ids.status)
            if not status[NOT_FINITE] or np.isfinite(to_host(losses)).all():
                raise
            # The row of zeros that stands in for a bad id may be the cause.
            if status[BAD_IDS] and plan.settings.bounds_check == "raise":
                raise IndexError(describe_bad_id(plan.schema, batch)) from None
            raise not_finite_error(losses) from None
        return losses
