"""A collection's tables as parameters, which keep sharing its memory whichever side moves."""

import dataclasses
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagged.backend.runtime.signals import signals_held
from tbe._collections.base import Tables, Watcher, takes_turns
from tbe._collections.trainable import EmbeddingBagCollection, EmbeddingCollection
from tbe._tables.store import Contents, Store, by_name
from tbe.torch._gradients import sparse_tensor
from tbe.torch._internals import own_weight, repoint, rows_and_values, weight_in_use
from tbe.torch._state import restore
from tbe.torch._tensors import array_on, on_torch_stream, to_tensor

AnyTrainable = EmbeddingBagCollection | EmbeddingCollection
Holders = Mapping[str, torch.nn.Module]  # by table; each has the table as its `weight`


class _Binding(NamedTuple):
    """How a table and its parameter were last seen to agree."""

    store: Store
    parameter: Tensor
    address: int

    def holds(self, tensor: Tensor) -> bool:
        same_place = tensor is self.parameter and tensor.data_ptr() == self.address
        return same_place and tensor.shape == self.store.weights.shape and tensor.is_contiguous()


def _holder(store: Store, pooled: bool) -> torch.nn.Module:
    """PyTorch's own classes, since `DistributedDataParallel` expects sparse gradients of no others."""
    table, options = (
        store.table,
        {"mode": store.table.pooling_of(next(iter(store.table.features)))} if pooled else {},
    )
    return (torch.nn.EmbeddingBag if pooled else torch.nn.Embedding).from_pretrained(
        to_tensor(store.weights), not table.trainable, padding_idx=table.padding_idx, sparse=True, **options
    )


class TableParameters:
    """There is one for a collection, so modules that share the collection share their parameters."""

    def __init__(self, bags: AnyTrainable, holders: Holders | None) -> None:
        engine, stores = bags, bags._contents.stores
        for name, store in stores.items():
            if store.read_only:  # a write through the parameter would crash
                raise ValueError(f"table {name!r} is read-only; for fused=False, load it with mmap_mode='c'")
        self.bags, self._following, self._seed_shared = bags, False, False
        self.optimizers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self._bindings: dict[str, _Binding] = {}
        with on_torch_stream(bags._device), torch.inference_mode(False):
            self.holders = holders or {name: _holder(store, engine._pooled) for name, store in stores.items()}
            for name, parameter in self.parameters().items():
                if not (parameter.is_cpu and parameter.is_shared()):  # else it came from another process
                    self._bind(stores[name], parameter)
        engine._watcher = weakref.ref(self)
        self.follow()

    @classmethod
    def of(cls, bags: AnyTrainable, holders: Holders | None = None) -> "TableParameters":
        """`holders` are copies, whose parameters are to be put back on the copied collection's memory."""
        existing = bags._watcher()
        return existing if isinstance(existing, cls) else cls(bags, holders)

    def parameters(self) -> dict[str, Tensor]:
        return {name: p for name, holder in self.holders.items() if (p := own_weight(holder)) is not None}

    def _bind(self, store: Store, parameter: Tensor) -> None:
        name, memory, grad = store.table.name, to_tensor(store.weights), parameter.grad
        if (parameter.data_ptr(), parameter.shape) != (memory.data_ptr(), memory.shape):
            repoint(parameter, memory)
        if grad is not None and grad.shape != memory.shape:  # the table has grown
            if grad.is_sparse and grad.sparse_dim() == 1:
                parameter.grad = sparse_tensor(*rows_and_values(grad), memory.shape, False)
            else:
                parameter.grad = torch.nn.functional.pad(grad.to_dense(), (0, 0, 0, len(memory) - len(grad)))
        if name in self._bindings and self._bindings[name].store.table.trainable != store.table.trainable:
            parameter.requires_grad_(store.table.trainable).grad = None
        self.holders[name].num_embeddings = len(memory)
        self._bindings[name] = _Binding(store, parameter, memory.data_ptr())

    def _over(self, store: Store, tensor: Tensor) -> Store:
        """`store` with the memory of `tensor` as its rows."""
        like = to_tensor(store.weights)
        wanted, found = ((tuple(t.shape), t.dtype, str(t.device)) for t in (like, tensor))
        if found != wanted:
            raise ValueError(
                f"table {store.table.name!r} is {wanted}, but its parameter has become {found}; give the "
                "collection its dtype and device, and grow it with resize"
            )
        return dataclasses.replace(store, weights=array_on(self.bags._device, tensor.contiguous()))

    def follow(self) -> None:
        """After `resize` the parameter moves. After `parameter.data = ...` the table does.

        Copying instead would overwrite the old `data`, which its owner may mean to put back.
        """
        engine, bound, parameters = self.bags, self._bindings, self.parameters()
        stores = engine._contents.stores
        stale = [name for name in parameters if name in bound and bound[name].store is not stores[name]]
        moved = [name for name, p in parameters.items() if not (name in bound and bound[name].holds(p))]
        if self._following or not (stale or moved):
            return

        @takes_turns
        def move_tables(bags: Tables) -> None:
            changed = [self._over(stores[name], parameters[name]) for name in moved]
            with signals_held():
                for store in changed:
                    bags._replace_store(store)

        try:
            self._following = True
            with on_torch_stream(self.bags._device), torch.inference_mode(False):
                if moved:
                    engine._device.call(move_tables, engine)
                for name in {*stale, *moved}:
                    self._bind(engine._contents.stores[name], parameters[name])
                for optimizer in self.optimizers:
                    optimizer.follow()
        finally:
            self._following = False

    def forget(self, table: str, rows: np.ndarray) -> None:
        """These rows, ascending, start afresh: drop any gradient that waits for them."""
        parameter = own_weight(self.holders[table])
        if parameter is None or (grad := parameter.grad) is None:
            return
        fresh = torch.tensor(rows, device=grad.device)
        if not (grad.is_sparse and grad.sparse_dim() == 1):
            parameter.grad = grad.to_dense().index_fill(0, fresh, 0)
            return
        own, values = rows_and_values(grad)
        kept = fresh[torch.searchsorted(fresh, own).clamp_(max=len(rows) - 1)] != own
        if not kept.all():
            parameter.grad = sparse_tensor(own[kept], values[kept], grad.shape, False)

    def share_seed(self, ranks: torch.nn.parallel.DistributedDataParallel) -> None:
        """Take rank 0's, once. Ranks that rounded 16-bit rows by seeds of their own would drift apart."""
        if self._seed_shared or not ranks.require_backward_grad_sync:  # a pass that every rank takes
            return
        self._seed_shared, engine = True, self.bags
        if any(p.requires_grad and p.dtype != torch.float32 for p in self.parameters().values()):
            seed = [engine._contents.settings.seed]
            torch.distributed.broadcast_object_list(seed, group=ranks.process_group, group_src=0)
            restore(engine, [], None, {}, seed[0])

    def in_use(self) -> tuple[AnyTrainable, dict[str, Tensor]]:
        """The weights that a forward pass must use, and a collection over them.

        Under `torch.func.functional_call` or a parametrization they are not the collection's own.
        """
        bound, weights = self._bindings, {name: weight_in_use(child) for name, child in self.holders.items()}
        if all(name in bound and bound[name].parameter is weight for name, weight in weights.items()):
            self.follow()
            return self.bags, weights
        engine = self.bags
        stores = [self._over(store, weights[name]) for name, store in engine._contents.stores.items()]
        return self.bags._around(
            Contents(by_name(stores), engine._pooled, engine._contents.settings), engine._device
        ), weights
