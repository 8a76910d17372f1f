"""Pooled lookups."""

from typing import Any

from jagged import KeyedJaggedTensor, KeyedTensor
from jagged.backend.dtypes import FLOAT32, INT32, Array
from optim import SparseGradient
from tbe import _engine, _per_id
from tbe._batch import Batch, prepare
from tbe._collection import Collection
from tbe._trainable import Trainable


class PooledLookup(Collection):
    def __call__(self, batch: KeyedJaggedTensor) -> KeyedTensor:
        """One row per sample: each feature's pooled bag, side by side in declared order."""
        plan = self._plan
        out = _engine.lookup(plan, prepare(plan, batch), self._bounds, self._output_dtype)
        return KeyedTensor._trusted(plan.keys, plan.dims, out)


class EmbeddingBagCollection(PooledLookup, Trainable):
    """Tables that pool each bag of ids into one row, and train themselves.

    `optimizer` serves the tables that name none, and defaults to `SGD()`. Under
    `bounds_check="warn"` or `"ignore"`, an id outside its table counts as padding.

    >>> import numpy as np
    >>> from optim import SGD
    >>> from tbe import Table
    >>> items = Table("items", 4, 2, init=np.arange(8).reshape(4, 2))
    >>> bags = EmbeddingBagCollection([items], optimizer=SGD(lr=0.5))
    >>> batch = KeyedJaggedTensor.from_lists({"items": [[1, 3], []]})
    >>> bags(batch)["items"]
    array([[ 8., 10.],
           [ 0.,  0.]], dtype=float32)
    >>> bags.update(batch, np.ones((2, 2)))
    >>> bags.weights("items")[3]
    array([5.5, 6.5], dtype=float32)
    """

    def _flat_gradient(self, batch: Batch, grad: Any) -> Array:
        plan, samples = self._plan, batch.layout.samples
        if isinstance(grad, KeyedTensor):
            given, wanted = list(zip(grad.keys(), grad.length_per_key())), list(zip(plan.keys, plan.dims))
            if sorted(given) != sorted(wanted):
                raise ValueError(f"grad must have the output's keys and dims {wanted}, got {given}")
            if given != wanted:
                blocks = [_engine.checked_gradient(plan, grad[key], (samples, dim)) for key, dim in wanted]
                return plan.device.xp.concatenate(blocks, axis=1)
            grad = grad.values()
        return _engine.checked_gradient(plan, grad, (samples, plan.width))

    def sample_weight_gradients(self, batch: KeyedJaggedTensor, grad: Any) -> Array:
        """The gradient with respect to `batch.weights()`. It reads the tables, so call it before `update`."""
        plan = self._plan
        prepared = prepare(plan, batch, every_key=True)
        if batch._weights is None:
            raise ValueError("the batch has no per-sample weights to take a gradient for")
        gradient, status = self._flat_gradient(prepared, grad), self._bounds.new_status(plan, prepared)
        result = _per_id.weight_gradients(plan, prepared, gradient, status)
        self._bounds.settle(plan, prepared, status)
        if batch._inverse_indices is None:
            return result
        # A weight that is stored once gets the sum over the samples that share it.
        shared = SparseGradient(_stored_positions(batch), result.reshape(-1, 1))
        result = plan.device.xp.zeros(len(batch._values), FLOAT32)
        result[shared.rows] = shared.values[:, 0]
        return result


def _stored_positions(batch: KeyedJaggedTensor) -> Array:
    """For each id of the expanded batch, where it is stored in `batch`."""
    return (
        KeyedJaggedTensor(
            batch.keys(),
            batch._device.xp.arange(len(batch._values), dtype=INT32),
            offsets=batch.offsets(),
            stride_per_key=list(batch._strides),
            inverse_indices=batch.inverse_indices(),
        )
        .expand()
        ._values
    )
