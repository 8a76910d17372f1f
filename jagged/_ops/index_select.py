"""Index select on bare arrays, and its gradient.

The gradient's `@item_kernel` stands for `@njit` on the CPU and `@cuda.jit` on a GPU. An item is one
selected bag. On a GPU a group of lanes owns it, each lane adds every `lanes`-th number, and a block holds
several groups. On the CPU a thread owns a range of items.
"""

from __future__ import annotations

import math

from jagged._arguments import (
    ArrayLike,
    as_array,
    as_integers,
    as_numbers,
    as_size_or_none,
    as_weights,
    checked_integer,
    place,
    shared_device,
)
from jagged._ops import faults, layout
from jagged._ops.copying import scan
from jagged._ops.layout import Arrays
from jagged._ops.segments import sum_dtype, sum_result
from jagged._ops.select import as_samples, locate, select
from jagged.backend.devices import CPU, Device, device_of, follows_data
from jagged.backend.dtypes import Array
from jagged.backend.kernels import item_kernel, lanes_for


def _layout(
    device: Device, lengths: ArrayLike | None, offsets: ArrayLike | None, total: int | None
) -> tuple[Array | None, Array]:
    """Lengths and offsets on `device`.

    Given offsets, only their ends are checked here, and the selected bags by the kernel:
    a mini-batch must not cost a pass over the dataset.
    """
    if lengths is not None:
        lengths = as_integers(lengths, "lengths")
    if offsets is not None:
        offsets = layout.as_offsets(offsets)
        if lengths is not None and len(offsets) != len(lengths) + 1:
            raise ValueError(f"{len(lengths)} lengths need {len(lengths) + 1} offsets, got {len(offsets)}")
        if device_of(offsets) is CPU:
            layout.check_ends(offsets, int(offsets[-1]) if total is None else total)
    elif lengths is None:
        raise ValueError("give lengths or offsets, to cut the values into bags")
    else:
        if device_of(lengths) is CPU and total is not None:
            layout.check_lengths(lengths, total)
        offsets = layout.offsets_from_lengths(lengths)
    return None if lengths is None else place(lengths, device, "lengths"), place(offsets, device, "offsets")


def _shape(offsets: Array, batch_size: int) -> tuple[int, int]:
    """The number of keys, and of samples."""
    stride = checked_integer(batch_size, "batch_size")
    bags = len(offsets) - 1
    left_over = bags % stride if stride else bags
    if left_over:
        raise ValueError(f"there are {bags} bags, which is not a multiple of batch_size {stride}")
    return bags // max(stride, 1), stride


@follows_data
def keyed_jagged_index_select(
    values: ArrayLike,
    lengths: ArrayLike | None,
    offsets: ArrayLike | None,
    indices: ArrayLike,
    batch_size: int,
    weights: ArrayLike | None = None,
    selected_lengths_sum: int | None = None,
) -> tuple[Array, Array, Array | None]:
    """The samples `indices` of every key, as `(values, lengths, weights or None)`.

    One of `lengths` and `offsets` may be None. Given `offsets`, the time depends only on the selection.
    With `selected_lengths_sum`, the number of values in the result, nothing is read from the device.

    >>> keyed_jagged_index_select([10, 11, 12, 13], [2, 0, 1, 1], None, [1, 0], batch_size=2)
    (array([10, 11, 13, 12]), array([0, 2, 1, 1]), None)
    """
    device = shared_device(values=values, lengths=lengths, offsets=offsets, weights=weights)
    size = as_size_or_none(selected_lengths_sum, "selected_lengths_sum")
    values = place(as_numbers(values, "values", (1, 2)), device, "values")
    if weights is not None:
        weights = place(as_weights(weights, len(values)), device, "weights")
    lengths, offsets = _layout(device, lengths, offsets, len(values))
    keys, stride = _shape(offsets, batch_size)
    arrays = Arrays(device, values, weights, lengths, offsets)
    chosen = select(arrays, keys, stride, as_samples(indices, stride, device), size)
    return chosen.values, layout.lengths_of(chosen), chosen.weights


@item_kernel
def _add_back(
    item: int,
    lane: int,
    lanes: int,
    grad: Array,
    width: int,
    indices: Array,
    order: Array,
    starts: Array,
    offsets: Array,
    out: Array,
) -> None:
    """`order` groups the copies of a sample. The first copy's item adds them all, in a fixed order."""
    count = len(order)
    key_start = item // count * count
    position = item - key_start
    sample = indices[order[position]]
    if position > 0 and indices[order[position - 1]] == sample:
        return
    target = out[int(starts[key_start + order[position]]) * width :]
    while position < count and indices[order[position]] == sample:
        bag = key_start + int(order[position])
        source = grad[int(offsets[bag]) * width : int(offsets[bag + 1]) * width]
        for i in range(lane, min(len(source), len(target)), lanes):
            target[i] += source[i]
        position += 1


@follows_data
def keyed_jagged_index_select_backward(
    grad: ArrayLike,
    lengths: ArrayLike | None,
    offsets: ArrayLike | None,
    indices: ArrayLike,
    batch_size: int,
    num_values: int | None = None,
) -> Array:
    """The gradient of `keyed_jagged_index_select` with respect to its values, or to its weights.

    `grad` takes the place of `values`; the rest is as in the forward call. With `num_values`, the
    number of values that call took, nothing is read from the device.

    >>> keyed_jagged_index_select_backward([1.0, 2.0, 3.0, 4.0], [2, 1], None, [0, 0], batch_size=2)
    array([4., 6., 0.])
    """
    device = shared_device(grad=grad, lengths=lengths, offsets=offsets)
    total = as_size_or_none(num_values, "num_values")
    grad = place(as_numbers(grad, "grad", (1, 2)), device, "grad")
    wide = device.contiguous(grad, sum_dtype(grad.dtype, "grad"))
    lengths, offsets = _layout(device, lengths, offsets, total)
    keys, stride = _shape(offsets, batch_size)
    indices = as_samples(indices, stride, device)
    may_read = total is None or device is CPU
    total = layout.count_values(offsets, total)

    starts, chosen, fault = locate(Arrays(device, grad, None, lengths, offsets), total, keys, stride, indices)
    grad_offsets = scan(device, chosen)
    if may_read and (size := faults.read(grad_offsets[-1:], fault)[0]) != len(grad):
        raise ValueError(f"grad has {len(grad)} values, but the selection has {size}")
    order = indices.argsort(kind="stable") if device is CPU else device.xp.argsort(indices)
    out = device.xp.zeros((total, *grad.shape[1:]), wide.dtype)
    width = math.prod(grad.shape[1:])
    arguments = (wide.ravel(), width, indices, order, starts, grad_offsets, out.ravel())
    lanes = lanes_for(wide.size / max(1, len(starts)))
    device.launch(_add_back, len(starts), *arguments, lanes=lanes, work=3 * wide.nbytes)
    return sum_result(out, grad.dtype)


@follows_data
def jagged_index_select(
    values: ArrayLike, lengths: ArrayLike, indices: ArrayLike, selected_lengths_sum: int | None = None
) -> tuple[Array, Array]:
    """The bags `indices` of 1-D or `(N, D)` values, as `(values, lengths)`.

    >>> jagged_index_select([[1, 2], [3, 4], [5, 6]], [2, 1], [1])
    (array([[5, 6]]), array([1]))
    """
    count = len(as_array(lengths, "lengths"))
    return keyed_jagged_index_select(values, lengths, None, indices, count, None, selected_lengths_sum)[:2]


@follows_data
def jagged_index_select_backward(
    grad: ArrayLike, lengths: ArrayLike, indices: ArrayLike, num_values: int | None = None
) -> Array:
    """The gradient of `jagged_index_select` with respect to its values."""
    count = len(as_array(lengths, "lengths"))
    return keyed_jagged_index_select_backward(grad, lengths, None, indices, count, num_values)
