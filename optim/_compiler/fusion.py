"""A traced rule as a row primitive, for kernels to call once a row's gradient is summed."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jagged.backend import rows
from jagged.backend.compiler.primitives import primitive
from jagged.backend.devices import Device
from jagged.backend.dtypes import Array
from jagged.backend.formats import Dense
from jagged.backend.rows import Piece, RowShape, RowSum
from optim._compiler.tracing import Program

# A table is described to kernels by int64 fields; the addresses of its state come last.
ADDRESS, ROWS, SEED, FIRST_COLUMN, STATE = range(5)

_GOLDEN = 0x9E37_79B9_7F4A_7C15


def describe_table(
    device: Device, weights: Array, state: Iterable[Array], seed: int = 0, origin: tuple[int, int] = (0, 0)
) -> list[int]:
    """The fields above. A shard gives its `origin`, so that it rounds as the whole table would."""
    seed = (seed + origin[0] * _GOLDEN + 2**63) % 2**64 - 2**63
    return [device.address(weights), len(weights), seed, origin[1], *map(device.address, state)]


class RowStep(NamedTuple):
    """Everything that the code for stepping a row depends on."""

    shape: RowShape
    weights: Dense
    state: Dense  # the format of per-element state
    stochastic: bool
    program: Program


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


def _mix(x: Any) -> Any:
    """The finalizer of SplitMix64."""
    x = (x ^ (x >> 30)) * 0xBF58_476D_1CE4_E5B9
    x = (x ^ (x >> 27)) * 0x94D0_49BB_1331_11EB
    return x ^ (x >> 31)


def _rounding_noise(m: Any, table: Any, row: Any, step: Any) -> Callable[[Piece], Any]:
    """16 random bits per element, a pure function of (seed, table, step, row, column)."""
    seed, row, step = (m.cast(value, np.uint64) for value in (table[SEED], row, step))
    key = m.cast(_mix(_mix(seed + row * _GOLDEN) + step), np.uint32)

    def noise(piece: Piece) -> Any:
        columns = m.cast(table[FIRST_COLUMN] + piece.column, np.uint32) + m.constant(
            range(piece.width), np.uint32
        )
        x = key + columns * (_GOLDEN >> 32)
        x = (x ^ (x >> 16)) * 0x85EB_CA6B  # the finalizer of MurmurHash3
        return ((x ^ (x >> 13)) * 0xC2B2_AE35) >> 16

    return noise


def _places(how: RowStep, table: Any, row: Any) -> list[tuple[Any, int]]:
    """The address and size of the row, then of each piece of its state."""
    dim = how.shape.dim
    sizes = [how.weights.row_bytes(dim), *(4 * dim if wide else 4 for wide in how.program.per_element)]
    fields = [ADDRESS, *range(STATE, STATE + len(sizes) - 1)]
    return [(table[field] + row * size, size) for field, size in zip(fields, sizes)]


@primitive()
def prefetch_step(m: Any, how: RowStep, /, table: Any, row: Any) -> None:
    """Start loading all that `step_row` will touch. CPU only."""
    for address, size in _places(how, table, row):
        rows.prefetch_span(m, size, address)


@primitive()
def step_row(m: Any, how: RowStep, /, gradient: Any, table: Any, row: Any, step: Any, numbers: Any) -> None:
    """Apply the rule to one row and its state.

    Each level of sums takes one pass over the row, and a last pass stores. Passes recompute the
    elements they need, so a row of any width needs no scratch; LLVM merges the repeats.
    """
    shape, nodes = how.shape, how.program.nodes
    is_row, depth = _schedule(how.program)
    addresses = [address for address, _ in _places(how, table, row)]
    readers = [how.weights.reader(m, addresses[0]), lambda piece: m.read(gradient, piece.slot, piece.width)]
    readers += [how.state.reader(m, address) for address in addresses[1:]]

    def evaluate(node: int, known: dict[int, Any], piece: Any = None) -> Any:
        if node not in known:
            operation, *operands = nodes[node]
            if operation == "number":
                known[node] = numbers[operands[0]]
            elif operation != "input":
                known[node] = _OPERATIONS[operation](m, *(evaluate(n, known, piece) for n in operands))
            elif is_row[node]:
                known[node] = readers[operands[0]](piece)
            else:
                known[node] = m.load(addresses[operands[0] - 1], np.float32, 1, 4)
        return known[node]

    per_row: dict[int, Any] = {}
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

    outputs = list(zip(how.program.outputs, addresses, (True, *how.program.per_element)))
    noise = _rounding_noise(m, table, row, step) if how.stochastic else lambda piece: None
    for piece in shape.pieces(m):
        known = dict(per_row)
        (value, address), *state = [(evaluate(n, known, piece), at) for n, at, wide in outputs if wide]
        how.weights.store(m, address, piece, value, noise(piece))
        for value, address in state:
            how.state.store(m, address, piece, value)

    if not all(how.program.per_element):
        if shape.lanes > 1:
            m.synchronize(shape.lanes)  # every lane must have read the old values
        for _ in m.when(m.lane(shape.lanes) == 0) if shape.lanes > 1 else [None]:
            for node, address, wide in outputs:
                if not wide:
                    m.store(address, per_row[node], 4)


def row_step(
    device: Device, weights: list[Array], state: list[Array], stochastic: bool, program: Program
) -> RowStep:
    """How to step rows of any of `weights`, which share a dim and a dtype."""
    dim, dtype = weights[0].shape[1], weights[0].dtype
    if [array.ndim == 2 for array in state] != list(program.per_element) * len(weights):
        raise ValueError("the optimizer's `state` is no longer what it was when the table's state was made")
    state = [array for array in state if array.ndim == 2]
    return RowStep(
        RowShape.on(device.name, dim, dtype.itemsize),
        Dense.on(device.name, dtype.name, dim * dtype.itemsize, *map(device.address, weights)),
        Dense.on(device.name, "float32", dim * 4, *map(device.address, state)),
        stochastic and dtype != np.float32,
        program,
    )
