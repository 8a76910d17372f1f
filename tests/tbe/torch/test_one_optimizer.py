"""`TableOptimizer(model, dense=...)` against one of PyTorch's optimizers, by hand and under Lightning."""

import copy
import pickle

import pytest
from torch_support import DIM, Twin, assert_same_tables, assert_state, module, random_batch, torch, train

from optim import SGD, Adam
from tbe.torch import TableOptimizer, clip_grad_norm_, dense_parameters


def with_head(tables):
    torch.manual_seed(0)
    return torch.nn.Sequential(tables, torch.nn.Linear(2 * DIM, 2))


def made(seed=0):
    model = with_head(module(optimizer=Adam(lr=0.05), seed=seed, fused=False))
    dense = torch.optim.Adam(dense_parameters(model), lr=0.01)
    return model, TableOptimizer(model, dense=dense), dense


def test_it_equals_one_optimizer_of_pytorch():
    ours = with_head(module(optimizer=SGD(lr=0.02), fused=False))
    twin = with_head(Twin(ours[0].bags))
    weight, bias = ours[1].parameters()
    optimizer = TableOptimizer(ours, dense=torch.optim.SGD([weight], lr=0.01, momentum=0.5))
    optimizer.add_param_group({"params": [bias], "lr": 0.03})
    groups = [
        {"params": twin[0].parameters(), "lr": 0.02, "momentum": 0},
        {"params": [twin[1].weight]},
        {"params": [twin[1].bias], "lr": 0.03},
    ]
    losses = []
    for model, each in [(ours, optimizer), (twin, torch.optim.SGD(groups, lr=0.01, momentum=0.5))]:
        scheduler = torch.optim.lr_scheduler.StepLR(each, 1, 0.7)
        for seed in range(4):

            def closure(model=model, each=each, seed=seed):
                each.zero_grad()
                loss = model(random_batch(seed)).square().sum()
                loss.backward()
                return loss

            losses.append(each.step(closure).item())
            scheduler.step()
    assert losses[:4] == pytest.approx(losses[4:], rel=1e-5)
    assert_same_tables(ours[0], twin[0])
    torch.testing.assert_close(ours[1].state_dict(), twin[1].state_dict())
    assert optimizer.state[weight]["momentum_buffer"].any()


@pytest.mark.parametrize("way", ["state_dict", "deepcopy", "pickle", "dense by itself"])
def test_it_resumes_bit_for_bit(way):
    first, optimizer, dense = made()
    optimizer.param_groups[1]["lr"] = 0.02
    train(first, optimizer, [0, 1])
    if way == "deepcopy":
        second, resumed = copy.deepcopy((first, optimizer))
    elif way == "pickle":
        second, resumed = pickle.loads(pickle.dumps((first, optimizer)))
    else:
        second, resumed, other_dense = made(seed=1)
        second.load_state_dict(first.state_dict())
        resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        if way == "dense by itself":
            other_dense.load_state_dict(copy.deepcopy(dense.state_dict()))
    for model, each in [(first, optimizer), (second, resumed)]:
        each.param_groups[1]["lr"] /= 2
        train(model, each, [2, 3])
    assert_state(second, first.state_dict())


def test_clearing_the_state_starts_the_dense_layers_afresh_too():
    model, optimizer, dense = made()
    train(model, optimizer, [0, 1])
    optimizer.state.clear()
    train(model, optimizer, [2])
    assert [state["step"] for state in dense.state.values()] == [1, 1]


def test_bad_arguments():
    model, optimizer, _ = made()
    with pytest.raises(ValueError, match="table 'a' a second time.*dense_parameters"):
        TableOptimizer(model, dense=torch.optim.SGD(model.parameters(), lr=0.1))
    with pytest.raises(ValueError, match="a second time"):
        optimizer.add_param_group({"params": [model[0].a.weight]})
    with pytest.raises(TypeError, match="without a closure, got LBFGS"):
        TableOptimizer(model, dense=torch.optim.LBFGS(dense_parameters(model)))
    with pytest.raises(ValueError, match=r"groups have \[2, 2\] parameters, but the saved ones \[2\]"):
        optimizer.load_state_dict(TableOptimizer(model).state_dict())


def test_lightning_with_accumulation_clipping_and_a_scheduler(tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.plugins.environments import LightningEnvironment

    class Theirs(lightning.LightningModule):
        def __init__(self, tables):
            super().__init__()
            self.model = with_head(tables)

        def training_step(self, seed):
            return (self.model(random_batch(seed)) - 1).square().sum()

        def make_optimizer(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

        def configure_optimizers(self):
            optimizer = self.make_optimizer()
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    class Ours(Theirs):
        def make_optimizer(self):
            return TableOptimizer(self, dense=torch.optim.SGD(dense_parameters(self), lr=0.1))

        def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
            clip_grad_norm_(self.parameters(), gradient_clip_val)

    def fit(model, epochs, resume_from=None):
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=epochs,
            accumulate_grad_batches=3,
            gradient_clip_val=0.5,
            default_root_dir=tmp_path,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            # Lightning would otherwise start MPI in this process, to look for a cluster.
            plugins=[LightningEnvironment()],
        )
        trainer.fit(model, torch.utils.data.DataLoader(range(8), batch_size=None), ckpt_path=resume_from)
        return trainer

    first, resumed = (Ours(module(optimizer=SGD(lr=0.1), seed=seed, fused=False)) for seed in (0, 1))
    twin = Theirs(Twin(first.model[0].bags))
    fit(twin, 2)
    fit(first, 1).save_checkpoint(tmp_path / "first.ckpt")
    fit(resumed, 2, tmp_path / "first.ckpt")
    assert resumed.model[0].bags.step == 6
    assert_same_tables(resumed.model[0], twin.model[0])
    torch.testing.assert_close(resumed.model[1].state_dict(), twin.model[1].state_dict())
