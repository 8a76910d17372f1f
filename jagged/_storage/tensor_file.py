"""Safetensors files, written atomically and read block by block or mapped.

The safetensors library is not used here because it cannot align tensors, leave zeros unwritten, or
map a file copy-on-write. It opens what this module writes.
"""

import contextlib
import errno
import functools
import io
import mmap
import os
from collections.abc import Iterator, Mapping
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

from jagged._storage.blocks import BLOCK_BYTES, block_height, bytes_of, copy_rows, host_blocks, occupied_spans
from jagged._storage.checksums import DIGEST_BYTES, Checksum, parts_of
from jagged._storage.files import FilePath, is_unsupported, replacing
from jagged._storage.header import CHECKSUMS, checked_entries, lay_out, read_header
from jagged.backend.caller import best_effort
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import Array
from jagged.backend.runtime.memory import _NO_RESERVE


def namespaced(namespace: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Each tensor as "<name>.<namespace>". Names in two namespaces, which have no dot, never collide."""
    return {f"{name}.{namespace}": array for name, array in tensors.items()}


class _NoHoles(Exception):
    """The file system takes only one write after another."""


def _write_spans(file: BinaryIO, spans: Iterator[tuple[int, np.ndarray]], holes: bool) -> None:
    end, skipped = 0, False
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
        with best_effort():  # it would try the refused write again
            file.close()
        raise _NoHoles from error


def _spans(
    tensors: Mapping[str, Array], header: bytes, starts: dict[str, int]
) -> Iterator[tuple[int, np.ndarray]]:
    """(position, bytes) for all of a file but its pages of zeros, in order."""
    yield 0, np.frombuffer(header, np.uint8)
    checksums = {}
    for name, array in tensors.items():
        parts, position = parts_of(array.shape, array.itemsize), 0
        checksums[name] = [Checksum() for _ in parts]
        for first, block in host_blocks(array if array.ndim else array.reshape(1)) if parts else ():
            data = bytes_of(block)
            if occupied_spans(data):
                data = data.copy()  # the checksum must hold even if another thread is writing
                checksums[name][first // parts.step].add(position, data)
                for start, stop in occupied_spans(data):
                    yield starts[name] + position + start, data[start:stop]
            position += len(data)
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


class TensorFile:
    """An open file whose header has been checked against its size. See `open_tensors`."""

    def __init__(self, file: io.BufferedReader, format_name: str, version: int) -> None:
        self._file, self._status = file, os.fstat(file.fileno())
        self._mapped: dict[str, np.ndarray] = {}
        records, first = read_header(file, self._status.st_size)
        self.metadata: dict[str, str] = records.pop("__metadata__", None) or {}
        if not isinstance(self.metadata, dict) or self.metadata.get("format") != format_name:
            raise ValueError(f"it holds something else: its metadata does not name {format_name!r}")
        if self.metadata.get("version") not in [str(known) for known in range(1, version + 1)]:
            raise ValueError(
                f"it has format version {self.metadata.get('version')}, and this release reads up to "
                f"version {version}; upgrade jagged-tbe"
            )
        self.version = int(self.metadata["version"])
        self.entries = checked_entries(records, self.metadata, first, self._status.st_size)
        self._checksums_entry = self.entries.pop(CHECKSUMS, None)
        self._checksums: dict[str, list[bytes]] = {}  # read when first needed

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

    def _read_checksums(self) -> dict[str, list[bytes]]:
        parts = {name: parts_of(e.shape, e.dtype.itemsize) for name, e in sorted(self.entries.items())}
        entry, size = self._checksums_entry, DIGEST_BYTES * sum(map(len, parts.values()))
        if entry is None or entry.stop - entry.start != size:
            raise ValueError("its checksums are missing, or are those of other tensors")
        digests = io.BytesIO(self._fill(np.empty(size, np.uint8), entry.start).tobytes())
        return {name: [digests.read(DIGEST_BYTES) for _ in parts[name]] for name in parts}

    def _next_data(self, position: int) -> int:
        """The first byte from `position` on that is not known to lie in a hole."""
        with best_effort():
            try:
                return self._file.seek(position, os.SEEK_DATA) if hasattr(os, "SEEK_DATA") else position
            except OSError as error:
                if error.errno != errno.ENXIO:  # which says that there is no data from here on
                    raise
                return os.fstat(self._file.fileno()).st_size
        return position

    def blocks(self, name: str, rows: range) -> Iterator[tuple[int, np.ndarray]]:
        """(first row, rows) for each block of those rows of a tensor, but for holes in the file.

        Damage is found at the end of each part that the rows touch, so take all the blocks.
        """
        dtype, shape, start, stop = self.entries[name]
        parts, height = parts_of(shape, dtype.itemsize), block_height(shape, dtype.itemsize)
        if not parts or not rows:
            return
        if self.version > 1 and not self._checksums:
            self._checksums = self._read_checksums()
        row_bytes = (stop - start) // parts.stop
        for part in range(rows.start // parts.step, -(-rows.stop // parts.step)):
            checksum, first, end = Checksum(), parts[part], min(parts[part] + parts.step, parts.stop)
            while first < end:
                position = start + first * row_bytes
                if (holes := (self._next_data(position) - position) // (height * row_bytes)) > 0:
                    first += holes * height
                    continue
                block = np.empty((min(height, end - first), *shape[1:]), dtype)
                data = self._fill(bytes_of(block), position)
                if self.version > 1:
                    checksum.add(position - start, data)
                if len(wanted := block[max(rows.start - first, 0) : max(rows.stop - first, 0)]):
                    yield max(first, rows.start), wanted
                first += height
            if self.version > 1 and checksum.digest() != self._checksums[name][part]:
                raise ValueError(f"tensor {name!r} does not match its checksum: the file is damaged")

    def read(self, name: str, device: Device = CPU, *, sparse: bool = False) -> Array:
        """A tensor in new memory, verified. On the host, pages of zeros stay untouched."""
        dtype, shape, _, _ = self.entries[name]
        out = device.rows(shape or (1,), dtype, zeroed=True, sparse=sparse)
        for first, block in self.blocks(name, range(len(out))):
            copy_rows(block, out[first : first + len(block)])
        return out.reshape(shape)

    def _map_file(self, mode: str) -> mmap.mmap:
        try:
            if mode == "c" and os.name != "nt":
                return mmap.mmap(self._file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
            return mmap.mmap(
                self._file.fileno(), 0, access=mmap.ACCESS_COPY if mode == "c" else mmap.ACCESS_READ
            )
        except OSError as error:
            if not is_unsupported(error):
                raise
            advice = "this file system cannot map files; load without mmap_mode, or from a local copy"
            raise OSError(error.errno, f"{error.strerror}: {advice}", self._file.name) from error

    def map(self, name: str, mode: str) -> np.ndarray:
        """A tensor that stays in the file: read-only ("r") or copy-on-write ("c"). It outlives `self`."""
        dtype, shape, start, _ = self.entries[name]
        if start % dtype.alignment:
            raise ValueError(f"tensor {name!r} is not aligned in the file, so it cannot be mapped")
        if mode not in self._mapped:
            position = self._file.raw.tell()
            mapping = self._map_file(mode)
            self._file.raw.seek(position, os.SEEK_SET)  # on Windows, mapping rewinds it behind the buffer
            # Otherwise each row that is looked up drags its neighbours in from the disk.
            with best_effort(AttributeError):
                mapping.madvise(mmap.MADV_RANDOM)
            self._mapped[mode] = np.frombuffer(mapping, np.uint8)
        return np.ndarray(shape, dtype, self._mapped[mode], start)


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
        except (
            TypeError,
            LookupError,
            AttributeError,
            ArithmeticError,
            RecursionError,
            SyntaxError,
        ) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"{failure}: its description is malformed ({cause})") from error
