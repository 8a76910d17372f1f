"""From the gradient that a user passes to one checked array, laid out as the kernels' output is."""

import numbers
from collections.abc import Mapping

import numpy as np

from jagged import JaggedTensor, KeyedTensor
from jagged._arguments import ArrayLike, as_array
from jagged.backend.devices import CPU, Device, device_of, to_host
from jagged.backend.dtypes import FLOAT16, FLOAT32, Array, is_real, is_row_dtype
from jagged.backend.kernels import claim, item_kernel
from jagged.backend.runtime import threads
from jagged.backend.runtime.threads import DirectKernel
from tbe._tables.fields import NOT_FINITE
from tbe._tables.schema import Schema

# Shaped like a lookup's output, or a dict of some of its parts.
GradientLike = ArrayLike | KeyedTensor | Mapping[str, ArrayLike | JaggedTensor]

_CPU_CHUNK = 1 << 13  # elements
_CUDA_CHUNK = 1 << 9


def checked_max_gradient(max_gradient: object) -> float | None:
    """None stands for no limit."""
    if max_gradient is None:
        return None
    if isinstance(max_gradient, bool) or not isinstance(max_gradient, numbers.Real):
        raise TypeError(f"max_gradient must be a number or None, got {max_gradient!r}")
    if not float(max_gradient) >= 0:
        raise ValueError(f"max_gradient must be at least 0, got {max_gradient}")
    return float(max_gradient) if float(max_gradient) < 2.0**127 else None


def outputs_named(schema: Schema, grad: GradientLike, name: str = "grad") -> tuple[int, ...] | None:
    """The outputs that take part in a call with this gradient; None for all."""
    if type(grad) is not np.ndarray and isinstance(grad, Mapping | KeyedTensor):
        return schema.places_of_keys(grad.keys(), name)
    if not schema.pooled:
        raise TypeError(f"{name} must be a dict with a gradient for any of {list(schema.keys[:20])}")
    return None


def checked_block(
    device: Device, block: ArrayLike | JaggedTensor, shape: tuple[int, ...], name: str, owner: str = "output"
) -> Array:
    """Check one array of gradients. 16-bit floats stay as they are, and other numbers become float32."""
    if device is CPU and type(block) is np.ndarray and block.dtype is FLOAT32 and block.shape == shape:
        return block
    array = as_array(block.values() if isinstance(block, JaggedTensor) else block, name)
    if (home := device_of(array)) is not device:
        fix = "grad.get()" if device is CPU else "cupy.asarray(grad), or KeyedTensor(...).to('cuda')"
        raise ValueError(f"{name} is on {home.name} and the tables on {device.name}; move it with {fix}")
    if not is_real(array.dtype):
        raise TypeError(f"{name} must hold real numbers, got {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} must have the {owner}'s shape {shape}, got {array.shape}")
    if is_row_dtype(array.dtype):
        return array
    with np.errstate(over="ignore"):  # What is too large becomes infinite, and is refused as that.
        return array.astype(FLOAT32)


def flat_gradient(
    schema: Schema, device: Device, num_bags: list[int], grad: GradientLike, name: str = "grad"
) -> Array:
    """Lay `grad` out as the kernels' output is, given the rows of each output."""
    if isinstance(grad, KeyedTensor):
        if grad.key_dim() != 1 or not schema.pooled:
            raise ValueError(f"{name} must be laid out as the output is, and this KeyedTensor is not")
        in_order = (tuple(grad.keys()), tuple(grad.length_per_key())) == (schema.keys, schema.dims)
        grad = grad.values() if in_order else grad.to_dict()
    if type(grad) is np.ndarray or not isinstance(grad, Mapping):
        shape: tuple[int, ...] = (num_bags[0], schema.width)
        by_feature = num_bags[0], len(schema.dims), schema.dims[0]
        if getattr(grad, "shape", None) == by_feature and len(set(schema.dims)) == 1:
            shape = by_feature
        return device.contiguous(checked_block(device, grad, shape, name))

    shapes = zip(schema.keys, num_bags, schema.dims)
    blocks = [
        checked_block(device, grad[key], (count, dim), f"{name}[{key!r}]") for key, count, dim in shapes
    ]
    if len({block.dtype for block in blocks}) > 1:
        blocks = [block.astype(FLOAT32) for block in blocks]
    if not schema.pooled:
        blocks = [block.reshape(-1) for block in blocks]
    return device.contiguous(blocks[0] if len(blocks) == 1 else device.xp.concatenate(blocks, axis=-1))


# A float is NaN or infinite exactly when all the bits of its exponent are set.


@DirectKernel
def _flag_on_cpu(thread: int, threads: int, claims: Array, bits: Array, exponent: int, status: Array) -> None:
    """Read the array's four quarters side by side, since memory serves several streams faster than one."""
    quarter = (len(bits) + 3) // 4
    last = len(bits) - quarter  # The last quarter may overlap the one before.
    start = claim(claims, 0) * _CPU_CHUNK
    while start < quarter:
        largest = np.uint32(0)
        for i in range(start, min(start + _CPU_CHUNK, quarter)):
            for stream in range(4):
                element = bits[np.uint64(min(stream * quarter, last) + i)]
                largest = max(largest, np.uint32(element & exponent))
        if largest == exponent:
            status[NOT_FINITE] = 1
        start = claim(claims, 0) * _CPU_CHUNK


@item_kernel
def _flag_on_cuda(item: int, lane: int, lanes: int, bits: Array, exponent: int, status: Array) -> None:
    largest = np.uint32(0)
    for i in range(item * _CUDA_CHUNK + lane, min((item + 1) * _CUDA_CHUNK, len(bits)), lanes):
        largest = max(largest, np.uint32(bits[np.uint64(i)] & exponent))
    if largest == exponent:
        status[NOT_FINITE] = 1


def flag_not_finite(device: Device, array: Array, status: Array) -> None:
    """Note in `status` if a contiguous array of floats holds a NaN or an infinity. Nothing is read back."""
    if not array.size:
        return
    if array.itemsize == 4:
        bits = array.ravel().view(np.uint32)
        exponent = 0x7F80_0000
    else:
        bits = array.ravel().view(np.uint16)
        exponent = 0x7C00 if array.dtype == FLOAT16 else 0x7F80
    if device is CPU:
        call = _flag_on_cpu.call(bits.itemsize, np.zeros(1, np.int64), bits, exponent, status)
        threads.run([call], threads.threads_for(bits.nbytes // 2))
    else:
        device.launch(_flag_on_cuda, -(-len(bits) // _CUDA_CHUNK), bits, exponent, status, lanes=32)


def require_finite(arrays: Mapping[str, Array]) -> None:
    """Raise for the first NaN or infinity, saying where it is. This reads the arrays on the host."""
    for name, array in arrays.items():
        values = to_host(array).astype(FLOAT32, copy=False)
        if not (finite := np.isfinite(values)).all():
            place = tuple(np.argwhere(~finite)[0].tolist())
            raise ValueError(
                f"{name} holds {values[place]} at {list(place)}, which would spoil its rows for good, so "
                "nothing was changed; skip this batch or lower the learning rate "
                "(check_finite=False lets it through)"
            )


def by_output(schema: Schema, starts: list[int], gradient: Array) -> dict[str, Array]:
    """Cut a flat gradient up again, so that a message can name the output."""
    parts = {}
    ends = [*starts[1:], None]
    for key, dim, start, end in zip(schema.keys, schema.dims, starts, ends):
        part = gradient.reshape(-1, schema.width)[:, start:end] if schema.pooled else gradient[start:end]
        parts[f"the gradient of {key!r}"] = part.reshape(-1, dim)
    return parts
