"""Stand-ins for rows that record the arithmetic done to them."""

import numbers
from collections.abc import Callable
from operator import add, and_, mul, or_, sub, truediv
from typing import Any

import numpy as np

# An operation's name, then the numbers of the nodes it reads. "input" and "number" hold a position.
Node = tuple[Any, ...]

_MOST_UNSHARED = 64
_UFUNCS = frozenset(
    {"add", "subtract", "multiply", "divide", "sqrt", "exp", "log", "absolute", "sign", "minimum", "maximum"}
    | {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal", "negative"}
)


class OfStep:
    """A number that follows from the step count, kept as a formula so that one trace serves every step."""

    __array_ufunc__ = None

    def __init__(self, at: Callable[[int], float]) -> None:
        self.at = at

    def __rpow__(self, base: float) -> "OfStep":
        return OfStep(lambda t: base ** self.at(t))

    def __rsub__(self, other: float) -> "OfStep":
        return OfStep(lambda t: other - self.at(t))

    def __rtruediv__(self, other: float) -> "OfStep":
        return OfStep(lambda t: other / self.at(t))


class Graph:
    """One run of a rule. Plain numbers become run-time values, so changing them compiles nothing."""

    def __init__(self, dim: int) -> None:
        self.dim = dim
        self.nodes: list[Node] = []
        self.numbers: list[float] = []
        self.numbers_met = 0  # on this path
        self._number_nodes: dict[tuple[int, float], int] = {}
        self.formulas: dict[int, OfStep] = {}  # by place among the numbers
        self.answers: list[bool] = []  # what each `if` on a per-row value is told
        self.conditions: list[Symbol] = []  # the values that were asked about

    def add(self, node: Node, is_row: bool) -> "Symbol":
        self.nodes.append(node)
        return Symbol(self, len(self.nodes) - 1, is_row)

    def symbol(self, value: Any) -> "Symbol":
        if type(value) is Symbol and value.graph is self:
            return value
        if type(value) is OfStep:
            self.formulas[len(self.numbers)], value = value, 0
        if type(value) not in (float, int, bool) and not isinstance(value, numbers.Real | np.bool_):
            if not (isinstance(value, np.ndarray) and value.ndim == 0):
                raise TypeError(f"a rule computes with rows and numbers, not {type(value).__name__}")
            value = value.item()
        # Paths through a rule meet mostly the same numbers in the same order. They share them only when
        # there are many, since two settings that happen to be equal then give another program.
        self.numbers_met += 1
        key = self.numbers_met, (value := float(value))
        if len(self.numbers) < _MOST_UNSHARED or key not in self._number_nodes:
            self._number_nodes[key] = len(self.nodes)
            self.nodes.append(("number", len(self.numbers)))
            self.numbers.append(value)
        return Symbol(self, self._number_nodes[key], False)

    def apply(self, operation: str, *operands: object) -> "Symbol":
        node: list[Any] = [operation]
        is_row = False
        for operand in operands:
            symbol = self.symbol(operand)
            node.append(symbol.node)
            is_row |= symbol.is_row
        return self.add(tuple(node), is_row)


def _unary(operation: str) -> Callable[..., Any]:
    return lambda self: self.graph.add((operation, self.node), self.is_row)


def _operator(operation: str, swap: bool = False) -> Callable[..., Any]:
    def method(self: "Symbol", other: object) -> "Symbol":
        graph = self.graph
        if type(other) is not Symbol or other.graph is not graph:
            other = graph.symbol(other)
        nodes = graph.nodes  # as `graph.add`; a user's rule comes here for each operation of each step
        nodes.append((operation, other.node, self.node) if swap else (operation, self.node, other.node))
        return Symbol(graph, len(nodes) - 1, self.is_row or other.is_row)

    return method


def _logical(operation: str) -> Callable[..., Any]:
    def method(self: "Symbol", other: object) -> "Symbol":
        if isinstance(other, numbers.Real) and other not in (0, 1):  # such as ~True, which is -2
            raise TypeError(f"& and | join conditions, not {other!r}; negate a plain bool with `not`")
        return self.graph.apply(operation, self, other)

    return method


def _in_place(operate: Any) -> Callable[..., Any]:
    """As in NumPy, every name for a row sees the change, but a per-row value is a plain number."""

    def method(self: "Symbol", other: object) -> "Symbol":
        result = operate(self, other)
        if not self.is_row:
            return result
        self.node = result.node
        return self

    return method


class Symbol:
    """A row, or one value per row. Comparisons give 1.0 or 0.0."""

    __slots__ = ("graph", "is_row", "node")
    __hash__ = None  # type: ignore[assignment]
    dtype = np.dtype(np.float32)

    def __init__(self, graph: Graph, node: int, is_row: bool) -> None:
        self.graph, self.node, self.is_row = graph, node, is_row

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swap=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swap=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __rpow__ = _operator("power", swap=True)
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("less", "less_equal", "greater", "greater_equal"))
    __eq__, __ne__ = map(_operator, ("equal", "not_equal"))
    __neg__, __abs__ = _unary("negative"), _unary("absolute")
    __and__ = __rand__ = _logical("minimum")
    __or__ = __ror__ = _logical("maximum")
    __iadd__, __isub__, __imul__, __itruediv__, __ipow__, __iand__, __ior__ = map(
        _in_place, (add, sub, mul, truediv, pow, and_, or_)
    )

    def __invert__(self) -> "Symbol":
        return self == 0

    def __pos__(self) -> "Symbol":
        return Symbol(self.graph, self.node, self.is_row)

    copy = __pos__

    def __pow__(self, exponent: object) -> "Symbol":
        # The common powers are many times faster as products and roots.
        if not isinstance(exponent, Symbol):
            if exponent in (-0.5, -1, -2):
                return 1 / self**-exponent
            if exponent in (0.5, 1):
                return +self if exponent == 1 else self.graph.apply("sqrt", self)
            if exponent in (2, 3, 4):
                return self * self ** (exponent - 1)
        return self.graph.apply("power", self, exponent)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.graph.dim,) if self.is_row else ()

    @property
    def size(self) -> int:
        return self.graph.dim if self.is_row else 1

    def __len__(self) -> int:
        return self.size

    def sum(self) -> "Symbol":
        return self.graph.add(("sum", self.node), False) if self.is_row else self

    def mean(self) -> "Symbol":
        return self.sum() / self.size

    def __bool__(self) -> bool:
        if self.is_row:
            raise TypeError("a whole row is neither true nor false; use optim.rowmath.where")
        graph = self.graph
        graph.conditions.append(self)
        if len(graph.conditions) > 16:
            raise TypeError("too many branches on per-row values; a loop's length cannot depend on them")
        if len(graph.answers) < len(graph.conditions):
            graph.answers.append(True)
        return graph.answers[len(graph.conditions) - 1]

    def _refuse(self, *arguments: object, **options: object) -> Any:
        raise TypeError("a row is not an array or a number here; use operators and optim.rowmath")

    __float__ = __int__ = __array__ = __iter__ = __getitem__ = __setitem__ = _refuse

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a row has no attribute {name!r}; use operators and optim.rowmath")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> Any:
        if method == "__call__" and not options:
            if ufunc.__name__ in _UFUNCS:
                return self.graph.apply(ufunc.__name__, *operands)
            if ufunc in _NUMPY:
                return _NUMPY[ufunc](self.graph.symbol(operands[0]), *operands[1:])
        raise TypeError(f"numpy.{ufunc.__name__} cannot be fused like this; see optim.rowmath for what can")

    def __array_function__(
        self, function: Callable[..., object], types: object, operands: tuple[object, ...], options: object
    ) -> Any:
        if function not in _NUMPY or options:
            raise TypeError(
                f"numpy.{function.__name__} cannot be fused like this; see optim.rowmath for what can"
            )
        return _NUMPY[function](self.graph.symbol(operands[0]), *operands[1:])

    def __repr__(self) -> str:
        return "<row>" if self.is_row else "<per-row value>"


def _dot(a: Symbol, b: object) -> Symbol:
    b = a.graph.symbol(b)
    return (a * b).sum() if a.is_row and b.is_row else a * b


# Other NumPy functions that work on symbols, in terms of the operations above.
_NUMPY: dict[Any, Callable[..., Any]] = {
    np.where: lambda condition, chosen, other: condition.graph.apply("where", condition, chosen, other),
    np.sum: Symbol.sum,
    np.mean: Symbol.mean,
    np.power: Symbol.__pow__,
    np.bitwise_and: Symbol.__and__,
    np.bitwise_or: Symbol.__or__,
    np.invert: Symbol.__invert__,
    np.square: lambda x: x * x,
    np.dot: _dot,
    np.linalg.norm: lambda x: (x * x).sum() ** 0.5,
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
}
