import numpy as np
import pytest
from jagged_support import same

import jagged
from jagged import KeyedJaggedTensor

torch = pytest.importorskip("torch")
torchrec = pytest.importorskip("torchrec")


def lists(theirs):
    return {key: [bag.tolist() for bag in bags.to_dense()] for key, bags in theirs.to_dict().items()}


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("samples", [1, 7])
def test_both_ways(device, dtype, samples):
    rng = np.random.default_rng(samples)
    offsets = np.cumsum([0, *rng.integers(0, 4, 3 * samples)], dtype=dtype)
    values, weights = rng.integers(1, 99, offsets[-1], dtype), rng.random(offsets[-1], np.float32)
    theirs = torchrec.KeyedJaggedTensor(
        ["a", "b", "c"],
        torch.from_numpy(values),
        torch.from_numpy(weights).requires_grad_(),
        offsets=torch.from_numpy(offsets),
    )
    ours = KeyedJaggedTensor.from_torchrec(theirs)
    assert ours.to_lists() == lists(theirs)
    assert np.shares_memory(ours.values(), values) and np.shares_memory(ours.weights(), weights)
    back = ours.to(device).to_torchrec()
    assert (lists(back), back.stride(), back.values().dtype) == (
        lists(theirs),
        samples,
        theirs.values().dtype,
    )
    assert torch.equal(back.weights(), theirs.weights())
    assert np.shares_memory(back.values().numpy(), values) == (device == "cpu")


def test_an_empty_batch():
    back = KeyedJaggedTensor.from_torchrec(KeyedJaggedTensor.from_lists({"a": [], "b": []}).to_torchrec())
    assert back.to_lists() == {"a": [], "b": []}


def test_a_batch_size_per_key_and_bfloat16_weights():
    theirs = torchrec.KeyedJaggedTensor(
        ["a", "b"],
        torch.tensor([1, 2, 3, 4]),
        torch.tensor([0.5, 1, 2, 4], dtype=torch.bfloat16),
        lengths=torch.tensor([1, 2, 1]),
        stride_per_key_per_rank=[[2], [1]],
        inverse_indices=(["b", "a"], torch.tensor([[0, 0, 0], [1, 0, 1]])),
    )
    ours = KeyedJaggedTensor.from_torchrec(theirs)
    assert ours.to_lists() == lists(theirs)
    back = ours.to_torchrec()
    assert (lists(back), back.stride(), back.stride_per_key()) == (lists(theirs), 3, [2, 1])
    assert back.inverse_indices()[0] == ["a", "b"]
    assert back.inverse_indices()[1].tolist() == [[1, 0, 1], [0, 0, 0]]
    assert back.weights().tolist() == [0.5, 1, 2, 4]


def test_torchrec_pools_our_batch():
    config = torchrec.EmbeddingBagConfig(name="t", embedding_dim=4, num_embeddings=9, feature_names=["a"])
    bags = torchrec.EmbeddingBagCollection([config])
    weight = bags.embedding_bags["t"].weight
    pooled = bags(KeyedJaggedTensor.from_lists({"a": [[3, 7], []]}).to_torchrec())["a"]
    torch.testing.assert_close(pooled, torch.stack([weight[3] + weight[7], torch.zeros(4)]))


def test_other_objects_are_refused():
    with pytest.raises(TypeError, match="expected TorchRec's KeyedJaggedTensor"):
        KeyedJaggedTensor.from_torchrec(KeyedJaggedTensor.from_lists({"a": [[1]]}))


def facts(tensor):
    """What both libraries' jagged containers can say of themselves."""
    arrays = tensor.values(), tensor.weights_or_none(), tensor.lengths()
    found = [None if x is None else (tuple(x.shape), str(x.dtype).removeprefix("torch.")) for x in arrays]
    return found, (tensor.keys(), tensor.stride()) if hasattr(tensor, "keys") else None


@pytest.mark.parametrize("name", ["JaggedTensor", "KeyedJaggedTensor"])
def test_empties_and_sizes_are_torchrecs(device, name):
    mine, theirs = getattr(jagged, name), getattr(torchrec, name)
    assert facts(mine.empty(device=device)) == facts(theirs.empty())
    assert facts(mine.empty(True, device, np.int64, "float16", np.int64)) == facts(
        theirs.empty(True, None, torch.int64, torch.float16, torch.int64)
    )
    keys, arrays = (
        [["a", "b"]] * name.count("Keyed"),
        [np.int32([1, 2, 3]), np.ones(3), np.int32([2, 0, 0, 1])],
    )
    ours, peer = mine(*keys, *arrays).to(device), theirs(*keys, *map(torch.from_numpy, arrays))
    assert ours.size_in_bytes() == peer.size_in_bytes()
    ours.offsets(), peer.offsets()
    assert ours.size_in_bytes() == peer.size_in_bytes()
    assert facts(mine.empty_like(ours)) == facts(theirs.empty_like(peer))
    assert mine.empty_like(ours).device() == mine.empty(device=device).device() == device
    blank = mine.empty_like(ours, "cpu")
    assert facts(blank) == facts(theirs.empty_like(peer, torch.device("cpu")))
    assert blank.lengths().tolist() == [2, 0, 0, 1] and not blank.values().any()


@pytest.mark.parametrize(
    ("shape", "axis"), [((5,), 0), ((5, 2), 0), ((2, 5), 1), ((2, 5, 3), 1), ((2, 3, 5), 2)]
)
def test_key_dim_is_torchrecs(device, shape, axis):
    blocks = np.split(np.random.default_rng(0).random(shape, np.float32), [2], axis)
    ours = jagged.KeyedTensor.from_tensor_list(["a", "b"], blocks, axis, axis).to(device)
    theirs = torchrec.KeyedTensor.from_tensor_list(
        ["a", "b"], list(map(torch.from_numpy, blocks)), axis, axis
    )
    for fact in ("key_dim", "offset_per_key", "size_in_bytes"):
        assert getattr(ours, fact)() == getattr(theirs, fact)()
    same(ours["b"], theirs["b"].numpy())
    groups = [["b", "a"], ["a"]]
    for mine, peer in zip(ours.regroup([ours], groups), theirs.regroup([theirs], groups), strict=True):
        same(mine, peer.numpy())


def test_rows_as_values_both_ways():
    theirs = torchrec.KeyedJaggedTensor(["a", "b"], torch.rand(4, 3), lengths=torch.tensor([1, 0, 2, 1]))
    ours = KeyedJaggedTensor.from_torchrec(theirs)
    assert ours.to_lists() == lists(theirs) == lists(ours.to_torchrec())
