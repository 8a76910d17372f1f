"""Marks, which tell rows that an encoder gave from raw integer ids that look just like them.

A key that holds such rows has a `Mark` from each encoder that gave some. A plain function leaves none, so
its rows have an empty tuple. A key that may hold raw ids has no tuple at all.
"""

from collections.abc import Iterable

from jagged._ids.encoder import Mark

Marks = tuple[Mark, ...]


def marks_of_encoder(encoder: object) -> Marks:
    """The marks for the rows that `encoder` gives next."""
    take_mark = None if isinstance(encoder, type) else getattr(encoder, "_mark", None)
    return (take_mark(),) if callable(take_mark) else ()


def joined_marks(parts: Iterable[tuple[str, Marks | None]]) -> dict[str, Marks]:
    """The marks of a batch made of keyed parts. A key counts as encoded only if all its parts do."""
    by_key: dict[str, set[Mark]] = {}
    raw = set()
    for key, marks in parts:
        if marks is None:
            raw.add(key)
        else:
            by_key.setdefault(key, set()).update(marks)
    return {key: _first_and_last(marks) for key, marks in by_key.items() if key not in raw}


def _first_and_last(marks: set[Mark]) -> Marks:
    """An IdMap's marks change with every admission. A table that accepts these accepts all between."""
    by_token: dict[int, list[Mark]] = {}
    for mark in sorted(marks):
        by_token.setdefault(mark[0], []).append(mark)
    return tuple(sorted({own[end] for own in by_token.values() for end in (0, -1)}))
