"""Reverse-mode differentiation of a traced graph.

The nodes are visited from last to first. Each has by then received its gradient g, which is the
derivative of the loss by that node, and passes a part to each of its operands by the chain rule.
The parts are computed on symbols, so they become more nodes of the same graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

from optim._compiler.symbols import LEAVES, Graph, Node, Symbol
from optim.rowmath import log, sigmoid, sign, where

# For y = operation(a, b, ...), whose gradient is g: the part that each operand gets.
# Comparisons and `sign` are flat, so they pass nothing on.
DERIVATIVES: dict[str, Callable[..., list[Any]]] = {
    "add": lambda g, y, a, b: [g, g],
    "subtract": lambda g, y, a, b: [g, -g],
    "multiply": lambda g, y, a, b: [g * b, g * a],
    "divide": lambda g, y, a, b: [g / b, -g * y / b],
    "negative": lambda g, y, a: [-g],
    "power": lambda g, y, a, b: [where(b == 0, 0, g * b * a ** (b - 1)), where(a == 0, 0, g * y * log(a))],
    "sqrt": lambda g, y, a: [g / (2 * y)],
    "safe_sqrt": lambda g, y, a: [where(y == 0, 0, g / (2 * y))],
    "exp": lambda g, y, a: [g * y],
    "log": lambda g, y, a: [g / a],
    "sigmoid": lambda g, y, a: [g * y * sigmoid(-a)],
    "softplus": lambda g, y, a: [g * sigmoid(a)],
    "tanh": lambda g, y, a: [g * 4 * sigmoid(2 * a) * sigmoid(-2 * a)],  # 1 - y**2 would cancel
    "absolute": lambda g, y, a: [g * sign(a)],
    "minimum": lambda g, y, a, b: [_if_greater(b, a, g), _if_greater(a, b, g)],
    "maximum": lambda g, y, a, b: [_if_greater(a, b, g), _if_greater(b, a, g)],
    "where": lambda g, y, condition, a, b: [None, where(condition, g, 0), where(condition, 0, g)],
    "sum": lambda g, y, a: [g],  # the same for every element
}
_CHOICES = ("where", "minimum", "maximum")
_ONLY_PASS_ON = ("add", "subtract", "negative", "sum", *_CHOICES)


def _if_greater(a: Symbol, b: Symbol, g: Symbol) -> Any:
    """A tie shares the gradient equally, as in PyTorch."""
    return where(a > b, g, where(a == b, g / 2, 0))


class _GraphOfConstants(Graph):
    """The numbers in derivatives never change, so they are compiled in."""

    def number(self, value: float) -> Symbol:
        return self.add(("constant", value), 0)


def differentiate(
    nodes: Sequence[Node], input_dims: Sequence[int], loss: int, wanted: Sequence[int]
) -> tuple[list[Node], list[int]]:
    """A longer graph, and its nodes that hold the gradient of node `loss` by each of the `wanted` inputs."""
    graph = _GraphOfConstants()
    values: list[Symbol] = []
    for node in nodes:
        operation, *operands = node
        if operation in LEAVES:
            dim = input_dims[operands[0]] if operation == "input" else 0
        else:
            dim = 0 if operation == "sum" else max(values[n].dim for n in operands)
        values.append(graph.add(node, dim))

    has_choices = any(node[0] in _CHOICES for node in nodes)
    gradients = {loss: graph.number(1.0)}
    for n in reversed(range(len(nodes))):
        operation, *operands = nodes[n]
        if n not in gradients or operation not in DERIVATIVES:
            continue
        g = gradients[n]
        parts = DERIVATIVES[operation](g, values[n], *(values[operand] for operand in operands))
        for operand, part in zip(operands, parts):
            if part is None:
                continue
            if has_choices and operation not in _ONLY_PASS_ON:
                # The side that is not chosen gets g = 0, but may hold an infinity, and 0 * inf is NaN.
                part = where(g == 0, 0, part)
            if values[n].dim and not values[operand].dim:
                # A value that was spread over a row collects the parts of all the row's elements.
                part = part.sum() if part.dim else part * values[n].dim
            gradients[operand] = gradients[operand] + part if operand in gradients else part

    zero = graph.number(0.0)
    by_input = {nodes[n][1]: gradient for n, gradient in gradients.items() if nodes[n][0] == "input"}
    return graph.nodes, [by_input.get(i, zero).node for i in wanted]
