"""Random batches, and comparisons with lists of bags, for the tests of `jagged`."""

import numpy as np
from hypothesis import strategies as st
from support import host, on

from jagged import KeyedJaggedTensor, reference

seeds = st.integers(0, 2**32 - 1)
index_dtypes = st.sampled_from([np.int32, np.int64])


def random_bags(rng, count, *, longest=4, dtype=np.int64, row=()):
    """Non-zero values, and lengths."""
    lengths = rng.integers(0, longest + 1, count)
    return rng.integers(1, 100, (lengths.sum(), *row)).astype(dtype), lengths


def random_batch(rng, device, strides, *, dtype=np.int64, samples=None):
    """A weighted batch built on `device`, and its bags. Each weight is half its value.

    With `samples`, the batch has inverse indices for that many.
    """
    values, lengths = random_bags(rng, sum(strides), dtype=dtype)
    options = {"stride_per_key": strides} if len(set(strides)) > 1 or samples is not None else {}
    if samples is not None:
        options["inverse_indices"] = on(
            device, [rng.integers(0, stride, samples) for stride in strides], dtype
        )
    keys = [f"k{k}" for k in range(len(strides))]
    arrays = (on(device, values), on(device, values / 2, np.float32), on(device, lengths, dtype))
    return KeyedJaggedTensor(keys, *arrays, **options), reference.to_bags(values, lengths)


def assert_holds(tensor, bags):
    """`tensor` stores exactly `bags`, with half of each value as its weight, and its flag is clear."""
    tensor = tensor.to("cpu")
    values, lengths = reference.from_bags(bags)
    assert tensor.lengths().tolist() == lengths.tolist()
    assert tensor.offsets().tolist() == reference.offsets_from_lengths(lengths).tolist()
    assert tensor.values().tolist() == values.tolist()
    assert tensor.weights().tolist() == (values / 2).tolist()
    if isinstance(tensor, KeyedJaggedTensor):
        keys = reference.by_key(bags, tensor.stride_per_key())
        assert tensor.length_per_key() == [sum(map(len, own)) for own in keys]


def expanded_bags(batch, bags):
    return reference.expand(bags, batch.stride_per_key(), host(batch.inverse_indices()[1]))


def same(actual, expected):
    """Equal in shape, dtype and every element."""
    np.testing.assert_array_equal(host(actual), expected, strict=True)
