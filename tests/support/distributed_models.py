"""More checks for every rank: raw ids, losses, each table's `t`, and what a folder keeps."""

import numpy as np
import pytest
from distributed_support import (
    KINDS,
    MIXED,
    Twins,
    assert_close,
    assert_same_tables,
    check,
    every_sharding,
    join,
    last,
    model,
)

import tbe
from jagged import Hasher, IdMap, JaggedTensor, Vocabulary
from optim import LAMB, LARS, SGD, Adam, RowwiseAdagrad, SparseGradient
from optim.rowmath import dot, softplus, sum
from tbe import Table
from tbe.distributed import ShardedEmbeddingBagCollection, load


def with_encoders(comm, kind):
    users = Vocabulary([5, 3, 3, 1, 4])
    encoders = {"user": users, "bias": users, "word": Hasher(9, seed=2)}
    tables = [
        Table("user", len(users), 8),
        Table("bias", len(users), 1, features=["user"]),
        Table("word", 9, 8, features={"title": "mean", "query": "sum"}),
        Table("plain", 4, 8),
    ]
    return Twins(comm, tables, kind, encoders=encoders), encoders


def raw_samples(rank):
    return {
        "user": [3, 77, 1 + rank],
        "title": [["fig", "lime"], [], [f"pear {rank}"]],
        "query": ["fig", "plum", "lime"],
        "plain": [0, 3, rank],
    }


@check
def raw_ids_are_encoded_as_in_one_process(comm, folder):
    for kind in KINDS:
        twins, encoders = with_encoders(comm, kind)
        bags = twins.sharded
        assert bags.encoder("user") is encoders["user"] and bags.encoder("plain") is None
        raw = raw_samples(comm.rank)
        batch = bags.encode(raw)
        assert batch.to_lists() == twins.whole.encode(raw).to_lists()
        pooled = bags(batch)["user@user"]
        assert pooled[0].all() and not pooled[1].any()  # a stranger

        everyone = [raw_samples(rank) for rank in range(comm.size)]
        joined = twins.whole.encode({key: [x for own in everyone for x in own[key]] for key in raw})
        gradient = twins.rng.standard_normal((3 * comm.size, 33), "f4")
        bags.update(bags.input_dist(batch), gradient[3 * comm.rank : 3 * comm.rank + 3])
        twins.whole.update(joined, gradient)
        assert_same_tables(bags, twins.whole, 2e-6)

    as_rows = bags.encode({"user": [2], "w": [0.5]}, features=["user"], rows=["user"], weights={"user": "w"})
    assert_close(bags(as_rows, features=["user"])["user@user"], twins.whole.weights("user")[2:3] / 2)
    with pytest.raises(ValueError, match="encoded already"):
        bags.encode(batch)
    unencoded = last(comm, {key: [1, 1, 1] for key in raw}, batch)
    for given in (unencoded, bags.input_dist(unencoded)):
        with pytest.raises(ValueError, match=f"rank {comm.size - 1}: feature 'user' has not been encoded"):
            bags.update(given, gradient[:3])
    assert_same_tables(bags, twins.whole, 2e-6)


@check
def encoders_that_cannot_serve_all_ranks_are_refused(comm, folder):
    def build(encoder, **options):
        ShardedEmbeddingBagCollection([Table("a", 4, 2, **options)], comm, encoders={"a": encoder})

    with pytest.raises(ValueError, match="'a' cannot be sharded with an IdMap"):
        build(last(comm, IdMap(4), Hasher(4)))
    with pytest.raises(ValueError, match="padding row 1"):
        build(Vocabulary(["x", "y"]), padding_idx=1)
    with pytest.raises(ValueError, match="needs 5 rows"):
        build(Hasher(5))
    build(Vocabulary(last(comm, ["x", "x", "y"], ["x", "x", "x", "y"])))  # only the counts differ
    if comm.size > 1:
        for odd, usual in [
            (Vocabulary(["x", "x", "y"]), Vocabulary(["y", "y", "x"])),
            (Hasher(4, seed=1), Hasher(4)),
            (None, Hasher(4)),
        ]:
            with pytest.raises(ValueError, match="the ranks disagree about the encoder of table 'a'"):
                build(last(comm, odd, usual))


@check
def a_folder_keeps_encoders_and_arrays(comm, folder):
    twins, _ = with_encoders(comm, "row")
    raw = raw_samples(comm.rank)
    expected = twins.sharded(twins.sharded.encode(raw)).values()
    arrays = {"dense": np.arange(6.0).reshape(2, 3), "seen": JaggedTensor([1, 2], lengths=[2, 0])}
    twins.sharded.save(folder / "first", arrays=arrays if comm.rank == 0 else None)
    resumed = load(folder / "first", comm, sharding="table")
    resumed.save(folder / "second")
    for bags in (resumed, tbe.load(folder / "second")):
        assert bags.encoder("user") is bags.encoder("bias")
        assert_close(bags(bags.encode(raw)).values(), expected)
        with pytest.raises(ValueError, match="has not been encoded"):
            bags({key: [1] for key in raw})
    kept = tbe.load_arrays(folder / "second")
    assert_close(kept["dense"], arrays["dense"], 0)
    assert kept["seen"].lengths().tolist() == [2, 0]

    resumed.save(folder / "third", arrays={"new": [1]})
    assert list(tbe.load_arrays(folder / "third")) == ["new"]
    for usual in ({"new": [1]}, None) if comm.size > 1 else ():
        with pytest.raises(ValueError, match="holds rank 0's arrays"):
            resumed.save(folder / "third", arrays=last(comm, {"new": [2]}, usual))


@check
def the_default_optimizer_is_that_of_one_process(comm, folder):
    for sharding in ("auto", "row"):
        twins = Twins(comm, [Table("a", 9, 8), Table("b", 5, 8)], sharding, optimizer=None)
        assert twins.sharded.optimizer("a") == RowwiseAdagrad()
        batches = twins.draw()
        gradient = twins.gradient(batches)
        twins.sharded.update(batches[comm.rank], gradient[twins.mine(batches)].reshape(-1, 2, 8))
        twins.whole.update(join(batches), gradient)
        assert_same_tables(twins.sharded, twins.whole)


@check
def rows_of_one_element_step_as_in_one_process(comm, folder):
    tables = [Table("a", 9, 1, optimizer=LAMB(lr=0.5)), Table("b", 9, 1, optimizer=LARS(lr=0.5))]
    for kind in ("row", "column"):
        twins = Twins(comm, tables, kind)
        twins.step(twins.draw())


@check
def a_table_that_is_left_out_keeps_its_t(comm, folder):
    tables = [Table(name, 6, 8) for name in "abc"]
    twins = Twins(comm, tables, {"a": "row", "b": "table", "c": "table"}, optimizer=Adam(lr=0.1))
    bags = twins.sharded
    whole = twins.whole
    for names in ("a", "a", "c", "bc"):
        batches = twins.draw()
        grads = {name: twins.gradient(batches)[:, :8] for name in names}
        bags.update(batches[comm.rank], {name: grad[twins.mine(batches)] for name, grad in grads.items()})
        whole.update(join(batches), grads)
    # Only the rank with row 0 names the table, and its `t` still advances on all.
    first_row = {"a": SparseGradient([0], np.ones((1, 8)))}
    bags.apply(first_row if comm.rank == 0 else {})
    whole.apply(first_row)
    dense = twins.rng.standard_normal((6, 8), "f4")
    bags.apply({name: dense[np.ix_(*bags.shard(name))] for name in "ab"})
    whole.apply({"a": dense, "b": dense})
    with pytest.raises(ValueError, match="shard of table 'a' must have the .*shape"):
        bags.apply({"a": np.ones((7, 8))})
    assert_same_tables(bags, whole)

    bags.save(folder / "lags")
    twins.step(twins.draw())
    twins.sharded = load(folder / "lags", comm, sharding="column")
    twins.whole = tbe.load(folder / "lags")
    for collection in (twins.sharded, twins.whole):
        assert collection._contents.steps_by_table == {"a": 4, "b": 2, "c": 2}
    twins.step(twins.draw())


def ranking_loss(rows, stars, side, scale):
    score = dot(rows["user"], rows["clicked@items"] - rows["clicked@frozen"] + side) + sum(rows["flag"])
    return softplus(score * scale) + (score - stars) ** 2


@check
def minimize_equals_one_process(comm, folder):
    for twins, tolerance in every_sharding(comm, output_dtype="float16"):
        for sizes, options in (((5, 3, 4), {}), ((0, 6, 2), {"max_gradient": 0.3})):
            batches = twins.draw(sizes, weighted=not options)
            joined = join(batches)
            mine = twins.mine(batches)
            stars = twins.rng.standard_normal(joined.stride())
            side = twins.rng.standard_normal((joined.stride(), 8))
            batch = twins.sharded.input_dist(batches[comm.rank]) if options else batches[comm.rank]
            losses = twins.sharded.minimize(ranking_loss, batch, stars[mine], side[mine], 0.5, **options)
            expected = twins.whole.minimize(ranking_loss, joined, stars, side, 0.5, **options)
            assert_close(losses, expected[mine], 5 * tolerance)
            assert_same_tables(twins.sharded, twins.whole, 5 * tolerance)
        assert twins.sharded._contents.steps_by_table == twins.whole._contents.steps_by_table


@check
def a_bad_loss_on_one_rank_raises_on_all_and_writes_nothing(comm, folder):
    twins = Twins(comm, model(MIXED), MIXED)
    bags = twins.sharded
    batch = twins.draw((2, 2, 2))[comm.rank]
    side = np.ones((2, 8))
    with pytest.raises(ValueError, match=f"rank {comm.size - 1}: .*not finite.*sample 1"):
        bags.minimize(ranking_loss, batch, [1, last(comm, np.nan, 1)], side, 0.5)
    with pytest.raises(ValueError, match="has length 3, but the batch has 2"):
        bags.minimize(ranking_loss, batch, np.ones(last(comm, 3, 2)), side, 0.5)
    with pytest.raises(TypeError, match="there is no output 'nobody'"):
        bags.minimize(lambda rows: sum(rows[last(comm, "nobody", "user")]), batch)
    if comm.size > 1:
        with pytest.raises(ValueError, match="the same features"):
            bags.minimize(lambda rows: sum(rows[last(comm, "bought", "user")]), batch)
    assert_same_tables(bags, twins.whole)

    lenient = Twins(comm, [Table("a", 4, 8)], "row", bounds_check="ignore", optimizer=SGD()).sharded
    lenient.minimize(lambda rows: sum(rows["a"]), {"a": [1, 9]})
    assert lenient.bounds_errors() == comm.size
