"""Keeps running totals of some fields' bin counts, so that the counts of any recent window are one subtraction.

The totals are kept at *edges*. Recent edges are a *unit* apart, which is an hour by default, and older edges are a day
apart. After a restart the totals are added up again, from the stored counts of whole days and from the buckets.

Each occupied bin of each field has a column. All times are event times, and a range excludes its end.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.cells import Cells
from monitor.aggregates.deltas import CellDeltas
from monitor.aggregates.keys import Statistic
from monitor.aggregates.statistics import Stat
from monitor.baseline.counts import BinCounts, binning_of
from monitor.baseline.distributions import BinLayout
from monitor.baseline.fits import CheckFits, Extent, digest
from monitor.baseline.period import EXCLUDED_DAYS, REMEMBERED_DAYS, Baseline
from monitor.config.sections import Timing
from monitor.core.arrays import Bools, Floats, Ints, group_sum
from monitor.core.cache import VersionedCache
from monitor.core.times import DAY, MAX_TIME, MIN_TIME, ceil, floor
from monitor.join.features import MISSING_BIN, OTHER_BIN, OUTPUT, Feature
from monitor.stats.design_effects import Proxy
from monitor.stats.projection import RESIDUAL
from monitor.windows.buckets import Buckets

UNITS_PER_DAY = 24
DAYS_IN_UNITS = 30
"""For how many days the edges are a unit apart. The buckets keep their hours for as long."""
SPARE_EDGES = 7 * UNITS_PER_DAY
"""How many edges are added between two clean-ups, at the most."""
STEPS_PER_READ = 24
REREAD_AT_SHARE = 0.02
"""The totals are read again from an edge once the late events after it are this share of all the events after it."""
BINS_PER_FIELD = 256
POOLED = keys.ALL_VERSIONS
_DAY = "counts of day"
"""The prefix of the name under which a day is stored."""


@dataclass(frozen=True)
class Distributions:
    """Says which fields a history has, and how to count them."""

    fields: Sequence[Feature]
    scopes: Sequence[int]  # for each field, the `feature` of the exclusions that its alerts make
    count: Callable[[Cells], BinCounts]
    reads: Callable[[Ints], Bools]  # marks the keys of the cells that `count` needs
    counted: Statistic  # has about as many rows as the fields have cases
    proxies: Sequence[Proxy] = ()  # for each of `outputs`, if it is summed by unit

    @cached_property
    def outputs(self) -> list[int]:
        """The fields that are not features."""
        return [at for at, field in enumerate(self.fields) if field.name == OUTPUT]

    @cached_property
    def is_class(self) -> Bools:
        """Marks the fields that hold a class served or a label's class."""
        return np.array([field.name == OUTPUT and field.kind == "categorical" for field in self.fields])

    @cached_property
    def is_residual(self) -> Bools:
        """Marks the fields that hold an embedding's residual."""
        return np.array([field.component == RESIDUAL for field in self.fields])


@dataclass(frozen=True)
class _Steps:
    """The counts of a range of whole steps. Each step's number takes the place of a segment."""

    counted: BinCounts
    last_sampled: int | None  # the last step that has sampled rows


class BinHistory:
    """The bin counts of each version since the baseline's start, as far as the checks remember.

    Until a version first serves, its totals are those of all versions together. So a new version is first compared
    with the versions before it, and later with its own past.
    """

    def __init__(
        self, baseline: Baseline, buckets: Buckets, timing: Timing, distributions: Distributions, stored: CheckFits
    ) -> None:
        self.baseline = baseline
        self.distributions = distributions
        self._buckets, self._stored = buckets, stored
        resolution = timing.unit
        self.unit = ceil(max(timing.day // UNITS_PER_DAY, 1), resolution)
        self.day = ceil(timing.day, self.unit)
        self.week = 7 * self.day
        self.revision = 0  # changes whenever old totals or the columns do
        # For the checks to keep results in, by a window's end. A result is dropped once its counts may have changed.
        self.memos: dict[Hashable, dict[int, Floats]] = {}
        self.unread_cases = 0.0  # about how many cases have come since the last read
        self._sampled_until = MIN_TIME
        self._longest = max(ceil(timing.longest, self.day), self.week)
        self._baseline_revision = baseline.revision
        self._late = Counter[int]()  # by unit, the events that have come since the unit was read
        self._daily_cases = VersionedCache[None, float]()
        self._whole: tuple[Hashable, BinCounts] | None = None
        self._edges: Ints  # with room for more after the first `_size`
        self._size: int
        self._totals: dict[int, Floats]  # by version, with a row for each edge
        firsts = range(0, len(distributions.fields) * BINS_PER_FIELD, BINS_PER_FIELD)
        self._set_columns(np.array([first + each for first in firsts for each in (MISSING_BIN, OTHER_BIN)]))
        self._start_at(ceil(baseline.period.start, self.unit))
        baseline.watchers.append(self._note_events)

    # Reading.

    @property
    def edges(self) -> Ints:
        edges: Ints = self._edges[: self._size]
        return edges

    @property
    def start(self) -> int:
        return int(self._edges[0])

    @property
    def end(self) -> int:
        return int(self._edges[self._size - 1])

    @property
    def is_seasonal(self) -> bool:
        """Whether `day` is a real day, so that windows can be matched by their hours and their kind of day."""
        return self.day == DAY

    @property
    def daily_cases(self) -> float:
        """The cases of the last day, in the field that has the most."""

        def count() -> float:
            return float(self.layout.total(self.counts(POOLED, self.end - self.day, self.end)).max())

        return self._daily_cases.get(None, (self.end, self.revision), count)

    def versions_since(self, instant: int) -> list[int]:
        """Returns the versions that have a case at or after that time."""
        return [version for version, (_, last) in self.served.items() if last > instant]

    def totals(self, version: int, times: Ints | int, columns: slice = slice(None)) -> Floats:
        """Returns the counts from the history's start up to the last edge at or before each time."""
        return self._totals.get(version, self._totals[POOLED])[self._rows(times), columns]

    def counts(self, version: int, starts: Ints | int, ends: Ints | int, columns: slice = slice(None)) -> Floats:
        """Returns the counts in each range, whose times are rounded down to edges."""
        return np.maximum(self.totals(version, ends, columns) - self.totals(version, starts, columns), 0)

    def covers(self, ends: Ints, length: int) -> Bools:
        """Marks the windows that keep their length when their times are rounded down to edges, and count all alike.

        Sampled rows count for less than the rows after them, so a window that has both is lopsided.
        """
        exact: Bools = self._edges[self._rows(ends)] - self._edges[self._rows(ends - length)] == length
        if length > self.unit:
            exact &= (ends < self._sampled_until) | (ends - length >= self._sampled_until)
        return exact

    def dense(self, counted: BinCounts, version: int) -> Floats:
        """Lays out one version's counts, or those of all versions for POOLED. `add_columns` must have seen them."""
        own = counted.of_version(version)
        return group_sum(self._columns_of(own), own.counts, len(self.columns))

    def baseline_counts(self, version: int) -> Floats:
        """Returns the counts of the reference, or of the frozen baseline once that is complete. Until then all 0."""
        if self._whole is None:
            return np.zeros(len(self.columns))
        whole = self._whole[1]
        return self.dense(whole, version if version in whole.versions else POOLED)

    # Following the buckets.

    def update(self, end: int) -> None:
        """Brings the totals up to the edge `end`."""
        if self._baseline_revision != self.baseline.revision:
            self._baseline_revision = self.baseline.revision
            self._drop_from(self.start)
        elif self._late:
            self._drop_outdated()
        if self.baseline.is_complete:
            cache_key, cells = self.baseline.whole()
            if self._whole is None or self._whole[0] != cache_key:
                self._whole = cache_key, self.distributions.count(cells.overall())
                self.add_columns(self._whole[1])
                self.revision += 1
        if end > self.end:
            self._read_until(end)
            self.unread_cases = 0

    def add_columns(self, counted: BinCounts) -> None:
        """Gives a column to each of the bins that has none yet."""
        bins = counted.fields * BINS_PER_FIELD + counted.bins
        if len(new := bins[self.columns.take(self.columns.searchsorted(bins), mode="clip") != bins]):
            new = np.unique(new)
            at = self.columns.searchsorted(new)
            self._totals = {version: np.insert(totals, at, 0, axis=1) for version, totals in self._totals.items()}
            self._set_columns(np.insert(self.columns, at, new))
            self.revision += 1

    def renew_stored(self) -> None:
        """Stores the counts of the whole days that were read a unit at a time, or that late events have changed."""
        first = ceil(max(self._units_from(self.end), self.start), self.day)
        self._stored.drop_before(_DAY, first)
        key = cache(self._stored_key)
        for start in range(first, self.end - self.day + 1, self.day):
            compute = partial(self._count, start, start + self.day, self.unit)
            self._stored.renew(f"{_DAY} {start // self.day}", self._extent_of_day(start), key, compute)

    def _read_until(self, end: int) -> None:
        buckets, key = self._buckets, cache(self._stored_key)
        first_unit = ceil(max(buckets.divisible_since(self.unit), self._units_from(end)), self.unit)
        oldest = ceil(max(buckets.divisible_since(self.day), self._days_from(end)), self.day)
        if self.end < (oldest := min(oldest, first_unit)):
            self._start_at(oldest)
        while self.end < end:
            start = self.end
            if start >= first_unit:
                step, until = self.unit, floor(start + self.day, self.day)
            else:
                # Only whole days may be left here. The baseline's own first day is pinned, so its units are too.
                step = self.unit if start % self.day else self.day
                until = ceil(start if start % self.day else first_unit, self.day)
            until = min(until, end, start + STEPS_PER_READ * step)
            if (until - start) % step:
                step = self.unit
            count = partial(self._count, start, until, step)
            if step == self.unit and until - start == self.day and start % self.day == 0:
                steps = self._stored.get(f"{_DAY} {start // self.day}", self._extent_of_day(start), key, _Steps, count)
            else:
                steps = count()
            self._append(np.arange(start + step, until + 1, step), step, steps)

    def _extent_of_day(self, start: int) -> Extent:
        return self.baseline.extent(start, start + self.day, self.unit)

    def _stored_key(self) -> tuple[bytes]:
        return (digest(binning_of(self.distributions.fields)),)

    def _count(self, start: int, end: int, step: int) -> _Steps:
        deltas = self._buckets.by_step(start, end, step, self.distributions.reads)
        # Each step takes the place of a segment, so that one call counts all the steps.
        cells = Cells(keys.in_segment(deltas.keys, (deltas.starts - start) // step), deltas.sums)
        is_sampled = cells.holds(Stat.FEATURE) & (cells.read(Stat.FEATURE, "excess_weight") > 0)
        last_sampled = int(cells.segments[is_sampled].max()) if is_sampled.any() else None
        return _Steps(self.distributions.count(cells.without_empty().with_imputed()), last_sampled)

    def _append(self, ends: Ints, step: int, steps: _Steps) -> None:
        counted = steps.counted
        self.add_columns(counted)
        if steps.last_sampled is not None:
            self._sampled_until = int(ends[steps.last_sampled])
        if self._size + len(ends) > len(self._edges) or self.start < self._days_from(self.end - self.week):
            self._clean_up()
        shape = len(ends), len(self.columns)

        def by_step(part: BinCounts) -> Floats:
            places = part.segments * shape[1] + self._columns_of(part)
            return group_sum(places, part.counts, shape[0] * shape[1]).reshape(shape)

        pooled = by_step(counted)
        added = {POOLED: pooled}
        for version in (versions := set(np.unique(counted.versions).tolist())):
            own = counted.of_version(version)
            first, last = int(ends[own.segments.min()]) - step, int(ends[own.segments.max()])
            if version not in self.served:
                self._forget_stopped_versions(versions)
                self._totals[version] = self._totals[POOLED].copy()
            first = min(first, self.served.get(version, (MAX_TIME,))[0])
            self.served[version] = first, last
            added[version] = np.where(ends[:, None] <= first, pooled, by_step(own))
        new = slice(self._size, self._size + len(ends))
        for version, totals in self._totals.items():
            totals[new] = totals[self._size - 1] + (added[version].cumsum(axis=0) if version in added else 0)
        self._edges[new], self._size = ends, new.stop

    def _clean_up(self) -> None:
        """Drops the edges that are no longer needed, and makes room for new ones."""
        edges, end = self.edges, self.end
        is_needed = (edges >= self._units_from(end)) | (edges % self.day == 0) | (edges == self.start)
        kept = np.flatnonzero(is_needed & (edges >= self._days_from(end)))
        rows = np.append(kept, np.full(SPARE_EDGES, kept[0]))
        self._totals = {version: totals[rows] - totals[kept[0]] for version, totals in self._totals.items()}
        self._edges, self._size = self._edges[rows], len(kept)

    def _forget_stopped_versions(self, serving: set[int]) -> None:
        for version in self.served.keys() - serving - set(self.versions_since(self.end - self._longest)):
            del self.served[version], self._totals[version]

    def _note_events(self, deltas: CellDeltas) -> None:
        if len(deltas) and deltas.last >= self.end:
            self.unread_cases += float(deltas.count @ deltas.holds(self.distributions.counted)) / len(
                self.layout.widths
            )
        if len(deltas) and deltas.first < self.end:
            late = deltas.between(self.start, self.end)
            if (counted := late.holds(self.distributions.counted)).any():
                units, position = np.unique(late.starts[counted] // self.unit * self.unit, return_inverse=True)
                counts = np.bincount(position, np.abs(late.count[counted]))
                self._late.update(dict(zip(units.tolist(), counts.tolist(), strict=True)))

    def _drop_outdated(self) -> None:
        units, counts = np.array(sorted(self._late.items(), reverse=True), np.int64).T
        known = self.counts(POOLED, units, self.end).sum(axis=1)
        if len(outdated := units[counts.cumsum() > REREAD_AT_SHARE * known]):
            self._drop_from(int(outdated[-1]))

    def _drop_from(self, instant: int) -> None:
        self._size = int(self._rows(instant)) + 1
        self._late = Counter({unit: count for unit, count in self._late.items() if self.start <= unit < self.end})
        for memo in self.memos.values():
            for end in [end for end in memo if end > self.end]:
                del memo[end]
        self.revision += 1

    def _start_at(self, edge: int) -> None:
        self._edges, self._size = np.array([edge]), 1
        self._totals = {POOLED: np.zeros((1, len(self.columns)))}
        self.served: dict[int, tuple[int, int]] = {}  # by version, the edges before its first and after its last case
        self.revision += 1

    def _set_columns(self, columns: Ints) -> None:
        self.columns = columns  # each is a field's number times BINS_PER_FIELD, plus a bin
        self.bins = columns % BINS_PER_FIELD
        widths = np.bincount(columns // BINS_PER_FIELD).tolist()
        self.layout = BinLayout(tuple(widths), (False,) * len(widths))

    def _columns_of(self, counted: BinCounts) -> Ints:
        return self.columns.searchsorted(counted.fields * BINS_PER_FIELD + counted.bins)

    def _rows(self, times: Ints | int) -> Ints:
        return self._edges[1 : self._size].searchsorted(times, side="right")

    def _units_from(self, end: int) -> int:
        return floor(end - DAYS_IN_UNITS * self.day, self.day)

    def _days_from(self, end: int) -> int:
        # No edge may outlive the exclusions, even while it waits for a clean-up, or an old alert would count as normal.
        kept = min(REMEMBERED_DAYS * self.day + 2 * self._longest, (EXCLUDED_DAYS - DAYS_IN_UNITS - 1) * self.day)
        return floor(end - kept, self.day)
