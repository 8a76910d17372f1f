"""What a list of tables takes and gives, whatever memory is behind it."""

import collections
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from jagged._containers.printing import abridged
from tbe._tables.table import Pooling, Table, repeats


class Output(NamedTuple):
    """One feature looked up in one table."""

    key: str
    feature: str
    table: Table
    pooling: Pooling


def listed(names: Iterable[object]) -> str:
    """Names for a message, however many there are."""
    items = list(names)
    return f"[{', '.join(abridged(len(items), lambda i: repr(items[i]), 10))}]"


class Schema:
    """Outputs in declared order. Without pooling, each id is a bag of its own."""

    def __init__(self, outputs: Sequence[Output], pooled: bool) -> None:
        self.outputs = tuple(outputs)
        self.pooled = pooled
        self.keys = tuple(output.key for output in outputs)
        self.dims = tuple(output.table.embedding_dim for output in outputs)
        self.width = sum(self.dims)
        self.features = collections.Counter[str]()  # with their uses
        self.copies: list[int] = []  # for each output, how many earlier ones read its feature
        self.by_max = next((output.table for output in outputs if output.pooling == "max"), None)
        self._places: dict[str, list[int]] = {}  # of the outputs that a key or a feature names
        for place, output in enumerate(outputs):
            self.copies.append(self.features[output.feature])
            self.features[output.feature] += 1
            for name in {output.key, output.feature}:
                self._places.setdefault(name, []).append(place)

    @staticmethod
    def of(tables: Sequence[Table], pooled: bool = True) -> "Schema":
        """A feature that feeds several tables is keyed `feature@table`."""
        uses = collections.Counter(feature for table in tables for feature in table.features)
        outputs = [
            Output(f"{f}@{t.name}" if uses[f] > 1 else f, f, t, t.pooling_of(f) if pooled else "sum")
            for t in tables
            for f in t.features
        ]
        for key, count in collections.Counter(output.key for output in outputs).items():
            if count > 1:
                raise ValueError(f"two outputs would both be named {key!r}; rename a feature or a table")
        return Schema(outputs, pooled)

    def only(self, places: Sequence[int]) -> "Schema":
        return Schema([self.outputs[place] for place in places], self.pooled)

    def places_of_features(self, features: Iterable[str]) -> tuple[int, ...]:
        """The outputs that a `features` argument asks for."""
        if isinstance(features, str) or not isinstance(features, Iterable):
            raise TypeError(f"features must be a list of names, got {features!r}")
        places: set[int] = set()
        for name in features:
            if name not in self._places:
                raise KeyError(f"no table has the feature {name!r}; the features are {listed(self.features)}")
            places.update(self._places[name])
        if not places:
            raise ValueError(f"features must name at least one of {listed(self.features)}")
        return tuple(sorted(places))

    def places_of_keys(self, keys: Collection[str], argument: str) -> tuple[int, ...]:
        """The outputs that the keys of a dict of gradients name."""
        places = {place for key in keys for place in self._places.get(key, ()) if self.keys[place] == key}
        if not places or len(places) != len(keys):
            raise ValueError(
                f"{argument} must have one or more of the output's keys {listed(self.keys)}, "
                f"got {listed(keys)}"
            )
        return tuple(sorted(places))

    def positions(self, keys: tuple[str, ...]) -> dict[str, int]:
        """Where each feature is among a batch's keys."""
        last = {key: position for position, key in enumerate(keys)}
        for _, feature, table, _ in self.outputs:
            if feature not in last:
                raise KeyError(
                    f"table {table.name!r} needs the feature {feature!r}; the batch has {listed(keys)}"
                )
        return {feature: last[feature] for feature in self.features}

    def samples(self, keys: tuple[str, ...], strides: tuple[int, ...]) -> int:
        """The batch size, on which the features of a pooled lookup must agree."""
        sizes = {feature: strides[position] for feature, position in self.positions(keys).items()}
        if len(set(sizes.values())) > 1:
            raise ValueError(
                "a pooled lookup needs one batch size, or inverse_indices; "
                f"the features have {listed(sizes.items())}"
            )
        return max(sizes.values())


def checked_tables(tables: Iterable[Table]) -> list[Table]:
    if isinstance(tables, set | frozenset):
        raise TypeError(
            "tables must be a list: a set's order, and so the output's, changes between processes"
        )
    found = list(tables) if isinstance(tables, Iterable) else tables
    if not isinstance(found, list) or not all(isinstance(table, Table) for table in found):
        raise TypeError(f"tables must be a list of tbe.Table, got {found!r:.500}")
    names = [table.name for table in found]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"a collection needs one or more tables with different names, {repeats(names)}")
    Schema.of(found)
    return found
