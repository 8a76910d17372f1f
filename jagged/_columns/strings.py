"""Strings in a form that kernels can read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    """0, then the running sum of `lengths`, as int64."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


@dataclass(frozen=True, eq=False)
class Strings:
    """String i is `data[starts[i]:ends[i]]`, in UTF-8. Selecting strings moves none of their bytes."""

    data: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    is_text: bool = True  # whether they came as str, or as bytes

    @classmethod
    def from_offsets(cls, buffer: bytes | np.ndarray, offsets: np.ndarray, is_text: bool) -> "Strings":
        offsets = offsets.astype(np.int64)
        data = np.frombuffer(buffer, np.uint8)
        data.setflags(write=False)  # Numba compiles once for each kind of array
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

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int | np.integer | slice | np.ndarray) -> Any:
        if isinstance(index, int | np.integer):
            raw = self.data[self.starts[index] : self.ends[index]].tobytes()
            return raw.decode("utf-8", "surrogatepass") if self.is_text else raw
        starts = np.ascontiguousarray(self.starts[index])
        ends = np.ascontiguousarray(self.ends[index])
        return Strings(self.data, starts, ends, self.is_text)

    def __iter__(self) -> Iterator[str | bytes]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(np.fromiter(self, object, len(self)), dtype)
