"""Encoders as parts of a collection: in its file, and in one another's place."""

import hashlib

import numpy as np

from jagged._ids.encoder import Description, Encoder
from jagged._ids.hasher import Hasher
from jagged._ids.id_map import ADMITTING, IdMap
from jagged._ids.raw import Ids, join, take
from jagged._ids.stored import Read, Tensors, id_tensors
from jagged._ids.vocabulary import Vocabulary

_CLASSES: dict[str, type[Encoder]] = {"Vocabulary": Vocabulary, "Hasher": Hasher, "IdMap": IdMap}


def encoder_tensors(encoder: Encoder) -> tuple[Description, Tensors]:
    """A snapshot of an encoder, as JSON and arrays."""
    for name, cls in _CLASSES.items():
        if isinstance(encoder, cls) and type(encoder).__call__ is cls.__call__:
            description, tensors = encoder._describe()
            return {"class": name, **description}, tensors
    raise TypeError(
        f"cannot save an encoder of class {type(encoder).__name__}: a file holds no code, so only a "
        "Vocabulary, a Hasher or an IdMap would give the same rows once loaded"
    )


def restore_encoder(description: Description, read: Read) -> Encoder:
    """The inverse of `encoder_tensors`. Read-only arrays are taken for mapped, and are only spot-checked."""
    try:
        if (cls := _CLASSES.get(description["class"])) is None:
            raise ValueError(f"it holds an encoder of the unknown class {description['class']!r}")
        encoder = cls.__new__(cls)
        encoder._restore(description, read)
    except (KeyError, TypeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"the description of an encoder is malformed ({cause})") from error
    return encoder


def _known_ids(encoder: Vocabulary | IdMap) -> Ids:
    """A copy of the ids of rows 1 and up."""
    with ADMITTING:
        count = encoder.num_ids if isinstance(encoder, IdMap) else len(encoder) - 1
        return take(encoder._index.ids, np.arange(count))


def encoder_digest(encoder: Encoder) -> str:
    """Text that two encoders share exactly if they have one class and size, and give each id the same row."""
    if not isinstance(encoder, Vocabulary | IdMap):
        return hashlib.sha256(repr(encoder._describe()).encode()).hexdigest()
    ids = join([_known_ids(encoder)])
    kind, tensors = id_tensors(ids)
    digest = hashlib.sha256(f"{encoder._FORMAT} {len(encoder)} {len(ids)} {kind}".encode())
    for array in tensors.values():
        digest.update(array.dtype.str.encode())
        digest.update(array.data)
    return digest.hexdigest()


def check_overwrite(encoder: Encoder, restored: Encoder) -> None:
    """Refuse what `overwrite` cannot do, and find out whether batches of `encoder` will stay right."""
    if not isinstance(encoder, type(restored)):
        raise ValueError(
            f"cannot restore {restored._NOUN} in the place of {encoder._NOUN}; build the model with "
            f"{restored._NOUN} there"
        )
    same_clock = getattr(encoder, "evicted", 0) == getattr(restored, "evicted", 0)
    if same_clock and encoder_digest(encoder) == encoder_digest(restored):
        restored._token = encoder._token
        if isinstance(encoder, IdMap) and isinstance(restored, IdMap):
            restored._evictions = encoder._evictions


def overwrite(encoder: Encoder, restored: Encoder) -> None:
    """Make `encoder` what `restored` is. Call `check_overwrite` first, and hold ADMITTING and signals."""
    for name in type(restored).__slots__:
        setattr(encoder, name, getattr(restored, name))
    encoder._token = restored._token


def row_moves(old: Encoder, new: Encoder) -> tuple[np.ndarray, np.ndarray] | None:
    """The old and the new row of each id that both encoders know. None if every id keeps its row."""
    if old is new:
        return None
    if isinstance(old, Hasher) and isinstance(new, Hasher) and (len(old), old.seed) == (len(new), new.seed):
        return None
    if not isinstance(old, Vocabulary | IdMap):
        raise ValueError(f"{old!r} does not remember its ids, so their rows cannot follow them to {new!r}")
    ids = _known_ids(old)
    if not len(ids):
        return None
    if not isinstance(new, Vocabulary | IdMap):
        raise ValueError(f"{new!r} may put several ids in one row, so their rows cannot follow them")
    try:
        new_rows = new._find(ids)
    except TypeError as error:
        raise ValueError(f"the two encoders hold different kinds of ids: {error}") from None
    old_rows = np.arange(1, len(ids) + 1, dtype=np.int64)
    if np.array_equal(old_rows, new_rows):
        return None
    known = new_rows > 0
    return old_rows[known], new_rows[known]
