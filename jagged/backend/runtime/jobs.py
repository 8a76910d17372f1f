"""How a job gets from its caller to the workers and back, all in compiled code.

Waking a thread that sleeps, and handing it the GIL, takes 50 to 100 microseconds. A step has several jobs,
many no longer than that. So after a job a worker stays awake for a moment, as OpenMP's do, and watches
its mailbox. That is one int64, which changes only by these atomic swaps:

    ASLEEP or IDLE  ->  job      The caller invites the worker, by the job's address, and wakes it if need be.
    job             ->  -job     The worker joins in.
    -job            ->  IDLE     The worker has found nothing more to do.
    job             ->  IDLE     The caller has done everything already, and withdraws the invitation.
    IDLE            ->  ASLEEP   No job has come, so the worker goes back to Python and sleeps there.

A job is an int64 array: the fields below, and then its calls. Each is stored by its kernel, as the address
of the machine code followed by the arguments.
"""

import functools
import platform

import numpy as np
from llvmlite import ir
from numba import int64, types

from jagged.backend.compiler.emitter import Emitter, Pointer, Vector
from jagged.backend.compiler.numba_internals import STORED_CODE
from jagged.backend.compiler.primitives import primitive
from jagged.backend.dtypes import Array
from jagged.backend.kernels import brief_kernel, cpu_kernel, inline

THREADS, CALLS, CALL_SIZE, FAILED, FIRST_CALL = range(5)
ASLEEP, IDLE = range(2)

# Waits are counted in pauses, each of 10 to 50 nanoseconds.
LINGER = 3_000  # It outlasts the Python between two jobs. More would delay a matrix product that comes next.
PATIENCE = 8_000  # A chunk of work takes less, unless its thread has lost its core.
_MACHINE = platform.machine().lower()
_INT64 = ir.IntType(64)


@primitive(types.int64)
def _swap_if(m: Emitter, /, mailbox: Pointer, expected: Vector, new: Vector) -> ir.Value:
    # With this ordering, a thread that sees the swap also sees all that was written before it.
    outcome = m.builder.cmpxchg(mailbox.data, expected.value, new.value, "seq_cst", "seq_cst")
    return m.builder.zext(m.builder.extract_value(outcome, 1), _INT64)


@primitive(types.int64)
def _pause_and_read(m: Emitter, /, mailbox: Pointer) -> ir.Value:
    # The pause tells the core that this thread only waits, so that a thread which shares it runs faster.
    if _MACHINE in ("x86_64", "amd64"):
        m.call("llvm.x86.sse2.pause", ir.VoidType())
    elif _MACHINE in ("aarch64", "arm64"):
        m.call("llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))
    return m.builder.load_atomic(mailbox.data, "acquire", align=8)


@primitive(types.CPointer(types.int64))
def _job_at(m: Emitter, /, address: Vector) -> ir.Value:
    return m.builder.inttoptr(address.value, _INT64.as_pointer())


@primitive(types.int64)
def _make_call(m: Emitter, /, code: Vector, arguments: Vector, thread: Vector, threads: Vector) -> ir.Value:
    function = m.builder.inttoptr(code.value, STORED_CODE.as_pointer())
    return m.builder.call(function, [arguments.value, thread.value, threads.value])


swap_if = _swap_if()  # (mailbox, expected, new): whether it held `expected`, and so now holds `new`
pause_and_read = _pause_and_read()  # (mailbox)
job_at = _job_at()  # (address): a pointer, which is indexed as the array is
make_call = _make_call()  # (code, arguments, thread, threads): whether the kernel raised


@inline
def _work(address: int, thread: int) -> None:
    job = job_at(address)
    for turn in range(job[CALLS]):
        # Each thread starts on a call of its own, so that the same tables keep coming to the same core.
        call = (turn + thread * job[CALLS] // job[THREADS]) % job[CALLS]
        place = FIRST_CALL + call * job[CALL_SIZE]
        if make_call(job[place], address + 8 * (place + 1), thread, job[THREADS]):
            job[FAILED] = 1


@cpu_kernel
def serve(mailbox: Array, thread: int) -> None:
    """Be a worker until no job has come for a while."""
    waited = 0
    while True:
        job = pause_and_read(mailbox)
        waited += 1
        if job > IDLE and swap_if(mailbox, job, -job):
            _work(job, thread)
            swap_if(mailbox, -job, IDLE)
            waited = 0
        elif job == ASLEEP or (waited > LINGER and swap_if(mailbox, IDLE, ASLEEP)):
            return


@brief_kernel
def invite(mailbox: Array, job: Array) -> bool:
    """Returns whether the worker must be woken. One that is busy with another caller's job is left alone."""
    address = int64(job.ctypes.data)
    if swap_if(mailbox, IDLE, address):
        return False
    return bool(swap_if(mailbox, ASLEEP, address))


@cpu_kernel
def lead(mailboxes: Array, job: Array) -> int:
    """Be thread 0, and wait a while for the workers. Returns one that is still at work, or else -1."""
    address = int64(job.ctypes.data)
    _work(address, 0)
    for worker in range(len(mailboxes)):
        swap_if(mailboxes[worker], address, IDLE)
    waited = 0
    for worker in range(len(mailboxes)):
        while pause_and_read(mailboxes[worker]) == -address:
            waited += 1
            if waited > PATIENCE:
                return worker
    return -1


@functools.cache
def compile_kernels() -> None:
    """Call each once with nothing to do, so that none is compiled while signals are held."""
    mailboxes = np.zeros((1, 1), np.int64)
    no_calls = np.zeros(FIRST_CALL, np.int64)
    serve(mailboxes[0], 1)
    invite(mailboxes[0], no_calls)
    lead(mailboxes, no_calls)
