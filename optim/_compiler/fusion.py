"""A traced rule as a row primitive, for kernels to call once a row's gradient is summed.

loaded = load_row_and_state(spec)(table, row)
...  # add up the row's gradient
apply_rule(spec)(gradient, loaded, table, row, t, numbers)
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from jagged.backend import rows
from jagged.backend.compiler.emitter import Buffer, Emitter, Piece, Pointer, Vector
from jagged.backend.compiler.primitives import ROW, primitive
from jagged.backend.devices import Device
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense
from jagged.backend.rows import RowShape
from optim._compiler.evaluation import PER_ROW_PIECE, Evaluator
from optim._compiler.tracing import Program

# A table is described to kernels by int64 fields. The addresses of its state come last.
ADDRESS, ROWS, SEED, FIRST_COLUMN, STATE = range(5)

_MAX_PRELOADED = 32  # floats in a lane's registers
_GOLDEN = 0x9E37_79B9_7F4A_7C15


def describe_table(
    device: Device, weights: Array, state: Iterable[Array], seed: int = 0, origin: tuple[int, int] = (0, 0)
) -> list[int]:
    """The fields above. A shard gives its first row and column, so it rounds as the whole table would."""
    first_row, first_column = origin
    seed = (seed + first_row * _GOLDEN + 2**63) % 2**64 - 2**63
    return [device.address(weights), len(weights), seed, first_column, *map(device.address, state)]


class RuleSpec(NamedTuple):
    """Everything that the code for stepping a row depends on."""

    shape: RowShape
    weights: Dense
    state: Dense  # the format of per-element state
    stochastic: bool
    program: Program
    preloaded: bool  # whether `load_row_and_state` reads into registers


def rule_spec(
    device: Device, weights: list[Array], state: list[Array], stochastic: bool, program: Program
) -> RuleSpec:
    """How to step rows of any of `weights`, which share a dim and a dtype."""
    dim = weights[0].shape[1]
    dtype = weights[0].dtype
    if [array.ndim == 2 for array in state] != list(program.per_element) * len(weights):
        raise ValueError("the optimizer's `state` is no longer what it was when the table's state was made")
    per_element_state = [array for array in state if array.ndim == 2]
    shape = RowShape.on(device.name, dim, dtype.itemsize)
    return RuleSpec(
        shape=shape,
        weights=Dense.on(device.name, dtype.name, dim * dtype.itemsize, *map(device.address, weights)),
        state=Dense.on(device.name, "float32", dim * 4, *map(device.address, per_element_state)),
        stochastic=stochastic and dtype != np.float32,
        program=program,
        preloaded=device.name == "cuda"
        and shape.floats_per_lane * (1 + sum(program.per_element)) <= _MAX_PRELOADED,
    )


class _Stored(NamedTuple):
    """Where the row, or one piece of its state, lies in memory."""

    address: Vector
    size: int  # in bytes
    format: Dense | None  # None for per-row state, which is one float32

    def load(self, m: Emitter, piece: Piece) -> Vector:
        if self.format is None:
            return m.load(self.address, np.float32, 1, 4)
        return self.format.reader(m, self.address)(piece)


def _row_and_state(spec: RuleSpec, table: Pointer, row: Vector) -> list[_Stored]:
    size = spec.weights.row_bytes(spec.shape.dim)
    stored = [_Stored(table[ADDRESS] + row * size, size, spec.weights)]
    for i, per_element in enumerate(spec.program.per_element):
        size = 4 * spec.shape.dim if per_element else 4
        stored.append(_Stored(table[STATE + i] + row * size, size, spec.state if per_element else None))
    return stored


@primitive()
def prefetch_row_and_state(m: Emitter, spec: RuleSpec, /, table: Pointer, row: Vector) -> None:
    """Start loading all that `apply_rule` will touch. On CUDA it does nothing."""
    for stored in _row_and_state(spec, table, row):
        rows.prefetch_span(m, stored.size, stored.address)


@primitive(ROW)
def load_row_and_state(m: Emitter, spec: RuleSpec, /, table: Pointer, row: Vector) -> Buffer:
    """The row and its state, if `spec.preloaded`. Called first, these loads overlap with the gradients'."""
    if not spec.preloaded:
        return m.buffer(1)
    floats_per_lane = spec.shape.floats_per_lane
    row_and_state = _row_and_state(spec, table, row)
    loaded = m.buffer(floats_per_lane * len(row_and_state))
    for i, stored in enumerate(row_and_state):
        for piece in spec.shape.pieces(m) if stored.format else [PER_ROW_PIECE]:
            m.write(loaded, i * floats_per_lane + piece.slot, stored.load(m, piece))
    return loaded


@primitive()
def apply_rule(
    m: Emitter,
    spec: RuleSpec,
    /,
    gradient: Buffer,
    loaded: Buffer,
    table: Pointer,
    row: Vector,
    t: Vector,
    numbers: list[Vector],
) -> None:
    """Step one row and its state. `loaded` comes from `load_row_and_state`."""
    shape = spec.shape
    program = spec.program
    row_and_state = _row_and_state(spec, table, row)

    def read(position: int, piece: Piece) -> Vector:
        """The rule's inputs are the row, the gradient and then the state."""
        if position == 1:
            return m.read(gradient, piece.slot, piece.width)
        i = max(position - 1, 0)
        if spec.preloaded:
            return m.read(loaded, i * shape.floats_per_lane + piece.slot, piece.width)
        return row_and_state[i].load(m, piece)

    input_shapes = [shape, shape, *(shape if per_element else None for per_element in program.per_element)]
    evaluator = Evaluator(m, program.nodes, input_shapes, read, numbers)

    state_outputs = list(zip(program.outputs[1:], row_and_state[1:]))
    per_element = [(node, stored.address) for node, stored in state_outputs if stored.format]
    per_row = [(node, stored.address) for node, stored in state_outputs if not stored.format]
    if shape.lanes > 1 and (per_row or shape.dim < shape.lanes * shape.width):
        m.synchronize(shape.lanes)  # lanes have read values that others are about to write

    noise = _rounding_noise(m, table, row, t) if spec.stochastic else lambda piece: None
    wanted = [program.outputs[0], *(node for node, _ in per_element)]
    for piece in shape.pieces(m):
        new_row, *new_state = evaluator.pieces_of(wanted, piece)
        spec.weights.store(m, row_and_state[0].address, piece, new_row, noise(piece))
        for value, (_, address) in zip(new_state, per_element):
            spec.state.store(m, address, piece, value)
    if per_row:
        for _ in m.when(m.lane(shape.lanes) == 0):
            for node, address in per_row:
                m.store(address, evaluator.per_row[node], 4)


def _mix(x: Vector) -> Vector:
    """The finalizer of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58_476D_1CE4_E5B9
    x = (x ^ (x >> 27)) * 0x94D0_49BB_1331_11EB
    return x ^ (x >> 31)


def _rounding_noise(m: Emitter, table: Pointer, row: Vector, t: Vector) -> Callable[[Piece], Vector]:
    """16 random bits per element, a pure function of (seed, table, step, row, column)."""
    of_row = _mix(m.cast(table[SEED], np.uint64) + m.cast(row, np.uint64) * _GOLDEN)
    key = m.cast(_mix(of_row + m.cast(t, np.uint64)), np.uint32)

    def noise(piece: Piece) -> Vector:
        first_column = m.cast(table[FIRST_COLUMN] + piece.column, np.uint32)
        x = key + (first_column + m.constant(range(piece.width), np.uint32)) * (_GOLDEN >> 32)
        x = (x ^ (x >> 16)) * 0x85EB_CA6B  # the finalizer of MurmurHash3
        return ((x ^ (x >> 13)) * 0xC2B2_AE35) >> 16

    return noise
