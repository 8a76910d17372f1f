"""One suite for every device.

Tests that take the `device` fixture run on "cpu" and on "cuda". Without a GPU, "cuda" is Numba's
simulator. `--cuda=gpu` uses the hardware; `--cuda=compile` simulates, and also compiles every
kernel that is launched to an sm_90 cubin (see `cuda_compilation.py`).
"""

import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=20,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Compiling makes so many objects that the collector, by default, would keep walking all of PyTorch's.
gc.set_threshold(50_000)

# A shell starts a background job with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--cuda", choices=["simulator", "compile", "gpu"], default="simulator")
    parser.addoption("--write-outputs", action="store_true", help="put what examples print into the manual")


def pytest_configure(config):
    mode = config.getoption("--cuda")
    os.environ["NUMBA_ENABLE_CUDASIM"] = "1" if mode == "simulator" else "0"
    if mode == "compile":
        import cuda_compilation

        cuda_compilation.install()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.param


@pytest.fixture
def reads(monkeypatch):
    """A list that grows by one array for each read from the CUDA device."""
    from jagged.backend.devices import get_device

    cuda, log = get_device("cuda"), []
    fetch = cuda.fetch
    monkeypatch.setattr(cuda, "fetch", lambda array: log.append(array) or fetch(array))
    return log


@pytest.fixture
def threads(monkeypatch):
    """`threads(n)` makes even tiny CPU jobs use n threads."""
    import jagged
    from jagged.backend.runtime import threads as pool

    before = jagged.get_num_threads()
    monkeypatch.setattr(pool, "BYTES_PER_THREAD", 1)
    yield jagged.set_num_threads
    jagged.set_num_threads(before)
