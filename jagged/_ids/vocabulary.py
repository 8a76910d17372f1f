"""An exact mapping from raw ids to rows."""

from __future__ import annotations

import zlib
from typing import Any, Self

import numpy as np

from jagged._arguments import ArrayLike, checked_integer
from jagged._ids.encoder import Description, Encoder, Mark
from jagged._ids.index import Index, count_copies
from jagged._ids.raw import Ids, RawIds, join, on_host, read_ids, read_only, require_kind, take
from jagged._ids.stored import ZEROS, Read, Tensors, id_tensors, restore_index, vector
from jagged._ids.suspect import warn_if_suspect
from jagged._storage.mapping import verify_source
from jagged.backend.devices import follows_data
from jagged.pickling import vocabulary_state

# A signature is made of this many ids, evenly spaced. One id too many or too few shifts all later ones,
# so a sample is enough, and spares reading all of a mapped file.
_SAMPLED_IDS = 128


def _all_ids(ids: RawIds) -> Ids:
    ids = on_host(ids)
    ids = np.ravel(ids) if isinstance(ids, np.ndarray) and ids.ndim > 2 else ids
    return read_ids(ids).values


def _most_frequent(ids: Ids, min_count: int, limit: int | None) -> tuple[Ids, np.ndarray]:
    """The ids that earn a row, in order, and the count of each row: first that of all other ids."""
    counts = count_copies(ids).counts
    firsts = np.flatnonzero(counts >= min_count)
    firsts = firsts[np.argsort(-counts[firsts], kind="stable")[:limit]]
    counts = counts[firsts]
    return join([take(ids, firsts)]), np.insert(counts, 0, len(ids) - counts.sum())


class Vocabulary(Encoder):
    """Gives each id seen at least `min_count` times a row of its own. All others share row 0.

    `ids` holds integers, strings or bytes: a list, an array, or a column of pandas, Polars, Arrow
    or Awkward, with scalars or lists. Missing values, such as None and "", are not counted. Rows run from
    the most frequent id to the least, ties in order of first appearance. `len` counts the unknown row too,
    so it is the size of the table to make, and `max_size` limits it. A vocabulary never changes.

    >>> fruit = Vocabulary(["fig", "pear", "pear", "fig", "pear", "lime"], min_count=2)
    >>> len(fruit), fruit(["pear", "fig", "lime", None])
    (3, array([1, 2, 0, 0]))
    >>> fruit.decode([2, 0]).tolist(), "lime" in fruit, fruit.counts
    (['fig', None], False, array([1, 3, 2]))
    """

    __slots__ = ("_counts", "_index", "_signatures")
    _FORMAT = "jagged.Vocabulary"
    _NOUN = "a vocabulary"
    _counts: np.ndarray | None
    _signatures: dict[int, str]  # those that have been needed

    @follows_data
    def __init__(self, ids: RawIds, min_count: int = 1, *, max_size: int | None = None) -> None:
        super().__init__()
        min_count = checked_integer(min_count, "min_count", 1)
        limit = None if max_size is None else checked_integer(max_size, "max_size", 1) - 1
        known, self._counts = _most_frequent(_all_ids(ids), min_count, limit)
        warn_if_suspect(known, "the vocabulary")
        self._index = Index.of(known)
        self._signatures = {}

    @property
    def counts(self) -> np.ndarray | None:
        """How often each row's id was seen; for row 0, all other ids. None if loaded from a file without."""
        if self._counts is None:
            return None
        self._counts = self._counts.astype(np.int64, copy=False)  # int32 until now, to lower a build's peak
        return read_only(self._counts)

    @follows_data
    def extend(self, ids: RawIds, min_count: int = 1) -> Self:
        """A new vocabulary in which every old id keeps its row. New ids follow, the most frequent first.

        A new id must occur `min_count` times among these `ids`. The counts of old ids add up.

        >>> Vocabulary(["fig"]).extend(["lime", "pear", "pear", "fig"])(["fig", "pear", "lime"])
        array([1, 2, 3])
        """
        verify_source(self._index.slots)
        min_count = checked_integer(min_count, "min_count", 1)
        values = _all_ids(ids)
        require_kind(self._index.ids, values, "the vocabulary", storing=True)
        rows = self._index.find(values)
        new, counts = _most_frequent(values[rows == 0], min_count, None)
        if len(self) == 1:
            warn_if_suspect(new, "the vocabulary")
        extended = type(self).__new__(type(self))
        Encoder.__init__(extended)
        vars(extended).update(vars(self))
        extended._index = Index.of(join([self._index.ids, new]))
        extended._signatures = {}
        extended._counts = None
        if self._counts is not None:
            seen = np.bincount(rows, minlength=len(self))
            seen[0] = counts[0]
            extended._counts = np.append(self._counts + seen, counts[1:])
        return extended

    def __len__(self) -> int:
        return len(self._index.ids) + 1

    def __contains__(self, id_: object) -> bool:
        return self._knows(id_)

    def __repr__(self) -> str:
        first = np.asarray(self._index.ids[:5]).tolist()
        shown = ["<unknown>", *(repr(id_)[:40] for id_ in first), *["..."] * (len(self) > 6)]
        return f"Vocabulary({len(self):,} rows: {', '.join(shown)})"

    @follows_data
    def decode(self, rows: ArrayLike) -> np.ndarray:
        """The id of each row, as an array of Python objects, with None for row 0 and for -1."""
        return self._index.decode(rows, len(self), len(self) - 1, "the vocabulary")

    def _mark(self) -> Mark:
        count = len(self._index.ids)
        return self._token, 0, count, self._signature(count)

    def _signature(self, admitted: int) -> str:
        count = min(admitted, len(self._index.ids))
        if count not in self._signatures:
            places = np.linspace(0, count - 1, min(count, _SAMPLED_IDS)).astype(np.int64)
            sample = np.asarray(self._index.ids[places], object).tolist()
            self._signatures[count] = f"Vocabulary({count}, {zlib.crc32(ascii(sample).encode())})"
        return self._signatures[count]

    def _takes_integers(self) -> bool:
        return self._index.takes_integers()

    def _find(self, ids: Ids) -> np.ndarray:
        require_kind(self._index.ids, ids, "the vocabulary")
        return self._index.find(ids)

    def _find_short(self, packed: np.ndarray, count: int) -> np.ndarray | None:
        return self._index.find_short(packed, count)

    def _describe(self) -> tuple[Description, Tensors]:
        verify_source(self._index.slots)
        kind, tensors = id_tensors(self._index.ids)
        tensors["slots"] = self._index.slots
        if self._counts is not None:
            tensors["counts"] = self._counts.astype(np.int64, copy=False)
        return {"kind": kind, "has_slots": True, "has_counts": self._counts is not None}, tensors

    def _restore(self, description: Description, read: Read) -> None:
        Encoder.__init__(self)
        self._index = restore_index(description.get("kind"), read, description.get("has_slots", False))
        self._signatures = {}
        self._counts = None
        if description.get("has_counts"):
            self._counts = vector(read, "counts", np.int64, length=len(self))
            if len(self) > 1 and self._counts[-1] < 1:
                raise ValueError(ZEROS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(vocabulary_state(state))
