"""Marks, which tell rows that an encoder gave from raw integer ids that look just like them.

A mark is `(token, clock)`. The token names the encoder. The clock is the number of ids that an IdMap had
evicted before the lookup, so a table can tell whether a row has changed owner since.
"""

from collections.abc import Iterable

Mark = tuple[int, int]

FUNCTION_MARK = (0, 0)  # a plain function has no token, and evicts nothing


def mark_of_encoder(encoder: object) -> Mark:
    """The mark for the rows that `encoder` gives next."""
    take_mark = getattr(encoder, "_mark", None)
    return take_mark() if callable(take_mark) else FUNCTION_MARK


def joined_marks(parts: Iterable[tuple[str, Mark | None]]) -> dict[str, Mark]:
    """The marks of a batch made of keyed parts. A key keeps its oldest mark, if all its parts have one."""
    marks: dict[str, Mark] = {}
    unmarked = set()
    for key, mark in parts:
        if mark is None:
            unmarked.add(key)
        elif marks.get(key, FUNCTION_MARK) == FUNCTION_MARK:
            marks[key] = mark
        elif mark != FUNCTION_MARK and mark[1] < marks[key][1]:
            marks[key] = mark
    return {key: mark for key, mark in marks.items() if key not in unmarked}
