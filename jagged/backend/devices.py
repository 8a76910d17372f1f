"""The one place where a device is chosen: by its name, or by where the data is."""

import contextlib
import copyreg
import functools
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ParamSpec

import numba
import numpy as np

from jagged.backend.caller import is_ours
from jagged.backend.dtypes import Array
from jagged.backend.runtime import gpu
from jagged.backend.runtime.cpu import CPU as CPU
from jagged.backend.runtime.device import Device as Device
from jagged.backend.runtime.device import DeviceCounts, Result, counters
from jagged.backend.runtime.simulated_array import SimulatedArray
from jagged.backend.runtime.simulator import SIMULATOR

Arguments = ParamSpec("Arguments")

SIMULATED = bool(numba.config.ENABLE_CUDASIM)
_DLPACK_GPUS = (2, 13)  # device memory, and managed memory
_ON_HOST = {np.ndarray, type(None), bool, int, float, str, bytes, range, slice, type}
_DATA = {bool, int, float, str, bytes, list}  # a list that starts with one of these is not searched
_gpus: dict[int, gpu.Gpu] = {}


def _gpu(ordinal: int) -> gpu.Gpu:
    return _gpus.get(ordinal) or _gpus.setdefault(ordinal, gpu.Gpu(ordinal))


def get_device(name: object) -> Device:
    """The device called "cpu", "cuda" (the current GPU) or "cuda:N"."""
    if isinstance(name, Device):
        return name
    if str(name) == "cpu":
        return CPU
    match = re.fullmatch(r"cuda(?::(\d+))?", str(name))
    if match is None:
        raise ValueError(f"device must be 'cpu', 'cuda' or a GPU such as 'cuda:1', got {name!r}")
    if not SIMULATED:
        return _gpu(gpu.import_cupy().cuda.runtime.getDevice() if match[1] is None else int(match[1]))
    if int(match[1] or 0):
        raise ValueError(f"there is no {name}: the simulator has one GPU")
    return SIMULATOR


for _kind in (type(CPU), type(SIMULATOR), gpu.Gpu):
    copyreg.pickle(_kind, lambda device: (get_device, (device.name,)))


def device_of(array: Any) -> Device:
    """The device that holds `array`. Lists, and all else that DLPack places on no GPU, count as host data."""
    kind = type(array)
    if kind in _ON_HOST:
        return CPU
    if kind is SimulatedArray:
        return SIMULATOR
    if issubclass(kind, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return _gpu(array.data.device_id)
    if not hasattr(kind, "__dlpack_device__") or is_ours(kind.__module__):
        return CPU
    try:
        memory, ordinal = array.__dlpack_device__()
    except (TypeError, ValueError, BufferError):  # such as an Arrow array of text
        return CPU
    return _gpu(ordinal) if memory in _DLPACK_GPUS else CPU


def native(array: Any) -> Array:
    """`array`; or, if it is another library's on a GPU, CuPy's view of it."""
    device = device_of(array)
    is_foreign = isinstance(device, gpu.Gpu) and not isinstance(array, gpu.import_cupy().ndarray)
    return device.adopt(array) if is_foreign else array  # type: ignore[attr-defined]


def common_device(**arrays: object) -> Device:
    """The device that holds all the named arrays that are not None."""
    devices = {name: device_of(array) for name, array in arrays.items() if array is not None}
    if len(set(devices.values())) > 1:
        places = ", ".join(f"{name} on {device.name}" for name, device in devices.items())
        raise ValueError(f"arrays must share a device, got {places}; move them with cupy.asarray or .get()")
    return next(iter(devices.values()), CPU)


def _locate(value: Any, devices: set[Device]) -> Any:
    """Note the devices that `value` is on, and return it with other libraries' GPU arrays as CuPy's."""
    kind = type(value)
    if kind in _ON_HOST:
        return value
    if kind is list or kind is tuple or isinstance(value, dict):
        items = value if kind in (list, tuple) else list(value.values())
        if not items or (items is value and type(items[0]) in _DATA):
            return value
        located = [_locate(item, devices) for item in items]
        if all(map(operator.is_, located, items)):
            return value
        return dict(zip(value, located)) if isinstance(value, Mapping) else kind(located)
    device = getattr(value, "_device", None)
    if not isinstance(device, Device):
        device = device_of(value)
        value = value if device is CPU else native(value)
    devices.add(device)
    return value


def _is_plain(value: object) -> bool:
    """Whether one glance shows that `value` is on the host."""
    if type(value) is list:
        return not value or type(value[0]) in _DATA
    return type(value) in _ON_HOST


def follows_data(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a public call on the GPU of its arguments: arrays, objects with a `_device`, or lists of those."""

    @functools.wraps(function)
    def call(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        for value in (*arguments, *options.values()) if options else arguments:
            if type(value) in _ON_HOST or getattr(value, "_device", None) is CPU:
                continue
            if not all(map(_is_plain, value.values() if type(value) is dict else [value])):
                return _call_where_the_data_is(function, arguments, options)
        return function(*arguments, **options)

    return call


def _call_where_the_data_is(
    function: Callable[..., Result], arguments: tuple[object, ...], options: dict[str, Any]
) -> Result:
    devices: set[Device] = set()
    located = [_locate(value, devices) for value in arguments]
    options = options and {name: _locate(value, devices) for name, value in options.items()}
    devices.discard(CPU)
    if not devices:
        return function(*arguments, **options)
    if len(devices) > 1:
        raise ValueError(
            f"the arguments of {function.__qualname__} are on different GPUs, "
            f"{' and '.join(sorted(device.label for device in devices))}; move them to one with .to()"
        )
    return devices.pop().call(function, *located, **options)


def to_host(array: Array) -> np.ndarray:
    """`array` as NumPy. A device's makes the host wait."""
    device = device_of(array)
    return array if device is CPU else device.read(native(array))


def move(array: Array, device: Device) -> Array:
    """`array` on `device`: itself if it is there already. From GPU to GPU it goes through the host."""
    return array if device_of(array) is device else device.put(to_host(array))


@contextlib.contextmanager
def count_device_calls() -> Iterator[DeviceCounts]:
    """Count `launches`, `uploads` and `reads`, of all threads and GPUs, while the block runs.

    A loop with no reads never makes the library wait for the GPU. Your own waits, such as `float(loss)` or
    `x.get()`, count only in the simulator.

    >>> with count_device_calls() as counts:
    ...     pass
    >>> counts
    DeviceCounts(launches=0, uploads=0, reads=0)
    """
    counts = DeviceCounts()
    counters.append(counts)
    try:
        yield counts
    finally:
        counters.remove(counts)
