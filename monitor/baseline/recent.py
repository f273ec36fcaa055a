"""Gives a window's expected metrics from the recent past, with the model's own ups and downs around them.

Real traffic wanders, so a frozen first week soon stops describing it. `RecentModel` uses the trailing reference
(trailing.py) once the model is a week old. Until then, and after a long pause in traffic, it uses the baseline or the
reference file, as its parent class does.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import Cells, merge
from monitor.baseline.days import DayGrid, MeasuredDay, MeasuredDays
from monitor.baseline.fits import CheckFits
from monitor.baseline.metrics import Expected, MetricModel, Observed, comparable_cases, drops_and_errors
from monitor.baseline.model import MIN_CASES, nan_median
from monitor.baseline.period import RECENT_DAYS, SEARCHED_DAYS, Baseline, Exclusion
from monitor.baseline.trailing import TrailingReference, has_persisted, is_normal, trailing_reference
from monitor.baseline.units import UnitHistory
from monitor.baseline.variation import UpsAndDowns, VariationState, VariationTable
from monitor.config.sections import BASELINE_STAGES, Timing
from monitor.core.arrays import Floats, Ints, ratio
from monitor.core.cache import VersionedCache
from monitor.core.times import ceil, floor
from monitor.tasks.base import LabelEstimator, Task
from monitor.tasks.metric import Metric, signs
from monitor.windows.view import Window

MIN_PAST_CASES = 10
"""A past window counts from this many cases, since a reference adds up several."""
MIN_TYPICAL_DAYS = 4
RUN_DAYS = 2
"""A long window's dispersion is derived from the daily one. Good and bad days come in runs of about this length."""


class RecentModel(MetricModel):
    """Models some metrics from the recent past. The runner calls `learn` before each evaluation.

    `variation` holds the stored ups and downs, under the check's `name`. `scope` is the `feature` of its exclusions.
    """

    def __init__(
        self,
        baseline: Baseline,
        timing: Timing,
        task: Task,
        metrics: Sequence[Metric],
        segments: bool,
        estimator: LabelEstimator | None,
        variation: VariationState,
        name: str,
        scope: int | None,
        stored: CheckFits,
    ) -> None:
        super().__init__(baseline, timing.windows.values(), task, metrics, segments, estimator, stored)
        self._timing, self._scope = timing, scope
        self._daily, self._weekly = (DayGrid.for_window(length, timing) for length in (timing.day, timing.week))
        grids = {DayGrid.for_window(length, timing) for length in timing.judged_windows.values()}
        self._grids = sorted({*grids, self._daily, self._weekly})
        names = [metric.name for metric in metrics]
        self._tables = {grid: variation.table(name, grid.length, baseline.period.start, names) for grid in self._grids}
        longest = max(timing.windows.values())
        self._days = MeasuredDays(
            baseline, self._grids, longest, segments, self._estimated, task.adjusted, self._measure_past, stored
        )
        self._recent_units = UnitHistory(baseline, self._proxies, scope, is_frozen=False)
        self._first_day = baseline.period.start // timing.day
        self._learned_until = self._first_day
        self._gaps: tuple[list[Exclusion], list[Exclusion]] = [], []  # the baseline's exclusions, and `gaps`
        self._references = VersionedCache[tuple[DayGrid, int], TrailingReference | None]()
        self._ups_and_downs = VersionedCache[DayGrid, UpsAndDowns]()

    @property
    def gaps(self) -> list[Exclusion]:
        """The periods of the alerts that concern these metrics."""
        excluded = self.baseline.period.excluded
        if excluded != self._gaps[0]:
            own = [gap for gap in excluded if gap.feature in (None, self._scope)]
            self._gaps = [*excluded], self.baseline.without_cycles(own)
        return self._gaps[1]

    def learn(self, until: int) -> bool:
        """Records the ups and downs of the days that have ended before `until`. Returns whether it recorded any."""
        if until < self.baseline.period.start + self._timing.week:
            return False  # The first week is recorded at its end, when it has shown where the weekend begins.
        today, has_recorded = self._day_of(until), False
        for day in range(max(self._learned_until, today - RECENT_DAYS), today):
            for grid, table in self._tables.items():
                if day not in table.days or day in table.incomplete:
                    has_recorded |= self._record(grid, table, day)
        if today > self._learned_until:
            self._days.forget_before(today - SEARCHED_DAYS - self._grids[-1].days)
            self._references.keep(lambda key: key[1] >= today - 1)
        self._learned_until = max(today, self._first_day)
        return has_recorded

    def renew_stored(self) -> None:
        self._days.renew_stored()

    def can_judge(self, start: int, end: int) -> bool:
        """Says whether a window may have an expected value. This is cheaper than measuring the window."""
        return not self._is_trailing(start, end) or bool(self._reference(self._grid(end - start), self._day_of(end)))

    def expect(self, window: Window, observed: Observed) -> list[Expected]:
        if not self._is_trailing(window.start, window.end):
            # A group whose drop has persisted is no longer compared with the baseline.
            is_judged = ~has_persisted(self.gaps, observed.groups)
            return [replace(each, estimates=each.estimates * is_judged) for each in super().expect(window, observed)]
        grid, today = self._grid(window.end - window.start), self._day_of(window.end)
        own, daily = (self._ups_and_downs_of(each, today, observed.segments) for each in (grid, self._daily))
        if grid.length > grid.day:
            own = own._replace(dispersion=1 + RUN_DAYS * (daily.dispersion - 1))
        expected, no_sd = [], np.zeros(observed.value.shape)
        for day, row in self._nearest_windows(grid, window):
            if reference := self._reference(grid, day):
                estimates = self._at_volume(reference.of(observed.groups, [row])[:, 0], observed.label_size)
                expected.append(Expected(estimates, no_sd, no_sd + 1, not reference.is_seen[row], own, daily))
        return expected

    def _ups_and_downs_of(self, grid: DayGrid, today: int, segments: Ints) -> UpsAndDowns:
        """Returns the ups and downs of some segments, from the remembered days that no alert touches."""
        table, day = self._tables[grid], self._timing.day
        cache_key = today, len(table.values), len(table.incomplete), *table.days[-1:], self._gaps_key(today)
        known = self._ups_and_downs.get(
            grid, cache_key, lambda: table.ups_and_downs(self.gaps, today, grid.length, day)
        )
        return known.of(table.columns(segments))

    def drops_in(self, window: Window) -> tuple[Ints, Floats]:
        """Returns the groups of a window and the least by which each metric has dropped, from as few as 10 cases."""
        observed = self.observe(window, MIN_PAST_CASES)
        sign = signs(self.metrics)
        drops = np.full(observed.value.shape, np.nan)
        for expected in self.expect(window, observed) if observed.estimates.any() else ():
            is_known = comparable_cases(observed.estimates, expected.estimates) >= MIN_PAST_CASES
            is_known &= expected.estimates[2] > 0
            drops = np.fmin(drops, np.where(is_known, sign * (expected.value - observed.value), np.nan))
        return observed.groups, drops

    def typical_days(self, end: int) -> tuple[Floats, Floats] | None:
        """Returns each metric's median day in the last week of all traffic, and that in the two normal weeks before.

        Both are NaN where too few days have a value.
        """
        today, day, pooled = self._day_of(end + 1), self._timing.day, np.zeros(1, np.int64)
        days = np.arange(today - 1, max(today - BASELINE_STAGES - SEARCHED_DAYS, self._first_day) - 1, -1)
        is_earlier = is_normal(self.gaps, days * day, (days + 1) * day, pooled, day)[:, 0]
        is_earlier[:BASELINE_STAGES] = False
        now, usual = (self._median_day(each) for each in (days[:BASELINE_STAGES], days[is_earlier][:RECENT_DAYS]))
        if now is None or usual is None:
            return None
        count = len(self.metrics)
        usual = self._at_volume(np.array([usual] * 4)[..., None], now[count:])[0, :, 0]
        return now[:count], usual

    def normal_cells(self, window: Window, version: int) -> Cells:
        """Returns the cells that the suspects of a version's drop in a window are found against."""
        if not self._is_trailing(window.start, window.end):
            cells = self.baseline.whole(window.start, self._segments)[1]
            is_own = self.baseline.is_reference or version in self.established_versions(window.start)
        else:
            day, group = self._timing.day, np.array([version])
            days = np.arange(window.start // day - SEARCHED_DAYS, window.start // day)
            days = days[
                (days >= self._first_day) & is_normal(self.gaps, days * day, (days + 1) * day, group, day)[:, 0]
            ]
            days = days[-RECENT_DAYS:]
            breaks = [0, *(np.flatnonzero(np.diff(days) > 1) + 1).tolist(), len(days)] if len(days) else []
            runs = ((int(days[low]) * day, int(days[high - 1] + 1) * day) for low, high in pairwise(breaks))
            cells = merge([self.baseline.read_with_incidents(*run, self._segments) for run in runs])
            cells = cells if len(cells) else self.baseline.whole(window.start, self._segments)[1]
            reference = self._reference(self._daily, self._day_of(window.end))
            is_own = bool(reference and version in reference.groups)
        return cells.where(cells.versions == version) if is_own and version in cells.versions else cells

    def _units_for(self, window: Window) -> UnitHistory:
        return self._recent_units if self._is_trailing(window.start, window.end) else self._frozen_units

    def _day_of(self, end: int) -> int:
        return (end - 1) // self._timing.day

    def _grid(self, length: int) -> DayGrid:
        """Returns the grid of a judged window, or else the shortest grid whose windows are at least as long."""
        return next((grid for grid in self._grids if grid.length >= length), self._grids[-1])

    def _is_trailing(self, start: int, end: int) -> bool:
        if start < self.baseline.period.start + self._timing.week:
            return False
        today, pooled = self._day_of(end), np.zeros(1, np.int64)
        references = (self._reference(grid, today) for grid in (self._daily, self._weekly))
        has_past = any(reference and reference.estimates[2].any() for reference in references)
        return has_past or bool(has_persisted(self.gaps, pooled)[0])

    def _nearest_windows(self, grid: DayGrid, window: Window) -> Iterable[tuple[int, int]]:
        """Returns the one or two windows of a grid that lie nearest to a window, each as its day and its index."""
        if not grid.is_seasonal:
            return [(self._day_of(window.end), 0)]
        end, today = (window.start + window.end + grid.length) // 2, self._day_of(window.end)
        ends = (min(each, (today + 1) * grid.day) for each in (floor(end, grid.stride), ceil(end, grid.stride)))
        return dict.fromkeys((self._day_of(end), (end - 1) % grid.day // grid.stride) for end in ends)

    def _gaps_key(self, today: int) -> Hashable:
        """Returns a key that changes with the exclusions, but not while today's part of one grows."""
        day = self._timing.day
        return tuple((gap.scope, gap.start, min(gap.end, today * day), gap.persisted) for gap in self.gaps)

    def _reference(self, grid: DayGrid, today: int) -> TrailingReference | None:
        def compute() -> TrailingReference | None:
            since = (today - grid.days - SEARCHED_DAYS) * grid.day - grid.length
            gaps = [gap for gap in self.gaps if gap.end > since]
            offset = self.baseline.period.weekend_offset or 0
            return trailing_reference(self._days, grid, today, gaps, self._first_day, offset)

        revisions = self.baseline.revision, self._days.revise()
        cache_key = revisions, self.baseline.period.weekend_offset, self._gaps_key(today)
        return self._references.get((grid, today), cache_key, compute)

    def _record(self, grid: DayGrid, table: VariationTable, day: int) -> bool:
        if not (measured := self._days.get(grid, day)) or not (reference := self._reference(grid, day)):
            return False
        count = len(self.metrics)
        expected = self._at_volume(reference.of(measured.groups, slice(None)), measured.estimates[0, :, count:])
        drops, errors = drops_and_errors(self.metrics, measured.estimates[:, :, :count], expected)
        # A first weekend differs from the weekdays, which says nothing of how weekends differ from each other.
        drops[~reference.is_seen] = np.nan
        # Days that are too thin to be judged still show whether single bad days are usual.
        cases = comparable_cases(measured.estimates[:, :, :count], expected)
        drops[cases < (MIN_PAST_CASES if grid == self._daily else MIN_CASES)] = np.nan
        if has_drops := bool(np.isfinite(drops).any()):
            if self._days.has_units(day):
                errors = errors * np.sqrt(self._design_effects_on(grid, day, measured))
            table.add(day, keys.group_segment(measured.groups), drops, errors)
        return has_drops

    def _design_effects_on(self, grid: DayGrid, day: int, measured: MeasuredDay) -> Floats | float:
        """Returns the design effects of a day's last window or, of windows under a day, of its busiest one."""
        at = -1 if grid.length >= grid.day else measured.estimates[2].sum(axis=(1, 2)).argmax()
        end = int(grid.ends(day)[at])
        cells = self.baseline.read_with_incidents(end - grid.length, end, self._segments)
        window = Window(end - grid.length, end, "mature", self._task.adjusted_stats(cells))
        return self.design_effects(window, measured.groups)

    def _median_day(self, days: Ints) -> Floats | None:
        values = []
        for measured in filter(None, (self._days.get(self._daily, day) for day in days.tolist())):
            value, _, _, weight = measured.estimates[:, -1][..., keys.group_segment(measured.groups) == 0]
            values.append(ratio((value * weight).sum(axis=1), weight.sum(axis=1)))
        if not values:
            return None
        return np.where(np.isfinite(values).sum(axis=0) >= MIN_TYPICAL_DAYS, nan_median(np.array(values)), np.nan)

    def _measure_past(self, cells: Cells) -> Floats:
        stats = self._task.stats_by_group(cells)
        return Observed.from_stats(self._measured_metrics, stats, MIN_PAST_CASES).estimates
