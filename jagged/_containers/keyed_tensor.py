"""A dense array with named column blocks."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from jagged._arguments import as_keys, as_numbers, as_size, position_of
from jagged._containers import html as _html
from jagged._containers.printing import abridged
from jagged.backend.devices import CPU, common_device, device_of, get_device, move, to_host
from jagged.backend.dtypes import Array


class KeyedTensor:
    """A `(samples, sum of length_per_key)` array in which each key owns a block of columns.

    >>> pooled = KeyedTensor(["user", "item"], [1, 2], [[1, 2, 3], [4, 5, 6]])
    >>> pooled["item"]
    array([[2, 3],
           [5, 6]])
    """

    def __init__(self, keys: Iterable[str], length_per_key: Iterable[int], values: Any) -> None:
        self._keys = as_keys(keys)
        self._length_per_key = tuple(as_size(length, "each of length_per_key") for length in length_per_key)
        self._values = as_numbers(values, "values", (2,))
        if len(self._keys) != len(self._length_per_key):
            raise ValueError(
                f"length_per_key has {len(self._length_per_key)} entries for {len(self._keys)} keys"
            )
        if sum(self._length_per_key) != self._values.shape[1]:
            raise ValueError(
                f"length_per_key sums to {sum(self._length_per_key)}, "
                f"but values has {self._values.shape[1]} columns"
            )

    @classmethod
    def _trusted(cls, keys: tuple[str, ...], length_per_key: tuple[int, ...], values: Array) -> "KeyedTensor":
        self = cls.__new__(cls)
        self._keys, self._length_per_key, self._values = keys, length_per_key, values
        return self

    @classmethod
    def from_tensor_list(cls, keys: Iterable[str], tensors: Sequence[Any]) -> "KeyedTensor":
        """One `(samples, dim)` array per key, side by side."""
        blocks = [as_numbers(tensor, "each tensor", (2,)) for tensor in tensors]
        return cls(keys, [block.shape[1] for block in blocks], _side_by_side(blocks))

    def keys(self) -> list[str]:
        return list(self._keys)

    def values(self) -> Array:
        """The whole array."""
        return self._values

    def length_per_key(self) -> list[int]:
        """The columns of each key."""
        return list(self._length_per_key)

    def offset_per_key(self) -> list[int]:
        """The first column of each key, and the total."""
        return [0, *accumulate(self._length_per_key)]

    def device(self) -> str:
        """Where the array is: "cpu" or "cuda"."""
        return device_of(self._values).name

    def __getitem__(self, key: str) -> Array:
        position = position_of(key, self._keys)
        first = sum(self._length_per_key[:position])
        return self._values[:, first : first + self._length_per_key[position]]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def to_dict(self) -> dict[str, Array]:
        """A view of each key's columns."""
        spans = pairwise(self.offset_per_key())
        return {key: self._values[:, first:end] for key, (first, end) in zip(self._keys, spans)}

    def to(self, device: Any) -> "KeyedTensor":
        """This tensor on "cpu" or "cuda"."""
        return self._trusted(self._keys, self._length_per_key, move(self._values, get_device(device)))

    @staticmethod
    def regroup(keyed_tensors: Sequence["KeyedTensor"], groups: Sequence[Sequence[str]]) -> list[Array]:
        """One new array per group, holding the named blocks in order. Keys may repeat.

        >>> pooled = KeyedTensor(["a", "b"], [1, 2], [[1, 2, 3]])
        >>> KeyedTensor.regroup([pooled], [["b", "a"], ["a"]])
        [array([[2, 3, 1]]), array([[1]])]
        """
        blocks = {key: block for tensor in keyed_tensors for key, block in tensor.to_dict().items()}
        named = [as_keys(group) for group in groups]
        for group in named:
            for key in group:
                if key not in blocks:
                    raise KeyError(f"no key {key!r}; the keys are {list(blocks)}")
        nothing = [tensor._values[:, :0] for tensor in keyed_tensors[:1]]
        return [_side_by_side([blocks[key] for key in group] or nothing) for group in named]

    @staticmethod
    def regroup_as_dict(
        keyed_tensors: Sequence["KeyedTensor"], groups: Sequence[Sequence[str]], keys: Sequence[str]
    ) -> dict[str, Array]:
        """`regroup`, with a name for each group."""
        if len(keys) != len(groups):
            raise ValueError(f"there are {len(keys)} keys for {len(groups)} groups")
        return dict(zip(keys, KeyedTensor.regroup(keyed_tensors, groups)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if device_of(self._values) is not CPU:
            raise TypeError("this KeyedTensor is on cuda; bring it to NumPy with .to('cpu')")
        return np.array(self._values, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._values.__dlpack_device__()

    def _repr_html_(self) -> str:
        return _html.keyed_tensor(self)

    def __repr__(self) -> str:
        offsets = self.offset_per_key()

        def line(i: int) -> str:
            start = f"    {self._keys[i]!r}: "
            block = to_host(self._values[:, offsets[i] : offsets[i + 1]])
            text = np.array2string(block, 110, 4, separator=", ", prefix=start, threshold=48, edgeitems=2)
            return f"{start}{text},"

        summary = f"shape={self._values.shape}, dtype={self._values.dtype}, device={self.device()!r}"
        return "\n".join(["KeyedTensor({", *abridged(len(self._keys), line), f"}}, {summary})"])


def _side_by_side(blocks: list[Array]) -> Array:
    if not blocks:
        raise ValueError("at least one tensor is needed")
    device = common_device(**{f"tensor {i}": block for i, block in enumerate(blocks)})
    if len(sizes := {len(block) for block in blocks}) > 1:
        raise ValueError(f"the tensors must have the same number of samples, got {sorted(sizes)}")
    return device.xp.concatenate(blocks, axis=1)
