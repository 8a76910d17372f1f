"""Strings in a form that kernels can read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """0, then the running sum of `lengths`, as int64."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


@dataclass(frozen=True, eq=False)
class Strings:
    """String i is `data[starts[i]:ends[i]]`, in UTF-8. Selecting strings moves none of their bytes."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    is_text: bool = True  # whether they came as str, or as bytes

    @classmethod
    def from_offsets(cls, data: Any, offsets: np.ndarray, is_text: bool) -> "Strings":
        offsets = offsets.astype(np.int64)
        data = np.frombuffer(data, np.uint8)
        data.flags.writeable = False  # Numba compiles once for each kind of array
        return cls(data, offsets[:-1], offsets[1:], is_text)

    @classmethod
    def from_objects(cls, items: Sequence[Any], is_text: bool) -> "Strings":
        if not is_text:
            data = b"".join(items)
        elif (text := "".join(items)).isascii():
            data = text.encode()
        else:
            items = [item.encode("utf-8", "surrogatepass") for item in items]
            data = b"".join(items)
        return cls.from_offsets(data, offsets_of(np.fromiter(map(len, items), np.int64, len(items))), is_text)

    def packed(self) -> tuple[np.ndarray, np.ndarray]:
        """The bytes of these strings alone, end to end, and their offsets."""
        lengths = self.ends - self.starts
        offsets = offsets_of(lengths)
        return self.data[np.repeat(self.starts - offsets[:-1], lengths) + np.arange(offsets[-1])], offsets

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            raw = self.data[self.starts[index] : self.ends[index]].tobytes()
            return raw.decode("utf-8", "surrogatepass") if self.is_text else raw
        starts, ends = np.ascontiguousarray(self.starts[index]), np.ascontiguousarray(self.ends[index])
        return Strings(self.data, starts, ends, self.is_text)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.fromiter(self, object, len(self)), dtype)
