"""Parts of a collection: `features=`, dicts of ids and of gradients, and pooling for each feature."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import host, on
from table_support import (
    assert_close,
    flat,
    keyed,
    normal,
    ones,
    random_ids,
    random_table,
    random_weights,
    snapshot,
    state_of,
    weights_of,
)

import tbe
from jagged import JaggedTensor, KeyedJaggedTensor
from optim import Adam
from tbe import EmbeddingBagCollection, EmbeddingCollection, Table, reference

# "item" feeds two tables. Both kinds of kernel group are here: of two tables, and of one.
TABLES = [
    random_table("users", 5, 4, features=["user"]),
    random_table("items", 7, 4, features={"history": "mean", "item": "sum"}, padding_idx=2),
    random_table("bias", 7, 1, features=["item"]),
    random_table("frozen", 3, 4, pooling="mean", trainable=False),
]
DIMS = {"user": 4, "history": 4, "item@items": 4, "item@bias": 1, "frozen": 4}


def collection(device, tables=TABLES, **options):
    return EmbeddingBagCollection(tables, optimizer=Adam(lr=0.1, eps=0.01), device=device, **options)


def check_parts(bags, batch, ids, weights, grads):
    """The lookup, the gradients and a step of the outputs in `grads`."""
    features, tables = {key.split("@")[0] for key in grads}, weights_of(bags)
    out = bags(batch, features=sorted(features))
    expected = reference.pool_bags(bags.tables, tables, ids, weights, features)
    assert out.keys() == list(expected)
    assert_close(out.values(), np.hstack(list(expected.values())))

    on_device = {key: on(bags.device, grad) for key, grad in grads.items()}
    found, expected = (
        bags.gradients(batch, on_device),
        reference.gradients(bags.tables, tables, ids, grads, weights),
    )
    assert list(found) == list(expected)
    for name, rows in expected.items():
        assert host(found[name].rows).tolist() == list(rows)
        assert_close(found[name].values, np.reshape([*rows.values()], found[name].values.shape))

    states, optimizers = (
        {name: of(bags, name) for name in tables} for of in (state_of, type(bags).optimizer)
    )
    taken = vars(bags).setdefault("steps_in_this_test", collections.Counter())
    taken.update(list(expected))
    for name, gradient in expected.items():
        reference.update(optimizers[name], taken[name], tables[name], states[name], gradient)
    bags.update(batch, on_device)
    for name, table in tables.items():
        assert_close(bags.weights(name), table)
        for key, array in states[name].items():
            assert_close(bags.state(name)[key], array)


@pytest.mark.parametrize(("dtype", "made_on_host"), [("i4", False), ("i8", False), ("i8", True)])
def test_outputs_left_out_take_no_part_and_need_no_ids(device, dtype, made_on_host):
    bags, rng = collection(device), np.random.default_rng(0)
    for step, keys in enumerate([["item@items", "user", "history"], ["item@bias"], ["frozen"], ["history"]]):
        ids = random_ids(rng, TABLES, 3)
        ids = {feature: ids[feature] for feature in [key.split("@")[0] for key in keys]}
        weights = random_weights(rng, ids) if step % 2 else None
        batch = keyed("cpu" if made_on_host else device, ids, weights, dtype, dtype)
        check_parts(bags, batch, ids, weights, {key: normal(rng, 3, DIMS[key]) for key in keys})
    assert bags.step == 4


@given(
    keys=st.lists(st.sampled_from(list(DIMS)), min_size=1, unique=True),
    samples=st.integers(0, 5),
    weighted=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_part_of_a_whole_batch_agrees_with_the_reference(keys, samples, weighted, seed):
    rng = np.random.default_rng(seed)
    ids = random_ids(rng, TABLES, samples)
    weights = random_weights(rng, ids) if weighted else None
    grads = {key: normal(rng, samples, DIMS[key]) for key in keys}
    check_parts(collection("cpu"), keyed("cpu", ids, weights), ids, weights, grads)


def test_features_left_out_may_have_bad_ids_other_sizes_and_max_pooling(device):
    tables = [*TABLES[:2], random_table("top", 3, 4, pooling="max")]
    rng, bags, ids = np.random.default_rng(0), collection(device, tables), {"user": [[1, 4], [1]]}
    weights = {"user": [[0.5, 2.0], [-1.0]], "item": [[1.0]]}
    batch = {
        "item": on(device, [99]),
        "user": JaggedTensor(
            on(device, [1, 4, 1]), on(device, [0.5, 2, -1], "f4"), lengths=on(device, [2, 1])
        ),
    }
    check_parts(bags, batch, ids, weights, {"user": normal(rng, 2, 4)})
    whole = keyed(device, {"item": [[99], [-1]], **ids})
    check_parts(bags, whole, ids, None, {"user": normal(rng, 2, 4)})
    check_parts(
        bags,
        {"top": on(device, [[0, 2], [1, 1]])},
        {"top": [[0, 2], [1, 1]]},
        None,
        {"top": normal(rng, 2, 4)},
    )


@pytest.mark.parametrize("made_on_host", [False, True])
def test_a_dict_of_arrays_and_jagged_tensors_is_a_batch(device, made_on_host):
    rng, home = np.random.default_rng(0), "cpu" if made_on_host else device
    ids = {"user": [[4], [0]], "history": [[], [1, 2, 6]], "item": [[3, 1], [2, 3]], "frozen": [[1], [1]]}
    batch = {
        "item": on(home, ids["item"], "i4"),
        "history": JaggedTensor(on(home, [1, 2, 6]), lengths=on(home, [0, 3])),
        "user": on(home, [4, 0], "u1"),
        "frozen": on(home, [1, 1]),
    }
    bags = collection(device)
    assert_close(bags(batch).values(), reference.lookup(TABLES, weights_of(bags), ids))
    check_parts(bags, batch, ids, None, {key: normal(rng, 2, dim) for key, dim in DIMS.items()})
    rows = EmbeddingCollection(TABLES, device=device)(batch, features=["item"])
    expected = reference.unpooled_lookup(TABLES, weights_of(collection("cpu")), ids, features=["item"])
    assert list(rows) == ["item@items", "item@bias"]
    for key, found in rows.items():
        assert_close(found.values(), expected[key])


def test_the_output_of_some_features_serves_as_their_gradient(device):
    batch = keyed(device, random_ids(np.random.default_rng(0), TABLES, 3))
    by_tensor, by_dict = collection(device), collection(device)
    out = by_tensor(batch, features=["history", "user"])
    by_tensor.update(batch, out)
    by_dict.update(batch, {"history": out["history"], "user": out["user"]})
    assert snapshot(by_tensor) == snapshot(by_dict) != snapshot(collection(device))


def test_a_dict_of_gradients_may_view_the_table_that_it_steps(device):
    batch = {"user": on(device, [1, 2, 3]), "history": on(device, [0, 1, 3])}
    for keys in (["user"], ["user", "history"]):
        viewed, copied = collection(device), collection(device)
        viewed.update(batch, dict.fromkeys(keys, viewed.weights("users")[:3]))
        copied.update(batch, dict.fromkeys(keys, copied.weights("users")[:3].copy()))
        assert snapshot(viewed) == snapshot(copied)


def test_pooling_by_feature_survives_copies_files_and_quantizing(device, tmp_path):
    bags, ids = collection(device), random_ids(np.random.default_rng(1), TABLES, 3)
    bags.save(tmp_path / "bags")
    assert TABLES[1].features == ("history", "item")
    for other, tolerance in [
        (tbe.load(tmp_path / "bags", device=device), 1e-5),
        (pickle.loads(pickle.dumps(bags)), 1e-5),
        (collection(device, [dataclasses.replace(table, trainable=False) for table in TABLES]), 1e-5),
        (tbe.quantize(bags, 8), 0.02),
    ]:
        expected = reference.pool_bags(TABLES, weights_of(bags), ids, features=["history", "item"])
        out = other(keyed(device, ids), features=["item", "history"])
        assert_close(out.values(), np.hstack(list(expected.values())), tolerance)


@pytest.mark.parametrize(
    ("features", "error"),
    [({"a": "max", "b": "sum"}, "max pooling does not mix"), ({"a": "median"}, "pooling of 'a'")],
)
def test_poolings_that_cannot_be_served_are_refused(features, error):
    with pytest.raises(ValueError, match=error):
        Table("t", 3, 2, features=features)


@pytest.mark.parametrize("cls", [EmbeddingBagCollection, EmbeddingCollection])
@pytest.mark.parametrize(
    ("features", "error", "message"),
    [
        ("user", TypeError, "features must be a list"),
        ([], ValueError, "features must name"),
        (["users"], KeyError, "no table has the feature 'users'"),
        (["history"], KeyError, "'history'"),
    ],
)
def test_wrong_features_are_named(cls, features, error, message):
    with pytest.raises(error, match=message):
        cls(TABLES)({"user": [0, 1]}, features=features)


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ({}, ValueError, "grad must have one or more"),
        ({"item": (2, 4)}, ValueError, "'item@items'.*got \\['item'\\]"),
        ({"user": (2, 4), "item@bias": (2, 4)}, ValueError, r"grad\['item@bias'\] must have .* \(2, 1\)"),
        ({"user": (2, 4), "frozen": (2, 4)}, KeyError, "'frozen'"),
        ({"user": (2, 4), "history": (3, 4)}, ValueError, "one batch size"),
        ({"user": (2, 4), "item@items": (2, 4)}, IndexError, "'item'.*7"),
    ],
)
def test_a_wrong_dict_of_gradients_changes_nothing(device, shapes, error, message):
    bags = collection(device)
    batch = {"user": on(device, [0, 1]), "item": on(device, [3, 7]), "history": on(device, [0, 1, 3])}
    before = snapshot(bags)
    for call in (bags.update, bags.gradients):
        with pytest.raises(error, match=message):
            call(batch, {key: ones(device, *shape) for key, shape in shapes.items()})
    assert snapshot(bags) == before


def test_parts_of_a_batch_whose_samples_share_bags(device):
    stored = {"user": [[1], [4]], "history": [[1, 3], [], [5, 6, 2]], "item": [[3, 1], [0], [6]]}
    inverse = [[1, 0, 1], [2, 2, 0], [0, 1, 2]]
    batch = KeyedJaggedTensor(
        list(stored), flat(stored), lengths=[len(bag) for bags in stored.values() for bag in bags],
        stride_per_key=[2, 3, 3], inverse_indices=(list(stored), np.array(inverse)),
    ).to(device)  # fmt: skip
    ids = {key: [stored[key][bag] for bag in picks] for key, picks in zip(stored, inverse)}
    bags, rng = collection(device), np.random.default_rng(0)
    for keys in (["user"], ["history", "item@bias"]):
        check_parts(bags, batch, ids, None, {key: normal(rng, 3, DIMS[key]) for key in keys})
    query = normal(rng, 3, 4)
    expected = reference.scores(TABLES, weights_of(bags), ids, {"item@items": query})
    assert_close(bags.scores(batch, {"item@items": on(device, query)})["item@items"], flat(expected))
    with pytest.raises(ValueError, match="samples share the bags of 'user'"):
        bags.scores(batch, {"user": on(device, query)})


def test_scores_refuse_a_shared_bag_among_as_many_stored_as_samples():
    batch = KeyedJaggedTensor(["user"], [1, 4], lengths=[1, 1], inverse_indices=[[1, 1]])
    with pytest.raises(ValueError, match="samples share the bags of 'user'"):
        collection("cpu").scores(batch, {"user": np.ones((2, DIMS["user"]))})
