"""Replacing a file whole, or not at all, even where the file system lacks some operations."""

import contextlib
import errno
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from jagged.backend.caller import best_effort

FilePath = str | os.PathLike[str]

# How mounted buckets and network folders say that they lack an operation.
_LACKING = {
    *(errno.EOPNOTSUPP, errno.ENOTSUP, errno.ENOSYS, errno.ENODEV),
    *(errno.EINVAL, errno.ESPIPE, errno.EXDEV, errno.EPERM),
}


def is_unsupported(error: OSError) -> bool:
    """Whether the file system lacks the operation, as opposed to having failed at it."""
    return error.errno in _LACKING or isinstance(error, io.UnsupportedOperation)


def _sync(file: BinaryIO) -> None:
    file.flush()
    try:
        os.fsync(file.fileno())
    except OSError as error:
        if not is_unsupported(error):  # a file system without it stores a file when it is closed
            raise


def _copy_to_new(draft: Path, target: Path) -> None:
    with open(draft, "rb") as source:
        file = open(target, "xb")  # noqa: SIM115  (only a file that we made may be removed)
        try:
            with file:
                shutil.copyfileobj(source, file)
                _sync(file)
        except BaseException:
            target.unlink()
            raise


def put_in_place(draft: Path, target: Path) -> None:
    """Rename a whole file over `target`. Where renaming is lacking, a copy is made and `draft` stays."""
    try:
        os.replace(draft, target)
    except OSError as error:
        if getattr(error, "winerror", None) in (5, 32, 1224):  # denied, shared, mapped
            reason = "Windows cannot replace a file that is open, read-only or mapped, as by mmap_mode"
        elif not is_unsupported(error):
            raise
        elif target.exists():
            reason = "this file system cannot replace a file in one step, and writing over it could lose it"
        else:
            return _copy_to_new(draft, target)
        advice = "It is unchanged; save under another name, or delete it first"
        raise OSError(error.errno, f"{error.strerror}: {reason}. {advice}") from error
    with best_effort():  # not every system can sync a folder
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        message = f"cannot save, as the folder {target.parent} does not exist"
        raise FileNotFoundError(errno.ENOENT, message, os.fspath(path))
    if target.exists() and not target.is_file():
        code = errno.EISDIR if target.is_dir() else errno.EEXIST
        raise OSError(code, "cannot save to what exists, and is not a regular file", os.fspath(path))
    draft = target.with_name(f".{target.name[:40]}.{secrets.token_hex(8)}.tmp")
    try:
        with open(draft, "wb") as file:
            with best_effort():
                shutil.copymode(target, draft)
            yield file
            _sync(file)
        put_in_place(draft, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with best_effort():
            draft.unlink()
