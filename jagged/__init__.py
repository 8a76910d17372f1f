"""Jagged data: containers, operations and converters."""

from jagged._jagged_tensor import JaggedTensor
from jagged._keyed_jagged_tensor import KeyedJaggedTensor
from jagged._keyed_tensor import KeyedTensor
from jagged.backend.threads import get_num_threads, set_num_threads

__all__ = [
    "JaggedTensor",
    "KeyedJaggedTensor",
    "KeyedTensor",
    "get_num_threads",
    "set_num_threads",
]
