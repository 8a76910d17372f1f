"""From a loss to a program. It is traced at every step, so the numbers that it closes over are current."""

import numbers
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jagged._arguments import ArrayLike, as_array, place
from jagged._containers.printing import abridged
from jagged.backend.devices import CPU, Device, device_of
from jagged.backend.dtypes import FLOAT32, MAX_DIM, Array, is_real
from optim._compiler.symbols import LEAVES, Graph, Node, Symbol
from optim._compiler.tracing import Numbers, numbers_of, record
from optim._losses.derivatives import differentiate

Loss = Callable[..., Any]

_LARGEST_EXACT_INTEGER = 2**24  # in float32


class Input(NamedTuple):
    """Where a sample's row or value lies: in a float32 array that has `width` columns."""

    array: int  # 0 for the pooled rows, and then the caller's arrays, not counting numbers
    width: int
    column: int
    dim: int  # 0 for a value
    is_trained: bool


class LossProgram(NamedTuple):
    """A loss's arithmetic, without its gradient."""

    nodes: tuple[Node, ...]
    inputs: tuple[Input, ...]
    loss: int  # the node of the result


class TracedLoss(NamedTuple):
    program: LossProgram
    numbers: Numbers
    keys: tuple[
        str, ...
    ]  # the outputs that it reads. The kernel takes their rows side by side, in this order
    arrays: dict[str, Array]  # the caller's that are not numbers, by their names in messages


class _NoSuchOutput(KeyError):
    __str__ = Exception.__str__  # A `KeyError` would print its message in quotes.


class _Rows(Mapping[str, Symbol]):
    """The `rows` of a loss. An output becomes an input of the graph when it is first read."""

    def __init__(self, graph: Graph, dims: Mapping[str, int], first_input: int) -> None:
        self._graph = graph
        self._dims = dims
        self._first_input = first_input
        self.read: dict[str, Symbol] = {}
        self.on_this_path: dict[str, Symbol] = {}  # copies, which the loss may change in place

    def __getitem__(self, key: str) -> Symbol:
        if key not in self.read:
            try:
                dim = self._dims[key]
            except KeyError:
                keys = list(self._dims)
                listed = ", ".join(abridged(len(keys), lambda i: repr(keys[i]), 10))
                raise _NoSuchOutput(f"there is no output {key!r}; the outputs are {listed}") from None
            self.read[key] = self._graph.add(("input", self._first_input + len(self.read)), dim)
        return self.on_this_path.setdefault(key, self.read[key].copy())

    def __contains__(self, key: object) -> bool:
        return key in self._dims

    def __iter__(self) -> Iterator[str]:
        return iter(self._dims)

    def __len__(self) -> int:
        return len(self._dims)


def _checked_argument(argument: ArrayLike, name: str, device: Device) -> Any:
    """A number, or a contiguous float32 array on `device`."""
    if isinstance(argument, numbers.Real):
        return argument
    array = as_array(argument, name)
    if not is_real(array.dtype):
        raise TypeError(f"{name} must be a number or an array of real numbers, got dtype {array.dtype}")
    if array.ndim > 2 or (array.ndim == 2 and not 1 <= array.shape[1] <= MAX_DIM):
        raise ValueError(
            f"{name} must be a number, (B,), or (B, D) with D up to {MAX_DIM}; got {array.shape}"
        )
    if device_of(array) is CPU:
        if array.ndim == 0:
            return array.item()
        if array.dtype.kind in "iu" and array.size:
            largest = max(int(array.max()), -int(array.min()))
            if largest > _LARGEST_EXACT_INTEGER:
                raise ValueError(
                    f"{name} holds integers as large as {largest}, which a loss would round to float32; "
                    "compare ids and subtract times beforehand, or convert the array yourself"
                )
        array = CPU.contiguous(array, FLOAT32)
    return device.contiguous(place(array, device, name), FLOAT32)


def trace_loss(
    loss: Loss,
    dims: Mapping[str, int],
    arrays: Sequence[ArrayLike],
    device: Device,
    frozen: Container[str] = (),
) -> TracedLoss:
    """What `loss(rows, *values)` does to one sample. `dims` has every output that it may read."""
    if not callable(loss):
        raise TypeError(f"loss must be a function of one sample's rows, got {type(loss).__name__}")
    graph = Graph()
    inputs: list[Input] = []
    checked_arrays: dict[str, Array] = {}
    values: list[Any] = []  # what the loss gets after `rows`
    for i, argument in enumerate(arrays):
        array = _checked_argument(argument, f"arrays[{i}]", device)
        if isinstance(array, numbers.Real):
            values.append(array)
            continue
        checked_arrays[f"arrays[{i}]"] = array
        dim = array.shape[1] if array.ndim == 2 else 0
        width = (dim or 1) if array.ndim else 0  # All samples read the same place of a GPU's scalar.
        values.append(graph.add(("input", len(inputs)), dim))
        inputs.append(Input(len(checked_arrays), width, 0, dim, False))
    rows = _Rows(graph, dims, len(inputs))

    def run() -> list[Symbol]:
        rows.on_this_path.clear()
        result = loss(rows, *[value.copy() if type(value) is Symbol else value for value in values])
        if result is None or isinstance(result, tuple | list | dict):
            found = "nothing" if result is None else f"a {type(result).__name__}"
            raise TypeError(f"it must return one value, but returned {found}")
        result = graph.symbol(result)
        if result.dim > 1:
            raise TypeError(
                f"it must return one value, but returned a row of {result.dim}; use sum, mean, dot or norm"
            )
        return [result.sum()]

    name = f"the loss {getattr(loss, '__name__', type(loss).__name__)}"
    (result,) = record(graph, run, loss, name)
    if not rows.read:
        raise ValueError(f"{name} reads none of `rows`, so there is nothing to train")

    columns = {}
    width = 0
    for key in dims:
        if key in rows.read:
            columns[key] = width
            width += dims[key]
    inputs += [Input(0, width, columns[key], dims[key], key not in frozen) for key in rows.read]
    program = LossProgram(tuple(graph.nodes), tuple(inputs), result.node)
    return TracedLoss(program, numbers_of(graph), tuple(columns), checked_arrays)


def with_gradient(program: LossProgram) -> tuple[list[Node], int, dict[int, int]]:
    """The nodes of the loss and its gradient, the node of the loss, and that of each trained input's."""
    trained = [i for i, source in enumerate(program.inputs) if source.is_trained]
    nodes, (loss,) = _simplified(program.nodes, [program.loss])
    nodes, gradients = differentiate(nodes, [source.dim for source in program.inputs], loss, trained)
    nodes, (loss, *gradients) = _simplified(nodes, [loss, *gradients])
    return nodes, loss, dict(zip(trained, gradients))


def _simplified(nodes: Sequence[Node], outputs: list[int]) -> tuple[list[Node], list[int]]:
    """The same graph without repeated nodes, products with 1, and nodes that no output needs."""
    needed = set(outputs)
    for n in reversed(range(len(nodes))):
        if n in needed and nodes[n][0] not in LEAVES:
            needed.update(nodes[n][1:])

    kept: dict[Node, int] = {}
    moved: dict[int, int] = {}  # from an old position to a new one
    for n in sorted(needed):
        operation, *operands = nodes[n]
        if operation == "multiply" and nodes[operands[0]] == ("constant", 1.0):
            moved[n] = moved[operands[1]]
            continue
        node = nodes[n] if operation in LEAVES else (operation, *(moved[operand] for operand in operands))
        moved[n] = kept.setdefault(node, len(kept))
    return list(kept), [moved[n] for n in outputs]
