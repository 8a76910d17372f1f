"""Jagged data: containers, operations and converters."""

from jagged._hashing import hash_ids
from jagged._jagged_tensor import JaggedTensor
from jagged._keyed_jagged_tensor import KeyedJaggedTensor
from jagged._keyed_tensor import KeyedTensor
from jagged._vocabulary import Vocabulary
from jagged.backend.threads import get_num_threads, set_num_threads

__all__ = [
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "Vocabulary",
    "get_num_threads",
    "hash_ids",
    "set_num_threads",
]
