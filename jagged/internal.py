"""What `jagged` offers `optim` and `tbe`, beside `jagged.backend`. Not public."""

from jagged._arguments import ArrayLike, as_array, as_size, checked_integer
from jagged._columns.sources import frame_columns
from jagged._containers import html
from jagged._containers.printing import abridged, printable
from jagged._containers.view import (
    BatchLike,
    BatchView,
    as_batch,
    expanded_size,
    from_torchrec,
    key_offsets,
    trusted_batch,
    trusted_jagged_tensor,
    trusted_keyed_tensor,
    view_of,
)
from jagged._ops.faults import raise_fault

__all__ = [
    "ArrayLike",
    "BatchLike",
    "BatchView",
    "abridged",
    "as_array",
    "as_batch",
    "as_size",
    "checked_integer",
    "expanded_size",
    "frame_columns",
    "from_torchrec",
    "html",
    "key_offsets",
    "printable",
    "raise_fault",
    "trusted_batch",
    "trusted_jagged_tensor",
    "trusted_keyed_tensor",
    "view_of",
]
