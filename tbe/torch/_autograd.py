"""Lookups as nodes of autograd's graph.

Unfused, a lookup's backward returns a sparse gradient for each table. Fused, it only notes its batch
and gradient, and the collection takes one step with all of them when the whole pass has ended.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from jagged import KeyedJaggedTensor
from jagged._containers.keyed_tensor import trusted_keyed_tensor
from tbe._calls.gradient import GradientLike
from tbe._collections.loading import AnyCollection
from tbe._collections.trainable import Trainable
from tbe._tables.schema import Schema
from tbe.torch._bypass import BypassWatch
from tbe.torch._gradients import table_gradients
from tbe.torch._internals import after_backward_pass, backward_pass
from tbe.torch._tensors import array_on, current_stream, on_torch_stream, to_tensor

Grads: TypeAlias = Sequence[Tensor | None]  # one for each tensor that a lookup returned


@dataclass(slots=True)
class Lookup:
    """One call of a module. It gives one pooled tensor, or a tensor for each output of `schema`."""

    bags: AnyCollection
    batch: KeyedJaggedTensor
    features: list[str] | None
    schema: Schema

    def run(self) -> tuple[Tensor, ...]:
        bags, batch = self.bags, self.batch
        found = bags(batch) if self.features is None else bags(batch, features=self.features)
        parts = found.values() if isinstance(found, dict) else [found]
        return tuple([to_tensor(part.values()) for part in parts])

    def gradient(self, grads: Grads) -> GradientLike:
        """`grads` as the collection takes them. Outputs that reached no loss take no part."""
        schema, device = self.schema, self.bags._device
        arrays = {key: array_on(device, grad) for key, grad in zip(schema.keys, grads) if grad is not None}
        if not schema.pooled:
            return arrays
        (pooled,) = arrays.values()
        return pooled if self.features is None else trusted_keyed_tensor(schema.keys, schema.dims, pooled)


def _any(grads: Grads) -> bool:
    return any(grad is not None for grad in grads)


class _PendingStep:
    """The lookups of one collection that one backward pass has reached."""

    # Autograd's callback is the only strong reference, so a pass that fails leaves nothing behind.
    _running: "weakref.WeakValueDictionary[tuple[int, int], _PendingStep]" = weakref.WeakValueDictionary()

    def __init__(self, bags: Trainable, watch: BypassWatch) -> None:
        self.bags, self.watch = bags, watch
        self.lookups: list[tuple[Lookup, Grads, torch.cuda.Stream | None]] = []

    @classmethod
    def current(cls, bags: Trainable, watch: BypassWatch) -> "_PendingStep | None":
        """That of the backward pass in progress, if there is one."""
        if (number := backward_pass()) is None:
            return None
        pending = cls._running.get((number, id(bags)))
        if pending is None:
            watch.during_pass()
            pending = cls._running[number, id(bags)] = cls(bags, watch)
            after_backward_pass(pending.take)
        return pending

    @torch.compiler.disable
    def take(self) -> None:
        bags, lookups, self.lookups = self.bags, self.lookups, []
        if not lookups:
            return
        here = current_stream(bags._device)
        for _, grads, stream in lookups:
            if here is not None and stream != here:  # autograd joins only the streams of parameters
                here.wait_stream(stream)
                for grad in grads:
                    if grad is not None and grad.is_cuda and not grad.is_sparse:
                        grad.record_stream(here)
        with on_torch_stream(bags._device):
            calls = [(lookup.batch, lookup.gradient(grads)) for lookup, grads, _ in lookups]
            if len(calls) == 1:
                bags.update(*calls[0])
            else:
                parts = [bags.gradients(*call) for call in calls]
                bags.apply(sum(parts[1:], parts[0]))
        self.watch.after_pass(bags)


def _remember(ctx: FunctionCtx, lookup: Lookup, read_again: Sequence[Tensor]) -> None:
    """Autograd refuses the backward pass if one of `read_again` has been changed in place."""
    ctx.lookup = lookup
    ctx.save_for_backward(*read_again)
    ctx.set_materialize_grads(False)


class FusedLookup(torch.autograd.Function):
    """`tables` stands in for the tables: an empty leaf that gives autograd a reason to come here."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, tables: Tensor, lookup: Lookup, shared: list[Tensor], watch: BypassWatch
    ) -> tuple[Tensor, ...]:
        assert isinstance(lookup.bags, Trainable)
        _remember(ctx, lookup, shared)
        # A reentrant checkpoint looks up during one pass, and differentiates in a pass of its own.
        outer = _PendingStep.current(lookup.bags, watch)
        ctx.watch, ctx.outer = watch, outer and weakref.ref(outer)
        return lookup.run()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> Grads:
        _, bags = ctx.saved_tensors, ctx.lookup.bags
        pending = (ctx.outer and ctx.outer()) or _PendingStep.current(bags, ctx.watch)
        if pending is not None and _any(grads):
            pending.lookups.append((ctx.lookup, grads, current_stream(bags._device)))
        return None, None, None, None


class UnfusedLookup(torch.autograd.Function):
    """`tables` are the parameters that `names` names."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, lookup: Lookup, shared: list[Tensor], names: list[str], *tables: Tensor
    ) -> tuple[Tensor, ...]:
        _remember(ctx, lookup, [*shared, *tables] if lookup.schema.by_max else shared)
        ctx.names = names
        return lookup.run()

    @staticmethod
    @torch.compiler.disable
    @once_differentiable
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> Grads:
        _, lookup = ctx.saved_tensors, ctx.lookup
        engine = lookup.bags
        with on_torch_stream(engine._device):
            found = table_gradients(engine, lookup.batch, lookup.gradient(grads)) if _any(grads) else {}
        return None, None, None, *map(found.get, ctx.names)


class WeightGradient(torch.autograd.Function):
    """A node of its own, so that asking autograd for this gradient alone steps nothing."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, weights: Tensor, lookup: Lookup, read_again: list[Tensor], *outputs: Tensor
    ) -> tuple[Tensor, ...]:
        _remember(ctx, lookup, [weights, *read_again])
        ctx.mark_dirty(*outputs)  # hands on the tensors themselves; a view could not be changed in place
        return outputs

    @staticmethod
    @torch.compiler.disable
    @once_differentiable
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> Grads:
        weights, lookup, found = ctx.saved_tensors[0], ctx.lookup, None
        engine = lookup.bags
        if _any(grads):
            with on_torch_stream(engine._device):
                array = engine._device.call(engine._weight_gradients, lookup.batch, lookup.gradient(grads))
                found = to_tensor(array).to(weights)
        return found, None, None, *grads
