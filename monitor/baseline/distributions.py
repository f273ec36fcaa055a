"""The baseline model of distributions: each bin's expected share of a window's rows, and its uncertainty.

The report's distances use it. model.py explains seasons, the between-window SD and overdispersion. Here the SD is in
units of D, the distance between two distributions that `monitor.stats.distances` defines.

In this file, a *field* is one binned distribution: a feature, the model's output or the label. Its *cases* are the rows
that it counts. The bins of all fields lie side by side along the last axis of an array, as a `BinLayout` describes. For
example, two fields of 5 and 13 bins make an axis of 18. Other arrays have an entry for each field.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.baseline.counts import BinCounts, binning_of
from monitor.baseline.fits import CheckFits, digest
from monitor.baseline.model import (
    ANY_TIME,
    EXCESS_Z,
    LEVELS,
    MIN_CASES,
    MIN_FREEDOM,
    MIN_PAIRS,
    SAME_DAYS,
    SAME_HOURS,
    BaselineModel,
    BaselineWindows,
    SeasonalFit,
    WindowGrid,
    chance_factor,
    fit_seasons,
    nan_median,
    sum_by_season,
)
from monitor.baseline.period import Baseline
from monitor.core.arrays import Array, Bools, Floats, Ints, group_sum, ratio
from monitor.core.cache import VersionedCache
from monitor.join.features import FIRST_BIN, OTHER_BIN, Feature
from monitor.stats import distances
from monitor.windows.view import Window

RARE_SHARE = 0.005
"""In a field with more categories than bins, the categories with a smaller share of the baseline are pooled."""


class _Fit(NamedTuple):
    """One version's fit, for windows of one length."""

    seasonal: SeasonalFit
    pooling: Ints  # as `BinLayout.pooling` gives it
    unpooled: Floats  # the baseline's counts, before that pooling


@dataclass(frozen=True)
class BinLayout:
    """Lays out the bins of several fields side by side, so that one numpy call handles all fields."""

    widths: tuple[int, ...]  # the number of bins of each field
    overflowing: tuple[bool, ...]  # whether each field has more categories than bins

    @cached_property
    def offsets(self) -> Ints:
        return np.cumsum([0, *self.widths[:-1]])

    def bins(self, field: int) -> slice:
        return slice(self.offsets[field], self.offsets[field] + self.widths[field])

    def dense(self, counted: BinCounts, version: int, pooling: Ints | None = None) -> Floats:
        """Returns the count of every bin for one version, or for all versions together if `version` is 0."""
        own = counted.of_version(version)
        return group_sum(self._columns(own, pooling), own.counts, sum(self.widths))

    def by_window(self, stacked: BinCounts, windows: int, version: int, pooling: Ints) -> Floats:
        """Returns a row as `dense` gives it for each of some windows, whose counts are `BinCounts.stacked`."""
        own, width = stacked.of_version(version), sum(self.widths)
        places = own.segments * width + self._columns(own, pooling)
        return group_sum(places, own.counts, windows * width).reshape(windows, width)

    def _columns(self, counted: BinCounts, pooling: Ints | None) -> Ints:
        columns: Ints = self.offsets[counted.fields] + counted.bins
        return columns if pooling is None else pooling[columns]

    def pooling(self, baseline_counts: Floats) -> Ints:
        """Returns the bin in which to count each bin. An overflowing field's rare categories go to its OTHER_BIN.

        The rare categories of a long tail get bins of their own at first. Once the bins run out, new categories go to
        OTHER_BIN. Without pooling, the growth of OTHER_BIN would look like drift.
        """
        columns, first = np.arange(len(baseline_counts)), self.per_bin(self.offsets)
        is_rare = (self.shares(baseline_counts)[0] < RARE_SHARE) & (columns - first >= FIRST_BIN)
        return np.where(self.per_bin(np.array(self.overflowing)) & is_rare, first + OTHER_BIN, columns)

    def total(self, by_bin: Array) -> Floats:
        """Adds up the bins of each field."""
        if not by_bin.size:
            return by_bin[..., : len(self.widths)]
        sums: Floats = np.add.reduceat(by_bin, self.offsets, axis=-1)
        return sums

    def per_bin(self, by_field: Array) -> Array:
        """Repeats each field's entry for each of its bins."""
        return np.repeat(by_field, self.widths, axis=-1)

    def shares(self, counts: Floats) -> tuple[Floats, Floats]:
        """Returns each bin's share of its field, and each field's number of cases."""
        cases = self.total(counts)
        return counts / self.per_bin(np.maximum(cases, 1)), cases

    def squared_distance(self, a: Floats, b: Floats) -> tuple[Floats, Floats]:
        """Returns D² between two sets of counts, and their effective size, which is NaN if either has too few cases."""
        (p, n), (q, m) = self.shares(a), self.shares(b)
        size = np.where(np.minimum(n, m) >= MIN_CASES, ratio(n * m, n + m), np.nan)
        return self.total(distances.root_gaps(p, q, self.per_bin(np.minimum(n, m)))), size


@dataclass(frozen=True)
class ExpectedShares:
    """One version's expected bin shares in one window, beside the observed shares. Both use the same pooled bins."""

    version: int
    layout: BinLayout
    observed_shares: Floats
    observed_cases: Floats
    shares: Floats
    cases: Floats
    unpooled: tuple[Floats, Floats]  # the counts of the window and of the whole baseline, before any pooling
    between_window_sd: Floats  # NaN where it is unknown
    any_time_sd: Floats  # the SD between windows of any season
    overdispersion: Floats
    grid: WindowGrid
    is_growing: bool  # the baseline is not complete yet
    is_unseen_season: bool  # the baseline has no window of this season


class DistributionModel(BaselineModel[BinCounts, ExpectedShares]):
    """Models the distributions of some fields, whose bins `count` reads. `expect` gives an entry for each version."""

    def __init__(
        self,
        baseline: Baseline,
        window_lengths: Iterable[int],
        fields: Sequence[Feature],
        count: Callable[[Cells], BinCounts],
        reads: Callable[[Ints], Bools],
        stored: CheckFits,
    ) -> None:
        super().__init__(baseline, window_lengths, segments=False, reads=reads, stored=stored)
        self.fields = fields
        self._count_bins = count
        self._fits = VersionedCache[tuple[int, int], _Fit]()  # by the version and the window's length
        self._in_reference = VersionedCache[None, set[int]]()

    def observe(self, window: Window) -> BinCounts:
        return self._count(window.stats.stored)

    def _count(self, cells: Cells) -> BinCounts:
        return self._count_bins(cells.overall()).folded(self.fields)

    def _measure(self, parts: Sequence[Cells]) -> list[BinCounts]:
        return [self._count(cells) for cells in parts]

    def _expect(self, window: Window, observed: BinCounts, grid: WindowGrid, before: int) -> list[ExpectedShares]:
        if not (versions := np.unique(observed.versions).tolist()):
            return []
        # A categorical field gains a bin with each new category, so the layout is part of the cache key.
        layout = BinLayout(tuple(field.width for field in self.fields), tuple(field.overflows for field in self.fields))
        length, cache_key = window.end - window.start, (self.baseline.cache_key_before(before), grid, layout)
        whole = cache(lambda: self._count(self.baseline.whole(before)[1]))
        by_grid = cache(
            lambda: [(each, BinCounts.stacked(each.observations)) for each in self._windows_up_to(grid, before)]
        )
        with_past = self._versions_with_a_past(before)
        self._fits.keep(lambda key: key[0] in with_past or key[0] == 0 or key[1] != length)

        def make_fit(version: int) -> _Fit:
            unpooled = layout.dense(whole(), version)
            pooling = layout.pooling(unpooled)
            tables = [_CountTable(*windows, layout, version, pooling) for windows in by_grid()]
            fit = fit_seasons(layout.dense(whole(), version, pooling), tables, partial(np.nan_to_num, nan=1))
            return _Fit(fit, pooling, unpooled)

        bins = cache(lambda: digest(layout, binning_of(self.fields)))

        def load_fit(version: int) -> _Fit:
            name = f"windows of {length}, version {version}"
            return self._stored_fit(name, before, _Fit, partial(make_fit, version), grid, bins())

        expected = []
        for version in versions:
            # For a version with no baseline of its own, all versions together serve as one.
            source = version if version in with_past else 0
            fit, pooling, unpooled = self._fits.get((source, length), cache_key, partial(load_fit, source))
            observed_shares, observed_cases = layout.shares(layout.dense(observed, version, pooling))
            if self.baseline.is_reference:
                shares, cases = layout.shares(fit.whole)
                sd, is_unseen = self._daily_cycle_sd(fit.between_window_sd, window.start), False
            else:
                shares, cases, sd, is_unseen = _blend_nearest_seasons(fit, grid, window, layout, observed_shares)
            expected.append(
                ExpectedShares(
                    version,
                    layout,
                    observed_shares,
                    observed_cases,
                    shares,
                    cases,
                    unpooled=(layout.dense(observed, version), unpooled),
                    between_window_sd=sd,
                    any_time_sd=fit.between_window_sd[ANY_TIME],
                    overdispersion=fit.overdispersion,
                    grid=grid,
                    is_growing=not self.baseline.is_complete_before(window.start),
                    is_unseen_season=is_unseen,
                )
            )
        return expected

    def _versions_with_a_past(self, before: int) -> set[int]:
        if not self.baseline.is_reference:
            return self.established_versions(before)
        cache_key, cells = self.baseline.whole()
        return self._in_reference.get(None, cache_key, lambda: set(self._count(cells).versions.tolist()))


def _blend_nearest_seasons(
    fit: SeasonalFit, grid: WindowGrid, window: Window, layout: BinLayout, observed_shares: Floats
) -> tuple[Floats, Floats, Floats, bool]:
    """Returns the expected shares, the cases behind them, their SD, and whether a season of the window is unseen.

    A window may lie between two windows of the grid. It is then expected to be a blend of the two, in the proportion
    that fits the observed shares best.
    """

    def has_enough_cases(_level: int, counts: Floats) -> Bools:
        return layout.total(counts) >= MIN_CASES * fit.overdispersion

    levels = (SAME_HOURS, SAME_DAYS) if grid.is_seasonal else ()
    sides = [fit.closest(seasons, levels, has_enough_cases, layout.per_bin) for seasons in grid.nearest_seasons(window)]
    (counts_a, sd_a, is_a_seen), (counts_b, sd_b, is_b_seen) = sides[0], sides[-1]
    (a, cases_a), (b, cases_b) = layout.shares(counts_a), layout.shares(counts_b)
    part_of_b = ratio(layout.total((observed_shares - a) * (b - a)), layout.total((b - a) ** 2))
    shares = a + layout.per_bin(np.clip(np.nan_to_num(part_of_b), 0, 1)) * (b - a)
    return shares, np.minimum(cases_a, cases_b), np.fmax(sd_a, sd_b), not (is_a_seen and is_b_seen)


class _CountTable:
    """The `WindowTable` of distributions: one version's counts, with a row for each baseline window."""

    def __init__(
        self, windows: BaselineWindows[BinCounts], stacked: BinCounts, layout: BinLayout, version: int, pooling: Ints
    ) -> None:
        self._counts = layout.by_window(stacked, len(windows.ends), version, pooling)
        self._layout = layout
        self._overlap = windows.grid.overlap
        self._seasons = [windows.grid.season(windows.ends, level) for level in LEVELS]
        self._by_season = [sum_by_season(seasons, self._counts) for seasons in self._seasons]
        self._freedom = np.maximum(layout.total(np.sign(self._counts.sum(axis=0))) - 1, 1)  # occupied bins, less 1

    def by_season(self, level: int) -> tuple[Ints, Floats]:
        return self._by_season[level]

    def estimate_overdispersion(self) -> Floats:
        """Estimates the overdispersion from pairs of windows that should differ only by noise.

        The result is 1 unless they clearly differ by more, and NaN if there are too few pairs.

        Neighbouring windows also differ by the daily cycle, and the same hours of two days also differ by slow trends.
        So both kinds of pair are tried, and the smaller estimate is taken.
        """
        counts, freedom, seasons = self._counts, self._freedom, self._seasons[SAME_DAYS]
        lag, order = int(np.ceil(self._overlap)), np.argsort(seasons, kind="stable")
        same_season = seasons[order][1:] == seasons[order][:-1]
        neighbours = counts[lag:], counts[:-lag]
        same_hours = counts[order[1:][same_season]], counts[order[:-1][same_season]]
        smallest = np.full(len(freedom), np.nan)
        for a, b in (neighbours, same_hours):
            squares, size = self._layout.squared_distance(a, b)
            pairs = np.count_nonzero(~np.isnan(size), axis=0) / self._overlap
            estimate = nan_median(squares * size) / distances.chi_squared_median(freedom)
            is_clear = estimate > 1 + EXCESS_Z * np.sqrt(6 / (freedom * np.maximum(pairs, 1)))
            smallest = np.fmin(smallest, np.where(pairs >= MIN_PAIRS, np.where(is_clear, estimate, 1), np.nan))
        return smallest

    def between_window_sd(self, level: int, overdispersion: Floats) -> Floats:
        """Estimates the root mean square of each window's true distance from the other windows of its season."""
        seasons, sums = self._by_season[level]
        others = sums[np.searchsorted(seasons, self._seasons[level])] - self._counts
        squares, size = self._layout.squared_distance(self._counts, others)
        size, freedom = size / overdispersion, self._freedom
        windows = np.count_nonzero(~np.isnan(size), axis=0) / self._overlap
        excess = np.nansum(size * squares - freedom * chance_factor(freedom * windows / 2), axis=0)
        sd = np.sqrt(np.maximum(ratio(excess, np.nansum(size, axis=0)), 0))
        return np.where(windows > MIN_FREEDOM, sd, np.nan)
