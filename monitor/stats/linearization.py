"""What an experiment keeps of a metric, and how much each case moves it.

Each metric here is a smooth function of sums. A case with the value y in some cell moves it by `base + slope * y`, its
*influence*, and variances by row, by unit and by pair all follow from that.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from monitor.aggregates.bins import score_bin, signed_bin
from monitor.aggregates.histogram import GroupedHistogram
from monitor.core.arrays import Array, Floats, Ints, ratio
from monitor.stats import scores
from monitor.stats.confusion import CLASS_BITS, Confusion, Smooth

COARSE_BITS = 3
"""By unit, this many bits of a cell are dropped. Cells that then merge must have nearly the same influence."""
ZERO, ONE = 0, 1
"""The cells of a mean that hold exactly these values."""
_MAGNITUDE_BITS = 5
_LABEL_SHIFT = 12
_THIN_CLASSES = 0.05


@dataclass(frozen=True)
class Cases:
    """Predictions with their outcomes. NaN is absent."""

    served: Ints
    output: Array
    label: Floats
    lists: Mapping[tuple[int, int], Floats] = field(default_factory=dict)  # by cut-off and ranking metric
    values: Mapping[int, Floats] = field(default_factory=dict)  # by the value's code


@dataclass(frozen=True)
class Influence:
    """`base` and `slope` have an entry per row, and the rest one per group."""

    value: Floats
    base: Floats
    slope: Floats
    n: Floats
    rarest: Floats  # the cases of the rarest class; infinite for a mean


@dataclass(frozen=True)
class Binning:
    cell: Callable[[Floats], Ints]
    linear: Callable[[GroupedHistogram], Influence]
    is_mean: bool = False


@dataclass(frozen=True)
class Linearization:
    of: Callable[..., Floats]  # of Cases, and perhaps k: a number for each, or NaN where it does not count
    form: Binning
    shown: Callable[[Floats], Floats] = np.asarray  # the metric, from what is tested
    scale: Callable[[Floats, Floats], Floats] = lambda a, b: np.ones_like(a)  # of their difference, likewise


def _mean_cell(y: Floats) -> Ints:
    return np.where((y == ZERO) | (y == ONE), y, (1 << COARSE_BITS) + (signed_bin(y) >> _MAGNITUDE_BITS)).astype(
        np.int64
    )


def _mean(rows: GroupedHistogram) -> Influence:
    value = ratio(rows.total(rows.sums[1]), rows.n)
    slope = ratio(1, np.sqrt(rows.n * np.maximum(rows.n - 1, 0)))[rows.group]
    return Influence(value, -value[rows.group] * slope, slope, rows.n, np.full(rows.size, np.inf))


MEAN = Binning(_mean_cell, _mean, is_mean=True)


def mean(of: Callable[..., Floats]) -> Linearization:
    return Linearization(of, MEAN)


def root_of_mean(of: Callable[[Cases], Floats]) -> Linearization:
    return Linearization(of, MEAN, np.sqrt, lambda a, b: ratio(1, np.sqrt(a) + np.sqrt(b)))


def share(hit: Array, among: Array) -> Floats:
    return np.where(among, hit, np.nan)


def _jaccard(c: Cases) -> Floats:
    return share(c.served == c.label, ~np.isnan(c.label) & ((c.served == 1) | (c.label == 1)))


F1 = Linearization(_jaccard, MEAN, lambda j: 2 * j / (1 + j), lambda a, b: 2 / ((1 + a) * (1 + b)))
"""F1 = 2J / (1 + J), and J = TP / (TP + FP + FN) is a plain proportion."""


def _as_cell(y: Floats) -> Ints:
    return y.astype(np.int64)


def of_scores(influences: Callable[[scores.Scores], scores.Influences]) -> Linearization:
    def cell(c: Cases) -> Floats:
        score = c.output[:, 0]
        return np.where(np.isnan(score), np.nan, c.label * (1 << _LABEL_SHIFT) + score_bin(score))

    def linear(rows: GroupedHistogram) -> Influence:
        label, bins = np.divmod(rows.cell, 1 << _LABEL_SHIFT)
        by_bin = scores.Scores(rows.regroup(bins, rows.count, rows.count * label))
        found, at = influences(by_bin), by_bin.rows.find(rows.group, bins)
        p, n = by_bin.all_positives, by_bin.all_negatives
        base = np.where(label, found.of_positive[at], found.of_negative[at])
        return Influence(
            found.value, base, np.zeros_like(base), np.nan_to_num(ratio(4 * p * n, p + n)), np.minimum(p, n)
        )

    return Linearization(cell, Binning(_as_cell, linear))


def of_matrix(smooth: Callable[[Confusion], Smooth]) -> Linearization:
    def cell(c: Cases) -> Floats:
        return (c.label * (1 << CLASS_BITS) + c.served) * (1 << COARSE_BITS)

    def linear(rows: GroupedHistogram) -> Influence:
        pairs = GroupedHistogram(rows.size, rows.group, rows.cell >> COARSE_BITS, rows.sums)
        label, served = np.divmod(pairs.cell, 1 << CLASS_BITS)
        matrix = Confusion(pairs, int(np.maximum(label, served).max(initial=0)) + 1)
        found = smooth(matrix)
        # Among many classes a few are always thin, and they weigh little in the mean.
        sizes = np.sort(np.where(matrix.actual > 0, matrix.actual, np.inf), axis=1)
        skipped = (np.isfinite(sizes).sum(axis=1, keepdims=True) * _THIN_CLASSES).astype(np.int64)
        rarest = np.minimum(np.take_along_axis(sizes, skipped, axis=1)[:, 0], rows.n)
        return Influence(found.value, found.slope, np.zeros_like(found.slope), rows.n, rarest)

    return Linearization(cell, Binning(_as_cell, linear))
