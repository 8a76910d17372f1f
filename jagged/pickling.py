"""What pickles refer to, and how those of earlier releases become today's objects. Not for calling directly.

A pickle names a class by its public path, such as "tbe:Table", so that code can move. Every package imports
this module, so the functions that convert states find what they need by name when they run.
"""

import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, SupportsIndex

import numpy as np


def blank(path: str, *arguments: object) -> object:
    """An instance of the class at a public path, for pickle to give its state."""
    cls = resolve_name(path)
    return cls.__new__(cls, *arguments)


class PickledByName:
    """Instances pickle under the name that the class's package exports. A user's subclass keeps its own."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        cls = type(self)
        usual = super().__reduce_ex__(max(int(protocol), 2))
        package = cls.__module__.partition("._")[0]
        if package.partition(".")[0] not in ("jagged", "optim", "tbe"):
            return usual
        if getattr(sys.modules[package], cls.__name__, None) is not cls:
            return usual
        return blank, (f"{package}:{cls.__name__}",), *usual[2:]


# Release 0.1.0 named each class by its private module. This table answers for those that are gone, as
# {"old module": {"old name": "where it is now"}}. Its internal classes open as plain holders of attributes.
# It also named jagged._ops.bucketize.Bucketized, jagged.backend.devices.get_device,
# optim._sparse_gradient.SparseGradient, and Shard and ShardingPlan of tbe.distributed._planner. If one of
# those modules goes, it belongs here too.
_HOLDER = "jagged.pickling:_Attributes"
_MOVED = {
    "jagged._convert.strings": {"Strings": _HOLDER},
    "jagged._jagged_tensor": {"JaggedTensor": "jagged:JaggedTensor"},
    "jagged._keyed_jagged_tensor": {"KeyedJaggedTensor": "jagged:KeyedJaggedTensor"},
    "jagged._keyed_tensor": {"KeyedTensor": "jagged:KeyedTensor"},
    "jagged._vocabulary": {
        "Vocabulary": "jagged:Vocabulary",
        "_IntegerIndex": _HOLDER,
        "_StringIndex": _HOLDER,
    },
    "jagged.backend.simulated_array": {"SimulatedArray": "jagged.pickling:_OldSimulatedArray"},
    "optim._adagrad": {"Adagrad": "optim:Adagrad", "RowwiseAdagrad": "optim:RowwiseAdagrad"},
    "optim._adam": {"Adam": "optim:Adam", "PartialRowwiseAdam": "optim:PartialRowwiseAdam"},
    "optim._ftrl": {"FTRL": "optim:FTRL"},
    "optim._lamb": {"LAMB": "optim:LAMB", "PartialRowwiseLAMB": "optim:PartialRowwiseLAMB"},
    "optim._lars": {"LARS": "optim:LARS"},
    "optim._rmsprop": {"RMSProp": "optim:RMSProp"},
    "optim._sgd": {"SGD": "optim:SGD"},
    "optim._state": {"State": "optim:State", "StateKind": "optim:StateKind"},
    "tbe._bags": {"EmbeddingBagCollection": "tbe:EmbeddingBagCollection"},
    "tbe._bounds": {"Bounds": _HOLDER},
    "tbe._collection": {"Settings": _HOLDER},
    "tbe._gradients": {"Gradients": "tbe:Gradients"},
    "tbe._quantized.collections": {
        "QuantizedEmbeddingBagCollection": "tbe:QuantizedEmbeddingBagCollection",
        "QuantizedEmbeddingCollection": "tbe:QuantizedEmbeddingCollection",
    },
    "tbe._sequences": {"EmbeddingCollection": "tbe:EmbeddingCollection"},
    "tbe._quantized.format": {"Quantized": _HOLDER},
    "tbe._store": {"Store": _HOLDER},
    "tbe._table": {"Table": "tbe:Table"},
}


class _Attributes:
    """Pickle gives it the attributes of an object whose class is gone."""

    def __init__(self, *arguments: object) -> None:
        pass


class _OldSimulatedArray:
    """It turns into an array of the simulated GPU, because what holds it has a reference to it already."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        cls = resolve_name("jagged.backend.runtime.simulated_array:SimulatedArray")
        self.__class__ = cls
        cls.__init__(self, state["_memory"])


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return resolve_name(_MOVED[self.__name__][name])


sys.modules.update({name: _MovedModule(name) for name in _MOVED})


def vocabulary_state(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled Vocabulary's state in today's form. Release 0.1.0 pickled its index as an object."""
    if "_encoder" in state:
        return state
    state = dict(state)
    ids = state.pop("_index").known
    if isinstance(ids, np.ndarray):
        return {**state, "_encoder": ({"kind": "int"}, {"ids": ids})}
    strings = resolve_name("jagged._columns.strings:Strings")(ids.data, ids.starts, ids.ends, ids.is_text)
    packed = resolve_name("jagged._ids.raw:take")(strings, np.arange(len(strings)))
    kind, tensors = resolve_name("jagged._ids.stored:id_tensors")(packed)
    return {**state, "_encoder": ({"kind": kind}, tensors)}


def _collection_of_0_1_0(state: tuple[Any, ...]) -> dict[str, Any]:
    """A collection's state as release 0.2.0 had it. Release 0.1.0 pickled a tuple of internal objects."""
    stores, device, settings, step, bounds = state
    return {
        "stores": [
            {**vars(store), "packed": store.packed and (store.packed.bits, store.packed.parameters)}
            for store in stores
        ],
        "device": device,
        "skipped": getattr(bounds, "_skipped", 0),
        "settings": vars(settings),
        "step": step,
        "lags": {},
    }


def collection_state(state: dict[str, Any] | tuple[Any, ...], pooled: bool) -> dict[str, Any]:
    """A pickled collection's state in today's form. Release 0.2.0 pickled the fields of each store."""
    if isinstance(state, tuple):
        state = _collection_of_0_1_0(state)
    if "collection" in state:
        return state
    records = resolve_name("tbe._tables.store")
    packing = resolve_name("tbe._tables.quantized:Quantized.of")
    stores = []
    for old in state["stores"]:
        packed = old["packed"] and packing(old["table"].embedding_dim, *old["packed"][:2])
        encoder = old.get("encoder")
        stores.append(
            records.Store(old["table"], old["weights"], old["optimizer"], packed=packed, encoder=encoder)
        )
    taken = {name: state["step"] - lag for name, lag in state["lags"].items()}
    settings = records.checked_settings(**state["settings"])
    contents = records.Contents(records.by_name(stores), pooled, settings, state["step"], taken)
    return {
        "collection": resolve_name("tbe._checkpoint.contents:describe")(contents),
        "stores": [{"weights": old["weights"], "state": old["state"]} for old in state["stores"]],
        "arrays": {},
        "device": state["device"],
        "skipped": state["skipped"],
        "clocks": {},
    }


def upgraded_history(state: dict[str, Any]) -> dict[str, Any]:
    """A History's state. Release 0.2.0 had its own index of integer owners, and kept no positions."""
    if "_known" not in state:
        return state
    state = dict(state)
    del state["_directory"], state["_shift"]
    known = state.pop("_known")
    lowest = state.pop("_lowest")
    dtype = np.uint64 if state.pop("_unsigned") else np.int64
    count = len(state["_offsets"]) - 1
    if len(known):  # it held each owner's product with this number, modulo 2^64
        ids = known * np.uint64(pow(0x9E3779B97F4A7C15, -1, 2**64))
    else:
        ids = lowest + np.arange(count)
    owners = resolve_name("jagged:Vocabulary")(ids.view(dtype))
    return {**state, "_owners": owners, "_places": None, "_has_times": True}


def sampler_arguments(state: dict[str, Any]) -> dict[str, Any] | None:
    """What builds the tables of a NegativeSampler of release 0.2.0 anew. None for a later one."""
    if "_exhausted" not in state:
        return None
    del state["_exhausted"]
    count = state.pop("_num_items")
    bags = resolve_name("jagged:JaggedTensor")(state["_seen"], offsets=state["_offsets"])
    weights = state["_tables"][2][count:] if state["_tables"] else None  # the leaves of its sum tree
    return {"items": count, "seen": bags if state["_by_user"] else None, "p": weights}
