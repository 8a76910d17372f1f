import os
import threading

import numpy as np
import pytest
from support import run_python

import jagged
from jagged.backend.devices import CPU
from jagged.backend.kernels import item_kernel
from jagged.backend.runtime import cores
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


def test_a_workers_exception_reaches_the_caller_and_the_pool_lives_on():
    def fail_in_the_worker(thread, threads, arrived):
        if thread:
            arrived.set()
            raise ZeroDivisionError("in a worker")
        assert arrived.wait(60)

    for _ in range(2):
        with pytest.raises(ZeroDivisionError, match="in a worker"):
            pool.run([(fail_in_the_worker, (threading.Event(),))], 2)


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
