"""Defines `BaselineModel`, which gives a window's expected value and its uncertainty.

A baseline model divides its baseline into windows as long as the window being judged, and measures each of them. From
those *baseline windows* it fits three things:

- The value in each *season*. Monday 9:00 to 10:00 is compared with 9:00 to 10:00 on the baseline's weekdays. If those
  hours have too little data, it is compared with that hour on any day, or else with the whole baseline.
- The *between-window SD*: how much the true value moves between windows of one season, beyond what sampling explains.
- The *overdispersion*: a measurement's true variance divided by its nominal variance. It is 5 if each row is repeated
  five times.

This file has the parts that do not depend on the measured quantity. metrics.py and distributions.py supply the rest.
The checks decide how large a deviation is tolerated. All times are event times, and a window excludes its end.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import astuple, dataclass
from functools import partial
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.baseline.fits import CheckFits
from monitor.baseline.period import Baseline, Exclusion, Period
from monitor.config.sections import BASELINE_STAGES
from monitor.core.arrays import Array, Bools, Floats, Ints, run_starts
from monitor.core.cache import VersionedCache
from monitor.core.times import DAY, HOUR, ceil, floor, is_weekend
from monitor.windows.view import Window

Observation = TypeVar("Observation")
Expectation = TypeVar("Expectation")
T = TypeVar("T")
Ends = TypeVar("Ends", int, Ints)

SAME_DAYS, SAME_HOURS, ANY_TIME = LEVELS = range(3)
"""The *levels*, or definitions of a season: the same hours on the same kind of day, the same hours, and any time.

The kinds of day are weekday and weekend.
"""
Seasons = tuple[int, ...]
"""The season of one window at each level."""

MAX_UNITS = 200
"""A baseline of under a day is divided into at most this many windows on its finest grid. A longer one uses hours."""
MAX_OVERLAP = 6
"""Baseline windows of up to 6 hours end at every hour. Longer ones end about a quarter of their length apart."""
DAYS_TO_SEE_A_CYCLE = 2
MIN_CASES = 30
"""A measurement on fewer cases than this is not used."""
MIN_FREEDOM = 3
"""The degrees of freedom that are needed to estimate a between-window SD."""
MIN_PAIRS = 10
"""The pairs of windows that are needed to estimate an overdispersion."""
EXCESS_Z = 2
"""Variation counts as more than sampling noise only if it exceeds the noise by this many standard errors."""
CELLS_PER_BATCH = 20_000
"""Baseline windows are measured together until they have this many cells, since a small window is mostly overhead."""


@dataclass(frozen=True)
class WindowGrid:
    """How a baseline is divided into windows. Each has this `length`, and ends at a multiple of the `stride`."""

    length: int
    stride: int
    is_seasonal: bool  # whether the windows recur at the same hours of each day
    weekend_offset: int = 0

    @classmethod
    def for_window(cls, period: Period, window: int) -> "WindowGrid":
        """Returns the grid to judge a window of that length by. A `window` of 0 gives the finest grid.

        Baseline windows are as long as the judged window, so that a metric's bias in small samples is the same on both
        sides. If fewer than three would fit in the period, their length is a seventh of the period instead.
        """
        unit = ceil(HOUR if period.length >= DAY else period.length // MAX_UNITS + 1, period.resolution)
        length = ceil(max(window, 1), unit)
        if length > max(period.length // 3, unit):
            length = max(floor(period.length // BASELINE_STAGES, unit), unit)
        elif period.length >= DAY >= length and DAY % unit == 0:
            strides = [unit] if length <= MAX_OVERLAP * unit else range(ceil(length // 4, unit), 0, -unit)
            stride = next(stride for stride in strides if DAY % stride == 0)
            return cls(length, stride, is_seasonal=True, weekend_offset=period.weekend_offset or 0)
        return cls(length, length, is_seasonal=False)

    @classmethod
    def first_judged_end(cls, period: Period, window: int) -> int:
        """Returns the end of the first window of that length that has enough of the baseline before it to be judged."""
        grid = cls.for_window(period, window)
        if grid.length < window:
            return period.end + window
        needed = max(period.stage, ceil(period.start + grid.length, grid.stride) - period.start)
        return min(period.start + ceil(needed, period.step), period.end) + window

    @property
    def overlap(self) -> float:
        """The number of windows that each instant lies in."""
        return self.length / self.stride

    def season(self, ends: Ends, level: int) -> Ends:
        """Numbers the season of the windows that end at those times. Windows with the same number are alike."""
        if level == ANY_TIME or not self.is_seasonal:
            return 0 * ends
        kind = kind_of_day(ends, self.length, self.weekend_offset) if level == SAME_DAYS else 0
        return 4 * (ends % DAY) + kind

    def nearest_seasons(self, window: Window) -> list[Seasons]:
        """Returns the seasons of the one or two windows of the grid that lie nearest to a window."""
        end = (window.start + window.end + self.length) // 2
        ends = floor(end, self.stride), ceil(end, self.stride)
        return list(dict.fromkeys(tuple(self.season(end, level) for level in LEVELS) for end in ends))


@dataclass(frozen=True)
class BaselineWindows(Generic[Observation]):
    """The baseline's windows on one grid, with what was measured in each."""

    grid: WindowGrid
    ends: Ints
    observations: list[Observation]


class WindowTable(Protocol):
    """The baseline windows of one grid, as arrays of the measured quantity. NaN is an estimate from too few windows."""

    def by_season(self, level: int) -> tuple[Ints, Floats]:
        """Returns the seasons that occur, in ascending order, and the combined value of each season's windows."""

    def estimate_overdispersion(self) -> Floats: ...

    def between_window_sd(self, level: int, overdispersion: Floats) -> Floats: ...


@dataclass(frozen=True)
class SeasonalFit:
    """A baseline's value in each season, and how much that value varies, for windows of one length."""

    whole: Floats  # the value of the whole baseline
    by_season: list[tuple[Ints, Floats]]  # by level
    between_window_sd: Floats  # by level; NaN where it is unknown
    overdispersion: Floats

    def closest(
        self,
        seasons: Seasons,
        levels: Iterable[int],
        is_usable: Callable[[int, Floats], Bools],
        broadcast: Callable[[Bools], Array] = np.asarray,
    ) -> tuple[Floats, Floats, bool]:
        """Returns a season's value and its SD, and whether the baseline has seen the season at the last of `levels`.

        `levels` go from loose to strict, and each entry is taken from the strictest level whose value `is_usable`.
        `broadcast` turns the result of `is_usable`, which has the shape of an SD, into the shape of a value.
        """
        reading, sd, is_seen = self.whole, self.between_window_sd[ANY_TIME], True
        for level in levels:
            known, readings = self.by_season[level]
            if is_seen := seasons[level] in known:
                seasonal = readings[np.searchsorted(known, seasons[level])]
                usable = is_usable(level, seasonal)
                reading = np.where(broadcast(usable), seasonal, reading)
                sd = np.where(usable, self.between_window_sd[level], sd)
        return reading, sd, is_seen


def fit_seasons(whole: Floats, tables: Sequence[WindowTable], accept: Callable[[Floats], Floats]) -> SeasonalFit:
    """Fits the last of `tables`, which go from the shortest windows to the longest.

    The overdispersion comes from the shortest windows that give an estimate, and `accept` turns that estimate into the
    value to use. If the longest windows are too few to estimate an SD, it comes from the next shorter windows.
    """
    overdispersion = accept(first_known(table.estimate_overdispersion() for table in tables))
    sd = first_known(
        np.array([table.between_window_sd(level, overdispersion) for level in LEVELS]) for table in reversed(tables)
    )
    return SeasonalFit(whole, [tables[-1].by_season(level) for level in LEVELS], sd, overdispersion)


@dataclass(frozen=True)
class _MeasuredWindow(Generic[Observation]):
    versions: list[int]
    observation: Observation


class BaselineModel(ABC, Generic[Observation, Expectation]):
    """Gives the expected values of windows, from a baseline. A check calls `observe`, and then `expect`.

    A baseline model never changes its baseline. It memoises measurements and fits under the baseline's cache keys.
    `window_lengths` are those of all configured windows, and `segments` says whether segments are measured too.
    `reads` marks the keys of the cells that a measurement needs, which must include those that count predictions.
    The fits are also kept in `stored`, for the next start.
    """

    def __init__(
        self,
        baseline: Baseline,
        window_lengths: Iterable[int],
        segments: bool,
        reads: Callable[[Ints], Bools],
        stored: CheckFits,
    ) -> None:
        self.baseline = baseline
        self._reads = reads
        self._stored = stored
        self._window_lengths = tuple(window_lengths)
        self._segments = segments
        self._measured = VersionedCache[tuple[int, int], _MeasuredWindow[Observation]]()  # by start and end
        self._established = VersionedCache[int, set[int]]()  # by the number of windows

    @abstractmethod
    def observe(self, window: Window) -> Observation:
        """Measures the model's quantity in a window."""

    def expect(self, window: Window, observed: Observation) -> list[Expectation]:
        """Returns the expected values for the groups in `observed`, or an empty list if the baseline is too young.

        While the baseline grows, only its part before the window counts: a window is never its own baseline.
        """
        grid = WindowGrid.for_window(self.baseline.period, window.end - window.start)
        before = self.baseline.learned_before(window.start)
        return self._expect(window, observed, grid, before) if self._can_judge(window, grid, before) else []

    def established_versions(self, before: int) -> set[int]:
        """Returns the versions that served in at least half of the baseline's windows with traffic, up to `before`.

        Such a version is compared with its own past. Any other version is compared with all versions together.
        """
        period = self.baseline.period
        finest = WindowGrid.for_window(period, 0)
        if not (ends := self._ends(finest, before)):
            return set()

        def count() -> set[int]:
            served = [window.versions for window in self._measured_windows([finest], before)[0] if window.versions]
            counts = Counter(version for versions in served for version in versions)
            return {version for version, count in counts.items() if 2 * count >= len(served)}

        load = partial(self._stored_fit, "established versions", ends[-1], set[int], count)
        return self._established.get(len(ends), self.baseline.cache_key(period.start, ends[-1]), load)

    def excluding(self, exclusions: Iterable[Exclusion]) -> Self:
        """Returns the model as it will be once the exclusions are applied. This model's baseline does not change."""
        narrowed = copy(self)
        narrowed.baseline = self.baseline.excluding(exclusions)
        return narrowed

    def renew_stored(self) -> None:
        """Stores what the next start will need of the recent past. This changes nothing that the model expects."""

    def _stored_fit(self, name: str, before: int, kind: type[T], compute: Callable[[], T], *key: object) -> T:
        """Loads or computes a fit to the baseline up to `before`. `key` has what it rests on besides the baseline."""
        baseline = self.baseline
        if not baseline.is_current:
            return compute()
        extent = baseline.extent(baseline.period.start, before)
        return self._stored.get(name, extent, lambda: (*baseline.stored_key(before), *key), kind, compute)

    @abstractmethod
    def _measure(self, parts: Sequence[Cells]) -> list[Observation]:
        """Measures the model's quantity in each of some parts of the baseline."""

    @abstractmethod
    def _expect(self, window: Window, observed: Observation, grid: WindowGrid, before: int) -> list[Expectation]:
        """Does the work of `expect`, from the baseline's windows on `grid` that end by `before`."""

    def _windows_up_to(self, longest: WindowGrid, before: int) -> list[BaselineWindows[Observation]]:
        """Measures the baseline on the grid of each shorter window, the shortest first, and last on `longest`."""
        grids = {WindowGrid.for_window(self.baseline.period, length) for length in (0, *self._window_lengths)}
        chosen = [*sorted((grid for grid in grids if grid.length < longest.length), key=astuple), longest]
        return [
            BaselineWindows(grid, np.array(self._ends(grid, before), np.int64), [each.observation for each in windows])
            for grid, windows in zip(chosen, self._measured_windows(chosen, before), strict=True)
        ]

    def _daily_cycle_sd(self, between_window_sd: Floats, before: int) -> Floats:
        """Returns the part of the SD that the hour of the day explains.

        A reference file has no daily cycle, so this comes from live traffic. It is 0 until DAYS_TO_SEE_A_CYCLE have
        passed.
        """
        has_seen_cycle = self.baseline.learned_before(before) - self.baseline.period.start >= DAYS_TO_SEE_A_CYCLE * DAY
        daily: Floats = np.sqrt(np.maximum(between_window_sd[ANY_TIME] ** 2 - between_window_sd[SAME_HOURS] ** 2, 0))
        return np.nan_to_num(daily) if has_seen_cycle else np.zeros_like(daily)

    def _can_judge(self, window: Window, grid: WindowGrid, before: int) -> bool:
        """Says whether enough of the baseline precedes the window.

        A baseline that is still growing needs a whole stage, and a baseline window as long as the judged window.
        """
        period = self.baseline.period
        if self.baseline.is_complete_before(window.start):
            return True
        has_stage = before >= period.start + period.stage
        return has_stage and grid.length >= window.end - window.start and bool(self._ends(grid, before))

    def _ends(self, grid: WindowGrid, before: int) -> range:
        start, until = self.baseline.period.start, min(self.baseline.until, before)
        return range(ceil(start + grid.length, grid.stride), until + 1, grid.stride)

    def _measured_windows(self, grids: Sequence[WindowGrid], before: int) -> list[list[_MeasuredWindow[Observation]]]:
        """Returns the windows of each grid. They are read together, since they share their buckets."""
        by_grid = [[(end - grid.length, end) for end in self._ends(grid, before)] for grid in grids]
        spans = sorted({span for of_grid in by_grid for span in of_grid}, key=lambda span: span[::-1])
        measured = self._measured.get_all({span: self.baseline.cache_key(*span) for span in spans}, self._read)
        by_span = dict(zip(spans, measured, strict=True))
        return [[by_span[span] for span in of_grid] for of_grid in by_grid]

    def _read(self, spans: Sequence[tuple[int, int]]) -> Iterator[_MeasuredWindow[Observation]]:
        for batch in _batches(self.baseline.read_windows(spans, self._segments, self._reads)):
            for cells, observation in zip(batch, self._measure(batch), strict=True):
                yield _MeasuredWindow(cells.overall().distinct_versions, observation)


def _batches(tables: Iterable[Cells]) -> Iterator[list[Cells]]:
    batch, size = [], 0
    for cells in tables:
        batch.append(cells)
        size += len(cells)
        if size >= CELLS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def kind_of_day(ends: Ends, length: int, weekend_offset: int) -> Ends:
    """Numbers windows from 0 to 3: one bit for a weekend at the window's start, and one for a weekend at its end."""
    local = ends + weekend_offset
    kinds: Ends = 2 * is_weekend(local - length) + is_weekend(local - 1)
    return kinds


def first_known(estimates: Iterable[Floats]) -> Floats:
    """Returns, for each entry, the first of the estimates that is not NaN. It takes no more of them than it needs."""
    remaining = iter(estimates)
    known = next(remaining)
    while np.isnan(known).any() and (other := next(remaining, None)) is not None:
        known = np.where(np.isnan(known), other, known)
    return known


def sum_by_season(seasons: Ints, rows: Floats) -> tuple[Ints, Floats]:
    """Returns the distinct seasons in ascending order, and the sum of the rows of each."""
    order = np.argsort(seasons, kind="stable")
    starts = np.flatnonzero(run_starts(seasons[order]))
    return seasons[order[starts]], np.add.reduceat(rows[order], starts) if len(order) else rows


def chance_factor(freedom: Floats) -> Floats:
    """Returns the factor by which a mean of squares may exceed its expectation by chance: 2 at 8 degrees of freedom."""
    factor: Floats = 1 + EXCESS_Z * np.sqrt(2 / np.maximum(freedom, 1))
    return factor


def nan_median(values: Floats) -> Floats:
    """Returns the upper median along the first axis, ignoring NaNs. `np.nanmedian` warns, and is slow here."""
    ordered = np.sort(np.concatenate([values, np.full((1, *values.shape[1:]), np.nan)]), axis=0)
    middle = np.count_nonzero(~np.isnan(values), axis=0) // 2
    median: Floats = np.take_along_axis(ordered, np.asarray(middle)[None], axis=0)[0]
    return median
