"""Jagged data: containers, operations and converters; encoders of raw ids; histories and retrieval.

A bag is the list of values that one feature has for one sample. `KeyedJaggedTensor` is a batch of them.

In signatures, `ArrayLike` is a list or an array of NumPy, CuPy or any library with DLPack. A returned
array is NumPy's on the CPU, and CuPy's on a GPU.
"""

from jagged import pickling as pickling
from jagged import reference as reference
from jagged._containers.jagged_tensor import JaggedTensor
from jagged._containers.keyed_jagged_tensor import KeyedJaggedTensor
from jagged._containers.keyed_tensor import KeyedTensor
from jagged._ids.encoder import Encoder
from jagged._ids.hasher import Hasher
from jagged._ids.id_map import IdMap
from jagged._ids.vocabulary import Vocabulary
from jagged._models.history import History
from jagged._models.metrics import ranking_metrics
from jagged._models.sampler import NegativeSampler
from jagged._models.top_k import top_k
from jagged._ops.attention import segment_attention, segment_attention_backward
from jagged._ops.bucketize import Bucketized, block_bucketize
from jagged._ops.index_select import (
    jagged_index_select,
    jagged_index_select_backward,
    keyed_jagged_index_select,
    keyed_jagged_index_select_backward,
)
from jagged._ops.layout import offsets_from_lengths
from jagged._ops.padding import (
    dense_to_jagged,
    dense_to_jagged_backward,
    jagged_to_padded_dense,
    jagged_to_padded_dense_backward,
)
from jagged._ops.segments import positions_in_bag, segment_dot, segment_repeat, segment_sum, unique_ids
from jagged._ops.softmax import segment_softmax, segment_softmax_backward
from jagged.backend.devices import DeviceCounts, count_device_calls
from jagged.backend.runtime.threads import get_num_threads, set_num_threads

__all__ = [
    "Bucketized",
    "DeviceCounts",
    "Encoder",
    "Hasher",
    "History",
    "IdMap",
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "NegativeSampler",
    "Vocabulary",
    "block_bucketize",
    "count_device_calls",
    "dense_to_jagged",
    "dense_to_jagged_backward",
    "get_num_threads",
    "jagged_index_select",
    "jagged_index_select_backward",
    "jagged_to_padded_dense",
    "jagged_to_padded_dense_backward",
    "keyed_jagged_index_select",
    "keyed_jagged_index_select_backward",
    "offsets_from_lengths",
    "positions_in_bag",
    "ranking_metrics",
    "segment_attention",
    "segment_attention_backward",
    "segment_dot",
    "segment_repeat",
    "segment_softmax",
    "segment_softmax_backward",
    "segment_sum",
    "set_num_threads",
    "top_k",
    "unique_ids",
]
