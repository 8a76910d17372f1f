"""Encoders inside another file, such as a collection's."""

from jagged._ids.encoder import Description, Encoder
from jagged._ids.hasher import Hasher
from jagged._ids.id_map import IdMap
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
