"""Files that are mapped into memory. An array that lies in one can find it again, and have it verified."""

import mmap
import os
from collections.abc import Callable
from typing import BinaryIO

import numpy as np

from jagged._storage.files import is_unsupported, where_supported
from jagged.backend.dtypes import Array
from jagged.backend.runtime.memory import _NO_RESERVE


def map_file(file: BinaryIO, mode: str) -> mmap.mmap:
    """All of a file: read-only ("r"), or copy-on-write ("c")."""
    try:
        if mode == "r":
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        elif os.name == "nt":
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        else:
            mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
    except OSError as error:
        if not is_unsupported(error):
            raise
        advice = "this file system cannot map files; load without mmap_mode, or from a local copy"
        raise OSError(error.errno, f"{error.strerror}: {advice}", file.name) from error
    if hasattr(mmap, "MADV_RANDOM"):
        with where_supported():  # Otherwise each row that is looked up drags its neighbours in from the disk.
            mapping.madvise(mmap.MADV_RANDOM)
    return mapping


class MappedFile:
    """The bytes of a mapping. It is the last `base` of `np.asarray(self)`, and of every view of that."""

    def __init__(self, mapping: mmap.mmap, verify: Callable[[], None] | None = None) -> None:
        self._mapping = mapping
        self._bytes = np.frombuffer(mapping, np.uint8)
        self.__array_interface__ = self._bytes.__array_interface__
        self.verify = verify  # raises ValueError if the file does not match its checksums

    def read_ahead(self, block: np.ndarray) -> None:
        """The mapping is set up for random access, so a pass has to ask for its pages."""
        if block.nbytes and hasattr(mmap, "MADV_WILLNEED"):
            start = block.ctypes.data - self._bytes.ctypes.data
            with where_supported():
                self._mapping.madvise(mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, 2 * block.nbytes)


def mapped_file_of(array: Array) -> MappedFile | None:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, MappedFile) else None


def verify_source(array: Array) -> None:
    """Refuse an array that lies in a damaged file. A copy of it would hide the damage for good."""
    file = mapped_file_of(array)
    if file is not None and file.verify is not None:
        file.verify()
