"""Tables as parameters, under PyTorch's training tools, against `nn.EmbeddingBag(sparse=True)`."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import host
from torch_support import (
    DIM,
    ROWS,
    Twin,
    assert_same_tables,
    assert_shares_memory,
    loss_of,
    module,
    random_batch,
    torch,
    train,
)

import optim
import tbe
from optim import SGD, Adagrad, Adam
from tbe import EmbeddingBagCollection, Table
from tbe.torch import EmbeddingBagModule, TableOptimizer, clip_grad_norm_, dense_parameters

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
prune = pytest.importorskip("torch.nn.utils.prune")
schedulers = torch.optim.lr_scheduler


def pair(device="cpu", rule=None, theirs=None, **options):
    """Our module and its twin, each with its optimizer."""
    ours = module(device, rule or SGD(lr=0.05), fused=False, **options)
    twin = Twin(ours.bags, sparse=options.get("pooling") != "max")
    return (ours, TableOptimizer(ours)), (twin, (theirs or torch.optim.SGD)(twin.parameters(), lr=0.05))


def assert_alike(loop, *arguments, **options):
    (ours, _), (twin, _) = both = pair(*arguments, **options)
    before = host(ours.bags.weights("b")).copy()
    results = [loop(model, optimizer) for model, optimizer in both]
    assert_same_tables(ours, twin)
    assert not np.array_equal(before, host(ours.bags.weights("b")))
    torch.testing.assert_close(*results)
    assert_shares_memory(ours)


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_backward_passes_only_add_to_grad(device, pooling):
    def loop(model, optimizer):
        for seed in (0, 1):
            loss_of(model(random_batch(seed))).backward()
        grads = [parameter.grad.to_dense().clone() for parameter in model.parameters()]
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        loss_of(model(random_batch(2))).backward()
        optimizer.step()
        return grads

    assert_alike(loop, device, pooling=pooling)


@given(st.lists(st.sampled_from(["backward", "step", "zero", "clear", "freeze", "thaw"]), max_size=12))
def test_any_order_of_calls(calls):
    def loop(model, optimizer):
        first = next(model.parameters())
        for seed, call in enumerate([*calls, "backward", "step"]):
            if call == "backward":
                loss_of(model(random_batch(seed, 8))).backward()
            elif call == "step":
                optimizer.step()
            elif call in ("zero", "clear"):
                optimizer.zero_grad(set_to_none=call == "clear")
            else:
                first.requires_grad_(call == "thaw")

    def sparse_adam(parameters, lr):
        return torch.optim.SparseAdam(parameters, lr, eps=1e-12)

    assert_alike(loop, rule=Adam(lr=0.05, eps=1e-12), theirs=sparse_adam)
    assert_alike(loop)


@dataclasses.dataclass(frozen=True)
class Decaying(optim.Optimizer):
    lr: float = 0.1
    state = {"step": optim.PER_ELEMENT}

    def rule(self, t, w, g, total):
        return w - self.lr / t * (total + g), total + g


@pytest.mark.parametrize("rule", [optim.RowwiseAdagrad, optim.LAMB, optim.FTRL, Decaying])
def test_any_rule_steps_as_it_does_fused(rule):
    ours, fused = module(optimizer=rule(lr=1.0), fused=False), module(optimizer=rule(lr=0.1))
    optimizer = TableOptimizer(ours)
    optimizer.param_groups[0]["lr"] = 0.1
    train(ours, optimizer, range(3))
    for seed in range(3):
        loss_of(fused(random_batch(seed))).backward()
    torch.testing.assert_close(ours.state_dict(), {key: fused.state_dict()[key] for key in ours.state_dict()})
    assert ours.bags.step == 3


@pytest.mark.parametrize(
    "make",
    [
        lambda o: schedulers.StepLR(o, 2, 0.5),
        lambda o: schedulers.LambdaLR(o, lambda step: 1 / (1 + step)),
        lambda o: schedulers.OneCycleLR(o, 0.1, total_steps=8),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.01, 3),
    ],
)
def test_schedulers(make):
    def loop(model, optimizer):
        scheduler = make(optimizer)
        for seed in range(5):
            train(model, optimizer, [seed])
            scheduler.step()
        return optimizer.param_groups[0]["lr"]

    assert_alike(
        loop, rule=Adam(lr=0.05, eps=1e-12), theirs=lambda p, lr: torch.optim.SparseAdam(p, lr, eps=1e-12)
    )


def test_settings_change_on_either_side_but_not_across_optimizers():
    rule = SGD(lr=0.5)
    models = [module(optimizer=rule, fused=False) for _ in range(2)]
    first, second = map(TableOptimizer, models)
    first.param_groups[0]["lr"] = torch.tensor(0.25)
    first.step()
    assert rule.lr == 0.25
    second.step()
    assert rule.lr == second.param_groups[0]["lr"] == 0.5
    rule.lr = 0.125
    second.step()
    assert rule.lr == second.param_groups[0]["lr"] == 0.125
    second.param_groups[0]["lr"] = -1.0
    with pytest.raises(ValueError, match="lr"):
        second.step()


@pytest.mark.parametrize("scale", [2.0**16, 2.0**127])
def test_grad_scaler(scale):
    def loop(model, optimizer):
        scaler = torch.amp.GradScaler("cpu", scale, backoff_factor=2.0**-60)
        for seed in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model(random_batch(seed)))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return scaler.get_scale()

    assert_alike(loop)


@pytest.mark.parametrize("norm_type", [1, 2, float("inf")])
@pytest.mark.parametrize("passes", [1, 2])
def test_clipping(norm_type, passes):
    (ours, optimizer), _ = pair()
    twin, results = Twin(ours.bags), []
    for model, clip in [(ours, clip_grad_norm_), (twin, torch.nn.utils.clip_grad_norm_)]:
        scale = torch.nn.Parameter(torch.tensor(2.0))
        for seed in range(passes):
            loss_of(model(random_batch(seed)) * scale).backward()
        results.append([clip([scale, *model.parameters()], 0.5, norm_type), scale.grad])
    optimizer.step()
    torch.optim.SGD(twin.parameters(), lr=0.05).step()
    torch.testing.assert_close(*results)
    assert_same_tables(ours, twin)


def test_a_tied_output_layer_and_a_closure(device):
    def loop(model, optimizer):
        def closure():
            loss = loss_of(model(random_batch(0))[:, :DIM] @ list(model.parameters())[1].T)
            loss.backward()
            return loss

        return optimizer.step(closure)

    assert_alike(loop, device)


def test_autograd_grad_and_pytorchs_own_optimizers():
    def loop(model, _):
        train(model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5), range(2))
        grads = torch.autograd.grad(loss_of(model(random_batch(3))), list(model.parameters()))
        return [grad.to_dense() for grad in grads]

    assert_alike(loop)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpoints_and_weights(reentrant):
    def loop(model, optimizer):
        batch = random_batch(0)
        weights = torch.linspace(-1, 2, len(batch.values()), requires_grad=True)
        torch.utils.checkpoint.checkpoint(
            lambda w: loss_of(model(batch, w)), weights, use_reentrant=reentrant
        ).backward()
        optimizer.step()
        return weights.grad

    assert_alike(loop)


def test_a_step_before_a_backward_pass_that_reads_the_tables_is_refused():
    (ours, optimizer), _ = pair(pooling="max")
    late = loss_of(ours(random_batch(0)))
    train(ours, optimizer, [1])
    with pytest.raises(RuntimeError, match="inplace"):
        late.backward()


def test_other_weights_for_one_call():
    def loop(model, optimizer):
        others = {name: (2 * p).detach().requires_grad_() for name, p in model.named_parameters()}
        loss_of(torch.func.functional_call(model, others, random_batch(0))).backward()
        train(model, optimizer, [1])
        return [other.grad.to_dense() for other in others.values()]

    assert_alike(loop)


def test_pruning():
    def loop(model, _):
        table = next(child for child in model.modules() if isinstance(child, torch.nn.EmbeddingBag))
        prune.l1_unstructured(table, "weight", 0.5)
        train(model, torch.optim.SGD(model.parameters(), lr=0.05), range(2))
        prune.remove(table, "weight")
        return model(random_batch(2))

    (ours, _), (twin, _) = both = pair()
    torch.testing.assert_close(*(loop(*each) for each in both))
    assert_same_tables(ours, twin)


def test_data_swapped_for_a_while_or_for_good(device):
    def loop(model, optimizer):
        kept = [parameter.data for parameter in model.parameters()]
        torch.nn.utils.vector_to_parameters(torch.linspace(0, 1, 2 * ROWS * DIM), model.parameters())
        train(model, optimizer, [0])
        swapped = model(random_batch(0)).detach()
        for parameter, data in zip(model.parameters(), kept):
            parameter.data = data
        train(model, optimizer, [1])
        return swapped

    assert_alike(loop, device)


def test_averaged_models_and_shared_memory():
    def loop(model, optimizer):
        averaged = torch.optim.swa_utils.AveragedModel(model.share_memory())
        for seed in range(3):
            train(model, optimizer, [seed])
            averaged.update_parameters(model)
        assert all(parameter.is_shared() for parameter in model.parameters())
        return averaged(random_batch(0))

    assert_alike(loop)


def test_under_torch_compile():
    def loop(model, optimizer):
        loss_of(
            (torch.compile(model, backend="eager") if hasattr(model, "bags") else model)(random_batch(0))
        ).backward()
        optimizer.step()

    assert_alike(loop)


def test_parameters_follow_resize_and_set_optimizer(device):
    (ours, optimizer), _ = pair(device, Adagrad(lr=0.05))
    parameter, loss = ours.a.weight, ours({"a": [1], "b": [1]}).sum()
    loss.backward()
    ours.bags.resize("a", 20)
    assert ours.a.weight is parameter and optimizer.state[parameter]["sum"].shape == (20, DIM)
    assert_shares_memory(ours)
    before = parameter.detach().clone()
    ours({"a": [19], "b": [1]}).sum().backward()
    optimizer.step()
    before[[1, 19]] -= 0.05
    torch.testing.assert_close(parameter.detach(), before)

    ours.bags.set_optimizer("a", Adam(lr=0.01))
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.05]
    optimizer.step()
    before[[1, 19]] -= 0.01
    torch.testing.assert_close(parameter.detach(), before)
    ours.bags.set_optimizer("a", None)
    assert not parameter.requires_grad and len(optimizer.param_groups) == 1
    with pytest.raises(ValueError, match="'a' is frozen"):
        ours.requires_grad_(True)(random_batch(0))


def test_modules_that_share_a_collection_share_its_parameters():
    ours, head = module(fused=False), torch.nn.Linear(2, 1)
    model = torch.nn.ModuleList([ours, EmbeddingBagModule(ours.bags, fused=False), head])
    assert list(dict(model.named_parameters())) == ["0.a.weight", "0.b.weight", "2.weight", "2.bias"]
    assert list(map(id, dense_parameters(model))) == list(map(id, head.parameters()))
    (model[0](random_batch(0)).sum() + model[1](random_batch(1)).sum()).backward()
    TableOptimizer(model).step()
    assert ours.bags.step == 1


def test_bad_arguments(tmp_path):
    ours = module(fused=False)
    with pytest.raises(ValueError, match="fused=False"):
        TableOptimizer(module())
    with pytest.raises(TypeError, match="not its parameters"):
        TableOptimizer(ours.parameters())
    with pytest.raises(TypeError, match="another optimizer"):
        TableOptimizer(ours).add_param_group({"params": [torch.nn.Parameter(torch.ones(1))]})
    with pytest.raises(TypeError, match="fused"):
        EmbeddingBagModule(EmbeddingBagCollection([Table("a", 1, 1)]), fused="no")
    with pytest.raises(AttributeError, match="set a.weight"):
        ours.a = torch.nn.EmbeddingBag(ROWS, DIM)
    with pytest.raises(TypeError, match="'a' are a nested or sparse tensor"):
        ours({"a": torch.eye(2).long().to_sparse()}, features=["a"])
    ours.bags.save(tmp_path / "bags")
    with pytest.raises(ValueError, match="mmap_mode='c'"):
        EmbeddingBagModule(tbe.load(tmp_path / "bags", mmap_mode="r"), fused=False)
    ours.a.weight.data = torch.ones(3, DIM)
    with pytest.raises(ValueError, match="table 'a' .* resize"):
        ours(random_batch(0))


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs PyTorch 2.10")
def test_a_float16_table_with_float32_gradients_under_grad_scaler():
    bags = EmbeddingBagCollection([Table("a", 2, DIM, dtype="float16", init="zeros")], optimizer=SGD(lr=0.5))
    ours, scaler = EmbeddingBagModule(bags, fused=False), torch.amp.GradScaler("cpu")
    ours.a.weight.grad_dtype = torch.float32
    scaler.scale(ours({"a": [1, 1]}).sum()).backward()
    scaler.step(TableOptimizer(ours))
    assert bags.weights("a").tolist() == [[0] * DIM, [-1] * DIM]


@pytest.mark.parametrize("dense", [False, True])
def test_rows_that_start_afresh_lose_the_gradient_that_waited(dense):
    ours = module(fused=False)
    loss = ours({"a": [1, 5, 5, 9], "b": [5] * 4}).sum()
    (loss + 0 * ours.a.weight.sum() if dense else loss).backward()
    ours.bags.reset_rows("a", [5, 0])
    assert ours.a.weight.grad.to_dense()[:, 0].tolist() == [row in (1, 9) for row in range(ROWS)]
    assert ours.b.weight.grad.to_dense()[5, 0] == 4
