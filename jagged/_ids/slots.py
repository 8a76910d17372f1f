"""The kernels of the hash index: open addressing with linear probing, for integers and text alike.

A slot is 0 if free, or else holds a row (from 1) below a tag: 31 bits of its id's hash. The tag says where
the probe starts, and spares most comparisons. Slots may come unchecked from a mapped file, so no probe
trusts them. Files hold slots, so this layout is part of their format.
"""

from typing import TypeAlias

import numpy as np

from jagged._ids.hashing import hash_bytes, mix, word_at
from jagged._ids.raw import end_of_id
from jagged.backend.copies import prefetch_byte as prefetch
from jagged.backend.kernels import cpu_kernel, inline, item_kernel

# (is_text, data, starts, ends). Id i is data[starts[i]:ends[i]], or else the integer starts[i].
Keys: TypeAlias = tuple[bool, np.ndarray, np.ndarray, np.ndarray]

GROUP = 32  # ids whose cache misses overlap
_ROW = 2**32 - 1


@inline
def _tag(is_text: bool, data: np.ndarray, start: int, end: int) -> int:
    code = hash_bytes(data, start, end, np.uint64(0)) if is_text else mix(np.uint64(start))
    return int(np.int64(code >> np.uint64(33)))


@inline
def _tag_of(keys: Keys, index: int) -> int:
    is_text, data, starts, ends = keys
    return _tag(is_text, data, starts[index], ends[index])


@inline
def _home(slots: np.ndarray, tag: int) -> int:
    return (int(tag) * len(slots)) >> 31


@inline
def _next(slots: np.ndarray, slot: int) -> int:
    return slot + 1 if slot + 1 < len(slots) else 0


@inline
def _holds(known: Keys, row: int, data: np.ndarray, start: int, end: int) -> bool:
    """Whether `row` is that of the id from `start` to `end`."""
    is_text, known_data, starts, ends = known
    if not 0 < row <= len(starts):
        return False
    if not is_text:
        return starts[row - 1] == start
    low, high = starts[row - 1], ends[row - 1]
    if high - low != end - start or not (
        0 <= low <= high <= len(known_data) and 0 <= start <= end <= len(data)
    ):
        return False
    for offset in range(0, end - start, 8):
        if word_at(known_data, low + offset, high) != word_at(data, start + offset, end):
            return False
    return True


@inline
def _probe(
    slots: np.ndarray, known: Keys, tag: int, data: np.ndarray, start: int, end: int
) -> tuple[int, int]:
    """The slot that holds this id, and its row; or else the free slot where it would go, and 0."""
    slot = _home(slots, tag)
    for _ in range(len(slots)):
        entry = slots[slot]
        if entry == 0:
            break
        if entry >> 32 == tag and _holds(known, entry & _ROW, data, start, end):
            return slot, entry & _ROW
        slot = _next(slots, slot)
    return slot, 0


@inline
def _likely_row(slots: np.ndarray, tag: int) -> int:
    """The first row on the probe with this tag, or 0 if there is none."""
    slot = _home(slots, tag)
    for _ in range(len(slots)):
        if slots[slot] == 0 or slots[slot] >> 32 == tag:
            return slots[slot] & _ROW
        slot = _next(slots, slot)
    return 0


@item_kernel
def find_group(
    group: int, lane: int, lanes: int, slots: np.ndarray, known: Keys, ids: Keys, rows: np.ndarray
) -> None:
    """The row of each id. Each pass asks the cache for what the next one reads."""
    (is_text, data, starts, ends), (_, known_data, known_starts, _) = ids, known
    first, last = group * GROUP, min((group + 1) * GROUP, len(rows))
    for index in range(first, last):
        rows[index] = _tag_of(ids, index)
        prefetch(slots, _home(slots, rows[index]))
    for index in range(first, last):
        rows[index] = _likely_row(slots, rows[index])
        prefetch(known_starts, rows[index] - 1)
    if is_text:
        for index in range(first, last):
            if 0 < rows[index] <= len(known_starts):
                prefetch(known_data, known_starts[rows[index] - 1])
    for index in range(first, last):
        if rows[index] and not _holds(known, rows[index], data, starts[index], ends[index]):
            rows[index] = _probe(slots, known, _tag_of(ids, index), data, starts[index], ends[index])[1]


@cpu_kernel
def find_short_text(slots: np.ndarray, known: Keys, data: np.ndarray, rows: np.ndarray) -> None:
    start = 0
    for index in range(len(rows)):
        end = end_of_id(data, start)
        rows[index] = _probe(slots, known, _tag(True, data, start, end), data, start, end)[1]
        start = end + 1


@cpu_kernel
def find_short_integers(slots: np.ndarray, known: Keys, ids: np.ndarray, rows: np.ndarray) -> None:
    for index in range(len(rows)):
        rows[index] = _probe(slots, known, _tag(False, known[1], ids[index], 0), known[1], ids[index], 0)[1]


@inline
def _look_ahead(slots: np.ndarray, known: Keys, rows: np.ndarray, index: int) -> None:
    """Ask the cache for the id of a later row, and for the slot of one half as far."""
    if index + GROUP < len(rows):
        prefetch(known[2], rows[index + GROUP] - 1)
        prefetch(slots, _home(slots, _tag_of(known, rows[index + GROUP // 2] - 1)))


@cpu_kernel
def link(slots: np.ndarray, known: Keys, rows: np.ndarray) -> None:
    """Give each row a slot. A row whose id has one already is replaced, in `rows`, by that id's row."""
    _, data, starts, ends = known
    for index in range(len(rows)):
        _look_ahead(slots, known, rows, index)
        row = rows[index]
        tag = _tag_of(known, row - 1)
        slot, earlier = _probe(slots, known, tag, data, starts[row - 1], ends[row - 1])
        if earlier:
            rows[index] = earlier
        else:
            slots[slot] = tag << 32 | int(row)


@cpu_kernel
def unlink(slots: np.ndarray, known: Keys, rows: np.ndarray) -> None:
    """Free the slot of each row that has one. Later entries move back, so deletions leave no trace."""
    _, data, starts, ends = known
    for index in range(len(rows)):
        _look_ahead(slots, known, rows, index)
        row = rows[index]
        gap, found = _probe(slots, known, _tag_of(known, row - 1), data, starts[row - 1], ends[row - 1])
        if found != row:
            continue
        slot = _next(slots, gap)
        while slots[slot] != 0:
            home = _home(slots, slots[slot] >> 32)
            # An entry moves if its probe passes the gap.
            if not (gap < home <= slot or home <= slot < gap or slot < gap < home):
                slots[gap], gap = slots[slot], slot
            slot = _next(slots, slot)
        slots[gap] = 0


@cpu_kernel
def tally(places: np.ndarray, firsts: np.ndarray, counts: np.ndarray) -> None:
    """From the row of each id's first copy, as `link` leaves them, to the number of its distinct id."""
    distinct = 0
    for index in range(len(places)):
        if places[index] == index + 1:
            firsts[distinct], places[index] = index, distinct
            distinct += 1
        else:
            places[index] = places[places[index] - 1]
        counts[places[index]] += 1
