"""More checks for every rank: interrupts, failures in mid-exchange, limits, and many tables."""

import errno
import gc
import inspect
import itertools
import sys
import tracemalloc
from dataclasses import dataclass

import numpy as np
import pytest
from distributed_support import KINDS, Twins, assert_same_tables, check, last

import tbe
from jagged import KeyedJaggedTensor
from optim import SGD, Optimizer
from tbe import Table
from tbe.distributed import ShardedEmbeddingBagCollection, _ranks, load


def counter(comm):
    """Each step adds the rank count to every element, so whole steps are easy to tell."""
    kinds = {"a": "row", "b": "column", "c": "table"}
    tables = [Table(name, 3, 8, init="zeros") for name in kinds]
    bags = ShardedEmbeddingBagCollection(tables, comm, sharding=kinds, optimizer=SGD(lr=1))
    batch, grad = KeyedJaggedTensor.from_lists({name: [[0, 1, 2]] for name in kinds}), -np.ones((1, 24), "f4")

    def assert_whole(collection=bags):
        assert all((collection.weights(name) == collection.step * comm.size).all() for name in kinds)
        assert len(set(comm.allgather(collection.step))) == 1

    return bags, batch, grad, assert_whole


def at_points(bags, points, handler, call):
    """Run `handler` where a signal's could: as a function starts or a C call ends. `points` says at which."""

    def profile(frame, event, argument):
        # Numba shows profilers a kernel as a frame without a caller; and a generator may only be closing.
        starts = event == "call" and frame.f_back and not frame.f_code.co_flags & inspect.CO_GENERATOR
        if (starts or event == "c_return") and bags._pipeline.ranks._expected and next(points):
            handler()

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)


def interrupts(comm, bags, call, stride):
    """Interrupt one rank ever later in `call`, until it gets through. All ranks must raise, or none."""

    def interrupt():
        raise KeyboardInterrupt

    call()
    for turn, point in enumerate(itertools.count(0, stride if comm.size < 3 else 12 * stride + 1)):
        points = itertools.chain([False] * point, [comm.rank == turn % comm.size], itertools.repeat(False))
        try:
            at_points(bags, points, interrupt, call)
        except KeyboardInterrupt:
            assert all(comm.allgather(True))
            yield
        else:
            assert not any(comm.allgather(False)) and point > 100
            return


@check
def an_interrupted_step_is_whole_or_absent_on_all_ranks(comm, folder):
    bags, batch, grad, assert_whole = counter(comm)
    sparse = bags.gradients(batch, grad)

    def ahead():
        first, _ = bags.input_dist(batch), bags.input_dist(batch)
        bags.update(first, grad)

    for call, stride in ((lambda: bags.apply(sparse), 1), (ahead, 5), (lambda: bags(batch), 11)):
        for _ in interrupts(comm, bags, call, stride):
            assert_whole()
        assert_whole()
    assert (bags(batch).values() == 3 * bags.step * comm.size).all() and bags.step >= 4


@check
def an_interrupted_save_leaves_a_checkpoint(comm, folder):
    bags, batch, grad, assert_whole = counter(comm)
    for _ in interrupts(comm, bags, lambda: bags.save(folder / "interrupted"), 47):
        bags.update(batch, grad)
        assert_whole(tbe.load(folder / "interrupted"))
    assert len(list((folder / "interrupted").iterdir())) == comm.size + 1


@check
def a_second_interrupt_and_a_handler_that_saves_leave_whole_steps(comm, folder):
    bags, batch, grad, assert_whole = counter(comm)

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(last(comm, KeyboardInterrupt, InterruptedError)),
    ):
        patch.setattr(_ranks, "_portable", interrupt)  # the failed rank reports at its next call
        bags.update(batch, last(comm, None, grad))
    bags.update(batch, grad)

    def save():
        with pytest.raises(RuntimeError, match="signal handler"):
            bags.save(folder / "handler")

    at_points(bags, itertools.cycle([True, *[False] * 50]), save, lambda: bags.update(batch, grad))
    assert bags.step == 2
    assert_whole()


@check
def a_programs_own_error_keeps_its_type_and_errno_reaches_all(comm, folder):
    class Preempted(TimeoutError):
        pass

    def init(rng, shape):
        if comm.rank == comm.size - 1:
            raise Preempted("soon")
        return np.zeros(shape)

    with pytest.raises(last(comm, Preempted, TimeoutError), match="soon"):
        ShardedEmbeddingBagCollection([Table("a", 9, 2, init=init)], comm, sharding="row")
    with pytest.raises(FileNotFoundError, match="rank 0: ") as caught:
        counter(comm)[0].save(folder / "no" / "parent")
    assert (caught.value.errno, caught.value.filename) == (errno.ENOENT, str(folder / "no" / "parent"))


@dataclass
class Climbing(Optimizer):
    maximize: bool = False

    def rule(self, t, w, g):
        return w + g if self.maximize else w - g


@check
def ranks_whose_rules_differ_in_one_operation_find_out(comm, folder):
    twins = Twins(comm, [Table("a", 6, 8)], "row", optimizer=(optimizer := Climbing()))
    if comm.size > 1:
        optimizer.maximize = last(comm, True, False)
        with pytest.raises(ValueError, match="settings differ"):
            twins.sharded.update({"a": [1]}, np.ones((1, 8)))
    optimizer.maximize = True
    twins.step(twins.draw())


@check
def check_finite_refuses_on_all_ranks(comm, folder):
    twins = Twins(comm, [Table("a", 6, 8, pooling="mean")], "row", check_finite=True)
    bags, ones = twins.sharded, np.ones((1, 8), "f4")
    bags.save(folder / "finite")
    for collection in (bags, load(folder / "finite", comm)):
        with pytest.raises(ValueError, match=rf"rank {comm.size - 1}: grad holds inf at \[0, 0\]"):
            collection.update({"a": [1]}, last(comm, ones * np.inf, ones), max_gradient=1)
    with pytest.raises(ValueError, match=r"weights holds nan at \[1\]"):
        bags.update(KeyedJaggedTensor.from_lists({"a": [[5, 0]]}, {"a": [[1, last(comm, np.nan, 1)]]}), ones)
    with pytest.raises(ValueError, match="holds nan"):
        bags.apply(bags.gradients({"a": [5]}, ones) * last(comm, np.nan, 1))
    assert_same_tables(bags, twins.whole)
    twins.step(twins.draw())


@check
def batches_past_the_limit_are_refused_before_they_are_expanded_or_sent(comm, folder):
    twins = Twins(comm, [Table("a", 6, 8)], "table")
    bags, ids = twins.sharded, np.zeros(2**15, "i4")

    def shared(samples):
        return KeyedJaggedTensor(["a"], ids, lengths=[len(ids)], inverse_indices=np.zeros((1, samples), int))

    bags(shared(1))
    tracemalloc.start()
    with pytest.raises(ValueError, match="limit"):
        bags(shared(last(comm, 2**16, 1)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tbe.distributed._input, "MAX_BATCH", 2**22)
        for _ in range(comm.size > 1):  # each rank's batch is within the limit, and their sum is not
            later = bags.input_dist(shared(100))
            bags({"a": [1]})
            for given in (later, shared(100)):
                with pytest.raises(ValueError, match=f"joined batch has {comm.size * 100 * 2**15} ids"):
                    bags(given)
    peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
    assert peak < 8 << 20 and bags.profile()["input_dist"].bytes_sent < 1 << 20
    twins.step(twins.draw())


@check
def communicators_are_freed_only_by_collective_calls(comm, folder):
    bags, batch, _, assert_whole = counter(comm)
    private = bags._pipeline.ranks._comm
    bags.close()
    bags.close()
    assert not private  # it is COMM_NULL now
    with pytest.raises(ValueError, match="has been closed"):
        bags(batch)
    assert_whole()

    kept = counter(comm)[0]
    private, kept = kept._pipeline.ranks._comm, last(comm, kept, None)
    gc.collect()
    counter(comm)
    assert private  # one rank still holds its collection
    del kept
    gc.collect()
    assert private
    counter(comm)
    assert not private


@check
def work_grows_in_step_with_the_tables(comm, folder):
    def calls(count):
        tables, made = [Table(f"t{i}\x1b", 4, 8) for i in range(count)], itertools.count()
        kinds = {table.name: kind for table, kind in zip(tables, itertools.cycle(KINDS))}
        sys.setprofile(lambda *event: next(made))
        bags = ShardedEmbeddingBagCollection(tables, comm, sharding=kinds)
        batch = {table.name: np.array([1, 3]) for table in tables}
        bags.update(batch, bags(batch))
        bags.save(folder / "many")
        text = repr(load(folder / "many", comm))
        sys.setprofile(None)
        assert len(text) < 2000 and "\x1b" not in text
        return comm.allreduce(next(made))

    calls(3)
    assert calls(300) < 11 * calls(30)
