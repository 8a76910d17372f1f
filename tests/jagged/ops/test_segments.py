"""The segment operations against the reference, PyTorch's autograd and FBGEMM."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jagged_support import index_dtypes, same, seeds
from support import host, on

import jagged
from jagged import reference


def close(actual, expected, dtype=np.float32):
    actual, tolerance = host(actual), 1e-5 if dtype == np.float32 else 1e-13
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def draw(rng, lengths, row, dtype=np.float32):
    """Values, a dense row per bag, and weights."""
    shapes = (sum(lengths), *row), (len(lengths), *row), (sum(lengths), *row[:-1])
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def every_operation(values, dense, weights, offsets, module=jagged):
    """The reference takes lengths where the kernels take offsets."""
    results = [
        module.segment_sum(values, offsets),
        module.segment_sum(values, offsets, weights),
        module.segment_repeat(dense, offsets, weights),
        module.segment_softmax(values, offsets),
        module.segment_softmax_backward(values * values, values, offsets),
    ]
    return results + ([module.segment_dot(values, offsets, dense)] if values.ndim > 1 else [])


def check(device, rng, lengths, row, dtype=np.float32, index_dtype=np.int64):
    arrays = draw(rng, lengths, row, dtype)
    offsets = on(device, reference.offsets_from_lengths(lengths), index_dtype)
    actual = every_operation(*(on(device, array) for array in arrays), offsets)
    for ours, expected in zip(actual, every_operation(*arrays, lengths, reference), strict=True):
        close(ours, expected, dtype)
    same(jagged.segment_repeat(on(device, arrays[1]), offsets), np.repeat(arrays[1], lengths, axis=0))


@pytest.mark.parametrize(
    ("row", "dtype", "index_dtype"),
    [
        ((), np.float32, np.int32),
        ((3,), np.float32, np.int64),
        ((2, 1, 3), np.float32, np.int64),
        ((0,), np.float32, np.int64),
        ((2, 0), np.float32, np.int64),
        ((), np.float64, np.int64),
        ((2, 3), np.float64, np.int64),
    ],
)
def test_operations_match_the_reference(device, request, row, dtype, index_dtype):
    if (device, dtype, request.config.getoption("--cuda")) == ("cuda", np.float64, "compile"):
        pytest.skip("this launcher refuses float64")
    for lengths in ([0, 3, 1, 0, 11, 0], [0, 0], []):
        check(device, np.random.default_rng(0), lengths, row, dtype, index_dtype)


@given(seeds, st.lists(st.integers(0, 9), max_size=6), st.sampled_from([(), (3,), (2, 3)]), index_dtypes)
def test_any_lengths(seed, lengths, row, index_dtype):
    check("cpu", np.random.default_rng(seed), lengths, row, index_dtype=index_dtype)


@pytest.mark.parametrize("dim", [44, 1030])
def test_wide_rows_at_any_alignment(device, dim):
    values, dense, weights = (array / 4 for array in draw(np.random.default_rng(0), [2, 1], (dim,)))
    shifted = on(device, np.append(np.float32(0), values))[1:].reshape(values.shape)
    for rows in (on(device, values), shifted):
        close(
            jagged.segment_dot(rows, [0, 2, 3], on(device, dense)),
            reference.segment_dot(values, [2, 1], dense),
        )
        sums = jagged.segment_sum(rows, [0, 2, 3], on(device, weights))
        close(sums, reference.segment_sum(values, [2, 1], weights))


def test_long_bags_keep_their_digits():
    rng, lengths, offsets = np.random.default_rng(0), [100_000, 0, 1], [0, 100_000, 100_000, 100_001]
    tenths = np.full((100_001, 3), 0.1, np.float32)
    close(jagged.segment_sum(tenths, offsets), reference.segment_sum(tenths, lengths))
    scores = rng.choice([0, -2.3], 100_001).astype(np.float32)
    output = jagged.segment_softmax(scores, offsets)
    np.testing.assert_allclose(output, reference.segment_softmax(scores, lengths), rtol=1e-6)
    expected = reference.segment_softmax_backward(scores, output, lengths)
    np.testing.assert_allclose(jagged.segment_softmax_backward(scores, output, offsets), expected, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_softmax_of_extreme_scores(device):
    scores = on(device, [200, -200, 200, -200, -200, -np.inf, 3, 1, np.nan, -np.inf], np.float32)
    expected = np.array([0.5, 0, 0.5, 0.5, 0.5, 0, 1, np.nan, np.nan, np.nan], np.float32)
    same(jagged.segment_softmax(scores, [0, 3, 5, 7, 9, 10]), expected)


def test_the_same_bits_at_any_thread_count(threads):
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 600, 50)
    arguments = (*draw(rng, lengths, (2, 3)), jagged.offsets_from_lengths(lengths))
    threads(1)
    alone = every_operation(*arguments)
    threads(3)
    for actual, expected in zip(every_operation(*arguments), alone):
        same(actual, expected)


def test_dtypes():
    offsets, halves = [0, 2], np.array([0.5, 1.5], np.float32)
    same(jagged.segment_sum([1, 3], offsets, halves), np.array([5], np.float32))
    same(jagged.segment_sum([2**60, 1], offsets, [2, 1]), np.array([2**61 + 1]))
    same(jagged.segment_sum(halves, offsets, [2.0, 2.0]), np.array([4], np.float32))
    same(jagged.segment_sum(halves.astype(">f4")[::-1], offsets, [True, False]), np.array([1.5], np.float32))
    same(jagged.segment_softmax(np.array([4, 4], np.int16), offsets), np.array([0.5, 0.5], np.float32))
    for dtype in (np.float16, ml_dtypes.bfloat16):
        ones = np.ones((2, 3), dtype)
        assert {x.dtype for x in every_operation(ones, ones[:1], ones[:, 0], offsets)} == {np.dtype(dtype)}
    for dense in (np.array([2**64 - 1], np.uint64), np.array([True]), np.array([[1, 2]], np.float16)):
        same(jagged.segment_repeat(dense, offsets), np.repeat(dense, 2, axis=0))


ROWS = np.ones((3, 2), np.float32)


@pytest.mark.parametrize(
    ("message", "call"),
    [
        (r"weights must have shape \(3,\)", lambda: jagged.segment_sum(ROWS, [0, 3], ROWS)),
        (r"weights must have shape \(2,\)", lambda: jagged.segment_repeat(ROWS, [0, 1, 1, 2], [1, 2, 3])),
        ("values must have at least one axis", lambda: jagged.segment_sum(1.0, [0, 1])),
        ("weights must be integers or floats", lambda: jagged.segment_sum(ROWS, [0, 3], [1j, 1, 1])),
        ("dense has 3 rows, but offsets describe 1", lambda: jagged.segment_repeat(ROWS, [0, 3])),
        ("num_values is 2", lambda: jagged.segment_repeat(ROWS[:1], [0, 3], num_values=2)),
        ("offsets must not decrease", lambda: jagged.segment_repeat(ROWS, [0, 3, 2, 4])),
        ("dense has 3 rows", lambda: jagged.segment_dot(ROWS, [0, 3], ROWS)),
        (r"dense has shape \(1, 3\)", lambda: jagged.segment_dot(ROWS, [0, 3], [[1, 2, 3]])),
        (r"values must have shape \(N, ..., D\)", lambda: jagged.segment_dot([1.0], [0, 1], [1.0])),
        ("offsets must start at 0", lambda: jagged.segment_softmax(ROWS, [1, 3])),
        ("offsets must be integers", lambda: jagged.segment_softmax(ROWS, [0.0, 3.0])),
        (r"grad has shape \(3,\)", lambda: jagged.segment_softmax_backward(ROWS[:, 0], ROWS, [0, 3])),
    ],
)
def test_errors_name_the_argument(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("offsets", [[-5, 2, 99], [3, 0, -1], [2**62, -(2**62), 1]])
def test_cuda_kernels_stay_in_bounds_and_read_nothing(offsets, reads):
    arrays = draw(np.random.default_rng(0), [2, 1], (2, 3))
    results = every_operation(*(on("cuda", array) for array in arrays), on("cuda", offsets))
    assert not reads
    assert all(np.abs(host(result)).max() < 100 for result in results)  # nothing is left unwritten


def test_attention_and_its_gradients_match_autograd(device):
    torch = pytest.importorskip("torch")
    rng, lengths = np.random.default_rng(0), [3, 0, 1, 5]
    keys, queries, _ = draw(rng, lengths, (2, 3))
    grad = rng.normal(size=queries.shape).astype(np.float32)
    k, q = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (keys, queries))
    bags = zip(k.split(lengths), q)
    expected = torch.stack([((bag * row).sum(-1, True).softmax(0) * bag).sum(0) for bag, row in bags])
    expected.backward(torch.tensor(grad))

    keys, queries, grad, offsets = (on(device, x) for x in (keys, queries, grad, np.cumsum([0, *lengths])))
    weights = jagged.segment_softmax(jagged.segment_dot(keys, offsets, queries), offsets)
    close(jagged.segment_sum(keys, offsets, weights), expected.detach().numpy())
    score_grad = jagged.segment_softmax_backward(jagged.segment_dot(keys, offsets, grad), weights, offsets)
    close(jagged.segment_sum(keys, offsets, score_grad), q.grad.numpy())
    key_grad = jagged.segment_repeat(grad, offsets, weights) + jagged.segment_repeat(
        queries, offsets, score_grad
    )
    close(key_grad, k.grad.numpy())


def test_fbgemm_agrees(device):
    pytest.importorskip("fbgemm_gpu")
    import torch

    lengths, fbgemm = [3, 0, 1, 5], torch.ops.fbgemm
    arrays = [*draw(np.random.default_rng(0), lengths, (3,)), np.cumsum([0, *lengths])]
    values, dense, weights, offsets = (on(device, array) for array in arrays)
    x, y, w, cuts = map(torch.tensor, arrays)
    dots = fbgemm.jagged_dense_bmm(x, cuts, y[:, :, None], 5)[0][:, 0]
    close(jagged.segment_dot(values, offsets, dense), dots.numpy())
    close(
        jagged.segment_sum(values, offsets, weights),
        fbgemm.jagged_jagged_bmm(w[:, None], x, cuts, 5)[:, 0].numpy(),
    )
    theirs = fbgemm.jagged_softmax(x.requires_grad_(), cuts, 5)[0]
    theirs.backward(x.detach())
    ours = jagged.segment_softmax(values, offsets)
    close(ours, theirs.detach().numpy())
    close(jagged.segment_softmax_backward(values, ours, offsets), x.grad.numpy())
