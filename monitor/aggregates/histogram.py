"""One statistic of many groups side by side, so that a metric is computed for all of them at once."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.aggregates.cells import CELL_MASK, add_up
from monitor.core.arrays import Array, Floats, Ints, group_sum, run_starts


@dataclass(frozen=True)
class GroupedHistogram:
    size: int  # the number of groups, some of which may have no rows
    group: Ints  # rows are in order of (group, cell), with no repeats
    cell: Ints
    sums: Floats

    @property
    def count(self) -> Floats:
        return self.sums[0, :]

    @cached_property
    def n(self) -> Floats:
        return self.total(self.count)

    def total(self, values: Array) -> Floats:
        """Adds a number per row into a number per group."""
        return group_sum(self.group, values, self.size)

    def below(self, counts: Floats) -> Floats:
        """For each row, the sum of `counts` over the earlier rows of its group."""
        by_group = self.total(counts)
        earlier: Floats = np.cumsum(counts) - counts - (np.cumsum(by_group) - by_group)[self.group]
        return earlier

    def mean(self, which: int = 1) -> Floats:
        """Each cell's own mean of one of its sums."""
        return self.sums[which, :] / self.count

    def where(self, chosen: Array) -> "GroupedHistogram":
        return GroupedHistogram(self.size, self.group[chosen], self.cell[chosen], self.sums.compress(chosen, axis=1))

    def find(self, group: Ints, cell: Ints) -> Ints:
        """The rows of those cells, which must be here."""
        return np.searchsorted(self.group * (CELL_MASK + 1) + self.cell, group * (CELL_MASK + 1) + cell)

    def of(self, group: int) -> "GroupedHistogram":
        """One group alone."""
        low, high = np.searchsorted(self.group, (group, group + 1))
        return GroupedHistogram(1, np.zeros(high - low, np.int64), self.cell[low:high], self.sums[:, low:high])

    def regroup(self, cell: Array, *sums: Array) -> "GroupedHistogram":
        """The rows under other cells, with other sums if given (the count first)."""
        keys = self.group * (CELL_MASK + 1) + cell
        order = np.argsort(keys, kind="stable")
        first = run_starts(keys[order])
        kept = order[first]
        return GroupedHistogram(
            self.size, self.group[kept], cell[kept], add_up(np.stack(sums) if sums else self.sums, order, first)
        )

    def at_rank(self, rank: Floats) -> Floats:
        """Per group, the mean of the cell that holds its rank-th value, counted from 0; NaN if there is none."""
        inside = (rank >= 0) & (rank < self.n)
        row = np.searchsorted(np.cumsum(self.count), (np.cumsum(self.n) - self.n + rank)[inside], side="right")
        found = np.full(self.size, np.nan)
        found[inside] = self.mean()[row]
        return found
