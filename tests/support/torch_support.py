"""A module of two tables, and its twin made of `torch.nn.EmbeddingBag`. Importing this needs PyTorch."""

import copy

import numpy as np
import pytest
from support import host

import tbe
from jagged import KeyedJaggedTensor
from optim import Adagrad
from tbe import EmbeddingBagCollection, Table

torch = pytest.importorskip("torch")

ROWS, DIM = 12, 8


def module(device="cpu", optimizer=None, pooling="sum", seed=0, fused=True, **options):
    tables = [Table("a", ROWS, DIM), Table("b", ROWS, DIM, pooling=pooling)]
    optimizer = optimizer or Adagrad(lr=0.1)
    bags = EmbeddingBagCollection(tables, optimizer=optimizer, device=device, seed=seed, **options)
    return tbe.torch.EmbeddingBagModule(bags, fused=fused)


class Twin(torch.nn.Module):
    def __init__(self, bags, sparse=False):
        super().__init__()
        self.tables = torch.nn.ModuleDict()
        for table in bags.tables:
            rows = torch.tensor(host(bags.weights(table)))
            self.tables[table.name] = torch.nn.EmbeddingBag.from_pretrained(
                rows, freeze=False, mode=table.pooling, include_last_offset=True, sparse=sparse
            )

    def forward(self, batch, weights=None):
        parts = [None] * 2 if weights is None else weights.split(batch.length_per_key())
        blocks = [
            table(torch.tensor(batch[key].values()), torch.tensor(batch[key].offsets()).long(), part)
            for (key, table), part in zip(self.tables.items(), parts)
        ]
        return torch.cat(blocks, 1)

    def step(self):
        torch.optim.Adagrad(self.parameters(), lr=0.1, eps=1e-8).step()


def random_batch(seed, samples=4):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 4, 2 * samples)
    return KeyedJaggedTensor(["a", "b"], rng.integers(0, ROWS, lengths.sum()), lengths=lengths)


def loss_of(pooled):
    return (pooled + torch.linspace(-1, 2, pooled.numel()).reshape(pooled.shape)).square().sum()


def assert_same_tables(ours, twin):
    for name, table in twin.tables.items():
        np.testing.assert_allclose(host(ours.bags.weights(name)), table.weight.detach(), atol=1e-5)


def snapshot(ours):
    return copy.deepcopy(ours.state_dict())


def assert_state(ours, expected):
    torch.testing.assert_close(ours.state_dict(), expected, rtol=0, atol=0)


def assert_shares_memory(ours):
    for table, parameter in zip(ours.bags.tables, ours.parameters(), strict=True):
        weights = ours.bags.weights(table)
        assert (parameter.data_ptr(), parameter.shape) == (ours.bags._device.address(weights), weights.shape)


def train(model, optimizer, seeds):
    for seed in seeds:
        optimizer.zero_grad()
        loss_of(model(random_batch(seed))).backward()
        optimizer.step()
