import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import run_python

import jagged
from jagged.backend.compiler.primitives import atomic_add
from jagged.backend.devices import CPU
from jagged.backend.kernels import claim, item_kernel, threaded_kernel
from jagged.backend.runtime import cores, jobs
from jagged.backend.runtime import threads as pool


@item_kernel
def count_visit(item, lane, lanes, visits):
    visits[item] += 1


@pytest.mark.parametrize("count", [1, 2, 3, 7])
@pytest.mark.parametrize("items", [0, 1, 5, 10_007])
def test_each_item_is_visited_once(threads, count, items):
    threads(count)
    visits = np.zeros(items + 1, np.int64)
    CPU.launch(count_visit, items, visits, work=1 << 30)
    assert visits.tolist() == [1] * items + [0]


@threaded_kernel
def meet(thread, threads, arrived, numbers, delay):
    """Wait until every thread is here. Then the workers dawdle, and each leaves its mark."""
    if claim(arrived, 0) >= threads:
        return
    while atomic_add(arrived, 0, 0) < threads:
        pass
    for _ in range(delay * thread):
        claim(arrived, 1)
    if numbers[thread] < 0:
        raise ValueError
    numbers[thread] = 10 * threads + thread


def meeting(numbers, delay=0):
    numbers = np.array(numbers)
    pool.run([(meet, (np.zeros(2, np.int64), numbers, delay))], len(numbers))
    return numbers.tolist()


@pytest.mark.parametrize("pause", [0, 1e-4, 2e-4, 4e-4, 0.01])
def test_workers_join_whether_awake_asleep_or_dozing_off(pause):
    for _ in range(20):
        assert meeting([0, 0, 0]) == [30, 31, 32]
        time.sleep(pause)


def test_the_caller_waits_for_late_workers():
    assert meeting([0, 0, 0], delay=300 * jobs.PATIENCE) == [30, 31, 32]


def test_idle_workers_fall_asleep():
    meeting([0, 0])
    deadline = time.monotonic() + 60
    while pool._pool.mailboxes.any() and time.monotonic() < deadline:
        time.sleep(0.001)
    assert (pool._pool.mailboxes == jobs.ASLEEP).all()


def test_a_workers_exception_reaches_the_caller_and_the_pool_lives_on():
    with pytest.raises(RuntimeError, match="a kernel raised"):
        meeting([0, -1])
    assert meeting([0, 0]) == [20, 21]


@threaded_kernel
def add_up(thread, threads, claims, arrays, scale, out):
    if claim(claims, 0) == 0:
        for array in arrays:
            out[0] += scale * array[0]


def test_a_job_may_have_many_calls_with_many_arguments():
    outs = np.zeros((3, 1), np.float32)
    arrays = [tuple(np.arange(count, dtype=np.float32)[:, None]) for count in (3, 60, 3)]
    calls = [(add_up, (np.zeros(1, np.int64), own, np.float32(0.5), out)) for own, out in zip(arrays, outs)]
    pool.run(calls, 2)
    assert outs.ravel().tolist() == [1.5, 885, 1.5]


def test_callers_on_many_threads_share_the_workers(threads):
    threads(3)

    def visit(items):
        visits = np.zeros(items, np.int64)
        CPU.launch(count_visit, items, visits, work=1 << 30)
        return (visits == 1).all()

    with ThreadPoolExecutor(4) as callers:
        assert all(callers.map(visit, range(20_000, 22_000)))


def test_small_jobs_stay_on_the_calling_thread():
    assert pool.threads_for(pool.BYTES_PER_THREAD) == 1


def test_the_thread_count_is_checked(threads):
    threads(3)
    with pytest.raises(ValueError, match="0"):
        jagged.set_num_threads(0)
    with pytest.raises(TypeError):
        jagged.set_num_threads(1.5)
    assert jagged.get_num_threads() == 3


def test_the_environment_sets_the_default_thread_count():
    assert run_python("import jagged; print(jagged.get_num_threads())", NUMBA_NUM_THREADS="5").stdout == "5\n"


@pytest.mark.parametrize(
    ("launcher", "own", "quota", "environment", "expected"),
    [
        (16, 16, 16, {}, 16),
        (16, 4, 16, {}, 4),
        (16, 16, 3, {}, 3),
        (16, 16, 3, {"NUMBA_NUM_THREADS": "5", "MPI_LOCALNRANKS": "4"}, 5),
        (16, 16, 16, {"MPI_LOCALNRANKS": "4"}, 4),
        (16, 16, 16, {"MPI_LOCALNRANKS": "32"}, 1),
        (16, 16, 16, {"MPI_LOCALNRANKS": "many"}, 16),
        (16, 16, 6, {"LOCAL_WORLD_SIZE": "2"}, 3),  # the ranks share the quota
        (16, 4, 16, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),  # each rank is bound to its own cores
        (16, 8, 16, {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 4),  # two ranks are bound to each socket
    ],
)
def test_the_default_is_a_share_of_the_cores(monkeypatch, launcher, own, quota, environment, expected):
    monkeypatch.setattr(pytest.importorskip("joblib"), "cpu_count", lambda: min(own, quota))
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(launcher if pid else own), raising=False)
    monkeypatch.setattr(os, "environ", environment)
    assert cores.default_threads() == expected


def test_the_default_is_found_when_first_needed_even_at_exit():
    code = """
        import atexit, sys, jagged
        assert "joblib" not in sys.modules
        atexit.register(lambda: print(jagged.get_num_threads() > 0))
    """
    assert run_python(code).stdout == "True\n"
