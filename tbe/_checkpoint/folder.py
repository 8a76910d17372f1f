"""A sharded checkpoint: a folder with a file for each rank, and a manifest. Nothing here needs MPI.

Each save has a token that names its files, so the old manifest stays true until the new one replaces it.
Jobs can share a folder without locks, because a save writes its manifest first, as a pending file, and
commits by renaming that. Whoever removes the pending file knows that this save will never commit.
"""

import contextlib
import errno
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from jagged._storage.blocks import copy_rows
from jagged._storage.files import FilePath, put_in_place, replacing
from jagged._storage.tensor_file import TensorFile, open_tensors, write_tensors
from jagged.backend.caller import best_effort
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import Array, dtype_named
from jagged.backend.runtime.memory import require_memory
from optim import Optimizer
from tbe._checkpoint.description import Description, Json, describe, named_tensors, restore
from tbe._tables.initial import starts_at_zero
from tbe._tables.schema import listed
from tbe._tables.shard import KINDS, Kind, Shard
from tbe._tables.store import Contents, Store, fresh_state
from tbe._tables.table import Table

Result = TypeVar("Result")

_MANIFEST = "manifest.json"
_FORMAT, _SHARD_FORMAT, _VERSION = "jagged-tbe sharded collection", "jagged-tbe shard", 2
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
    with best_effort():
        _pending_path(folder, token).unlink(missing_ok=True)
        for file in files if _current_token(folder) != token else ():
            file.unlink(missing_ok=True)


class Save:
    """One rank calls `begin`, then all `write`, then the first calls `commit` or else `abandon`."""

    def __init__(self, folder: FilePath, token: str, ranks: int) -> None:
        self._folder, self._token, self._pending = folder, token, _pending_path(folder, token)
        self._shards = [_shard_path(folder, token, rank) for rank in range(ranks)]

    def begin(
        self, about: Description, sharding: Mapping[str, Kind], shards: Mapping[str, Sequence[Shard]]
    ) -> None:
        manifest = {"format": _FORMAT, "version": _VERSION, "token": self._token, "ranks": len(self._shards)}
        described = describe(about)
        for record in described["tables"]:
            record["sharding"] = sharding[record["name"]]
            record["shards"] = [
                {"rank": rank, "rows": [rows.start, rows.stop], "columns": [columns.start, columns.stop]}
                for rank, rows, columns in shards[record["name"]]
            ]
        Path(self._folder).mkdir(exist_ok=True)
        _current_token(self._folder)  # another program's manifest is never replaced
        with replacing(self._pending) as file:
            file.write(json.dumps(manifest | described, indent=1).encode())

    @contextlib.contextmanager
    def _explaining_lost_files(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno not in _GONE:
                raise
            reason = "not saved: either another job saved here meanwhile, or the ranks lack one shared folder"
            raise OSError(error.errno, reason, os.fspath(self._folder)) from error

    def write(self, rank: int, stores: Sequence[Store]) -> None:
        tensors: dict[str, Array] = {}
        for store in stores:
            tensors |= named_tensors(store.table.name, store.weights, store.state)
        metadata = {
            "format": _SHARD_FORMAT,
            "version": f"{_VERSION}",
            "token": self._token,
            "rank": f"{rank}",
        }
        with self._explaining_lost_files():
            write_tensors(self._shards[rank], tensors, metadata)

    def commit(self) -> None:
        """Make these shards the checkpoint, then remove those of earlier and of unfinished saves."""
        folder, previous = self._folder, _current_token(self._folder)
        with self._explaining_lost_files():
            for path in self._shards:
                path.stat()
            put_in_place(self._pending, Path(folder, _MANIFEST))
        with best_effort():
            files = _shards_present(folder, previous) if previous else []
            with best_effort():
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


def _checked_shards(table: Table, records: list[Json]) -> list[Shard]:
    """They must cover the table once, or rows would silently load as zeros."""
    shards = [Shard(int(r["rank"]), range(*r["rows"]), range(*r["columns"])) for r in records]
    rows, columns = [shard.rows for shard in shards], [shard.columns for shard in shards]
    height, width = table.num_embeddings, table.embedding_dim
    for blocks, size, uncut, whole in ((rows, height, columns, width), (columns, width, rows, height)):
        if (
            set(uncut) == {range(whole)}
            and all(block and block.step == 1 for block in blocks)
            and [0, *(block.stop for block in blocks)] == [*(block.start for block in blocks), size]
            and len({shard.rank for shard in shards}) == len(shards)
        ):
            return shards
    raise ValueError(f"the shards of table {table.name!r} do not cover it")


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


def _copy(file: TensorFile, name: str, saved: Shard, wanted: Shard, out: Array) -> None:
    """Fill what `out` has in common with a saved tensor."""
    rows, columns = _overlap(saved.rows, wanted.rows), _overlap(saved.columns, wanted.columns)
    file.require(name, out.dtype, (len(saved.rows), len(saved.columns))[: out.ndim])
    if out.ndim == 1 and len(saved.columns) < len(wanted.columns):
        raise ValueError(f"tensor {name!r} has a value for each row, but its table is cut by column")
    source, target = [(_within(columns, shard.columns),)[: out.ndim - 1] for shard in (saved, wanted)]
    for first, block in file.blocks(name, range(len(saved.rows))[_within(rows, saved.rows)]):
        first += saved.rows.start - wanted.rows.start
        copy_rows(block[:, *source], out[first : first + len(block), *target])


def _blank(table: Table, optimizer: Optimizer | None, shard: Shard, device: Device) -> Store:
    shape = len(shard.rows), len(shard.columns)
    state = fresh_state(table, optimizer, shape, device)
    return Store(
        table,
        device.rows(shape, dtype_named(table.dtype), zeroed=True, sparse=starts_at_zero(table)),
        optimizer,
        state,
    )


class Checkpoint:
    """A folder whose manifest has been read and checked. Use it within `retrying`."""

    def __init__(self, folder: FilePath, classes: Sequence[type[Optimizer]]) -> None:
        self._folder, path = folder, Path(folder, _MANIFEST)
        if not path.is_file():
            message = f"cannot load what is not a folder with a {_MANIFEST}"
            raise FileNotFoundError(errno.ENOENT, message, os.fspath(folder))
        with _naming(path):
            manifest = json.loads(path.read_bytes())
            if manifest.get("format") != _FORMAT:
                raise ValueError(f"its format is not {_FORMAT!r}")
            self._version, self.token = manifest["version"], manifest.get("token")
            if self._version not in range(1, _VERSION + 1):
                raise ValueError(
                    f"it has format version {self._version}, and this release reads up to "
                    f"version {_VERSION}; upgrade jagged-tbe"
                )
            if not re.fullmatch(_TOKEN, self.token):
                raise ValueError(f"the token {self.token!r} is malformed")
            self.about = restore(manifest, classes)
            records = list(zip(self.about.tables, manifest["tables"]))
            self.sharding: dict[str, Kind] = {table.name: record["sharding"] for table, record in records}
            if not set(self.sharding.values()) <= set(KINDS):
                raise ValueError(f"a table's sharding is none of {KINDS}")
            self._shards = {table.name: _checked_shards(table, record["shards"]) for table, record in records}
            named = {shard.rank for shards in self._shards.values() for shard in shards}
            ranks = manifest["ranks"] if self._version > 1 else max(named) + 1
            if min(named) < 0 or max(named) >= ranks:
                raise ValueError(f"a shard is on none of its {ranks} rank(s)")
            with self._minding_other_jobs():
                files = [_shard_path(folder, self.token, rank).stat() for rank in range(ranks)]
        self._ranks = ranks + len(_shards_present(folder, self.token, ranks))  # version 1 does not say
        # Holes in the files become pages that are never touched.
        self.occupied_bytes = sum(min(f.st_size, 512 * getattr(f, "st_blocks", f.st_size)) for f in files)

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

    def _open(self, rank: int, closing: contextlib.ExitStack) -> tuple[contextlib.ExitStack, TensorFile]:
        """A file, and the context in which errors are blamed on it."""
        own, path = contextlib.ExitStack(), _shard_path(self._folder, self.token, rank)
        closing.callback(own.close)
        return own, own.enter_context(open_tensors(path, _SHARD_FORMAT, _VERSION))

    def _check(self, file: TensorFile, rank: int, tensors: set[str]) -> None:
        owner = file.metadata.get("token"), file.metadata.get("rank"), file.version
        if owner != (self.token, str(rank), self._version):
            raise ValueError("it belongs to another save, or another rank")
        if stray := file.entries.keys() - tensors:
            raise ValueError(f"the tensors {listed(sorted(stray))} belong to no table of the manifest")

    def read(
        self, wanted: Mapping[str, Shard], device: Device, reader: int = 0, readers: int = 1
    ) -> dict[str, Store]:
        """Those parts of the tables. Each file is opened once, and some reader checks every one."""
        stores, tensors = {}, [set[str]() for _ in range(self._ranks)]
        copies: dict[int, list[tuple[str, Shard, Shard, Array]]] = {
            rank: [] for rank in range(reader, self._ranks, readers)
        }
        for table, optimizer in zip(self.about.tables, self.about.optimizers):
            part = wanted.get(table.name, Shard(reader, range(0), range(0)))
            store = stores[table.name] = _blank(table, optimizer, part, device)
            arrays = named_tensors(table.name, store.weights, store.state)
            for saved in self._shards[table.name]:
                tensors[saved.rank].update(arrays)
                if _overlap(saved.rows, part.rows) and _overlap(saved.columns, part.columns):
                    copies.setdefault(saved.rank, []).extend((n, saved, part, a) for n, a in arrays.items())
        with self._minding_other_jobs(), contextlib.ExitStack() as closing:
            # An open file outlives another job's save, however long the reading takes.
            early = {rank: self._open(rank, closing) for rank in list(copies)[:_OPEN_AT_ONCE]}
            for rank, of_rank in copies.items():
                context, file = early.get(rank) or self._open(rank, closing)
                with context:
                    self._check(file, rank, tensors[rank])
                    for copy in of_rank:
                        _copy(file, *copy)
        return stores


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
        tables, _, settings, step, lags = checkpoint.about
        if device is CPU:
            require_memory(checkpoint.occupied_bytes, f"loading {folder} into one process")
        whole = {t.name: Shard(0, range(t.num_embeddings), range(t.embedding_dim)) for t in tables}
        return Contents(
            device.call(checkpoint.read, whole, device),
            True,
            settings,
            step,
            {name: step - lag for name, lag in lags.items()},
        )

    return retrying(load)
