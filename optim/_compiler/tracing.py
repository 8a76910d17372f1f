"""From a rule to a program: run it on symbols, and keep what it did.

A user's rule is traced at every step, with the real settings and step count, since it may depend on
anything. A built-in one is traced once for given settings. Only the graph's shape selects a kernel.
"""

import operator
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from optim._compiler.state import PER_ELEMENT, StateKind
from optim._compiler.symbols import Graph, Node, OfStep, Symbol

_MAX_PATHS = 64
_MAX_NUMBERS = 900  # Numba's tuples, and the parameters of a CUDA kernel, hold little more
_REMEMBERED_TRACES = 256
# What a faulty rule raises. Anything else may come from a signal handler, and must keep its type.
_MISTAKES = (
    *(ArithmeticError, AssertionError, AttributeError, LookupError),
    *(NameError, RuntimeError, TypeError, ValueError),
)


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
    numbers: tuple[np.float32, ...]  # the values of its "number" nodes; never empty


def overwriting(per_element: tuple[bool, ...] = ()) -> TracedRule:
    """The rule that writes the gradient in place of the row, and zeros in place of any state."""
    program = Program((("input", 1), ("number", 0)), (0, *[1] * len(per_element)), per_element, False)
    return TracedRule(program, (np.float32(0),))


def is_built_in(optimizer: HasRule) -> bool:
    """Whether the rule is one of ours, and so depends on nothing but its settings and `t`."""
    return type(optimizer).__module__.startswith("optim._rules.")


def _run(optimizer: HasRule, step: int | OfStep, graph: Graph, inputs: list[Symbol]) -> list[Symbol]:
    """The rule's outputs, for the branches that `graph.answers` selects."""
    graph.conditions, graph.numbers_met = [], 0
    result = optimizer.rule(step, *map(Symbol.copy, inputs))  # it may change them in place
    returned = list(result) if isinstance(result, tuple | list) else [result]
    names = list(optimizer.state)
    if result is None or len(returned) != 1 + len(names):
        count = "nothing" if result is None else f"{len(returned)} value(s)"
        raise TypeError(f"it must return the new row and then the state {names}, but returned {count}")
    outputs = [graph.symbol(output) for output in returned]
    for name, before, after in zip(names, inputs[2:], outputs[1:]):
        if after.is_row and not before.is_row:
            raise TypeError(f"state {name!r} is PER_ROW but is given a whole row; use sum, mean or norm")
    return outputs


def _run_all_paths(
    optimizer: HasRule, step: int | OfStep, graph: Graph, inputs: list[Symbol]
) -> list[Symbol]:
    """Take each `if` on a per-row value both ways, and join the results with `where`."""
    pending: list[list[bool]] = [[]]
    merged: list[Symbol] = []
    for _ in range(_MAX_PATHS):
        graph.answers = pending.pop()
        forced = len(graph.answers)
        outputs = _run(optimizer, step, graph, inputs)
        pending += [[*graph.answers[:i], False] for i in range(forced, len(graph.answers))]
        if merged:
            taken: Any = 1.0
            for condition, answer in zip(graph.conditions, graph.answers):
                taken = (condition != 0 if answer else condition == 0) & taken
            outputs = [graph.apply("where", taken, new, old) for new, old in zip(outputs, merged)]
        merged = outputs
        if not pending:
            return merged
    raise TypeError(f"it has more than {_MAX_PATHS} paths through branches on per-row values")


def _explain(optimizer: HasRule, error: Exception) -> TypeError:
    """A short error that quotes the deepest line of the rule's own file."""
    message = f"{type(optimizer).__name__}.rule cannot be compiled: {error}"
    code = getattr(optimizer.rule, "__code__", None)
    if code is not None:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == code.co_filename]
        frame = (
            frames[-1] if frames else traceback.FrameSummary(code.co_filename, code.co_firstlineno, "rule")
        )
        message += f'\n  File "{frame.filename}", line {frame.lineno}\n    {frame.line}'
    return TypeError(message)


def _trace(optimizer: HasRule, step: int | OfStep, dim: int) -> tuple[TracedRule, dict[int, OfStep]]:
    graph = Graph(dim)
    per_element = tuple(kind is PER_ELEMENT for kind in optimizer.state.values())
    inputs = [graph.add(("input", i), is_row) for i, is_row in enumerate((True, True, *per_element))]
    try:
        outputs = _run_all_paths(optimizer, step, graph, inputs)
        if len(graph.numbers) > _MAX_NUMBERS:
            raise TypeError(f"it uses {len(graph.numbers)} numbers, and the limit is {_MAX_NUMBERS}")
    except _MISTAKES as error:
        raise _explain(optimizer, error) from None
    element_wise = all(per_element) and "sum" not in map(operator.itemgetter(0), graph.nodes)
    program = Program(tuple(graph.nodes), tuple(output.node for output in outputs), per_element, element_wise)
    return TracedRule(program, tuple(np.array(graph.numbers or [0], np.float32))), graph.formulas


_traces: dict[tuple[object, ...], tuple[TracedRule, dict[int, OfStep]]] = {}


def trace(optimizer: HasRule, step: int, dim: int) -> TracedRule:
    """What `optimizer` does to a row of `dim` elements at this step."""
    if not is_built_in(optimizer):
        return _trace(optimizer, step, dim)[0]
    settings = vars(optimizer).values()
    key = (type(optimizer), dim, *settings, *map(type, settings))
    try:
        rule, formulas = _traces[key]
    except TypeError:  # a setting is a list, which can change in place
        return _trace(optimizer, step, dim)[0]
    except KeyError:
        if len(_traces) >= _REMEMBERED_TRACES:
            _traces.clear()
        rule, formulas = found = _trace(optimizer, OfStep(int), dim)
        if key == (type(optimizer), dim, *settings, *map(type, settings)):  # no other thread changed one
            _traces[key] = found
    if not formulas:
        return rule
    numbers = list(rule.numbers)
    for place, formula in formulas.items():
        numbers[place] = np.float32(formula.at(step))
    return TracedRule(rule.program, tuple(numbers))
