"""A sharded checkpoint: a folder with a file for each rank, and a manifest. Nothing here needs MPI.

Rank 0's file also holds the encoders and the user's arrays.

Each save has a token that names its files, so the old manifest stays true until the new one replaces it.
Jobs can share a folder without locks, because a save writes its manifest first, as a pending file, and
commits by renaming that. Whoever removes the pending file knows that this save will never commit.
"""

import contextlib
import dataclasses
import errno
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from jagged._storage.blocks import copy_rows
from jagged._storage.digests import check_digest, with_digest
from jagged._storage.files import FilePath, put_in_place, replacing
from jagged._storage.tensor_file import TensorFile, open_tensors, write_tensors
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import Array, dtype_named
from jagged.backend.runtime.memory import require_memory
from optim import Optimizer
from tbe._checkpoint.arrays import kept_arrays, read_arrays
from tbe._checkpoint.contents import Record, extra_names, from_json, read_encoders, store_tensors, to_json
from tbe._tables.initial import starts_at_zero
from tbe._tables.schema import listed
from tbe._tables.shard import KINDS, Kind, Shard
from tbe._tables.store import Contents, Store, fresh_state
from tbe._tables.table import Table

Result = TypeVar("Result")

_MANIFEST = "manifest.json"
_FORMAT = "jagged-tbe sharded collection"
_SHARD_FORMAT = "jagged-tbe shard"
_VERSION = 2
# A manifest may have no digest, but then it has no other keys than these.
_PLAIN_KEYS = ("format", "version", "token", "ranks", "step", "lags", "settings", "optimizers", "tables")
_TOKEN = "[0-9a-f]{16}"
# Shards, pending manifests, and the drafts of those or of a version 1 manifest.
_OUR_FILES = re.compile(
    rf"shard-({_TOKEN})-\d+\.safetensors|pending-({_TOKEN})\.json"
    rf"|\.(?:shard-|pending-|manifest\.json\.)({_TOKEN}).*\.tmp"
)
_GONE = (errno.ENOENT, errno.ESTALE)  # a network folder says the second of a file that is open
_OPEN_AT_ONCE = 128
_ATTEMPTS = 50


def _shard_path(folder: FilePath, token: str, rank: int) -> Path:
    return Path(folder, f"shard-{token}-{rank}.safetensors")


def _pending_path(folder: FilePath, token: str) -> Path:
    return Path(folder, f"pending-{token}.json")


def _current_token(folder: FilePath) -> str | None:
    try:
        manifest = json.loads(Path(folder, _MANIFEST).read_bytes())
    except FileNotFoundError:
        return None
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        message = f"its {_MANIFEST} is not that of a sharded checkpoint"
        raise FileExistsError(errno.EEXIST, message, os.fspath(folder))
    return str(manifest.get("token"))


def _shards_present(folder: FilePath, token: str, first: int = 0) -> list[Path]:
    """By name, since a folder's listing may be late, or not to be had."""
    paths = (_shard_path(folder, token, rank) for rank in itertools.count(first))
    return list(itertools.takewhile(Path.exists, paths))


def _discard(folder: FilePath, token: str, files: Sequence[Path]) -> None:
    """Remove the files of a save, unless it has become the checkpoint."""
    with contextlib.suppress(OSError):
        _pending_path(folder, token).unlink(missing_ok=True)
        if _current_token(folder) != token:
            for file in files:
                file.unlink(missing_ok=True)


class Save:
    """Rank 0 calls `begin`, then all `write`, then rank 0 calls `commit` or else `abandon`."""

    def __init__(self, folder: FilePath, token: str, ranks: int) -> None:
        self._folder = folder
        self._token = token
        self._pending = _pending_path(folder, token)
        self._shards = [_shard_path(folder, token, rank) for rank in range(ranks)]
        self._extras: dict[str, Array] = {}  # the tensors of the encoders and of the user's arrays

    def begin(
        self, contents: Contents, sharding: Mapping[str, Kind], shards: Mapping[str, Sequence[Shard]]
    ) -> None:
        """Write the pending manifest. The stores of `contents` describe whole tables."""
        described, self._extras = to_json(contents)
        for record in described["tables"]:
            record["sharding"] = sharding[record["name"]]
            record["shards"] = [
                {"rank": rank, "rows": [rows.start, rows.stop], "columns": [columns.start, columns.stop]}
                for rank, rows, columns in shards[record["name"]]
            ]
        manifest = {"format": _FORMAT, "version": _VERSION, "token": self._token, "ranks": len(self._shards)}
        Path(self._folder).mkdir(exist_ok=True)
        _current_token(self._folder)  # It raises for another program's manifest, which must not be replaced.
        with replacing(self._pending) as file:
            file.write(json.dumps(with_digest(manifest | described), indent=1).encode())

    @contextlib.contextmanager
    def _explaining_lost_files(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _GONE:
                raise
            reason = "not saved: either another job saved here meanwhile, or the ranks lack one shared folder"
            raise OSError(error.errno, reason, os.fspath(self._folder)) from error

    def write(self, rank: int, stores: Iterable[Store]) -> None:
        tensors = dict(self._extras) if rank == 0 else {}
        for store in stores:
            tensors |= store_tensors(store)
        metadata = {
            "format": _SHARD_FORMAT,
            "version": str(_VERSION),
            "token": self._token,
            "rank": str(rank),
        }
        with self._explaining_lost_files():
            write_tensors(self._shards[rank], tensors, metadata)

    def commit(self) -> None:
        """Make these shards the checkpoint, then remove those of earlier and of unfinished saves."""
        folder = self._folder
        previous = _current_token(folder)
        with self._explaining_lost_files():
            for path in self._shards:
                path.stat()
            put_in_place(self._pending, Path(folder, _MANIFEST))

        files = []
        with contextlib.suppress(OSError):  # The save has succeeded, even if it cannot tidy up.
            if previous:
                files += _shards_present(folder, previous)
            files += Path(folder).iterdir()
        by_token: dict[str, list[Path]] = {self._token: []}
        for file in files:
            if match := _OUR_FILES.fullmatch(file.name):
                by_token.setdefault("".join(match.groups("")), []).append(file)
        for token, of_token in by_token.items():
            _discard(folder, token, of_token)

    def abandon(self) -> None:
        _discard(self._folder, self._token, self._shards)


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: it is malformed ({error!r})") from error


def _tile(blocks: Sequence[range], size: int) -> bool:
    """Whether the blocks lie end to end, from 0 to `size`."""
    end = 0
    for block in blocks:
        if not block or block.start != end or block.step != 1:
            return False
        end = block.stop
    return end == size


def _checked_shards(table: Table, records: list[Record], ranks: int) -> list[Shard]:
    """They must cover the table once, or rows would silently load as zeros."""
    shards = [Shard(int(r["rank"]), range(*r["rows"]), range(*r["columns"])) for r in records]
    if not all(0 <= shard.rank < ranks for shard in shards):
        raise ValueError(f"a shard is on none of its {ranks} rank(s)")
    rows = [shard.rows for shard in shards]
    columns = [shard.columns for shard in shards]
    by_row = _tile(rows, table.num_embeddings) and set(columns) == {range(table.embedding_dim)}
    by_column = _tile(columns, table.embedding_dim) and set(rows) == {range(table.num_embeddings)}
    if not (by_row or by_column) or len({shard.rank for shard in shards}) < len(shards):
        raise ValueError(f"the shards of table {table.name!r} do not cover it")
    return shards


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


def _copy(file: TensorFile, name: str, saved: Shard, wanted: Shard, out: Array) -> None:
    """Fill what `out` has in common with a saved tensor."""
    file.require(name, out.dtype, (len(saved.rows), len(saved.columns))[: out.ndim])
    if out.ndim == 1 and len(saved.columns) < len(wanted.columns):
        raise ValueError(f"tensor {name!r} has a value for each row, but its table is cut by column")
    rows = _within(_overlap(saved.rows, wanted.rows), saved.rows)
    columns = _overlap(saved.columns, wanted.columns)
    for first, block in file.blocks(name, range(rows.start, rows.stop)):
        start = first + saved.rows.start - wanted.rows.start
        target = out[start : start + len(block)]
        if out.ndim == 1:
            copy_rows(block, target)
        else:
            copy_rows(block[:, _within(columns, saved.columns)], target[:, _within(columns, wanted.columns)])


def _blank(store: Store, shard: Shard, device: Device) -> Store:
    """The store with zeroed memory for that part of its table."""
    table = store.table
    shape = len(shard.rows), len(shard.columns)
    return dataclasses.replace(
        store,
        weights=device.rows(shape, dtype_named(table.dtype), zeroed=True, sparse=starts_at_zero(table)),
        state=fresh_state(table, store.optimizer, shape, device),
        origin=(shard.rows.start, shard.columns.start),
    )


class _Folder:
    """A folder whose manifest has been read. Use it within `retrying`."""

    def __init__(self, folder: FilePath) -> None:
        self._folder = folder
        self._path = Path(folder, _MANIFEST)
        if not self._path.is_file():
            message = f"cannot load what is not a folder with a {_MANIFEST}"
            raise FileNotFoundError(errno.ENOENT, message, os.fspath(folder))
        with _naming(self._path):
            self._manifest = json.loads(self._path.read_bytes())
            if self._manifest.get("format") != _FORMAT:
                raise ValueError(f"its format is not {_FORMAT!r}")
            self._version = self._manifest["version"]
            if self._version not in range(1, _VERSION + 1):
                raise ValueError(
                    f"it has format version {self._version}, and this release reads up to "
                    f"version {_VERSION}; upgrade jagged-tbe"
                )
            check_digest(self._manifest, _PLAIN_KEYS)
            self.token: str = self._manifest["token"]
            if not re.fullmatch(_TOKEN, self.token):
                raise ValueError(f"the token {self.token!r} is malformed")

    def require_current(self) -> None:
        if _current_token(self._folder) != self.token:
            message = "another job replaced the checkpoint while it was being loaded"
            raise OSError(errno.ESTALE, message, os.fspath(self._folder))

    @contextlib.contextmanager
    def _minding_other_jobs(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.require_current()
            raise

    @contextlib.contextmanager
    def open(self, rank: int) -> Iterator[TensorFile]:
        """A rank's file. Errors in the block are blamed on it."""
        path = _shard_path(self._folder, self.token, rank)
        with self._minding_other_jobs(), open_tensors(path, _SHARD_FORMAT, _VERSION) as file:
            owner = file.metadata.get("token"), file.metadata.get("rank"), file.version
            if owner != (self.token, str(rank), self._version):
                raise ValueError("it belongs to another save, or another rank")
            yield file


class Checkpoint(_Folder):
    """A folder's collection. `contents` has the tables, optimizers and encoders, and `read` adds the rows."""

    def __init__(self, folder: FilePath, classes: Sequence[type[Optimizer]]) -> None:
        super().__init__(folder)
        manifest = self._manifest
        encoders = []
        if manifest.get("encoders"):
            with self.open(0) as file:
                encoders = read_encoders(file, manifest)
        with _naming(self._path):
            self.contents = from_json(manifest, classes, encoders)
            records = {record["name"]: record for record in manifest["tables"]}
            self.sharding: dict[str, Kind] = {name: record["sharding"] for name, record in records.items()}
            if not set(self.sharding.values()) <= set(KINDS):
                raise ValueError(f"a table's sharding is none of {KINDS}")
            if self._version > 1:
                ranks = manifest["ranks"]
            else:  # It does not say how many ranks there were.
                ranks = 1 + max(shard["rank"] for record in records.values() for shard in record["shards"])
            self._shards = {
                name: _checked_shards(store.table, records[name]["shards"], ranks)
                for name, store in self.contents.stores.items()
            }
            with self._minding_other_jobs():
                files = [_shard_path(folder, self.token, rank).stat() for rank in range(ranks)]
        self._ranks = ranks + len(_shards_present(folder, self.token, ranks))
        # Holes in the files become pages that are never touched.
        self.occupied_bytes = sum(min(f.st_size, 512 * getattr(f, "st_blocks", f.st_size)) for f in files)

    def read(
        self, wanted: Mapping[str, Shard], device: Device, reader: int = 0, readers: int = 1
    ) -> Contents:
        """The contents with those parts of the tables. Only reader 0 gets the user's arrays."""
        blanks = [_blank(store, wanted[name], device) for name, store in self.contents.stores.items()]
        contents = self.contents.with_stores(blanks)
        expected: list[set[str]] = [set() for _ in range(self._ranks)]  # the tensors in each rank's file
        # What to copy from each file. Some reader opens every file, even one that has nothing for it.
        copies: dict[int, list[tuple[str, Shard, Shard, Array]]] = {
            rank: [] for rank in range(reader, self._ranks, readers)
        }
        for name, store in contents.stores.items():
            tensors = store_tensors(store)
            part = wanted[name]
            for saved in self._shards[name]:
                expected[saved.rank].update(tensors)
                if _overlap(saved.rows, part.rows) and _overlap(saved.columns, part.columns):
                    of_rank = copies.setdefault(saved.rank, [])
                    of_rank += [(tensor, saved, part, out) for tensor, out in tensors.items()]

        # Files are opened early, since an open file outlives another job's save.
        closers = {rank: contextlib.ExitStack() for rank in copies}
        with contextlib.ExitStack() as everything:
            for closer in closers.values():
                everything.callback(closer.close)  # It passes no error on, so the wrong file is not blamed.
            early = {
                rank: closers[rank].enter_context(self.open(rank)) for rank in list(copies)[:_OPEN_AT_ONCE]
            }
            for rank, closer in closers.items():
                with closer:
                    file = early.get(rank) or closer.enter_context(self.open(rank))
                    if rank == 0:
                        expected[0] |= extra_names(file, self._manifest)
                    if stray := file.entries.keys() - expected[rank]:
                        raise ValueError(f"the tensors {listed(sorted(stray))} belong to no table")
                    if rank == 0 and reader == 0:
                        contents.arrays = kept_arrays(file)
                    for copy in copies[rank]:
                        _copy(file, *copy)
        return contents


def retrying(load: Callable[[], Result]) -> Result:
    """Start again whenever another job's save takes the files away."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return load()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
    return load()


def load_whole(folder: FilePath, device: Device, classes: Sequence[type[Optimizer]]) -> Contents:
    """What `tbe.load` makes of a folder."""

    def load() -> Contents:
        checkpoint = Checkpoint(folder, classes)
        if device is CPU:
            require_memory(checkpoint.occupied_bytes, f"loading {folder} into one process")
        tables = [store.table for store in checkpoint.contents.stores.values()]
        whole = {t.name: Shard(0, range(t.num_embeddings), range(t.embedding_dim)) for t in tables}
        return device.call(checkpoint.read, whole, device)

    return retrying(load)


def load_arrays(folder: FilePath) -> dict[str, Any]:
    """What `tbe.load_arrays` makes of a folder."""

    def load() -> dict[str, Any]:
        with _Folder(folder).open(0) as file:
            return read_arrays(file)

    return retrying(load)
