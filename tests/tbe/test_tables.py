"""Describing tables, and making collections of them."""

import numpy as np
import pytest
from support import host, on
from table_support import SMALL, keyed, ones, pooled, random_table, small_bags, snapshot, weights_of

from optim import SGD, Adam, RowwiseAdagrad
from tbe import EmbeddingBagCollection, Table


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"embedding_dim": 0}, "embedding_dim"),
        ({"embedding_dim": 16_385}, "16,?384"),
        ({"embedding_dim": 2.5}, "embedding_dim"),
        ({"num_embeddings": -1}, "num_embeddings"),
        ({"pooling": "median"}, "median"),
        ({"dtype": "float64"}, "float64"),
        ({"init": "gaussian"}, "gaussian"),
        ({"init": np.zeros((4, 3), np.float32)}, r"\(4, 3\)"),
        ({"init": lambda rng, shape: np.zeros((7, 7))}, r"\(7, 7\)"),
        ({"padding_idx": 4}, "padding_idx"),
        ({"features": []}, "feature"),
        ({"features": ["x", "x"]}, "'x'"),
        ({"features": {"x", "y"}}, "no order"),
        ({"optimizer": "adam"}, "optimizer"),
        ({"optimizer": Adam}, "optimizer"),
    ],
)
def test_a_bad_description_is_refused(options, cause):
    with pytest.raises((ValueError, TypeError), match=cause):
        EmbeddingBagCollection([Table(**{"name": "f", "num_embeddings": 4, "embedding_dim": 2, **options})])


@pytest.mark.parametrize("option", ["bounds_check", "output_dtype", "device", "optimizer"])
def test_a_bad_option_is_refused(option):
    with pytest.raises((ValueError, TypeError), match=option):
        EmbeddingBagCollection([Table("f", 4, 2)], **{option: "fast"})


def test_table_names_must_differ():
    with pytest.raises(ValueError, match="twice"):
        EmbeddingBagCollection([Table("twice", 4, 2), Table("twice", 4, 2, features=["g"])])


def test_an_unknown_table_is_named():
    bags = small_bags("cpu")
    for accessor in (bags.weights, bags.state, bags.optimizer):
        with pytest.raises(KeyError, match="missing"):
            accessor("missing")


def test_a_description_is_immutable_and_reusable(device):
    initial = SMALL.copy()
    table = Table("f", 4, 2, init=initial)
    with pytest.raises(AttributeError):
        table.embedding_dim = 3
    first, second = (EmbeddingBagCollection([table], device=device) for _ in range(2))
    first.update(keyed(device, {"f": [[1]]}), ones(device, 1, 2))
    np.testing.assert_array_equal(initial, SMALL)
    np.testing.assert_array_equal(host(second.weights("f")), SMALL)
    assert list(table.features) == ["f"] and list(first.tables) == [table]


def test_uniform_rows_fill_their_range(device):
    weight = host(EmbeddingBagCollection([Table("f", 10_000, 8)], seed=0, device=device).weights("f"))
    assert weight.dtype == np.float32
    counts, _ = np.histogram(weight, 10, (-0.0100001, 0.0100001))
    assert counts.sum() == weight.size
    np.testing.assert_allclose(counts, weight.size / 10, rtol=0.05)


def test_rows_depend_on_the_seed_and_the_name_alone(device):
    def drawn(names, seed, device="cpu"):
        return weights_of(
            EmbeddingBagCollection([Table(name, 50, 3) for name in names], seed=seed, device=device)
        )

    first = drawn("ab", 1, device)
    np.testing.assert_array_equal(first["b"], drawn("b", 1)["b"])
    assert not np.isin(first["a"], first["b"]).any()
    assert not np.isin(first["a"], drawn("a", 2)["a"]).any()
    assert not np.array_equal(drawn("a", None)["a"], drawn("a", None)["a"])


def test_an_init_function_draws_each_block_afresh(device):
    shapes = []

    def init(rng, shape):
        shapes.append(shape)
        return rng.normal(5, 1, shape)

    weight = host(
        EmbeddingBagCollection([Table("f", 300_000, 8, init=init)], seed=0, device=device).weights("f")
    )
    assert len(shapes) > 1 and sum(rows for rows, _ in shapes) == 300_000
    assert weight.mean() == pytest.approx(5, abs=0.01)
    assert len(np.unique(weight[:, :2].copy().view(np.int64))) == len(weight)


def test_weights_and_state_are_live(device):
    bags, batch = small_bags(device, optimizer=RowwiseAdagrad(lr=1.0)), keyed(device, {"f": [[1]]})
    weight, total = bags.weights("f"), bags.state("f")["sum"]
    weight[1] = 10
    total[1] = 3
    assert pooled(bags, batch).tolist() == [[10, 10]]
    bags.update(batch, ones(device, 1, 2))
    assert host(weight)[1].tolist() == [9.5, 9.5]
    assert host(total).tolist() == [0, 4, 0, 0]


def test_optimizers_are_held_by_reference(device):
    own, shared = SGD(lr=1.0), SGD(lr=1.0)
    tables = [Table("a", 4, 2, init="zeros", optimizer=own), Table("b", 4, 2, init="zeros")]
    bags = EmbeddingBagCollection(tables, optimizer=shared, device=device)
    assert bags.optimizer("a") is own and bags.optimizer("b") is shared
    batch = keyed(device, {"a": [[0]], "b": [[0]]})
    bags.update(batch, ones(device, 1, 4))
    shared.lr = 4
    bags.update(batch, ones(device, 1, 4))
    assert pooled(bags, batch).tolist() == [[-2, -2, -5, -5]]


def test_tables_share_the_default_optimizer():
    bags = EmbeddingBagCollection([Table(name, 4, 2) for name in "ab"])
    assert bags.optimizer("a") is bags.optimizer("b") and bags.optimizer("a") == RowwiseAdagrad()


@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_moving_takes_the_state_along_and_leaves_the_original(source, target):
    ids, grad = {"f": [[1, 2], [2]]}, np.random.default_rng(0).standard_normal((2, 20), np.float32)
    bags = EmbeddingBagCollection([random_table("f", 4, 20)], optimizer=Adam(), device=source)
    bags.update(keyed(source, ids), on(source, grad))
    before, moved = snapshot(bags), bags.to(target)
    assert snapshot(moved) == before
    moved.update(keyed(target, ids), on(target, grad[::-1]))
    assert snapshot(bags) == before
    bags.update(keyed(source, ids), on(source, grad[::-1]))
    np.testing.assert_allclose(weights_of(moved)["f"], weights_of(bags)["f"], atol=1e-6)


def test_a_set_of_tables_is_refused_because_it_has_no_order():
    with pytest.raises(TypeError, match="order"):
        EmbeddingBagCollection({Table(name, 2, 2) for name in "abc"})
