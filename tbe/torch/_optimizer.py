"""The collections' own rules, behind the interface of `torch.optim`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagged.backend.dtypes import Array
from jagged.pickling import PickledByName
from optim import SparseGradient
from tbe._calls.gradient import require_finite
from tbe._tables.store import Store
from tbe.torch._gradients import to_gradient
from tbe.torch._modules import tables_in
from tbe.torch._parameters import TableParameters
from tbe.torch._settings import Group, Link
from tbe.torch._state import Restore, misfit
from tbe.torch._tensors import on_torch_stream, to_tensor

State = Mapping[str, Any]  # of one parameter: tensors, and the counts below
# The steps of the table's rule; and for stochastic rounding and fresh rows, the collection's two numbers.
_COUNTS = ("step", "collection_step", "seed")


class _Table(NamedTuple):
    """A table that has a rule, and what `state` was last given for it."""

    owner: TableParameters
    store: Store
    shown: dict[str, object]

    @property
    def arrays(self) -> dict[str, Array]:
        return {f"state_{key}" if key in _COUNTS else key: array for key, array in self.store.state.items()}

    def check(self, state: State) -> None:
        """Raise if `state` cannot be loaded. An empty state is a fresh one, as in PyTorch's optimizers."""
        name = self.store.table.name
        arrays = self.arrays
        if state and state.keys() - _COUNTS != arrays.keys():
            raise ValueError(
                f"{type(self.store.optimizer).__name__} keeps {list(arrays)} for table {name!r}, "
                f"but the state given has {[key for key in state if key not in _COUNTS]}"
            )
        for key, value in state.items():
            label = f"state {key!r} of table {name!r}"
            if key in arrays and (problem := misfit(label, value, arrays[key])):
                raise ValueError(problem)
            if key in ("step", "collection_step") and not 0 <= int(value) < 2**62:
                raise ValueError(f"{label} must be a count, got {value}")


class TableOptimizer(PickledByName, torch.optim.Optimizer):
    """Steps the tables of the unfused modules in `model`, each by its collection's own rule.

    There is a parameter group for each optimizer object of the collections. Its entries, `lr` among
    them, are that optimizer's settings. `state` holds live views of the collections' optimizer state.

    `dense` is an optimizer of `dense_parameters(model)`. With it, this is one optimizer for the whole
    model: its groups follow those of the tables, and `step`, `zero_grad` and `state_dict` cover both.
    """

    def __init__(self, model: torch.nn.Module, *, dense: torch.optim.Optimizer | None = None) -> None:
        owners = tables_in(model)
        if dense is not None:
            _check_dense(dense, owners)
        self._start(owners, dense)
        groups = self._regrouped([])
        if not groups:
            raise ValueError("the model has no tables to train; make its modules with fused=False")
        groups += self._dense_groups
        settings = self._links[0].agreed
        super().__init__(groups, {k: v for k, v in settings.items() if all(k in group for group in groups)})
        self._show()
        self._listen()

    def _start(self, owners: list[TableParameters], dense: torch.optim.Optimizer | None) -> None:
        for owner in owners:
            owner.follow()
        self._owners = owners
        self._dense = dense
        self._constructing = True
        self._links: list[Link] = []  # one for each group of tables
        self._tables: dict[Tensor, _Table] = {}
        self._dense_shown: dict[Tensor, State] = {}  # what `state` was last given for the dense parameters

    def _listen(self) -> None:
        """End the construction, and from now on hear of changes to the collections and to `dense`."""
        self._constructing = False
        for owner in self._owners:
            owner.optimizers.add(self)
        if self._dense is not None:  # Loading gives it new groups and a new state.
            self._dense.register_load_state_dict_post_hook(lambda _: self._show_dense())

    @property
    def _dense_groups(self) -> list[Group]:
        return [] if self._dense is None else self._dense.param_groups

    def add_param_group(self, param_group: Group) -> None:
        """Add a group to the `dense` optimizer."""
        if self._constructing:  # PyTorch's constructor adds the first groups this way.
            self.param_groups.append(param_group)
        elif self._dense is None:
            raise TypeError(
                "a TableOptimizer steps only tables; give others to another optimizer, as `dense`"
            )
        else:
            self._dense.add_param_group(param_group)
            try:
                _check_dense(self._dense, self._owners)
            except ValueError:
                self._dense.param_groups.pop()
                raise
            self._take_edits()

    # Keeping `param_groups` and `state` in line with the collections

    def _trained(self) -> list[tuple[TableParameters, Store, Tensor]]:
        return [
            (owner, store, parameter)
            for owner in self._owners
            for name, parameter in owner.parameters().items()
            if (store := owner.bags._contents.stores[name]).optimizer is not None
        ]

    def _regrouped(self, old: list[Group]) -> list[Group]:
        """The tables' groups, in the order that a new optimizer would have, so that it can load these."""
        known = {id(link.rule): (link, group) for link, group in zip(self._links, old)}
        links: dict[int, Link] = {}
        groups: dict[int, Any] = {}
        for _, store, parameter in self._trained():
            rule = store.optimizer
            assert rule is not None
            if id(rule) not in links:
                link = Link(rule)
                links[id(rule)], groups[id(rule)] = known.get(id(rule), (link, dict(link.agreed)))
                groups[id(rule)]["params"] = []
            groups[id(rule)]["params"].append(parameter)
        self._links = list(links.values())
        return list(groups.values())

    def _show(self) -> None:
        """Fill `state` with new views of the collections' arrays."""
        self._tables = {}
        self.state.clear()
        for owner, store, parameter in self._trained():
            table = self._tables[parameter] = _Table(owner, store, {})
            with on_torch_stream(owner.bags._device):
                table.shown.update({key: to_tensor(array) for key, array in table.arrays.items()})
        self._show_counts()
        self._show_dense()

    def _show_counts(self) -> None:
        for parameter, (owner, store, shown) in self._tables.items():
            contents = owner.bags._contents
            shown["step"] = contents.steps_by_table[store.table.name]
            shown["collection_step"] = contents.step
            shown["seed"] = contents.settings.seed
            self.state[parameter] = dict(shown)

    def _show_dense(self) -> None:
        self.param_groups[len(self._links) :] = self._dense_groups
        for parameter in self._dense_shown:
            self.state.pop(parameter, None)
        self._dense_shown = {} if self._dense is None else dict(self._dense.state)
        self.state.update(self._dense_shown)

    def follow(self) -> None:
        """Take up new tables and rules. The collections call this after `resize` and `set_optimizer`."""
        self.param_groups[:] = self._regrouped(self.param_groups)
        self._show()

    def _take_edits(self) -> None:
        """Hand on what the user has put into `param_groups` and `state`, or taken out."""
        for owner in self._owners:
            owner.follow()
            owner.bags._catch_up()  # This drops the state and gradients of rows that have changed owner.
        for link, group in zip(self._links, self.param_groups):
            link.agree(group)
        if self._dense is not None:
            for parameter, shown in self._dense_shown.items():
                if parameter not in self.state:
                    self._dense.state.pop(parameter, None)
                elif self.state[parameter] is not shown:
                    self._dense.state[parameter] = self.state[parameter]
        self._show_dense()
        edited = {}
        for parameter, table in self._tables.items():
            state = self.state.get(parameter, {})
            if state.keys() != table.shown.keys() or any(state[k] is not table.shown[k] for k in state):
                table.check(state)
                edited[parameter] = state
        self._write(edited)

    def _write(self, states: Mapping[Tensor, State]) -> None:
        """Copy checked states into the collections."""
        restores: dict[TableParameters, Restore] = {}
        for parameter, state in states.items():
            table = self._tables[parameter]
            restore = restores.setdefault(table.owner, Restore())
            restore.copies += [(array, state.get(key)) for key, array in table.arrays.items()]
            restore.steps_by_table[table.store.table.name] = int(state.get("step", 0))
            if "collection_step" in state:
                restore.step = int(state["collection_step"])
            if "seed" in state:
                restore.seed = int(state["seed"])
        for owner, restore in restores.items():
            restore.write(owner.bags)

    # The interface of `torch.optim.Optimizer`

    @torch.compiler.disable
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """One step of each collection, and then of `dense`. A table with no `.grad` stands still.

        Under `check_finite`, a NaN or infinity in a table's gradient is refused, and nothing is stepped.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._take_edits()
        gradients = {owner: self._gradients(owner) for owner in self._owners}
        for owner in self._owners[1:]:  # Each collection checks its own, but too late for the earlier ones.
            if owner.bags._contents.settings.check_finite:
                with on_torch_stream(owner.bags._device):
                    _require_finite(gradients[owner])
        try:
            for owner in self._owners:
                if gradients[owner]:
                    with on_torch_stream(owner.bags._device):
                        owner.bags.apply(gradients[owner])
                    for name in gradients[owner]:
                        torch.autograd.graph.increment_version(owner.holders[name].weight)
            if self._dense is not None:
                self._dense.step()
        finally:
            self._show_counts()
            self._show_dense()
        return loss

    def _gradients(self, owner: TableParameters) -> dict[str, SparseGradient | Array]:
        with on_torch_stream(owner.bags._device):
            return {
                name: to_gradient(parameter.grad, owner.bags._device)
                for name, parameter in owner.parameters().items()
                if parameter in self._tables and parameter.grad is not None
            }

    def state_dict(self) -> dict[str, Any]:
        """The settings, state and step counts. With the model's `state_dict()`, it resumes exactly."""
        self._take_edits()
        self._show_counts()
        saved = super().state_dict()
        self._show()  # A queue to another process would move the saved views off the tables' state.
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy into the collections' own state. If anything does not fit, nothing changes."""
        self._take_edits()
        states: dict[Tensor, State] = {}

        # These run nearest to the loading itself, so that the user's own hooks work as ever.
        def check(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups = saved["param_groups"]
            ours = [len(group["params"]) for group in self.param_groups]
            theirs = [len(group["params"]) for group in groups]
            if ours != theirs:
                raise ValueError(f"the groups have {ours} parameters, but the saved ones {theirs}")
            others = dict(saved["state"])
            for link, own, group in zip(self._links, self.param_groups, groups):
                link.check(group)
                for parameter, number in zip(own["params"], group["params"]):
                    states[parameter] = others.pop(number, {})
                    self._tables[parameter].check(states[parameter])
            if self._dense is not None:
                self._dense.load_state_dict({"state": others, "param_groups": groups[len(self._links) :]})
            return {**saved, "state": {}}  # PyTorch would copy the state, and round it to the tables' dtype.

        def write(_: object) -> None:
            self._show()
            self._write(states)
            self._show_counts()
            self._take_edits()

        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(write, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, object]:
        self._take_edits()
        return {
            "owners": [(owner.bags, owner.holders) for owner in self._owners],
            "dense": self._dense,
            "defaults": self.defaults,
            "param_groups": self.param_groups,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        owners = state.pop("owners", None)  # `load_state_dict` comes here too, with none.
        dense = state.pop("dense", None)
        super().__setstate__({"state": {}, **state})
        if owners is not None:
            self._start([TableParameters.of(*owner) for owner in owners], dense)
            self._regrouped([])
            self._show()
            self._listen()


def _check_dense(dense: torch.optim.Optimizer, owners: list[TableParameters]) -> None:
    if not isinstance(dense, torch.optim.Optimizer) or isinstance(dense, torch.optim.LBFGS):
        raise TypeError(
            f"dense must be a torch.optim.Optimizer that steps without a closure, got {type(dense).__name__}"
        )
    stepped = {parameter for group in dense.param_groups for parameter in group["params"]}
    for owner in owners:
        for name, parameter in owner.parameters().items():
            if parameter in stepped:
                raise ValueError(
                    f"the dense optimizer would step table {name!r} a second time; "
                    "give it tbe.torch.dense_parameters(model)"
                )


def _require_finite(gradients: Mapping[str, SparseGradient | Array]) -> None:
    for name, gradient in gradients.items():
        values = gradient.values if isinstance(gradient, SparseGradient) else gradient
        if not to_tensor(values).sum().isfinite():  # A sum is quick, and any such value spoils it.
            require_finite({f"the gradient of table {name!r}": values})
