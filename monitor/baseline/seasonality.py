"""A baseline's own windows, and which of them are like a present one: of the same hours, on the same kind of day."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import astuple, dataclass
from functools import partial
from typing import Generic, TypeVar

import numpy as np

from monitor.aggregates.cells import Cells
from monitor.baseline.period import STAGES, Baseline, Period
from monitor.core.arrays import Floats, Ints
from monitor.core.cache import VersionedCache
from monitor.core.times import DAY, HOUR, ceil, floor, is_weekend

T = TypeVar("T")
Ends = TypeVar("Ends", int, Ints)
Classes = tuple[int, ...]
"""A window's, by level."""

SAME_DAYS, SAME_HOURS, ANY_TIME = LEVELS = range(3)
"""Ever looser ways of being alike."""
MAX_UNITS_IN_A_SHORT_BASELINE = 200
MAX_OVERLAP = 6
DAYS_TO_SEE_A_CYCLE = 2


@dataclass(frozen=True)
class WindowGrid:
    """Own windows have this length, and end at the multiples of the stride."""

    length: int
    stride: int
    cyclic: bool
    zone: int = 0

    @classmethod
    def of(cls, period: Period, window: int) -> "WindowGrid":
        """As long as the window, so that a metric's bias in small samples is the same on both sides."""
        unit = ceil(HOUR if period.length >= DAY else period.length // MAX_UNITS_IN_A_SHORT_BASELINE + 1, period.grain)
        length = ceil(max(window, 1), unit)
        if length > max(period.length // 3, unit):
            length = max(floor(period.length // STAGES, unit), unit)
        elif period.length >= DAY >= length and DAY % unit == 0:
            strides = [unit] if length <= MAX_OVERLAP * unit else range(ceil(length // 4, unit), 0, -unit)
            return cls(length, next(stride for stride in strides if DAY % stride == 0), True, period.zone or 0)
        return cls(length, length, False)

    def after_shorter(self, period: Period, windows: Iterable[int]) -> list["WindowGrid"]:
        """The tilings of the shorter windows, and last this one."""
        others = {WindowGrid.of(period, window) for window in (0, *windows)}
        return [*sorted((each for each in others if each.length < self.length), key=astuple), self]

    @property
    def overlap(self) -> float:
        return self.length / self.stride

    def classes(self, ends: Ends, level: int) -> Ends:
        """Windows are alike at a level when they have the same number."""
        if level == ANY_TIME or not self.cyclic:
            return 0 * ends
        local = ends + self.zone
        kinds = 2 * is_weekend(local - self.length) + is_weekend(local - 1) if level == SAME_DAYS else 0
        return 4 * (ends % DAY) + kinds

    def neighbours(self, start: int, end: int) -> list[Classes]:
        """The one or two own windows that would lie nearest to this one."""
        end = (start + end + self.length) // 2
        ends = floor(end, self.stride), ceil(end, self.stride)
        return list({tuple(self.classes(each, level) for level in LEVELS): None for each in ends})


def daily_spread(baseline: Baseline, before: int, spreads: Floats) -> Floats:
    """From the spreads by level, the part that the hour of the day explains. A reference cannot show that itself."""
    seen = baseline.learned_before(before) - baseline.period.start >= DAYS_TO_SEE_A_CYCLE * DAY
    daily: Floats = np.sqrt(np.maximum(spreads[ANY_TIME] ** 2 - spreads[SAME_HOURS] ** 2, 0))
    return np.nan_to_num(daily) * seen


@dataclass(frozen=True)
class _OwnWindow(Generic[T]):
    versions: list[int]
    measured: T


class BaselineWindows(Generic[T]):
    """Each is read and measured once, and again only if the baseline changes there."""

    def __init__(self, baseline: Baseline, measure: Callable[[Cells], T], segments: bool) -> None:
        self._baseline = baseline
        self._measure = measure
        self._segments = segments
        self._known = VersionedCache[tuple[int, int], _OwnWindow[T]]()

    def ends(self, tiling: WindowGrid, before: int) -> range:
        start, until = self._baseline.period.start, min(self._baseline.until, before)
        return range(ceil(start + tiling.length, tiling.stride), until + 1, tiling.stride)

    def can_judge(self, tiling: WindowGrid, start: int, end: int) -> bool:
        """A window is no part of its own baseline. Until that is whole, it needs an own window as long as itself."""
        baseline, learned = self._baseline, self._baseline.learned_before(start)
        begun = learned >= baseline.period.start + baseline.period.stage
        return baseline.is_whole_before(start) or (
            begun and tiling.length >= end - start and bool(self.ends(tiling, learned))
        )

    def measured(self, tiling: WindowGrid, before: int) -> list[T]:
        return [window.measured for window in self._windows(tiling, before)]

    def established(self, before: int) -> set[int]:
        """The versions that served for at least half of the time with traffic, and so have a normal of their own."""
        shortest = WindowGrid.of(self._baseline.period, 0)
        served = [window.versions for window in self._windows(shortest, before) if window.versions]
        counts = Counter(version for versions in served for version in versions)
        return {version for version, count in counts.items() if 2 * count >= len(served)}

    def _windows(self, tiling: WindowGrid, before: int) -> list[_OwnWindow[T]]:
        spans = ((end - tiling.length, end) for end in self.ends(tiling, before))
        return [self._known.get(span, self._baseline.stamp(*span), partial(self._read, *span)) for span in spans]

    def _read(self, start: int, end: int) -> _OwnWindow[T]:
        cells = self._baseline.read(start, end, self._segments)
        return _OwnWindow(np.unique(cells.overall().versions).tolist(), self._measure(cells))
