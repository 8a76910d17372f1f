"""The CUDA packages under a GPU, and what to tell the user when they do not work together.

pip lets one package replace what another needs, so a stack can break after it was installed.
No stack is refused for its version numbers: each failure is explained when it happens.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from types import ModuleType

import numba

from jagged.backend.compiler.numba_internals import import_cuda_compiler

_INSTALL = (
    "device='cuda' needs an NVIDIA GPU, CuPy and numba-cuda: install jagged-tbe with the extra "
    "'cuda12' or 'cuda13' (pip install '.[cuda13]'), or set NUMBA_ENABLE_CUDASIM=1 to simulate one"
)


@contextlib.contextmanager
def explain_import_errors() -> Iterator[None]:
    """For a block that imports `numba.cuda`. numba-cuda takes that module over, simulator included."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise RuntimeError(f"{_INSTALL} ({error})") from error
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"this numba-cuda does not work with Numba {numba.__version__}, or with the other packages that "
            "are installed. Run this, then restart Python:\n"
            '    pip install "numba-cuda>=0.30.4,<0.31" "cuda-core<1.3"'
        ) from error


@functools.cache
def import_cupy() -> ModuleType:
    """CuPy, once it is known that numba-cuda imports too and that there is a GPU."""
    try:
        import cupy
    except ImportError as error:
        raise RuntimeError(f"{_INSTALL} ({error})") from error
    with explain_import_errors():
        import_cuda_compiler()
    if not cupy.cuda.is_available():
        raise RuntimeError(f"{_INSTALL} (CuPy found no GPU)")
    return cupy


@contextlib.contextmanager
def explain_link_errors() -> Iterator[None]:
    """For a block that compiles a kernel. NVVM compiles it, and nvJitLink must be as new to link it."""
    from cuda.bindings import nvjitlink

    try:
        yield
    except nvjitlink.nvJitLinkError as error:
        if "newer version of nvJitLink" not in str(error) and "OUTDATED_LIBRARY" not in str(error):
            raise
        major, minor = nvjitlink.version()
        compiler = "nvidia-cuda-nvcc-cu12" if major == 12 else "nvidia-nvvm"
        # PyTorch pins nvJitLink, so it is the compiler that must give way.
        raise RuntimeError(
            f"nvJitLink {major}.{minor} is older than the CUDA compiler, NVVM, and cannot link its code; "
            "installing PyTorch can cause that. Run this, then restart Python:\n"
            f'    pip install "{compiler}=={major}.{minor}.*"'
        ) from error


def compiler_versions() -> list[object]:
    """What tells one CUDA compiler from another, for the cache of cubins."""
    from cuda import pathfinder

    versions: list[object] = [import_cuda_compiler().__version__]
    # NVVM calls itself 2.0 in every release, and may come from no pip package. Its file tells them apart.
    for name in ("nvvm", "nvJitLink"):
        with contextlib.suppress(RuntimeError, OSError):  # If it is missing, compiling will say so.
            path = os.path.realpath(pathfinder.load_nvidia_dynamic_lib(name).abs_path or name)
            versions.append((os.path.basename(path), os.path.getsize(path)))
    return versions
