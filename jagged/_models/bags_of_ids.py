"""Bags of item ids, one for each query: reading them from any form, and searching them in kernels."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jagged._arguments import ArrayLike, as_integers, place
from jagged._columns.column import is_a
from jagged._columns.sources import read_column
from jagged._columns.strings import Strings, offsets_of
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._ops.segments import segment_repeat
from jagged.backend.devices import CPU, Device, device_of, to_host
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import inline

# A JaggedTensor, a list of lists, a 2-D array of ids, or a SciPy sparse matrix with a column for each item.
BagsLike: TypeAlias = JaggedTensor | ArrayLike | Iterable[Iterable[int]]


class IdBags(NamedTuple):
    """Two int64 arrays of one device."""

    ids: Array
    offsets: Array


def _from_matrix(matrix: object) -> tuple[Array, Array]:
    """The columns of each row's entries that are not zero."""
    from scipy.sparse import csr_array

    rows = csr_array(matrix if matrix.ndim == 2 else matrix.reshape(1, -1), copy=True)  # type: ignore[attr-defined]
    rows.eliminate_zeros()
    return rows.indices, rows.indptr


def _from_array(array: Array, name: str, num_items: int | None) -> tuple[Array, Array | None]:
    if array.ndim == 1:
        return array, None
    if array.ndim != 2:
        raise ValueError(f"{name} must be 2-D, with a row of ids for each query, got shape {array.shape}")
    device = device_of(array)
    may_be_mask = device is CPU and len(array) and array.shape[1] > 2 and num_items in (None, array.shape[1])
    if may_be_mask and array.min() == 0 and array.max() == 1:
        raise ValueError(
            f"{name} holds only 0 and 1, like a mask, but its entries are read as ids; "
            "give scipy.sparse.csr_array(mask), or the ids as lists"
        )
    return array.ravel(), device.xp.arange(len(array) + 1) * array.shape[1]


def _read(bags: BagsLike, name: str, num_items: int | None) -> tuple[Array, Array | None]:
    """The values, and their offsets unless they are one flat sequence."""
    if isinstance(bags, JaggedTensor):
        return bags.values(), bags.offsets()
    if is_a(bags, "scipy.sparse", "sparray", "spmatrix"):
        return _from_matrix(bags)
    if device_of(bags) is not CPU or (type(bags) is np.ndarray and bags.dtype != object):
        return _from_array(bags, name, num_items)  # type: ignore[arg-type]
    column = read_column(name, bags)
    if getattr(column.values, "dtype", None) != np.bool_:  # a mask must not pass for the ids 0 and 1
        column = column.as_ids()
    if isinstance(column.values, Strings):
        raise TypeError(f"{name} holds text, such as {column.quote(0)}; give the items' rows, by an encoder")
    is_flat = column.lengths is None and column.present is None
    return column.values, None if is_flat else offsets_of(column.values_per_sample())


def read_bags(
    bags: BagsLike,
    name: str,
    *,
    num_items: int | None = None,
    flat: Literal["one bag", "one each"] | None = None,
) -> IdBags:
    """`bags`, on the device that holds them. `flat` says what a flat sequence of ids means, if anything."""
    values, offsets = _read(bags, name, num_items)
    if values.ndim != 1 or (values.dtype.kind not in "iu" and len(values)):
        raise TypeError(f"{name} must hold integer ids, got dtype {values.dtype} and shape {values.shape}")
    device = device_of(values)
    if offsets is None:
        if flat is None and len(values):
            raise ValueError(f"{name} must have a bag of ids for each query, such as [[3, 7], [], [5]]")
        offsets = (
            device.xp.arange(2) * len(values) if flat == "one bag" else device.xp.arange(len(values) + 1)
        )
    return IdBags(device.contiguous(as_integers(values, name), INT64), device.contiguous(offsets, INT64))


def require_count(bags: IdBags, name: str, count: int) -> None:
    if len(bags.offsets) != count + 1:
        raise ValueError(f"{name} has {len(bags.offsets) - 1} bags, but there are {count} queries")


def require_items(bags: IdBags, name: str, num_items: int) -> None:
    """Refuse an id that names no item. This reads a GPU."""
    outside = (bags.ids < 0) | (bags.ids >= num_items)
    if outside.any():
        position = to_host(outside).argmax()
        bag = np.searchsorted(to_host(bags.offsets), position, "right") - 1
        raise IndexError(
            f"{name} holds id {to_host(bags.ids)[position]} in bag {bag}, outside the {num_items} items"
        )


def sorted_pairs(bags: IdBags, name: str, num_items: int, device: Device) -> IdBags:
    """The bags on `device`, each in ascending order, with `bag * (num_items + 1) + id` for each id.

    One sort of those numbers sorts all the bags. An id that names no item becomes `num_items`.
    """
    ids = place(bags.ids, device, name)
    offsets = place(bags.offsets, device, name)
    if device is not CPU:  # there ids may be unchecked, and must not stray into another bag
        ids = device.xp.where((ids < 0) | (ids > num_items), num_items, ids)
    firsts = device.xp.arange(len(offsets) - 1, dtype=INT64) * (num_items + 1)
    if device is CPU:
        pairs = firsts.repeat(np.diff(offsets)) + ids
    else:
        pairs = segment_repeat(firsts, offsets, None, len(ids)) + ids
    device.sort(pairs)
    return IdBags(pairs, offsets)


@inline
def first_above(ascending: Array, start: int, end: int, value: float, slope: int) -> int:
    """The first place `start + j` that holds more than `value + slope * j`, or `end`.

    This bisection has no branch on the data, which a processor would guess wrongly half the time.
    """
    low = 0
    size = end - start
    while size > 0:
        half = (size + 1) >> 1
        probe = low + half - 1
        low += half * int(ascending[np.uint64(start + probe)] <= value + slope * probe)
        size -= half
    return start + low
