"""Positions, slices and masks; other weights; rows as values; and dicts as batches."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jagged_support import assert_holds, expanded_bags, random_bags, random_batch, same, seeds
from support import host, on

from jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor, reference
from jagged._containers.keyed_jagged_tensor import as_batch
from jagged.backend.devices import get_device


def one_key(rng, device, count):
    batch, bags = random_batch(rng, device, [count])
    return batch["k0"], bags


@given(seed=seeds, part=st.slices(5), n=st.integers(0, 5))
def test_bags_by_slice_mask_and_tail(device, seed, part, n):
    rng = np.random.default_rng(seed)
    (tensor, bags), mask = one_key(rng, device, 5), rng.random(5) < 0.5
    assert_holds(tensor[part], bags[part])
    assert_holds(tensor[on(device, mask)], [bag for bag, keep in zip(bags, mask) if keep])
    assert_holds(tensor.keep_last(n), [bag[max(len(bag) - n, 0) :] for bag in bags])
    assert_holds(tensor.drop_first(n), [bag[n:] for bag in bags])
    assert_holds(tensor.drop_last(n), [bag[: max(len(bag) - n, 0)] for bag in bags])


@given(seed=seeds, n=st.integers(0, 5))
def test_dropping_by_key_keeps_shared_bags_shared(device, seed, n):
    batch, bags = random_batch(np.random.default_rng(seed), device, [2, 3], samples=4)
    batch.sync()
    firsts = [bag[n:] for bag in bags[:2]] + list(bags[2:])
    lasts = [bag[: max(len(bag) - n, 0)] for bag in bags]
    for found, expected in ((batch.drop_first({"k0": n}), firsts), (batch.drop_last(n), lasts)):
        assert_holds(found, expected)
        assert found.length_per_key() == [sum(map(len, expected[:2])), sum(map(len, expected[2:]))]
        assert_holds(found.expand(), expanded_bags(batch, expected))
    with pytest.raises(ValueError, match="n of key 'k1' must be at least 0"):
        batch.drop_last({"k1": -1})


def test_padding_on_the_left_keeps_the_newest(device):
    tensor = JaggedTensor([1, 2, 3, 4], [5, 6, 7, 8], [3, 0, 1]).to(device)
    assert host(tensor.to_padded_dense(side="left")).tolist() == [[1, 2, 3], [0, 0, 0], [0, 0, 4]]
    assert host(tensor.to_padded_dense_weights(2, -1, side="left")).tolist() == [[6, 7], [-1, -1], [-1, 8]]


def test_a_bag_by_position(device):
    tensor, bags = one_key(np.random.default_rng(1), device, 4)
    assert len(tensor) == 4 and [host(bag).tolist() for bag in tensor] == [list(bag) for bag in bags]
    for position in (0, 3, -1, -4, np.int32(2)):
        assert host(tensor[position]).tolist() == list(bags[position])
    assert_holds(tensor[[3, 0, 3]], [bags[3], bags[0], bags[3]])
    for position in (4, -5):
        with pytest.raises(IndexError, match=f"no bag {position} among 4"):
            tensor[position]
    for index in (1.0, "a", True, None, (0, 1)):
        with pytest.raises(TypeError, match="index with a position"):
            tensor[index]
    assert JaggedTensor.empty(), "a tensor with no bags is true too"


@pytest.mark.parametrize("mask", [[True, False, True], [False] * 3])
def test_samples_by_mask(device, mask):
    rng, chosen = np.random.default_rng(2), np.flatnonzero(mask)
    batch, bags = random_batch(rng, device, [3, 3])
    for form in (mask, np.array(mask), on(device, mask)):
        assert_holds(batch[form], reference.index_select(bags, chosen, 3))
    shared, stored = random_batch(rng, device, [1, 2], samples=3)
    assert_holds(shared.index_select(mask), reference.index_select(expanded_bags(shared, stored), chosen, 3))
    with pytest.raises(IndexError, match="each of 3 samples"):
        batch[mask[:2]]


def small(device, **options):
    return KeyedJaggedTensor(["a", "b", "c"], np.arange(1, 8), lengths=[2, 0, 2, 2, 0, 1], **options).to(
        device
    )


def test_other_weights(device):
    batch = small(device)
    weights = on(device, np.arange(7) / 4, np.float32)
    weighted = batch.with_weights(weights)
    address = get_device(device).address
    assert address(weighted.values()) == address(batch.values()) and address(weighted.weights()) == address(
        weights
    )
    assert batch.weights_or_none() is None and weighted.with_weights(None).weights_or_none() is None
    same(batch.with_weights({"c": [9], "a": [7, 8]}).weights(), np.float32([7, 8, 1, 1, 1, 1, 9]))
    rows = on(device, [[2, 3], [4, 5]], np.float32)
    same(weighted.with_weights({"b": rows, "c": None}).weights(), np.float32([0, 0.25, 2, 3, 4, 5, 1]))
    shared = small(device, inverse_indices=[[0, 0, 1]] * 3).with_weights({"a": [5, 6]})
    assert host(shared.expand()["a"].weights()).tolist() == [5, 6, 5, 6]


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        ([1.0], ValueError, "1 weights for 7 values"),
        (np.ones((7, 1)), ValueError, "must be 1-D"),
        ({"z": [1.0]}, KeyError, "no key 'z'"),
        ({"b": [1.0]}, ValueError, "key 'b' have shape .* 4 values"),
        ({"b": np.ones((4, 1))}, ValueError, "key 'b' have shape"),
        ({"a": np.ones((2, 1))}, ValueError, "not every bag"),
        ({"a": ["x", "y"]}, TypeError, "key 'a' must be numbers"),
    ],
)
def test_weights_that_do_not_fit(weights, error, message):
    with pytest.raises(error, match=message):
        small("cpu").with_weights(weights)


def test_cuda_flags_a_row_of_weights_for_bags_of_other_lengths():
    with pytest.raises(ValueError, match="did not match"):
        small("cuda").with_weights({"a": np.ones((2, 1)).tolist()}).to_lists()


def test_rows_as_values_move_as_single_values_do(device):
    _, lengths = random_bags(np.random.default_rng(3), 6)
    numbers = np.arange(lengths.sum())
    rows = np.random.default_rng(4).random((len(numbers), 3), np.float32)
    plain = KeyedJaggedTensor(["a", "b"], numbers, lengths=lengths)
    wide = KeyedJaggedTensor(["a", "b"], rows, -rows[:, 0], lengths).to(device)
    for call in (
        lambda b: b["b"],
        lambda b: b.permute([1, 1, 0]),
        lambda b: b.split([1, 1])[1],
        lambda b: b.concat_batches([b[::-1], b.keep_last(1)]),
        lambda b: b.concat([b, b.from_jt_dict(b.to_dict())]),
    ):
        found, picks = call(wide), call(plain).values()
        same(found.values(), rows[picks])
        same(found.weights(), -rows[picks, 0])
    for call in (as_batch, KeyedJaggedTensor.unwrap, KeyedJaggedTensor.to_arrow, lambda b: b.to_scipy(9)):
        with pytest.raises(ValueError, match="needs 1-D values"):
            call(wide)


def test_a_dict_as_a_batch(device, reads):
    history = JaggedTensor(np.int32([4, 5, 6]), [0.5, 2, 3], [0, 3]).to(device)
    data = {
        "user": [1, 2],
        "history": history,
        "item": on(device, [[7, 8], [9, 7]], np.uint64),
        "label": [0.5, 1],
    }
    batch = as_batch(data, {"user", "history", "item"})
    assert batch.offset_per_key() == [0, 2, 5, 9] and not reads
    assert batch.to_lists() == {"user": [[1], [2]], "history": [[], [4, 5, 6]], "item": [[7, 8], [9, 7]]}
    assert (batch.device(), batch.stride_per_key(), batch.stride()) == (device, [2, 2, 2], 2)
    same(batch.weights(), np.float32([1, 1, 0.5, 2, 3, 1, 1, 1, 1]))
    assert as_batch(batch) is batch
    assert as_batch({"a": [[], [1, 2]], "b": history}).to_lists() == {"a": [[], [1, 2]], "b": [[], [4, 5, 6]]}
    with pytest.raises(TypeError, match="key 'label' must be integers"):
        as_batch(data)
    with pytest.raises(TypeError, match=r"the batch must be a jagged\.KeyedJaggedTensor"):
        as_batch("user")


SHAPES = st.lists(st.integers(0, 3), min_size=1, max_size=2)


@given(seeds, st.lists(st.tuples(SHAPES, st.sampled_from(["i4", "i8", "u2", ">i8"])), min_size=1, max_size=3))
def test_a_dict_of_dense_arrays(seed, forms):
    rng = np.random.default_rng(seed)
    for _ in range(2):  # the second batch finds its shapes remembered
        data = {f"k{k}": rng.integers(1, 99, shape).astype(dtype).T for k, (shape, dtype) in enumerate(forms)}
        expected = {key: [np.ravel(row).tolist() for row in ids] for key, ids in data.items()}
        batch = as_batch(data)
        assert batch.to_lists() == expected
        assert batch.length_per_key() == [ids.size for ids in data.values()]
        assert batch.stride() == max(map(len, data.values()))
        assert batch.values().dtype in (np.int32, np.int64)


@pytest.mark.parametrize(
    "cells",
    [
        [np.array([1, 2]), np.array([], int), np.array([3])],
        [np.int32([1, 2]), [], (3,)],
        ([1, 2], range(0), [np.int64(3)]),
        [[1, None, 2], None, 3],
        np.array([np.array([1, 2]), np.array([]), np.array([3])], object),
    ],
)
def test_a_lookup_reads_lists_as_a_frame_does(cells):
    for read in (as_batch, KeyedJaggedTensor.from_frame):
        assert read({"a": cells}).to_lists() == {"a": [[1, 2], [], [3]]}


@pytest.mark.parametrize("ids", [[1.0], [[1.0], []], [True], ["x"], np.ones(2), [np.ones(2)]])
def test_a_lookup_takes_only_integers(ids):
    with pytest.raises(TypeError, match="key 'a' must be integers"):
        as_batch({"a": ids})
    with pytest.raises(OverflowError, match="key 'a'"):
        as_batch({"a": [1, 2**70]})


def test_jax_arrays_are_ids():
    jnp = pytest.importorskip("jax.numpy")
    data = {"a": jnp.array([1, 2]), "b": jnp.array([[3, 4], [5, 6]])}
    expected = {"a": [[1], [2]], "b": [[3, 4], [5, 6]]}
    assert as_batch(data).to_lists() == KeyedJaggedTensor.from_frame(data).to_lists() == expected
    assert as_batch({"a": [data["a"], data["a"][:1]]}).to_lists() == {"a": [[1, 2], [1]]}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copies_stay_on_the_device(device, duplicate, reads):
    batch, bags = random_batch(np.random.default_rng(5), device, [1, 2], samples=3)
    twin, address = duplicate(batch), get_device(device).address
    assert not reads and twin.device() == device
    assert (address(twin.values()) == address(batch.values())) == (duplicate is copy.copy)
    assert_holds(twin.expand(), expanded_bags(batch, bags))


def test_a_pickle_keeps_the_axis_of_the_keys(device):
    tensor = KeyedTensor(["a", "b"], [1, 2], on(device, [1.0, 2.0, 3.0]), key_dim=0)
    twin = pickle.loads(pickle.dumps(tensor))
    assert (twin.device(), twin.key_dim(), host(twin["b"]).tolist()) == (device, 0, [2, 3])


def test_cuda_takes_a_small_batch_in_one_upload(monkeypatch):
    cuda, uploads = get_device("cuda"), []
    put_together = cuda.put_together
    monkeypatch.setattr(cuda, "put_together", lambda *given: uploads.append(given) or put_together(*given))
    batch, bags = random_batch(np.random.default_rng(6), "cpu", [2, 3], samples=4)
    swapped = batch.with_weights(batch.weights().astype(">f4"))
    moved = swapped.to("cuda")
    assert {len(arrays) for arrays, _ in uploads} == {5}
    assert_holds(moved.expand(), expanded_bags(batch, bags))
