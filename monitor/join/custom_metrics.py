"""Evaluates a custom metric on joined rows. The model's buckets, its experiments and slices of its rows all do so here.

A prediction counts once it has a label or, in a model without a task, one of the values that the metric reads. If the
settings take a missing label as negative, or a missing value as 0, a prediction that lacks it counts only once mature.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from monitor.aggregates.deltas import DeltaBuilder
from monitor.config.spelling import MISSING, OTHER
from monitor.core.arrays import Array, Bools, Floats, Ints
from monitor.ingest.features import UNREADABLE
from monitor.join.codebook import Codebook
from monitor.join.outcomes import EffectiveOutcomes
from monitor.join.records import own_weights
from monitor.tasks.base import Task
from monitor.tasks.custom import Evaluated, add_custom
from monitor.tasks.definitions import Column, Definition, RowValues
from monitor.tasks.expressions import table_of


@dataclass(frozen=True)
class MetricRows:
    """What one definition needs of some joined rows. A missing outcome is NaN, unless it has been imputed."""

    is_recorded: Bools  # False if the row was stored without the definition's inputs
    served: Array
    output: Array
    label: Floats
    inputs: Mapping[str, Array]  # as a record keeps them
    values: Mapping[str, Floats]
    weights: list[Floats | None]  # the prediction's, and then those of the label and of each value. None is all 1


def evaluate(definition: Definition, task: Task, rows: MetricRows) -> Evaluated:
    size, has_values = len(rows.label), [~np.isnan(rows.values[column.name]) for column in definition.values]
    counts = rows.is_recorded & (~np.isnan(rows.label) if task.has_labels else np.any(has_values, axis=0))
    for column, has_value in zip(definition.values, has_values, strict=True):
        if column.zero_if_absent:
            counts &= has_value
    values = RowValues(np.full(size, np.nan), np.zeros(size), np.zeros(size, bool), np.zeros(size, bool))
    if len(at := np.flatnonzero(counts)):
        columns, is_unreadable = {}, np.zeros(len(at), bool)
        for column in definition.columns:
            columns[column.name], unreadable = _read(column, task, rows, at)
            is_unreadable |= unreadable
        for whole, part in zip(values, definition.evaluate(table_of(columns, len(at)), is_unreadable), strict=True):
            whole[at] = part
    return Evaluated(values, _sampling_weights(rows.weights, size))


def _sampling_weights(candidates: list[Floats | None], size: int) -> Floats | None:
    """Returns the weight of the label's outcome, or else that of a value's outcome, or else the prediction's."""
    if all(each is None for each in candidates):
        return None
    own, *of_outcomes = (np.ones(size) if each is None else each for each in candidates)
    weights = own
    for each in of_outcomes:
        weights = np.where(weights == own, each, weights)
    return weights


def _read(column: Column, task: Task, rows: MetricRows, at: Ints) -> tuple[pa.Array, Bools | bool]:
    """Returns a column of some rows, and marks those where it is unreadable. Missing and unreadable are both NULL."""
    if column.source == "input" and column.type == "text":
        kept = rows.inputs[column.name][at]
        is_unreadable = kept == OTHER.encode()
        return pc.cast(pa.array(kept, mask=is_unreadable | (kept == MISSING.encode())), pa.string()), is_unreadable
    if column.source in ("input", "value"):
        numbers = (rows.inputs if column.source == "input" else rows.values)[column.name][at]
    elif column.source in ("served", "label"):
        numbers = (rows.served if column.source == "served" else rows.label)[at]
    else:
        numbers = rows.output[at, rows.served[at] if column.source == "confidence" else 0]
    if column.names_class:
        return pa.array(task.classes).cast(column.arrow_type).take(numbers.astype(np.int64)), False
    return pa.array(numbers, mask=~np.isfinite(numbers)).cast(column.arrow_type), numbers == UNREADABLE


def evaluate_outcomes(outcomes: EffectiveOutcomes, codebook: Codebook, code: int) -> Evaluated:
    """Evaluates the definition that has this code, with the missing outcomes imputed where the settings say so."""
    definition, records, task = codebook.definitions[code], outcomes.predictions, codebook.settings.ml_task
    value_codes = _value_codes(definition, codebook)
    has_code = np.array([code in version.custom_metrics for version in codebook.settings_versions])
    label_weights = [outcomes.weights()] if task.has_labels else []
    rows = MetricRows(
        has_code[records["settings_version"]],
        records["served"],
        records["output"],
        outcomes.labels.filled(),
        {column.name: codebook.raw_inputs.metric_input(records, column) for column in definition.inputs},
        {name: outcomes.values(value_code).filled() for name, value_code in value_codes.items()},
        [own_weights(records), *label_weights, *map(outcomes.weights, value_codes.values())],
    )
    return evaluate(definition, task, rows)


def _value_codes(definition: Definition, codebook: Codebook) -> dict[str, int]:
    """Returns the codes of the values that a definition reads, even of those that are no longer configured."""
    names = [value.name for value in codebook.values]
    return {column.name: names.index(column.name) for column in definition.values}


def add_outcomes(builder: DeltaBuilder, outcomes: EffectiveOutcomes, codebook: Codebook, code: int) -> None:
    """Counts one metric into a model's cells. `builder` has a row for each prediction."""
    definition, records, task = codebook.definitions[code], outcomes.predictions, codebook.settings.ml_task
    rows, by_row = evaluate_outcomes(outcomes, codebook, code), task.custom_strata(records["served"], records["output"])
    is_imputed = ~outcomes.labels.present & outcomes.labels.zero_if_absent
    for column in map(outcomes.values, _value_codes(definition, codebook).values()):
        is_imputed |= ~column.present & column.zero_if_absent
    for imputed in np.unique(is_imputed).tolist():
        chosen = is_imputed == imputed
        values = RowValues(*(each[chosen] for each in rows.values))
        own = Evaluated(values, None if rows.weights is None else rows.weights[chosen])
        add_custom(builder.subset(chosen, imputed), code, definition, own, by_row[chosen])
