"""Unfused models and their optimizers through `state_dict()`, pickles and copies."""

import copy
import io
import pickle

import pytest
from torch_support import (
    DIM,
    assert_shares_memory,
    assert_state,
    loss_of,
    module,
    random_batch,
    snapshot,
    torch,
    train,
)

from optim import SGD, Adagrad, Adam
from tbe import EmbeddingBagCollection, Table
from tbe.torch import EmbeddingBagModule, TableOptimizer


def made(seed, dtype="float32", device="cpu", rule=Adam):
    tables = [Table(name, 12, DIM, dtype=dtype) for name in "ab"]
    model = EmbeddingBagModule(
        EmbeddingBagCollection(tables, optimizer=rule(), seed=seed, device=device), fused=False
    )
    return model, TableOptimizer(model)


def trained(**options):
    """Its tables have taken different numbers of steps, at another rate than the default."""
    model, optimizer = made(0, **options)
    optimizer.param_groups[0]["lr"] = 0.03
    train(model, optimizer, [0])
    model.a.requires_grad_(False)
    train(model, optimizer, [1])
    return model.requires_grad_(True), optimizer


def through_a_file(thing, **options):
    torch.save(thing, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, **options)


def assert_go_on_alike(*runs):
    for model, optimizer in runs:
        train(model, optimizer, [2, 3])
        assert_state(model, runs[0][0].state_dict())
        assert_shares_memory(model)
        assert model.bags.step == 4


@pytest.mark.parametrize(("dtype", "assign"), [("float32", True), ("float16", False), ("bfloat16", False)])
def test_state_dicts_resume_bit_for_bit(device, dtype, assign):
    first, (model, optimizer) = trained(dtype=dtype, device=device), made(1, dtype, device)
    model_state, optimizer_state = through_a_file([part.state_dict() for part in first])
    assert list(model_state) == ["a.weight", "b.weight"]
    optimizer.load_state_dict(optimizer_state)
    model.load_state_dict(model_state, assign=assign)
    assert_go_on_alike(first, (model, optimizer))


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda thing: pickle.loads(pickle.dumps(thing))])
def test_copies_are_whole_and_independent(clone, order):
    first = trained()
    assert_go_on_alike(first, clone(first[::order])[::order])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_distributed_checkpoint(tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    first, second = trained(), made(1)
    checkpoint.save(dict(zip("mo", get_state_dict(*first))), checkpoint_id=tmp_path, no_dist=True)
    states = dict(zip("mo", get_state_dict(*second)))
    assert second[0].bags.step == 0
    checkpoint.load(states, checkpoint_id=tmp_path, no_dist=True)
    set_state_dict(*second, model_state_dict=states["m"], optim_state_dict=states["o"])
    assert_go_on_alike(first, second)


def test_safetensors(tmp_path):
    import safetensors.torch

    (first, _), (second, _) = trained(), made(1)
    safetensors.torch.save_model(first, tmp_path / "model")
    safetensors.torch.load_model(second, tmp_path / "model")
    assert_state(second, first.state_dict())


def test_a_fused_checkpoint_resumes_unfused():
    fused, (model, optimizer) = module(optimizer=Adam()), made(1)
    loss_of(fused(random_batch(0))).backward()
    model.load_state_dict(fused.state_dict())
    loss_of(fused(random_batch(1))).backward()
    train(model, optimizer, [1])
    torch.testing.assert_close(model.a.weight.detach(), fused.state_dict()["a.weight"])


def test_clearing_the_state_starts_afresh():
    (model, optimizer), (fresh, fresh_optimizer) = trained(), made(1)
    fresh.load_state_dict(model.state_dict())
    fresh_optimizer.param_groups[0]["lr"] = 0.03
    optimizer.state.clear()
    train(model, optimizer, [2])
    train(fresh, fresh_optimizer, [2])
    assert_state(model, fresh.state_dict())


def test_what_does_not_fit_changes_nothing():
    model, optimizer = trained()
    before, saved = snapshot(model), copy.deepcopy(optimizer.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch for b.weight"):
        model.load_state_dict({"a.weight": torch.ones(12, DIM), "b.weight": torch.ones(1, DIM)})
    result = model.load_state_dict({"a.weight": before["a.weight"], "a.bias": 0, "c": 0}, strict=False)
    assert (result.missing_keys, sorted(result.unexpected_keys)) == (["b.weight"], ["a.bias", "c"])
    assert_state(model, before)
    for rule in (Adagrad, SGD):
        with pytest.raises(ValueError, match=r"Adam keeps \['m', 'v'\]"):
            optimizer.load_state_dict(trained(rule=rule)[1].state_dict())
    bad = made(1)[1].state_dict()
    bad["state"][1]["v"] = torch.ones(3)
    with pytest.raises(ValueError, match="size mismatch for state 'v' of table 'b'"):
        optimizer.load_state_dict(bad)
    torch.testing.assert_close(optimizer.state_dict(), saved)


def test_names_that_pytorch_cannot_give_a_module():
    tables = [Table(name, 3, 2) for name in ("type", "a.b", "a_b", "a", "training", "bags")]
    fused, model = (EmbeddingBagModule(EmbeddingBagCollection(tables), fused=f) for f in (True, False))
    names = ["type_", "a_b_", "a_b", "a", "training_", "bags_"]
    assert list(model.eval().state_dict()) == [f"{name}.weight" for name in names]
    model.load_state_dict(fused.state_dict())
    assert model.get_parameter("a_b_.weight").tolist() == fused.bags.weights("a.b").tolist()


def test_the_collection_saves_what_the_parameters_hold():
    model, _ = made(0)
    model.a.weight.data = torch.ones(12, DIM)
    assert copy.copy(model.bags).weights("a").min() == 1


def test_a_state_dict_sent_to_another_process_leaves_the_next_one_right():
    ours = module(fused=False)
    optimizer = TableOptimizer(ours)
    optimizer.state_dict()["state"][0]["sum"].share_memory_()  # as torch.multiprocessing does
    train(ours, optimizer, [0])
    saved = optimizer.state_dict()["state"][0]["sum"]
    assert saved.any() and saved.tolist() == ours.bags.state("a")["sum"].tolist()
