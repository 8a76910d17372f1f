"""Encoders in `state_dict()`, and what release 0.2.0 stored."""

import io
import pickle

import numpy as np
import pytest
import released
from support import ROOT
from torch_support import assert_shares_memory, assert_state, snapshot, torch

from jagged import Hasher, IdMap, Vocabulary
from optim import SGD
from tbe import EmbeddingBagCollection, Table
from tbe.torch import EmbeddingBagModule, TableOptimizer

both_modes = pytest.mark.parametrize("fused", [True, False])
REQUEST = {"user": ["cy", "ann", "dee", "eve"], "type": [30, 10, 20, 99], "tag": ["x", "y", "z", "w"]}


def made(fused, shops=(), seed=0, users=None):
    users = users or IdMap(4)
    tables = [Table(name, 4, 2) for name in REQUEST] + [Table("bias", 4, 1, features=["user"])]
    encoders = {"user": users, "bias": users, "type": Vocabulary(shops), "tag": Hasher(4, seed=seed)}
    bags = EmbeddingBagCollection(tables, optimizer=SGD(lr=0.5), encoders=encoders, seed=seed)
    return EmbeddingBagModule(bags, fused=fused)


def trained(fused):
    """Its map has evicted an id."""
    model = made(fused, [10, 20, 30, 20])
    for users in (["bob", "ann"], ["cy", "ann"], ["dee", "cy"]):
        batch = model.bags.encode({"user": users, "type": [10, 30], "tag": ["x", "y"]}, admit=["user"])
        model.bags.update(batch, np.ones((2, 7)))
    return model


def served(model):
    with torch.no_grad():
        return model(model.bags.encode(REQUEST))


def through_torch_save(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def through_safetensors(state):
    import safetensors.torch

    return safetensors.torch.load(safetensors.torch.save(state))


@pytest.mark.parametrize("carry", [through_torch_save, through_safetensors])
@pytest.mark.parametrize(("saved_fused", "fused"), [(True, True), (False, False), (True, False)])
def test_ids_come_along_with_their_rows(saved_fused, fused, carry):
    source = trained(saved_fused)
    users = IdMap(4)
    target = made(fused, seed=1, users=users)
    target.load_state_dict(carry(source.state_dict()))
    assert torch.equal(served(target), served(source))
    assert users is target.bags.encoder("bias")
    for model in (source, target):  # Both evict the same id next.
        model.bags.encode({"user": ["eve"]}, features=["user"], admit=True)
    assert users.decode([1, 2, 3]).tolist() == source.bags.encoder("user").decode([1, 2, 3]).tolist()


@both_modes
def test_batches_outlive_a_load_only_if_their_ids_keep_their_rows(fused):
    model = trained(fused)
    saved = snapshot(model)
    batch = model.bags.encode(REQUEST)
    model.load_state_dict(saved)
    assert torch.equal(model(batch), served(model))
    later = model.bags.encode({"user": ["eve"]}, features=["user"], admit=True)
    model.load_state_dict(saved)
    with pytest.raises(ValueError, match="encode the raw ids again"):
        model(later, features=["user"])
    assert_state(model, saved)


@both_modes
def test_nothing_is_loaded_unless_everything_fits(fused):
    good = snapshot(trained(fused))
    damaged = good["tag.encoder"].clone()
    damaged[len(damaged) // 2] ^= 1
    large = EmbeddingBagCollection([Table("tag", 9, 2)], encoders={"tag": Hasher(9)})
    faults = [
        ("tag.encoder", damaged, "damaged"),
        ("tag.encoder", good["tag.encoder"].float(), "uint8"),
        ("tag.encoder", good["user.encoder"], "in the place of"),
        ("tag.encoder", EmbeddingBagModule(large, fused=fused).state_dict()["tag.encoder"], "needs 9 rows"),
        ("bias.encoder", made(fused).state_dict()["bias.encoder"], "shares an encoder"),
        ("tag.weight", torch.ones(1, 2), "size mismatch"),
    ]
    target = made(fused, seed=1)
    before = snapshot(target)
    for key, value, message in faults:
        with pytest.raises(RuntimeError, match=message):
            target.load_state_dict({**good, key: value})
        assert_state(target, before)


def test_an_encoder_with_code_of_its_own_keeps_it():
    class Lowercase(Vocabulary):
        def __call__(self, ids):
            return super().__call__([word.lower() for word in ids])

    source, target = (
        EmbeddingBagModule(EmbeddingBagCollection([Table("a", 3, 2)], encoders={"a": words}), fused=False)
        for words in (Lowercase(["fig", "pear"]), Lowercase(["plum"]))
    )
    target.load_state_dict(source.state_dict())
    assert target.bags.encoder("a")(["PEAR", "Plum"]).tolist() == [2, 0]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_finds_the_encoders():
    tools = pytest.importorskip("torch.distributed.checkpoint.state_dict")
    source = trained(fused=False)
    target = made(False, seed=1)
    tools.set_model_state_dict(target, tools.get_model_state_dict(source))
    assert torch.equal(served(target), served(source))


# Release 0.2.0


def stored(name):
    return pickle.loads((ROOT / "tests" / "data" / "pickles-0.2.0" / f"{name}.pickle").read_bytes())


def rows_of(model):
    """The rows that the stored model gives the ids that it was trained on."""
    return {table.name: model.bags.weights(table).tolist() for table in model.bags.tables}


@pytest.mark.parametrize("kind", ["module", "sequence_module"])
@both_modes
def test_a_released_module_opens_and_trains(fused, kind):
    name = f"{'fused' if fused else 'unfused'}_{kind}"
    model = stored(name)
    assert model.fused == fused
    batch = model.bags.encode({"user": ["dee", "bob"]}, features=["user"])
    rows = batch.values()
    before = model.bags.weights("user")[rows]
    found = model(batch, features=["user"])
    found = found if kind == "module" else found["user"]
    assert rows.min() > 0 and found.tolist() == before.tolist()
    found.sum().backward()
    if not fused:
        TableOptimizer(model).step()
        assert_shares_memory(model)
    assert model.bags.step == 4 and (model.bags.weights("user")[rows] < before).all()


@both_modes
def test_a_released_state_dict_keeps_the_encoders_that_the_model_has(fused):
    state = stored("fused_state_dict" if fused else "unfused_state_dict")
    model = released.module(fused)
    for table in model.bags.tables:
        model.bags.weights(table)[:] = 0
    with pytest.warns(UserWarning, match="no encoder for table"):
        model.load_state_dict(state)
    assert rows_of(model) == rows_of(stored("fused_module"))
    assert model.bags.encoder("user")(["dee", "bob"]).min() > 0


@both_modes
def test_a_released_state_dict_does_not_pass_for_whole_in_a_model_without_ids(fused):
    state = stored("unfused_state_dict")
    tables = [Table(name, 4, 2) for name in ("user", "shop", "tag")]
    encoders = {"user": IdMap(4), "shop": Vocabulary([])}
    model = EmbeddingBagModule(EmbeddingBagCollection(tables, encoders=encoders), fused=fused)
    with pytest.raises(RuntimeError, match='Missing key.*"user.encoder", "shop.encoder"'):
        model.load_state_dict(state)


def test_a_released_optimizer_and_its_state_dict_go_on_alike():
    opened = stored("table_optimizer")
    model = stored("unfused_module")
    loaded = TableOptimizer(model)
    loaded.load_state_dict(stored("table_optimizer_state_dict"))
    for theirs, ours in zip(opened.state, loaded.state, strict=True):
        ours.detach().copy_(theirs)
    assert [state["step"] for state in loaded.state.values()] == [4, 2, 3]
    for optimizer in (opened, loaded):
        for parameter in optimizer.state:
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
    torch.testing.assert_close(list(opened.state), list(loaded.state), rtol=0, atol=0)
    torch.testing.assert_close(opened.state_dict()["state"], loaded.state_dict()["state"], rtol=0, atol=0)
