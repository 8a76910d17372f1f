"""`EmbeddingCollection`, which is a bag collection whose bags each hold one id."""

import numpy as np
import pytest
from support import host, on
from table_support import (
    SMALL,
    assert_close,
    keyed,
    normal,
    ones,
    random_table,
    random_weights,
    snapshot,
    state_of,
    weights_of,
)

from jagged import JaggedTensor
from optim import SGD, RowwiseAdagrad
from tbe import EmbeddingCollection, Table, reference

TABLES = [
    random_table("t", 6, 20, features={"a": "sum", "b": "mean"}, padding_idx=2),
    random_table("c", 4, 3, pooling="mean"),
]
IDS = {"c": [[3], [], [0, 3]], "unused": [[99], [], []], "b": [[], [1, 9], []], "a": [[1, 2, 5], [], [1]]}


@pytest.mark.parametrize("features", [None, ["c", "b"]], ids=["all", "some"])
@pytest.mark.parametrize(("weighted", "made_on_host"), [(False, False), (True, False), (True, True)])
def test_lookup_and_update_agree_with_the_reference(device, weighted, made_on_host, features):
    rng, optimizer = np.random.default_rng(0), RowwiseAdagrad(lr=0.1)
    rows = EmbeddingCollection(TABLES, optimizer=optimizer, bounds_check="ignore", device=device)
    ids = IDS if features is None else {feature: IDS[feature] for feature in features}
    weights = random_weights(rng, ids) if weighted else None
    batch, tables = keyed("cpu" if made_on_host else device, ids, weights), weights_of(rows)
    out, expected = (
        rows(batch, features=features),
        reference.unpooled_lookup(TABLES, tables, ids, weights, features),
    )
    assert list(out) == list(expected) == (["a", "b", "c"] if features is None else ["b", "c"])
    for feature, found in out.items():
        assert isinstance(found, JaggedTensor)
        assert host(found.lengths()).tolist() == [len(bag) for bag in IDS[feature]]
        assert_close(found.values(), expected[feature])

    grads = {feature: normal(rng, *array.shape) for feature, array in expected.items()}
    for name, gradient in reference.unpooled_gradients(TABLES, tables, ids, grads, weights).items():
        reference.update(optimizer, 1, tables[name], state_of(rows, name), gradient)
    rows.update(batch, {feature: on(device, grad) for feature, grad in grads.items()})
    assert rows.step == 1
    for name, weight in tables.items():
        assert_close(rows.weights(name), weight)


def small_rows(device, **options):
    return EmbeddingCollection(
        [Table("f", 4, 2, init=SMALL)], optimizer=SGD(lr=1.0), device=device, **options
    )


def test_the_output_serves_as_a_gradient(device):
    rows, batch = small_rows(device), keyed(device, {"f": [[3], [1]]})
    rows.update(batch, rows(batch))
    assert host(rows.weights("f")).tolist() == [[0, 1], [0, 0], [4, 5], [0, 0]]


def test_gradients_are_clamped_summed_and_applied(device):
    rows, batch = small_rows(device), keyed(device, {"f": [[3, 1], [3]]})
    rows.apply(
        rows.gradients(batch, {"f": on(device, [[9, 1], [-9, 0], [1, 1]], np.float32)}, max_gradient=2)
    )
    assert host(rows.weights("f")).tolist() == [[0, 1], [4, 3], [4, 5], [3, 5]]


@pytest.mark.parametrize("bags", [[], [[], []]])
def test_a_batch_without_ids(device, bags):
    rows, batch = small_rows(device, output_dtype="float16"), keyed(device, {"f": bags})
    out = rows(batch)["f"]
    assert out.values().shape == (0, 2) and out.values().dtype == np.float16
    assert host(out.lengths()).tolist() == [0] * len(bags)
    rows.update(batch, {"f": ones(device, 0, 2)})
    assert rows.step == 1


def test_a_bad_id_names_its_sample(device):
    rows, batch = small_rows(device), keyed(device, {"f": [[0, 1, 2], [3, 7]]})
    before = snapshot(rows)
    for call in (rows, lambda batch: rows.update(batch, {"f": ones(device, 5, 2)})):
        with pytest.raises(IndexError) as caught:
            call(batch)
        assert all(part in str(caught.value) for part in ("'f'", "sample 1", "7", "4"))
    assert snapshot(rows) == before


@pytest.mark.parametrize("shapes", [{}, {"g": (2, 2)}, {"f": (1, 2)}, {"f": (2, 3)}], ids=str)
def test_gradients_that_do_not_match_the_output_are_refused(device, shapes):
    rows = small_rows(device)
    before = snapshot(rows)
    with pytest.raises((ValueError, KeyError), match="'[fg]'"):
        rows.update(
            keyed(device, {"f": [[0, 1]]}), {key: ones(device, *shape) for key, shape in shapes.items()}
        )
    assert snapshot(rows) == before


def test_a_feature_that_feeds_two_tables(device):
    tables = [Table("s", 4, 2, features=["f"], init=SMALL), Table("t", 4, 2, features=["f"], init=-SMALL)]
    out = EmbeddingCollection(tables, device=device)(keyed(device, {"f": [[1]]}))
    assert {key: host(rows.values()).tolist() for key, rows in out.items()} == {
        "f@s": [[2, 3]],
        "f@t": [[-2, -3]],
    }
