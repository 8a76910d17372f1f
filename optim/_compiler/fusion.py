"""A traced rule as a row primitive, for kernels to call once a row's gradient is summed."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jagged.backend import rows
from jagged.backend.compiler.emitter import Buffer, Emitter, Piece, Pointer, Vector
from jagged.backend.compiler.primitives import ROW, primitive
from jagged.backend.devices import Device
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense
from jagged.backend.rows import RowShape, RowSum
from optim._compiler.tracing import Program

# A table is described to kernels by int64 fields; the addresses of its state come last.
ADDRESS, ROWS, SEED, FIRST_COLUMN, STATE = range(5)

_PER_ROW = Piece(0, 0, 1)
_MOST_PRELOADED = 32  # floats in a lane's registers
_GOLDEN = 0x9E37_79B9_7F4A_7C15


def describe_table(
    device: Device, weights: Array, state: Iterable[Array], seed: int = 0, origin: tuple[int, int] = (0, 0)
) -> list[int]:
    """The fields above. A shard gives its `origin`, so that it rounds as the whole table would."""
    seed = (seed + origin[0] * _GOLDEN + 2**63) % 2**64 - 2**63
    return [device.address(weights), len(weights), seed, origin[1], *map(device.address, state)]


class RuleSpec(NamedTuple):
    """Everything that the code for stepping a row depends on."""

    shape: RowShape
    weights: Dense
    state: Dense  # the format of per-element state
    stochastic: bool
    program: Program
    preloaded: bool  # whether `load_row_and_state` reads the row and its state into registers


def _truth(compare: Callable[..., Any]) -> Callable[..., Any]:
    return lambda m, a, b: m.where(compare(a, b), m.constant(1, np.float32), 0.0)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": lambda m, a, b: a + b,
    "subtract": lambda m, a, b: a - b,
    "multiply": lambda m, a, b: a * b,
    "divide": lambda m, a, b: a / b,
    "negative": lambda m, a: a * -1.0,
    "power": lambda m, a, b: m.power(a, b),
    "sqrt": lambda m, a: m.sqrt(a),
    "exp": lambda m, a: m.exp(a),
    "log": lambda m, a: m.log(a),
    "absolute": lambda m, a: m.abs(a),
    "sign": lambda m, a: m.where(a > 0, 1.0, m.where(a < 0, -1.0, m.abs(a))),
    "minimum": rows.minimum,
    "maximum": rows.maximum,
    "where": lambda m, condition, a, b: m.where(condition != 0, a, b),
    "less": _truth(operator.lt),
    "less_equal": _truth(operator.le),
    "greater": _truth(operator.gt),
    "greater_equal": _truth(operator.ge),
    "equal": _truth(operator.eq),
    "not_equal": _truth(operator.ne),
}


def _schedule(program: Program) -> tuple[list[bool], list[int]]:
    """For each node: whether it is a row, and how many sums must finish, one after another, first."""
    is_row: list[bool] = []
    depth: list[int] = []
    for operation, *operands in program.nodes:
        if operation in ("input", "number"):
            is_row.append(operation == "input" and (True, True, *program.per_element)[operands[0]])
            depth.append(0)
        else:
            is_row.append(operation != "sum" and any(is_row[node] for node in operands))
            depth.append(max(depth[node] for node in operands) + (operation == "sum"))
    return is_row, depth


def _mix(x: Vector) -> Vector:
    """The finalizer of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58_476D_1CE4_E5B9
    x = (x ^ (x >> 27)) * 0x94D0_49BB_1331_11EB
    return x ^ (x >> 31)


def _rounding_noise(m: Emitter, table: Pointer, row: Vector, step: Vector) -> Callable[[Piece], Vector]:
    """16 random bits per element, a pure function of (seed, table, step, row, column)."""
    seed, row, step = (m.cast(value, np.uint64) for value in (table[SEED], row, step))
    key = m.cast(_mix(_mix(seed + row * _GOLDEN) + step), np.uint32)

    def noise(piece: Piece) -> Vector:
        columns = m.cast(table[FIRST_COLUMN] + piece.column, np.uint32) + m.constant(
            range(piece.width), np.uint32
        )
        x = key + columns * (_GOLDEN >> 32)
        x = (x ^ (x >> 16)) * 0x85EB_CA6B  # the finalizer of MurmurHash3
        return ((x ^ (x >> 13)) * 0xC2B2_AE35) >> 16

    return noise


def _places(spec: RuleSpec, table: Pointer, row: Vector) -> list[tuple[Vector, int]]:
    """The address and size of the row, then of each piece of its state."""
    dim = spec.shape.dim
    sizes = [spec.weights.row_bytes(dim), *(4 * dim if wide else 4 for wide in spec.program.per_element)]
    fields = [ADDRESS, *range(STATE, STATE + len(sizes) - 1)]
    return [(table[field] + row * size, size) for field, size in zip(fields, sizes)]


@primitive()
def prefetch_row_and_state(m: Emitter, spec: RuleSpec, /, table: Pointer, row: Vector) -> None:
    """Start loading all that `apply_rule` will touch. On CUDA it does nothing."""
    for address, size in _places(spec, table, row):
        rows.prefetch_span(m, size, address)


def _readers(m: Emitter, spec: RuleSpec, addresses: list[Vector]) -> list[Callable[[Piece], Vector]]:
    """For the row, then each piece of its state. Per-row state is the same in every piece."""
    readers = [spec.weights.reader(m, addresses[0])]
    for address, wide in zip(addresses[1:], spec.program.per_element):
        per_row = functools.partial(lambda at, piece: m.load(at, np.float32, 1, 4), address)
        readers.append(spec.state.reader(m, address) if wide else per_row)
    return readers


@primitive(ROW)
def load_row_and_state(m: Emitter, spec: RuleSpec, /, table: Pointer, row: Vector) -> Buffer:
    """The row and its state, if `spec.preloaded`. Called first, these loads overlap with the gradients'."""
    shape, wide = spec.shape, (True, *spec.program.per_element)
    loaded = m.buffer(shape.share * len(wide) if spec.preloaded else 1)
    readers = _readers(m, spec, [address for address, _ in _places(spec, table, row)])
    for i, read in enumerate(readers if spec.preloaded else ()):
        for piece in shape.pieces(m) if wide[i] else [_PER_ROW]:
            m.write(loaded, i * shape.share + piece.slot, read(piece))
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
    step: Vector,
    numbers: list[Vector],
) -> None:
    """Apply the rule to one row and its state. `loaded` comes from `load_row_and_state`.

    Each level of sums takes one pass over the row, and a last pass stores. Passes recompute the
    elements they need, so a row of any width needs no scratch; LLVM merges the repeats.
    """
    shape, nodes = spec.shape, spec.program.nodes
    is_row, depth = _schedule(spec.program)
    addresses = [address for address, _ in _places(spec, table, row)]
    readers = _readers(m, spec, addresses)

    def read(number: int, piece: Piece) -> Vector:
        if number == 1:
            return m.read(gradient, piece.slot, piece.width)
        place = max(number - 1, 0)
        if spec.preloaded:
            return m.read(loaded, place * shape.share + piece.slot, piece.width)
        return readers[place](piece)

    def evaluate(wanted: int, known: dict[int, Vector], piece: Piece = _PER_ROW) -> Vector:
        pending = [wanted]  # a rule with many branches is too deep to recurse through
        while pending:
            operation, *operands = nodes[node := pending.pop()]
            if node in known:
                continue
            if operation == "number":
                known[node] = numbers[operands[0]]
            elif operation == "input":
                known[node] = read(operands[0], piece if is_row[node] else _PER_ROW)
            elif missing := [n for n in operands if n not in known]:
                pending += [node, *missing[::-1]]
            else:
                known[node] = _OPERATIONS[operation](m, *(known[n] for n in operands))
        return known[wanted]

    per_row: dict[int, Vector] = {}
    for level in range(max(depth) + 1):
        sums = {n: RowSum(m, shape) for n, node in enumerate(nodes) if node[0] == "sum" and depth[n] == level}
        for piece in shape.pieces(m) if sums else ():
            known = dict(per_row)
            for node, total in sums.items():
                total.add(piece, evaluate(nodes[node][1], known, piece))
        per_row |= {node: total.result() for node, total in sums.items()}
        for node in range(len(nodes)):
            if depth[node] == level and not is_row[node]:
                evaluate(node, per_row)

    if shape.lanes > 1 and (not all(spec.program.per_element) or shape.dim < shape.lanes * shape.width):
        m.synchronize(shape.lanes)  # lanes have read values that others are about to write
    outputs = list(zip(spec.program.outputs, addresses, (True, *spec.program.per_element)))
    noise = _rounding_noise(m, table, row, step) if spec.stochastic else lambda piece: None
    for piece in shape.pieces(m):
        known = dict(per_row)
        (value, address), *state = [(evaluate(n, known, piece), at) for n, at, wide in outputs if wide]
        spec.weights.store(m, address, piece, value, noise(piece))
        for value, address in state:
            spec.state.store(m, address, piece, value)

    if not all(spec.program.per_element):
        for _ in m.when(m.lane(shape.lanes) == 0) if shape.lanes > 1 else [None]:
            for node, address, wide in outputs:
                if not wide:
                    m.store(address, per_row[node], 4)


def rule_spec(
    device: Device, weights: list[Array], state: list[Array], stochastic: bool, program: Program
) -> RuleSpec:
    """How to step rows of any of `weights`, which share a dim and a dtype."""
    dim, dtype = weights[0].shape[1], weights[0].dtype
    if [array.ndim == 2 for array in state] != list(program.per_element) * len(weights):
        raise ValueError("the optimizer's `state` is no longer what it was when the table's state was made")
    state = [array for array in state if array.ndim == 2]
    shape = RowShape.on(device.name, dim, dtype.itemsize)
    return RuleSpec(
        shape,
        Dense.on(device.name, dtype.name, dim * dtype.itemsize, *map(device.address, weights)),
        Dense.on(device.name, "float32", dim * 4, *map(device.address, state)),
        stochastic and dtype != np.float32,
        program,
        device.name == "cuda" and shape.share * (1 + sum(program.per_element)) <= _MOST_PRELOADED,
    )


RowStep = RuleSpec
row_step = rule_spec
step_row = apply_rule
load_step = load_row_and_state
prefetch_step = prefetch_row_and_state
