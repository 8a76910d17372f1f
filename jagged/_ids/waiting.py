"""The counts of the ids that an IdMap has seen too seldom to give a row, in bounded memory."""

import functools

import numpy as np

from jagged._columns.strings import Strings
from jagged._ids.hashing import hashed, keys_of
from jagged._ids.index import MAX_IDS, GrowingIndex
from jagged._ids.raw import Ids


def ring_size(num_rows: int) -> int:
    """How many ids can wait for a map of this size."""
    return min(max(2 * num_rows, 1 << 16), MAX_IDS)


def fingerprints(ids: Ids) -> np.ndarray:
    """An int64 for each id. Two texts that share one, at odds of 2^-63, only get their rows early."""
    keys = keys_of(ids)
    return hashed(keys, 2**63 - 1, 0) if isinstance(ids, Strings) else keys


class Waiting:
    """A ring of (fingerprint, count). Each call moves the ids that it sees to the head, over the oldest."""

    def __init__(self, size: int, keys: np.ndarray, counts: np.ndarray, head: int) -> None:
        self._size = size
        self._keys = keys
        self._counts = counts
        self.head = head

    @functools.cached_property
    def _index(self) -> GrowingIndex:
        """Built on first use, on arrays of its own."""
        live = np.flatnonzero(self._counts > 0)
        live = live[np.unique(self._keys[live], return_index=True)[1]]
        index = GrowingIndex.holding(self._keys, self._size, live + 1)
        self._counts = np.pad(self._counts, (0, self._size - len(self._counts)))
        self._keys = np.asarray(index.ids)
        return index

    def tensors(self) -> dict[str, np.ndarray]:
        """Copies, without the free places at the end."""
        used = np.flatnonzero(self._counts).max(initial=-1) + 1
        return {"waiting_ids": self._keys[:used].copy(), "waiting_counts": self._counts[:used].copy()}

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The place of each in the ring, from 1, or 0; and its count."""
        places = self._index.find(keys)
        return places, np.where(places > 0, self._counts[places - 1], 0)

    def move(self, places: np.ndarray, keys: np.ndarray, counts: np.ndarray) -> None:
        """Clear the `places` that `find` gave, and put `keys` at the head."""
        if len(keys) > self._size:
            most_seen = np.argsort(-counts, kind="stable")[: self._size]
            keys = keys[most_seen]
            counts = counts[most_seen]
        places = places[places > 0]
        new = (self.head + np.arange(len(keys))) % self._size
        overwritten = new[self._counts[new] > 0] + 1
        self._index.unlink(np.append(places, overwritten))
        self._counts[places - 1] = 0
        self._counts[new] = counts
        self._index.assign(keys, new + 1)
        self.head = (self.head + len(keys)) % self._size
