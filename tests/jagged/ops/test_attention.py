"""Attention within bags, against the reference and PyTorch's autograd in float64."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jagged_support import index_dtypes, same, seeds
from support import host, on

import jagged
from jagged import reference
from jagged._ops.attention import attention_backward, attention_forward
from jagged._ops.attention_tiles import rounds

# Every pair of dims compiles its own kernels, so the tests share two.
EVEN = (32, 32)
ODD = (5, 19)
both_activations = pytest.mark.parametrize("activation", ["softmax", "silu"])


def random_inputs(lengths, heads=2, dims=ODD, dtype=np.float32, seed=0):
    """grad, q, k and v."""
    rng = np.random.default_rng(seed)
    widths = (dims[1], dims[0], dims[0], dims[1])
    return [rng.standard_normal((sum(lengths), heads, width)).astype(dtype) for width in widths]


def run(device, inputs, lengths, index_dtype=np.int64, **options):
    """The result, dq, dk and dv."""
    grad, q, k, v = (on(device, array) for array in inputs)
    offsets = on(device, reference.offsets_from_lengths(lengths), index_dtype)
    out = jagged.segment_attention(q, k, v, offsets, **options)
    gradients = jagged.segment_attention_backward(grad, q, k, v, offsets, **options)
    return [host(array) for array in (out, *gradients)]


def expected(inputs, lengths, **options):
    out = reference.segment_attention(*inputs[1:], lengths, **options)
    return [out, *reference.segment_attention_backward(*inputs, lengths, **options)]


def assert_close(results, wanted, tolerance):
    for name, result, truth in zip(("out", "dq", "dk", "dv"), results, wanted, strict=True):
        assert result.shape == truth.shape
        atol = tolerance * max(1, np.abs(truth).max(initial=0))
        np.testing.assert_allclose(result.astype(np.float64), truth, rtol=0, atol=atol, err_msg=name)


def with_autograd(inputs, lengths, causal, scale, activation):
    torch = pytest.importorskip("torch")
    grad, q, k, v = (torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in inputs)
    parts = []
    for bag in zip(*(tensor.transpose(0, 1).split(lengths, dim=1) for tensor in (q, k, v))):
        if activation == "softmax":
            parts.append(
                torch.nn.functional.scaled_dot_product_attention(*bag, is_causal=causal, scale=scale)
            )
        else:
            weights = torch.nn.functional.silu(scale * bag[0] @ bag[1].mT)
            parts.append((weights.tril() if causal else weights) @ bag[2])
    out = torch.cat(parts, dim=1).transpose(0, 1)
    return [tensor.detach().numpy() for tensor in (out, *torch.autograd.grad(out, (q, k, v), grad))]


@both_activations
@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_and_the_kernels_equal_pytorchs_autograd(activation, causal):
    lengths = [0, 1, 17, 256, 0, 257, 32, 600, 0]
    options = {"causal": causal, "scale": -0.3, "activation": activation}
    inputs = random_inputs(lengths)
    truth = with_autograd(inputs, lengths, **options)
    assert_close(expected(inputs, lengths, **options), truth, 1e-13)
    assert_close(run("cpu", inputs, lengths, **options), truth, 2e-6)
    assert_close(run("cpu", [x.astype(np.float64) for x in inputs], lengths, **options), truth, 1e-13)


@both_activations
@settings(max_examples=8)
@given(seeds, st.lists(st.integers(0, 40), max_size=5), st.integers(1, 3), st.booleans(), index_dtypes)
def test_any_bags(device, activation, seed, lengths, heads, causal, index_dtype):
    if device == "cuda":  # the simulator is slow
        lengths = [length % 4 for length in lengths[:3]]
    inputs = random_inputs(lengths, heads, seed=seed)
    options = {"causal": causal, "activation": activation}
    results = run(device, inputs, lengths, index_dtype, **options)
    assert {array.dtype for array in results} == {np.dtype(np.float32)}
    assert_close(results, expected(inputs, lengths, **options), 2e-6)


@pytest.mark.parametrize("dims", [EVEN, (1, 1), (6, 68), (1025, 3)])
def test_any_dims(device, dims):
    lengths = [3, 0, 2] if device == "cuda" else [3, 0, 21]
    inputs = random_inputs(lengths, 1, dims)
    assert_close(run(device, inputs, lengths, causal=True), expected(inputs, lengths, causal=True), 4e-6)


@pytest.mark.parametrize("causal", [False, True])
def test_a_bag_of_5000_takes_little_memory(causal):
    inputs = random_inputs([5000], 1, EVEN)
    run("cpu", random_inputs([1], 1, EVEN), [1])
    tracemalloc.start()
    results = run("cpu", inputs, [5000], causal=causal)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * inputs[0].nbytes
    assert_close(results, expected(inputs, [5000], causal=causal), 2e-6)


@both_activations
@pytest.mark.parametrize("size", [200, 2**24])
def test_huge_scores(device, activation, size):
    """The scores are exact, and tie, so a softmax of them is as well conditioned as any."""
    lengths = [4, 3] if device == "cuda" else [30, 3, 300]
    grad, q, k, v = random_inputs(lengths, 1)
    q[:] = 0
    q[:, 0, 0] = np.resize([size, -size, size], len(q))
    k[:, 0, 0] = np.resize([1, 1, -1, 1], len(k))
    inputs = [grad, q, k, v]
    options = {"causal": True, "scale": 1, "activation": activation}
    assert_close(run(device, inputs, lengths, **options), expected(inputs, lengths, **options), 4e-6)


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(np.float16, 2**-11), (ml_dtypes.bfloat16, 2**-8), (np.float64, 1e-13)]
)
def test_other_floats_keep_their_dtype_and_are_rounded_once(device, dtype, tolerance):
    lengths = [4, 1] if device == "cuda" else [300, 1]
    inputs = random_inputs(lengths, dtype=dtype)
    results = run(device, inputs, lengths)
    assert {array.dtype for array in results} == {np.dtype(dtype)}
    assert_close(results, expected(inputs, lengths), tolerance)


def test_lists_integers_and_mixed_dtypes():
    ones = np.ones((2, 1, 5), int).tolist()
    v = np.arange(38).reshape(2, 1, 19)
    same(jagged.segment_attention(ones, ones, v, [0, 2]), np.float32([v.mean(0)] * 2))
    gradients = jagged.segment_attention_backward(v / 3, np.float16(ones), ones, np.float32(v), [0, 2])
    assert [array.dtype for array in gradients] == [np.float16, np.float32, np.float32]


@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: np.stack([x, x + 1, x + 2], axis=1)[:, 0],
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        np.asfortranarray,
        lambda x: x.astype(">f4"),
    ],
)
def test_the_memory_layout_changes_nothing(disguise):
    lengths = [20, 3]
    inputs = random_inputs(lengths)
    disguised = [disguise(array) for array in inputs]
    for pair in zip(run("cpu", disguised, lengths), run("cpu", inputs, lengths)):
        same(*pair)


@both_activations
def test_the_same_bits_at_any_thread_count_and_in_any_batch(threads, activation):
    lengths = [3, 700, 0, *range(40)]
    inputs = random_inputs(lengths)
    options = {"causal": True, "activation": activation}
    threads(1)
    whole = run("cpu", inputs, lengths, **options)
    alone = run("cpu", [array[3:703] for array in inputs], [700], **options)
    threads(5)
    for first, second, part in zip(whole, run("cpu", inputs, lengths, **options), alone):
        same(second, first)
        same(part, first[3:703])


@pytest.mark.parametrize("causal", [False, True])
def test_threads_can_share_a_long_bag_because_no_round_writes_a_row_twice(causal):
    every = list(rounds(np.int32([0, 2, 2, 5002, 5600]), causal))
    for pairs in every:
        assert len(set(pairs[:, 0])) == len(set(pairs[:, 1])) == len(pairs)
    assert sum(map(len, every)) > 8 * len(every)


@both_activations
def test_nan_stays_in_its_bag(device, activation):
    lengths = [3, 2, 3]
    inputs = random_inputs(lengths, 1)
    clean = run(device, inputs, lengths, activation=activation)
    for array in inputs:
        array[3:5] = np.nan
    for result, before in zip(run(device, inputs, lengths, activation=activation), clean):
        before[3:5] = np.nan
        same(result, before)


@both_activations
def test_the_pair_for_autograd_gives_the_same_bits_and_reads_nothing(device, reads, activation):
    lengths = [3, 2]
    inputs = random_inputs(lengths, dtype=np.float16)
    grad, q, k, v = (on(device, array) for array in inputs)
    offsets = on(device, [0, 3, 5])
    out, normalizers = attention_forward(q, k, v, offsets, activation=activation)
    gradients = attention_backward(grad, q, k, v, offsets, out, normalizers, activation=activation)
    assert not reads and out.dtype == np.float32
    for pair in zip(
        (out.astype(np.float16), *gradients), run(device, inputs, lengths, activation=activation)
    ):
        same(*pair)
    with pytest.raises(ValueError, match="normalizers must have shape"):
        attention_backward(grad, q, k, v, offsets, out, normalizers[1:], activation=activation)


@pytest.mark.parametrize(("lengths", "heads", "dims"), [([], 2, ODD), ([2], 0, ODD), ([2], 2, (5, 0))])
def test_nothing_to_attend_to(device, lengths, heads, dims):
    inputs = random_inputs(lengths, heads, dims)
    assert_close(run(device, inputs, lengths), expected(inputs, lengths), 0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((3, 4))}, ValueError, r"q must have shape \(N, heads, dim\).*q\[:, None\]"),
        ({"q": np.ones((3, 2, 0))}, ValueError, "q must have at least one column"),
        ({"k": np.ones((3, 2, 5))}, ValueError, "k must have the shape of q"),
        ({"v": np.ones((3, 1, 4))}, ValueError, "v must have the rows and heads of q"),
        ({"v": np.ones((3, 2, 4), complex)}, TypeError, "v must be integers or floats"),
        ({"grad": np.ones((3, 2, 1))}, ValueError, "grad must have the shape of v"),
        ({"offsets": [0, 2]}, ValueError, "last offset is 2"),
        ({"offsets": [1, 3]}, ValueError, "offsets must start at 0"),
        ({"offsets": [0, 4, 3]}, ValueError, "offsets must not decrease"),
        ({"offsets": [0.0, 3.0]}, TypeError, "offsets must be integers"),
        ({"activation": "relu"}, ValueError, "activation must be 'softmax' or 'silu'"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": "1"}, TypeError, "scale must be a number"),
        ({"causal": "no"}, TypeError, "causal must be True or False"),
    ],
)
def test_errors_name_the_argument(device, change, error, message):
    arguments = dict.fromkeys(["grad", "q", "k", "v"], np.ones((3, 2, 4))) | {"offsets": [0, 3]} | change
    arguments = {name: on(device, x) if type(x) is np.ndarray else x for name, x in arguments.items()}
    with pytest.raises(error, match=message):
        jagged.segment_attention_backward(**arguments)


@pytest.mark.parametrize("offsets", [[0, 9, 3], [-5, 2, 3], [0, 2**40, -(2**40)], [3, 0, 3], [1, 1]])
def test_cuda_kernels_stay_in_bounds_whatever_the_offsets(offsets):
    grad, q, k, v = (on("cuda", array) for array in random_inputs([3], 1))
    gradients = jagged.segment_attention_backward(grad, q, k, v, on("cuda", offsets), causal=True)
    assert all(np.abs(host(array)).max() < 100 for array in gradients)
    with pytest.raises(ValueError, match="offsets describe no bags"):
        jagged.segment_attention(q, k, v, on("cuda", [0]))
