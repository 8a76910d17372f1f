"""Stepping rows whose gradients are already summed.

The kernel is an `item_kernel`, so one function is both the `@njit` and the `@cuda.jit` kernel. An item is
a row. On the CPU one thread owns it; on CUDA a group of lanes does, and each lane owns some of its columns.
"""

import functools
from collections.abc import Sequence

import numpy as np

from jagged.backend import rows
from jagged.backend.devices import device_of
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, item_kernel
from jagged.backend.runtime.device import Launch
from optim._compiler import fusion
from optim._compiler.fusion import ROWS, RuleSpec
from optim._compiler.tracing import Numbers, TracedRule

_ONE = np.float32(1)
_ROWS_AHEAD = 8  # how far the CPU prefetches


@functools.cache
def step_kernel(spec: RuleSpec, gradient_format: Dense, every_row: bool) -> ItemKernel:
    new_row = rows.new_row(spec.shape)
    add_row = rows.add_row(spec.shape, gradient_format)
    prefetch_row_and_state = fusion.prefetch_row_and_state(spec)
    load_row_and_state = fusion.load_row_and_state(spec)
    apply_rule = fusion.apply_rule(spec)
    row_bytes = gradient_format.row_bytes(spec.shape.dim)

    @item_kernel
    def step_rows(
        item: int,
        lane: int,
        lanes: int,
        ids: Array,
        gradients: int,
        table: tuple[int, ...],
        t: int,
        numbers: Numbers,
    ) -> None:
        row = item
        if not every_row:
            row = int(ids[item])
            prefetch_row_and_state(table, int(ids[min(item + _ROWS_AHEAD, len(ids) - 1)]))
        if 0 <= row < table[ROWS]:
            loaded = load_row_and_state(table, row)
            gradient = new_row()
            add_row(gradient, gradients + item * row_bytes, _ONE)
            apply_rule(gradient, loaded, table, row, t, numbers)

    return step_rows


class Target:
    """A 2-D array and its state, ready to be stepped. `seed` and `origin` are as in `describe_table`."""

    def __init__(
        self,
        weights: Array,
        state: Sequence[Array],
        seed: int = 0,
        origin: tuple[int, int] = (0, 0),
        stochastic: bool = True,
    ) -> None:
        self._device = device_of(weights)
        self._weights = weights
        self._state = list(state)
        self._stochastic = stochastic
        self._table = tuple(fusion.describe_table(self._device, weights, state, seed, origin))
        self._no_ids = self._device.xp.empty(0, np.int64)
        # Hashing a rule is slow, so the last kernel is remembered, with its lanes and what it was made for.
        self._last: tuple[ItemKernel, int, object] | None = None

    def _kernel(self, rule: TracedRule, address: int, every_row: bool) -> tuple[ItemKernel, int]:
        variant = (rule.program, address % 16, every_row)
        last = self._last
        if last is None or last[2] != variant:
            spec = fusion.rule_spec(
                self._device, [self._weights], self._state, self._stochastic, rule.program
            )
            gradient_format = Dense.on(self._device.name, "float32", 4 * spec.shape.dim, address)
            last = self._last = (step_kernel(spec, gradient_format, every_row), spec.shape.lanes, variant)
        return last[:2]

    def prepare(self, rule: TracedRule, t: int, ids: Array | None, gradients: Array) -> Launch:
        """Compile a step of the distinct rows `ids`, or of every row. `gradients` is contiguous float32."""
        assert gradients.dtype == FLOAT32
        address = self._device.address(gradients)
        kernel, lanes = self._kernel(rule, address, ids is None)
        count = len(self._weights if ids is None else ids)
        arguments = (self._no_ids if ids is None else ids, address, self._table, t, rule.numbers)
        launch = self._device.prepare(kernel, count, *arguments, lanes=lanes, work=3 * gradients.nbytes)
        return functools.partial(launch_with, launch, gradients)


def launch_with(launch: Launch, gradients: Array) -> None:
    """A kernel has only the address of `gradients`. Being an argument here keeps them alive."""
    launch()
