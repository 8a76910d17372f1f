"""Helpers for tests that run on both devices."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from jagged.backend import devices
from jagged.backend.devices import get_device, to_host

ROOT = Path(__file__).parents[2]


def on(device, array, dtype=None):
    """Host data as an array of `device`."""
    return None if array is None else get_device(device).put(np.asarray(array, dtype))


def host(array):
    """An array of any device as NumPy."""
    return np.asarray(to_host(array))


def run_python(code, *, check=True, timeout=300, **environment):
    """Run `code` in a new process that can import the checkout."""
    path = f"{ROOT}{os.pathsep}{ROOT / 'tests' / 'support'}"
    environment.setdefault("NUMBA_ENABLE_CUDASIM", str(int(devices.SIMULATED)))  # as under --cuda=compile
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": path, "PYTHONIOENCODING": "utf-8", **environment},
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result
