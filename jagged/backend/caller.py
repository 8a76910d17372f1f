"""Regard for the calling program: warnings point at its line, and its timeouts reach it."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from types import FrameType

_PACKAGES = ("jagged", "optim", "tbe")
_SKIPPED = (*_PACKAGES, "torch")  # PyTorch calls the bridge on the user's behalf


def is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] in _PACKAGES


def warn(message: str, category: type[Warning] = RuntimeWarning) -> None:
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] in _SKIPPED:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextlib.contextmanager
def best_effort(*others: type[Exception]) -> Iterator[None]:
    """Suppress OSError and `others`, but not a signal handler's TimeoutError, which has no errno."""
    kinds: tuple[type[Exception], ...] = (OSError, *others)
    try:
        yield
    except kinds as error:
        if isinstance(error, TimeoutError) and error.errno is None:
            raise
