"""SciPy sparse matrices, with a row for each sample and a column for each id."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from jagged._arguments import checked_integer
from jagged._columns.column import Column, is_a
from jagged._columns.frames import ColumnData
from jagged._columns.messages import brief
from jagged._columns.sources import read_column
from jagged._containers.by_key import views
from jagged._containers.convert.batch import Arguments, assemble, check_samples, checked_keys
from jagged._containers.key_layout import KeyLayout, look_up
from jagged._ops.layout import Bags, lengths_of, offsets_of


def from_scipy(matrices: Mapping[str, ColumnData], weighted: bool) -> Arguments:
    if not isinstance(matrices, Mapping):
        raise TypeError(f"expected a dict such as {{'key': matrix}}, got {type(matrices).__name__}")
    keys, columns, weights = checked_keys(list(matrices)), [], []
    labelled = [(f"matrix {brief(key)}", matrix) for key, matrix in matrices.items()]
    for label, matrix in labelled:
        if not is_a(matrix, "scipy.sparse", "sparray", "spmatrix"):
            raise TypeError(f"{label} must be a SciPy sparse matrix, got {type(matrix).__name__}")
        if matrix.ndim != 2:
            raise ValueError(f"{label} must be 2-D, got shape {matrix.shape}")
    # Before CSR, which takes memory for every row.
    check_samples([(label, matrix.shape[0]) for label, matrix in labelled])
    for label, matrix in labelled:
        csr = matrix.tocsr()
        if not csr.has_canonical_format:
            csr = csr.copy()  # SciPy sorts such a matrix in place whenever it likes
        lengths = np.diff(csr.indptr)
        columns.append(Column(label, csr.indices[: csr.nnz], lengths=lengths))
        weights.append(
            replace(read_column(label, csr.data[: csr.nnz]), lengths=lengths) if weighted else None
        )
    return assemble(keys, columns, weights)


def to_scipy(layout: KeyLayout, bags: Bags, num_columns: int | Mapping[str, int]) -> dict[str, Any]:
    """`bags` is on the host, and the layout has no inverse indices."""
    from scipy.sparse import csr_array

    if bags.values.dtype.kind not in "iu":
        raise TypeError(f"values must be integers to serve as columns, got {bags.values.dtype}")
    widths = num_columns if isinstance(num_columns, Mapping) else dict.fromkeys(layout.keys, num_columns)
    matrices, bags = {}, bags._replace(lengths=lengths_of(bags))
    for key, width in widths.items():
        k, width = look_up(key, layout.positions), checked_integer(width, "num_columns")
        own = views(layout, bags, k, k + 1)
        ids, offsets, weights = own.values, offsets_of(own), own.weights
        # SciPy would take a bad column on trust, and read out of bounds later.
        if (outside := (ids < 0) | (ids >= width)).any():
            place = outside.argmax()
            sample = np.searchsorted(offsets, place, "right") - 1
            raise IndexError(f"key {key!r}, sample {sample}: id {ids[place]} is outside the {width} columns")
        # Copies, because SciPy sorts and merges entries in place.
        data = np.ones(len(ids), np.float32) if weights is None else weights.astype(np.float32)
        index = np.int32 if max(width, len(ids)) < 2**31 else np.int64
        arrays = data, ids.astype(index), offsets.astype(index)
        matrices[key] = csr_array(arrays, shape=(len(offsets) - 1, width))
    return matrices
