"""Turning what callers pass into arrays, sizes and keys, with errors that name the argument."""

import operator
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, SupportsIndex, TypeAlias, TypeVar, cast

import numpy as np
import numpy.typing as npt

from jagged.backend.devices import CPU, Device, common_device, device_of
from jagged.backend.dtypes import INDEX_DTYPES, INT32, INT64, Array, is_bfloat16

_SEQUENCES = (list, tuple, range)
INT32_MAX = 2**31 - 1
INT64_MAX = 2**63 - 1


class SupportsDLPack(Protocol):
    """An array of CuPy, PyTorch or JAX."""

    def __dlpack_device__(self) -> tuple[int, int]: ...


ArrayLike: TypeAlias = npt.ArrayLike | SupportsDLPack
DeviceLike: TypeAlias = str | Device
Number: TypeAlias = complex | np.generic
Owned = TypeVar("Owned", bound=Array | None)


def from_sequence(items: Sequence[Any], name: str) -> np.ndarray:
    """Like `np.array`, but integers never pass through float, and an empty list is int64."""
    try:
        array = np.array(items)
    except ValueError as error:
        raise ValueError(f"{name} must be a flat or rectangular list of numbers: {error}") from None
    if array.dtype.char not in "dO":  # float64 or object
        return array
    if not array.size:
        return array.astype(INT64)
    flat = items if array.ndim == 1 else np.array(items, object).ravel()
    if not all(isinstance(item, int | np.integer) for item in flat):
        return array
    integers = [int(item) for item in flat]
    low = min(integers)
    high = max(integers)
    if low >= -INT64_MAX - 1 and high <= INT64_MAX:
        return np.array(integers, INT64).reshape(array.shape)
    if low >= 0 and high < 2**64:
        return np.array(integers, np.uint64).reshape(array.shape)
    raise OverflowError(f"{name} run from {low} to {high}, which neither int64 nor uint64 can hold")


def as_array(data: ArrayLike, name: str) -> Array:
    """`data` as an array of the device that holds it, with no copy if it is one already."""
    if type(data) is np.ndarray:
        return data
    if isinstance(data, _SEQUENCES):
        return from_sequence(data, name)
    if device_of(data) is not CPU:
        return cast(Array, data)
    if getattr(data, "_mask", None) is not None and np.ma.is_masked(data):
        raise ValueError(f"{name} has masked entries; fill or drop them first")
    return np.asarray(data)


def is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "iufbc" or is_bfloat16(dtype)


def as_numbers(data: ArrayLike, name: str, ndims: tuple[int, ...] = (1,)) -> Array:
    """A new view of numeric `data`, so that reshaping the original changes nothing here."""
    array = data if type(data) is np.ndarray else as_array(data, name)
    if array.dtype.kind not in "iuf" and not is_number(array.dtype):
        advice = "; a Vocabulary or Hasher turns strings into ids" if array.dtype.kind in "OUST" else ""
        raise TypeError(f"{name} must be numbers, got dtype {array.dtype}{advice}")
    if array.itemsize not in (1, 2, 4, 8, 16):
        raise TypeError(f"{name} has dtype {array.dtype}, which is wider than any that kernels move")
    if array.ndim not in ndims:
        raise ValueError(f"{name} must be {' or '.join(f'{n}-D' for n in ndims)}, got shape {array.shape}")
    return array.view()


def as_weights(
    data: ArrayLike, count: int | None, ndims: tuple[int, ...] = (1,), name: str = "weights"
) -> Array:
    weights = as_numbers(data, name, ndims)
    if count not in (None, len(weights)):
        raise ValueError(f"there are {len(weights)} weights for {count} values")
    # Lists have no dtype of their own, and lookups compute in float32.
    is_list = isinstance(data, list | tuple) and weights.dtype.kind != "c"
    return weights.astype(np.float32) if is_list else weights


def as_integers(data: ArrayLike, name: str, ndim: int = 1, *, copy: bool = False) -> Array:
    """`data` as contiguous int32 or int64, on the device that holds it."""
    array = as_array(data, name)
    if array.ndim != ndim:
        raise ValueError(f"{name} must be {ndim}-D, got shape {array.shape}")
    if copy and type(array) is np.ndarray and array.dtype in INDEX_DTYPES:
        return array.copy()
    device = device_of(array)
    dtype = array.dtype
    if dtype not in INDEX_DTYPES:
        if dtype.kind not in "iu" and array.size:
            raise TypeError(f"{name} must be integers, got dtype {dtype}")
        if device is CPU and dtype.kind == "u" and array.size and int(array.max()) > INT64_MAX:
            raise ValueError(f"{name} holds {array.max()}, which is over the limit of {INT64_MAX}")
        dtype = INT32 if dtype.itemsize < 4 or (dtype.kind, dtype.itemsize) == ("i", 4) else INT64
    array = device.contiguous(array, dtype)
    return array.copy() if copy else array


def checked_integer(
    value: SupportsIndex, name: str, low: int = 0, high: int = INT64_MAX, *, allow_bool: bool = True
) -> int:
    """The caller's `value` as a Python integer from `low` to `high`, both included."""
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or (isinstance(value, bool) and not allow_bool):
        if device_of(value) is not CPU:
            raise TypeError(f"{name} must be an integer on the host, got {type(value).__name__}")
        raise TypeError(f"{name} must be an integer, got {reprlib.repr(value)}")
    if not low <= number <= high:
        span = f"at least {low} and fit in 64 bits" if high == INT64_MAX else f"from {low} to {high}"
        raise ValueError(f"{name} must be {span}, got {number}")
    return number


def as_size_or_none(value: SupportsIndex | None, name: str) -> int | None:
    return None if value is None else checked_integer(value, name)


def as_strides(num_keys: int, num_bags: int, given: Iterable[int] | None) -> tuple[int, ...]:
    """The number of bags of each key: as `given`, or else an equal share."""
    if given is None:
        stride = num_bags // num_keys if num_keys else 0
        if stride * num_keys != num_bags:
            raise ValueError(
                f"lengths or offsets describe {num_bags} bags, which {num_keys} keys cannot share equally; "
                "give stride_per_key if the keys have different batch sizes"
            )
        return (stride,) * num_keys
    strides = tuple(checked_integer(stride, "each of stride_per_key") for stride in given)
    if len(strides) != num_keys:
        raise ValueError(f"stride_per_key has {len(strides)} entries for {num_keys} keys")
    if sum(strides) != num_bags:
        raise ValueError(
            f"stride_per_key sums to {sum(strides)}, but lengths or offsets describe {num_bags} bags"
        )
    return strides


def as_keys(keys: Iterable[str]) -> tuple[str, ...]:
    if isinstance(keys, str):
        raise TypeError(f"keys must be a list of strings, got the single string {keys!r}")
    keys = tuple(keys)
    for key in keys:
        if not isinstance(key, str):
            raise TypeError(f"keys must be strings, got {key!r}")
    return keys


def shared_device(**arguments: ArrayLike | None) -> Device:
    """The device of the arguments that are arrays. Lists follow them: see `place`."""
    for value in arguments.values():
        if value is not None and type(value) is not np.ndarray and device_of(value) is not CPU:
            arrays = {name: x for name, x in arguments.items() if not isinstance(x, _SEQUENCES)}
            return common_device(**arrays)
    return CPU


def place(array: Array, device: Device, name: str) -> Array:
    """Send host data after the arrays that it describes. Device data never moves by itself."""
    source = device_of(array)
    if source is device:
        return array
    if source is not CPU:
        raise ValueError(
            f"{name} is on {source.name} but the data is on {device.name}; "
            f"move the data with .to({source.name!r}), or {name} with .get()"
        )
    return device.put(array)


def read_only(array: Owned) -> Owned:
    """Protect an array that a container owns. Device arrays have no such flag."""
    if type(array) is np.ndarray:
        array.setflags(False)  # type: ignore[attr-defined,call-arg,union-attr]  # twice as quick as write=False
    return array
