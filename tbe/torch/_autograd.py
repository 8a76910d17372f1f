"""Lookups as nodes of autograd's graph.

Unfused, a lookup's backward returns a sparse gradient for each table. Fused, it only notes its gradient,
and the collection takes one step with all of them when the whole pass has ended.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from tbe._collections.trainable import Trainable
from tbe.torch._calls import Grads, Lookup, step
from tbe.torch._gradients import table_gradients
from tbe.torch._internals import after_backward_pass, backward_pass, inside_autograd_node
from tbe.torch._tensors import computed, current_stream, on_torch_stream


def _any(grads: Grads) -> bool:
    return any(grad is not None for grad in grads)


class _PendingStep:
    """The lookups of one collection that one backward pass has reached."""

    # Autograd's callback is the only strong reference, so a pass that fails leaves nothing behind.
    _running: weakref.WeakValueDictionary[tuple[int, int], _PendingStep] = weakref.WeakValueDictionary()

    def __init__(self, bags: Trainable) -> None:
        self.bags = bags
        self.lookups: list[tuple[Lookup, Grads, torch.cuda.Stream | None]] = []

    @classmethod
    def current(cls, bags: Trainable) -> _PendingStep | None:
        """The step of the backward pass in progress, if there is one."""
        if (number := backward_pass()) is None:
            return None
        pending = cls._running.get((number, id(bags)))
        if pending is None:
            pending = cls._running[number, id(bags)] = cls(bags)
            after_backward_pass(pending.take)
        return pending

    @torch.compiler.disable
    def take(self) -> None:
        bags = self.bags
        lookups = self.lookups
        self.lookups = []
        if not lookups:
            return
        if inside_autograd_node():
            raise RuntimeError(
                "fused tables would step in the middle of an outer backward pass, as under nested reentrant "
                "checkpoints; pass use_reentrant=False, or make the module with fused=False"
            )
        here = current_stream(bags._device)
        for _, grads, stream in lookups:
            if here is not None and stream != here:  # Autograd joins only the streams of parameters.
                here.wait_stream(stream)
                for grad in grads:
                    if grad is not None and grad.is_cuda and not grad.is_sparse:
                        grad.record_stream(here)
        with on_torch_stream(bags._device):
            step([lookup for lookup, _, _ in lookups], [grads for _, grads, _ in lookups])


def _remember(ctx: FunctionCtx, lookup: Lookup, read_again: Sequence[Tensor], reads_tables: bool) -> None:
    """Keep what the backward pass needs. It will be refused if any of that has changed."""
    ctx.lookup = lookup
    ctx.steps_taken = lookup.steps_taken() if reads_tables else None
    ctx.save_for_backward(*read_again)
    ctx.set_materialize_grads(False)


def _recall(ctx: FunctionCtx) -> tuple[Lookup, tuple[Tensor, ...]]:
    saved = ctx.saved_tensors  # Autograd raises here for a tensor that was changed in place.
    if ctx.steps_taken is not None and ctx.steps_taken != ctx.lookup.steps_taken():
        raise RuntimeError(
            f"the gradient of {list(ctx.lookup.schema.keys)} needs the rows that the forward pass read, but "
            "the tables have stepped since; add the losses and call backward() once, or look up again"
        )
    return ctx.lookup, saved


class FusedLookup(torch.autograd.Function):
    """`tables` stands in for the tables: an empty leaf that gives autograd a reason to come here."""

    @staticmethod
    def forward(ctx: FunctionCtx, tables: Tensor, lookup: Lookup, shared: list[Tensor]) -> tuple[Tensor, ...]:
        _remember(ctx, lookup, shared, reads_tables=lookup.schema.by_max is not None)
        # A reentrant checkpoint looks up during one pass, and differentiates in a pass of its own.
        outer = _PendingStep.current(lookup.bags)
        ctx.outer = outer and weakref.ref(outer)
        return lookup.run()

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> Grads:
        lookup, _ = _recall(ctx)
        pending = (ctx.outer and ctx.outer()) or _PendingStep.current(lookup.bags)
        if pending is not None and _any(grads):
            pending.lookups.append((lookup, grads, current_stream(lookup.bags._device)))
        return None, None, None


class UnfusedLookup(torch.autograd.Function):
    """`tables` are the parameters of the tables that `names` lists."""

    @staticmethod
    def forward(
        ctx: FunctionCtx, lookup: Lookup, shared: list[Tensor], names: list[str], *tables: Tensor
    ) -> tuple[Tensor, ...]:
        by_max = lookup.schema.by_max is not None
        _remember(ctx, lookup, [*shared, *tables] if by_max else shared, reads_tables=by_max)
        ctx.names = names
        return lookup.run()

    @staticmethod
    @torch.compiler.disable
    @once_differentiable
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> Grads:
        lookup, _ = _recall(ctx)
        with on_torch_stream(lookup.bags._device):
            found = table_gradients(lookup.bags, *lookup.update_arguments(grads)) if _any(grads) else {}
        return None, None, None, *map(found.get, ctx.names)


class InputGradient(torch.autograd.Function):
    """Differentiates by a lookup's per-sample weights, or by the queries of scores.

    It is a node of its own, so that asking autograd for this gradient alone steps nothing.
    """

    @staticmethod
    def forward(
        ctx: FunctionCtx, source: Tensor, lookup: Lookup, read_again: list[Tensor], *outputs: Tensor
    ) -> tuple[Tensor, ...]:
        _remember(ctx, lookup, [source, *read_again], reads_tables=True)
        ctx.mark_dirty(
            *outputs
        )  # This hands on the tensors themselves. A view could not be changed in place.
        return outputs

    @staticmethod
    @torch.compiler.disable
    @once_differentiable
    def backward(ctx: FunctionCtx, *grads: Tensor | None) -> Grads:
        lookup, (source, *_) = _recall(ctx)
        if not _any(grads):
            return None, None, None, *grads
        (gradient,) = computed(lookup.bags._device, lambda: [lookup.input_gradient(grads)])
        return gradient.to(source), None, None, *grads
