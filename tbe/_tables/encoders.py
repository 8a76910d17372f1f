"""Which encoders a table can take, and which one reads each feature."""

from collections.abc import Iterable, Mapping, Sequence

from jagged import Encoder, Hasher, IdMap, Vocabulary
from tbe._tables.schema import listed
from tbe._tables.table import Table

EncodersByTable = Mapping[str, Encoder] | Mapping[Table, Encoder]


def has_unknown_row(encoder: Encoder | None) -> bool:
    """Whether row 0 stands for all the ids that the encoder does not know."""
    return isinstance(encoder, Vocabulary | IdMap)


def require_room(table: Table, encoder: object) -> None:
    """Every id must get a row that the table has."""
    owner = f"table {table.name!r}, of the features {listed(table.features)}"
    if not isinstance(encoder, Encoder):
        raise TypeError(
            f"{owner}: an encoder must be a Vocabulary, a Hasher or an IdMap, got {type(encoder).__name__}; "
            "apply a function to the column before `encode`"
        )
    if len(encoder) > table.num_embeddings:
        raise ValueError(
            f"{owner}: its {type(encoder).__name__} needs {len(encoder)} rows, but it has "
            f"{table.num_embeddings}; make num_embeddings at least len(encoder)"
        )


def require_fit(table: Table, encoder: Encoder) -> None:
    """As `require_room`; and no known id may get the padding row, which lookups skip."""
    require_room(table, encoder)
    row = table.padding_idx
    if row is not None and row < len(encoder) and (row or not has_unknown_row(encoder)):
        or_zero = "0, which leaves unknown ids out, or " if has_unknown_row(encoder) else ""
        raise ValueError(
            f"table {table.name!r}: its {type(encoder).__name__} would give an id the padding row {row}, "
            f"which lookups skip; make padding_idx {or_zero}a row from len(encoder) on"
        )


def _hash_alike(one: Encoder | None, other: Encoder | None) -> bool:
    return type(one) is Hasher and type(other) is Hasher and (len(one), one.seed) == (len(other), other.seed)


def encoders_by_feature(
    pairs: Iterable[tuple[Table, Encoder | None]],
) -> tuple[dict[str, Encoder], dict[str, str]]:
    """The encoder of each feature that has one, and a message for each whose tables disagree."""
    firsts: dict[str, tuple[Table, Encoder | None]] = {}
    conflicts = {}
    for table, encoder in pairs:
        for feature in table.features:
            first, known = firsts.setdefault(feature, (table, encoder))
            if known is not encoder and not _hash_alike(known, encoder):
                conflicts[feature] = (
                    f"feature {feature!r} feeds the tables {first.name!r} and {table.name!r}, whose encoders "
                    "differ, but a batch holds one row for an id; give both the same encoder, or give each "
                    "its own copy of the column"
                )
    return {feature: known for feature, (_, known) in firsts.items() if known is not None}, conflicts


def checked_encoders(encoders: EncodersByTable | None, tables: Sequence[Table]) -> list[Encoder | None]:
    """A constructor's argument, as the encoder of each table."""
    if encoders is None:
        return [None] * len(tables)
    if not isinstance(encoders, Mapping):
        raise TypeError(f"encoders must be a dict by table name, got {type(encoders).__name__}")
    by_name = {key.name if isinstance(key, Table) else key: value for key, value in encoders.items()}
    names = dict.fromkeys(table.name for table in tables)
    if len(by_name) < len(encoders):
        raise ValueError("encoders names a table twice")
    if unknown := [name for name in by_name if name not in names]:
        raise KeyError(
            f"encoders go by table, not by feature: {listed(unknown)} is not among {listed(names)}"
        )
    found = [by_name.get(name) for name in names]
    for table, encoder in zip(tables, found):
        if encoder is not None:
            require_fit(table, encoder)
    for message in encoders_by_feature(zip(tables, found))[1].values():
        raise ValueError(message)
    return found
