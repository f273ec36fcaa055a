"""Curves and coarse histograms of one group, for the report's charts.

A `Sweep` gives the confusion counts that a binary model would have at other thresholds, for ROC and precision-recall
curves. A `Histogram` gathers the fine bins of scores or errors into a few bins with round edges. The counts are exact,
because every round edge is also an edge of the fine bins. With weights, each count is a sum of weights.
"""

from dataclasses import dataclass

import numpy as np

from monitor.aggregates.bins import MAGNITUDE_EDGES, SCORE_EDGES, magnitude_bin, outer_edge, score_bin, unsigned
from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Array, Floats, Ints, group_sum, ratio

ROUND_THRESHOLDS = np.arange(21) / 20
CURVE_POINTS = 41

STEPS = 10
"""The even steps of an error histogram, on each side of zero."""
COVERED = 0.99
"""The share of the values that the even steps cover. The rest goes in an open bin at the end."""


@dataclass(frozen=True)
class Sweep:
    """The confusion counts if every score at or above each threshold were positive."""

    threshold: Floats
    tp: Floats
    fp: Floats
    fn: Floats
    tn: Floats

    def at(self, chosen: Array) -> "Sweep":
        return Sweep(self.threshold[chosen], self.tp[chosen], self.fp[chosen], self.fn[chosen], self.tn[chosen])

    @property
    def accuracy(self) -> Floats:
        return ratio(self.tp + self.tn, self.tp + self.fp + self.fn + self.tn)

    @property
    def precision(self) -> Floats:
        return ratio(self.tp, self.tp + self.fp)

    @property
    def recall(self) -> Floats:
        return ratio(self.tp, self.tp + self.fn)

    @property
    def specificity(self) -> Floats:
        return ratio(self.tn, self.tn + self.fp)

    @property
    def false_positive_rate(self) -> Floats:
        return ratio(self.fp, self.tn + self.fp)

    @property
    def f1(self) -> Floats:
        return self.f_beta(1)

    def f_beta(self, beta: float) -> Floats:
        weighted_tp = (1 + beta**2) * self.tp
        return ratio(weighted_tp, weighted_tp + beta**2 * self.fn + self.fp)

    def cost(self, false_positive: float, false_negative: float) -> Floats:
        """Returns the mean cost per prediction."""
        return ratio(false_positive * self.fp + false_negative * self.fn, self.tp + self.fp + self.fn + self.tn)


def sweep(scores: GroupedHistogram, thresholds: Floats) -> Sweep:
    """Sweeps the histogram of one group's `Scores`. It is exact for thresholds that are edges of the score bins."""
    below = np.searchsorted(scores.cell, score_bin(thresholds))
    by_label = scores["positives"], np.maximum(scores.weight - scores["positives"], 0)
    positives, negatives = (np.append(0, np.cumsum(weights)) for weights in by_label)
    fn, tn = positives[below], negatives[below]
    return Sweep(thresholds, positives[-1] - fn, negatives[-1] - tn, fn, tn)


def every_threshold(scores: GroupedHistogram) -> Sweep:
    """Sweeps every threshold that gives different counts, from the highest down."""
    edges = np.unique(np.minimum(np.append(scores.cell, scores.cell[-1] + 1), len(SCORE_EDGES) - 1))
    return sweep(scores, SCORE_EDGES[edges[::-1]])


def thinned(full: Sweep) -> Sweep:
    """Keeps CURVE_POINTS points, at even distances along the ROC curve.

    Round thresholds would not do: a model whose scores are all under 0.05 would have a curve of two points.
    """
    if len(full.threshold) <= CURVE_POINTS:
        return full
    travelled = np.nan_to_num(full.recall) + np.nan_to_num(full.false_positive_rate)
    return full.at(np.unique(np.searchsorted(travelled, np.linspace(0, travelled[-1], CURVE_POINTS))))


@dataclass(frozen=True)
class Histogram:
    edges: Floats  # one more than the counts; infinite at an open end
    counts: Floats


def score_histogram(bins: Ints, counts: Floats) -> Histogram:
    """Gathers score bins into steps of 0.05. A step includes its lower edge, and the last step also includes 1."""
    which = np.searchsorted(score_bin(ROUND_THRESHOLDS[1:-1]), bins, side="right")
    return Histogram(ROUND_THRESHOLDS, group_sum(which, counts, len(ROUND_THRESHOLDS) - 1))


def magnitude_histogram(histogram: GroupedHistogram) -> Histogram:
    """Gathers magnitude bins into even steps. A step includes its upper edge, and the first step also includes 0."""
    edges = _round_edges(histogram)
    which = np.searchsorted(magnitude_bin(edges), histogram.cell)
    return Histogram(np.array([0, *edges, np.inf]), group_sum(which, histogram.weight, STEPS + 1))


def signed_histogram(histogram: GroupedHistogram) -> Histogram:
    """Gathers signed bins into even steps. A step includes the edge farther from 0, and 0 counts as positive."""
    edges = _round_edges(histogram.rebinned(unsigned(histogram.cell)))
    outwards = np.searchsorted(magnitude_bin(edges), unsigned(histogram.cell))
    which = np.where(outer_edge(histogram.cell) < 0, STEPS - outwards, STEPS + 1 + outwards)
    return Histogram(
        np.array([-np.inf, *-edges[::-1], 0, *edges, np.inf]), group_sum(which, histogram.weight, 2 * STEPS + 2)
    )


def _round_edges(histogram: GroupedHistogram) -> Floats:
    """Returns STEPS evenly spaced edges that span the share COVERED of the values.

    The step is 1, 2 or 5 times a power of ten, so each edge is also an edge of the magnitude bins.
    """
    covering_bin = histogram.cell[np.searchsorted(np.cumsum(histogram.weight), COVERED * histogram.weight.sum())]
    min_step = max((MAGNITUDE_EDGES[min(covering_bin, len(MAGNITUDE_EDGES) - 1)] or 1) / STEPS, MAGNITUDE_EDGES[1])
    power = int(np.floor(np.log10(min_step)))
    step = next(step for step in (1, 2, 5, 10) if step * 10.0**power >= min_step * (1 - 1e-9))
    return np.array([float(f"{step * k}e{power}") for k in range(1, STEPS + 1)])
