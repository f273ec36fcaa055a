"""The period that a model's present is held against: its pinned buckets, less the incidents in them.

When a model's weekend begins, by its traffic: users' Saturday is seldom that of UTC.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from monitor.aggregates.cells import EMPTY, Cells, merge
from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.core.arrays import Bools, Floats, Ints, group_sum
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, ceil, floor, is_weekend
from monitor.windows.buckets import Buckets

ZONES = range(-12 * HOUR, 37 * HOUR, HOUR)
"""As far as a weekend of Friday and Saturday in the east."""
CLEARLY_LESS = 0.7


MIN_START_EVENTS = 30
"""Fewer events than this, long before the rest, are no start."""
STAGES = 7
"""A baseline is usable from the first of this many equal stages."""
STEPS_IN_A_STAGE = 4, 3, 2, 1
REVISE_AT_SHARE = 0.02
"""Events that come for the baseline's time are taken in once they are this share of it, or a stage has passed."""


def weekend_zone(hours: Ints, counts: Floats) -> int:
    """The offset under which like hours have the most alike traffic; 0 unless it is clearly better than UTC."""

    def scatter(zone: int) -> float:
        classes = 2 * (hours % DAY // HOUR) + is_weekend(hours + zone)
        means = group_sum(classes, np.sqrt(counts), 48) / np.maximum(np.bincount(classes, minlength=48), 1)
        return float(((np.sqrt(counts) - means[classes]) ** 2).sum())

    best = min(ZONES, key=scatter)
    return best if len(hours) >= 7 * 24 and scatter(best) < CLEARLY_LESS * scatter(0) else 0


@dataclass
class Exclusion:
    """An incident, which must not become normal."""

    start: int
    end: int
    version: int = 0  # 0 is all
    segment: int = 0
    feature: int | None = None

    def covers(self, cells: Cells) -> Bools:
        covered: Bools = (cells.versions == self.version) | (self.version == 0)
        if self.segment:
            covered &= cells.segments == self.segment
        if self.feature is not None:
            covered &= np.where(cells.holds(Stat.FEATURE), cells.read(Stat.FEATURE, "feature"), 0) == self.feature
        return covered


@dataclass
class Period:
    start: int
    end: int
    grain: int  # the width of the buckets that it is kept in
    movable_until: int = MIN_TIME  # by the clock; until then, history that is sent later may move it
    excluded: list[Exclusion] = field(default_factory=list)
    zone: int | None = None  # how far its weekend is ahead of UTC's; found once it is whole

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def stage(self) -> int:
        return ceil(self.length // STAGES, self.grain) or self.grain

    @property
    def step(self) -> int:
        parts = next(parts for parts in STEPS_IN_A_STAGE if self.stage % (parts * self.grain) == 0)
        return self.stage // parts


class Baseline:
    """With a `reference`, that is the normal, and the period only shows the daily cycle."""

    def __init__(
        self,
        period: Period,
        buckets: Buckets,
        counted: Statistic,
        reference: Callable[[], tuple[Hashable, Cells]] | None = None,
    ) -> None:
        self.period = period
        self.until = period.start
        self.revision = 0
        self.is_reference = reference is not None
        self._buckets = buckets
        self._counted = counted
        self._reference = reference
        self._unrevised = 0.0
        self._revised_at = MIN_TIME
        self._learned: tuple[Hashable, Cells] = None, EMPTY
        self._wholes: dict[Hashable, Cells] = {}

    @property
    def is_complete(self) -> bool:
        return self.is_reference or self.until >= self.period.end

    @property
    def is_usable(self) -> bool:
        return self.is_complete or self.until >= self.period.start + self.period.stage

    def total(self, stat: Statistic) -> float:
        """In what it has learned so far."""
        if self._learned[0] != (self.until, self.revision):
            self._learned = (self.until, self.revision), self._buckets.read(self.period.start, self.until, pinned=True)
        return self._learned[1].total(stat)

    def learned_before(self, instant: int) -> int:
        """In steps, since each costs the checks a new fit."""
        return self._in_steps(instant, self.period.step)

    def is_whole_before(self, instant: int) -> bool:
        return self.is_reference or min(self.until, instant) >= self.period.end

    def note(self, changes: CellDeltas) -> None:
        if len(changes) and changes.first < self.until and changes.last >= self.period.start:
            inside = changes.between(self.period.start, self.until)
            counted = inside.is_overall & inside.holds(self._counted)
            self._unrevised += np.abs(inside.count[counted]).sum()

    def grow(self, ready: int, clock: int) -> None:
        """The data before `ready` is complete."""
        period = self.period
        if self._unrevised and (
            clock >= self._revised_at + period.stage or self._unrevised > REVISE_AT_SHARE * self.total(self._counted)
        ):
            self._revised_at, period.zone = clock, None
            self.revise()
        self.until = max(self.until, min(floor(ready, period.grain), period.end))
        if period.zone is None and self.until >= period.end:
            hours = range(period.start, period.end, HOUR) if period.grain == HOUR else range(0)
            counts = [self._buckets.read(at, at + HOUR, pinned=True).total(Stat.PREDICTIONS) for at in hours]
            period.zone = weekend_zone(np.array(hours, np.int64), np.array(counts))

    def revise(self) -> None:
        self.revision += 1
        self._unrevised = 0

    def exclude(self, exclusion: Exclusion) -> None:
        """One that touches the last one of the same thing lengthens that."""
        period, what = self.period, (exclusion.version, exclusion.segment, exclusion.feature)
        earlier = [each for each in period.excluded if (each.version, each.segment, each.feature) == what]
        start, end = floor(exclusion.start, period.grain), min(ceil(exclusion.end, period.grain), period.end)
        if earlier and earlier[-1].end >= start:
            earlier[-1].end = max(earlier[-1].end, end)
        elif start < end and not self.is_reference:
            period.excluded.append(Exclusion(start, end, *what))

    def stamp(self, start: int, end: int) -> Hashable:
        """Changes whenever what `read` gives for the range, or for a part of it, does."""
        found = [(e.version, e.segment, e.feature, e.start, min(e.end, end)) for e in self._overlapping(start, end)]
        return self.revision, start, end, *found

    def stamp_before(self, end: int) -> Hashable:
        """The stamp of all that a fit may rest on: the windows up to `end`, and the whole."""
        return self.stamp(self.period.start, end), self.whole(end)[0]

    def read(self, start: int, end: int, segments: bool) -> Cells:
        """Without whatever had an incident at any time in the range."""
        cells = self._buckets.read(start, end, segments, pinned=True)
        for exclusion in self._overlapping(start, end):
            cells = cells.where(~exclusion.covers(cells))
        return cells.with_imputed() if self._counted == Stat.DELAY else cells

    def whole(self, before: int = MAX_TIME) -> tuple[Hashable, Cells]:
        """The stages that end by then, or the reference; with a stamp."""
        if self._reference:
            return self._reference()
        period, end = self.period, self._in_steps(before, self.period.stage)
        stamp = self.stamp(period.start, end)
        if stamp not in self._wholes:
            edges = {edge for each in period.excluded for edge in (each.start, each.end) if period.start < edge < end}
            pieces = pairwise(sorted({period.start, *edges, end}))
            cells = merge([self.read(*piece, segments=self._counted == Stat.DELAY) for piece in pieces])
            self._wholes = dict([*self._wholes.items()][-1:] if end < period.end else []) | {stamp: cells}
        return stamp, self._wholes[stamp]

    def _in_steps(self, instant: int, step: int) -> int:
        period, reached = self.period, min(self.until, instant)
        return period.end if reached >= period.end else period.start + floor(max(reached - period.start, 0), step)

    def _overlapping(self, start: int, end: int) -> list[Exclusion]:
        return [each for each in self.period.excluded if each.start < end and each.end > start]
