"""Which bags belong to which key, as a frozen record."""

from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar

from jagged._arguments import read_only
from jagged._columns.messages import brief, listed
from jagged._containers.state import State, derived
from jagged._ops.inverse import take_rows
from jagged.backend.dtypes import Array

Item = TypeVar("Item")
# What pickles call the fields.
_SAVED = "_keys _strides _keyless_stride _variable _offset_per_key _inverse_indices _expanded_per_key".split()  # noqa: SIM905


class _Fields(NamedTuple):
    keys: tuple[str, ...]
    strides: tuple[int, ...]  # stored bags per key
    samples: int
    variable: bool = False  # whether keys may store other than one bag per sample
    starts: tuple[int, ...] | None = None  # each key's first value, and the total; None until known
    inverse: Array | None = None  # (keys, samples): the bag, within its key, that a sample uses
    expanded: tuple[int, ...] | None = None  # values per key with `inverse` applied; None until known


class KeyLayout(_Fields):
    """All that a KeyedJaggedTensor knows of its keys. Learning more replaces the record."""

    @derived
    def firsts(self) -> tuple[int, ...]:
        """The first bag of each key, and the total."""
        return 0, *accumulate(self.strides)

    @derived
    def positions(self) -> dict[str, int]:
        """Where each key is. The last of repeated keys wins."""
        return {key: k for k, key in enumerate(self.keys)}

    def sizes(self) -> list[int] | None:
        """The stored values of each key, if known."""
        return None if self.starts is None else [end - start for start, end in pairwise(self.starts)]

    def common_samples(self, purpose: str) -> int:
        """`samples`, for a call that needs to know which bags make up a sample."""
        if self.variable and self.inverse is None and len(set(self.strides)) > 1:
            k = next(k for k, stride in enumerate(self.strides) if stride != self.strides[0])
            sizes = f"{brief(self.keys[0])}: {self.strides[0]}, {brief(self.keys[k])}: {self.strides[k]}"
            raise ValueError(f"{purpose} needs one batch size for all keys, or inverse_indices; got {sizes}")
        return self.samples

    def describe(self, bag: int) -> str:
        k = bisect(self.firsts, bag) - 1
        return f"key {self.keys[k]!r}, sample {bag - self.firsts[k]}"

    def pick(self, rows: Sequence[int]) -> "KeyLayout":
        """The layout of the keys at `rows`, with all that is known of them."""
        keys, strides, samples, variable, starts, inverse, expanded = self
        strides = tuple([strides[k] for k in rows])
        return KeyLayout(
            tuple([keys[k] for k in rows]),
            strides,
            max(strides, default=samples) if inverse is None else samples,
            variable,
            starts and (0, *accumulate([starts[k + 1] - starts[k] for k in rows])),
            None if inverse is None else read_only(take_rows(inverse, rows)),
            expanded and tuple([expanded[k] for k in rows]),
        )

    def uniform(self, samples: int, starts: tuple[int, ...] | None = None) -> "KeyLayout":
        """The same keys, with a bag for each of `samples`."""
        return KeyLayout(self.keys, (samples,) * len(self.keys), samples, False, starts)


def layout_of(
    keys: tuple[str, ...], strides: tuple[int, ...], starts: tuple[int, ...] | None = None
) -> KeyLayout:
    """The layout of keys that store `strides` bags, with no inverse indices."""
    return KeyLayout(keys, strides, max(strides) if keys else 0, len(set(strides)) > 1, starts)


def layout_state(layout: KeyLayout) -> State:
    return dict(zip(_SAVED, layout))


def layout_from(state: State) -> KeyLayout:
    """Take a layout out of a batch's state. Release 0.1.0 left out whatever it could derive."""
    keys, strides, samples, variable, starts, inverse, expanded = (state.pop(name, None) for name in _SAVED)
    samples = max(strides, default=samples or 0) if inverse is None else inverse.shape[1]
    variable = bool(variable) or inverse is not None or len(set(strides)) > 1
    starts, expanded = (None if known is None else tuple(known) for known in (starts, expanded))
    return KeyLayout(keys, strides, samples, variable, starts, read_only(inverse), expanded)


def look_up(key: str, by_key: Mapping[str, Item]) -> Item:
    if key not in by_key:
        raise KeyError(f"no key {key!r}; the keys are {listed(by_key)}")
    return by_key[key]
