"""Estimates a weighted mean Σwy / Σw whose weights may be heavy-tailed, as amounts of money are.

The variance is the delta method's, Σw²(y - m)² / (Σw)². Most samples lack the rare heavy rows that decide it. So each
end of the interval allows for one more row, which for a share has the typical weight Σw² / Σw of its side. Any other
mean is unbounded, and its row pulls further than any that was seen, as in intervals.py.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from monitor.aggregates.bins import magnitude_bin
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.tally import Tally
from monitor.core.arrays import Bools, Floats, Ints, divide, group_sum, ratio
from monitor.stats.intervals import Estimate, Interval, next_record, positive, symmetric, weighted_proportion, widened


@dataclass(frozen=True)
class RatioSums:
    """The sums of each cell of a histogram. The rows of one cell should be of similar size, and of one sign."""

    histogram: GroupedHistogram
    weight: Floats  # Σw
    value: Floats  # Σwy
    squares: Floats  # Σw²
    weighted_value: Floats  # Σw²y
    weighted_square: Floats  # Σw²y²

    @cached_property
    def cases(self) -> Tally:
        return Tally(self.histogram.count, self.weight, self.squares).cleaned()

    @cached_property
    def mean(self) -> Floats:
        """The mean of each group."""
        return ratio(self.histogram.total(self.value), self.histogram.total(self.cases.weight))

    @cached_property
    def residuals(self) -> Floats:
        """Σw²(y - m)² of each cell, where m is the mean of its group."""
        mean = np.nan_to_num(self.mean)[self.histogram.group]
        residuals = self.weighted_square - 2 * mean * self.weighted_value + mean**2 * self.squares
        return np.where(residuals > 1e-13 * self.weighted_square, residuals, 0)  # Less is rounding error.

    def next_record(self, chosen: Bools) -> Floats:
        """Returns a residual w|y - m| beyond that of any row of the chosen cells."""
        count = self.histogram.count
        size = np.sqrt(self.residuals / count)
        rows = GroupedHistogram.of_cases(
            self.histogram.size, self.histogram.group, self.histogram.cell, Tally.unweighted(count)
        )
        by_size = rows.with_columns(value=size * count).where(chosen).rebinned(magnitude_bin(size[chosen]))
        return next_record(by_size, by_size["value"])


class Unseen(NamedTuple):
    """Rows that a sample may lack by chance, one for each class. They add to the variance, and not to the value."""

    squares: Floats  # the row's w², by group and by class
    class_of_cell: Ints

    def like(self, sums: RatioSums, column: Floats, otherwise: Floats) -> Floats:
        """Returns what the rows add to a sum under w², if each is like its class. `otherwise` is for an empty class."""
        groups, classes = self.squares.shape
        if not classes:
            return np.zeros(groups)
        place = sums.histogram.group * classes + self.class_of_cell
        total, squares = (
            group_sum(place, each, groups * classes).reshape(-1, classes) for each in (column, sums.squares)
        )
        added: Floats = (self.squares * np.where(squares > 0, divide(total, squares), otherwise[:, None])).sum(axis=1)
        return added


def share(sums: RatioSums, unseen: Unseen, has_tail: bool) -> Estimate:
    """Estimates the share of the weight whose y is 1. The other rows have a y of 0, and no cell has both kinds."""
    total, is_hit = sums.histogram.total, sums.value > 0
    hits, misses = ((sums.cases * side).map(total) for side in (is_hit, ~is_hit))
    more_hits = unseen.like(sums, sums.squares * is_hit, otherwise=np.where(sums.mean < 0.5, 1.0, 0.0))
    hits = Tally(hits.count, hits.weight, hits.squares + more_hits)
    misses = Tally(misses.count, misses.weight, misses.squares + unseen.squares.sum(axis=1) - more_hits)
    plain = weighted_proportion(hits, hits + misses)
    if not has_tail:
        return plain

    def interval() -> Interval:
        hit, miss = _one_row(hits.typical_weight), _one_row(misses.typical_weight)
        lower = weighted_proportion(hits, hits + misses + miss)
        return widened(plain, lower, weighted_proportion(hits + hit, hits + misses + hit)).interval

    return plain.with_interval(interval)


def _one_row(weight: Floats) -> Tally:
    return Tally(np.ones(len(weight)), weight, weight**2)


def mean(sums: RatioSums, unseen: Unseen) -> Estimate:
    """Estimates the mean of any numbers. A group with no negative number gets an interval that stays above 0."""
    histogram, value = sums.histogram, sums.mean
    cases, residuals = sums.cases.map(histogram.total), histogram.total(sums.residuals)
    residuals = residuals + unseen.like(sums, sums.residuals, otherwise=divide(residuals, cases.squares))
    variance = ratio(residuals * cases.effective, cases.weight**2 * np.maximum(cases.effective - 1, 0))

    def interval() -> Interval:
        is_above = sums.value > value[histogram.group] * sums.weight
        down, up = (ratio(sums.next_record(side), cases.weight) for side in (~is_above, is_above))
        more = cases.effective + 1
        signed, skewed = (
            widened(
                shape(value, variance, cases),
                shape(value - down, variance + down**2, more),
                shape(value + up, variance + up**2, more),
            )
            for shape in (symmetric, positive)
        )
        has_negatives = histogram.total(sums.value < 0) > 0
        low = np.where(has_negatives, signed.low, np.maximum(signed.low, 0))
        return low, np.where(has_negatives, signed.high, skewed.high)

    return Estimate.deferred(value, cases, variance, interval)
