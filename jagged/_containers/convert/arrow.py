"""A batch as an Arrow table."""

from typing import TYPE_CHECKING, Protocol

import numpy as np

from jagged._columns.arrow import import_pyarrow
from jagged._columns.column import Bagged
from jagged.backend.devices import CPU
from jagged.backend.dtypes import Array, is_bfloat16

if TYPE_CHECKING:
    import pyarrow


class _Batch(Bagged, Protocol):
    def keys(self) -> list[str]: ...
    def offsets(self) -> Array: ...
    def stride_per_key(self) -> list[int]: ...


def to_arrow(batch: _Batch) -> "pyarrow.Table":
    """`batch` is on the host, and has no inverse indices. The table shares its values and weights."""
    pa, _ = import_pyarrow()
    keys, strides, offsets = batch.keys(), batch.stride_per_key(), batch.offsets().astype(np.int64)
    samples = max(strides, default=0)
    if len(set(strides)) > 1:
        raise ValueError(
            f"a table's columns need one length, but the keys have {min(strides)} to {samples} bags "
            "and no inverse_indices"
        )
    parts = [(keys, batch.values())]
    if (weights := batch.weights_or_none()) is not None:
        parts.append(([f"{key}_weights" for key in keys], weights))
        if clashes := set(keys) & set(parts[1][0]):
            raise ValueError(f"the key {min(clashes)!r} has the name of a column of weights; rename it")
    names, columns = [], []
    for part_names, flat in parts:
        flat = CPU.contiguous(flat, np.float32 if is_bfloat16(flat.dtype) else None)
        names += part_names
        for k in range(len(keys)):
            # Sliced by NumPy: an Arrow slice keeps its whole buffer, and pickles all of it.
            own = offsets[k * samples : (k + 1) * samples + 1]
            columns.append(pa.LargeListArray.from_arrays(own - own[0], pa.array(flat[own[0] : own[-1]])))
    return pa.Table.from_arrays(columns, names)
