"""Metrics of the confusion matrix, for any number of classes."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Array, Floats, Ints, group_sum, ratio
from monitor.stats.intervals import Estimate, bounded, difference, proportion, widened

CLASS_BITS = 10


@dataclass(frozen=True)
class Smooth:
    """A metric by group, and for each occupied cell how much one case there moves it."""

    value: Floats
    slope: Floats


@dataclass(frozen=True)
class Confusion:
    """The occupied cells of each group's matrix. Sums by class have the shape (groups, classes)."""

    rows: GroupedHistogram
    classes: int

    @property
    def label(self) -> Ints:
        return self.rows.cell >> CLASS_BITS

    @property
    def served(self) -> Ints:
        return self.rows.cell & ((1 << CLASS_BITS) - 1)

    @cached_property
    def right(self) -> Floats:
        return self._by_class(self.label, self.rows.count * (self.label == self.served))

    @cached_property
    def actual(self) -> Floats:
        return self._by_class(self.label, self.rows.count)

    @cached_property
    def predicted(self) -> Floats:
        return self._by_class(self.served, self.rows.count)

    def _by_class(self, which: Ints, counts: Floats) -> Floats:
        size = self.rows.size * self.classes
        return group_sum(self.rows.group * self.classes + which, counts, size).reshape(-1, self.classes)

    def smooth(self, value: Floats, by_right: Array, by_actual: Array, by_predicted: Array) -> Smooth:
        """From a metric's derivatives by the three sums. The metric must not depend on scale."""
        group, label, served = self.rows.group, self.label, self.served
        slope = by_right[group, label] * (label == served) + by_actual[group, label] + by_predicted[group, served]
        return Smooth(value[:, 0], slope)

    def variance(self, metric: Smooth) -> Floats:
        """The delta method."""
        return self.rows.total(self.rows.count * metric.slope**2)

    def of(self, group: int) -> "Confusion":
        return Confusion(self.rows.of(group), self.classes)

    def matrix(self, group: int) -> Ints:
        counts = np.zeros((self.classes, self.classes), np.int64)
        mine = self.of(group)
        counts[mine.label, mine.served] = mine.rows.count
        return counts

    def most_confused(self, group: int, most: int) -> list[tuple[int, int, int]]:
        """The commonest mistakes, as (label, class served, count)."""
        mine = self.of(group)
        wrong = np.flatnonzero(mine.label != mine.served)
        top = wrong[np.argsort(-mine.rows.count[wrong], kind="stable")[:most]]
        return list(
            zip(mine.label[top].tolist(), mine.served[top].tolist(), map(int, mine.rows.count[top]), strict=True)
        )


def accuracy(c: Confusion) -> Estimate:
    return proportion(c.right.sum(axis=1), c.rows.n)


def positive_rate(c: Confusion) -> Estimate:
    return proportion(c.actual[:, 1], c.rows.n)


def precision(c: Confusion, of: int | slice = 1) -> Estimate:
    return proportion(c.right[:, of], c.predicted[:, of])


def recall(c: Confusion, of: int | slice = 1) -> Estimate:
    return proportion(c.right[:, of], c.actual[:, of])


def specificity(c: Confusion) -> Estimate:
    return recall(c, 0)


def f1(c: Confusion, of: int | slice = 1) -> Estimate:
    """F1 = 2J / (1 + J), where the Jaccard index J = TP / (TP + FP + FN) is a plain proportion."""
    right, either = c.right[:, of], c.actual[:, of] + c.predicted[:, of]
    j = proportion(right, either - right)
    low, high = 2 * j.low / (1 + j.low), 2 * j.high / (1 + j.high)
    value = ratio(2 * right, either)
    return Estimate(value, np.minimum(low, value), np.maximum(high, value), j.n, 4 * j.variance / (1 + j.value) ** 4)


def mcc(c: Confusion) -> Estimate:
    """With few positives a cell is often empty by chance, and the delta method takes that for certainty.

    So a binary interval also spans that of the matrix with one more case in each cell, after Agresti and Caffo.
    """
    if c.classes != 2:
        return _mcc(c)
    size = c.rows.size
    counts = np.ones((size, 2, 2))
    counts[c.rows.group, c.label, c.served] += c.rows.count
    cells = np.tile([label << CLASS_BITS | served for label in (0, 1) for served in (0, 1)], size)
    padded = _mcc(Confusion(GroupedHistogram(size, np.repeat(np.arange(size), 4), cells, counts.reshape(1, -1)), 2))
    return widened(_mcc(c), padded, padded)


def _mcc(c: Confusion) -> Estimate:
    found = smooth_mcc(c)
    return bounded(found.value, c.variance(found), c.rows.n, least=-1)


def smooth_mcc(c: Confusion) -> Smooth:
    """Gorodkin's form (2004). Undefined when only one class is seen or served."""
    n, right = c.rows.n[:, None], c.right.sum(axis=1, keepdims=True)
    label_spread = (c.actual * (n - c.actual)).sum(axis=1, keepdims=True)
    served_spread = (c.predicted * (n - c.predicted)).sum(axis=1, keepdims=True)
    scale = ratio(1, np.sqrt(label_spread * served_spread))
    value = (right * n - (c.actual * c.predicted).sum(axis=1, keepdims=True)) * scale
    return c.smooth(
        value,
        np.broadcast_to(n * scale, c.right.shape),
        (right - c.predicted) * scale - value * ratio(n - c.actual, label_spread),
        -c.actual * scale - value * ratio(n - c.predicted, served_spread),
    )


def _blend(c: Confusion, share_actual: float) -> Floats:
    return share_actual * c.actual + (1 - share_actual) * c.predicted


def _smooth_average(c: Confusion, share_actual: float, over: Array, weighted: bool = False) -> Smooth:
    """The mean over classes of right / (a blend of actual and predicted); a class with neither counts 0.

    The blend is all actual for recall, all predicted for precision, and half of each for F1.
    """
    inverse = np.nan_to_num(ratio(1, _blend(c, share_actual)))
    each = c.right * inverse
    weight_sum = over.sum(axis=1, keepdims=True)
    weight = ratio(over, weight_sum)
    value = (weight * each).sum(axis=1, keepdims=True)
    by_blend = -weight * each * inverse
    by_weight = ratio(each - value, weight_sum) if weighted else 0
    return c.smooth(value, weight * inverse, share_actual * by_blend + by_weight, (1 - share_actual) * by_blend)


def _average(c: Confusion, share_actual: float, over: Array, weighted: bool = False) -> Estimate:
    found, blend = _smooth_average(c, share_actual, over, weighted), _blend(c, share_actual)
    variance, weight = c.variance(found), ratio(over, over.sum(axis=1, keepdims=True))
    # A class seen once shows no spread of its own; with many such classes the delta method would claim a certainty
    # that is not there.
    thin = (weight * ((over > 0) & (blend > 0) & (blend < 5))).sum(axis=1) > 0.25
    estimate = bounded(found.value, np.where(thin, np.nan, variance), c.rows.n)
    return Estimate(estimate.value, estimate.low, estimate.high, estimate.n, variance)


def balanced_accuracy(c: Confusion) -> Estimate:
    """A binary interval is combined from those of the two recalls, which holds with few positives (Newcombe)."""
    plain = _average(c, 1, c.actual > 0)
    if c.classes != 2:
        return plain
    youden = difference(recall(c), proportion(c.actual[:, 0] - c.right[:, 0], c.actual[:, 0]))
    # Rounding must not put the value outside.
    low, high = np.minimum((1 + youden.low) / 2, plain.value), np.maximum((1 + youden.high) / 2, plain.value)
    return replace(plain, low=low, high=high)


def smooth_balanced_accuracy(c: Confusion) -> Smooth:
    return _smooth_average(c, 1, c.actual > 0)


def macro(c: Confusion, share_actual: float) -> Estimate:
    return _average(c, share_actual, c.actual + c.predicted > 0)


def smooth_macro(c: Confusion, share_actual: float) -> Smooth:
    return _smooth_average(c, share_actual, c.actual + c.predicted > 0)


def weighted(c: Confusion, share_actual: float) -> Estimate:
    return _average(c, share_actual, c.actual, weighted=True)
