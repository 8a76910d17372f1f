"""`module.scores` against rows that autograd gathers."""

import numpy as np
import pytest
from support import host
from torch_support import DIM, ROWS, loss_of, random_batch, torch

import tbe
from jagged import KeyedJaggedTensor
from optim import Adagrad
from tbe import EmbeddingBagCollection, Table
from tbe.torch import EmbeddingBagModule, TableOptimizer


def made(fused, device="cpu", **options):
    tables = [
        Table("items", ROWS, DIM, features=["a", "b"], padding_idx=3, **options),
        Table("bias", ROWS, 1, features=["b"]),
    ]
    bags = EmbeddingBagCollection(tables, optimizer=Adagrad(lr=0.1, eps=0.5), device=device, seed=0)
    weights = {t.name: torch.tensor(host(bags.weights(t)), requires_grad=True) for t in tables}
    return EmbeddingBagModule(bags, fused=fused), weights


def gathered(weight, bags, queries, padding=None):
    ids = torch.tensor(bags.values())
    scores = (weight[ids] * queries.repeat_interleave(torch.tensor(bags.lengths()), 0)).sum(1)
    return scores if padding is None else scores * (ids != padding)


def assert_same_step(ours, weights):
    if not ours.fused:
        TableOptimizer(ours).step()
    torch.optim.Adagrad(weights.values(), lr=0.1, eps=0.5).step()
    for name, weight in weights.items():
        np.testing.assert_allclose(host(ours.bags.weights(name)), weight.detach(), atol=1e-6)
    assert ours.bags.step == 1


@pytest.mark.parametrize("fused", [True, False])
def test_a_feature_of_two_tables(device, fused):
    ours, weights = made(fused, device)
    batch = random_batch(0, samples=6)
    batch = batch.with_weights(np.full(len(batch.values()), 9.0))  # They play no part.
    queries = torch.randn(6, DIM, generator=torch.Generator().manual_seed(0), requires_grad=True)
    same_queries = queries.detach().clone().requires_grad_()
    found = ours.scores(batch, {"b@items": queries, "b@bias": torch.ones(6, 1)})
    expected = {
        "b@items": gathered(weights["items"], batch["b"], same_queries, padding=3),
        "b@bias": gathered(weights["bias"], batch["b"], torch.ones(6, 1)),
    }
    torch.testing.assert_close(found, expected)
    for scores in (found, expected):
        loss_of(scores["b@items"].add_(2 * scores["b@bias"])).backward()
    torch.testing.assert_close(queries.grad, same_queries.grad)
    assert_same_step(ours, weights)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("copies", [1, 2])
def test_a_sampled_softmax_over_the_table_that_gave_the_queries(device, fused, copies):
    ours, weights = made(fused, device)
    ids = torch.randint(4, ROWS, (5, 4), generator=torch.Generator().manual_seed(0))
    candidates = ids[:, 1:].repeat(copies, 1)
    queries = ours({"a": ids[:, 0]}, features=["a"]).tanh().repeat(copies, 1)
    found = ours.scores({"b": candidates}, {"b@items": queries})["b@items"].view(-1, 3)
    rows = weights["items"]
    expected = (rows[candidates] @ rows[ids[:, 0]].tanh().repeat(copies, 1)[:, :, None])[:, :, 0]
    for logits in (found, expected):
        logits.log_softmax(1)[:, 0].sum().neg().backward()
    assert_same_step(ours, weights)


def test_the_queries_gradient_alone_steps_nothing_and_needs_no_training():
    ours, weights = made(fused=True)
    queries = torch.ones(1, DIM, requires_grad=True)
    for model in (ours, EmbeddingBagModule(tbe.quantize(ours.bags, 8), fused=True)):
        (grad,) = torch.autograd.grad(model.scores({"a": [[1, 5]]}, {"a": queries})["a"].sum(), queries)
        torch.testing.assert_close(grad[0], weights["items"][[1, 5]].sum(0), atol=0.01, rtol=0)
    assert ours.bags.step == 0


def test_a_half_precision_output_does_not_round_the_queries_gradient():
    bags = EmbeddingBagCollection([Table("a", 1, DIM, init=np.ones((1, DIM)))], output_dtype="float16")
    queries = torch.ones(1, DIM, requires_grad=True)
    (1e-9 * EmbeddingBagModule(bags, fused=True).scores({"a": [0]}, {"a": queries})["a"]).backward()
    assert torch.equal(queries.grad, torch.full((1, DIM), 1e-9))


def test_bad_arguments():
    ours, _ = made(fused=True)
    queries = torch.ones(2, DIM)
    with pytest.raises(TypeError, match="queries must be a dict"):
        ours.scores({"a": [1, 2]}, queries)
    with pytest.raises(ValueError, match="keys"):
        ours.scores({"b": [1, 2]}, {"b": queries})
    with pytest.raises(ValueError, match="pool by sum"):
        made(True, pooling="mean")[0].scores({"a": [1, 2]}, {"a": queries})
    shared = KeyedJaggedTensor(["b", "a"], [1, 2], lengths=[1, 1], inverse_indices=np.zeros((2, 2), int))
    with pytest.raises(ValueError, match="expand"):
        ours.scores(shared, {"a": queries})
    loss = ours.scores({"a": [1, 2]}, {"a": queries})["a"].sum()
    queries += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
