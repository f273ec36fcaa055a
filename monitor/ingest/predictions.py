"""Reads the output fields of prediction events for a task.

The task says which fields a prediction needs and what they mean (`Task.decode`). This module finds those fields in the
events, and parses them from any of the ways that they are written.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from monitor.config.model import ModelSettings, for_version
from monitor.core.arrays import Bools, Floats
from monitor.ingest import parse
from monitor.ingest.batch import item_field_id
from monitor.ingest.fields import Columns

ClassReader = Callable[[Any], int | None]
"""Returns the position of the class that a value names, or None if the value is missing."""


@dataclass(frozen=True)
class PredictionFields:
    """The `OutputReader` over one batch of a model's predictions. A value that cannot be parsed rejects its event."""

    columns: Columns
    settings: ModelSettings
    versions: pa.Array
    read_class: ClassReader

    def __len__(self) -> int:
        return len(self.columns)

    def numbers(self, name: str) -> Floats:
        return self.columns.numbers(name, parse.number)

    def classes(self, name: str) -> Floats:
        return self.columns.numbers(name, self.read_class)

    def probabilities(self) -> Floats:
        """Reads `probabilities`, a list or a mapping by class. Without it, the columns `proba_<class>` are read."""
        columns, classes = self.columns, self.settings.classes
        probabilities = np.full((len(columns), len(classes)), np.nan)
        if not columns.mapping.is_moved("probabilities"):
            for at, name in enumerate(classes):
                values = columns.raw(f"proba_{name}")
                probabilities[:, at] = columns.parsed(values, parse.number, "bad_probabilities", name)
        for row, given in enumerate(columns.read("probabilities", self._in_class_order)):
            if given is not None:
                probabilities[row] = given
        return probabilities

    def _in_class_order(self, value: Any) -> Floats | None:
        given, classes = parse.structure(value), self.settings.classes
        if not given:
            return None
        if isinstance(given, dict):
            by_position = {self.read_class(key): p for key, p in given.items()}
            given = [by_position.get(at, 0.0) for at in range(len(classes))]
        if len(given) != len(classes):
            raise ValueError(f"{len(given)} probabilities for {len(classes)} classes")
        if set(map(type, given)) != {float}:
            given = [None if p is None else parse.number(p) for p in given]
        return np.array(given, np.float64)

    def item_lists(self, name: str, depth: int) -> list[list[int] | None]:
        def first_items(value: Any) -> list[int] | None:
            given = parse.structure(value)
            if isinstance(given, dict):
                raise ValueError("should be a list of item ids in the order served")
            return None if given is None else [read_item(item) for item in given[:depth]]

        return self.columns.read(name, first_items)

    def thresholds(self) -> Floats:
        encoded = self.versions.dictionary_encode()
        by_version = [for_version(self.settings.threshold, version) for version in encoded.dictionary.to_pylist()]
        thresholds: Floats = np.array(by_version, np.float64)[np.asarray(encoded.indices)]
        return thresholds

    def place(self, name: str) -> str:
        return self.columns.describe(name)

    def require(self, present: Bools, *names: str) -> None:
        wanted = " or ".join(map(self.place, names))
        for row in np.flatnonzero(~present).tolist():
            self.reject(row, "missing_output", f"the prediction has no {wanted}")

    def reject(self, row: int, reason: str, detail: str) -> None:
        self.columns.reject(row, reason, detail)


def read_item(value: Any) -> int:
    """Returns the hash that stands for a ranked item, in a served list and in a judgement alike."""
    if isinstance(value, dict):
        raise ValueError(
            f"an item is an object, {parse.short_repr(value)}; add [*] and its id's key to the field's path"
        )
    item = parse.identifier(value)
    if item is None:
        raise ValueError("an item has no id")
    return item_field_id(item)
