import numpy as np
import pytest
from support import host, on
from table_support import (
    SMALL,
    assert_close,
    check_lookup,
    check_step,
    keyed,
    normal,
    ones,
    pooled,
    random_ids,
    random_table,
    random_weights,
    small_bags,
    snapshot,
    weights_of,
)

from jagged import KeyedJaggedTensor, KeyedTensor
from optim import Adam
from tbe import EmbeddingBagCollection, Table, reference

POOLINGS = pytest.mark.parametrize("pooling", ["sum", "mean", "max"])


@pytest.mark.parametrize(
    ("options", "bags", "weights", "expected"),
    [
        ({"pooling": "mean"}, [[1], [], [2], []], None, [[2, 3], [0, 0], [4, 5], [0, 0]]),
        ({}, [[], [], [], [1], []], None, [[0, 0], [0, 0], [0, 0], [2, 3], [0, 0]]),
        ({"pooling": "mean", "padding_idx": 0}, [[1, 0, 0], [0, 0]], None, [[2, 3], [0, 0]]),
        ({"pooling": "max", "padding_idx": 3}, [[3, 1], [3]], None, [[2, 3], [0, 0]]),
        ({"pooling": "mean"}, [[1, 2]], [[1, 3]], [[7, 9]]),
        ({"pooling": "mean"}, [[1, 2]], [[1, -1]], [[-1, -1]]),
        ({"pooling": "max", "init": [[-1, -5], [-3, -2]]}, [[0, 1], []], None, [[-1, -2], [0, 0]]),
    ],
)
def test_small_examples(device, options, bags, weights, expected):
    batch = keyed(device, {"f": bags}, weights and {"f": weights})
    assert pooled(small_bags(device, **options), batch).tolist() == expected


@POOLINGS
def test_an_empty_bag_pools_to_zeros_and_trains_nothing(device, pooling):
    bags, batch = small_bags(device, pooling=pooling), keyed(device, {"f": [[]]})
    assert pooled(bags, batch).tolist() == [[0, 0]]
    before = snapshot(bags)
    bags.update(batch, ones(device, 1, 2))
    assert snapshot(bags) == {**before, "step": 1}


@pytest.mark.parametrize("made_on_host", [False, True])
def test_an_empty_batch_works_everywhere(device, made_on_host):
    bags = EmbeddingBagCollection(
        [random_table("a", 4, 3), random_table("b", 4, 8)], optimizer=Adam(), device=device
    )
    nothing = {"a": [], "b": []}
    batch, grad = keyed("cpu" if made_on_host else device, nothing, nothing), ones(device, 0, 11)
    before = snapshot(bags)
    assert bags(batch).values().shape == (0, 11)
    assert bags.sample_weight_gradients(batch, grad).shape == (0,)
    gradients = bags.gradients(batch, grad)
    assert gradients["b"].rows.shape == (0,) and gradients["b"].values.shape == (0, 8)
    bags.update(batch, grad)
    bags.apply(gradients)
    assert snapshot(bags) == {**before, "step": 2}


def test_features_are_matched_by_name_and_come_out_in_declared_order(device):
    tables = [random_table("t", 9, 3, features=["z", "a"]), random_table("m", 5, 8)]
    bags = EmbeddingBagCollection(tables, device=device)
    ids = {"m": [[4], [0, 1]], "extra": [[-7, 10**12], [99]], "a": [[8], []], "z": [[1, 2], [3]]}
    out = bags(keyed(device, ids))
    assert isinstance(out, KeyedTensor)
    assert list(out.keys()) == ["z", "a", "m"] and list(out.length_per_key()) == [3, 3, 8]
    assert_close(out["a"], [weights_of(bags)["t"][8], [0, 0, 0]])
    check_step(bags, device, ids)


def test_batches_may_differ_in_keys_order_and_size(device):
    rng, tables = np.random.default_rng(0), [random_table("a", 9, 3), random_table("b", 9, 3)]
    bags = EmbeddingBagCollection(tables, device=device)
    for samples, keys in [(2, "ab"), (2, "ba"), (3, "ba"), (3, "xba"), (1, "ab")]:
        check_step(bags, device, random_ids(rng, [Table(key, 9, 3) for key in keys], samples))


def test_the_last_of_two_equal_keys_wins(device):
    batch = KeyedJaggedTensor(["f", "f"], on(device, [1, 2]), lengths=on(device, [1, 1]))
    assert pooled(small_bags(device), batch).tolist() == [[4, 5]]


def test_a_missing_feature_is_named(device):
    with pytest.raises((KeyError, ValueError), match="clicked"):
        small_bags(device, features=["clicked"])(keyed(device, {"f": [[1]]}))


def test_a_feature_that_feeds_two_tables_has_two_outputs_and_trains_both(device):
    tables = [random_table("t1", 4, 3, features=["f", "g"]), random_table("t2", 4, 8, features=["f"])]
    bags, ids = EmbeddingBagCollection(tables, device=device), {"f": [[1, 2], [3]], "g": [[0], [1]]}
    assert list(bags(keyed(device, ids)).keys()) == ["f@t1", "g", "f@t2"]
    check_step(bags, device, ids)


def test_each_lookup_returns_its_own_memory(device):
    bags = small_bags(device)
    first = bags(keyed(device, {"f": [[1]]}))
    bags(keyed(device, {"f": [[2]]})).values()[:] = -1
    assert host(first.values()).tolist() == [[2, 3]]
    np.testing.assert_array_equal(host(bags.weights("f")), SMALL)


def test_max_pooling_refuses_per_sample_weights(device):
    bags, batch = small_bags(device, pooling="max"), keyed(device, {"f": [[1]]}, {"f": [[2.0]]})
    with pytest.raises(ValueError, match="max"):
        bags(batch)
    with pytest.raises(ValueError, match="max"):
        bags.update(batch, ones(device, 1, 2))


@POOLINGS
def test_nan_and_infinity_reach_their_own_bags_alone(device, pooling):
    bags = small_bags(
        device, pooling=pooling, init=[[np.nan, np.inf], [1, 2], [3, -np.inf]], bounds_check="ignore"
    )
    ids = {"f": [[0, 1], [1, 0], [1, 7], [2], []]}
    check_lookup(bags, keyed(device, ids), ids)


def test_a_padding_row_is_never_read(device):
    bags = small_bags(device, padding_idx=0)
    bags.weights("f")[0] = np.nan
    assert pooled(bags, keyed(device, {"f": [[0, 1]]}, {"f": [[np.nan, 2]]})).tolist() == [[4, 6]]


@POOLINGS
def test_long_bags(device, pooling):
    rng = np.random.default_rng(0)
    ids = {"f": [rng.integers(50, size=length).tolist() for length in (1, 2, 3, 4, 5, 7, 8, 9, 31, 33, 70)]}
    bags = EmbeddingBagCollection([random_table("f", 50, 8, pooling=pooling)], device=device)
    check_lookup(bags, keyed(device, ids), ids)


@pytest.mark.parametrize("weighted", [False, True])
def test_inverse_indices_give_the_results_of_the_full_batch(device, weighted):
    rng = np.random.default_rng(0)
    tables = [random_table("t", 9, 3, features=["a", "b"], pooling="mean"), random_table("c", 9, 8)]
    ids = {"c": [[1, 2], [], [8]], "a": [[3, 3, 4]], "b": [[3], [5, 6], [7]]}  # no sample uses [7]
    inverse = {"b": [1, 0, 0, 1], "c": [2, 0, 1, 0], "a": [0, 0, 0, 0]}
    weights = random_weights(rng, ids) if weighted else None

    def expanded(lists):
        return lists and {key: [lists[key][i] for i in inverse[key]] for key in lists}

    flat_batch = keyed(device, {"all": [bag for bags in ids.values() for bag in bags]})
    scales = weights and on(device, [x for bags in weights.values() for bag in bags for x in bag], np.float32)
    batch = KeyedJaggedTensor(
        list(ids),
        flat_batch.values(),
        weights=scales,
        offsets=flat_batch.offsets(),
        stride_per_key=[3, 1, 3],
        inverse_indices=(list(inverse), on(device, list(inverse.values()))),
    )
    bags, twin = (
        EmbeddingBagCollection(tables, optimizer=Adam(weight_decay=1), device=device) for _ in range(2)
    )
    grad, full = normal(rng, 4, 14), keyed(device, expanded(ids), expanded(weights))
    check_lookup(bags, batch, expanded(ids), expanded(weights))
    if weighted:
        by_sample = reference.sample_weight_gradients(tables, weights_of(bags), expanded(ids), grad)
        expected = {key: [np.zeros(len(bag)) for bag in lists] for key, lists in ids.items()}
        for key, choices in inverse.items():
            for sample, choice in enumerate(choices):
                expected[key][choice] += by_sample[key][sample]
        joined = np.concatenate([bag for lists in expected.values() for bag in lists])
        assert_close(bags.sample_weight_gradients(batch, on(device, grad)), joined)
    bags.update(batch, on(device, grad), max_gradient=0.7)
    twin.update(full, on(device, grad), max_gradient=0.7)
    for name in ("t", "c"):
        assert_close(bags.weights(name), host(twin.weights(name)))
        assert_close(bags.state(name)["m"], host(twin.state(name)["m"]))


def test_unequal_batch_sizes_need_inverse_indices(device):
    bags = EmbeddingBagCollection([random_table("a", 4, 3), random_table("b", 4, 3)], device=device)
    batch = KeyedJaggedTensor(
        ["a", "b"], on(device, [0, 1, 2]), lengths=on(device, [1, 1, 1]), stride_per_key=[2, 1]
    )
    with pytest.raises(ValueError, match="inverse_indices"):
        bags(batch)


@pytest.mark.parametrize(
    ("dims", "dtype"), [((32, 288), "float32"), ((32, 288), "bfloat16"), ((32, 287), "float32")]
)
def test_outputs_too_large_for_the_cache_hold_the_same_rows(dims, dtype):
    """Such outputs are stored around the cache, if all their rows are whole lines."""
    tables = [random_table(key, 50, dim) for key, dim in zip("ab", dims)]
    bags = EmbeddingBagCollection(tables, output_dtype=dtype)
    ids = np.random.default_rng(0).integers(0, 50, (2, 14_000))
    out = bags(KeyedJaggedTensor(["a", "b"], ids.ravel(), lengths=np.ones(ids.size, int))).values()
    assert out.nbytes > 8 << 20
    expected = np.hstack([bags.weights(key)[rows] for key, rows in zip("ab", ids)])
    assert np.array_equal(out, expected.astype(out.dtype))
