"""What an outcome says, as facts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from monitor.config.model import ModelSettings
from monitor.core.arrays import Array, Bools, Floats, Ints
from monitor.ingest import parse
from monitor.ingest.batch import LABEL, MISSING, NOTHING, RETRACT, value_field_id
from monitor.ingest.fields import Columns
from monitor.ingest.predictions import ClassReader, read_item

MAX_GRADES = 100_000


class OutcomeFields(NamedTuple):
    row: Ints
    slot: Array
    value: Floats

    def where(self, chosen: Bools) -> "OutcomeFields":
        return OutcomeFields(self.row[chosen], self.slot[chosen], self.value[chosen])


def read_facts(columns: Columns, settings: ModelSettings, read_class: ClassReader, carried: bool) -> OutcomeFields:
    """In order of row. A retraction comes before the other facts of its event, so that those stand."""
    parts = []
    if not carried:
        parts.append(_facts(RETRACT, np.where(_retracts(columns), 1, np.nan)))
    if settings.ml_task.has_graded_items:
        parts.append(_judgements(columns, carried))
    elif settings.ml_task.has_labels:
        parts.append(_facts(LABEL, _labels(columns, settings, read_class if settings.classes else parse.number)))
    parts += [
        _facts(value_field_id(name), columns.numbers(name, parse.number, ("values",))) for name in settings.values
    ]
    if columns.mapping.source.format == "debezium" and not carried:
        # A deleted row comes with the values that it had.
        parts[1:] = [part.where(~np.isin(part.row, parts[0].row)) for part in parts[1:]]
    if not carried:
        parts.append(_empty_outcomes(columns, settings, np.concatenate([part.row for part in parts])))
    row, slot, value = (np.concatenate(column) for column in zip(_facts(NOTHING, np.empty(0)), *parts, strict=True))
    order = np.argsort(row, kind="stable")
    return OutcomeFields(row[order], slot[order], value[order])


def _labels(columns: Columns, settings: ModelSettings, read: Callable[[Any], Any]) -> Floats:
    rule = settings.outcomes.label
    if isinstance(rule, dict):
        return columns.numbers(
            "label", partial(_mapped, {parse.normalize(text): to for text, to in rule.items()}, read)
        )
    if rule is None or columns.mapping.kind == "prediction":
        return columns.numbers("label", read)
    return np.where(_retracts(columns), np.nan, np.array(read(rule), np.float64))


def _retracts(columns: Columns) -> Bools:
    return np.asarray(columns.numbers("retract", parse.flag) == 1)


def _mapped(meanings: dict[str | float, str | None], read: Callable[[Any], Any], value: Any) -> Any:
    text = parse.normalize(parse.category(value))
    if text == MISSING or (text in meanings and meanings[text] is None):
        return None
    try:
        return read(meanings.get(text, value))
    except ValueError as error:
        raise ValueError(f"{error}, nor a key of `outcomes.label`") from None


def _facts(slot: int, numbers: Floats) -> OutcomeFields:
    row = np.flatnonzero(~np.isnan(numbers))
    return OutcomeFields(row, np.full(len(row), slot, np.uint64), numbers[row])


def _empty_outcomes(columns: Columns, settings: ModelSettings, filled: Ints) -> OutcomeFields:
    """A null label is an outcome that changes nothing. One with no such field at all is most likely misconfigured."""
    empty = np.flatnonzero(np.bincount(filled, minlength=len(columns)) == 0)
    if len(empty):
        names = [*(settings.ml_task.label_fields or ("label",)), *settings.values]
        present = np.any([columns.has(name, ("values",)) for name in (*names, "retract")], axis=0)
        for row in empty[~present[empty]].tolist():
            columns.reject(row, "missing_label", f"the outcome has no {' or '.join(map(columns.describe, names))}")
    return OutcomeFields(empty, np.full(len(empty), NOTHING, np.uint64), np.zeros(len(empty)))


def _grades(value: Any) -> dict[int, float] | None:
    given = parse.structure(value)
    if given is None:
        return None
    if len(given) > MAX_GRADES:
        raise ValueError(f"it has {len(given):,} items, and the limit is {MAX_GRADES:,}")
    pairs = given.items() if isinstance(given, dict) else ((item, 1.0) for item in given)
    grades = {read_item(item): parse.number(grade) for item, grade in pairs if grade is not None}
    # The label's slot marks the list as judged, even if nothing in it is relevant.
    return {LABEL: 0.0} | {slot: grade for slot, grade in grades.items() if grade is not None}


def _clicked_item(value: Any) -> int | None:
    return read_item(value) if isinstance(value, dict) or parse.optional_id(value) else None


def _judgements(columns: Columns, carried: bool) -> OutcomeFields:
    judged = columns.read("relevance", _grades)
    if not carried:
        clicks = zip(columns.read("item", _clicked_item), columns.read("grade", parse.number), strict=True)
        for row, (item, grade) in enumerate(clicks):
            if item is not None:
                judged[row] = (judged[row] or {}) | {item: 1.0 if grade is None else grade}
    return OutcomeFields(
        np.repeat(np.arange(len(columns)), [len(grades or ()) for grades in judged]),
        np.array([slot for grades in judged if grades for slot in grades], np.uint64),
        np.array([grade for grades in judged if grades for grade in grades.values()], np.float64),
    )
