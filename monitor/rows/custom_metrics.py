"""Evaluates a custom metric on stored rows.

The rows have their features and segments, so the present definition also applies to rows from before it was written.
"""

import numpy as np

from monitor.core.arrays import Array
from monitor.join.custom_metrics import MetricRows, evaluate
from monitor.join.raw_inputs import as_bytes
from monitor.rows.reader import Rows
from monitor.tasks.base import Task
from monitor.tasks.custom import Evaluated
from monitor.tasks.definitions import Definition


def input_names(task: Task) -> set[str]:
    """Returns the features and segments that the task's custom metrics read."""
    return {column.name for metric in task.custom for column in metric.definition.inputs}


def evaluate_rows(definition: Definition, task: Task, rows: Rows, rate: Array) -> Evaluated:
    """Leaves out the rows from before one of the definition's columns was configured. `rate` multiplies the weights."""
    is_recorded, inputs, fields = np.ones(len(rows), bool), {}, rows.segments | rows.features
    for column in (*definition.inputs, *definition.values):
        if column.name in rows.unrecorded:
            is_recorded &= ~rows.unrecorded[column.name]
    for column in definition.inputs:
        inputs[column.name] = as_bytes(fields[column.name]) if column.type == "text" else fields[column.name]
    label_weights = [rows.label_weight] if task.has_labels else []
    weights = rows.weight, *label_weights, *(rows.value_weights[column.name] for column in definition.values)
    joined = rows.served, rows.output, rows.label, inputs, rows.values
    return evaluate(definition, task, MetricRows(is_recorded, *joined, [each * rate for each in weights]))
