"""The collections' own rules, behind the interface of `torch.optim`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jagged.backend.dtypes import Array
from jagged.pickling import PickledByName
from tbe._tables.store import Store
from tbe.torch._gradients import to_gradient
from tbe.torch._modules import tables_in
from tbe.torch._parameters import TableParameters
from tbe.torch._settings import Group, Link
from tbe.torch._state import Copies, misfit, restore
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


class TableOptimizer(PickledByName, torch.optim.Optimizer):
    """Steps the tables of the unfused modules in `model`, each by its collection's own rule.

    There is a parameter group for each optimizer object of the collections. Its entries, `lr` among
    them, are that optimizer's settings. `state` holds live views of the collections' optimizer state.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._start(tables_in(model))
        groups = self._regrouped([])
        if not groups:
            raise ValueError("the model has no tables to train; make its modules with fused=False")
        shared = {k: v for k, v in self._links[0].agreed.items() if all(k in group for group in groups)}
        super().__init__(groups, shared)
        self._show()

    def _start(self, owners: list[TableParameters]) -> None:
        for owner in owners:
            owner.follow()
        for owner in owners:
            owner.optimizers.add(self)
        self._owners = owners
        self._links: list[Link] = []  # one for each group
        self._tables: dict[Tensor, _Table] = {}

    def add_param_group(self, param_group: Group) -> None:
        """Refused once the optimizer is made: it steps nothing but the model's tables."""
        if self._tables:
            raise TypeError(
                "a TableOptimizer steps only its model's tables; give others to another optimizer"
            )
        super().add_param_group(param_group)

    # Keeping `param_groups` and `state` in line with the collections

    def _trained(self) -> list[tuple[TableParameters, Store, Tensor]]:
        return [
            (owner, store, parameter)
            for owner in self._owners
            for name, parameter in owner.parameters().items()
            if (store := owner.bags._contents.stores[name]).optimizer is not None
        ]

    def _regrouped(self, old: list[Group]) -> list[Group]:
        """In the order that a new optimizer would have, so that it can load this one's `state_dict()`."""
        known = {id(link.rule): (link, group) for link, group in zip(self._links, old)}
        found: dict[int, tuple[Link, Group, list[Tensor]]] = {}
        for _, store, parameter in self._trained():
            rule = store.optimizer
            assert rule is not None
            if id(rule) not in found:
                link, group = known.get(id(rule)) or (new := Link(rule), dict(new.agreed))
                found[id(rule)] = link, group, []
                group["params"] = found[id(rule)][2]
            found[id(rule)][2].append(parameter)
        self._links = [link for link, _, _ in found.values()]
        return [group for _, group, _ in found.values()]

    def _show(self) -> None:
        self._tables = {}
        self.state.clear()
        for owner, store, parameter in self._trained():
            table = self._tables[parameter] = _Table(owner, store, {})
            with on_torch_stream(owner.bags._device):
                table.shown.update({key: to_tensor(array) for key, array in table.arrays.items()})
        self._show_counts()

    def _show_counts(self) -> None:
        for parameter, (owner, store, shown) in self._tables.items():
            now, seed = owner.bags._contents, owner.bags._contents.settings.seed
            shown.update(zip(_COUNTS, (now.steps_by_table[store.table.name], now.step, seed)))
            self.state[parameter] = dict(shown)

    def follow(self) -> None:
        """Called by the collections, after `resize` and `set_optimizer`."""
        self.param_groups[:] = self._regrouped(self.param_groups)
        self._show()

    def _take_edits(self) -> None:
        """Hand on what the user has put into `param_groups` and `state`, or taken out."""
        for owner in self._owners:
            owner.follow()
        for link, group in zip(self._links, self.param_groups, strict=True):
            link.agree(group)
        edited = {
            parameter: state
            for parameter, table in self._tables.items()
            if (state := self.state.get(parameter, {})).keys() != table.shown.keys()
            or any(state[key] is not value for key, value in table.shown.items())
        }
        for write in self._checked_writes(edited):
            write()

    def _checked_writes(self, states: Mapping[Tensor, State]) -> list[Callable[[], None]]:
        """An empty state is a fresh one, as in PyTorch's optimizers."""
        by_owner: dict[TableParameters, list[tuple[_Table, State]]] = {}
        for parameter, state in states.items():
            table = self._tables[parameter]
            name, arrays = table.store.table.name, table.arrays
            if state and state.keys() - _COUNTS != arrays.keys():
                raise ValueError(
                    f"{type(table.store.optimizer).__name__} keeps {list(arrays)} for table {name!r}, "
                    f"but the state given has {[key for key in state if key not in _COUNTS]}"
                )
            for key, value in state.items():
                label = f"state {key!r} of table {name!r}"
                if key in arrays and (problem := misfit(label, value, arrays[key])):
                    raise ValueError(problem)
                if key in _COUNTS[:2] and not 0 <= int(value) < 2**62:
                    raise ValueError(f"{label} must be a count, got {value}")
            by_owner.setdefault(table.owner, []).append((table, state))
        return [_writer(owner, tables) for owner, tables in by_owner.items()]

    # The interface of `torch.optim.Optimizer`

    @torch.compiler.disable
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        """One step of each collection that has gradients. A table with no `.grad` stands still."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._take_edits()
        try:
            for owner in self._owners:
                self._step(owner)
        finally:
            self._show_counts()
        return loss

    def _step(self, owner: TableParameters) -> None:
        engine = owner.bags
        tables = {table.store.table.name: p for p, table in self._tables.items() if table.owner is owner}
        stepped = {name: parameter for name, parameter in tables.items() if parameter.grad is not None}
        if stepped:
            with on_torch_stream(engine._device):
                gradients = {name: to_gradient(p.grad, engine._device) for name, p in stepped.items()}
                engine._device.call(engine.apply, gradients)
            torch.autograd.graph.increment_version(list(stepped.values()))

    def state_dict(self) -> dict[str, Any]:
        """The settings, state and step counts. With the model's `state_dict()`, it resumes exactly."""
        self._take_edits()
        self._show_counts()
        saved = super().state_dict()
        self._show()  # new views, since a queue to another process would move these off the tables' state
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy into the collections' own state. If anything does not fit, nothing changes."""
        self._take_edits()
        writes: list[Callable[[], None]] = []

        # These run nearest to the loading itself, so that the user's own hooks work as ever.
        def check(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            groups = saved["param_groups"]
            ours, theirs = ([len(group["params"]) for group in g] for g in (self.param_groups, groups))
            if ours != theirs:
                raise ValueError(f"the parameter groups have {ours} tables, but the saved ones {theirs}")
            states = {}
            for link, own, group in zip(self._links, self.param_groups, groups):
                link.check(group)
                states.update({p: saved["state"].get(i, {}) for p, i in zip(own["params"], group["params"])})
            writes.extend(self._checked_writes(states))
            return {**saved, "state": {}}  # PyTorch would copy it, and round it to the tables' dtype

        def write(_: object) -> None:
            for call in writes:
                call()
            self._show_counts()
            self._take_edits()

        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(write, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def __getstate__(self) -> dict[str, object]:
        self._take_edits()
        owners = [(owner.bags, owner.holders) for owner in self._owners]
        return {"owners": owners, "defaults": self.defaults, "param_groups": self.param_groups}

    def __setstate__(self, state: dict[str, Any]) -> None:
        owners = state.pop("owners", None)  # `load_state_dict` comes here too, with none
        super().__setstate__({"state": {}, **state})
        if owners is not None:
            self._start([TableParameters.of(*owner) for owner in owners])
            self._regrouped([])
            self._show()


def _writer(owner: TableParameters, tables: list[tuple[_Table, State]]) -> Callable[[], None]:
    copies: Copies = [
        (array, state.get(key)) for table, state in tables for key, array in table.arrays.items()
    ]
    taken = {table.store.table.name: int(state.get("step", 0)) for table, state in tables}
    step, seed = (next((int(s[key]) for _, s in tables if key in s), None) for key in _COUNTS[1:])
    return lambda: restore(owner.bags, copies, step, taken, seed)
