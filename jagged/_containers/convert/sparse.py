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
from jagged._containers.convert.columns import Converted, assemble, check_samples, checked_keys
from jagged._containers.jagged_tensor import JaggedTensor


def from_scipy(matrices: Mapping[str, ColumnData], weighted: bool) -> Converted:
    if not isinstance(matrices, Mapping):
        raise TypeError(f"expected a dict such as {{'key': matrix}}, got {type(matrices).__name__}")
    keys = checked_keys(list(matrices))
    labelled = [(f"matrix {brief(key)}", matrix) for key, matrix in matrices.items()]
    for label, matrix in labelled:
        if not is_a(matrix, "scipy.sparse", "sparray", "spmatrix"):
            raise TypeError(f"{label} must be a SciPy sparse matrix, got {type(matrix).__name__}")
        if matrix.ndim != 2:
            raise ValueError(f"{label} must be 2-D, got shape {matrix.shape}")
    # The limit comes first, because CSR takes memory for every row.
    check_samples([(label, matrix.shape[0]) for label, matrix in labelled])
    columns = []
    weights = []
    for label, matrix in labelled:
        csr = matrix.tocsr()
        if not csr.has_canonical_format:
            csr = csr.copy()  # SciPy sorts such a matrix in place whenever it likes
        lengths = np.diff(csr.indptr)
        columns.append(Column(label, csr.indices[: csr.nnz], lengths=lengths))
        weights.append(
            replace(read_column(label, csr.data[: csr.nnz]), lengths=lengths) if weighted else None
        )
    return keys, assemble(columns, weights), {}


def to_scipy(key: str, bags: JaggedTensor, num_columns: int) -> Any:
    """One key's bags, which are on the host, as a `csr_array`."""
    from scipy.sparse import csr_array

    ids = bags.values()
    offsets = bags.offsets()
    if ids.dtype.kind not in "iu":
        raise TypeError(f"values must be integers to serve as columns, got {ids.dtype}")
    width = checked_integer(num_columns, "num_columns")
    # SciPy would take a bad column on trust, and read out of bounds later.
    if (outside := (ids < 0) | (ids >= width)).any():
        place = outside.argmax()
        sample = np.searchsorted(offsets, place, "right") - 1
        raise IndexError(f"key {key!r}, sample {sample}: id {ids[place]} is outside the {width} columns")
    # All three arrays are copied, because SciPy sorts and merges entries in place.
    weights = bags.weights_or_none()
    data = np.ones(len(ids), np.float32) if weights is None else weights.astype(np.float32)
    index = np.int32 if max(width, len(ids)) < 2**31 else np.int64
    return csr_array((data, ids.astype(index), offsets.astype(index)), shape=(len(bags), width))
