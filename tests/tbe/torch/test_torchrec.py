"""Our tables inside TorchRec's models, and out again as PyTorch's own."""

import copy
import pickle

import numpy as np
import pytest
from torch_support import DIM, ROWS, assert_state, module, random_batch, torch

import tbe
from jagged import KeyedJaggedTensor
from optim import SGD
from tbe.torch import EmbeddingBagModule, EmbeddingModule, TableOptimizer, dense_parameters, from_torchrec

both_modes = pytest.mark.parametrize("fused", [True, False])


@pytest.fixture
def torchrec():
    return pytest.importorskip("torchrec")


def their_tables(torchrec, second=("c",), pooling="MEAN", **options):
    configs = [
        torchrec.EmbeddingBagConfig(ROWS, DIM, "type_a", feature_names=["b", "a"]),
        torchrec.EmbeddingBagConfig(
            2 * ROWS, DIM, "bags", feature_names=list(second), pooling=torchrec.PoolingType[pooling]
        ),
    ]
    torch.manual_seed(0)
    return torchrec.EmbeddingBagCollection(configs, **options)


def their_batch(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(0, 4, 3 * 6)
    weights = rng.random(lengths.sum(), np.float32)
    ids = rng.integers(0, ROWS, lengths.sum())
    return KeyedJaggedTensor(["c", "a", "b"], ids, weights, lengths=lengths).to_torchrec()


def model_around(tables, name):
    from torchrec.models.deepfm import SimpleDeepFMNN
    from torchrec.models.dlrm import DLRM

    torch.manual_seed(1)
    return DLRM(tables, 3, [6, DIM], [6, 1]) if name == "DLRM" else SimpleDeepFMNN(3, tables, 6, 5)


@both_modes
@pytest.mark.parametrize("name", ["DLRM", "DeepFM"])
def test_their_models_train_unchanged_and_checkpoints_load_both_ways(torchrec, name, fused):
    tables = their_tables(torchrec)
    ours = model_around(from_torchrec(tables, optimizer=SGD(lr=0.1), fused=fused), name)
    theirs = model_around(tables, name)
    start = copy.deepcopy(theirs.state_dict())
    dense = torch.optim.SGD(dense_parameters(ours), lr=0.1)
    optimizers = [
        dense if fused else TableOptimizer(ours, dense=dense),
        torch.optim.SGD(theirs.parameters(), 0.1),
    ]
    for seed in range(5):
        features = torch.randn(6, 3)
        for model, optimizer in zip((ours, theirs), optimizers):
            optimizer.zero_grad()
            (model(features, their_batch(seed)) - 1).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert not any(
        torch.equal(start[key], ours.state_dict()[key]) for key in start if "embedding_bags" in key
    )
    theirs.load_state_dict(ours.state_dict())
    assert_state(theirs, ours.state_dict())
    ours.load_state_dict(start)
    assert_state(ours, start)
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(twin(features, their_batch(0)), ours(features, their_batch(0)))


@both_modes
def test_weights_and_a_feature_of_two_tables(torchrec, fused):
    theirs = their_tables(torchrec, second=["a", "c"], pooling="SUM", is_weighted=True)
    ours = from_torchrec(theirs, fused=fused)
    results = []
    for tables in (ours, theirs):
        batch = their_batch(0)
        batch.weights().requires_grad_()
        pooled = tables(batch)
        pooled.values().square().sum().backward()
        results.append([pooled.to_dict(), batch.weights().grad])
    torch.testing.assert_close(*results)
    assert ours.is_weighted() and ours.embedding_bag_configs() == theirs.embedding_bag_configs()


def test_configs_follow_a_resize_and_a_dict_is_refused(torchrec):
    theirs = their_tables(torchrec)
    ours = from_torchrec(theirs, fused=False)
    ours.bags.resize("type_a", 999)
    assert ours.embedding_bag_configs()[0].num_embeddings == 999
    assert theirs.embedding_bag_configs()[0].num_embeddings == len(theirs.embedding_bags["type_a"].weight)
    with pytest.raises(TypeError, match="must be a KeyedJaggedTensor, got dict"):
        ours({"a": [0]})


def test_tables_that_torchrec_has_not_drawn_and_bad_arguments(torchrec):
    theirs = their_tables(torchrec, device=torch.device("meta"))
    theirs.embedding_bag_configs()[0].init_fn = torch.nn.init.ones_
    assert from_torchrec(theirs, fused=True).bags.weights("type_a").min() == 1
    with pytest.raises(TypeError, match="choose fused"):
        from_torchrec(theirs)
    with pytest.raises(TypeError, match="TorchRec's EmbeddingBagCollection, got EmbeddingBag"):
        from_torchrec(torch.nn.EmbeddingBag(2, 2), fused=True)


@pytest.mark.parametrize("bits", [None, 8])
def test_to_torch_gives_plain_copies(device, bits):
    ours = module(device, pooling="mean", fused=False)
    if bits:
        ours = EmbeddingBagModule(tbe.quantize(ours.bags, bits), fused=False)
    plain = ours.to_torch()
    batch = random_batch(0)
    for key, block in ours.to_dict(ours(batch)).items():
        ids = torch.tensor(batch[key].values())
        starts = torch.tensor(batch[key].offsets()[:-1]).long()
        assert type(plain[key]) is torch.nn.EmbeddingBag
        torch.testing.assert_close(plain[key](ids, starts), block)
    plain["a"].weight.detach().zero_()
    assert ours(batch)[:, :DIM].any()


def test_to_torch_with_awkward_tables():
    tables = [tbe.Table("items", ROWS, DIM, padding_idx=2, init=np.ones((ROWS, DIM))), tbe.Table("a.b", 2, 2)]
    ours = EmbeddingModule(tbe.EmbeddingCollection(tables), fused=True)
    plain = ours.to_torch()
    ids = torch.tensor([1, 2])
    assert torch.equal(plain["items"](ids), ours({"items": ids}, features=["items"])["items"])
    assert [name for name, _ in plain.items()] == ["items", "a_b"]
    mixed = tbe.EmbeddingBagCollection([tbe.Table("t", 2, 2, features={"a": "sum", "b": "mean"})])
    with pytest.raises(ValueError, match="table 't' pools its features in different ways"):
        EmbeddingBagModule(mixed, fused=True).to_torch()
