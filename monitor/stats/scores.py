"""Metrics of a score against a yes-or-no label: AUC, average precision and calibration.

They are computed from counts by score bin, with one estimate per group.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.aggregates.bins import SCORE_EDGES
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.tally import Tally
from monitor.core.arrays import Array, Floats, divide, ratio
from monitor.stats.intervals import Estimate, Interval, Rows, Z, bounded, positive

CALIBRATION_BINS = 10


@dataclass(frozen=True)
class Scores:
    """The labelled predictions of each group by score bin.

    The histogram has the columns of `with_positives`. For a binary model, it also has `score`, the sum of the scores.
    """

    histogram: GroupedHistogram

    @cached_property
    def positive_cases(self) -> Tally:
        histogram = self.histogram
        if histogram.weights is None:
            return Tally.unweighted(histogram["positives"])
        return Tally(histogram["positive_count"], histogram["positives"], histogram["positive_squares"])

    @cached_property
    def negative_cases(self) -> Tally:
        return self.histogram.cases - self.positive_cases

    @property
    def positives(self) -> Floats:
        return self.positive_cases.weight

    @property
    def negatives(self) -> Floats:
        return self.negative_cases.weight

    @cached_property
    def all_positives(self) -> Tally:
        return self.positive_cases.map(self.histogram.total)

    @cached_property
    def all_negatives(self) -> Tally:
        return self.negative_cases.map(self.histogram.total)

    @property
    def pairs(self) -> Floats:
        """The weight of each group's pairs of a positive and a negative."""
        return self.all_positives.weight * self.all_negatives.weight

    def sum_of_squares(self, of_positive: Array, of_negative: Array) -> Floats:
        """Returns Σ(w x)² by group, where each bin gives the x of its positives and of its negatives."""
        squares = self.positive_cases.squares * of_positive**2 + self.negative_cases.squares * of_negative**2
        return self.histogram.total(squares)

    def at_or_above(self, counts: Floats) -> Floats:
        """Returns, for each bin, the sum of `counts` over that bin and the higher bins of its group."""
        return self.histogram.total(counts)[self.histogram.group] - self.histogram.below(counts)

    @cached_property
    def deciles(self) -> "Scores":
        """The same predictions in ten equal ranges of the score."""
        tenth = (SCORE_EDGES[self.histogram.cell] * CALIBRATION_BINS + 1e-9).astype(np.int64)
        return Scores(self.histogram.rebinned(np.minimum(tenth, CALIBRATION_BINS - 1)))


def with_positives(histogram: GroupedHistogram, is_positive: Array, **columns: Array) -> GroupedHistogram:
    """Gives cells, each of one label, the columns that `Scores` reads. The cells can then be rebinned by score."""
    positives = histogram.cases * is_positive
    if positives.is_weighted:
        columns |= {"positive_count": positives.count, "positive_squares": positives.squares}
    return histogram.with_columns(positives=positives.weight, **columns)


@dataclass(frozen=True)
class Influences:
    """A metric's value for each group, and how much one positive or one negative in each bin moves it."""

    value: Floats
    of_positive: Floats
    of_negative: Floats
    rarest: Floats | float = np.inf  # the effective number of rows that decide the value, if fewer than a class has

    def estimate(self, scores: Scores, n: Rows) -> Estimate:
        variance = np.where(np.isnan(self.value), np.nan, scores.sum_of_squares(self.of_positive, self.of_negative))
        estimate = bounded(self.value, variance, n)
        return Estimate.deferred(estimate.value, scores.histogram.group_cases, variance, lambda: estimate.interval)


def auc(scores: Scores) -> Estimate:
    rarer = np.minimum(scores.all_positives.effective, scores.all_negatives.effective)
    return auc_influences(scores).estimate(scores, rarer)


def auc_influences(scores: Scores) -> Influences:
    """Computes AUC, where a pair within one bin counts half. The squared influences sum to DeLong's variance (1988)."""
    histogram, p, n = scores.histogram, scores.all_positives, scores.all_negatives
    beats = ratio(histogram.below(scores.negatives) + scores.negatives / 2, n.weight[histogram.group])
    beaten = ratio(scores.at_or_above(scores.positives) - scores.positives / 2, p.weight[histogram.group])
    value = ratio(histogram.total(scores.positives * beats), p.weight)
    by_positive, by_negative = (influence_scale(cases)[histogram.group] for cases in (p, n))
    return Influences(
        value, (beats - value[histogram.group]) * by_positive, (beaten - value[histogram.group]) * by_negative
    )


def influence_scale(cases: Tally) -> Floats:
    """Returns 1 / Σw with Bessel's correction, which is 1 / sqrt(n (n - 1)) for n rows without weights."""
    return ratio(1, np.sqrt(np.maximum(cases.weight**2 - cases.squares, 0)))


def auc_error_bound(scores: Scores) -> Floats:
    """Returns the most by which binning can have moved the AUC: half the share of pairs that share a bin."""
    return ratio(scores.histogram.total(scores.positives * scores.negatives) / 2, scores.pairs)


def average_precision(scores: Scores) -> Estimate:
    """Estimates average precision.

    Where negatives are sampled more thinly than positives, most samples miss the few that score highest. The interval's
    low end then allows for one more negative, spread over the upper half of the positives that no negative outscores.
    """
    plain = average_precision_influences(scores).estimate(scores, scores.all_positives)
    if not scores.histogram.cases.is_weighted:
        return plain

    def interval() -> Interval:
        histogram, positives = scores.histogram, scores.at_or_above(scores.positives)
        extra = np.maximum(scores.all_negatives.typical_weight - scores.all_positives.typical_weight, 0)
        unbeaten = histogram.total(scores.positives * (scores.at_or_above(scores.negative_cases.count) == 0))
        flagged = scores.at_or_above(histogram.weight)
        added = extra[histogram.group] * np.minimum(divide(positives, unbeaten[histogram.group] / 2), 1)
        lost = histogram.total(scores.positives * (divide(positives, flagged) - divide(positives, flagged + added)))
        margin = np.hypot(plain.value - plain.low, ratio(lost, scores.all_positives.weight))
        return np.maximum(plain.value - margin, 0), plain.high

    return plain.with_interval(interval)


def average_precision_influences(scores: Scores) -> Influences:
    """Computes average precision. One row moves the precision at its own bin and at every lower bin."""
    histogram, p = scores.histogram, scores.all_positives.weight
    flagged = scores.at_or_above(histogram.weight)
    precision = np.clip(divide(scores.at_or_above(scores.positives), flagged), 0, 1)
    value = ratio(histogram.total(scores.positives * precision), p)
    gain, loss = divide(scores.positives * (1 - precision), flagged), divide(scores.positives * precision, flagged)
    by_positive = precision - value[histogram.group] + histogram.below(gain) + gain
    return Influences(
        value, ratio(by_positive, p[histogram.group]), ratio(-histogram.below(loss) - loss, p[histogram.group])
    )


def calibration_error(scores: Scores) -> Estimate:
    """Estimates the mean gap between score and positive rate, over ten equal ranges of the score.

    Noise inflates an absolute gap on average. The interval's low end is lowered by the most that noise could add.
    """
    by_tenth = scores.deciles
    tenths, cases = by_tenth.histogram, by_tenth.histogram.group_cases
    rate, score = tenths.mean("positives"), tenths.mean("score")
    seen = by_tenth.positive_cases.squares * (1 - rate) ** 2 + by_tenth.negative_cases.squares * rate**2
    noise = np.maximum(seen, tenths.cases.squares * score * (1 - score))
    value = ratio(tenths.total(np.abs(tenths["positives"] - tenths["score"])), cases.weight)
    variance = ratio(tenths.total(noise), cases.weight**2)
    inflation = ratio(tenths.total(np.sqrt(2 / np.pi * np.maximum(noise, 0))), cases.weight)
    margin = Z * np.sqrt(np.where(variance > 0, variance, np.nan))
    return Estimate(value, np.maximum(value - inflation - margin, 0), np.minimum(value + margin, 1), cases, variance)


def calibration_ratio(scores: Scores) -> Estimate:
    """Estimates the mean score divided by the positive rate. A model that overpredicts by a fifth has 1.2."""
    histogram, p = scores.histogram, scores.all_positives.weight
    value = ratio(histogram.total(histogram["score"]), p)
    score = histogram.mean("score")
    residuals = scores.sum_of_squares(score - value[histogram.group], score)
    return positive(value, ratio(residuals, p**2), histogram.group_cases)


def macro_auc(by_class: Estimate, classes: int) -> Estimate:
    """Averages the AUC of each class against the rest, over the classes where it is defined.

    The classes share their rows, and the bins do not record how their AUCs covary. The standard error of the average is
    at most the average of the standard errors. That bound is used, so the interval is on the wide side.
    """
    values = by_class.value.reshape(-1, classes)
    defined = ~np.isnan(values)
    count = defined.sum(axis=1)
    error = ratio(np.where(defined, np.sqrt(by_class.variance.reshape(-1, classes)), 0).sum(axis=1), count)
    return bounded(ratio(np.nansum(values, axis=1), count), error**2, by_class.cases[::classes])
