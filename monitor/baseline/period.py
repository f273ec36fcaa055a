"""Reads a baseline: the period of a model's past that its present is compared with.

A baseline's buckets are pinned, so they outlive retention. Incidents are excluded from it, so that a fault does not
become normal. A baseline grows as its data becomes complete, and is usable from the first of its seven *stages*. With
the default of 7 days, a stage is a day.

All times are event times unless they are called `clock`. A range includes its start and excludes its end.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import pairwise, product
from typing import Self

import msgspec
import numpy as np

from monitor.aggregates.cells import EMPTY, Cells, merge
from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.baseline.fits import Extent, digest, is_changed_by
from monitor.config.sections import BASELINE_STAGES
from monitor.core.arrays import Bools, Floats, Ints, group_sum
from monitor.core.times import DAY, HOUR, MAX_TIME, MIN_TIME, WEEK, ceil, floor, is_weekend
from monitor.windows.buckets import Buckets

STEPS_PER_STAGE = 4, 3, 2, 1
"""A stage is divided into the first of these numbers of steps that gives whole buckets."""
REVISE_AT_SHARE = 0.02
"""Late events in the baseline's period cause a refit once they are this share of its events, or after one stage."""
RECENT_DAYS = 14
"""How many alert-free days make up the recent past, for metrics and distributions alike."""
SEARCHED_DAYS = 28
"""How far back alert-free days are looked for."""
REMEMBERED_DAYS = 90
"""How far back the checks remember a model's ups and downs."""
EXCLUDED_DAYS = 2 * REMEMBERED_DAYS
"""How long an exclusion is kept. It must outlast every window that the checks remember, and that window's own past."""
WEEKEND_OFFSETS = range(-12 * HOUR, 37 * HOUR, HOUR)
"""The shifts from UTC's weekend that are tried. They reach as far as a Friday-Saturday weekend in the far east."""
MAX_SHARED_BUCKETS = 24
"""A longer baseline window is read by itself, from the coarser buckets where it can be."""
MAX_RESIDUAL_OF_UTC = 0.7
"""A shifted weekend is chosen only if its residual variation is under this share of that with UTC's weekend."""


@dataclass(frozen=True)
class Exclusion:
    """A part of the past that had an incident: a range of time, for some version, segment or feature."""

    start: int
    end: int
    version: int = 0  # 0 is every version
    segment: int = 0  # 0 is all traffic and every segment
    feature: int | None = None  # a feature's code; None is all cells, and 0 all but the input features' bins
    persisted: bool = False  # the change lasted, so the scope's recent past begins at `start`

    @property
    def scope(self) -> tuple[int, int, int | None]:
        return self.version, self.segment, self.feature

    def continued(self, open_since: int, end: int) -> "Exclusion":
        """Extends the exclusion to `end`, if it reaches `open_since` and has not persisted."""
        return self if self.persisted or self.end < open_since else replace(self, end=max(self.end, end))

    def covers(self, cells: Cells) -> Bools:
        """Marks the cells within the exclusion's scope."""
        covered: Bools = (cells.versions == self.version) | (self.version == 0)
        if self.segment:
            covered &= cells.segments == self.segment
        if self.feature is not None:
            covered &= np.where(cells.holds(Stat.FEATURE), cells.read(Stat.FEATURE, "feature"), 0) == self.feature
        return covered


class Period(msgspec.Struct):
    """Where a baseline lies, and what is excluded from it. This is stored."""

    start: int
    end: int
    resolution: int = msgspec.field(name="grain")  # the length of the buckets that the period is kept in
    movable_until: int = MIN_TIME  # until then, on the model's clock, backfilled history may move the period
    # The incidents within the period, and those of the last EXCLUDED_DAYS.
    excluded: list[Exclusion] = msgspec.field(default_factory=list)
    # How far the traffic's weekend is ahead of UTC's. It is found from the period's first week.
    weekend_offset: int | None = msgspec.field(default=None, name="zone")

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def stage(self) -> int:
        """The length of a stage, in whole buckets."""
        return ceil(self.length // BASELINE_STAGES, self.resolution) or self.resolution

    @property
    def step(self) -> int:
        """How much a growing baseline must gain before it is fitted again: 6 hours, if a stage is a day."""
        steps = next(steps for steps in STEPS_PER_STAGE if self.stage % (steps * self.resolution) == 0)
        return self.stage // steps


@dataclass
class _Reads:
    """What has been read of a period since its last revision. The copies that `excluding` makes share it."""

    until: int = MIN_TIME
    are_current: bool = True


class Baseline:
    """Reads the cells of one period, less its exclusions.

    `counted` says what the baseline is made of: Stat.PREDICTIONS for inputs, or Stat.DELAY for outcomes. `day` is
    `Timing.day`. `reference` returns the cells of a hold-out set, with their cache key. If `reference` is given, the
    hold-out set defines what is normal, and the period supplies only the daily cycle.

    Whatever is computed from a baseline can be cached under the baseline's cache keys. Late events change those keys
    only at the next *revision*, so that a trickle of late labels does not cause a new fit at every check.
    """

    def __init__(
        self,
        period: Period,
        buckets: Buckets,
        counted: Statistic,
        day: int,
        reference: Callable[[], tuple[Hashable, Cells]] | None = None,
    ) -> None:
        self.period = period
        self.until = period.start  # how far the baseline has grown
        self.revision = 0
        self.is_reference = reference is not None
        self.late_events = Counter[int]()
        """By day, how many events have come for that day after the checks had passed them."""
        self.changes = Counter[int]()
        """By day, how many blocks of deltas have changed it."""
        self.day = day
        self._reads = _Reads()
        self._checked_until = MIN_TIME
        self.watchers: list[Callable[[CellDeltas], None]] = []  # each is shown every delta, whatever its time
        self._buckets = buckets
        self._counted = counted
        self._reference = reference
        self._unrevised = 0.0  # how many late events the next revision will include
        self._revised_at = MIN_TIME
        self._learned: tuple[Hashable, Cells] = None, EMPTY
        self._wholes: dict[bool, dict[Hashable, Cells]] = {False: {}, True: {}}  # by whether they have segments

    # How far it has grown.

    @property
    def is_complete(self) -> bool:
        return self.is_reference or self.until >= self.period.end

    @property
    def is_usable(self) -> bool:
        return self.is_complete or self.until >= self.period.start + self.period.stage

    def is_complete_before(self, instant: int) -> bool:
        """Says whether a window that starts at `instant` has the complete baseline before it."""
        return self.is_reference or min(self.until, instant) >= self.period.end

    def learned_before(self, instant: int) -> int:
        """Returns where the part learned before `instant` ends. The end moves in steps, since each move costs a fit."""
        return self._whole_steps_before(instant, self.period.step)

    # Changing it.

    def count_late_events(self, deltas: CellDeltas) -> None:
        """Counts the events among the deltas that fall into time that has been learned already."""
        if len(deltas) and deltas.first < floor(self._checked_until, self.day):
            late = self._counted_in(deltas.between(MIN_TIME, self._checked_until))
            days, position = np.unique(late.starts // self.day, return_inverse=True)
            self.late_events.update(dict(zip(days.tolist(), np.bincount(position, np.abs(late.count)), strict=True)))
        self.changes.update(_days_of(deltas, self.day))
        if self._reads.are_current and is_changed_by(self.extent(self.period.start, self._reads.until), deltas):
            self._reads.are_current = False
        for watcher in self.watchers:
            watcher(deltas)
        if len(deltas) and deltas.first < self.until and deltas.last >= self.period.start:
            self._unrevised += np.abs(self._counted_in(deltas.between(self.period.start, self.until)).count).sum()

    def grow(self, complete_until: int, clock: int) -> None:
        """Extends the baseline over the data before `complete_until`, and revises it if that is due."""
        period, self._checked_until = self.period, complete_until
        if self._unrevised and (
            clock >= self._revised_at + period.stage or self._unrevised > REVISE_AT_SHARE * self.total(self._counted)
        ):
            self._revised_at, period.weekend_offset = clock, None
            self.revise()
        self.until = max(self.until, min(floor(complete_until, period.resolution), period.end))
        if period.weekend_offset is None and self.until >= min(period.end, period.start + WEEK):
            period.weekend_offset = self._find_weekend_offset()

    def revise(self) -> None:
        """Changes the cache keys, so that the next fits read the buckets again."""
        self.revision += 1
        self._unrevised, self._reads = 0, _Reads()

    def exclude(self, exclusion: Exclusion) -> None:
        """Leaves an incident out, in whole buckets. If it touches its scope's last exclusion, that one is extended.

        A later incident does not extend a persisted exclusion. One that begins with it makes it an ordinary one again.
        """
        period = self.period
        start, end = floor(exclusion.start, period.resolution), ceil(exclusion.end, period.resolution)
        forgotten = end - EXCLUDED_DAYS * self.day
        excluded = period.excluded = [gap for gap in period.excluded if gap.start < period.end or gap.end > forgotten]
        last = max((at for at, other in enumerate(excluded) if other.scope == exclusion.scope), default=None)
        if (
            last is not None
            and excluded[last].end >= start
            and (exclusion.persisted or not _is_closed(excluded[last], start))
        ):
            old = excluded[last]
            excluded[last] = replace(old, end=max(old.end, end), persisted=exclusion.persisted)
        elif start < end:
            excluded.append(replace(exclusion, start=start, end=end))

    def excluding(self, exclusions: Iterable[Exclusion]) -> Self:
        """Returns a copy to read from, with more exclusions. The cache is shared, since its keys include exclusions."""
        narrowed = copy(self)
        narrowed.period = msgspec.structs.replace(self.period, excluded=[*self.period.excluded])
        for exclusion in exclusions:
            narrowed.exclude(exclusion)
        return narrowed

    def without_cycles(self, gaps: Sequence[Exclusion]) -> list[Exclusion]:
        """Leaves out each run of three alerts, a day or a week apart, that began in the baseline or its first 14 days.

        Such a change has been there from the start, like a Monday's batch. Kept out of the past, it would always alert.
        """
        learned_at = max(self.period.end, self.period.start + 2 * WEEK)
        cyclic: set[Exclusion] = set()
        for first, lag in product((gap for gap in gaps if gap.start < learned_at and self.day == DAY), (DAY, WEEK)):
            alike = [gap for gap in gaps if gap.scope == first.scope and gap.end - gap.start < lag / 2]
            run = [
                [gap for gap in alike if gap.start < first.end + shift and gap.end > first.start + shift]
                for shift in (0, lag, 2 * lag)
            ]
            if all(run):
                cyclic.update(*run)
        return [gap for gap in gaps if gap not in cyclic]

    # Reading it.

    def read(self, start: int, end: int, segments: bool) -> Cells:
        """Returns the cells of a range, without any scope that is excluded at any time within the range."""
        return self._without_exclusions(self._buckets.read(start, end, segments, pinned=True), start, end)

    def read_windows(
        self, spans: Sequence[tuple[int, int]], segments: bool, wanted: Callable[[Ints], Bools]
    ) -> Iterator[Cells]:
        """Yields the `wanted` cells of each range, as `read` would. The ranges must be in the order of their ends.

        Short ranges overlap, so they are added up from single buckets, each of which is read once.
        """
        step, shared = self.period.resolution, dict[int, Cells]()
        for start, end in spans:
            if end - start > MAX_SHARED_BUCKETS * step:
                cells = self._buckets.read_chosen(start, end, segments, wanted)
            else:
                shared = {low: cells for low, cells in shared.items() if low >= end - MAX_SHARED_BUCKETS * step}
                for low in set(range(start, end, step)) - shared.keys():
                    shared[low] = self._buckets.read_chosen(low, low + step, segments, wanted)
                cells = merge(shared[low] for low in range(start, end, step))
            yield self._without_exclusions(cells, start, end)

    def _without_exclusions(self, cells: Cells, start: int, end: int) -> Cells:
        self._reads.until = max(self._reads.until, end)
        for exclusion in self._exclusions_within(start, end):
            cells = cells.where(~exclusion.covers(cells))
        return cells.with_imputed() if self._counted == Stat.DELAY else cells

    def read_with_incidents(self, start: int, end: int, segments: bool) -> Cells:
        """Returns all the cells of any range, or none if the buckets kept there are too coarse for its edges."""
        resolution = self._buckets.resolution_over(start, end, finest=0)
        if not resolution or start % resolution or end % resolution:
            return EMPTY
        cells = self._buckets.read(start, end, segments, pinned=True)
        return cells.with_imputed() if self._counted == Stat.DELAY else cells

    def whole(self, before: int = MAX_TIME, segments: bool = False) -> tuple[Hashable, Cells]:
        """Returns a cache key and the baseline's cells.

        With a reference, those are the reference's cells, with their segments. Otherwise they are the sum of the
        stages that end by `before`.
        """
        if self._reference:
            return self._reference()
        period, end = self.period, self._whole_steps_before(before, self.period.stage)
        cache_key, wholes = self.cache_key(period.start, end), self._wholes[segments]
        if cache_key not in wholes:
            # Read between the exclusions' edges, so that an exclusion removes no more than its own time.
            edges = {edge for gap in period.excluded for edge in (gap.start, gap.end) if period.start < edge < end}
            pieces = pairwise(sorted({period.start, *edges, end}))
            cells = merge([self.read(*piece, segments) for piece in pieces])
            # While the baseline grows, a long window may begin in an earlier stage than a short one, so two are kept.
            kept = [*wholes.items()][-1:] if end < period.end else []
            wholes.clear()
            wholes.update([*kept, (cache_key, cells)])
        return cache_key, wholes[cache_key]

    def total(self, statistic: Statistic) -> float:
        """Counts the rows of a statistic in the part that has been learned, including those that are excluded."""
        if self._learned[0] != (self.until, self.revision):
            self._learned = (self.until, self.revision), self._buckets.read(self.period.start, self.until, pinned=True)
        return self._learned[1].total(statistic)

    def cache_key(self, start: int, end: int) -> Hashable:
        """Returns a key that changes with each revision, and with each exclusion within the range."""
        return self.revision, start, end, *self._exclusions_key(start, end)

    def cache_key_before(self, end: int) -> Hashable:
        """Returns the cache key of a fit's inputs: the buckets up to `end`, and `whole`."""
        return self.cache_key(self.period.start, end), self._reference()[0] if self._reference else None

    # Storing what is fitted to it.

    @property
    def is_current(self) -> bool:
        """Whether no late event awaits a revision, so that what is cached is what a new read would give."""
        return self._reads.are_current

    def extent(self, start: int, end: int, step: int | None = None) -> Extent:
        """Describes a fit's reading of a range, by default at the period's resolution."""
        return Extent(start, end, step or self.period.resolution, reads_outcomes=self._counted == Stat.DELAY)

    def stored_key(self, end: int) -> tuple[object, ...]:
        """Returns what a fit up to `end` rests on besides its buckets. Unlike a cache key, this outlives a restart."""
        period = self.period
        reference = digest((cells := self._reference()[1]).keys, cells.sums) if self._reference else None
        return period.end, period.weekend_offset, self._exclusions_key(period.start, end), reference

    def _exclusions_key(self, start: int, end: int) -> list[Hashable]:
        return [(*gap.scope, gap.start, min(gap.end, end)) for gap in self._exclusions_within(start, end)]

    def _counted_in(self, deltas: CellDeltas) -> CellDeltas:
        return deltas.where(deltas.is_overall & deltas.holds(self._counted))

    def _whole_steps_before(self, instant: int, step: int) -> int:
        period, reached = self.period, min(self.until, instant)
        return period.end if reached >= period.end else period.start + floor(max(reached - period.start, 0), step)

    def _exclusions_within(self, start: int, end: int) -> list[Exclusion]:
        if self.is_reference:
            return []  # Until the daily cycle is learned, it raises alerts. Leaving those out would hide it for ever.
        return [gap for gap in self.period.excluded if gap.start < end and gap.end > start]

    def _find_weekend_offset(self) -> int:
        if self.period.resolution != HOUR:
            return 0
        hours = range(self.period.start, min(self.period.end, self.period.start + WEEK), HOUR)
        counts = [self._buckets.read(hour, hour + HOUR, pinned=True).total(Stat.PREDICTIONS) for hour in hours]
        return weekend_offset(np.array(hours, np.int64), np.array(counts))


def _days_of(deltas: CellDeltas, day: int) -> Iterator[int]:
    at = 0
    while at < len(deltas):
        yield (number := int(deltas.starts[at]) // day)
        at = int(deltas.starts.searchsorted((number + 1) * day))


def _is_closed(exclusion: Exclusion, start: int) -> bool:
    return exclusion.persisted and start > exclusion.start


def weekend_offset(hours: Ints, counts: Floats) -> int:
    """Finds how far the traffic's weekend is ahead of UTC's, since the users' Saturday is seldom that of UTC.

    The best offset is the one under which the same hours of the same kind of day have the most similar `counts` of
    predictions. The result is 0 unless there is a week of `hours`, and the best offset is clearly better than UTC.
    """

    def residual(offset: int) -> float:
        # There are 48 seasons: each hour of the day, on a weekday and at a weekend.
        seasons = 2 * (hours % DAY // HOUR) + is_weekend(hours + offset)
        means = group_sum(seasons, np.sqrt(counts), 48) / np.maximum(np.bincount(seasons, minlength=48), 1)
        return float(((np.sqrt(counts) - means[seasons]) ** 2).sum())

    best = min(WEEKEND_OFFSETS, key=residual)
    return best if len(hours) >= 7 * 24 and residual(best) < MAX_RESIDUAL_OF_UTC * residual(0) else 0
