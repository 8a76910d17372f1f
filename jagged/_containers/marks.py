"""Marks, which tell rows that an encoder gave from raw integer ids that look just like them.

A mark is `(token, clock, admitted, signature)`. The token names the encoder. The clock and `admitted` count
the ids that an IdMap had evicted and taken in before the lookup, so a table can tell whether a row has
changed owner since, or whether only a copy of its map knows the ids. The signature tells whether another
encoder, such as one from a file, numbers ids in the same way.
"""

from collections.abc import Iterable

from jagged._ids.encoder import Mark as Mark

FUNCTION_MARK = (0, 0, 0, b"")  # nothing is known of a plain function
_MIXED_MARK = (-1, 0, 0, b"several encoders")


def signatures_agree(first: bytes, second: bytes) -> bool:
    """A vocabulary's signature grows with it, so that of a smaller one may be the start of another's."""
    return first.startswith(second) or second.startswith(first)


def mark_of_encoder(encoder: object) -> Mark:
    """The mark for the rows that `encoder` gives next."""
    take_mark = None if isinstance(encoder, type) else getattr(encoder, "_mark", None)
    return take_mark() if callable(take_mark) else FUNCTION_MARK


def joined_marks(parts: Iterable[tuple[str, Mark | None]]) -> dict[str, Mark]:
    """The marks of a batch made of keyed parts. A key has one only if all its parts have."""
    by_key: dict[str, list[Mark | None]] = {}
    for key, mark in parts:
        by_key.setdefault(key, []).append(mark)
    joined = {}
    for key, marks in by_key.items():
        if None not in marks:
            joined[key] = _joined([mark for mark in marks if mark and mark != FUNCTION_MARK])
    return joined


def _joined(marks: list[Mark]) -> Mark:
    """The oldest mark, but with the most that any of the encoders knew."""
    if not marks:
        return FUNCTION_MARK
    tokens, clocks, admitted, signatures = zip(*marks)
    longest = max(signatures, key=len)
    if not all(map(longest.startswith, signatures)):
        return _MIXED_MARK
    return tokens[clocks.index(min(clocks))], min(clocks), max(admitted), longest
