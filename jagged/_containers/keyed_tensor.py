"""A dense array with named blocks."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from jagged._arguments import ArrayLike, DeviceLike, as_keys, as_numbers, checked_integer
from jagged._columns.messages import brief, look_up
from jagged._containers import html
from jagged._containers.printing import abridged
from jagged._containers.pytree import register_pytree, to_jax
from jagged._containers.state import State, Stateful, derived
from jagged.backend.devices import (
    CPU,
    Device,
    common_device,
    device_of,
    follows_data,
    get_device,
    move,
    to_host,
)
from jagged.backend.dtypes import Array

_NDIMS = (1, 2, 3)


class KeyedTensor(Stateful):
    """A `(samples, sum of length_per_key)` array in which each key owns a block of columns.

    With another `key_dim` the blocks lie along that axis, and the array has one to three axes.

    It works with `np.asarray` on the host, and with DLPack wherever its array does; NumPy refuses to
    export bfloat16. Once JAX is imported it is a pytree, so `jax.grad` and `jax.jit` take and return it.

    >>> pooled = KeyedTensor(["user", "item"], [1, 2], [[1, 2, 3], [4, 5, 6]])
    >>> pooled["item"]
    array([[2, 3],
           [5, 6]])
    """

    _key_dim = 1

    @follows_data
    def __init__(
        self, keys: Iterable[str], length_per_key: Iterable[int], values: ArrayLike, key_dim: int = 1
    ) -> None:
        _register_with_jax()
        self._keys = as_keys(keys)
        self._length_per_key = tuple(checked_integer(n, "each of length_per_key") for n in length_per_key)
        self._values, self._key_dim = _with_axis(values, "values", key_dim)
        self._device = device_of(self._values)
        if len(self._keys) != len(self._length_per_key):
            raise ValueError(
                f"length_per_key has {len(self._length_per_key)} entries for {len(self._keys)} keys"
            )
        if sum(self._length_per_key) != (found := self._values.shape[self._key_dim]):
            along = "columns" if self._key_dim == 1 else f"entries along axis {self._key_dim}"
            raise ValueError(
                f"length_per_key sums to {sum(self._length_per_key)}, but values has {found} {along}"
            )

    @classmethod
    @follows_data
    def from_tensor_list(
        cls, keys: Iterable[str], tensors: Sequence[ArrayLike], key_dim: int = 1, cat_dim: int | None = None
    ) -> Self:
        """One array per key, joined along `key_dim`. TorchRec's `cat_dim` can only repeat that."""
        if cat_dim not in (None, key_dim):
            raise ValueError(f"blocks are joined along key_dim, which is {key_dim}, but cat_dim is {cat_dim}")
        blocks = [_with_axis(tensor, "each tensor", key_dim)[0] for tensor in tensors]
        return cls(keys, [block.shape[key_dim] for block in blocks], _side_by_side(blocks, key_dim), key_dim)

    def _restore(self, state: State) -> None:
        _register_with_jax()
        super()._restore(state)

    @derived
    def _blocks(self) -> dict[str, tuple[slice, ...]]:
        """Each key's index into the values. The last of repeated keys wins."""
        before = (slice(None),) * self._key_dim
        return {
            key: (*before, slice(*span)) for key, span in zip(self._keys, pairwise(self.offset_per_key()))
        }

    def keys(self) -> list[str]:
        """The keys, in the order of their blocks."""
        return list(self._keys)

    def values(self) -> Array:
        """The whole array."""
        return self._values

    def key_dim(self) -> int:
        """The axis along which the blocks lie."""
        return self._key_dim

    def length_per_key(self) -> list[int]:
        """The columns of each key."""
        return list(self._length_per_key)

    def offset_per_key(self) -> list[int]:
        """The first column of each key, and the total."""
        return [0, *accumulate(self._length_per_key)]

    def size_in_bytes(self) -> int:
        """The bytes of the array."""
        return self._values.nbytes

    def __getitem__(self, key: str) -> Array:
        """A view of a key's block."""
        return self._values[look_up(key, self._blocks)]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self._blocks

    def to_dict(self) -> dict[str, Array]:
        """A view of each key's block."""
        return {key: self._values[block] for key, block in self._blocks.items()}

    @follows_data
    def to(self, device: DeviceLike) -> Self:
        """This tensor on "cpu", "cuda" or a numbered GPU such as "cuda:1"."""
        twin = self.__copy__()
        twin._device = get_device(device)
        twin._values = move(self._values, twin._device)
        return twin

    @staticmethod
    @follows_data
    def regroup(keyed_tensors: Sequence[KeyedTensor], groups: Sequence[Sequence[str]]) -> list[Array]:
        """One new array per group, holding the named blocks in order. Keys may repeat.

        >>> pooled = KeyedTensor(["a", "b"], [1, 2], [[1, 2, 3]])
        >>> KeyedTensor.regroup([pooled], [["b", "a"], ["a"]])
        [array([[2, 3, 1]]), array([[1]])]
        """
        axis, *others = sorted({tensor._key_dim for tensor in keyed_tensors}) or [1]
        if others:
            raise ValueError(f"the tensors must have one key_dim, got {[axis, *others]}")
        blocks = {key: block for tensor in keyed_tensors for key, block in tensor.to_dict().items()}
        nothing = [tensor._values[(slice(None),) * axis + (slice(0),)] for tensor in keyed_tensors[:1]]
        chosen = [[look_up(key, blocks) for key in as_keys(group)] or nothing for group in groups]
        return [_side_by_side(group, axis) for group in chosen]

    @staticmethod
    def regroup_as_dict(
        keyed_tensors: Sequence[KeyedTensor], groups: Sequence[Sequence[str]], keys: Sequence[str]
    ) -> dict[str, Array]:
        """`regroup`, with a name for each group."""
        if len(keys) != len(groups):
            raise ValueError(f"there are {len(keys)} keys for {len(groups)} groups")
        return dict(zip(keys, KeyedTensor.regroup(keyed_tensors, groups)))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        if self._device is not CPU:
            raise TypeError("this KeyedTensor is on cuda; bring it to NumPy with .to('cpu')")
        return np.array(self._values, dtype, copy=copy)

    def __jax_array__(self) -> Array:
        return to_jax(self._values)

    @follows_data
    def __dlpack__(self, **options: Any) -> object:
        return self._values.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._values.__dlpack_device__()

    @follows_data
    def _repr_html_(self) -> str | None:
        is_table = (self._values.ndim, self._key_dim) == (2, 1)
        return html.keyed_tensor(self._keys, self.offset_per_key(), self._values) if is_table else None

    @follows_data
    def __repr__(self) -> str:
        offsets = self.offset_per_key()
        before = (slice(None),) * self._key_dim

        def line(k: int) -> str:
            start = f"    {brief(self._keys[k])}: "
            block = to_host(self._values[(*before, slice(offsets[k], offsets[k + 1]))])
            text = np.array2string(block, 110, 4, separator=", ", prefix=start, threshold=48, edgeitems=2)
            return f"{start}{text},"

        summary = f"shape={self._values.shape}, dtype={self._values.dtype}, device={self.device()!r}"
        summary += "" if self._key_dim == 1 else f", key_dim={self._key_dim}"
        return "\n".join(["KeyedTensor({", *abridged(len(self._keys), line), f"}}, {summary})"])


def trusted_keyed_tensor(
    keys: tuple[str, ...], dims: tuple[int, ...], values: Array, device: Device | None = None
) -> KeyedTensor:
    """A tensor made with no checks and no copies."""
    _register_with_jax()
    tensor = KeyedTensor.__new__(KeyedTensor)
    tensor._keys = keys
    tensor._length_per_key = dims
    tensor._values = values
    tensor._device = device or device_of(values)
    return tensor


def _register_with_jax() -> None:
    """Each new tensor checks for JAX, since a program may import it before or after this library."""
    if hasattr(sys.modules.get("jax"), "tree_util"):
        register_pytree(KeyedTensor)


def _with_axis(data: ArrayLike, name: str, key_dim: int) -> tuple[Array, int]:
    """`data` as an array that has the axis `key_dim`, and that axis counted from the front."""
    axis = checked_integer(key_dim, "key_dim", -len(_NDIMS), len(_NDIMS) - 1)
    array = as_numbers(data, name, _NDIMS[max(axis, ~axis) :])
    return array, axis % array.ndim


def _side_by_side(blocks: list[Array], axis: int) -> Array:
    if not blocks:
        raise ValueError("at least one tensor is needed")
    device = common_device(**{f"tensor {i}": block for i, block in enumerate(blocks)})
    if len(rest := {block.shape[:axis] + block.shape[axis:][1:] for block in blocks}) > 1:
        raise ValueError(
            f"the tensors must have the same number of samples, but beside key_dim they have {sorted(rest)}"
        )
    for block in blocks:
        if device is CPU and not isinstance(block, np.ndarray):  # NumPy cannot join what JAX is tracing.
            return block.__array_namespace__().concatenate(blocks, axis=axis)
    return device.xp.concatenate(blocks, axis=axis)
