"""`pytest --cuda=compile`: prove the CUDA kernels without a GPU or a driver.

Each launch is compiled to an sm_90 cubin, for the argument types that the host code really passes,
and checked; then it is simulated, so that the test goes on. Needs the extra `cuda13`.
"""

import re
import types
from typing import NamedTuple

import numba

from jagged.backend import devices
from jagged.backend.runtime import cuda, simulator
from jagged.backend.runtime.simulated_array import unwrap


class Compiled(NamedTuple):
    name: str
    ptx: str
    registers: int
    spilled_bytes: int
    stack_bytes: int


LAUNCHED = []  # a Compiled for each launch; tests clear it and look at what follows
_compiled = {}


def _assemble(name, ptx):
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(2, ["-arch=sm_90", "-verbose"])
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


class CompilingCuda(simulator.SimulatedCuda):
    def launch(self, kernel, items, *arguments, lanes=1, work=0):
        if items:
            signature = (numba.typeof(items), numba.typeof(unwrap(arguments)))
            key = (kernel, lanes, signature)
            with self._one_launch:  # a simulated launch swaps a global that the compiler reads
                if key not in _compiled:
                    function = cuda.grid_kernel(kernel, lanes).py_func
                    ptx, _ = numba.cuda.compile_ptx(function, signature, cc=(9, 0))
                    _compiled[key] = _assemble(kernel.body.__name__, ptx)
            assert ".f64" not in _compiled[key].ptx, f"{kernel.body.__name__} computes in float64"
            assert not re.search(r"\b(atom|red)\.\S*\.b?f(16|32)", _compiled[key].ptx), "float atomics"
            LAUNCHED.append(_compiled[key])
        super().launch(kernel, items, *arguments, lanes=lanes)


def install():
    cuda.import_compiler()
    from numba.cuda import dispatcher
    from numba.cuda.simulator.kernel import FakeCUDAKernel

    # Compiling a device function asks for the current GPU, only to learn its architecture.
    dispatcher.get_current_device = lambda: types.SimpleNamespace(compute_capability=(9, 0))
    simulator.grid_kernel = lambda kernel, lanes: FakeCUDAKernel(
        cuda.grid_kernel(kernel, lanes).py_func, False
    )
    device = CompilingCuda()
    devices._cuda = lambda: device
