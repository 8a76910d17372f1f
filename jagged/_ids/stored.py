"""An index as tensors, and the checks on what a file holds."""

import codecs
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from jagged._columns.strings import Strings
from jagged._ids.index import Index
from jagged._ids.raw import Ids
from jagged._storage.blocks import BLOCK_BYTES

Read: TypeAlias = Callable[[str], np.ndarray]
Tensors: TypeAlias = dict[str, np.ndarray]

SAMPLE = 32  # rows of a mapped encoder that are checked
ZEROS = "part of an encoder is zeros or damaged, as when a copy of the file was cut short; copy it again"


def vector(read: Read, name: str, *dtypes: type, length: int | None = None) -> np.ndarray:
    """A 1-D tensor of one of these dtypes."""
    array = read(name)
    if array.dtype not in dtypes or array.ndim != 1 or length not in (None, len(array)):
        raise ValueError(f"its tensor {name!r} has the wrong dtype or shape")
    return array


def _is_utf8(text: Strings) -> bool:
    """Whether strings that lie end to end are each whole characters."""
    decoder = codecs.getincrementaldecoder("utf-8")("surrogatepass")
    try:
        for first in range(0, len(text.data), BLOCK_BYTES):
            decoder.decode(text.data[first : first + BLOCK_BYTES].tobytes())
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return not (text.data[text.starts[text.starts < len(text.data)]] >> 6 == 0b10).any()


def require_sound(ids: Ids) -> None:
    """Refuse stored strings that overlap, or are not the text that they claim to be."""
    if isinstance(ids, Strings):
        if (ids.ends < ids.starts).any():
            raise ValueError("its offsets do not match its strings")
        if ids.is_text and not _is_utf8(ids):
            raise ValueError("its text is not valid UTF-8")


def id_tensors(ids: Ids) -> tuple[str, Tensors]:
    """The kind of these ids, which lie end to end, and their tensors."""
    if not isinstance(ids, Strings):
        return "int", {"ids": ids}
    tensors = {"data": ids.data, "offsets": np.append(ids.starts, len(ids.data))}
    # Arrow lets broken text through. As bytes it keeps its rows, and the file will load.
    return "str" if ids.is_text and _is_utf8(ids) else "bytes", tensors


def _passes_spot_check(index: Index) -> bool:
    """Whether ids from the first to the last find their own rows, and the slots do not end in zeros."""
    count = len(index.ids)
    rows = np.linspace(1, count, min(count, SAMPLE)).round().astype(np.int64)
    # Half of all slots are taken, so a sound index ends in 64 free ones once in 10^14 times.
    if count and not index.slots[-64:].any():
        return False
    return np.array_equal(index.find(index.ids[rows - 1]), rows)


def restore_index(kind: object, read: Read, has_slots: bool) -> Index:
    """The index of stored ids. Mapped tensors are used as they lie, after a spot check; others are read."""
    if kind == "int":
        ids: Ids = vector(read, "ids", np.int64, np.uint64)
    elif kind in ("str", "bytes"):
        data, offsets = vector(read, "data", np.uint8), vector(read, "offsets", np.int64)
        if not len(offsets) or offsets[0] != 0 or offsets[-1] != len(data):
            raise ValueError("its offsets do not match its strings")
        ids = Strings(data, offsets[:-1], offsets[1:], kind == "str")
    else:
        raise ValueError(f"its ids are of the unknown kind {kind!r}")
    if has_slots:
        slots = vector(read, "slots", np.int64, length=2 * len(ids) + 1)
        if not slots.flags.writeable:
            index = Index(ids, slots)
            if not _passes_spot_check(index):
                raise ValueError(ZEROS)
            return index
        del slots  # building them again is the check
    require_sound(ids)
    return Index.of(ids)
