"""A safetensors header: where each tensor lies, and what NumPy makes of it.

A dtype that the format lacks is stored as bytes, and a name that is not UTF-8 under a number. The metadata
entry "numpy" then holds the true ones.
"""

import ast
import json
import math
import re
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jagged._storage.checksums import DIGEST_BYTES, parts_of
from jagged._storage.digests import check_digest, with_digest
from jagged.backend.dtypes import Array
from jagged.backend.runtime.memory import CACHE_LINE

CHECKSUMS = ".checksums"
_PADDING = re.compile(r"\d+\.padding")
_RESERVED = re.compile(r"\d+\.(padding|renamed)|\.checksums|__metadata__")
_SURROGATE = re.compile("[\ud800-\udfff]")
_LENGTH_BYTES = 8
_MAX_BYTES = 100_000_000  # the format's own limit
# All that the metadata of a file without a digest can hold.
_PLAIN_KEYS = ("format", "version", "numpy", "collection", "encoder", "kind", "token", "rank")
_DTYPES = {
    "BOOL": "|b1",
    "BF16": "ml_dtypes.bfloat16",
    "I8": "|i1",
    "U8": "|u1",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (2, 4, 8)},
}
_CODES = {description: code for code, description in _DTYPES.items()}


class Entry(NamedTuple):
    """A tensor in a file."""

    dtype: np.dtype
    shape: tuple[int, ...]
    start: int  # in bytes from the beginning of the file
    stop: int


def _describe(dtype: np.dtype) -> str:
    """As in a .npy file, which has no words for the types of ml_dtypes."""
    if dtype.type.__module__ == "ml_dtypes":
        return f"ml_dtypes.{dtype.name}"
    return dtype.str if dtype.names is None else repr(np.lib.format.dtype_to_descr(dtype))


def _dtype(description: str) -> np.dtype:
    if description.startswith("ml_dtypes."):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, description.partition(".")[2]))
    if description.startswith("["):  # it has fields
        dtype = np.lib.format.descr_to_dtype(ast.literal_eval(description))
    else:
        dtype = np.dtype(description)
    if dtype.hasobject:
        raise ValueError(f"the dtype {description} holds Python objects")
    return dtype


def _require_storable(name: str, dtype: np.dtype) -> None:
    if _RESERVED.fullmatch(name):
        raise ValueError(f"the tensor name {name!r} is reserved by the file format")
    if dtype.hasobject or (_describe(dtype) not in _CODES and _dtype(_describe(dtype)) != dtype):
        raise TypeError(
            f"cannot save {name!r}: arrays of dtype {dtype} are not plain bytes that NumPy can describe; "
            "convert it to numbers or, with astype(str), to fixed-width strings"
        )


def _dtypes_and_shapes(records: Mapping[str, Any]) -> dict[str, object]:
    """What the digest covers of the tensors. Offsets check one another, and other tools may reorder them."""
    return {name: [record["dtype"], record["shape"]] for name, record in records.items()}


def lay_out(tensors: Mapping[str, Array], metadata: Mapping[str, str]) -> tuple[bytes, dict[str, int]]:
    """The header, and where in the file each tensor starts: on a cache line. The checksums come last."""
    for name, array in tensors.items():
        _require_storable(name, array.dtype)
    parts = sum(len(parts_of(array.shape, array.itemsize)) for array in tensors.values())
    checksums = np.empty((parts, DIGEST_BYTES), np.uint8)

    records: dict[str, object] = {}
    originals = {}
    starts = {}
    end = 0
    for index, (name, array) in enumerate({**tensors, CHECKSUMS: checksums}.items()):
        if gap := -end % CACHE_LINE:  # the format allows no bytes that belong to no tensor
            records[f"{index}.padding"] = {"dtype": "U8", "shape": [gap], "data_offsets": [end, end + gap]}
        starts[name] = end + gap
        end = starts[name] + array.nbytes
        stored = f"{index}.renamed" if _SURROGATE.search(name) else name
        description = _describe(array.dtype)
        if stored != name or description not in _CODES:
            originals[stored] = {"name": name, "dtype": description}
        records[stored] = {
            "dtype": _CODES.get(description, "U8"),
            "shape": array.shape if description in _CODES else (*array.shape, array.itemsize),
            "data_offsets": [starts[name], end],
        }
    if originals:
        metadata = {**metadata, "numpy": json.dumps(originals)}
    metadata = with_digest(metadata, _dtypes_and_shapes(records))
    text = json.dumps({"__metadata__": metadata, **records}, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % CACHE_LINE)
    if len(text) > _MAX_BYTES:
        raise ValueError(f"cannot save: the file's header would exceed {_MAX_BYTES} bytes")
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


def read_header(file: BinaryIO, size: int) -> tuple[dict[str, Any], int]:
    """The header's JSON, and where the tensors start."""
    lead = file.read(_LENGTH_BYTES + 1)
    length = int.from_bytes(lead[:_LENGTH_BYTES], "little")
    if len(lead) <= _LENGTH_BYTES:
        raise ValueError(f"it is truncated or not a safetensors file: it has only {size} bytes")
    if not lead.endswith(b"{") or not 2 <= length <= _MAX_BYTES:
        raise ValueError("it is not a safetensors file")
    if _LENGTH_BYTES + length > size:
        raise ValueError(f"it is truncated: it has {size} bytes, and its header alone needs {length}")
    try:
        return json.loads("{" + file.read(length - 1).decode()), _LENGTH_BYTES + length
    except ValueError as error:
        raise ValueError(f"its header is not valid JSON ({error})") from None


def _entry(name: str, record: dict[str, Any], first: int, description: str | None) -> Entry:
    shape = record["shape"]
    offsets = record["data_offsets"]
    if record["dtype"] not in _DTYPES:
        raise ValueError(f"tensor {name!r} has the unexpected dtype {record['dtype']!r}")
    if len(offsets) != 2 or not all(type(n) is int and n >= 0 for n in (*shape, *offsets)):
        raise ValueError(f"tensor {name!r} has the malformed shape {shape!r} or offsets {offsets!r}")
    description = description or _DTYPES[record["dtype"]]
    shape = tuple(shape if description in _CODES else shape[:-1])
    entry = Entry(_dtype(description), shape, first + offsets[0], first + offsets[1])
    if entry.stop - entry.start != math.prod(shape) * entry.dtype.itemsize:
        raise ValueError(f"tensor {name!r} of shape {entry.shape} does not fit its offsets {offsets}")
    return entry


def checked_entries(
    records: dict[str, Any], metadata: dict[str, str], first: int, size: int
) -> dict[str, Entry]:
    """The tensors. With their padding they must fill the file from `first` on, and match the digest."""
    originals = json.loads(metadata.get("numpy", "{}"))
    entries = {}
    for stored, record in records.items():
        original = originals.get(stored, {"name": stored, "dtype": None})
        entries[original["name"]] = _entry(original["name"], record, first, original["dtype"])
    end = first
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].stop)):
        if entry.start != end:
            raise ValueError(f"tensor {name!r} starts at byte {entry.start}, but should at {end}")
        end = entry.stop
    if size != end:
        fault = "truncated" if size < end else "too long"
        raise ValueError(f"it is {fault}: it has {size} bytes, and its header describes {end}")
    check_digest(metadata, _PLAIN_KEYS, _dtypes_and_shapes(records))
    return {name: entry for name, entry in entries.items() if not _PADDING.fullmatch(name)}
