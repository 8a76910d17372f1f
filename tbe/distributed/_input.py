"""Input distribution: each rank's ids go to the ranks that hold their rows. It runs on the CPU."""

import itertools
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from jagged import KeyedJaggedTensor
from jagged._containers.keyed_jagged_tensor import expanded_size
from jagged._containers.printing import printable
from jagged._containers.view import BatchLike, as_batch, trusted_batch, view_of
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, INT32, INT64, MAX_BATCH
from tbe._calls.batch import ids_and_weights
from tbe._calls.bounds import describe_bad_id
from tbe._tables.store import BoundsCheck
from tbe.distributed._cutting import Cutter
from tbe.distributed._ranks import Message, Ranks

# What each rank tells each other before ids are sent. The count of ids in each slot comes last.
_SAMPLES, _WEIGHTED, _WIDE, _SKIPPED, _COUNTS = range(5)


def _split(array: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    return [array[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _transposed(array: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`array` is a matrix of blocks of those sizes, row by row. This is the same, column by column."""
    parts, width = _split(array, sizes.ravel().tolist()), sizes.shape[1]
    return np.concatenate([array[:0], *(part for column in range(width) for part in parts[column::width])])


class Outgoing:
    """A checked copy of a batch, and how much of it goes to each slot. Shared bags are not yet expanded."""

    def __init__(
        self, cutter: Cutter, data: BatchLike, needed: Collection[str] | None, device: Device,
        bounds_check: BoundsCheck,
    ) -> None:  # fmt: skip
        routes, batch = cutter.routes, as_batch(data, needed)
        if (home := view_of(batch).device) not in (CPU, device):
            raise ValueError(
                f"the batch is on {home.label} and the tables on the {device.label}; use batch.to('cpu')"
            )
        view = view_of(batch := batch.to("cpu"))
        ids, weights = ids_and_weights(routes.schema, batch)
        if (size := expanded_size(batch)) > MAX_BATCH:
            raise ValueError(f"the batch has {size} ids once its bags are expanded; the limit is {MAX_BATCH}")
        view = view._replace(values=ids.copy(), offsets=view.offsets.astype(INT64))
        self.cutter, self.size, self.weights = cutter, len(ids), None if weights is None else weights.copy()
        self.bags = cutter.bags_of(view), view.offsets, view.values
        self.lengths, self.skipped = cutter.count(*self.bags)
        self.counts, self.samples = self.lengths.sum(1, INT64), self.lengths.shape[1]
        self.wide = cutter.wide and ids.dtype == INT64
        self.complaint = (
            describe_bad_id(routes.schema, batch) if self.skipped and bounds_check != "ignore" else ""
        )
        if self.skipped and bounds_check == "raise":
            raise IndexError(self.complaint)
        self.divisors = {
            key: np.maximum(self.lengths[slots].sum(0), 1).astype(FLOAT32)[:, None]
            for key, slots in zip(routes.schema.keys, cutter.slots_of)
            if key in routes.means
        }


class Transit:
    """A batch's way to the shards: `announce` exchanges sizes, `send` the ids, and `joined` orders them."""

    def __init__(self, ranks: Ranks, outgoing: Outgoing) -> None:
        self.ranks, self.outgoing, self.routes = ranks, outgoing, outgoing.cutter.routes
        self.is_sent = False
        self._joined: KeyedJaggedTensor | None = None

    def announce(self) -> ValueError | None:
        """Learn the size of this rank's joined batch, and return the error if that is past the limit."""
        ranks, out, slots = self.ranks, self.outgoing, self.routes.slots
        mine = np.zeros((ranks.size, _COUNTS + self.routes.most_slots), INT64)
        mine[:, :_COUNTS] = out.samples, out.weights is not None, out.wide, out.skipped
        for row, counts in zip(mine, _split(out.counts, list(map(len, slots)))):
            row[_COUNTS : _COUNTS + len(counts)] = counts
        header, sizes = np.empty_like(mine), [mine.shape[1]] * ranks.size
        ranks.exchange([Message(mine, sizes, header, sizes)], counted=False)
        self.samples: list[int] = header[:, _SAMPLES].tolist()
        _, self.weighted, self._wide, self.skipped = header[:, :_COUNTS].sum(0).tolist()
        self._counts = header[:, _COUNTS : _COUNTS + len(slots[ranks.rank])]  # by sender, then slot
        self._sent, self._got = mine[:, _COUNTS:].sum(1).tolist(), self._counts.sum(1).tolist()
        ids, bags = sum(self._got), sum(self.samples) * len(slots[ranks.rank])
        if max(ids, bags) > MAX_BATCH:
            return ValueError(f"the joined batch has {ids} ids in {bags} bags; the limit is {MAX_BATCH}")
        return None

    def send(self, wait: bool) -> None:
        out, slots, dtype = self.outgoing, self.routes.slots, INT64 if self._wide else INT32
        ids, self._origins = out.cutter.scatter(*out.bags, out.counts, dtype, out.weights is not None)
        bags = [out.samples * len(s) for s in slots], [n * len(slots[self.ranks.rank]) for n in self.samples]
        parts = [(out.lengths, *bags), (ids, self._sent, self._got)]
        if self.weighted:
            weights = np.ones(len(ids), FLOAT32) if out.weights is None else out.weights[self._origins]
            parts.append((weights, self._sent, self._got))
        messages = [Message(array, sent, np.empty(sum(got), array.dtype), got) for array, sent, got in parts]
        self._received = [message.into for message in messages]
        self.ranks.exchange(messages, wait=wait, then=partial(setattr, self, "is_sent", True))

    def joined(self, device: Device) -> KeyedJaggedTensor:
        """The samples of all ranks, in the order of the ranks, for this rank's shards."""
        if self._joined is None:
            (lengths, *arrays), keys = self._received, self.routes.keys[self.ranks.rank]
            blocks = zip(_split(lengths, [len(keys) * n for n in self.samples]), self.samples)
            offsets = np.zeros(len(lengths) + 1, INT32)
            np.cumsum(np.hstack([b.reshape(len(keys), n) for b, n in blocks]), dtype=INT32, out=offsets[1:])
            ids, *weights = (_transposed(array, self._counts) for array in arrays)
            strides = [sum(self.samples)] * len(keys)
            joined = trusted_batch(keys, strides, ids, weights[0] if weights else None, offsets, CPU)
            self._joined, self._received = joined.to(device), []
        return self._joined

    def send_back(self, values: np.ndarray | None) -> np.ndarray:
        """From a float32 (or 0) for each id of the joined batch, to one for each id of this rank's batch."""
        values = np.zeros(sum(self._got), FLOAT32) if values is None else values
        returned = np.empty(sum(self._sent), FLOAT32)
        self.ranks.exchange([Message(_transposed(values, self._counts.T), self._got, returned, self._sent)])
        with np.errstate(all="ignore"):
            return np.bincount(self._origins, returned, self.outgoing.size).astype(FLOAT32)


class DistributedBatch:
    """A batch on its way to the shards. It serves any number of calls of the collection that made it."""

    def __init__(self, ranks: Ranks, serial: int, transit: Transit | Exception) -> None:
        self._ranks, self._serial, self._transit = ranks, serial, transit

    def __repr__(self) -> str:
        if isinstance(self._transit, Exception):
            return f"DistributedBatch(refused: {printable(str(self._transit), 300)})"
        return f"DistributedBatch({self._transit.outgoing.samples} sample(s))"


def opened(batch: DistributedBatch, ranks: Ranks) -> tuple[int, Transit]:
    """Which call of `input_dist` made it, and what it holds. A batch that was refused raises now."""
    if batch._ranks is not ranks:
        raise ValueError("the batch comes from the input_dist of another collection")
    if isinstance(batch._transit, Exception):
        raise batch._transit
    return batch._serial, batch._transit
