"""Safetensors files, written atomically and read block by block or mapped.

The safetensors library is not used here because it cannot align tensors, leave zeros unwritten, or
map a file copy-on-write. It opens what this module writes.
"""

import contextlib
import errno
import functools
import io
import math
import mmap
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from jagged._storage.blocks import BLOCK_BYTES, block_height, bytes_of, copy_rows, occupied_spans
from jagged._storage.checksums import DIGEST_BYTES, Checksum, blank_checksums, blocks_by_part, parts_of
from jagged._storage.files import FilePath, is_unsupported, replacing, where_supported
from jagged._storage.header import CHECKSUMS, Entry, checked_entries, lay_out, read_header
from jagged._storage.mapping import MappedFile, map_file
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import Array

# What code raises when it meets JSON of another shape than it expects.
_MALFORMED = (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, SyntaxError)


def namespaced(namespace: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Each tensor as "<name>.<namespace>". Names in two namespaces, which have no dot, never collide."""
    return {f"{name}.{namespace}": array for name, array in tensors.items()}


class _NoHoles(Exception):
    """The file system takes only one write after another."""


def _write_spans(file: BinaryIO, spans: Iterator[tuple[int, np.ndarray]], holes: bool) -> None:
    end = 0
    skipped = False
    try:
        for position, data in spans:
            if holes and position - end >= mmap.PAGESIZE:
                skipped = True
                file.seek(position)
            else:
                for start in range(end, position, BLOCK_BYTES):
                    file.write(bytes(min(BLOCK_BYTES, position - start)))
            file.write(data.data)
            end = position + len(data)
        file.flush()
    except OSError as error:
        if not (skipped and is_unsupported(error)):
            raise
        with where_supported():  # closing tries the refused write again
            file.close()
        raise _NoHoles from error


def _spans(
    tensors: Mapping[str, Array], header: bytes, starts: dict[str, int]
) -> Iterator[tuple[int, np.ndarray]]:
    """(position, bytes) for all of a file but its pages of zeros, in order."""
    yield 0, np.frombuffer(header, np.uint8)
    checksums = {}
    for name, array in tensors.items():
        checksums[name] = blank_checksums(array)
        for part, position, data in blocks_by_part(array):
            if occupied_spans(data):
                data = data.copy()  # the checksum must hold even if another thread is writing
                checksums[name][part].add(position, data)
                for start, stop in occupied_spans(data):
                    yield starts[name] + position + start, data[start:stop]
    digests = b"".join(checksum.digest() for name in sorted(checksums) for checksum in checksums[name])
    yield starts[CHECKSUMS], np.frombuffer(digests, np.uint8)


def write_tensors(path: FilePath, tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Write arrays of any device, dtype and shape, with their checksums. Pages of zeros become holes."""
    header, starts = lay_out(tensors, metadata)
    for holes in (True, False):
        with contextlib.suppress(_NoHoles):
            with replacing(path) as file:
                _write_spans(file, _spans(tensors, header, starts), holes)
            return


def _view(file: MappedFile, entry: Entry) -> np.ndarray:
    return np.ndarray(entry.shape, entry.dtype, np.asarray(file), entry.start)


class _Verifier:
    """Checks a whole mapped file against its checksums, when it is first called and after any change to it.

    It reads a read-only mapping, so it sees the file itself, and not the private pages of one that trains.
    """

    def __init__(
        self,
        file: BinaryIO,
        mapping: mmap.mmap,
        entries: Mapping[str, Entry],
        checksums: Mapping[str, list[bytes]],
    ) -> None:
        self._path = file.name
        self._descriptor = os.dup(file.fileno())  # by then, the path may name another file
        weakref.finalize(self, os.close, self._descriptor)
        self._size = len(mapping)
        self._mapped = MappedFile(mapping)
        self._entries = entries
        self._checksums = checksums
        self._verified_as_of: int | None = None

    def __call__(self) -> None:
        status = os.fstat(self._descriptor)
        if status.st_size < self._size:
            raise ValueError(f"{self._path} has been truncated since it was mapped; load it again")
        if status.st_mtime_ns == self._verified_as_of:
            return
        for name, entry in self._entries.items():
            tensor = _view(self._mapped, entry)
            found = blank_checksums(tensor)
            for part, position, data in blocks_by_part(tensor):
                found[part].add(position, data)
            if [checksum.digest() for checksum in found] != self._checksums[name]:
                raise ValueError(
                    f"the mapped file {self._path} is damaged: tensor {name!r} does not match its checksum; "
                    "load a sound copy"
                )
        self._verified_as_of = status.st_mtime_ns


class TensorFile:
    """An open file whose header has been checked against its size. See `open_tensors`."""

    def __init__(self, file: io.BufferedReader, format_name: str, version: int) -> None:
        self._file = file
        self._status = os.fstat(file.fileno())
        records, first = read_header(file, self._status.st_size)
        self.metadata: dict[str, str] = records.pop("__metadata__", None) or {}
        if not isinstance(self.metadata, dict) or self.metadata.get("format") != format_name:
            raise ValueError(f"it holds something else: its metadata does not name {format_name!r}")
        if self.metadata.get("version") not in [str(known) for known in range(1, version + 1)]:
            raise ValueError(
                f"it has format version {self.metadata.get('version')}, and this code reads up to "
                f"version {version}; upgrade jagged-tbe"
            )
        self.version = int(self.metadata["version"])
        self.entries = checked_entries(records, self.metadata, first, self._status.st_size)
        self._checksums_entry = self.entries.pop(CHECKSUMS, None)
        self._checksums: dict[str, list[bytes]] = {}  # read when first needed
        self._has_checksums = self.version > 1
        # Some file systems report holes where there is data, and only a checksum can tell.
        self._trusts_holes = self._has_checksums and hasattr(os, "SEEK_DATA")
        self._mapped: dict[str, MappedFile] = {}  # by mode

    @property
    def occupied_bytes(self) -> int:
        """The most memory that reading every tensor fills: the file's size, less its holes."""
        size = self._status.st_size
        return min(size, 512 * getattr(self._status, "st_blocks", size))

    def namespace(self, namespace: str) -> dict[str, str]:
        """The full name of each tensor that was `namespaced` so, by its own name, in the order saved."""
        return self._namespaces.get(namespace, {})

    @functools.cached_property
    def _namespaces(self) -> dict[str, dict[str, str]]:
        found: dict[str, dict[str, str]] = {}
        for name in self.entries:
            own, dot, namespace = name.rpartition(".")
            if dot:
                found.setdefault(namespace, {})[own] = name
        return found

    def require(self, name: str, dtype: DTypeLike, shape: tuple[int, ...]) -> None:
        """Refuse a file that lacks this tensor."""
        entry = self.entries.get(name)
        if entry is None or (entry.dtype, entry.shape) != (dtype, shape):
            found = "missing" if entry is None else f"{entry.dtype} of shape {entry.shape}"
            raise ValueError(f"tensor {name!r} should be {np.dtype(dtype)} of shape {shape}, but is {found}")

    def _fill(self, data: np.ndarray, position: int) -> np.ndarray:
        self._file.seek(position)
        if self._file.readinto(data.data) != len(data):
            raise ValueError("it was truncated while it was being read")
        return data

    def _read_checksums(self) -> None:
        if self._checksums or not self._has_checksums:
            return
        parts = {name: parts_of(e.shape, e.dtype.itemsize) for name, e in sorted(self.entries.items())}
        size = DIGEST_BYTES * sum(map(len, parts.values()))
        entry = self._checksums_entry
        if entry is None or entry.stop - entry.start != size:
            raise ValueError("its checksums are missing, or are those of other tensors")
        data = self._fill(np.empty(size, np.uint8), entry.start)
        if not data.reshape(-1, DIGEST_BYTES).any(axis=1).all():  # they come last, so they go missing first
            raise ValueError(
                "its checksums are zeros, as when a copy of the file was cut short; copy it again"
            )
        digests = io.BytesIO(data.tobytes())
        self._checksums = {name: [digests.read(DIGEST_BYTES) for _ in parts[name]] for name in parts}

    def _hole_bytes(self, position: int) -> int:
        """How many bytes from `position` on are known to lie in a hole."""
        if not self._trusts_holes:
            return 0
        try:
            return max(0, self._file.seek(position, os.SEEK_DATA) - position)
        except OSError as error:
            if error.errno == errno.ENXIO:  # which says that there is no data from here on
                return self._status.st_size - position
            if error.errno is None and not is_unsupported(error):  # a signal handler raised it
                raise
            return 0

    def _part_blocks(self, entry: Entry, part: range, checksum: Checksum) -> Iterator[tuple[int, np.ndarray]]:
        """(first row, rows) for each block of a part that is not in a hole. They are added to `checksum`."""
        height = block_height(entry.shape, entry.dtype.itemsize)
        row_bytes = math.prod(entry.shape[1:]) * entry.dtype.itemsize
        first = part.start
        while first < part.stop:
            position = first * row_bytes
            if skipped := self._hole_bytes(entry.start + position) // (height * row_bytes):
                first += skipped * height
                continue
            block = np.empty((min(height, part.stop - first), *entry.shape[1:]), entry.dtype)
            data = self._fill(bytes_of(block), entry.start + position)
            if self._has_checksums:
                checksum.add(position, data)
            yield first, block
            first += height

    def blocks(self, name: str, rows: range) -> Iterator[tuple[int, np.ndarray]]:
        """(first row, rows) for each block of those rows of a tensor, but for holes in the file.

        Damage is found at the end of each part that the rows touch, so take all the blocks. If the file
        system may have reported a false hole, the part's blocks come a second time.
        """
        entry = self.entries[name]
        parts = parts_of(entry.shape, entry.dtype.itemsize)
        if not parts or not rows:
            return
        self._read_checksums()
        number = rows.start // parts.step
        while number * parts.step < min(rows.stop, parts.stop):
            part = range(parts[number], min(parts[number] + parts.step, parts.stop))
            checksum = Checksum()
            for first, block in self._part_blocks(entry, part, checksum):
                wanted = block[max(rows.start - first, 0) : max(rows.stop - first, 0)]
                if len(wanted):
                    yield max(first, rows.start), wanted
            if not self._has_checksums or checksum.digest() == self._checksums[name][number]:
                number += 1
            elif self._trusts_holes:
                self._trusts_holes = False  # and read this part again
            else:
                raise ValueError(f"tensor {name!r} does not match its checksum: the file is damaged")

    def read(self, name: str, device: Device = CPU, *, sparse: bool = False) -> Array:
        """A tensor in new memory, verified. On the host, pages of zeros stay untouched."""
        dtype, shape, _, _ = self.entries[name]
        out = device.rows(shape or (1,), dtype, zeroed=True, sparse=sparse)
        for first, block in self.blocks(name, range(len(out))):
            copy_rows(block, out[first : first + len(block)])
        return out.reshape(shape)

    def _mapped_file(self, mode: str) -> MappedFile:
        if mode not in self._mapped:
            self._read_checksums()
            position = self._file.raw.tell()
            mapping = map_file(self._file, mode)
            self._file.raw.seek(position, os.SEEK_SET)  # on Windows, mapping rewinds it behind the buffer
            verify: Callable[[], None] | None = None
            if self._has_checksums and mode == "r":
                verify = _Verifier(self._file, mapping, self.entries, self._checksums)
            elif self._has_checksums:
                verify = self._mapped_file("r").verify
            self._mapped[mode] = MappedFile(mapping, verify)
        return self._mapped[mode]

    def map(self, name: str, mode: str) -> np.ndarray:
        """A tensor that stays in the file: read-only ("r") or copy-on-write ("c"). It outlives `self`.

        The file is verified later, if the tensor is ever saved or copied.
        """
        entry = self.entries[name]
        if entry.start % entry.dtype.alignment:
            raise ValueError(f"tensor {name!r} is not aligned in the file, so it cannot be mapped")
        return _view(self._mapped_file(mode), entry)


@contextlib.contextmanager
def open_tensors(path: FilePath, format_name: str, version: int, what: str = "") -> Iterator[TensorFile]:
    """Open a file whose metadata names this format, at `version` or an earlier one.

    Whatever malformed content makes the body of the `with` raise becomes a ValueError that names the file,
    and `what` it was taken for, such as "a vocabulary".
    """
    failure = f"cannot load {path} as {what}" if what else f"cannot load {path}"
    with open(os.fspath(path), "rb") as file:
        try:
            yield TensorFile(file, format_name, version)
        except ValueError as error:
            raise ValueError(f"{failure}: {error}") from None
        except _MALFORMED as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{failure}: its description is malformed ({cause})") from error
