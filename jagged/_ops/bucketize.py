"""Block bucketize: routing ids to the shards that own contiguous blocks of rows.

It is a counting sort: count each output bag's ids, sum the counts into offsets, then scatter the ids.
`@item_kernel` stands for `@njit` on the CPU and `@cuda.jit` on a GPU. A GPU thread owns one input bag, and
a CPU thread a range of them. No other bag writes to the same output bags, so the threads of a block share
nothing.
"""

from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from jagged._arguments import (
    ArrayLike,
    as_array,
    as_integers,
    as_strides,
    as_weights,
    checked_integer,
    place,
    shared_device,
)
from jagged._ops.copying import scan, words
from jagged._ops.layout import check_lengths, last_at_most, span
from jagged.backend.devices import CPU, device_of, follows_data
from jagged.backend.dtypes import INT64, Array
from jagged.backend.kernels import inline, item_kernel
from jagged.pickling import blank

# Each key's first bag, its block size or boundaries, whether they are boundaries, and the number of buckets.
Routing = tuple[Array, Array, int, int]
Shortcut = tuple[np.uint64, int, float]  # the first id that it cannot route, the block size, and its inverse

_EXACT = 2.0**50  # `block_of` is exact below this


class Bucketized(NamedTuple):
    """What `block_bucketize` returns. Bags are ordered by bucket, then key, then sample.

    `positions` has each output id's place in the bag that it came from, and `unbucketize_permute` the place
    that each input id went to.
    """

    lengths: Array
    indices: Array
    weights: Array | None
    positions: Array | None
    unbucketize_permute: Array | None

    def __reduce__(self) -> tuple[object, ...]:
        return blank, ("jagged:Bucketized", *self)


@inline
def block_of(row: int, inverse: float) -> int:
    """`row // size` for a row from 0 to 2**50, given `1 / size`. It is far quicker than dividing."""
    return int((row + 0.5) * inverse)  # the half keeps it clear of the edges by more than any rounding


@inline
def _shortcut(key: int, routing: Routing) -> Shortcut:
    """What routes a key's ids through `block_of`, with no division. Uneven blocks have no shortcut."""
    _, blocks, uneven, buckets = routing
    size = 0 if uneven else int(min(float(blocks[key]), _EXACT))
    return np.uint64(min(float(size) * buckets, _EXACT)), size, 1 / max(size, 1)


@inline
def _route(
    raw: np.unsignedinteger, key: int, routing: Routing, shortcut: Shortcut
) -> tuple[np.int64, np.uint64]:
    """An id's bucket, and its number there. Everything is unsigned, so no product or sign can go wrong."""
    _, blocks, uneven, buckets = routing
    limit, size, inverse = shortcut
    row = np.uint64(raw)
    count = np.uint64(buckets)
    if row < limit:
        bucket = block_of(int(np.int64(row)), inverse)
        return np.int64(bucket), row - np.uint64(bucket * size)
    if uneven:
        boundaries = blocks[key * (buckets + 1) : (key + 1) * (buckets + 1)]
        bucket = last_at_most(boundaries, row)
        if bucket < buckets:
            return np.int64(bucket), row - boundaries[bucket]
    elif blocks[key] > 0:
        block = row // blocks[key]
        if block < count:
            return np.int64(block), row - block * blocks[key]
    return np.int64(row % count), row // count


@item_kernel
def _count(
    bag: int, lane: int, lanes: int, ids: Array, offsets: Array, routing: Routing, counts: Array
) -> None:
    """Count the ids that the bag sends to each bucket."""
    num_bags = len(offsets) - 1
    key = last_at_most(routing[0], bag)
    shortcut = _shortcut(key, routing)
    start, end = span(offsets, bag, len(ids))
    for i in range(start, end):
        bucket, _ = _route(ids[np.uint64(i)], key, routing, shortcut)
        counts[np.uint64(bucket * num_bags + bag)] += 1


@item_kernel
def _scatter(
    bag: int,
    lane: int,
    lanes: int,
    ids: Array,
    offsets: Array,
    routing: Routing,
    cursors: Array,
    keeps_ids: int,
    out: Array,
    positions: Array,
    destinations: Array,
) -> None:
    """Write each id where its output bag's cursor points. The last two arrays are empty if unwanted."""
    num_bags = len(offsets) - 1
    key = last_at_most(routing[0], bag)
    shortcut = _shortcut(key, routing)
    start, end = span(offsets, bag, len(ids))
    for i in range(start, end):
        bucket, local = _route(ids[np.uint64(i)], key, routing, shortcut)
        output_bag = np.uint64(bucket * num_bags + bag)
        destination = int(cursors[output_bag])
        cursors[output_bag] = destination + 1
        if 0 <= destination < len(out):
            out[destination] = np.uint64(ids[i]) if keeps_ids else local
            if len(positions) > 0:
                positions[destination] = i - start
            if len(destinations) > 0:
                destinations[i] = destination


@item_kernel
def _move_weights(
    i: int, lane: int, lanes: int, source: Array, width: int, destinations: Array, out: Array
) -> None:
    for word in range(width):
        out[int(destinations[i]) * width + word] = source[i * width + word]


def _as_blocks(block_sizes: ArrayLike, buckets: int) -> np.ndarray:
    blocks = as_array(block_sizes, "block_sizes")
    if device_of(blocks) is not CPU:
        raise ValueError("block_sizes must be on the host: pass a list or a NumPy array")
    blocks = as_integers(blocks, "block_sizes", 2 if blocks.ndim == 2 else 1)
    if blocks.ndim == 1:
        if (blocks < 0).any():
            raise ValueError(f"block_sizes must not be negative, got {blocks.min()}")
    elif blocks.shape[1] != buckets + 1 or blocks[:, 0].any() or (blocks[:, 1:] < blocks[:, :-1]).any():
        raise ValueError(
            f"2-D block_sizes needs {buckets + 1} boundaries per key, rising from 0; got {blocks}"
        )
    return blocks


@follows_data
def block_bucketize(
    lengths: "ArrayLike",
    indices: "ArrayLike",
    block_sizes: "ArrayLike",
    num_buckets: int,
    weights: "ArrayLike | None" = None,
    *,
    stride_per_key: "Iterable[int] | None" = None,
    keep_original_indices: bool = False,
    return_positions: bool = False,
    return_permute: bool = False,
) -> "Bucketized":
    """Split every bag among `num_buckets` buckets, keeping the order within a bag.

    With S = `block_sizes[key]`, an id x below `S * num_buckets` goes to bucket `x // S` as `x % S`.
    Any other id, read as unsigned, goes to bucket `x % num_buckets` as `x // num_buckets`, so check ids
    first if they may lie outside the table. For uneven blocks, give each key a row of `num_buckets + 1`
    boundaries that starts at 0. Nothing is read from the device.

    - `stride_per_key`: the bags of each key, if they differ.
    - `keep_original_indices`: ids are routed, but not renumbered.
    - `return_positions`: fills `positions`, where each output id stood in its bag.
    - `return_permute`: fills `unbucketize_permute`, where each input id went.

    >>> block_bucketize([3, 2], [7, 1, 13, 5, 2], [5], 2)[:2]
    (array([1, 1, 2, 1]), array([1, 2, 2, 6, 0]))
    """
    device = shared_device(lengths=lengths, indices=indices, weights=weights)
    buckets = checked_integer(num_buckets, "num_buckets", 1)
    blocks = _as_blocks(block_sizes, buckets)
    lengths = as_integers(lengths, "lengths")
    ids = as_array(indices, "indices")
    if ids.dtype.kind != "u" or ids.itemsize < 4 or ids.ndim != 1:
        ids = as_integers(ids, "indices")
    total = len(ids)
    bags = len(lengths)
    firsts = np.array([0, *accumulate(as_strides(len(blocks), bags, stride_per_key))][:-1], INT64)
    if device_of(lengths) is CPU:
        check_lengths(lengths, total)
    if weights is not None:
        weights = device.contiguous(place(as_weights(weights, total), device, "weights"))
    lengths = place(lengths, device, "lengths")
    ids = device.contiguous(place(ids, device, "indices"))

    xp = device.xp
    unsigned = np.dtype(f"u{ids.itemsize}")
    is_uneven = int(blocks.ndim == 2)
    routing = (*device.put_together([firsts, blocks.ravel()], [INT64, np.uint64]), is_uneven, buckets)
    inputs = (ids.view(unsigned), scan(device, lengths), routing)
    counts = xp.zeros(buckets * bags, lengths.dtype)
    out = xp.zeros(total, ids.dtype)
    positions = xp.zeros(total if return_positions else 0, INT64)
    destinations = xp.zeros(total if return_permute or weights is not None else 0, INT64)
    device.launch(_count, bags, *inputs, counts, work=32 * total)
    outputs = (int(keep_original_indices), out.view(unsigned), positions, destinations)
    device.launch(_scatter, bags, *inputs, scan(device, counts), *outputs, work=32 * total)
    if weights is not None:
        source = weights
        weights = xp.zeros(total, source.dtype)
        width = max(1, source.itemsize // 8)
        device.launch(
            _move_weights, total, words(source), width, destinations, words(weights), work=16 * total
        )
    return Bucketized(
        counts,
        out,
        weights,
        positions if return_positions else None,
        destinations if return_permute else None,
    )
