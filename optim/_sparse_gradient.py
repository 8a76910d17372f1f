"""The gradient of a few rows of a table."""

from __future__ import annotations

import numbers

from jagged._arguments import ArrayLike, as_array
from jagged._ids.encoder import Mark
from jagged.backend.devices import (
    CPU,
    Device,
    common_device,
    device_of,
    follows_data,
    get_device,
    move,
    to_host,
)
from jagged.backend.dtypes import FLOAT32, INT64, Array, is_real
from jagged.backend.kernels import item_kernel, lanes_for
from jagged.pickling import PickledByName

_LARGEST_TRUSTED_FACTOR = 1e6  # A larger one, or NaN, makes `apply` check a gradient again.


@item_kernel
def _sum_repeats(
    item: int, lane: int, lanes: int, values: Array, order: Array, starts: Array, out: Array
) -> None:
    for position in range(starts[item], starts[item + 1]):
        for column in range(lane, out.shape[1], lanes):
            out[item, column] += values[order[position], column]


@item_kernel
def _merge(
    item: int, lane: int, lanes: int, left: Array, right: Array, order: Array, starts: Array, out: Array
) -> None:
    """A run is a row of `left`, a row of `right`, or one of each. `order` counts on from one to the other."""
    first = int(order[starts[item]])
    last = int(order[starts[item + 1] - 1])
    total = out[item]
    row = left[first] if first < len(left) else right[first - len(left)]
    other = row if first == last else right[last - len(left)]
    for i in range((len(total) - lane + lanes - 1) // lanes):
        column = lane + i * lanes
        total[column] = row[column] if first == last else row[column] + other[column]


def _runs(device: Device, ids: Array) -> tuple[Array, Array, Array, int | None]:
    """The distinct ids, the order that groups them, where each group starts, and a count above them all."""
    xp = device.xp
    order = ids.argsort(kind="stable") if device is CPU else xp.argsort(ids)
    ascending = ids[order]
    ranks = xp.cumsum(ascending[1:] != ascending[:-1], dtype=INT64)
    ranks = xp.concatenate([xp.zeros(1, INT64), ranks])
    last, low, high = to_host(xp.concatenate([ranks[-1:], ascending[:1], ascending[-1:]])).tolist()
    starts = xp.searchsorted(ranks, xp.arange(last + 2, dtype=INT64))
    return ascending[starts[:-1]], order, starts, high + 1 if low >= 0 else None


class SparseGradient(PickledByName):
    """`values[i]`, in float32, is the gradient of row `rows[i]`. Rows are sorted and unique.

    Rows given in another order are sorted, and the gradients of repeats are summed.

    >>> total = SparseGradient([4, 1], [[1.0], [2.0]]) + 10 * SparseGradient([4], [[3.0]])
    >>> total.rows, total.values.ravel()
    (array([1, 4]), array([ 2., 31.], dtype=float32))
    """

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to __rmul__
    _known_finite = False  # If a collection has checked the values, `apply` need not wait for a GPU to do so.
    # For each batch that it came from: the encoder's mark, and the rows. `apply` refuses them once stale.
    _origins: tuple[tuple[Mark, Array], ...] = ()

    @follows_data
    def __init__(self, rows: ArrayLike, values: ArrayLike) -> None:
        sums = as_array(values, "values")
        ids = as_array(rows, "rows")
        device = device_of(sums)
        ids = to_host(ids) if device is CPU else ids
        if ids.dtype.kind not in "iu" and ids.size:
            raise TypeError(f"rows must be integers, got {ids.dtype}")
        if not is_real(sums.dtype):
            raise TypeError(f"values must be real numbers, got {sums.dtype}")
        if ids.ndim != 1 or sums.ndim != 2 or len(sums) != len(ids):
            raise ValueError(f"rows must be (n,) and values (n, dim), got {ids.shape} and {sums.shape}")
        home = device_of(ids)
        if home is CPU and ids.dtype.kind == "u" and ids.size and ids.max() >= 2**63:
            raise IndexError(f"row {ids.max()} is outside any table")
        ids = ids.astype(INT64)
        sums = device.contiguous(sums, FLOAT32)
        below: int | None = 0
        if len(ids) and (home is not CPU or (ids[1:] <= ids[:-1]).any()):
            ids, order, starts, below = _runs(home, ids)
            repeats = sums
            sums = device.xp.zeros((len(ids), repeats.shape[1]), FLOAT32)
            arguments = (repeats, move(order, device), move(starts, device), sums)
            device.launch(
                _sum_repeats, len(ids), *arguments, lanes=lanes_for(sums.shape[1]), work=repeats.nbytes
            )
        elif len(ids):
            below = int(ids[-1]) + 1 if ids[0] >= 0 else None
        self._keep(move(ids, device), sums, below)

    def _keep(self, rows: Array, values: Array, below: int | None) -> None:
        self._device = device_of(values)
        self._rows = rows
        self._values = values
        self._below = below  # all rows are in range(below), so `apply` need not wait for a GPU to check
        if self._device is CPU:
            rows.flags.writeable = False

    @property
    def rows(self) -> Array:
        """The int64 rows, in ascending order."""
        return self._rows

    @property
    def values(self) -> Array:
        """Their `(rows, dim)` float32 gradients."""
        self._known_finite = False  # The caller may change them.
        return self._values

    @follows_data
    def __add__(self, other: SparseGradient | int) -> SparseGradient:
        if isinstance(other, int) and other == 0:  # where the built-in sum starts
            return self
        if not isinstance(other, SparseGradient):
            return NotImplemented
        if self._values.shape[1] != other._values.shape[1]:
            raise ValueError(
                f"cannot add gradients of dims {self._values.shape[1]} and {other._values.shape[1]}"
            )
        device = common_device(left=self._values, right=other._values)
        dim = self._values.shape[1]
        if not len(self.rows) + len(other.rows):
            return self * 1
        rows, order, starts, below = _runs(device, device.xp.concatenate([self.rows, other.rows]))
        sums = device.rows((len(rows), dim), FLOAT32)
        arguments = (self._values, other._values, order, starts, sums)
        device.launch(_merge, len(rows), *arguments, lanes=lanes_for(dim), work=2 * sums.nbytes)
        total = trusted_gradient(rows, sums, below, self._known_finite and other._known_finite)
        total._origins = self._origins + other._origins
        return total

    @follows_data
    def __mul__(self, factor: float) -> SparseGradient:
        if not isinstance(factor, numbers.Real):
            return NotImplemented
        known_finite = self._known_finite and abs(float(factor)) < _LARGEST_TRUSTED_FACTOR
        scaled = trusted_gradient(self._rows, self._values * float(factor), self._below, known_finite)
        scaled._origins = self._origins
        return scaled

    __radd__ = __add__
    __rmul__ = __mul__

    def __getstate__(self) -> dict[str, object]:
        return {"_rows": to_host(self._rows), "_values": to_host(self._values), "device": self._device.name}

    def __setstate__(self, state: dict[str, Array]) -> None:
        device = get_device(state.get("device") or device_of(state["_values"]))
        SparseGradient.__init__(self, state["_rows"], move(state["_values"], device))

    def __copy__(self) -> SparseGradient:
        twin = trusted_gradient(self._rows, self.values, self._below)
        twin._origins = self._origins
        return twin

    def __deepcopy__(self, memo: dict[int, object]) -> SparseGradient:
        return self * 1

    def __repr__(self) -> str:
        return f"SparseGradient({len(self._values)} rows of dim {self._values.shape[1]})"


def trusted_gradient(
    rows: Array, values: Array, below: int | None, known_finite: bool = False
) -> SparseGradient:
    """No check or copy: `rows` are ascending int64 in `range(below)`, and `values` contiguous float32."""
    gradient = SparseGradient.__new__(SparseGradient)
    gradient._keep(rows, values, below)
    gradient._known_finite = known_finite
    return gradient


def check_fits(gradient: SparseGradient, weights: Array, name: str) -> None:
    """Refuse what is not a gradient of some rows of `weights`."""
    if not isinstance(gradient, SparseGradient):
        raise TypeError(f"the gradient of {name} must be a SparseGradient, got {type(gradient).__name__}")
    common_device(weight=weights, gradient=gradient._values)
    count, dim = weights.shape
    rows = gradient.rows
    if gradient._values.shape != (len(rows), dim):
        raise ValueError(f"{name} has dim {dim}, but its gradient has shape {gradient._values.shape}")
    if len(rows) and (gradient._below is None or gradient._below > count):
        for row in (*to_host(rows[:1]), *to_host(rows[-1:])):
            if not 0 <= row < count:
                raise IndexError(f"row {row} is outside {name}, which has {count} rows")
