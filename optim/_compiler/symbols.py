"""Stand-ins for rows, which record the arithmetic that is done to them."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

# An operation's name, then the positions of the nodes that it reads. There are three kinds of leaf:
# ("input", i) is the i-th input, ("number", i) the i-th run-time number, and ("constant", x) the float x.
Node = tuple[Any, ...]
LEAVES = ("input", "number", "constant")

_MAX_UNSHARED_NUMBERS = 64
_MAX_BRANCHES_ON_A_PATH = 16
_UFUNCS = frozenset(
    {"add", "subtract", "multiply", "divide", "negative", "sqrt", "exp", "tanh", "absolute", "sign"}
    | {"minimum", "maximum", "less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
)


@dataclass(frozen=True)
class StepFormula:
    """A number that follows from the step count t. It stays a formula, so one trace serves every step.

    `1 - 0.9**t` is `StepFormula(((pow, 0.9), (sub, 1)))`: each pair turns x into `function(number, x)`.
    """

    operations: tuple[tuple[Callable[[float, float], float], float], ...] = ()

    __array_ufunc__ = None  # so that a NumPy scalar on the left defers to the methods below

    def __rpow__(self, base: float) -> StepFormula:
        return StepFormula((*self.operations, (operator.pow, base)))

    def __rsub__(self, other: float) -> StepFormula:
        return StepFormula((*self.operations, (operator.sub, other)))

    def __rtruediv__(self, other: float) -> StepFormula:
        return StepFormula((*self.operations, (operator.truediv, other)))


class Graph:
    """The operations that a function has done, each after those that it reads.

    Plain numbers become run-time arguments of the kernel, so changing them compiles nothing.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.numbers: list[float] = []
        self.formulas: dict[int, StepFormula] = {}  # by position among the numbers
        self._number_nodes: dict[tuple[int, float], int] = {}
        self.start_path([])

    def start_path(self, answers: list[bool]) -> None:
        """Begin a run of the function. Its `if`s on per-row values get these answers, and then True."""
        self.answers = answers
        self.conditions: list[Symbol] = []
        self._numbers_on_path = 0

    def answer(self, condition: Symbol) -> bool:
        """Which way an `if` goes on the current path."""
        self.conditions.append(condition)
        if len(self.conditions) > _MAX_BRANCHES_ON_A_PATH:
            raise TypeError("too many branches on per-row values; a loop's length cannot depend on them")
        if len(self.answers) < len(self.conditions):
            self.answers.append(True)
        return self.answers[len(self.conditions) - 1]

    def add(self, node: Node, dim: int) -> Symbol:
        self.nodes.append(node)
        return Symbol(self, len(self.nodes) - 1, dim)

    def number(self, value: float) -> Symbol:
        # The paths through a function meet mostly the same numbers in the same order. They share them only
        # when there are many, because two settings that happen to be equal then give another graph.
        self._numbers_on_path += 1
        key = (self._numbers_on_path, value)
        if len(self.numbers) < _MAX_UNSHARED_NUMBERS or key not in self._number_nodes:
            self._number_nodes[key] = len(self.nodes)
            self.nodes.append(("number", len(self.numbers)))
            self.numbers.append(value)
        return Symbol(self, self._number_nodes[key], 0)

    def symbol(self, value: Any) -> Symbol:
        """`value` as a symbol of this graph."""
        if type(value) is Symbol:
            if value.graph is not self:
                raise TypeError("a row was kept from an earlier call; pass it as an argument instead")
            return value
        if type(value) in (float, int, bool) or isinstance(value, numbers.Real | np.bool_):
            return self.number(float(value))
        if type(value) is StepFormula:
            self.formulas[len(self.numbers)] = value
            return self.number(0.0)
        if isinstance(value, np.ndarray) and value.ndim == 0:
            return self.number(float(value.item()))
        if hasattr(value, "shape"):
            raise TypeError(f"an array of shape {tuple(value.shape)} is not one of the function's arguments")
        raise TypeError(f"it must compute with rows and numbers, not {type(value).__name__}")

    def apply(self, operation: str, *operands: object) -> Symbol:
        """Record an operation that works element by element."""
        node: list[Any] = [operation]
        dim = 0
        for operand in operands:
            symbol = self.symbol(operand)
            node.append(symbol.node)
            if symbol.dim and dim and symbol.dim != dim:
                raise _unequal_dims(dim, symbol.dim)
            dim = dim or symbol.dim
        return self.add(tuple(node), dim)


def _unequal_dims(left: int, right: int) -> TypeError:
    advice = "; sum(row) turns a row of one element into a value" if 1 in (left, right) else ""
    return TypeError(f"rows of unequal dims, {left} and {right}, cannot be combined{advice}")


def _operator(operation: str) -> Callable[..., Any]:
    return lambda *operands: operands[0].graph.apply(operation, *operands)


def _reflected(operation: str) -> Callable[..., Any]:
    return lambda self, other: self.graph.apply(operation, other, self)


def _logical(operation: str) -> Callable[..., Any]:
    def method(self: Symbol, other: object) -> Symbol:
        if isinstance(other, numbers.Real) and other not in (0, 1):  # such as ~True, which is -2
            raise TypeError(f"& and | join conditions, not {other!r}; negate a plain bool with `not`")
        return self.graph.apply(operation, self, other)

    return method


def _in_place(operate: Any) -> Callable[..., Any]:
    """As in NumPy, every name for a row sees the change, but a per-row value is a plain number."""

    def method(self: Symbol, other: object) -> Symbol:
        result = operate(self, other)
        if not self.dim:
            return result
        self.node = result.node
        return self

    return method


class Symbol:
    """A row of `dim` elements or, if `dim` is 0, one value per row. Comparisons give 1.0 or 0.0."""

    __slots__ = ("dim", "graph", "node")
    __hash__ = None  # type: ignore[assignment]
    dtype = np.dtype(np.float32)

    def __init__(self, graph: Graph, node: int, dim: int) -> None:
        self.graph = graph
        self.node = node
        self.dim = dim

    __add__ = _operator("add")
    __sub__ = _operator("subtract")
    __mul__ = _operator("multiply")
    __truediv__ = _operator("divide")
    __neg__ = _operator("negative")
    __abs__ = _operator("absolute")
    __lt__ = _operator("less")
    __le__ = _operator("less_equal")
    __gt__ = _operator("greater")
    __ge__ = _operator("greater_equal")
    __eq__ = _operator("equal")
    __ne__ = _operator("not_equal")
    __and__ = __rand__ = _logical("minimum")
    __or__ = __ror__ = _logical("maximum")
    __radd__ = _reflected("add")
    __rmul__ = _reflected("multiply")
    __rtruediv__ = _reflected("divide")
    __rpow__ = _reflected("power")
    __iadd__ = _in_place(operator.add)
    __isub__ = _in_place(operator.sub)
    __imul__ = _in_place(operator.mul)
    __itruediv__ = _in_place(operator.truediv)
    __ipow__ = _in_place(operator.pow)
    __iand__ = _in_place(operator.and_)
    __ior__ = _in_place(operator.or_)

    def __invert__(self) -> Symbol:
        return self == 0

    def copy(self) -> Symbol:
        return Symbol(self.graph, self.node, self.dim)

    __pos__ = copy

    def __pow__(self, exponent: object) -> Symbol:
        # The common powers are many times faster as products and roots.
        if not isinstance(exponent, Symbol):
            if exponent in (-0.5, -1, -2):
                return 1 / self**-exponent
            if exponent == 0.5:
                return self.graph.apply("sqrt", self)
            if exponent == 1:
                return self.copy()
            if exponent in (2, 3, 4):
                return self * self ** (exponent - 1)
        return self.graph.apply("power", self, exponent)

    # Float32 rounds a sigmoid to exactly 0 or 1 long before its logarithm overflows.
    # So `1 - sigmoid(x)` and `log(sigmoid(x))` are recorded in forms that keep their precision.

    def _logit(self) -> Symbol | None:
        """x, if this symbol is sigmoid(x)."""
        node = self.graph.nodes[self.node]
        return Symbol(self.graph, node[1], self.dim) if node[0] == "sigmoid" else None

    def __rsub__(self, other: object) -> Symbol:
        logit = self._logit()
        if logit is not None and isinstance(other, numbers.Real) and other == 1:
            return self.graph.apply("sigmoid", -logit)
        return self.graph.apply("subtract", other, self)

    def _log(self) -> Symbol:
        logit = self._logit()
        if logit is not None:
            return -self.graph.apply("softplus", -logit)
        return self.graph.apply("log", self)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.dim,) if self.dim else ()

    @property
    def size(self) -> int:
        return self.dim or 1

    def __len__(self) -> int:
        return self.size

    def sum(self) -> Symbol:
        return self.graph.add(("sum", self.node), 0) if self.dim else self

    def mean(self) -> Symbol:
        return self.sum() / self.size

    def _norm(self) -> Symbol:
        # "safe_sqrt" differs from "sqrt" only in its derivative at 0, which is 0 and not infinite.
        return self.graph.apply("safe_sqrt", (self * self).sum())

    def dot(self, other: object) -> Symbol:
        """As in NumPy, the product with a per-row value is a row."""
        other = self.graph.symbol(other)
        return (self * other).sum() if self.dim and other.dim else self * other

    __matmul__ = dot

    def __bool__(self) -> bool:
        if self.dim:
            raise TypeError("a whole row is neither true nor false; use optim.rowmath.where")
        return self.graph.answer(self)

    def _refuse(self, *arguments: object, **options: object) -> Any:
        raise TypeError("a row is not an array or a number here; use operators and optim.rowmath")

    __float__ = __int__ = __array__ = __iter__ = __getitem__ = __setitem__ = _refuse

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"a row has no attribute {name!r}; use operators and optim.rowmath")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: object, **options: object) -> Any:
        if method != "__call__":
            raise TypeError(
                f"numpy.{ufunc.__name__}.{method} cannot be fused; see optim.rowmath for what can"
            )
        if ufunc.__name__ in _UFUNCS and not options:
            return self.graph.apply(ufunc.__name__, *operands)
        return self.__array_function__(ufunc, (), operands, options)

    def __array_function__(
        self, function: Callable[..., object], types: object, operands: tuple[object, ...], options: object
    ) -> Any:
        if function not in _NUMPY or options:
            raise TypeError(f"{function.__name__} cannot be fused like this; see optim.rowmath for what can")
        return _NUMPY[function](self.graph.symbol(operands[0]), *operands[1:])

    def __repr__(self) -> str:
        return "<row>" if self.dim else "<per-row value>"


# Other NumPy functions that work on symbols, in terms of the operations above.
_NUMPY: dict[Any, Callable[..., Any]] = {
    np.where: lambda condition, chosen, other: condition.graph.apply("where", condition, chosen, other),
    np.sum: Symbol.sum,
    np.mean: Symbol.mean,
    np.size: Symbol.__len__,
    np.log: Symbol._log,
    np.power: Symbol.__pow__,
    np.bitwise_and: Symbol.__and__,
    np.bitwise_or: Symbol.__or__,
    np.invert: Symbol.__invert__,
    np.square: lambda x: x * x,
    np.dot: Symbol.dot,
    np.linalg.norm: Symbol._norm,
    np.clip: lambda x, low, high: np.minimum(np.maximum(x, low), high),
}
