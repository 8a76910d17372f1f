"""Replacing a file whole, or not at all, even where the file system lacks some operations."""

import contextlib
import errno
import io
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

try:
    import fcntl
except ImportError:  # on Windows
    fcntl = None  # type: ignore[assignment]

FilePath: TypeAlias = str | os.PathLike[str]

# How mounted buckets and network folders say that they lack an operation.
_LACKING = {
    errno.EINVAL,
    errno.ENODEV,
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.ENOTTY,
    errno.EOPNOTSUPP,
    errno.EPERM,
    errno.ESPIPE,
    errno.EXDEV,
}


def is_unsupported(error: OSError) -> bool:
    """Whether the file system lacks the operation, as opposed to having failed at it."""
    return error.errno in _LACKING or isinstance(error, io.UnsupportedOperation)


@contextlib.contextmanager
def where_supported() -> Iterator[None]:
    """Go on without an operation that the file system lacks. A real failure is still raised."""
    try:
        yield
    except OSError as error:
        if not is_unsupported(error):
            raise


def _flush_to_disk(descriptor: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's own cache.
        with where_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    with where_supported():  # A file system without it stores a file when that is closed.
        os.fsync(descriptor)


def _sync(file: BinaryIO) -> None:
    file.flush()
    _flush_to_disk(file.fileno())


def _sync_folder(folder: Path) -> None:
    """Make a rename last. Windows cannot open a folder, and some systems cannot sync one."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            _flush_to_disk(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EBADF, errno.EISDIR, *_LACKING):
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
    _sync_folder(target.parent)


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
            with contextlib.suppress(FileNotFoundError, PermissionError), where_supported():
                shutil.copymode(target, draft)
            yield file
            _sync(file)
        put_in_place(draft, target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        if os.path.lexists(draft):
            with contextlib.suppress(FileNotFoundError, PermissionError), where_supported():
                draft.unlink()
