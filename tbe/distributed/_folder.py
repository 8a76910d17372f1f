"""A sharded checkpoint: a folder with a file for each rank, and a manifest. Nothing here needs MPI.

Every save gives its files new names, so the old manifest stays true until the new one replaces it.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jagged._storage.files import replacing
from jagged._storage.tensor_file import FilePath, TensorFile, open_tensors, write_tensors
from jagged.backend.devices import CPU, Device
from jagged.backend.dtypes import Array, dtype_named
from jagged.backend.runtime.memory import require_memory
from optim import Optimizer
from optim.internal import zero_state
from tbe._checkpoint import description
from tbe._checkpoint.description import Description, named_tensors
from tbe._tables.store import Contents, Settings, Store
from tbe.distributed._planner import Entry, Shard, ShardingPlan, requested_kinds

_MANIFEST = "manifest.json"
_FORMAT, _SHARD_FORMAT, _VERSION = "jagged-tbe sharded collection", "jagged-tbe shard", 1
_TOKEN = "[0-9a-f]{16}"
_OUR_FILES = re.compile(
    rf"shard-{_TOKEN}-\d+\.safetensors|\.(shard-{_TOKEN}-|manifest\.json\.).*{_TOKEN}\.tmp"
)


def shard_path(folder: FilePath, token: str, rank: int) -> Path:
    return Path(folder, f"shard-{token}-{rank}.safetensors")


def describe(
    entries: Sequence[Entry], settings: Settings, step: int, requested: dict[str, str], plan: ShardingPlan
) -> dict[str, Any]:
    """The manifest, but for the token that names the files."""
    tables, optimizers = zip(*entries)
    about = description.describe(Description(tables, optimizers, settings, step, {}))
    for table, record in zip(tables, about["tables"]):
        record["sharding"] = requested[table.name]
        record["shards"] = [
            {"rank": rank, "rows": [rows.start, rows.stop], "columns": [columns.start, columns.stop]}
            for rank, rows, columns in plan.shards[table.name]
        ]
    return {"format": _FORMAT, "version": _VERSION, **about}


def make_folder(folder: FilePath) -> None:
    """Create it if need be. Another program's manifest is never replaced."""
    Path(folder).mkdir(exist_ok=True)
    try:
        manifest = json.loads(Path(folder, _MANIFEST).read_bytes())
    except FileNotFoundError:
        return
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        raise FileExistsError(f"cannot save to {folder}: its {_MANIFEST} is not that of a sharded checkpoint")


def write_shards(folder: FilePath, token: str, rank: int, stores: Sequence[Store]) -> None:
    tensors: dict[str, Array] = {}
    for store in stores:
        tensors |= named_tensors(store.table.name, store.weights, store.state)
    metadata = {"format": _SHARD_FORMAT, "version": str(_VERSION), "token": token, "rank": str(rank)}
    write_tensors(shard_path(folder, token, rank), tensors, metadata)


def commit(folder: FilePath, token: str, ranks: int, manifest: dict[str, Any]) -> None:
    """Make these shards the checkpoint, then remove those of earlier and of interrupted saves."""
    present = {path.name for path in Path(folder).iterdir()}
    current = [shard_path(folder, token, rank).name for rank in range(ranks)]
    for rank, name in enumerate(current):
        if name not in present:
            raise FileNotFoundError(
                f"cannot save to {folder}: rank {rank}'s shard is not there; all ranks need one shared folder"
            )
    with replacing(Path(folder, _MANIFEST)) as file:
        file.write(json.dumps({**manifest, "token": token}, indent=1).encode())
    for name in filter(_OUR_FILES.fullmatch, present - set(current)):
        with contextlib.suppress(OSError):
            Path(folder, name).unlink()


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except (TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"cannot load {path}: it is malformed ({error!r})") from error


def _checked_shards(entry: Entry, records: list[dict[str, Any]]) -> list[Shard]:
    """They must cover the table once, or rows would silently load as zeros."""
    shards = [Shard(int(r["rank"]), range(*r["rows"]), range(*r["columns"])) for r in records]
    for cut, uncut in ((0, 1), (1, 0)):
        blocks = [shard[1:][cut] for shard in shards]
        starts, stops = [block.start for block in blocks], [block.stop for block in blocks]
        if (
            all(shard[1:][uncut] == entry.whole[uncut] for shard in shards)
            and all(block and block.step == 1 for block in blocks)
            and [0, *stops] == [*starts, entry.whole[cut].stop]
            and len({shard.rank for shard in shards}) == len(shards)
        ):
            return shards
    raise ValueError(f"the shards of table {entry.table.name!r} do not cover it")


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _within(part: range, whole: range) -> slice:
    return slice(part.start - whole.start, part.stop - whole.start)


def _copy(file: TensorFile, name: str, saved: Shard, wanted: Shard, out: Array, device: Device) -> None:
    """Fill what `out` has in common with a saved tensor. Rows of zeros stay untouched."""
    rows, columns = _overlap(saved.rows, wanted.rows), _overlap(saved.columns, wanted.columns)
    file.require(name, out.dtype, (len(saved.rows), len(saved.columns))[: out.ndim])
    if out.ndim == 1 and len(saved.columns) < len(wanted.columns):
        raise ValueError(f"tensor {name!r} has a value for each row, but its table is cut by column")
    source, target = [(_within(columns, shard.columns),)[: out.ndim - 1] for shard in (saved, wanted)]
    for first, block in file.blocks(name, range(len(saved.rows))[_within(rows, saved.rows)]):
        block, first = np.ascontiguousarray(block[:, *source]), first + saved.rows.start - wanted.rows.start
        filled = np.flatnonzero(block.reshape(len(block), -1).view(np.uint8).any(axis=1))
        if device is not CPU or len(filled) == len(block):
            out[first : first + len(block), *target] = device.put(block)
        else:
            out[first + filled, *target] = block[filled]


class Checkpoint:
    """A folder whose manifest has been read and checked."""

    def __init__(self, folder: FilePath, classes: Sequence[type[Optimizer]]) -> None:
        self.folder, path = folder, Path(folder, _MANIFEST)
        if not path.is_file():
            raise FileNotFoundError(f"cannot load {folder}: it is not a folder with a {_MANIFEST}")
        with _naming(path):
            manifest = json.loads(path.read_bytes())
            if manifest.get("format") != _FORMAT:
                raise ValueError(f"its format is not {_FORMAT!r}")
            if manifest["version"] not in range(1, _VERSION + 1):
                raise ValueError(
                    f"it has format version {manifest['version']}, and this release reads up to "
                    f"version {_VERSION}; upgrade jagged-tbe"
                )
            self.token, records = manifest["token"], manifest["tables"]
            if not re.fullmatch(_TOKEN, self.token):
                raise ValueError(f"the token {self.token!r} is malformed")
            tables, optimizers, self.settings, self.step, _ = description.restore(manifest, classes)
            self.entries = list(map(Entry, tables, optimizers))
            self.sharding = requested_kinds(self.entries, {r["name"]: r["sharding"] for r in records})
            self._shards = {r["name"]: _checked_shards(e, r["shards"]) for e, r in zip(self.entries, records)}
        ranks = {shard.rank for shards in self._shards.values() for shard in shards}
        files = [shard_path(folder, self.token, rank).stat() for rank in sorted(ranks)]
        # Holes in the files become pages that are never touched.
        self.occupied_bytes = sum(min(f.st_size, 512 * getattr(f, "st_blocks", f.st_size)) for f in files)

    def read(self, entry: Entry, wanted: Shard, device: Device) -> tuple[Array, dict[str, Array]]:
        """The weights and state of that part of a table, from whichever files hold some of it."""
        (table, optimizer), shape = entry, (len(wanted.rows), len(wanted.columns))
        weights = device.rows(shape, dtype_named(table.dtype), zeroed=True)
        state = zero_state({} if optimizer is None else optimizer.state, shape, device)
        tensors = named_tensors(table.name, weights, state)
        for saved in self._shards[table.name]:
            if _overlap(saved.rows, wanted.rows) and _overlap(saved.columns, wanted.columns):
                with open_tensors(
                    shard_path(self.folder, self.token, saved.rank), _SHARD_FORMAT, _VERSION
                ) as file:
                    if (file.metadata.get("token"), file.metadata.get("rank")) != (
                        self.token,
                        str(saved.rank),
                    ):
                        raise ValueError("it belongs to another save, or another rank")
                    for name, out in tensors.items():
                        _copy(file, name, saved, wanted, out, device)
        return weights, state


def load_whole(folder: FilePath, device: Device, classes: Sequence[type[Optimizer]]) -> Contents:
    """What `tbe.load` makes of a folder."""
    checkpoint, stores = Checkpoint(folder, classes), []
    if device is CPU:
        require_memory(checkpoint.occupied_bytes, f"loading {folder} into one process")
    for entry in checkpoint.entries:
        weights, state = checkpoint.read(entry, Shard(0, *entry.whole), device)
        stores.append(Store(entry.table, weights, entry.optimizer, state))
    return Contents(stores, True, checkpoint.settings, checkpoint.step)
