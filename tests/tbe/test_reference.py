"""The oracle itself, against numbers worked by hand and finite differences."""

import numpy as np
import pytest
from table_support import SMALL, flat, output_width, random_ids, random_weights

from optim import Adam
from tbe import Table, reference


@pytest.mark.parametrize(
    ("options", "bags", "weights", "expected"),
    [
        ({}, [[1, 2], [], [3, 3]], None, [[6, 8], [0, 0], [12, 14]]),
        ({"pooling": "mean"}, [[1, 2]], [[1, 3]], [[7, 9]]),
        ({"pooling": "mean", "padding_idx": 0}, [[1, 0, 9], [0, -1]], None, [[2, 3], [0, 0]]),
        ({"pooling": "max"}, [[1, 3, 2], []], None, [[6, 7], [0, 0]]),
    ],
)
def test_lookups(options, bags, weights, expected):
    tables = [Table("f", 4, 2, **options)]
    assert (
        reference.lookup(tables, {"f": SMALL}, {"f": bags}, weights and {"f": weights}).tolist() == expected
    )


def test_each_feature_pools_in_its_own_way_or_not_at_all():
    tables, batch = [Table("f", 4, 2, features={"x": "mean", "y": "sum"})], {"x": [[1, 2]], "y": [[1, 2]]}
    assert reference.lookup(tables, {"f": SMALL}, batch).tolist() == [[3, 4, 6, 8]]
    assert reference.scores(tables, {"f": SMALL}, batch, {"y": np.array([[1, -2]])}) == {"y": [[-4, -6]]}
    rows = reference.unpooled_lookup(tables, {"f": SMALL}, batch, {"x": [[1, 2]]}, features=["x"])
    assert {key: block.tolist() for key, block in rows.items()} == {"x": [[2, 3], [8, 10]]}


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_gradients_are_the_derivatives_of_the_lookup(pooling):
    rng = np.random.default_rng(0)
    tables = [
        Table("a", 5, 3, features=["x", "y"], pooling=pooling, padding_idx=2),
        Table("b", 6, 2, features=["y"], pooling=pooling),
    ]
    weights = {
        table.name: rng.standard_normal((table.num_embeddings, table.embedding_dim)) for table in tables
    }
    ids, grad = random_ids(rng, tables, 4), rng.standard_normal((4, output_width(tables)))
    scales = None if pooling == "max" else random_weights(rng, ids)

    def slope(values, index):
        before = np.vdot(reference.lookup(tables, weights, ids, scales), grad)
        values[index] += 1e-6
        return (np.vdot(reference.lookup(tables, weights, ids, scales), grad) - before) / 1e-6

    for name, rows in reference.gradients(tables, weights, ids, grad, scales).items():
        for row, column in np.ndindex(weights[name].shape):
            expected = rows[row][column] if row in rows else 0
            assert slope(weights[name], (row, column)) == pytest.approx(expected, abs=1e-4)
    if scales:
        expected = flat(reference.sample_weight_gradients(tables, weights, ids, grad))
        slopes = [slope(bag, i) for bags in scales.values() for bag in bags for i in range(len(bag))]
        assert slopes == pytest.approx(expected, abs=1e-4)


def test_pairs_copy_no_gradient_and_each_table_has_its_own_t():
    tables = [Table("a", 4, 2), Table("b", 4, 2)]
    weights = {name: np.zeros((4, 2)) for name in "ab"}
    states = {name: {"m": np.zeros((4, 2)), "v": np.zeros((4, 2))} for name in "ab"}
    grads = {name: np.array([[1.0, -2.0]]) for name in "ab"}
    runs = reference.group_by_row(tables, weights, {"a": [[3, 3]], "b": [[3, 3]]}, grads)
    assert all(pair.grad is grads[table] for (table, _), run in runs.items() for pair in run)

    reference.step_runs(dict.fromkeys("ab", Adam(lr=1.0)), {"a": 1, "b": 2}, weights, states, runs)
    second = (0.1 / (1 - 0.9**2)) / np.sqrt(0.001 / (1 - 0.999**2))
    np.testing.assert_allclose(weights["a"][3], [-1, 1], rtol=1e-6)
    np.testing.assert_allclose(weights["b"][3], [-second, second], rtol=1e-6)
