"""Other libraries' data to and from keyed jagged tensors.

Each source is first read as a `Column`; `batch.assemble` joins columns into the arguments of a
KeyedJaggedTensor. No library is imported until one of its objects has been handed in or asked for.
"""

from jagged._columns.arrow import arrow_columns
from jagged._columns.frames import frame_columns
from jagged._containers.convert.arrow import to_arrow
from jagged._containers.convert.batch import from_columns, from_padded, from_pairs
from jagged._containers.convert.encoding import Encoders
from jagged._containers.convert.sparse import from_scipy, to_scipy
from jagged._containers.convert.torchrec import from_torchrec, to_torchrec
from jagged._containers.convert.weights import Weights

__all__ = [
    "Encoders",
    "Weights",
    "arrow_columns",
    "frame_columns",
    "from_columns",
    "from_padded",
    "from_pairs",
    "from_scipy",
    "from_torchrec",
    "to_arrow",
    "to_scipy",
    "to_torchrec",
]
