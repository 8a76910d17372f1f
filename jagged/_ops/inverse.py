"""Inverse indices: for each key and sample, which of the key's stored bags the sample uses.

`@item_kernel` stands for `@njit` on the CPU and `@cuda.jit` on a GPU. An item is one inverse index. On a GPU
a thread owns it, and the threads of a block share nothing. On the CPU a thread owns a range of items.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jagged._arguments import ArrayLike, as_integers, place, read_only
from jagged._ops.faults import BAD_INVERSE, BAD_SAMPLE, new_fault, report
from jagged.backend.devices import CPU, Device, device_of, follows_data
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import item_kernel


@item_kernel
def _flag_outside(
    i: int, lane: int, lanes: int, inverse: Array, samples: int, strides: Array, fault: Array
) -> None:
    if not 0 <= inverse[i] < strides[i // samples]:
        report(fault, BAD_INVERSE)


def named(given: Any, keys: tuple[str, ...]) -> tuple[tuple[str, ...], ArrayLike]:
    """The key of each row, and the rows, from TorchRec's pair of those or from the rows alone."""
    if isinstance(given, tuple | list) and len(given) == 2 and _are_names(given[0]):
        return tuple(given[0]), given[1]
    return keys, given


@follows_data
def as_inverse(
    names: tuple[str, ...],
    given: ArrayLike,
    keys: tuple[str, ...],
    strides: tuple[int, ...],
    device: Device,
    fault: Array | None,
) -> Array:
    """A checked (keys, samples) copy of `given`, whose rows belong to `names`, in the order of `keys`."""
    inverse = as_integers(given, "inverse_indices", 2, copy=True)
    if len(inverse) != len(names):
        raise ValueError(f"inverse_indices needs a row for each of {len(names)} keys, got {len(inverse)}")
    if names != keys:
        rows = {name: row for row, name in enumerate(names)}
        if missing := [key for key in keys if key not in rows]:
            raise ValueError(f"inverse_indices has no row for key {missing[0]!r}")
        inverse = take_rows(inverse, [rows[key] for key in keys])
    limits = np.array(strides, INT64)
    if device_of(inverse) is CPU:
        outside = (inverse < 0) | (inverse >= limits[:, None])
        if np.count_nonzero(outside):
            row, sample = np.argwhere(outside)[0]
            raise ValueError(
                f"inverse_indices of key {keys[row]!r}, sample {sample} is {inverse[row, sample]}, "
                f"but the key has {strides[row]} bags"
            )
    elif device is not CPU:
        device.launch(
            _flag_outside, inverse.size, inverse.ravel(), inverse.shape[1], device.put(limits), fault
        )
    return read_only(place(inverse, device, "inverse_indices"))


def _are_names(candidate: object) -> bool:
    return isinstance(candidate, tuple | list) and all(isinstance(name, str) for name in candidate)


@follows_data
def take_rows(inverse: Array, rows: Sequence[int]) -> Array:
    """The inverse indices of some keys."""
    return inverse[device_of(inverse).put(np.array(rows, INT64))]


@item_kernel
def _take_columns(
    i: int, lane: int, lanes: int, inverse: Array, samples: int, indices: Array, out: Array, fault: Array
) -> None:
    row = i // len(indices)
    sample = int(indices[i - row * len(indices)])
    if 0 <= sample < samples:
        out[i] = inverse[row * samples + sample]
    else:
        out[i] = -(1 << 62)  # no bag of any key
        report(fault, BAD_SAMPLE)


def take_columns(inverse: Array, indices: Array, fault: Array | None) -> tuple[Array, Array]:
    """The inverse indices of some samples, and a flag that is set if one is outside the batch."""
    device = device_of(inverse)
    out = device.xp.empty((len(inverse), len(indices)), INT64)
    fault = new_fault(device, fault)
    device.launch(_take_columns, out.size, inverse.ravel(), inverse.shape[1], indices, out.ravel(), fault)
    return out, fault


def bag_numbers(inverse: Array, firsts: tuple[int, ...]) -> Array:
    """The same array, counting bags from the start of the batch instead of the start of the key."""
    return inverse + device_of(inverse).put(np.array(firsts[:-1], INT64)[:, None])
