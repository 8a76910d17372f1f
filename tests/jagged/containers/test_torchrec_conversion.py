import numpy as np
import pytest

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
