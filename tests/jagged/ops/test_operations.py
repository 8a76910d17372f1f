"""The functions over bare arrays, against the reference."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jagged_support import index_dtypes, random_bags, same, seeds
from support import host, on

import jagged
from jagged import reference

rows = st.sampled_from([(), (3,)])


@given(st.lists(st.integers(0, 2**31 - 1), max_size=6), index_dtypes)
def test_offsets_from_lengths(device, lengths, dtype):
    same(jagged.offsets_from_lengths(on(device, lengths, dtype)), reference.offsets_from_lengths(lengths))


@given(seeds, st.integers(1, 3), st.integers(1, 4), st.integers(0, 6), rows, st.booleans())
def test_keyed_index_select_and_its_gradient(device, seed, keys, stride, count, row, hinted):
    rng = np.random.default_rng(seed)
    values, lengths = random_bags(rng, keys * stride, dtype=np.float32, row=row)
    bags, indices = reference.to_bags(values, lengths), rng.integers(0, stride, count)
    expected, new_lengths = reference.from_bags(reference.index_select(bags, indices, stride))
    expected = expected.astype(np.float32).reshape(-1, *row)
    weights = np.arange(len(values))
    common = (
        on(device, lengths),
        on(device, reference.offsets_from_lengths(lengths)),
        on(device, indices),
        stride,
    )

    size = len(expected) if hinted else None
    result = jagged.keyed_jagged_index_select(on(device, values), *common, on(device, weights), size)
    same(result[0], expected)
    same(result[1], new_lengths)
    same(values[host(result[2])], expected)

    grad = rng.standard_normal(expected.shape, np.float32)
    back = jagged.keyed_jagged_index_select_backward(
        on(device, grad), *common, len(values) if hinted else None
    )
    sums = reference.index_select_backward(reference.to_bags(grad, new_lengths), bags, indices, stride)
    assert (back.dtype, back.shape) == (np.float32, values.shape)
    np.testing.assert_allclose(host(back), reference.from_bags(sums)[0], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_cutting_a_batch_from_a_large_data_set(threads, dtype):
    rng = np.random.default_rng(0)
    keys = 3
    samples = 200_000
    values, lengths = random_bags(rng, keys * samples, dtype=dtype)
    offsets = np.concatenate([[0], lengths.cumsum()]).astype(dtype)
    indices = np.concatenate([rng.integers(0, samples, 1100), [0, samples - 1]]).astype(dtype)
    bags = (samples * np.arange(keys)[:, None] + indices).ravel()
    expected = np.concatenate([values[offsets[bag] : offsets[bag + 1]] for bag in bags])
    for count in (1, 3):
        threads(count)
        same(jagged.keyed_jagged_index_select(values, None, offsets, indices, samples)[0], expected)

    tracemalloc.start()
    jagged.keyed_jagged_index_select(values, None, offsets, indices, samples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < samples
    for index in (-1, samples):
        with pytest.raises(IndexError, match=rf"indices\[1\] is {index}, outside"):
            jagged.keyed_jagged_index_select(values, None, offsets, np.array([0, index], dtype), samples)


def test_jagged_index_select(device):
    values, lengths = jagged.jagged_index_select(on(device, np.arange(1, 7)[:, None]), [2, 1, 3], [2, 0, 0])
    same(values, np.array([[4], [5], [6], [1], [2], [1], [2]]))
    same(lengths, np.array([3, 2, 2]))
    back = jagged.jagged_index_select_backward(on(device, np.ones((7, 1), np.float32)), [2, 1, 3], [2, 0, 0])
    same(back, np.float32([[2], [2], [0], [1], [1], [1]]))


def test_gradient_is_the_same_bits_at_any_thread_count(threads):
    rng = np.random.default_rng(0)
    indices, grad = rng.integers(0, 20, 4000), rng.standard_normal(4000 * 3, np.float32)
    results = []
    for count in (1, 3):
        threads(count)
        results.append(jagged.jagged_index_select_backward(grad, [3] * 20, indices))
    same(*results)
    np.testing.assert_allclose(results[0][:3], grad.reshape(-1, 3)[indices == 0].sum(0), atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_are_summed_in_float32(device, dtype):
    ones = on(device, np.ones(4096, dtype))
    same(jagged.segment_sum(ones, [0, 4096]), np.array([4096], dtype))
    same(jagged.jagged_index_select_backward(ones, [1], [0] * 4096), np.array([4096], dtype))


@pytest.mark.parametrize(
    ("lengths", "offsets", "batch_size", "message"),
    [
        ([1, 2], [0, 1, 4], 2, "last offset is 4"),
        ([2, 1], [0, 1, 3], 2, "disagree|agree with"),
        (None, [0, 9, 3], 2, "must not decrease|malformed"),
        ([1, 2], [0, 3], 2, "need 3 offsets"),
        ([1, 1, 1], None, 2, "multiple of batch_size"),
        ([1, 1], None, 2, "sum to 2"),
        (None, None, 2, "give lengths or offsets"),
    ],
)
def test_keyed_index_select_refuses(device, lengths, offsets, batch_size, message):
    with pytest.raises(ValueError, match=message):
        jagged.keyed_jagged_index_select(on(device, [1, 2, 3]), lengths, offsets, [0], batch_size)


def test_gradient_of_the_wrong_size(device):
    with pytest.raises(ValueError, match="grad has 1 values, but the selection has 2"):
        jagged.jagged_index_select_backward(on(device, [1], np.float32), [2, 1], [0])


@given(seeds, st.integers(0, 5), st.integers(0, 5), rows, index_dtypes)
def test_padding_both_ways(device, seed, count, length, row, dtype):
    rng = np.random.default_rng(seed)
    values, lengths = random_bags(rng, count, dtype=np.float32, row=row)
    offsets = on(device, reference.offsets_from_lengths(lengths), dtype)
    moved = on(device, values)
    same(
        jagged.jagged_to_padded_dense(moved, offsets, length, -1.5),
        reference.to_padded_dense(values, lengths, length, -1.5),
    )
    same(
        jagged.jagged_to_padded_dense(moved, offsets),
        reference.to_padded_dense(values, lengths, max(lengths, default=0)),
    )

    dense = rng.integers(1, 100, (count, length, *row)).astype(np.float32)
    flat = jagged.dense_to_jagged(on(device, dense), offsets)
    same(flat, reference.dense_to_jagged(dense, lengths))
    # Both maps are linear, so each backward must be the adjoint: <f(x), g> = <x, backward(g)>.
    padded = host(jagged.jagged_to_padded_dense(moved, offsets, length))
    back = host(jagged.jagged_to_padded_dense_backward(on(device, dense), offsets, len(values)))
    assert (padded * dense).sum() == (values * back).sum()
    assert (host(flat) * values).sum() == (
        dense * host(jagged.dense_to_jagged_backward(moved, offsets, length))
    ).sum()


@pytest.mark.parametrize(
    ("dtype", "length"), [(np.uint8, 7), (np.int32, 16), (np.int64, 21), (complex, 5), (np.int16, 2500)]
)
def test_padding_many_bags_at_any_thread_count(threads, dtype, length):
    values, lengths = random_bags(np.random.default_rng(0), 50_000 // length, longest=30, dtype=dtype)
    expected = reference.to_padded_dense(values, lengths, length, 111)
    for count in (1, 3):
        threads(count)
        same(
            jagged.jagged_to_padded_dense(values, reference.offsets_from_lengths(lengths), length, 111),
            expected,
        )


@pytest.mark.parametrize(
    ("dtype", "value"), [(np.uint64, 2**64 - 1), (np.float32, np.nan), (complex, 1 + 2j), (np.int64, 3.0)]
)
def test_padding_values_that_fit(device, dtype, value):
    same(
        jagged.jagged_to_padded_dense(on(device, [5], dtype), [0, 1], 3, value),
        np.array([[5, value, value]], dtype),
    )


@pytest.mark.parametrize(
    ("dtype", "value"),
    [(np.uint8, -1), (np.int32, 2**31), (np.int64, 0.5), (np.int64, np.nan), (np.float16, -1e9)],
)
def test_padding_values_that_do_not_fit(dtype, value):
    with pytest.raises(ValueError, match="does not fit"):
        jagged.jagged_to_padded_dense(np.array([5], dtype), [0, 1], 3, value)


@given(seeds, st.integers(0, 5), rows, st.sampled_from([np.float32, np.int8]))
def test_segment_sum_and_positions(device, seed, count, row, dtype):
    values, lengths = random_bags(np.random.default_rng(seed), count, dtype=dtype, row=row)
    offsets = on(device, reference.offsets_from_lengths(lengths))
    expected = reference.segment_sum(values, lengths)
    same(
        jagged.segment_sum(on(device, values), offsets),
        expected.astype(dtype) if dtype == np.float32 else expected,
    )
    same(jagged.positions_in_bag(offsets), reference.positions_in_bag(lengths))


def test_segment_sum_keeps_float64_and_uint64():
    same(jagged.segment_sum([1.0, 2.0**-40], [0, 2]), np.array([1 + 2.0**-40]))
    same(jagged.segment_sum([2**63, 1], [0, 2]), np.array([2**63 + 1], np.uint64))


@given(
    st.lists(st.integers(-3, 3), max_size=9), st.sampled_from([np.int32, np.int64, np.uint64]), st.booleans()
)
def test_unique_ids(device, ids, dtype, hinted):
    ids = np.array(ids, np.int64).astype(dtype)
    expected = reference.unique_ids(ids)
    for pair in zip(jagged.unique_ids(on(device, ids), len(expected[0]) if hinted else None), expected):
        same(*pair)


def test_host_input_is_checked():
    for message, call in [
        ("last offset is 2", lambda: jagged.segment_sum([1], [0, 2])),
        ("must not decrease", lambda: jagged.jagged_to_padded_dense([1], [0, 2, 1])),
        ("last offset is 2", lambda: jagged.positions_in_bag([0, 2], 3)),
        ("1 rows, but offsets describe 2", lambda: jagged.dense_to_jagged([[1]], [0, 1, 1])),
        ("num_unique is 1", lambda: jagged.unique_ids([1, 2], 1)),
        ("negative", lambda: jagged.offsets_from_lengths([1, -1])),
        ("sum to 2", lambda: jagged.block_bucketize([2], [1], [5], 2)),
        ("rising from 0", lambda: jagged.block_bucketize([1], [1], [[0, 3, 2]], 2)),
        ("num_buckets", lambda: jagged.block_bucketize([1], [1], [5], 0)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("offsets", [[0, 9, 3], [-5, 2, 3], [0, 2**40, -(2**40)], [3, 0, 3]])
def test_cuda_kernels_stay_in_bounds_whatever_the_offsets(offsets):
    values, offsets = on("cuda", [1, 2, 3], np.float32), on("cuda", offsets)
    lengths, dense = offsets[1:] - offsets[:-1], on("cuda", np.ones((2, 2), np.float32))
    results = [
        jagged.segment_sum(values, offsets),
        jagged.positions_in_bag(offsets, 3),
        jagged.jagged_to_padded_dense(values, offsets, 2),
        jagged.dense_to_jagged(dense, offsets, 3),
        jagged.keyed_jagged_index_select(values, None, offsets, on("cuda", [1, 0, 7]), 2, None, 4)[0],
        jagged.keyed_jagged_index_select_backward(values, None, offsets, on("cuda", [1, 0, -1]), 2, 3),
        jagged.block_bucketize(lengths, on("cuda", [1, 2, 3]), [9], 2, values).weights,
    ]
    assert all(0 <= host(result).min() <= host(result).max() <= 6 for result in results)
    with pytest.raises(ValueError, match="malformed"):
        jagged.positions_in_bag(offsets)


@given(
    seeds,
    st.lists(st.integers(0, 3), min_size=1, max_size=3),
    st.integers(1, 3),
    index_dtypes,
    st.booleans(),
    st.booleans(),
)
def test_block_bucketize(device, seed, strides, buckets, dtype, uneven, keep):
    rng = np.random.default_rng(seed)
    ids, lengths = random_bags(rng, sum(strides), dtype=dtype)
    ids -= 10  # some are negative, and some lie past the last block
    sizes = rng.integers(0, 40, (len(strides), buckets if uneven else 1))
    boundaries = np.array([reference.offsets_from_lengths(np.broadcast_to(row, buckets)) for row in sizes])
    weights = rng.standard_normal(len(ids), np.float32)
    result = jagged.block_bucketize(
        *(
            on(device, lengths, dtype),
            on(device, ids),
            boundaries if uneven else sizes[:, 0],
            buckets,
            on(device, weights),
        ),
        stride_per_key=strides,
        keep_original_indices=keep,
        return_positions=True,
        return_permute=True,
    )
    bags = reference.block_bucketize(reference.to_bags(ids, lengths), boundaries, strides)
    local = np.array([x for bag in bags for x, _ in bag], np.uint64).astype(dtype)
    origins = np.array([place for bag in bags for _, place in bag], np.int64)
    same(result.lengths, np.array([len(bag) for bag in bags], dtype))
    same(result.indices, ids[origins] if keep else local)
    same(result.weights, weights[origins])
    same(result.positions, reference.positions_in_bag(lengths)[origins])
    same(result.unbucketize_permute, np.argsort(origins))


@pytest.mark.parametrize(("library", "maker"), [("polars", "Series"), ("pyarrow", "array")])
def test_a_column_of_polars_or_arrow_is_a_subscript(library, maker):
    column = getattr(pytest.importorskip(library), maker)
    bags = jagged.JaggedTensor.from_dense([[1], [2, 3]])
    assert bags[column([False, True])].to_lists() == bags[column([1])].to_lists() == [[2, 3]]


@given(seeds, st.integers(0, 5), st.integers(0, 5), rows, index_dtypes, st.sampled_from([np.int8, complex]))
def test_padding_on_the_left_mirrors_padding_on_the_right(device, seed, count, length, row, dtype, number):
    rng = np.random.default_rng(seed)
    values, lengths = random_bags(rng, count, dtype=number, row=row)
    offsets = on(device, reference.offsets_from_lengths(lengths), dtype)
    mirrored = reference.to_padded_dense(values[::-1], lengths[::-1], length, -7)
    padded = jagged.jagged_to_padded_dense(on(device, values), offsets, length, -7, side="left")
    same(padded, mirrored[::-1, ::-1])
    mirrored = reference.to_padded_dense(values[::-1], lengths[::-1], length)
    padded = jagged.dense_to_jagged_backward(on(device, values), offsets, length, side="left")
    same(padded, mirrored[::-1, ::-1])

    dense = rng.integers(1, 100, (count, length, *row)).astype(number)
    expected = reference.dense_to_jagged(dense[::-1, ::-1], lengths[::-1])[::-1]
    same(jagged.dense_to_jagged(on(device, dense), offsets, side="left"), expected)
    same(jagged.jagged_to_padded_dense_backward(on(device, dense), offsets, side="left"), expected)


@pytest.mark.parametrize("n", [0, 2, 2**40])
def test_dropping_from_either_end(device, n):
    values, lengths = random_bags(np.random.default_rng(0), 6)
    bags = reference.to_bags(values, lengths)
    tensor = jagged.JaggedTensor(on(device, values), lengths=on(device, lengths, np.int32))
    assert tensor.drop_first(n).to_lists() == [bag[n:].tolist() for bag in bags]
    assert tensor.drop_last(n).to_lists() == [bag[::-1][n:][::-1].tolist() for bag in bags]


def test_side_is_left_or_right():
    with pytest.raises(ValueError, match="side must be 'left' or 'right', got 'pre'"):
        jagged.jagged_to_padded_dense([1], [0, 1], side="pre")
    with pytest.raises(ValueError, match="side must be"):
        jagged.dense_to_jagged([[1]], [0, 1], side=None)
