"""What Vocabulary, Hasher and IdMap share: how they are called, saved and pickled."""

from __future__ import annotations

import abc
import json
import secrets
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from jagged._ids.raw import Ids, RawIds, on_host, pack_short, read_flat, spread
from jagged._ids.stored import Read, Tensors
from jagged._storage.files import FilePath
from jagged._storage.tensor_file import open_tensors, write_tensors
from jagged.backend.devices import device_of, follows_data
from jagged.backend.dtypes import Array
from jagged.pickling import PickledByName

Description: TypeAlias = dict[str, Any]  # JSON
# What a batch remembers of an encoder: (token, evicted, admitted, signature). The token names the encoder.
# The counts are of all the ids that had lost a row by then, and got one. The signature is for other
# encoders, such as one from a file, to tell whether they number ids alike. Pickles hold marks.
Mark: TypeAlias = tuple[int, int, int, str]

_VERSION = 2


class Encoder(PickledByName, abc.ABC):
    """Maps raw ids (integers, text or bytes) to rows: a `Vocabulary`, a `Hasher` or an `IdMap`."""

    __slots__ = ("__dict__", "__weakref__", "_token")
    _FORMAT: ClassVar[str]
    _NOUN: ClassVar[str]

    def __init__(self) -> None:
        self._token = secrets.randbits(62) + 1  # it tells this encoder's batches from another's, and is not 0

    def _mark(self) -> Mark:
        """What a batch remembers of the encoder that made it. Take it before looking ids up."""
        return self._token, 0, 0, self._signature(0)

    def _signature(self, admitted: int) -> str:
        """Text that differs between encoders which give their first `admitted` ids different rows."""
        return type(self).__name__

    def _takes_integers(self) -> bool:
        """Whether a raw id may be an integer, and so be mistaken for a row."""
        return True

    @abc.abstractmethod
    def __len__(self) -> int:
        """The rows that a table needs."""

    @abc.abstractmethod
    def _find(self, ids: Ids) -> np.ndarray: ...

    @abc.abstractmethod
    def _find_short(self, packed: np.ndarray, count: int) -> np.ndarray | None: ...

    @abc.abstractmethod
    def _describe(self) -> tuple[Description, Tensors]:
        """All that the encoder is, in arrays that nothing will change."""

    @abc.abstractmethod
    def _restore(self, description: Description, read: Read) -> None:
        """Set up a blank instance from what `_describe` gave, which came from a file and may be anything."""

    def __call__(self, ids: RawIds) -> Array:
        """The int64 row of each id, in the shape and on the device of `ids`; 0 if unknown or missing."""
        if (packed := pack_short(ids)) is not None:
            rows = self._find_short(packed, len(ids))  # type: ignore[arg-type]
            if rows is not None:
                return rows
        return self._encode(ids)

    @follows_data
    def _encode(self, ids: RawIds) -> Array:
        column, shape = read_flat(on_host(ids))
        return device_of(ids).put(spread(self._find(column.values), column, shape))

    def _knows(self, id_: object) -> bool:
        try:
            rows = self([id_])
        except (TypeError, ValueError, OverflowError):  # no such id can be held
            return False
        return rows.shape == (1,) and bool(rows[0])

    def save(self, path: FilePath) -> None:
        """Write one safetensors file. A file already at `path` is replaced whole, or not at all."""
        description, tensors = self._describe()
        about = {"format": self._FORMAT, "version": str(_VERSION), "encoder": json.dumps(description)}
        write_tensors(path, tensors, about)

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Read what `save` wrote, and verify it. Nothing in the file is executed."""
        encoder = cls.__new__(cls)
        with open_tensors(path, cls._FORMAT, _VERSION, cls._NOUN) as file:
            description = file.metadata if file.version == 1 else json.loads(file.metadata["encoder"])
            encoder._restore(description, file.read)
        return encoder

    def __getstate__(self) -> dict[str, object]:
        description, tensors = self._describe()
        tensors.pop("slots", None)
        # Our own attributes are slots, so `vars` holds just those of a user's subclass.
        return {
            **vars(self),
            "_encoder": ({**description, "has_slots": False, "token": self._token}, tensors),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        description, tensors = state["_encoder"]
        self._restore(description, tensors.__getitem__)
        self._token = description.get("token", self._token)
        vars(self).update({name: value for name, value in state.items() if name != "_encoder"})
