"""Sends chosen numbers through a lookup, from one dtype to another."""

import numpy as np
from support import host, on

from jagged import KeyedJaggedTensor
from tbe import EmbeddingBagCollection, Table

DIM = 20


def converted(device, values, dtype):
    rows = np.resize(values, (-(-len(values) // DIM), DIM))
    table = Table("f", len(rows), DIM, dtype=values.dtype.name, init="zeros")
    bags = EmbeddingBagCollection([table], output_dtype=dtype.name, device=device)
    bags.weights("f")[:] = on(device, rows)
    batch = KeyedJaggedTensor(["f"], np.arange(len(rows)), offsets=np.arange(len(rows) + 1))
    out = host(bags(batch).values())
    assert out.dtype == dtype
    return out.ravel()[: len(values)]


def assert_same_numbers(actual, expected):
    np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


def all_values(dtype, every):
    return np.arange(0, 1 << 16, every).astype(np.uint16).view(dtype)


def check_widening(device, dtype, every=1):
    values = all_values(dtype, every)
    with np.errstate(invalid="ignore"):
        assert_same_numbers(converted(device, values, np.dtype(np.float32)), values)


def check_narrowing(device, dtype, every=1):
    with np.errstate(all="ignore"):
        exact = all_values(dtype, every)
        following = (exact.view(np.uint16) + np.uint16(1)).view(dtype)
        ties = ((exact.astype(np.float64) + following.astype(np.float64)) / 2).astype(np.float32)
        beside = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
        extremes = np.float32([65519.996, 65520, -65520, 1e5, 3.4028235e38, 1e-30, np.inf, -np.inf, np.nan])
        values = np.concatenate([exact.astype(np.float32), ties, *beside, extremes])
        assert_same_numbers(converted(device, values, dtype), values.astype(dtype))
