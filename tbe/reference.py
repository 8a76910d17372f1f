"""Embedding tables in slow, obvious NumPy: the specification that the kernels are tested against.

Everything is computed in float64, one id at a time. A batch is `{feature: [bag, ...]}` and a bag
is a list of ids; per-sample weights have the same shape. `weights` maps table names to arrays.

>>> from optim import SGD
>>> from tbe import Table
>>> tables, weights = [Table("item", 3, 2)], {"item": np.array([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])}
>>> batch = {"item": [[1, 2], [2], []]}
>>> lookup(tables, weights, batch).tolist()
[[6.0, 8.0], [4.0, 5.0], [0.0, 0.0]]
>>> gradient = gradients(tables, weights, batch, np.ones((3, 2)))["item"]
>>> gradient
{1: array([1., 1.]), 2: array([2., 2.])}
>>> update(SGD(lr=0.5), 1, weights["item"], {}, gradient)
>>> weights["item"].tolist()
[[0.0, 1.0], [1.5, 2.5], [3.0, 4.0]]
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from optim import Optimizer
from tbe import Table

Batch = Mapping[str, Sequence[Sequence[Any]]]
Arrays = Mapping[str, np.ndarray]


class _Bag(NamedTuple):
    """The ids of one sample for one feature, as one table sees them."""

    table: Table
    feature: str
    sample: int
    columns: slice  # the part of the sample's output that this bag fills
    positions: list[int]  # where in the bag the ids that count stand
    ids: list[int]
    rows: np.ndarray  # the table's row for each of them
    scales: np.ndarray  # what each row is multiplied by


def _bags(
    tables: Sequence[Table], weights: Arrays, batch: Batch, sample_weights: Batch | None
) -> Iterator[_Bag]:
    column = 0
    for table in tables:
        for feature in table.features:
            columns = slice(column, column + table.embedding_dim)
            column = columns.stop
            for sample, bag in enumerate(batch[feature]):
                # Padding and ids outside the table are left out, of the mean's count too.
                positions = [
                    position
                    for position, id_ in enumerate(bag)
                    if 0 <= id_ < table.num_embeddings and id_ != table.padding_idx
                ]
                ids = [int(bag[position]) for position in positions]
                scales = np.ones(len(ids))
                if sample_weights is not None:
                    scales *= [sample_weights[feature][sample][position] for position in positions]
                if table.pooling == "mean":
                    scales /= len(ids)
                if ids:
                    rows = weights[table.name][ids].astype(np.float64)
                    yield _Bag(table, feature, sample, columns, positions, ids, rows, scales)


def lookup(
    tables: Sequence[Table], weights: Arrays, batch: Batch, sample_weights: Batch | None = None
) -> np.ndarray:
    """One row per sample, with a block of columns for each feature of each table."""
    samples = len(batch[tables[0].features[0]])
    out = np.zeros((samples, sum(table.embedding_dim * len(table.features) for table in tables)))
    for bag in _bags(tables, weights, batch, sample_weights):
        if bag.table.pooling == "max":
            out[bag.sample, bag.columns] = bag.rows.max(axis=0)
        else:
            for scale, row in zip(bag.scales, bag.rows):
                out[bag.sample, bag.columns] += scale * row
    return out


def gradients(
    tables: Sequence[Table],
    weights: Arrays,
    batch: Batch,
    grad: np.ndarray,
    sample_weights: Batch | None = None,
    max_gradient: float = np.inf,
) -> dict[str, dict[int, np.ndarray]]:
    """`{table: {row: gradient}}` for the trainable tables, given the gradient of `lookup`'s result."""
    grad = np.clip(np.asarray(grad, np.float64), -max_gradient, max_gradient)
    sums: dict[str, dict[int, np.ndarray]] = {table.name: {} for table in tables}
    for bag in _bags(tables, weights, batch, sample_weights):
        of_bag, of_rows = grad[bag.sample, bag.columns], sums[bag.table.name]
        for i, id_ in enumerate(bag.ids):
            if bag.table.pooling == "max":
                # Each column's gradient goes to the first row that holds its maximum.
                share = np.where(bag.rows.argmax(axis=0) == i, of_bag, 0)
            else:
                share = bag.scales[i] * of_bag
            of_rows[id_] = of_rows.get(id_, 0) + share
    return {table.name: dict(sorted(sums[table.name].items())) for table in tables if table.trainable}


def sample_weight_gradients(
    tables: Sequence[Table], weights: Arrays, batch: Batch, grad: np.ndarray
) -> dict[str, list[list[float]]]:
    """The gradient of each per-sample weight, shaped like the batch."""
    out = {feature: [[0.0] * len(bag) for bag in bags] for feature, bags in batch.items()}
    # The output is linear in the per-sample weights, so their values do not matter here.
    for bag in _bags(tables, weights, batch, None):
        of_bag = np.asarray(grad[bag.sample, bag.columns], np.float64)
        for position, scale, row in zip(bag.positions, bag.scales, bag.rows):
            out[bag.feature][bag.sample][position] += float(scale * (row @ of_bag))
    return out


def update(
    optimizer: Optimizer, t: int, weight: np.ndarray, state: Arrays, gradient: Mapping[int, np.ndarray]
) -> None:
    """Step `t`, in place: the rule runs once on each row that has a gradient, and on no other."""
    arrays = [weight, *state.values()]
    for row, g in gradient.items():
        w, *row_state = (array[row].astype(np.float64) for array in arrays)
        result = optimizer.rule(t, w, g, *row_state)
        for array, value in zip(arrays, result if isinstance(result, tuple) else (result,), strict=True):
            array[row] = value
