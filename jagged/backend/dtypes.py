"""The element types that kernels handle."""

from typing import Any

import numpy as np

from jagged.backend.compiler.numba_internals import COMPILER_LOCK

# An array of either device. CuPy's and the simulator's are typed as NumPy's, whose interface they copy.
Array = np.ndarray

FLOAT32 = np.dtype(np.float32)
FLOAT16 = np.dtype(np.float16)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)

ROW_ITEMSIZES = {"float32": 4, "float16": 2, "bfloat16": 2}  # the dtypes that rows can have
INDEX_DTYPES = (INT32, INT64)
MAX_BATCH = 2**31 - 1  # ids, and bags, in one batch
MAX_DIM = 16_384


def dtype_named(name: Any) -> np.dtype:
    """As `np.dtype`. bfloat16 is imported on first use, since that can take a second."""
    if isinstance(name, str) and name == "bfloat16":
        with COMPILER_LOCK:  # a fork in mid-import would hang the child
            import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_row_dtype(dtype: np.dtype) -> bool:
    """Whether kernels read rows of `dtype` as they are."""
    return dtype.type.__name__ in ROW_ITEMSIZES


def row_dtype_name(dtype: Any, argument: str) -> str:
    """The name of a dtype that rows can be stored in, given as a name or as a dtype."""
    try:
        name = dtype_named(dtype).name
    except TypeError:
        name = None
    if name not in ROW_ITEMSIZES:
        raise ValueError(f"{argument} must be 'float32', 'float16' or 'bfloat16', got {dtype!r}")
    return name


def is_real(dtype: np.dtype) -> bool:
    """Whether `dtype` holds booleans, integers or floats."""
    return dtype.kind in "biuf" or is_bfloat16(dtype)
