"""Rearranging the keys of a batch, given as its layout and its bags."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, chain, pairwise

import numpy as np

from jagged._arguments import ArrayLike, as_integers, as_weights, checked_integer, place, read_only
from jagged._containers.key_layout import KeyLayout, layout_of, look_up
from jagged._ops import faults, rearrange
from jagged._ops.layout import Bags, lengths_of, offsets_of
from jagged.backend.devices import CPU, device_of, follows_data, to_host
from jagged.backend.dtypes import FLOAT32, INT64, Array

Keyed = tuple[KeyLayout, Bags]


def read_starts(layout: KeyLayout, bags: Bags) -> tuple[int, ...]:
    """Where each key's values start, and the total. Unless that is known, a device is read."""
    if layout.starts is not None:
        return layout.starts
    offsets = offsets_of(bags)
    if bags.device is CPU:
        return tuple(map(offsets.item, layout.firsts))
    return _read_at(offsets, layout.firsts, bags.fault)


@follows_data
def _read_at(offsets: Array, places: tuple[int, ...], fault: Array | None) -> tuple[int, ...]:
    return tuple(faults.read(offsets[device_of(offsets).put(np.array(places, INT64))], fault))


def views(layout: KeyLayout, bags: Bags, first: int, end: int) -> Bags:
    """The bags of the keys from `first` to `end`, as views."""
    starts, firsts = read_starts(layout, bags), layout.firsts
    run, lengths = slice(starts[first], starts[end]), lengths_of(bags)[firsts[first] : firsts[end]]
    weights = None if bags.weights is None else bags.weights[run]
    return Bags(bags.device, bags.values[run], weights, lengths, None, bags.fault)


def as_rows(indices: ArrayLike, count: int) -> list[int]:
    """Positions among `count` keys."""
    is_plain = type(indices) is list and set(map(type, indices)) == {int}
    rows: list[int] = indices if is_plain else to_host(as_integers(indices, "indices")).tolist()  # type: ignore[assignment]
    for k in rows:
        if not 0 <= k < count:
            raise IndexError(f"permute got the index {k}, but there are {count} keys")
    return rows


def permute(layout: KeyLayout, bags: Bags, rows: Sequence[int], size: int | None) -> Keyed:
    """On a device, with neither `size` nor the layout's starts, `rows` must name each key once."""
    firsts, value_spans = layout.firsts, None
    if bags.device is CPU or layout.starts is not None:
        starts = read_starts(layout, bags)
        value_spans = [(starts[k], starts[k + 1]) for k in rows]
    elif size is None:
        size = len(bags.values)
    bag_spans = [(firsts[k], firsts[k + 1]) for k in rows]
    return layout.pick(rows), rearrange.reorder(bags, bag_spans, value_spans, size)


def as_cuts(segments: Iterable[int], count: int) -> list[tuple[int, int]]:
    """The first key and the end of each segment of `count` keys."""
    cuts = [0, *accumulate(checked_integer(segment, "each of segments") for segment in segments)]
    if cuts[-1] != count:
        raise ValueError(f"segments sum to {cuts[-1]}, but there are {count} keys")
    return list(pairwise(cuts))


def _end_to_end(lists: Sequence[Sequence[int] | None]) -> tuple[int, ...] | None:
    return None if None in lists else tuple(chain.from_iterable(filter(None, lists)))


def concat(parts: Sequence[Keyed]) -> Keyed:
    parts = [part for part in parts if part[0].keys] or parts[:1]
    layouts, samples = [layout for layout, _ in parts], parts[0][0].samples
    variable = any(layout.variable for layout in layouts)
    indirect = any(layout.inverse is not None for layout in layouts)
    for layout in layouts if indirect or not variable else ():
        if layout.common_samples("concat with inverse_indices") != samples:
            raise ValueError(
                f"concat joins keys, so batch sizes must agree, but got {samples} and {layout.samples}; "
                "concat_batches joins samples"
            )
    bags = rearrange.join([bags for _, bags in parts])
    keys = tuple([key for layout in layouts for key in layout.keys])
    strides = tuple([stride for layout in layouts for stride in layout.strides])
    sizes = _end_to_end([layout.sizes() for layout in layouts])
    starts = None if sizes is None else (0, *accumulate(sizes))
    if not indirect:
        return KeyLayout(keys, strides, max(strides, default=samples), variable, starts), bags
    xp = bags.device.xp
    each_own = xp.arange(samples, dtype=INT64)
    rows = [xp.tile(each_own, (len(x.keys), 1)) if x.inverse is None else x.inverse for x in layouts]
    expanded = _end_to_end([x.sizes() if x.inverse is None else x.expanded for x in layouts])
    return KeyLayout(keys, strides, samples, True, starts, read_only(xp.concatenate(rows)), expanded), bags


def from_parts(keys: tuple[str, ...], parts: Sequence[Bags]) -> Keyed:
    """A key for each part."""
    starts = (0, *accumulate([len(part.values) for part in parts]))
    return layout_of(keys, tuple([part.num_bags for part in parts]), starts), rearrange.join(parts)


def all_weights(bags: Bags, given: ArrayLike) -> Array:
    weights = as_weights(given, len(bags.values), (1, 2)[: bags.values.ndim])
    return place(weights, bags.device, "weights")


def merged_weights(layout: KeyLayout, bags: Bags, given: Mapping[str, ArrayLike | None]) -> Array:
    """Weights for the whole batch: those `given` by key, and elsewhere its own, or ones."""
    device, starts, done = bags.device, read_starts(layout, bags), 0
    pieces: list[Array] = []
    old = device.xp.ones(len(bags.values), FLOAT32) if bags.weights is None else bags.weights
    for k, key in sorted((look_up(key, layout.positions), key) for key in given):
        own, name, weights = views(layout, bags, k, k + 1), f"the weights of key {key!r}", given[key]
        if weights is None:
            weights = device.xp.ones((len(own.values), *old.shape[1:]), FLOAT32)
        weights = place(as_weights(weights, None, (1, 2), name), device, name)
        if weights.ndim > own.values.ndim and len(weights) == own.num_bags:
            if device is CPU and (lengths_of(own) != weights.shape[1]).any():
                raise ValueError(f"{name} have {weights.shape[1]} in each row, but not every bag has as many")
            weights = weights.reshape(-1)
        if len(weights) != len(own.values) or weights.ndim > own.values.ndim:
            raise ValueError(f"{name} have shape {weights.shape}, but it has {len(own.values)} values")
        pieces += old[done : starts[k]], weights
        done = starts[k + 1]
    return rearrange.concatenate(device, [*pieces, old[done:]], "weights")
