"""Stepping rows whose gradients are already summed."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from jagged.backend import rows
from jagged.backend.devices import Device, device_of
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, item_kernel
from jagged.backend.runtime.device import Launch
from optim._compiler import fusion
from optim._compiler.fusion import ROWS, RowStep
from optim._compiler.tracing import TracedRule

_ONE = np.float32(1)
_ROWS_AHEAD = 8  # how far the CPU prefetches


@functools.cache
def _kernel(how: RowStep, gradients: Dense, every_row: bool) -> ItemKernel:
    new_row, add_row = rows.new_row(how.shape), rows.add_row(how.shape, gradients)
    load_step, step_row = fusion.load_step(how), fusion.step_row(how)
    prefetch_step, row_bytes = fusion.prefetch_step(how), gradients.row_bytes(how.shape.dim)

    @item_kernel
    def step_rows(
        item: int, lane: int, lanes: int, ids: Array, values: int, table: tuple[int, ...], step: int,
        numbers: tuple[np.float32, ...],
    ) -> None:  # fmt: skip
        row = item
        if not every_row:
            row = int(ids[item])
            prefetch_step(table, int(ids[min(item + _ROWS_AHEAD, len(ids) - 1)]))
        if 0 <= row < table[ROWS]:
            loaded, gradient = load_step(table, row), new_row()
            add_row(gradient, values + item * row_bytes, _ONE)
            step_row(gradient, loaded, table, row, step, numbers)

    return step_rows


class Written:
    """The memory that a step writes, as (start, stop) addresses."""

    def __init__(self, spans: Iterable[tuple[int, int]]) -> None:
        self._spans = sorted(spans)

    def overlap(self) -> bool:
        """Whether any memory would be written twice."""
        return any(first[1] > second[0] for first, second in itertools.pairwise(self._spans))

    def apart(self, device: Device, gradient: Array) -> Array:
        """`gradient`; or a copy if it lies here, since later rows would read what earlier ones wrote."""
        start = device.address(gradient)
        before_its_end = bisect.bisect(self._spans, (start + gradient.nbytes,))
        return gradient.copy() if before_its_end and self._spans[before_its_end - 1][1] > start else gradient


def spans_of(device: Device, arrays: Iterable[Array]) -> list[tuple[int, int]]:
    return [(start := device.address(array), start + array.nbytes) for array in arrays if array.size]


class Target:
    """A 2-D array and its state, ready to be stepped. `seed` and `origin` are as in `describe_table`."""

    def __init__(
        self, weights: Array, state: Sequence[Array], seed: int = 0, origin: tuple[int, int] = (0, 0),
        stochastic: bool = True,
    ) -> None:  # fmt: skip
        self.device, self.weights, self.state = device_of(weights), weights, list(state)
        self._table = tuple(fusion.describe_table(self.device, weights, state, seed, origin))
        self._stochastic, self._no_ids = stochastic, self.device.xp.empty(0, np.int64)
        self._last: tuple[object, ItemKernel, int] | None = None  # a variant, its kernel and its lanes

    def prepare(self, rule: TracedRule, t: int, ids: Array | None, gradients: Array) -> Launch:
        """Compile a step of the distinct rows `ids`, or of every row. `gradients` is float32."""
        device, last, address = self.device, self._last, self.device.address(gradients)
        assert gradients.dtype == FLOAT32
        variant = rule.program, address % 16, ids is None
        if last is None or last[0] != variant:
            how = fusion.row_step(device, [self.weights], self.state, self._stochastic, rule.program)
            source = Dense.on(device.name, "float32", 4 * how.shape.dim, address)
            last = self._last = variant, _kernel(how, source, ids is None), how.shape.lanes
        count, ids = (len(self.weights), self._no_ids) if ids is None else (len(ids), ids)
        arguments = (ids, address, self._table, t, rule.numbers)
        launch = device.prepare(last[1], count, *arguments, lanes=last[2], work=3 * gradients.nbytes)
        # The kernel has only the address of the gradients, so the launch must keep them alive.
        return lambda keep_alive=gradients: launch()  # type: ignore[misc]
