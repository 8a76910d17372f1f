"""Noticing that one of PyTorch's tools passes a fused module's tables by."""

import functools
import weakref

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from jagged.backend.caller import warn
from tbe._collections.trainable import Trainable
from tbe.torch._internals import survey_backward_pass, version

_SURVEYS = 3  # backward passes whose graph is searched; later ones are taken to be alike
_WITNESSES = 4  # dense parameters whose gradients are watched

_waiting: "weakref.WeakValueDictionary[int, BypassWatch]" = weakref.WeakValueDictionary()


class BypassWatch:
    """Compares what happens to a model's dense parameters with what happens to its tables. Warns once."""

    def __init__(self) -> None:
        self._warned, self._surveys, self._passes = False, 0, 0
        # By id, and held strongly: PyTorch cannot swap a parameter that has a weak reference.
        self._dense: set[int] = set()
        self._witnesses: list[Tensor] = []
        self._versions: list[tuple[int, int] | None] = []  # of their gradients, after the last pass
        self._table_rates: list[object] = []
        self._last_rates: dict[int, tuple[list[float], list[object]]] = {}  # at each optimizer's last step

    def report(self, what: str) -> None:
        if not self._warned:
            self._warned = True
            warn(
                f"{what}. The tables of a fused module are not parameters, and step inside backward(); "
                "make the module with fused=False, and step it with tbe.torch.TableOptimizer",
                UserWarning,
            )

    def _gradient_versions(self) -> list[tuple[int, int] | None]:
        grads = [witness.grad for witness in self._witnesses]
        return [None if grad is None else (id(grad), version(grad)) for grad in grads]

    def during_pass(self) -> None:
        if self._surveys < _SURVEYS and not self._warned:
            self._surveys += 1
            dense, scaled = survey_backward_pass()
            self._dense.update(map(id, dense))
            self._witnesses = dense[:_WITNESSES] or self._witnesses
            if scaled:
                self.report(
                    "GradScaler does not unscale the tables' gradients, so their steps are far too large"
                )

    def after_pass(self, bags: Trainable) -> None:
        if self._witnesses and not self._warned:
            _watch_optimizers()
            self._passes += 1
            self._versions = self._gradient_versions()
            self._table_rates = [getattr(s.optimizer, "lr", None) for s in bags._contents.stores.values()]
            _waiting[id(self)] = self

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        groups = optimizer.param_groups
        if not any(id(parameter) in self._dense for group in groups for parameter in group["params"]):
            return
        _waiting.pop(id(self), None)
        passes, self._passes = self._passes, 0
        rates = [float(group.get("lr") or 0) for group in groups], self._table_rates
        before, self._last_rates[id(optimizer)] = self._last_rates.get(id(optimizer), rates), rates
        if passes > 1:
            self.report(f"gradients were accumulated over {passes} passes, but the tables stepped in each")
        elif any(a and b and a != b for a, b in zip(self._versions, self._gradient_versions())):
            self.report("gradients were clipped or unscaled after backward(), but not those of the tables")
        elif rates[0] != before[0] and rates[1] == before[1]:
            self.report("a scheduler changed the learning rate, but not that of the tables")


def _before_any_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling():
        for reference in _waiting.valuerefs():
            if (watch := reference()) is not None:
                watch.before_step(optimizer)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_any_step)
