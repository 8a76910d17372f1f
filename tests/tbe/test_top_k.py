"""`bags.top_k` against the reference, for every way that a table is stored."""

import tracemalloc

import numpy as np
import pytest
from support import host, on

import jagged
import tbe
from jagged import Hasher, IdMap, Vocabulary, reference
from jagged._models import search
from tbe import EmbeddingBagCollection, EmbeddingCollection, Table


def stored_as(storage, rows, dim, device="cpu"):
    """A collection, and its table in float32."""
    dtype = storage if isinstance(storage, str) else "float32"
    bags = EmbeddingBagCollection([Table("t", rows, dim, dtype=dtype, init="normal")], seed=0, device=device)
    if isinstance(storage, str):
        return bags, host(bags.weights("t")).astype(np.float32)
    bags = tbe.quantize(bags, storage)
    return bags, host(bags.dequantize("t"))


@pytest.mark.parametrize(
    ("storage", "dim", "metric"),
    [("float16", 9, "dot"), ("bfloat16", 8, "cosine"), (8, 19, "dot"), (4, 7, "cosine"), (2, 11, "dot")],
)
def test_every_format_ranks_as_its_floats_do(device, monkeypatch, storage, dim, metric):
    monkeypatch.setattr(search, "_FEW_SCORES", 0)
    rng = np.random.default_rng(0)
    bags, floats = stored_as(storage, 30, dim, device)
    for count, candidates in ((2, False), (6, False), (2, True)):
        queries = rng.standard_normal((count, dim), np.float32)
        options = {"bias": rng.normal(size=30) / 10, "allow": rng.random(30) < 0.8, "metric": metric}
        options["exclude"] = rng.integers(0, 30, (count, 4))
        options["among"] = rng.integers(0, 30, (count, 15)) if candidates else None
        scores, ids = bags.top_k("t", on(device, queries), 5, **options)
        expected_scores, expected_ids = reference.top_k(queries, floats, 5, **options)
        np.testing.assert_array_equal(host(ids), expected_ids)
        np.testing.assert_allclose(host(scores), expected_scores, rtol=1e-5, atol=1e-6)


def half_full_map():
    id_map = IdMap(6)
    id_map.admit(["a", "b"])
    return id_map


@pytest.mark.parametrize(
    ("encoder", "padding_idx", "rows"),
    [
        (None, 2, [0, 1, 3, 4, 5, 6, 7]),
        (Vocabulary(["a", "b", "c"]), None, [1, 2, 3]),
        (Vocabulary([]), None, []),
        (half_full_map(), 0, [1, 2]),
        (Hasher(4), 7, [0, 1, 2, 3]),
    ],
)
def test_only_rows_that_stand_for_an_item_are_returned(device, encoder, padding_idx, rows):
    table = Table("t", 8, 4, init="zeros", padding_idx=padding_idx)
    bags = EmbeddingCollection([table], encoders=encoder and {"t": encoder}, device=device)
    for among in (None, np.arange(8)):
        ids = bags.top_k(table, np.ones(4), 8, among=among)[1]
        assert host(ids).tolist() == rows + [-1] * (8 - len(rows))


def test_a_mapped_table_is_ranked_with_no_float_copy(tmp_path):
    small, floats = stored_as(8, 200_000, 64)
    small.save(tmp_path / "small.safetensors")
    mapped = tbe.load(tmp_path / "small.safetensors", mmap_mode="r")
    queries = np.random.default_rng(0).standard_normal((20, 64), np.float32)
    for some in (queries[0], queries):
        np.testing.assert_array_equal(mapped.top_k("t", some, 10)[1], jagged.top_k(some, floats, 10)[1])
        tracemalloc.start()
        mapped.top_k("t", some, 10)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < floats.nbytes / 6
