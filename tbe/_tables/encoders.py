"""Which encoders a table can take, and which one reads each feature."""

from collections.abc import Iterable, Mapping, Sequence

from jagged import Encoder, Hasher, IdMap, Vocabulary
from jagged._ids.embedded import moved_ids
from jagged.backend.caller import warn
from tbe._tables.schema import listed
from tbe._tables.table import Table

EncodersByTable = Mapping[str, Encoder] | Mapping[Table, Encoder]


def require_fit(table: Table, encoder: object) -> None:
    """Every id must get a row that the table has, and that no lookup skips by chance."""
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
    if isinstance(encoder, IdMap) and 0 < (table.padding_idx or 0) < len(encoder):
        raise ValueError(
            f"{owner}: its IdMap would give an id the padding row {table.padding_idx}; "
            "make padding_idx 0, which leaves unknown ids out, or a row from len(encoder) on"
        )


def check_encoder(table: Table, encoder: Encoder) -> None:
    """`require_fit`, and a warning of what is allowed but seldom meant."""
    require_fit(table, encoder)
    row = table.padding_idx
    if row is not None and row < len(encoder) and (row or isinstance(encoder, Hasher)):
        lost = f"the id {encoder.decode(row).item()!r:.60}" if isinstance(encoder, Vocabulary) else "some ids"
        warn(
            f"table {table.name!r}: its {type(encoder).__name__} gives {lost} the padding row {row}, which "
            "lookups skip; if that is not meant, make padding_idx a row from len(encoder) on",
            UserWarning,
        )


def check_successor(table: Table, old: Encoder, new: Encoder) -> None:
    """Rows stay where they are, so ids must too."""
    if moved := moved_ids(old, new):
        warn(
            f"table {table.name!r}: the new encoder moves {moved} away from the rows that they trained; "
            "`vocabulary.extend` keeps every id's row",
            UserWarning,
        )


def encoders_by_feature(
    pairs: Iterable[tuple[Table, Encoder | None]],
) -> tuple[dict[str, Encoder], dict[str, str]]:
    """The encoder of each feature that has one, and a message for each whose tables disagree."""
    firsts: dict[str, tuple[Table, Encoder | None]] = {}
    conflicts = {}
    for table, encoder in pairs:
        for feature in table.features:
            first, known = firsts.setdefault(feature, (table, encoder))
            hash_alike = type(known) is type(encoder) is Hasher and not moved_ids(known, encoder)  # type: ignore[arg-type]
            if known is not encoder and not hash_alike:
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
            check_encoder(table, encoder)
    for message in encoders_by_feature(zip(tables, found))[1].values():
        raise ValueError(message)
    return found
