"""Host memory for rows: aligned to cache lines, and paid for only when touched."""

import ctypes
import math
import mmap
import os
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np

CACHE_LINE = 64
_MAPPED_FROM = 4 << 20
_HUGE_PAGE = 2 << 20
_CGROUP = Path("/sys/fs/cgroup")
# A container's limit, what it uses, and the cached files among that, in cgroup versions 2 and 1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
)
# Without it Linux refuses a mapping larger than the machine's memory, even one never touched.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def format_bytes(size: float) -> str:
    """A size for people.

    >>> format_bytes(3 << 29)
    '1.5 GiB'
    """
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


def available_memory() -> float:
    """The bytes that this process could still fill, or infinity where the system does not say."""
    limit = math.inf
    with suppress(AttributeError, ValueError):
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    with suppress(FileNotFoundError, PermissionError, KeyError):
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        limit = (int(fields["MemAvailable:"]) + int(fields["SwapFree:"])) * 1024
    for cap, used, droppable in _CGROUP_FILES:
        with suppress(FileNotFoundError, PermissionError, ValueError, KeyError):
            allowed, taken = (int((_CGROUP / name).read_text()) for name in (cap, used))
            stat = dict(map(str.split, (_CGROUP / cap).with_name("memory.stat").read_text().splitlines()))
            limit = min(limit, max(allowed - taken + sum(int(stat[name]) for name in droppable), 0))
    return limit


def require_memory(size: int, purpose: str) -> None:
    """Refuse to fill more memory than there is, before the system kills the process for it."""
    available = available_memory() if size > _MAPPED_FROM else math.inf
    if size > available:
        raise MemoryError(
            f"{purpose} would take {format_bytes(size)} ({size} bytes), "
            f"but only {format_bytes(available)} of memory is available"
        )


def _untouched_pages(size: int, sparse: bool) -> np.ndarray:
    try:
        if os.name == "nt":
            return np.zeros(size, np.uint8)
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot reserve {format_bytes(size)} ({size} bytes) of address space") from error
    # Huge pages speed up random rows, but one touched row then costs 2 MiB.
    small_pages = sparse or size > available_memory() / 4
    with suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_NOHUGEPAGE if small_pages else mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def aligned_array(shape: tuple[int, ...], dtype: np.dtype, zeroed: bool, sparse: bool = False) -> np.ndarray:
    """A new array on a cache-line boundary. Zeros touch no page."""
    size = math.prod(shape) * dtype.itemsize
    alignment = CACHE_LINE
    if zeroed and size >= (_HUGE_PAGE if sparse else _MAPPED_FROM):
        alignment = _HUGE_PAGE
        raw = _untouched_pages(size + alignment, sparse)
    else:
        raw = (np.zeros if zeroed else np.empty)(size + alignment, np.uint8)
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw))  # type: ignore[arg-type,unused-ignore]
    return np.ndarray(shape, dtype, raw, -address % alignment)
