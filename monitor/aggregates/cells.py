"""Cells, the aggregate that every metric is computed from.

`Cells` is a sparse table. Each cell has a key (see keys.py), a count of the rows that fell into it, and up to three
sums. Two tables merge by addition, so a window is the sum of its buckets, and a correction is a subtraction.

Each statistic chooses its cells so that the numbers summed in one cell are of similar size. Subtracting an outlier
therefore leaves no rounding error among the ordinary values.

If some rows have weights, the sums are weighted sums, and each cell also holds Σw and Σw². A table without weights
leaves those two out, so that a model without weights pays nothing for them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from monitor.aggregates import keys as key
from monitor.aggregates.keys import Statistic
from monitor.aggregates.tally import Tally
from monitor.core.arrays import Array, Bools, Floats, Ints, run_starts, stable_order

SUM_ROWS = 1 + key.MAX_COLUMNS
"""The rows of `sums`: the count, and then a statistic's columns."""
WEIGHTED_SUM_ROWS = SUM_ROWS + 2
"""The rows of `sums` in a table with weights, where Σw and Σw² follow the columns."""


class CellTable:
    """Reads the keys and sums of `Cells` or `CellDeltas` by name. Each array has one entry per cell."""

    keys: Ints
    sums: Floats  # shape (SUM_ROWS or WEIGHTED_SUM_ROWS, number of cells)

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def count(self) -> Floats:
        """The number of rows in each cell, whatever their weights."""
        return self.sums[0, :]

    @property
    def is_weighted(self) -> bool:
        return len(self.sums) == WEIGHTED_SUM_ROWS

    @property
    def cases(self) -> Tally:
        """The rows of each cell, with their weights."""
        return tally_of(self.sums)

    @property
    def versions(self) -> Ints:
        return key.version_of(self.keys)

    @property
    def segments(self) -> Ints:
        return key.segment_of(self.keys)

    @property
    def cell(self) -> Ints:
        """The number of each cell within its statistic: the statistic's fields, packed together."""
        return key.cell_of(self.keys)

    @property
    def statistic_codes(self) -> Ints:
        return key.statistic_of(self.keys)

    @property
    def is_overall(self) -> Bools:
        """Marks the cells of all traffic, as opposed to those of a segment."""
        return self.keys < key.FIRST_SEGMENT_KEY

    @property
    def is_imputed(self) -> Bools:
        """Marks the cells that take a missing outcome as negative or zero. They count once the prediction is mature."""
        return key.is_imputed(self.keys)

    def holds(self, statistic: Statistic) -> Bools:
        """Marks the cells of a statistic, without its imputed ones."""
        chosen: Bools = self.statistic_codes == statistic.code
        return chosen

    def read(self, statistic: Statistic, name: str) -> Array:
        """Returns a field or a column. The entries of cells that hold another statistic have no meaning."""
        return statistic.read(name, self.keys, self.sums)


@dataclass(frozen=True)
class Cells(CellTable):
    """The aggregates of some predictions, such as those of one bucket or one window."""

    keys: Ints  # ascending and distinct
    sums: Floats

    @property
    def distinct_versions(self) -> list[int]:
        """The codes of the versions that have any cell, in ascending order."""
        versions = self.versions
        return sorted(set(versions[run_starts(versions)].tolist()))

    def __neg__(self) -> "Cells":
        return Cells(self.keys, -self.sums)

    def __add__(self, other: "Cells") -> "Cells":
        return merge([self, other])

    def __sub__(self, other: "Cells") -> "Cells":
        return merge([self, -other])

    def where(self, chosen: Array) -> "Cells":
        return Cells(self.keys.compress(chosen), self.sums.compress(chosen, axis=1))

    def select(self, statistic: Statistic) -> "Cells":
        return self.where(self.holds(statistic))

    def total(self, statistic: Statistic) -> float:
        """Counts the rows of a statistic, over every version and segment that the table has."""
        return float(self.select(statistic).count.sum())

    def without_empty(self) -> "Cells":
        """Drops the cells whose count is 0.

        Do not use this on a difference of two tables. There, a cell with a count of 0 may still correct the sums.
        """
        occupied = self.count != 0
        return self if np.count_nonzero(occupied) == len(occupied) else self.where(occupied)

    def overall(self) -> "Cells":
        """Returns the cells of all traffic, without those of the segments."""
        return self.split()[0] if len(self) and self.keys[-1] >= key.FIRST_SEGMENT_KEY else self

    def split(self) -> tuple["Cells", "Cells"]:
        """Returns the cells of all traffic, and the cells of the segments."""
        at = self.keys.searchsorted(key.FIRST_SEGMENT_KEY)
        return Cells(self.keys[:at], self.sums[:, :at]), Cells(self.keys[at:], self.sums[:, at:])

    def with_imputed(self) -> "Cells":
        """Counts the imputed cells as observed ones. Call it only on predictions that are mature."""
        return collect(key.as_observed(self.keys), self.sums) if self.is_imputed.any() else self

    def recoded(self, versions: Mapping[int, int], segments: Mapping[int, int]) -> "Cells":
        """Replaces some version codes and segment codes. Cells that get the same key are added up."""
        keys = key.with_version(self.keys, _replaced(self.versions, versions))
        return collect(key.with_segment(keys, _replaced(self.segments, segments)), self.sums)

    def reweighted(self, factor: Floats, design_effect: Floats | float = 1.0) -> "Cells":
        """Multiplies the weight of each cell's rows by its `factor`. The counts of rows stay as they are.

        A `design_effect` multiplies the variance of whatever is computed from the cell, and leaves its value alone.
        """
        sums = _with_weights(self.sums) * factor
        sums[0], sums[-1] = self.count, sums[-1] * factor * design_effect
        return Cells(self.keys, sums)

    def pooled(self) -> "Cells":
        """Adds up all versions under the code ALL_VERSIONS."""
        return collect(key.with_version(self.keys, key.ALL_VERSIONS), self.sums)


EMPTY = Cells(np.empty(0, np.int64), np.empty((SUM_ROWS, 0)))


def _replaced(codes: Ints, replacements: Mapping[int, int]) -> Ints:
    table = np.arange(key.MAX_CODE + 1)
    table[list(replacements)] = list(replacements.values())
    return table[codes]


def tally_of(sums: Floats) -> Tally:
    """Reads the counts and the weights of `sums`."""
    return Tally(sums[0], sums[-2], sums[-1]) if len(sums) == WEIGHTED_SUM_ROWS else Tally.unweighted(sums[0])


def _with_weights(sums: Floats) -> Floats:
    return sums if len(sums) == WEIGHTED_SUM_ROWS else np.concatenate([sums, sums[:1], sums[:1]])


def concatenate_sums(tables: Sequence[CellTable]) -> Floats:
    """Returns the sums of several tables, one after the other. The result has weights if any table has."""
    parts = [table.sums for table in tables]
    if max(map(len, parts)) == WEIGHTED_SUM_ROWS:
        parts = [*map(_with_weights, parts)]
    return np.concatenate(parts, axis=1)


def sums_of(statistic: Statistic, cases: Tally, columns: Mapping[str, Array]) -> Floats:
    """Lays out some cells' rows and named columns as `sums`. A column that is left out is 0."""
    sums = np.zeros((WEIGHTED_SUM_ROWS if cases.is_weighted else SUM_ROWS, len(cases.count)))
    sums[0] = cases.count
    if cases.is_weighted:
        sums[SUM_ROWS:] = cases.weight, cases.squares
    for name, values in columns.items():
        sums[1 + statistic.columns.index(name)] = values
    return sums


def add_up(sums: Floats, order: Array, first: Array) -> Floats:
    """Sorts the entries of `sums` by `order`, and adds up each run of them. A run starts where `first` is set."""
    run = np.empty(len(order), np.int64)
    run[order] = first.cumsum()  # The runs are numbered from 1.
    return np.array([np.bincount(run, sums[at])[1:] for at in range(len(sums))], np.float64)


def collect(keys: Ints, sums: Floats) -> Cells:
    """Builds cells from keys in any order. The sums of equal keys are added up."""
    order = stable_order(key.narrowed(keys))
    keys = keys[order]
    first = run_starts(keys)
    return Cells(keys.compress(first), add_up(sums, order, first))


def side_by_side(tables: Sequence[Cells]) -> tuple[Cells, list[Ints]]:
    """Puts several tables into one without adding them up, so that one call computes a metric for all of them.

    The groups are numbered afresh, table after table. Returns the one table, and each table's original groups.
    """
    keys, ends = np.concatenate([table.keys for table in tables]), np.cumsum([len(table) for table in tables])
    groups = key.group_of(keys)
    first = run_starts(groups)
    first[ends[ends < len(keys)]] = True
    together = Cells(key.with_group(keys, first.cumsum() - 1), concatenate_sums(tables))
    return together, np.split(groups[first], first.nonzero()[0].searchsorted(ends[:-1]))


def merge(parts: Iterable[CellTable]) -> Cells:
    """Adds up several tables. Deltas are added up over all their buckets."""
    filled = [part for part in parts if len(part.keys)]
    if not filled:
        return EMPTY
    if len(filled) == 1 and isinstance(filled[0], Cells):
        return filled[0]
    return collect(np.concatenate([p.keys for p in filled]), concatenate_sums(filled))
