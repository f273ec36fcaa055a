"""Estimates one metric in one arm, with its variance, from an experiment's cells.

The cells come in strata, the periods in which the arms' shares were steady (see allocation.py). `Strata.weights` weighs
the cases so that two arms have the same mix of those periods. `ArmEstimate` applies the weights, and contrast.py then
compares two estimates.

Every result has one entry per *sample*, a set of strata that are analysed together. An interim analysis is one
sample, so its arrays have one entry. The benchmarks run a thousand analyses at once, by passing one sample for each.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from monitor.aggregates.cells import EMPTY, Cells
from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import CellLayout, Statistic
from monitor.aggregates.statistics import Stat
from monitor.core.arrays import Bools, Floats, Ints, group_sum, ratio
from monitor.experiments.cells import UNIT_GROUPS
from monitor.stats.linearization import COARSE_FACTOR, ONE, ZERO, Binning


@dataclass(frozen=True)
class Strata:
    """An experiment's cells by stratum. An argument `codes` names one arm's cells by their version codes."""

    cells: CellDeltas  # `starts` holds the number of each cell's stratum, and not a time
    sample_of_stratum: Ints
    sample_count: int

    @classmethod
    def one_sample(cls, by_stratum: Sequence[Cells]) -> "Strata":
        stratum = np.arange(len(by_stratum)).repeat([len(cells) for cells in by_stratum])
        keys = np.concatenate([cells.keys for cells in (EMPTY, *by_stratum)])
        sums = np.concatenate([cells.sums for cells in (EMPTY, *by_stratum)], axis=1)
        return cls(CellDeltas(stratum, keys, sums), np.zeros(len(by_stratum), np.int64), 1)

    @cached_property
    def _statistic_codes(self) -> Ints:
        return self.cells.statistic_codes

    def select(self, codes: Sequence[int], statistic: Statistic) -> CellDeltas:
        cells = self.cells.where(self._statistic_codes == statistic.code)
        return cells.where((cells.versions[:, None] == codes).any(axis=1))

    def counts(self, codes: Sequence[int], statistic: Statistic = Stat.PREDICTIONS) -> Floats:
        """Returns the number of rows in each stratum."""
        cells = self.select(codes, statistic)
        return group_sum(cells.starts, cells.count * cells.is_overall, len(self.sample_of_stratum))

    def weights(self, control: Sequence[int], challenger: Sequence[int]) -> tuple[Floats, Floats]:
        """Returns the weight of one case in each stratum, for the control and for the challenger.

        A stratum with nA and nB predictions weighs nA nB / (nA + nB) in both arms, in proportion to how precisely it
        measures their difference. A stratum of 950 and 50 thus weighs 47.5, one of 500 and 500 weighs 250, and one in
        which an arm is absent weighs nothing. The weights are then scaled so that an arm's sum of weights is its
        effective sample size (Kish, 1965). With one stratum, every weight is 1.
        """
        a, b = self.counts(control), self.counts(challenger)
        stratum_weight = np.nan_to_num(ratio(a * b, a + b))

        def per_case(predictions: Floats) -> Floats:
            weight = np.nan_to_num(ratio(stratum_weight, predictions))
            scale = ratio(self._sum_by_sample(stratum_weight), self._sum_by_sample(weight * stratum_weight))
            scaled: Floats = weight * np.nan_to_num(scale)[self.sample_of_stratum]
            return scaled

        return per_case(a), per_case(b)

    def _sum_by_sample(self, by_stratum: Floats) -> Floats:
        return group_sum(self.sample_of_stratum, by_stratum, self.sample_count)


class WeightedSums(NamedTuple):
    """Sums over the cases of each cell, where a case has the value y and the weight w.

    A metric's value comes from the sums under w, and its variance from the sums under w².
    """

    weight: Floats  # Σw
    value: Floats  # Σw y
    squared: Floats  # Σw y²
    weight_w2: Floats  # Σw²
    value_w2: Floats  # Σw² y
    squared_w2: Floats  # Σw² y²

    @classmethod
    def from_cells(cls, cells: CellDeltas, statistic: Statistic, w: Floats) -> "WeightedSums":
        count, value, squared = cells.count, cells.read(statistic, "value"), cells.read(statistic, "squared")
        return cls(count * w, value * w, squared * w, count * w**2, value * w**2, squared * w**2)

    @classmethod
    def from_histogram(cls, histogram: GroupedHistogram) -> "WeightedSums":
        return cls(histogram.count, *(histogram[name] for name in cls._fields[1:]))

    def to_histogram(self, sample_count: int, sample: Ints, cell: Ints) -> GroupedHistogram:
        """Adds up the strata of each sample. Σw replaces the count, so a metric of the result is weighted."""
        layout = CellLayout(columns=self._fields[1:])
        return GroupedHistogram(sample_count, sample, cell, np.stack(self), layout).rebinned(cell)

    def where(self, chosen: Bools) -> "WeightedSums":
        return WeightedSums(*(column[chosen] for column in self))

    def variance(self, base: Floats, slope: Floats) -> Floats:
        """Returns each cell's part of the variance, Σ(w (base + slope y))², if its cases are independent."""
        squares = base**2 * self.weight_w2 + 2 * base * slope * self.value_w2 + slope**2 * self.squared_w2
        variance: Floats = np.maximum(squares, 0)
        return variance


class ArmEstimate:
    """One metric in one arm. Values and variances refer to the tested quantity, such as MSE for RMSE.

    A case's *influence* is how far it moves the estimate. The variance is the sum of the squared influences.

    `weights` has the weight of a case in each stratum, and None gives every case the weight 1. An arm has three sizes:

    - `count` is the number of cases, leaving out the strata that weigh nothing.
    - `sum_of_weights` is the number of unweighted cases that would be as precise. The report shows it as `n`.
    - `n` is the size that the test uses. It is `sum_of_weights`, except for a metric of scores such as AUC, where it is
      4 P N / (P + N): 100 positives and 900 negatives give 360.
    """

    def __init__(
        self, strata: Strata, codes: Sequence[int], statistic: Statistic, binning: Binning, weights: Floats | None
    ) -> None:
        cells, size = strata.select(codes, statistic), strata.sample_count
        weight = np.ones(len(cells)) if weights is None else weights[cells.starts]
        sample, group, cell = strata.sample_of_stratum[cells.starts], cells.segments, cells.cell
        sums = WeightedSums.from_cells(cells, statistic, weight)
        overall, grouped = (group == 0) & (weight > 0), (group > 0) & (weight > 0)

        self.histogram = sums.where(overall).to_histogram(size, sample[overall], cell[overall])
        self.influence = influence = binning.influence(self.histogram)
        self.count = group_sum(sample[overall], cells.count[overall], size)
        self.sum_of_weights = self.histogram.n
        self.n = influence.n
        self.value = influence.value
        by_cell = WeightedSums.from_histogram(self.histogram).variance(influence.base, influence.slope)
        self.variance = self.histogram.total(by_cell)  # as if all cases were independent

        # These two have a column for each unit group. Cases without a unit are in no unit group.
        self.group_weight = np.zeros((size, UNIT_GROUPS))  # the group's Σw
        self.group_influence = np.zeros((size, UNIT_GROUPS))  # how far the group's cases together move `value`
        self.variance_in_groups = np.zeros(size)  # the part of `variance` that comes from cases in any group
        if grouped.any():
            self._read_groups(sample[grouped], group[grouped] - 1, cell[grouped], sums.where(grouped))

    @cached_property
    def zeros(self) -> Floats:
        """For a mean, the weight of the cases whose y is exactly 0."""
        return self.histogram.total(self.histogram.count * (self.histogram.cell == ZERO))

    @cached_property
    def ones(self) -> Floats:
        """For a mean, the weight of the cases whose y is exactly 1."""
        return self.histogram.total(self.histogram.count * (self.histogram.cell == ONE))

    def _read_groups(self, sample: Ints, group: Ints, coarse_cell: Ints, sums: WeightedSums) -> None:
        # A unit group's histogram is coarser than the arm's, so each coarse bin takes its fine bins' mean influence.
        fine, size = self.histogram, self.histogram.size
        influences = fine.with_columns(base=fine.count * self.influence.base, slope=fine.count * self.influence.slope)
        coarse = influences.rebinned(fine.cell // COARSE_FACTOR)
        at = coarse.find(sample, coarse_cell)
        base, slope = coarse.mean("base")[at], coarse.mean("slope")[at]

        def sum_by_group(values: Floats) -> Floats:
            return group_sum(sample * UNIT_GROUPS + group, values, size * UNIT_GROUPS).reshape(size, UNIT_GROUPS)

        self.group_weight = sum_by_group(sums.weight)
        self.group_influence = sum_by_group(base * sums.weight + slope * sums.value)
        self.variance_in_groups = group_sum(sample, sums.variance(base, slope), size)
