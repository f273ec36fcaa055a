"""Reads the fields whose meaning depends on the model's task: a prediction's output, and an outcome's content.

For a prediction, the task says which fields it needs and what they mean (`Task.decode`), and `PredictionFields` finds
and parses them. For an outcome, `read_outcome_fields` gives the label, the relevance of items, the business values and
any retraction. `tables.ModelDecoder` puts both into its tables.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from monitor.config.model import DEFAULT_VERSION, ModelSettings, for_version
from monitor.config.spelling import MISSING
from monitor.core.arrays import Array, Bools, Floats, Ints
from monitor.ingest import parse
from monitor.ingest.batch import LABEL, NOTHING, RETRACT, WEIGHT, item_field_id, value_field_id
from monitor.ingest.columns import Columns
from monitor.ingest.fields import VALUE_PARENTS
from monitor.tasks.quantiles import level_of, quantile_name

MAX_GRADES = 100_000
"""The maximum number of items that one outcome may grade."""
MAX_WEIGHT = 1e12

ClassReader = Callable[[Any], int | None]
"""Returns the index of the class that a value names, or None if the value is missing."""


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
        """Read `probabilities`, a list or a mapping by class. Without it, the columns `proba_<class>` are read."""
        columns, classes = self.columns, self.settings.classes
        probabilities = np.full((len(columns), len(classes)), np.nan)
        if not columns.mapping.is_remapped("probabilities"):
            for index, name in enumerate(classes):
                values = columns.raw(f"proba_{name}")
                probabilities[:, index] = columns.parsed(values, parse.number, "bad_probabilities", name)
        for row, given in enumerate(columns.read("probabilities", self._in_class_order)):
            if given is not None:
                probabilities[row] = given
        return probabilities

    def _in_class_order(self, value: Any) -> Floats | None:
        given, classes = parse.structure(value), self.settings.classes
        if not given:
            return None
        if isinstance(given, dict):
            by_index = {self.read_class(key): p for key, p in given.items()}
            given = [by_index.get(index, 0.0) for index in range(len(classes))]
        if len(given) != len(classes):
            raise ValueError(f"{len(given)} probabilities for {len(classes)} classes")
        if set(map(type, given)) != {float}:
            given = [None if p is None else parse.number(p) for p in given]
        return np.array(given, np.float64)

    def quantiles(self, levels: Sequence[int]) -> tuple[Floats, Ints]:
        """Read `quantiles`, a list or a mapping by quantile. An event without it has fields such as `p10`."""
        columns, names = self.columns, [*map(quantile_name, levels)]
        values, lengths = np.full((len(columns), len(levels)), np.nan), np.zeros(len(columns), np.int64)
        lists = []
        if not columns.is_absent_from_batch("quantiles"):
            lists = columns.read("quantiles", partial(_in_level_order, names), reason="bad_quantiles")
            lengths[:] = [len(given or ()) for given in lists]
        for at, name in enumerate(names):
            if not lengths.any():
                values[:, at] = columns.numbers(name, parse.number, reason="bad_quantiles")
            elif not lengths.all():
                # Beside a list, a field such as `p10` may be anything, such as a feature.
                own = [None if length else value for value, length in zip(columns.raw(name), lengths, strict=True)]
                parsed = columns.parsed(own, parse.number, "bad_quantiles", columns.describe(name))
                values[:, at] = np.array(parsed, np.float64)
        if len(rows := np.flatnonzero(lengths == len(levels))):
            values[rows] = np.array([lists[row] for row in rows.tolist()], np.float64)
        return values, lengths

    def item_lists(self, name: str, depth: int) -> list[list[int] | None]:
        def first_items(value: Any) -> list[int] | None:
            given = parse.structure(value)
            if isinstance(given, dict):
                raise ValueError("should be a list of item ids in the order served")
            return None if given is None else [_read_item(item) for item in given[:depth]]

        return self.columns.read(name, first_items)

    def thresholds(self) -> Floats:
        if self.settings.threshold.keys() <= {DEFAULT_VERSION}:
            return np.full(len(self), self.settings.threshold.get(DEFAULT_VERSION, np.nan), np.float64)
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


def _in_level_order(names: Sequence[str], value: Any) -> list[float | None]:
    """Parse an event's quantiles. A mapping's keys that are none of the `names` are ignored."""
    given = parse.structure(value) or []
    if isinstance(given, dict):
        by_name = {_quantile_key(str(key)): number for key, number in given.items()}
        given = [by_name.get(name) for name in names]
    return [None if number is None else parse.number(number) for number in given]


@lru_cache(maxsize=256)
def _quantile_key(key: str) -> str | None:
    """Return the name of the quantile that a mapping's key means: `p5` for 0.05, p5 and P05, and `p2_5` for p2.5."""
    with suppress(ValueError):
        level = level_of(float(key[1:].replace("_", ".")) / 100 if key.startswith(("p", "P")) else float(key))
        return quantile_name(level) if level else None
    return None


def _read_item(value: Any) -> int:
    """Return a ranked item's field id, which is the same in a prediction's list and in an outcome's grades."""
    if isinstance(value, dict):
        raise ValueError(
            f"an item is an object, {parse.short_repr(value)}; add [*] and its id's key to the field's path"
        )
    item = parse.identifier(value)
    if item is None:
        raise ValueError("an item has no id")
    return item_field_id(item)


class OutcomeFields(NamedTuple):
    """The outcome fields of a batch of events, as parallel arrays. An event may have any number of them."""

    row: Ints
    """The index of the event that each outcome field belongs to."""
    field_id: Array
    value: Floats

    def select(self, mask: Bools) -> "OutcomeFields":
        return OutcomeFields(self.row[mask], self.field_id[mask], self.value[mask])


def read_outcome_fields(columns: Columns, settings: ModelSettings, read_class: ClassReader) -> OutcomeFields:
    """Read the outcome fields of a batch, in order of row.

    The batch may be of predictions, which can have their outcome inline. An inline outcome is optional, and cannot be
    a retraction. A separate outcome's retraction comes before its other fields, so that it does not retract them.
    """
    inline, parts = columns.mapping.kind == "prediction", []
    retractions = _one_field(RETRACT, np.empty(0) if inline else np.where(_retracts(columns), 1, np.nan))
    if settings.ml_task.has_graded_items:
        parts.append(_read_judgements(columns, inline))
    elif settings.ml_task.has_labels:
        labels = _read_labels(columns, settings, read_class if settings.classes else parse.number)
        parts.append(_one_field(LABEL, labels))
    for name in settings.values:
        parts.append(_one_field(value_field_id(name), columns.numbers(name, parse.number, VALUE_PARENTS)))
    if columns.mapping.source.format == "debezium":
        # A deleted database row comes with the values that it had, which must not count again.
        parts = [part.select(~np.isin(part.row, retractions.row)) for part in parts]
    parts = [retractions, *parts]
    if not inline:
        parts.append(_empty_outcomes(columns, settings, np.concatenate([part.row for part in parts])))
        if settings.weight:
            parts.append(_one_field(WEIGHT, read_weights(columns, settings.weight)))
    row, field_id, value = (np.concatenate(column) for column in zip(*parts, strict=True))
    order = np.argsort(row, kind="stable")
    return OutcomeFields(row[order], field_id[order], value[order])


def read_weights(columns: Columns, path: str) -> Floats:
    """Read each event's weight, with NaN where it has none. A plain Protobuf field at 0 is none."""
    weights = np.array(columns.parsed(columns.at_path(path), parse.number, "bad_weight", path), np.float64)
    weights[columns.is_zero_by_default(path)] = np.nan
    for row in np.flatnonzero((weights < 0) | (weights > MAX_WEIGHT)).tolist():
        columns.reject(row, "bad_weight", f"{path}: {weights[row]:g} is not a weight from 0 to {MAX_WEIGHT:g}")
    return weights


def _one_field(field_id: int, values: Floats) -> OutcomeFields:
    """Return an outcome field with the id `field_id` for each event whose entry in `values` is not NaN."""
    row = np.flatnonzero(~np.isnan(values))
    return OutcomeFields(row, np.full(len(row), field_id, np.uint64), values[row])


def _retracts(columns: Columns) -> Bools:
    return np.asarray(columns.numbers("retract", parse.flag) == 1)


def _read_labels(columns: Columns, settings: ModelSettings, parse_label: Callable[[Any], Any]) -> Floats:
    """Read the labels under the setting `outcomes.label`, which may map their values or give all outcomes one class."""
    rule = settings.outcomes.label
    if isinstance(rule, dict):
        classes = {parse.normalize(text): name for text, name in rule.items()}
        return columns.numbers("label", partial(_parse_mapped_label, classes, parse_label))
    if rule is None or columns.mapping.kind == "prediction":
        return columns.numbers("label", parse_label)
    return np.where(_retracts(columns), np.nan, np.array(parse_label(rule), np.float64))


def _parse_mapped_label(classes: dict[str | float, str | None], parse_label: Callable[[Any], Any], value: Any) -> Any:
    """Parse a label through the mapping `outcomes.label`.

    A value that maps to None means no label. A value that the mapping lacks is parsed as a class itself.
    """
    key = parse.normalize(parse.category(value))
    if key == MISSING or (key in classes and classes[key] is None):
        return None
    try:
        return parse_label(classes.get(key, value))
    except ValueError as error:
        raise ValueError(f"{error}, nor a key of `outcomes.label`") from None


def _empty_outcomes(columns: Columns, settings: ModelSettings, filled_rows: Ints) -> OutcomeFields:
    """Return the outcome field NOTHING for each outcome that has no other outcome field.

    An outcome whose label is null is valid and changes nothing. An outcome that lacks the label's key altogether is
    rejected, because the model is most likely misconfigured.
    """
    empty = np.flatnonzero(np.bincount(filled_rows, minlength=len(columns)) == 0)
    if len(empty):
        names = [*(settings.ml_task.label_fields or ("label",)), *settings.values]
        present = np.any([columns.has(name, VALUE_PARENTS) for name in (*names, "retract")], axis=0)
        for row in empty[~present[empty]].tolist():
            columns.reject(row, "missing_label", f"the outcome has no {' or '.join(map(columns.describe, names))}")
    return OutcomeFields(empty, np.full(len(empty), NOTHING, np.uint64), np.zeros(len(empty)))


def _read_judgements(columns: Columns, inline: bool) -> OutcomeFields:
    """Read the grades of ranked items: many from `relevance`, or one from `item` and `grade`, as a click gives."""
    judgements = columns.read("relevance", _parse_grades)
    if not inline:
        clicks = zip(columns.read("item", _parse_clicked_item), columns.read("grade", parse.number), strict=True)
        for row, (item, grade) in enumerate(clicks):
            if item is not None:
                judgements[row] = (judgements[row] or {}) | {item: 1.0 if grade is None else grade}
    return OutcomeFields(
        np.repeat(np.arange(len(columns)), [len(grades or ()) for grades in judgements]),
        np.array([field_id for grades in judgements if grades for field_id in grades], np.uint64),
        np.array([grade for grades in judgements if grades for grade in grades.values()], np.float64),
    )


def _parse_grades(value: Any) -> dict[int, float] | None:
    """Parse a mapping from items to grades, or a list of items with the grade 1, into grades by field id."""
    given = parse.structure(value)
    if given is None:
        return None
    if len(given) > MAX_GRADES:
        raise ValueError(f"it has {len(given):,} items, and the limit is {MAX_GRADES:,}")
    pairs = given.items() if isinstance(given, dict) else ((item, 1.0) for item in given)
    grades = {_read_item(item): parse.number(grade) for item, grade in pairs if grade is not None}
    # The field LABEL marks the list as judged, even if nothing in it is relevant.
    return {LABEL: 0.0} | {field_id: grade for field_id, grade in grades.items() if grade is not None}


def _parse_clicked_item(value: Any) -> int | None:
    return _read_item(value) if isinstance(value, dict) or parse.optional_id(value) else None
