"""The CPU's sort: what it gives, and how its work falls to threads."""

import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from table_support import check_gradients, check_update, keyed, normal, output_width, random_table, snapshot

from jagged import KeyedJaggedTensor
from jagged._containers.keyed_jagged_tensor import trusted_batch
from jagged.backend.devices import CPU
from optim import SGD
from tbe import EmbeddingBagCollection, Table, cpu
from tbe._calls.batch import checked_batch, kernel_batch
from tbe.cpu import split
from tbe.cpu.split import Scratch

ID_KINDS = {
    "uniform": lambda rng, rows, n: rng.integers(rows, size=n),
    "by frequency": lambda rng, rows, n: (rows ** rng.random(n) ** 0.25).astype(np.int64) - 1,
    "a narrow range": lambda rng, rows, n: rows // 2 + rng.integers(min(rows // 2, 3000), size=n),
}


def grouped(bags, batch):
    plan = bags._plan()
    return cpu.group_by_row(plan, kernel_batch(plan, checked_batch(plan, batch)))


def parts_of(runs):
    return runs.parts[: runs.first_parts[-1]]


def zero_tables(count, rows):
    return EmbeddingBagCollection([Table(f"t{i}", rows, 4, init="zeros") for i in range(count)])


def even_batch(tables, ids, per_bag=8):
    return KeyedJaggedTensor(
        [f"t{i}" for i in range(tables)], ids, lengths=np.full(len(ids) // per_bag, per_bag)
    )


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize("rows", [2, 4000, 10**6, 10**9, 2**34])
def test_a_rows_pairs_lie_together_in_the_batchs_order(threads, rows, count):
    if rows > 10**6 and sys.platform != "linux":
        pytest.skip("relies on pages that cost nothing until touched")
    threads(count)
    ids = ID_KINDS["by frequency"](np.random.default_rng(0), rows, 20_003)
    ids[::3] = np.resize(ids[:50], len(ids[::3]))
    runs = grouped(zero_tables(1, rows), even_batch(1, ids, 1))
    pairs = np.concatenate([runs.pairs[part["begin"] : part["end"]] for part in parts_of(runs)])
    found = pairs >> runs.shift
    samples = (pairs & (1 << runs.shift) - 1) // 4
    assert np.count_nonzero(np.diff(found)) + 1 == len(np.unique(ids))
    np.testing.assert_array_equal(samples[found.argsort(kind="stable")], ids.argsort(kind="stable"))
    np.testing.assert_array_equal(ids[samples], found)


@pytest.mark.parametrize("count", [8, 64])
@pytest.mark.parametrize("kind", ID_KINDS)
@pytest.mark.parametrize("tables", [1, 3, 200])
def test_no_thread_has_more_than_its_part_of_the_work(threads, monkeypatch, tables, kind, count):
    made = []
    monkeypatch.setattr(split, "Scratch", lambda **fields: made.append(Scratch(**fields)) or made[0])
    threads(count)
    ids = ID_KINDS[kind](np.random.default_rng(0), 10**6, 960_000)
    runs = grouped(zero_tables(tables, 10**6), even_batch(tables, ids))
    for spans in (made[0].chunks[: runs.first_parts[-1]], parts_of(runs)):
        work = np.zeros(count, np.int64)
        for task in spans["end"] - spans["begin"]:  # whoever is free claims the next
            work[work.argmin()] += task
        assert work.sum() == len(ids)
        assert work.max() <= 1.5 * len(ids) / count


def test_tables_of_about_a_chunk_each_stay_whole(threads):
    threads(2)
    lengths = np.repeat([21, 20, 22, 19], 2000)
    ids = np.random.default_rng(0).integers(10**6, size=lengths.sum())
    bags = zero_tables(4, 10**6)
    runs = grouped(bags, KeyedJaggedTensor([f"t{i}" for i in range(4)], ids, lengths=lengths))
    assert runs.first_parts.tolist() == [0, 1, 2, 3, 4]


def test_scratch_does_not_grow_with_the_threads(threads):
    bags, batch = zero_tables(1, 10**6), even_batch(1, np.random.default_rng(0).integers(10**6, size=2**20))
    for count in (2, 64):
        threads(count)
        grouped(bags, batch)
        tracemalloc.start()
        grouped(bags, batch)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 36 * 2**20


def mixed_tables():
    return [
        random_table("shared", 5000, 4, features=["a", "b", "c"], padding_idx=1),
        random_table("frozen", 40, 4, features=["a"], trainable=False),
        random_table("mean", 40, 4, features=["b", "d"], pooling="mean"),
    ]


@given(
    seed=st.integers(0, 2**32),
    longest=st.lists(st.sampled_from([0, 1, 5, 60]), min_size=4, max_size=4),
    samples=st.integers(0, 9),
    tables=st.sampled_from([1, 3]),
)
def test_any_cut_gives_the_references_step_and_the_same_bits(threads, seed, longest, samples, tables):
    rng = np.random.default_rng(seed)
    tables = mixed_tables()[:tables]
    pool = np.r_[-1, :40, rng.integers(5000, size=20), 5000]
    ids = {
        key: [rng.choice(pool, rng.integers(most + 1)).tolist() for _ in range(samples)]
        for key, most in zip("dcba", longest)
    }
    batch = keyed("cpu", ids)
    grad = normal(rng, samples, output_width(tables))
    results = []
    for count in (1, 2, 5, 16):
        threads(count)
        bags = EmbeddingBagCollection(tables, optimizer=SGD(lr=0.1), bounds_check="ignore")
        check_gradients(bags, "cpu", batch, ids, grad)
        check_update(bags, "cpu", batch, ids, grad)
        results.append((snapshot(bags), bags.bounds_errors()))
    assert results[1:] == results[:-1]


@given(seed=st.integers(0, 2**32), count=st.sampled_from([1, 3, 16]))
def test_malformed_offsets_change_nothing(threads, seed, count):
    threads(count)
    rng, offsets = np.random.default_rng(seed), np.arange(0, 601, 5)
    batch = trusted_batch("abcd", [30] * 4, rng.integers(40, size=600), None, offsets, CPU)
    bags = EmbeddingBagCollection(mixed_tables())
    before = snapshot(bags)
    offsets[rng.choice(np.arange(2, 119), 3)] = rng.choice([-(2**62), -1, 0, 600, 2**62], 3)
    with pytest.raises(ValueError, match="offsets are malformed"):
        bags.update(batch, normal(rng, 30, 24))
    assert snapshot(bags) == before


def test_one_plan_serves_ids_and_offsets_of_any_type_and_layout():
    bags, ids = EmbeddingBagCollection([random_table("f", 9, 4)]), {"f": [[1, 8], [], [3, 1]]}
    for id_type, offset_type in ("qq", "iq", "qi", "ii", "hB"):
        values, offsets = np.array([1, 8, 3, 1], id_type), np.array([0, 2, 2, 4], offset_type)
        batch = KeyedJaggedTensor(["f"], values.repeat(2)[::2], offsets=offsets.repeat(2)[::2])
        check_update(bags, "cpu", batch, ids, normal(np.random.default_rng(0), 3, 4))
