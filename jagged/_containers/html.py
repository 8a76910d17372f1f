"""Notebook displays: bounded in size, and reading from a device only what they show.

Text keeps the page's colour and every fill is translucent, so any theme suits them. Styles are
inline, and a viewer that strips them is left with a plain table.
"""

from collections.abc import Iterable, Sequence
from html import escape
from itertools import accumulate, pairwise

from jagged._containers.printing import fault_text, printable
from jagged._ops.layout import Arrays, offsets_of
from jagged.backend.devices import device_of, to_host
from jagged.backend.dtypes import Array

# The most that is shown.
_KEYS = 12
_SAMPLES = 8
_VALUES = 6  # of a bag
_COLUMNS = 4  # of a row
_NAME = 40  # characters

# In hex, since JupyterLab strips `hsl()` from a notebook that its reader has not yet run.
_COLOURS = ("#478cd1", "#d18c47", "#47d175", "#ba47d1", "#d14747", "#47d1d1")
_CELL = "padding:3px 6px;text-align:left"
MORE = "&hellip;"


def name(text: str) -> str:
    """A user's string, cut short and made safe."""
    shown = escape(printable(text[:_NAME], 2 * _NAME)).replace("$", "<span>$</span>")
    return shown + (MORE if len(text) > _NAME else "")


def faint(html: str) -> str:
    return f'<span style="opacity:.7">{html}</span>'


def box(html: str, colour: int) -> str:
    rgb = _COLOURS[colour % len(_COLOURS)]
    return (
        '<span style="display:inline-block;padding:0 5px;border-radius:4px;font-family:monospace;'
        f'border:1px solid {rgb};background:{rgb}2e">{html}</span>'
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


def _number(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def _items(array: Array) -> list[str]:
    """Each number of a 1-D array, or the start of each row of a 2-D one."""
    if array.ndim == 1:
        return [_number(value) for value in to_host(array).tolist()]
    rest = f" {MORE}" if array.shape[1] > _COLUMNS else ""
    return [" ".join(map(_number, row)) + rest for row in to_host(array[:, :_COLUMNS]).tolist()]


def _bag(arrays: Arrays, start: int, end: int, colour: int) -> str:
    if start == end:
        return faint("&empty;")
    shown = slice(start, min(end, start + _VALUES))
    items = _items(arrays.values[shown])
    if arrays.weights is not None:
        items = [item + faint(f"&times;{w}") for item, w in zip(items, _items(arrays.weights[shown]))]
    if end > shown.stop:
        items.append(faint(f"+{end - shown.stop:,}"))
    return box((" " if arrays.values.ndim == 1 else "<br>").join(items), colour)


def _bag_cells(arrays: Arrays, first: int, number: int, colour: int) -> list[str]:
    offsets = to_host(offsets_of(arrays)[first : first + min(number, _SAMPLES) + 1]).tolist()
    cells = [_bag(arrays, start, end, colour) for start, end in pairwise(offsets)]
    return cells + [MORE] * (number > _SAMPLES)


def _numbered(number: int) -> list[str]:
    return [*map(str, range(min(number, _SAMPLES)))] + [MORE] * (number > _SAMPLES)


def _about_values(arrays: Arrays) -> list[str]:
    weighted = [] if arrays.weights is None else ["weighted"]
    return [count(len(arrays.values), f"{arrays.values.dtype.name} value"), *weighted, arrays.device.name]


def _fault(title: str, arrays: Arrays) -> str | None:
    text = fault_text(title, arrays.fault)
    return text and f"<pre>{escape(text)}</pre>"


def jagged_tensor(arrays: Arrays) -> str:
    if fault := _fault("JaggedTensor", arrays):
        return fault
    facts = [count(arrays.num_bags, "bag"), *_about_values(arrays)]
    return table(
        "JaggedTensor", facts, _numbered(arrays.num_bags), [_bag_cells(arrays, 0, arrays.num_bags, 0)]
    )


def keyed_jagged_tensor(
    keys: tuple[str, ...],
    strides: tuple[int, ...],
    samples: int,
    arrays: Arrays,
    variable: bool,
    inverse: Array | None,
) -> str:
    if fault := _fault("KeyedJaggedTensor", arrays):
        return fault
    rows = [
        [name(key), *_bag_cells(arrays, first, stride, k)]
        for k, (key, first, stride) in enumerate(zip(keys[:_KEYS], accumulate(strides, initial=0), strides))
    ]
    if len(keys) > _KEYS:
        rows.append([faint(f"+{len(keys) - _KEYS:,} more")])
    facts = [count(len(keys), "key"), count(samples, "sample"), *_about_values(arrays)]
    if inverse is not None:
        facts.append("stored bags, before inverse_indices")
    head = ["bag" if variable else "sample", *_numbered(max(strides, default=0))]
    return table("KeyedJaggedTensor", facts, head, rows)


def keyed_tensor(keys: Sequence[str], offsets: Sequence[int], values: Array) -> str:
    spans = list(pairwise(offsets[: _KEYS + 1]))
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
    return table("KeyedTensor", [*facts, device_of(values).name], head, rows)
