"""Which calls wait for the CUDA device, and how its flag travels."""

import numpy as np
import pytest
from jagged_support import assert_holds, expanded_bags, random_batch
from support import host, on

import jagged
from jagged import JaggedTensor, KeyedJaggedTensor


def cuda(array, dtype=None):
    return on("cuda", array, dtype)


def build():
    return KeyedJaggedTensor(["a", "b"], cuda([1, 2, 3, 4]), cuda([1, 2, 3, 4], "f4"), cuda([2, 1, 0, 1]))


def one_key(batch):
    return JaggedTensor(batch.values(), offsets=batch.offsets())


NO_READ = {
    "accessors": lambda b: (b.offsets(), b.lengths(), b.stride(), b.length_per_key_or_none()),
    "index_select with its sum": lambda b: b.index_select(cuda([1, 1]), 4),
    "index_select of a permutation": lambda b: b.index_select(cuda([1, 0]), is_permutation=True),
    "index_select from the host": lambda b: b.index_select([1, 0], is_permutation=True),
    "permute of every key": lambda b: b.permute([1, 0]),
    "permute with its sum": lambda b: b.permute([1, 1], permuted_lengths_sum=2),
    "concat": lambda b: b.concat([b, b]),
    "concat_batches": lambda b: b.concat_batches([b, b]),
    "from_jt_dict": lambda b: b.from_jt_dict({"x": one_key(b)}).length_per_key(),
    "keep_last": lambda b: b.keep_last(1, 3),
    "unwrap": lambda b: b.unwrap(),
    "to_padded_dense": lambda b: one_key(b).to_padded_dense(2),
    "from_dense_lengths": lambda b: JaggedTensor.from_dense_lengths(cuda([[1, 2]]), cuda([1]), num_values=1),
    "select": lambda b: jagged.keyed_jagged_index_select(
        b.values(), b.lengths(), b.offsets(), cuda([1]), 2, b.weights(), 2
    ),
    "select backward": lambda b: jagged.keyed_jagged_index_select_backward(
        b.weights(), b.lengths(), None, [1, 1], 2, 4
    ),
    "dense_to_jagged": lambda b: jagged.dense_to_jagged(cuda([[1]] * 4), b.offsets(), 4),
    "segment_sum": lambda b: jagged.segment_sum(b.values(), b.offsets()),
    "positions_in_bag": lambda b: jagged.positions_in_bag(b.offsets(), 4),
    "unique_ids": lambda b: jagged.unique_ids(b.values(), 4),
    "block_bucketize": lambda b: jagged.block_bucketize(b.lengths(), b.values(), [2, 2], 2, b.weights()),
}
ONE_READ = {
    "per-key lists": lambda b: (b.length_per_key(), b.offset_per_key(), b["a"], b.to_dict(), b.split([1, 1])),
    "carried lists": lambda b: b.permute([1, 1, 0]).split([2, 1])[0].permute([0]).length_per_key(),
    "lists of a shuffle": lambda b: b.sync().index_select([1, 0], is_permutation=True).length_per_key(),
    "index_select": lambda b: b.index_select([1, 1]),
    "slice": lambda b: b[1:],
    "a whole epoch": lambda b: list(b.batches(1, shuffle=True)),
    "keep_last": lambda b: b.keep_last(1),
    "narrowing unwrap": lambda b: b.unwrap(np.int32),
    "to_padded_dense": lambda b: one_key(b).to_padded_dense(),
    "to_dense": lambda b: one_key(b).to_dense(),
    "positions_in_bag": lambda b: jagged.positions_in_bag(b.offsets()),
    "unique_ids": lambda b: jagged.unique_ids(b.values()),
}


@pytest.mark.parametrize("name", NO_READ)
def test_cuda_calls_that_read_nothing(name, reads):
    NO_READ[name](build())
    assert not reads


@pytest.mark.parametrize("name", ONE_READ)
def test_cuda_calls_that_read_once(name, reads):
    ONE_READ[name](build())
    assert len(reads) == 1


def test_cuda_expansion_reads_only_a_size_that_the_host_does_not_know(reads):
    batch, stored = random_batch(np.random.default_rng(0), "cpu", [3, 2], samples=4)
    moved = batch.to("cuda")
    expanded = moved.permute([1, 0]).permute([1, 0]).expand()
    assert not reads
    assert_holds(expanded, expanded_bags(batch, stored))

    built, _ = random_batch(np.random.default_rng(0), "cuda", [3, 2], samples=4)
    reads.clear()
    built.expand(len(expanded.values()))
    assert not reads
    built.expand(), built.expand()
    assert len(reads) == 1


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda b: b.index_select(cuda([0, 2]), 2), IndexError, "sample index"),
        (lambda b: b.index_select(cuda([0, -1]), 5), IndexError, "sample index"),
        (lambda b: b.index_select(cuda([0, 0]), 3), ValueError, "size hint"),
        (lambda b: b.index_select(cuda([0, 0]), 5), ValueError, "size hint"),
        (lambda b: b.keep_last(1, 4), ValueError, "size hint"),
        (lambda b: shared(b, [[0, 2], [0, 0]]).expand(4), ValueError, "inverse_indices"),
        (lambda b: shared(b, [[0, 1], [0, 0]]).index_select(cuda([0, 2]), 2), IndexError, "sample index"),
    ],
)
def test_cuda_flag_travels_until_the_next_read(make, error, message, reads):
    source = build()
    wrong = make(source)
    later = KeyedJaggedTensor.concat(
        [source, wrong.permute([1, 0]).index_select([1, 0], is_permutation=True)]
    )
    assert not reads
    for tensor in (wrong, later):
        with pytest.raises(error, match=message):
            tensor.length_per_key()
    assert source.length_per_key() == [3, 1]


def shared(batch, inverse):
    return KeyedJaggedTensor(
        batch.keys(), batch.values(), batch.weights(), batch.lengths(), inverse_indices=cuda(inverse)
    )


def test_cuda_bare_select_cuts_or_zero_fills_to_a_wrong_size():
    for size, expected in ((1, [1]), (4, [1, 2, 0, 0])):
        values, _ = jagged.jagged_index_select(cuda([1, 2, 3]), [2, 1], [0], size)
        assert host(values).tolist() == expected
