"""Lookups, gradients and optimizers beside PyTorch's."""

import numpy as np
import pytest
from support import host, on
from table_support import assert_close, flat, keyed, normal, random_ids, random_table, random_weights

import optim
from tbe import EmbeddingBagCollection

torch = pytest.importorskip("torch")


def torch_lookup(weight, batch, **options):
    ids, offsets = (torch.tensor(host(array)) for array in (batch.values(), batch.offsets()))
    return torch.nn.functional.embedding_bag(ids, weight, offsets, include_last_offset=True, **options)


@pytest.mark.parametrize(
    ("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)]
)
@pytest.mark.parametrize("padding_idx", [None, 2])
def test_lookups_and_gradients(device, pooling, weighted, padding_idx):
    rng, tables = (
        np.random.default_rng(0),
        [random_table("f", 6, 20, pooling=pooling, padding_idx=padding_idx)],
    )
    bags, ids, grad = (
        EmbeddingBagCollection(tables, device=device),
        random_ids(rng, tables, 8),
        normal(rng, 8, 20),
    )
    weights = random_weights(rng, ids) if weighted else None
    batch = keyed(device, ids, weights)
    weight = torch.tensor(host(bags.weights("f")), requires_grad=True)
    scales = weights and torch.tensor(flat(weights), requires_grad=True)
    out = torch_lookup(weight, batch, mode=pooling, per_sample_weights=scales, padding_idx=padding_idx)
    out.backward(torch.tensor(grad))

    assert_close(bags(batch).values(), out.detach().numpy())
    gradient, dense = bags.gradients(batch, on(device, grad))["f"], np.zeros((6, 20))
    dense[host(gradient.rows)] = host(gradient.values)
    assert_close(dense, weight.grad.numpy())
    if weighted:
        assert_close(bags.sample_weight_gradients(batch, on(device, grad)), scales.grad.numpy())


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        ("SGD", "SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("Adagrad", "Adagrad", {"eps": 0.01, "weight_decay": 0.1}),
        ("Adam", "AdamW", {"betas": (0.8, 0.95), "eps": 0.01, "weight_decay": 0.1}),
        ("RMSProp", "RMSprop", {"alpha": 0.9, "eps": 0.01, "weight_decay": 0.1}),
        ("Adam", "SparseAdam", {"eps": 1e-12}),  # its eps is scaled by the bias correction
    ],
)
def test_optimizers(device, ours, theirs, settings):
    rng, tables, sparse = np.random.default_rng(0), [random_table("f", 6, 20)], theirs == "SparseAdam"
    bags = EmbeddingBagCollection(tables, optimizer=getattr(optim, ours)(lr=0.05, **settings), device=device)
    weight = torch.tensor(host(bags.weights("f")), requires_grad=True)
    optimizer = getattr(torch.optim, theirs)([weight], lr=0.05, **settings)
    for _ in range(5):
        ids, grad = random_ids(rng, tables, 3), normal(rng, 3, 20)
        if not sparse:
            ids["f"][0] += range(6)  # dense optimizers step every row
        batch = keyed(device, ids)
        optimizer.zero_grad()
        torch_lookup(weight, batch, mode="sum", sparse=sparse).backward(torch.tensor(grad))
        optimizer.step()
        bags.update(batch, on(device, grad))
        assert_close(bags.weights("f"), weight.detach().numpy())
