"""More checks for every rank: signals, failures in mid-exchange, limits, and many tables."""

import errno
import gc
import itertools
import signal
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
from tbe.distributed import ShardedEmbeddingBagCollection, load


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


def signal_at(point, call):
    """Send this process a signal at that call or return within `call`. Returns whether there was one."""
    events = itertools.count()

    def profile(frame, event, argument):
        if next(events) == point:
            signal.raise_signal(signal.SIGUSR1)

    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
    return next(events) > point


@check
def a_signal_on_one_rank_is_handled_once_all_have_stepped(comm, folder):
    bags, batch, grad, assert_whole = counter(comm)
    sparse = bags.gradients(batch, grad)
    seen = []

    def time_out(*arguments):
        seen.append(bags.step)
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, time_out)
    for call in (lambda: bags.apply(sparse), lambda: bags.update(batch, grad)):
        call()
        for point in itertools.count(150, 97):  # by the first of them, the call has begun
            before = bags.step
            seen.clear()
            try:
                came = signal_at(last(comm, point, 10**9), call)
            except TimeoutError:
                came = True
            assert bags.step == before + 1
            assert seen == [bags.step] * came
            assert_whole()
            if not any(comm.allgather(came)):
                break
        assert point > 150
    signal.signal(signal.SIGUSR1, previous)
    assert signal.getsignal(signal.SIGINT) is not signal.SIG_DFL


@check
def a_signal_handler_may_save(comm, folder):
    bags, batch, grad, assert_whole = counter(comm)
    previous = signal.signal(signal.SIGUSR1, lambda *arguments: bags.save(folder / "handler"))
    assert signal_at(150, lambda: bags.update(batch, grad))
    signal.signal(signal.SIGUSR1, previous)
    assert_whole(saved := tbe.load(folder / "handler"))
    assert saved.step == 1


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
    twins = Twins(comm, [Table("a", 6, 8, pooling="mean")], "row")
    bags, ones = twins.sharded, np.ones((1, 8), "f4")
    bags.save(folder / "finite")
    for collection in (bags, load(folder / "finite", comm)):
        with pytest.raises(
            ValueError, match=rf"rank {comm.size - 1}: the gradient of 'a' holds inf at \[0, 0\]"
        ):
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
    private = bags._ranks._comm
    bags.close()
    bags.close()
    assert not private  # it is COMM_NULL now
    with pytest.raises(ValueError, match="has been closed"):
        bags(batch)
    assert_whole()

    kept = counter(comm)[0]
    private, kept = kept._ranks._comm, last(comm, kept, None)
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
        bags = ShardedEmbeddingBagCollection(tables, comm, sharding=kinds, optimizer=SGD())
        batch = {table.name: np.array([1, 3]) for table in tables}
        bags.update(batch, bags(batch))
        bags.save(folder / "many")
        text = repr(load(folder / "many", comm))
        sys.setprofile(None)
        assert len(text) < 2000 and "\x1b" not in text
        return comm.allreduce(next(made))

    calls(3)
    assert calls(300) < 11 * calls(30)
