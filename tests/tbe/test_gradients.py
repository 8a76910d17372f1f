"""`gradients`, `apply` and `sample_weight_gradients`."""

import numpy as np
import pytest
from support import host, on
from table_support import (
    SMALL,
    assert_close,
    flat,
    keyed,
    normal,
    ones,
    output_width,
    pooled,
    random_ids,
    random_table,
    random_weights,
    small_bags,
    snapshot,
    weights_of,
)

from optim import SGD, Adagrad, SparseGradient
from tbe import EmbeddingBagCollection, Table, reference


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_row_gradients_match_finite_differences(device, pooling):
    rng, ids = np.random.default_rng(0), {"a": [[0, 1, 1], [3]], "b": [[2, 3, 0], []]}
    # Whole numbers apart, so that a step of a quarter changes no winner.
    init = np.float32(rng.permutation(12).reshape(4, 3))
    table = Table("t", 4, 3, features=["a", "b"], pooling=pooling, padding_idx=2, init=init)
    bags = EmbeddingBagCollection([table], device=device)
    batch, grad = (
        keyed(device, ids, None if pooling == "max" else random_weights(rng, ids)),
        normal(rng, 2, 6),
    )
    gradient, dense = bags.gradients(batch, on(device, grad))["t"], np.zeros((4, 3))
    dense[host(gradient.rows)] = host(gradient.values)
    before = pooled(bags, batch)
    for index in np.ndindex(4, 3):
        bags.weights("t")[index] += 0.25
        assert np.vdot(pooled(bags, batch) - before, grad) / 0.25 == pytest.approx(dense[index], abs=1e-4)
        bags.weights("t")[index] -= 0.25


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_sample_weight_gradients_match_finite_differences(device, pooling):
    rng, ids = np.random.default_rng(0), {"f": [[0, 1, 1, 2], [], [3]]}
    bags = EmbeddingBagCollection([random_table("f", 4, 3, pooling=pooling, padding_idx=2)], device=device)
    weights, grad = random_weights(rng, ids), normal(rng, 3, 3)
    actual = bags.sample_weight_gradients(keyed(device, ids, weights), on(device, grad))
    losses = [np.vdot(pooled(bags, keyed(device, ids, weights)), grad)]
    for bag in weights["f"]:
        for i in range(len(bag)):
            bag[i] += 1
            losses.append(np.vdot(pooled(bags, keyed(device, ids, weights)), grad))
    assert_close(actual, np.diff(losses))


@pytest.mark.parametrize("made_on_host", [False, True])
def test_sample_weight_gradients_of_shared_frozen_and_unused_features(device, made_on_host):
    rng = np.random.default_rng(0)
    tables = [
        random_table("s", 5, 3, features=["a", "b"], pooling="mean"),
        random_table("t", 9, 20, features=["a"], trainable=False),
        random_table("u", 9, 20, features=["a"], dtype="float16"),
    ]
    ids = random_ids(rng, [Table(key, 9, 1) for key in ("b", "unused", "a")], 3)
    bags = EmbeddingBagCollection(tables, bounds_check="ignore", device=device)
    batch = keyed("cpu" if made_on_host else device, ids, random_weights(rng, ids))
    grad = normal(rng, 3, output_width(tables))
    expected = flat(reference.sample_weight_gradients(tables, weights_of(bags), ids, grad))
    assert_close(bags.sample_weight_gradients(batch, on(device, grad)), expected)


def test_micro_batches_accumulate_into_one_step(device):
    bags = small_bags(device, optimizer=Adagrad(lr=0.1))
    first, second = (bags.gradients(keyed(device, {"f": [bag]}), ones(device, 1, 2)) for bag in ([3, 1], [1]))
    bags.apply(first + second)
    assert bags.step == 1
    assert host(bags.state("f")["sum"])[:, 0].tolist() == [0, 4, 0, 1]
    assert_close(bags.weights("f"), SMALL - [[0], [0.1], [0], [0.1]], 1e-6)


def test_gradients_scale_and_outlive_later_calls(device):
    bags = small_bags(device)
    gradients = bags.gradients(keyed(device, {"f": [[3, 1, 3]]}), ones(device, 1, 2))
    bags.gradients(keyed(device, {"f": [[0, 2, 2]]}), ones(device, 1, 2))
    for scaled in (gradients * 0.5, 0.5 * gradients, np.float32(0.5) * gradients):
        assert host(scaled["f"].rows).tolist() == [1, 3]
        assert host(scaled["f"].values).tolist() == [[0.5, 0.5], [1, 1]]
    assert host(gradients["f"].values).tolist() == [[1, 1], [2, 2]]


def test_apply_takes_a_plain_dict_of_some_tables(device):
    bags = EmbeddingBagCollection(
        [Table(name, 4, 2, init=SMALL) for name in "ab"], optimizer=SGD(), device=device
    )
    bags.apply({"b": SparseGradient(on(device, [2]), on(device, [[100, 200]], np.float32))})
    bags.apply({})
    assert bags.step == 2
    assert_close(bags.weights("a"), SMALL)
    assert_close(bags.weights("b"), [[0, 1], [2, 3], [3, 3], [6, 7]])


@pytest.mark.parametrize(
    ("name", "row", "dim", "error"),
    [
        ("b", 4, 2, IndexError),
        ("b", -1, 2, IndexError),
        ("b", 0, 3, ValueError),
        ("c", 0, 2, (KeyError, ValueError)),
    ],
)
def test_a_bad_gradient_for_one_table_leaves_all_as_they_were(device, name, row, dim, error):
    bags = EmbeddingBagCollection([Table(name, 4, 2) for name in "ab"], device=device)
    before = snapshot(bags)
    with pytest.raises(error, match=f"'{name}'"):
        bags.apply(
            {
                "a": SparseGradient(on(device, [0]), ones(device, 1, 2)),
                name: SparseGradient(on(device, [row]), ones(device, 1, dim)),
            }
        )
    assert snapshot(bags) == before
