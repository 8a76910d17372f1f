"""Reprs that show data, within a size limit."""

from collections.abc import Callable
from itertools import accumulate

from jagged._columns.messages import brief
from jagged._ops import faults
from jagged._ops.layout import Arrays, offsets_of
from jagged.backend.devices import to_host
from jagged.backend.dtypes import Array

_EDGE = 3  # items shown at each end of a long list
_LONGEST = 60  # characters of a user's string


def printable(text: str, most: int = _LONGEST) -> str:
    """A user's string, cut to `most` characters, with control characters spelt out as in a literal."""
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: most + 1])
    return shown if len(shown) <= most else f"{shown[:most]}..."


def abridged(count: int, show: Callable[[int], str], edge: int = _EDGE) -> list[str]:
    """`show(i)` for all items, or for those at both ends."""
    if count <= 2 * edge + 2:
        return [show(i) for i in range(count)]
    return [*map(show, range(edge)), "...", *map(show, range(count - edge, count))]


def _nested(array: Array, edge: int) -> str:
    if not array.ndim:
        return str(array)
    return f"[{', '.join(abridged(len(array), lambda i: _nested(array[i], edge), edge))}]"


def _bags_text(array: Array, offsets: Array, edge: int = _EDGE) -> str:
    """The bags that `offsets` cuts from `array`. Only those shown are read from a device."""

    def bag(i: int) -> str:
        start, end = to_host(offsets[i : i + 2]).tolist()
        return _nested(to_host(array[start:end]), edge)

    return f"[{', '.join(abridged(len(offsets) - 1, bag, edge))}]"


def fault_text(name: str, fault: Array | None) -> str | None:
    """What to print in place of data that its flag marks as wrong. A repr should not raise."""
    if fault is not None and (code := int(to_host(fault)[0])):
        return f"{name}(<invalid: {faults.error_of(code)}>)"
    return None


def jagged_tensor(arrays: Arrays) -> str:
    if text := fault_text("JaggedTensor", arrays.fault):
        return text
    offsets = offsets_of(arrays)
    summary = f"dtype={arrays.values.dtype}, device={arrays.device.name!r}"
    weighted = "" if arrays.weights is None else f", weights={_bags_text(arrays.weights, offsets)}"
    return f"JaggedTensor({_bags_text(arrays.values, offsets)}{weighted}, {summary})"


def keyed_jagged_tensor(
    keys: tuple[str, ...], strides: tuple[int, ...], samples: int, arrays: Arrays, variable: bool
) -> str:
    if text := fault_text("KeyedJaggedTensor", arrays.fault):
        return text
    edge = _EDGE if arrays.values.ndim == 1 else 1  # rows add a fourth level of nesting
    first_bags = [0, *accumulate(strides)]

    def line(k: int) -> str:
        offsets = offsets_of(arrays)[first_bags[k] : first_bags[k + 1] + 1]
        weighted = "" if arrays.weights is None else f" weights={_bags_text(arrays.weights, offsets, edge)},"
        return f"    {brief(keys[k])}: {_bags_text(arrays.values, offsets, edge)},{weighted}"

    summary = f"stride={samples}, dtype={arrays.values.dtype}, device={arrays.device.name!r}"
    if variable:
        shown = abridged(len(keys), lambda k: str(strides[k]))
        summary += f", stride_per_key=[{', '.join(shown)}]"
    return "\n".join(["KeyedJaggedTensor({", *abridged(len(keys), line, 6), f"}}, {summary})"])
