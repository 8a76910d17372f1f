"""Our tables in the place of TorchRec's, inside TorchRec's own models."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from optim import Optimizer
from tbe._collections.trainable import EmbeddingBagCollection
from tbe._tables.table import Table
from tbe.torch._modules import REQUIRED, EmbeddingBagModule, checked_fused
from tbe.torch._parameters import Holders
from tbe.torch._tensors import on_torch_stream, to_tensor, torch_device

if TYPE_CHECKING:
    import torchrec


class TorchRecModule(EmbeddingBagModule):
    """An `EmbeddingBagModule` with the interface of TorchRec's `EmbeddingBagCollection`."""

    def __init__(
        self,
        bags: EmbeddingBagCollection,
        configs: list[torchrec.EmbeddingBagConfig],
        weighted: bool,
        fused: bool,
    ) -> None:
        super().__init__(bags, fused=fused)
        self._configs = [copy.copy(config) for config in configs]
        self._weighted = weighted

    def forward(self, features: torchrec.KeyedJaggedTensor) -> torchrec.KeyedTensor:  # type: ignore[override]
        """The pooled rows. As in TorchRec, the batch's weights count only if `is_weighted()`."""
        import torchrec

        if not hasattr(features, "weights_or_none"):
            raise TypeError(f"features must be a KeyedJaggedTensor, got {type(features).__name__}")
        weights = features.weights() if self._weighted else None
        if not self._weighted and features.weights_or_none() is not None:
            features = copy.copy(features)
            features._weights = None
        schema, (pooled,) = self._look_up(features, weights, None)
        return torchrec.KeyedTensor(list(schema.keys), list(schema.dims), pooled)

    def embedding_bag_configs(self) -> list[torchrec.EmbeddingBagConfig]:
        """TorchRec's descriptions of the tables, at their present sizes."""
        for config, table in zip(self._configs, self.bags.tables):
            config.num_embeddings = table.num_embeddings
        return self._configs

    def is_weighted(self) -> bool:
        """Whether lookups use the batch's weights."""
        return self._weighted

    @property
    def device(self) -> torch.device:
        """Where the tables are."""
        return torch_device(self.bags._device)

    def _add_children(self, holders: Holders) -> None:
        self.embedding_bags = torch.nn.ModuleDict(holders)

    def _paths(self) -> dict[str, str]:
        return {table.name: f"embedding_bags.{table.name}" for table in self.bags.tables}

    def _holds(self, key: str) -> bool:
        return key.endswith((".weight", ".encoder"))  # TorchRec would refuse the optimizer's state.

    def _saved(self) -> dict[str, Tensor]:
        return {key: tensor for key, tensor in super()._saved().items() if self._holds(key)}


def from_torchrec(
    module: torchrec.EmbeddingBagCollection, *, optimizer: Optimizer | None = None, fused: bool = REQUIRED
) -> EmbeddingBagModule:
    """A module that stands in for TorchRec's `EmbeddingBagCollection`, with a copy of its weights.

    It has `embedding_bag_configs()` and `is_weighted()`, returns TorchRec's `KeyedTensor`, and has the same
    keys in `state_dict()`, so checkpoints load both ways. Its collection is `.bags`, which `optimizer`
    trains. `fused` is as in `EmbeddingBagModule`.
    """
    import torchrec

    if getattr(type(module), "forward", None) is not torchrec.EmbeddingBagCollection.forward:
        raise TypeError(f"module must be TorchRec's EmbeddingBagCollection, got {type(module).__name__}")
    fused = checked_fused(fused)
    configs = module.embedding_bag_configs()
    children = [module.embedding_bags[config.name] for config in configs]
    tables = [
        Table(
            config.name,
            config.num_embeddings,
            config.embedding_dim,
            features=config.feature_names,
            pooling=child.mode,
            dtype=str(child.weight.dtype).removeprefix("torch."),
            trainable=child.weight.requires_grad,
        )
        for config, child in zip(configs, children)
    ]
    device = next((str(child.weight.device) for child in children if child.weight.is_cuda), "cpu")
    bags = EmbeddingBagCollection(tables, optimizer=optimizer, device=device)
    with on_torch_stream(bags._device), torch.no_grad():
        for config, child in zip(configs, children):
            rows = to_tensor(bags.weights(config.name))
            if child.weight.is_meta:  # TorchRec has not drawn these rows yet.
                config.init_fn(rows)
            else:
                rows.copy_(child.weight)
    return TorchRecModule(bags, configs, module.is_weighted(), fused)
