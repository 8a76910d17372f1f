"""A batch of bags for several features."""

from bisect import bisect
from collections.abc import Iterable, Iterator, Mapping
from itertools import accumulate, pairwise
from typing import Any, overload

import numpy as np

from jagged._arguments import as_keys, as_size_or_none, as_strides, position_of, read_only
from jagged._containers import by_key as _by_key
from jagged._containers import by_sample as _by_sample
from jagged._containers import convert as _convert
from jagged._containers import html as _html
from jagged._containers import lists as _lists
from jagged._containers.container import Container
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._containers.printing import abridged, bags_text, fault_text
from jagged._ops import faults, inverse
from jagged._ops.layout import Bags
from jagged._ops.unwrap import unwrap
from jagged.backend.devices import CPU, Device, get_device, move
from jagged.backend.dtypes import INT64, Array


class KeyedJaggedTensor(Container):
    """A bag of values for each key and sample. All bags of the first key come first.

    >>> batch = KeyedJaggedTensor(["user", "clicked"], [0, 5, 3, 7], lengths=[1, 1, 2, 0])
    >>> batch
    KeyedJaggedTensor({
        'user': [[0], [5]],
        'clicked': [[3, 7], []],
    }, stride=2, dtype=int64, device='cpu')

    With `stride_per_key`, each key has its own number of bags, and `inverse_indices[k, b]` says
    which bag of key k belongs to sample b. Values and weights are shared with the caller;
    everything else is copied.
    """

    _keys: tuple[str, ...]
    _strides: tuple[int, ...]  # bags per key
    _keyless_stride = 0  # the number of samples, when there is no key to tell it
    _variable = False  # whether stride_per_key was given
    _inverse_indices: Array | None = None  # (keys, samples), in the order of _keys
    _offset_per_key: list[int] | None = None
    _expanded_per_key: list[int] | None = None  # values per key, once inverse indices are applied

    def __init__(
        self,
        keys: Iterable[str],
        values: Any,
        weights: Any = None,
        lengths: Any = None,
        offsets: Any = None,
        *,
        stride_per_key: Iterable[int] | None = None,
        inverse_indices: Any = None,
    ) -> None:
        self._keys = keys = as_keys(keys)
        self._strides = as_strides(
            len(keys), self._take(values, weights, lengths, offsets, (1,)), stride_per_key
        )
        self._variable = stride_per_key is not None
        self._validate()
        if inverse_indices is not None:
            self._inverse_indices = inverse.as_inverse(
                inverse_indices, keys, self._strides, self._device, self._fault
            )

    @classmethod
    def _from_bags(
        cls, keys: tuple[str, ...], strides: tuple[int, ...], bags: Bags, keyless_stride: int = 0
    ) -> "KeyedJaggedTensor":
        self = cls.__new__(cls)
        self._keys, self._strides, self._keyless_stride = keys, strides, keyless_stride
        self._adopt(bags)
        return self

    @classmethod
    def _trusted(
        cls,
        keys: Iterable[str],
        values: Array,
        weights: Array | None,
        offsets: Array,
        strides: Iterable[int],
        device: Device,
    ) -> "KeyedJaggedTensor":
        """No checks and no copies. `offsets` is contiguous, native int32 or int64."""
        return cls._from_bags(
            tuple(keys), tuple(strides), Bags(device, values, weights, None, offsets.view())
        )

    @classmethod
    def from_lists(
        cls, data: Mapping[str, Any], weights: Mapping[str, Any] | None = None
    ) -> "KeyedJaggedTensor":
        """From `{key: [bag, ...]}`, and weights nested likewise. Keys left out of `weights` get ones."""
        if type(data) is not dict and not isinstance(data, Mapping):
            raise TypeError(f"from_lists takes a dict from key to a list of bags, got {type(data).__name__}")
        keys = as_keys(data)
        values, flat_weights, lengths = _lists.flatten(data, weights, keys)
        strides = as_strides(len(keys), len(lengths), None)
        return cls._from_bags(keys, strides, Bags(CPU, values, flat_weights, lengths, None))

    @classmethod
    def from_lengths_sync(
        cls, keys: Iterable[str], values: Any, lengths: Any, weights: Any = None, **options: Any
    ) -> "KeyedJaggedTensor":
        """Construct from lengths, then `sync`."""
        return cls(keys, values, weights, lengths=lengths, **options).sync()

    @classmethod
    def from_offsets_sync(
        cls, keys: Iterable[str], values: Any, offsets: Any, weights: Any = None, **options: Any
    ) -> "KeyedJaggedTensor":
        """Construct from offsets, then `sync`."""
        return cls(keys, values, weights, offsets=offsets, **options).sync()

    @classmethod
    def from_jt_dict(cls, jt_dict: Mapping[str, JaggedTensor]) -> "KeyedJaggedTensor":
        """The inverse of `to_dict`. Tensors of different sizes give a batch size per key."""
        return _by_key.from_jt_dict(cls, jt_dict)

    # Shape

    def keys(self) -> list[str]:
        return list(self._keys)

    def stride(self) -> int:
        """The number of samples: that of `inverse_indices` if any, else the most bags of any key."""
        if self._inverse_indices is not None:
            return self._inverse_indices.shape[1]
        return max(self._strides, default=self._keyless_stride)

    def stride_per_key(self) -> list[int]:
        """The number of bags that each key stores."""
        return list(self._strides)

    def variable_stride_per_key(self) -> bool:
        """Whether keys may store other than one bag per sample."""
        return self._variable or self._inverse_indices is not None or len(set(self._strides)) > 1

    def _samples(self, purpose: str) -> int:
        """The stride, for a call that needs to know which bags make up a sample."""
        if self._inverse_indices is None and len(set(self._strides)) > 1:
            sizes = dict(zip(self._keys, self._strides))
            raise ValueError(f"{purpose} needs one batch size for all keys, or inverse_indices; got {sizes}")
        return self.stride()

    def inverse_indices(self) -> tuple[list[str], Array]:
        """The keys, and a `(keys, samples)` array. Raises ValueError if there is none."""
        if self._inverse_indices is None:
            raise ValueError("this KeyedJaggedTensor has no inverse_indices")
        return self.keys(), self._inverse_indices

    def inverse_indices_or_none(self) -> tuple[list[str], Array] | None:
        return None if self._inverse_indices is None else self.inverse_indices()

    def _key_bags(self) -> list[int]:
        """The first bag of each key, and the total."""
        return [0, *accumulate(self._strides)]

    def _key_offsets(self) -> list[int]:
        """`offset_per_key`. The host, where it costs no wait, leaves the public cache as it is."""
        if self._offset_per_key is not None:
            return self._offset_per_key
        offsets, firsts = self.offsets(), self._key_bags()
        if self._device is CPU:
            return list(map(offsets.item, firsts))
        self._offset_per_key = faults.read(offsets[self._device.put(np.array(firsts, INT64))], self._fault)
        return self._offset_per_key

    def sync(self) -> "KeyedJaggedTensor":
        """Compute and cache `length_per_key` and `offset_per_key`. On a device, that is one read."""
        self._offset_per_key = self._key_offsets()
        return self

    def offset_per_key(self) -> list[int]:
        """Where each key's values start, and the total."""
        return list(self.sync()._key_offsets())

    def length_per_key(self) -> list[int]:
        """The number of values of each key."""
        return [end - start for start, end in pairwise(self.offset_per_key())]

    def offset_per_key_or_none(self) -> list[int] | None:
        return None if self._offset_per_key is None else self.offset_per_key()

    def length_per_key_or_none(self) -> list[int] | None:
        return None if self._offset_per_key is None else self.length_per_key()

    # By key

    def _run(self, first: int, end: int, start: int, stop: int) -> Bags:
        """Bags `first` to `end`, which hold values `start` to `stop`, as views."""
        weights = None if self._weights is None else self._weights[start:stop]
        return Bags(
            self._device, self._values[start:stop], weights, self.lengths()[first:end], None, self._fault
        )

    @overload
    def __getitem__(self, key: str) -> JaggedTensor: ...

    @overload
    def __getitem__(self, key: slice) -> "KeyedJaggedTensor": ...

    def __getitem__(self, key: str | slice) -> "JaggedTensor | KeyedJaggedTensor":
        """The bags that a key stores, as views; or a slice of the samples, as a copy."""
        if isinstance(key, slice):
            return self.index_select(np.arange(*key.indices(self.stride())))
        if not isinstance(key, str):
            raise TypeError(f"index with a key or a slice of samples, not {key!r}; see also index_select")
        k = position_of(key, self._keys)
        return JaggedTensor._from_bags(
            self._run(*self._key_bags()[k : k + 2], *self.offset_per_key()[k : k + 2])
        )

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def to_dict(self) -> dict[str, JaggedTensor]:
        """`{key: self[key]}`."""
        runs = zip(self._keys, pairwise(self._key_bags()), pairwise(self.offset_per_key()))
        return {key: JaggedTensor._from_bags(self._run(*bags, *values)) for key, bags, values in runs}

    def to_lists(self) -> dict[str, list[list[Any]]]:
        """The stored values as `{key: [bag, ...]}`: the inverse of `from_lists`."""
        bags = self._lists(self._values)
        return {key: bags[first:end] for key, (first, end) in zip(self._keys, pairwise(self._key_bags()))}

    def permute(self, indices: Any, *, permuted_lengths_sum: int | None = None) -> "KeyedJaggedTensor":
        """A copy that holds the keys at `indices`, which may repeat or omit some.

        A device is read only if they do, and neither `length_per_key` nor the sum is known.
        """
        return _by_key.permute(self, indices, as_size_or_none(permuted_lengths_sum, "permuted_lengths_sum"))

    def split(self, segments: Iterable[int]) -> list["KeyedJaggedTensor"]:
        """Views of consecutive keys, `segments[i]` of them in part i."""
        return _by_key.split(self, segments)

    @staticmethod
    def concat(kjt_list: Iterable["KeyedJaggedTensor"]) -> "KeyedJaggedTensor":
        """The keys of several batches of the same samples."""
        return _by_key.concat(_by_key.as_batches(KeyedJaggedTensor, kjt_list))

    # By sample

    def index_select(
        self, indices: Any, selected_lengths_sum: int | None = None, *, is_permutation: bool = False
    ) -> "KeyedJaggedTensor":
        """The samples `indices` of every key, in any order, repeats allowed.

        A device is not read if `selected_lengths_sum` gives the result's number of values, or
        `is_permutation` promises each sample once. The result stores a bag for every sample.

        >>> KeyedJaggedTensor.from_lists({"a": [[1, 2], [3]]}).index_select([1, 1, 0]).to_lists()
        {'a': [[3], [3], [1, 2]]}
        """
        size = as_size_or_none(selected_lengths_sum, "selected_lengths_sum")
        return _by_sample.index_select(self, indices, size, is_permutation)

    def batches(
        self, batch_size: int, *, shuffle: bool = False, seed: Any = None
    ) -> Iterator[tuple[np.ndarray, "KeyedJaggedTensor"]]:
        """One pass over the samples, as `(sample_indices, batch)`. The last batch may be smaller."""
        return _by_sample.batches(self, batch_size, shuffle, seed)

    @staticmethod
    def concat_batches(kjt_list: Iterable["KeyedJaggedTensor"]) -> "KeyedJaggedTensor":
        """The samples of several batches with the same keys."""
        return _by_sample.concat_batches(_by_key.as_batches(KeyedJaggedTensor, kjt_list))

    def keep_last(
        self, n: int | Mapping[str, int], kept_lengths_sum: int | None = None
    ) -> "KeyedJaggedTensor":
        """The last `n` values of each bag. A dict gives `n` by key, and leaves other keys whole."""
        return _by_sample.keep_last(self, n, as_size_or_none(kept_lengths_sum, "kept_lengths_sum"))

    def expand(self, expanded_lengths_sum: int | None = None) -> "KeyedJaggedTensor":
        """The same batch with `inverse_indices` applied, so that every sample has bags of its own."""
        if self._inverse_indices is None:
            return self
        return _by_sample.expand(self, as_size_or_none(expanded_lengths_sum, "expanded_lengths_sum"))

    # Whole batch

    def to(self, device: Any) -> "KeyedJaggedTensor":
        """This batch on "cpu" or "cuda"."""
        device = get_device(device)
        if device is self._device:
            return self
        moved = self._from_bags(self._keys, self._strides, self._moved(device), self.stride())
        moved._offset_per_key, moved._variable = self._offset_per_key, self._variable
        if self._inverse_indices is not None:
            moved._inverse_indices = read_only(move(self._inverse_indices, device))
            moved._expanded_per_key = (
                _by_sample.expanded_per_key(self) if self._device is CPU else self._expanded_per_key
            )
        return moved

    def unwrap(self, index_dtype: Any = None) -> tuple[Array, Array]:
        """The stored `(indices, offsets)` in one dtype: that of the values, unless given.

        A value or offset that does not fit raises OverflowError. Only narrowing reads a device.
        """
        return unwrap(self._bags(), index_dtype, self._describe_bag)

    def _describe_bag(self, bag: int) -> str:
        firsts = self._key_bags()
        k = bisect(firsts, bag) - 1
        return f"key {self._keys[k]!r}, sample {bag - firsts[k]}"

    def _repr_html_(self) -> str:
        return _html.keyed_jagged_tensor(self)

    def __repr__(self) -> str:
        if text := fault_text("KeyedJaggedTensor", self._fault, self._raise_fault):
            return text
        firsts = self._key_bags()

        def line(k: int) -> str:
            offsets = self.offsets()[firsts[k] : firsts[k + 1] + 1]
            weights = "" if self._weights is None else f" weights={bags_text(self._weights, offsets)},"
            return f"    {self._keys[k]!r}: {bags_text(self._values, offsets)},{weights}"

        summary = f"stride={self.stride()}, dtype={self._values.dtype}, device={self.device()!r}"
        if self.variable_stride_per_key():
            summary += (
                f", stride_per_key=[{', '.join(abridged(len(self._keys), lambda k: str(self._strides[k])))}]"
            )
        return "\n".join(["KeyedJaggedTensor({", *abridged(len(self._keys), line, 6), f"}}, {summary})"])

    # Other libraries. What comes in is on the host.

    @classmethod
    def from_arrow(
        cls,
        table: Any,
        *,
        weights: Mapping[str, Any] | None = None,
        encoders: _convert.Encoders | None = None,
    ) -> "KeyedJaggedTensor":
        """From an Arrow table, record batch or stream. Otherwise as `from_frame`."""
        return cls(**_convert.from_columns(_convert.arrow_columns(table), weights, encoders))

    @classmethod
    def from_frame(
        cls,
        frame: Any,
        *,
        weights: Mapping[str, Any] | None = None,
        encoders: _convert.Encoders | None = None,
    ) -> "KeyedJaggedTensor":
        """From a pandas or Polars frame, Awkward records or a dict of columns: a key per column.

        A cell is an id or a list of ids; missing ones are left out. `weights[key]` is a column, or
        the name of one. `encoders[key]`, such as a Vocabulary, maps the key's raw ids to rows.
        """
        return cls(**_convert.from_columns(_convert.frame_columns(frame), weights, encoders))

    @classmethod
    def from_pairs(
        cls,
        samples: Any,
        ids: Any,
        *,
        weights: Any = None,
        num_samples: int | None = None,
        encoders: _convert.Encoders | None = None,
    ) -> "KeyedJaggedTensor":
        """From long format: line i adds `ids[key][i]`, with `weights[i]`, to sample `samples[i]`."""
        return cls(**_convert.from_pairs(samples, ids, weights, num_samples, encoders))

    @classmethod
    def from_padded(
        cls, arrays: Mapping[str, Any], padding_value: float, *, weights: Mapping[str, Any] | None = None
    ) -> "KeyedJaggedTensor":
        """From `{key: 2-D ids}`, leaving out every cell that equals `padding_value`."""
        return cls(**_convert.from_padded(arrays, padding_value, weights))

    @classmethod
    def from_scipy(cls, matrices: Mapping[str, Any], *, weighted: bool = True) -> "KeyedJaggedTensor":
        """From `{key: sparse matrix}`: rows are samples, columns are ids and entries are weights."""
        return cls(**_convert.from_scipy(matrices, weighted))

    @classmethod
    def from_torchrec(cls, kjt: Any) -> "KeyedJaggedTensor":
        """From TorchRec's KeyedJaggedTensor, sharing the values and weights of one on the CPU."""
        return cls(**_convert.from_torchrec(kjt))

    def to_arrow(self) -> Any:
        """An Arrow table with a list column per key, and `<key>_weights` columns if weighted."""
        return _convert.to_arrow(self.to(CPU).expand())

    def to_scipy(self, num_columns: int | Mapping[str, int]) -> dict[str, Any]:
        """`{key: csr_array}` holding the weights, or ones. A dict of widths also selects the keys."""
        return _convert.to_scipy(self.to(CPU).expand(), num_columns)

    def to_torchrec(self) -> Any:
        """TorchRec's KeyedJaggedTensor, on the CPU."""
        return _convert.to_torchrec(self.to(CPU))
