"""What `test_ranks.py` runs on every rank. One launch makes all checks, because starting is slow.

Every rank draws all ranks' batches, and trains a single-process collection on the joined one.
"""

import errno
import gc
import importlib
import itertools
import pickle
import sys
import time
import tracemalloc
import warnings
from pathlib import Path

import distributed_faults  # noqa: F401  (more checks)
import distributed_models  # noqa: F401
import numpy as np
import pytest
from distributed_support import (
    CHECKS,
    KINDS,
    MIXED,
    VERSION_1,
    VERSION_2,
    Signed,
    Twins,
    assert_close,
    assert_same_tables,
    check,
    draw,
    every_sharding,
    join,
    last,
    model,
)
from support import host, on

import jagged
import tbe
from jagged import KeyedJaggedTensor, KeyedTensor
from jagged.backend.devices import SIMULATED
from optim import LAMB, SGD, Adam, RowwiseAdagrad, SparseGradient
from optim.rowmath import dot
from tbe import EmbeddingBagCollection, Table
from tbe._checkpoint.folder import Save
from tbe.distributed import ShardedEmbeddingBagCollection, load


@check
def training_matches_one_process(comm, folder):
    for twins, tolerance in every_sharding(comm):
        assert_same_tables(twins.sharded, twins.whole)
        twins.step(twins.draw(dtype=np.int32), tolerance=tolerance)
        twins.step(twins.draw((40, 1, 9), weighted=True), tolerance=tolerance)
        twins.step(twins.draw((0, 6, 0), dtype=np.uint16), tolerance=tolerance, max_gradient=0.3)
        twins.step(twins.draw((0, 0, 0)), tolerance=tolerance)
        twins.step(twins.draw(longest=0), tolerance=tolerance)


@check
def dicts_features_and_poolings_work_as_in_one_process(comm, folder):
    adam, poolings = Adam(lr=0.1, eps=0.1), {"history": "mean", "item": "sum"}
    tables = [
        Table("items", 30, 8, features=poolings, init="normal", init_scale=0.5, optimizer=adam),
        Table("users", 9, 4, features=["user"], optimizer=adam),
    ]
    for kind in KINDS:
        twins = Twins(comm, tables, kind)
        bags, whole = twins.sharded, twins.whole
        assert_same_tables(bags, whole)
        batches = twins.draw(weighted=True)
        batch, mine = batches[comm.rank], twins.mine(batches)
        twins.step(batches, {**batch.to_dict(), "notes": "not ids"})
        for keys in (["user"], ["history"], ["user", "item"]):
            for given in ({key: batch[key] for key in keys}, bags.input_dist(batch)):
                pooled, expected = bags(given, features=keys), whole(join(batches), features=keys)
                assert pooled.keys() == expected.keys()
                assert_close(pooled.values(), expected.values()[mine])
                grads = {key: twins.rng.standard_normal(expected[key].shape, "f4") for key in keys}
                own = {key: grad[mine] for key, grad in grads.items()}
                assert_close(
                    bags.sample_weight_gradients(batch, own), whole.sample_weight_gradients(batch, own)
                )
                bags.update(given, own)
                whole.update(join(batches), grads)
                assert_same_tables(bags, whole, 2e-6)
        if comm.size > 1:
            with pytest.raises(ValueError, match="the same features"):
                bags(batch, features=[last(comm, "user", "item")])
    bags.save(path := folder / "poolings")
    saved = load(path, comm).tables[0]
    assert (saved, saved.init, saved.init_scale) == (tables[0], "normal", 0.5)


@check
def what_is_not_supported_is_refused_by_name(comm, folder):
    bags = ShardedEmbeddingBagCollection([Table("a", 4, 2)], comm)
    for name in ("resize", "reset_rows", "set_optimizer", "scores"):
        with pytest.raises(NotImplementedError, match=f"does not support {name}; "):
            getattr(bags, name)("a", None)


@check
def a_worked_example(comm, folder):
    for kind in KINDS:
        table = Table("f", 4, 8, pooling="mean", init=np.arange(32).reshape(4, 8))
        bags = ShardedEmbeddingBagCollection([table], comm, sharding=kind, optimizer=SGD(lr=1))
        batch = KeyedJaggedTensor.from_lists({"f": [[comm.rank, 3], []]})
        assert bags(batch)["f"].tolist() == [[4 * comm.rank + 12 + c for c in range(8)], [0] * 8]
        bags.update(batch, np.full((2, 8), 2.0))
        change = [[row < comm.size] for row in range(3)] + [[comm.size]]
        assert_close(bags.weights("f"), (table.init - change).astype("f4")[np.ix_(*bags.shard("f"))], 0)


@check
def ranks_may_differ_in_dtypes_weights_and_layout(comm, folder):
    for twins, tolerance in every_sharding(comm):
        rng, tables = twins.rng, twins.tables
        first, second = draw(rng, tables, 4, dtype=np.int32), draw(rng, tables, 3, weighted=True)
        inverse = rng.integers(3, size=(len(second.keys()), 6))
        arrays = (second.keys(), second.values(), second.weights(), second.lengths())
        shared = KeyedJaggedTensor(*arrays, stride_per_key=[3] * len(inverse), inverse_indices=inverse)
        batches = [shared, first, second.permute([*range(len(inverse))][::-1])][: comm.size]
        twins.step(batches, tolerance=tolerance)

        gradient = twins.gradient(batches).astype("f2")
        twins.step(batches, tolerance=tolerance, gradient=gradient)
        pooled = twins.sharded(batches[comm.rank])
        blocks = KeyedTensor(
            pooled.keys(), pooled.length_per_key(), gradient[twins.mine(batches)].astype("f8")
        )
        backwards = KeyedTensor.from_tensor_list(pooled.keys()[::-1], [*blocks.to_dict().values()][::-1])
        twins.sharded.update(batches[comm.rank], last(comm, backwards, gradient[twins.mine(batches)]))
        twins.whole.update(join(batches), gradient)
        assert_same_tables(twins.sharded, twins.whole, tolerance)


@check
def more_ranks_than_tables_rows_or_columns(comm, folder):
    for kind in KINDS:
        twins = Twins(comm, [Table("one", 1, 1, pooling="mean")], kind)
        twins.step(twins.draw())
        assert comm.allreduce(twins.sharded.weights("one").size) == 1


@check
def max_pooling_is_exact_or_refused(comm, folder):
    tables = [Table("peak", 20, 8, pooling="max", padding_idx=2), Table("plain", 20, 8, pooling="mean")]
    for kind in ("table", "column"):
        twins = Twins(comm, tables, {"peak": kind, "plain": "row"})
        twins.step(twins.draw())
    weighted = twins.draw(weighted=True)[comm.rank]
    with pytest.raises(ValueError, match="'peak' pools by max"):
        twins.sharded(last(comm, weighted, twins.draw()[comm.rank]))
    with pytest.raises(ValueError, match="'peak' cannot be sharded by row: max pooling"):
        ShardedEmbeddingBagCollection(tables, comm, sharding="row")


@check
def column_shards_refuse_rules_that_need_whole_rows(comm, folder):
    tables = [Table("f", 20, 8)]
    for optimizer in (RowwiseAdagrad(), LAMB()):
        with pytest.raises(ValueError, match=f"'f' cannot be sharded by column: {type(optimizer).__name__}"):
            ShardedEmbeddingBagCollection(tables, comm, sharding="column", optimizer=optimizer)
    twins = Twins(comm, tables, "column", optimizer=Signed(normed_from=2))
    twins.step(batches := twins.draw(), tolerance=0)
    with pytest.raises(ValueError, match="Signed needs whole rows at step 2"):
        twins.sharded.update(batches[comm.rank], twins.gradient(batches)[twins.mine(batches)])
    assert_same_tables(twins.sharded, twins.whole)


@check
def half_tables_round_as_one_process_does(comm, folder):
    for kind in KINDS:
        twins = Twins(comm, [Table("f", 30, 8, dtype="bfloat16")], kind, optimizer=SGD(lr=0.1))
        batches = twins.draw((9, 9, 9))
        batch, gradient = batches[comm.rank], twins.gradient(batches)
        twins.sharded.update(batch, gradient[twins.mine(batches)])
        twins.sharded.apply(twins.sharded.gradients(batch, gradient[twins.mine(batches)]))
        twins.whole.update(join(batches), gradient)
        twins.whole.apply(twins.whole.gradients(join(batches), gradient))
        assert_same_tables(twins.sharded, twins.whole)


@check
def half_outputs_are_rounded_once(comm, folder):
    # The partial sums of `large` are far outside float16, and its means well inside.
    large = Table("large", 6, 8, pooling="mean", init=np.repeat([[2e5], [-2e5 + 3]], 3, 0).repeat(8, 1))
    tables = [large, Table("small", 20, 8), Table("other", 20, 8)]
    for sharding in ("table", "row", {"large": "row", "small": "column"}):
        twins = Twins(comm, tables, sharding, output_dtype="float16")
        batch = KeyedJaggedTensor.from_lists(
            {"large": [[0, 1, 4, 5]], "small": [[comm.rank, 19]], "other": [[3]]}
        )
        pooled = twins.sharded(batch)
        assert pooled["large"].tolist() == [[1.5] * 8]
        assert_close(pooled.values(), twins.whole(batch).values(), 0)


@check
def gradients_accumulate_and_reach_sample_weights(comm, folder):
    for twins, tolerance in every_sharding(comm):
        sharded, whole, ours, theirs = twins.sharded, twins.whole, 0, 0
        for sizes in ((5, 3, 4), (2, 0, 7)):
            batches = twins.draw(sizes, weighted=True)
            batch, joined, gradient = batches[comm.rank], join(batches), twins.gradient(batches)
            mine = gradient[twins.mine(batches)]
            ours += sharded.gradients(batch, mine, max_gradient=1)
            theirs += whole.gradients(joined, gradient, max_gradient=1)
            assert_close(
                sharded.sample_weight_gradients(batch, mine), whole.sample_weight_gradients(batch, mine)
            )
        sharded.apply(ours * 0.5)
        whole.apply(theirs * 0.5)
        assert_same_tables(sharded, whole, tolerance)

        stored = draw(twins.rng, twins.tables, 2, weighted=True)
        inverse = twins.rng.integers(2, size=(len(stored.keys()), len(mine)))
        arrays = (stored.keys(), stored.values(), stored.weights(), stored.lengths())
        shared = KeyedJaggedTensor(*arrays, stride_per_key=[2] * len(inverse), inverse_indices=inverse)
        assert_close(
            sharded.sample_weight_gradients(shared, mine), whole.sample_weight_gradients(shared, mine)
        )


@check
def input_dist_runs_ahead_and_never_waits(comm, folder):
    twins = Twins(comm, model(MIXED), MIXED)
    steps, signal = [twins.draw(weighted=step == 1) for step in range(4)], folder / f"started-{comm.size}"
    deadline = time.monotonic() + 120
    while comm.rank and not signal.exists():  # the others start only once rank 0's calls have returned
        assert time.monotonic() < deadline
        time.sleep(0.01)
    reused = pickle.loads(pickle.dumps(steps[0][comm.rank]))
    ahead = [twins.sharded.input_dist(reused), twins.sharded.input_dist(steps[1][comm.rank])]
    reused.values()[:] = 0
    signal.touch()
    twins.step(steps[1], ahead[1])
    twins.sharded.input_dist(steps[2][comm.rank])  # never used
    ahead.append(twins.sharded.input_dist(steps[3][comm.rank]))
    twins.step(steps[0], ahead[0])
    twins.step(steps[2])
    twins.step(steps[3], ahead[2])
    twins.step(steps[0], ahead[0])
    twins.sharded.input_dist(steps[0][comm.rank])  # still on its way when the collection goes
    del twins, ahead
    gc.collect()


@check
def traffic_follows_the_formulas(comm, folder):
    ranks, samples, length, dim = comm.size, 4, 6, 8
    batch = KeyedJaggedTensor(
        ["f"], np.tile(np.arange(length, dtype="i4"), samples), lengths=[length] * samples
    )
    for dtype, size in (("float32", 4), ("float16", 2)):
        per_sample = {
            "table": (4 + 4 * length, dim * size, dim * size),
            "column": (ranks * (4 + 4 * length), dim * size, dim * size),
            "row": (4 * ranks + 4 * length, ranks * dim * 4, ranks * dim * size),
        }
        for kind, expected in per_sample.items():
            bags = ShardedEmbeddingBagCollection(
                [Table("f", 6, dim)], comm, sharding=kind, optimizer=SGD(), output_dtype=dtype
            )
            arrived = bags.input_dist(batch)
            bags.update(arrived, bags(arrived))
            stages = ("input_dist", "output_dist", "gradient_dist")
            sent = [comm.allreduce(bags.profile()[stage].bytes_sent) for stage in stages]
            assert sent == [samples * (ranks - 1) * n for n in expected], (kind, dtype, sent)
            assert bags.plan.traffic["f"] == expected[1]


@check
def steps_pickle_nothing(comm, folder):
    twins = Twins(comm, model(MIXED), MIXED)
    twins.sharded._ranks.gather = None
    twins.step(twins.draw(weighted=True))


@check
def ids_beyond_int32_reach_their_rows(comm, folder):
    table = Table("f", 2**33, 1, init="zeros")
    for kind in ("table", "row"):
        bags = ShardedEmbeddingBagCollection([table], comm, sharding=kind, optimizer=SGD(lr=1))
        ids = last(comm, np.array([2**33 - 1, 2**32 + 5]), np.array([2**31 - 1, 5], "i4"))
        batch = KeyedJaggedTensor(["f"], ids, lengths=[1, 1])
        bags.update(batch, [[1], [2]])
        copies = last(comm, 1, comm.size - 1)
        assert bags(batch).values().tolist() == [[-copies], [-2 * copies]]
        with pytest.raises(IndexError, match="id -1 is outside"):
            bags(KeyedJaggedTensor(["f"], np.array([last(comm, -1, 0)], "i4"), lengths=[1]))


@check
def no_rank_draws_a_whole_table(comm, folder):
    heights = []

    def init(rng, shape):
        heights.append(shape[0])
        return rng.random(shape, np.float32)

    table = Table("f", 600_000, 8, init=init)
    whole = EmbeddingBagCollection([table], optimizer=SGD(), seed=5)
    for kind in ("column", "row"):
        heights.clear()
        tracemalloc.start()
        bags = ShardedEmbeddingBagCollection([table], comm, sharding=kind, optimizer=SGD(), seed=5)
        scratch = tracemalloc.get_traced_memory()[1]  # shards this large are mapped, and so not traced
        tracemalloc.stop()
        assert scratch < 5 << 20
        assert_same_tables(bags, whole)
    assert sum(heights) <= 600_000 / comm.size + 2 * max(heights)
    unseeded = ShardedEmbeddingBagCollection([Table("f", 9, 8)], comm)
    assert len(set(comm.allgather(unseeded._contents.settings.seed))) == 1


@check
def bad_input_on_one_rank_raises_on_all_and_writes_nothing(comm, folder):
    for kind in KINDS:
        twins = Twins(comm, [Table("a", 10, 8), Table("b", 4, 8)], kind)
        bags, culprit = twins.sharded, f"rank {comm.size - 1}: "
        good, ones = KeyedJaggedTensor.from_lists({"a": [[1], [9]], "b": [[0], [3]]}), np.ones((2, 16))
        for error, message, bad in [
            (IndexError, "feature 'b', sample 1: id 4 is outside", {"a": [[1], [9]], "b": [[0], [4]]}),
            (IndexError, "feature 'a', sample 0: id -1 is outside", {"a": [[-1], []], "b": [[0], [3]]}),
            (IndexError, f".*id {2**32} is outside", {"a": [[2**32], []], "b": [[0], [3]]}),
            (KeyError, "table 'b' needs the feature 'b'", {"a": [[1], [9]]}),
            (TypeError, "ids must be integers", {"a": [[1.5], []], "b": [[], []]}),
            (TypeError, "the batch must be", None),
        ]:
            batch = last(comm, bad and KeyedJaggedTensor.from_lists(bad), good)
            for given in (batch, bags.input_dist(batch)):
                with pytest.raises(error, match=culprit + message):
                    bags.update(given, ones)
        with pytest.raises(ValueError, match=culprit + "grad must have the output's shape"):
            bags.update(good, last(comm, ones[1:], ones))
        with pytest.raises(ValueError, match=culprit + "max_gradient must be at least 0"):
            bags.update(good, ones, max_gradient=last(comm, -1, 1))
        with pytest.raises(KeyError, match=culprit + "there is no table 'c'"):
            bags.apply(last(comm, {"c": SparseGradient([0], ones[:1, :8])}, bags.gradients(good, ones)))
        with pytest.raises(ValueError, match="no per-sample weights"):
            bags.sample_weight_gradients(good, ones)
        assert_same_tables(bags, twins.whole)
        twins.step(twins.draw())


@check
def a_failure_just_before_the_write_stops_every_rank(comm, folder):
    twins = Twins(comm, [Table("a", 10, 8)], "row")
    batches = twins.draw()

    def fail(*arguments):
        raise MemoryError("no room to sort")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError, match="no room to sort"):
        patch.setattr(tbe.cpu, "group_by_row", last(comm, fail, tbe.cpu.group_by_row))
        twins.sharded.update(batches[comm.rank], twins.gradient(batches)[twins.mine(batches)])
    assert_same_tables(twins.sharded, twins.whole)
    twins.step(batches)


@check
def bad_ids_can_count_as_padding(comm, folder):
    tables = [Table("a", 10, 8, pooling="mean", padding_idx=4), Table("b", 5, 8, features=["a"])]
    good = KeyedJaggedTensor.from_lists({"a": [[1, 2], [3, 4]]})
    bad = KeyedJaggedTensor.from_lists({"a": [[1, 10, 4, 7], [-1, 2**32 + 1]]})
    batches = [*[good] * (comm.size - 1), bad]
    for kind in KINDS:
        twins = Twins(comm, tables, kind, bounds_check="ignore")
        twins.step(batches)
        assert twins.sharded.bounds_errors() == twins.whole.bounds_errors() == 14
    twins = Twins(comm, tables, "row", bounds_check="warn")
    with pytest.warns(RuntimeWarning, match="skipped 7 bad id.*sample 0: id 10 is outside") as caught:
        twins.sharded(batches[comm.rank])
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(), pytest.raises(RuntimeWarning):
        warnings.simplefilter(last(comm, "error", "ignore"))
        twins.sharded.update(batches[comm.rank], np.ones((2, 16)))
    assert_same_tables(twins.sharded, twins.whole)


@check
def ranks_that_disagree_find_out(comm, folder):
    table = Table("a", 10, 8)
    with pytest.raises(TypeError, match="tables must be a list"):
        ShardedEmbeddingBagCollection(last(comm, None, [table]), comm)
    with pytest.raises(TypeError, match="comm must be"):
        ShardedEmbeddingBagCollection([table], None)
    with pytest.raises(MemoryError, match="do not fit"):
        ShardedEmbeddingBagCollection([table], comm, memory_per_rank=100)
    with pytest.raises(MemoryError, match="do not fit"):
        ShardedEmbeddingBagCollection([Table("a", 2**42, 8)], comm)
    if comm.size == 1:
        return
    for about, odd in [
        ("the tables", {"tables": [table, Table("b", 1, 1)]}),
        ("num_embeddings of table 'a': rank 0 has 10, rank . 11", {"tables": [Table("a", 11, 8)]}),
        ("pooling of table 'a'", {"tables": [Table("a", 10, 8, pooling="mean")]}),
        ("init of table 'a'", {"tables": [Table("a", 10, 8, init=np.ones((10, 8)))]}),
        ("optimizer of table 'a'", {"optimizer": SGD(lr=0.5)}),
        ("seed", {"seed": 1}),
        ("check_finite", {"check_finite": False}),
        ("init_scale of table 'a'", {"tables": [Table("a", 10, 8, init_scale=2)]}),
        ("sharding", {"sharding": "row"}),
        ("output_dtype", {"output_dtype": "float16"}),
    ]:
        with pytest.raises(ValueError, match=f"the ranks disagree about {about}"):
            ShardedEmbeddingBagCollection(comm=comm, **{"tables": [table], **last(comm, odd, {})})

    twins, other = Twins(comm, [table], "row"), ShardedEmbeddingBagCollection([table], comm)
    bags, batch, ones = twins.sharded, KeyedJaggedTensor.from_lists({"a": [[1, 9]]}), np.ones((1, 8))
    first, second, foreign = bags.input_dist(batch), bags.input_dist(batch), other.input_dist(batch)
    for odd, message in (
        (second, "the same input_dist"),
        (batch, "the same input_dist"),
        (foreign, "another"),
    ):
        with pytest.raises(ValueError, match=message):
            bags(last(comm, odd, first))
    with pytest.raises(RuntimeError, match="every rank must make the same call"):
        last(comm, lambda: bags(batch), lambda: bags.update(batch, ones))()
    with pytest.raises(ValueError, match="max_gradient must be the same"):
        bags.update(batch, ones, max_gradient=last(comm, 1, None))
    bags.optimizer("a").lr = last(comm, 0.5, 0.01)
    with pytest.raises(ValueError, match="settings differ"):
        bags.update(batch, ones)
    bags.optimizer("a").lr = twins.whole.optimizer("a").lr = 0.5
    assert_same_tables(bags, twins.whole)
    twins.step(twins.draw())


@check
def checkpoints_resume_under_any_sharding_and_rank_count(comm, folder):
    adam = Adam(lr=0.1)
    tables = [
        Table("a", 21, 8, optimizer=adam, pooling="mean", padding_idx=3),
        Table("b", 2, 8, optimizer=adam),
        Table("c", 9, 8, optimizer=Signed()),
        Table("d", 9, 1, trainable=False),
    ]
    path, fewer = folder / f"resume-{comm.size}", comm.Split(min(comm.rank, 1))  # rank 0 alone, and the rest
    for kind in KINDS:
        twins = Twins(comm, tables, kind)
        twins.step(twins.draw())
        adam.lr *= 0.5
        twins.sharded.save(path)
        assert len(list(path.iterdir())) == comm.size + 1
        twins.whole = tbe.load(path, optimizers=[Signed])
        assert twins.whole.tables == tuple(tables)
        assert_same_tables(twins.sharded, twins.whole)
        for again in KINDS:
            assert_same_tables(load(path, fewer, sharding=again, optimizers=[Signed]), twins.whole)
        resumed = load(path, comm, optimizers=[Signed])
        assert resumed.plan == twins.sharded.plan
        assert resumed.optimizer("a") is resumed.optimizer("b") and resumed.optimizer("a") == adam
        original, twins.sharded, batches = twins.sharded, resumed, twins.draw()
        twins.step(batches, gradient=(gradient := twins.gradient(batches)))
        original.update(batches[comm.rank], gradient[twins.mine(batches)])
        for table in tables:
            assert_close(resumed.weights(table), original.weights(table), 0)
    with pytest.raises(ValueError, match="optimizers=\\[Signed\\]"):
        load(path, comm)
    with pytest.raises(FileNotFoundError, match="manifest"):
        load(last(comm, folder / "nothing", path), comm, optimizers=[Signed])
    for kind, stored in itertools.product(("table", "row"), (VERSION_1, VERSION_2)):
        assert_same_tables(load(stored, comm, sharding=kind), tbe.load(stored))


@check
def a_failed_save_keeps_the_last_checkpoint(comm, folder):
    twins, path = Twins(comm, [Table("a", 21, 8)], "row"), folder / f"failed-{comm.size}"
    twins.sharded.save(path)
    files, before = sorted(path.iterdir()), twins.whole.weights("a").copy()
    twins.step(twins.draw())

    def fail(*arguments):
        raise OSError(errno.ENOSPC, "the disk is full")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="the disk is full") as caught:
        patch.setattr(Save, "write", last(comm, fail, Save.write))
        twins.sharded.save(path)
    assert caught.value.errno == errno.ENOSPC
    if comm.size > 1:
        with pytest.raises(FileNotFoundError, match="one shared folder"):
            twins.sharded.save(last(comm, folder / "elsewhere", path))
    comm.Barrier()
    assert sorted(path.iterdir()) == files
    assert_close(tbe.load(path).weights("a"), before, 0)
    with pytest.raises(TypeError, match="use save"):
        pickle.dumps(twins.sharded)


@check
def cuda_ranks_keep_to_their_own_gpus(comm, folder):
    tables = [Table("a", 6, 8, pooling="mean")]
    if SIMULATED or importlib.import_module("cupy").cuda.runtime.getDeviceCount() < 2:
        with pytest.raises((ValueError, RuntimeError), match=f"rank {comm.size - 1}: "):
            ShardedEmbeddingBagCollection(tables, comm, device=last(comm, "cuda:1", "cuda"))
        return
    twins = Twins(comm, tables, "row", last(comm, "cuda:1", "cuda:0"))
    bags, batch = twins.sharded, twins.draw()[comm.rank]
    assert_close((pooled := bags(batch)).values(), twins.whole(batch).values())
    assert pooled.values().device.id == bags.weights("a").device.id == last(comm, 1, 0)
    elsewhere, culprit = batch.to("cuda:0"), f"rank {comm.size - 1}: .*"
    with pytest.raises(ValueError, match=culprit + "different GPUs"):
        bags.update(batch, pooled.to("cuda:0"))
    for given in (elsewhere, bags.input_dist(elsewhere)):
        with pytest.raises(ValueError, match=culprit + "cuda:0"):
            bags(given)
    bags.update(batch, pooled)
    bags.save(path := folder / "gpus")
    assert_same_tables(load(path, comm, device="cuda:1"), tbe.load(path))
    assert bags.step == 1


@check
def cuda_shards_stage_through_the_host(comm, folder):
    tables = [Table("a", 6, 8, pooling="mean"), Table("b", 5, 1), Table("c", 4, 8, pooling="max")]
    sharding, path = {"a": "row", "b": "table", "c": "column"}, folder / f"cuda-{comm.size}"
    twins = Twins(comm, tables, sharding, "cuda")
    batches = twins.draw((2, 0, 1), longest=2)
    twins.step(batches, last(comm, batches[comm.rank].to("cuda"), batches[comm.rank]))

    def loss(rows):
        return dot(rows["a"], rows["c"]) ** 2

    losses = twins.sharded.minimize(loss, batches[comm.rank])
    assert_close(losses, twins.whole.minimize(loss, join(batches))[twins.mine(batches)])
    dense = np.ones(twins.sharded.weights("a").shape, "f4")
    with pytest.raises(ValueError, match="holds nan"):
        twins.sharded.apply({"a": on("cuda", dense * last(comm, np.nan, 1))})
    twins.sharded.apply({"a": on("cuda", dense)})
    twins.whole.apply({"a": np.ones((6, 8))})
    assert_same_tables(twins.sharded, twins.whole, 2e-6)
    with pytest.raises(ValueError, match="grad is on cpu"):
        twins.sharded.update(batches[comm.rank], twins.gradient(batches)[twins.mine(batches)])
    twins.sharded.save(path)
    assert_same_tables(load(path, comm, sharding="table", device="cuda"), tbe.load(path))
    assert_same_tables(twins.sharded, tbe.load(path, device="cuda"))
    assert host(twins.sharded.weights("b")).shape[1] == 1


if __name__ == "__main__":
    from mpi4py import MPI

    warnings.simplefilter("error", RuntimeWarning)
    jagged.set_num_threads(1)
    for name in sys.argv[2:] or CHECKS:
        CHECKS[name](MPI.COMM_WORLD, Path(sys.argv[1]))
        MPI.COMM_WORLD.Barrier()
        if MPI.COMM_WORLD.rank == 0:
            print(f"passed {name}", flush=True)
