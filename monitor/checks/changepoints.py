"""Finds when a metric of one group changed: the onset of a drop, its end, and any further change since.

Each search cuts a range of time at about ten *edges*, and measures the metric on the *tail* from each edge to the end
of the range. Tails serve every metric, also one such as AUC that is undefined on a thin slice of time. A search then
zooms in around its best edge, so the number of reads does not grow with the length of the range.

All times are event times. A *size* is how much worse than usual a value is, whichever direction is the worse one.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from math import inf, sqrt
from typing import NamedTuple

import numpy as np

from monitor.aggregates.cells import EMPTY, Cells, side_by_side
from monitor.aggregates.statistics import for_metrics
from monitor.baseline.model import MIN_CASES
from monitor.core.times import DAY, HOUR, ceil, floor
from monitor.tasks.base import LabelEstimator
from monitor.tasks.metric import Metric
from monitor.windows.view import ModelView

PARTS = 8
"""One step of a search cuts its range into about this many parts."""
ZOOMS = 2
"""How often the search for an onset zooms in. A day is cut into parts of 3 hours, of an hour and of 15 minutes."""
CHANGE_Z = 4.5
"""The standard errors by which a tail must differ from a longer one to count as a change."""
CYCLE_Z = 2
"""The standard errors that are taken off yesterday's ups and downs, so that noise does not pass for a daily cycle."""
SCATTERS = 3
"""A change in the latest hours must be this many times the scatter of such hours before the onset."""
PRECISE_SHARE = 1 / 8
"""The last day has enough cases to stand for the present if its standard error is within this share of the drop."""


class Reading(NamedTuple):
    """The metric over a range of time."""

    start: int
    end: int
    value: float
    size: float
    variance: float
    cases: float
    support: float  # the cases that decide the precision: for AUC, those of the rarer class


@dataclass(frozen=True)
class MetricSeries:
    """One metric of one version in one segment, which can be read over any range of time."""

    view: ModelView
    metric: Metric
    version: int
    segment: int
    usual: float
    estimator: LabelEstimator | None = None

    def read(self, ranges: Iterable[tuple[int, int]], min_cases: float = MIN_CASES) -> list[Reading]:
        """Measures each range. Those in which the metric is undefined, or has too few cases, are left out."""
        return self._measure([(start, end, self._cells(start, end)) for start, end in ranges], min_cases)

    def read_cells(self, cells: Cells) -> Reading | None:
        """Measures cells that are no single range of time, such as the normal days, with their versions pooled."""
        pooled = replace(self, version=0)
        return next(iter(pooled._measure([(0, 0, pooled._select(cells))], MIN_CASES)), None)

    def tails(self, edges: Iterable[int], end: int) -> list[Reading]:
        """Measures from each edge to `end`, the longest tail first. Tails with too few cases are left out."""
        starts = sorted({edge for edge in self.view.buckets.rounded(np.array([*edges])).tolist() if edge < end})
        parts = [self._cells(start, stop) for start, stop in pairwise([*starts, end])]
        sums = [*accumulate(reversed(parts))][::-1]
        return self._measure([(start, end, cells) for start, cells in zip(starts, sums, strict=True)], MIN_CASES)

    def edges(self, start: int, end: int) -> list[int]:
        """Returns `start`, and the round times that cut the range into about PARTS parts."""
        step = ceil(max((end - start) // PARTS, 1), self.unit((end - start) // (PARTS - 2)))
        return [start, *range(floor(start, step) + step, end, step)]

    def unit(self, length: int) -> int:
        """Returns the coarsest resolution that is no longer than `length`. Coarse buckets are the quickest to read."""
        bucket = self.view.timing.bucket
        return next((unit for unit in (DAY, HOUR) if bucket <= unit <= length and unit % bucket == 0), bucket)

    def _cells(self, start: int, end: int) -> Cells:
        """Reads the group's cells. All traffic, the other versions and a reference group stay in if needed."""
        if start >= end:
            return EMPTY
        cells = self.view.shared_between(start, end, segments=self.segment != 0)
        return self._select(self.estimator(cells) if self.estimator else cells)

    def _select(self, cells: Cells) -> Cells:
        if self._needs_others:
            reference = dict(self.view.task.reference_groups).get(self.segment, 0)
            return for_metrics(cells.where(np.isin(cells.segments, (0, self.segment, reference))))
        return for_metrics(self._own(cells))

    @property
    def _needs_others(self) -> bool:
        return bool(self.view.task.adjustments) or self.metric.compares_groups

    def _own(self, cells: Cells) -> Cells:
        return of_version(cells.where(cells.segments == self.segment), self.version)

    def _measure(self, tables: Sequence[tuple[int, int, Cells]], min_cases: float) -> list[Reading]:
        task = self.view.task
        if self._needs_others:
            tables = [(start, end, self._own(task.adjusted(cells))) for start, end, cells in tables]
        if not (tables := [table for table in tables if len(table[2])]):
            return []
        stats = task.stats_by_group(side_by_side([cells for _, _, cells in tables])[0])
        estimate = self.metric.estimate(stats)
        support = (self.metric.support(stats) if self.metric.support else estimate.cases).effective
        size = estimate.value - self.usual if self.metric.better == "lower" else self.usual - estimate.value
        figures = np.column_stack([estimate.value, size, estimate.variance, estimate.effective_n, support])
        usable = np.isfinite(figures).all(axis=1) & (support >= min_cases)
        return [Reading(*tables[at][:2], *figures[at].tolist()) for at in np.flatnonzero(usable)]


def of_version(cells: Cells, version: int) -> Cells:
    """Returns the cells of one version, or for version 0 those of all versions together."""
    return cells.where(cells.versions == version) if version else cells.pooled()


def find_onset(series: MetricSeries, start: int, end: int) -> int:
    """Returns when the drop that shows in a window began. That is at most one more window length before `start`.

    The onset is the edge whose tail has the largest size times the root of its cases, which is the likeliest start of
    a step. An hour before the drop therefore joins it only if it is over half as bad.
    """
    edges = series.edges(start, end)
    best = _likeliest_step(series, edges, end, start)
    if best == start:
        edges = [*series.edges(2 * start - end, start), *edges]
        best = _likeliest_step(series, edges, end, start)
    for _ in range(ZOOMS):
        if best is None or not set(finer := _around(series, best, edges, end)) - set(edges):
            break
        edges, best = finer, _likeliest_step(series, finer, end, start)
    return start if best is None else best


def _likeliest_step(series: MetricSeries, edges: list[int], end: int, window_start: int) -> int | None:
    """Returns the best of the edges, after taking off how much worse than the window each tail was a day earlier."""
    if not (tails := series.tails(edges, end)):
        return None
    cycle: dict[int, float] = {}
    if end - window_start > HOUR and series.view.timing.bucket < DAY:
        shift = ceil(end - min(window_start, *edges), DAY)
        earlier = series.tails([edge - shift for edge in (window_start, *edges)], end - shift)
        if window := next((tail for tail in earlier if tail.start >= window_start - shift), None):
            cycle = {tail.start + shift: _beyond_noise(tail, window) for tail in earlier}
    # Of edges with no cases between them, the latest wins.
    return max(reversed(tails), key=lambda tail: (tail.size - cycle.get(tail.start, 0)) * sqrt(tail.cases)).start


def _beyond_noise(tail: Reading, window: Reading) -> float:
    gap = tail.size - window.size
    return float(np.sign(gap)) * max(abs(gap) - CYCLE_Z * sqrt(abs(tail.variance - window.variance)), 0)


def _around(series: MetricSeries, best: int, edges: Sequence[int], end: int) -> list[int]:
    """Returns finer edges between the two neighbours of the best edge."""
    low = max((edge for edge in edges if edge < best), default=best)
    high = min((edge for edge in edges if edge > best), default=end)
    return [*series.edges(low, high), best, high]


class Course(NamedTuple):
    """How a drop has gone since its onset."""

    drop: Reading  # from the onset until the metric recovered, or until now
    now: Reading  # the latest stretch in which the metric shows no change


def follow_drop(series: MetricSeries, onset: int, end: int) -> Course | None:
    """Measures a drop and its latest value, or returns None if the time since its onset has too few cases.

    The latest value is that of the last day, or of all the time since the onset if a day has too few cases. A shorter
    tail takes its place only if it clearly differs, so a second fall shows within hours, and noise does not.
    """
    timing = series.view.timing
    day_start = max(end - max(min(timing.day, max(timing.windows.values())), timing.shortest), onset)
    edges = [onset, day_start, *_ladder(series, onset, end)]
    if not (tails := series.tails(edges, end)):
        return None
    whole = drop = steady = tails[0]

    if recovered := _clearest_change(series, tails, edges, lambda tail: _recovery_z(tail, whole)):
        before = next(iter(series.read([(whole.start, recovered.start)])), whole)
        if before.size - recovered.size > SCATTERS * _scatter(series, onset, recovered, recovered):
            drop, steady = before, recovered
    last_day = next((tail for tail in tails if tail.start >= day_start), steady)
    if last_day.start > steady.start and sqrt(last_day.variance) <= PRECISE_SHARE * abs(drop.size):
        steady = last_day

    now = steady
    changed = _clearest_change(series, tails, edges, lambda tail: abs(_change_z(tail, steady)))
    if changed and abs(changed.size - steady.size) > SCATTERS * _scatter(series, onset, changed, steady):
        now = changed
    if now.size > drop.size / 2:
        drop = whole  # The drop has come back.
    return Course(drop, now)


def _ladder(series: MetricSeries, start: int, end: int) -> list[int]:
    """Returns edges that lie ever closer to the end of a range and, while the range is short, to its start.

    Those at the end find a fresh change. They do not depend on the onset, so the alerts of one check share their reads.
    Those at the start find where a brief drop ended, while a long window keeps its alert firing.
    """
    timing = series.view.timing
    lengths = (max(timing.day // 48, timing.bucket) * 3**power for power in range(6))
    edges = [floor(end - length, series.unit(length)) for length in lengths]
    if end - start <= 2 * timing.longest:
        lengths = ((end - start) // share for share in (3, 12, 48))
        edges += [ceil(start + length, series.unit(length)) for length in lengths]
    return [edge for edge in edges if start < edge < end]


def _clearest_change(
    series: MetricSeries, tails: list[Reading], edges: list[int], z: Callable[[Reading], float]
) -> Reading | None:
    """Returns the tail with the highest `z` after one zoom, or None if no tail reaches CHANGE_Z."""
    best = max(tails, key=z)
    if z(best) <= CHANGE_Z:
        return None
    return max([best, *series.tails(_around(series, best.start, edges, best.end), best.end)], key=z)


def _change_z(tail: Reading, longer: Reading) -> float:
    """Returns the standard errors by which a tail is worse than the rest of a longer tail."""
    if tail.start <= longer.start or tail.support >= longer.support:
        return 0
    # A few cases that are all alike show no variance of their own.
    variance = max(tail.variance, longer.variance * longer.support / tail.support)
    variance *= 1 - tail.support / longer.support
    return (tail.size - longer.size) / sqrt(variance) if variance > 0 else 0


def _recovery_z(tail: Reading, whole: Reading) -> float:
    """Returns how clearly a tail is better than the time before it, if it has made up over half of the drop."""
    if tail.cases >= whole.cases:
        return -inf
    size_before = (whole.size * whole.cases - tail.size * tail.cases) / (whole.cases - tail.cases)
    return -_change_z(tail, whole) if tail.size < size_before / 2 else -inf


def _scatter(series: MetricSeries, onset: int, tail: Reading, steady: Reading) -> float:
    """Returns how much stretches as long as a tail varied before the onset, beyond their sampling error.

    The stretches are spread over at least a day, so a daily cycle counts.
    """
    day = series.view.timing.day
    unit = series.view.buckets.resolution_at(onset - day) or DAY
    length = ceil(tail.end - tail.start, unit)
    step, last = max(length, ceil(day // PARTS, unit)), floor(onset, unit) - length
    before = series.read((last - at * step, last - at * step + length) for at in range(PARTS))
    if len(before) < 3:
        return 0
    excess = np.var([each.value for each in before], ddof=1) - np.mean([each.variance for each in before])
    # An error such as RMSE varies in proportion to its size.
    scale = max(abs(steady.value / series.usual), 1) if series.metric.unit != "share" and series.usual else 1
    return scale * sqrt(max(float(excess), 0))
