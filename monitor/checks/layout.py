"""The bins of several fields, side by side along the last axis of an array."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from monitor.arrays import Array, Floats, Ints, ratio, totals
from monitor.checks.usual import FEWEST_CASES
from monitor.join.features import FIRST_BIN, OTHER_BIN
from monitor.metrics import distances

RARE = 0.005


@dataclass(frozen=True)
class BinCounts:
    """An entry for each occupied bin of each version."""

    versions: Ints
    fields: Ints
    bins: Ints
    counts: Floats


@dataclass(frozen=True)
class Layout:
    widths: tuple[int, ...]
    overflowing: tuple[bool, ...]  # the fields that have more categories than bins

    @cached_property
    def offsets(self) -> Ints:
        return np.cumsum([0, *self.widths[:-1]])

    def bins(self, field: int) -> slice:
        return slice(self.offsets[field], self.offsets[field] + self.widths[field])

    def dense(self, found: BinCounts, version: int, pooling: Ints | None = None) -> Floats:
        """Version 0 is all."""
        mine = (found.versions == version) | (version == 0)
        columns = self.offsets[found.fields[mine]] + found.bins[mine]
        return totals(columns if pooling is None else pooling[columns], found.counts[mine], sum(self.widths))

    def pooling(self, whole: Floats) -> Ints:
        """Where each bin is counted. A long tail takes the bins at first and overflows later, so it is all one bin."""
        columns, first = np.arange(len(whole)), self.each(self.offsets)
        rare = self.each(np.array(self.overflowing)) & (self.shares(whole)[0] < RARE) & (columns - first >= FIRST_BIN)
        return np.where(rare, first + OTHER_BIN, columns)

    def total(self, rows: Array) -> Floats:
        sums: Floats = np.add.reduceat(rows, self.offsets, axis=-1) if rows.size else rows[..., : len(self.widths)]
        return sums

    def each(self, by_field: Array) -> Array:
        return np.repeat(by_field, self.widths, axis=-1)

    def shares(self, counts: Floats) -> tuple[Floats, Floats]:
        n = self.total(counts)
        return counts / self.each(np.maximum(n, 1)), n

    def apart(self, a: Floats, b: Floats) -> tuple[Floats, Floats]:
        """D², and the effective size, which is NaN where either side has too few cases."""
        (p, n), (q, m) = self.shares(a), self.shares(b)
        size = np.where(np.minimum(n, m) >= FEWEST_CASES, ratio(n * m, n + m), np.nan)
        return self.total(distances.root_gaps(p, q, self.each(np.minimum(n, m)))), size
