"""Encoders as parts of a collection: in its file, and in one another's place."""

import numpy as np

from jagged._ids.encoder import Description, Encoder
from jagged._ids.hasher import Hasher
from jagged._ids.id_map import ADMITTING, IdMap
from jagged._ids.raw import take
from jagged._ids.stored import Read, Tensors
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
    """The inverse of `encoder_tensors`. Read-only arrays are taken for mapped, and are left unread."""
    if (cls := _CLASSES.get(description["class"])) is None:
        raise ValueError(f"it holds an encoder of the unknown class {description['class']!r}")
    encoder = cls.__new__(cls)
    encoder._restore(description, read)
    return encoder


def row_moves(old: Encoder, new: Encoder) -> tuple[np.ndarray, np.ndarray] | None:
    """The old and the new row of each id that both encoders know. None if every id keeps its row."""
    if old is new:
        return None
    if isinstance(old, Hasher) and isinstance(new, Hasher) and (len(old), old.seed) == (len(new), new.seed):
        return None
    if not isinstance(old, Vocabulary | IdMap):
        raise ValueError(f"{old!r} does not remember its ids, so their rows cannot follow them to {new!r}")
    with ADMITTING:
        ids = old._index.ids[: old.num_ids if isinstance(old, IdMap) else None]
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


def moved_ids(old: Encoder, new: Encoder) -> str:
    """Words for the ids to which `new` gives other rows than `old` does; none if it keeps them all."""
    if old is new:
        return ""
    if not isinstance(old, Vocabulary | IdMap):
        alike = isinstance(old, Hasher) and isinstance(new, Hasher) and old.seed == new.seed
        return "" if alike and len(old) == len(new) else "hashed ids"
    with ADMITTING:
        ids = old._index.ids if isinstance(old, Vocabulary) else take(old._index.ids, np.arange(old.num_ids))
    try:
        moved = int(np.count_nonzero(new._find(ids) != np.arange(1, len(ids) + 1)))
    except TypeError:  # it holds another kind of id
        moved = len(ids)
    return f"{moved:,} of {len(ids):,} ids" if moved else ""
