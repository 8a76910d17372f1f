"""Warnings that point at the calling program's line."""

import sys
import warnings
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
