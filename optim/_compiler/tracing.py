"""From a rule to a program: run it on symbols, and keep what it did.

A rule is traced at every step, with the real settings and step count. Whatever depends on those
alone is therefore plain Python, done once. Only the graph's shape selects a kernel.
"""

import traceback
from typing import Any, NamedTuple

import numpy as np

from optim._compiler.state import PER_ELEMENT
from optim._compiler.symbols import Graph, Node, Symbol

_MAX_PATHS = 64


class Program(NamedTuple):
    """A rule's arithmetic. Its inputs are the row, the gradient, then each piece of state."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]  # the nodes of the new row and the new state
    per_element: tuple[bool, ...]  # for each piece of state


class TracedRule(NamedTuple):
    program: Program
    numbers: tuple[np.float32, ...]  # the values of its "number" nodes; never empty


# Writes each row's summed gradient in place of the row.
KEEP_GRADIENT = TracedRule(Program((("input", 1),), (0,), ()), (np.float32(0),))


def _run(optimizer: Any, step: int, graph: Graph, inputs: list[Symbol]) -> list[Symbol]:
    """The rule's outputs, for the branches that `graph.answers` selects."""
    graph.conditions = []
    result = optimizer.rule(step, *map(Symbol.copy, inputs))  # it may change them in place
    outputs = list(result) if isinstance(result, tuple | list) else [result]
    names = list(optimizer.state)
    if result is None or len(outputs) != 1 + len(names):
        count = "nothing" if result is None else f"{len(outputs)} value(s)"
        raise TypeError(f"it must return the new row and then the state {names}, but returned {count}")
    outputs = [graph.symbol(output) for output in outputs]
    for name, before, after in zip(names, inputs[2:], outputs[1:]):
        if after.is_row and not before.is_row:
            raise TypeError(f"state {name!r} is PER_ROW but is given a whole row; use sum, mean or norm")
    return outputs


def _run_all_paths(optimizer: Any, step: int, graph: Graph, inputs: list[Symbol]) -> list[Symbol]:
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


def _explain(optimizer: Any, error: Exception) -> TypeError:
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


def trace(optimizer: Any, step: int, dim: int) -> TracedRule:
    """What `optimizer` does to a row of `dim` elements at this step."""
    graph = Graph(dim)
    per_element = tuple(kind is PER_ELEMENT for kind in optimizer.state.values())
    inputs = [graph.add(("input", i), is_row) for i, is_row in enumerate((True, True, *per_element))]
    try:
        outputs = _run_all_paths(optimizer, step, graph, inputs)
    except Exception as error:
        raise _explain(optimizer, error) from None
    program = Program(tuple(graph.nodes), tuple(output.node for output in outputs), per_element)
    return TracedRule(program, tuple(np.array(graph.numbers or [0], np.float32)))
