"""float16 and bfloat16 tables, outputs and gradients."""

import numpy as np
import pytest
from support import host, on
from table_support import check_lookup, check_update, keyed, normal, pooled, random_table, snapshot

from jagged.backend.dtypes import dtype_named
from optim import SGD, Adam
from tbe import EmbeddingBagCollection, Table

SPACING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}  # between 1 and 2

pytestmark = pytest.mark.parametrize("dtype", SPACING)


def filled(device, dtype, value, rows, names="f", **options):
    tables = [
        Table(name, rows, 20, dtype=dtype, init=np.full((rows, 20), value, np.float32)) for name in names
    ]
    return EmbeddingBagCollection(tables, optimizer=SGD(lr=1.0), device=device, **{"seed": 0, **options})


def add(bags, device, amount):
    """Add `amount` to every element, and return the first table."""
    ids = {table.name: [list(range(table.num_embeddings))] for table in bags.tables}
    bags.update(keyed(device, ids), on(device, np.full((1, 20 * len(ids)), -amount, np.float32)))
    return host(bags.weights("f")).astype(np.float64)


def test_16_bit_tables_train_with_float32_state(device, dtype):
    rng, ids = np.random.default_rng(0), {"f": [[0, 3, 3], [], [1, 3]]}
    table = random_table("f", 5, 20, dtype=dtype, pooling="mean")
    bags = EmbeddingBagCollection([table], optimizer=Adam(lr=0.2), device=device)
    assert bags.weights("f").dtype == dtype_named(dtype)
    assert all(array.dtype == np.float32 for array in bags.state("f").values())
    for _ in range(2):
        check_lookup(bags, keyed(device, ids), ids)
        check_update(bags, device, keyed(device, ids), ids, normal(rng, 3, 20), tolerance=SPACING[dtype])


def test_outputs_are_summed_in_float32_and_rounded_once(device, dtype):
    rng, tables = (
        np.random.default_rng(0),
        [random_table("f", 30, 20, pooling="mean"), random_table("g", 30, 3)],
    )
    batch = keyed(device, {key: [rng.integers(30, size=n).tolist() for n in (40, 0, 3)] for key in "fg"})
    out = pooled(EmbeddingBagCollection(tables, output_dtype=dtype, device=device), batch)
    exact = pooled(EmbeddingBagCollection(tables, device=device), batch)
    assert out.dtype == dtype_named(dtype)
    assert out.tobytes() == exact.astype(out.dtype).tobytes()


def test_16_bit_gradients_give_the_same_bits_as_their_float32_values(device, dtype):
    grad = normal(np.random.default_rng(0), 2, 23).astype(dtype_named(dtype))
    batch = keyed(device, {"f": [[0, 1], [1]], "g": [[2], [2]]}, {"f": [[1, 2], [3]], "g": [[4], [5]]})
    results = []
    for array in (grad, grad.astype(np.float32)):
        bags = EmbeddingBagCollection([random_table("g", 3, 3), random_table("f", 3, 20)], device=device)
        of_weights = host(bags.sample_weight_gradients(batch, on(device, array)))
        bags.update(batch, on(device, array))
        results.append((snapshot(bags), of_weights))
    assert results[0][0] == results[1][0]
    np.testing.assert_allclose(results[0][1], results[1][1], atol=1e-5)


def test_a_hot_row_loses_no_gradient(device, dtype):
    bags = EmbeddingBagCollection(
        [Table("f", 2, 1, dtype=dtype, init="zeros")], optimizer=SGD(lr=1.0), device=device
    )
    bags.update(keyed(device, {"f": [[1] * 64] * 64}), on(device, np.ones((64, 1), dtype_named(dtype))))
    assert host(bags.weights("f")).astype(np.float32).tolist() == [[0], [-4096]]


def test_many_tiny_steps_add_up(dtype):
    bags = filled("cpu", dtype, 1, rows=50)
    for _ in range(1000):
        weight = add(bags, "cpu", -1e-4)
    assert weight.mean() == pytest.approx(0.9, abs=0.003)


@pytest.mark.parametrize(("start", "fraction"), [(1, 0.25), (-1.5, -0.7), (0, 0.3), (0, -0.6)])
def test_stochastic_rounding_picks_a_neighbour_without_bias(device, dtype, start, fraction):
    spacing = SPACING[dtype] if start else 2.0**-24 if dtype == "float16" else 2.0**-133  # of subnormals
    bags = filled(device, dtype, start, rows=2000 if device == "cpu" else 30)
    moved = (add(bags, device, fraction * spacing) - start) / spacing
    assert set(moved.ravel()) == {0, np.sign(fraction)}
    assert moved.mean() == pytest.approx(fraction, abs=2 / moved.size**0.5)  # four standard deviations


def test_rounding_is_independent_across_seeds_tables_steps_rows_and_columns(dtype):
    def coins(bags):
        for name in "fg":
            bags.weights(name)[:] = 1
        add(bags, "cpu", SPACING[dtype] / 2)
        return [bags.weights(name).astype(np.float32) > 1 for name in "fg"]

    bags = filled("cpu", dtype, 1, 2000, "fg")
    first, other_table = coins(bags)
    others = [other_table, coins(bags)[0], coins(filled("cpu", dtype, 1, 2000, "fg", seed=1))[0]]
    others += [np.roll(first, shift, axis) for axis in (0, 1) for shift in (1, 2, 4, 8)]
    for other in others:
        assert (first == other).mean() == pytest.approx(0.5, abs=0.015)
    np.testing.assert_allclose(first.mean(axis=0), 0.5, atol=0.05)


def test_rounding_repeats_for_a_seed_on_both_devices(device, dtype):
    results = [add(filled(place, dtype, 1, 6), place, SPACING[dtype] / 2) for place in (device, "cpu")]
    np.testing.assert_array_equal(*results)


def test_rounding_is_the_same_fused_and_in_two_halves(device, dtype):
    fused, halves = (filled(device, dtype, 1, 4) for _ in range(2))
    batch, grad = keyed(device, {"f": [[3, 1]]}), on(device, normal(np.random.default_rng(0), 1, 20))
    fused.update(batch, grad)
    halves.apply(halves.gradients(batch, grad))
    assert snapshot(fused) == snapshot(halves)


def test_stochastic_rounding_leaves_exact_values_alone(device, dtype):
    largest = 65504 if dtype == "float16" else float.fromhex("0x1.fep127")
    values = np.resize([0, 1, -1.5, 2.0**-24, 2.0**-14, largest, -largest, np.inf, -np.inf, np.nan], (4, 20))
    np.testing.assert_array_equal(add(filled(device, dtype, values, 4), device, 0.0), values)


@pytest.mark.parametrize(("fraction", "steps"), [(0.4, 0), (0.5, 0), (0.6, 1), (1.5, 2)])
def test_without_stochastic_rounding_the_nearest_even_value_wins(device, dtype, fraction, steps):
    bags = filled(device, dtype, 1, 2, stochastic_rounding=False)
    assert (add(bags, device, fraction * SPACING[dtype]) == 1 + steps * SPACING[dtype]).all()
