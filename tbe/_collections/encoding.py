"""From raw ids to a batch of rows, and the admissions that change maps and tables together."""

import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from jagged import Encoder, IdMap, KeyedJaggedTensor
from jagged._columns.frames import frame_columns
from jagged._containers.view import as_batch
from jagged._ids.id_map import ADMITTING, prepare_admission
from jagged._ids.raw import RawIds, read_ids
from jagged.backend.caller import warn
from jagged.backend.devices import CPU
from jagged.backend.runtime.commit import Commit
from tbe._engine.editing import reset_rows
from tbe._engine.engine import Engine, Snapshot
from tbe._tables.encoders import encoders_by_feature
from tbe._tables.schema import listed
from tbe._tables.store import Store

Weights = Mapping[str, object]
Coders = Mapping[str, Callable[[RawIds], np.ndarray]]  # by feature

_with_id_maps: "weakref.WeakSet[Encoding]" = weakref.WeakSet()  # ADMITTING guards it


def _columns(frame: object, features: list[str]) -> dict[str, object]:
    try:
        return dict(frame_columns(frame, features))
    except KeyError as error:
        raise KeyError(
            f"cannot encode: {error.args[0]}; add it, or list only the features to read in `features`"
        ) from None


def _from_frame(
    frame: object, features: list[str], coders: Coders, weights: Weights | None
) -> KeyedJaggedTensor:
    sources = [source for source in weights.values() if isinstance(source, str)] if weights else []
    columns = _columns(frame, features + sources)
    if weights:  # `from_frame` makes no key of a column that it is told holds weights
        keys = set(features)
        weights = {f: columns[w] if isinstance(w, str) and w in keys else w for f, w in weights.items()}
    return KeyedJaggedTensor.from_frame(columns, weights=weights, encoders=coders)


def _from_batch(
    batch: KeyedJaggedTensor, features: list[str], coders: Coders, weights: Weights | None
) -> KeyedJaggedTensor:
    """Bags that samples share stay shared."""
    places = _columns({key: place for place, key in enumerate(batch.keys())}, features)
    batch = as_batch(batch).to(CPU).permute(np.array([*places.values()]))
    batch = batch.with_weights(weights) if weights else batch  # type: ignore[arg-type]
    raw, starts = batch.values(), batch.offset_per_key()
    if raw.size and raw.dtype.kind not in "iu":
        raise TypeError(f"the ids of {listed(features)} must be integers, but the batch holds {raw.dtype}")
    rows = raw.astype(np.int64)
    for feature, start, stop in zip(features, starts, starts[1:]):
        if feature in coders and start < stop:
            try:
                rows[start:stop] = coders[feature](raw[start:stop])
            except TypeError as error:
                raise TypeError(f"while encoding feature {feature!r}: {error}") from None
    strides = batch.stride_per_key() if batch.variable_stride_per_key() else None
    layout = {"stride_per_key": strides, "inverse_indices": batch.inverse_indices_or_none()}
    return KeyedJaggedTensor(features, rows, batch.weights_or_none(), offsets=batch.offsets(), **layout)  # type: ignore[arg-type]


def _read(data: object, features: list[str], coders: Coders, weights: Weights | None) -> KeyedJaggedTensor:
    if isinstance(data, KeyedJaggedTensor):
        return _from_batch(data, features, coders, weights)
    try:
        return _from_frame(data, features, coders, weights)
    except (TypeError, ValueError, OverflowError) as error:
        for note in vars(error).pop("__notes__", ()):  # it names the column, and a log of str(error) should
            error.args = (f"{note}: {error}",)
        raise


def _counted(admit: bool | Iterable[str], features: list[str]) -> set[str]:
    if admit is None or isinstance(admit, bool | np.bool_):
        return set(features if admit else ())
    if isinstance(admit, str) or not isinstance(admit, Iterable):
        raise TypeError(f"admit must be a bool or a list of features, got {admit!r}")
    names, known = list(admit), set(features)
    if unknown := [name for name in names if not isinstance(name, str) or name not in known]:
        raise KeyError(f"admit names {listed(unknown)}, but the features to encode are {listed(features)}")
    return set(names)


def _set_aside(raw: dict[str, RawIds], feature: str, ids: Sequence[object]) -> np.ndarray:
    """An encoder that keeps the ids for later, and gives stand-ins for their rows."""
    raw[feature] = read_ids(ids).values  # refused now, what is no id is reported with its sample
    return np.arange(len(ids))


class _Pending(NamedTuple):
    """A feature whose rows wait for an admission."""

    label: str
    ids: RawIds
    counts: bool
    rows: np.ndarray  # its part of the batch's values


class Encoding:
    """A collection's encoders at work. It notices rows that changed owner without being reset."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._known: tuple[object, dict[str, Encoder], dict[str, str]] = (None, {}, {})
        self._evictions: dict[str, tuple[IdMap, int]] = {}  # by table: those that its rows have followed
        for store in engine.now.stores.values():
            self.catch_up(store)

    def catch_up(self, store: Store) -> None:
        """Take a table's rows to be right for its encoder as that is now."""
        if isinstance(store.encoder, IdMap):
            with ADMITTING:
                self._evictions[store.table.name] = store.encoder, store.encoder.evicted
                _with_id_maps.add(self)
        else:
            self._evictions.pop(store.table.name, None)

    def warn_if_stale(self) -> None:
        if all(id_map.evicted == seen for id_map, seen in list(self._evictions.values())):
            return
        with ADMITTING:  # our own admission may have been under way
            for name, (id_map, seen) in list(self._evictions.items()):
                if id_map.evicted != seen:
                    warn(
                        f"the IdMap of table {name!r} has evicted {id_map.evicted - seen:,} id(s) outside "
                        "this collection, so new ids have rows that others trained; admit through this "
                        "collection's `encode`, or pass the new rows to its `reset_rows`",
                        UserWarning,
                    )
                    self._evictions[name] = id_map, id_map.evicted

    def _wanted(
        self, features: Iterable[str] | None, weights: Weights | None
    ) -> tuple[list[str], dict[str, Encoder], Weights | None]:
        """The features to read, in declared order, with their encoders and weights."""
        now, (stores, encoders, conflicts) = self._engine.now, self._known
        if stores is not now.stores:
            encoders, conflicts = encoders_by_feature((s.table, s.encoder) for s in now.stores.values())
            self._known = now.stores, encoders, conflicts
        schema = now.plan.schema
        if features is None:
            names = list(schema.features)
        else:
            names = list({schema.outputs[place].feature: 0 for place in schema.places_of_features(features)})
            encoders = {name: encoders[name] for name in names if name in encoders}
        for name in names if conflicts else ():
            if name in conflicts:
                raise ValueError(conflicts[name])
        if weights is not None:
            if not isinstance(weights, Mapping):
                raise TypeError(f"weights must be a dict by feature, got {type(weights).__name__}")
            unread = schema.features.keys() - names
            weights = {name: source for name, source in weights.items() if name not in unread}
        return names, encoders, weights

    def encode(
        self,
        data: object,
        features: Iterable[str] | None,
        admit: bool | Iterable[str],
        weights: Weights | None,
    ) -> KeyedJaggedTensor:
        if self._evictions:
            self.warn_if_stale()
        if admit is False:
            return _read(data, *self._wanted(features, weights))
        with self._engine.lock():  # so that no resize brings another encoder
            names, encoders, weights = self._wanted(features, weights)
            counted = _counted(admit, names)
            maps = self._tables_of(encoders.get(f) for f in names if f in counted)
            raw: dict[str, RawIds] = {f: [] for f, encoder in encoders.items() if encoder in maps}
            coders = {**encoders, **{f: functools.partial(_set_aside, raw, f) for f in raw}}
            batch = _read(data, names, cast(Coders, coders), weights)
            spans = dict(zip(names, np.split(batch.values(), batch.offset_per_key()[1:-1])))
            reads: dict[Encoder, list[_Pending]] = {id_map: [] for id_map in maps}
            for f, ids in raw.items():
                reads[encoders[f]].append(_Pending(f"feature {f!r}", ids, f in counted, spans[f]))
            if maps:
                with ADMITTING:
                    self._engine.change(functools.partial(self._admit, maps, reads))
        return batch

    def _admit(
        self,
        maps: dict[IdMap, list[Store]],
        reads: dict[Encoder, list[_Pending]],
        now: Snapshot,
        commit: Commit,
    ) -> Snapshot:
        """Fill in the batch's rows, and put the admissions and then the resets into one commit."""
        others = [other._evictions.copy().values() for other in _with_id_maps if other is not self]
        elsewhere, resets = {id_map for pairs in others for id_map, _ in pairs}, []
        for id_map, stores in maps.items():
            columns = {read.label: read.ids for read in reads[id_map]}
            counted = {read.label for read in reads[id_map] if read.counts}
            admission = prepare_admission(id_map, columns, counted)
            for read in reads[id_map]:
                if len(read.rows):  # else it may be the caller's own array, and read-only
                    read.rows[:] = admission.rows[read.label]
            commit.calls += admission.commit
            self._follow(commit, id_map, stores, len(admission.new_rows), id_map in elsewhere)
            resets += [(store.table.name, admission.new_rows) for store in stores]
        for table, rows in resets:
            reset_rows(self._engine, now, commit, table, rows)
        return now

    def _tables_of(self, encoders: Iterable[Encoder | None]) -> dict[IdMap, list[Store]]:
        """The tables that each map's admission resets. All must allow it, even for a batch of known ids."""
        stores: dict[IdMap, list[Store]] = {m: [] for m in encoders if isinstance(m, IdMap)}
        for store in self._engine.now.stores.values():
            if not isinstance(store.encoder, IdMap) or store.encoder not in stores:
                continue
            stores[store.encoder].append(store)
            failure = f"cannot admit ids of {listed(store.table.features)}: table {store.table.name!r} is"
            if type(store.encoder).__call__ is not IdMap.__call__:
                raise TypeError(
                    f"{failure} read by a {type(store.encoder).__name__}, whose own `__call__` an admission "
                    "would pass by; use an IdMap, and change the column before `encode`"
                )
            if store.packed is not None:
                raise TypeError(f"{failure} quantized, for inference only; encode without `admit`")
            if store.read_only:
                raise ValueError(
                    f"{failure} read-only; encode without `admit`, or load it with mmap_mode='c' or None"
                )
        return stores

    def _follow(
        self, commit: Commit, id_map: IdMap, stores: list[Store], new_rows: int, shared: bool
    ) -> None:
        """Note an admission's evictions, and warn of rows that it leaves wrong."""
        evictions = new_rows - (len(id_map) - 1 - id_map.num_ids)
        if evictions <= 0:
            return
        names = [store.table.name for store in stores]
        if shared:
            warn(
                f"the IdMap of {listed(names)} is evicting ids, but it also serves another collection, whose "
                "rows are not reset; keep its tables in one collection, or give the other a deep copy of it",
                UserWarning,
            )
        if all(store.optimizer is None for store in stores):
            warn(
                f"the IdMap of the frozen {listed(names)} is evicting ids, for new ones whose rows will not "
                "train; list only the other features in `admit`",
                UserWarning,
            )
        commit.add(self._evictions.update, dict.fromkeys(names, (id_map, id_map.evicted + evictions)))
