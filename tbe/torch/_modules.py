"""The modules: pooled and unpooled, each fused or with its tables as parameters."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from torch import Tensor

from jagged._containers.view import view_of
from jagged.backend.caller import warn
from jagged.backend.dtypes import dtype_named
from jagged.pickling import PickledByName
from tbe._collections.loading import AnyCollection
from tbe._collections.quantized import QuantizedEmbeddingBagCollection, QuantizedEmbeddingCollection
from tbe._collections.trainable import EmbeddingBagCollection, EmbeddingCollection, Trainable
from tbe._tables.schema import Schema
from tbe._tables.table import checked_bool
from tbe.torch import _internals
from tbe.torch._autograd import FusedLookup, Lookup, UnfusedLookup, WeightGradient
from tbe.torch._batches import Batch, read_batch
from tbe.torch._bypass import BypassWatch
from tbe.torch._parameters import Holders, TableParameters
from tbe.torch._state import fused_state, load_state
from tbe.torch._tensors import on_torch_stream, place_of


class _TableModule(PickledByName, _internals.Module):
    def __init__(self, bags: AnyCollection, fused: bool) -> None:
        super().__init__()
        self.bags = bags
        self._start(checked_bool(fused, "fused"), None)

    def _start(self, fused: bool, holders: Holders | None) -> None:
        self._fused, self._watch = fused, BypassWatch()
        self._tables: TableParameters | None = None
        if not fused and isinstance(self.bags, Trainable):
            self._tables = TableParameters.of(self.bags, holders)
            for table, child in _child_names(self.bags).items():
                self.add_module(child, self._tables.holders[table])

    @property
    def fused(self) -> bool:
        """Whether the tables step inside `backward()`, instead of being parameters."""
        return self._fused

    @property
    def _steps_itself(self) -> bool:
        return self._fused and isinstance(self.bags, Trainable) and bool(self.bags._plan().updates)

    # Lookups

    def _schema(self, features: Iterable[str] | None) -> Schema:
        return self.bags._plan_of_features(features).schema

    @torch.compiler.disable
    def _look_up(
        self, data: Batch, weights: Tensor | None, features: Iterable[str] | None
    ) -> tuple[tuple[str, ...], tuple[Tensor, ...]]:
        schema = self._schema(features)
        with on_torch_stream(self.bags._device):
            bags, tables = (self.bags, {}) if self._tables is None else self._tables.in_use()
            batch, weights, shared = read_batch(data, weights, schema.features)
            lookup = Lookup(bags, batch, None if features is None else list(schema.keys), schema)
            if not torch.is_grad_enabled():
                return schema.keys, lookup.run()
            used = {output.table.name: output.table.trainable for output in schema.outputs}
            ranks = _internals.data_parallel()
            if self._tables is not None:
                if ranks is not None:
                    self._tables.share_seed(ranks)
                outputs = self._unfused(lookup, shared, used, tables)
            elif isinstance(bags, Trainable) and any(used.values()):
                if ranks is not None:
                    self._watch.report("DistributedDataParallel does not keep the ranks' tables alike")
                outputs = FusedLookup.apply(torch.empty(0, requires_grad=True), lookup, shared, self._watch)
            else:
                outputs = lookup.run()
        if weights is None or not weights.requires_grad:
            return schema.keys, outputs
        if not isinstance(bags, Trainable):
            raise ValueError("a quantized collection gives no gradient to per-sample weights; detach them")
        if not schema.pooled and view_of(batch).inverse is not None:
            raise ValueError(
                "unpooled rows give no gradient to the weights of shared bags; use batch.expand()"
            )
        read_again = [*shared, *(tables[name] for name in used if name in tables)]
        return schema.keys, WeightGradient.apply(weights, lookup, read_again, *outputs)

    @staticmethod
    def _unfused(
        lookup: Lookup, shared: list[Tensor], used: dict[str, bool], tables: dict[str, Tensor]
    ) -> tuple[Tensor, ...]:
        for name, trainable in used.items():
            if tables[name].requires_grad and not trainable:
                warn(
                    f"table {name!r} is frozen, and gets no gradient; thaw it with set_optimizer", UserWarning
                )
        names = [name for name, trainable in used.items() if trainable]
        return UnfusedLookup.apply(lookup, shared, names, *(tables[name] for name in names))

    # PyTorch's tools

    def __setattr__(self, name: str, value: object) -> None:
        tables, child = vars(self).get("_tables"), vars(self).get("_modules", {}).get(name)
        wraps = isinstance(value, torch.nn.Module) and child in value.modules()
        if isinstance(tables, TableParameters) and child in tables.holders.values() and not wraps:
            raise AttributeError(f"{name!r} holds a table, so it cannot be replaced; set {name}.weight")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        """The collection's own summary."""
        return repr(self.bags) if self._fused else "fused=False"

    def named_modules(self, *arguments: object, **options: object) -> Iterator[tuple[str, torch.nn.Module]]:
        """As any module's. It is all that a parent's `requires_grad_` asks of a child."""
        if self._steps_itself and not torch.compiler.is_compiling() and (tool := _internals.walking_tool()):
            self._watch.report(f"{tool} does not reach the tables")
        return super().named_modules(*arguments, **options)

    def _kept_from(self, convert: _internals.Convert) -> list[torch.nn.Module]:
        engine = self.bags
        kinds = (
            [engine._contents.settings.output_dtype]
            if self._tables is None
            else [t.dtype for t in self.bags.tables]
        )
        place = place_of(engine._device)
        probes = [torch.empty(0, dtype=getattr(torch, dtype_named(k).name), device=place) for k in kinds]
        if all((p.dtype, p.device) == ((after := convert(p)).dtype, after.device) for p in probes):
            return []
        warn(
            "converting a model neither moves nor casts its tables; give the collection its device and "
            "output_dtype, and each Table its dtype",
            UserWarning,
        )
        return [] if self._tables is None else list(self._tables.holders.values())

    def _follow(self) -> None:
        if self._tables is not None:
            self._tables.follow()

    def _saved(self) -> dict[str, Tensor]:
        return fused_state(self.bags) if self._tables is None else {}

    def _load(self, entries: dict[str, object], prefix: str, missing: list[str], errors: list[str]) -> None:
        self._follow()
        children = {table: f"{prefix}{child}.weight" for table, child in _child_names(self.bags).items()}
        for table, key in children.items():
            if key in entries:
                entries[f"{prefix}{table}.weight"] = entries.pop(key)
        absent = load_state(self.bags, entries, prefix, errors)
        if self._tables is None:
            missing += absent
            return
        for table, parameter in self._tables.parameters().items():
            if f"{prefix}{table}.weight" not in absent:
                torch.autograd.graph.increment_version(parameter)
                # This leaves its holder nothing to do, even under assign=True.
                entries[children[table]] = parameter

    # Copies. Their parameters are put back on the memory of the copied collection.

    def __getstate__(self) -> dict[str, object]:
        self._follow()
        state = super().__getstate__()
        del state["_watch"]
        return {**state, "_tables": self._tables and self._tables.holders}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start(state.get("_fused", True), state.get("_tables"))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        other = memo[id(self)] = type(self).__new__(type(self))
        state = self.__getstate__()
        for p in self._tables.parameters().values() if self._tables else ():  # or each is copied twice
            memo.setdefault(id(p), torch.nn.Parameter(p.new_empty(0), p.requires_grad))
        other.__setstate__(copy.deepcopy(state, memo))
        return other


class EmbeddingBagModule(_TableModule):
    """Pooled lookups in an `EmbeddingBagCollection`, or in a quantized one for inference.

    Fused, the module has no parameters, and its tables take one step of their own optimizers per
    backward pass. With `fused=False` each table is a parameter over the collection's own memory; a
    backward pass only adds to its sparse `.grad`, and a `TableOptimizer` takes the step.
    """

    def __init__(
        self, bags: EmbeddingBagCollection | QuantizedEmbeddingBagCollection, *, fused: bool = True
    ) -> None:
        if not isinstance(bags, EmbeddingBagCollection | QuantizedEmbeddingBagCollection):
            raise TypeError(f"bags must be a tbe.EmbeddingBagCollection, got {type(bags).__name__}")
        super().__init__(bags, fused)

    def forward(
        self, batch: Batch, per_sample_weights: Tensor | None = None, *, features: Iterable[str] | None = None
    ) -> Tensor:
        """The `(samples, sum of dims)` tensor for our batch, TorchRec's, or a dict of ids by feature.

        `per_sample_weights`, one for each of `batch.values()`, replaces the batch's own weights.
        With `features`, only those are looked up.
        """
        return self._look_up(batch, per_sample_weights, features)[1][0]

    def to_dict(self, output: Tensor, *, features: Iterable[str] | None = None) -> dict[str, Tensor]:
        """The blocks of a pooled output by key, as views. `features` is what the lookup was given."""
        keys, dims = self._blocks(features)
        if output.shape[-1:] != (sum(dims),):
            raise ValueError(
                f"output must have {sum(dims)} columns, got shape {tuple(output.shape)}; "
                "give to_dict the same features as the lookup"
            )
        return dict(zip(keys, output.split(dims, -1)))

    @torch.compiler.disable
    def _blocks(self, features: Iterable[str] | None) -> tuple[tuple[str, ...], tuple[int, ...]]:
        schema = self._schema(features)
        return schema.keys, schema.dims


class EmbeddingModule(_TableModule):
    """A row for every id, from an `EmbeddingCollection`. `fused` is as in `EmbeddingBagModule`."""

    def __init__(
        self, sequences: EmbeddingCollection | QuantizedEmbeddingCollection, *, fused: bool = True
    ) -> None:
        if not isinstance(sequences, EmbeddingCollection | QuantizedEmbeddingCollection):
            raise TypeError(f"sequences must be a tbe.EmbeddingCollection, got {type(sequences).__name__}")
        super().__init__(sequences, fused)

    @property
    def sequences(self) -> AnyCollection:
        """The collection."""
        return self.bags

    def forward(
        self, batch: Batch, per_sample_weights: Tensor | None = None, *, features: Iterable[str] | None = None
    ) -> dict[str, Tensor]:
        """An `(ids, dim)` tensor for each feature. The arguments are those of `EmbeddingBagModule`."""
        return dict(zip(*self._look_up(batch, per_sample_weights, features)))


_RESERVED = {
    *(*dir(torch.nn.Module()), *dir(EmbeddingBagModule), *dir(EmbeddingModule)),
    *("bags", "_fused", "_tables", "_watch"),
}


def _child_names(bags: AnyCollection) -> dict[str, str]:
    """PyTorch finds parameters by attribute, so a table called "type" is `type_`, and "a.b" is `a_b`."""
    tables, names, taken = bags._contents.stores, {}, set(_RESERVED)
    for table in tables:
        name = table.replace(".", "_")
        while not name or name in taken or (name != table and name in tables):
            name += "_"
        names[table] = name
        taken.add(name)
    return names


def tables_in(model: torch.nn.Module) -> list[TableParameters]:
    """Those of the unfused modules, each once."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not its parameters; got {type(model).__name__}")
    return list(
        dict.fromkeys(m._tables for m in model.modules() if isinstance(m, _TableModule) and m._tables)
    )


def dense_parameters(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """The parameters of `model` that are not tables, for an ordinary optimizer."""
    tables = {id(parameter) for found in tables_in(model) for parameter in found.parameters().values()}
    return [parameter for parameter in model.parameters() if id(parameter) not in tables]
