"""The baseline model of metrics, such as accuracy: each metric's expected value in a window, and its uncertainty.

The checks for drops and for label coverage use it. model.py explains seasons, the between-window SD and overdispersion.

Arrays have the shape (metrics, groups), where a group is one version in one segment. An array of *estimates* has a
further first axis of four: the value, its variance, its effective number of cases, and their weight. All four are 0
where there is no value.

With unequal weights, the effective number of a thin window depends on whether it happens to hold a heavy row, and so
does its value. Windows are therefore averaged by their weight, and are chosen for an average by their rows.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import Cells, merge, side_by_side
from monitor.aggregates.statistics import is_for_metrics_or_coverage
from monitor.baseline.fits import NO_FITS, CheckFits
from monitor.baseline.model import (
    ANY_TIME,
    LEVELS,
    MIN_CASES,
    SAME_DAYS,
    BaselineModel,
    BaselineWindows,
    SeasonalFit,
    Seasons,
    WindowGrid,
    first_known,
    fit_seasons,
)
from monitor.baseline.noise import VarianceFit, accept_overdispersion
from monitor.baseline.period import Baseline
from monitor.baseline.units import UnitHistory
from monitor.baseline.variation import UpsAndDowns
from monitor.core.arrays import Bools, Floats, Ints, divide, ratio
from monitor.core.cache import VersionedCache
from monitor.stats.design_effects import OUTPUTS
from monitor.tasks.base import LabelEstimator, Task
from monitor.tasks.metric import GroupedStats, Metric, signs
from monitor.windows.view import Window

_ABSENT_GROUP = np.iinfo(np.int64).max
"""The last group of a fit. It has no cases, and is used for any group that the baseline lacks."""
_LABEL_SIZE = Metric("", None, "label", "", lambda stats: stats.label_size())
"""The labels' typical size. It is measured as one more metric, if any metric is an error in the label's unit."""


@dataclass(frozen=True)
class Observed:
    """The values of some metrics in one window."""

    groups: Ints  # ascending, so all traffic comes before the segments
    estimates: Floats  # all 0 where a metric is undefined or has too few rows
    label_size: Floats = field(default_factory=lambda: np.zeros((0, 1)))  # one row, if some metric grows with it

    @classmethod
    def from_stats(cls, metrics: Sequence[Metric], stats: GroupedStats, min_rows: int = MIN_CASES) -> "Observed":
        estimates = np.zeros((4, len(metrics), len(stats)))
        for at, metric in enumerate(metrics):
            estimate = metric.estimate(stats)
            cases = metric.support(stats) if metric.support else estimate.cases
            known = (cases.count >= min_rows) & np.isfinite(estimate.value + estimate.variance)
            estimates[:, at] = np.where(known, [estimate.value, estimate.variance, cases.effective, cases.weight], 0)
        return cls(stats.group_codes, estimates)

    @property
    def value(self) -> Floats:
        return self.estimates[0, :]

    @property
    def variance(self) -> Floats:
        return self.estimates[1, :]

    @property
    def cases(self) -> Floats:
        return self.estimates[2, :]

    @property
    def versions(self) -> Ints:
        return keys.group_version(self.groups)

    @property
    def segments(self) -> Ints:
        return keys.group_segment(self.groups)

    def with_values(self) -> "Observed":
        """Leaves out the groups in which no metric has a value."""
        has_value = self.estimates.any(axis=(0, 1))
        return Observed(self.groups[has_value], self.estimates[..., has_value])

    def aligned_to(self, groups: Ints) -> Floats:
        """Returns the estimates with a column for each of `groups`, which is sorted and includes `self.groups`."""
        estimates = np.zeros((*self.estimates.shape[:2], len(groups)))
        estimates[..., np.searchsorted(groups, self.groups)] = self.estimates
        return estimates


@dataclass(frozen=True)
class Expected:
    """The baseline's values in one season, for the groups of an `Observed`."""

    estimates: Floats
    between_window_sd: Floats  # in the metric's own unit
    overdispersion: Floats
    is_unseen_season: bool  # the baseline is still growing, and has not seen this season yet
    # These two come only with a trailing reference: the model's own ups and downs in such windows, and in whole days.
    ups_and_downs: UpsAndDowns | None = None
    daily_ups_and_downs: UpsAndDowns | None = None

    @property
    def value(self) -> Floats:
        return self.estimates[0, :]


@dataclass(frozen=True)
class _Fit:
    groups: Ints
    established: list[int]  # the versions that are compared with their own past
    seasonal: SeasonalFit
    is_growing: bool
    closest: dict[Seasons, tuple[Floats, Floats, bool]] = field(default_factory=dict)  # memoises `_closest`

    def has(self, groups: Ints) -> Bools:
        present: Bools = self.groups[np.searchsorted(self.groups, groups)] == groups
        return present


class MetricModel(BaselineModel[Observed, Expected]):
    """Models some metrics. `expect` gives an entry for each of the one or two seasons that lie nearest to the window.

    With an `estimator`, the metrics are estimated from the predictions alone, in the baseline as in the window.
    """

    def __init__(
        self,
        baseline: Baseline,
        window_lengths: Iterable[int],
        task: Task,
        metrics: Sequence[Metric],
        segments: bool = False,
        estimator: LabelEstimator | None = None,
        stored: CheckFits = NO_FITS,
    ) -> None:
        super().__init__(baseline, window_lengths, segments, is_for_metrics_or_coverage, stored)
        self.metrics = metrics
        self._measured_metrics = [*metrics, _LABEL_SIZE] if any(each.label_power for each in metrics) else metrics
        self._task = task
        self.estimator = estimator
        # A loss, such as RMSE, varies in proportion to its size, so its SD is fitted as a share of its value.
        self._is_relative = np.array([[metric.is_loss] for metric in self._measured_metrics])
        self._label_powers = np.array([[metric.label_power] for metric in metrics])
        self._fits = VersionedCache[int, _Fit]()  # by the window's length
        self._wholes: dict[Hashable, Observed] = {}
        self._proxies = [OUTPUTS if estimator else metric.proxy or OUTPUTS for metric in metrics]
        self._frozen_units = UnitHistory(baseline, self._proxies, scope=None, is_frozen=True)

    def stats(self, window: Window) -> GroupedStats:
        """Returns the aggregates that the metrics read: estimated if there is an estimator, and otherwise observed."""
        return self._task.adjusted_stats(self.estimator(window.stats.stored)) if self.estimator else window.stats

    def observe(self, window: Window, min_cases: int = MIN_CASES) -> Observed:
        observed, count = Observed.from_stats(self._measured_metrics, self.stats(window), min_cases), len(self.metrics)
        return Observed(observed.groups, observed.estimates[:, :count], observed.value[count:])

    def design_effects(self, window: Window, groups: Ints) -> Floats | float:
        """Returns how much repeated units multiply the variance of each metric's change from its expected value."""
        if not window.stats.has_units:
            return 1.0

        def rows() -> Floats:
            stats = self.stats(window)
            known = np.array([metric.estimate(stats).n for metric in self.metrics])
            return known.take(stats.group_codes.searchsorted(groups), axis=1, mode="clip")

        return self._units_for(window).design_effects(window.start, window.end, window.stats.stored, groups, rows)

    def _units_for(self, window: Window) -> UnitHistory:
        return self._frozen_units

    def expect_overall(self, window: Window, observed: Observed) -> Expected | None:
        """Returns the values of the whole baseline, and their SD between its stages, or None if it is too young."""
        before = self.baseline.learned_before(window.start)
        if not self.baseline.is_reference and before < self.baseline.period.start + self.baseline.period.stage:
            return None
        grid = WindowGrid.for_window(self.baseline.period, self.baseline.period.length)
        fit, columns = self._fit_for(0, observed.groups, grid, before)
        whole, sd = fit.seasonal.whole, np.nan_to_num(fit.seasonal.between_window_sd[ANY_TIME])
        sd = sd * np.where(self._is_relative, whole[0], 1) * (not self.baseline.is_reference)
        return self._expected(fit, columns, whole, sd, observed)

    def _expect(self, window: Window, observed: Observed, grid: WindowGrid, before: int) -> list[Expected]:
        fit, columns = self._fit_for(window.end - window.start, observed.groups, grid, before)
        if self.baseline.is_reference:
            whole, sd = fit.seasonal.whole, self._daily_cycle_sd(fit.seasonal.between_window_sd, window.start)
            return [self._expected(fit, columns, whole, sd * np.where(self._is_relative, whole[0], 1), observed)]

        expected = []
        for seasons in grid.nearest_seasons(window):
            if seasons not in fit.closest:
                fit.closest[seasons] = self._closest(fit, seasons)
            estimates, sd, is_seen = fit.closest[seasons]
            expected.append(self._expected(fit, columns, estimates, sd, observed, fit.is_growing and not is_seen))
        return expected

    def _fit_for(self, length: int, groups: Ints, grid: WindowGrid, before: int) -> tuple[_Fit, Ints]:
        """Returns the fit for windows of a length, and the column that each of the groups is compared with."""
        load = partial(self._stored_fit, f"windows of {length}", before, _Fit, partial(self._fit, grid, before), grid)
        fit = self._fits.get(length, (self.baseline.cache_key_before(before), grid), load)
        is_established = np.isin(keys.group_version(groups), fit.established)
        has_own_past = is_established | (self.baseline.is_reference and fit.has(groups))
        wanted = np.where(has_own_past, groups, keys.pooled_group(groups))
        # Column -1 is _ABSENT_GROUP.
        return fit, np.where(fit.has(wanted), np.searchsorted(fit.groups, wanted), -1)

    def _expected(
        self, fit: _Fit, columns: Ints, estimates: Floats, sd: Floats, observed: Observed, is_unseen: bool = False
    ) -> Expected:
        count = len(self.metrics)
        estimates = self._at_volume(estimates[..., columns], observed.label_size)
        return Expected(estimates, sd[:count, columns], fit.seasonal.overdispersion[:count, columns], is_unseen)

    def _at_volume(self, estimates: Floats, label_size: Floats) -> Floats:
        """Scales the usual errors up to the present size of the labels. Twice the demand allows twice the RMSE.

        The last metric of `estimates` is then the usual size of the labels, which the result leaves out.
        """
        if not self._label_powers.any():
            return estimates
        growth = np.fmax(ratio(label_size, estimates[0, ..., -1:, :]), 1) ** self._label_powers
        value, variance, *sizes = estimates[..., :-1, :]
        return np.array([value * growth, variance * growth**2, *sizes])

    def _closest(self, fit: _Fit, seasons: Seasons) -> tuple[Floats, Floats, bool]:
        """Returns each group's estimates and SD at the strictest level with data, and whether the season was seen."""
        any_time_sd = fit.seasonal.between_window_sd[ANY_TIME]

        def is_usable(level: int, estimates: Floats) -> Bools:
            # Where the windows show no cycle at all, all of them together are the more precise baseline.
            usable: Bools = (estimates[2] > 0) & ((any_time_sd != 0) | (level == ANY_TIME))
            return usable

        estimates, sd, is_seen = fit.seasonal.closest(seasons, reversed(LEVELS), is_usable)
        if fit.is_growing:
            # A young baseline has seen few days. A metric that varies by the hour may turn out to vary as much by day.
            sd = np.fmax(sd, any_time_sd)
        return estimates, np.nan_to_num(sd) * np.where(self._is_relative, estimates[0], 1), is_seen

    def _estimated(self, cells: Cells) -> Cells:
        return self.estimator(cells) if self.estimator else cells

    def _measure(self, parts: Sequence[Cells]) -> list[Observed]:
        """Measures each version, and under version code 0 all versions together."""
        tables = [self._task.adjusted(self._estimated(cells if self._segments else cells.overall())) for cells in parts]
        # With a single version, all versions together have the same cells, so those are measured only once.
        is_single = [len(cells.distinct_versions) <= 1 for cells in tables]
        together, groups = side_by_side(
            [
                cells if single else merge([cells.pooled(), cells])
                for cells, single in zip(tables, is_single, strict=True)
            ]
        )
        estimates = Observed.from_stats(self._measured_metrics, self._task.stats_by_group(together)).estimates
        by_table = np.split(estimates, np.cumsum([len(each) for each in groups[:-1]], dtype=np.int64), axis=2)
        return [
            _with_pooled_copy(observed) if single else observed
            for observed, single in zip(map(Observed, groups, by_table), is_single, strict=True)
        ]

    def _measure_whole(self, before: int) -> Observed:
        """Measures the whole baseline up to `before`.

        The last two results are cached, since a long window may begin in an earlier stage than a short window.
        """
        cache_key, cells = self.baseline.whole(before, self._segments)
        if cache_key not in self._wholes:
            self._wholes = dict([*self._wholes.items()][-1:]) | {cache_key: self._measure([cells])[0]}
        return self._wholes[cache_key]

    def _fit(self, grid: WindowGrid, before: int) -> _Fit:
        whole, by_grid = self._measure_whole(before), self._windows_up_to(grid, before)
        of_windows = (observed.groups for windows in by_grid for observed in windows.observations)
        groups = np.unique(np.concatenate([whole.groups, *of_windows, [_ABSENT_GROUP]]))
        tables = [_MetricTable(windows, groups, self._is_relative) for windows in by_grid]
        overall = whole.aligned_to(groups)
        overall *= overall[2] >= MIN_CASES
        seasonal = fit_seasons(overall, tables, lambda raw: accept_overdispersion(raw, groups == 0))
        # A segment's SD is at least that of all traffic (column 0), since it may have too few cases to show its own.
        sd = seasonal.between_window_sd
        sd = np.where(keys.group_segment(groups) > 0, np.fmax(sd, sd[..., :1]), sd)
        established = [] if self.baseline.is_reference else [*self.established_versions(before)]
        is_growing = not self.baseline.is_complete_before(before)
        return _Fit(groups, established, replace(seasonal, between_window_sd=sd), is_growing)


def comparable_cases(observed: Floats, expected: Floats) -> Floats:
    """Returns the effective cases of some observed estimates, but no more per weight than the expected ones have.

    Otherwise a window that happens to lack the rare heavy rows would look both different and precise.
    """
    cases: Floats = np.fmin(observed[2], observed[3] * ratio(expected[2], expected[3]))
    return cases


def drops_and_errors(metrics: Sequence[Metric], observed: Floats, expected: Floats) -> tuple[Floats, Floats]:
    """Returns how much worse than expected each estimate is, and the standard error of that. NaN is unknown.

    Both are on the log scale for a loss. The observed variance per case is taken to be at least the expected one.
    """
    (value, variance, *_), (usual, usual_variance, usual_cases, _) = observed, expected
    cases = comparable_cases(observed, expected)
    is_loss = np.array([[metric.is_loss] for metric in metrics])
    sign = signs(metrics)
    scale, usual_scale = (np.where(is_loss, np.where(each > 0, each, np.nan), 1) for each in (value, usual))
    drops = np.where(is_loss, np.log(scale / usual_scale), sign * (usual - value))
    usual_variance = usual_variance / usual_scale**2
    errors = np.sqrt(np.maximum(variance / scale**2, ratio(usual_variance * usual_cases, cases)) + usual_variance)
    is_known = (errors > 0) & (usual_cases > 0)
    return np.where(is_known, drops, np.nan), np.where(is_known, errors, np.nan)


def _with_pooled_copy(single: Observed) -> Observed:
    """Repeats the estimates of a single version under version code 0."""
    groups = single.groups.repeat(2)
    groups[::2] = keys.pooled_group(single.groups)
    return Observed(groups, single.estimates.repeat(2, axis=2))


class _MetricTable:
    """The `WindowTable` of metrics. Of many groups, most have no value in any short window, so those are left out."""

    def __init__(self, windows: BaselineWindows[Observed], groups: Ints, is_relative: Bools) -> None:
        filled = [observed.with_values() for observed in windows.observations]
        own = np.unique(np.concatenate([[_ABSENT_GROUP], *(observed.groups for observed in filled)]))
        self._columns = np.where(np.isin(groups, own), own.searchsorted(groups), -1)
        rows = np.array([observed.aligned_to(own) for observed in filled])
        estimates, grid = rows.reshape(-1, 4, len(is_relative), len(own)).swapaxes(0, 1), windows.grid
        # Each window gets as many cases per weight as all the windows have together.
        _, _, cases, weight = estimates
        cases[:] = weight * divide(weight.sum(axis=0), (weight * divide(weight, cases)).sum(axis=0))
        estimates *= cases >= MIN_CASES
        self._levels = [
            VarianceFit(estimates, grid.season(windows.ends, level), grid.overlap, is_relative) for level in LEVELS
        ]

    def by_season(self, level: int) -> tuple[Ints, Floats]:
        return self._levels[level].seasons, self._levels[level].means.swapaxes(0, 1)[..., self._columns]

    def estimate_overdispersion(self) -> Floats:
        return first_known(self._levels[level].overdispersion() for level in (SAME_DAYS, ANY_TIME))[..., self._columns]

    def between_window_sd(self, level: int, overdispersion: Floats) -> Floats:
        own = np.ones((len(overdispersion), self._levels[level].means.shape[-1]))
        own[:, self._columns] = overdispersion
        return self._levels[level].between_window_sd(own)[..., self._columns]
