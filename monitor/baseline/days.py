"""Measures the past a day at a time, in windows as long as those that the checks judge.

A *day* here is `Timing.day`, which is shorter than 24 hours under a short baseline. Days are numbered from the Unix
epoch. A window belongs to the day in which it ends, so a day's last 24h window is that day itself, and its last 7d
window is the week up to it. Measured days are stored as fits (fits.py).
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import gcd

import numpy as np

from monitor.aggregates.cells import EMPTY, Cells, merge, side_by_side
from monitor.aggregates.statistics import Stat, for_metrics
from monitor.aggregates.units import UNIT_SUMS
from monitor.baseline.fits import CheckFits, Extent
from monitor.baseline.period import REVISE_AT_SHARE, Baseline
from monitor.config.sections import Timing
from monitor.core.arrays import Floats, Ints
from monitor.core.times import DAY, ceil

MAX_WINDOWS_PER_DAY = 24
STRIDES_PER_WINDOW = 4
"""Windows of 24 hours end 6 hours apart."""
MIN_MEAN_PREDICTIONS = 60
"""Windows under a day are skipped on days when they hold fewer predictions on average, unless none is longer."""
_DAY = "windows of day"
"""The prefix of the name under which a day is stored."""


@dataclass(frozen=True, order=True)
class DayGrid:
    """The windows of one length that end in each day. They end at the multiples of `stride`, which divides `day`."""

    length: int
    stride: int
    day: int

    @classmethod
    def for_window(cls, window: int, timing: Timing) -> "DayGrid":
        """Returns the grid to judge a window by. With the default periods, 15m and 1h windows share one grid."""
        day, unit = timing.day, timing.unit
        shortest = min(ceil(max(window // STRIDES_PER_WINDOW, day // MAX_WINDOWS_PER_DAY, 1), unit), day)
        stride = next(stride for stride in range(shortest, day + 1, unit) if day % stride == 0)
        return cls(ceil(window, stride), stride, day)

    @property
    def is_seasonal(self) -> bool:
        """Whether a window is compared with the same hours of other days."""
        return self.length <= self.day == DAY

    @property
    def days(self) -> int:
        """How many days back the latest window lies that has the same hours and does not overlap."""
        return ceil(self.length, self.day) // self.day

    @property
    def overlap(self) -> int:
        """The number of windows that each instant lies in."""
        return self.length // self.stride

    def ends(self, day: int) -> Ints:
        return np.arange(day * self.day + self.stride, (day + 1) * self.day + 1, self.stride)


@dataclass(frozen=True)
class MeasuredDay:
    """The windows of one grid that end in one day."""

    groups: Ints  # ascending; only those with some value
    estimates: Floats  # as in metrics.py, with an axis for the window before that of the metric


@dataclass(frozen=True)
class _Day:
    by_grid: dict[DayGrid, MeasuredDay]
    predictions: float
    has_units: bool


class MeasuredDays:
    """Measures and keeps the days of one baseline's traffic.

    `prepare` is applied to the cells as they are read, and `adjust` to each whole window. `measure` gives the estimates
    of each group of a table.
    """

    def __init__(
        self,
        baseline: Baseline,
        grids: Iterable[DayGrid],
        longest_window: int,
        segments: bool,
        prepare: Callable[[Cells], Cells],
        adjust: Callable[[Cells], Cells],
        measure: Callable[[Cells], Floats],
        stored: CheckFits,
    ) -> None:
        self._baseline = baseline
        self._grids = sorted(set(grids))
        self._day = self._grids[0].day
        self._always_from = min(self._day, longest_window)
        self._segments = segments
        self._prepare, self._adjust, self._measure = prepare, adjust, measure
        self._days: dict[int, _Day] = {}
        self._stored = stored
        self._late_events: dict[int, float] = {}  # by day, the baseline's count when the day was measured
        self._all_late_events, self._revision = baseline.late_events.total(), 0
        # The latest ranges read, which the next day's windows share. Each has its day's `Baseline.changes` by then.
        self._parts: dict[tuple[int, int], tuple[int, Cells]] = {}

    def get(self, grid: DayGrid, day: int) -> MeasuredDay | None:
        """Returns a day that is over, or None if none of its windows has a value."""
        self.revise()
        if day not in self._days:
            measure = partial(self._measure_day, day)
            self._days[day] = self._stored.get(f"{_DAY} {day}", self._extent(day), self._key, _Day, measure)
            self._late_events[day] = self._baseline.late_events[day]
        return self._days[day].by_grid.get(grid)

    def revise(self) -> int:
        """Drops each day that has had many late events, with the days whose windows reach back into it.

        Returns a number that changes whenever that happens.
        """
        late_events = self._baseline.late_events
        if (total := late_events.total()) != self._all_late_events:
            self._all_late_events = total
            for day, known in [*self._days.items()]:
                if late_events[day] - self._late_events[day] > REVISE_AT_SHARE * known.predictions:
                    self._revision += 1
                    for later in range(day, day + self._grids[-1].days + 1):
                        if self._extent(later).start < (day + 1) * self._day:
                            self._days.pop(later, None)
        return self._revision

    def renew_stored(self) -> None:
        """Measures the days again whose stored copies late events have removed. The days in memory stay as they are."""
        for day in sorted(self._days):
            self._stored.renew(f"{_DAY} {day}", self._extent(day), self._key, partial(self._measure_day, day))

    def has_units(self, day: int) -> bool:
        """Says whether any prediction of a day that `get` has returned has a unit."""
        return self._days[day].has_units

    def forget_before(self, day: int) -> None:
        self._days = {at: known for at, known in self._days.items() if at >= day}
        self._late_events = {at: count for at, count in self._late_events.items() if at >= day}
        self._stored.drop_before(_DAY, day * self._day)

    def _extent(self, day: int) -> Extent:
        start = day * self._day
        earliest = max(min(start + grid.stride - grid.length for grid in self._grids), self._baseline.period.start)
        return self._baseline.extent(min(start, earliest), start + self._day, gcd(*(g.stride for g in self._grids)))

    def _key(self) -> tuple[object, ...]:
        return self._grids, self._baseline.period.start

    def _measure_day(self, day: int) -> _Day:
        start, end = day * self._day, (day + 1) * self._day
        longest = self._grids[-1].length
        self._parts = {
            (low, high): part
            for (low, high), part in self._parts.items()
            if end - (longest if high - low == self._day else self._day) <= low < end
        }
        whole = self._baseline.read_with_incidents(start, end, self._segments)
        predictions = whole.overall().total(Stat.PREDICTIONS)
        self._parts[start, end] = self._baseline.changes[day], for_metrics(self._prepare(whole))
        grids = [
            grid
            for grid in self._grids
            if grid.length >= self._always_from or predictions * grid.length >= MIN_MEAN_PREDICTIONS * self._day
        ]
        finest = gcd(*(grid.stride for grid in grids))
        tables = [
            self._window(window_end - grid.length, window_end, grid.stride if grid.stride == self._day else finest)
            for grid in grids
            for window_end in grid.ends(day).tolist()
        ]
        by_grid = {}
        if any(map(len, tables)):
            together, groups = side_by_side(tables)
            estimates, table, column = self._measure(together), 0, 0
            for grid in grids:
                of_grid = groups[table : (table := table + self._day // grid.stride)]
                measured = _by_window(of_grid, estimates[..., column : (column := column + sum(map(len, of_grid)))])
                if len(measured.groups):
                    by_grid[grid] = measured
        return _Day(by_grid, predictions, bool(whole.holds(UNIT_SUMS).any()))

    def _window(self, start: int, end: int, step: int) -> Cells:
        if start < self._baseline.period.start:
            return EMPTY
        return self._adjust(merge([self._part(low, low + step) for low in range(start, end, step)]))

    def _part(self, start: int, end: int) -> Cells:
        changes, known = self._baseline.changes[start // self._day], self._parts.get((start, end))
        if not known or known[0] != changes:
            cells = self._baseline.read_with_incidents(start, end, self._segments)
            known = self._parts[start, end] = changes, for_metrics(self._prepare(cells))
        return known[1]


def _by_window(groups: Sequence[Ints], estimates: Floats) -> MeasuredDay:
    """Arranges the estimates of several windows, which lie side by side, by window and by group."""
    has_value = estimates[2].any(axis=0)
    windows = np.repeat(np.arange(len(groups)), [len(each) for each in groups])[has_value]
    distinct, columns = np.unique(np.concatenate(groups)[has_value], return_inverse=True)
    arranged = np.zeros((len(estimates), len(groups), estimates.shape[1], len(distinct)))
    arranged[:, windows, :, columns] = estimates[..., has_value].transpose(2, 0, 1)
    return MeasuredDay(distinct, arranged)
