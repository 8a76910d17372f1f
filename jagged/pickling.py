"""What pickles refer to, so that code can move without breaking them. Not for calling directly.

A pickle names a class by its public path, such as "tbe:Table". Those of release 0.1.0 name the
private modules of that release, which the table below keeps answering for.
"""

import pkgutil
import sys
from types import ModuleType
from typing import Any, SupportsIndex

import numpy as np

# "old module": {"old name": "where it is now"}
_MOVED = {
    "jagged._convert.strings": {"Strings": "jagged._columns.strings:Strings"},
    "jagged._jagged_tensor": {"JaggedTensor": "jagged:JaggedTensor"},
    "jagged._keyed_jagged_tensor": {"KeyedJaggedTensor": "jagged:KeyedJaggedTensor"},
    "jagged._keyed_tensor": {"KeyedTensor": "jagged:KeyedTensor"},
    "jagged._vocabulary": {
        "Vocabulary": "jagged:Vocabulary",
        "_IntegerIndex": "argparse:Namespace",  # any plain holder of attributes
        "_StringIndex": "argparse:Namespace",
    },
    "jagged.backend.simulated_array": {
        "SimulatedArray": "jagged.backend.runtime.simulated_array:SimulatedArray"
    },
    "optim._adagrad": {"Adagrad": "optim:Adagrad", "RowwiseAdagrad": "optim:RowwiseAdagrad"},
    "optim._adam": {"Adam": "optim:Adam", "PartialRowwiseAdam": "optim:PartialRowwiseAdam"},
    "optim._ftrl": {"FTRL": "optim:FTRL"},
    "optim._lamb": {"LAMB": "optim:LAMB", "PartialRowwiseLAMB": "optim:PartialRowwiseLAMB"},
    "optim._lars": {"LARS": "optim:LARS"},
    "optim._rmsprop": {"RMSProp": "optim:RMSProp"},
    "optim._sgd": {"SGD": "optim:SGD"},
    "optim._state": {"State": "optim:State", "StateKind": "optim:StateKind"},
    "tbe._bags": {"EmbeddingBagCollection": "tbe:EmbeddingBagCollection"},
    "tbe._bounds": {"Bounds": "jagged.pickling:_OldBounds"},
    "tbe._collection": {"Settings": "tbe._tables.store:Settings"},
    "tbe._gradients": {"Gradients": "tbe:Gradients"},
    "tbe._quantized.collections": {
        "QuantizedEmbeddingBagCollection": "tbe:QuantizedEmbeddingBagCollection",
        "QuantizedEmbeddingCollection": "tbe:QuantizedEmbeddingCollection",
    },
    "tbe._sequences": {"EmbeddingCollection": "tbe:EmbeddingCollection"},
    "tbe._quantized.format": {"Quantized": "tbe._tables.quantized:Quantized"},
    "tbe._store": {"Store": "tbe._tables.store:Store"},
    "tbe._table": {"Table": "tbe:Table"},
}


class _OldBounds:
    def __init__(self, mode: str) -> None:
        self._skipped = 0


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return pkgutil.resolve_name(_MOVED[self.__name__][name])


sys.modules.update({name: _MovedModule(name) for name in _MOVED})


def blank(path: str, *arguments: object) -> object:
    """An instance of the class at a public path, for pickle to give its state."""
    cls = pkgutil.resolve_name(path)
    return cls.__new__(cls, *arguments)


def vocabulary_state(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled Vocabulary's state in today's form. Release 0.1.0 pickled its index as an object."""
    if "_encoder" in state:
        return state
    from jagged._ids.raw import take  # these modules import this one
    from jagged._ids.stored import id_tensors

    state = dict(state)
    ids = state.pop("_index").known
    kind, tensors = id_tensors(take(ids, np.arange(len(ids))))
    return {**state, "_encoder": ({"kind": kind}, tensors)}


class PickledByName:
    """Instances pickle under the name that the class's package exports. A user's subclass keeps its own."""

    __slots__ = ()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        cls, usual = type(self), super().__reduce_ex__(max(int(protocol), 2))
        package = cls.__module__.partition("._")[0]
        if package.partition(".")[0] not in ("jagged", "optim", "tbe"):
            return usual
        if getattr(sys.modules[package], cls.__name__, None) is not cls:
            return usual
        return blank, (f"{package}:{cls.__name__}",), *usual[2:]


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
    owners = pkgutil.resolve_name("jagged:Vocabulary")(ids.view(dtype))
    return {**state, "_owners": owners, "_places": None, "_has_times": True}


def sampler_arguments(state: dict[str, Any]) -> dict[str, Any] | None:
    """What builds the tables of a NegativeSampler of release 0.2.0 anew. None for a later one."""
    if "_exhausted" not in state:
        return None
    del state["_exhausted"]
    count = state.pop("_num_items")
    bags = pkgutil.resolve_name("jagged:JaggedTensor")(state["_seen"], offsets=state["_offsets"])
    weights = state["_tables"][2][count:] if state["_tables"] else None  # the leaves of its sum tree
    return {"items": count, "seen": bags if state["_by_user"] else None, "p": weights}
