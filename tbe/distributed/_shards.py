"""One rank's shards, as an ordinary collection that steps only when all ranks are ready."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from jagged import KeyedJaggedTensor
from jagged.backend.devices import CPU, Device, to_host
from tbe._calls.batch import kernel_batch
from tbe._collections.trainable import EmbeddingBagCollection
from tbe._tables.store import Contents
from tbe._tables.table import Pooling
from tbe.distributed._ranks import Ranks
from tbe.distributed._routes import Routes


class Shards(EmbeddingBagCollection):
    """Each shard is a table of its own here, whose features are the keys of the whole table's outputs.

    The ranks that send ids and gradients have checked them, and have dropped the padding.
    """

    def __init__(self, whole: Contents, routes: Routes, ranks: Ranks, device: Device) -> None:
        poolings: dict[str, dict[str, Pooling]] = {}
        for slot in routes.slots[ranks.rank]:
            key, _, table, pooling = routes.schema.outputs[slot.output]
            poolings.setdefault(table.name, {})[key] = "sum" if key in routes.means else pooling
        stores = {}
        for name, features in poolings.items():
            store = whole.stores[name]
            height, width = store.weights.shape
            table = dataclasses.replace(
                store.table,
                num_embeddings=height,
                embedding_dim=width,
                features=features,
                init="zeros",
                padding_idx=None,
            )
            stores[name] = dataclasses.replace(store, table=table, encoder=None)
        settings = dataclasses.replace(whole.settings, bounds_check="ignore", check_finite=False)
        self._start(Contents(stores, True, settings), device)
        self._contents.steps_by_table = whole.steps_by_table
        self._ranks = ranks

    def _before_writes(self) -> None:
        self._ranks.agree()

    def _count_step(self, tables: Iterable[str]) -> None:
        """The sharded collection counts, since a table's `t` also advances on ranks that have no part."""

    def pool(self, batch: KeyedJaggedTensor, keys: Sequence[str], scratch: np.ndarray) -> np.ndarray:
        """The pooled rows on the host, in the shape and dtype of `scratch`. The CPU writes them there."""
        with self._queue, self._ordering:
            plan = self._plan_of_features(keys)
            out = scratch if self._device is CPU else self._device.rows(scratch.shape, scratch.dtype)
            return to_host(self._look_up(plan, batch, kernel_batch(plan, batch), out))
