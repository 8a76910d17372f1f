"""A batch of bags for several features."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, Self, overload

import numpy as np
from numpy.typing import DTypeLike

from jagged._arguments import ArrayLike, DeviceLike, as_keys, as_size_or_none, as_strides, checked_integer
from jagged._containers import by_key, by_sample, convert, html, lists, printing
from jagged._containers.by_key import Keyed
from jagged._containers.container import Container, as_bags, as_lists, bags_of, blanked, checked, flat, moved
from jagged._containers.convert import Encoders, Weights
from jagged._containers.jagged_tensor import JaggedTensor, jagged_tensor_of
from jagged._containers.key_layout import KeyLayout, layout_from, layout_state, look_up
from jagged._containers.marks import Mark, joined_marks
from jagged._containers.state import State
from jagged._ops import inverse, select
from jagged._ops.layout import Bags
from jagged._ops.unwrap import unwrap
from jagged.backend.devices import CPU, follows_data, get_device
from jagged.backend.dtypes import INT64, Array

if TYPE_CHECKING:
    import pyarrow
    import scipy.sparse
    import torchrec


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

    _layout = KeyLayout((), (), 0)
    _marks: dict[str, Mark] = {}  # noqa: RUF012  # for the keys that hold encoded rows; never changed in place

    def __init__(
        self,
        keys: Iterable[str],
        values: ArrayLike,
        weights: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        offsets: ArrayLike | None = None,
        *,
        stride_per_key: Iterable[int] | None = None,
        inverse_indices: ArrayLike | tuple[Sequence[str], ArrayLike] | None = None,
    ) -> None:
        keys, bags = as_keys(keys), as_bags(values, weights, lengths, offsets)
        if bags.weights is not None and bags.weights.ndim > bags.values.ndim:
            raise ValueError(f"weights must be 1-D, as the values are, got shape {bags.weights.shape}")
        strides, variable = as_strides(len(keys), bags.num_bags, stride_per_key), stride_per_key is not None
        layout = KeyLayout(keys, strides, (max(strides) if variable else strides[0]) if keys else 0, variable)
        self._hold(checked(bags, layout.describe))
        if inverse_indices is not None:
            rows = inverse.as_inverse(
                *inverse.named(inverse_indices, keys), keys, strides, self._device, self._bags.fault
            )
            layout = KeyLayout(keys, strides, rows.shape[1], True, None, rows)
        self._layout = layout

    @classmethod
    def _of(cls, layout: KeyLayout, bags: Bags) -> Self:
        self = cls.__new__(cls)
        self._layout = layout
        self._hold(bags)
        return self

    def _like(self, layout: KeyLayout, bags: Bags) -> Self:
        """A batch made from this one, whose keys keep their marks."""
        batch = self._of(layout, bags)
        if self._marks:
            batch._marks = {key: self._marks[key] for key in layout.keys if key in self._marks}
        return batch

    @classmethod
    def _from_reader(cls, arguments: dict[str, Any]) -> Self:
        marks = arguments.pop("marks")
        batch = cls(**arguments)
        batch._marks = marks
        return batch

    @classmethod
    def from_lists(cls, data: lists.BagsByKey, weights: lists.BagsByKey | None = None) -> Self:
        """From `{key: [bag, ...]}`, and weights nested likewise. Keys left out of `weights` get ones."""
        return cls._of(*lists.flatten(data, weights))

    @classmethod
    def from_lengths_sync(
        cls,
        keys: Iterable[str],
        values: ArrayLike,
        lengths: ArrayLike,
        weights: ArrayLike | None = None,
        **options: Any,
    ) -> Self:
        """Construct from lengths, then `sync`."""
        return cls(keys, values, weights, lengths=lengths, **options).sync()

    @classmethod
    def from_offsets_sync(
        cls,
        keys: Iterable[str],
        values: ArrayLike,
        offsets: ArrayLike,
        weights: ArrayLike | None = None,
        **options: Any,
    ) -> Self:
        """Construct from offsets, then `sync`."""
        return cls(keys, values, weights, offsets=offsets, **options).sync()

    @classmethod
    @follows_data
    def from_jt_dict(cls, jt_dict: Mapping[str, JaggedTensor]) -> Self:
        """The inverse of `to_dict`. Tensors of different sizes give a batch size per key."""
        for key, tensor in jt_dict.items():
            if not isinstance(tensor, JaggedTensor):
                raise TypeError(f"key {key!r} must hold a JaggedTensor, got {type(tensor).__name__}")
        parts = [bags_of(tensor) for tensor in jt_dict.values()]
        batch = cls._of(*by_key.from_parts(as_keys(jt_dict), parts)) if parts else cls([], []).sync()
        batch._marks = joined_marks((key, tensor._mark) for key, tensor in jt_dict.items())
        return batch

    @classmethod
    @follows_data
    def empty_like(cls, kjt: "KeyedJaggedTensor", device: DeviceLike | None = None) -> Self:
        """No keys, with the stride and dtypes of `kjt`. With a `device`, its bags there, holding zeros."""
        layout = KeyLayout((), (), kjt.stride()) if device is None else kjt._layout
        return cls._of(layout, blanked(kjt._bags, device is not None)).to(device or kjt._device)

    def _state(self) -> State:
        state = super()._state()
        return layout_state(state.pop("_layout")) | state

    def _restore(self, state: State) -> None:
        self._layout = layout_from(state)
        super()._restore(state)

    # Shape

    def keys(self) -> list[str]:
        """The keys, in the order of their bags."""
        return list(self._layout.keys)

    def stride(self) -> int:
        """The number of samples: that of `inverse_indices` if any, else the most bags of any key."""
        return self._layout.samples

    def stride_per_key(self) -> list[int]:
        """The number of bags that each key stores."""
        return list(self._layout.strides)

    def variable_stride_per_key(self) -> bool:
        """Whether keys may store other than one bag per sample."""
        return self._layout.variable

    def inverse_indices(self) -> tuple[list[str], Array]:
        """The keys, and a `(keys, samples)` array. Raises ValueError if there is none."""
        if self._layout.inverse is None:
            raise ValueError("this KeyedJaggedTensor has no inverse_indices")
        return self.keys(), self._layout.inverse

    def inverse_indices_or_none(self) -> tuple[list[str], Array] | None:
        """`inverse_indices`, if there are any."""
        return None if self._layout.inverse is None else self.inverse_indices()

    def size_in_bytes(self) -> int:
        """The bytes of the values, weights and inverse indices, and of the lengths and offsets held now."""
        return super().size_in_bytes() + getattr(self._layout.inverse, "nbytes", 0)

    def sync(self) -> Self:
        """Compute and cache `length_per_key` and `offset_per_key`. On a device, that is one read."""
        if self._layout.starts is None:
            self._layout = self._layout._replace(starts=by_key.read_starts(*records_of(self)))
        return self

    def offset_per_key(self) -> list[int]:
        """Where each key's values start, and the total."""
        return list(by_key.read_starts(self.sync()._layout, self._bags))

    def length_per_key(self) -> list[int]:
        """The number of values of each key."""
        return [end - start for start, end in pairwise(self.offset_per_key())]

    def offset_per_key_or_none(self) -> list[int] | None:
        """`offset_per_key`, if it is cached."""
        return None if self._layout.starts is None else list(self._layout.starts)

    def length_per_key_or_none(self) -> list[int] | None:
        """`length_per_key`, if it is cached."""
        return self._layout.sizes()

    # By key

    @overload
    def __getitem__(self, key: str) -> JaggedTensor: ...

    @overload
    def __getitem__(self, key: slice | Array | list[int] | list[bool] | range) -> Self: ...

    def __getitem__(self, key: str | slice | Array | list[int] | list[bool] | range) -> JaggedTensor | Self:
        """A key's stored bags, as views; or a copy of the samples that a slice, list or mask selects."""
        if not isinstance(key, str):
            return self.index_select(select.subscript(key, self.stride(), "a key"))
        k = look_up(key, self._layout.positions)
        return jagged_tensor_of(
            by_key.views(self.sync()._layout, self._with_lengths(), k, k + 1), self._marks.get(key)
        )

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and key in self._layout.positions

    def to_dict(self) -> dict[str, JaggedTensor]:
        """`{key: self[key]}`."""
        layout, bags = self.sync()._layout, self._with_lengths()
        return {
            key: jagged_tensor_of(by_key.views(layout, bags, k, k + 1), self._marks.get(key))
            for k, key in enumerate(layout.keys)
        }

    @follows_data
    def to_lists(self) -> dict[str, list[list[Any]]]:
        """The stored values as `{key: [bag, ...]}`: the inverse of `from_lists`."""
        bags, layout = as_lists(self._with_offsets()), self._layout
        return {key: bags[first:end] for key, (first, end) in zip(layout.keys, pairwise(layout.firsts))}

    @follows_data
    def permute(self, indices: ArrayLike, *, permuted_lengths_sum: int | None = None) -> Self:
        """A copy that holds the keys at `indices`, which may repeat or omit some.

        A device is read only if they do, and neither `length_per_key` nor the sum is known.
        """
        size, count = as_size_or_none(permuted_lengths_sum, "permuted_lengths_sum"), len(self._layout.keys)
        rows = by_key.as_rows(indices, count)
        if size is None and self._device is not CPU and sorted(rows) != list(range(count)):
            self.sync()
        return self._like(*by_key.permute(self._layout, self._complete(), rows, size))

    def split(self, segments: Iterable[int]) -> list[Self]:
        """Views of consecutive keys, `segments[i]` of them in part i."""
        if len(cuts := by_key.as_cuts(segments, len(self._layout.keys))) == 1:
            return [self]
        layout, bags = self.sync()._layout, self._with_lengths()
        return [self._like(layout.pick(range(*cut)), by_key.views(layout, bags, *cut)) for cut in cuts]

    @staticmethod
    def concat(kjt_list: Iterable["KeyedJaggedTensor"]) -> "KeyedJaggedTensor":
        """The keys of several batches of the same samples."""
        return _joined(by_key.concat, _as_batches(kjt_list))

    @follows_data
    def with_weights(self, weights: ArrayLike | Mapping[str, ArrayLike | None] | None) -> Self:
        """The same bags, not copied, with other weights: one for each stored value, or None for none.

        A dict gives them by key, flat or with a row for each bag. Other keys keep theirs, or get ones.

        >>> KeyedJaggedTensor.from_lists({"a": [[1, 2]], "b": [[3]]}).with_weights({"b": [0.5]}).weights()
        array([1. , 1. , 0.5], dtype=float32)
        """
        if isinstance(weights, Mapping):
            weights = by_key.merged_weights(self.sync()._layout, self._with_lengths(), weights)
        elif weights is not None:
            weights = by_key.all_weights(self._bags, weights)
        return self._like(self._layout, self._bags._replace(weights=weights))

    # By sample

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
        if is_permutation and size is None:
            size = expanded_size(self)
        return self._like(*by_sample.index_select(*records_of(self), indices, size, is_permutation))

    @follows_data
    def batches(
        self, batch_size: int, *, shuffle: bool = False, seed: int | np.random.Generator | None = None
    ) -> Iterator[tuple[np.ndarray, Self]]:
        """One pass over the samples, as `(sample_indices, batch)`. The last batch may be smaller.

        The indices are NumPy's. `seed` may be a `Generator`, for a new order in each epoch.
        """
        step, samples = checked_integer(batch_size, "batch_size", 1), self._layout.common_samples("batches")
        order = np.random.default_rng(seed).permutation(samples) if shuffle else np.arange(samples)
        parts = (order[first : first + step] for first in range(0, samples, step))
        if self._device is CPU:
            return ((part, self.index_select(part)) for part in parts)
        # One read now, instead of one for each batch.
        sizes = np.array(by_sample.totals(self._layout, self._complete(), per_key=False), INT64)
        return ((part, self.index_select(part, int(sizes[part].sum()))) for part in parts)

    @staticmethod
    def concat_batches(kjt_list: Iterable["KeyedJaggedTensor"]) -> "KeyedJaggedTensor":
        """The samples of several batches that have the same keys in the same order."""
        return _joined(by_sample.concat_batches, [part.expand() for part in _as_batches(kjt_list)])

    @follows_data
    def keep_last(self, n: int | Mapping[str, int], kept_lengths_sum: int | None = None) -> Self:
        """The last `n` values of each bag. A dict gives `n` by key, and leaves other keys whole."""
        size = as_size_or_none(kept_lengths_sum, "kept_lengths_sum")
        return self._like(*by_sample.keep_last(self._layout, self._complete(), n, size))

    @follows_data
    def expand(self, expanded_lengths_sum: int | None = None) -> Self:
        """The same batch with `inverse_indices` applied, so that every sample has bags of its own."""
        if self._layout.inverse is None:
            return self
        size = as_size_or_none(expanded_lengths_sum, "expanded_lengths_sum")
        if size is None and self._device is not CPU:
            size = expanded_size(self)
        return self._like(*by_sample.expand(*records_of(self), size))

    # Whole batch

    @follows_data
    def to(self, device: DeviceLike) -> Self:
        """This batch on "cpu", "cuda" or a numbered GPU such as "cuda:1".

        A batch that is there already is returned as it is. A host batch of up to 4 MiB goes in one upload.
        """
        if (target := get_device(device)) is self._device:
            return self
        if self._device is CPU:
            expanded_size(self)  # learnt here, it spares the device a read
        bags, rows = moved(self._bags, target, self._layout.inverse)
        return self._like(self._layout if rows is None else self._layout._replace(inverse=rows), bags)

    @follows_data
    def unwrap(self, index_dtype: DTypeLike | None = None) -> tuple[Array, Array]:
        """The stored `(indices, offsets)` in one dtype: that of the values, unless given.

        A value or offset that does not fit raises OverflowError. Only narrowing reads a device.
        """
        return unwrap(flat(self, "unwrap")._with_offsets(), index_dtype, self._layout.describe)

    @follows_data
    def _repr_html_(self) -> str:
        return html.keyed_jagged_tensor(*records_of(self))

    @follows_data
    def __repr__(self) -> str:
        return printing.keyed_jagged_tensor(*records_of(self))

    # Other libraries. What comes in is on the host.

    @classmethod
    def from_arrow(
        cls, table: object, *, weights: Weights | None = None, encoders: Encoders | None = None
    ) -> Self:
        """From an Arrow table, record batch or stream. Otherwise as `from_frame`."""
        return cls._from_reader(convert.from_columns(convert.arrow_columns(table), weights, encoders))

    @classmethod
    def from_frame(
        cls, frame: object, *, weights: Weights | None = None, encoders: Encoders | None = None
    ) -> Self:
        """From a pandas or Polars frame, Awkward records or a dict of columns: a key per column.

        A cell is an id or a list of ids; missing ones are left out. `weights[key]` is a column, or
        the name of one. `encoders[key]`, such as a Vocabulary, maps the key's raw ids to rows.
        """
        return cls._from_reader(convert.from_columns(convert.frame_columns(frame), weights, encoders))

    @classmethod
    def from_pairs(
        cls,
        samples: object,
        ids: object,
        *,
        weights: object = None,
        num_samples: int | None = None,
        encoders: Encoders | None = None,
    ) -> Self:
        """From long format: line i adds `ids[key][i]`, with `weights[i]`, to sample `samples[i]`."""
        return cls._from_reader(convert.from_pairs(samples, ids, weights, num_samples, encoders))

    @classmethod
    def from_padded(
        cls, arrays: Mapping[str, object], padding_value: float, *, weights: Weights | None = None
    ) -> Self:
        """From `{key: 2-D ids}`, leaving out every cell that equals `padding_value`."""
        return cls._from_reader(convert.from_padded(arrays, padding_value, weights))

    @classmethod
    def from_scipy(cls, matrices: Mapping[str, object], *, weighted: bool = True) -> Self:
        """From `{key: sparse matrix}`: rows are samples, columns are ids and entries are weights."""
        return cls(**convert.from_scipy(matrices, weighted))

    @classmethod
    def from_torchrec(cls, kjt: "torchrec.KeyedJaggedTensor") -> Self:
        """From TorchRec's KeyedJaggedTensor, sharing the values and weights of one on the CPU."""
        return cls(**convert.from_torchrec(kjt))

    def to_arrow(self) -> "pyarrow.Table":
        """An Arrow table with a list column per key, and `<key>_weights` columns if weighted."""
        return convert.to_arrow(flat(self, "to_arrow").to(CPU).expand())

    def to_scipy(self, num_columns: int | Mapping[str, int]) -> dict[str, "scipy.sparse.csr_array"]:
        """`{key: csr_array}` holding the weights, or ones. A dict of widths also selects the keys."""
        return convert.to_scipy(*records_of(flat(self, "to_scipy").to(CPU).expand().sync()), num_columns)

    def to_torchrec(self) -> "torchrec.KeyedJaggedTensor":
        """TorchRec's KeyedJaggedTensor, on the CPU."""
        return convert.to_torchrec(*records_of(self.to(CPU)))


def batch_of(layout: KeyLayout, bags: Bags) -> KeyedJaggedTensor:
    """No checks and no copies."""
    return KeyedJaggedTensor._of(layout, bags)


def records_of(batch: KeyedJaggedTensor) -> Keyed:
    """A batch's layout, and its bags with offsets."""
    return batch._layout, batch._with_offsets()


@follows_data
def expanded_size(batch: KeyedJaggedTensor) -> int:
    """The number of values once inverse indices are applied. A device is read at most once per batch."""
    layout = batch._layout
    if layout.inverse is None:
        return len(batch.values())
    if (sizes := layout.expanded) is None:
        sizes = tuple(by_sample.totals(*records_of(batch), per_key=True))
        batch._layout = layout._replace(expanded=sizes)
    return sum(sizes)


def _as_batches(given: Iterable[KeyedJaggedTensor]) -> list[KeyedJaggedTensor]:
    parts = [] if isinstance(given, KeyedJaggedTensor) else list(given)
    if isinstance(given, KeyedJaggedTensor) or not all(isinstance(part, KeyedJaggedTensor) for part in parts):
        raise TypeError("expected a list of KeyedJaggedTensors")
    if not parts:
        raise ValueError("at least one KeyedJaggedTensor is needed")
    return parts


@follows_data
def _joined(join: Callable[[list[Keyed]], Keyed], parts: list[KeyedJaggedTensor]) -> KeyedJaggedTensor:
    batch = parts[0]._of(*join([(part._layout, part._with_lengths()) for part in parts]))
    batch._marks = joined_marks((key, part._marks.get(key)) for part in parts for key in part._layout.keys)
    return batch
