"""The kernel that turns a batch's pooled rows into its losses and their gradient.

It is an `item_kernel`, so one function is both the `@njit` and the `@cuda.jit` kernel. An item is a
sample. On the CPU one thread owns it; on CUDA a group of lanes does, and each lane owns some columns of
each of its rows. Samples share nothing, so the result has the same bits at any thread count.
"""

import dataclasses
import functools
import operator
from typing import NamedTuple

import numpy as np

from jagged.backend.compiler.emitter import Emitter, Piece, Vector
from jagged.backend.compiler.primitives import primitive
from jagged.backend.devices import Device, to_host
from jagged.backend.dtypes import FLOAT32, Array
from jagged.backend.formats import Dense
from jagged.backend.kernels import ItemKernel, item_kernel
from jagged.backend.rows import RowShape, RowSum
from optim._compiler.evaluation import Evaluator
from optim._compiler.tracing import Numbers
from optim._losses.tracing import LossProgram, TracedLoss, with_gradient

_WORK_PER_SAMPLE = 256  # the bytes that a thread could move in the time of a sample's exp and log


class LossSpec(NamedTuple):
    """Everything that the kernel's code depends on."""

    program: LossProgram
    shapes: tuple[RowShape | None, ...]  # of each input; None for a value
    formats: tuple[Dense, ...]
    lanes: int
    check_finite: bool


@primitive()
def differentiate_sample(
    m: Emitter, spec: LossSpec, /, sample: Vector, losses: Vector, arrays: list[Vector], numbers: list[Vector]
) -> None:
    """Write one sample's loss, and replace its pooled rows with their gradients. Arrays come as addresses."""
    inputs = spec.program.inputs
    addresses = [arrays[source.array] + 4 * (sample * source.width + source.column) for source in inputs]

    def read(i: int, piece: Piece) -> Vector:
        return spec.formats[i].reader(m, addresses[i])(piece)

    nodes, loss_node, gradient_nodes = with_gradient(spec.program)
    evaluator = Evaluator(m, nodes, spec.shapes, read, numbers)
    loss = evaluator.per_row[loss_node]

    # A piece of a gradient depends only on the same piece of rows of the same dim, and on sums that are
    # finished. So it can overwrite its row, once that piece of all those gradients is computed.
    trained_by_shape: dict[RowShape, list[int]] = {}
    for i in gradient_nodes:
        trained_by_shape.setdefault(spec.shapes[i], []).append(i)  # type: ignore[arg-type]
    for shape, trained in trained_by_shape.items():
        nan_or_zero = RowSum(m, shape)
        for piece in shape.pieces(m):
            gradients = evaluator.pieces_of([gradient_nodes[i] for i in trained], piece)
            if piece.live is not None:
                m.synchronize(shape.lanes)  # lanes past the row's end have read another lane's columns
            for i, gradient in zip(trained, gradients):
                spec.formats[i].store(m, addresses[i], piece, gradient)
            # 0 * x is NaN unless x is finite.
            nan_or_zero.add(piece, functools.reduce(operator.add, [0.0 * g for g in gradients]))
        if spec.check_finite:
            loss = loss + nan_or_zero.result()
    for _ in m.when(m.lane(spec.lanes) == 0):
        m.store(losses + 4 * sample, m.spread(loss, 1), 4)


@functools.cache
def loss_kernel(
    program: LossProgram, device: str, misalignments: tuple[int, ...], check_finite: bool
) -> tuple[ItemKernel, int]:
    """The kernel and its lanes. `misalignments` are the arrays' addresses modulo 16."""
    # Rows of all dims share one group of lanes, which is as large as any of them needs.
    lanes = max(RowShape.on(device, source.dim).lanes for source in program.inputs if source.dim)
    shapes = tuple(
        dataclasses.replace(RowShape.on(device, source.dim), lanes=lanes) if source.dim else None
        for source in program.inputs
    )
    formats = tuple(
        Dense.on(device, "float32", misalignments[source.array], 4 * source.width, 4 * source.column)
        for source in program.inputs
    )
    differentiate = differentiate_sample(LossSpec(program, shapes, formats, lanes, check_finite))

    @item_kernel
    def losses_and_gradients(
        sample: int, lane: int, lanes: int, losses: int, arrays: tuple[int, ...], numbers: Numbers
    ) -> None:
        differentiate(sample, losses, arrays, numbers)

    return losses_and_gradients, lanes


def replace_with_gradient(traced: TracedLoss, device: Device, pooled: Array, check_finite: bool) -> Array:
    """Overwrite `pooled` with the gradient of the sum of the losses, and return the losses.

    `pooled` is contiguous float32, with the rows of `traced.keys` side by side. Frozen ones stay as they
    are. With `check_finite`, a sample whose gradient is not finite gets a loss of NaN.
    """
    samples = len(pooled)
    for name, array in traced.arrays.items():
        if array.ndim and len(array) != samples:
            raise ValueError(f"{name} has length {len(array)}, but the batch has {samples} samples")
    arrays = [pooled, *traced.arrays.values()]
    addresses = tuple(map(device.address, arrays))
    misalignments = tuple(0 if device.name == "cpu" else address % 16 for address in addresses)
    kernel, lanes = loss_kernel(traced.program, device.name, misalignments, check_finite)
    losses = device.rows((samples,), FLOAT32)
    work = 2 * pooled.nbytes + _WORK_PER_SAMPLE * samples
    device.launch(kernel, samples, device.address(losses), addresses, traced.numbers, lanes=lanes, work=work)
    device.hold(arrays)  # the kernel has only their addresses
    return losses


def not_finite_error(losses: Array) -> ValueError:
    """The error for `losses` that `replace_with_gradient` gave under `check_finite`, if any is not finite."""
    samples = np.flatnonzero(~np.isfinite(to_host(losses)))
    return ValueError(
        f"the loss or its gradient is not finite for {len(samples)} sample(s), of which the first is sample "
        f"{samples[0]}, so nothing was written. Look for NaN in that sample's arrays, weights and rows, and "
        "for a log, sqrt or division at 0; the loss also runs on NumPy rows, under a debugger"
    )
