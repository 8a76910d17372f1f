"""Showing what a rule or a loss was traced to, as Python and as machine code."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numba
import numpy as np

from jagged._arguments import ArrayLike, as_array, checked_integer
from jagged.backend.compiler.numba_internals import KERNEL_OPTIONS, import_cuda_compiler
from jagged.backend.devices import CPU, Device, to_host
from jagged.backend.dtypes import FLOAT32, MAX_DIM
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel
from jagged.backend.runtime.cuda_stack import explain_import_errors
from jagged.backend.runtime.simulator import SIMULATOR
from optim._compiler import fusion
from optim._compiler.state import zero_state
from optim._compiler.symbols import Node
from optim._compiler.tracing import Numbers, trace
from optim._losses.kernel import loss_kernel
from optim._losses.tracing import Loss, trace_loss, with_gradient
from optim._optimizer import Optimizer
from optim._step import step_kernel

# How an operation is printed, where that is not as a call of its name.
_SYNTAX = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "power": "{} ** {}",
    "negative": "-{}",
    "absolute": "abs({})",
    "safe_sqrt": "sqrt({})",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
}

# For a device, a kernel and arguments of the types that it takes.
KernelMaker = Callable[[Device], tuple[ItemKernel, tuple[object, ...]]]


class Explanation:
    """What `explain` returns. It prints as Python, with one operation of `optim.rowmath` on each line."""

    def __init__(self, lines: list[str], make_kernel: KernelMaker) -> None:
        self._lines = lines
        self._make_kernel = make_kernel

    def __repr__(self) -> str:
        return "\n".join(self._lines)

    def _body(self, device: Device) -> tuple[Callable[..., None], tuple[Any, ...]]:
        """The kernel's function of one item, and its signature."""
        kernel, arguments = self._make_kernel(device)
        return kernel.body, tuple(map(numba.typeof, (0, 0, 0, *arguments)))

    def assembly(self) -> str:
        """This CPU's code for one sample of the loss, or for one float32 row of the rule."""
        body, signature = self._body(CPU)
        compiled = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **KERNEL_OPTIONS)(body)
        compiled.compile(signature)
        return compiled.inspect_asm(signature)

    def ptx(self, compute_capability: tuple[int, int] = (9, 0)) -> str:
        """The same code for a GPU. It needs the extra `cuda12` or `cuda13`, but no GPU."""
        if find_spec("numba_cuda") is None:
            raise RuntimeError("ptx needs numba-cuda: install jagged-tbe's extra 'cuda12' or 'cuda13'")
        with explain_import_errors():
            import_cuda_compiler()
        if numba.config.ENABLE_CUDASIM:
            raise RuntimeError(
                "ptx needs the CUDA compiler, which NUMBA_ENABLE_CUDASIM=1 turns off; unset it"
            )
        body, signature = self._body(SIMULATOR)  # It lays rows out as a GPU does.
        return numba.cuda.compile_ptx(body, signature, device=True, cc=compute_capability)[0]


def explain(
    function: Optimizer | Loss, dims: int | Mapping[str, int], *arrays: ArrayLike, t: int = 1
) -> Explanation:
    """What a loss or an optimizer's rule is traced to, and the gradient that is derived for a loss.

    `dims` is the dim of every row or, for a loss, a dict of dims by output. `arrays` are those that
    `minimize` would get, and `t` is the step count that a rule would get.

    >>> from optim.rowmath import dot
    >>> explain(lambda rows, stars: (dot(rows["user"], rows["movie"]) - stars) ** 2, 8, [4.0, 2.5])
    v0 = rows['user'] * rows['movie']
    v1 = sum(v0)
    v2 = v1 - values[0]
    v3 = v2 * v2
    loss = v3
    v4 = v2 + v2
    v5 = v4 * rows['movie']
    v6 = v4 * rows['user']
    gradient['user'] = v5
    gradient['movie'] = v6
    """
    if not isinstance(function, Optimizer):
        return _explain_loss(function, dims, arrays)
    if arrays:
        raise TypeError("an optimizer's rule takes no arrays")
    return _explain_rule(function, _checked_dim(dims), checked_integer(t, "t", 1))


def _checked_dim(dim: Any) -> int:
    return checked_integer(dim, "a dim", 1, MAX_DIM)


def _as_python(
    nodes: Sequence[Node], inputs: Sequence[str], numbers: Numbers
) -> tuple[list[str], dict[int, str]]:
    """Each node's name, and a line for each node that is an operation."""
    names: list[str] = []
    lines: dict[int, str] = {}
    for n, (operation, *operands) in enumerate(nodes):
        if operation == "input":
            names.append(inputs[operands[0]])
        elif operation in ("number", "constant"):
            text = str(numbers[operands[0]] if operation == "number" else operands[0]).removesuffix(".0")
            names.append(f"({text})" if text.startswith("-") else text)
        else:
            names.append(f"v{len(lines)}")
            call = f"{operation}({', '.join(['{}'] * len(operands))})"
            expression = _SYNTAX.get(operation, call).format(*(names[operand] for operand in operands))
            lines[n] = f"{names[n]} = {expression}"
    return names, lines


def _explain_rule(optimizer: Optimizer, dim: int, t: int) -> Explanation:
    program, numbers = trace(optimizer, t, dim)
    state = [f"state[{name!r}]" for name in optimizer.state]
    names, lines = _as_python(program.nodes, ["w", "g", *state], numbers)
    results = f"{', '.join(['w', *state])} = {', '.join(names[n] for n in program.outputs)}"
    layout = dict(optimizer.state)

    def make_kernel(device: Device) -> tuple[ItemKernel, tuple[object, ...]]:
        weights = device.rows((1, dim), FLOAT32, zeroed=True)
        arrays = list(zero_state(layout, weights.shape, device).values())
        spec = fusion.rule_spec(device, [weights], arrays, False, program)
        kernel = step_kernel(spec, Dense.on(device.name, "float32", 4 * dim), True)
        table = tuple(fusion.describe_table(device, weights, arrays))
        return kernel, (np.empty(0, np.int64), 0, table, t, numbers)

    return Explanation([*lines.values(), results], make_kernel)


def _explain_loss(loss: Loss, dims: int | Mapping[str, int], arrays: Sequence[ArrayLike]) -> Explanation:
    if isinstance(dims, Mapping):
        by_key = {key: _checked_dim(dim) for key, dim in dims.items()}
    else:
        dim = _checked_dim(dims)
        by_key = collections.defaultdict(lambda: dim)
    traced = trace_loss(loss, by_key, [to_host(as_array(array, "each array")) for array in arrays], CPU)
    inputs = traced.program.inputs

    # The inputs are the arrays, and then the rows. A row's column tells its key.
    columns = sorted(source.column for source in inputs if source.array == 0)
    key_at = dict(zip(columns, traced.keys))
    input_names = [name.replace("arrays", "values") for name in traced.arrays]
    input_names += [f"rows[{key_at[source.column]!r}]" for source in inputs if source.array == 0]

    nodes, loss_node, gradient_nodes = with_gradient(traced.program)
    names, lines = _as_python(nodes, input_names, traced.numbers)
    text = [line for n, line in lines.items() if n <= loss_node]
    text.append(f"loss = {names[loss_node]}")
    text += [line for n, line in lines.items() if n > loss_node]
    text += [f"gradient[{key_at[inputs[i].column]!r}] = {names[n]}" for i, n in gradient_nodes.items()]

    def make_kernel(device: Device) -> tuple[ItemKernel, tuple[object, ...]]:
        addresses = (0,) * (1 + len(traced.arrays))
        kernel, _ = loss_kernel(traced.program, device.name, addresses, True)
        return kernel, (0, addresses, traced.numbers)

    return Explanation(text, make_kernel)
