"""Metrics of the confusion matrix, with their intervals, for any number of classes.

Each function returns one estimate per group. In a binary model, class 1 is the positive class.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import CellLayout
from monitor.aggregates.tally import Tally
from monitor.core.arrays import Array, Floats, Ints, group_sum, ratio
from monitor.stats.intervals import Estimate, Interval, bounded, difference, weighted_proportion, widened

MATRIX = CellLayout({"label": 10, "served": 10})
"""Numbers the cells of a confusion matrix by the true class and the class that was served."""


@dataclass(frozen=True)
class Gradient:
    """A metric's value for each group, and its derivative by the weight of each occupied cell."""

    value: Floats
    slope: Floats


@dataclass(frozen=True)
class Confusion:
    """The confusion matrix of each group, as its occupied cells.

    `right`, `actual` and `predicted` sum, for each class, the weights of the correct predictions, the labels and the
    predictions. They have the shape (groups, classes), as do the tallies behind them.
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
    def right_cases(self) -> Tally:
        return self._by_class(self.label, self.histogram.cases * (self.label == self.served))

    @cached_property
    def actual_cases(self) -> Tally:
        return self._by_class(self.label, self.histogram.cases)

    @cached_property
    def predicted_cases(self) -> Tally:
        return self._by_class(self.served, self.histogram.cases)

    @property
    def right(self) -> Floats:
        return self.right_cases.weight

    @property
    def actual(self) -> Floats:
        return self.actual_cases.weight

    @property
    def predicted(self) -> Floats:
        return self.predicted_cases.weight

    @property
    def cases(self) -> Tally:
        """All the rows of each group."""
        return self.histogram.group_cases

    def _by_class(self, which: Ints, cases: Tally) -> Tally:
        size, place = self.histogram.size * self.classes, self.histogram.group * self.classes + which
        return cases.map(lambda each: group_sum(place, each, size).reshape(-1, self.classes))

    def gradient(self, value: Floats, by_right: Array, by_actual: Array, by_predicted: Array) -> Gradient:
        """Applies the chain rule to a metric's derivatives by `right`, `actual` and `predicted`.

        The metric must be scale-invariant: it stays the same when all counts are multiplied by one number.
        """
        group, label, served = self.histogram.group, self.label, self.served
        slope = by_right[group, label] * (label == served) + by_actual[group, label] + by_predicted[group, served]
        return Gradient(value[:, 0], slope)

    def variance(self, metric: Gradient) -> Floats:
        """Returns the metric's sampling variance by the delta method."""
        return self.histogram.total(self.histogram.cases.squares * metric.slope**2)

    def for_group(self, group: int) -> "Confusion":
        return Confusion(self.histogram.for_group(group), self.classes)

    def matrix(self, group: int) -> Ints:
        """Returns one group's full matrix of row counts, with a row for each true class."""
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
    return weighted_proportion(confusion.right_cases.map(lambda each: each.sum(axis=1)), confusion.cases)


def positive_rate(confusion: Confusion) -> Estimate:
    return weighted_proportion(confusion.actual_cases[:, 1], confusion.cases)


def precision(confusion: Confusion, class_index: int | slice = 1) -> Estimate:
    return _share_right(confusion, class_index, confusion.predicted_cases[:, class_index])


def _share_right(confusion: Confusion, class_index: int | slice, cases: Tally) -> Estimate:
    """Estimates the share of some cases that are a class's correct predictions. The cases include its false positives.

    If the other classes are sampled thinly, a sample may have no false positive by chance. The interval then also
    covers that of the sample with one false positive.
    """
    right = confusion.right_cases[:, class_index]
    plain = weighted_proportion(right, cases)
    if not cases.is_weighted:
        return plain
    others = (confusion.cases[:, None] - confusion.actual_cases)[:, class_index]
    has_none = confusion.predicted_cases.count[:, class_index] == right.count
    extra = others.typical_weight * (has_none & (others.typical_weight > 2 * right.typical_weight))
    padded = weighted_proportion(right, cases + Tally(np.sign(extra), extra, extra**2))
    return widened(plain, padded, plain)


def recall(confusion: Confusion, class_index: int | slice = 1) -> Estimate:
    return weighted_proportion(confusion.right_cases[:, class_index], confusion.actual_cases[:, class_index])


def false_omission_rate(confusion: Confusion) -> Estimate:
    """Estimates the share of positives among the predictions that were negative."""
    missed = confusion.histogram.cases_where((confusion.served == 0) & (confusion.label == 1))
    return weighted_proportion(missed, confusion.predicted_cases[:, 0])


def specificity(confusion: Confusion) -> Estimate:
    return recall(confusion, class_index=0)


def f1(confusion: Confusion, class_index: int | slice = 1) -> Estimate:
    """F1 = 2J / (1 + J), where the Jaccard index J = TP / (TP + FP + FN) is a plain proportion."""
    right = confusion.right_cases[:, class_index]
    either = confusion.actual_cases[:, class_index] + confusion.predicted_cases[:, class_index]
    j = _share_right(confusion, class_index, either - right)
    value = ratio(2 * right.weight, either.weight)

    def interval() -> Interval:
        return np.minimum(2 * j.low / (1 + j.low), value), np.maximum(2 * j.high / (1 + j.high), value)

    return Estimate.deferred(value, j.cases, 4 * j.variance / (1 + j.value) ** 4, interval)


def mcc(confusion: Confusion) -> Estimate:
    """Estimates the Matthews correlation coefficient.

    With few positives, a cell is often empty by chance, and the delta method would treat that as certain. A binary
    interval therefore also covers the interval of the matrix with one more row in each cell, after Agresti and Caffo.
    """
    if confusion.classes != 2:
        return _mcc(confusion)
    histogram, size = confusion.histogram, confusion.histogram.size
    corner, group = histogram.group * 4 + confusion.label * 2 + confusion.served, np.repeat(np.arange(size), 4)
    extra = Tally.unweighted(np.ones(4 * size))
    if histogram.cases.is_weighted:
        # An added row is as heavy as the rows of the same class served are.
        typical = np.tile(confusion.predicted_cases.typical_weight, 2).ravel()
        extra = Tally(extra.count, typical, typical**2)
    cases = histogram.cases.map(lambda each: group_sum(corner, each, 4 * size)) + extra
    cells = np.tile([MATRIX.pack(label=label, served=served) for label in (0, 1) for served in (0, 1)], size)
    padded = _mcc(Confusion(GroupedHistogram.of_cases(size, group, cells, cases), 2))
    return widened(_mcc(confusion), padded, padded)


def _mcc(confusion: Confusion) -> Estimate:
    gradient = mcc_gradient(confusion)
    return bounded(gradient.value, confusion.variance(gradient), confusion.cases, minimum=-1)


def mcc_gradient(confusion: Confusion) -> Gradient:
    """Uses Gorodkin's multiclass form (2004). It is undefined if the labels, or the predictions, have one class."""
    n, right = confusion.cases.weight[:, None], confusion.right.sum(axis=1, keepdims=True)
    # Each spread takes its own total, so that rounding cannot leave a single class with a spread.
    label_spread, served_spread = (
        (by_class * (by_class.sum(axis=1, keepdims=True) - by_class)).sum(axis=1, keepdims=True)
        for by_class in (confusion.actual, confusion.predicted)
    )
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
    gradient = _average_gradient(confusion, share_actual, class_weights, weighted)
    blend = share_actual * confusion.actual_cases.effective + (1 - share_actual) * confusion.predicted_cases.effective
    variance, weight = confusion.variance(gradient), ratio(class_weights, class_weights.sum(axis=1, keepdims=True))
    # A class with under 5 rows shows too little spread. If those small classes have over a quarter of the weight, the
    # delta method's interval would be far too narrow, so no interval is given.
    thin = (weight * ((class_weights > 0) & (blend > 0) & (blend < 5))).sum(axis=1) > 0.25
    estimate = bounded(gradient.value, np.where(thin, np.nan, variance), confusion.cases)
    return Estimate.deferred(estimate.value, estimate.cases, variance, lambda: estimate.interval)


def balanced_accuracy(confusion: Confusion) -> Estimate:
    """Estimates the mean recall. With two classes, it combines their recalls' intervals (Newcombe)."""
    plain = _average(confusion, share_actual=1, class_weights=confusion.actual > 0)
    if confusion.classes != 2:
        return plain
    negatives = confusion.actual_cases[:, 0]
    youden = difference(recall(confusion), weighted_proportion(negatives - confusion.right_cases[:, 0], negatives))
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
