"""Notebook displays: bounded in size, and reading from a device only what they show.

Text keeps the page's colour and every fill is translucent, so any theme suits them. Styles are
inline, and a viewer that strips them is left with a plain table.
"""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import pairwise
from typing import Any

from jagged._containers.printing import fault_text
from jagged.backend.devices import to_host
from jagged.backend.dtypes import Array

_KEYS, _SAMPLES, _VALUES, _COLUMNS, _NAME = 12, 8, 6, 4, 40  # the most that is shown
_HUES = (210, 30, 140, 290, 0, 180)
_CELL = "padding:3px 6px;text-align:left"
MORE = "&hellip;"


def name(text: str) -> str:
    """A user's string, cut short and made safe."""
    return escape(text[:_NAME]).replace("$", "<span>$</span>") + (MORE if len(text) > _NAME else "")


def faint(html: str) -> str:
    return f'<span style="opacity:.7">{html}</span>'


def box(html: str, colour: int) -> str:
    hue = _HUES[colour % len(_HUES)]
    return (
        '<span style="display:inline-block;padding:0 5px;border-radius:4px;font-family:monospace;'
        f'border:1px solid hsl({hue},60%,55%);background:hsla({hue},70%,55%,.18)">{html}</span>'
    )


def table(title: str, facts: Iterable[str], head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """A titled table. All arguments are HTML."""

    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="{_CELL}">{cell}</{tag}>' for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in rows)
    return (
        f'<div style="overflow-x:auto"><b>{title}</b> {faint(" &middot; ".join(facts))}'
        '<table style="border-collapse:collapse;table-layout:auto;margin:4px 0;color:inherit">'
        f"<thead>{line('th', head)}</thead><tbody>{body}</tbody></table></div>"
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _number(value: Any) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _items(array: Array) -> list[str]:
    """Each number of a 1-D array, or the start of each row of a 2-D one."""
    if array.ndim == 1:
        return [_number(value) for value in to_host(array).tolist()]
    rest = f" {MORE}" if array.shape[1] > _COLUMNS else ""
    return [" ".join(map(_number, row)) + rest for row in to_host(array[:, :_COLUMNS]).tolist()]


def _bag(bags: Any, start: int, end: int, colour: int) -> str:
    if start == end:
        return faint("&empty;")
    shown = slice(start, min(end, start + _VALUES))
    items = _items(bags._values[shown])
    if bags._weights is not None:
        items = [item + faint(f"&times;{w}") for item, w in zip(items, _items(bags._weights[shown]))]
    if end > shown.stop:
        items.append(faint(f"+{end - shown.stop:,}"))
    return box((" " if bags._values.ndim == 1 else "<br>").join(items), colour)


def _bag_cells(bags: Any, first: int, number: int, colour: int) -> list[str]:
    offsets = to_host(bags.offsets()[first : first + min(number, _SAMPLES) + 1]).tolist()
    cells = [_bag(bags, start, end, colour) for start, end in pairwise(offsets)]
    return cells + [MORE] * (number > _SAMPLES)


def _numbered(number: int) -> list[str]:
    return [*map(str, range(min(number, _SAMPLES)))] + [MORE] * (number > _SAMPLES)


def _about_values(bags: Any) -> list[str]:
    weighted = [] if bags._weights is None else ["weighted"]
    return [count(len(bags._values), f"{bags._values.dtype.name} value"), *weighted, bags.device()]


def _fault(bags: Any) -> str | None:
    text = fault_text(type(bags).__name__, bags._fault, bags._raise_fault)
    return text and f"<pre>{escape(text)}</pre>"


def jagged_tensor(bags: Any) -> str:
    if fault := _fault(bags):
        return fault
    number = len(bags.offsets()) - 1
    facts = [count(number, "bag"), *_about_values(bags)]
    return table("JaggedTensor", facts, _numbered(number), [_bag_cells(bags, 0, number, 0)])


def keyed_jagged_tensor(batch: Any) -> str:
    if fault := _fault(batch):
        return fault
    keys, strides = batch._keys, batch._strides
    rows = [
        [name(key), *_bag_cells(batch, first, stride, k)]
        for k, (key, first, stride) in enumerate(zip(keys[:_KEYS], batch._key_bags(), strides))
    ]
    if len(keys) > _KEYS:
        rows.append([faint(f"+{len(keys) - _KEYS:,} more")])
    facts = [count(len(keys), "key"), count(batch.stride(), "sample"), *_about_values(batch)]
    if batch._inverse_indices is not None:
        facts.append("stored bags, before inverse_indices")
    head = ["bag" if batch.variable_stride_per_key() else "sample", *_numbered(max(strides, default=0))]
    return table("KeyedJaggedTensor", facts, head, rows)


def keyed_tensor(tensor: Any) -> str:
    keys, values = tensor._keys, tensor._values
    spans = list(pairwise(tensor.offset_per_key()[: _KEYS + 1]))
    head = ["sample", *(f"{name(key)} {faint(f'({end - start})')}" for key, (start, end) in zip(keys, spans))]
    if len(keys) > _KEYS:
        head.append(faint(f"+{len(keys) - _KEYS:,} more"))
    blocks = [_items(values[:_SAMPLES, start:end]) for start, end in spans]
    rows = [
        [str(sample), *(box(block[sample], k) for k, block in enumerate(blocks))]
        for sample in range(min(len(values), _SAMPLES))
    ]
    if len(values) > _SAMPLES:
        rows.append([MORE])
    facts = [count(len(values), "sample"), count(values.shape[1], "column"), values.dtype.name]
    return table("KeyedTensor", [*facts, tensor.device()], head, rows)
