"""Safetensors files, written atomically and read block by block or mapped.

The safetensors library is not used here because it cannot align tensors, leave zeros unwritten, or
map a file copy-on-write. It opens what this module writes.
"""

import contextlib
import errno
import json
import math
import mmap
import os
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jagged._storage.blocks import block_height, host_blocks
from jagged._storage.files import replacing
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import Array, dtype_named
from jagged.backend.runtime.memory import _NO_RESERVE, CACHE_LINE

FilePath = str | os.PathLike[str]

_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "U8": "uint8"}
_DTYPE_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_PADDING = ".padding"
_PAGE = 4096


def _bytes_of(block: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(block).reshape(-1).view(np.uint8)


def _occupied_spans(data: np.ndarray) -> list[tuple[int, int]]:
    """Spans of `data`, which is bytes, that leave out only pages of zeros."""
    pages = data[: len(data) - len(data) % _PAGE].view(np.uint64).reshape(-1, _PAGE // 8)
    occupied = pages[:, 0] if pages[:, 0].all() else pages.max(axis=1)
    flags = np.r_[False, occupied != 0, data[pages.nbytes :].any(), False]
    edges = np.minimum(np.flatnonzero(flags[1:] != flags[:-1]) * _PAGE, len(data)).tolist()
    return list(zip(edges[::2], edges[1::2]))


def write_tensors(path: FilePath, tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> None:
    """Write arrays of any device, each on a cache line. Pages of zeros take no room on the disk."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for index, (name, array) in enumerate(tensors.items()):
        if gap := -end % CACHE_LINE:  # the format allows no bytes that belong to no tensor
            header[f"{index}{_PADDING}"] = {"dtype": "U8", "shape": [gap], "data_offsets": [end, end + gap]}
        start, end = end + gap, end + gap + array.nbytes
        header[name] = {
            "dtype": _DTYPE_CODES[array.dtype.name],
            "shape": array.shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % CACHE_LINE)
    if len(text) > _MAX_HEADER_BYTES:
        raise ValueError(f"cannot save to {path}: the header would exceed {_MAX_HEADER_BYTES} bytes")

    with replacing(path) as file:
        first = file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name, array in tensors.items():
            position = first + header[name]["data_offsets"][0]
            for _, block in host_blocks(array):
                data = _bytes_of(block)
                for start, stop in _occupied_spans(data):
                    file.seek(position + start)
                    file.write(data[start:stop].data)
                position += len(data)
        file.truncate(first + end)


class Entry(NamedTuple):
    """A tensor in a file."""

    dtype: np.dtype
    shape: tuple[int, ...]
    start: int  # in bytes from the beginning of the file
    stop: int


def _entry(name: str, record: Any, first: int) -> Entry:
    shape, offsets = record["shape"], record["data_offsets"]
    if record["dtype"] not in _DTYPES:
        raise ValueError(f"tensor {name!r} has the unexpected dtype {record['dtype']!r}")
    if len(offsets) != 2 or not all(type(n) is int and n >= 0 for n in (*shape, *offsets)):
        raise ValueError(f"tensor {name!r} has the malformed shape {shape!r} or offsets {offsets!r}")
    entry = Entry(dtype_named(_DTYPES[record["dtype"]]), tuple(shape), first + offsets[0], first + offsets[1])
    if entry.stop - entry.start != math.prod(shape) * entry.dtype.itemsize:
        raise ValueError(f"tensor {name!r} of shape {entry.shape} does not fit its offsets {offsets}")
    return entry


class TensorFile:
    """An open file whose header has been checked against its size. See `open_tensors`."""

    def __init__(self, file: BinaryIO, format_name: str, version: int) -> None:
        self._file, self._status = file, os.fstat(file.fileno())
        self._mapped: dict[str, np.ndarray] = {}
        header = self._read_header()
        self.metadata: dict[str, str] = header.pop("__metadata__", None) or {}
        if not isinstance(self.metadata, dict) or self.metadata.get("format") != format_name:
            raise ValueError(f"it is a safetensors file, but its metadata does not name {format_name!r}")
        if self.metadata.get("version") not in [str(known) for known in range(1, version + 1)]:
            raise ValueError(
                f"it has format version {self.metadata.get('version')}, and this release reads up to "
                f"version {version}; upgrade jagged-tbe"
            )
        entries = {name: _entry(name, record, file.tell()) for name, record in header.items()}
        self._check_coverage(entries, file.tell())
        self.entries = {name: entry for name, entry in entries.items() if not name.endswith(_PADDING)}

    def _read_header(self) -> dict[str, Any]:
        size, lead = self._status.st_size, self._file.read(_LENGTH_BYTES + 1)
        length = int.from_bytes(lead[:_LENGTH_BYTES], "little")
        if len(lead) <= _LENGTH_BYTES:
            raise ValueError(f"it is truncated or not a safetensors file: it has only {size} bytes")
        if not lead.endswith(b"{") or not 2 <= length <= _MAX_HEADER_BYTES:
            raise ValueError("it is not a safetensors file")
        if _LENGTH_BYTES + length > size:
            raise ValueError(f"it is truncated: it has {size} bytes, and its header alone needs {length}")
        try:
            return json.loads("{" + self._file.read(length - 1).decode())
        except ValueError as error:
            raise ValueError(f"its header is not valid JSON ({error})") from None

    def _check_coverage(self, entries: dict[str, Entry], end: int) -> None:
        for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].stop)):
            if entry.start != end:
                raise ValueError(f"tensor {name!r} starts at byte {entry.start}, but should at {end}")
            end = entry.stop
        size = self._status.st_size
        if size != end:
            fault = "truncated" if size < end else "too long"
            raise ValueError(f"it is {fault}: it has {size} bytes, and its header describes {end}")

    @property
    def occupied_bytes(self) -> int:
        """The most memory that reading every tensor fills: the file's size, less its holes."""
        size = self._status.st_size
        return min(size, 512 * getattr(self._status, "st_blocks", size))

    def require(self, name: str, dtype: Any, shape: tuple[int, ...]) -> None:
        """Refuse a file that lacks this tensor."""
        entry = self.entries.get(name)
        if entry is None or (entry.dtype, entry.shape) != (dtype, shape):
            found = "missing" if entry is None else f"{entry.dtype} of shape {entry.shape}"
            raise ValueError(f"tensor {name!r} should be {np.dtype(dtype)} of shape {shape}, but is {found}")

    def _is_hole(self, start: int, size: int) -> bool:
        if not hasattr(os, "SEEK_DATA"):
            return False
        try:
            return self._file.seek(start, os.SEEK_DATA) >= start + size
        except OSError as error:  # ENXIO: no data from here on
            return error.errno == errno.ENXIO and start + size <= os.fstat(self._file.fileno()).st_size

    def read(self, name: str, device: Device) -> Array:
        """A tensor in new memory. On the host, pages of zeros stay untouched."""
        dtype, shape, start, stop = self.entries[name]
        out = device.rows(shape, dtype, zeroed=True)
        height = block_height(shape, dtype.itemsize)
        scratch, flat = np.empty((min(height, shape[0]), *shape[1:]), dtype), out.reshape(-1)
        for position in range(start, stop, max(scratch.nbytes, 1)):
            data = _bytes_of(scratch)[: stop - position]
            if self._is_hole(position, len(data)):
                continue
            self._file.seek(position)
            if self._file.readinto(data.data) != len(data):  # type: ignore[attr-defined]
                raise ValueError("it was truncated while it was being read")
            for low, high in _occupied_spans(data) if device is CPU else [(0, len(data))]:
                values, first = data[low:high].view(dtype), (position - start + low) // dtype.itemsize
                # A transfer may still be reading its source when the scratch is filled again.
                flat[first : first + len(values)] = device.put(values if device is CPU else values.copy())
        return out

    def blocks(self, name: str, rows: range) -> Iterator[tuple[int, np.ndarray]]:
        """(first row, rows) for each block of those rows of a tensor, but for holes in the file."""
        dtype, shape, start, _ = self.entries[name]
        height = block_height(shape, dtype.itemsize)
        for first in rows[::height]:
            block = np.empty((min(height, rows.stop - first), *shape[1:]), dtype)
            position = start + first * block[:1].nbytes
            if not self._is_hole(position, block.nbytes):
                self._file.seek(position)
                if self._file.readinto(_bytes_of(block).data) != block.nbytes:  # type: ignore[attr-defined]
                    raise ValueError("it was truncated while it was being read")
                yield first, block

    def map(self, name: str, mode: str) -> np.ndarray:
        """A tensor that stays in the file: read-only ("r") or copy-on-write ("c"). It outlives `self`."""
        dtype, shape, start, stop = self.entries[name]
        if start % dtype.itemsize:
            raise ValueError(f"tensor {name!r} is not aligned in the file, so it cannot be mapped")
        if mode not in self._mapped:
            if mode == "c" and os.name != "nt":
                mapping = mmap.mmap(self._file.fileno(), 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
            else:
                access = mmap.ACCESS_COPY if mode == "c" else mmap.ACCESS_READ
                mapping = mmap.mmap(self._file.fileno(), 0, access=access)
            # Otherwise each row that is looked up drags its neighbours in from the disk.
            with contextlib.suppress(AttributeError, OSError):
                mapping.madvise(mmap.MADV_RANDOM)
            self._mapped[mode] = np.frombuffer(mapping, np.uint8)
        return self._mapped[mode][start:stop].view(dtype).reshape(shape)


@contextlib.contextmanager
def open_tensors(path: FilePath, format_name: str, version: int) -> Iterator[TensorFile]:
    """Open a file whose metadata names this format, at `version` or an earlier one.

    Whatever malformed content makes the body of the `with` raise becomes a ValueError that names the file.
    """
    with open(os.fspath(path), "rb") as file:
        try:
            yield TensorFile(file, format_name, version)
        except ValueError as error:
            raise ValueError(f"cannot load {path}: {error}") from None
        except (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot load {path}: its description is malformed ({cause})") from error
