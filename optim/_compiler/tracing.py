"""From a function to a graph: run it on symbols, and keep what it did.

A user's rule is traced at every step, with the real settings and step count, since it may depend on
anything. A built-in one is traced once for given settings. Only the graph's shape selects a kernel.
"""

import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from optim._compiler.state import PER_ELEMENT, StateKind
from optim._compiler.symbols import Graph, Node, StepFormula, Symbol

_MAX_PATHS = 64
_MAX_NUMBERS = 900  # Numba's tuples, and the parameters of a CUDA kernel, hold little more
_REMEMBERED_TRACES = 256
# What a faulty function raises. Anything else may come from a signal handler, and must keep its type.
_MISTAKES = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    NameError,
    RuntimeError,
    TypeError,
    ValueError,
)

Numbers = tuple[np.float32, ...]


def record(graph: Graph, run: Callable[[], list[Symbol]], function: object, name: str) -> list[Symbol]:
    """The outputs of `run`, which calls the user's `function`. A mistake in that becomes a `TypeError`."""
    try:
        outputs = _run_all_paths(graph, run)
        if len(graph.numbers) > _MAX_NUMBERS:
            raise TypeError(f"it uses {len(graph.numbers)} numbers, and the limit is {_MAX_NUMBERS}")
    except _MISTAKES as error:
        raise TypeError(f"{name} cannot be compiled: {error}{_quote_line(function, error)}") from None
    return outputs


def numbers_of(graph: Graph) -> Numbers:
    """The graph's run-time numbers as a kernel takes them, which is never an empty tuple."""
    return tuple(map(np.float32, graph.numbers or [0]))


def _run_all_paths(graph: Graph, run: Callable[[], list[Symbol]]) -> list[Symbol]:
    """Take each `if` on a per-row value both ways, and join the results with `where`."""
    pending: list[list[bool]] = [[]]
    merged: list[Symbol] = []
    for _ in range(_MAX_PATHS):
        answers = pending.pop()
        given = len(answers)
        graph.start_path(answers)
        outputs = run()
        # Each new `if` was answered with True, so its other side is still to be run.
        for i in range(given, len(answers)):
            pending.append([*answers[:i], False])
        if merged:
            taken = _path_is_taken(graph)
            outputs = [graph.apply("where", taken, new, old) for new, old in zip(outputs, merged)]
        merged = outputs
        if not pending:
            return merged
    raise TypeError(f"it has more than {_MAX_PATHS} paths through branches on per-row values")


def _path_is_taken(graph: Graph) -> Any:
    """Whether a row's conditions are what the last run was told."""
    taken: Any = None
    for condition, answer in zip(graph.conditions, graph.answers):
        agrees = condition != 0 if answer else condition == 0
        taken = agrees if taken is None else taken & agrees
    return taken


def _quote_line(function: object, error: Exception) -> str:
    """The deepest line of the function's own file that `error` came through, or else its first line."""
    function = getattr(function, "func", function)  # inside a `functools.partial`
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code is None:
        return ""
    place = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
    for entry in traceback.extract_tb(error.__traceback__):
        if entry.filename == code.co_filename:
            place = entry
    return f'\n  File "{place.filename}", line {place.lineno}\n    {place.line}'


# Optimizers' rules


class HasRule(Protocol):
    @property
    def state(self) -> Mapping[str, StateKind]: ...

    @property
    def rule(self) -> Callable[..., object]: ...


class Program(NamedTuple):
    """A rule's arithmetic. Its inputs are the row, the gradient, then each piece of state."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]  # the nodes of the new row and the new state
    per_element: tuple[bool, ...]  # for each piece of state
    is_element_wise: bool  # whether no element depends on another


class TracedRule(NamedTuple):
    program: Program
    numbers: Numbers  # the values of its "number" nodes


def overwriting(per_element: tuple[bool, ...] = ()) -> TracedRule:
    """The rule that writes the gradient in place of the row, and zeros in place of any state."""
    nodes = (("input", 1), ("constant", 0.0))
    outputs = (0,) + (1,) * len(per_element)
    return TracedRule(Program(nodes, outputs, per_element, False), (np.float32(0),))


def is_built_in(optimizer: HasRule) -> bool:
    """Whether the rule is one of ours, and so depends on nothing but its settings and `t`."""
    return type(optimizer).__module__.startswith("optim._rules.")


Formulas = dict[int, StepFormula]


def _trace_rule(optimizer: HasRule, t: int | StepFormula, dim: int) -> tuple[TracedRule, Formulas]:
    names = list(optimizer.state)
    per_element = tuple(kind is PER_ELEMENT for kind in optimizer.state.values())
    graph = Graph()
    inputs = [
        graph.add(("input", i), dim if is_row else 0) for i, is_row in enumerate((True, True, *per_element))
    ]

    def run() -> list[Symbol]:
        result = optimizer.rule(t, *map(Symbol.copy, inputs))  # it may change them in place
        returned = list(result) if isinstance(result, tuple | list) else [result]
        if result is None or len(returned) != 1 + len(names):
            count = "nothing" if result is None else f"{len(returned)} value(s)"
            raise TypeError(f"it must return the new row and then the state {names}, but returned {count}")
        outputs = [graph.symbol(output) for output in returned]
        for name, is_row, output in zip(names, per_element, outputs[1:]):
            if output.dim and not is_row:
                raise TypeError(f"state {name!r} is PER_ROW but is given a whole row; use sum, mean or norm")
        return outputs

    outputs = record(graph, run, optimizer.rule, f"{type(optimizer).__name__}.rule")
    element_wise = all(per_element) and "sum" not in [node[0] for node in graph.nodes]
    program = Program(tuple(graph.nodes), tuple(output.node for output in outputs), per_element, element_wise)
    return TracedRule(program, numbers_of(graph)), graph.formulas


_built_in_traces: dict[tuple[object, ...], tuple[TracedRule, Formulas]] = {}


def trace(optimizer: HasRule, t: int, dim: int) -> TracedRule:
    """What `optimizer` does to a row of `dim` elements at step `t`."""
    if not is_built_in(optimizer):
        return _trace_rule(optimizer, t, dim)[0]
    settings = vars(optimizer).values()
    key = (type(optimizer), dim, *settings, *map(type, settings))
    try:
        rule, formulas = _built_in_traces[key]
    except TypeError:  # a setting is a list, which can change in place
        return _trace_rule(optimizer, t, dim)[0]
    except KeyError:
        if len(_built_in_traces) >= _REMEMBERED_TRACES:
            _built_in_traces.clear()
        rule, formulas = _trace_rule(optimizer, StepFormula(), dim)
        if key == (type(optimizer), dim, *settings, *map(type, settings)):  # no other thread changed one
            _built_in_traces[key] = (rule, formulas)
    if not formulas:
        return rule
    numbers = list(rule.numbers)
    for position, formula in formulas.items():
        value: float = t
        for function, number in formula.operations:
            value = function(number, value)
        numbers[position] = np.float32(value)
    return TracedRule(rule.program, tuple(numbers))
