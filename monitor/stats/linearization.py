"""Linearizes metrics, so that an experiment can test any of them in the same way.

Each metric here is a smooth function of sums. The experiment turns each row into one number y, and keeps a histogram of
those numbers. A row in some cell moves the metric by `base + slope * y`, which is called its influence. The variance of
the metric follows from the influences, whether the independent observations are rows, units or pairs of rows.

For a mean, such as MAE, y is the row's own value. For AUC or MCC, y is only the number of the row's cell.
Among 100 rows with an MAE of 3, a row with an error of 5 has an influence of about (5 - 3) / 100.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from monitor.aggregates.bins import score_bin, signed_bin
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import CellLayout
from monitor.core.arrays import Array, Floats, Ints, ratio
from monitor.stats.confusion import MATRIX, Confusion, Gradient
from monitor.stats.scores import Influences, Scores, influence_scale, with_positives

COARSE_FACTOR = 8
"""An experiment's histograms by unit group merge this many neighbouring cells, which must have similar influences."""
ZERO, ONE = 0, 1
"""For a mean, the rows whose y is exactly 0 or exactly 1 have these two cells to themselves."""
_BINS_PER_MEAN_CELL = 32
_SCORE_CELL = CellLayout({"label": 1, "bin": 12})
_RARE_CLASSES_IGNORED = 0.05


@dataclass(frozen=True)
class Cases:
    """Predictions joined with their outcomes, with one row each. A missing outcome is NaN."""

    served: Ints  # the index of the class that was served
    output: Array  # the score, the probabilities, the predicted value, or the hashes of the items
    label: Floats
    derived: Mapping[Any, Floats] = field(default_factory=dict)  # what the task computes once, such as NDCG
    values: Mapping[int, Floats] = field(default_factory=dict)  # the business values, by their codes


@dataclass(frozen=True)
class Influence:
    """A metric and its influences. `base` and `slope` have an entry per cell, and the other arrays one per group."""

    value: Floats
    base: Floats
    slope: Floats
    n: Floats
    rarest: Floats  # the number of rows of the rarest class; infinite for a mean


@dataclass(frozen=True)
class Binning:
    """How the numbers y are counted into a histogram, and how the metric is read from that histogram."""

    cell: Callable[[Floats], Ints]
    influence: Callable[[GroupedHistogram], Influence]
    is_mean: bool = False


@dataclass(frozen=True)
class Linearization:
    """How an experiment tests one metric. The tested quantity may differ from the metric: RMSE is tested as MSE."""

    per_row: Callable[..., Floats]  # from Cases, and perhaps k, to each row's y; NaN if the row does not count
    binning: Binning
    to_metric: Callable[[Floats], Floats] = np.asarray  # from the tested quantity to the metric
    # From two arms' tested quantities to the factor that turns their difference into the metric's difference.
    difference_scale: Callable[[Floats, Floats], Floats] = lambda a, b: np.ones_like(a)


def _mean_cell(y: Floats) -> Ints:
    cell = np.where((y == ZERO) | (y == ONE), y, COARSE_FACTOR + signed_bin(y) // _BINS_PER_MEAN_CELL)
    return cell.astype(np.int64)


def _mean_influence(histogram: GroupedHistogram) -> Influence:
    cases = histogram.group_cases
    value = ratio(histogram.total(histogram["value"]), cases.weight)
    slope = influence_scale(cases)[histogram.group]
    return Influence(value, -value[histogram.group] * slope, slope, cases.effective, np.full(histogram.size, np.inf))


MEAN = Binning(_mean_cell, _mean_influence, is_mean=True)


def mean(per_row: Callable[..., Floats]) -> Linearization:
    return Linearization(per_row, MEAN)


def root_of_mean(per_row: Callable[[Cases], Floats]) -> Linearization:
    return Linearization(per_row, MEAN, np.sqrt, lambda a, b: ratio(1, np.sqrt(a) + np.sqrt(b)))


def indicator(hit: Array, among: Array) -> Floats:
    """Returns the y of a proportion: 1 for a hit, 0 for a miss, and NaN for a row that is not `among` those counted."""
    return np.where(among, hit, np.nan)


def _as_cell(y: Floats) -> Ints:
    return y.astype(np.int64)


def from_scores(influences: Callable[[Scores], Influences], is_smooth: bool = True) -> Linearization:
    """Linearizes a metric of a binary model's scores, such as AUC.

    If the influences jump at a threshold, the metric is not smooth. Its cells are then spread out, so that no two of
    them merge in a histogram by unit group.
    """
    spread = 1 if is_smooth else COARSE_FACTOR

    def cell(cases: Cases) -> Floats:
        score, label = cases.output[:, 0], cases.label
        cells = _SCORE_CELL.pack(label=np.nan_to_num(label).astype(np.int64), bin=score_bin(score))
        return np.where(np.isnan(score) | np.isnan(label), np.nan, cells * spread)

    def influence(histogram: GroupedHistogram) -> Influence:
        label, bins = (_SCORE_CELL.unpack(histogram.cell // spread, name) for name in ("label", "bin"))
        scores = Scores(with_positives(histogram, label).rebinned(bins))
        by_bin, at = influences(scores), scores.histogram.find(histogram.group, bins)
        p, n = scores.all_positives.effective, scores.all_negatives.effective
        base = np.where(label, by_bin.of_positive[at], by_bin.of_negative[at])
        effective_n = np.nan_to_num(ratio(4 * p * n, p + n))
        rarest = np.minimum(np.minimum(p, n), by_bin.rarest)
        return Influence(by_bin.value, base, np.zeros_like(base), effective_n, rarest)

    return Linearization(cell, Binning(_as_cell, influence))


def from_matrix(gradient_of: Callable[[Confusion], Gradient]) -> Linearization:
    """Linearizes a metric of the confusion matrix, such as MCC."""

    def cell(cases: Cases) -> Floats:
        # The cells are spread out, so that no two of them merge in a histogram by unit group.
        cells = MATRIX.pack(label=np.nan_to_num(cases.label).astype(np.int64), served=cases.served) * COARSE_FACTOR
        return np.where(np.isnan(cases.label), np.nan, cells)

    def influence(histogram: GroupedHistogram) -> Influence:
        pairs = replace(histogram, cell=histogram.cell // COARSE_FACTOR, layout=MATRIX)
        matrix = Confusion(pairs, int(np.maximum(pairs["label"], pairs["served"]).max(initial=0)) + 1)
        gradient = gradient_of(matrix)
        # Among many classes a few are always rare, and they weigh little in the mean. The rarest 5% are ignored.
        sizes = np.sort(np.where(matrix.actual > 0, matrix.actual_cases.effective, np.inf), axis=1)
        ignored = (np.isfinite(sizes).sum(axis=1, keepdims=True) * _RARE_CLASSES_IGNORED).astype(np.int64)
        n = matrix.cases.effective
        rarest = np.minimum(np.take_along_axis(sizes, ignored, axis=1)[:, 0], n)
        return Influence(gradient.value, gradient.slope, np.zeros_like(gradient.slope), n, rarest)

    return Linearization(cell, Binning(_as_cell, influence))
