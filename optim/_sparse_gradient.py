"""The gradient of a few rows of a table."""

import numbers
from typing import Any

import numpy as np

from jagged.backend.devices import CPU, common_device, device_of, to_host
from jagged.backend.dtypes import FLOAT32, Array, is_real
from jagged.backend.kernels import item_kernel, lanes_for


@item_kernel
def _sum_repeats(
    item: int, lane: int, lanes: int, values: Array, order: Array, starts: Array, out: Array
) -> None:
    for position in range(starts[item], starts[item + 1]):
        for column in range(lane, out.shape[1], lanes):
            out[item, column] += values[order[position], column]


class SparseGradient:
    """`values[i]`, in float32, is the gradient of row `rows[i]`. Rows are sorted and unique.

    Rows given in another order are sorted, and the gradients of repeats are summed.

    >>> total = SparseGradient([4, 1], [[1.0], [2.0]]) + 10 * SparseGradient([4], [[3.0]])
    >>> total.rows, total.values.ravel()
    (array([1, 4]), array([ 2., 31.], dtype=float32))
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to __rmul__

    def __init__(self, rows: Any, values: Any) -> None:
        device = device_of(values)
        ids = np.asarray(to_host(rows))
        values = np.asarray(values) if device is CPU else values
        if ids.dtype.kind not in "iu" and ids.size:
            raise TypeError(f"rows must be integers, got {ids.dtype}")
        if not is_real(values.dtype):
            raise TypeError(f"values must be real numbers, got {values.dtype}")
        if ids.ndim != 1 or values.ndim != 2 or len(values) != len(ids):
            raise ValueError(f"rows must be (n,) and values (n, dim), got {ids.shape} and {values.shape}")
        if ids.dtype.kind == "u" and ids.size and ids.max() >= 2**63:
            raise IndexError(f"row {ids.max()} is outside any table")
        ids, values = ids.astype(np.int64), device.contiguous(values, FLOAT32)
        if (ids[1:] <= ids[:-1]).any():
            order = np.argsort(ids, kind="stable")
            ids, starts = np.unique(ids[order], return_index=True)
            repeats, values = values, device.xp.zeros((len(ids), values.shape[1]), FLOAT32)
            runs = device.put(order), device.put(np.append(starts, len(order)))
            lanes = lanes_for(values.shape[1])
            device.launch(_sum_repeats, len(ids), repeats, *runs, values, lanes=lanes, work=repeats.nbytes)
        ids.flags.writeable = False
        self._host_rows = ids  # lets `apply` check the rows without waiting for a device
        self._rows, self._values = device.put(ids), values

    @property
    def rows(self) -> Array:
        return self._rows

    @property
    def values(self) -> Array:
        return self._values

    def __add__(self, other: Any) -> "SparseGradient":
        if isinstance(other, int) and other == 0:  # where the built-in sum starts
            return self
        if not isinstance(other, SparseGradient):
            return NotImplemented
        if self.values.shape[1] != other.values.shape[1]:
            raise ValueError(
                f"cannot add gradients of dims {self.values.shape[1]} and {other.values.shape[1]}"
            )
        xp = common_device(left=self.values, right=other.values).xp
        rows = np.concatenate([self._host_rows, other._host_rows])
        return SparseGradient(rows, xp.concatenate([self.values, other.values]))

    def __mul__(self, factor: Any) -> "SparseGradient":
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        return SparseGradient(self._host_rows, self.values * float(factor))

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"SparseGradient({len(self.values)} rows of dim {self.values.shape[1]})"
