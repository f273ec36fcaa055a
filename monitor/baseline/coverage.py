"""The baseline model of label coverage, which also knows the recent past.

The share of predictions that get a label within `wait` moves with the seasons, as when guests book further ahead. A
window has therefore lost labels only if it has fewer than both the baseline and the usual day of the last two weeks.
"""

from collections.abc import Sequence

import numpy as np

from monitor.baseline.fits import CheckFits
from monitor.baseline.metrics import Expected, MetricModel, Observed
from monitor.baseline.model import nan_median
from monitor.baseline.period import RECENT_DAYS, Baseline
from monitor.baseline.recent import MIN_PAST_CASES, MIN_TYPICAL_DAYS
from monitor.config.sections import Timing
from monitor.core.arrays import divide
from monitor.core.cache import VersionedCache
from monitor.tasks.base import Task
from monitor.tasks.metric import Metric

_SD_PER_MEDIAN_STEP = 1.4826 / 2**0.5
"""Turns the median change from one day to the next into an SD, to which a slow trend adds little."""
_NOISE_FACTOR = 4
"""An SD from so few days can be twice what sampling explains by chance. Only the variance beyond that counts."""


class CoverageModel(MetricModel):
    def __init__(
        self, baseline: Baseline, timing: Timing, task: Task, metrics: Sequence[Metric], stored: CheckFits
    ) -> None:
        super().__init__(baseline, timing.windows.values(), task, metrics, stored=stored)
        self._day = timing.day
        self._days = VersionedCache[int, Observed]()

    def expect_recent(self, before: int, observed: Observed) -> Expected | None:
        """Returns each version's median day, of those that end by `before`. A median ignores short incidents."""
        today, period = before // self._day, self.baseline.period
        if today * self._day <= period.end:
            return None
        days = range(max(today - RECENT_DAYS, period.start // self._day), today)
        self._days.keep(lambda day: day >= today - 2 * RECENT_DAYS)
        measured = [self._measured_day(day) for day in days]
        groups = np.unique(np.concatenate([each.groups for each in (observed, *measured)]))
        by_day = np.array([each.aligned_to(groups) for each in measured])[..., groups.searchsorted(observed.groups)]
        is_known = by_day[:, 2] > 0
        values = np.where(is_known, by_day[:, 0], np.nan)
        usual, known_days = nan_median(values), is_known.sum(axis=0)
        spread = _SD_PER_MEDIAN_STEP * nan_median(np.abs(np.diff(values, axis=0)))
        sd = np.sqrt(np.fmax(spread**2 - _NOISE_FACTOR * divide(by_day[:, 1].sum(axis=0), known_days), 0))
        usual, cases = np.nan_to_num(usual), by_day[:, 2].sum(axis=0) * (known_days >= MIN_TYPICAL_DAYS)
        estimates = np.array([usual, divide(usual * (1 - usual), cases), cases, cases])
        return Expected(estimates, sd, np.ones(sd.shape), is_unseen_season=False)

    def _measured_day(self, day: int) -> Observed:
        def measure() -> Observed:
            cells = self.baseline.read_with_incidents(day * self._day, (day + 1) * self._day, segments=False)
            stats = self._task.stats_by_group(cells)
            return Observed.from_stats(self.metrics, stats, MIN_PAST_CASES)

        return self._days.get(day, self.baseline.late_events[day], measure)
