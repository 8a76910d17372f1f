"""What `jagged` offers `optim` and `tbe`, beside `jagged.backend`. Not public."""

from jagged._arguments import ArrayLike, as_array, checked_integer
from jagged._columns.frames import frame_columns
from jagged._containers import html
from jagged._containers.keyed_jagged_tensor import expanded_size
from jagged._containers.keyed_tensor import trusted_keyed_tensor
from jagged._containers.printing import abridged, printable
from jagged._containers.view import (
    BatchLike,
    BatchView,
    as_batch,
    from_torchrec,
    key_offsets,
    trusted_batch,
    trusted_jagged_tensor,
    view_of,
)
from jagged._ids.embedded import encoder_tensors, moved_ids, restore_encoder
from jagged._ids.encoder import Encoder
from jagged._ids.id_map import ADMITTING, prepare_admission
from jagged._ids.raw import RawIds, read_ids
from jagged._ops.bucketize import block_of
from jagged._ops.faults import raise_fault
from jagged._storage.blocks import copy_rows, host_blocks
from jagged._storage.files import FilePath, is_unsupported, put_in_place, replacing
from jagged._storage.tensor_file import TensorFile, namespaced, open_tensors, write_tensors

__all__ = [
    "ADMITTING",
    "ArrayLike",
    "BatchLike",
    "BatchView",
    "Encoder",
    "FilePath",
    "RawIds",
    "TensorFile",
    "abridged",
    "as_array",
    "as_batch",
    "block_of",
    "checked_integer",
    "copy_rows",
    "encoder_tensors",
    "expanded_size",
    "frame_columns",
    "from_torchrec",
    "host_blocks",
    "html",
    "is_unsupported",
    "key_offsets",
    "moved_ids",
    "namespaced",
    "open_tensors",
    "prepare_admission",
    "printable",
    "put_in_place",
    "raise_fault",
    "read_ids",
    "replacing",
    "restore_encoder",
    "trusted_batch",
    "trusted_jagged_tensor",
    "trusted_keyed_tensor",
    "view_of",
    "write_tensors",
]
