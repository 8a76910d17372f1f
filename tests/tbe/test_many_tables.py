"""Work that grows no faster than the tables, and text of bounded size."""

import pickle

import numpy as np
import pytest
from work_support import Key, work_of

import tbe
from jagged import IdMap
from optim import SGD, Adagrad
from tbe import EmbeddingBagCollection, Table


def collection(count):
    names = [Key(f"table {i}") for i in range(count)]
    encoders = {name: IdMap(4) for name in names}
    return EmbeddingBagCollection([Table(name, 4, 3) for name in names], encoders=encoders), names


def ids(names):
    return {name: np.array([1, 2]) for name in names}


def grads(names):
    return {name: np.ones((2, 3), "f4") for name in names}


CALLS = {
    "construction": lambda b, names, path: EmbeddingBagCollection(b.tables),
    "features": lambda b, names, path: b(b.encode(ids(names)), features=names[::2]),
    "update": lambda b, names, path: b.update(b.encode(ids(names)), grads(names)),
    "apply": lambda b, names, path: b.apply(b.gradients(b.encode(ids(names)), grads(names))),
    "scores": lambda b, names, path: b.scores(b.encode(ids(names)), grads(names)),
    "encode": lambda b, names, path: b.encode(ids(names), admit=names, weights={n: n for n in names}),
    "resize": lambda b, names, path: b.resize(names[0], 5),
    "save and load": lambda b, names, path: (b.save(path), tbe.load(path)),
    "quantize": lambda b, names, path: tbe.quantize(b, dict.fromkeys(names, 8)),
    "pickle": lambda b, names, path: pickle.loads(pickle.dumps(b.to("cpu"))),
}


@pytest.mark.parametrize("name", CALLS)
def test_work_is_linear_in_the_tables(name, tmp_path):
    def work(count):
        bags, names = collection(count)
        return work_of(lambda: CALLS[name](bags, names, tmp_path / "model"))

    CALLS[name](*collection(2), tmp_path / "model")  # imports and compiles
    few, many = work(10), work(80)
    assert (many <= 11 * few + 100).all(), (few, many)


@pytest.mark.parametrize(("call", "argument"), [("resize", 5), ("set_optimizer", None)])
def test_changing_one_table_takes_no_work_for_the_others(call, argument):
    def work(count):
        bags, names = collection(count)
        bags.weights(names[0])
        return work_of(lambda: getattr(bags, call)(names[0], argument))

    work(2)
    assert (work(80) <= 1.05 * work(10)).all()


def test_a_feature_that_every_table_reads_is_scored_among_their_own():
    rng, names = np.random.default_rng(0), [f"t{i}" for i in range(30)]
    bags = EmbeddingBagCollection([Table(name, 4, 3, features=["all", name]) for name in names])
    batch = {name: rng.integers(0, 4, 2) for name in [*names[:9], "all", *names[9:]]}
    queries = rng.normal(size=(2, 30, 2, 3)).astype("f4")
    expected = dict.fromkeys(batch, 0)
    for i, name in enumerate(names):
        for j, feature in enumerate(["all", name]):
            expected[feature] += (bags.weights(name)[batch[feature]] * queries[:, i, j]).sum(axis=1)
    scores = bags.scores(batch, queries.reshape(2, -1))
    np.testing.assert_allclose(scores, np.concatenate([*expected.values()]), atol=1e-5)


def test_reprs_and_messages_are_bounded():
    names = [f"table {i}" for i in range(1000)]
    bags = EmbeddingBagCollection([Table(name, 4, 3) for name in names])
    state = Adagrad().init(grads(names))
    for shown in (bags, bags.gradients(ids(names), grads(names)), Table("t", 4, 3, features=names), state):
        assert "table 1" in repr(shown) and len(repr(shown)) < 2000
    for cause, call in {
        "lacks .'table 0'.": lambda: tbe.quantize(bags, dict.fromkeys(names[1:], 8)),
        "'table 500' comes 2 times": lambda: Table("t", 4, 3, features=[*names, names[500]]),
        "'table 400' comes 2 times": lambda: EmbeddingBagCollection([*bags.tables, bags.tables[400]]),
        "list of strings": lambda: Table("t", 4, 3, features=[*names, 1]),
        "does not mix": lambda: Table("t", 4, 3, features={**dict.fromkeys(names, "sum"), "x": "max"}),
        "optimizer must be": lambda: EmbeddingBagCollection(
            bags.tables, optimizer=dict.fromkeys(names, SGD())
        ),
        "no table 'x'": lambda: bags.weights("x"),
        "needs the feature 'table 0'": lambda: bags(ids(names[1:])),
        "output's keys": lambda: bags.update(ids(names), grads([*names, "x"])),
    }.items():
        with pytest.raises((KeyError, TypeError, ValueError), match=cause) as caught:
            call()
        assert len(str(caught.value)) < 2000
