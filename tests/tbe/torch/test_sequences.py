"""The unpooled module against `nn.Embedding`, and the segment operations against autograd."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import host
from torch_support import DIM, ROWS, loss_of, random_batch, torch

import tbe
from optim import SGD
from tbe.torch import (
    EmbeddingModule,
    TableOptimizer,
    dense_to_jagged,
    jagged_to_padded_dense,
    segment_attention,
    segment_dot,
    segment_repeat,
    segment_softmax,
    segment_sum,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def made(device="cpu", fused=True):
    table = tbe.Table("items", ROWS, DIM, features=["a", "b"], padding_idx=3)
    ours = EmbeddingModule(
        tbe.EmbeddingCollection([table], optimizer=SGD(lr=0.1), device=device, seed=0), fused=fused
    )
    rows = torch.tensor(host(ours.sequences.weights("items")))
    rows[3] = 0
    return ours, torch.nn.Embedding.from_pretrained(rows, freeze=False, padding_idx=3)


def assert_same_step(ours, twin):
    if not ours.fused:
        TableOptimizer(ours).step()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    kept = np.arange(ROWS) != 3
    np.testing.assert_allclose(host(ours.bags.weights("items"))[kept], twin.weight.detach()[kept], atol=1e-5)
    assert ours.bags.step == 1


@pytest.mark.parametrize("fused", [True, False])
def test_attention_with_no_padding(device, fused):
    (ours, twin), history = made(device, fused), random_batch(1)["a"]
    items, offsets = torch.tensor([5, 1, 3, 5]), history.offsets()
    rows = ours({"a": history, "b": items})
    scores = (rows["a"] * segment_repeat(rows["b"], offsets)).sum(1)
    loss_of(segment_sum(rows["a"], offsets, segment_softmax(scores, offsets))).backward()

    bags = twin(torch.tensor(history.values())).split(history.lengths().tolist())
    loss_of(torch.stack([(bag @ query).softmax(0) @ bag for bag, query in zip(bags, twin(items))])).backward()
    assert_same_step(ours, twin)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("features", [None, ["b"]])
def test_weights_and_an_output_that_reaches_no_loss(device, fused, features):
    (ours, twin), batch = made(device, fused), random_batch(0)
    weights, expected = (torch.linspace(-1, 2, len(batch.values()), requires_grad=True) for _ in range(2))
    rows = ours(batch, weights, features=features)
    assert list(rows) == (features or ["a", "b"])
    loss_of(rows["b"].mul_(2)).backward()
    scaled = twin(torch.tensor(batch.values())) * expected[:, None]
    loss_of(2 * scaled[batch.length_per_key()[0] :]).backward()
    torch.testing.assert_close(weights.grad, expected.grad)
    assert_same_step(ours, twin)


@pytest.mark.parametrize("weighted", [True, False])
def test_two_calls_for_different_features_share_the_step(device, weighted):
    ours, twin = made(device)
    batch = random_batch(0)
    first, second = (torch.tensor(batch[key].values()) for key in "ab")
    weights = torch.linspace(-1, 2, len(first)) if weighted else torch.ones(len(first))
    rows = ours({"a": batch["a"]}, weights if weighted else None, features=["a"])
    rows |= ours({"b": batch["b"]}, features=["b"])
    (loss_of(rows["a"]) + loss_of(rows["b"])).backward()
    (loss_of(twin(first) * weights[:, None]) + loss_of(twin(second))).backward()
    assert_same_step(ours, twin)


def test_a_quantized_collection_serves():
    (ours, _), batch = made(), random_batch(0)
    served = EmbeddingModule(tbe.quantize(ours.bags, 8), fused=True)
    torch.testing.assert_close(served(batch), ours(batch), atol=0.01, rtol=0)
    with pytest.raises(TypeError, match="EmbeddingCollection, got EmbeddingBagCollection"):
        EmbeddingModule(tbe.EmbeddingBagCollection(ours.bags.tables))


@given(
    st.lists(st.integers(0, 3), min_size=1, max_size=3), st.sampled_from([(), (2,), (2, 3)]), st.booleans()
)
def test_gradients_of_the_segment_operations(lengths, tail, weighted):
    torch.manual_seed(0)
    offsets, count = torch.tensor([0, *np.cumsum(lengths)]), sum(lengths)
    values, dense, weights = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in [(count, *tail), (len(lengths), *tail), (count, *tail[:-1])]
    )
    weights = weights if weighted else None
    cases = [(segment_sum, values, offsets, weights), (segment_repeat, dense, offsets, weights)]
    for operation, *inputs in [*cases, (segment_dot, values, offsets, dense)] if tail else cases:
        assert torch.autograd.gradcheck(operation, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(operation, inputs, fast_mode=True)
    assert torch.autograd.gradcheck(segment_softmax, (values, offsets), fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_values_with_float32_weights(dtype):
    values, weights = (
        torch.ones(3, 2, dtype=dtype, requires_grad=True),
        torch.full((3,), 0.5, requires_grad=True),
    )
    offsets = np.array([0, 1, 3])
    total = segment_sum(values, offsets, weights)
    offsets[1] = 3  # too late to matter
    total.backward(torch.tensor([[1, 2], [4, 8]], dtype=dtype))
    assert (total.dtype, total.tolist()) == (dtype, [[0.5, 0.5], [1, 1]])
    assert (values.grad.tolist(), weights.grad.tolist()) == ([[0.5, 1], [2, 4], [2, 4]], [3, 12, 12])


def attention_bag_by_bag(q, k, v, lengths, causal, activation):
    results = []
    for queries, keys, values in zip(*(x.transpose(0, 1).split(lengths, 1) for x in (q, k, v))):
        scores = queries @ keys.mT / q.shape[2] ** 0.5
        hidden = torch.ones_like(scores, dtype=torch.bool).triu(1) & causal
        if activation == "softmax":
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
        else:
            weights = torch.nn.functional.silu(scores).masked_fill(hidden, 0)
        results.append(weights @ values)
    return torch.cat(results, 1).transpose(0, 1)


@pytest.mark.parametrize("activation", ["softmax", "silu"])
@pytest.mark.parametrize(
    ("dtype", "causal", "tolerance"),
    [(torch.float32, True, 2e-5), (torch.float64, False, 1e-12), (torch.bfloat16, True, 1e-2)],
)
def test_attention_on_slices_of_one_projection(dtype, causal, tolerance, activation):
    torch.manual_seed(0)
    lengths = [3, 0, 70, 1, 0]
    projected = torch.randn(sum(lengths), 3, 2 * 5 + 7).to(dtype).requires_grad_()
    exact = projected.detach().double().requires_grad_()
    grad = torch.randn(sum(lengths), 3, 7).to(dtype)
    offsets = np.cumsum([0, *lengths])
    found = segment_attention(*projected.split([5, 5, 7], 2), offsets, causal=causal, activation=activation)
    expected = attention_bag_by_bag(*exact.split([5, 5, 7], 2), lengths, causal, activation)
    found.backward(grad)
    expected.backward(grad.double())
    assert found.dtype == dtype
    for ours, theirs in [(found, expected), (projected.grad, exact.grad)]:
        torch.testing.assert_close(ours.double(), theirs, atol=tolerance, rtol=tolerance)


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=3),
    st.sampled_from([(), (2,)]),
    st.sampled_from(["left", "right"]),
    st.sampled_from([None, 2]),
)
def test_padding_and_its_gradients(lengths, tail, side, max_length):
    torch.manual_seed(0)
    offsets = torch.tensor([0, *np.cumsum(lengths)])
    values = torch.randn(sum(lengths), *tail, dtype=torch.float64, requires_grad=True)
    padded = jagged_to_padded_dense(values, offsets, max_length, -1, side=side)
    width = max_length or max(lengths)
    for row, bag in zip(padded, values.split(lengths), strict=True):
        filler = torch.full((width, *tail), -1.0)
        expected = (
            torch.cat([bag, filler])[:width] if side == "right" else torch.cat([filler, bag])[len(bag) :]
        )
        assert torch.equal(row, expected)
    if max_length is None:
        assert torch.equal(dense_to_jagged(padded, offsets, side=side), values)
    dense = torch.randn(len(lengths), 3, *tail, dtype=torch.float64, requires_grad=True)
    gradcheck = torch.autograd.gradcheck
    assert gradcheck(lambda x: jagged_to_padded_dense(x, offsets, max_length, -1, side=side), values)
    assert gradcheck(lambda x: dense_to_jagged(x, offsets, side=side), dense)


def test_bad_arguments():
    with pytest.raises(ValueError, match="k must have the shape of q"):
        segment_attention(torch.ones(3, 1, 2), torch.ones(3, 1, 4), torch.ones(3, 1, 2), [0, 3])
    with pytest.raises(TypeError, match="values must be a tensor"):
        segment_sum(np.ones(3), [0, 3])
    with pytest.raises(ValueError, match="offsets"):
        segment_softmax(torch.ones(3), [0, 4])


@pytest.mark.parametrize("fused", [True, False])
def test_a_whole_step_under_torch_compile(fused):
    warnings.simplefilter("ignore", UserWarning)  # the compiler's own, as it looks at tensors and offsets

    def step(rows, optimizers, batch):
        offsets, history = batch["a"].offsets(), rows(batch)["a"]
        loss_of(segment_sum(history, offsets, segment_softmax(history[:, 0], offsets))).backward()
        for optimizer in optimizers:
            tbe.torch.clip_grad_norm_(rows.parameters(), 1.0)
            optimizer.step()

    found = []
    for run in (step, torch.compile(step, backend="eager")):
        rows = EmbeddingModule(tbe.EmbeddingCollection([tbe.Table("a", ROWS, DIM)], seed=0), fused=fused)
        run(rows, [] if fused else [TableOptimizer(rows)], random_batch(0))
        assert rows.bags.step == 1
        found.append(rows.state_dict())
    torch.testing.assert_close(*found)
