"""Plans, and the cutting of batches by them. None of it needs MPI."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from distributed_support import Signed
from hypothesis import given
from hypothesis import strategies as st

import optim
from jagged import KeyedJaggedTensor
from jagged.backend.devices import CPU
from optim import PER_ROW, SGD, Adam, Optimizer, RowwiseAdagrad
from tbe import Table
from tbe._tables.schema import Schema
from tbe._tables.store import Contents, Settings, Store
from tbe.distributed import Stage, _planner, plan_sharding
from tbe.distributed._cutting import Cutter
from tbe.distributed._input import Transit
from tbe.distributed._routes import Routes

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
    assert plan.memory == (2 * (256 + 4) * 10**6,) * 4  # with the state of row-wise Adagrad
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
        (128, "sum", None, "row"),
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
    assert sorted(plan_sharding(tables, 2, optimizer=SGD(), memory_per_rank=4800).sharding.values()) == [
        "row",
        "table",
        "table",
    ]
    with pytest.raises(MemoryError, match=r"do not fit on 2 rank.*4800 bytes"):
        plan_sharding(tables, 2, optimizer=SGD(), memory_per_rank=4799)
    with pytest.raises(MemoryError, match="6400 bytes"):
        plan_sharding(tables, 2, sharding="table", optimizer=SGD(), memory_per_rank=4800)


def test_a_table_that_the_default_optimizer_keeps_whole_is_named_when_it_does_not_fit():
    tables = [Table("peak", 100, 8, pooling="max")]
    with pytest.raises(MemoryError, match=r"\['peak'\] pool by max.*Adagrad"):
        plan_sharding(tables, 2, memory_per_rank=3000)
    with pytest.raises(ValueError, match="RowwiseAdagrad needs whole rows.*element-wise optimizer"):
        plan_sharding(tables, 2, sharding="column")


@pytest.mark.parametrize("name", ["LAMB", "LARS"])
def test_a_column_of_a_wider_row_does_not_pass_for_a_row_of_one_element(name):
    with pytest.raises(ValueError, match=f"{name} needs whole rows"):
        plan_sharding([Table("a", 4, 2)], 2, sharding="column", optimizer=getattr(optim, name)())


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


@pytest.mark.parametrize("count", [300, 3000])
@pytest.mark.parametrize("share", [0.5, 1.001])
def test_a_tight_or_impossible_plan_tries_few_placements_and_prints_little(monkeypatch, count, share):
    tables, place, tries = [Table(f"t{i}\x1b[2J", 1600, 8) for i in range(count)], _planner._place, []
    monkeypatch.setattr(_planner, "_place", lambda *a, **k: tries.append(1) or place(*a, **k))
    try:
        text = repr(plan := plan_sharding(tables, 16, optimizer=SGD(), memory_per_rank=share * count * 3200))
        assert list(plan.sharding.values()).count("row") == count % 16
    except MemoryError as error:
        text = str(error)
    assert ("do not fit" in text) == (share < 1)
    assert len(tries) < 40 and len(text) < 2000 and "\x1b" not in text
    with pytest.raises(ValueError, match="sharding names 'x'") as caught:
        plan_sharding(tables, 2, sharding={"x": "row"})
    assert len(str(caught.value)) < 1000


def test_a_stage_pickles_by_its_public_name():
    data = pickle.dumps(Stage(0.5, 3))
    assert pickle.loads(data) == Stage(0.5, 3) and b"_pipeline" not in data


@given(st.integers(1, 2**48) | st.integers(1, 50), st.integers(1, 64), st.data())
def test_each_id_goes_to_the_shard_of_its_row(rows, ranks, data):
    table = Table("a", rows, 1, padding_idx=data.draw(st.none() | st.integers(0, rows - 1)))
    plan = plan_sharding([table], ranks, sharding="row")
    edges = [edge + step for shard in plan.shards["a"] for edge in [shard.rows.stop] for step in (-1, 0)]
    bags = [edges, [], [-1, 0, *data.draw(st.lists(st.integers(0, rows)))]]
    cutter = Cutter(Routes(Schema.of([table]), plan))
    contents = Contents({"a": Store(table, None)}, True, Settings(bounds_check="ignore"))
    out = Transit(KeyedJaggedTensor.from_lists({"a": bags}), cutter, contents, CPU)
    expected = [
        [x - shard.rows.start for x in bag if x in shard.rows and x != table.padding_idx]
        for shard in plan.shards["a"]
        for bag in bags
    ]
    assert out.lengths.ravel().tolist() == list(map(len, expected))
    ids, _ = cutter.scatter(out.bags, out.lengths.sum(1), np.int64, False)
    assert ids.tolist() == [x for bag in expected for x in bag]
    assert out.own_skipped == sum(x not in range(rows) for bag in bags for x in bag)
