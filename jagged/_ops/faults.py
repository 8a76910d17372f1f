"""The flag through which kernels report bad input without making the host wait.

A flag is a one-element int64 array. A kernel that meets bad input stays in bounds and stores one
of these codes. The host looks at once; on a device, the flag travels with the result.
"""

from __future__ import annotations

from typing import NoReturn

from jagged.backend.devices import CPU, Device, device_of, to_host
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import inline

MALFORMED = 1
BAD_SAMPLE = 2
WRONG_SIZE = 3
BAD_INVERSE = 4

_ERRORS = {
    MALFORMED: (
        ValueError,
        "malformed lengths or offsets: lengths must be non-negative and sum to the number of values, "
        "and offsets must rise from 0 to that number and agree with the lengths",
    ),
    BAD_SAMPLE: (IndexError, "a sample index given to index_select was outside the batch"),
    WRONG_SIZE: (
        ValueError,
        "a size hint (such as selected_lengths_sum, or is_permutation=True) "
        "did not match the number of values in the result",
    ),
    BAD_INVERSE: (ValueError, "inverse_indices names a bag that its key does not have"),
}


@inline
def report(fault: Array, code: int) -> None:
    """Set the flag from a kernel. An earlier fault stays, since it is the likely cause of this one."""
    if fault[0] == 0:
        fault[0] = code


def error_of(code: int) -> Exception:
    kind, message = _ERRORS.get(int(code), _ERRORS[MALFORMED])
    return kind(message)


def raise_fault(code: int) -> NoReturn:
    raise error_of(code)


def new_fault(device: Device, inherited: Array | None = None) -> Array:
    """A flag for a result, which starts from that of its input."""
    return device.xp.zeros(1, INT64) if inherited is None else inherited.copy()


def merge_faults(device: Device, faults: list[Array | None]) -> Array | None:
    """One flag that is set if any of `faults` is."""
    merged = None
    for fault in faults:
        if fault is not None:
            merged = fault if merged is None else device.xp.maximum(merged, fault)
    return merged


def check(fault: Array | None) -> None:
    """Read the flag, and raise what it holds."""
    if fault is not None and (code := to_host(fault)[0]):
        raise_fault(code)


def raise_or_carry(device: Device, fault: Array) -> Array | None:
    """Raise now if that costs no wait; else return the flag, for the result to carry."""
    if device is not CPU:
        return fault
    if fault[0]:
        raise_fault(fault[0])
    return None


def read(integers: Array, fault: Array | None) -> list[int]:
    """A few integers on the host. The flag comes in the same transfer, and is raised if set."""
    device = device_of(integers)
    if fault is None or device is CPU:
        check(fault)
        return to_host(integers).tolist()
    *result, code = to_host(device.xp.concatenate([device.contiguous(integers, INT64), fault])).tolist()
    if code:
        raise_fault(code)
    return result
