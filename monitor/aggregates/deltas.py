"""Cell deltas: what a batch of events adds to the time buckets, or subtracts from them.

The join writes rows into a `DeltaBuilder`, `combine` adds them up into `CellDeltas`, and the buckets apply those.
"""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from monitor.aggregates import keys as key
from monitor.aggregates.cells import SUM_ROWS, Cells, CellTable, add_up, collect, concatenate_sums, sums_of
from monitor.aggregates.keys import Statistic
from monitor.aggregates.tally import Tally
from monitor.core.arrays import Array, Bools, Floats, Ints, group_sum, run_starts, stable_order

_CELLS_PER_BIN = 256
"""The fields other than `feature` and `bin` share one byte, in a statistic that is counted by feature."""


@dataclass(frozen=True)
class CellDeltas(CellTable):
    """Cells with a bucket each. After `combine`, they are in order of (bucket, key), with no repeats."""

    starts: Ints  # the start of each cell's bucket, by the predictions' timestamps
    keys: Ints
    sums: Floats

    @cached_property
    def first(self) -> int:
        """The start of the earliest bucket."""
        return int(self.starts[0])

    @cached_property
    def last(self) -> int:
        """The start of the latest bucket."""
        return int(self.starts[-1])

    @cached_property
    def overall(self) -> "CellDeltas":
        """The cells of all traffic, without those of the segments."""
        chosen = self.is_overall
        # To cache `self` would make a cycle, which keeps the arrays in memory until the next garbage collection.
        return CellDeltas(self.starts, self.keys, self.sums) if chosen.all() else self.where(chosen)

    def __neg__(self) -> "CellDeltas":
        return CellDeltas(self.starts, self.keys, -self.sums)

    def between(self, start: int, end: int) -> "CellDeltas":
        """Returns the buckets that start from `start`, inclusive, to `end`, exclusive."""
        if not len(self) or start <= self.first <= self.last < end:
            return self
        low, high = self.starts.searchsorted((start, end)).tolist()
        return CellDeltas(self.starts[low:high], self.keys[low:high], self.sums[:, low:high])

    def where(self, chosen: Array) -> "CellDeltas":
        return CellDeltas(self.starts[chosen], self.keys[chosen], self.sums.compress(chosen, axis=1))

    def cells(self) -> Cells:
        """Adds up all buckets."""
        if len(self) and self.starts[0] != self.starts[-1]:
            return collect(self.keys, self.sums)
        return Cells(self.keys, self.sums)

    def by_bucket(self) -> Iterator[tuple[int, Cells]]:
        """Yields the start and the cells of each bucket."""
        edges = [*np.flatnonzero(run_starts(self.starts)).tolist(), len(self)]
        for low, high in pairwise(edges):
            yield int(self.starts[low]), Cells(self.keys[low:high], self.sums[:, low:high])

    def widened(self, resolution: int) -> "CellDeltas":
        """Rolls the buckets up to a coarser resolution, such as from minutes to hours."""
        return combine([CellDeltas(self.starts // resolution * resolution, self.keys, self.sums)])


NO_DELTAS = CellDeltas(np.empty(0, np.int64), np.empty(0, np.int64), np.empty((SUM_ROWS, 0)))


def combine(parts: Sequence[CellDeltas]) -> CellDeltas:
    """Adds up parts whose cells may be in any order. A cell whose count and sums all cancel out is dropped."""
    if not any(map(len, parts)):
        return NO_DELTAS
    starts = np.concatenate([part.starts for part in parts])
    keys = np.concatenate([part.keys for part in parts])
    order, first = _order(starts, key.narrowed(keys))
    sums, distinct = add_up(concatenate_sums(parts), order, first), order.compress(first)
    combined, changed = CellDeltas(starts.take(distinct), keys.take(distinct), sums), np.asarray(sums.any(axis=0))
    return combined if changed.all() else combined.where(changed)


def _order(starts: Ints, keys: Ints) -> tuple[Ints, Bools]:
    """Returns the order by (start, key), and marks the first of each run of equal pairs in that order.

    The sorts are stable, which is quick on runs that are in order already.
    """
    steps = starts - starts.min()
    # The divisor of a few steps nearly always divides them all, and checking that is several times quicker.
    divisor = max(int(np.gcd.reduce(steps[:: len(steps) // 64 + 1], initial=steps.max())), 1)
    quotients = steps // divisor
    steps = quotients if np.array_equal(quotients * divisor, steps) else steps // np.gcd.reduce(steps)
    key_bits = int(keys.max()).bit_length()
    if int(steps.max()).bit_length() + key_bits < 64:
        # Both fit in one number, so one sort is enough.
        steps <<= key_bits
        steps |= keys
        order = stable_order(steps)
        return order, run_starts(steps.take(order))
    order = np.argsort(keys, kind="stable")
    # numpy sorts 16-bit numbers by radix, several times faster than wider ones.
    order = order[np.argsort(steps.astype(np.min_scalar_type(steps.max()))[order], kind="stable")]
    return order, run_starts(steps.take(order), keys.take(order))


@dataclass(frozen=True)
class DeltaBuilder:
    """Adds some predictions to cells, and gathers the results in `parts`. Each array has a row per prediction.

    A builder only adds. To subtract predictions, as when an outcome is corrected, negate its parts.
    """

    starts: Ints  # the start of the prediction's bucket
    versions: Ints
    segments: Ints  # a column per segment field; 0 if the prediction was read before that field was configured
    bins: Array  # a column per feature; 0 if the prediction was read before that feature had bins
    _: KW_ONLY
    weights: Floats | None = None  # None if every prediction has the weight 1
    units: Array | None = None  # the hash of each prediction's unit, or 0. None if no prediction has one
    parts: list[CellDeltas] = field(default_factory=list)  # given only by `subset`
    imputed: bool = False  # whether the cells assume that a missing outcome is negative or zero

    def subset(self, chosen: Array, imputed: bool = False) -> "DeltaBuilder":
        """Returns a builder for the chosen rows, which writes to the same `parts`. A row may be chosen twice."""
        if chosen.dtype == bool and chosen.all():
            return replace(self, imputed=self.imputed or imputed)
        columns = self.starts[chosen], self.versions[chosen], self.segments[chosen], self.bins[chosen]
        weights, units = (None if each is None else each[chosen] for each in (self.weights, self.units))
        return DeltaBuilder(*columns, weights=weights, units=units, parts=self.parts, imputed=self.imputed or imputed)

    def add(self, statistic: Statistic, *, by_segment: bool = True, **values: Array | int) -> None:
        """Counts each prediction once in all traffic, and once in each of its segments.

        `values` has the statistic's fields, which choose the cell, and its columns, which are summed there
        after being multiplied by the predictions' weights.
        """
        if len(self.starts):
            overall = self._rows(statistic, values)
            self.parts.append(overall)
            if by_segment:
                self._add_by_segment(overall)

    def add_to_segments(self, statistic: Statistic, **values: Array | int) -> None:
        """Counts each prediction in its segments only. `values` is as for `add`."""
        if len(self.starts):
            self._add_by_segment(self._rows(statistic, values))

    def _rows(self, statistic: Statistic, values: dict[str, Array | int]) -> CellDeltas:
        cell, columns = self._cell_and_columns(statistic, values)
        keys = key.pack(self.versions, statistic, cell, self.imputed)
        ones, weights = np.ones(len(keys)), self.weights
        cases = Tally.unweighted(ones) if weights is None else Tally(ones, weights, weights**2)
        return CellDeltas(self.starts, keys, sums_of(statistic, cases, columns))

    def _add_by_segment(self, overall: CellDeltas) -> None:
        for codes in self.segments.T:
            part = CellDeltas(self.starts, key.in_segment(overall.keys, codes), overall.sums)
            self.parts.append(part if codes.all() else part.where(codes != 0))

    def add_by_feature(self, statistic: Statistic, *, first_feature: int = 0, **values: Array | int) -> None:
        """Counts each prediction in all traffic once per feature, under the statistic's fields `feature` and `bin`.

        The rows are added up here with `bincount`. Sorting a row for each prediction and feature would cost far more.
        """
        bins = self.bins[:, first_feature:]
        if not bins.any():
            return
        cell, columns = self._cell_and_columns(statistic, values)
        # 1. Number the sets of predictions that share a bucket, a version and the statistic's other fields.
        bucket = np.searchsorted(np.unique(self.starts), self.starts)
        packed = (bucket * (key.MAX_CODE + 1) + self.versions) * _CELLS_PER_BIN + cell
        sets, first_row, set_index = np.unique(packed, return_index=True, return_inverse=True)
        # 2. Give each set one counter for each bin of each feature. If there would be over 4 counters for each value to
        # count, most would stay empty, so keep only the used counters.
        widths = bins.max(axis=0).astype(np.int64) + 1
        offsets, width = np.cumsum(widths) - widths, int(widths.sum())
        counter = (set_index[:, None] * width + offsets + bins).ravel()
        if len(sets) * width <= 4 * len(counter):
            used = np.arange(len(sets) * width)
        else:
            used, counter = np.unique(counter, return_inverse=True)

        def total(by_prediction: Array) -> Floats:
            return group_sum(counter, by_prediction.repeat(len(widths)), len(used))

        count, weights = np.bincount(counter, None, len(used)).astype(np.float64), self.weights
        cases = Tally.unweighted(count) if weights is None else Tally(count, total(weights), total(weights**2))
        sums = sums_of(statistic, cases, {name: total(each) for name, each in columns.items()})
        # 3. Turn each counter back into a key.
        owner, position = np.divmod(used, width)
        feature = np.searchsorted(offsets, position, side="right") - 1
        feature_bin = position - offsets[feature]
        cells = statistic.pack(feature=feature + first_feature, bin=feature_bin) + sets[owner] % _CELLS_PER_BIN
        keys = key.pack(self.versions[first_row[owner]], statistic, cells, self.imputed)
        deltas = CellDeltas(self.starts[first_row[owner]], keys, sums)
        self.parts.append(deltas.where((sums[0] > 0) & (feature_bin > 0)))

    def _cell_and_columns(self, statistic: Statistic, values: dict[str, Array | int]) -> tuple[Array, dict[str, Array]]:
        cell = statistic.pack(**{name: value for name, value in values.items() if name in statistic.fields})
        columns = {name: np.asarray(value) for name, value in values.items() if name not in statistic.fields}
        if self.weights is not None:
            columns = {name: column * self.weights for name, column in columns.items()}
        return cell, columns
