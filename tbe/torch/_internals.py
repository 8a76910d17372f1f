"""All that the bridge uses of PyTorch beyond its public interface."""

import gc
import itertools
import sys
from collections.abc import Callable, Iterator
from types import FrameType

import torch
from torch import Tensor
from torch._dynamo import trace_rules

_FRAMES = 40  # between a walk over modules and the method that began it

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


def _frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _losses() -> list[Tensor]:
    """What `backward` was called on. On a GPU that call is waiting in another thread."""
    for top in (sys._getframe(), *sys._current_frames().values()):
        calls = [f for f in _frames_from(top) if f.f_code.co_name == "_engine_run_backward"]
        if calls:
            return [
                loss for f in calls for loss in f.f_locals.get("t_outputs", ()) if isinstance(loss, Tensor)
            ]
    return []


def survey_backward_pass() -> tuple[list[Tensor], bool]:
    """The parameters that the pass in progress reaches, and whether a `GradScaler` scaled its loss."""
    nodes = [loss.grad_fn for loss in _losses() if loss.grad_fn is not None]
    # A scaler leaves no mark but a product at the root, so look for one that has been used.
    scaled = any(node.name() == "MulBackward0" for node in nodes) and any(
        issubclass(type(thing), torch.amp.GradScaler) and getattr(thing, "_scale", None) is not None
        for thing in gc.get_referrers(*_with_subclasses(torch.amp.GradScaler))
    )
    seen = {None, *nodes}
    for node in nodes:  # which grows
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    leaves = [getattr(node, "variable", None) for node in nodes]
    return [leaf for leaf in leaves if isinstance(leaf, torch.nn.Parameter)], scaled


def _with_subclasses(cls: type) -> list[type]:
    children: list[type] = cls.__subclasses__()
    return [cls, *(found for child in children for found in _with_subclasses(child))]


def version(tensor: Tensor) -> int:
    """It rises with every change in place."""
    return tensor._version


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
    """The one whose forward pass is in progress, if any."""
    return torch.nn.parallel.DistributedDataParallel._active_ddp_module


def walking_tool() -> str | None:
    """The PyTorch call that is walking over modules to change their parameters, if it is one we know."""
    for frame in itertools.islice(_frames_from(sys._getframe()), _FRAMES):
        if frame.f_code is torch.nn.Module.requires_grad_.__code__ and not frame.f_locals["requires_grad"]:
            return "requires_grad_(False)"
        if frame.f_code.co_qualname == "AveragedModel.update_parameters":
            return "AveragedModel"
    return None


def own_weight(module: torch.nn.Module) -> Tensor | None:
    """None if a parametrization has taken the weight's place."""
    return module._parameters.get("weight")


def weight_in_use(module: torch.nn.Module) -> Tensor:
    """What a call of the module would use. Pruning computes it anew in a hook."""
    if (weight := own_weight(module)) is not None:
        return weight
    for hook in module._forward_pre_hooks.values():
        hook(module, ())
    return module.weight


Convert = Callable[[Tensor], Tensor]


class Module(torch.nn.Module):
    """A module with a say in `state_dict()`, `load_state_dict()` and `to()`."""

    def _saved(self) -> dict[str, Tensor]:
        """What `state_dict()` holds beside parameters and buffers."""
        raise NotImplementedError

    def _load(self, entries: dict[str, object], prefix: str, missing: list[str], errors: list[str]) -> None:
        """Take those entries out, and leave the rest to PyTorch."""
        raise NotImplementedError

    def _kept_from(self, convert: Convert) -> list[torch.nn.Module]:
        """The children that a conversion must leave alone."""
        raise NotImplementedError

    def _follow(self) -> None:
        """The parameters may have moved, as under `share_memory()`."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # a subclass may have parameters
        destination.update({prefix + key: tensor for key, tensor in self._saved().items()})

    def _load_from_state_dict(
        self, state_dict: dict[str, object], prefix: str, local_metadata: dict[str, object], strict: bool,
        missing_keys: list[str], unexpected_keys: list[str], error_msgs: list[str],
    ) -> None:  # fmt: skip
        unknown: list[str] = []
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unknown, error_msgs
        )
        self._load(state_dict, prefix, missing_keys, error_msgs)  # a copy, from which children get theirs
        unexpected_keys += [key for key in unknown if key in state_dict]

    def _apply(self, fn: Convert, recurse: bool = True) -> "Module":
        kept = self._kept_from(fn)
        for child in self.children() if recurse else ():
            if child not in kept:
                child._apply(fn)
        super()._apply(fn, recurse=False)
        self._follow()
        return self
