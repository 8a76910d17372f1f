"""Input distribution: each rank's ids go to the ranks that hold their rows. It runs on the CPU."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from jagged import KeyedJaggedTensor
from jagged._containers.keyed_jagged_tensor import as_batch, trusted_batch
from jagged._containers.printing import printable
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import FLOAT32, INT32, INT64, MAX_BATCH
from tbe._calls.batch import ids_and_weights, require_current_rows
from tbe._calls.bounds import describe_bad_id
from tbe._tables.schema import Schema
from tbe._tables.store import Contents
from tbe.distributed._cutting import Bags, Cutter
from tbe.distributed._ranks import Message, Ranks

# What each rank tells each other before ids are sent. The count of ids in each slot comes last.
_SAMPLES, _WEIGHTED, _INT64, _SKIPPED, _COUNTS = range(5)


def _split(array: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    return [array[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _transposed(array: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """`array` is a matrix of blocks of those sizes, row by row. Return the same, column by column."""
    blocks = _split(array, sizes.ravel().tolist())
    width = sizes.shape[1]
    by_column = [block for column in range(width) for block in blocks[column::width]]
    return np.concatenate(by_column) if by_column else array


def _checked_bags(schema: Schema, batch: KeyedJaggedTensor, ids: np.ndarray) -> Bags:
    """A copy of the bags, so that the caller may reuse the batch. Shared bags are not expanded."""
    offsets = batch.offsets().astype(INT64)
    if offsets[0] < 0 or offsets[-1] > len(ids) or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("the batch's offsets are malformed: they must rise from 0 to the number of ids")
    positions = schema.positions(batch._keys)
    keys = [positions[output.feature] for output in schema.outputs]
    if batch._inverse is None:
        within_key = np.arange(schema.samples(batch._keys, batch._strides))
    else:
        within_key = batch._inverse[keys].astype(INT64)
        if ((within_key < 0) | (within_key >= np.array(batch._strides)[keys, None])).any():
            raise ValueError("the batch's inverse indices are outside its bags")
    first_bags = np.array([0, *itertools.accumulate(batch._strides)], INT64)
    return Bags(first_bags[keys, None] + within_key, offsets, ids.copy())


class Transit:
    """A batch on its way. Making it checks the ids, `send` moves them, and `joined` orders them."""

    def __init__(self, batch: KeyedJaggedTensor, cutter: Cutter, contents: Contents, device: Device) -> None:
        schema = cutter.routes.schema
        if batch._device not in (CPU, device):
            raise ValueError(
                f"the batch is on {batch._device.label} and the tables on the {device.label}; "
                "use batch.to('cpu')"
            )
        for _, feature, table, _ in schema.outputs:
            store = contents.stores[table.name]
            if store.encoder is not None:
                require_current_rows(batch, feature, store)
        batch = as_batch(batch.to("cpu"))
        ids, weights = ids_and_weights(schema, batch)
        if (size := batch._expanded_size()) > MAX_BATCH:
            raise ValueError(f"the batch has {size} ids once its bags are expanded; the limit is {MAX_BATCH}")

        self.cutter = cutter
        self.bags = _checked_bags(schema, batch, ids)
        self.weights = None if weights is None else weights.copy()
        self.lengths, self.own_skipped = cutter.count(self.bags)  # by slot and sample
        self.own_samples = self.lengths.shape[1]
        self.complaint = ""
        if self.own_skipped and contents.settings.bounds_check != "ignore":
            self.complaint = describe_bad_id(schema, batch)
            if contents.settings.bounds_check == "raise":
                raise IndexError(self.complaint)
        # The size of each bag whose mean is put together from row shards.
        self.divisors = {
            key: np.maximum(self.lengths[slots].sum(0), 1).astype(FLOAT32)[:, None]
            for key, slots in zip(schema.keys, cutter.slots_of)
            if key in cutter.routes.means
        }
        self.is_sent = False
        self._joined: KeyedJaggedTensor | None = None

    def _exchange_sizes(self, ranks: Ranks, counts: np.ndarray) -> None:
        routes = self.cutter.routes
        needs_int64 = self.cutter.needs_int64 and self.bags.ids.dtype == INT64
        told = np.zeros((ranks.size, _COUNTS + routes.most_slots), INT64)
        told[:, :_COUNTS] = self.own_samples, self.weights is not None, needs_int64, self.own_skipped
        for row, of_rank in zip(told, _split(counts, list(map(len, routes.slots)))):
            row[_COUNTS : _COUNTS + len(of_rank)] = of_rank
        heard = np.empty_like(told)
        sizes = [told.shape[1]] * ranks.size
        ranks.exchange(Message(told, sizes, heard, sizes), counted=False)

        self.samples: list[int] = heard[:, _SAMPLES].tolist()  # by rank
        self.weighted = bool(heard[:, _WEIGHTED].any())
        self.skipped = int(heard[:, _SKIPPED].sum())
        self._dtype = INT64 if heard[:, _INT64].any() else INT32
        self._keys = routes.keys[ranks.rank]
        self._arriving = heard[:, _COUNTS : _COUNTS + len(self._keys)]  # ids by sender, then by slot
        self._ids_in = self._arriving.sum(1).tolist()  # by rank
        self._ids_out = told[:, _COUNTS:].sum(1).tolist()

    def send(self, ranks: Ranks, wait: bool) -> None:
        """Without `wait`, a batch past the limit stays unsent, and the call that uses it refuses it."""
        counts = self.lengths.sum(1, INT64)
        self._exchange_sizes(ranks, counts)
        bags_in = [samples * len(self._keys) for samples in self.samples]
        bags_out = [self.own_samples * len(slots) for slots in self.cutter.routes.slots]
        # No rank allocates for a batch that is past another's limit.
        most_ids, most_bags = map(max, ranks.agree(sum(self._ids_in), sum(bags_in)))
        if max(most_ids, most_bags) > MAX_BATCH:
            if not wait:
                return
            raise ValueError(
                f"the joined batch has {most_ids} ids in {most_bags} bags; the limit is {MAX_BATCH}"
            )

        ids, self._origins = self.cutter.scatter(self.bags, counts, self._dtype, self.weights is not None)
        messages = [Message(self.lengths, bags_out, np.empty(sum(bags_in), INT32), bags_in)]
        per_id = [ids]
        if self.weighted:
            per_id.append(np.ones(len(ids), FLOAT32) if self.weights is None else self.weights[self._origins])
        for array in per_id:
            messages.append(
                Message(array, self._ids_out, np.empty(sum(self._ids_in), array.dtype), self._ids_in)
            )
        self._received = [message.incoming for message in messages]
        ranks.exchange(*messages, wait=wait)
        self.is_sent = True

    def joined(self, device: Device) -> KeyedJaggedTensor:
        """The samples of all ranks, in the order of the ranks, for this rank's shards."""
        if self._joined is None:
            lengths, *per_id = self._received
            slots = len(self._keys)
            by_rank = _split(lengths, [slots * samples for samples in self.samples])
            by_slot = np.hstack([block.reshape(slots, n) for block, n in zip(by_rank, self.samples)])
            offsets = np.zeros(len(lengths) + 1, INT32)
            np.cumsum(by_slot, dtype=INT32, out=offsets[1:])
            ids = _transposed(per_id[0], self._arriving)
            weights = _transposed(per_id[1], self._arriving) if self.weighted else None
            strides = (sum(self.samples),) * slots
            self._joined = trusted_batch(self._keys, strides, ids, weights, offsets, CPU).to(device)
            self._received = []
        return self._joined

    def send_back(self, ranks: Ranks, values: np.ndarray | None) -> np.ndarray:
        """From a float32 for each id of the joined batch (None for zeros), to one for each of this rank's."""
        if values is None:
            values = np.zeros(sum(self._ids_in), FLOAT32)
        returned = np.empty(sum(self._ids_out), FLOAT32)
        ranks.exchange(Message(_transposed(values, self._arriving.T), self._ids_in, returned, self._ids_out))
        with np.errstate(all="ignore"):
            return np.bincount(self._origins, returned, len(self.bags.ids)).astype(FLOAT32)


class DistributedBatch:
    """What `input_dist` returns. It serves any number of calls of the collection that made it."""

    def __init__(self, ranks: Ranks, serial: int, transit: Transit | Exception) -> None:
        self._ranks = ranks
        self._serial = serial  # which call of `input_dist` made it, from 1
        self._transit = transit  # or why the batch was refused

    def __repr__(self) -> str:
        if isinstance(self._transit, Exception):
            return f"DistributedBatch(refused: {printable(str(self._transit), 300)})"
        return f"DistributedBatch({self._transit.own_samples} sample(s))"
