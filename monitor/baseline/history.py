"""Decides whether a model's history can serve as its baseline, and where that baseline starts.

*History* is the predictions that are dated before the model's live traffic began. A week of real history gives a new
daemon its baseline at once. A few events with a wrong date, or another version's past, would make the checks blind.
This module tells them apart by comparing each period of the history with the live traffic. It reads only counts of
predictions, so the order in which the history came does not matter. start.py applies the result.

All times are event times. A range includes its start and excludes its end.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

import numpy as np

from monitor.aggregates import keys
from monitor.aggregates.statistics import Stat
from monitor.baseline.period import Period
from monitor.core.arrays import Array, Bools, Floats, Ints, group_sum
from monitor.core.times import DAY
from monitor.windows.buckets import Buckets
from monitor.windows.health import MIN_START_EVENTS

MAX_AGE = 20 * 365 * DAY
"""Predictions that are this much older than the rest come from a clock that was never set, or from a wrong unit."""
MIN_STAGE_SHARE = 0.1
"""A stage is *busy* if it has this share of the predictions of the live traffic's largest stage."""
ENOUGH_STAGES = 3
"""History needs over half as many busy stages as the live traffic has, but never more than this."""
MIN_VOLUME_SHARE, MIN_VOLUME_SHARE_OF_PEAK = 1 / 3, 0.1
"""History needs a third as many predictions as the live traffic. With none, it needs a tenth of its own peak."""
ENOUGH_PREDICTIONS = 20_000
"""This many predictions are enough however large the live traffic is, so that a sample of the history will do."""
MIN_VERSION_SHARE = 0.5
"""A version is a *main* version if it has this share of the predictions of the largest live version."""

_CODES = keys.MAX_CODE + 1


@dataclass(frozen=True)
class Traffic:
    """The number of predictions of each version in each bucket. The rows are in order of time."""

    resolution: int
    starts: Ints
    versions: Ints
    counts: Floats

    @classmethod
    def read(cls, buckets: Buckets, resolution: int) -> Self:
        """Counts the predictions in all the buckets that are kept."""
        cells = buckets.by_bucket(lambda key: (key < keys.FIRST_SEGMENT_KEY) & _counts_predictions(key))
        return cls._add_up(resolution, cells.starts, cells.versions, cells.count)

    def plus(self, predictions: Array) -> Self:
        """Returns the counts with some more predictions, which have the fields `ts` and `version`."""
        return self._add_up(
            self.resolution,
            np.append(self.starts, predictions["ts"]),
            np.append(self.versions, predictions["version"]),
            np.append(self.counts, np.ones(len(predictions))),
        )

    def where(self, chosen: Bools) -> Self:
        return type(self)(self.resolution, self.starts[chosen], self.versions[chosen], self.counts[chosen])

    def between(self, starts: Ints, ends: Ints) -> Floats:
        """Counts the predictions in each range."""
        before = np.append(0, self.counts.cumsum())
        counts: Floats = before[self.starts.searchsorted(ends)] - before[self.starts.searchsorted(starts)]
        return counts

    def buckets_between(self, starts: Ints, ends: Ints) -> Ints:
        """Counts the buckets that have predictions in each range."""
        occupied = np.unique(self.starts)
        counts: Ints = occupied.searchsorted(ends) - occupied.searchsorted(starts)
        return counts

    @classmethod
    def _add_up(cls, resolution: int, times: Ints, versions: Ints, counts: Floats) -> Self:
        rows, index = np.unique(times // resolution * _CODES + versions, return_inverse=True)
        return cls(resolution, rows // _CODES * resolution, rows % _CODES, group_sum(index, counts, len(rows)))


def _counts_predictions(cell_keys: Ints) -> Bools:
    chosen: Bools = keys.statistic_of(cell_keys) == Stat.PREDICTIONS.code
    return chosen


def start_beside_live(traffic: Traffic, period: Period, live_start: int, serving: Collection[int]) -> int:
    """Returns the start of the earliest history that can stand for the live traffic, or else `live_start`.

    `period` is where the baseline lies so far, and `serving` has the versions that have had live predictions.

    The baseline moves only to history of the main live versions. It may stay on other versions' history, since a
    version that is deployed after the baseline is placed is meant to be compared with the one before it.
    """
    traffic = traffic.where(traffic.starts > live_start - MAX_AGE)
    live = traffic.where((traffic.starts >= live_start) & (traffic.starts < live_start + period.length))
    by_version = np.bincount(live.versions, live.counts * np.isin(live.versions, [*serving]), minlength=1)
    main = np.flatnonzero(by_version >= MIN_VERSION_SHARE * by_version.max())
    own = traffic.where(np.isin(traffic.versions, main))
    needs = _Needs.to_match(own, period, live_start, MIN_VOLUME_SHARE)

    starts = np.unique(own.starts[own.starts < live_start])
    ends = np.minimum(starts + period.length, live_start)
    # A version that serves in under half of a baseline would be compared with all versions together.
    is_established = 2 * own.buckets_between(starts, ends) >= traffic.buckets_between(starts, ends)
    fit = starts[is_established & needs.are_met(own, starts, ends)]
    start = int(fit.min(initial=live_start))
    if period.start < start and period.start in traffic.starts:
        current = np.array([period.start])
        if needs.are_met(traffic, current, np.minimum(current + period.length, live_start))[0]:
            return period.start
    return start


def start_without_live(traffic: Traffic, period: Period) -> int:
    """Returns the start of the earliest history that can stand for the history's own largest period."""
    traffic = traffic.where(traffic.starts > traffic.starts[-1] - MAX_AGE)
    starts = np.unique(traffic.starts)
    ends = starts + period.length
    peak = int(starts[traffic.between(starts, ends).argmax()])
    needs = _Needs.to_match(traffic, period, peak, MIN_VOLUME_SHARE_OF_PEAK)
    fit = starts[needs.are_met(traffic, starts, ends)]
    return int(fit[0]) if len(fit) else peak


@dataclass(frozen=True)
class _Needs:
    """What a whole period of history must have. A shorter range needs less in proportion."""

    period: Period  # gives the lengths of a period, a stage and a bucket
    predictions: float
    busy_stages: int
    per_busy_stage: float

    @classmethod
    def to_match(cls, traffic: Traffic, period: Period, start: int, volume_share: float) -> Self:
        """Returns what history needs in order to stand for the period of traffic that begins at `start`."""
        edges = _stage_edges(period, np.array([start]), np.array([start + period.length]))
        by_stage = traffic.between(edges[:-1], edges[1:])
        per_busy_stage = min(MIN_STAGE_SHARE * by_stage.max(), ENOUGH_PREDICTIONS / len(by_stage))
        busy_stages = min(int(np.count_nonzero(by_stage >= per_busy_stage)) // 2 + 1, ENOUGH_STAGES)
        predictions = max(min(volume_share * by_stage.sum(), ENOUGH_PREDICTIONS), MIN_START_EVENTS)
        return cls(period, predictions, busy_stages, per_busy_stage)

    def are_met(self, traffic: Traffic, starts: Ints, ends: Ints) -> Bools:
        """Marks the ranges that have enough predictions in enough stages, the first stage among them."""
        period, edges = self.period, _stage_edges(self.period, starts, ends)
        by_stage, share = traffic.between(edges[:-1], edges[1:]), (ends - starts) / period.length
        is_busy = (by_stage > 0) & (by_stage >= self.per_busy_stage * np.diff(edges, axis=0) / period.stage)
        met: Bools = is_busy[0] & (is_busy.sum(axis=0) >= share * self.busy_stages)
        met &= by_stage.sum(axis=0) >= share * self.predictions
        # A single bucket just before the live traffic holds the live predictions that were slow to arrive.
        met |= ends - starts < min(2 * period.resolution, period.length)
        return met


def _stage_edges(period: Period, starts: Ints, ends: Ints) -> Ints:
    """Divides each range into stages. The result has a row for each edge, and a column for each range."""
    edges: Ints = np.minimum(starts + np.arange(0, period.length + period.stage, period.stage)[:, None], ends)
    return edges
