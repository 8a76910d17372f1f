"""Construction, validation and accessors of the three containers."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from jagged_support import assert_holds, expanded_bags, random_batch, same
from support import host, on, run_python

from jagged import JaggedTensor, KeyedJaggedTensor, KeyedTensor

LISTS = {"a": [[10, 11], [], [12]], "b": [[13], [14, 15], [16]]}


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("given", [["lengths"], ["offsets"], ["lengths", "offsets"]])
def test_accessors(device, dtype, given):
    layout = {
        "lengths": np.array([2, 0, 1, 1, 2, 1], dtype),
        "offsets": np.array([0, 2, 2, 3, 4, 6, 7], dtype),
    }
    batch = KeyedJaggedTensor(
        ["a", "b"], on(device, range(10, 17)), **{n: on(device, layout[n]) for n in given}
    )
    assert (batch.keys(), batch.stride(), batch.stride_per_key()) == (["a", "b"], 3, [3, 3])
    assert (batch.device(), batch.weights_or_none(), batch.inverse_indices_or_none()) == (device, None, None)
    same(batch.lengths(), layout["lengths"])
    same(batch.offsets(), layout["offsets"])
    assert batch.length_per_key_or_none() is batch.offset_per_key_or_none() is None
    assert batch.length_per_key() == batch.length_per_key_or_none() == [3, 4]
    assert batch.offset_per_key() == batch.offset_per_key_or_none() == [0, 3, 7]
    same(batch["b"].offsets(), np.array([0, 1, 3, 4], dtype))
    assert batch.to_lists() == {key: tensor.to_lists() for key, tensor in batch.to_dict().items()} == LISTS
    assert "a" in batch and "c" not in batch
    with pytest.raises(ValueError, match="no weights"):
        batch.weights()
    with pytest.raises(KeyError, match="'c'.*'a', 'b'"):
        batch["c"]


MALFORMED = [
    ({"offsets": [0, 2]}, "last offset is 2, but there are 3 values"),
    ({"offsets": [0, 4]}, "last offset is 4"),
    ({"offsets": [0, 3, 0]}, "key 'a', sample 1 runs from 3 to 0"),
    ({"offsets": [1, 3]}, "start at 0"),
    ({"offsets": [0, 2**63 - 1, -(2**63), 3]}, "must not decrease"),
    ({"lengths": [4, -1]}, "-1 for key 'a', sample 1"),
    ({"lengths": [1, 1]}, "sum to 2, but there are 3"),
    ({"lengths": [1, 2], "offsets": [0, 2, 3]}, "disagree"),
    ({"lengths": np.array([2**30] * 4 + [3], np.int32)}, "sum to 4294967299"),
    ({"lengths": [2**62] * 4 + [3] + [0] * 100}, "sum to 18446744073709551619"),
    ({"lengths": [4, -1] + [0] * 100}, "negative"),
]


@pytest.mark.parametrize(("layout", "message"), MALFORMED)
def test_malformed_host_arrays_are_refused_at_once(layout, message):
    with pytest.raises(ValueError, match=message):
        KeyedJaggedTensor(["a"], [0, 1, 2], **layout)


@pytest.mark.parametrize("layout", [layout for layout, _ in MALFORMED])
def test_malformed_cuda_arrays_are_flagged(layout, reads):
    batch = KeyedJaggedTensor(["a"], on("cuda", [0, 1, 2]), **{n: on("cuda", x) for n, x in layout.items()})
    derived = [batch.index_select([0, 0], 4), batch.permute([0]), batch.keep_last(1, 2)]
    derived.append(KeyedJaggedTensor.concat([batch, batch]))
    assert not reads
    for tensor in (batch, *derived):
        for read in (tensor.length_per_key, tensor.to_lists, lambda tensor=tensor: tensor.to("cpu")):
            with pytest.raises(ValueError, match="malformed"):
                read()
    assert "invalid" in repr(batch)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"lengths": [1, 1, 1]}, ValueError, "3 bags, which 2 keys"),
        ({"lengths": None}, ValueError, "give lengths or offsets"),
        ({"lengths": [1.0, 2.0]}, TypeError, "lengths must be integers"),
        ({"offsets": []}, ValueError, "one entry more"),
        ({"offsets": [0, 3]}, ValueError, "one longer"),
        ({"weights": [1.0]}, ValueError, "1 weights for 3 values"),
        ({"values": ["x", "y", "z"]}, TypeError, "Vocabulary or Hasher"),
        ({"values": [[[1]], [[2]], [[3]]]}, ValueError, "1-D or 2-D"),
        ({"weights": [[1], [2], [3]]}, ValueError, "weights must be 1-D"),
        ({"values": np.ma.array([1, 2, 3], mask=[0, 1, 0])}, ValueError, "masked"),
        ({"keys": "ab"}, TypeError, "single string"),
        ({"keys": [0, 1]}, TypeError, "strings"),
        ({"keys": []}, ValueError, "0 keys"),
        ({"stride_per_key": [2]}, ValueError, "1 entries for 2 keys"),
        ({"stride_per_key": [2, 1]}, ValueError, "sums to 3"),
        ({"inverse_indices": [[0, 0], [0, 1]]}, ValueError, "key 'b', sample 1 is 1"),
        ({"inverse_indices": [[0, 0]]}, ValueError, "a row for each"),
        ({"inverse_indices": (["a"], [[0]])}, ValueError, "no row for key 'b'"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        KeyedJaggedTensor(**{"keys": ["a", "b"], "values": [1, 2, 3], "lengths": [1, 2], **arguments})


def test_cuda_and_host_arrays_do_not_mix():
    with pytest.raises(ValueError, match="values on cuda, lengths on cpu"):
        KeyedJaggedTensor(["a"], on("cuda", [1]), lengths=np.array([1]))
    with pytest.raises(ValueError, match=r"indices is on cuda.*\.to\('cuda'\)"):
        KeyedJaggedTensor.from_lists(LISTS).index_select(on("cuda", [0]))
    assert KeyedJaggedTensor(["a"], on("cuda", [7]), lengths=[1]).to_lists() == {"a": [[7]]}


def test_values_are_shared_and_lengths_are_copied(device):
    values, lengths = on(device, [1, 2]), on(device, [1, 1])
    batch = KeyedJaggedTensor(["a", "b"], values, lengths=lengths)
    batch.length_per_key().clear()
    batch.keys().clear()
    lengths[0], lengths[1], values[0] = 2, 0, 9
    assert batch.permute([1, 0]).to_lists() == {"b": [[2]], "a": [[9]]}
    assert batch.length_per_key() == [1, 1]


def test_host_layout_is_read_only():
    batch = KeyedJaggedTensor.from_lists(LISTS)
    for tensor in (
        batch,
        batch["a"],
        batch[1:],
        batch.permute([1]),
        copy.deepcopy(batch),
        batch.split([1, 1])[0],
    ):
        assert not tensor.lengths().flags.writeable and not tensor.offsets().flags.writeable


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.uint64, ">i4", ">i8"])
def test_other_integer_layouts_are_converted(dtype):
    batch = KeyedJaggedTensor(["a"], np.arange(400), lengths=np.array([200, 0, 200], dtype)[::2])
    assert batch.offsets().dtype in (np.int32, np.int64) and batch.offsets().tolist() == [0, 200, 400]


def test_the_last_of_repeated_keys_wins(device):
    batch = KeyedJaggedTensor(["a", "a"], [1, 2], lengths=[1, 1]).to(device)
    assert batch["a"].to_lists() == batch.to_dict()["a"].to_lists() == batch.to_lists()["a"] == [[2]]


@pytest.mark.parametrize("keys", [["a", "b"], []])
def test_empty_batch(device, keys):
    batch = KeyedJaggedTensor(keys, []).to(device)
    nothing = {key: [] for key in keys}
    assert batch.values().dtype == np.int64 and batch.stride() == 0
    assert all(host(tensor.offsets()).tolist() == [0] for tensor in batch.to_dict().values())
    results = [batch.permute(range(len(keys))), batch.index_select([]), batch[:], batch.keep_last(1)]
    results += [
        KeyedJaggedTensor.concat(batch.split([0, len(keys)])),
        KeyedJaggedTensor.concat_batches([batch] * 2),
    ]
    results += [KeyedJaggedTensor.from_jt_dict(batch.to_dict()), batch.index_select([], is_permutation=True)]
    assert all(result.to_lists() == nothing for result in results)
    assert list(batch.batches(4)) == []


@pytest.mark.parametrize(
    ("bags", "dtype"),
    [
        ([[], []], np.int64),
        ([[2**53 + 1], [], [-1]], np.int64),
        ([[2**64 - 1, 1], []], np.uint64),
        ([[np.uint64(2**53 + 1), np.int64(-1)]], np.int64),
        ([np.array([1], np.int32), np.array([]), np.array([2], np.int32)], np.int32),
        ([np.array([2**63 + 1], np.uint64), np.array([2], np.int64)], np.uint64),
        ([(1, 2), range(3)], np.int64),
        ([[0.5, 1]], np.float64),
    ],
)
def test_from_lists_keeps_every_integer(bags, dtype):
    batch = KeyedJaggedTensor.from_lists({"a": bags})
    assert batch.values().dtype == dtype
    assert batch.to_lists() == {"a": [[np.array(x).item() for x in bag] for bag in bags]}


def test_from_lists_reads_object_arrays_by_their_items():
    batch = KeyedJaggedTensor.from_lists({"a": [np.array([1, 2**53 + 1], object)]})
    same(batch.values(), np.array([1, 2**53 + 1]))


def test_dense_weights_in_lists_become_float32_beside_the_values(device):
    rows = JaggedTensor([[1, 2], [3, 4]], lengths=[2]).to(device).values()
    for tensor in (
        JaggedTensor.from_dense([rows[0], rows[1, :1]], [[5, 6], [7]]),
        JaggedTensor.from_dense_lengths(rows, [2, 1], [[5, 6], [7, 8]]),
    ):
        assert tensor.device() == device
        same(tensor.weights(), np.float32([5, 6, 7]))


def test_from_lists_weights():
    batch = KeyedJaggedTensor.from_lists(LISTS, {"b": [[2], [3, 4], [0.5]]})
    same(batch.weights(), np.array([1, 1, 1, 2, 3, 4, 0.5], np.float32))


@pytest.mark.parametrize(
    ("data", "weights", "error", "message"),
    [
        ({"a": [[1]], "b": [[1], [2]]}, None, ValueError, "'a' has 1 and 'b' has 2"),
        ({"a": [1, 2]}, None, TypeError, "key 'a', sample 0 must be a list"),
        ({"a": [[1], None]}, None, TypeError, "sample 1 must be a list"),
        ({"a": [[1], [None]]}, None, TypeError, "sample 1 must be numbers"),
        ({"a": [[1], [[2]]]}, None, TypeError, "sample 1 must be numbers"),
        ({"a": [["x"]]}, None, TypeError, "Vocabulary or Hasher"),
        ({"a": [np.array([5], "M8[D]")]}, None, TypeError, "sample 0 must be numbers"),
        ({"a": 3}, None, TypeError, "list of bags"),
        ({"a": [[2**64]]}, None, OverflowError, "18446744073709551616"),
        ({"a": [[2**63, -1]]}, None, OverflowError, "neither"),
        ({"a": [[2**53 + 1]], "b": [[0.5]]}, None, ValueError, "9007199254740993"),
        ({"a": [[1], [2, 3]]}, {"a": [[1, 1], [1]]}, ValueError, "sample 0 has 1 values but 2 weights"),
        ({"a": [[1]]}, {"b": [[1]]}, ValueError, "key 'b'"),
        ([[1]], None, TypeError, "dict"),
    ],
)
def test_from_lists_refuses(data, weights, error, message):
    with pytest.raises(error, match=message):
        KeyedJaggedTensor.from_lists(data, weights)


def test_building_a_batch_compiles_nothing(tmp_path):
    code = """
        from jagged import KeyedJaggedTensor
        batch = KeyedJaggedTensor.from_lists({"a": [[1, 2]], "b": [[3]]})
        print(KeyedJaggedTensor(["a", "b"], batch.values(), offsets=batch.offsets()).permute([1]).to_lists())
    """
    assert run_python(code, NUMBA_CACHE_DIR=str(tmp_path)).stdout.strip() == "{'b': [[3]]}"
    assert not list(tmp_path.iterdir())


def test_inverse_indices_are_matched_by_name(device):
    inverse = (["c", "b", "a"], on(device, [[5, 5, 5], [0, 0, 0], [1, 0, 1]]))
    batch = KeyedJaggedTensor(
        ["a", "b"],
        on(device, [1, 2, 3, 4]),
        lengths=[1, 2, 1],
        stride_per_key=[2, 1],
        inverse_indices=inverse,
    )
    assert (batch.stride(), batch.length_per_key(), batch.inverse_indices()[0]) == (3, [3, 1], ["a", "b"])
    assert batch.expand().to_lists() == {"a": [[2, 3], [1], [2, 3]], "b": [[4], [4], [4]]}


def test_unwrap(device):
    batch = KeyedJaggedTensor(["a"], on(device, [5, 6], np.int32), lengths=[0, 2])
    for asked, dtype in ((None, np.int32), (np.int64, np.int64), ("uint8", np.uint8)):
        indices, offsets = batch.unwrap(asked)
        same(indices, np.array([5, 6], dtype))
        same(offsets, np.array([0, 0, 2], dtype))
    for value, dtype in ((2**31, np.int64), (-(2**31) - 1, np.int64), (2**64 - 1, np.uint64)):
        with pytest.raises(OverflowError, match=f"key 'a', sample 2 holds {value}"):
            KeyedJaggedTensor(["a"], on(device, [1, value], dtype), lengths=[1, 0, 1]).unwrap(np.int32)
    with pytest.raises(OverflowError, match="offset, 128"):
        KeyedJaggedTensor(["a"], on(device, [1] * 128, np.int8), lengths=[128]).unwrap()
    with pytest.raises(TypeError, match="integer"):
        KeyedJaggedTensor(["a"], on(device, [1], np.float32), lengths=[1]).unwrap()


def test_int32_lengths_of_a_huge_dataset_get_int64_offsets():
    batch = KeyedJaggedTensor(
        ["a"], np.broadcast_to(np.int32(7), 2**31 + 1), lengths=np.int32([2**30, 2**30, 1])
    )
    assert batch.offsets().tolist() == [0, 2**30, 2**31, 2**31 + 1]
    assert batch.index_select([2]).to_lists() == {"a": [[7]]}
    with pytest.raises(OverflowError, match="offset"):
        batch.unwrap()


def test_pickling(device):
    batch, bags = random_batch(np.random.default_rng(0), device, [3, 2], samples=4)
    pooled = KeyedTensor(["a"], [2], on(device, [[1, 2]]))
    again, tensor, pooled = pickle.loads(pickle.dumps((batch, batch["k1"], pooled)))
    assert again.device() == tensor.device() == pooled.device() == device
    assert_holds(again.expand(), expanded_bags(batch, bags))
    assert_holds(tensor, bags[3:])
    same(pooled["a"], np.array([[1, 2]]))


def test_reprs_show_data_and_stay_short(device):
    assert "'a': [[10, 11], [], [12]]," in repr(KeyedJaggedTensor.from_lists(LISTS).to(device))
    large = KeyedJaggedTensor([f"k{k}" for k in range(100)], np.arange(10**6), lengths=[100] * 10**4).to(
        device
    )
    assert len(repr(large)) < 6000 and "999999]]" in repr(large)
    assert "weights=[[0.1]]" in repr(JaggedTensor([1], [0.1], [1]).to(device))
    assert len(repr(KeyedTensor(["a"], [500], np.ones((500, 500))).to(device))) < 400


def test_keyed_tensor(device):
    values = np.arange(12, dtype=np.float32).reshape(2, 6)
    pooled = KeyedTensor(["a", "b", "c"], [1, 3, 2], on(device, values.copy()))
    assert (pooled.length_per_key(), pooled.offset_per_key()) == ([1, 3, 2], [0, 1, 4, 6])
    other = KeyedTensor.from_tensor_list(["d"], [on(device, -values[:, :2])])
    groups = KeyedTensor.regroup_as_dict([pooled, other], [["c", "d", "c"], ["a"], []], ["x", "y", "z"])
    same(groups["x"], np.hstack([values[:, 4:], -values[:, :2], values[:, 4:]]))
    same(groups["y"], values[:, :1])
    assert groups["z"].shape == (2, 0)
    pooled["b"][...] = 0
    values[:, 1:4] = 0
    same(np.asarray(pooled.to("cpu")), values)
    with pytest.raises(KeyError, match="'e'"):
        KeyedTensor.regroup([pooled], [["e"]])
    with pytest.raises(ValueError, match="sums to 5, but values has 6"):
        KeyedTensor(["a"], [5], values)


def test_keyed_tensor_exports_without_a_copy():
    values = np.ones((2, 3), np.float32)
    pooled = KeyedTensor(["a"], [3], values)
    assert np.shares_memory(np.asarray(pooled), values) and np.shares_memory(np.from_dlpack(pooled), values)
    assert not np.shares_memory(np.array(pooled), values)
    assert np.asarray(KeyedTensor(["a"], [3], values.astype(ml_dtypes.bfloat16))).dtype == ml_dtypes.bfloat16
    with pytest.raises(TypeError, match=r"\.to\('cpu'\)"):
        np.asarray(pooled.to("cuda"))


def test_jagged_tensor_to_and_from_dense(device):
    bags = [on(device, bag, np.int64) for bag in ([1, 2, 3], [], [4])]
    tensor = JaggedTensor.from_dense(bags, [bag * 2 for bag in bags])
    assert [host(bag).tolist() for bag in tensor.to_dense()] == [[1, 2, 3], [], [4]]
    assert [host(bag).tolist() for bag in tensor.to_dense_weights()] == [[2, 4, 6], [], [8]]
    same(tensor.to_padded_dense(2, -1), np.array([[1, 2], [-1, -1], [4, -1]]))
    again = JaggedTensor.from_dense_lengths(
        tensor.to_padded_dense(), [2, 0, 1], tensor.to_padded_dense_weights()
    )
    assert (again.to_lists(), host(again.weights()).tolist()) == ([[1, 2], [], [4]], [2, 4, 8])
    assert tensor.index_select([2, 0]).to_lists() == [[4], [1, 2, 3]]
    with pytest.raises(ValueError, match="length"):
        JaggedTensor.from_dense_lengths(on(device, [[1, 2]]), on(device, [3])).to_lists()
