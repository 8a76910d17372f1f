"""A batch as an Arrow table."""

from typing import TYPE_CHECKING

import numpy as np

from jagged._columns.arrow import import_pyarrow
from jagged._ops.layout import Arrays, offsets_of
from jagged.backend.devices import CPU
from jagged.backend.dtypes import is_bfloat16

if TYPE_CHECKING:
    import pyarrow


def to_arrow(keys: tuple[str, ...], strides: tuple[int, ...], arrays: Arrays) -> "pyarrow.Table":
    """The batch is on the host, and has no inverse indices. The table shares its values and weights."""
    pa, _ = import_pyarrow()
    offsets = offsets_of(arrays).astype(np.int64)
    samples = max(strides, default=0)
    if len(set(strides)) > 1:
        raise ValueError(
            f"a table's columns need one length, but the keys have {min(strides)} to {samples} bags "
            "and no inverse_indices"
        )
    names = list(keys)
    flats = [arrays.values]
    if arrays.weights is not None:
        weight_names = [f"{key}_weights" for key in keys]
        if clashes := set(keys) & set(weight_names):
            raise ValueError(f"the key {min(clashes)!r} has the name of a column of weights; rename it")
        names += weight_names
        flats.append(arrays.weights)
    columns = []
    for flat in flats:
        flat = CPU.contiguous(flat, np.float32 if is_bfloat16(flat.dtype) else None)
        for k in range(len(keys)):
            # NumPy does the slicing, because an Arrow slice keeps its whole buffer, and pickles all of it.
            own = offsets[k * samples : (k + 1) * samples + 1]
            columns.append(pa.LargeListArray.from_arrays(own - own[0], pa.array(flat[own[0] : own[-1]])))
    return pa.Table.from_arrays(columns, names)
