"""Containers as `tbe` sees them: a typed view to read, and constructors that check nothing."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from jagged._arguments import ArrayLike, as_array, as_integers, as_keys, place, shared_device
from jagged._columns.messages import check_room
from jagged._containers import by_key, convert, lists
from jagged._containers.container import bags_of, flat
from jagged._containers.jagged_tensor import JaggedTensor, jagged_tensor_of
from jagged._containers.key_layout import layout_of
from jagged._containers.keyed_jagged_tensor import KeyedJaggedTensor, batch_of, records_of
from jagged._ops.layout import Bags, lengths_of, offsets_of
from jagged.backend.devices import Device, follows_data
from jagged.backend.dtypes import FLOAT32, INT64, Array

if TYPE_CHECKING:
    import torch
    import torchrec

BatchLike: TypeAlias = KeyedJaggedTensor | Mapping[str, JaggedTensor | ArrayLike]


class BatchView(NamedTuple):
    """What a KeyedJaggedTensor stores."""

    device: Device
    keys: tuple[str, ...]
    strides: tuple[int, ...]  # stored bags per key
    samples: int
    values: Array
    weights: Array | None
    offsets: Array
    inverse: Array | None  # (keys, samples): the bag, within its key, that a sample uses
    fault: Array | None  # the flag of a batch that was checked on a device; see raise_fault


def view_of(batch: KeyedJaggedTensor) -> BatchView:
    (keys, strides, samples, _, _, inverse, _), bags = records_of(batch)
    return BatchView(
        bags.device, keys, strides, samples, bags.values, bags.weights, offsets_of(bags), inverse, bags.fault
    )


def key_offsets(batch: KeyedJaggedTensor) -> list[int]:
    """Where each key's stored values start, and the total. A device is read at most once per batch."""
    return batch.offset_per_key()


def trusted_batch(
    keys: Iterable[str],
    strides: Iterable[int],
    values: Array,
    weights: Array | None,
    offsets: Array,
    device: Device,
) -> KeyedJaggedTensor:
    """No checks and no copies. `offsets` is contiguous, native int32 or int64."""
    return batch_of(
        layout_of(tuple(keys), tuple(strides)), Bags(device, values, weights, None, offsets.view())
    )


def trusted_jagged_tensor(
    device: Device, values: Array, lengths: Array, fault: Array | None = None
) -> JaggedTensor:
    return jagged_tensor_of(Bags(device, values, None, lengths.view(), None, fault))


def from_torchrec(
    kjt: "torchrec.KeyedJaggedTensor", to_array: Callable[["torch.Tensor"], Array]
) -> KeyedJaggedTensor:
    """TorchRec's batch, with each tensor converted by `to_array`."""
    return KeyedJaggedTensor(**convert.from_torchrec(kjt, to_array))


def as_batch(data: BatchLike, needed: Collection[str] | None = None) -> KeyedJaggedTensor:
    """A batch as it is, or one made of the `needed` keys of a dict of ids. Reads no device."""
    if isinstance(data, KeyedJaggedTensor):
        return flat(data, "a lookup")
    if not isinstance(data, Mapping):
        raise TypeError(
            "the batch must be a jagged.KeyedJaggedTensor, or a dict of ids by feature, "
            f"got {type(data).__module__}.{type(data).__name__}"
        )
    return _from_dict({key: data[key] for key in as_keys(data) if needed is None or key in needed})


@follows_data
def _from_dict(data: dict[str, JaggedTensor | ArrayLike]) -> KeyedJaggedTensor:
    if not data:
        return KeyedJaggedTensor([], [])
    arrays = {f"key {key!r}": x.values() if isinstance(x, JaggedTensor) else x for key, x in data.items()}
    device = shared_device(**arrays)
    check_room("the dict", sum([math.prod(getattr(array, "shape", (0,))) for array in arrays.values()]))
    parts = [_bags_of(key, ids, device) for key, ids in data.items()]
    if any(part.weights is not None for part in parts):
        parts = [
            part._replace(weights=device.xp.ones(len(part.values), FLOAT32)) if part.weights is None else part
            for part in parts
        ]
    batch = batch_of(*by_key.from_parts(tuple(data), parts))
    batch._marks = {key: x._mark for key, x in data.items() if isinstance(x, JaggedTensor) and x._mark}
    return flat(batch, "a lookup")


def _bags_of(key: str, ids: JaggedTensor | ArrayLike, device: Device) -> Bags:
    name = f"the ids of key {key!r}"
    if isinstance(ids, JaggedTensor):
        return bags_of(ids)._replace(values=as_integers(ids.values(), name))
    if isinstance(ids, list) and ids and isinstance(ids[0], list | tuple):  # bags, which may differ in length
        bags = lists.flatten({key: ids}, None)[1]
        values, lengths = as_integers(bags.values, name), lengths_of(bags)
        return Bags(device, device.put(values), None, device.put(lengths), None)
    array = as_array(ids, name)
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must be 1-D, 2-D or a JaggedTensor, got shape {array.shape}")
    values = place(as_integers(array.reshape(-1), name), device, name)
    lengths = device.xp.full(len(array), array.shape[1] if array.ndim == 2 else 1, INT64)
    return Bags(device, values, None, lengths, None)
