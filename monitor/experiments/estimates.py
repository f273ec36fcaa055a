"""One arm's cases of one metric, weighted so that the arms compared have met the same times."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.histogram import GroupedHistogram
from monitor.aggregates.keys import CellLayout, Statistic
from monitor.aggregates.statistics import Stat
from monitor.core.arrays import Floats, Ints, group_sum, ratio
from monitor.experiments.arm_cells import GROUPS
from monitor.stats.linearization import COARSE_FACTOR, ONE, ZERO, Binning

_WEIGHTED = CellLayout(columns=("value", "squared", "count_w2", "value_w2", "squared_w2"))


@dataclass(frozen=True)
class Strata:
    """Several samples side by side, such as the days of an experiment. Each is made of pieces of steady allocation."""

    cells: CellDeltas  # `starts` numbers the piece
    of_piece: Ints
    size: int

    def select(self, codes: Sequence[int], stat: Statistic) -> CellDeltas:
        mine = self.cells.where(self._stats == stat.code)
        return mine.where((mine.versions[:, None] == codes).any(axis=1))

    @cached_property
    def _stats(self) -> Ints:
        return self.cells.statistic_codes

    def by_piece(self, codes: Sequence[int], stat: Statistic = Stat.PREDICTIONS) -> Floats:
        found = self.select(codes, stat)
        return group_sum(found.starts, found.count * found.is_overall, len(self.of_piece))

    def total(self, by_piece: Floats) -> Floats:
        return group_sum(self.of_piece, by_piece, self.size)

    def weights(self, control: Sequence[int], arm: Sequence[int]) -> tuple[Floats, Floats]:
        """Of a case in each piece, for the two arms. A piece weighs nA nB / (nA + nB) in both.

        They are scaled so that an arm's weighted count is its effective size (Kish, 1965): with one piece, each is 1.
        """
        sizes = self.by_piece(control), self.by_piece(arm)
        shared = np.nan_to_num(ratio(sizes[0] * sizes[1], sizes[0] + sizes[1]))
        found = []
        for size in sizes:
            raw = np.nan_to_num(ratio(shared, size))
            found.append(raw * np.nan_to_num(ratio(self.total(shared), self.total(raw * shared)))[self.of_piece])
        return found[0], found[1]


class ArmEstimate:
    """Every array has an entry per sample. Values and variances are of what is tested, such as MSE for RMSE."""

    def __init__(
        self, samples: Strata, codes: Sequence[int], stat: Statistic, form: Binning, weights: Floats | None
    ) -> None:
        found = samples.select(codes, stat)
        weight = np.ones(len(found)) if weights is None else weights[found.starts]
        sample, group, cell = samples.of_piece[found.starts], found.segments, found.cell
        # Under the weights for the value, and under their squares for its variance.
        sums = np.concatenate([found.sums[:3] * weight, found.sums[:3] * weight**2])
        every, grouped = (group == 0) & (weight > 0), (group > 0) & (weight > 0)
        self.rows = GroupedHistogram(samples.size, sample[every], cell[every], sums[:, every], _WEIGHTED).rebinned(
            cell[every]
        )
        self.linear = form.influence(self.rows)
        self.value, self.n = self.linear.value, self.linear.n
        self.variance = self.rows.total(_squares(self.linear.base, self.linear.slope, self.rows.sums))
        self.by_group, self.grouped_variance = np.zeros((samples.size, GROUPS)), np.zeros(samples.size)
        self.grouped_cases = np.zeros((samples.size, GROUPS))
        if grouped.any():
            self._read_groups(sample[grouped], group[grouped] - 1, cell[grouped], sums[:, grouped])

    @cached_property
    def zeros(self) -> Floats:
        return self.rows.total(self.rows.count * (self.rows.cell == ZERO))

    @cached_property
    def ones(self) -> Floats:
        return self.rows.total(self.rows.count * (self.rows.cell == ONE))

    def _read_groups(self, sample: Ints, group: Ints, cell: Ints, sums: Floats) -> None:
        """Each group's influence, and the variance that its cases would have if they were independent."""
        rows, linear = self.rows, self.linear
        coarse = rows.with_columns(base=rows.count * linear.base, slope=rows.count * linear.slope).rebinned(
            rows.cell // COARSE_FACTOR
        )
        at = coarse.find(sample, cell)
        base, slope, place = coarse.mean("base")[at], coarse.mean("slope")[at], sample * GROUPS + group
        self.by_group = group_sum(place, base * sums[0] + slope * sums[1], rows.size * GROUPS).reshape(-1, GROUPS)
        self.grouped_cases = group_sum(place, sums[0], rows.size * GROUPS).reshape(-1, GROUPS)
        self.grouped_variance = group_sum(sample, _squares(base, slope, sums), rows.size)


def _squares(base: Floats, slope: Floats, sums: Floats) -> Floats:
    """For each cell, the sum of (weight * (base + slope * y))²."""
    found: Floats = np.maximum(base**2 * sums[3] + 2 * base * slope * sums[4] + slope**2 * sums[5], 0)
    return found
