"""The modules: pooled and unpooled, each fused or with its tables as parameters."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor

from jagged.pickling import PickledByName
from tbe._collections.quantized import QuantizedEmbeddingBagCollection, QuantizedEmbeddingCollection
from tbe._collections.trainable import EmbeddingBagCollection, EmbeddingCollection, Trainable
from tbe._tables.schema import Schema
from tbe._tables.table import checked_bool
from tbe.distributed import ShardedEmbeddingBagCollection
from tbe.torch import _internals, _state
from tbe.torch._autograd import FusedLookup, InputGradient, UnfusedLookup
from tbe.torch._batches import Batch, read_batch
from tbe.torch._calls import Lookup, Scores, ShardedLookup
from tbe.torch._parameters import Holders, TableParameters, torch_table
from tbe.torch._tensors import on_torch_stream, our_device, refuse_tracing, to_tensor, torch_device

PooledCollection = EmbeddingBagCollection | QuantizedEmbeddingBagCollection | ShardedEmbeddingBagCollection
UnpooledCollection = EmbeddingCollection | QuantizedEmbeddingCollection

# Signatures show no default for this value, and yet leaving it out can get a message of our own.
REQUIRED: Any = inspect.Parameter.empty

_UNFUSE = "make the module with fused=False, and step it with tbe.torch.TableOptimizer"


def checked_fused(fused: object) -> bool:
    if fused is REQUIRED:
        raise TypeError(
            "choose fused=False or fused=True. With fused=False, which we recommend, the tables are "
            "parameters, and tbe.torch.TableOptimizer steps them. With fused=True they step inside "
            "backward(), which is faster, but clipping, accumulation, schedulers, GradScaler, freezing and "
            "weight averaging do not reach them"
        )
    return checked_bool(fused, "fused")


class _TableModule(PickledByName, _internals.Module):
    def __init__(self, bags: PooledCollection | UnpooledCollection, fused: bool) -> None:
        super().__init__()
        self.bags: Any = bags
        self._start(checked_fused(fused), None)

    def _start(self, fused: bool, holders: Holders | None) -> None:
        if self._sharded and not fused:
            raise ValueError("the shards of a sharded collection cannot be parameters; pass fused=True")
        self._fused = fused
        self._tables: TableParameters | None = None
        if not fused and isinstance(self.bags, Trainable):
            self._tables = TableParameters.of(self.bags, holders)
            self._add_children(self._tables.holders)

    def _add_children(self, holders: Holders) -> None:
        for table, path in self._paths().items():
            self.add_module(path, holders[table])

    def _paths(self) -> dict[str, str]:
        """By table, how its keys in `state_dict()` begin."""
        names = self.bags._contents.stores
        return {name: name for name in names} if self._tables is None else _child_names(names)

    @property
    def fused(self) -> bool:
        """Whether the tables step inside `backward()`, instead of being parameters."""
        return self._fused

    @property
    def _sharded(self) -> bool:
        return isinstance(self.bags, ShardedEmbeddingBagCollection)

    @property
    def _steps_itself(self) -> bool:
        return self._fused and any(table.trainable for table in self.bags.tables)

    # Lookups

    def _schema(self, features: Iterable[str] | None) -> Schema:
        if not self._sharded:
            return self.bags._plan_of_features(features).schema
        schema = self.bags._schema
        return schema if features is None else schema.only(schema.places_of_features(features))

    def _in_use(self) -> tuple[Any, dict[str, Tensor]]:
        """The collection to look up in, and its tables' parameters."""
        refuse_tracing()
        return (self.bags, {}) if self._tables is None else self._tables.in_use()

    @torch.compiler.disable
    def _look_up(
        self, data: Batch, weights: Tensor | None, features: Iterable[str] | None
    ) -> tuple[Schema, tuple[Tensor, ...]]:
        # What is wrong on one rank must raise on all, or the others would wait for it.
        together = self.bags._ranks.together() if self._sharded else contextlib.nullcontext()
        with together, on_torch_stream(self.bags._device):
            schema = self._schema(features)
            bags, parameters = self._in_use()
            batch, weights, shared = read_batch(data, weights, schema.features)
        if weights is not None and weights.requires_grad and torch.is_grad_enabled():
            if isinstance(bags, QuantizedEmbeddingBagCollection | QuantizedEmbeddingCollection):
                raise ValueError(
                    "a quantized collection gives no gradient to per-sample weights; detach them"
                )
            if not schema.pooled and batch._inverse is not None:
                raise ValueError(
                    "unpooled rows give no gradient to the weights of shared bags; use batch.expand()"
                )
        kind = ShardedLookup if self._sharded else Lookup
        lookup = kind(bags, batch, schema, None if features is None else list(schema.keys))
        return schema, self._run(lookup, parameters, shared, weights)

    def _run(
        self, lookup: Lookup, parameters: dict[str, Tensor], shared: list[Tensor], source: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Run a lookup under autograd. `source` is its other input: per-sample weights, or queries."""
        if not torch.is_grad_enabled():
            return lookup.run()
        trainable = {output.table.name: output.table.trainable for output in lookup.schema.outputs}
        ranks = _internals.data_parallel()
        if self._tables is not None:
            for name in trainable:
                if parameters[name].requires_grad and not trainable[name]:
                    raise ValueError(
                        f"table {name!r} is frozen, but its parameter requires a gradient; thaw it with "
                        "bags.set_optimizer, or call requires_grad_(False) on the parameter"
                    )
            if ranks is not None:
                self._tables.agree_with(ranks)
            names = [name for name in trainable if trainable[name]]
            outputs = UnfusedLookup.apply(lookup, shared, names, *(parameters[name] for name in names))
        elif any(trainable.values()):
            if ranks is not None and not self._sharded:
                raise RuntimeError(
                    f"under DistributedDataParallel the ranks' fused tables would drift apart; {_UNFUSE}"
                )
            outputs = FusedLookup.apply(torch.empty(0, requires_grad=True), lookup, shared)
        else:
            outputs = lookup.run()
        if source is None or not source.requires_grad:
            return outputs
        read_again = [*shared, *(parameters[name] for name in trainable if name in parameters)]
        return InputGradient.apply(source, lookup, read_again, *outputs)

    def to_torch(self) -> torch.nn.ModuleDict:
        """Plain `nn.EmbeddingBag`s, or `nn.Embedding`s if unpooled, by table. They hold copies of the rows.

        They take rows, so keep the collection's encoders beside them. A dot in a name becomes an underscore.
        """
        if self._sharded:
            raise ValueError("this rank holds only shards; save the collection, and export tbe.load(folder)")
        pooled = self.bags._contents.pooled
        tables = {}
        with on_torch_stream(self.bags._device):
            bags, _ = self._in_use()
            read = bags.weights if isinstance(bags, Trainable) else bags.dequantize
            for table, name in zip(bags.tables, _child_names(bags._contents.stores).values()):
                if pooled and len(set(map(table.pooling_of, table.features))) > 1:
                    raise ValueError(
                        f"table {table.name!r} pools its features in different ways, but an nn.EmbeddingBag "
                        "has one mode; pass a copy of bags.weights(table) to functional.embedding_bag"
                    )
                rows = to_tensor(read(table)).clone()
                if table.padding_idx is not None:
                    rows[table.padding_idx] = 0  # nn.Embedding returns this row, where we return zeros.
                tables[name if "." in table.name else table.name] = torch_table(table, rows, pooled, False)
        return _internals.module_dict(tables)

    # PyTorch's tools

    def __setattr__(self, name: str, value: object) -> None:
        tables = vars(self).get("_tables")
        child = vars(self).get("_modules", {}).get(name)
        wraps = isinstance(value, torch.nn.Module) and child in value.modules()
        if isinstance(tables, TableParameters) and child in tables.holders.values() and not wraps:
            raise AttributeError(f"{name!r} holds a table, so it cannot be replaced; set {name}.weight")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        """The collection's own summary."""
        return repr(self.bags) if self._fused else "fused=False"

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """As any module's. Fused tables are not parameters, so freezing them this way is refused."""
        if not requires_grad and self._steps_itself:
            raise RuntimeError(
                "fused tables are not parameters; freeze one with bags.set_optimizer(table, None), "
                f"or {_UNFUSE}"
            )
        return super().requires_grad_(requires_grad)

    def _convert(self, convert: _internals.Convert) -> None:
        place = torch_device(self.bags._device)
        dtypes = {self.bags._contents.settings.output_dtype}
        if self._tables is not None:
            dtypes |= {str(table.dtype) for table in self.bags.tables}
        for dtype in sorted(dtypes):
            probe = convert(torch.zeros(1, dtype=getattr(torch, dtype), device=place))
            if probe.dtype != getattr(torch, dtype):
                raise TypeError(
                    f"the tables and their output cannot be cast from {dtype} to {probe.dtype}; give the "
                    "collection its output_dtype and each Table its dtype, and cast only the dense layers"
                )
        if probe.is_cpu and probe.is_shared() and self._steps_itself:
            raise RuntimeError(f"share_memory() cannot share fused tables between processes; {_UNFUSE}")
        if probe.device != place:
            if self._sharded or probe.device.type not in ("cpu", "cuda"):
                raise ValueError(
                    f"these tables cannot move to {probe.device}; give the collection its device, and move "
                    "only the dense layers"
                )
            _state.move_in_place(self.bags, our_device(probe.device))

    def _follow(self) -> None:
        if self._tables is not None:
            self._tables.follow()

    def _saved(self) -> dict[str, Tensor]:
        if self._sharded:
            raise RuntimeError(
                "a state_dict would hold only this rank's shards; save the tables with bags.save(folder), "
                "and take the state_dict() of the dense layers"
            )
        return _state.saved(self.bags, self._paths(), with_tables=self._tables is None)

    def _load(self, entries: dict[str, object], prefix: str, missing: list[str], errors: list[str]) -> None:
        if self._sharded:
            return
        self._follow()
        paths = {table: prefix + path for table, path in self._paths().items()}
        for table, path in paths.items():  # A fused module's checkpoint names each table as it is.
            for key in ("weight", "encoder"):
                if f"{path}.{key}" not in entries and f"{prefix}{table}.{key}" in entries:
                    entries[f"{path}.{key}"] = entries.pop(f"{prefix}{table}.{key}")
        absent = _state.load(self.bags, entries, prefix, paths, errors)
        if self._tables is None:
            missing += [key for key in absent if self._holds(key)]
            return
        missing += [key for key in absent if key.endswith(".encoder")]  # The children report their weights.
        for table, parameter in self._tables.parameters().items():
            key = f"{paths[table]}.weight"
            if key not in absent:
                torch.autograd.graph.increment_version(parameter)
                entries[key] = parameter  # This leaves the child nothing to do, even under assign=True.

    def _holds(self, key: str) -> bool:
        """Whether a fused module's `state_dict()` holds this key of the collection's state."""
        return True

    # Copies. Their parameters are put back on the memory of the copied collection.

    def __getstate__(self) -> dict[str, object]:
        self._follow()
        return {**super().__getstate__(), "_tables": self._tables and self._tables.holders}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start(state.get("_fused", True), state.get("_tables"))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        other = memo[id(self)] = type(self).__new__(type(self))
        state = self.__getstate__()
        if self._tables is not None:  # Empty stand-ins keep each table from being copied twice.
            for parameter in self._tables.parameters().values():
                empty = torch.nn.Parameter(parameter.new_empty(0), parameter.requires_grad)
                memo.setdefault(id(parameter), empty)
        other.__setstate__(copy.deepcopy(state, memo))
        return other


class EmbeddingBagModule(_TableModule):
    """Pooled lookups in an `EmbeddingBagCollection`, a sharded one, or a quantized one for inference.

    With `fused=False` each table is a parameter over the collection's own memory. A backward pass only adds
    to its sparse `.grad`, and a `TableOptimizer` takes the step. With `fused=True` the module has no
    parameters, and its tables take one step of their own optimizers in each backward pass.

    A sharded collection must be fused. It steps with the mean of the ranks' gradients, as the dense layers
    do under `DistributedDataParallel`.
    """

    def __init__(self, bags: PooledCollection, *, fused: bool = REQUIRED) -> None:
        if not isinstance(bags, PooledCollection):
            raise TypeError(f"bags must be a tbe.EmbeddingBagCollection, got {type(bags).__name__}")
        super().__init__(bags, fused)

    def forward(
        self, batch: Batch, per_sample_weights: Tensor | None = None, *, features: Iterable[str] | None = None
    ) -> Tensor:
        """The `(samples, sum of dims)` tensor for our batch, TorchRec's, or a dict of ids by feature.

        `per_sample_weights`, one for each of `batch.values()`, replaces the batch's own weights.
        With `features`, only those are looked up.
        """
        _, (pooled,) = self._look_up(batch, per_sample_weights, features)
        return pooled

    @torch.compiler.disable
    def scores(self, batch: Batch, queries: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """One float32 per id: its row, dotted with its sample's query. No row is copied out.

        `queries` has a `(samples, dim)` tensor for each output to score, and the result a flat tensor.
        The tables and the queries both get gradients. The features must pool by sum.
        """
        if not isinstance(queries, Mapping) or not all(isinstance(q, Tensor) for q in queries.values()):
            raise TypeError("queries must be a dict with a (samples, dim) tensor for each output to score")
        if self._sharded:
            raise NotImplementedError("a sharded collection has no scores; look the rows up, one id a bag")
        self._schema(None).places_of_keys(queries, "queries")
        found = {}
        for key, query in queries.items():
            schema = self._schema([key])
            (feature,) = schema.features
            with on_torch_stream(self.bags._device):
                bags, parameters = self._in_use()
                ids, _, shared = read_batch(batch, None, [feature])
                if len(ids.keys()) > 1:
                    ids = ids.permute([schema.positions(ids._keys)[feature]])
            scores = Scores(bags, ids, schema, [key], query.detach())
            (found[key],) = self._run(scores, parameters, [*shared, scores.queries], query)
        return found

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

    def __init__(self, sequences: UnpooledCollection, *, fused: bool = REQUIRED) -> None:
        if not isinstance(sequences, UnpooledCollection):
            raise TypeError(f"sequences must be a tbe.EmbeddingCollection, got {type(sequences).__name__}")
        super().__init__(sequences, fused)

    @property
    def sequences(self) -> UnpooledCollection:
        """The collection."""
        return self.bags

    def forward(
        self, batch: Batch, per_sample_weights: Tensor | None = None, *, features: Iterable[str] | None = None
    ) -> dict[str, Tensor]:
        """An `(ids, dim)` tensor for each feature. The arguments are those of `EmbeddingBagModule`."""
        schema, rows = self._look_up(batch, per_sample_weights, features)
        return dict(zip(schema.keys, rows))


_RESERVED = {*dir(torch.nn.Module()), *dir(EmbeddingBagModule), *dir(EmbeddingModule)}
_RESERVED |= {"bags", "_fused", "_tables"}


def _child_names(tables: Mapping[str, object]) -> dict[str, str]:
    """PyTorch finds parameters by attribute, so a table called "type" is `type_`, and "a.b" is `a_b`."""
    names = {}
    taken = set(_RESERVED)
    for table in tables:
        name = table.replace(".", "_")
        while not name or name in taken or (name != table and name in tables):
            name += "_"
        names[table] = name
        taken.add(name)
    return names


def tables_in(model: torch.nn.Module) -> list[TableParameters]:
    """The tables of the unfused modules in `model`, once for each collection."""
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not its parameters; got {type(model).__name__}")
    found = [module._tables for module in model.modules() if isinstance(module, _TableModule)]
    return [tables for tables in dict.fromkeys(found) if tables is not None]


def dense_parameters(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """The parameters of `model` that are not tables, for an ordinary optimizer."""
    tables = {id(parameter) for found in tables_in(model) for parameter in found.parameters().values()}
    return [parameter for parameter in model.parameters() if id(parameter) not in tables]
