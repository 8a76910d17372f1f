"""`pytest --cuda=compile`: prove the CUDA kernels without a GPU or a driver.

Each launch is compiled to an sm_90 cubin, for the argument types that the host code really passes,
and checked; then it is simulated, so that the test goes on. Needs numba-cuda.
`COMPUTE_CAPABILITY=75` in the environment compiles for sm_75, a T4, instead.
"""

import os
import re
import types
from typing import NamedTuple

import numba

from jagged.backend import devices
from jagged.backend.compiler import interpreter, numba_internals
from jagged.backend.runtime.simulator import SIMULATOR

CAPABILITY = divmod(int(os.environ.get("COMPUTE_CAPABILITY", "90")), 10)


class Compiled(NamedTuple):
    name: str
    ptx: str
    registers: int
    spilled_bytes: int
    stack_bytes: int


LAUNCHED = []  # a Compiled for each launch; tests clear it and look at what follows
RUN = True  # tests that only look at the code turn it off
_compiled = {}


def _assemble(name, ptx):
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(2, ["-arch=sm_{}{}".format(*CAPABILITY), "-verbose"])
    nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx), name)
    nvjitlink.complete(linker)
    assert nvjitlink.get_linked_cubin_size(linker) > 0
    log = bytearray(nvjitlink.get_info_log_size(linker))
    nvjitlink.get_info_log(linker, log)
    nvjitlink.destroy(linker)

    def most(pattern):
        return max(map(int, re.findall(pattern, log.decode())))

    counts = map(most, (r"(\d+) registers", r"(\d+) bytes spill stores", r"(\d+) bytes stack frame"))
    return Compiled(name, ptx, *counts)


def _compile(kernel, items, lanes, arguments):
    signature = (numba.typeof(items), numba.typeof(arguments))
    key = (kernel, lanes, signature)
    if key not in _compiled:
        ptx, _ = numba.cuda.compile_ptx(kernel.on_cuda(lanes), signature, cc=CAPABILITY)
        _compiled[key] = _assemble(kernel.body.__name__, ptx)
    ptx = _compiled[key].ptx
    # Bucketizing multiplies by a float64 reciprocal, in place of dividing 64-bit integers.
    on_purpose = "float64" in str(signature) or kernel.body.__module__ == "jagged._ops.bucketize"
    assert ".f64" not in ptx or on_purpose, f"{kernel.body.__name__} computes in float64"
    assert not re.search(r"\b(atom|red)\.\S*\.b?f(16|32)", ptx), "float atomics"
    LAUNCHED.append(_compiled[key])


def install():
    numba_internals.import_cuda_compiler()
    from numba.cuda import dispatcher
    from numba.cuda.simulator.kernel import FakeCUDAKernel

    def compile_and_simulate(kernel, items, lanes, arguments):
        with SIMULATOR._one_launch:  # a simulated launch swaps a global that the compiler reads
            _compile(kernel, items, lanes, arguments)
            if RUN:
                interpreter.MAILBOXES.clear()
                FakeCUDAKernel(kernel.on_cuda(lanes), False)[1, min(items, 2) * lanes](items, arguments)

    # Compiling a device function asks for the current GPU, only to learn its architecture.
    dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=CAPABILITY)
    SIMULATOR.simulate = compile_and_simulate
    devices.SIMULATED = True
