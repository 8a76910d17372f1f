"""What surrounds each compile: a pause in garbage collection, and a word to anyone who is kept waiting."""

import contextlib
import gc
import sys
import threading
import time
from collections.abc import Iterator

_PATIENCE = 2.0  # seconds
_NOTICE = "jagged-tbe is compiling kernels for this machine. They are cached, so later runs start quickly."

# The compiler's lock guards these. A first call compiles several short kernels, so their times add up.
_waited = 0.0
_told = False


def _someone_is_watching() -> bool:
    """Whether stderr goes to a terminal or a notebook, and not to a pipe or a log."""
    if type(sys.stderr).__module__.startswith(("ipykernel.", "marimo.")):
        return True
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no stderr, or it is closed.
        return False


def _tell() -> None:
    global _told
    _told = True
    with contextlib.suppress(OSError, ValueError):
        print(_NOTICE, file=sys.stderr, flush=True)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Surround one kernel's compile. The caller holds the compiler's lock."""
    global _waited
    timer = threading.Timer(max(_PATIENCE - _waited, 0), _tell)
    if not _told and _someone_is_watching():
        with contextlib.suppress(RuntimeError):  # The process is out of threads, or shutting down.
            timer.start()
    start = time.monotonic()
    # Numba makes millions of small objects, which would set off many searches of the program's whole heap.
    collecting = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if collecting:
            gc.enable()
        _waited += time.monotonic() - start
        timer.cancel()
        if timer.is_alive():
            timer.join()
