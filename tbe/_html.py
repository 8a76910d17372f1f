"""A collection's notebook display. It describes the tables, and reads none of them."""

from collections.abc import Sequence

from jagged._containers.html import box, count, faint, name, table
from jagged.backend.runtime.memory import format_bytes
from tbe._tables.quantized import Quantized
from tbe._tables.store import Store

_TABLES, _FEATURES = 20, 4  # the most that is shown


def _state_bytes(store: Store) -> int:
    return sum(array.nbytes for array in store.state.values())


def _optimizer(store: Store) -> str:
    if store.optimizer is None:
        return faint("frozen")
    lr = getattr(store.optimizer, "lr", None)
    rate = faint(f" lr={lr:.3g}") if isinstance(lr, int | float) else ""
    return name(type(store.optimizer).__name__) + rate


def _row(store: Store, colour: int, pooled: bool) -> list[str]:
    about = store.table
    features = [box(name(feature), colour) for feature in about.features[:_FEATURES]]
    if len(about.features) > _FEATURES:
        features.append(faint(f"+{len(about.features) - _FEATURES:,}"))
    return [
        name(about.name),
        f"{about.num_embeddings:,}",
        f"{about.embedding_dim:,}",
        f"{store.packed.bits}-bit" if isinstance(store.packed, Quantized) else about.dtype,
        " ".join(features),
        about.pooling if pooled else faint("none"),
        _optimizer(store),
        format_bytes(store.weights.nbytes),
        format_bytes(_state_bytes(store)) if store.state else faint("none"),
    ]


def collection(title: str, stores: Sequence[Store], device: str, step: int, pooled: bool) -> str:
    rows = [_row(store, colour, pooled) for colour, store in enumerate(stores[:_TABLES])]
    if len(stores) > _TABLES:
        rows.append([faint(f"+{len(stores) - _TABLES:,} more")])
    size = sum(store.weights.nbytes + _state_bytes(store) for store in stores)
    facts = [count(len(stores), "table"), format_bytes(size), device, f"step {step:,}"]
    head = ["table", "rows", "dim", "dtype", "features", "pooling", "optimizer", "weights", "state"]
    return table(name(title), facts, head, rows)
