"""An exact mapping from raw ids to rows."""

import os
from typing import Any

import numpy as np

from jagged._columns.sources import read_column
from jagged._columns.strings import Strings
from jagged._ids.hashing import checked_integer, hashed, read_flat
from jagged._storage.files import replacing
from jagged.backend.devices import CPU, device_of, to_host
from jagged.backend.dtypes import Array
from jagged.backend.kernels import inline, item_kernel

_FORMAT = "jagged.Vocabulary"
_VERSION = 1
_FREE = -1


@inline
def _probe(slots: Array, slot: int, known: Any, strings: Any, item: int) -> int:
    """The slot that holds string `item`, or else the first free one from `slot` on."""
    (known_data, known_starts, known_ends), (data, starts, ends) = known, strings
    start, length = starts[item], ends[item] - starts[item]
    while slots[slot] != _FREE:
        other = known_starts[slots[slot]]
        if known_ends[slots[slot]] - other == length:
            same = 0
            while same < length and known_data[other + same] == data[start + same]:
                same += 1
            if same == length:
                break
        slot = slot + 1 if slot + 1 < len(slots) else 0
    return slot


@item_kernel
def _insert_all(item: int, lane: int, lanes: int, slots: Array, strings: Any, places: Array) -> None:
    """One item, since order matters. Turns each string's home slot into the index of its first copy."""
    for index in range(len(places)):
        slot = _probe(slots, places[index], strings, strings, index)
        if slots[slot] == _FREE:
            slots[slot] = index
        places[index] = slots[slot]


@item_kernel
def _find(item: int, lane: int, lanes: int, slots: Array, known: Any, strings: Any, places: Array) -> None:
    """Turns a string's home slot into its index among `known`, or -1."""
    places[item] = slots[_probe(slots, places[item], known, strings, item)]


def _arrays(strings: Strings) -> tuple[np.ndarray, ...]:
    return strings.data, strings.starts, strings.ends


class _StringIndex:
    """A hash table with open addressing, never more than half full."""

    def __init__(self, known: Strings) -> None:
        self.known = known
        self.slots = np.full(2 * len(known) + 1, _FREE, np.int64)
        self.first_copies = hashed(known, len(self.slots), 0)
        CPU.launch(_insert_all, 1, self.slots, _arrays(known), self.first_copies)

    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each distinct id first occurs, and how often it does."""
        counts = np.bincount(self.first_copies)
        return np.flatnonzero(counts), counts[counts > 0]

    def find(self, ids: Strings) -> np.ndarray:
        places = hashed(ids, len(self.slots), 0)
        arguments = self.slots, _arrays(self.known), _arrays(ids), places
        CPU.launch(_find, len(ids), *arguments, work=128 * len(ids))
        return places


class _IntegerIndex:
    """A sorted array, searched by bisection."""

    def __init__(self, known: np.ndarray) -> None:
        self.known = known.astype(np.uint64 if known.max(initial=0) >= 2**63 else np.int64, copy=False)
        self.sorted, self.firsts, self.counts = np.unique(self.known, return_index=True, return_counts=True)

    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        return self.firsts, self.counts

    def find(self, ids: np.ndarray) -> np.ndarray:
        # NumPy would compare uint64 with int64 through float64.
        alike = ids.astype(self.sorted.dtype, copy=False)
        places = np.searchsorted(self.sorted, alike).clip(max=len(self.sorted) - 1)
        found = (self.sorted[places] == alike) & ((alike < 0) == (ids < 0))
        return np.where(found, self.firsts[places], -1)


def _index(ids: Any) -> _StringIndex | _IntegerIndex:
    return _StringIndex(ids) if isinstance(ids, Strings) else _IntegerIndex(ids)


class Vocabulary:
    """Gives each id seen at least `min_count` times a row of its own. All others share row 0.

    `ids` holds integers, strings or bytes: a list, an array, or a column of pandas, Polars, Arrow
    or Awkward, with scalars or lists. Missing values are not counted. Rows run from the most
    frequent id to the least, ties in order of first appearance. `len` counts the unknown row too,
    so it is the size of the table to make. A vocabulary never changes.

    >>> fruit = Vocabulary(["fig", "pear", "pear", "fig", "pear", "lime"], min_count=2)
    >>> len(fruit), fruit(["pear", "fig", "lime", None])
    (3, array([1, 2, 0, 0]))
    >>> fruit.decode([2, 0]).tolist()
    ['fig', None]
    """

    def __init__(self, ids: Any, *, min_count: int = 1) -> None:
        min_count = checked_integer("min_count", min_count, 1, 63)
        ids = ids if device_of(ids) is CPU else to_host(ids)
        ids = np.ravel(ids) if isinstance(ids, np.ndarray) and ids.ndim > 2 else ids
        index = _index(read_column("ids", ids).as_ids().values)
        firsts, counts = index.distinct()
        firsts, counts = firsts[counts >= min_count], counts[counts >= min_count]
        known = index.known[firsts[np.lexsort((firsts, -counts))]]
        if isinstance(known, Strings):  # let go of the caller's buffer
            known = Strings.from_offsets(*known.packed(), known.is_text)
        self._index = _index(known)

    def __len__(self) -> int:
        return len(self._index.known) + 1

    def __repr__(self) -> str:
        first = np.asarray(self._index.known[:5]).tolist()
        shown = ["<unknown>", *(repr(id_)[:40] for id_ in first), *["..."] * (len(self) > 6)]
        return f"Vocabulary({len(self):,} rows: {', '.join(shown)})"

    def __call__(self, ids: Any) -> Array:
        """The int64 row of each id, in the shape and on the device of `ids`; 0 if unknown or missing."""
        device = device_of(ids)
        column, shape = read_flat(ids if device is CPU else to_host(ids))
        rows = np.zeros(column.entries, np.int64)
        if len(column.values) and len(self) > 1:
            holds_strings = isinstance(self._index, _StringIndex)
            if isinstance(column.values, Strings) != holds_strings:
                held, given = ("strings", "integers") if holds_strings else ("integers", "strings")
                raise TypeError(f"the vocabulary holds {held}, but got {given}, such as {column.values[0]}")
            rows[slice(None) if column.present is None else column.present] = (
                self._index.find(column.values) + 1
            )
        return device.put(rows.reshape(shape))

    def decode(self, rows: Any) -> np.ndarray:
        """The id of each row, as an array of Python objects, with None for row 0."""
        rows = np.asarray(to_host(rows))
        if rows.size and rows.dtype.kind not in "iu":
            raise TypeError(f"rows must be integers, got {rows.dtype}")
        if (outside := (rows < 0) | (rows >= len(self))).any():
            raise IndexError(f"row {rows[outside][0]} is outside the vocabulary's {len(self)} rows")
        ids = np.full(rows.shape, None, object)
        ids[rows > 0] = np.asarray(self._index.known[rows[rows > 0].astype(np.int64) - 1], object)
        return ids

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one safetensors file. A file already at `path` is replaced whole, or not at all."""
        from safetensors.numpy import save

        known: Any = self._index.known
        if isinstance(known, Strings):
            kind, tensors = (
                "str" if known.is_text else "bytes",
                dict(zip(("data", "offsets"), known.packed())),
            )
        else:
            kind, tensors = "int", {"ids": known}
        content = save(tensors, {"format": _FORMAT, "version": str(_VERSION), "kind": kind})
        with replacing(path) as file:
            file.write(content)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Vocabulary":
        """Read what `save` wrote. Nothing in the file is executed."""
        from safetensors import SafetensorError, safe_open

        open(path, "rb").close()  # for the usual OSError, with the path
        try:
            with safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != _FORMAT:
                    raise ValueError("it holds something else")
                if metadata.get("version") != str(_VERSION):
                    raise ValueError(
                        f"it has format version {metadata.get('version')}, and this release reads "
                        f"version {_VERSION}; upgrade jagged-tbe"
                    )
                index = _index(_read_ids(file, metadata.get("kind")))
            if len(index.distinct()[0]) != len(index.known):
                raise ValueError("it repeats an id")
        except (SafetensorError, ValueError) as error:
            raise ValueError(f"cannot load {path} as a vocabulary: {error}") from None
        vocabulary = cls.__new__(cls)
        vocabulary._index = index
        return vocabulary


def _read_ids(file: Any, kind: str | None) -> Any:
    def tensor(name: str, *dtypes: str) -> np.ndarray:
        view = file.get_slice(name)
        if view.get_dtype() not in dtypes or len(view.get_shape()) != 1:
            raise ValueError(f"its tensor {name!r} has the wrong dtype or shape")
        return np.array(file.get_tensor(name))

    if kind == "int":
        return tensor("ids", "I64", "U64")
    if kind not in ("str", "bytes"):
        raise ValueError(f"its ids are of the unknown kind {kind!r}")
    data, offsets = tensor("data", "U8"), tensor("offsets", "I64")
    if not len(offsets) or offsets[0] != 0 or offsets[-1] != len(data) or (offsets[1:] < offsets[:-1]).any():
        raise ValueError("its offsets do not match its strings")
    return Strings.from_offsets(data, offsets, kind == "str")
