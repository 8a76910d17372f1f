"""Small dense arrays, stepped together. One by one, Python would take far longer than the kernels."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jagged.backend import rows
from jagged.backend.devices import Device
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, item_kernel
from jagged.backend.runtime.device import Launch
from optim._compiler import fusion
from optim._compiler.fusion import RuleSpec
from optim._compiler.tracing import Numbers, Program
from optim._step import launch_with

MAX_ELEMENTS = 1 << 18  # of all the arrays
PACKED_DIM = 32
_ONE = np.float32(1)
# What the kernel is told of each row: its table, its number there, and where its gradient starts.
_TABLE, _ROW, _ELEMENT = range(3)


@functools.cache
def _kernel(spec: RuleSpec, gradient_format: Dense) -> ItemKernel:
    new_row = rows.new_row(spec.shape)
    add_row = rows.add_row(spec.shape, gradient_format)
    load_row_and_state = fusion.load_row_and_state(spec)
    apply_rule = fusion.apply_rule(spec)

    @item_kernel
    def step_packed_rows(
        item: int,
        lane: int,
        lanes: int,
        places: Array,
        tables: Array,
        gradients: int,
        t: int,
        numbers: Numbers,
    ) -> None:
        table = tables[places[item, _TABLE]]
        row = int(places[item, _ROW])
        loaded = load_row_and_state(table, row)
        gradient = new_row()
        add_row(gradient, gradients + 4 * int(places[item, _ELEMENT]), _ONE)
        apply_rule(gradient, loaded, table, row, t, numbers)

    return step_packed_rows


class _Call(NamedTuple):
    kernel: ItemKernel
    lanes: int
    places: Array
    tables: Array


class Pack:
    """Float32 arrays under a rule that treats all elements alike. Each comes in a list with its state.

    Whatever their shapes, one launch steps them in rows of `PACKED_DIM`, and one steps what is left over.
    """

    def __init__(self, device: Device, parameters: Sequence[Sequence[Array]], program: Program) -> None:
        self.device = device
        self.program = program
        self._is_compiled = False
        self._calls: list[_Call] = []
        for dim in (PACKED_DIM, 1):
            tables: list[list[Array]] = []
            places = []
            first_element = 0
            for arrays in parameters:
                size = arrays[0].size
                in_whole_rows = size - size % PACKED_DIM
                start = 0 if dim == PACKED_DIM else in_whole_rows
                stop = in_whole_rows if dim == PACKED_DIM else size
                if start < stop:
                    elements = range(first_element + start, first_element + stop, dim)
                    places += [(len(tables), row, element) for row, element in enumerate(elements)]
                    tables.append([array.reshape(-1)[start:stop].reshape(-1, dim) for array in arrays])
                first_element += size
            if tables:
                self._calls.append(self._describe(tables, places))

    def _describe(self, tables: list[list[Array]], places: list[tuple[int, int, int]]) -> _Call:
        device = self.device
        weights = [table[0] for table in tables]
        state = [array for table in tables for array in table[1:]]
        spec = fusion.rule_spec(device, weights, state, False, self.program)
        described = [fusion.describe_table(device, table[0], table[1:]) for table in tables]
        return _Call(
            kernel=_kernel(spec, Dense.on(device.name, "float32", 4)),
            lanes=spec.shape.lanes,
            places=device.put(np.array(places, np.int64)),
            tables=device.put(np.array(described, np.int64)),
        )

    def prepare(self, t: int, numbers: Numbers, gradients: Array) -> list[Launch]:
        """Compile a step. `gradients` lie end to end, in float32."""
        address = self.device.address(gradients)
        launches: list[Launch] = []
        for kernel, lanes, places, tables in self._calls:
            arguments = (kernel, len(places), places, tables, address, t, numbers)
            if self._is_compiled:  # Preparing again would take as long as the kernel does.
                launch: Launch = functools.partial(self.device.launch, *arguments, lanes=lanes)
            else:
                launch = self.device.prepare(*arguments, lanes=lanes)
            launches.append(functools.partial(launch_with, launch, gradients))
        self._is_compiled = True
        return launches
