"""Tables, their optimizer state and their step counts, to and from tensors."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from jagged.backend.caller import warn
from jagged.backend.devices import CPU, device_of
from jagged.backend.dtypes import Array
from jagged.backend.runtime.signals import signals_held
from tbe._collections.base import Tables, takes_turns
from tbe.torch._tensors import on_torch_stream, to_tensor

Copies = Sequence[tuple[Array, Tensor | None]]  # a target and its source; None for zeros

_COUNT = np.zeros((), np.int64)


def misfit(key: str, value: object, target: Array = _COUNT) -> str | None:
    """Why `value` cannot be loaded into `target`, by default a step count, if it cannot."""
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


def restore(
    engine: Tables, copies: Copies, step: int | None, taken: Mapping[str, int], seed: int | None = None
) -> None:
    """All or nothing. `taken` is how many steps a table's rule has taken; other tables keep their count."""

    @takes_turns
    def write(bags: Tables) -> None:
        contents = bags._contents
        targets = [to_tensor(array) for array, _ in copies]
        with signals_held():
            for target, (_, source) in zip(targets, copies):
                target.zero_() if source is None else target.copy_(source.detach())
            contents.steps_by_table.update(taken)
            counts = [
                n
                for name, n in contents.steps_by_table.items()
                if contents.stores[name].optimizer is not None
            ]
            contents.step = max([contents.step if step is None else step, *counts])
            if seed is not None:
                contents.settings = dataclasses.replace(contents.settings, seed=seed)
            bags._plans = {}

    with on_torch_stream(engine._device):
        engine._device.call(write, engine)


def fused_state(engine: Tables) -> dict[str, Tensor]:
    """A table has a `step` of its own only if its rule has taken fewer than the collection."""
    now, entries = engine._contents, {}
    with on_torch_stream(engine._device):
        for name, store in now.stores.items():
            entries[f"{name}.weight"] = to_tensor(store.weights)
            entries.update({f"{name}.state.{key}": to_tensor(array) for key, array in store.state.items()})
            if store.optimizer is not None and now.steps_by_table[name] != now.step:
                entries[f"{name}.step"] = torch.tensor(now.steps_by_table[name])
    return {**entries, "step": torch.tensor(now.step)}


def load_state(engine: Tables, entries: dict[str, object], prefix: str, errors: list[str]) -> list[str]:
    """Take the keys of `fused_state` out of `entries`, and load them if all fit. Returns those missing."""
    stores, step_key = engine._contents.stores, f"{prefix}step"
    targets: dict[str, Array] = {}
    for name, store in stores.items():
        targets[f"{prefix}{name}.weight"] = store.weights
        targets.update({f"{prefix}{name}.state.{key}": array for key, array in store.state.items()})
    targets[step_key] = _COUNT
    missing = [key for key in targets if key not in entries]
    targets = {f"{prefix}{name}.step": _COUNT for name in stores} | targets
    given: dict[str, Tensor] = {key: entries.pop(key) for key in targets if key in entries}
    problems = [text for key, value in given.items() if (text := misfit(key, value, targets[key]))]
    errors += problems
    if problems or not given:
        return missing

    # A rule's count goes with its state: bias correction for 5,000 steps is wrong for fresh moments.
    taken = {}
    for name, store in stores.items():
        keys = [f"{prefix}{name}.state.{key}" for key in store.state]
        found = [key for key in keys if key in given]
        if found == keys:
            if (count := given.get(f"{prefix}{name}.step", given.get(step_key))) is not None:
                taken[name] = int(count)
        elif found:
            warn(
                f"{found} is only part of the optimizer state of table {name!r}, and is not loaded",
                UserWarning,
            )
            given = {key: value for key, value in given.items() if key not in found}
    copies = [(targets[key], value) for key, value in given.items() if targets[key] is not _COUNT]
    restore(engine, copies, int(given[step_key]) if step_key in given else None, taken)
    return missing
