"""Gives each row a loss whose weighted mean rises as one metric gets worse, so that a drop can be traced to rows.

For a metric that is a mean, such as recall or MAE, the loss is exact. Any other metric gets the nearest such mean.
"""

from typing import NamedTuple

import numpy as np

from monitor.core.arrays import Bools, Floats, divide, group_sum, ratio
from monitor.stats.linearization import Cases
from monitor.tasks import operating_points
from monitor.tasks.base import Task
from monitor.tasks.metric import Metric


class RowLosses(NamedTuple):
    loss: Floats  # NaN for a row that the metric does not count, such as a negative for recall
    weight: Floats
    bounds: tuple[float, ...] = (0, 1)  # the losses of a perfect row and, if there is one, of the worst possible row
    spill: float = 0  # the part of a faulty row's loss that shows in all other rows


def row_losses(task: Task, metric: Metric, cases: Cases, weight: Floats) -> RowLosses:
    """Returns the losses of the rows of one period."""
    if metric.linearization and metric.linearization.binning.is_mean:
        sign = -1 if metric.better == "higher" else 1
        bounds = (0, sign) if metric.unit == "share" else (0,)
        return RowLosses(sign * metric.linearization.per_row(cases), weight, bounds)
    score, label = cases.output[:, 0], cases.label
    if task.has_numeric_labels:
        return RowLosses(np.abs(score - label) ** (2 if metric.name == "r2" else 1), weight, (0,))
    if metric.needs_probabilities:
        return RowLosses((score - label) ** 2, weight)
    if task.has_positive_class and metric.family in ("auc", "average_precision", *operating_points.FAMILIES):
        counts = ~np.isnan(score + label)
        weight = _balanced(label, weight, counts)
        # A pair in the wrong order is charged to both of its rows.
        return RowLosses(np.where(counts, _misranked(score, label == 1, weight), np.nan), weight, spill=0.5)
    counts = ~np.isnan(label)
    wrong = np.where(counts, cases.served != label, np.nan)
    return RowLosses(wrong, _balanced(label, weight, counts) if metric.support else weight)


def _balanced(label: Floats, weight: Floats, counts: Bools) -> Floats:
    """Rescales the weights so that each class has the same in all."""
    classes, weight = np.nan_to_num(label).astype(np.int64), weight * counts
    return divide(weight, group_sum(classes, weight, 0)[classes])


def _misranked(score: Floats, is_positive: Bools, weight: Floats) -> Floats:
    """Returns the share of the other class that each row is on the wrong side of. Its mean is 1 - AUC."""
    _, rank = np.unique(score, return_inverse=True)
    positives, negatives = (group_sum(rank, weight * side, 0) for side in (is_positive, ~is_positive))
    under = [ratio(np.cumsum(each) - each / 2, each.sum())[rank] for each in (positives, negatives)]
    return np.where(is_positive, 1 - under[1], under[0])
