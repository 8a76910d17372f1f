"""Quantized lookups against rows decoded one element at a time."""

import copy
import pickle

import numpy as np
import pytest
from checkpoint_support import rewrite
from hypothesis import given
from hypothesis import strategies as st
from support import host, on
from table_support import assert_close, keyed, pooled, random_ids, random_table, random_weights, small_bags

import tbe
from tbe import (
    EmbeddingBagCollection,
    EmbeddingCollection,
    QuantizedEmbeddingBagCollection,
    QuantizedEmbeddingCollection,
    Table,
    reference,
)


def decoded(quantized):
    return {
        table.name: reference.dequantize(
            host(quantized.weights(table)), quantized.bits(table), table.embedding_dim
        )
        for table in quantized.tables
    }


def check(quantized, ids, weights=None, tolerance=1e-5, **dtypes):
    expected = reference.lookup(quantized.tables, decoded(quantized), ids, weights)
    assert_close(quantized(keyed(quantized.device, ids, weights, **dtypes)).values(), expected, tolerance)


# 31 needs every narrower piece on the CPU. On CUDA these are pieces of 1, 1, 2, 4 and 8 elements.
@pytest.mark.parametrize("dim", [1, 31, 6, 100, 24])
@pytest.mark.parametrize("bits", [8, 4, 2])
def test_lookups_pool_the_decoded_rows(device, bits, dim):
    tables = [random_table("a", 9, dim), random_table("b", 5, dim, pooling="mean", padding_idx=1)]
    quantized = tbe.quantize(EmbeddingBagCollection(tables, device=device), bits)
    rng = np.random.default_rng(dim)
    ids = {"a": [[8, 0, 3, 3, 5], []], "b": [[1, 4, 2], [3]]}
    assert quantized.device == device
    assert quantized.weights("a").shape == (9, 4 + -(-dim * bits // 8))
    check(quantized, ids, random_weights(rng, ids))
    np.testing.assert_array_equal(host(quantized.dequantize("a")), decoded(quantized)["a"].astype("f4"))


@pytest.mark.parametrize("bits", [8, 2])
def test_wide_rows_are_looped_over(device, bits):
    check(
        tbe.quantize(EmbeddingBagCollection([random_table("f", 3, 1027)], device=device), bits),
        {"f": [[2, 0]]},
    )


@pytest.mark.parametrize(
    ("output_dtype", "index_dtype", "tolerance"),
    [("float32", "i4", 1e-5), ("float16", "i8", 1e-3), ("bfloat16", "i4", 8e-3)],
)
def test_bits_by_table_and_every_dtype(device, output_dtype, index_dtype, tolerance):
    tables = [
        random_table("a", 9, 8, dtype="float16", features=["x", "y"]),
        random_table("b", 9, 8, dtype="bfloat16", pooling="max"),
    ]
    bags = EmbeddingBagCollection(tables, device=device)
    quantized = tbe.quantize(bags, {"a": 8, "b": 4}, output_dtype=output_dtype)
    ids = random_ids(np.random.default_rng(0), tables, 3)
    assert (quantized.bits("a"), quantized.bits("b")) == (8, 4)
    check(quantized, ids, tolerance=tolerance, index_dtype=index_dtype, offset_dtype=index_dtype)
    assert (
        quantized(keyed(device, ids, index_dtype=index_dtype, offset_dtype=index_dtype)).values().dtype
        == output_dtype
    )
    assert_close(quantized.dequantize("a"), host(bags.weights("a")), 0.01)


def test_unpooled_lookups_bounds_and_empty_batches(device):
    table = random_table("f", 4, 6)
    quantized = tbe.quantize(EmbeddingCollection([table], device=device, bounds_check="ignore"), 4)
    out = quantized(keyed(device, {"f": [[3, 4], [0]]}))["f"].values()
    assert type(quantized) is QuantizedEmbeddingCollection and quantized.bounds_errors() == 1
    assert_close(out, reference.unpooled_lookup([table], decoded(quantized), {"f": [[3, 4], [0]]})["f"])
    strict = tbe.quantize(EmbeddingBagCollection([table], device=device), 4)
    assert pooled(strict, keyed(device, {"f": []})).shape == (0, 6)
    with pytest.raises(IndexError, match="id 4 is outside"):
        strict(keyed(device, {"f": [[3, 4]]}))


@given(
    bits=st.sampled_from([8, 4, 2]),
    dim=st.integers(1, 40),
    centre=st.sampled_from([0, 0.1, -1000.3, 60_000]),
    seed=st.integers(0, 99),
)
def test_every_element_lands_within_half_a_step(bits, dim, centre, seed):
    spreads = np.r_[0, np.geomspace(1e-12, 5e3, 60)][:, None]
    values = (centre + spreads * np.random.default_rng(seed).uniform(-1, 1, (61, dim))).astype("f4")
    quantized = tbe.quantize(small_bags("cpu", init=values), bits)
    error = np.abs(decoded(quantized)["f"] - values).max(1)
    # The step is the row's range over the levels, widened by the rounding of bias and scale to float16.
    slack = np.abs(values.min(1)) * 2.0**-10 + 2.0**-24
    step = (np.ptp(values.astype("f8"), axis=1) + slack) / (2**bits - 1) * (1 + 2.0**-10) + 2.0**-24
    assert (error <= 0.5001 * step).all()


def test_zeros_and_the_ends_of_float16_are_kept():
    values = np.array([[0, 0, 0], [65504] * 3, [-65504] * 3, [1.5] * 3], "f4")
    np.testing.assert_array_equal(tbe.quantize(small_bags("cpu", init=values), 2).dequantize("f"), values)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 7e4, -3e38])
def test_a_row_that_cannot_be_held_is_refused_by_table_and_row(device, value):
    values = np.ones((100_000, 3), "f4")
    values[99_990, 1] = value
    with pytest.raises(ValueError, match=r"table 'f', row 99990: .*float16"):
        tbe.quantize(small_bags(device, init=values), 8)


def test_bad_arguments_and_training_are_refused():
    bags = small_bags("cpu")
    for bits in (3, 16, True, {"f": 1}, {}, {"f": 8, "g": 8}):
        with pytest.raises(ValueError, match="bits must"):
            tbe.quantize(bags, bits)
    for bits in (8.0, "8", None):
        with pytest.raises(TypeError, match="bits must"):
            tbe.quantize(bags, bits)
    quantized = tbe.quantize(bags, np.int64(8))
    with pytest.raises(TypeError, match="got QuantizedEmbeddingBagCollection"):
        tbe.quantize(quantized, 4)
    for method in (quantized.update, quantized.gradients, quantized.apply):
        with pytest.raises(TypeError, match="inference only"):
            method(None, None)


def fused_rows(parameters, dim):
    codes = np.random.default_rng(0).integers(0, 256, (len(parameters), dim), np.uint8)
    return np.c_[codes, np.array(parameters, "f4").view("u1")]


@pytest.mark.parametrize("dim", [3, 8])
def test_float32_parameters_import_and_save_without_loss(device, dim, tmp_path):
    rows = fused_rows([[0.001234567, -0.1234567], [1e6, -1e7]], dim)
    imported = QuantizedEmbeddingBagCollection(
        [Table("f", 2, dim)], {"f": on(device, rows)}, 8, layout="fused", device=device
    )
    imported.save(tmp_path / "q")
    loaded = tbe.load(tmp_path / "q", device=device)
    np.testing.assert_array_equal(loaded.export("f", "fused"), rows)
    assert_close(
        pooled(loaded, keyed(device, {"f": [[0], [1]]})),
        reference.dequantize(np.roll(rows, 8, 1), 8, dim, "float32"),
        1e-7,
    )
    with pytest.raises(ValueError, match=r"table 'f', row 1: scale is 1e\+06.*float16"):
        loaded.export("f", "intnbit")


@pytest.mark.parametrize("layout", ["intnbit", "fused"])
@pytest.mark.parametrize("bits", [8, 4, 2])
def test_exported_rows_import_again_as_copies(bits, layout):
    quantized = tbe.quantize(EmbeddingBagCollection([random_table("f", 9, 7)]), bits)
    rows = np.asfortranarray(quantized.export("f", layout))
    imported = QuantizedEmbeddingBagCollection(quantized.tables, {"f": rows}, bits, layout=layout)
    rows[:] = 0
    np.testing.assert_array_equal(imported.export("f"), quantized.weights("f"))


def test_bad_imports_are_refused():
    def build(rows, **options):
        return QuantizedEmbeddingBagCollection([Table("f", 2, 3)], {"f": rows}, 8, **options)

    rows = fused_rows([[1, 0], [np.nan, 0]], 3)
    with pytest.raises(ValueError, match="table 'f', row 1: scale is nan"):
        build(rows, layout="fused")
    with pytest.raises(ValueError, match=r"shape \(2, 7\), got \(2, 11\)"):
        build(rows)
    with pytest.raises(TypeError, match="must be uint8"):
        build(np.ones((2, 7)))
    with pytest.raises(ValueError, match="layout must be"):
        build(rows, layout="other")


@pytest.mark.parametrize("cls", [EmbeddingBagCollection, EmbeddingCollection])
def test_quantized_collections_save_map_move_and_copy(device, cls, tmp_path):
    tables, path = [random_table("a", 5, 6), random_table("b", 3, 6)], tmp_path / "q.safetensors"
    quantized = tbe.quantize(cls(tables, device=device), {"a": 4, "b": 2})
    quantized.save(path)
    for other in (
        *(tbe.load(path, device=device), tbe.load(path, mmap_mode="r"), quantized.to("cuda")),
        *(copy.deepcopy(quantized), pickle.loads(pickle.dumps(quantized))),
    ):
        assert type(other) is type(quantized) and other.tables == quantized.tables
        out = other(keyed(other.device, {"a": [[2]], "b": [[2]]}))
        for name, values in decoded(quantized).items():
            assert_close(out[name].values() if cls is EmbeddingCollection else out[name], values[[2]])
    rewrite(path, lambda _, about: about["tables"][0]["quantized"].update(bits=8))
    with pytest.raises(ValueError, match=r"q\.safetensors: .*shape \(5, 10\)"):
        tbe.load(path)
