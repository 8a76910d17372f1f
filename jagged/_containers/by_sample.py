"""Selecting, joining and trimming the samples of a batch, given as its layout and its bags."""

from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np

from jagged._arguments import INT64_MAX, ArrayLike, checked_integer
from jagged._columns.messages import listed
from jagged._containers import by_key
from jagged._containers.by_key import Keyed
from jagged._containers.key_layout import KeyLayout, layout_of, look_up
from jagged._ops import faults, inverse, rearrange, select
from jagged._ops.copying import gather
from jagged._ops.layout import Bags, lengths_of
from jagged.backend.devices import CPU, device_of
from jagged.backend.dtypes import INT64, MAX_BATCH, Array


def _locate(layout: KeyLayout, bags: Bags, columns: Array) -> tuple[Array, Array, Array]:
    """The starts and lengths of the bags that `columns` of the inverse indices name, and a flag."""
    stored = inverse.bag_numbers(columns, layout.firsts).ravel()
    return select.locate(bags.without_lengths(), len(bags.values), 1, bags.num_bags, stored)


def totals(layout: KeyLayout, bags: Bags, per_key: bool) -> list[int]:
    """The values of each key, or else of each sample, once inverse indices are applied. A device is read."""
    if layout.inverse is None:
        lengths, fault = lengths_of(bags), bags.fault
    else:
        _, lengths, fault = _locate(layout, bags, layout.inverse)
    lengths = lengths.reshape(len(layout.keys), layout.samples)
    return faults.read(bags.device.xp.sum(lengths, axis=int(per_key), dtype=INT64), fault)


def expand(layout: KeyLayout, bags: Bags, size: int | None) -> Keyed:
    """On a device, `size` is needed."""
    assert layout.inverse is not None
    starts, lengths, fault = _locate(layout, bags, layout.inverse)
    total = int(lengths.sum(dtype=INT64)) if size is None or bags.device is CPU else size
    if total > MAX_BATCH:
        raise ValueError(
            f"with inverse_indices applied the batch has {total} values; the limit is {MAX_BATCH}, "
            "so take fewer samples at a time"
        )
    chosen = gather(bags, starts, lengths, fault, size, "expanded_lengths_sum", len(starts))
    return layout.uniform(layout.samples), chosen


def _check_permutation(indices: Array, samples: int) -> None:
    if len(indices) != samples:
        raise ValueError(
            f"is_permutation=True needs one index for each of {samples} samples, got {len(indices)}"
        )
    if device_of(indices) is CPU:
        seen = np.zeros(samples, bool)
        seen[indices] = True
        if not seen.all():
            raise ValueError(f"is_permutation=True, but indices lacks sample {seen.argmin()}")


def index_select(
    layout: KeyLayout, bags: Bags, indices: ArrayLike, size: int | None, is_permutation: bool
) -> Keyed:
    samples = layout.common_samples("index_select")
    given = select.as_positions(indices, samples)
    indices = select.as_samples(given, samples, bags.device)
    if is_permutation:
        _check_permutation(given, samples)
    if layout.inverse is None:
        chosen = select.select(bags.without_lengths(), len(layout.keys), samples, indices, size)
        # Only the host has checked that each key keeps all its values.
        starts = layout.starts if is_permutation and device_of(given) is CPU else None
        return layout.uniform(len(indices), starts), chosen
    columns, fault = inverse.take_columns(layout.inverse, indices, bags.fault)
    found = _locate(layout, bags._replace(fault=fault), columns)
    return layout.uniform(len(indices)), gather(bags, *found, size, "selected_lengths_sum", columns.size)


def concat_batches(parts: Sequence[Keyed]) -> Keyed:
    """The parts have no inverse indices."""
    layouts, keys = [layout for layout, _ in parts], parts[0][0].keys
    for layout in layouts:
        if layout.keys != keys:
            both = f"{listed(keys)} and {listed(layout.keys)}"
            raise ValueError(f"concat_batches needs the same keys in the same order, got {both}")
    samples = sum(layout.common_samples("concat_batches") for layout in layouts)
    # Seen as one batch with each key many times over, this is a permutation of keys.
    joined = layout_of(keys * len(parts), tuple([stride for layout in layouts for stride in layout.strides]))
    order = [i * len(keys) + k for k in range(len(keys)) for i in range(len(parts))]
    _, bags = by_key.permute(joined, rearrange.join([bags for _, bags in parts]), order, None)
    known = [layout.starts for layout in layouts if layout.starts is not None]
    starts = tuple(map(sum, zip(*known))) if len(known) == len(parts) else None
    return layouts[0].uniform(samples, starts), bags


def keep_last(layout: KeyLayout, bags: Bags, n: int | Mapping[str, int], size: int | None) -> Keyed:
    if isinstance(n, Mapping):
        for key in n:
            look_up(key, layout.positions)
        most = [checked_integer(n.get(key, INT64_MAX), f"n of key {key!r}") for key in layout.keys]
        # Neighbours that agree share a launch.
        runs = groupby(zip(most, layout.strides), lambda pair: pair[0])
        limits = [(sum(stride for _, stride in run), limit) for limit, run in runs] or [(0, 0)]
    else:
        limits = [(bags.num_bags, checked_integer(n, "n"))]
    return layout._replace(starts=None, expanded=None), rearrange.keep_last(bags, limits, size)
