"""The wording that all readers share. However large the data, a message stays short."""

from collections.abc import Collection, Iterable
from itertools import islice

from jagged.backend.caller import warn
from jagged.backend.dtypes import MAX_BATCH

Doubt = tuple[str, str | None]  # a column's label, and what looks wrong with it, if anything


def brief(value: object) -> str:
    """A repr of bounded length, with control characters spelled out."""
    text = repr(value)
    text = text if len(text) <= 100 else f"{text[:97]}..."
    return text if text.isprintable() else repr(text)[1:-1]


def listed(values: Collection[object]) -> str:
    more = f", and {len(values) - 10:,} more" if len(values) > 10 else ""
    return f"[{', '.join(map(brief, islice(values, 10)))}{more}]"


def too_deep(label: str) -> TypeError:
    return TypeError(
        f"{label} holds lists of lists; a sample takes one id or a flat list of ids, so flatten them"
    )


def not_ids(label: str, value: object) -> TypeError:
    return TypeError(
        f"{label} holds {type(value).__name__} objects, such as {brief(value)}, not numbers or strings; "
        "convert it to integers or text, give it a function in `encoders`, or leave it out"
    )


def check_room(label: str, count: int, room: int = MAX_BATCH, what: str = "ids") -> None:
    """Refuse `count` more of something where a batch has only `room` left."""
    if count > room:
        raise ValueError(
            f"{label} would take the batch to {MAX_BATCH - room + count:,} {what}, past the limit of "
            f"{MAX_BATCH:,}; convert the data in parts"
        )


def tell(doubts: Iterable[Doubt]) -> None:
    """One warning for each kind of doubt. None quotes a cell, so Python shows it once for a whole stream."""
    labels: dict[str, dict[str, None]] = {}
    for label, doubt in doubts:
        if doubt:
            labels.setdefault(doubt, {})[label] = None
    for doubt, (first, *others) in labels.items():
        more = f", and {len(others) - 5:,} more" if len(others) > 5 else ""
        also = f". The same goes for {', '.join(others[:5])}{more}" if others else ""
        warn(f"{first} {doubt}{also}", UserWarning)
