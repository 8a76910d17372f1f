"""Compiled kernels index arrays and call helpers as Python does."""

import itertools

import numpy as np
import pytest

from jagged.backend.kernels import cpu_kernel, inline, subroutine


@inline
def _doubled(value):
    return 2 * value


@subroutine
def _plus(first, second):
    return first + second


def _shuffle(line, cube, i, j):
    line[i] = _doubled(line[j]) + 0.75
    line[np.uint8(3)] += cube[1, i, j]
    cube[np.int8(-1), j, np.uint64(2)] = _plus(cube[0][i, j], second=_plus(i, 100))
    cube[0, 1] = line[-1]


_compiled = cpu_kernel(_shuffle)


@pytest.mark.parametrize(("dtype", "step"), [(np.int16, 1), (np.float32, 1), (np.int16, 2)])
def test_indexing_matches_numpy(dtype, step):
    rng = np.random.default_rng(0)
    for i, j in itertools.product(range(-4, 4), repeat=2):
        line = rng.integers(99, size=5 * step).astype(dtype)[::step]
        cube = rng.integers(99, size=(3, 4, 5 * step)).astype(dtype)[..., ::step]
        expected = line.copy(), cube.copy()
        _shuffle(*expected, i, j)
        _compiled(line, cube, i, j)
        np.testing.assert_array_equal(line, expected[0])
        np.testing.assert_array_equal(cube, expected[1])
