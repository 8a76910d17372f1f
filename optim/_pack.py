"""Small dense arrays, stepped together. One by one, Python would take far longer than the kernels."""

import functools
from collections.abc import Sequence

import numpy as np

from jagged.backend import rows
from jagged.backend.devices import Device
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, item_kernel
from jagged.backend.runtime.device import Launch
from optim._compiler import fusion
from optim._compiler.fusion import RowStep
from optim._compiler.tracing import Program, TracedRule

MAX_ELEMENTS = 1 << 18  # of all the arrays
_DIM = 32
_ONE = np.float32(1)


@functools.cache
def _kernel(how: RowStep, gradients: Dense) -> ItemKernel:
    new_row, add_row = rows.new_row(how.shape), rows.add_row(how.shape, gradients)
    load_step, step_row = fusion.load_step(how), fusion.step_row(how)

    @item_kernel
    def step_packed_rows(
        item: int, lane: int, lanes: int, places: Array, tables: Array, values: int, step: int,
        numbers: tuple[np.float32, ...],
    ) -> None:  # fmt: skip
        table, row, element = tables[places[item, 0]], int(places[item, 1]), int(places[item, 2])
        loaded, gradient = load_step(table, row), new_row()
        add_row(gradient, values + 4 * element, _ONE)
        step_row(gradient, loaded, table, row, step, numbers)

    return step_packed_rows


class Pack:
    """Float32 arrays, each followed by its state, under a rule that treats all elements alike.

    Whatever their shapes, one launch steps them in rows of `_DIM`, and one steps the elements left over.
    """

    def __init__(self, device: Device, arrays: Sequence[Sequence[Array]], program: Program) -> None:
        self.device, self.program, self._launches = device, program, []
        for dim in (_DIM, 1):
            parts: list[list[Array]] = []
            places, start = [], 0  # a row's part, its number there, and where its gradient starts
            for own in arrays:
                size = own[0].size
                low, high = (0, size - size % _DIM) if dim == _DIM else (size - size % _DIM, size)
                if low < high:
                    places += [
                        (len(parts), *place) for place in enumerate(range(start + low, start + high, dim))
                    ]
                    parts.append([array.reshape(-1)[low:high].reshape(-1, dim) for array in own])
                start += size
            if parts:
                state = [array for part in parts for array in part[1:]]
                how = fusion.row_step(device, [part[0] for part in parts], state, False, program)
                tables = [fusion.describe_table(device, part[0], part[1:]) for part in parts]
                where = [device.put(np.array(table, np.int64)) for table in (places, tables)]
                kernel = _kernel(how, Dense.on(device.name, "float32", 4))
                self._launches.append((kernel, len(places), where, how.shape.lanes))

    def prepare(self, rule: TracedRule, t: int, values: Array) -> list[Launch]:
        """Compile a step. `values` is the float32 gradients end to end; the caller keeps it alive."""
        arguments = self.device.address(values), t, rule.numbers
        return [
            self.device.prepare(kernel, count, *where, *arguments, lanes=lanes)
            for kernel, count, where, lanes in self._launches
        ]
