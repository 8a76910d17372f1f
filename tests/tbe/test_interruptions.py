"""A step is whole or absent, wherever a signal handler runs and whatever it does.

Python runs a handler between two instructions. So these tests send a signal at each instruction in turn.
"""

import dis
import functools
import gc
import os
import signal
import sys
import threading
import time

import numpy as np
import pytest
from checkpoint_support import MyAdagrad
from support import host, on, run_python

import tbe
from jagged import KeyedJaggedTensor
from jagged.backend.compiler.primitives import atomic_add
from jagged.backend.kernels import threaded_kernel
from jagged.backend.runtime import threads as pool
from jagged.backend.runtime.signals import signals_held
from optim import SGD, SparseGradient
from tbe import EmbeddingBagCollection, Table


def with_handler_at(instruction, call, handler, counting_from):
    """Run `call`, and send a signal before that instruction of it. Say if it came, and what was raised."""
    remaining, started = instruction, counting_from is None

    def trace(frame, event, argument):
        nonlocal remaining, started
        frame.f_trace_opcodes = True
        started |= frame.f_code is counting_from
        if event == "opcode" and started and looks_for_signals(frame) and (remaining := remaining - 1) == 0:
            signal.raise_signal(signal.SIGINT)
        return trace

    previous = signal.signal(signal.SIGINT, ours := lambda *_: handler())
    gc.disable()  # Hypothesis has a callback there, which would swallow what `handler` raises
    sys.settrace(trace)
    try:
        call()
    except (KeyboardInterrupt, RuntimeError, TimeoutError) as error:
        return True, error
    finally:
        sys.settrace(None)
        gc.enable()
        assert signal.signal(signal.SIGINT, previous) is ours
    return remaining <= 0, None


def looks_for_signals(frame):
    """CPython looks for signals as a function starts, a call returns or a loop repeats."""
    code, place = frame.f_code.co_code, frame.f_lasti - 2
    while place > 0 and code[place] == dis.opmap["CACHE"]:
        place -= 2
    if "BACKWARD" in dis.opname[code[frame.f_lasti]]:
        return True
    if not dis.opname[code[place]].startswith(("CALL", "RESUME")):
        return False
    # A signal after a call is raised from the call itself, which the same blocks must then cover.
    blocks = exception_blocks(frame.f_code)
    targets = [[b.target for b in blocks if b.start <= at < b.end] for at in (place, frame.f_lasti)]
    return targets[0] == targets[1]


@functools.cache
def exception_blocks(code):
    return dis.Bytecode(code).exception_entries


class Counter:
    """Every step adds 1 to every element, so whole steps leave all of them equal to the step count."""

    def __init__(self, device, how):
        tables = [Table(name, 2, dim, init="zeros") for name, dim in (("a", 2), ("b", 4))]
        self.bags = bags = EmbeddingBagCollection(tables, optimizer=SGD(lr=1), device=device)
        batch = KeyedJaggedTensor.from_lists({"a": [[0], [1]], "b": [[0], [1]]}).to(device)
        grad = on(device, -np.ones((2, 6), "f4"))
        sparse, optimizer = bags.gradients(batch, grad), SGD(lr=1)
        self.params = {name: on(device, np.zeros((2, 2), "f4")) for name in "ab"}
        self.state, dense = optimizer.init(self.params), dict.fromkeys("ab", grad[:, :2])
        self.call = {
            "update": lambda: bags.update(batch, grad),
            "apply": lambda: bags.apply(sparse),
            "optimizer.apply": lambda: optimizer.apply(self.params, self.state, dense),
        }[how]
        self.call(), self.call()

    def check(self, bags=None):
        bags = bags or self.bags
        assert {x for name in "ab" for x in host(bags.weights(name)).ravel().tolist()} == {bags.step}
        steps = {self.state.step, *(own.step for own in self.state.values())}
        assert steps == {x for array in self.params.values() for x in host(array).ravel().tolist()}
        assert len(steps) == 1
        return bags.step + self.state.step


def every_point(call, handler, stride=1, counting_from=None):
    """Runs `call` with `handler` at one instruction after another. Yields what it raised each time."""
    for instruction in range(1, 10**6, stride):
        reached, error = with_handler_at(instruction, call, handler, counting_from)
        if not reached:
            return
        yield error


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("how", ["update", "apply", "optimizer.apply"])
def test_a_handler_sees_only_whole_steps(threads, how, count):
    threads(count)
    counter, seen = Counter("cpu", how), set()
    counter.before = counter.check()
    for error in every_point(counter.call, lambda: seen.add(counter.check() - counter.before)):
        assert error is None
        counter.before = counter.check()
    assert seen == {0, 1}


@pytest.mark.parametrize("how", ["update", "apply", "optimizer.apply"])
def test_an_exception_leaves_whole_steps_and_a_usable_collection(threads, how):
    threads(2)
    counter, outcomes = Counter("cpu", how), set()
    before = counter.check()
    for error in every_point(counter.call, interrupt):
        outcomes.add((error is not None, counter.check() - before))
        before = counter.check()
    assert outcomes == {(True, 0), (True, 1)}
    before = counter.check()
    counter.call()
    assert counter.check() == before + 1


@pytest.mark.parametrize("how", ["lookup", "update"])
def test_a_handlers_timeout_reaches_the_caller(threads, how):
    """It is an OSError, so code that shrugs off the system's errors could swallow it."""
    threads(2)
    bags = EmbeddingBagCollection([Table("a", 1 << 20, 2, init="zeros")], optimizer=MyAdagrad())
    batch, raised = KeyedJaggedTensor.from_lists({"a": [[0], [1]]}), []

    def call():
        pool._pool.avoided_core = None  # as when the caller has moved to another core
        bags(batch) if how == "lookup" else bags.update(batch, np.ones((2, 2), "f4"))

    def time_out():
        raised.append(TimeoutError())
        raise raised[-1]

    call()
    caught = [error for error in every_point(call, time_out, 3) if error]
    assert caught == raised != []


@pytest.mark.parametrize("how", ["update", "apply", "optimizer.apply"])
def test_cuda_steps_are_whole_around_their_writes(how, request):
    if request.config.getoption("--cuda") != "simulator":
        pytest.skip("tracing would enter the compiler, or the driver's callbacks")
    counter, seen = Counter("cuda", how), set()
    counter.before = counter.check()
    for _ in every_point(
        counter.call, lambda: seen.add(counter.check() - counter.before), 7, signals_held.__enter__.__code__
    ):
        counter.before = counter.check()
        if len(seen) == 2:
            break
    assert seen == {0, 1}


def test_a_save_from_a_handler_holds_a_whole_step(threads, tmp_path):
    threads(2)
    counter, path = Counter("cpu", "update"), tmp_path / "model"
    errors = list(
        every_point(counter.call, lambda: counter.bags.save(path) or counter.check(tbe.load(path)), 17)
    )
    assert len(errors) > 10 and not any(errors)


@pytest.mark.parametrize("outer", ["update", "save"])
def test_a_step_from_a_handler_is_whole_or_refused(tmp_path, outer):
    counter, path = Counter("cpu", "update"), tmp_path / "model"
    counter.bags.save(path)
    call = counter.call if outer == "update" else lambda: counter.bags.save(path)
    refusals = []

    def step():
        try:
            counter.call()
        except RuntimeError as error:
            refusals.append(str(error))

    for _ in every_point(call, step, 17 if outer == "update" else 97):
        counter.check(), counter.check(tbe.load(path))
    assert refusals and all("signal handler" in refusal for refusal in refusals)


SEATED, RELEASED, FINISHED = range(3)


@threaded_kernel
def slow_in_the_worker(thread, threads, flags):
    if thread:
        atomic_add(flags, SEATED, 1)
    while not atomic_add(flags, RELEASED if thread else SEATED, 0):
        pass
    atomic_add(flags, FINISHED, thread)


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_signals_do_not_end_the_wait_for_a_worker():
    """They come while the caller waits for the worker, and only then may that finish."""
    flags = np.zeros(3, np.int64)
    caller = threading.get_ident()

    def send_signals():
        while not flags[SEATED]:
            time.sleep(0.01)
        for _ in range(3):
            time.sleep(0.05)
            signal.pthread_kill(caller, signal.SIGUSR1)
        flags[RELEASED] = 1

    def time_out(number, frame):
        raise TimeoutError

    if threading.current_thread() is not threading.main_thread():
        pytest.skip("handlers run in the main thread")
    previous = signal.signal(signal.SIGUSR1, time_out)
    try:
        threading.Thread(target=send_signals, daemon=True).start()
        with pytest.raises(TimeoutError):
            pool.run([(slow_in_the_worker, (flags,))], 2)
        assert flags[FINISHED]
    finally:
        signal.signal(signal.SIGUSR1, previous)


@pytest.mark.skipif(os.name != "posix", reason="needs sigaction")
def test_a_step_leaves_another_librarys_c_handler_in_place():
    """`faulthandler` installs one in front of Python's, as Polars does."""
    done = run_python(
        """
        import faulthandler, signal, tbe
        seen = []
        signal.signal(signal.SIGUSR1, lambda *_: seen.append(1))
        faulthandler.register(signal.SIGUSR1, file=1, chain=True)
        tbe.EmbeddingBagCollection([tbe.Table("a", 1, 2)]).update({"a": [0]}, [[1.0, 1.0]])
        signal.raise_signal(signal.SIGUSR1)
        assert seen == [1]
        """
    )
    assert "most recent call first" in done.stdout


def test_gradients_that_view_another_table_are_read_before_any_write(device):
    tables = [Table("a", 1, 16, init=np.full((1, 16), 1)), Table("b", 1, 16, init=np.full((1, 16), 10))]
    bags = EmbeddingBagCollection(tables, optimizer=SGD(lr=1), device=device)
    bags.apply({"a": SparseGradient([0], bags.weights("b")), "b": SparseGradient([0], bags.weights("a"))})
    assert (host(bags.weights("a"))[0, 0], host(bags.weights("b"))[0, 0]) == (-9, 9)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_at_any_import_or_compile_of_another_threads_first_calls():
    run_python(
        """
        import os, signal, sys, threading
        import jagged
        from jagged.backend.compiler import cache

        children, arrived, forked = [], threading.Semaphore(0), threading.Semaphore(0)

        def pause(*arguments):
            if threading.current_thread() is thread and len(children) < 6:
                arrived.release()
                forked.acquire(timeout=0.2)  # unless the fork waits for this thread, as it may

        class PauseAtImports:
            find_spec = staticmethod(pause)

        fingerprint = jagged.backend.kernels.fingerprint
        jagged.backend.kernels.fingerprint = lambda function: pause() or fingerprint(function)
        first_calls = lambda: (jagged.positions_in_bag([0, 2]), jagged.unique_ids([1, 2]))
        thread = threading.Thread(target=first_calls)
        sys.meta_path.insert(0, PauseAtImports)
        thread.start()
        while thread.is_alive():
            if arrived.acquire(timeout=0.05):
                if not (child := os.fork()):
                    signal.alarm(120)
                    os._exit(first_calls()[0].tolist() != [0, 1])
                children.append(child)
                forked.release()
        assert children and [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)
        """
    )


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs Linux")
def test_under_gevent_the_process_keeps_its_cores():
    pytest.importorskip("gevent")
    run_python(
        """
        from gevent import monkey
        monkey.patch_all()
        import os, numpy as np, jagged, tbe

        before = os.sched_getaffinity(0)
        jagged.set_num_threads(2)
        assert tbe.embedding_bag(np.ones((9, 64), "f4"), np.zeros((100_000, 1), int)).all()
        assert os.sched_getaffinity(0) == before
        """
    )


def test_greenlets_that_start_together_finish_and_leave_ctrl_c_as_it_was():
    pytest.importorskip("gevent")
    run_python(
        """
        import faulthandler, signal, gevent.monkey, numpy as np, jagged, tbe
        gevent.monkey.patch_all()
        faulthandler.dump_traceback_later(120, exit=True)

        jagged.set_num_threads(2)
        before = signal.getsignal(signal.SIGINT)
        arguments = np.ones((9, 64), "f4"), np.zeros((100_000, 1), int)
        greenlets = [gevent.spawn(tbe.embedding_bag, *arguments) for _ in range(3)]
        assert all(greenlet.get().all() for greenlet in greenlets)
        assert signal.getsignal(signal.SIGINT) is before
        """
    )
