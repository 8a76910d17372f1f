"""A small request: a dict of a few short Python lists, where NumPy's cost per call is all the cost."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from jagged._columns.frames import ColumnData
from jagged._columns.text import is_beyond_doubt
from jagged._containers.convert.encoding import Encoders
from jagged._ids.encoder import Encoder

_SHORT = 256


def from_short_lists(
    named: Sequence[tuple[str, ColumnData]], encoders: Encoders | None
) -> dict[str, object] | None:
    """The arguments of a batch, or None if anything is out of the ordinary, for the readers to judge."""
    encoders = {} if encoders is None else encoders
    frame = dict(named)
    if not frame or type(encoders) is not dict or not encoders.keys() <= frame.keys():
        return None
    values: list[int] = []
    lengths: list[int] = []
    for key, cells in named:
        if type(key) is not str or type(cells) is not list or not len(cells) == len(named[0][1]) <= _SHORT:
            return None
        ids, kinds = cells, set(map(type, cells))
        if kinds == {list}:
            sizes = list(map(len, cells))
            if sum(sizes) > _SHORT:
                return None
            ids = list(chain.from_iterable(cells))
            kinds = set(map(type, ids))
            lengths += sizes
        else:
            lengths += [1] * len(cells)
        if not (kinds <= {int} or (kinds == {str} and key in encoders and is_beyond_doubt(ids))):
            return None
        if key in encoders:
            # Ours take lists, and change nothing, so the readers may call them again.
            if type(encoders[key]).__call__ is not Encoder.__call__:
                return None
            try:
                ids = np.asarray(encoders[key](ids)).tolist()
            except (TypeError, OverflowError):
                return None
        values += ids
    try:
        return {
            "keys": list(frame),
            "values": np.array(values, np.int64),
            "lengths": np.array(lengths, np.int64),
        }
    except OverflowError:
        return None
