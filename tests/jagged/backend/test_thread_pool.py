import threading

import numpy as np
import pytest
from support import run_python

import jagged
from jagged.backend.devices import CPU
from jagged.backend.kernels import item_kernel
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
