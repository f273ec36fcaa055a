"""Metrics of a probability against a yes-or-no label, from counts by score bin."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.aggregates.bins import SCORE_EDGES
from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Floats, ratio
from monitor.stats.intervals import Estimate, Z, bounded, mean_of, positive

CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Scores:
    """Rows by score bin, with the sums: count, positives, and (for a binary model) scores."""

    rows: GroupedHistogram

    @property
    def positives(self) -> Floats:
        return self.rows.sums[1, :]

    @cached_property
    def negatives(self) -> Floats:
        return self.rows.count - self.positives

    @cached_property
    def all_positives(self) -> Floats:
        return self.rows.total(self.positives)

    @cached_property
    def all_negatives(self) -> Floats:
        return self.rows.n - self.all_positives

    def at_or_above(self, counts: Floats) -> Floats:
        return self.rows.total(counts)[self.rows.group] - self.rows.below(counts)

    @cached_property
    def deciles(self) -> GroupedHistogram:
        """The rows by tenth of the score's range."""
        tenth = (SCORE_EDGES[self.rows.cell] * CALIBRATION_BINS + 1e-9).astype(np.int64)
        return self.rows.regroup(np.minimum(tenth, CALIBRATION_BINS - 1))


@dataclass(frozen=True)
class Influences:
    """A metric by group, and for each bin how much one case there moves it."""

    value: Floats
    of_positive: Floats
    of_negative: Floats

    def estimate(self, s: Scores, n: Floats) -> Estimate:
        variance = s.rows.total(s.positives * self.of_positive**2 + s.negatives * self.of_negative**2)
        variance = np.where(np.isnan(self.value), np.nan, variance)
        estimate = bounded(self.value, variance, n)
        return Estimate(estimate.value, estimate.low, estimate.high, s.rows.n, variance)


def auc(s: Scores) -> Estimate:
    return auc_influences(s).estimate(s, np.minimum(s.all_positives, s.all_negatives))


def auc_influences(s: Scores) -> Influences:
    """Pairs in one bin count half. The squares add up to DeLong's variance (1988)."""
    rows, p, n = s.rows, s.all_positives, s.all_negatives
    beats = ratio(rows.below(s.negatives) + s.negatives / 2, n[rows.group])
    beaten = ratio(s.at_or_above(s.positives) - s.positives / 2, p[rows.group])
    value = ratio(rows.total(s.positives * beats), p)
    by_positive, by_negative = (ratio(1, np.sqrt(size * np.maximum(size - 1, 0)))[rows.group] for size in (p, n))
    return Influences(value, (beats - value[rows.group]) * by_positive, (beaten - value[rows.group]) * by_negative)


def auc_error_bound(s: Scores) -> Floats:
    """The most by which binning can have moved the AUC: half the share of pairs that share a bin."""
    return ratio(s.rows.total(s.positives * s.negatives) / 2, s.all_positives * s.all_negatives)


def average_precision(s: Scores) -> Estimate:
    return average_precision_influences(s).estimate(s, s.all_positives)


def average_precision_influences(s: Scores) -> Influences:
    """The delta method's: a case moves the precision at its own bin and at every lower one."""
    rows, p = s.rows, s.all_positives
    flagged = s.at_or_above(rows.count)
    precision = s.at_or_above(s.positives) / flagged
    value = ratio(rows.total(s.positives * precision), p)
    gain, loss = s.positives * (1 - precision) / flagged, s.positives * precision / flagged
    by_positive = precision - value[rows.group] + rows.below(gain) + gain
    return Influences(value, ratio(by_positive, p[rows.group]), ratio(-rows.below(loss) - loss, p[rows.group]))


def calibration_error(s: Scores) -> Estimate:
    """The mean gap between score and positive rate, over ten equal ranges of the score.

    Noise can only widen an absolute gap on average, so the interval reaches lower by the most that it could add.
    """
    tenths = s.deciles
    count, positives, scores = tenths.sums
    rate, score = positives / count, scores / count
    noise = count * np.maximum(rate * (1 - rate), score * (1 - score))
    value = ratio(tenths.total(np.abs(positives - scores)), tenths.n)
    variance = ratio(tenths.total(noise), tenths.n**2)
    inflation = ratio(tenths.total(np.sqrt(2 / np.pi * np.maximum(noise, 0))), tenths.n)
    margin = Z * np.sqrt(np.where(variance > 0, variance, np.nan))
    return Estimate(value, np.maximum(value - inflation - margin, 0), np.minimum(value + margin, 1), tenths.n, variance)


def calibration_ratio(s: Scores) -> Estimate:
    rows, p = s.rows, s.all_positives
    value = ratio(rows.total(rows.sums[2]), p)
    score = rows.mean(2)
    residuals = s.positives * (score - value[rows.group]) ** 2 + s.negatives * score**2
    return positive(value, ratio(rows.total(residuals), p**2), rows.n)


def mean_loss(rows: GroupedHistogram, which: int) -> Estimate:
    return positive(*mean_of(rows, np.maximum(rows.sums[which], 0)))


def brier(rows: GroupedHistogram, which: int) -> Estimate:
    return bounded(*mean_of(rows, rows.sums[which]))


def macro_auc(by_class: Estimate, classes: int) -> Estimate:
    """The mean over the classes whose AUC is defined.

    The classes share their cases, and bins do not keep how they covary. The mean of their standard errors is the
    most that the mean's can be, so the interval is on the wide side.
    """
    values = by_class.value.reshape(-1, classes)
    defined = ~np.isnan(values)
    count = defined.sum(axis=1)
    error = ratio(np.where(defined, np.sqrt(by_class.variance.reshape(-1, classes)), 0).sum(axis=1), count)
    return bounded(ratio(np.nansum(values, axis=1), count), error**2, by_class.n[::classes])
