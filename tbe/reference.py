"""Embedding tables in slow, obvious NumPy: the specification that the kernels are tested against.

Everything is computed in float64, one id at a time. A batch is `{feature: [bag, ...]}` and a bag
is a list of ids; per-sample weights have the same shape. `weights` maps table names to arrays.

The stages have the names that they have in `tbe.cpu` and `tbe.cuda`. A lookup is `pool_bags`. A step is
`group_by_row` (`linearize`, then `sort_pairs`), and then `step_runs` (`sum_run`, then `step_row`,
which the kernels compile as `apply_rule`).

The main idea is that no gradient is ever copied out for each id. All the ids of a bag have the same one,
which is the bag's row of `grad`. A `Pair` holds only where that row lies, and `sum_run` reads it there.

>>> from optim import SGD
>>> from tbe import Table
>>> tables = [Table("item", 3, 2)]
>>> weights = {"item": np.array([[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]])}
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

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from optim import Optimizer
from tbe import Table

Value = TypeVar("Value")
Batch = Mapping[str, Sequence[Sequence[int]]]
SampleWeights = Mapping[str, Sequence[Sequence[float]]]
Arrays = Mapping[str, np.ndarray]
Gradients = dict[str, dict[int, np.ndarray]]  # by table, and then by row


class _Bag(NamedTuple):
    """The ids of one sample for one feature, as one table sees them."""

    sample: int
    positions: list[int]  # where in the bag the ids that count stand
    ids: list[int]
    rows: np.ndarray  # the table's row for each of them
    scales: np.ndarray  # what each row is multiplied by


def _outputs(tables: Sequence[Table]) -> dict[str, tuple[Table, str]]:
    """Each table with each of its features, in declared order, by the key of their output."""
    uses = [(table, feature) for table in tables for feature in table.features]
    features = [feature for _, feature in uses]
    return {f if features.count(f) == 1 else f"{f}@{table.name}": (table, f) for table, f in uses}


def _bags(
    table: Table, feature: str, weights: Arrays, batch: Batch, sample_weights: SampleWeights | None = None
) -> Iterator[_Bag]:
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
        if table.pooling_of(feature) == "mean":
            scales /= len(ids)
        if ids:
            yield _Bag(sample, positions, ids, weights[table.name][ids].astype(np.float64), scales)


def _by_output(tables: Sequence[Table], grad: np.ndarray | Arrays) -> dict[str, np.ndarray]:
    """A dict of gradients as it is; or an array, cut into the columns of each output."""
    if not isinstance(grad, Mapping):
        outputs = _outputs(tables)
        ends = np.cumsum([table.embedding_dim for table, _ in outputs.values()])
        grad = dict(zip(outputs, np.split(np.asarray(grad), ends[:-1], axis=1)))
    return {key: np.asarray(block, np.float64) for key, block in grad.items()}


# Lookups


def pool_bags(
    tables: Sequence[Table],
    weights: Arrays,
    batch: Batch,
    sample_weights: SampleWeights | None = None,
    features: Collection[str] | None = None,
) -> dict[str, np.ndarray]:
    """A row for each bag, by output: of every feature, or of those in `features`."""
    pooled = {}
    for key, (table, feature) in _outputs(tables).items():
        if features is None or feature in features:
            out = pooled[key] = np.zeros((len(batch[feature]), table.embedding_dim))
            for bag in _bags(table, feature, weights, batch, sample_weights):
                if table.pooling_of(feature) == "max":
                    out[bag.sample] = bag.rows.max(axis=0)
                else:
                    for scale, row in zip(bag.scales, bag.rows):
                        out[bag.sample] += scale * row
    return pooled


def lookup(
    tables: Sequence[Table], weights: Arrays, batch: Batch, sample_weights: SampleWeights | None = None
) -> np.ndarray:
    """One row per sample, with a block of columns for each feature of each table."""
    return np.hstack(list(pool_bags(tables, weights, batch, sample_weights).values()))


def scores(
    tables: Sequence[Table], weights: Arrays, batch: Batch, queries: Arrays
) -> dict[str, list[list[float]]]:
    """Each id's row, dotted with its sample's query: for each output in `queries`, shaped like its bags."""
    found = {}
    for key, (table, feature) in _outputs(tables).items():
        if key in queries:
            out = found[key] = [[0.0] * len(bag) for bag in batch[feature]]
            for bag in _bags(table, feature, weights, batch):
                for position, scale, row in zip(bag.positions, bag.scales, bag.rows):
                    out[bag.sample][position] = float(scale * (row @ queries[key][bag.sample]))
    return found


def sample_weight_gradients(
    tables: Sequence[Table], weights: Arrays, batch: Batch, grad: np.ndarray | Arrays
) -> dict[str, list[list[float]]]:
    """The gradient of each per-sample weight, shaped like the batch: its id's score against `grad`."""
    out = {feature: [[0.0] * len(bag) for bag in bags] for feature, bags in batch.items()}
    for key, bags in scores(tables, weights, batch, _by_output(tables, grad)).items():
        _, feature = _outputs(tables)[key]
        out[feature] = [np.add(total, bag).tolist() for total, bag in zip(out[feature], bags)]
    return out


# Steps


class Pair(NamedTuple):
    """One id of a batch: the row that it names, and where its gradient lies."""

    table: str
    row: int
    grad: np.ndarray  # the gradient of its whole output, which is not copied
    sample: int  # the row of `grad` that belongs to its bag
    scale: float | np.ndarray  # under max pooling, 1 in the columns that the id won and 0 in the others

    @property
    def share(self) -> np.ndarray:
        """What the id adds to its row's gradient."""
        if isinstance(self.scale, np.ndarray):  # A column that it lost gives 0, even times infinity.
            return np.where(self.scale, self.grad[self.sample], 0)
        return self.scale * self.grad[self.sample]


Runs = dict[tuple[str, int], list[Pair]]  # the pairs of each table's rows


def linearize(
    tables: Sequence[Table],
    weights: Arrays,
    batch: Batch,
    grads: Arrays,
    sample_weights: SampleWeights | None = None,
) -> list[Pair]:
    """A pair for every id that counts, in the trainable outputs that `grads` names."""
    pairs = []
    for key, (table, feature) in _outputs(tables).items():
        if key in grads and table.trainable:
            for bag in _bags(table, feature, weights, batch, sample_weights):
                for i, row in enumerate(bag.ids):
                    if table.pooling_of(feature) == "max":
                        # Each column's gradient goes to the first row that holds its maximum.
                        scale = np.where(bag.rows.argmax(axis=0) == i, 1.0, 0.0)
                    else:
                        scale = bag.scales[i]
                    pairs.append(Pair(table.name, row, grads[key], bag.sample, scale))
    return pairs


def sort_pairs(pairs: Sequence[Pair]) -> Runs:
    """Sorting brings the pairs of a row together, as one run."""
    runs: Runs = {}
    for pair in sorted(pairs, key=lambda pair: (pair.table, pair.row)):
        runs.setdefault((pair.table, pair.row), []).append(pair)
    return runs


def group_by_row(
    tables: Sequence[Table],
    weights: Arrays,
    batch: Batch,
    grads: Arrays,
    sample_weights: SampleWeights | None = None,
) -> Runs:
    """The first half of a step. It reads no gradient, and writes nothing."""
    return sort_pairs(linearize(tables, weights, batch, grads, sample_weights))


def sum_run(run: Sequence[Pair]) -> np.ndarray:
    """The gradient of a row."""
    total = np.zeros(run[0].grad.shape[1])
    for pair in run:
        total += pair.share
    return total


def step_row(
    optimizer: Optimizer, t: int, weight: np.ndarray, state: Arrays, row: int | tuple[int, ...], g: np.ndarray
) -> None:
    """Run the rule on one row and its state, in place."""
    arrays = [weight, *state.values()]
    w, *row_state = (array[row].astype(np.float64) for array in arrays)
    result = optimizer.rule(t, w, g, *row_state)
    for array, value in zip(arrays, result if isinstance(result, tuple) else (result,), strict=True):
        array[row] = value


def step_runs(
    optimizers: Mapping[str, Optimizer],
    t: int | Mapping[str, int],
    weights: Arrays,
    states: Mapping[str, Arrays],
    runs: Runs,
) -> None:
    """The second half of a step. Each row's gradient is used as soon as it is summed, and never stored.

    A table's `t` counts the steps that it has taken part in, this one included. A table that is left out of
    a step keeps its count, so `t` may be a dict by table.
    """
    for (table, row), run in runs.items():
        own_t = t[table] if isinstance(t, Mapping) else t
        step_row(optimizers[table], own_t, weights[table], states[table], row, sum_run(run))


def gradients(
    tables: Sequence[Table],
    weights: Arrays,
    batch: Batch,
    grad: np.ndarray | Arrays,
    sample_weights: SampleWeights | None = None,
    max_gradient: float = np.inf,
) -> Gradients:
    """`{table: {row: gradient}}` for the trainable tables, given the gradient of `lookup`'s result.

    `grad` may also be a dict by output. The outputs that it leaves out take no part.
    """
    grads = {key: np.clip(g, -max_gradient, max_gradient) for key, g in _by_output(tables, grad).items()}
    sums: Gradients = {}
    for key, (described, _) in _outputs(tables).items():
        if key in grads and described.trainable:
            sums[described.name] = {}
    for (table, row), run in group_by_row(tables, weights, batch, grads, sample_weights).items():
        sums[table][row] = sum_run(run)
    return sums


def update(
    optimizer: Optimizer, t: int, weight: np.ndarray, state: Arrays, gradient: Mapping[int, np.ndarray]
) -> None:
    """Step `t`, in place: the rule runs once on each row that has a gradient, and on no other."""
    for row, g in gradient.items():
        step_row(optimizer, t, weight, state, row, g)


def dense_update(optimizer: Optimizer, t: int, param: np.ndarray, state: Arrays, grad: np.ndarray) -> None:
    """Step `t` of every row of an array, in place. A row is the last axis; a scalar is a row of one."""
    for row in np.ndindex(param.shape[:-1]):
        step_row(optimizer, t, param, state, row, np.asarray(grad, np.float64)[row])


# Other collections


def _unpooled(tables: Sequence[Table]) -> list[Table]:
    return [dataclasses.replace(table, features=list(table.features), pooling="sum") for table in tables]


def _one_per_bag(lists: Mapping[str, Sequence[Sequence[Value]]]) -> dict[str, list[list[Value]]]:
    return {feature: [[value] for bag in bags for value in bag] for feature, bags in lists.items()}


def unpooled_lookup(
    tables: Sequence[Table],
    weights: Arrays,
    batch: Batch,
    sample_weights: SampleWeights | None = None,
    features: Collection[str] | None = None,
) -> dict[str, np.ndarray]:
    """A row for each id, by output. That is a pooled lookup in which every id is a bag of its own."""
    scales = None if sample_weights is None else _one_per_bag(sample_weights)
    return pool_bags(_unpooled(tables), weights, _one_per_bag(batch), scales, features)


def unpooled_gradients(
    tables: Sequence[Table],
    weights: Arrays,
    batch: Batch,
    grads: Arrays,
    sample_weights: SampleWeights | None = None,
) -> Gradients:
    """As `gradients`, given those of some outputs of `unpooled_lookup`."""
    scales = None if sample_weights is None else _one_per_bag(sample_weights)
    return gradients(_unpooled(tables), weights, _one_per_bag(batch), grads, scales)


def dequantize(packed: np.ndarray, bits: int, dim: int, parameters: str = "float16") -> np.ndarray:
    """The `weights` that lookups see in a quantized table, whose rows are a scale, a bias, then the codes.

    >>> row = np.r_[np.float16([0.5, -1]).view("uint8"), np.uint8([0x40, 0x0F])]
    >>> dequantize(row[None], bits=4, dim=3).tolist()
    [[-1.0, 1.0, 6.5]]
    """
    out = np.zeros((len(packed), dim))
    header = 2 * np.dtype(parameters).itemsize
    for i, row in enumerate(map(bytes, packed)):
        scale, bias = np.frombuffer(row[:header], parameters).tolist()
        codes = int.from_bytes(row[header:], "little")  # so the first code is in the lowest bits
        out[i] = [scale * ((codes >> bits * column) % 2**bits) + bias for column in range(dim)]
    return out
