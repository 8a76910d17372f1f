"""A collection as a PyTorch module, so that the dense half of a model can use autograd.

The tables are not parameters. Each lookup's backward only notes its batch and gradient; the
collection takes one step with all of them when the whole backward pass has ended.
"""

import sys
import weakref
from typing import Any

import numpy as np

from jagged import KeyedJaggedTensor
from jagged.backend.devices import device_of, move
from jagged.backend.dtypes import Array, dtype_named, is_bfloat16
from tbe._collections.quantized import QuantizedEmbeddingBagCollection
from tbe._collections.trainable import EmbeddingBagCollection

PooledLookup = EmbeddingBagCollection | QuantizedEmbeddingBagCollection

try:
    import torch
except ImportError as error:
    raise ImportError(f"tbe.torch needs PyTorch: pip install torch ({error})") from error

__all__ = ["EmbeddingBagModule"]


def _tensor(array: Array) -> torch.Tensor:
    """A tensor over the same memory."""
    if is_bfloat16(array.dtype):  # which NumPy's DLPack refuses
        return _tensor(array.view(np.int16)).view(torch.bfloat16)
    if not getattr(array.flags, "writeable", True):
        array = array.copy()  # no tensor is read-only, and a write to such a mapping would crash
    return torch.from_dlpack(array)


def _array(tensor: torch.Tensor) -> Array:
    """A NumPy or CuPy array over the same memory."""
    tensor = tensor.detach().to_dense()  # some operations send back a sparse gradient
    if tensor.dtype == torch.bfloat16:
        return _array(tensor.view(torch.int16)).view(dtype_named("bfloat16"))
    if tensor.is_cuda:
        import cupy

        return cupy.from_dlpack(tensor)
    return tensor.resolve_neg().numpy()


def _from_torchrec(kjt: Any) -> KeyedJaggedTensor:
    """The ids of TorchRec's batch, on the device where they are."""
    theirs = getattr(sys.modules.get("torchrec.sparse.jagged_tensor"), "KeyedJaggedTensor", ())
    if not isinstance(kjt, theirs):
        raise TypeError(f"the batch must be our KeyedJaggedTensor or TorchRec's, got {type(kjt).__name__}")
    inverse = kjt.inverse_indices_or_none()
    return KeyedJaggedTensor(
        kjt.keys(),
        _array(kjt.values()),
        lengths=_array(kjt.lengths()).reshape(-1),
        stride_per_key=kjt.stride_per_key() if kjt.variable_stride_per_key() else None,
        inverse_indices=None if inverse is None else (inverse[0], _array(inverse[1])),
    )


def _with_weights(batch: KeyedJaggedTensor, weights: Any) -> KeyedJaggedTensor:
    if not isinstance(weights, torch.Tensor):
        raise TypeError(f"per_sample_weights must be a tensor, got {type(weights).__name__}")
    if weights.is_complex():
        raise TypeError(f"per_sample_weights must hold real numbers, got {weights.dtype}")
    if weights.shape != batch.values().shape:
        raise ValueError(
            f"per_sample_weights must have one weight for each of the {len(batch.values())} ids, "
            f"got shape {tuple(weights.shape)}"
        )
    array = _array(weights)
    batch = batch.to(device_of(array)) if weights.is_cuda else batch
    return batch.with_weights(move(array, batch._device))


class _PendingStep:
    """The lookups of one collection that one backward pass has reached."""

    # Autograd's callback is the only strong reference, so a pass that fails leaves nothing behind.
    _running: "weakref.WeakValueDictionary[tuple[int, int], _PendingStep]" = weakref.WeakValueDictionary()

    def __init__(self, bags: EmbeddingBagCollection) -> None:
        self.bags = bags
        self.lookups: list[tuple[KeyedJaggedTensor, torch.Tensor]] = []

    @classmethod
    def current(cls, bags: EmbeddingBagCollection) -> "_PendingStep | None":
        """That of the backward pass in progress, if there is one."""
        backward_pass = torch._C._current_graph_task_id()
        if backward_pass < 0:
            return None
        pending = cls._running.get((backward_pass, id(bags)))
        if pending is None:
            pending = cls._running[backward_pass, id(bags)] = cls(bags)
            torch.autograd.Variable._execution_engine.queue_callback(pending.take)
        return pending

    def take(self) -> None:
        bags, device = self.bags, self.bags._device
        lookups = [(batch, move(_array(grad), device)) for batch, grad in self.lookups]
        self.lookups = []
        if len(lookups) == 1:
            bags.update(*lookups[0])
        elif lookups:
            parts = [bags.gradients(batch, grad) for batch, grad in lookups]
            bags.apply(sum(parts[1:], parts[0]))


class _Lookup(torch.autograd.Function):
    """`tables` stands in for the tables: an empty leaf that gives autograd a reason to come here."""

    @staticmethod
    def forward(ctx: Any, tables: Any, bags: Any, batch: KeyedJaggedTensor, shared: list[Any]) -> Any:
        ctx.bags, ctx.batch = bags, batch
        ctx.save_for_backward(*shared)
        # A reentrant checkpoint looks up during one pass, and differentiates in a pass of its own.
        outer = _PendingStep.current(bags)
        ctx.outer = None if outer is None else weakref.ref(outer)
        return _tensor(bags(batch).values())

    @staticmethod
    def backward(ctx: Any, grad: Any) -> Any:
        _ = ctx.saved_tensors  # raises if the batch's tensors were changed in place
        pending: Any = (ctx.outer and ctx.outer()) or _PendingStep.current(ctx.bags)
        pending.lookups.append((ctx.batch, grad))
        return None, None, None, None


class _WeightGradient(torch.autograd.Function):
    """A node of its own, so that asking autograd for this gradient alone steps nothing."""

    @staticmethod
    def forward(ctx: Any, pooled: Any, weights: Any, bags: Any, batch: KeyedJaggedTensor) -> Any:
        ctx.bags, ctx.batch = bags, batch
        ctx.save_for_backward(weights)
        ctx.mark_dirty(pooled)  # hands on the tensor itself; a view could not be changed in place
        return pooled

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Any) -> Any:
        (weights,) = ctx.saved_tensors
        found = ctx.bags.sample_weight_gradients(ctx.batch, move(_array(grad), ctx.bags._device))
        return grad, _tensor(found).to(weights), None, None


class EmbeddingBagModule(torch.nn.Module):
    """Pooled lookups whose tables take one step of their own optimizers per backward pass.

    `bags` is an `EmbeddingBagCollection`, or a quantized one for inference. The module has no
    parameters; `state_dict()` holds the tables, their optimizer state and the step count.
    """

    def __init__(self, bags: PooledLookup) -> None:
        if not isinstance(bags, PooledLookup):
            raise TypeError(f"bags must be a tbe.EmbeddingBagCollection, got {type(bags).__name__}")
        super().__init__()
        self.bags = bags

    def forward(self, batch: Any, per_sample_weights: torch.Tensor | None = None) -> torch.Tensor:
        """The `(samples, sum of dims)` tensor for our KeyedJaggedTensor or TorchRec's.

        `per_sample_weights`, one for each of `batch.values()`, replaces the batch's own weights.
        """
        pool = torch.compiler.disable(self._pool) if torch.compiler.is_compiling() else self._pool
        return pool(batch, per_sample_weights)

    def _pool(self, batch: Any, weights: torch.Tensor | None) -> torch.Tensor:
        bags, shared = self.bags, []
        if not isinstance(batch, KeyedJaggedTensor):
            theirs, batch = batch, _from_torchrec(batch)
            weights = theirs.weights_or_none() if weights is None else weights
            shared.append(theirs.values())
        if weights is not None:
            batch = _with_weights(batch, weights)
            shared.append(weights)
        if not torch.is_grad_enabled():
            return _tensor(bags(batch).values())

        learns = isinstance(bags, EmbeddingBagCollection)
        if learns and any(table.trainable for table in bags.tables):
            pooled = _Lookup.apply(torch.empty(0, requires_grad=True), bags, batch, shared)
        else:
            pooled = _tensor(bags(batch).values())
        if weights is None or not weights.requires_grad:
            return pooled
        if not learns:
            raise ValueError("a quantized collection gives no gradient to per-sample weights; detach them")
        return _WeightGradient.apply(pooled, weights, bags, batch)

    def extra_repr(self) -> str:
        return repr(self.bags)

    def _arrays(self, prefix: str) -> dict[str, Array]:
        arrays = {}
        for table, store in self.bags._engine.now.stores.items():
            arrays[f"{prefix}{table}.weight"] = store.weights
            arrays.update({f"{prefix}{table}.state.{name}": array for name, array in store.state.items()})
        return arrays

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # a subclass may have parameters
        destination.update({key: _tensor(array) for key, array in self._arrays(prefix).items()})
        destination[f"{prefix}step"] = torch.tensor(self.bags._engine.now.step)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: Any, strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        unknown: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unknown, error_msgs
        )
        step = np.array(self.bags._engine.now.step)
        targets = {**self._arrays(prefix), f"{prefix}step": step}
        missing_keys += [key for key in targets if key not in state_dict]
        unexpected_keys += [key for key in unknown if key not in targets]
        given = {key: array for key, array in targets.items() if key in state_dict}
        problems = [text for key, array in given.items() if (text := _misfit(key, state_dict[key], array))]
        error_msgs += problems
        if not problems:
            with self.bags._engine.lock(), torch.no_grad():
                for key, array in given.items():
                    _tensor(array).copy_(state_dict[key])
                self.bags._engine.now = self.bags._engine.now._replace(step=int(step))


def _misfit(key: str, value: Any, target: Array) -> str | None:
    """Why `value` cannot be loaded into `target`, if it cannot."""
    if not isinstance(value, torch.Tensor):
        return f"{key} must be a tensor, got {type(value).__name__}"
    if value.shape != target.shape:
        return f"size mismatch for {key}: the checkpoint has {tuple(value.shape)}, the module {target.shape}"
    if value.is_floating_point() == (target.dtype.kind in "iu"):
        return f"dtype mismatch for {key}: the checkpoint has {value.dtype}, the module {target.dtype}"
    if device_of(target).name == "cpu" and not target.flags.writeable:
        return f"{key} is read-only; load its collection with mmap_mode='c' or None"
    return None
