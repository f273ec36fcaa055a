"""Estimates one metric in one arm, with its variance, from an experiment's cells.

The cells come in strata, the periods in which the arms' shares were steady (see allocation.py). `Strata.weights` weighs
the cases so that two arms have the same mix of those periods. `ArmEstimate` applies the weights, and contrast.py then
compares two estimates. A case's whole weight is its stratum's times the weight that its row came with.

Every result has one entry per *sample*, a set of strata that are analysed together. An interim analysis is one
sample, so its arrays have one entry. The benchmarks run a thousand analyses at once, by passing one sample for each.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from monitor.aggregates.cells import EMPTY, Cells, concatenate_sums
from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.aggregates.tally import Tally
from monitor.core.arrays import Bools, Floats, Ints, divide, group_sum, ratio
from monitor.experiments.cells import UNIT_GROUPS, fold_excess, is_excess
from monitor.stats.linearization import COARSE_FACTOR, ONE, ZERO, Binning

_EQUAL_WEIGHTS_ROUNDING = 1e-9


class StratumWeights(NamedTuple):
    """How one arm's cases count in each stratum."""

    frequency: Floats  # a case counts as this many cases
    scale: Floats  # multiplies the rows' own weights, so that the predictions' weights add up to their effective number

    def at(self, stratum: Ints) -> "StratumWeights":
        return StratumWeights(self.frequency[stratum], self.scale[stratum])

    def apply(self, cases: Tally) -> Tally:
        if cases.is_weighted:
            cases = Tally(cases.count, cases.weight * self.scale, cases.squares * self.scale**2)
        return cases * self.frequency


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
        sums = concatenate_sums([EMPTY, *by_stratum])
        return cls(CellDeltas(stratum, keys, sums), np.zeros(len(by_stratum), np.int64), 1)

    @cached_property
    def _statistic_codes(self) -> Ints:
        return self.cells.statistic_codes

    def select(self, codes: Sequence[int], statistic: Statistic) -> CellDeltas:
        cells = self.cells.where(self._statistic_codes == statistic.code)
        return cells.where((cells.versions[:, None] == codes).any(axis=1))

    def counts(self, codes: Sequence[int], statistic: Statistic = Stat.PREDICTIONS) -> Floats:
        """Returns the number of rows in each stratum."""
        return self.cases(codes, statistic).count

    def cases(self, codes: Sequence[int], statistic: Statistic = Stat.PREDICTIONS) -> Tally:
        """Returns the rows in each stratum, with their own weights."""
        cells = self.select(codes, statistic)
        counted = cells.cases * (cells.is_overall & ~is_excess(cells))
        return counted.map(lambda each: group_sum(cells.starts, each, len(self.sample_of_stratum))).cleaned()

    def weights(self, control: Sequence[int], challenger: Sequence[int]) -> tuple[StratumWeights, StratumWeights]:
        """Returns the weight of one case in each stratum, for the control and for the challenger.

        A stratum with nA and nB predictions weighs nA nB / (nA + nB) in both arms, in proportion to how precisely it
        measures their difference. A stratum of 950 and 50 thus weighs 47.5, one of 500 and 500 weighs 250, and one in
        which an arm is absent weighs nothing. The weights are then scaled so that an arm's sum of weights is its
        effective sample size (Kish, 1965). With one stratum, every weight is 1.

        If the predictions have weights of their own, nA and nB are their effective numbers.
        """
        a, b = self.cases(control), self.cases(challenger)
        stratum_weight = np.nan_to_num(ratio(a.effective * b.effective, a.effective + b.effective))

        def per_case(predictions: Tally) -> StratumWeights:
            weight = np.nan_to_num(ratio(stratum_weight, predictions.effective))
            scale = ratio(self._sum_by_sample(stratum_weight), self._sum_by_sample(weight * stratum_weight))
            frequency = weight * np.nan_to_num(scale)[self.sample_of_stratum]
            return StratumWeights(frequency, divide(predictions.weight, predictions.squares))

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
    def from_cells(
        cls, cells: CellDeltas, statistic: Statistic, under_w2: Mapping[str, Floats], factor: Floats
    ) -> "WeightedSums":
        """Reads what `fold_excess` returns, with the weights of each cell's rows multiplied by its `factor`."""
        cases, value, squared = cells.cases.cleaned(), cells.read(statistic, "value"), cells.read(statistic, "squared")
        sums = (each * factor for each in (cases.weight, value, squared))
        return cls(*sums, *(each * factor**2 for each in (cases.squares, under_w2["value"], under_w2["squared"])))

    @classmethod
    def from_histogram(cls, histogram: GroupedHistogram) -> "WeightedSums":
        return cls(histogram.weight, *(histogram[name] for name in cls._fields[1:]))

    def to_histogram(self, sample_count: int, sample: Ints, cell: Ints, cases: Tally) -> GroupedHistogram:
        """Adds up the strata of each sample. The weight of `cases` must be these sums' own."""
        columns = dict(zip(self._fields[1:], self[1:], strict=True))
        return GroupedHistogram.of_cases(sample_count, sample, cell, cases).with_columns(**columns).rebinned(cell)

    def where(self, chosen: Bools) -> "WeightedSums":
        return WeightedSums(*(column[chosen] for column in self))

    def variance(self, base: Floats, slope: Floats) -> Floats:
        """Returns each cell's part of the variance, Σ(w (base + slope y))², if its cases are independent."""
        squares = base**2 * self.weight_w2 + 2 * base * slope * self.value_w2 + slope**2 * self.squared_w2
        variance: Floats = np.maximum(squares, 0)
        return variance


@dataclass(frozen=True)
class Moments:
    """An arm's value, with what the variance of a difference needs. `ArmEstimate` explains the fields."""

    value: Floats
    n: Floats
    variance: Floats
    variance_in_groups: Floats
    group_weight: Floats
    group_influence: Floats


class ArmEstimate:
    """One metric in one arm. Values and variances refer to the tested quantity, such as MSE for RMSE.

    A case's *influence* is how far it moves the estimate. The variance is the sum of the squared influences.

    `weights` says how a case counts in each stratum. With None, all strata count alike. An arm has these sizes:

    - `count` is the number of rows that are cases, leaving out the strata that weigh nothing.
    - `rows` is that number under the strata's weights, whatever the rows' own. The report shows it as `n`.
    - `effective_rows` is the number of cases of equal weight that would be as precise.
    - `n` is the size that the test uses. It is `effective_rows`, except for a metric of scores such as AUC, where it is
      4 P N / (P + N): 100 positives and 900 negatives give 360.
    """

    def __init__(
        self,
        strata: Strata,
        codes: Sequence[int],
        statistic: Statistic,
        binning: Binning,
        weights: StratumWeights | None,
    ) -> None:
        (cells, under_w2), size = fold_excess(strata.select(codes, statistic), statistic), strata.sample_count
        by_stratum = StratumWeights(*np.ones((2, len(cells)))) if weights is None else weights.at(cells.starts)
        factor = by_stratum.frequency * by_stratum.scale
        sample, group, cell = strata.sample_of_stratum[cells.starts], cells.segments, cells.cell
        sums = WeightedSums.from_cells(cells, statistic, under_w2, factor)
        overall, grouped = (group == 0) & (factor > 0), (group > 0) & (factor > 0)

        cases = by_stratum.apply(cells.cases.cleaned())[overall]
        self.histogram = sums.where(overall).to_histogram(size, sample[overall], cell[overall], cases)
        self.influence = influence = binning.influence(self.histogram)
        self.cases = self.histogram.group_cases
        self.count = group_sum(sample[overall], cells.count[overall], size)
        self.effective_rows = self.cases.effective
        # Whether the rows' own weights differ.
        self.has_uneven_weights = self.effective_rows < self.cases.count * (1 - _EQUAL_WEIGHTS_ROUNDING)
        self.rows = np.where(self.has_uneven_weights, np.minimum(self.cases.count, self.count), self.cases.count)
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

    @property
    def moments(self) -> Moments:
        groups = self.variance_in_groups, self.group_weight, self.group_influence
        return Moments(self.value, self.n, self.variance, *groups)

    @cached_property
    def zeros(self) -> Floats:
        """For a mean, the part of `n` that the cases whose y is exactly 0 have, by their weight."""
        return self.histogram.cases_where(self.histogram.cell == ZERO).weight * self._n_per_weight

    @cached_property
    def ones(self) -> Floats:
        """For a mean, the part of `n` that the cases whose y is exactly 1 have, by their weight."""
        return self.histogram.cases_where(self.histogram.cell == ONE).weight * self._n_per_weight

    @property
    def _n_per_weight(self) -> Floats:
        return divide(self.cases.weight, self.cases.squares)

    def coarse_influence(self, sample: Ints, coarse_cell: Ints) -> tuple[Floats, Floats]:
        """Returns the `base` and the `slope` of some occupied coarse cells. Each is the mean over their fine cells."""
        fine = self.histogram
        influences = fine.with_columns(base=fine.weight * self.influence.base, slope=fine.weight * self.influence.slope)
        coarse = influences.rebinned(fine.cell // COARSE_FACTOR)
        at = coarse.find(sample, coarse_cell)
        return coarse.mean("base")[at], coarse.mean("slope")[at]

    def _read_groups(self, sample: Ints, group: Ints, coarse_cell: Ints, sums: WeightedSums) -> None:
        (base, slope), size = self.coarse_influence(sample, coarse_cell), self.histogram.size

        def sum_by_group(values: Floats) -> Floats:
            return group_sum(sample * UNIT_GROUPS + group, values, size * UNIT_GROUPS).reshape(size, UNIT_GROUPS)

        self.group_weight = sum_by_group(sums.weight)
        self.group_influence = sum_by_group(base * sums.weight + slope * sums.value)
        self.variance_in_groups = group_sum(sample, sums.variance(base, slope), size)
