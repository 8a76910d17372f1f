"""A batch of bags for several features."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, groupby, pairwise
from typing import TYPE_CHECKING, Any, Self, TypeAlias, overload

import numpy as np
from numpy.typing import DTypeLike

from jagged._arguments import (
    INT64_MAX,
    ArrayLike,
    DeviceLike,
    as_integers,
    as_keys,
    as_size_or_none,
    as_strides,
    as_weights,
    checked_integer,
    place,
    read_only,
)
from jagged._columns.frames import ColumnData, Frame, arrow_columns, frame_columns
from jagged._columns.messages import brief, listed, look_up
from jagged._containers import html, printing
from jagged._containers.container import Container, Trim, as_arrays, checked
from jagged._containers.convert import arrow, columns, ids_by_key, lists, sparse
from jagged._containers.convert import torchrec as torchrec_batches
from jagged._containers.convert.encoding import Encoders
from jagged._containers.convert.lists import BagsByKey
from jagged._containers.convert.weights import Weights
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._containers.marks import Marks, joined_marks
from jagged._containers.state import State, derived
from jagged._ops import faults, inverse, rearrange, select
from jagged._ops.copying import gather
from jagged._ops.layout import Arrays
from jagged._ops.unwrap import unwrap
from jagged.backend.devices import CPU, Device, device_of, follows_data, get_device, to_host
from jagged.backend.dtypes import FLOAT32, INDEX_DTYPES, INT64, MAX_BATCH, Array

if TYPE_CHECKING:
    import pyarrow
    import scipy.sparse
    import torchrec

# A (keys, samples) array, or TorchRec's pair of the keys and that array.
InverseIndices: TypeAlias = ArrayLike | tuple[Sequence[str], ArrayLike]
Samples: TypeAlias = slice | Array | list[int] | list[bool] | range


class KeyedJaggedTensor(Container):
    """A bag of values for each key and sample. All bags of the first key come first.

    Give `lengths`, `offsets` (one entry more than there are bags) or both. With `stride_per_key`, each
    key has its own number of bags, and `inverse_indices[k, b]` says which bag of key k belongs to sample
    b. Values, which are 1-D or `(N, D)`, and weights are shared with the caller; everything else is copied.

    >>> batch = KeyedJaggedTensor(["user", "clicked"], [0, 5, 3, 7], lengths=[1, 1, 2, 0])
    >>> batch
    KeyedJaggedTensor({
        'user': [[0], [5]],
        'clicked': [[3, 7], []],
    }, stride=2, dtype=int64, device='cpu')
    """

    _keys: tuple[str, ...] = ()
    _strides: tuple[int, ...] = ()  # the bags that each key stores
    _samples = 0
    _variable = False  # whether keys may store other than one bag per sample
    _inverse: Array | None = None  # (keys, samples): the bag, within its key, that a sample uses
    _marks: dict[str, Marks] = {}  # for the keys that hold encoded rows; never changed in place
    # It takes a read of the device to learn these two, so they are None until needed, and then passed on.
    _offset_per_key: tuple[int, ...] | None = None
    _expanded_per_key: tuple[int, ...] | None = None  # each key's number of values, with `_inverse` applied

    def __init__(
        self,
        keys: Iterable[str],
        values: ArrayLike,
        weights: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        *,
        stride_per_key: Iterable[int] | None = None,
        inverse_indices: InverseIndices | None = None,
    ) -> None:
        self._keys = as_keys(keys)
        arrays = as_arrays(values, weights, lengths, offsets)
        if arrays.weights is not None and arrays.weights.ndim > arrays.values.ndim:
            raise ValueError(f"weights must be 1-D, as the values are, got shape {arrays.weights.shape}")
        self._strides = as_strides(len(self._keys), arrays.num_bags, stride_per_key)
        self._samples = max(self._strides) if self._keys else 0
        self._variable = stride_per_key is not None or inverse_indices is not None
        self._hold(checked(arrays, self._describe_bag))
        if inverse_indices is not None:
            names, rows = inverse.named(inverse_indices, self._keys)
            rows = inverse.as_inverse(names, rows, self._keys, self._strides, self._device, self._fault)
            self._inverse = rows
            self._samples = rows.shape[1]

    @classmethod
    def _trusted(
        cls, keys: tuple[str, ...], strides: tuple[int, ...], arrays: Arrays, samples_if_no_keys: int = 0
    ) -> Self:
        """A batch made with no checks and no copies."""
        self = cls.__new__(cls)
        self._keys = keys
        self._strides = strides
        self._samples = max(strides) if keys else samples_if_no_keys
        self._variable = len(set(strides)) > 1
        self._hold(arrays)
        return self

    @classmethod
    def from_lists(cls, data: BagsByKey, weights: BagsByKey | None = None) -> Self:
        """From `{key: [bag, ...]}`, and weights nested likewise. Keys left out of `weights` get ones."""
        return cls._trusted(*lists.from_lists(data, weights))

    @classmethod
    def from_lengths_sync(
        cls,
        keys: Iterable[str],
        values: ArrayLike,
        lengths: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        stride_per_key: Iterable[int] | None = None,
        inverse_indices: InverseIndices | None = None,
    ) -> Self:
        """Construct from lengths, then `sync`."""
        return cls(
            keys, values, weights, lengths, stride_per_key=stride_per_key, inverse_indices=inverse_indices
        ).sync()

    @classmethod
    def from_offsets_sync(
        cls,
        keys: Iterable[str],
        values: ArrayLike,
        offsets: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        stride_per_key: Iterable[int] | None = None,
        inverse_indices: InverseIndices | None = None,
    ) -> Self:
        """Construct from offsets, then `sync`."""
        return cls(
            keys,
            values,
            weights,
            None,
            offsets,
            stride_per_key=stride_per_key,
            inverse_indices=inverse_indices,
        ).sync()

    @classmethod
    @follows_data
    def from_jt_dict(cls, jt_dict: Mapping[str, JaggedTensor]) -> Self:
        """The inverse of `to_dict`. Tensors of different sizes give a batch size per key."""
        if not jt_dict:
            return cls([], []).sync()
        for key, tensor in jt_dict.items():
            if not isinstance(tensor, JaggedTensor):
                raise TypeError(f"key {key!r} must hold a JaggedTensor, got {type(tensor).__name__}")
        parts = [tensor._arrays() for tensor in jt_dict.values()]
        batch = cls._trusted(as_keys(jt_dict), tuple(part.num_bags for part in parts), rearrange.join(parts))
        batch._offset_per_key = (0, *accumulate(len(part.values) for part in parts))
        batch._marks = {key: tensor._mark for key, tensor in jt_dict.items() if tensor._mark is not None}
        return batch

    @classmethod
    @follows_data
    def empty_like(cls, kjt: KeyedJaggedTensor, device: DeviceLike | None = None) -> Self:
        """No keys, with the stride and dtypes of `kjt`. With a `device`, its bags there, holding zeros."""
        if device is None:
            return cls._trusted((), (), kjt._zeroed(keep_bags=False), kjt._samples)
        batch = cls.__new__(cls)
        vars(batch).update(vars(kjt), _marks={})
        batch._hold(kjt._zeroed(keep_bags=True))
        return batch.to(device)

    def _state(self) -> State:
        state = super()._state()
        state["_keyless_stride"] = state.pop("_samples", 0)  # a batch with keys can work it out
        state["_inverse_indices"] = state.pop("_inverse", None)
        return state

    def _restore(self, state: State) -> None:
        samples = state.pop("_keyless_stride", 0)
        self._inverse = read_only(state.pop("_inverse_indices", None))
        super()._restore(state)
        if self._inverse is None:
            self._samples = max(self._strides, default=samples)
        else:
            self._samples = self._inverse.shape[1]
        self._variable = self._variable or self._inverse is not None or len(set(self._strides)) > 1

    # Shape

    @derived
    def _first_bags(self) -> tuple[int, ...]:
        """The first bag of each key, and the total."""
        return 0, *accumulate(self._strides)

    @derived
    def _key_positions(self) -> dict[str, int]:
        """Where each key is. The last of repeated keys wins."""
        return {key: k for k, key in enumerate(self._keys)}

    def _describe_bag(self, bag: int) -> str:
        k = bisect(self._first_bags, bag) - 1
        return f"key {self._keys[k]!r}, sample {bag - self._first_bags[k]}"

    def _common_samples(self, purpose: str) -> int:
        """The number of samples, for a call that needs to know which bags make up a sample."""
        if self._variable and self._inverse is None:
            for key, stride in zip(self._keys, self._strides):
                if stride != self._strides[0]:
                    raise ValueError(
                        f"{purpose} needs one batch size for all keys, or inverse_indices; "
                        f"got {brief(self._keys[0])}: {self._strides[0]}, {brief(key)}: {stride}"
                    )
        return self._samples

    def _check_flat(self, purpose: str) -> None:
        for array in (self._values, self._weights):
            if array is not None and array.ndim != 1:
                raise ValueError(
                    f"{purpose} needs 1-D values and weights, but the batch holds shape {array.shape}"
                )

    def keys(self) -> list[str]:
        """The keys, in the order of their bags."""
        return list(self._keys)

    def stride(self) -> int:
        """The number of samples: that of `inverse_indices` if any, else the most bags of any key."""
        return self._samples

    def stride_per_key(self) -> list[int]:
        """The number of bags that each key stores."""
        return list(self._strides)

    def variable_stride_per_key(self) -> bool:
        """Whether keys may store other than one bag per sample."""
        return self._variable

    def inverse_indices(self) -> tuple[list[str], Array]:
        """The keys, and a `(keys, samples)` array. Raises ValueError if there is none."""
        if self._inverse is None:
            raise ValueError("this KeyedJaggedTensor has no inverse_indices")
        return self.keys(), self._inverse

    def inverse_indices_or_none(self) -> tuple[list[str], Array] | None:
        """`inverse_indices`, if there are any."""
        return None if self._inverse is None else self.inverse_indices()

    def size_in_bytes(self) -> int:
        """The bytes of the values, weights and inverse indices, and of the lengths and offsets held now."""
        return super().size_in_bytes() + (0 if self._inverse is None else self._inverse.nbytes)

    def _starts(self) -> tuple[int, ...]:
        """`offset_per_key`, without the copy."""
        if self._offset_per_key is None:
            self._offset_per_key = self._read_starts()
        return self._offset_per_key

    @follows_data
    def _read_starts(self) -> tuple[int, ...]:
        if self._device is CPU:
            return tuple(map(self.offsets().item, self._first_bags))
        first_bags = self._device.put(np.array(self._first_bags, INT64))
        return tuple(faults.read(self.offsets()[first_bags], self._fault))

    def sync(self) -> Self:
        """Compute and cache `length_per_key` and `offset_per_key`. On a device, that is one read."""
        self._starts()
        return self

    def offset_per_key(self) -> list[int]:
        """Where each key's values start, and the total."""
        return list(self._starts())

    def length_per_key(self) -> list[int]:
        """The number of values of each key."""
        return [end - start for start, end in pairwise(self._starts())]

    def offset_per_key_or_none(self) -> list[int] | None:
        """`offset_per_key`, if it is cached."""
        return None if self._offset_per_key is None else self.offset_per_key()

    def length_per_key_or_none(self) -> list[int] | None:
        """`length_per_key`, if it is cached."""
        return None if self._offset_per_key is None else self.length_per_key()

    # By key

    def _views(self, first: int, end: int) -> Arrays:
        """The arrays of the keys from `first` up to `end`, as views."""
        self._largest_ids.clear()
        starts = self._starts()
        run = slice(starts[first], starts[end])
        weights = None if self._weights is None else self._weights[run]
        lengths = self.lengths()[self._first_bags[first] : self._first_bags[end]]
        return Arrays(self._device, self._values[run], weights, lengths, None, self._fault)

    def _with_keys(self, picks: Sequence[int], arrays: Arrays) -> Self:
        """The batch of the keys at `picks`, whose bags `arrays` holds, with all that is known of them."""
        keys = tuple([self._keys[k] for k in picks])
        batch = self._trusted(keys, tuple([self._strides[k] for k in picks]), arrays, self._samples)
        batch._variable = self._variable
        if self._marks:
            batch._marks = {key: self._marks[key] for key in keys if key in self._marks}
        if (starts := self._offset_per_key) is not None:
            batch._offset_per_key = (0, *accumulate([starts[k + 1] - starts[k] for k in picks]))
        if self._inverse is not None:
            batch._inverse = read_only(inverse.take_rows(self._inverse, picks))
            batch._samples = self._samples
        if self._expanded_per_key is not None:
            batch._expanded_per_key = tuple([self._expanded_per_key[k] for k in picks])
        return batch

    @overload
    def __getitem__(self, key: str) -> JaggedTensor: ...

    @overload
    def __getitem__(self, key: Samples) -> Self: ...

    def __getitem__(self, key: str | Samples) -> JaggedTensor | Self:
        """A key's stored bags, as views; or a copy of the samples that a slice, list or mask selects."""
        if not isinstance(key, str):
            return self.index_select(select.subscript(key, self._samples, "a key"))
        k = look_up(key, self._key_positions)
        return JaggedTensor._trusted(self._views(k, k + 1), self._marks.get(key))

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self._key_positions

    def to_dict(self) -> dict[str, JaggedTensor]:
        """`{key: self[key]}`."""
        return {key: self[key] for key in self._keys}

    @follows_data
    def to_lists(self) -> dict[str, list[list[Any]]]:
        """The stored values as `{key: [bag, ...]}`: the inverse of `from_lists`."""
        bags = self._lists()
        return {key: bags[first:end] for key, (first, end) in zip(self._keys, pairwise(self._first_bags))}

    @follows_data
    def permute(self, indices: ArrayLike, *, permuted_lengths_sum: int | None = None) -> Self:
        """A copy that holds the keys at `indices`, which may repeat or omit some.

        A device is read only if they do, and neither `length_per_key` nor the sum is known.
        """
        size = as_size_or_none(permuted_lengths_sum, "permuted_lengths_sum")
        picks = _as_key_positions(indices, len(self._keys))
        starts = self._offset_per_key
        if self._device is CPU:
            starts = starts or self._read_starts()
        elif size is None and sorted(picks) == list(range(len(self._keys))):
            size = len(self._values)
        elif size is None:
            starts = self._starts()
        value_spans = None if starts is None else [(starts[k], starts[k + 1]) for k in picks]
        bag_spans = [(self._first_bags[k], self._first_bags[k + 1]) for k in picks]
        return self._with_keys(picks, rearrange.reorder(self._complete(), bag_spans, value_spans, size))

    def split(self, segments: Iterable[int]) -> list[Self]:
        """Views of consecutive keys, `segments[i]` of them in part i."""
        cuts = [0, *accumulate(checked_integer(segment, "each of segments") for segment in segments)]
        if cuts[-1] != len(self._keys):
            raise ValueError(f"segments sum to {cuts[-1]}, but there are {len(self._keys)} keys")
        if len(cuts) == 2:
            return [self]
        return [self._with_keys(range(first, end), self._views(first, end)) for first, end in pairwise(cuts)]

    @staticmethod
    def concat(kjt_list: Iterable[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        """The keys of several batches of the same samples."""
        parts = _as_batches(kjt_list)
        return _join_keys([part for part in parts if part._keys] or parts[:1])

    @follows_data
    def with_weights(self, weights: ArrayLike | Mapping[str, ArrayLike | None] | None) -> Self:
        """The same bags, not copied, with other weights: one for each stored value, or None for none.

        A dict gives them by key, flat or with a row for each bag. Other keys keep theirs, or get ones.

        >>> KeyedJaggedTensor.from_lists({"a": [[1, 2]], "b": [[3]]}).with_weights({"b": [0.5]}).weights()
        array([1. , 1. , 0.5], dtype=float32)
        """
        if isinstance(weights, Mapping):
            return self._with_weights_by_key(weights)
        if weights is not None:
            ndims = (1,) if self._values.ndim == 1 else (1, 2)
            weights = place(as_weights(weights, len(self._values), ndims), self._device, "weights")
        return self._holding(self._arrays()._replace(weights=weights))

    def _with_weights_by_key(self, given: Mapping[str, ArrayLike | None]) -> Self:
        device = self._device
        starts = self._starts()
        old = device.xp.ones(len(self._values), FLOAT32) if self._weights is None else self._weights
        pieces: list[Array] = []
        flags = [self._fault]
        done = 0
        for k, key in sorted((look_up(key, self._key_positions), key) for key in given):
            own = self._views(k, k + 1)
            name = f"the weights of key {key!r}"
            weights = given[key]
            if weights is None:
                weights = device.xp.ones((len(own.values), *old.shape[1:]), FLOAT32)
            weights = place(as_weights(weights, None, (1, 2), name), device, name)
            if weights.ndim > own.values.ndim and len(weights) == own.num_bags:
                width = weights.shape[1]
                uneven = device.xp.any(own.lengths != width)
                if device is not CPU:
                    flags.append(uneven.astype(INT64).reshape(1) * faults.WRONG_SIZE)
                elif uneven:
                    raise ValueError(f"{name} have {width} in each row, but not every bag has as many")
                weights = weights.reshape(-1)
            if len(weights) != len(own.values) or weights.ndim > own.values.ndim:
                raise ValueError(f"{name} have shape {weights.shape}, but it has {len(own.values)} values")
            pieces += [old[done : starts[k]], weights]
            done = starts[k + 1]
        merged = rearrange.concatenate(device, [*pieces, old[done:]], "weights")
        return self._holding(
            self._arrays()._replace(weights=merged, fault=faults.merge_faults(device, flags))
        )

    # By sample

    def _with_samples(self, samples: int, arrays: Arrays) -> Self:
        """The batch of the same keys, for which `arrays` holds a bag for each of `samples`."""
        batch = self._trusted(self._keys, (samples,) * len(self._keys), arrays, samples)
        batch._marks = self._marks
        return batch

    def _locate(self, bags_by_key: Array, fault: Array | None) -> tuple[Array, Array, Array]:
        """The starts and lengths of the bags that some inverse indices name, and a flag."""
        bags = inverse.bag_numbers(bags_by_key, self._first_bags).ravel()
        arrays = self._by_offsets()._replace(fault=fault)
        return select.locate(arrays, len(self._values), 1, self._first_bags[-1], bags)

    def _sum_lengths(self, axis: int) -> list[int]:
        """Sum the `(keys, samples)` lengths of the expanded batch along an axis. This reads a device."""
        if self._inverse is None:
            lengths = self.lengths()
            fault = self._fault
        else:
            _, lengths, fault = self._locate(self._inverse, self._fault)
        lengths = lengths.reshape(len(self._keys), self._samples)
        return faults.read(self._device.xp.sum(lengths, axis=axis, dtype=INT64), fault)

    @follows_data
    def _expanded_size(self) -> int:
        """The number of values once inverse indices are applied. A device is read at most once per batch."""
        if self._inverse is None:
            return len(self._values)
        if self._expanded_per_key is None:
            self._expanded_per_key = tuple(self._sum_lengths(axis=1))
        return sum(self._expanded_per_key)

    @follows_data
    def index_select(
        self, indices: ArrayLike, selected_lengths_sum: int | None = None, *, is_permutation: bool = False
    ) -> Self:
        """The samples `indices` of every key, in any order, repeats allowed; or those where a mask is true.

        `indices` may be on the host for any batch. One outside the samples is an `IndexError`. The result
        stores a bag for every sample.

        Positions read no device if `selected_lengths_sum` gives the result's number of values, or
        `is_permutation` promises each sample once. Of CUDA indices, only the result's size checks that.

        >>> KeyedJaggedTensor.from_lists({"a": [[1, 2], [3]]}).index_select([1, 1, 0]).to_lists()
        {'a': [[3], [3], [1, 2]]}
        """
        size = as_size_or_none(selected_lengths_sum, "selected_lengths_sum")
        samples = self._common_samples("index_select")
        given = select.as_positions(indices, samples)
        chosen = select.as_samples(given, samples, self._device)
        if is_permutation:
            _check_permutation(given, samples)
            size = self._expanded_size() if size is None else size
        if self._inverse is not None:
            bags_by_key, fault = inverse.take_columns(self._inverse, chosen, self._fault)
            starts, lengths, fault = self._locate(bags_by_key, fault)
            arrays = gather(self._arrays(), starts, lengths, fault, size, "selected_lengths_sum", len(starts))
            return self._with_samples(len(chosen), arrays)
        arrays = select.select(self._by_offsets(), len(self._keys), samples, chosen, size)
        batch = self._with_samples(len(chosen), arrays)
        if is_permutation and device_of(given) is CPU:  # only then is each key sure to keep all its values
            batch._offset_per_key = self._offset_per_key
        return batch

    @follows_data
    def batches(
        self, batch_size: int, *, shuffle: bool = False, seed: int | np.random.Generator | None = None
    ) -> Iterator[tuple[np.ndarray, Self]]:
        """One pass over the samples, as `(sample_indices, batch)`. The last batch may be smaller.

        The indices are NumPy's. `seed` may be a `Generator`, for a new order in each epoch.
        """
        step = checked_integer(batch_size, "batch_size", 1)
        samples = self._common_samples("batches")
        order = np.random.default_rng(seed).permutation(samples) if shuffle else np.arange(samples)
        parts = (order[first : first + step] for first in range(0, samples, step))
        if self._device is CPU:
            return ((part, self.index_select(part)) for part in parts)
        # One read now spares one for each batch.
        sizes = np.array(self._sum_lengths(axis=0), INT64)
        return ((part, self.index_select(part, int(sizes[part].sum()))) for part in parts)

    @staticmethod
    def concat_batches(kjt_list: Iterable[KeyedJaggedTensor]) -> KeyedJaggedTensor:
        """The samples of several batches that have the same keys in the same order."""
        return _join_samples([part.expand() for part in _as_batches(kjt_list)])

    @follows_data
    def expand(self, expanded_lengths_sum: int | None = None) -> Self:
        """The same batch with `inverse_indices` applied, so that every sample has bags of its own."""
        if self._inverse is None:
            return self
        size = as_size_or_none(expanded_lengths_sum, "expanded_lengths_sum")
        if size is None and self._device is not CPU:
            size = self._expanded_size()
        starts, lengths, fault = self._locate(self._inverse, self._fault)
        total = int(lengths.sum(dtype=INT64)) if size is None or self._device is CPU else size
        if total > MAX_BATCH:
            raise ValueError(
                f"with inverse_indices applied the batch has {total} values; the limit is {MAX_BATCH}, "
                "so take fewer samples at a time"
            )
        arrays = gather(self._arrays(), starts, lengths, fault, size, "expanded_lengths_sum", len(starts))
        return self._with_samples(self._samples, arrays)

    # Within bags

    def keep_last(self, n: int | Mapping[str, int], kept_lengths_sum: int | None = None) -> Self:
        """The last `n` values of each bag. A dict gives `n` by key, and leaves other keys whole."""
        return self._trimmed(rearrange.keep_last, n, INT64_MAX, kept_lengths_sum)

    def drop_first(self, n: int | Mapping[str, int], kept_lengths_sum: int | None = None) -> Self:
        """Each bag without its first `n` values. A dict gives `n` by key, and leaves other keys whole."""
        return self._trimmed(rearrange.drop_first, n, 0, kept_lengths_sum)

    def drop_last(self, n: int | Mapping[str, int], kept_lengths_sum: int | None = None) -> Self:
        """Each bag without its last `n` values. A dict gives `n` by key, and leaves other keys whole."""
        return self._trimmed(rearrange.drop_last, n, 0, kept_lengths_sum)

    @follows_data
    def _trimmed(self, trim: Trim, n: int | Mapping[str, int], whole: int, size: int | None) -> Self:
        """`whole` is the `n` with which `trim` leaves a bag as it is."""
        size = as_size_or_none(size, "kept_lengths_sum")
        if isinstance(n, Mapping):
            for key in n:
                look_up(key, self._key_positions)
            counts = [checked_integer(n.get(key, whole), f"n of key {key!r}") for key in self._keys]
            # Neighbouring keys that agree share a launch.
            runs = groupby(zip(counts, self._strides), lambda pair: pair[0])
            limits = [(sum(stride for _, stride in run), count) for count, run in runs] or [(0, 0)]
        else:
            limits = [(self._first_bags[-1], checked_integer(n, "n"))]
        batch = self._holding(trim(self._complete(), limits, size))
        batch._offset_per_key = batch._expanded_per_key = None
        return batch

    # Whole batch

    @follows_data
    def to(self, device: DeviceLike) -> Self:
        """This batch on "cpu", "cuda" or a numbered GPU such as "cuda:1".

        A batch that is there already is returned as it is. A host batch of up to 4 MiB goes in one upload.
        """
        target = get_device(device)
        if target is self._device:
            return self
        if self._device is CPU:
            self._expanded_size()  # learnt here, it spares the device a read
        arrays, moved_inverse = self._moved(target, self._inverse)
        batch = self._holding(arrays)
        batch._inverse = moved_inverse
        if self._device is CPU:
            batch._largest_ids = self._find_largest_ids()
        return batch

    def _find_largest_ids(self) -> dict[str, int]:
        """On the host: each key's largest id, a negative one counting as huge. Empty unless all is sound."""
        values = self._values
        offsets = self._offsets if self._offsets is not None else np.append(0, np.cumsum(self.lengths()))
        if values.ndim != 1 or values.dtype not in INDEX_DTYPES or len(set(self._keys)) < len(self._keys):
            return {}
        if offsets[0] != 0 or offsets[-1] != len(values) or (offsets[1:] < offsets[:-1]).any():
            return {}
        starts = offsets[list(self._first_bags)]
        has_ids = starts[:-1] < starts[1:]
        largest = np.zeros(len(self._keys), np.uint64)
        largest[has_ids] = np.maximum.reduceat(values.view(f"u{values.itemsize}"), starts[:-1][has_ids])
        largest[largest > np.iinfo(values.dtype).max] = 2**63
        return dict(zip(self._keys, largest.tolist()))

    @follows_data
    def unwrap(self, index_dtype: DTypeLike | None = None) -> tuple[Array, Array]:
        """The stored `(indices, offsets)` in one dtype: that of the values, unless given.

        A value or offset that does not fit raises OverflowError. Only narrowing reads a device.
        """
        self._check_flat("unwrap")
        self._largest_ids.clear()
        return unwrap(self._by_offsets(), index_dtype, self._describe_bag)

    @follows_data
    def _repr_html_(self) -> str:
        return html.keyed_jagged_tensor(
            self._keys, self._strides, self._samples, self._by_offsets(), self._variable, self._inverse
        )

    @follows_data
    def __repr__(self) -> str:
        return printing.keyed_jagged_tensor(
            self._keys, self._strides, self._samples, self._by_offsets(), self._variable
        )

    # Other libraries. What comes in is on the host.

    @classmethod
    def _converted(cls, keys: Sequence[str], arrays: Arrays, marks: dict[str, Marks]) -> Self:
        """The batch that a reader gave, in which every key has a bag for each sample."""
        stride = arrays.num_bags // len(keys) if keys else 0
        batch = cls._trusted(tuple(keys), (stride,) * len(keys), arrays)
        batch._marks = marks
        return batch

    @classmethod
    def from_arrow(
        cls, table: Frame, *, weights: Weights | None = None, encoders: Encoders | None = None
    ) -> Self:
        """From an Arrow table, record batch or stream. Otherwise as `from_frame`."""
        return cls._converted(*columns.from_columns(arrow_columns(table), weights, encoders))

    @classmethod
    def from_frame(
        cls, frame: Frame, *, weights: Weights | None = None, encoders: Encoders | None = None
    ) -> Self:
        """From a pandas or Polars frame, Awkward records or a dict of columns: a key per column.

        A cell is an id or a list of ids; missing ones are left out. `weights[key]` is a column, or
        the name of one. `encoders[key]`, such as a Vocabulary, maps the key's raw ids to rows.
        """
        return cls._converted(*columns.from_columns(frame_columns(frame), weights, encoders))

    @classmethod
    def from_pairs(
        cls,
        samples: ColumnData,
        ids: Frame,
        *,
        weights: Weights | ColumnData | None = None,
        num_samples: int | None = None,
        encoders: Encoders | None = None,
    ) -> Self:
        """From long format: line i adds `ids[key][i]`, with `weights[i]`, to sample `samples[i]`."""
        return cls._converted(*columns.from_pairs(samples, ids, weights, num_samples, encoders))

    @classmethod
    def from_padded(
        cls, arrays: Mapping[str, ColumnData], padding_value: float, *, weights: Weights | None = None
    ) -> Self:
        """From `{key: 2-D ids}`, leaving out every cell that equals `padding_value`."""
        return cls._converted(*columns.from_padded(arrays, padding_value, weights))

    @classmethod
    def from_scipy(cls, matrices: Mapping[str, object], *, weighted: bool = True) -> Self:
        """From `{key: sparse matrix}`: rows are samples, columns are ids and entries are weights."""
        return cls._converted(*sparse.from_scipy(matrices, weighted))

    @classmethod
    def from_torchrec(cls, kjt: torchrec.KeyedJaggedTensor) -> Self:
        """From TorchRec's KeyedJaggedTensor, sharing the values and weights of one on the CPU."""
        return cls(**torchrec_batches.from_torchrec(kjt))

    def to_arrow(self) -> pyarrow.Table:
        """An Arrow table with a list column per key, and `<key>_weights` columns if weighted."""
        self._check_flat("to_arrow")
        batch = self.to(CPU).expand()
        return arrow.to_arrow(batch._keys, batch._strides, batch._by_offsets())

    def to_scipy(self, num_columns: int | Mapping[str, int]) -> dict[str, scipy.sparse.csr_array]:
        """`{key: csr_array}` holding the weights, or ones. A dict of widths also selects the keys."""
        self._check_flat("to_scipy")
        batch = self.to(CPU).expand()
        widths = num_columns if isinstance(num_columns, Mapping) else dict.fromkeys(self._keys, num_columns)
        tensors = batch.to_dict()
        return {key: sparse.to_scipy(key, look_up(key, tensors), width) for key, width in widths.items()}

    def to_torchrec(self) -> torchrec.KeyedJaggedTensor:
        """TorchRec's KeyedJaggedTensor, on the CPU."""
        batch = self.to(CPU)
        strides = batch._strides if batch._variable else None
        return torchrec_batches.to_torchrec(batch.keys(), strides, batch._inverse, batch._arrays())


BatchLike: TypeAlias = KeyedJaggedTensor | Mapping[str, JaggedTensor | ArrayLike]


def as_batch(data: BatchLike, needed: Collection[str] | None = None) -> KeyedJaggedTensor:
    """What a lookup reads: a batch, or the `needed` keys of a dict of ids. Its `_offsets` is set."""
    if isinstance(data, KeyedJaggedTensor):
        batch = data
    elif type(data) is dict or isinstance(data, Mapping):
        batch = _from_dict({key: data[key] for key in as_keys(data) if needed is None or key in needed})
    else:
        raise TypeError(
            "the batch must be a jagged.KeyedJaggedTensor, or a dict of ids by feature, "
            f"got {type(data).__module__}.{type(data).__name__}"
        )
    batch._check_flat("a lookup")
    if batch._offsets is None:
        batch.offsets()
    return batch


def _from_dict(data: dict[str, Any]) -> KeyedJaggedTensor:
    """Dense arrays and short lists have quick paths of their own. No device is read."""
    ids = data
    if not ids_by_key.are_dense(ids):
        if (arrays := columns.from_short_lists(data, {})) is not None:
            return KeyedJaggedTensor._converted(list(data), arrays, {})
        ids = ids_by_key.read(data)
        if not ids_by_key.are_dense(ids):
            return KeyedJaggedTensor.from_jt_dict(ids)
    strides, starts, arrays = ids_by_key.join_dense(list(ids.values()))
    batch = KeyedJaggedTensor._trusted(tuple(ids), strides, arrays)
    batch._offset_per_key = starts
    return batch


def trusted_batch(
    keys: Iterable[str],
    strides: Iterable[int],
    values: Array,
    weights: Array | None,
    offsets: Array,
    device: Device,
) -> KeyedJaggedTensor:
    """A batch made with no checks and no copies. `offsets` is contiguous, native int32 or int64."""
    arrays = Arrays(device, values, weights, None, offsets.view())
    return KeyedJaggedTensor._trusted(tuple(keys), tuple(strides), arrays)


def _as_key_positions(indices: Any, count: int) -> list[int]:
    if type(indices) is not list or set(map(type, indices)) != {int}:
        indices = to_host(as_integers(indices, "indices")).tolist()
    for k in indices:
        if not 0 <= k < count:
            raise IndexError(f"permute got the index {k}, but there are {count} keys")
    return indices


def _check_permutation(indices: Array, samples: int) -> None:
    if len(indices) != samples:
        raise ValueError(
            f"is_permutation=True needs one index for each of {samples} samples, got {len(indices)}"
        )
    if device_of(indices) is CPU:
        seen = np.zeros(samples, bool)
        seen[indices] = True
        if not seen.all():
            raise ValueError(f"is_permutation=True, but indices lacks sample {seen.argmin()}")


def _as_batches(given: Iterable[KeyedJaggedTensor]) -> list[KeyedJaggedTensor]:
    parts = [None] if isinstance(given, KeyedJaggedTensor) else list(given)
    if not all(isinstance(part, KeyedJaggedTensor) for part in parts):
        raise TypeError("expected a list of KeyedJaggedTensors")
    if not parts:
        raise ValueError("at least one KeyedJaggedTensor is needed")
    return parts  # type: ignore[return-value]


@follows_data
def _join_keys(parts: list[KeyedJaggedTensor]) -> KeyedJaggedTensor:
    samples = parts[0]._samples
    variable = any(part._variable for part in parts)
    has_inverse = any(part._inverse is not None for part in parts)
    if has_inverse or not variable:
        for part in parts:
            if part._common_samples("concat with inverse_indices") != samples:
                raise ValueError(
                    f"concat joins keys, so batch sizes must agree, but got {samples} and {part._samples}; "
                    "concat_batches joins samples"
                )
    keys = tuple([key for part in parts for key in part._keys])
    strides = tuple([stride for part in parts for stride in part._strides])
    batch = parts[0]._trusted(keys, strides, rearrange.join([part._arrays() for part in parts]), samples)
    batch._variable = variable
    if any(part._marks for part in parts):
        batch._marks = joined_marks((key, part._marks.get(key)) for part in parts for key in part._keys)
    if all(part._offset_per_key is not None for part in parts):
        batch._offset_per_key = (0, *accumulate([size for part in parts for size in part.length_per_key()]))
    if has_inverse:
        xp = batch._device.xp
        own_bags = xp.arange(samples, dtype=INT64)  # the inverse indices of a key whose bags are not shared
        rows = [xp.tile(own_bags, (len(x._keys), 1)) if x._inverse is None else x._inverse for x in parts]
        batch._inverse = read_only(xp.concatenate(rows))
        batch._samples = samples
        sizes = [x.length_per_key_or_none() if x._inverse is None else x._expanded_per_key for x in parts]
        if None not in sizes:
            batch._expanded_per_key = tuple([size for known in sizes for size in known or ()])
    return batch


@follows_data
def _join_samples(parts: list[KeyedJaggedTensor]) -> KeyedJaggedTensor:
    """The parts have no inverse indices."""
    keys = parts[0]._keys
    for part in parts:
        if part._keys != keys:
            raise ValueError(
                "concat_batches needs the same keys in the same order, "
                f"got {listed(keys)} and {listed(part._keys)}"
            )
    samples = sum(part._common_samples("concat_batches") for part in parts)
    # Put the parts end to end, as one batch that has each key many times. Then bring equal keys together.
    strides = tuple([stride for part in parts for stride in part._strides])
    joined = parts[0]._trusted(keys * len(parts), strides, rearrange.join([part._arrays() for part in parts]))
    order = [i * len(keys) + k for k in range(len(keys)) for i in range(len(parts))]
    batch = parts[0]._with_samples(samples, joined.permute(order)._arrays())
    if any(part._marks for part in parts):
        batch._marks = joined_marks((key, part._marks.get(key)) for part in parts for key in keys)
    if all(part._offset_per_key is not None for part in parts):
        batch._offset_per_key = tuple(map(sum, zip(*[part._starts() for part in parts])))
    return batch
