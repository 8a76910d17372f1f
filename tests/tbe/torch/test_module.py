"""The fused module against the same model on `torch.nn.EmbeddingBag`."""

import copy
import io

import numpy as np
import pytest
from support import host, run_python
from torch_support import (
    DIM,
    ROWS,
    Twin,
    assert_same_tables,
    assert_state,
    loss_of,
    module,
    random_batch,
    snapshot,
)

import tbe
from jagged import KeyedJaggedTensor
from optim import SGD, Adam, RMSProp
from tbe import EmbeddingBagCollection, Table

torch = pytest.importorskip("torch")
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


class Dlrm(torch.nn.Module):
    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.sparse, self.bottom, self.top = sparse, torch.nn.Linear(3, DIM), torch.nn.Linear(DIM + 9, 1)

    def forward(self, dense, batch):
        dense = self.bottom(dense).relu()
        vectors = torch.cat([dense, self.sparse(batch)], 1).reshape(-1, 3, DIM)
        return self.top(torch.cat([dense, (vectors @ vectors.mT).flatten(1)], 1))[:, 0]


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_a_dlrm_follows_the_loss_curve_of_its_twin(pooling):
    ours, curves = module(pooling=pooling, optimizer=SGD(lr=0.3)), []
    twin = Twin(ours.bags)
    for model in map(Dlrm, (ours, twin)):  # each seeds the generator as its turn comes
        optimizer, curve = torch.optim.SGD(model.parameters(), lr=0.3), []
        for step in range(120):
            batch, dense = random_batch(step, 32), torch.randn(32, 3)
            labels = torch.tensor([float(any(i < 4 for i in bag)) for bag in batch.to_lists()["a"]])
            loss = torch.nn.functional.binary_cross_entropy_with_logits(model(dense, batch), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            curve.append(loss.item())
        curves.append(curve)
    np.testing.assert_allclose(*curves, rtol=1e-3)
    assert np.mean(curves[0][-10:]) < 0.6 * np.mean(curves[0][:10])


@pytest.mark.parametrize("calls", [1, 3])
def test_one_step_per_backward_pass(device, calls, monkeypatch):
    ours = module(device, pooling="mean")
    twin = Twin(ours.bags)
    if calls == 1:
        monkeypatch.setattr(ours.bags, "gradients", None)  # the fused path has no use for it
    ours(random_batch(9))  # reaches no loss
    for model in (ours, twin):
        sum(loss_of(model(random_batch(i, 3 + i)).relu_()) for i in range(calls)).backward()
    twin.step()
    assert ours.bags.step == 1
    assert_same_tables(ours, twin)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_calls_share_the_step(reentrant):
    ours = module()
    twin = Twin(ours.bags)
    for model in (ours, twin):

        def part(scale, seed, model=model):
            return loss_of(model(random_batch(seed)) * scale)

        scale = torch.tensor(2.0, requires_grad=True)
        first, second = (checkpoint(part, scale, seed, use_reentrant=reentrant) for seed in (0, 1))
        (first + second + part(scale, 2)).backward()
    twin.step()
    assert ours.bags.step == 1
    assert_same_tables(ours, twin)


def test_modules_that_share_a_collection_share_the_step():
    ours = module()
    other = tbe.torch.EmbeddingBagModule(ours.bags, fused=True)
    (ours(random_batch(0)).sum() + other(random_batch(1)).sum()).backward()
    assert ours.bags.step == 1


@pytest.mark.parametrize("kind", ["ours", "torchrec"])
def test_per_sample_weights_get_gradients_from_before_the_step(device, kind):
    ours, batch = module(device), random_batch(0)
    twin = Twin(ours.bags)
    weights = torch.linspace(-1, 2, len(batch.values()), requires_grad=True)
    expected = weights.detach().clone().requires_grad_()
    if kind == "torchrec":
        pytest.importorskip("torchrec")
        theirs = batch.to_torchrec()
        pooled = ours(type(theirs)(theirs.keys(), theirs.values(), weights, theirs.lengths()))
    else:
        pooled = ours(batch.to(device), weights)
    (loss_of(pooled.mul_(2)) + loss_of(ours(batch))).backward()
    (loss_of(twin(batch, expected) * 2) + loss_of(twin(batch))).backward()
    twin.step()
    torch.testing.assert_close(weights.grad, expected.grad)
    assert_same_tables(ours, twin)
    assert batch.weights_or_none() is None


def test_torchrec_inverse_indices():
    pytest.importorskip("torchrec")
    inverse = (["a", "b"], np.array([[0, 0, 0], [1, 0, 1]]))
    batch = KeyedJaggedTensor(
        ["a", "b"], [1, 2, 3, 4], lengths=[2, 1, 1], stride_per_key=[1, 2], inverse_indices=inverse
    )
    ours = module()
    torch.testing.assert_close(ours(batch.to_torchrec()), Twin(ours.bags)(batch.expand()))


def test_only_a_whole_backward_pass_changes_the_tables():
    ours, batch = module(), random_batch(0)
    before = snapshot(ours)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not ours(batch).requires_grad
    weights = torch.ones(len(batch.values()), requires_grad=True)
    assert torch.autograd.grad(loss_of(ours(batch, weights)), weights)[0].any()

    early = torch.ones(1, requires_grad=True).clone()
    early.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (early * ours(batch)).sum().backward()
    assert_state(ours, before)

    twin = Twin(ours.bags)
    for model in (ours, twin):
        loss_of(model(random_batch(1))).backward()
    twin.step()
    assert_same_tables(ours, twin)


def test_weights_changed_in_place_are_refused():
    ours, batch = module(), random_batch(0)
    weights = torch.ones(len(batch.values()))
    loss = ours(batch, weights).sum()
    weights += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
    assert ours.bags.step == 0


def test_frozen_tables_still_give_weight_gradients():
    rows = np.arange(4.0 * DIM).reshape(4, DIM)
    bags = EmbeddingBagCollection([Table("a", 4, DIM, init=rows, trainable=False)])
    ours, batch = (
        tbe.torch.EmbeddingBagModule(bags, fused=True),
        KeyedJaggedTensor.from_lists({"a": [[3, 1]]}),
    )
    assert not ours(batch).requires_grad
    weights = torch.ones(2, dtype=torch.float64, requires_grad=True)
    ours(batch, weights).sum().backward()
    assert weights.grad.tolist() == rows[[3, 1]].sum(1).tolist()


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_output_and_gradient_are_not_copied(dtype, monkeypatch):
    ours, seen = module(output_dtype=dtype), []
    lookup, update = type(ours.bags).__call__, ours.bags.update
    monkeypatch.setattr(type(ours.bags), "__call__", lambda *a, **k: seen.append(lookup(*a, **k)) or seen[-1])
    monkeypatch.setattr(ours.bags, "update", lambda batch, grad: seen.append(grad) or update(batch, grad))
    pooled = ours(random_batch(0))
    grad = torch.randn_like(pooled)
    pooled.backward(grad)
    assert pooled.dtype == getattr(torch, dtype)
    assert [seen[0].values().ctypes.data, seen[1].ctypes.data] == [pooled.data_ptr(), grad.data_ptr()]
    assert seen[1].astype("f4").tolist() == grad.tolist()


def test_an_empty_batch(device):
    ours = module(device)
    pooled = ours(random_batch(0, samples=0))
    pooled.sum().backward()
    assert (pooled.shape, ours.bags.step) == ((0, 2 * DIM), 1)


def test_state_dict_resumes_bit_for_bit(device):
    first, second = (torch.nn.Sequential(module(device, Adam(), seed=seed)) for seed in (0, 1))
    loss_of(first(random_batch(0))).backward()
    file = io.BytesIO()
    torch.save(first.state_dict(), file)
    file.seek(0)
    second.load_state_dict(torch.load(file))
    third = copy.deepcopy(first)
    for model in (first, second, third):
        loss_of(model(random_batch(1))).backward()
        assert model[0].bags.step == 2
        assert_state(model, first.state_dict())
    assert first.state_dict()["0.a.weight"].tolist() == host(first[0].bags.weights("a")).tolist()
    assert not list(first.parameters())


def test_a_state_dict_that_does_not_fit_is_refused():
    ours, other = module(), snapshot(module(seed=1))
    before = snapshot(ours)
    for value, message in [(torch.ones(1, DIM), "size"), (torch.ones(ROWS, DIM).byte(), "dtype")]:
        with pytest.raises(RuntimeError, match=f"{message} mismatch for b.weight"):
            ours.load_state_dict({**other, "b.weight": value})
    assert_state(ours, before)
    result = ours.load_state_dict({"a.weight": other["a.weight"], "c.weight": 0}, strict=False)
    assert result.missing_keys == ["a.state.sum", "b.weight", "b.state.sum", "step"]
    assert result.unexpected_keys == ["c.weight"]
    assert_state(ours, {**before, "a.weight": other["a.weight"]})


def test_a_subclass_keeps_its_own_parameters_in_the_state_dict():
    first, second = module(), module(seed=1)
    for ours in (first, second):
        ours.scale, ours.head = torch.nn.Parameter(torch.randn(1)), torch.nn.Linear(2, 1)
    second.load_state_dict(first.state_dict())
    assert second.scale == first.scale
    assert_state(second, first.state_dict())


def test_a_sparse_gradient_steps_the_tables():
    ours = module()
    twin = Twin(ours.bags)
    for model, sparse in [(ours, True), (twin, False)]:
        picked = torch.nn.functional.embedding(torch.tensor([0, 2, 2]), model(random_batch(0)), sparse=sparse)
        loss_of(picked).backward()
    twin.step()
    assert_same_tables(ours, twin)


def test_a_read_only_mapping_is_never_written(tmp_path):
    ours = module()
    ours.bags.save(tmp_path / "bags")
    mapped = tbe.torch.EmbeddingBagModule(tbe.load(tmp_path / "bags", mmap_mode="r"), fused=True)
    mapped.state_dict()["a.weight"].zero_()
    with pytest.raises(RuntimeError, match="a.weight is read-only"):
        mapped.load_state_dict(module(seed=1).state_dict())
    assert_state(mapped, ours.state_dict())


def test_a_quantized_collection_serves():
    ours, batch = module(), random_batch(0)
    served = tbe.torch.EmbeddingBagModule(tbe.quantize(ours.bags, 8), fused=False)
    torch.testing.assert_close(served(batch), ours(batch), atol=0.01, rtol=0)
    assert not served(batch).requires_grad
    with pytest.raises(ValueError, match="detach"):
        served(batch, torch.ones(len(batch.values()), requires_grad=True))


def test_bad_arguments():
    with pytest.raises(TypeError, match="EmbeddingBagCollection, got list"):
        tbe.torch.EmbeddingBagModule([])
    with pytest.raises(TypeError, match="TorchRec's, got list"):
        module()([])
    with pytest.raises(ValueError, match=r"one weight for each .* \(99,\)"):
        module()(random_batch(0), torch.ones(99))


def test_under_torch_compile():
    ours = module()
    twin = Twin(ours.bags)
    torch.compile(lambda batch: loss_of(ours(batch)), backend="eager")(random_batch(0)).backward()
    loss_of(twin(random_batch(0))).backward()
    twin.step()
    assert_same_tables(ours, twin)


def test_torch_is_imported_on_first_use():
    run_python("import sys, tbe; assert 'torch' not in sys.modules; assert tbe.torch.EmbeddingBagModule")


def first_step(ours):
    before = host(ours.bags.weights("a")).copy()
    loss_of(ours(random_batch(0))).backward()
    return np.abs(host(ours.bags.weights("a")) - before).max()


def test_another_optimizer_starts_afresh_on_loaded_rows(device):
    trained = {**module(optimizer=SGD()).state_dict(), "step": torch.tensor(5000)}
    ours, resumed = (module(device, Adam(lr=0.01), seed=seed) for seed in (1, 2))
    ours.load_state_dict(trained, strict=False)
    assert first_step(ours) == pytest.approx(0.01, rel=1e-3)
    assert (ours.bags.step, ours.state_dict()["a.step"]) == (5001, 1)
    resumed.load_state_dict(ours.state_dict())
    assert first_step(ours) == first_step(resumed)
    assert_state(resumed, ours.state_dict())

    resumed.load_state_dict(module(optimizer=Adam()).state_dict())
    assert list(resumed.state_dict()) == list(module(optimizer=Adam()).state_dict())
    assert first_step(resumed) == pytest.approx(0.01, rel=1e-3)


def test_part_of_a_rules_state_is_refused():
    other, ours = module(optimizer=RMSProp()), module(optimizer=Adam(lr=0.01))
    first_step(other)
    before = snapshot(ours)
    with pytest.raises(RuntimeError, match="only part of the optimizer state"):
        ours.load_state_dict(other.state_dict(), strict=False)
    assert_state(ours, before)
    assert first_step(ours) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("fused", [True, False])
def test_some_features_of_a_dict_of_tensors(device, fused):
    ours = module(device, fused=fused)
    twin, ids = Twin(ours.bags), torch.tensor([[1, 2], [2, 7], [0, 0]])
    pooled = ours({"b": ids, "label": torch.rand(2)}, features=["b"])
    loss_of(ours.to_dict(pooled, features=["b"])["b"]).backward()
    loss_of(twin.tables["b"](ids)).backward()
    if not fused:
        assert ours.a.weight.grad is None
        tbe.torch.TableOptimizer(ours).step()
    twin.step()
    assert_same_tables(ours, twin)
    with pytest.raises(ValueError, match="same features"):
        ours.to_dict(pooled)


def test_to_dict_gives_views():
    ours = module()
    pooled = ours(random_batch(0))
    blocks = ours.to_dict(pooled)
    assert list(blocks) == ["a", "b"] and blocks["b"].requires_grad
    assert blocks["b"].data_ptr() == pooled[:, DIM:].data_ptr()


def test_ids_changed_in_place_are_refused():
    ours, ids = module(), torch.tensor([1, 2])
    loss = ours({"a": ids}, features=["a"]).sum()
    ids += 1
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
