"""From raw ids to a batch of rows, and the admissions that change maps and tables together."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from jagged import Encoder, IdMap, KeyedJaggedTensor
from jagged._columns.frames import frame_columns
from jagged._containers.keyed_jagged_tensor import as_batch
from jagged._containers.marks import marks_of_encoder
from jagged._ids.id_map import ADMITTING, Admission, prepare_admission
from jagged._ids.raw import RawIds, read_ids
from jagged.backend.devices import CPU, follows_data
from jagged.backend.runtime.signals import signals_held
from tbe._calls.batch import require_current_rows
from tbe._collections.base import Tables, takes_turns
from tbe._tables.editing import prepare_reset
from tbe._tables.encoders import encoders_by_feature
from tbe._tables.schema import listed
from tbe._tables.store import Store

Weights = Mapping[str, object]
Coders = Mapping[str, Callable[[RawIds], np.ndarray]]  # by feature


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
    raw = batch.values()
    if raw.size and raw.dtype.kind not in "iu":
        raise TypeError(f"the ids of {listed(features)} must be integers, but the batch holds {raw.dtype}")
    rows = raw.astype(np.int64)
    marks = dict(batch._marks)
    starts = batch.offset_per_key()
    for feature, start, stop in zip(features, starts, starts[1:]):
        if feature not in coders:
            continue
        if feature in marks:
            raise ValueError(
                f"feature {feature!r} has been encoded already; use the batch as it is, "
                f"or pass rows=[{feature!r}] to encode only the others"
            )
        marks[feature] = marks_of_encoder(coders[feature])
        try:
            if start < stop:
                rows[start:stop] = coders[feature](raw[start:stop])
        except TypeError as error:
            raise TypeError(f"while encoding feature {feature!r}: {error}") from None
    batch = batch._holding(batch._arrays()._replace(values=rows))
    batch._marks = marks
    return batch


def read_batch(
    data: object, features: list[str], coders: Coders, weights: Weights | None
) -> KeyedJaggedTensor:
    if isinstance(data, KeyedJaggedTensor):
        return _from_batch(data, features, coders, weights)
    try:
        return _from_frame(data, features, coders, weights)
    except (TypeError, ValueError, OverflowError) as error:
        for note in vars(error).pop("__notes__", ()):  # it names the column, and a log of str(error) should
            error.args = (f"{note}: {error}",)
        raise


def _chosen(choice: bool | Iterable[str], features: list[str], argument: str) -> set[str]:
    """The features that `admit` or `rows` names."""
    if choice is None or isinstance(choice, bool | np.bool_):
        return set(features if choice else ())
    if isinstance(choice, str) or not isinstance(choice, Iterable):
        raise TypeError(f"{argument} must be a bool or a list of features, got {choice!r}")
    names = list(choice)
    known = set(features) if names else set()
    if unknown := [name for name in names if not isinstance(name, str) or name not in known]:
        raise KeyError(
            f"{argument} names {listed(unknown)}, but the features to encode are {listed(features)}"
        )
    return set(names)


def encode(
    data: object,
    features: list[str],
    encoders: Mapping[str, Encoder],
    rows: bool | Iterable[str],
    weights: Weights | None,
    stand_ins: Coders | None = None,
) -> KeyedJaggedTensor:
    """Read `features` into a batch of marked rows. `stand_ins` are called in place of some encoders."""
    given_as_rows = _chosen(rows, features, "rows")
    coders: Coders = {**encoders, **stand_ins} if stand_ins else encoders
    if not given_as_rows:
        return read_batch(data, features, coders, weights)
    batch = read_batch(data, features, {f: c for f, c in coders.items() if f not in given_as_rows}, weights)
    # Rows that have a mark already keep it, so that they can still be told to be stale.
    current = {f: marks_of_encoder(encoders[f]) for f in given_as_rows if f in encoders}
    batch._marks = current | batch._marks
    return batch


def _set_aside(raw: dict[str, RawIds], feature: str, ids: Sequence[object]) -> np.ndarray:
    """An encoder that keeps the ids for later, and gives stand-ins for their rows."""
    raw[feature] = read_ids(ids).values  # What is no id is refused now, while its sample can be named.
    return np.arange(len(ids))


class Encodes(Tables):
    @follows_data
    def encode(
        self,
        data: object,
        *,
        features: Iterable[str] | None = None,
        rows: bool | Iterable[str] = (),
        admit: bool | Iterable[str] = False,
        weights: Mapping[str, object] | None = None,
    ) -> KeyedJaggedTensor:
        """A host batch of rows, from what `KeyedJaggedTensor.from_frame` takes or a batch of raw integers.

        It reads `features`, by default all that the tables need, and `weights` as `from_frame` does. Other
        columns are ignored. A batch keeps its weights and shared bags, and a shared bag's ids count once.

        `rows` is True, or the features that hold rows already, such as sampled negatives.

        `admit` is True, or the features whose ids an `IdMap` counts; leave out a history, which repeats its
        events. No id that is read is evicted. A row that gets a new owner is reset in every table of that
        map, and an earlier batch that holds such a row is refused from then on.

        >>> from jagged import IdMap
        >>> from tbe import EmbeddingBagCollection, Table
        >>> bags = EmbeddingBagCollection([Table("user", 100, 8)], encoders={"user": IdMap(100)})
        >>> bags.encode({"user": ["ann", "bob", "ann"]}, admit=True).to_lists()
        {'user': [[1], [2], [1]]}
        >>> bags.encode({"user": ["bob", "cy"]}).to_lists()
        {'user': [[2], [0]]}
        """
        if admit is not False:
            return self._encode_and_admit(data, features, rows, admit, weights)
        names, encoders, weights = self._to_encode(features, weights)
        return encode(data, names, encoders, rows, weights)

    def _to_encode(
        self, features: Iterable[str] | None, weights: Weights | None
    ) -> tuple[list[str], dict[str, Encoder], Weights | None]:
        """The features to read, in declared order, with their encoders and weights."""
        plan = self._plan()
        if "encoders" not in plan.cache:
            plan.cache["encoders"] = encoders_by_feature(
                (store.table, store.encoder) for store in plan.stores
            )
        encoders, conflicts = plan.cache["encoders"]
        schema = plan.schema
        if features is None:
            names = list(schema.features)
        else:
            names = list(
                dict.fromkeys(schema.outputs[i].feature for i in schema.places_of_features(features))
            )
            encoders = {name: encoders[name] for name in names if name in encoders}
        for name in conflicts:
            if name in names:
                raise ValueError(conflicts[name])
        if weights is not None:
            if not isinstance(weights, Mapping):
                raise TypeError(f"weights must be a dict by feature, got {type(weights).__name__}")
            unread = schema.features.keys() - names
            weights = {name: source for name, source in weights.items() if name not in unread}
        return names, encoders, weights

    @takes_turns
    def _encode_and_admit(
        self,
        data: object,
        features: Iterable[str] | None,
        rows: bool | Iterable[str],
        admit: bool | Iterable[str],
        weights: Weights | None,
    ) -> KeyedJaggedTensor:
        names, encoders, weights = self._to_encode(features, weights)
        given_as_rows = _chosen(rows, names, "rows")
        counted = _chosen(admit, names, "admit") - given_as_rows
        stores_of = self._stores_of(encoders.get(name) for name in names if name in counted)

        # A map's ids are set aside while the batch is read, since all its features are admitted together.
        raw: dict[str, RawIds] = {
            f: [] for f in encoders if encoders[f] in stores_of and f not in given_as_rows
        }
        stand_ins = {feature: functools.partial(_set_aside, raw, feature) for feature in raw}
        batch = encode(data, names, encoders, given_as_rows, weights, stand_ins)  # type: ignore[arg-type]
        values_of = dict(zip(names, np.split(batch.values(), batch.offset_per_key()[1:-1])))
        features_of: dict[Encoder, list[str]] = {}
        for feature, encoder in encoders.items():
            features_of.setdefault(encoder, []).append(feature)

        with ADMITTING:
            self._reset_evicted_rows()  # Another thread may have admitted while the batch was read.
            admissions = {}
            for id_map, stores in stores_of.items():
                columns = {}
                for feature in features_of[id_map]:
                    if feature in given_as_rows:  # Their ids are looked up too, so that they are not evicted.
                        require_current_rows(batch, feature, stores[0])
                        held = np.unique(values_of[feature])
                        raw[feature] = id_map.decode(held[(held > 0) & (held <= id_map.num_ids)])
                    columns[f"feature {feature!r}"] = raw[feature]
                admission = prepare_admission(id_map, columns, {f"feature {f!r}" for f in counted})
                _refuse_to_evict_from_frozen(id_map, admission, stores)
                admissions[id_map] = admission
                for feature in features_of[id_map]:
                    # An empty part may be the caller's own array, and read-only.
                    if feature not in given_as_rows and len(values_of[feature]):
                        values_of[feature][:] = admission.rows[f"feature {feature!r}"]
            self._admit(admissions, stores_of)
            batch._marks = dict(batch._marks) | {f: marks_of_encoder(encoders[f]) for f in raw}
        return batch

    def _admit(self, admissions: Mapping[IdMap, Admission], stores_of: Mapping[IdMap, list[Store]]) -> None:
        """Change the maps and reset their new rows, together or not at all."""
        new_rows = [
            (store, np.sort(admissions[m].new_rows)) for m, stores in stores_of.items() for store in stores
        ]
        resets = [prepare_reset(self._plan(), store, rows, self._contents.step) for store, rows in new_rows]
        with signals_held():
            for admission in admissions.values():
                admission.apply()
            for reset, (store, rows) in zip(resets, new_rows):
                reset()
                self._note_clock(store)
                self._forget_gradients(store.table.name, rows)

    def _stores_of(self, encoders: Iterable[Encoder | None]) -> dict[IdMap, list[Store]]:
        """The tables that each map's admission resets. All must allow it, even for a batch of known ids."""
        stores: dict[IdMap, list[Store]] = {m: [] for m in encoders if isinstance(m, IdMap)}
        for store in self._contents.stores.values():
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


def _refuse_to_evict_from_frozen(id_map: IdMap, admission: Admission, stores: list[Store]) -> None:
    free_rows = len(id_map) - 1 - id_map.num_ids
    if len(admission.new_rows) > free_rows and all(store.optimizer is None for store in stores):
        raise ValueError(
            f"the IdMap of the frozen {listed(store.table.name for store in stores)} is full, and would "
            "discard trained rows for ids whose rows cannot train; list only the other features in `admit`"
        )
