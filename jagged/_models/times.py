"""Reading times from any library, and comparing them exactly across dtypes and units."""

import datetime
import numbers
from typing import Any, NamedTuple

import numpy as np

from jagged._arguments import INT64_MAX, as_array
from jagged._columns.column import is_a
from jagged.backend.devices import CPU, device_of

NUMBERS = "numbers"
NAIVE = "datetimes without a time zone"
ZONED = "datetimes with a time zone"
DURATIONS = "durations"

_NANOSECONDS = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9, "m": 60 * 10**9, "h": 3600 * 10**9}
_NANOSECONDS |= {"D": 24 * _NANOSECONDS["h"], "W": 7 * 24 * _NANOSECONDS["h"]}


class Times(NamedTuple):
    ticks: np.ndarray  # int64 or float64; zoned datetimes count in UTC
    kind: str
    unit: int  # nanoseconds per tick; 1 for numbers


def _from_object(item: Any, name: str) -> tuple[np.generic, bool]:
    zoned = isinstance(item, datetime.datetime) and item.utcoffset() is not None
    if is_a(item, "pandas", "Timestamp", "Timedelta"):
        return item.to_numpy(), zoned
    if zoned:
        return np.datetime64(item.replace(tzinfo=None)) - np.timedelta64(item.utcoffset()), True
    if isinstance(item, datetime.date | np.datetime64):
        return np.datetime64(item), False
    if isinstance(item, datetime.timedelta | np.timedelta64):
        return np.timedelta64(item), False
    raise TypeError(f"{name} must be all numbers or all datetimes, got {item!r:.40}")


def _from_objects(items: list[Any], name: str) -> tuple[np.ndarray, bool]:
    """NumPy would round or wrap what does not fit the items' common dtype, so that is checked."""
    for position, item in enumerate(items):
        if item is None or is_a(item, "pandas.api.typing", "NaTType", "NAType"):
            raise ValueError(f"{name} holds a missing time at position {position}")
    if all(isinstance(item, numbers.Real) and not isinstance(item, np.timedelta64) for item in items):
        array = as_array(items, name)
        zoned = {False}
        lost = [a for a, b in zip(items, array.tolist()) if isinstance(a, numbers.Integral) and int(a) != b]
    else:
        times, zones = zip(*(_from_object(item, name) for item in items))
        if len(zoned := set(zones)) > 1:
            raise TypeError(f"{name} mixes {ZONED} and {NAIVE}")
        if len({time.dtype.kind for time in times}) > 1:
            raise TypeError(f"{name} mixes datetimes and durations")
        array = np.array(times)
        lost = [a for a, b in zip(times, array) if a.dtype != b.dtype and a == a and b.astype(a.dtype) != a]
    if lost:
        raise ValueError(
            f"{name} holds {lost[0]}, which does not fit {array.dtype}; give an array of one dtype"
        )
    return array, zoned.pop()


def _to_numpy(data: Any, name: str) -> tuple[np.ndarray, bool]:
    """The array, in UTC if it has a time zone, and whether it has one."""
    if type(data) is np.ndarray and data.dtype != object:
        return data, False
    if device_of(data) is not CPU:
        raise TypeError(f"{name} is on the GPU, and is needed on the host; move it with .get()")
    dtype = getattr(data, "dtype", None)
    if is_a(dtype, "pandas", "DatetimeTZDtype"):
        return data.to_numpy(f"M8[{dtype.unit}]"), True  # type: ignore[union-attr]
    if is_a(dtype, "pandas", "ArrowDtype"):
        data = getattr(data, "array", data).__arrow_array__()
    zone = None
    if is_a(data, "pyarrow", "Array", "ChunkedArray"):
        if is_a(data.type, "pyarrow", "DictionaryType"):
            data = data.cast(data.type.value_type)
        plain = getattr(data.type, "value_type", data.type)  # of a run-end encoding
        zone = getattr(plain, "tz", None)
        array = data.to_numpy(zero_copy_only=False)
    elif is_a(data, "polars", "Series"):
        zone = getattr(dtype, "time_zone", None)
        array = data.to_numpy()
    elif isinstance(data, list | tuple) and set(map(type, data)) not in ({int}, {float}, {str}):
        array = np.array(data, object)
    else:
        array = as_array(data.as_py() if is_a(data, "pyarrow", "Scalar") else data, name)
    if array.dtype != object:
        return array, zone is not None
    times, zoned = _from_objects(array.ravel().tolist(), name)
    return times.reshape(array.shape), zoned


def _require_exact(times: np.ndarray, name: str) -> None:
    """Refuse floats that are too narrow to tell whole times apart: a sample could see its own event."""
    coarse = times[np.isfinite(times) & (np.abs(times) >= 2.0 ** (np.finfo(times.dtype).nmant + 1))]
    if len(coarse):
        raise ValueError(
            f"{name} holds {coarse[0]}, where {times.dtype} counts in steps of {abs(np.spacing(coarse[0]))}, "
            "so it may have been rounded; read the times as integers or datetimes"
        )


def read_times(data: Any, name: str) -> Times:
    """A time or a column of them. None may be missing."""
    array, zoned = _to_numpy(data, name)
    kind = array.dtype.kind
    if kind not in "iufMm" or array.itemsize > 8:
        advice = "; parse text with pandas.to_datetime or numpy.datetime64" if kind in "UST" else ""
        raise TypeError(
            f"{name} must be numbers or datetimes of at most 64 bits, got dtype {array.dtype}{advice}"
        )
    if kind in "fMm" and (missing := np.isnan(array)).any():
        raise ValueError(f"{name} holds a missing time (NaN or NaT) at position {missing.argmax()}")
    if kind == "f" and array.itemsize < 8:
        _require_exact(array, name)
    if kind == "u" and array.size and int(array.max()) > INT64_MAX:
        raise ValueError(f"{name} holds {array.max()}, which is over the limit of {INT64_MAX}")
    if kind in "iuf":
        return Times(CPU.contiguous(array, np.float64 if kind == "f" else np.int64), NUMBERS, 1)
    unit = np.datetime_data(array.dtype)[0]
    unit = "D" if kind == "M" and unit in ("Y", "M", "generic") else unit
    if unit not in _NANOSECONDS:
        raise TypeError(f"{name} has dtype {array.dtype}; use a unit from weeks to nanoseconds")
    ticks = CPU.contiguous(array, f"{kind}8[{unit}]").view(np.int64)
    return Times(ticks, DURATIONS if kind == "m" else ZONED if zoned else NAIVE, _NANOSECONDS[unit])


def _saturated(whole: np.ndarray) -> np.ndarray:
    """Whole floats as int64, the largest and smallest standing in for those beyond."""
    return np.where(whole < 2.0**63, np.clip(whole, -(2.0**63), 2.0**63 - 1024).astype(np.int64), INT64_MAX)


def rounded_up(before: Times, log: Times, name: str) -> np.ndarray:
    """`before` in the dtype and unit of `log`. Rounded up, it has the same times before it."""
    ticks = before.ticks
    if before.kind != log.kind and ticks.size and log.ticks.size:
        raise TypeError(f"{name} holds {before.kind}, but the log's times are {log.kind}")
    if ticks.dtype.kind == "f":
        if log.ticks.dtype.kind == "f":
            return ticks
        coarse = ticks[(ticks >= 2.0**53) & (ticks < 2.0**63)]
        if len(coarse) and log.ticks.size and log.ticks.max() >= 2**53:  # as in nanoseconds since 1970
            _require_exact(coarse, name)
        return _saturated(np.ceil(ticks))
    if log.ticks.dtype.kind == "f":
        nearest = ticks.astype(np.float64)
        return np.where(_saturated(nearest) < ticks, np.nextafter(nearest, np.inf), nearest)
    if before.unit <= log.unit:
        return ticks if before.unit == log.unit else -(-ticks // (log.unit // before.unit))
    factor = before.unit // log.unit
    limit = INT64_MAX // factor  # the year 9999 does not fit in nanoseconds
    return np.where(np.abs(ticks) > limit, np.sign(ticks) * INT64_MAX, np.clip(ticks, -limit, limit) * factor)
