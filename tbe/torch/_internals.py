"""All that the bridge uses of PyTorch beyond its public interface."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch._dynamo import trace_rules

Convert = Callable[[Tensor], Tensor]

# `torch.compile` would trace into a call such as `batch["history"]`, and fail on its NumPy.
trace_rules.add("jagged")
trace_rules.add("tbe")


# Autograd


def backward_pass() -> int | None:
    """A number for the backward pass in progress, if there is one."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def inside_autograd_node() -> bool:
    """At the end of a backward pass, this says whether a node of another pass had started it."""
    return torch._C._current_autograd_node() is not None


def repoint(parameter: Tensor, memory: Tensor) -> None:
    """Put other memory, of any shape, behind the same parameter."""
    if parameter.shape != memory.shape:
        # While an old graph lives, autograd remembers the old shape, unless the dtype changes.
        parameter.data = torch.empty(0, dtype=torch.float64)
    parameter.data = memory


# Sparse tensors


def rows_and_values(gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Views of a sparse gradient, in which rows may repeat."""
    return gradient._indices()[0], gradient._values()


def mark_coalesced(gradient: Tensor) -> Tensor:
    return gradient._coalesced_(True)


# Modules


def data_parallel() -> torch.nn.parallel.DistributedDataParallel | None:
    """The wrapper whose forward pass is in progress, if there is one."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def own_weight(module: torch.nn.Module) -> Tensor | None:
    """The module's parameter, or None if a parametrization has taken its place."""
    return module._parameters.get("weight")


def weight_in_use(module: torch.nn.Module) -> Tensor:
    """The weight that a call of the module would use. Pruning computes it anew in a hook."""
    if (weight := own_weight(module)) is not None:
        return weight
    for hook in module._forward_pre_hooks.values():
        hook(module, ())
    return module.weight


def module_dict(modules: dict[str, torch.nn.Module]) -> torch.nn.ModuleDict:
    """A `ModuleDict` that also takes the names of its own methods, such as "items"."""
    result = torch.nn.ModuleDict()
    result._modules.update(modules)
    return result


class Module(torch.nn.Module):
    """A module with a say in `state_dict()`, `load_state_dict()` and `to()`."""

    def _saved(self) -> dict[str, Tensor]:
        """Return what `state_dict()` holds beside parameters and buffers."""
        raise NotImplementedError

    def _load(self, entries: dict[str, object], prefix: str, missing: list[str], errors: list[str]) -> None:
        """Take those entries out, and leave the rest to PyTorch."""
        raise NotImplementedError

    def _convert(self, convert: Convert) -> None:
        """Do to the tables what `convert` does to a tensor, or refuse."""
        raise NotImplementedError

    def _follow(self) -> None:
        """Point the tables at the parameters' memory, which `share_memory()` moves."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # A subclass may have parameters.
        destination.update({prefix + key: tensor for key, tensor in self._saved().items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, object],
        prefix: str,
        local_metadata: dict[str, object],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        unknown: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unknown, error_msgs
        )
        # `state_dict` is PyTorch's copy, from which the children get their entries afterwards.
        self._load(state_dict, prefix, missing_keys, error_msgs)
        unexpected_keys += [key for key in unknown if key in state_dict]

    def _apply(self, fn: Convert, recurse: bool = True) -> Module:
        self._convert(fn)
        super()._apply(fn, recurse)
        self._follow()
        return self
