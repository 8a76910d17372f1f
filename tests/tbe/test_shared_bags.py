"""Batches with inverse indices: each stored bag is pooled once, and the results are the expanded batch's."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import host, on
from table_support import (
    assert_close,
    check_gradients,
    check_lookup,
    check_update,
    flat,
    keyed,
    normal,
    ones,
    output_width,
    random_table,
    random_weights,
    small_bags,
    snapshot,
    weights_of,
)

from jagged import KeyedJaggedTensor
from optim import Adam
from tbe import EmbeddingBagCollection, EmbeddingCollection, Table, reference


def shared(device, stored, inverse, weights=None):
    return KeyedJaggedTensor(
        list(stored),
        on(device, flat(stored), np.int64),
        weights=weights and on(device, flat(weights), np.float32),
        lengths=on(device, [len(bag) for bags in stored.values() for bag in bags], np.int64),
        stride_per_key=[len(bags) for bags in stored.values()],
        inverse_indices=on(device, [inverse[key] for key in stored], np.int64),
    )


def expanded(stored, inverse):
    return stored and {key: [bags[i] for i in inverse[key]] for key, bags in stored.items()}


def draw(rng, samples):
    """Some stored bags are unused, some empty; ids 9 and -1 are bad, and 2 may be padding."""
    stored = {
        key: [rng.integers(-1, 10, rng.integers(5)).tolist() for _ in range(count)]
        for key, count in {"b": 2, "unread": 1, "a": samples + 1}.items()
    }
    return stored, {key: rng.integers(len(bags), size=samples).tolist() for key, bags in stored.items()}


def two_tables(pooling="sum", **options):
    return [
        random_table("x", 9, 4, features=["a", "b"], pooling=pooling, padding_idx=2, **options),
        random_table("y", 7, 2, features=["b"], **options),
    ]


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32), weighted=st.booleans(), on_host=st.booleans())
def test_every_call_matches_the_reference_on_the_expanded_bags(device, pooling, seed, weighted, on_host):
    rng, tables = np.random.default_rng(seed), two_tables(pooling)
    bags = EmbeddingBagCollection(tables, optimizer=Adam(eps=0.1), bounds_check="ignore", device=device)
    stored, inverse = draw(rng, 4)
    weights = random_weights(rng, stored) if weighted and pooling != "max" else None
    batch = shared("cpu" if on_host else device, stored, inverse, weights)
    ids, full_weights = expanded(stored, inverse), expanded(weights, inverse)
    grad = normal(rng, 4, output_width(tables))

    check_lookup(bags, batch, ids, full_weights)
    bad = sum(
        not 0 <= i < t.num_embeddings for t in tables for f in t.features for bag in ids[f] for i in bag
    )
    assert bags.bounds_errors() == bad
    if weights:
        by_sample = reference.sample_weight_gradients(tables, weights_of(bags), ids, grad)
        sums = {key: [np.zeros(len(bag)) for bag in own] for key, own in stored.items()}
        for key, choices in inverse.items():
            for choice, products in zip(choices, by_sample[key]):
                sums[key][choice] += products
        assert_close(bags.sample_weight_gradients(batch, on(device, grad)), flat(sums))
    check_gradients(bags, device, batch, ids, grad, full_weights)
    before = bags.bounds_errors()
    check_update(bags, device, batch, ids, grad, full_weights, max_gradient=0.5)  # each sample's is clamped
    assert bags.bounds_errors() == before + bad


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_outputs_have_the_expanded_batchs_bits_and_gradients_sum_in_float32(device, dtype):
    table = random_table("f", 9, 4, dtype=dtype, pooling="mean")
    bags = EmbeddingBagCollection([table], output_dtype=dtype, device=device)
    stored, inverse = {"f": [[1, 5, 8], [3]]}, {"f": [0, 1, 0, 0]}
    batch, ids = shared(device, stored, inverse), expanded(stored, inverse)
    out = host(bags(batch).values())
    assert out.dtype.name == dtype and out.tobytes() == host(bags(keyed(device, ids)).values()).tobytes()
    check_gradients(bags, device, batch, ids, normal(np.random.default_rng(0), 4, 4).astype(out.dtype))


def test_an_unused_bag_takes_no_part(device):
    bags = small_bags(device, optimizer=Adam(weight_decay=0.5))
    batch = shared(device, {"f": [[99, 3], [1]]}, {"f": [1, 1]})
    assert host(bags(batch).values()).tolist() == [[2, 3], [2, 3]]
    assert host(bags.gradients(batch, ones(device, 2, 2))["f"].rows).tolist() == [1]
    bags.update(batch, ones(device, 2, 2))
    assert host(bags.weights("f"))[3].tolist() == [6, 7]


def test_a_bad_id_is_blamed_on_the_first_sample_that_has_it(device):
    bags, batch = small_bags(device), shared(device, {"f": [[77], [0, 99], [1]]}, {"f": [2, 2, 1, 1]})
    before = snapshot(bags)
    for call in (bags, lambda batch: bags.update(batch, ones(device, 4, 2))):
        with pytest.raises(IndexError, match="feature 'f', sample 2: id 99 is outside"):
            call(batch)
    assert snapshot(bags) == before


def test_some_features_and_no_samples(device):
    bags = EmbeddingBagCollection(two_tables(), bounds_check="ignore", device=device)
    stored, inverse = draw(np.random.default_rng(1), 3)
    batch, full = shared(device, stored, inverse), keyed(device, expanded(stored, inverse))
    assert_close(bags(batch, features=["a"]).values(), host(bags(full)["a"]), 0)
    grad = {"b@y": on(device, normal(np.random.default_rng(0), 3, 2))}
    assert_close(bags.gradients(batch, grad)["y"].values, host(bags.gradients(full, grad)["y"].values))
    before, empty = weights_of(bags), shared(device, stored, {key: [] for key in stored})
    bags.update(empty, bags(empty))
    np.testing.assert_equal(weights_of(bags), before)


def test_bits_do_not_depend_on_the_threads(threads):
    (stored, inverse), results = draw(np.random.default_rng(0), 300), []
    for count in (1, 5):
        threads(count)
        bags = EmbeddingBagCollection(two_tables(), optimizer=Adam(), bounds_check="ignore")
        batch = shared("cpu", stored, inverse)
        bags.update(batch, bags(batch))
        results.append(snapshot(bags))
    assert results[0] == results[1]


def test_ids_are_never_expanded_for_pooling_and_the_limit_comes_first_otherwise():
    ids, samples, tables = 2**16, 2**15, [Table("f", 2, 2, init=np.ones((2, 2)))]
    batch = shared("cpu", {"f": [[0] * ids]}, {"f": [0] * samples})
    bags, sequences = EmbeddingBagCollection(tables), EmbeddingCollection(tables)
    out = bags(batch).values()
    assert out.shape == (samples, 2) and (out == ids).all()
    assert bags.gradients(batch, np.ones_like(out))["f"].values.tolist() == [[ids * samples] * 2]
    tracemalloc.start()
    try:
        bags.gradients(batch, bags(batch))
        with pytest.raises(ValueError, match="limit"):
            sequences(batch)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
