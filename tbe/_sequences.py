"""Unpooled lookups, for sequence models."""

from collections.abc import Mapping
from typing import Any

from jagged import JaggedTensor, KeyedJaggedTensor
from jagged.backend.devices import move
from jagged.backend.dtypes import FLOAT32, Array
from tbe import _engine
from tbe._batch import Batch, prepare
from tbe._collection import Collection
from tbe._trainable import Trainable


class UnpooledLookup(Collection):
    _pooled = False

    def __call__(self, batch: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        """For each feature, one row per id, in the bags of the batch."""
        plan = self._plan
        prepared = prepare(plan, batch)
        out = _engine.lookup(plan, prepared, self._bounds, self._output_dtype)
        source, layout, result = prepared.source, prepared.layout, {}
        positions, all_lengths = plan.positions(source._keys), move(source.lengths(), plan.device)
        for (key, feature, _), start, count, dim in zip(plan.outputs, layout.starts, layout.bags, plan.dims):
            first = sum(source._strides[: positions[feature]])
            lengths = all_lengths[first : first + source._strides[positions[feature]]]
            result[key] = JaggedTensor(out[start : start + count * dim].reshape(count, dim), lengths=lengths)
        return result


class EmbeddingCollection(UnpooledLookup, Trainable):
    """Tables that return a row for every id, and train themselves.

    It takes the arguments of `EmbeddingBagCollection`. A table's `pooling` plays no part; a padding
    id gives zeros; per-sample weights scale their rows. Gradients are a dict like the output.

    >>> import numpy as np
    >>> from tbe import Table
    >>> sequences = EmbeddingCollection([Table("items", 4, 2, init=np.arange(8).reshape(4, 2))])
    >>> sequences(KeyedJaggedTensor.from_lists({"items": [[1, 3], []]}))["items"].values()
    array([[2., 3.],
           [6., 7.]], dtype=float32)
    """

    def _flat_gradient(self, batch: Batch, grad: Any) -> Array:
        plan = self._plan
        if not isinstance(grad, Mapping):
            raise TypeError(f"grad must be a dict with a gradient for each of {list(plan.keys)}")
        if set(grad) != set(plan.keys):
            raise ValueError(f"grad must have the output's keys {list(plan.keys)}, got {list(grad)}")
        blocks = []
        for key, count, dim in zip(plan.keys, batch.layout.bags, plan.dims):
            block = grad[key].values() if isinstance(grad[key], JaggedTensor) else grad[key]
            blocks.append(_engine.checked_gradient(plan, block, (count, dim), f"grad[{key!r}]").reshape(-1))
        if len({block.dtype for block in blocks}) > 1:
            blocks = [block.astype(FLOAT32) for block in blocks]
        return blocks[0] if len(blocks) == 1 else plan.device.xp.concatenate(blocks)
