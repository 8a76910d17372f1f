"""A collection's tables, optimizer state, step counts and encoders, to and from tensors."""

from __future__ import annotations

import dataclasses
import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from jagged import Encoder, Hasher, IdMap, Vocabulary
from jagged._ids.embedded import check_overwrite, overwrite, restore_encoder
from jagged._ids.id_map import ADMITTING
from jagged._storage.mapping import verify_source
from jagged.backend.caller import warn
from jagged.backend.devices import CPU, Device, device_of
from jagged.backend.dtypes import Array
from jagged.backend.runtime.signals import signals_held
from tbe._collections.base import Tables, takes_turns
from tbe._collections.copying import Copyable
from tbe._tables.encoders import require_fit
from tbe._tables.store import Contents
from tbe.torch._tensors import on_torch_stream, to_tensor

_COUNT = np.zeros((), np.int64)  # stands for a step count, where an array is expected


@dataclass
class Restore:
    """What to write into a collection. It has all been checked."""

    copies: list[tuple[Array, Tensor | None]] = field(default_factory=list)  # a source of None means zeros
    steps_by_table: dict[str, int] = field(default_factory=dict)
    step: int | None = None
    seed: int | None = None
    encoders: Mapping[Encoder, Encoder] = field(default_factory=dict)  # what each live one is to become

    def write(self, bags: Tables) -> None:
        for store in bags._contents.stores.values():
            if store.encoder in self.encoders:  # Its rows are about to be replaced, so none need a reset.
                bags._note_clock(store)
        with on_torch_stream(bags._device):
            bags._device.call(_write, bags, self)


@takes_turns
def _write(bags: Tables, restore: Restore) -> None:
    contents = bags._contents
    copies = [(to_tensor(array), source) for array, source in restore.copies]
    with ADMITTING, signals_held():
        for target, source in copies:
            if source is None:
                target.zero_()
            else:
                target.copy_(source.detach())
        _write_encoders(bags, restore.encoders)
        contents.steps_by_table.update(restore.steps_by_table)
        if restore.step is not None:
            contents.step = restore.step
        trained = [name for name, store in contents.stores.items() if store.optimizer is not None]
        contents.step = max([contents.step, *(contents.steps_by_table[name] for name in trained)])
        if restore.seed is not None:
            contents.settings = dataclasses.replace(contents.settings, seed=restore.seed)
        bags._plans = {}


def _write_encoders(bags: Tables, encoders: Mapping[Encoder, Encoder]) -> None:
    for name, store in list(bags._contents.stores.items()):
        live = store.encoder
        # Another module that shares the encoder may have overwritten it already, so ask the store.
        if live is not None and live in encoders and encoders[live]._token != store.encoder_token:
            # Ids get other rows, so earlier batches and their gradients are stale.
            retired = store.with_encoder(encoders[live], renumbered=True)
            bags._replace_store(dataclasses.replace(retired, encoder=live))
            bags._forget_gradients(name, np.arange(len(store.weights)))
    for live, restored in encoders.items():
        overwrite(live, restored)
    for store in bags._contents.stores.values():
        if store.encoder in encoders:
            bags._note_clock(store)


def move_in_place(bags: Copyable, device: Device) -> None:
    """Move the tables as `Module.to` moves parameters: whoever holds the collection sees them there."""
    with on_torch_stream(bags._device), on_torch_stream(device):
        moved = bags._copy(device)
    moved._watcher = bags._watcher
    bags._device.hold(bags._contents)  # A GPU may still be working on the old tables.
    vars(bags).update(vars(moved))
    if watcher := bags._watcher():
        watcher.follow()


# An encoder travels as the bytes of an .npz file, since safetensors and `weights_only` take only tensors.


def _encoder_as_tensor(encoder: Encoder) -> Tensor:
    description, arrays = encoder._describe()
    description["class"] = next(c.__name__ for c in (Vocabulary, Hasher, IdMap) if isinstance(encoder, c))
    description["has_slots"] = False  # The hash index is built again.
    arrays.pop("slots", None)
    file = io.BytesIO()
    np.savez(file, description=json.dumps(description), **arrays)  # type: ignore[arg-type]
    return torch.from_numpy(np.frombuffer(file.getbuffer(), np.uint8))


def _encoder_from_tensor(tensor: object) -> Encoder:
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.uint8 or tensor.is_meta:
        raise ValueError("it must be the uint8 tensor that state_dict() gave")
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(tensor.cpu().numpy().tobytes())) as file:
            return restore_encoder(json.loads(str(file["description"])), file.__getitem__)
    except (zipfile.BadZipFile, KeyError, EOFError, NotImplementedError) as error:
        raise ValueError(f"it is damaged ({error})") from None


def saved(bags: Tables, paths: Mapping[str, str], with_tables: bool) -> dict[str, Tensor]:
    """The entries of `state_dict()`. `paths` says how the keys of each table's rows and encoder begin."""

    def read(contents: Contents) -> dict[str, Tensor]:
        entries = {}
        for name, store in contents.stores.items():
            verify_source(store.weights)
            if store.encoder is not None:
                entries[f"{paths[name]}.encoder"] = _encoder_as_tensor(store.encoder)
            if with_tables:
                entries[f"{paths[name]}.weight"] = to_tensor(store.weights)
                for key, array in store.state.items():
                    entries[f"{name}.state.{key}"] = to_tensor(array)
                if store.optimizer is not None and contents.steps_by_table[name] != contents.step:
                    entries[f"{name}.step"] = torch.tensor(contents.steps_by_table[name])
        if with_tables:
            entries["step"] = torch.tensor(contents.step)
        return entries

    with on_torch_stream(bags._device):
        return bags._read(read)


def misfit(key: str, value: object, target: Array) -> str | None:
    """Why `value` cannot be loaded into `target`, if it cannot."""
    if not isinstance(value, Tensor):
        return f"{key} must be a tensor, got {type(value).__name__}"
    if value.is_meta or value.layout != torch.strided:
        return f"{key} must be a dense tensor that holds data"
    if value.shape != target.shape:
        return f"size mismatch for {key}: the checkpoint has {tuple(value.shape)}, the module {target.shape}"
    if value.is_floating_point() == (target.dtype.kind in "iu") or value.is_complex():
        return f"dtype mismatch for {key}: the checkpoint has {value.dtype}, the module {target.dtype}"
    if device_of(target) is CPU and not target.flags.writeable:
        return f"{key} is read-only; load its collection with mmap_mode='c' or None"
    if target is _COUNT and not 0 <= int(value) < 2**62:
        return f"{key} must be a count, got {int(value)}"
    return None


def load(
    bags: Tables, entries: dict[str, object], prefix: str, paths: Mapping[str, str], errors: list[str]
) -> list[str]:
    """Take the collection's keys out of `entries`, and load them if all fit. Returns the missing keys."""
    stores = bags._contents.stores
    step_key = f"{prefix}step"
    state_keys = {name: [f"{prefix}{name}.state.{key}" for key in stores[name].state] for name in stores}
    targets: dict[str, Array] = {}
    for name, store in stores.items():
        targets[f"{paths[name]}.weight"] = store.weights
        targets.update(zip(state_keys[name], store.state.values()))
    targets[step_key] = _COUNT
    missing = [key for key in targets if key not in entries]
    targets |= {f"{prefix}{name}.step": _COUNT for name in stores}
    given: dict[str, Tensor] = {key: entries.pop(key) for key in targets if key in entries}
    problems = [text for key, value in given.items() if (text := misfit(key, value, targets[key]))]
    encoders = _checked_encoders(bags, entries, paths, problems)

    # A rule's count goes with its state: bias correction for 5,000 steps is wrong for fresh moments.
    steps_by_table = {}
    for name, keys in state_keys.items():
        found = [key for key in keys if key in given]
        count = given.get(f"{prefix}{name}.step", given.get(step_key))
        if found and found != keys:
            problems.append(
                f"{found} is only part of the optimizer state {keys} of table {name!r}; to start its "
                "optimizer afresh, delete those keys from the checkpoint"
            )
        elif found == keys and count is not None and not problems:
            steps_by_table[name] = int(count)
    if problems:
        errors += problems
        return missing

    for name, store in stores.items():
        if store.encoder is None or store.encoder in encoders:
            continue
        if f"{paths[name]}.weight" in missing or _knows_no_ids(store.encoder):
            missing.append(f"{paths[name]}.encoder")
        else:
            warn(
                f"the checkpoint has no encoder for table {name!r}, so its rows are right only if they were "
                f"trained with the ids of this {type(store.encoder).__name__}; state_dict() now saves both",
                UserWarning,
            )
    if given or encoders:
        copies = [(targets[key], value) for key, value in given.items() if targets[key] is not _COUNT]
        step = int(given[step_key]) if step_key in given else None
        Restore(copies, steps_by_table, step, encoders=encoders).write(bags)
    return missing


def _knows_no_ids(encoder: Encoder) -> bool:
    if isinstance(encoder, IdMap):
        return encoder.num_ids == 0
    return isinstance(encoder, Vocabulary) and len(encoder) == 1


def _checked_encoders(
    bags: Tables, entries: dict[str, object], paths: Mapping[str, str], problems: list[str]
) -> dict[Encoder, Encoder]:
    """Take the encoders out of `entries`, and return what each of the collection's is to become."""
    restored: dict[Encoder, Encoder] = {}
    sources: dict[Encoder, Tensor] = {}
    for name, store in bags._contents.stores.items():
        key = f"{paths[name]}.encoder"
        live = store.encoder
        if live is None or key not in entries:
            continue
        tensor = entries.pop(key)
        try:
            if live not in restored:
                restored[live] = _encoder_from_tensor(tensor)
                sources[live] = tensor
                check_overwrite(live, restored[live])
            elif not isinstance(tensor, Tensor) or not tensor.equal(sources[live]):
                raise ValueError("the table shares an encoder here, but had its own; give it its own again")
            require_fit(store.table, restored[live])
        except ValueError as error:
            problems.append(f"cannot load {key}: {error}")
    return restored
