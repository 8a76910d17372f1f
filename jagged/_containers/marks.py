"""Marks, which tell rows that an encoder gave from raw integer ids that look just like them.

A mark is `(token, clock)`. The token names the encoder. The clock is the number of ids that an IdMap had
evicted before the lookup, so a table can tell whether a row has changed owner since.
"""

from collections.abc import Iterable

Mark = tuple[int, int]

FUNCTION_MARK = (0, 0)  # a plain function has no token, and evicts nothing


def mark_of_encoder(encoder: object) -> Mark:
    """The mark for the rows that `encoder` gives next."""
    take_mark = None if isinstance(encoder, type) else getattr(encoder, "_mark", None)
    return take_mark() if callable(take_mark) else FUNCTION_MARK


def joined_marks(parts: Iterable[tuple[str, Mark | None]]) -> dict[str, Mark]:
    """The marks of a batch made of keyed parts. A key keeps its oldest mark, if all its parts have one."""
    by_key: dict[str, list[Mark | None]] = {}
    for key, mark in parts:
        by_key.setdefault(key, []).append(mark)
    joined = {}
    for key, marks in by_key.items():
        if None not in marks:
            with_clocks = [mark for mark in marks if mark and mark != FUNCTION_MARK]
            joined[key] = min(with_clocks, key=lambda mark: mark[1], default=FUNCTION_MARK)
    return joined
