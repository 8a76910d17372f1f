"""The batch methods that rearrange keys and samples, against the reference."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jagged_support import assert_holds, expanded_bags, index_dtypes, random_bags, random_batch, same, seeds
from support import host, on

from jagged import JaggedTensor, KeyedJaggedTensor, reference

strides_per_key = st.lists(st.integers(1, 4), min_size=1, max_size=3)


@given(seeds, st.integers(1, 3), st.integers(1, 5), st.integers(0, 7), index_dtypes, st.booleans())
def test_index_select(device, seed, keys, stride, count, dtype, hinted):
    rng = np.random.default_rng(seed)
    batch, bags = random_batch(rng, device, [stride] * keys, dtype=dtype)
    indices = rng.integers(0, stride, count)
    expected = reference.index_select(bags, indices, stride)
    chosen = batch.index_select(on(device, indices), sum(map(len, expected)) if hinted else None)
    assert batch.length_per_key_or_none() is chosen.length_per_key_or_none() is None
    assert chosen.stride() == count
    assert chosen.values().dtype == chosen.lengths().dtype == chosen.offsets().dtype == dtype
    assert_holds(chosen, expected)


@pytest.mark.parametrize("longest", [1, 30, 300])
def test_many_bags_at_any_thread_count(threads, longest):
    rng = np.random.default_rng(longest)
    values, lengths = random_bags(rng, 3 * 3000, longest=longest)
    batch = KeyedJaggedTensor(["a", "b", "c"], values, values / 2, lengths)
    bags, indices = reference.to_bags(values, lengths), rng.integers(0, 3000, 4000)
    for count in (1, 3):
        threads(count)
        assert_holds(batch.index_select(indices), reference.index_select(bags, indices, 3000))
        assert_holds(batch[::-1], reference.index_select(bags, range(3000)[::-1], 3000))
        assert_holds(batch.permute([2, 0, 2]), reference.permute(bags, [2, 0, 2], [3000] * 3))


def test_more_samples_than_one_block(device):
    rng = np.random.default_rng(1)
    batch, bags = random_batch(rng, device, [5, 5])
    indices = rng.integers(0, 5, 300)
    assert_holds(batch.index_select(indices), reference.index_select(bags, indices, 5))


@pytest.mark.parametrize(
    "dtype", [bool, np.uint8, np.float16, ml_dtypes.bfloat16, np.uint64, np.float64, complex]
)
def test_values_of_any_dtype_are_moved_exactly(device, dtype):
    values = np.array([1, 0, 3, 4, 5]).astype(dtype)
    batch = KeyedJaggedTensor(["a", "b"], values, lengths=[2, 1, 0, 2]).to(device)
    same(batch.index_select([1, 0]).values(), values[[2, 0, 1, 3, 4]])
    same(batch.permute([1, 0]).values(), values[[3, 4, 0, 1, 2]])
    same(batch["a"].to_padded_dense(3, 1), values[[[0, 1, 0], [2, 0, 0]]])


def test_values_of_any_strides_byte_order_or_alignment(device):
    unaligned = np.frombuffer(b"\0" + np.arange(5).tobytes(), np.int64, offset=1)
    for values in (
        np.repeat(np.arange(5), 2)[::2],
        np.arange(4, -1, -1)[::-1],
        np.arange(5, dtype=">i8"),
        unaligned,
    ):
        batch = KeyedJaggedTensor(["a"], values, lengths=[2, 0, 3]).to(device)
        same(batch.index_select([2, 1, 0]).values(), np.array([2, 3, 4, 0, 1]))
        same(batch.permute([0, 0]).values(), np.tile(np.arange(5), 2))
        same(batch["a"].to_padded_dense(1), np.array([[0], [0], [2]]))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"indices": [0, 2]}, IndexError, r"indices\[1\] is 2, outside the batch of 2"),
        ({"indices": [-1]}, IndexError, "is -1"),
        ({"indices": [0.0]}, TypeError, "integers"),
        ({"indices": [True, False, True]}, IndexError, "each of 2 samples"),
        ({"indices": [0], "selected_lengths_sum": 1}, ValueError, "size hint|selected_lengths_sum is 1"),
        ({"indices": [0], "selected_lengths_sum": 3}, ValueError, "size hint|the result has 2"),
        ({"indices": [0], "selected_lengths_sum": 0}, ValueError, "size hint|the result has 2"),
        ({"indices": [], "selected_lengths_sum": 1}, ValueError, "the result has 0"),
        ({"indices": [0], "selected_lengths_sum": -1}, ValueError, "at least 0"),
        ({"indices": [0, 0], "is_permutation": True}, ValueError, "lacks sample 1"),
        ({"indices": [0], "is_permutation": True}, ValueError, "each of 2 samples"),
    ],
)
def test_index_select_refuses(device, arguments, error, message):
    batch = KeyedJaggedTensor.from_lists({"a": [[1, 2], [3]]}).to(device)
    with pytest.raises(error, match=message):
        batch.index_select(**arguments).to_lists()


def test_tampered_offsets_stay_in_bounds(device):
    batch = KeyedJaggedTensor(["a"], on(device, [1, 2, 3]), offsets=on(device, [0, 1, 3]))
    offsets = batch.offsets()
    if device == "cpu":
        offsets.setflags(write=True)
    offsets[1] = 2**40
    with pytest.raises(ValueError, match="offsets"):
        batch.index_select([0, 1]).to_lists()
    assert host(JaggedTensor._trusted(batch._arrays()).to_padded_dense(2)).tolist() == [[1, 2], [0, 0]]


@given(seeds, strides_per_key, st.integers(0, 4), index_dtypes, st.booleans())
def test_permute_split_and_concat(device, seed, strides, count, dtype, synced):
    rng = np.random.default_rng(seed)
    batch, bags = random_batch(rng, device, strides, dtype=dtype)
    order = rng.integers(0, len(strides), count)
    permuted = (batch.sync() if synced else batch).permute(order)
    assert permuted.keys() == [f"k{k}" for k in order]
    assert not synced or permuted.length_per_key_or_none() is not None
    assert_holds(permuted, reference.permute(bags, order, strides))

    cut = rng.integers(0, len(strides) + 1)
    left, right = batch.split([cut, len(strides) - cut])
    assert_holds(right, bags[sum(strides[:cut]) :])
    joined = KeyedJaggedTensor.concat([left, right])
    assert (joined.keys(), joined.length_per_key_or_none()) == (batch.keys(), batch.length_per_key())
    assert_holds(joined, bags)
    assert_holds(KeyedJaggedTensor.from_jt_dict(batch.to_dict()), bags)


def test_split_gives_views():
    batch = KeyedJaggedTensor.from_lists({"a": [[1, 2]], "b": [[3]]})
    assert np.shares_memory(batch.split([1, 1])[1].values(), batch.values())
    assert batch.permute([0, 1, 0]).values().tolist() == [1, 2, 3, 1, 2]


def test_joining_refuses(device):
    def batch(values, weights=None, key="a"):
        return KeyedJaggedTensor([key], values, weights, [1] * len(values)).to(device)

    one = batch([1])
    for error, message, call in [
        (ValueError, "batch sizes must agree", lambda: one.concat([one, batch([1, 2])])),
        (ValueError, "weights", lambda: one.concat([one, batch([1], [1.0])])),
        (TypeError, "into floats", lambda: one.concat([one, batch([2**63 + 1])])),
        (ValueError, "at least one", lambda: one.concat([])),
        (TypeError, "list of", lambda: one.concat(one)),
        (ValueError, "cpu and cuda", lambda: one.concat([one.to("cpu"), one.to("cuda")])),
        (ValueError, "same keys", lambda: one.concat_batches([one, batch([1], key="b")])),
        (ValueError, "segments sum to 2", lambda: one.split([1, 1])),
        (IndexError, "index 1", lambda: one.permute([1])),
        (ValueError, "is 3|size hint", lambda: one.permute([0, 0], permuted_lengths_sum=3).to_lists()),
    ]:
        with pytest.raises(error, match=message):
            call()
    nothing = KeyedJaggedTensor.from_lists({"b": [[]]}).to(device)
    same(one.concat([nothing, batch([2**63 + 1])]).values(), np.array([2**63 + 1], np.uint64))
    same(one.concat([one, batch(np.int32([2]))]).values(), np.array([1, 2]))


@given(seeds, st.integers(1, 3), st.lists(st.integers(0, 3), min_size=1, max_size=3), st.booleans())
def test_concat_batches(device, seed, keys, sizes, synced):
    rng = np.random.default_rng(seed)
    batches, bags = zip(*(random_batch(rng, device, [size] * keys) for size in sizes))
    joined = KeyedJaggedTensor.concat_batches([batch.sync() if synced else batch for batch in batches])
    assert (joined.stride(), joined.length_per_key_or_none() is not None) == (sum(sizes), synced)
    assert_holds(joined, reference.concat_batches(bags, keys))


@given(seeds, st.slices(5))
def test_slicing(device, seed, samples):
    batch, bags = random_batch(np.random.default_rng(seed), device, [5, 5])
    assert_holds(batch[samples], reference.index_select(bags, range(5)[samples], 5))


@given(seeds, strides_per_key, st.sampled_from([0, 1, 3, 2**40]), index_dtypes)
def test_keep_last(device, seed, strides, n, dtype):
    batch, bags = random_batch(np.random.default_rng(seed), device, strides, dtype=dtype)
    assert_holds(batch.keep_last(n), reference.keep_last(bags, n))
    assert_holds(batch.keep_last({"k0": n}), reference.keep_last(bags[: strides[0]], n) + bags[strides[0] :])


def test_batches_cover_every_sample_once(device):
    batch, bags = random_batch(np.random.default_rng(2), device, [7, 7])

    def order(**options):
        seen = []
        for samples, part in batch.batches(3, **options):
            assert_holds(part, reference.index_select(bags, samples, 7))
            seen.append(samples.tolist())
        return seen

    assert order() == [[0, 1, 2], [3, 4, 5], [6]]
    shuffled = order(shuffle=True, seed=1)
    assert shuffled == order(shuffle=True, seed=1) != order(shuffle=True, seed=2)
    assert sorted(np.concatenate(shuffled)) == list(range(7))
    with pytest.raises(ValueError, match="batch_size must be at least 1"):
        batch.batches(0)


@given(seeds, strides_per_key, st.integers(1, 4), index_dtypes)
def test_inverse_indices_are_never_dropped(device, seed, strides, samples, dtype):
    rng = np.random.default_rng(seed)
    batch, stored = random_batch(rng, device, strides, dtype=dtype, samples=samples)
    bags, keys = expanded_bags(batch, stored), len(strides)
    assert_holds(batch.expand(), bags)
    assert_holds(batch.to("cpu").to("cuda").expand(), bags)

    order, indices = rng.integers(0, keys, 2), rng.permutation(samples)
    assert_holds(batch.permute(order).expand(), reference.permute(bags, order, [samples] * keys))
    assert_holds(
        batch.index_select(indices, is_permutation=True), reference.index_select(bags, indices, samples)
    )
    assert_holds(next(batch.batches(2))[1], reference.index_select(bags, range(samples)[:2], samples))
    assert_holds(batch.keep_last(1).expand(), reference.keep_last(bags, 1))
    assert_holds(
        KeyedJaggedTensor.concat_batches([batch, batch]), reference.concat_batches([bags, bags], keys)
    )
    plain, more = random_batch(rng, device, [samples])
    assert_holds(KeyedJaggedTensor.concat([plain.sync(), *batch.split([1, keys - 1])]).expand(), more + bags)


def test_samples_are_undefined_for_uneven_keys_without_inverse_indices(device):
    batch, _ = random_batch(np.random.default_rng(0), device, [2, 1])
    with pytest.raises(ValueError, match="one batch size.*'k0': 2, 'k1': 1"):
        batch.index_select([0])
    other, _ = random_batch(np.random.default_rng(0), device, [1, 2])
    with pytest.raises(ValueError, match="concat_batches needs one batch size"):
        KeyedJaggedTensor.concat_batches([batch, other])


def test_a_batch_left_with_no_keys_keeps_its_number_of_samples(device):
    batch, _ = random_batch(np.random.default_rng(0), device, [3, 3])
    for none in (batch.permute([]), batch.split([0, 2])[0]):
        alike = (none, none.to("cpu"), none.keep_last(1), KeyedJaggedTensor.concat([none]))
        assert [part.stride() for part in alike] == [3] * 4
        assert [part.stride() for _, part in none.batches(2)] == [2, 1]
        assert KeyedJaggedTensor.concat_batches([none, none]).stride() == 6
