import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba.core import event
from optimizer_cases import CASES, Oracle
from support import host, on
from table_support import (
    SMALL,
    assert_close,
    check_gradients,
    check_lookup,
    check_step,
    check_update,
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
    state_of,
    weights_of,
)

from jagged import KeyedTensor
from optim import LAMB, SGD, Adagrad, Adam, RowwiseAdagrad
from tbe import EmbeddingBagCollection, Table, reference


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_every_optimizer_follows_its_formula_by_every_route(device, case):
    rng = np.random.default_rng(0)
    tables = [random_table("t", 9, 20, features=["a", "b"], pooling="mean")]
    fused, narrow, halves = (
        EmbeddingBagCollection(tables, optimizer=case.optimizer(), device=device) for _ in range(3)
    )
    optimizer, alone = case.optimizer(), on(device, weights_of(fused)["t"], np.float32)
    state, oracle = optimizer.init(alone), Oracle(case, host(alone))
    for _ in range(4 if device == "cpu" else 2):
        ids, grad = random_ids(rng, tables, 2), normal(rng, 2, 40)
        weights = random_weights(rng, ids)
        batch = keyed(device, ids, weights)
        rows = reference.gradients(tables, {"t": oracle.weight}, ids, grad, weights)["t"]
        oracle.step(list(rows), np.array(list(rows.values())))

        fused.update(batch, on(device, grad))
        narrow.update(keyed(device, ids, weights, np.int32, np.int32), on(device, grad))
        gradients = halves.gradients(batch, on(device, grad))
        halves.apply(gradients)
        optimizer.apply(alone, state, gradients["t"])

        oracle.check(host(fused.weights("t")), state_of(fused, "t"))
        assert snapshot(narrow) == snapshot(fused)
        assert snapshot(halves) == snapshot(fused)
        np.testing.assert_array_equal(host(alone), host(fused.weights("t")))


@st.composite
def collections(draw):
    return [
        random_table(
            f"t{i}",
            draw(st.sampled_from([1, 2, 7, 300, 70_000])),
            draw(st.sampled_from([3, 8])),
            features=draw(st.lists(st.sampled_from("abc"), min_size=1, max_size=2, unique=True)),
            pooling=draw(st.sampled_from(["sum", "mean", "max"])),
            padding_idx=draw(st.sampled_from([None, 0])),
            trainable=draw(st.sampled_from([True, True, False])),
        )
        for i in range(draw(st.integers(1, 3)))
    ]


@settings(max_examples=30)
@given(tables=collections(), samples=st.integers(0, 5), seed=st.integers(0, 1000), weighted=st.booleans())
def test_any_collection_agrees_with_the_reference(device, tables, samples, seed, weighted):
    rng = np.random.default_rng(seed)
    bags = EmbeddingBagCollection(tables, optimizer=SGD(lr=0.5), bounds_check="ignore", device=device)
    # Drawn for the largest table, many ids lie outside the smaller ones.
    limit = max(table.num_embeddings for table in tables) + 1
    ids = random_ids(rng, [Table(key, limit, 1) for key in rng.permutation(list("abc")).tolist()], samples)
    weights = random_weights(rng, ids) if weighted and all(t.pooling != "max" for t in tables) else None
    batch, grad = keyed(device, ids, weights), normal(rng, samples, output_width(tables))
    check_lookup(bags, batch, ids, weights)
    check_gradients(bags, device, batch, ids, grad, weights)
    check_update(bags, device, batch, ids, grad, weights)


def test_dims_need_not_divide_by_four(device):
    tables = [random_table(f"d{dim}", 6, dim) for dim in (1, 3, 5, 8)]
    bags, ids = EmbeddingBagCollection(tables, device=device), random_ids(np.random.default_rng(0), tables, 3)
    assert bags(keyed(device, ids)).values().shape == (3, 17)
    check_step(bags, device, ids)


@pytest.mark.parametrize("dim", [1, 7, 31, 100, 256, 287, 644, 16_384])
def test_rows_of_any_width(device, request, dim):
    """LAMB reduces twice, so it shows a tail that is dropped or counted twice."""
    if device == "cuda" and dim > 2000 and request.config.getoption("--cuda") != "gpu":
        pytest.skip("too slow to simulate; dim 644 takes the same looped path")
    bags = EmbeddingBagCollection([random_table("f", 4, dim)], optimizer=LAMB(lr=0.1, eps=0.1), device=device)
    for seed, ids in enumerate([[[3, 0], [], [3]], [[1, 3]]]):
        check_step(bags, device, {"f": ids}, seed=seed)


def test_each_table_has_its_own_optimizer(device):
    rng = np.random.default_rng(0)
    tables = [
        random_table("a", 6, 20, optimizer=Adam(lr=0.1)),
        random_table("b", 6, 20),
        random_table("c", 6, 20, optimizer=Adam(lr=0.3, betas=(0.5, 0.6))),
        random_table("d", 6, 20, trainable=False),
        random_table("e", 6, 3, optimizer=SGD(lr=0.2)),
    ]
    bags = EmbeddingBagCollection(tables, optimizer=RowwiseAdagrad(lr=0.2), device=device)
    for seed in range(3):
        check_step(bags, device, random_ids(rng, tables, 2), seed=seed)
    assert bags.state("d") == {}


@pytest.mark.parametrize(
    "ids", [{"a": [[1, 1]], "b": [[]]}, {"a": [[1]], "b": [[1]]}, {"a": [[1], [1]], "b": [[], []]}]
)
def test_a_repeated_row_is_updated_once(device, ids):
    bags = small_bags(device, optimizer=Adagrad(lr=0.1), features=["a", "b"])
    bags.update(keyed(device, ids), ones(device, len(ids["a"]), 4))
    assert host(bags.state("f")["sum"]).tolist() == [[0, 0], [4, 4], [0, 0], [0, 0]]
    assert_close(bags.weights("f"), SMALL - [[0], [0.1], [0], [0]], 1e-6)


def test_rows_outside_the_batch_keep_their_bits(device):
    bags = small_bags(device, optimizer=Adam(weight_decay=0.5), padding_idx=2)
    bags.update(keyed(device, {"f": [[0, 1, 3]]}), ones(device, 1, 2))
    before = [host(bags.weights("f")).copy(), *state_of(bags, "f").values()]
    bags.update(keyed(device, {"f": [[1, 2]]}), ones(device, 1, 2))
    for old, new in zip(before, [host(bags.weights("f")), *state_of(bags, "f").values()]):
        assert (old != new).any(axis=1).tolist() == [False, True, False, False]


def test_only_updates_advance_the_step(device):
    bags, batch = small_bags(device, optimizer=Adam(lr=0.5)), keyed(device, {"f": [[1]]}, {"f": [[1.0]]})
    bags(batch)
    bags.gradients(batch, ones(device, 1, 2))
    bags.sample_weight_gradients(batch, ones(device, 1, 2))
    assert bags.step == 0
    bags.update(batch, ones(device, 1, 2))
    assert bags.step == 1
    assert_close(bags.weights("f")[1], [1.5, 2.5])  # Adam's first step is lr only at t = 1


def test_a_new_learning_rate_compiles_nothing():
    optimizer, batch = Adam(lr=0.1), keyed("cpu", {"f": [[1]]})
    bags = small_bags("cpu", optimizer=optimizer)
    bags.update(batch, ones("cpu", 1, 2))
    with event.install_recorder("numba:compile") as compiled:
        for optimizer.lr in (1, 0, 0.25, np.float32(0.5)):
            bags.update(batch, ones("cpu", 1, 2))
    assert not compiled.buffer
    assert_close(bags.weights("f")[1], SMALL[1] - 1.85)


def test_max_pooling_sends_each_column_to_its_first_winner(device):
    bags = small_bags(
        device, pooling="max", optimizer=SGD(lr=1.0), init=[[-1, -5], [-3, -2], [-1, -2], [0, 0]]
    )
    bags.update(
        keyed(device, {"f": [[0, 1], [2, 0, 1], [3, 3]]}), on(device, [[1, 1], [10, 20], [5, 5]], np.float32)
    )
    assert host(bags.weights("f")).tolist() == [[-2, -5], [-3, -3], [-11, -22], [-5, -5]]


@pytest.mark.parametrize("dim", [20, 287])
def test_max_pooling_with_many_ties(device, dim):
    rng = np.random.default_rng(0)
    table = Table("f", 5, dim, pooling="max", padding_idx=1, init=np.float32(rng.integers(-3, 0, (5, dim))))
    check_step(EmbeddingBagCollection([table], device=device), device, {"f": [[1, 4, 0, 2], [3, 2, 3], [1]]})


@pytest.mark.parametrize("pooling", ["mean", "max"])
def test_max_gradient_clamps_before_weights_and_sums(device, pooling):
    rng, ids = np.random.default_rng(0), {"f": [[1, 1, 2], [1], [0, 3]]}
    weights = None if pooling == "max" else random_weights(rng, ids)
    bags = EmbeddingBagCollection(
        [random_table("f", 4, 8, pooling=pooling)], optimizer=SGD(lr=1.0), device=device, check_finite=False
    )
    batch, grad = keyed(device, ids, weights), normal(rng, 3, 8)
    grad[0, :2] = np.inf, -np.inf
    check_gradients(bags, device, batch, ids, grad, weights, max_gradient=0.5)
    grad[1, 3] = np.nan
    check_update(bags, device, batch, ids, grad, weights, max_gradient=0.5)


@pytest.mark.parametrize("limit", [-1.0, np.nan])
def test_a_bad_max_gradient_is_refused(device, limit):
    with pytest.raises(ValueError, match="max_gradient"):
        small_bags(device).update(keyed(device, {"f": [[1]]}), ones(device, 1, 2), max_gradient=limit)


def test_a_keyed_tensor_serves_as_the_gradient(device):
    bags = small_bags(device, features=["a", "b"], optimizer=SGD(lr=1.0))
    batch = keyed(device, {"a": [[1]], "b": [[2]]})
    bags.update(batch, bags(batch))
    assert pooled(bags, batch).tolist() == [[0, 0, 0, 0]]


def test_a_keyed_gradient_in_another_order_is_never_misread(device):
    bags = small_bags(device, features=["a", "b"], optimizer=SGD(lr=1.0))
    batch = keyed(device, {"a": [[1]], "b": [[2]]})
    try:
        bags.update(batch, KeyedTensor(["b", "a"], [2, 2], on(device, [[4, 5, 2, 3]], np.float32)))
    except ValueError:
        assert pooled(bags, batch).tolist() == [[2, 3, 4, 5]]
    else:
        assert pooled(bags, batch).tolist() == [[0, 0, 0, 0]]


@pytest.mark.parametrize(
    "runs",
    [(128,), (129,), (127, 1, 128), (1, 256, 3), (100, 60, 100), (5, 400, 130, 1), (1,) * 140],
    ids=lambda runs: "-".join(map(str, runs[:4])),
)
def test_runs_that_start_and_end_anywhere_in_a_tile(device, runs):
    """CUDA cuts the sorted ids into tiles of 128, and joins the runs that cross them."""
    rng = np.random.default_rng(0)
    values = rng.permutation(np.repeat(np.arange(len(runs)), runs))
    ids = {"f": [bag.tolist() for bag in np.array_split(values, 5)]}
    weights, grad = random_weights(rng, ids), normal(rng, 5, 3)
    bags = EmbeddingBagCollection([random_table("f", len(runs), 3)], optimizer=Adagrad(lr=0.1), device=device)
    check_update(bags, device, keyed(device, ids, weights), ids, grad, weights, tolerance=1e-4)


def test_long_runs_in_several_tables_among_padding_and_bad_ids(device):
    rng = np.random.default_rng(0)
    tables = [
        random_table("a", 2, 8, pooling="mean", padding_idx=0),
        random_table("b", 2, 8),
        random_table("c", 1, 3),
    ]
    ids = {key: [rng.choice([-1, 0, 0, 1, 1], 110).tolist() for _ in range(3)] for key in "abc"}
    bags = EmbeddingBagCollection(tables, bounds_check="ignore", device=device)
    batch, grad = keyed(device, ids), np.float32(rng.integers(-8, 8, (3, 19)))
    check_gradients(bags, device, batch, ids, grad)
    check_update(bags, device, batch, ids, grad)


@pytest.mark.parametrize("rows", [3, 300, 5000, 70_000, 5_000_000])
@pytest.mark.parametrize("count", [1, 3])
def test_large_skewed_batches(threads, rows, count):
    threads(count)
    rng = np.random.default_rng(rows)
    values = rng.permutation(rows)[(rng.zipf(1.1, 30_000) - 1) % rows]
    ids = {"f": [bag.tolist() for bag in np.split(values, np.sort(rng.integers(30_000, size=999)))]}
    grad = np.float32(rng.integers(-8, 8, (1000, 3)))  # integers add up exactly in any order
    bags = EmbeddingBagCollection([Table("f", rows, 3, init="zeros")], optimizer=SGD(lr=1.0))
    bags.update(keyed("cpu", ids), grad)
    expected = np.zeros((rows, 3), np.float32)
    np.subtract.at(expected, values, np.repeat(grad, [len(bag) for bag in ids["f"]], axis=0))
    assert np.array_equal(bags.weights("f"), expected)
    gradient = bags.gradients(keyed("cpu", ids), grad)["f"]
    assert np.array_equal(gradient.rows, np.unique(values))
    assert np.array_equal(gradient.values, -expected[gradient.rows])
