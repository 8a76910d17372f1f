"""A collection's tables as parameters, which keep sharing its memory whichever side moves."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jagged import IdMap
from jagged._ids.embedded import encoder_digest
from jagged.backend.runtime.signals import signals_held
from tbe._collections.base import Tables, Watcher, takes_turns
from tbe._collections.trainable import Trainable
from tbe._tables.store import Store
from tbe._tables.table import Table
from tbe.torch._gradients import is_sparse_by_row, sparse_tensor
from tbe.torch._internals import own_weight, repoint, rows_and_values, weight_in_use
from tbe.torch._state import Restore
from tbe.torch._tensors import array_on, on_torch_stream, to_tensor

Holders = Mapping[str, torch.nn.Module]  # by table; each has the table as its `weight`


class _Binding(NamedTuple):
    """How a table and its parameter were last seen to agree."""

    store: Store
    parameter: Tensor
    address: int

    def holds(self, tensor: Tensor) -> bool:
        same_place = tensor is self.parameter and tensor.data_ptr() == self.address
        return same_place and tensor.shape == self.store.weights.shape and tensor.is_contiguous()


def torch_table(table: Table, rows: Tensor, pooled: bool, sparse: bool) -> torch.nn.Module:
    """PyTorch's own module for a table, over the memory of `rows`."""
    options = {"freeze": not table.trainable, "padding_idx": table.padding_idx, "sparse": sparse}
    if not pooled:
        return torch.nn.Embedding.from_pretrained(rows, **options)
    mode = table.pooling_of(next(iter(table.features)))
    return torch.nn.EmbeddingBag.from_pretrained(rows, mode=mode, **options)


@takes_turns
def _replace_stores(bags: Tables, stores: list[Store]) -> None:
    with signals_held():
        for store in stores:
            bags._replace_store(store)


class TableParameters:
    """A collection has one of these, so modules that share the collection share their parameters."""

    def __init__(self, bags: Trainable, holders: Holders | None) -> None:
        stores = bags._contents.stores
        for name, store in stores.items():
            if store.read_only:  # A write through the parameter would crash.
                raise ValueError(f"table {name!r} is read-only; for fused=False, load it with mmap_mode='c'")
        self.bags = bags
        self.optimizers: weakref.WeakSet[Watcher] = weakref.WeakSet()
        self._bindings: dict[str, _Binding] = {}
        self._following = False
        self._ranks_agree = False
        with on_torch_stream(bags._device), torch.inference_mode(False):
            # DistributedDataParallel expects sparse gradients only of PyTorch's own classes.
            self.holders = holders or {
                name: torch_table(store.table, to_tensor(store.weights), bags._pooled, sparse=True)
                for name, store in stores.items()
            }
            for name, parameter in self.parameters().items():
                # A parameter in shared memory came from another process, and the table must go to it.
                if not (parameter.is_cpu and parameter.is_shared()):
                    self._bind(stores[name], parameter)
        bags._watcher = weakref.ref(self)
        self.follow()

    @classmethod
    def of(cls, bags: Trainable, holders: Holders | None = None) -> TableParameters:
        """`holders` are copies, whose parameters are to be put back on the copied collection's memory."""
        existing = bags._watcher()
        return existing if isinstance(existing, cls) else cls(bags, holders)

    def parameters(self) -> dict[str, Tensor]:
        return {name: p for name, holder in self.holders.items() if (p := own_weight(holder)) is not None}

    def _bind(self, store: Store, parameter: Tensor) -> None:
        """Point a parameter at its table's current memory."""
        name = store.table.name
        memory = to_tensor(store.weights)
        grad = parameter.grad
        if (parameter.data_ptr(), parameter.shape) != (memory.data_ptr(), memory.shape):
            repoint(parameter, memory)
        if grad is not None and (grad.shape, grad.device) != (memory.shape, memory.device):
            grad = grad.to(memory.device)  # The table has moved or grown.
            if is_sparse_by_row(grad):
                parameter.grad = sparse_tensor(*rows_and_values(grad), memory.shape, coalesced=False)
            else:
                parameter.grad = torch.nn.functional.pad(grad.to_dense(), (0, 0, 0, len(memory) - len(grad)))
        if name in self._bindings and self._bindings[name].store.table.trainable != store.table.trainable:
            parameter.requires_grad_(store.table.trainable)
            parameter.grad = None
        self.holders[name].num_embeddings = len(memory)
        self.holders[name].encoder = store.encoder  # Distributed checkpoints read each key as an attribute.
        self._bindings[name] = _Binding(store, parameter, memory.data_ptr())

    def _over(self, store: Store, tensor: Tensor) -> Store:
        """`store` with the memory of `tensor` as its rows."""
        like = to_tensor(store.weights)
        wanted = tuple(like.shape), like.dtype, str(like.device)
        found = tuple(tensor.shape), tensor.dtype, str(tensor.device)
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
        bags = self.bags
        bound = self._bindings
        parameters = self.parameters()
        stores = bags._contents.stores
        stale = [name for name in parameters if name in bound and bound[name].store is not stores[name]]
        moved = [name for name, p in parameters.items() if not (name in bound and bound[name].holds(p))]
        if self._following or not (stale or moved):
            return
        try:
            self._following = True  # The collection calls this method whenever it changes.
            with on_torch_stream(bags._device), torch.inference_mode(False):
                if moved:
                    changed = [self._over(stores[name], parameters[name]) for name in moved]
                    bags._device.call(_replace_stores, bags, changed)
                for name in {*stale, *moved}:
                    self._bind(stores[name], parameters[name])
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
        if not is_sparse_by_row(grad):
            parameter.grad = grad.to_dense().index_fill(0, fresh, 0)
            return
        own, values = rows_and_values(grad)
        kept = fresh[torch.searchsorted(fresh, own).clamp_(max=len(rows) - 1)] != own
        if not kept.all():
            parameter.grad = sparse_tensor(own[kept], values[kept], grad.shape, coalesced=False)

    def agree_with(self, ranks: torch.nn.parallel.DistributedDataParallel) -> None:
        """Once, check that all ranks give an id the same row, and take the seed of rank 0.

        The seed rounds 16-bit rows and draws new ones, so ranks with their own would drift apart.
        """
        if self._ranks_agree or not ranks.require_backward_grad_sync:  # Every rank takes the synced passes.
            return
        contents = self.bags._contents
        digests = {}
        for name, store in contents.stores.items():
            if isinstance(store.encoder, IdMap):
                raise ValueError(
                    f"under DistributedDataParallel, each rank's IdMap would give the rows of table {name!r} "
                    "to other ids; use a Vocabulary or a Hasher"
                )
            digests[name] = None if store.encoder is None else encoder_digest(store.encoder)
        gathered = [(0, digests)] * torch.distributed.get_world_size(ranks.process_group)
        torch.distributed.all_gather_object(gathered, (contents.settings.seed, digests), ranks.process_group)
        for name, digest in digests.items():
            if any(theirs.get(name) != digest for _, theirs in gathered):
                raise ValueError(
                    f"the ranks' encoders of table {name!r} give ids different rows; build the encoder from "
                    "the same data on every rank, or build it once and load it on each"
                )
        Restore(seed=gathered[0][0]).write(self.bags)
        self._ranks_agree = True

    def in_use(self) -> tuple[Trainable, dict[str, Tensor]]:
        """The weights that a forward pass must use, and a collection over them.

        Under `torch.func.functional_call` or a parametrization they are not the collection's own.
        """
        bags = self.bags
        bound = self._bindings
        weights = {name: weight_in_use(holder) for name, holder in self.holders.items()}
        if all(name in bound and bound[name].parameter is weight for name, weight in weights.items()):
            self.follow()
            return bags, weights
        bags._catch_up()
        stores = [self._over(store, weights[name]) for name, store in bags._contents.stores.items()]
        return bags._around(bags._contents.with_stores(stores), bags._device), weights
