"""How far each of some binned fields is from its baseline in a window, and how far it may be.

The bins of several fields, side by side along the last axis of an array.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy.special import ndtr

from monitor.aggregates.cells import Cells
from monitor.baseline.model import MIN_CASES, MIN_FREEDOM, MIN_PAIRS, SURE_AT, beyond_chance, median, sum_by_class
from monitor.baseline.period import Baseline
from monitor.baseline.seasonality import (
    ANY_TIME,
    LEVELS,
    SAME_DAYS,
    SAME_HOURS,
    BaselineWindows,
    WindowGrid,
    daily_spread,
)
from monitor.checks.comparison import SPREADS_TOLERATED
from monitor.config.sections import Checks
from monitor.core.arrays import Array, Bools, Floats, Ints, group_sum, ratio
from monitor.core.cache import VersionedCache
from monitor.core.times import DAY
from monitor.join.features import FIRST_BIN, MISSING_BIN, OTHER_BIN
from monitor.stats import distances
from monitor.windows.view import Window

RARE = 0.005

TOLERATED = 0.1
TOLERATED_UNTIL_MEASURED = 0.3
TOLERATED_WHEN_UNSEEN = 0.75
"""Distances: as a rule; until two days have shown how days differ; and at a time that the baseline has not seen."""
CHANCE_PER_CHECK = 0.1 / 43_200
"""Shared among the fields and windows: a tenth of an alert in a month of minutes."""
CONSTANT_FROM = 0.99
_DEFAULTS = Checks()


@dataclass(frozen=True)
class BinCounts:
    """An entry for each occupied bin of each version."""

    versions: Ints
    fields: Ints
    bins: Ints
    counts: Floats


@dataclass(frozen=True)
class BinLayout:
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
        return group_sum(columns if pooling is None else pooling[columns], found.counts[mine], sum(self.widths))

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
        size = np.where(np.minimum(n, m) >= MIN_CASES, ratio(n * m, n + m), np.nan)
        return self.total(distances.root_gaps(p, q, self.each(np.minimum(n, m)))), size


@dataclass(frozen=True)
class DriftResult:
    """One version in one window. NaN is a field that cannot be compared, or judged."""

    window: Window
    version: int
    layout: BinLayout
    shares: Floats
    usual: Floats
    ever: Floats  # the counts of the baseline at any time
    cases: Floats
    distance: Floats
    limit: Floats
    least: Floats  # the limit, were nothing tolerated
    noise: Floats  # the distance that sampling alone gives

    def of(self, field: int) -> tuple[Floats, Floats]:
        return self.shares[self.layout.bins(field)], self.usual[self.layout.bins(field)]

    def unseen(self, field: int) -> Bools:
        """The bins of values that the baseline never had."""
        bins = self.layout.bins(field)
        unseen: Bools = self.ever[bins] + self.usual[bins] == 0
        unseen[MISSING_BIN] = False
        return unseen

    def beyond_noise(self, distance: Floats) -> Floats:
        return np.sqrt(np.maximum(distance**2 - self.noise**2, 0))


@dataclass(frozen=True)
class _Fit:
    by_class: list[tuple[Ints, Floats]]  # by level
    spreads: Floats  # by level; NaN where unknown
    dispersion: Floats
    whole: Floats
    pooling: Ints


class DistributionModel:
    def __init__(self, baseline: Baseline, count: Callable[[Cells], BinCounts], windows: Sequence[int]) -> None:
        self._baseline = baseline
        self._count = count
        self._windows = windows
        self._own = BaselineWindows(baseline, count, segments=False)
        self._fits = VersionedCache[tuple[int, int], _Fit]()  # by version and the window's length

    def measure(self, window: Window, layout: BinLayout, checks: Checks) -> list[DriftResult]:
        """One for each version in the window; none while the baseline has too little."""
        length = window.end - window.start
        tiling = WindowGrid.of(self._baseline.period, length)
        if not self._own.can_judge(tiling, window.start, window.end):
            return []
        found = self._count(window.sample.cells)
        chance = CHANCE_PER_CHECK / (len(layout.widths) * len(self._windows))
        chance *= ndtr(-checks.z_threshold) / ndtr(-_DEFAULTS.z_threshold)
        if not (versions := np.unique(found.versions).tolist()):
            return []
        self._fits.keep(lambda key: key[0] in versions or key[1] != length)
        before = self._baseline.learned_before(window.start)
        stamp, shifts = (self._baseline.stamp_before(before), tiling, layout), []
        for version in versions:
            fit = self._fits.get((version, length), stamp, partial(self._fit, version, tiling, before, layout))
            p, n = layout.shares(layout.dense(found, version, fit.pooling))
            q, m, tolerated = self._expect(fit, tiling, window, layout, p)
            size = np.where(np.minimum(n, m) > 0, ratio(n * m, n + m), np.nan) / fit.dispersion
            distance = np.sqrt(layout.total(distances.root_gaps(p, q, layout.each(np.minimum(n, m)))))
            distance[np.isnan(size)] = np.nan
            freedom = np.maximum(layout.total((p + q > 0) * 1.0) - 1, 1)
            limit, least = distances.limit(
                chance, freedom, size, tolerated * np.array([[checks.tolerance_factor], [0]])
            )
            limit[np.minimum(n, m) < MIN_CASES * fit.dispersion] = np.nan
            noise = np.sqrt(freedom / size)
            shifts.append(DriftResult(window, version, layout, p, q, fit.whole, n, distance, limit, least, noise))
        return shifts

    def _expect(
        self, fit: _Fit, tiling: WindowGrid, window: Window, layout: BinLayout, p: Floats
    ) -> tuple[Floats, ...]:
        """The usual shares, the cases behind them, and the distance that is tolerated."""
        baseline = self._baseline
        if baseline.is_reference:
            daily = daily_spread(baseline, window.start, fit.spreads)
            return *layout.shares(fit.whole), np.fmax(TOLERATED, SPREADS_TOLERATED * daily)

        sides, unseen = [], False
        for neighbour in tiling.neighbours(window.start, window.end):
            counts, spread, seen = fit.whole, fit.spreads[ANY_TIME], True
            for level in (SAME_HOURS, SAME_DAYS) if tiling.cyclic else ():
                (classes, sums), wanted = fit.by_class[level], neighbour[level]
                if seen := wanted in classes:
                    alike = sums[np.searchsorted(classes, wanted)]
                    taken = layout.total(alike) >= MIN_CASES * fit.dispersion
                    counts = np.where(layout.each(taken), alike, counts)
                    spread = np.where(taken, fit.spreads[level], spread)
            sides.append((*layout.shares(counts), spread))
            unseen |= not seen
        # A window between two of the baseline's is a blend of them, in whatever parts suit it best.
        (a, m_a, spread_a), (b, m_b, spread_b) = sides[0], sides[-1]
        part = np.clip(np.nan_to_num(ratio(layout.total((p - a) * (b - a)), layout.total((b - a) ** 2))), 0, 1)
        q, spread = a + layout.each(part) * (b - a), np.fmax(spread_a, spread_b)
        tolerated = np.fmax(TOLERATED, SPREADS_TOLERATED * spread)
        if not baseline.is_whole_before(window.start):
            unsure = unseen | np.isnan(spread)
            tolerated = np.fmax(tolerated, unsure * (TOLERATED_WHEN_UNSEEN if unseen else TOLERATED_UNTIL_MEASURED))
            # What varies by the hour may yet turn out to vary by the day.
            tolerated = np.fmax(tolerated, SPREADS_TOLERATED * fit.spreads[ANY_TIME])
            # What has been constant so far may be the day of the week, as may anything in a window of a whole day.
            constant = np.maximum.reduceat(q, layout.offsets) >= CONSTANT_FROM
            tolerated[(unsure & constant) | (np.isnan(spread) & (tiling.length >= DAY))] = np.nan
        return q, np.minimum(m_a, m_b), tolerated

    def _fit(self, version: int, longest: WindowGrid, before: int, layout: BinLayout) -> _Fit:
        """What the windows of this length are too few to show is taken from the next shorter ones."""
        whole = self._count(self._baseline.whole(before)[1])
        if version not in (whole.versions if self._baseline.is_reference else self._own.established(before)):
            version = 0  # it has no normal of its own, and is held against all versions together
        size, pooling = len(layout.widths), layout.pooling(layout.dense(whole, version))
        dispersion, spreads, tables = np.full(size, np.nan), np.full((len(LEVELS), size), np.nan), []
        for tiling in longest.after_shorter(self._baseline.period, self._windows):
            rows = [layout.dense(found, version, pooling) for found in self._own.measured(tiling, before)]
            table = np.reshape(rows, (-1, sum(layout.widths)))
            ends = np.array(self._own.ends(tiling, before), np.int64)
            freedom = np.maximum(layout.total(np.sign(table.sum(axis=0))) - 1, 1)
            tables.append((tiling, table, ends, freedom))
            dispersion = np.where(np.isnan(dispersion), _dispersion(layout, tiling, table, ends, freedom), dispersion)
        dispersion = np.nan_to_num(dispersion, nan=1)
        for tiling, table, ends, freedom in tables:
            by_class = []
            for level in LEVELS:
                classes = tiling.classes(ends, level)
                distinct, sums = sum_by_class(classes, table)
                squares, weights = layout.apart(table, sums[np.searchsorted(distinct, classes)] - table)
                found = _spread(squares, weights / dispersion, freedom, tiling.overlap)
                spreads[level] = np.where(np.isnan(found), spreads[level], found)
                by_class.append((distinct, sums))
        return _Fit(by_class, spreads, dispersion, layout.dense(whole, version, pooling), pooling)


def _dispersion(layout: BinLayout, tiling: WindowGrid, table: Floats, ends: Ints, freedom: Floats) -> Floats:
    """How many times its nominal variance a share has, as when rows repeat. NaN from too few windows.

    A cycle sets neighbours apart, and a wobble the same hours of two days, so it is the lesser of what the two show.
    """
    lag, classes = int(np.ceil(tiling.overlap)), tiling.classes(ends, SAME_DAYS)
    order = np.argsort(classes, kind="stable")
    alike = classes[order][1:] == classes[order][:-1]
    found = np.full(len(freedom), np.nan)
    for a, b in ((table[lag:], table[:-lag]), (table[order[1:][alike]], table[order[:-1][alike]])):
        squares, size = layout.apart(a, b)
        pairs = np.count_nonzero(~np.isnan(size), axis=0) / tiling.overlap
        estimate = median(squares * size) / (freedom * (1 - 2 / (9 * freedom)) ** 3)
        sure = estimate > 1 + SURE_AT * np.sqrt(6 / (freedom * np.maximum(pairs, 1)))
        found = np.fmin(found, np.where(pairs >= MIN_PAIRS, np.where(sure, estimate, 1), np.nan))
    return found


def _spread(squares: Floats, size: Floats, freedom: Floats, overlap: float) -> Floats:
    """The root mean square of each window's true distance from the others of its class. NaN from too few."""
    windows = np.count_nonzero(~np.isnan(size), axis=0) / overlap
    excess = np.nansum(size * squares - freedom * beyond_chance(freedom * windows / 2), axis=0)
    return np.where(windows > MIN_FREEDOM, np.sqrt(np.maximum(ratio(excess, np.nansum(size, axis=0)), 0)), np.nan)
