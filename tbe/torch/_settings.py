"""The settings of one of our optimizers, as the entries of a PyTorch parameter group."""

from __future__ import annotations

import copy
import numbers
import weakref

import numpy as np
from torch import Tensor

from optim import Optimizer
from optim._optimizer import settings_of

Group = dict[str, object]


def _plain(value: object) -> object:
    if isinstance(value, tuple | list):
        return tuple(map(_plain, value))
    return value.item() if isinstance(value, Tensor | np.generic) else value


def _entries(rule: Optimizer) -> Group:
    """The settings that a checkpoint can hold."""
    kinds = numbers.Real | str | tuple | list | None
    return {k: _plain(v) for k, v in settings_of(rule).items() if isinstance(v, kinds) and k != "params"}


def _assign(rule: Optimizer, entries: Group) -> None:
    for name, value in entries.items():
        Optimizer.__setattr__(rule, name, value)  # This checks it, and serves a frozen dataclass too.


class Link:
    """Keeps a rule and a parameter group alike. A setting may be changed on either."""

    # Several groups may drive one rule, and what one of them wrote is no news for the others.
    _last_writers: weakref.WeakValueDictionary[int, Link] = weakref.WeakValueDictionary()

    def __init__(self, rule: Optimizer) -> None:
        self.rule = rule
        self.agreed = _entries(rule)  # the settings when the two were last alike

    def _wanted(self, group: Group) -> Group:
        if "lr" in group and "lr" not in self.agreed:
            raise ValueError(f"{type(self.rule).__name__} has no number called lr for param_groups to set")
        return {name: _plain(group.get(name, value)) for name, value in self.agreed.items()}

    def check(self, group: Group) -> None:
        """Raise if the rule would refuse these settings."""
        _assign(copy.copy(self.rule), self._wanted(group))

    def agree(self, group: Group) -> None:
        """Copy each changed setting to the other side. If both sides have changed it, the group wins."""
        wanted = self._wanted(group)
        current = _entries(self.rule)
        written = self._last_writers.get(id(self.rule), self).agreed
        for name, value in current.items():
            rule_changed = value != written.get(name)
            group_changed = wanted.get(name) != self.agreed.get(name)
            if name not in group or (rule_changed and not group_changed):
                group[name] = wanted[name] = value
        _assign(self.rule, {name: value for name, value in wanted.items() if value != current.get(name)})
        self.agreed = wanted
        self._last_writers[id(self.rule)] = self
