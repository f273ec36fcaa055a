"""One statistic's histogram for many groups at once.

A group is usually one model version in one segment. With the groups side by side in the same arrays, one numpy call
computes a metric for all of them.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from monitor.aggregates.cells import SUM_ROWS, add_up, tally_of
from monitor.aggregates.keys import CELLS_PER_STATISTIC, CellLayout
from monitor.aggregates.tally import Tally
from monitor.core.arrays import Array, Floats, Ints, divide, group_sum, run_starts


@dataclass(frozen=True)
class GroupedHistogram:
    """The occupied cells, in order of (group, cell) with no repeats. `histogram["name"]` reads a field or a column.

    The columns are weighted sums, so metrics use `weight`, and never `count`.
    """

    size: int  # the number of groups, some of which may have no cells
    group: Ints
    cell: Ints
    sums: Floats  # row 0 is the count, and the layout's columns follow
    layout: CellLayout = field(default_factory=CellLayout)
    weights: Floats | None = None  # a row of Σw and a row of Σw², unless every weight is 1

    @classmethod
    def of_cells(cls, size: int, group: Ints, cell: Ints, sums: Floats, layout: CellLayout) -> "GroupedHistogram":
        """Makes a histogram from `sums` as `Cells` has them."""
        cases = tally_of(sums).cleaned()
        return cls(size, group, cell, sums[:SUM_ROWS], layout, _weight_rows(cases))

    @classmethod
    def of_cases(cls, size: int, group: Ints, cell: Ints, cases: Tally) -> "GroupedHistogram":
        """Makes a histogram that has no columns."""
        return cls(size, group, cell, cases.count[None], weights=_weight_rows(cases))

    def __getitem__(self, name: str) -> Array:
        return self.layout.read(name, self.cell, self.sums)

    @property
    def count(self) -> Floats:
        """The number of rows in each cell."""
        return self.sums[0, :]

    @property
    def weight(self) -> Floats:
        """The summed weights of each cell."""
        return self.sums[0, :] if self.weights is None else self.weights[0, :]

    @cached_property
    def cases(self) -> Tally:
        """The rows of each cell, with their weights."""
        return Tally.unweighted(self.count) if self.weights is None else Tally(self.count, *self.weights)

    @cached_property
    def group_cases(self) -> Tally:
        """The rows of each group, with their weights."""
        return self.cases.map(self.total)

    @property
    def n(self) -> Floats:
        """The number of rows in each group."""
        return self.group_cases.count

    def total(self, values: Array) -> Floats:
        """Adds up a number per cell into a number per group."""
        return group_sum(self.group, values, self.size)

    def cases_where(self, chosen: Array) -> Tally:
        """Returns the rows of each group that are in the chosen cells."""
        return (self.cases * chosen).map(self.total)

    def below(self, counts: Floats) -> Floats:
        """Returns, for each cell, the sum of `counts` over the earlier cells of its group."""
        if self.weights is None:
            return self._running_sum(counts)
        # Each group is scaled to about 1, so that a heavy group costs a light one no precision. A power of 2 is exact.
        scale = np.ldexp(1.0, np.frexp(self.total(np.abs(counts)))[1])[self.group]
        earlier: Floats = self._running_sum(counts / scale) * scale
        return earlier

    def _running_sum(self, counts: Floats) -> Floats:
        by_group = self.total(counts)
        earlier: Floats = np.cumsum(counts) - counts - (np.cumsum(by_group) - by_group)[self.group]
        return earlier

    def per_weight(self, sums: Array) -> Floats:
        """Divides a number per cell by the cell's weight. A cell without weight gives 0."""
        quotient: Floats = sums / self.count if self.weights is None else divide(sums, self.weight)
        return quotient

    def mean(self, column: str) -> Floats:
        """Returns each cell's own mean of a column."""
        return self.per_weight(self[column])

    def where(self, chosen: Array) -> "GroupedHistogram":
        sums = self.sums.compress(chosen, axis=1)
        weights = None if self.weights is None else self.weights.compress(chosen, axis=1)
        return GroupedHistogram(self.size, self.group[chosen], self.cell[chosen], sums, self.layout, weights)

    def find(self, group: Ints, cell: Ints) -> Ints:
        """Returns the array index of each (group, cell) pair. Each pair must be an occupied cell."""
        return np.searchsorted(self.group * CELLS_PER_STATISTIC + self.cell, group * CELLS_PER_STATISTIC + cell)

    def for_group(self, group: int) -> "GroupedHistogram":
        """Returns a histogram of one group alone."""
        low, high = np.searchsorted(self.group, (group, group + 1))
        groups, weights = np.zeros(high - low, np.int64), None if self.weights is None else self.weights[:, low:high]
        return GroupedHistogram(1, groups, self.cell[low:high], self.sums[:, low:high], self.layout, weights)

    def with_columns(self, **columns: Array) -> "GroupedHistogram":
        """Replaces the columns, and keeps the cells with their counts and weights."""
        return replace(self, sums=np.stack([self.count, *columns.values()]), layout=CellLayout(columns=tuple(columns)))

    def rebinned(self, cell: Array) -> "GroupedHistogram":
        """Gives each cell a new number, and adds up the cells of a group that get the same number."""
        keys = self.group * CELLS_PER_STATISTIC + cell
        order = np.argsort(keys, kind="stable")
        first = run_starts(keys[order])
        kept, layout = order[first], CellLayout(columns=self.layout.columns)
        sums = add_up(self.sums, order, first)
        weights = None if self.weights is None else add_up(self.weights, order, first)
        return GroupedHistogram(self.size, self.group[kept], cell[kept], sums, layout, weights)

    def at_rank(self, rank: Floats) -> Floats:
        """Approximates each group's value at a rank among its rows, counted from 0. It is NaN if there is no such rank.

        Higher cells must hold higher values of the column `value`. The result is the mean `value` of the cell that
        holds the rank.
        """
        inside = (rank >= 0) & (rank < self.n)
        position = np.searchsorted(np.cumsum(self.count), (np.cumsum(self.n) - self.n + rank)[inside], side="right")
        values = np.full(self.size, np.nan)
        values[inside] = self.mean("value")[position]
        return values

    def at_share(self, share: Floats) -> Floats:
        """Like `at_rank`, for the value below which a share of each group's weight lies."""
        total = self.group_cases.weight
        inside = (share >= 0) & (share < 1) & (total > 0)
        # Each group's weights are scaled to sum to 1, so that a heavy group costs a light one no precision.
        passed = np.cumsum(divide(self.weight, total[self.group]))
        position = np.searchsorted(passed, (np.cumsum(total > 0) - 1 + share)[inside], side="right")
        groups = np.flatnonzero(inside)
        position = np.clip(position, self.group.searchsorted(groups), self.group.searchsorted(groups, "right") - 1)
        values = np.full(self.size, np.nan)
        values[inside] = self.mean("value")[position]
        return values


def _weight_rows(cases: Tally) -> Floats | None:
    return np.array([cases.weight, cases.squares]) if cases.is_weighted else None
