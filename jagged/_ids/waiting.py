"""The counts of the ids that an IdMap has seen too seldom to give a row, in bounded memory."""

import functools
from functools import partial

import numpy as np

from jagged._columns.strings import Strings
from jagged._ids.hashing import hashed
from jagged._ids.index import MAX_IDS, Index, Step, write_step
from jagged._ids.raw import Ids


def ring_size(num_rows: int) -> int:
    return min(max(2 * num_rows, 1 << 16), MAX_IDS)


def fingerprints(ids: Ids) -> np.ndarray:
    """An int64 for each id. Two texts that share one, at odds of 2^-63, only get their rows early."""
    return hashed(ids, 2**63 - 1, 0) if isinstance(ids, Strings) else ids.view(np.int64)


class Waiting:
    """A ring of (fingerprint, count). Each call moves the ids that it sees to the head, over the oldest."""

    def __init__(self, size: int, keys: np.ndarray, counts: np.ndarray, head: int) -> None:
        self._size, self._keys, self._counts, self.head = size, keys, counts, head

    @functools.cached_property
    def _index(self) -> Index:
        """Built on first use, on arrays of its own."""
        keys, counts = (np.pad(part, (0, self._size - len(part))) for part in (self._keys, self._counts))
        (live,) = np.nonzero(counts > 0)
        live = live[np.unique(keys[live], return_index=True)[1]]
        self._keys, self._counts = keys, counts
        return Index.of(keys, live + 1)

    def tensors(self) -> dict[str, np.ndarray]:
        """Copies, without the free places at the end."""
        used = np.flatnonzero(self._counts).max(initial=-1) + 1
        return {"waiting_ids": self._keys[:used].copy(), "waiting_counts": self._counts[:used].copy()}

    def find(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The place of each in the ring, from 1, or 0; and its count."""
        places = self._index.find(keys)
        return places, np.where(places > 0, self._counts[places - 1], 0)

    def moving(self, places: np.ndarray, keys: np.ndarray, counts: np.ndarray) -> list[Step]:
        """Steps that clear `places`, and put `keys` at the head."""
        if len(keys) > self._size:
            best = np.argsort(-counts, kind="stable")[: self._size]
            keys, counts = keys[best], counts[best]
        places, new = places[places > 0], (self.head + np.arange(len(keys))) % self._size
        writes: list[Step] = [
            write_step(self._counts, places - 1, 0),
            write_step(self._keys, new, keys),
            write_step(self._counts, new, counts),
            partial(setattr, self, "head", (self.head + len(keys)) % self._size),
        ]
        return self._index.replacing(np.append(places, new[self._counts[new] > 0] + 1), new + 1, writes)
