"""The kernels of the hash index: open addressing with linear probing, on the 64-bit keys of ids.

A slot is 0 if free, or else holds a row (from 1) below a tag: 31 bits of its id's hash. The tag says where
the probe starts, and spares most comparisons. Slots may come unchecked from a mapped file, so no lookup
trusts them. Files hold slots, so this layout is part of their format.

All run on the CPU (both decorators stand for `numba.njit`). In `find_integers` and `find_text` a thread owns
a group of ids; the others use one thread.
"""

import numpy as np
from numpy import ndarray

from jagged._ids.hashing import GROUP, claim_group, mix, text_key, word_at
from jagged._ids.raw import Text, end_of_id
from jagged.backend.copies import prefetch_byte as prefetch
from jagged.backend.kernels import cpu_kernel, inline, threaded_kernel

_ROW = 2**32 - 1
_AHEAD = 16  # ids between a prefetch and its use


@inline
def _tag_and_home(key: int | np.integer, num_slots: int) -> tuple[np.int64, int]:
    """A key's tag, and the slot at which its probe starts."""
    tag = np.int64(mix(np.uint64(key)) >> np.uint64(33))
    return tag, (tag * num_slots) >> 31  # type: ignore[return-value]


@inline
def _candidate(slots: ndarray, tag: np.int64, probes: int, num_ids: int) -> tuple[int, int]:
    """The next row that has this tag, or 0, after `probes` slots of its probe; and the new count of those."""
    slot = ((tag * len(slots)) >> 31) + probes
    while probes < len(slots):
        entry = slots[np.uint64(slot if slot < len(slots) else slot - len(slots))]
        slot += 1
        probes += 1
        if min(entry, (entry >> 32) ^ tag) == 0:  # free, or with this tag; one test is easier to predict
            return min(entry & _ROW, num_ids), probes
    return 0, probes


@inline
def _spells(text: Text, index: int | np.int64, data: ndarray, start: int, end: int) -> bool:
    """Whether string `index` of `text` is `data[start:end]`."""
    our_data, starts, ends = text
    our_start = starts[index]
    our_end = ends[index]
    if our_end - our_start != end - start or (our_start | start) < 0:
        return False
    if our_end > len(our_data) or end > len(data):
        return False
    while start < end and word_at(our_data, our_start, our_end) == word_at(data, start, end):
        our_start += 8
        start += 8
    return start >= end


@cpu_kernel
def find_short_integers(slots: ndarray, known: ndarray, ids: ndarray, rows: ndarray) -> None:
    """The row of each id, or 0. This is the plain form of every lookup below."""
    for index in range(len(rows)):
        tag = _tag_and_home(ids[index], len(slots))[0]
        row, probes = _candidate(slots, tag, 0, len(known))
        while row and known[row - 1] != ids[index]:
            row, probes = _candidate(slots, tag, probes, len(known))
        rows[index] = row


@cpu_kernel
def find_short_text(slots: ndarray, known: Text, data: ndarray, rows: ndarray) -> None:
    end = -1
    for index in range(len(rows)):
        start = end + 1
        end = end_of_id(data, start)
        tag = _tag_and_home(np.int64(text_key(data, start, end, 0)), len(slots))[0]
        row, probes = _candidate(slots, tag, 0, len(known[1]))
        while row and not _spells(known, row - 1, data, start, end):
            row, probes = _candidate(slots, tag, probes, len(known[1]))
        rows[index] = row if start < end else 0  # "" is missing


@threaded_kernel
def find_integers(
    thread: int, threads: int, claims: ndarray, slots: ndarray, known: ndarray, ids: ndarray, rows: ndarray
) -> None:
    """Look up many ids in passes over a group. Each pass asks the cache for what the next one reads."""
    while claims[0] * GROUP < len(rows):
        group = claim_group(claims, len(rows))
        for index in group:
            rows[index], home = _tag_and_home(ids[index], len(slots))
            prefetch(slots, home)
        for index in group:
            rows[index] = _candidate(slots, rows[index], 0, len(known))[0]
            prefetch(known, rows[index] - 1)
        wrong = 0
        for index in group:
            wrong += (rows[index] != 0) & (known[rows[index] - 1] != ids[index])
        if not wrong:  # nearly always, since ids seldom share a tag
            continue
        for index in group:
            probes = 0
            while rows[index] and known[rows[index] - 1] != ids[index]:
                tag = _tag_and_home(ids[index], len(slots))[0]
                rows[index], probes = _candidate(slots, tag, probes, len(known))


@threaded_kernel
def find_text(
    thread: int,
    threads: int,
    claims: ndarray,
    slots: ndarray,
    known: Text,
    text: Text,
    tags: ndarray,
    rows: ndarray,
) -> None:
    """As `find_integers`, with one more pass, since a row's text lies one more step away."""
    known_data, known_starts, known_ends = known
    data, starts, ends = text
    while claims[0] * GROUP < len(rows):
        group = claim_group(claims, len(rows))
        for index in group:
            key = np.int64(text_key(data, starts[index], ends[index], 0))
            tags[index], home = _tag_and_home(key, len(slots))
            prefetch(slots, home)
        for index in group:
            rows[index] = _candidate(slots, tags[index], 0, len(known_starts))[0]
            prefetch(known_starts, rows[index] - 1)
            prefetch(known_ends, rows[index] - 1)
        for index in group:
            prefetch(known_data, known_starts[rows[index] - 1])
        for index in group:
            probes = 0
            while rows[index] and not _spells(known, rows[index] - 1, data, starts[index], ends[index]):
                rows[index], probes = _candidate(slots, tags[index], probes, len(known_starts))


@cpu_kernel
def count_copies(slots: ndarray, keys: ndarray, first_copy: ndarray, counts: ndarray) -> None:
    """Give each key a slot where it first appears, as row `index + 1`, and count its copies there."""
    for index in range(len(keys)):
        if index + _AHEAD < len(keys):
            prefetch(slots, _tag_and_home(keys[index + _AHEAD], len(slots))[1])
        tag, slot = _tag_and_home(keys[index], len(slots))
        while slots[slot] and (slots[slot] >> 32 != tag or keys[(slots[slot] & _ROW) - 1] != keys[index]):
            slot = slot + 1 if slot + 1 < len(slots) else 0
        if not slots[slot]:
            slots[slot] = tag << 32 | index + 1
        first_copy[index] = (slots[slot] & _ROW) - 1
        counts[first_copy[index]] += 1


@cpu_kernel
def are_copies(text: Text, first_copy: ndarray) -> bool:
    """Whether each string equals its first copy, which `count_copies` found by the keys alone."""
    data, starts, ends = text
    for index in range(len(first_copy)):
        first = np.int64(first_copy[index])
        if first != index and not _spells(text, first, data, starts[index], ends[index]):
            return False
    return True


@cpu_kernel
def link(slots: ndarray, keys: ndarray, rows: ndarray) -> None:
    """Give a slot to each row, whose id has none yet."""
    for index in range(len(rows)):
        if index + _AHEAD < len(keys):
            prefetch(slots, _tag_and_home(keys[index + _AHEAD], len(slots))[1])
        tag, slot = _tag_and_home(keys[index], len(slots))
        while slots[slot]:
            slot = slot + 1 if slot + 1 < len(slots) else 0
        slots[slot] = tag << 32 | rows[index]


@cpu_kernel
def unlink(slots: ndarray, keys: ndarray, rows: ndarray) -> None:
    """Free the slot of each row that has one. Later entries move back, so deletions leave no trace."""
    for index in range(len(rows)):
        if index + _AHEAD < len(keys):
            prefetch(slots, _tag_and_home(keys[index + _AHEAD], len(slots))[1])
        gap = _tag_and_home(keys[index], len(slots))[1]
        while slots[gap] and slots[gap] & _ROW != rows[index]:
            gap = gap + 1 if gap + 1 < len(slots) else 0
        slot = gap
        while True:
            slot = slot + 1 if slot + 1 < len(slots) else 0
            entry = slots[np.uint64(slot)]
            if entry == 0:
                break
            home = ((entry >> 32) * len(slots)) >> 31
            # An entry moves if its probe passes the gap. Unsigned distances allow for wrapping around.
            if np.uint64(slot - home) >= np.uint64(slot - gap):
                slots[gap] = entry
                gap = slot
        slots[gap] = 0
