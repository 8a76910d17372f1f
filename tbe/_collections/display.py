"""A collection's displays. They describe the tables, and read none of them."""

from collections.abc import Sequence

from jagged._containers import html
from jagged._containers.printing import abridged, printable
from jagged.backend.runtime.memory import format_bytes
from tbe._tables.store import Store

_TABLES = 20  # the most that are shown
_FEATURES = 4  # likewise, for each table


def _state_bytes(store: Store) -> int:
    return sum(array.nbytes for array in store.state.values())


def _optimizer(store: Store) -> str:
    if store.optimizer is None:
        return html.faint("frozen")
    lr = getattr(store.optimizer, "lr", None)
    rate = html.faint(f" lr={lr:.3g}") if isinstance(lr, int | float) else ""
    return html.name(type(store.optimizer).__name__) + rate


def _row(store: Store, colour: int, pooled: bool) -> list[str]:
    about = store.table
    features = [html.box(html.name(feature), colour) for feature in list(about.features)[:_FEATURES]]
    if len(about.features) > _FEATURES:
        features.append(html.faint(f"+{len(about.features) - _FEATURES:,}"))
    if store.encoder is not None:
        features.append(html.faint("by ") + html.name(type(store.encoder).__name__))
    return [
        html.name(about.name),
        f"{about.num_embeddings:,}",
        f"{about.embedding_dim:,}",
        f"{store.packed.bits}-bit" if store.packed else str(about.dtype),
        " ".join(features),
        " / ".join(dict.fromkeys(map(about.pooling_of, about.features))) if pooled else html.faint("none"),
        _optimizer(store),
        format_bytes(store.weights.nbytes),
        format_bytes(_state_bytes(store)) if store.state else html.faint("none"),
    ]


def as_html(title: str, stores: Sequence[Store], device: str, step: int, pooled: bool) -> str:
    rows = [_row(store, colour, pooled) for colour, store in enumerate(stores[:_TABLES])]
    if len(stores) > _TABLES:
        rows.append([html.faint(f"+{len(stores) - _TABLES:,} more")])
    size = sum(store.weights.nbytes + _state_bytes(store) for store in stores)
    facts = [html.count(len(stores), "table"), format_bytes(size), device, f"step {step:,}"]
    head = ["table", "rows", "dim", "dtype", "features", "pooling", "optimizer", "weights", "state"]
    return html.table(html.name(title), facts, head, rows)


def as_text(title: str, stores: Sequence[Store], device: str) -> str:
    def line(store: Store) -> str:
        table = store.table
        size = store.weights.nbytes + _state_bytes(store)
        names = list(table.features)
        features = ", ".join(abridged(len(names), lambda i: f"'{printable(names[i])}'"))
        trained = "frozen" if store.optimizer is None else printable(type(store.optimizer).__name__)
        encoder = "" if store.encoder is None else f" by {printable(type(store.encoder).__name__)}"
        shape = f"{table.num_embeddings:,} x {table.embedding_dim}"
        about = f"{shape}, features [{features}]{encoder}, {trained}, {format_bytes(size)}"
        return f"  {printable(table.name)}: {about}"

    lines = [*map(line, stores[:12]), *["  ..."] * (len(stores) > 12)]
    return "\n".join([f"{title}({len(stores)} table(s) on {device}", *lines, ")"])
