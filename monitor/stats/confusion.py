"""Metrics of the confusion matrix, with their intervals, for any number of classes.

Each function returns one estimate per group. In a binary model, class 1 is the positive class.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import CellLayout
from monitor.core.arrays import Array, Floats, Ints, group_sum, ratio
from monitor.stats.intervals import Estimate, Interval, bounded, difference, proportion, widened

MATRIX = CellLayout({"label": 10, "served": 10})
"""Numbers the cells of a confusion matrix by the true class and the class that was served."""


@dataclass(frozen=True)
class Gradient:
    """A metric's value for each group, and its derivative by the count of each occupied cell."""

    value: Floats
    slope: Floats


@dataclass(frozen=True)
class Confusion:
    """The confusion matrix of each group, as its occupied cells.

    `right`, `actual` and `predicted` count, for each class, the correct predictions, the labels and the predictions.
    They have the shape (groups, classes).
    """

    histogram: GroupedHistogram
    classes: int

    @property
    def label(self) -> Ints:
        return MATRIX.unpack(self.histogram.cell, "label")

    @property
    def served(self) -> Ints:
        return MATRIX.unpack(self.histogram.cell, "served")

    @cached_property
    def right(self) -> Floats:
        return self._by_class(self.label, self.histogram.count * (self.label == self.served))

    @cached_property
    def actual(self) -> Floats:
        return self._by_class(self.label, self.histogram.count)

    @cached_property
    def predicted(self) -> Floats:
        return self._by_class(self.served, self.histogram.count)

    def _by_class(self, which: Ints, counts: Floats) -> Floats:
        size = self.histogram.size * self.classes
        return group_sum(self.histogram.group * self.classes + which, counts, size).reshape(-1, self.classes)

    def gradient(self, value: Floats, by_right: Array, by_actual: Array, by_predicted: Array) -> Gradient:
        """Applies the chain rule to a metric's derivatives by `right`, `actual` and `predicted`.

        The metric must be scale-invariant: it stays the same when all counts are multiplied by one number.
        """
        group, label, served = self.histogram.group, self.label, self.served
        slope = by_right[group, label] * (label == served) + by_actual[group, label] + by_predicted[group, served]
        return Gradient(value[:, 0], slope)

    def variance(self, metric: Gradient) -> Floats:
        """Returns the metric's sampling variance by the delta method."""
        return self.histogram.total(self.histogram.count * metric.slope**2)

    def for_group(self, group: int) -> "Confusion":
        return Confusion(self.histogram.for_group(group), self.classes)

    def matrix(self, group: int) -> Ints:
        """Returns one group's full matrix, with a row for each true class."""
        counts = np.zeros((self.classes, self.classes), np.int64)
        own = self.for_group(group)
        counts[own.label, own.served] = own.histogram.count
        return counts

    def most_confused(self, group: int, limit: int) -> list[tuple[int, int, int]]:
        """Returns the commonest mistakes, as (label, class served, count)."""
        own = self.for_group(group)
        wrong = np.flatnonzero(own.label != own.served)
        top = wrong[np.argsort(-own.histogram.count[wrong], kind="stable")[:limit]]
        return list(
            zip(own.label[top].tolist(), own.served[top].tolist(), map(int, own.histogram.count[top]), strict=True)
        )


def accuracy(confusion: Confusion) -> Estimate:
    return proportion(confusion.right.sum(axis=1), confusion.histogram.n)


def positive_rate(confusion: Confusion) -> Estimate:
    return proportion(confusion.actual[:, 1], confusion.histogram.n)


def precision(confusion: Confusion, class_index: int | slice = 1) -> Estimate:
    return proportion(confusion.right[:, class_index], confusion.predicted[:, class_index])


def recall(confusion: Confusion, class_index: int | slice = 1) -> Estimate:
    return proportion(confusion.right[:, class_index], confusion.actual[:, class_index])


def specificity(confusion: Confusion) -> Estimate:
    return recall(confusion, class_index=0)


def f1(confusion: Confusion, class_index: int | slice = 1) -> Estimate:
    """F1 = 2J / (1 + J), where the Jaccard index J = TP / (TP + FP + FN) is a plain proportion."""
    right, either = (
        confusion.right[:, class_index],
        confusion.actual[:, class_index] + confusion.predicted[:, class_index],
    )
    j = proportion(right, either - right)
    value = ratio(2 * right, either)

    def interval() -> Interval:
        return np.minimum(2 * j.low / (1 + j.low), value), np.maximum(2 * j.high / (1 + j.high), value)

    return Estimate.deferred(value, j.n, 4 * j.variance / (1 + j.value) ** 4, interval)


def mcc(confusion: Confusion) -> Estimate:
    """Estimates the Matthews correlation coefficient.

    With few positives, a cell is often empty by chance, and the delta method would treat that as certain. A binary
    interval therefore also covers the interval of the matrix with one more row in each cell, after Agresti and Caffo.
    """
    if confusion.classes != 2:
        return _mcc(confusion)
    size = confusion.histogram.size
    counts = np.ones((size, 2, 2))
    counts[confusion.histogram.group, confusion.label, confusion.served] += confusion.histogram.count
    cells = np.tile([MATRIX.pack(label=label, served=served) for label in (0, 1) for served in (0, 1)], size)
    padded = _mcc(Confusion(GroupedHistogram(size, np.repeat(np.arange(size), 4), cells, counts.reshape(1, -1)), 2))
    return widened(_mcc(confusion), padded, padded)


def _mcc(confusion: Confusion) -> Estimate:
    gradient = mcc_gradient(confusion)
    return bounded(gradient.value, confusion.variance(gradient), confusion.histogram.n, minimum=-1)


def mcc_gradient(confusion: Confusion) -> Gradient:
    """Uses Gorodkin's multiclass form (2004). It is undefined if the labels, or the predictions, have one class."""
    n, right = confusion.histogram.n[:, None], confusion.right.sum(axis=1, keepdims=True)
    label_spread = (confusion.actual * (n - confusion.actual)).sum(axis=1, keepdims=True)
    served_spread = (confusion.predicted * (n - confusion.predicted)).sum(axis=1, keepdims=True)
    scale = ratio(1, np.sqrt(label_spread * served_spread))
    value = (right * n - (confusion.actual * confusion.predicted).sum(axis=1, keepdims=True)) * scale
    return confusion.gradient(
        value,
        np.broadcast_to(n * scale, confusion.right.shape),
        (right - confusion.predicted) * scale - value * ratio(n - confusion.actual, label_spread),
        -confusion.actual * scale - value * ratio(n - confusion.predicted, served_spread),
    )


def _blend(confusion: Confusion, share_actual: float) -> Floats:
    return share_actual * confusion.actual + (1 - share_actual) * confusion.predicted


def _average_gradient(
    confusion: Confusion, share_actual: float, class_weights: Array, weighted: bool = False
) -> Gradient:
    """Averages right / (a blend of actual and predicted) over the classes. A class whose blend is 0 counts as 0.

    `share_actual` sets the blend: 1 gives recall, 0 gives precision, and 0.5 gives F1. `weighted` says that the
    `class_weights` are the labels' counts, so that they vary with the data too.
    """
    inverse = np.nan_to_num(ratio(1, _blend(confusion, share_actual)))
    by_class = confusion.right * inverse
    weight_sum = class_weights.sum(axis=1, keepdims=True)
    weight = ratio(class_weights, weight_sum)
    value = (weight * by_class).sum(axis=1, keepdims=True)
    by_blend = -weight * by_class * inverse
    by_weight = ratio(by_class - value, weight_sum) if weighted else 0
    return confusion.gradient(
        value, weight * inverse, share_actual * by_blend + by_weight, (1 - share_actual) * by_blend
    )


def _average(confusion: Confusion, share_actual: float, class_weights: Array, weighted: bool = False) -> Estimate:
    gradient, blend = (
        _average_gradient(confusion, share_actual, class_weights, weighted),
        _blend(confusion, share_actual),
    )
    variance, weight = confusion.variance(gradient), ratio(class_weights, class_weights.sum(axis=1, keepdims=True))
    # A class with under 5 rows shows too little spread. If those small classes have over a quarter of the weight, the
    # delta method's interval would be far too narrow, so no interval is given.
    thin = (weight * ((class_weights > 0) & (blend > 0) & (blend < 5))).sum(axis=1) > 0.25
    estimate = bounded(gradient.value, np.where(thin, np.nan, variance), confusion.histogram.n)
    return Estimate.deferred(estimate.value, estimate.n, variance, lambda: estimate.interval)


def balanced_accuracy(confusion: Confusion) -> Estimate:
    """Estimates the mean recall. With two classes, it combines their recalls' intervals (Newcombe)."""
    plain = _average(confusion, share_actual=1, class_weights=confusion.actual > 0)
    if confusion.classes != 2:
        return plain
    youden = difference(
        recall(confusion), proportion(confusion.actual[:, 0] - confusion.right[:, 0], confusion.actual[:, 0])
    )
    # Rounding must not put the value outside its interval.
    low, high = np.minimum((1 + youden.low) / 2, plain.value), np.maximum((1 + youden.high) / 2, plain.value)
    return plain.with_interval(lambda: (low, high))


def balanced_accuracy_gradient(confusion: Confusion) -> Gradient:
    return _average_gradient(confusion, share_actual=1, class_weights=confusion.actual > 0)


def macro(confusion: Confusion, share_actual: float) -> Estimate:
    """Averages a metric over the classes that occur as a label or a prediction.

    `share_actual` chooses the metric: 0 for precision, 0.5 for F1 and 1 for recall.
    """
    return _average(confusion, share_actual, confusion.actual + confusion.predicted > 0)


def macro_gradient(confusion: Confusion, share_actual: float) -> Gradient:
    return _average_gradient(confusion, share_actual, confusion.actual + confusion.predicted > 0)


def weighted(confusion: Confusion, share_actual: float) -> Estimate:
    """Averages a metric over the classes, weighted by their numbers of labels. `share_actual` is as for `macro`."""
    return _average(confusion, share_actual, confusion.actual, weighted=True)
