"""What a baseline leads one to expect of some metrics in a window. Arrays have the shape (metrics, groups).

How much a metric varies among a baseline's own windows, beyond what sampling explains.

A *table* has the shape (3, windows, ...): each window's value, variance and number of cases, all 0 where it has none.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from monitor.aggregates import keys as key
from monitor.aggregates.cells import Cells, merge
from monitor.baseline.period import Baseline
from monitor.baseline.seasonality import ANY_TIME, LEVELS, SAME_DAYS, BaselineWindows, Classes, WindowGrid, daily_spread
from monitor.core.arrays import Bools, Floats, Ints, ratio, run_starts
from monitor.core.cache import VersionedCache
from monitor.tasks.metric import GroupedStats, Metric

MIN_FREEDOM = 3
MIN_PAIRS = 10
SURE_AT = 2
"""Standard errors by which scatter must exceed sampling to be believed."""
_MEDIAN_OF_A_SQUARE = 0.455

MIN_CASES = 30


def sum_by_class(classes: Ints, rows: Floats) -> tuple[Ints, Floats]:
    """The distinct classes, and the sum of the rows of each."""
    order = np.argsort(classes, kind="stable")
    starts = np.flatnonzero(run_starts(classes[order]))
    return classes[order[starts]], np.add.reduceat(rows[order], starts) if len(order) else rows


def beyond_chance(freedom: Floats) -> Floats:
    """The factor by which a mean of squares must exceed its expectation."""
    factor: Floats = 1 + SURE_AT * np.sqrt(2 / np.maximum(freedom, 1))
    return factor


def median(values: Floats) -> Floats:
    """Along the first axis, without the NaNs. numpy's own warns, and is slow on many columns."""
    ordered = np.sort(np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)]), axis=0)
    middle = np.count_nonzero(~np.isnan(values), axis=0) // 2
    found: Floats = np.take_along_axis(ordered, np.asarray(middle)[None], axis=0)[0]
    return found


@dataclass(frozen=True)
class VarianceFit:
    """Windows around the mean of their class."""

    classes: Ints
    means: Floats  # a table with a row for each class
    residuals: Floats
    noise: Floats  # each residual's variance under independent sampling
    cases: Floats
    leverage: Floats  # the share of a window's own deviation that its residual keeps
    overlap: float

    @classmethod
    def of(cls, table: Floats, classes: Ints, overlap: float, relative: Bools) -> "VarianceFit":
        """Where `relative`, as for a loss, deviations are shares of the class's mean."""
        value, variance, n = table
        distinct, sums = sum_by_class(classes, np.stack([n * value, n**2 * variance, n], axis=1))
        total = sums[:, 2]
        shared = overlap if len(distinct) == 1 else 1
        means = np.nan_to_num([ratio(sums[:, 0], total), shared * ratio(sums[:, 1], total**2), total / shared])
        mine = np.searchsorted(distinct, classes)
        leverage = np.where(n > 0, np.nan_to_num(1 - ratio(n, total[mine])), 0)
        scale = np.where(relative & (means[0, mine] > 0), means[0, mine], 1)
        residuals = np.where(leverage > 0, value - means[0, mine], 0) / scale
        return cls(distinct, means, residuals, variance * leverage / scale**2, n, leverage, overlap)

    def spread(self, dispersion: Floats) -> Floats:
        """The standard deviation of the windows' true values, by the method of moments. NaN from too few."""
        freedom = self.leverage.sum(axis=0) / self.overlap
        excess = self.residuals**2 - self.noise * dispersion * beyond_chance(freedom)
        variance = ratio((self.cases * excess).sum(axis=0), (self.cases * self.leverage).sum(axis=0))
        return np.where(freedom >= MIN_FREEDOM - 1e-9, np.sqrt(np.maximum(variance, 0)), np.nan)

    def dispersion(self) -> Floats:
        """How many times its nominal variance a value has, as when rows repeat, and from how many pairs of windows.

        Neighbours share whatever changes slowly, so their differences leave only the noise.
        """
        lag = int(np.ceil(self.overlap))
        paired = (self.leverage[lag:] > 0) & (self.leverage[:-lag] > 0)
        squares = paired * (self.residuals[lag:] - self.residuals[:-lag]) ** 2
        noise = paired * (self.noise[lag:] + self.noise[:-lag])
        # The median is the noisier estimate, but one step in the values does not move it.
        found = np.fmin(
            ratio(squares.sum(axis=0), noise.sum(axis=0)), 2 * median(ratio(squares, noise)) / _MEDIAN_OF_A_SQUARE
        )
        pairs = np.count_nonzero(noise, axis=0) / self.overlap
        return np.where(pairs >= MIN_PAIRS, [found, pairs], np.nan)


def believed_dispersion(found: Floats, pairs: Floats, of_all_traffic: Bools) -> Floats:
    """Each one's own where it is clearly above 1, and otherwise that of all traffic, as far as its own allows."""
    error = np.sqrt(3 / pairs)
    own = np.where(found > 1 + SURE_AT * error, found, 1)
    shared = np.nan_to_num(median(np.where(np.isnan(found), np.nan, own)[..., of_all_traffic].ravel()), nan=1)
    believed: Floats = np.maximum(own, np.fmin(shared, found / np.maximum(1 - 3 * error, 0.1)))
    return believed


@dataclass(frozen=True)
class Observed:
    groups: Ints  # each a segment's code, then a version's; ascending
    figures: Floats  # value, variance and cases; all 0 where a metric is undefined or rests on too few

    @classmethod
    def of(cls, metrics: Sequence[Metric], sample: GroupedStats) -> "Observed":
        figures = np.zeros((3, len(metrics), len(sample)))
        for at, metric in enumerate(metrics):
            estimate = metric.estimate(sample)
            cases = metric.support(sample) if metric.support else estimate.n
            known = (cases >= MIN_CASES) & np.isfinite(estimate.value + estimate.variance)
            figures[:, at] = np.where(known, [estimate.value, estimate.variance, cases], 0)
        return cls(sample.group_codes, figures)

    @property
    def value(self) -> Floats:
        return self.figures[0, :]

    @property
    def variance(self) -> Floats:
        return self.figures[1, :]

    @property
    def cases(self) -> Floats:
        return self.figures[2, :]

    @property
    def versions(self) -> Ints:
        return key.group_version(self.groups)

    @property
    def segments(self) -> Ints:
        return key.group_segment(self.groups)

    def spread_over(self, groups: Ints) -> Floats:
        figures = np.zeros((*self.figures.shape[:2], len(groups)))
        figures[..., np.searchsorted(groups, self.groups)] = self.figures
        return figures


@dataclass(frozen=True)
class Expected:
    figures: Floats  # as in Measured
    spread: Floats  # of the true value from one window to the next
    dispersion: Floats
    unseen: bool  # the baseline is still learning, and has not seen such a time yet

    @property
    def value(self) -> Floats:
        return self.figures[0, :]


@dataclass(frozen=True)
class _Fit:
    groups: Ints  # the last is a group that the baseline lacks
    established: list[int]
    scatters: list[VarianceFit]  # by level
    spreads: Floats  # by level; NaN where unknown
    dispersion: Floats
    whole: Floats
    is_growing: bool  # then what varies by the hour may yet turn out to vary by the day
    alike: dict[Classes, tuple[Floats, Floats, bool]] = field(default_factory=dict)


class BaselineModel:
    """`sample_of` makes the sample that the metrics read, from a window's cells."""

    def __init__(
        self,
        baseline: Baseline,
        metrics: Sequence[Metric],
        sample_of: Callable[[Cells], GroupedStats],
        windows: Sequence[int],
        segments: bool,
    ) -> None:
        self._baseline = baseline
        self._metrics = metrics
        self._sample_of = sample_of
        self._windows = windows
        self._segments = segments
        self._own = BaselineWindows(baseline, self._measure, segments)
        self._relative = np.array([[metric.better == "lower" and metric.family != "value"] for metric in metrics])
        self._fits = VersionedCache[int, _Fit]()  # by the window's length
        self._wholes: dict[Hashable, Observed] = {}

    def expect(self, start: int, end: int, now: Observed) -> list[Expected]:
        """One for each own window that lies nearest in the cycle; none while the baseline has too little."""
        baseline, tiling = self._baseline, WindowGrid.of(self._baseline.period, end - start)
        if not self._own.can_judge(tiling, start, end):
            return []
        before = baseline.learned_before(start)
        fit = self._fits.get(end - start, (baseline.stamp_before(before), tiling), lambda: self._fit(tiling, before))
        own = np.isin(now.versions, fit.established) | (baseline.is_reference and self._has(fit, now.groups))
        wanted = np.where(own, now.groups, key.pooled_group(now.groups))
        columns = np.where(self._has(fit, wanted), np.searchsorted(fit.groups, wanted), -1)
        spreads, dispersion = fit.spreads[..., columns], fit.dispersion[:, columns]
        if baseline.is_reference:
            figures = fit.whole[..., columns]
            daily = daily_spread(baseline, start, spreads)
            return [Expected(figures, daily * np.where(self._relative, figures[0], 1), dispersion, False)]

        found = []
        for classes in tiling.neighbours(start, end):
            if classes not in fit.alike:
                fit.alike[classes] = self._alike(fit, classes)
            figures, spread, seen = fit.alike[classes]
            found.append(Expected(figures[..., columns], spread[:, columns], dispersion, fit.is_growing and not seen))
        return found

    def has_own_part(self, version: int, before: int) -> bool:
        return self._baseline.is_reference or version in self._own.established(before)

    def _alike(self, fit: _Fit, classes: Classes) -> tuple[Floats, Floats, bool]:
        """Each group's figures and spread at the closest level where it has any, and whether the closest was seen."""
        figures, spread, seen = fit.whole, fit.spreads[ANY_TIME], False
        for level in reversed(LEVELS):
            scatter = fit.scatters[level]
            if seen := classes[level] in scatter.classes:
                means = scatter.means[:, np.searchsorted(scatter.classes, classes[level])]
                # Where the windows show no cycle at all, all of them together are the sharper baseline.
                taken = (means[2] > 0) & ((fit.spreads[ANY_TIME] != 0) | (level == ANY_TIME))
                figures, spread = np.where(taken, means, figures), np.where(taken, fit.spreads[level], spread)
        if fit.is_growing:
            spread = np.fmax(spread, fit.spreads[ANY_TIME])
        return figures, np.nan_to_num(spread) * np.where(self._relative, figures[0], 1), seen

    @staticmethod
    def _has(fit: _Fit, groups: Ints) -> Bools:
        found: Bools = fit.groups[np.searchsorted(fit.groups, groups)] == groups
        return found

    def _measure(self, cells: Cells) -> Observed:
        """Each version, and under code 0 all of them together."""
        sample = self._sample_of(cells if self._segments else cells.overall())
        if len(np.unique(sample.versions)) > 1:
            both = merge([sample.cells.pooled(), sample.cells])
            return Observed.of(self._metrics, sample.regrouped(both))
        one = Observed.of(self._metrics, sample)
        return Observed(
            np.column_stack([key.pooled_group(one.groups), one.groups]).ravel(), one.figures.repeat(2, axis=2)
        )

    def _whole(self, before: int) -> Observed:
        """The last two are kept, since a long window may begin in an earlier stage than a short one."""
        stamp, cells = self._baseline.whole(before)
        if stamp not in self._wholes:
            self._wholes = dict([*self._wholes.items()][-1:]) | {stamp: self._measure(cells)}
        return self._wholes[stamp]

    def _fit(self, longest: WindowGrid, before: int) -> _Fit:
        """What the windows of this length are too few to show is taken from the next shorter ones."""
        whole = self._whole(before)
        tilings = longest.after_shorter(self._baseline.period, self._windows)
        measured = [self._own.measured(tiling, before) for tiling in tilings]
        groups = np.unique(np.concatenate([whole.groups, *(m.groups for some in measured for m in some), [1 << 62]]))
        shape = len(self._metrics), len(groups)
        by_length, estimate = [], np.full((2, *shape), np.nan)
        for tiling, some in zip(tilings, measured, strict=True):
            table = np.array([m.spread_over(groups) for m in some]).reshape(-1, 3, *shape).swapaxes(0, 1)
            ends = np.array(self._own.ends(tiling, before), np.int64)
            scatters = [
                VarianceFit.of(table, tiling.classes(ends, at), tiling.overlap, self._relative) for at in LEVELS
            ]
            by_length.append(scatters)
            for level in (SAME_DAYS, ANY_TIME):
                estimate = np.where(np.isnan(estimate), scatters[level].dispersion(), estimate)
        dispersion = believed_dispersion(estimate[0], estimate[1], of_all_traffic=groups == 0)
        spreads = np.full((len(LEVELS), *shape), np.nan)
        for scatters in by_length:
            found = np.array([scatter.spread(dispersion) for scatter in scatters])
            spreads = np.where(np.isnan(found), spreads, found)
        # A segment moves at least as much as all traffic does, though it may have too few cases to show it.
        spreads = np.where(key.group_segment(groups) > 0, np.fmax(spreads, spreads[..., :1]), spreads)
        established = [] if self._baseline.is_reference else [*self._own.established(before)]
        growing = not self._baseline.is_whole_before(before)
        return _Fit(groups, established, by_length[-1], spreads, dispersion, whole.spread_over(groups), growing)
