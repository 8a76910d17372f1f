"""How many cores this process may keep busy."""

import contextlib
import os

# Launchers tell each rank how many ranks run on its machine.
_LOCAL_SIZES = (
    "OMPI_COMM_WORLD_LOCAL_SIZE",  # Open MPI
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",  # MVAPICH
    "PALS_LOCAL_SIZE",  # Cray
    "LOCAL_WORLD_SIZE",  # torchrun
)


def _number_in_environment(*names: str) -> int | None:
    """The first of these variables that holds a positive integer."""
    for name in names:
        text = os.environ.get(name, "")
        if text.isdecimal() and int(text) > 0:
            return int(text)
    return None


def _cores_of(process: int) -> int:
    """The number of cores that a process may run on. Process 0 is this one."""
    if hasattr(os, "sched_getaffinity"):
        with contextlib.suppress(OSError):
            return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


def _within_quota(cores: int) -> int:
    """`cores`, or fewer if a container's CPU quota pays for fewer."""
    try:
        import joblib  # It is slow to import, and small jobs never ask.
    except (ImportError, RuntimeError):  # Python refuses this import once it is shutting down.
        return cores
    return min(cores, joblib.cpu_count())


def default_threads() -> int:
    """`NUMBA_NUM_THREADS`, or else this process's share of the cores and of a container's quota."""
    if chosen := _number_in_environment("NUMBA_NUM_THREADS"):
        return chosen
    cores = _cores_of(0)
    usable = _within_quota(cores)
    ranks = _number_in_environment(*_LOCAL_SIZES) or 1
    if usable < cores:
        shared = usable  # One quota covers all the ranks.
    else:
        # The ranks share their launcher's cores, so a rank that is bound to its part of them keeps it all.
        shared = max(cores, _cores_of(os.getppid()))
    return max(1, min(usable, shared // ranks))
