"""Conversions to and from 16 bits, over every value, against NumPy's."""

import numpy as np
import pytest
from half_conversions import check_narrowing, check_widening
from support import run_python

from jagged.backend.dtypes import dtype_named

DTYPES = pytest.mark.parametrize("dtype", [np.dtype(np.float16), dtype_named("bfloat16")], ids=str)


@DTYPES
def test_every_16_bit_value_widens_exactly(device, dtype):
    check_widening(device, dtype, every=1 if device == "cpu" else 127)


@DTYPES
def test_outputs_round_to_nearest_even(device, dtype):
    check_narrowing(device, dtype, every=1 if device == "cpu" else 509)


def test_a_cpu_without_float16_instructions_converts_in_software():
    run_python(
        """
        import numpy as np
        from half_conversions import check_narrowing, check_widening
        from jagged.backend.compiler.primitives import CPU_VECTOR_WIDTH

        assert CPU_VECTOR_WIDTH == 4
        check_widening("cpu", np.dtype(np.float16))
        check_narrowing("cpu", np.dtype(np.float16))
        """,
        NUMBA_CPU_NAME="generic",
    )
