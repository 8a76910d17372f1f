"""Input distribution: each rank's ids go to the ranks that hold their rows. It runs on the CPU."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jagged import KeyedJaggedTensor
from jagged._ops.bucketize import block_bucketize
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, INT32, INT64, MAX_BATCH
from jagged.internal import BatchView, trusted_batch, view_of
from tbe._engine.bounds import describe_bad_id
from tbe._engine.calls import kernel_arrays
from tbe.distributed._ranks import Ranks
from tbe.distributed._routes import Routes

# What each rank tells each other before ids are sent. The count of ids in each slot comes last.
_FAILED, _SAMPLES, _WEIGHTED, _WIDE, _SKIPPED, _COUNTS = range(6)


class _Bags(NamedTuple):
    lengths: np.ndarray
    ids: np.ndarray
    weights: np.ndarray  # empty when there are none


def _split(array: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    return [array[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _bucketize(bags: _Bags, block: int, shards: int) -> tuple[list[_Bags], Any]:
    """The bags as each row shard sees them, and for weighted ones where each id went."""
    weighted = len(bags.weights) > 0
    weights = bags.weights if weighted else None
    out = block_bucketize(bags.lengths, bags.ids, [block], shards, weights, return_permute=weighted)
    lengths = out.lengths.reshape(shards, len(bags.lengths))
    sizes, bucketed = lengths.sum(1).tolist(), bags.weights if out.weights is None else out.weights
    parts = zip(lengths, _split(out.indices, sizes), _split(bucketed, sizes))
    return [_Bags(*part) for part in parts], out.unbucketize_permute


def _stored_positions(batch: KeyedJaggedTensor) -> np.ndarray:
    """For each id of the expanded batch, where it is stored in `batch`."""
    layout = {"stride_per_key": batch.stride_per_key(), "inverse_indices": batch.inverse_indices()}
    places = np.arange(len(batch.values()), dtype=INT32)
    return KeyedJaggedTensor(batch.keys(), places, offsets=batch.offsets(), **layout).expand().values()


class Outgoing:
    """A checked batch, copied into the order in which it is sent: by rank, then slot, then sample."""

    def __init__(self, routes: Routes, batch: KeyedJaggedTensor, bounds_check: str) -> None:
        schema, view = routes.schema, view_of(batch.expand())
        ids, weights = kernel_arrays(schema, view)
        view = view._replace(values=ids, weights=np.zeros(0, FLOAT32) if weights is None else weights)
        self.samples, self.weighted = schema.samples(view.keys, view.strides), weights is not None
        self.size = len(ids)
        self.skipped, self.complaint = 0, ""
        self.divisors: dict[int, np.ndarray] = {}  # of row-sharded means, by output
        self._origins: list[Any] = []  # by output: where in the batch each id that is sent came from
        self.stored = None  # where each id is stored, if the batch shares bags among samples
        if self.weighted and batch.inverse_indices_or_none() is not None:
            self.stored = _stored_positions(batch), len(batch.values())

        parts = self._cut(routes, view)
        if self.skipped and bounds_check != "ignore":
            self.complaint = describe_bad_id(schema, view)
            if bounds_check == "raise":
                raise IndexError(self.complaint)

        sent = [[parts[slot.output][slot.part] for slot in slots] for slots in routes.slots]
        self.counts = [[len(bags.ids) for bags in of_rank] for of_rank in sent]
        lengths, ids, weights = zip(*itertools.chain(*sent))
        wide = view.values.dtype == INT64 and any(len(shards[0].rows) > 2**31 for shards in routes.shards)
        self.lengths = np.concatenate(lengths, dtype=INT32)
        self.ids = np.concatenate(ids, dtype=INT64 if wide else INT32)
        self.weights = np.concatenate(weights)

    def _cut(self, routes: Routes, batch: BatchView) -> list[list[_Bags]]:
        """For each output, the bags of each of its shards, without padding and bad ids."""
        parts = []
        positions, first_bags = routes.schema.positions(batch.keys), [0, *itertools.accumulate(batch.strides)]
        all_lengths = batch.offsets[1:] - batch.offsets[:-1]
        unsigned = batch.values.view(
            f"u{batch.values.itemsize}"
        )  # so that one comparison finds negative ids too
        largest = np.iinfo(batch.values.dtype).max
        for index, (_, feature, table, _) in enumerate(routes.outputs):
            first = first_bags[positions[feature]]
            offsets = batch.offsets[first : first + self.samples + 1]
            lengths, last_row = (
                all_lengths[first : first + self.samples],
                min(table.num_embeddings - 1, largest),
            )
            kept: Any = slice(int(offsets[0]), int(offsets[-1]))
            if table.padding_idx is not None or unsigned[kept].max(initial=0) > last_row:
                keep = unsigned[kept] <= last_row
                self.skipped += len(keep) - int(np.count_nonzero(keep))
                if table.padding_idx is not None:
                    keep &= batch.values[kept] != table.padding_idx
                kept = kept.start + np.flatnonzero(keep)
                lengths = np.diff(np.searchsorted(kept, offsets))
            bags = _Bags(lengths, batch.values[kept], batch.weights[kept] if self.weighted else batch.weights)

            shards, moved = routes.shards[index], None
            if routes.by_row[index]:
                buckets, moved = _bucketize(bags, len(shards[0].rows), len(shards))
                parts.append(buckets)
            else:
                parts.append([bags] * len(shards))
            if index in routes.means:
                self.divisors[index] = np.maximum(lengths, 1).astype(FLOAT32)[:, None]
            self._origins.append((kept, moved))
        return parts

    def put_back(self, routes: Routes, values: np.ndarray) -> np.ndarray:
        """From a value for each id sent to one for each id of the batch, summed over its copies."""
        parts: list[list[np.ndarray]] = [[] for _ in routes.outputs]
        for slot, part in zip(
            itertools.chain(*routes.slots), _split(values, [*itertools.chain(*self.counts)])
        ):
            parts[slot.output].append(part)
        result = np.zeros(self.size, FLOAT32)
        with np.errstate(all="ignore"):
            for of_output, (kept, moved) in zip(parts, self._origins):
                result[kept] += sum(of_output) if moved is None else np.concatenate(of_output)[moved]
        if self.stored is None:
            return result
        return np.bincount(self.stored[0], result, self.stored[1]).astype(FLOAT32)


class DistributedBatch:
    """A batch on its way to the shards. It serves any number of calls of the collection that made it.

    Sizes are exchanged first. The ids follow at the collection's next call, which is the first
    moment when every rank is known to have sent its sizes.
    """

    def __init__(self, ranks: Ranks, routes: Routes, serial: int, outgoing: Outgoing | Exception) -> None:
        self._ranks, self._routes, self._serial = ranks, routes, serial
        self._error = outgoing if isinstance(outgoing, Exception) else None
        self._prepared: KeyedJaggedTensor | None = None  # the joined batch, once it is on the shards' device
        header = np.zeros((ranks.size, _COUNTS + routes.most_slots), INT64)
        if isinstance(outgoing, Exception):
            header[:, _FAILED] = 1
        else:
            self._outgoing = out = outgoing
            header[:, _SAMPLES:_COUNTS] = out.samples, out.weighted, out.ids.dtype == INT64, out.skipped
            for row, counts in zip(header, out.counts):
                row[_COUNTS : _COUNTS + len(counts)] = counts
        self._header, sizes = np.empty_like(header), [header.shape[1]] * ranks.size
        self._requests = [ranks.start(header, sizes, self._header, sizes)]

    def _wait(self) -> None:
        while self._requests:
            self._requests.pop().Wait()

    def _send_ids(self) -> int:
        """Start the second exchange, and return the bytes that it sends to other ranks."""
        self._wait()
        ranks, header, slots = self._ranks, self._header, self._routes.slots
        self._failed, _, self._weighted, wide, self._skipped = header[:, :_COUNTS].sum(0).tolist()
        if self._failed:
            return 0
        out, mine = self._outgoing, len(slots[ranks.rank])
        self._samples = header[:, _SAMPLES].tolist()
        self._counts = header[:, _COUNTS : _COUNTS + mine].tolist()  # by sender, then slot
        sent, got = list(map(sum, out.counts)), list(map(sum, self._counts))
        messages = [
            (out.lengths, [out.samples * len(s) for s in slots], [mine * n for n in self._samples]),
            (out.ids.astype(INT64, copy=False) if wide else out.ids, sent, got),
        ]
        if self._weighted:
            messages.append((out.weights if out.weighted else np.ones(len(out.ids), FLOAT32), sent, got))
        self._received = [np.empty(sum(sizes), array.dtype) for array, _, sizes in messages]
        for (array, to, sizes), into in zip(messages, self._received):
            self._requests.append(ranks.start(array, to, into, sizes))
        return sum(array.itemsize * (sum(to) - to[ranks.rank]) for array, to, _ in messages)

    def _arrive(self) -> None:
        """Wait for the ids, or raise what any rank found wrong with its batch."""
        if self._failed:
            self._ranks.agree(self._error)
        self._wait()

    def _by_slot(self, array: np.ndarray) -> np.ndarray:
        slots, parts = len(self._counts[0]), _split(array, [*itertools.chain(*self._counts)])
        return np.concatenate([part for slot in range(slots) for part in parts[slot::slots]])

    def _send_back(self, values: np.ndarray) -> np.ndarray:
        """From a float32 for each id of the joined batch, to one for each id of this rank's batch."""
        ranks, out = self._ranks, self._outgoing
        parts = _split(values, [*itertools.chain(*zip(*self._counts))])
        by_sender = [part for rank in range(ranks.size) for part in parts[rank :: ranks.size]]
        sent, got = list(map(sum, self._counts)), list(map(sum, out.counts))
        returned = np.empty(sum(got), FLOAT32)
        ranks.start(np.concatenate([values[:0], *by_sender]), sent, returned, got).Wait()
        return out.put_back(self._routes, returned)

    def _joined(self, keys: tuple[str, ...], device: Device) -> KeyedJaggedTensor:
        """The samples of all ranks, in the order of the ranks, for this rank's shards."""
        if self._prepared is None:
            (lengths, ids, *weights), slots = self._received, len(keys)
            if max(len(ids), len(lengths)) > MAX_BATCH:
                raise ValueError(
                    f"the joined batch has {len(ids)} ids in {len(lengths)} bags; the limit is {MAX_BATCH}"
                )
            blocks = zip(_split(lengths, [slots * n for n in self._samples]), self._samples)
            offsets = np.zeros(len(lengths) + 1, INT32)
            np.cumsum(
                np.hstack([block.reshape(slots, n) for block, n in blocks]), dtype=INT32, out=offsets[1:]
            )
            arrays = (self._by_slot(ids), self._by_slot(weights[0]) if weights else None, offsets)
            joined = trusted_batch(keys, [sum(self._samples)] * slots, *arrays, CPU)
            self._prepared, self._received = joined.to(device), []
        return self._prepared

    def __repr__(self) -> str:
        about = f"{self._outgoing.samples} sample(s)" if self._error is None else f"refused: {self._error}"
        return f"DistributedBatch({about})"
