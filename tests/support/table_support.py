"""Builds tables and batches from plain lists, and checks a collection against `tbe.reference`."""

import zlib

import numpy as np
from support import host, on

from jagged import KeyedJaggedTensor
from optim import SGD
from tbe import EmbeddingBagCollection, Table, reference

SMALL = np.arange(8, dtype=np.float32).reshape(4, 2)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def random_table(name, rows, dim, **options):
    return Table(
        name, rows, dim, init=normal(np.random.default_rng(zlib.crc32(name.encode())), rows, dim), **options
    )


def small_bags(device, *, optimizer=None, bounds_check="raise", init=SMALL, **options):
    """One table, "f", that holds [[0, 1], [2, 3], [4, 5], [6, 7]]."""
    table = Table("f", *np.shape(init), init=np.array(init, np.float32), **options)
    return EmbeddingBagCollection(
        [table], optimizer=optimizer or SGD(), bounds_check=bounds_check, device=device
    )


def random_ids(rng, tables, samples, longest=4):
    rows = {}
    for table in tables:
        for feature in table.features:
            rows[feature] = min(rows.get(feature, table.num_embeddings), table.num_embeddings)
    return {
        feature: [rng.integers(limit, size=rng.integers(longest + 1)).tolist() for _ in range(samples)]
        for feature, limit in rows.items()
    }


def random_weights(rng, ids):
    return {feature: [normal(rng, len(bag)).tolist() for bag in bags] for feature, bags in ids.items()}


def flat(lists):
    return [value for bags in lists.values() for bag in bags for value in bag]


def keyed(device, ids, weights=None, index_dtype=np.int64, offset_dtype=np.int64):
    """`{feature: bags}` as a batch whose arrays were made on `device`."""
    offsets = np.cumsum([0, *(len(bag) for bags in ids.values() for bag in bags)])
    return KeyedJaggedTensor(
        list(ids),
        on(device, flat(ids), index_dtype),
        weights=weights and on(device, flat(weights), np.float32),
        offsets=on(device, offsets, offset_dtype),
    )


def ones(device, *shape):
    return on(device, np.ones(shape, np.float32))


def output_width(tables):
    return sum(table.embedding_dim * len(table.features) for table in tables)


def pooled(bags, batch):
    return host(bags(batch).values())


def weights_of(bags):
    return {table.name: host(bags.weights(table.name)).astype(np.float64) for table in bags.tables}


def state_of(bags, name):
    return {key: host(array).copy() for key, array in bags.state(name).items()}


def snapshot(bags):
    """Every bit that a step can change."""
    bits = {"step": bags.step}
    for table in bags.tables:
        for key, array in {"weights": bags.weights(table.name), **bags.state(table.name)}.items():
            bits[table.name, key] = host(array).tobytes()
    return bits


def assert_close(actual, expected, tolerance=1e-5):
    actual, expected = host(actual).astype(np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def check_lookup(bags, batch, ids, weights=None):
    assert_close(bags(batch).values(), reference.lookup(bags.tables, weights_of(bags), ids, weights))


def check_gradients(bags, device, batch, ids, grad, weights=None, **clamp):
    expected = reference.gradients(bags.tables, weights_of(bags), ids, grad, weights, **clamp)
    actual = bags.gradients(batch, on(device, grad), **clamp)
    assert set(actual) == set(expected)
    for table in bags.tables:
        if table.trainable:
            rows = expected[table.name]
            assert host(actual[table.name].rows).tolist() == list(rows)
            assert_close(actual[table.name].values, np.reshape([*rows.values()], (-1, table.embedding_dim)))


def check_update(bags, device, batch, ids, grad, weights=None, tolerance=2e-5, **clamp):
    expected, step = weights_of(bags), bags.step + 1
    gradients = reference.gradients(bags.tables, expected, ids, grad, weights, **clamp)
    states = {name: state_of(bags, name) for name in gradients}
    for name, gradient in gradients.items():
        reference.update(bags.optimizer(name), step, expected[name], states[name], gradient)
    bags.update(batch, on(device, grad), **clamp)
    assert bags.step == step
    for name, weight in expected.items():
        assert_close(bags.weights(name), weight, tolerance)
        for key, array in states.get(name, {}).items():
            assert_close(bags.state(name)[key], array, tolerance)


def check_step(bags, device, ids, weights=None, seed=0, tolerance=2e-5, **dtypes):
    """One lookup and one update, with a random gradient."""
    batch = keyed(device, ids, weights, **dtypes)
    grad = normal(np.random.default_rng(seed), batch.stride(), output_width(bags.tables))
    check_lookup(bags, batch, ids, weights)
    check_update(bags, device, batch, ids, grad, weights, tolerance)
