"""The same bits at any thread count, under Python threads, and after a fork."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import host, on, run_python
from table_support import (
    check_step,
    keyed,
    normal,
    ones,
    output_width,
    pooled,
    random_ids,
    random_table,
    random_weights,
    small_bags,
    snapshot,
)

from optim import SGD, Adam, RowwiseAdagrad
from tbe import EmbeddingBagCollection, Table

TABLES = [
    random_table("hot", 2, 20, optimizer=RowwiseAdagrad(max_norm=2.0)),
    random_table("shared", 3000, 20, features=["a", "b"], pooling="mean", optimizer=Adam()),
    random_table("half", 100, 20, dtype="float16"),
    random_table("narrow", 70_000, 3, padding_idx=0),
]


def train(device, samples, steps):
    rng, bags, bits = np.random.default_rng(0), EmbeddingBagCollection(TABLES, seed=0, device=device), []
    for _ in range(steps):
        ids = random_ids(rng, TABLES, samples, longest=8)
        batch = keyed(device, ids, random_weights(rng, ids))
        grad = on(device, normal(rng, samples, output_width(TABLES)))
        results = [bags(batch).values(), bags.sample_weight_gradients(batch, grad)]
        results += [gradient.values for gradient in bags.gradients(batch, grad).values()]
        bags.update(batch, grad)
        bits += [host(result).tobytes() for result in results]
    return bits, snapshot(bags)


def test_any_thread_count_gives_the_same_bits(threads):
    results = []
    for count in (1, 2, 3, 2, 8):
        threads(count)
        results.append(train("cpu", samples=1000, steps=2))
    assert all(result == results[0] for result in results)


def test_cuda_runs_give_the_same_bits():
    assert train("cuda", samples=3, steps=1) == train("cuda", samples=3, steps=1)


@pytest.mark.parametrize("pooling", ["sum", "mean", "max"])
def test_threaded_steps_agree_with_the_reference(threads, pooling):
    threads(3)
    tables = [random_table("t", 500, 8, features=["a", "b"], pooling=pooling), random_table("c", 2, 3)]
    bags = EmbeddingBagCollection(tables, bounds_check="ignore")
    check_step(bags, "cpu", random_ids(np.random.default_rng(0), [Table(key, 520, 1) for key in "abc"], 300))


def test_lookups_from_many_python_threads(device, threads):
    threads(2)
    bags = small_bags(device)

    def look_up(i):
        """Batches differ in size and key order, and some are bad."""
        ids = {f"extra{i % 3}": [[9]] * (1 + i % 4), "f": [[i % 5]] * (1 + i % 4)}
        try:
            return pooled(bags, keyed(device, dict(sorted(ids.items(), reverse=i % 2)))).tolist()
        except IndexError:
            return None

    jobs = range(400 if device == "cpu" else 20)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(look_up, jobs))
    assert results == [None if i % 5 == 4 else [[i % 5 * 2, i % 5 * 2 + 1]] * (1 + i % 4) for i in jobs]


def test_updates_from_many_python_threads_take_turns(device, threads):
    threads(2)
    rows, steps = (2000, 200) if device == "cpu" else (3, 8)
    bags = EmbeddingBagCollection([Table("f", rows, 3, init="zeros")], optimizer=SGD(lr=1.0), device=device)
    batch = keyed(device, {"f": [list(range(rows))]})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: bags.update(batch, ones(device, 1, 3)), range(steps)))
    assert bags.step == steps
    assert (host(bags.weights("f")) == -steps).all()


SET_UP = """
        import multiprocessing, os, signal, threading
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        import jagged
        from jagged.backend.runtime import threads
        from optim import SGD
        from tbe import EmbeddingBagCollection, Table

        threads.BYTES_PER_THREAD = 1
        jagged.set_num_threads(2)
        bags = EmbeddingBagCollection([Table("f", 5000, 3, init="zeros")], optimizer=SGD(lr=1.0))
        batch = jagged.KeyedJaggedTensor(["f"], np.arange(5000), offsets=np.arange(5001))

        def step(_=None):
            before = bags(batch).values()
            bags.update(batch, np.ones((5000, 3), "f4"))
            return np.unique(before - bags(batch).values()).tolist()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forked_children_look_up_and_update_their_own_copy():
    run_python(
        SET_UP
        + """
        assert step() == [1]
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map_async(step, range(6)).get(60) == [[1]] * 6
        assert (bags.weights("f") == -1).all()

        # Nor may a child inherit a lock, or half a step, from a thread that is updating.
        done = threading.Event()
        def keep_training():
            while not done.is_set():
                step()
        threading.Thread(target=keep_training, daemon=True).start()
        for _ in range(20):
            if not (child := os.fork()):
                signal.alarm(20)
                os._exit(0 if step() == [1] and (bags.weights("f") == -bags.step).all() else 1)
            assert (status := os.waitpid(child, 0)[1]) == 0, status
        done.set()
        """
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_and_another_thread_wait_for_a_step_of_the_users_own_arrays():
    run_python(
        """
        import os, threading, time, numpy as np, optim

        class Slow(optim.Optimizer):
            def rule(self, t, w, g):
                inside.set(), time.sleep(0.2)
                return w + t

        optimizer, weight, inside = Slow(), np.zeros(2, "f4"), threading.Event()
        state = optimizer.init(weight)

        def in_mid_step():
            inside.clear()
            threading.Thread(target=optimizer.apply, args=(weight, state, [0, 0])).start()
            assert inside.wait(60)

        in_mid_step()
        if not (child := os.fork()):
            os._exit(state.step != 1)
        in_mid_step()
        optimizer.apply(weight, state, [0, 0])
        assert (os.waitpid(child, 0)[1], state.step, weight.tolist()) == (0, 3, [6, 6])
        """
    )


def test_python_threads_under_numbas_workqueue_layer():
    run_python(
        SET_UP
        + """
        bags.weights("f")[:] = rows = np.random.default_rng(0).integers(100, size=(5000, 3))
        with ThreadPoolExecutor(2) as pool:
            assert all(pool.map(lambda _: np.array_equal(bags(batch).values(), rows), range(50)))
            list(pool.map(lambda _: bags.update(batch, np.ones((5000, 3), "f4")), range(50)))
        assert np.array_equal(bags.weights("f"), rows - 50)
        """,
        NUMBA_THREADING_LAYER="workqueue",
    )


def test_a_cuda_read_does_not_wait_for_another_threads_collection():
    """If it did, two threads that each reported the other's bad ids would wait for ever."""
    busy, other = (
        EmbeddingBagCollection([Table("f", 2, 2)], device="cuda", bounds_check=mode)
        for mode in ("warn", "raise")
    )
    busy({"f": [7]})
    grad = other({"f": [1]})
    with ThreadPoolExecutor(1) as pool, busy._queue:  # as in the middle of a call
        pool.submit(other.gradients, {"f": [1]}, grad).result(timeout=60)
    with pytest.warns(RuntimeWarning, match="skipped 1 id"):
        other.gradients({"f": [1]}, grad)
    assert busy.bounds_errors() == 1
