"""Numbering the owners of a log's events: 0, 1, 2 and so on, with -1 for a missing or unknown owner."""

import numpy as np

from jagged._columns.column import Column
from jagged._columns.sources import read_column
from jagged._columns.strings import Strings
from jagged._ids.raw import RawIds
from jagged._ids.vocabulary import Vocabulary
from jagged._models.columns import flat

NOBODY = -1
_SPARE_NUMBERS = 1024  # that a range may have beyond the events, however few those are

# Integers that lie close together are numbered by a subtraction, and all other ids by a hash index.
Numbering = range | Vocabulary


def read_owners(data: RawIds, name: str) -> Column:
    if type(data) is np.ndarray and data.ndim == 1 and data.dtype.kind in "iu":
        return Column(name, data)  # the general reader takes longer than a small request should
    return flat(read_column(name, data).as_ids())


def numbering_of(owners: Column) -> Numbering:
    ids = owners.values
    if not len(ids):
        return range(0)
    if not isinstance(ids, Strings):
        lowest = int(ids.min())
        stop = int(ids.max()) + 1
        if lowest >= 0 and stop < 2**63 and stop - lowest <= len(ids) + _SPARE_NUMBERS:
            return range(lowest, stop)
    return Vocabulary(ids)


def count_of(numbering: Numbering) -> int:
    """How many numbers there are. A vocabulary's unknown row is not one."""
    return len(numbering) if isinstance(numbering, range) else len(numbering) - 1


def numbers_of(owners: Column, numbering: Numbering) -> np.ndarray:
    """The number of each owner, as int64."""
    ids = owners.values
    if not len(ids) or not count_of(numbering):
        return np.full(owners.entries, NOBODY)
    holds_integers = isinstance(numbering, range) or numbering._takes_integers()
    if holds_integers == isinstance(ids, Strings):
        held, given = ("integers", "text") if holds_integers else ("text", "integers")
        raise TypeError(
            f"{owners.label} holds {given}, such as {owners.quote(0)}, but the history's owners are {held}; "
            "give the same raw ids that it was built from"
        )
    if isinstance(numbering, range):
        found = np.asarray(ids, np.int64) - numbering.start
        # Read as unsigned, an id below the range lies far above it.
        found = np.where(found.view(np.uint64) < len(numbering), found, NOBODY)
    else:
        found = numbering(ids) - 1
    if owners.present is None:
        return found
    numbers = np.full(owners.entries, NOBODY)
    numbers[owners.present] = found
    return numbers
