"""Metrics of a score against a yes-or-no label: AUC, average precision and calibration.

They are computed from counts by score bin, with one estimate per group.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.aggregates.bins import SCORE_EDGES
from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Floats, ratio
from monitor.stats.intervals import Estimate, Z, bounded, positive

CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Scores:
    """The labelled predictions of each group by score bin.

    The histogram has the column `positives`. For a binary model, it also has `score`, the sum of the scores.
    """

    histogram: GroupedHistogram

    @property
    def positives(self) -> Floats:
        return self.histogram["positives"]

    @cached_property
    def negatives(self) -> Floats:
        return self.histogram.count - self.positives

    @cached_property
    def all_positives(self) -> Floats:
        return self.histogram.total(self.positives)

    @cached_property
    def all_negatives(self) -> Floats:
        return self.histogram.n - self.all_positives

    def at_or_above(self, counts: Floats) -> Floats:
        """Returns, for each bin, the sum of `counts` over that bin and the higher bins of its group."""
        return self.histogram.total(counts)[self.histogram.group] - self.histogram.below(counts)

    @cached_property
    def deciles(self) -> GroupedHistogram:
        """The histogram over ten equal ranges of the score."""
        tenth = (SCORE_EDGES[self.histogram.cell] * CALIBRATION_BINS + 1e-9).astype(np.int64)
        return self.histogram.rebinned(np.minimum(tenth, CALIBRATION_BINS - 1))


@dataclass(frozen=True)
class Influences:
    """A metric's value for each group, and how much one positive or one negative in each bin moves it."""

    value: Floats
    of_positive: Floats
    of_negative: Floats

    def estimate(self, scores: Scores, n: Floats) -> Estimate:
        variance = scores.histogram.total(
            scores.positives * self.of_positive**2 + scores.negatives * self.of_negative**2
        )
        variance = np.where(np.isnan(self.value), np.nan, variance)
        estimate = bounded(self.value, variance, n)
        return Estimate.deferred(estimate.value, scores.histogram.n, variance, lambda: estimate.interval)


def auc(scores: Scores) -> Estimate:
    return auc_influences(scores).estimate(scores, np.minimum(scores.all_positives, scores.all_negatives))


def auc_influences(scores: Scores) -> Influences:
    """Computes AUC, where a pair within one bin counts half. The squared influences sum to DeLong's variance (1988)."""
    histogram, p, n = scores.histogram, scores.all_positives, scores.all_negatives
    beats = ratio(histogram.below(scores.negatives) + scores.negatives / 2, n[histogram.group])
    beaten = ratio(scores.at_or_above(scores.positives) - scores.positives / 2, p[histogram.group])
    value = ratio(histogram.total(scores.positives * beats), p)
    by_positive, by_negative = (ratio(1, np.sqrt(size * np.maximum(size - 1, 0)))[histogram.group] for size in (p, n))
    return Influences(
        value, (beats - value[histogram.group]) * by_positive, (beaten - value[histogram.group]) * by_negative
    )


def auc_error_bound(scores: Scores) -> Floats:
    """Returns the most by which binning can have moved the AUC: half the share of pairs that share a bin."""
    return ratio(
        scores.histogram.total(scores.positives * scores.negatives) / 2, scores.all_positives * scores.all_negatives
    )


def average_precision(scores: Scores) -> Estimate:
    return average_precision_influences(scores).estimate(scores, scores.all_positives)


def average_precision_influences(scores: Scores) -> Influences:
    """Computes average precision. One row moves the precision at its own bin and at every lower bin."""
    histogram, p = scores.histogram, scores.all_positives
    flagged = scores.at_or_above(histogram.count)
    precision = scores.at_or_above(scores.positives) / flagged
    value = ratio(histogram.total(scores.positives * precision), p)
    gain, loss = scores.positives * (1 - precision) / flagged, scores.positives * precision / flagged
    by_positive = precision - value[histogram.group] + histogram.below(gain) + gain
    return Influences(
        value, ratio(by_positive, p[histogram.group]), ratio(-histogram.below(loss) - loss, p[histogram.group])
    )


def calibration_error(scores: Scores) -> Estimate:
    """Estimates the mean gap between score and positive rate, over ten equal ranges of the score.

    Noise inflates an absolute gap on average. The interval's low end is lowered by the most that noise could add.
    """
    tenths = scores.deciles
    count, positives, score_sums = tenths.count, tenths["positives"], tenths["score"]
    rate, score = positives / count, score_sums / count
    noise = count * np.maximum(rate * (1 - rate), score * (1 - score))
    value = ratio(tenths.total(np.abs(positives - score_sums)), tenths.n)
    variance = ratio(tenths.total(noise), tenths.n**2)
    inflation = ratio(tenths.total(np.sqrt(2 / np.pi * np.maximum(noise, 0))), tenths.n)
    margin = Z * np.sqrt(np.where(variance > 0, variance, np.nan))
    return Estimate(value, np.maximum(value - inflation - margin, 0), np.minimum(value + margin, 1), tenths.n, variance)


def calibration_ratio(scores: Scores) -> Estimate:
    """Estimates the mean score divided by the positive rate. A model that overpredicts by a fifth has 1.2."""
    histogram, p = scores.histogram, scores.all_positives
    value = ratio(histogram.total(histogram["score"]), p)
    score = histogram.mean("score")
    residuals = scores.positives * (score - value[histogram.group]) ** 2 + scores.negatives * score**2
    return positive(value, ratio(histogram.total(residuals), p**2), histogram.n)


def macro_auc(by_class: Estimate, classes: int) -> Estimate:
    """Averages the AUC of each class against the rest, over the classes where it is defined.

    The classes share their rows, and the bins do not record how their AUCs covary. The standard error of the average is
    at most the average of the standard errors. That bound is used, so the interval is on the wide side.
    """
    values = by_class.value.reshape(-1, classes)
    defined = ~np.isnan(values)
    count = defined.sum(axis=1)
    error = ratio(np.where(defined, np.sqrt(by_class.variance.reshape(-1, classes)), 0).sum(axis=1), count)
    return bounded(ratio(np.nansum(values, axis=1), count), error**2, by_class.n[::classes])
