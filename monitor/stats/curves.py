"""One group's fine bins, gathered into a few with round edges. The counts are exact.

What a binary model would do at other thresholds, from one group's counts by score bin.
"""

from dataclasses import dataclass

import numpy as np

from monitor.aggregates.bins import MAGNITUDE_EDGES, SCORE_EDGES, magnitude_bin, outer_edge, score_bin, unsigned
from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Array, Floats, Ints, group_sum, ratio

ROUND_THRESHOLDS = np.arange(21) / 20
CURVE_POINTS = 41

STEPS = 10
COVERED = 0.99
"""The share of the values that the even steps reach. The rest goes in an open bin at the end."""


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
        found = (1 + beta**2) * self.tp
        return ratio(found, found + beta**2 * self.fn + self.fp)

    def cost(self, false_positive: float, false_negative: float) -> Floats:
        """Per prediction."""
        return ratio(false_positive * self.fp + false_negative * self.fn, self.tp + self.fp + self.fn + self.tn)


def sweep(scores: GroupedHistogram, thresholds: Floats) -> Sweep:
    """Exact for thresholds that are edges of the score bins. `scores` has the sums of a `Scores`."""
    below = np.searchsorted(scores.cell, score_bin(thresholds))
    cases, positives = (np.append(0, np.cumsum(counts)) for counts in scores.sums[:2])
    fn, tn = positives[below], cases[below] - positives[below]
    return Sweep(thresholds, positives[-1] - fn, cases[-1] - positives[-1] - tn, fn, tn)


def every_threshold(scores: GroupedHistogram) -> Sweep:
    """One threshold for each different outcome, the highest first."""
    edges = np.unique(np.minimum(np.append(scores.cell, scores.cell[-1] + 1), len(SCORE_EDGES) - 1))
    return sweep(scores, SCORE_EDGES[edges[::-1]])


def thinned(whole: Sweep) -> Sweep:
    """Points at even distances along the ROC curve. Round thresholds would miss a model whose scores are all small."""
    if len(whole.threshold) <= CURVE_POINTS:
        return whole
    travelled = np.nan_to_num(whole.recall) + np.nan_to_num(whole.false_positive_rate)
    return whole.at(np.unique(np.searchsorted(travelled, np.linspace(0, travelled[-1], CURVE_POINTS))))


@dataclass(frozen=True)
class Histogram:
    edges: Floats  # one more than the counts; infinite at an open end
    counts: Floats


def of_scores(bins: Ints, counts: Floats) -> Histogram:
    """A bin holds its lower edge, and the last also 1."""
    which = np.searchsorted(score_bin(ROUND_THRESHOLDS[1:-1]), bins, side="right")
    return Histogram(ROUND_THRESHOLDS, group_sum(which, counts, len(ROUND_THRESHOLDS) - 1))


def of_magnitudes(rows: GroupedHistogram) -> Histogram:
    """A bin holds its upper edge, and the first also 0."""
    edges = _round_edges(rows)
    which = np.searchsorted(magnitude_bin(edges), rows.cell)
    return Histogram(np.array([0, *edges, np.inf]), group_sum(which, rows.count, STEPS + 1))


def of_signed(rows: GroupedHistogram) -> Histogram:
    """A bin holds the edge that is farther from 0, and 0 goes with the positive values."""
    edges = _round_edges(rows.regroup(unsigned(rows.cell)))
    outwards = np.searchsorted(magnitude_bin(edges), unsigned(rows.cell))
    which = np.where(outer_edge(rows.cell) < 0, STEPS - outwards, STEPS + 1 + outwards)
    return Histogram(np.array([-np.inf, *-edges[::-1], 0, *edges, np.inf]), group_sum(which, rows.count, 2 * STEPS + 2))


def _round_edges(rows: GroupedHistogram) -> Floats:
    """Multiples of 1, 2 or 5 times a power of ten, which are all edges of the magnitude bins."""
    reached = rows.cell[np.searchsorted(np.cumsum(rows.count), COVERED * rows.count.sum())]
    least = max((MAGNITUDE_EDGES[min(reached, len(MAGNITUDE_EDGES) - 1)] or 1) / STEPS, MAGNITUDE_EDGES[1])
    power = int(np.floor(np.log10(least)))
    step = next(step for step in (1, 2, 5, 10) if step * 10.0**power >= least * (1 - 1e-9))
    return np.array([float(f"{step * k}e{power}") for k in range(1, STEPS + 1)])
