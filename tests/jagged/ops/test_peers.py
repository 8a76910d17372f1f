"""The same calls give the same answers as TorchRec's containers and FBGEMM's operators."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jagged_support import index_dtypes, random_bags, seeds
from support import host, on

import jagged

torch = pytest.importorskip("torch")
pytest.importorskip("fbgemm_gpu")
torchrec = pytest.importorskip("torchrec")
fbgemm = torch.ops.fbgemm


def tensor(array, dtype=None):
    return torch.from_numpy(np.array(array, dtype))


def agree(ours, theirs):
    np.testing.assert_array_equal(host(ours), theirs.detach().numpy())
    assert ours.shape == theirs.shape


def agree_in_arrays(ours, theirs):
    for name in ("values", "weights", "lengths", "offsets"):
        agree(getattr(ours, name)(), getattr(theirs, name)())


def agree_as_batches(ours, theirs):
    agree_in_arrays(ours, theirs)
    # With uneven keys, the parts that TorchRec cuts keep the stride of the whole.
    assert ours.variable_stride_per_key() or ours.stride() == theirs.stride()
    for name in ("keys", "stride_per_key", "length_per_key", "offset_per_key"):
        assert getattr(ours, name)() == getattr(theirs, name)(), name


def pair(rng, device, strides, dtype=np.int64):
    values, lengths = random_bags(rng, sum(strides), dtype=dtype)
    arrays = (values, rng.standard_normal(len(values), np.float32), lengths.astype(dtype))
    keys, uneven = [f"k{k}" for k in range(len(strides))], len(set(strides)) > 1
    return (
        jagged.KeyedJaggedTensor(
            keys, *(on(device, x) for x in arrays), stride_per_key=strides if uneven else None
        ),
        torchrec.KeyedJaggedTensor(
            keys, *map(tensor, arrays), stride_per_key_per_rank=[[s] for s in strides] if uneven else None
        ),
    )


@given(seeds, st.sampled_from([[1, 1], [4, 4, 4], [3, 1, 2]]), index_dtypes)
def test_keyed_jagged_tensor(device, seed, strides, dtype):
    rng = np.random.default_rng(seed)
    ours, theirs = pair(rng, device, strides, dtype)
    agree_as_batches(ours, theirs)
    order, segments = rng.integers(0, len(strides), 4).tolist(), [1, len(strides) - 1]
    agree_as_batches(ours.permute(order), theirs.permute(order))
    for parts in zip(ours.split(segments), theirs.split(segments), strict=True):
        agree_as_batches(*parts)
    agree_as_batches(ours.concat(ours.split(segments)[::-1]), theirs.concat(theirs.split(segments)[::-1]))
    agree_as_batches(ours.from_jt_dict(ours.to_dict()), theirs.from_jt_dict(theirs.to_dict()))
    agree_as_batches(
        ours.from_offsets_sync(["x"], ours.values(), ours.offsets(), ours.weights()),
        theirs.from_offsets_sync(["x"], theirs.values(), theirs.offsets(), theirs.weights()),
    )
    agree_as_batches(
        ours.from_lengths_sync(["x"], ours.values(), ours.lengths(), ours.weights()),
        theirs.from_lengths_sync(["x"], theirs.values(), theirs.lengths(), theirs.weights()),
    )


@given(seeds, st.sampled_from([None, 1, 6]))
def test_jagged_tensor(device, seed, length):
    ours, theirs = (batch["k1"] for batch in pair(np.random.default_rng(seed), device, [5, 5]))
    agree_in_arrays(ours, theirs)
    for bags in zip(ours.to_dense(), theirs.to_dense(), strict=True):
        agree(*bags)
    agree(ours.to_padded_dense(length, -1), theirs.to_padded_dense(length, -1))
    agree(ours.to_padded_dense_weights(length, 0.5), theirs.to_padded_dense_weights(length, 0.5))
    agree_in_arrays(*(x.from_dense(x.to_dense(), x.to_dense_weights()) for x in (ours, theirs)))
    agree(*(x.from_dense_lengths(x.to_padded_dense(4), x.lengths()).values() for x in (ours, theirs)))


def test_regroup(device):
    rng = np.random.default_rng(0)
    layouts = [(["a", "b"], [2, 3]), (["c"], [4])]
    arrays = [rng.standard_normal((3, sum(dims)), np.float32) for _, dims in layouts]
    ours = [jagged.KeyedTensor(*layout, on(device, x)) for layout, x in zip(layouts, arrays)]
    theirs = [torchrec.KeyedTensor(*layout, tensor(x)) for layout, x in zip(layouts, arrays)]
    groups = [["c", "a"], ["b", "c", "b"]]
    for results in zip(ours[0].regroup(ours, groups), theirs[0].regroup(theirs, groups), strict=True):
        agree(*results)
    assert ours[0].offset_per_key() == theirs[0].offset_per_key()


@given(seeds, index_dtypes)
def test_index_select_and_permute(device, seed, dtype):
    rng = np.random.default_rng(seed)
    ours, theirs = pair(rng, device, [4, 4, 4], dtype)
    samples, keys = rng.integers(0, 4, 6), rng.integers(0, 3, 4)
    bags = tensor((4 * np.arange(3)[:, None] + samples).ravel(), np.int32)
    data = (theirs.values(), theirs.weights())
    for result, (lengths, values, weights) in [
        (ours.index_select(samples), fbgemm.permute_1D_sparse_data(bags, theirs.lengths(), *data)),
        (
            ours.permute(keys),
            fbgemm.permute_2D_sparse_data(tensor(keys, np.int32), theirs.lengths().view(3, 4), *data),
        ),
    ]:
        agree(result.lengths(), lengths.ravel())
        agree(result.values(), values)
        agree(result.weights(), weights)


@given(seeds, st.integers(1, 5))
def test_dense_values_forward_and_backward(device, seed, length):
    rng = np.random.default_rng(seed)
    values, lengths = random_bags(rng, 5, dtype=np.float32, row=(3,))
    offsets, indices = jagged.offsets_from_lengths(lengths), rng.integers(0, 5, 6)
    agree(offsets, fbgemm.asynchronous_complete_cumsum(tensor(lengths)))
    at, dense = on(device, offsets), rng.integers(1, 100, (5, length, 3)).astype(np.float32)
    for x, forward, backward, peer in [
        (
            values,
            lambda x: jagged.jagged_index_select(x, on(device, lengths), indices)[0],
            lambda grad: jagged.jagged_index_select_backward(grad, on(device, lengths), indices),
            lambda x: fbgemm.jagged_index_select(x, tensor(lengths), tensor(indices))[0],
        ),
        (
            values,
            lambda x: jagged.jagged_to_padded_dense(x, at, length, -1),
            lambda grad: jagged.jagged_to_padded_dense_backward(grad, at),
            lambda x: fbgemm.jagged_to_padded_dense(x, [tensor(offsets)], [length], -1),
        ),
        (
            dense,
            lambda x: jagged.dense_to_jagged(x, at),
            lambda grad: jagged.dense_to_jagged_backward(grad, at, length),
            lambda x: fbgemm.dense_to_jagged(x, [tensor(offsets)])[0],
        ),
    ]:
        leaf = tensor(x).requires_grad_()
        theirs = peer(leaf)
        agree(forward(on(device, x)), theirs)
        grad = rng.integers(1, 100, theirs.shape).astype(np.float32)
        theirs.backward(tensor(grad))
        agree(backward(on(device, grad)), leaf.grad)


@given(seeds)
def test_segments(device, seed):
    ids, lengths = random_bags(np.random.default_rng(seed), 6)
    offsets, values = jagged.offsets_from_lengths(lengths), ids.astype(np.float32)
    sums = fbgemm.segment_sum_csr(1, tensor(offsets, np.int32), tensor(values))
    agree(jagged.segment_sum(on(device, values), on(device, offsets)), sums)
    agree(jagged.positions_in_bag(on(device, offsets)), fbgemm.offsets_range(tensor(offsets[:-1]), len(ids)))
    # FBGEMM's jagged_unique_indices has no CPU kernel.
    for results in zip(
        jagged.unique_ids(on(device, ids % 7)), torch.unique(tensor(ids % 7), return_inverse=True)
    ):
        agree(*results)


@given(
    seeds, st.integers(1, 3), index_dtypes, st.booleans(), st.booleans(), st.sampled_from([[3, 3], [1, 4]])
)
def test_block_bucketize(device, seed, buckets, dtype, keep, uneven, strides):
    rng = np.random.default_rng(seed)
    ids, lengths = random_bags(rng, sum(strides), dtype=dtype)
    ids -= 0 if uneven else 10
    weights, sizes = rng.standard_normal(len(ids), np.float32), rng.integers(1, 40, 2)
    boundaries = [jagged.offsets_from_lengths(rng.integers(1, 40, buckets)) for _ in strides]
    ours = jagged.block_bucketize(
        *(
            on(device, lengths, dtype),
            on(device, ids),
            boundaries if uneven else sizes,
            buckets,
            on(device, weights),
        ),
        stride_per_key=strides,
        keep_original_indices=keep,
        return_positions=True,
        return_permute=True,
    )
    theirs = fbgemm.block_bucketize_sparse_features(
        *(tensor(lengths, dtype), tensor(ids), True, True, tensor(sizes, dtype), buckets, tensor(weights)),
        batch_size_per_feature=tensor(strides, dtype),
        max_B=max(strides),
        block_bucketize_pos=[tensor(row, dtype) for row in boundaries] if uneven else None,
        keep_orig_idx=keep,
    )
    for results in zip(ours, theirs, strict=True):
        agree(*results)
