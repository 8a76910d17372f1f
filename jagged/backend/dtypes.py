"""The element types that kernels handle."""

from typing import Any

import ml_dtypes
import numpy as np

# A NumPy array, a CuPy array or the simulator's stand-in. They share no base class.
Array = Any

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)

ROW_DTYPES = {"float32": FLOAT32, "float16": FLOAT16, "bfloat16": BFLOAT16}
INDEX_DTYPES = (INT32, INT64)
MAX_BATCH = 2**31 - 1  # ids, and bags, in one batch
MAX_DIM = 16_384


def row_dtype_name(dtype: Any, argument: str) -> str:
    """The name of a dtype that rows can be stored in, given as a name or as a dtype."""
    try:
        name = np.dtype(dtype).name
    except TypeError:
        name = None
    if name not in ROW_DTYPES:
        raise ValueError(f"{argument} must be 'float32', 'float16' or 'bfloat16', got {dtype!r}")
    return name


def is_real(dtype: np.dtype) -> bool:
    """Whether `dtype` holds booleans, integers or floats."""
    return dtype.kind in "biuf" or dtype == BFLOAT16
