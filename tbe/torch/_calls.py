"""A call of a module, in terms of the collection: how to run it, and how to differentiate it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from torch import Tensor

from jagged import KeyedJaggedTensor, KeyedTensor
from jagged._containers.keyed_tensor import trusted_keyed_tensor
from jagged.backend.dtypes import FLOAT32, MAX_BATCH, Array
from tbe._calls.batch import checked_batch, kernel_batch
from tbe._calls.gradient import GradientLike
from tbe._tables.schema import Schema
from tbe.torch._batches import marked_as_current
from tbe.torch._tensors import array_on, computed, on_torch_stream

Grads: TypeAlias = Sequence[Tensor | None]  # one for each tensor that a call returned


@dataclass(slots=True)
class Lookup:
    """A lookup of the outputs of `schema`. It gives one pooled tensor, or else a tensor for each output."""

    bags: Any  # a collection of any kind
    batch: KeyedJaggedTensor
    schema: Schema
    features: list[str] | None  # None for all

    def run(self) -> tuple[Tensor, ...]:
        outputs = computed(self.bags._device, self._arrays)
        self.batch = marked_as_current(self.batch, self.schema, self.bags._contents)
        return outputs

    def _arrays(self) -> list[Array]:
        found = self.bags(self.batch, features=self.features)
        return [found.values()] if self.schema.pooled else [rows.values() for rows in found.values()]

    def _gradient(self, grads: Grads) -> GradientLike:
        """`grads` as the collection takes them. Outputs that reached no loss take no part."""
        schema = self.schema
        device = self.bags._device
        arrays = {key: array_on(device, grad) for key, grad in zip(schema.keys, grads) if grad is not None}
        if not schema.pooled:
            return arrays
        (pooled,) = arrays.values()
        return pooled if self.features is None else trusted_keyed_tensor(schema.keys, schema.dims, pooled)

    def update_arguments(self, grads: Grads) -> tuple[KeyedJaggedTensor, GradientLike]:
        """What `update` and `gradients` take."""
        return self.batch, self._gradient(grads)

    def input_gradient(self, grads: Grads) -> Array:
        """The gradient of the per-sample weights."""
        bags = self.bags
        differentiate = bags.sample_weight_gradients if self.schema.pooled else bags._weight_gradients
        return bags._device.call(differentiate, self.batch, self._gradient(grads))

    def steps_taken(self) -> list[int]:
        """How often each table that the call reads has been stepped."""
        steps_by_table = self.bags._contents.steps_by_table
        return [steps_by_table[output.table.name] for output in self.schema.outputs]


class ShardedLookup(Lookup):
    """A lookup that all ranks make together."""

    def run(self) -> tuple[Tensor, ...]:
        if self.features is None:  # The ids then travel once, and serve the backward pass too.
            with on_torch_stream(self.bags._device):
                self.batch = self.bags.input_dist(self.batch)
        return computed(self.bags._device, self._arrays)

    def update_arguments(self, grads: Grads) -> tuple[KeyedJaggedTensor, GradientLike]:
        # The collection sums over the ranks, where DistributedDataParallel takes the mean.
        shares = [grad.float() / self.bags._ranks.size for grad in grads if grad is not None]
        return self.batch, self._gradient(shares)


@dataclass(slots=True)
class Scores(Lookup):
    """The scores of one output, for a batch of its feature alone.

    An id's score is `dot(row, query)`. So the row's gradient is the query, and the query's gradient is the
    row, each times the score's gradient. Those are an update and a lookup with weights, which copy no rows.
    """

    queries: Tensor

    def _queries(self) -> dict[str, Array]:
        return {self.schema.keys[0]: array_on(self.bags._device, self.queries)}

    def _arrays(self) -> list[Array]:
        return list(self.bags.scores(self.batch, self._queries()).values())

    def _weighted_by(self, grads: Grads) -> KeyedJaggedTensor:
        batch = self.batch.to(self.bags._device)
        return batch.with_weights(array_on(batch._device, grads[0]))

    def update_arguments(self, grads: Grads) -> tuple[KeyedJaggedTensor, GradientLike]:
        return self._weighted_by(grads), self._queries()

    def input_gradient(self, grads: Grads) -> Array:
        """The gradient of the queries: a lookup, but in float32 whatever the `output_dtype`."""
        bags = self.bags
        bags._catch_up()
        with bags._queue, bags._ordering:
            plan = bags._plan_of_features(self.features)
            batch = checked_batch(plan, self._weighted_by(grads))
            out = bags._device.rows(tuple(self.queries.shape), FLOAT32)
            return bags._device.call(bags._look_up, plan, batch, kernel_batch(plan, batch), out)


def step(lookups: Sequence[Lookup], grads: Sequence[Grads]) -> None:
    """One step of a collection, with the sum of the gradients of several of its lookups."""
    bags = lookups[0].bags
    calls = [lookup.update_arguments(own) for lookup, own in zip(lookups, grads)]
    if len(calls) == 1:
        bags.update(*calls[0])
    elif _can_join(lookups):  # A single update writes no gradient rows, and is much faster.
        joined: dict[str, Any] = {}
        for _, gradient in calls:
            assert isinstance(gradient, KeyedTensor | Mapping)
            joined |= gradient.to_dict() if isinstance(gradient, KeyedTensor) else gradient
        bags.update(_join([batch.to(bags._device) for batch, _ in calls]), joined)
    else:
        parts = [bags.gradients(*call) for call in calls]
        bags.apply(sum(parts[1:], parts[0]))


def _can_join(lookups: Sequence[Lookup]) -> bool:
    """Whether the lookups read different features of one number of samples, as one batch would hold them."""
    for lookup in lookups:
        if isinstance(lookup, ShardedLookup) or lookup.schema.by_max is not None:
            return False
        if lookup.batch._inverse is not None or lookup.batch._values.dtype.kind != "i":
            return False
    keys = [key for lookup in lookups for key in lookup.batch._keys]
    sizes = {size for lookup in lookups for size in lookup.batch._strides}
    num_ids = sum(len(lookup.batch._values) for lookup in lookups)
    return len(set(keys)) == len(keys) and len(sizes) == 1 and num_ids <= MAX_BATCH


def _join(batches: list[KeyedJaggedTensor]) -> KeyedJaggedTensor:
    """The keys of all the batches. If some have weights, the others get ones."""
    if any(batch._weights is not None for batch in batches):
        batches = [
            batch.with_weights(batch._device.xp.ones(len(batch._values), FLOAT32))
            if batch._weights is None
            else batch
            for batch in batches
        ]
    return KeyedJaggedTensor.concat(batches)
