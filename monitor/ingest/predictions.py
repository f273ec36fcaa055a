"""What a prediction served, for each task."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from monitor.config.model import ModelSettings, for_version
from monitor.core.arrays import Array, Bools, Floats
from monitor.ingest import parse
from monitor.ingest.batch import item_field_id
from monitor.ingest.fields import Columns

SUM_TOLERANCE = 0.02
"""How far from 1 the probabilities may sum. It allows for rounding, and not for a list cut to its top few."""
NO_CLASS = -1

ClassReader = Callable[[Any], int | None]


@dataclass(frozen=True)
class Outputs:
    served: Array  # the class's position, or NO_CLASS
    output: Array  # a row each: the score, the probabilities, the value, or the hashes of the items
    irregular: dict[str, Bools] = field(default_factory=dict)

    def count_irregular(self, kept: Bools) -> Counter[str]:
        return +Counter({kind: int(np.count_nonzero(marked & kept)) for kind, marked in self.irregular.items()})


def read_outputs(columns: Columns, settings: ModelSettings, versions: pa.Array, read_class: ClassReader) -> Outputs:
    match settings.task:
        case "binary":
            return _binary(columns, settings, versions, read_class)
        case "multiclass":
            return _multiclass(columns, settings.classes, read_class)
        case "ranking":
            return _ranking(columns, max(settings.k))
        case "regression":
            value = columns.numbers("prediction", parse.number)
            _require(columns, ~np.isnan(value), "prediction")
            return Outputs(np.full(len(columns), NO_CLASS), value[:, None])
    return Outputs(np.full(len(columns), NO_CLASS), columns.numbers("score", parse.number)[:, None])


def _floats(values: list[Any]) -> Floats:
    return np.array(values, dtype=np.float64)


def _require(columns: Columns, present: Bools, *names: str) -> None:
    wanted = " or ".join(columns.describe(name) for name in names)
    for row in np.flatnonzero(~present).tolist():
        columns.reject(row, "missing_output", f"the prediction has no {wanted}")


def _binary(columns: Columns, settings: ModelSettings, versions: pa.Array, read_class: ClassReader) -> Outputs:
    scale, thresholds = settings.scale, settings.threshold
    score = columns.numbers("score", parse.number)
    for row in np.flatnonzero((score < scale.low) | (score > scale.high)).tolist():
        wanted = (
            "a probability from 0 to 1; for other scores, set `scores`" if scale.is_probability else "within `scores`"
        )
        columns.reject(row, "bad_score", f"{columns.describe('score')}: {score[row]} is not {wanted}")
    named = columns.numbers("prediction", read_class)
    by_score = np.isnan(named)
    _require(columns, ~(by_score & np.isnan(score)), "score", "prediction")
    encoded = versions.dictionary_encode()
    threshold = _floats([for_version(thresholds, version) for version in encoded.dictionary.to_pylist()])
    threshold = threshold[np.asarray(encoded.indices)]
    served = np.where(by_score, score >= np.nan_to_num(threshold, nan=scale.middle), named)
    return Outputs(served, score[:, None], {"versions_without_threshold": by_score & np.isnan(threshold)})


def _multiclass(columns: Columns, classes: tuple[str, ...], read_class: ClassReader) -> Outputs:
    def in_class_order(value: Any) -> Floats | None:
        given = parse.structure(value)
        if not given:
            return None
        if isinstance(given, dict):
            by_position = {read_class(key): p for key, p in given.items()}
            given = [by_position.get(at, 0.0) for at in range(len(classes))]
        if len(given) != len(classes):
            raise ValueError(f"{len(given)} probabilities for {len(classes)} classes")
        if set(map(type, given)) != {float}:
            given = [None if p is None else parse.number(p) for p in given]
        return _floats(given)

    probabilities = np.full((len(columns), len(classes)), np.nan)
    if not columns.mapping.is_moved("probabilities"):
        for at, name in enumerate(classes):
            probabilities[:, at] = columns.parsed(columns.raw(f"proba_{name}"), parse.number, "bad_probabilities", name)
    for row, found in enumerate(columns.read("probabilities", in_class_order)):
        if found is not None:
            probabilities[row] = found
    for row in np.flatnonzero(((probabilities < 0) | (probabilities > 1)).any(axis=1)).tolist():
        columns.reject(row, "bad_probabilities", "a probability is outside 0 to 1")

    given = ~np.isnan(probabilities).all(axis=1)
    probabilities = np.clip(np.nan_to_num(probabilities), 0, 1)
    named = columns.numbers("prediction", read_class)
    _require(columns, probabilities.any(axis=1) | ~np.isnan(named), "probabilities", "prediction")
    served = np.where(np.isnan(named), probabilities.argmax(axis=1), named)
    sound = np.abs(probabilities.sum(axis=1) - 1) <= SUM_TOLERANCE
    probabilities[~sound] = np.nan
    return Outputs(served, probabilities, {"probabilities_not_summing_to_1": given & ~sound})


def read_item(value: Any) -> int:
    if isinstance(value, dict):
        raise ValueError(
            f"an item is an object, {parse.short_repr(value)}; add [*] and its id's key to the field's path"
        )
    item = parse.identifier(value)
    if item is None:
        raise ValueError("an item has no id")
    return item_field_id(item)


def _ranking(columns: Columns, depth: int) -> Outputs:
    def first_items(value: Any) -> list[int] | None:
        given = parse.structure(value)
        if isinstance(given, dict):
            raise ValueError("should be a list of item ids in the order served")
        return None if given is None else [read_item(item) for item in given[:depth]]

    lists = columns.read("items", first_items)
    _require(columns, np.array([items is not None for items in lists], bool), "items")
    served, repeated = np.zeros((len(columns), depth), np.uint64), np.zeros(len(columns), bool)
    for row, items in enumerate(lists):
        if items and len(set(items)) < len(items):
            # A repeat takes up its place and gains nothing.
            repeated[row] = True
            items = [0 if item in items[:at] else item for at, item in enumerate(items)]
        served[row, : len(items or ())] = items or ()
    return Outputs(np.full(len(columns), NO_CLASS), served, {"lists_with_repeated_items": repeated})
