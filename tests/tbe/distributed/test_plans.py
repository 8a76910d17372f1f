"""The parts of sharding that need no MPI: plans, and loading a folder into one process."""

import json
import shutil
from dataclasses import dataclass

import numpy as np
import pytest
from distributed_support import VERSION_1, Signed
from hypothesis import given
from hypothesis import strategies as st
from support import host, run_python

import optim
import tbe
from optim import PER_ROW, SGD, Adam, Optimizer, RowwiseAdagrad
from tbe import Table
from tbe.distributed import _folder, plan_sharding

KINDS = st.sampled_from(["auto", "table", "row", "column"])


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(1, 12), KINDS), min_size=1), st.integers(1, 9))
def test_every_element_lies_on_exactly_one_rank(shapes, ranks):
    tables = [Table(f"t{i}", rows, dim) for i, (rows, dim, _) in enumerate(shapes)]
    kinds = {table.name: kind for table, (_, _, kind) in zip(tables, shapes)}
    plan, memory = plan_sharding(tables, ranks, sharding=kinds, optimizer=Adam()), [0] * ranks
    for table in tables:
        owners = np.zeros((table.num_embeddings, table.embedding_dim), int)
        for rank, rows, columns in plan.shards[table.name]:
            owners[np.ix_(rows, columns)] += 1
            memory[rank] += 12 * len(rows) * len(columns)
        assert (owners == 1).all()
        assert kinds[table.name] in ("auto", plan.sharding[table.name])
    assert list(plan.memory) == memory


def test_auto_keeps_like_tables_whole_and_spreads_them_evenly():
    plan = plan_sharding([Table(f"t{i}", 10**6, 64) for i in range(8)], 4)
    assert set(plan.sharding.values()) == {"table"}
    assert plan.memory == (2 * 256 * 10**6,) * 4
    assert [shard.rank for (shard,) in plan.shards.values()] == [0, 0, 1, 1, 2, 2, 3, 3]


def test_auto_spreads_traffic_as_well_as_memory():
    busy = [Table(name, 100, 8, features=[f"{name}{i}" for i in range(9)]) for name in "ac"]
    plan = plan_sharding([busy[0], Table("b", 100, 8), busy[1], Table("d", 100, 8)], 2)
    assert plan.shards["a"][0].rank != plan.shards["c"][0].rank


@pytest.mark.parametrize(
    ("dim", "pooling", "optimizer", "expected"),
    [
        (128, "sum", SGD(), "column"),
        (16, "sum", SGD(), "row"),
        (128, "mean", RowwiseAdagrad(), "row"),
        (128, "sum", Signed(), "row"),
        (16, "max", Adam(), "column"),
        (128, "max", RowwiseAdagrad(), "table"),
    ],
)
def test_auto_cuts_a_large_table_in_the_cheapest_exact_way(dim, pooling, optimizer, expected):
    tables = [Table("large", 10**7, dim, pooling=pooling), Table("small", 100, dim)]
    assert plan_sharding(tables, 4, optimizer=optimizer).sharding == {"large": expected, "small": "table"}


def test_auto_cuts_no_more_tables_than_it_must_to_fit_and_refuses_what_cannot():
    tables = [Table(name, 100, 8) for name in "abc"]
    assert sorted(plan_sharding(tables, 2, memory_per_rank=4800).sharding.values()) == [
        "row",
        "table",
        "table",
    ]
    with pytest.raises(MemoryError, match=r"do not fit on 2 rank.*4800 bytes"):
        plan_sharding(tables, 2, memory_per_rank=4799)
    with pytest.raises(MemoryError, match="6400 bytes"):
        plan_sharding(tables, 2, sharding="table", memory_per_rank=4800)


@dataclass
class ScaledByLength(Optimizer):
    def rule(self, t, w, g):
        return w - g / len(g)


@dataclass
class CountsSteps(Optimizer):
    state = {"count": PER_ROW}

    def rule(self, t, w, g, count):
        return w - g / (count + 1), count + 1


NEED_ROWS = ["RowwiseAdagrad", "PartialRowwiseAdam", "LAMB", "PartialRowwiseLAMB", "LARS"]


@pytest.mark.parametrize("cls", [*(getattr(optim, name) for name in NEED_ROWS), ScaledByLength, CountsSteps])
def test_a_rule_that_sees_the_whole_row_is_refused_on_columns(cls):
    with pytest.raises(ValueError, match=f"'a' cannot be sharded by column: {cls.__name__} needs whole rows"):
        plan_sharding([Table("a", 4, 8)], 2, sharding="column", optimizer=cls())
    frozen = plan_sharding([Table("a", 4, 8, trainable=False)], 2, sharding="column", optimizer=cls())
    assert frozen.memory == (64, 64)


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "RMSProp", "FTRL"])
def test_an_element_wise_rule_is_accepted_on_columns(name):
    plan = plan_sharding([Table("a", 4, 8)], 3, sharding="column", optimizer=getattr(optim, name)())
    assert [len(shard.columns) for shard in plan.shards["a"]] == [3, 3, 2]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"sharding": "rows"}, ValueError, "sharding must be one of"),
        ({"sharding": ["row"]}, ValueError, "sharding must be one of"),
        ({"sharding": {"b": "row"}}, ValueError, "sharding names 'b'"),
        ({"ranks": 0}, ValueError, "ranks"),
        ({"memory_per_rank": "1 GB"}, TypeError, "memory_per_rank"),
        ({"memory_per_rank": 0}, ValueError, "memory_per_rank"),
        ({"optimizer": SGD}, TypeError, "optimizer must be an instance"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        plan_sharding([Table("a", 4, 8)], **{"ranks": 2, **options})


def test_a_version_1_folder_loads_into_one_process(device):
    bags = tbe.load(VERSION_1, device=device)
    assert (bags.step, bags.device) == (1, device)
    assert bags.tables[0] == Table(
        "rows", 4, 2, pooling="mean", padding_idx=0, optimizer=RowwiseAdagrad(lr=0.5)
    )
    assert host(bags.weights("rows")).tolist() == [[0, 1], [1.5, 2.5], [4, 5], [5.5, 6.5]]
    assert [host(state).tolist() for state in bags.state("rows").values()] == [[0, 4, 0, 4]]
    assert host(bags.weights("columns")).tolist() == [[0, 1, 2, 3], [2, 3, 4, 5]]
    assert [host(state).tolist() for state in bags.state("columns").values()] == [[[0] * 4, [4] * 4]]
    assert host(bags.weights("whole")).tolist() == [[1], [2]]
    assert (bags.weights("whole").dtype, bags.optimizer("whole")) == (np.float16, None)


def test_without_mpi4py_folders_load_and_sharding_says_what_to_install():
    run_python(
        f"""
        import sys
        sys.modules["mpi4py"] = None
        import pytest, tbe.distributed
        assert tbe.load({str(VERSION_1)!r}).step == 1
        with pytest.raises(ImportError, match="pip install .*mpi"):
            tbe.distributed.ShardedEmbeddingBagCollection([tbe.Table("a", 1, 1)], None)
        """
    )


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "copy")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda m: m.update(version=2), "format version 2"),
        (lambda m: m.update(format="other"), "its format is not"),
        (lambda m: m.update(token="../x"), "token"),
        (lambda m: m.update(step=-1), "step"),
        (lambda m: m.pop("tables"), "malformed"),
        (lambda m: m["tables"][0]["shards"].pop(), "do not cover"),
        (lambda m: m["tables"][0]["shards"][1].update(rows=[1, 4]), "do not cover"),
        (lambda m: m["tables"][2].update(dtype="float32"), "should be float32"),
    ],
)
def test_a_damaged_manifest_is_refused(folder, damage, message):
    manifest = json.loads((folder / "manifest.json").read_text())
    damage(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        tbe.load(folder)


def test_swapped_cut_and_missing_shards_are_refused(folder):
    first, second = sorted(folder.glob("shard-*"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(ValueError, match="another rank"):
        tbe.load(folder)
    first.write_bytes(first.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        tbe.load(folder)
    first.unlink()
    with pytest.raises(FileNotFoundError, match=first.name):
        tbe.load(folder)


def test_a_folder_cannot_be_mapped_and_a_foreign_manifest_is_not_replaced(folder):
    with pytest.raises(ValueError, match="cannot be mapped"):
        tbe.load(folder, mmap_mode="r")
    (folder / "manifest.json").write_text('{"name": "a web app"}')
    with pytest.raises(FileExistsError, match="not that of a sharded checkpoint"):
        _folder.make_folder(folder)
