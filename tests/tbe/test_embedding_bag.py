"""The functions for one table that the caller owns."""

import numpy as np
import pytest
from support import host, on
from table_support import SMALL, assert_close, flat, normal, ones, random_weights

from tbe import Table, embedding_bag, embedding_bag_backward, reference


@pytest.mark.parametrize(
    ("pooling", "weighted"), [("sum", False), ("sum", True), ("mean", True), ("max", False)]
)
def test_both_directions_agree_with_the_reference(device, pooling, weighted):
    rng, ids = np.random.default_rng(0), {"f": [[4, 0, 4], [], [2, 0], []]}
    weight, grad, tables = normal(rng, 6, 20), normal(rng, 4, 20), [Table("f", 6, 20, pooling=pooling)]
    scales = random_weights(rng, ids) if weighted else None
    arguments = on(device, weight), on(device, flat(ids)), on(device, [0, 3, 3, 5, 5])
    options = {"pooling": pooling, "per_sample_weights": scales and on(device, flat(scales), np.float32)}
    assert_close(embedding_bag(*arguments, **options), reference.lookup(tables, {"f": weight}, ids, scales))
    gradient = embedding_bag_backward(on(device, grad), *arguments, **options)
    expected = reference.gradients(tables, {"f": weight}, ids, grad, scales)["f"]
    assert host(gradient.rows).tolist() == list(expected)
    assert_close(gradient.values, list(expected.values()))


def test_each_row_of_2d_ids_is_a_bag(device):
    weight, ids = on(device, SMALL), on(device, [[0, 1], [2, 3]])
    assert host(embedding_bag(weight, ids)).tolist() == [[2, 4], [10, 12]]
    scales = on(device, [[1, 2], [0, -1]], np.float32)
    assert host(embedding_bag(weight, ids, per_sample_weights=scales)).tolist() == [[4, 7], [-6, -7]]
    gradient = embedding_bag_backward(ones(device, 2, 2), weight, ids, per_sample_weights=scales)
    assert host(gradient.values)[:, 0].tolist() == [1, 2, 0, -1]


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_2d_ids_may_be_empty(device, shape):
    out = embedding_bag(on(device, SMALL), on(device, np.zeros(shape, np.int64)))
    assert_close(out, np.zeros((shape[0], 2)))


def test_lists_serve_as_ids_and_offsets():
    assert embedding_bag(SMALL, [1, 2, 3], [0, 2, 3]).tolist() == [[6, 8], [6, 7]]


@pytest.mark.parametrize(
    ("ids", "offsets", "options", "error"),
    [
        ([0, 1, 2], [0, 2], {}, ValueError),
        ([0, 1, 2], [0, 4], {}, ValueError),
        ([0, 1, 2], [0, 3, 0], {}, ValueError),
        ([0, 1, 2], None, {}, ValueError),
        ([[0, 1]], [0, 2], {}, ValueError),
        ([0, 1], [0, 2], {"pooling": "median"}, ValueError),
        ([0, 1], [0, 2], {"per_sample_weights": [1.0]}, ValueError),
        ([0, 1], [0, 2], {"per_sample_weights": [1.0, 1.0], "pooling": "max"}, ValueError),
        ([0.0, 1.0], [0, 2], {}, TypeError),
        ([0, 4], [0, 2], {}, IndexError),
        ([0, -1], [0, 2], {}, IndexError),
    ],
)
def test_bad_arguments(device, ids, offsets, options, error):
    options = {
        name: on(device, value) if isinstance(value, list) else value for name, value in options.items()
    }
    arguments = on(device, SMALL), on(device, ids), on(device, offsets)
    with pytest.raises(error):
        embedding_bag(*arguments, **options)
    with pytest.raises(error):
        embedding_bag_backward(ones(device, len(offsets or "ab") - 1, 2), *arguments, **options)


def test_a_table_needs_only_element_alignment(device):
    weight = on(device, np.arange(17), np.float32)[1:].reshape(2, 8)
    assert host(embedding_bag(weight, on(device, [[0, 1]]))).tolist() == [list(range(10, 26, 2))]


def test_a_table_of_any_strides(device):
    weight = on(device, SMALL.T.copy()).T
    assert host(embedding_bag(weight, on(device, [[1, 3]]))).tolist() == [[8, 10]]


def test_a_read_only_mapped_table(tmp_path):
    np.save(tmp_path / "table.npy", SMALL)
    assert embedding_bag(np.load(tmp_path / "table.npy", mmap_mode="r"), [[1, 3]]).tolist() == [[8, 10]]


def test_masked_ids_are_refused_rather_than_pooled():
    with pytest.raises(ValueError, match="indices has masked entries"):
        embedding_bag(np.ones((4, 16), "f4"), np.ma.array([[0, 1]], mask=[[0, 1]]))
