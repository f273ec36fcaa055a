"""One statistic's histogram for many groups at once.

A group is usually one model version in one segment. With the groups side by side in the same arrays, one numpy call
computes a metric for all of them.
"""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from monitor.aggregates.cells import add_up
from monitor.aggregates.keys import CELLS_PER_STATISTIC, CellLayout
from monitor.core.arrays import Array, Floats, Ints, group_sum, run_starts


@dataclass(frozen=True)
class GroupedHistogram:
    """The occupied cells, in order of (group, cell) with no repeats. `histogram["name"]` reads a field or a column."""

    size: int  # the number of groups, some of which may have no cells
    group: Ints
    cell: Ints
    sums: Floats  # row 0 is the count, and the layout's columns follow
    layout: CellLayout = field(default_factory=CellLayout)

    def __getitem__(self, name: str) -> Array:
        return self.layout.read(name, self.cell, self.sums)

    @property
    def count(self) -> Floats:
        """The count of each cell."""
        return self.sums[0, :]

    @cached_property
    def n(self) -> Floats:
        """The count of each group."""
        return self.total(self.count)

    def total(self, values: Array) -> Floats:
        """Adds up a number per cell into a number per group."""
        return group_sum(self.group, values, self.size)

    def below(self, counts: Floats) -> Floats:
        """Returns, for each cell, the sum of `counts` over the earlier cells of its group."""
        by_group = self.total(counts)
        earlier: Floats = np.cumsum(counts) - counts - (np.cumsum(by_group) - by_group)[self.group]
        return earlier

    def mean(self, column: str) -> Floats:
        """Returns each cell's own mean of a column."""
        means: Floats = self[column] / self.count
        return means

    def where(self, chosen: Array) -> "GroupedHistogram":
        sums = self.sums.compress(chosen, axis=1)
        return GroupedHistogram(self.size, self.group[chosen], self.cell[chosen], sums, self.layout)

    def find(self, group: Ints, cell: Ints) -> Ints:
        """Returns the array index of each (group, cell) pair. Each pair must be an occupied cell."""
        return np.searchsorted(self.group * CELLS_PER_STATISTIC + self.cell, group * CELLS_PER_STATISTIC + cell)

    def for_group(self, group: int) -> "GroupedHistogram":
        """Returns a histogram of one group alone."""
        low, high = np.searchsorted(self.group, (group, group + 1))
        groups = np.zeros(high - low, np.int64)
        return GroupedHistogram(1, groups, self.cell[low:high], self.sums[:, low:high], self.layout)

    def with_columns(self, **columns: Array) -> "GroupedHistogram":
        """Replaces the columns, and keeps the cells and their counts."""
        sums = np.stack([self.count, *columns.values()])
        return GroupedHistogram(self.size, self.group, self.cell, sums, CellLayout(columns=tuple(columns)))

    def rebinned(self, cell: Array) -> "GroupedHistogram":
        """Gives each cell a new number, and adds up the cells of a group that get the same number."""
        keys = self.group * CELLS_PER_STATISTIC + cell
        order = np.argsort(keys, kind="stable")
        first = run_starts(keys[order])
        kept, layout = order[first], CellLayout(columns=self.layout.columns)
        return GroupedHistogram(self.size, self.group[kept], cell[kept], add_up(self.sums, order, first), layout)

    def at_rank(self, rank: Floats) -> Floats:
        """Approximates each group's value at a rank, counted from 0. It is NaN if the group has no such rank.

        Higher cells must hold higher values of the column `value`. The result is the mean `value` of the cell that
        holds the rank.
        """
        inside = (rank >= 0) & (rank < self.n)
        position = np.searchsorted(np.cumsum(self.count), (np.cumsum(self.n) - self.n + rank)[inside], side="right")
        values = np.full(self.size, np.nan)
        values[inside] = self.mean("value")[position]
        return values
