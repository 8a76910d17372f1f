"""The wording that all readers share. However large the data, a message stays short."""

from collections.abc import Collection, Mapping
from itertools import islice
from typing import TypeVar

from jagged.backend.dtypes import MAX_BATCH

Item = TypeVar("Item")


def brief(value: object) -> str:
    """A repr of bounded length, with control characters spelled out."""
    text = repr(value)
    text = text if len(text) <= 100 else f"{text[:97]}..."
    return text if text.isprintable() else repr(text)[1:-1]


def listed(values: Collection[object]) -> str:
    more = f", and {len(values) - 10:,} more" if len(values) > 10 else ""
    return f"[{', '.join(map(brief, islice(values, 10)))}{more}]"


def look_up(key: str, by_key: Mapping[str, Item]) -> Item:
    if key not in by_key:
        raise KeyError(f"no key {key!r}; the keys are {listed(by_key)}")
    return by_key[key]


def too_deep(label: str) -> TypeError:
    return TypeError(
        f"{label} holds lists of lists; a sample takes one id or a flat list of ids, so flatten them"
    )


def not_ids(label: str, value: object) -> TypeError:
    return TypeError(
        f"{label} holds {type(value).__name__} objects, such as {brief(value)}, not numbers or strings; "
        "convert it to integers or text, give it a function in `encoders`, or leave it out"
    )


def check_limit(label: str, count: int, what: str = "ids") -> None:
    """Refuse a batch that would have `count` ids or bags, if that is too many."""
    if count > MAX_BATCH:
        raise ValueError(
            f"{label} would take the batch to {count:,} {what}, past the limit of {MAX_BATCH:,}; "
            "convert the data in parts"
        )
